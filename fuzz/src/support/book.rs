//! An account of a completion queue's requests, kept apart from the driver's own.

use std::collections::{BTreeMap, VecDeque};

use bellpull::ErrorKind;
use bellpull::verbs::{Buffer, Completion, CompletionQueue, Operation, QpId};

#[derive(Clone, Copy, Debug)]
pub struct Posted {
    pub id: u64,
    pub receive: bool,
    pub signaled: bool,
    pub len: usize,
    /// Where the buffer lies that it holds.
    pub buffer: Option<*const u8>,
}

#[derive(Default)]
pub struct Book {
    /// The outstanding requests of each send and receive queue, oldest first.
    queues: BTreeMap<(QpId, bool), VecDeque<Posted>>,
    issued: u64,
    /// Whether the device may have written nonsense, which a poll then reports.
    pub device_lies: bool,
    /// The queue was made to overrun, which bnxt reports from a poll.
    pub has_overrun: bool,
}

impl Book {
    pub fn new_id(&mut self) -> u64 {
        self.issued += 1;
        self.issued
    }

    pub fn enter(&mut self, qp: QpId, posted: Posted) {
        self.queues.entry((qp, posted.receive)).or_default().push_back(posted);
    }

    /// Polls until there is nothing more, and returns the buffers that came back.
    pub fn drain(&mut self, cq: &mut CompletionQueue) -> Vec<Buffer> {
        let mut buffers = Vec::new();
        for _ in 0..10_000 {
            match cq.poll() {
                Ok(None) => return buffers,
                Ok(Some(completion)) => buffers.extend(self.settle(completion)),
                Err(error) => {
                    let is_overrun = self.has_overrun && error.to_string().contains("has overrun");
                    assert!(self.device_lies || is_overrun, "{error}");
                    assert_eq!(error.kind(), ErrorKind::DeviceFailed, "{error}");
                }
            }
        }
        panic!("completions never end");
    }

    /// A request ends once, in its turn, and hands back what it held.
    fn settle(&mut self, done: Completion) -> Option<Buffer> {
        let receive = matches!(done.operation, Operation::Receive | Operation::ReceiveWrite);
        let queue = self.queues.entry((done.queue_pair, receive)).or_default();
        let turn = queue.iter().position(|posted| posted.id == done.id);
        let turn = turn.unwrap_or_else(|| panic!("{done:?} is not outstanding"));
        let passed = queue.drain(..turn).find(|posted| posted.signaled);
        assert!(passed.is_none(), "{passed:?} never ended, and {done:?} came after it");

        let posted = queue.pop_front()?;
        assert!(posted.signaled || !done.status.is_success(), "nobody asked for {done:?}");
        assert!(done.operation == Operation::ReceiveWrite || done.len as usize <= posted.len);
        assert_eq!(done.buffer.as_ref().map(|buffer| buffer.as_ptr()), posted.buffer);
        done.buffer
    }

    /// Destroys a queue pair, which must end whatever it still owes.
    pub fn destroy(&mut self, cq: &mut CompletionQueue, qp: QpId) -> Vec<Buffer> {
        cq.destroy_qp(qp).unwrap();
        let buffers = self.drain(cq);
        let left = [false, true].into_iter().flat_map(|receive| self.queues.remove(&(qp, receive)));
        let owed = left.flatten().find(|posted| posted.signaled);
        assert!(owed.is_none(), "{owed:?} never ended");
        buffers
    }
}
