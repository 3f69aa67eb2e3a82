//! An account of a completion queue's requests, kept apart from the driver's own.

use std::collections::{BTreeMap, VecDeque};

use bellpull::ErrorKind;
use bellpull::verbs::{
    Buffer, Completion, CompletionQueue, Operation, PortState, QpId, Sender, SrqId,
};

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
    /// The outstanding receives of shared queues, by id. They end in any order.
    shared: BTreeMap<u64, (SrqId, Posted)>,
    issued: u64,
    /// Of the latest datagram.
    pub sender: Option<Sender>,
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

    pub fn enter_shared(&mut self, srq: SrqId, posted: Posted) {
        self.shared.insert(posted.id, (srq, posted));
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
        let posted = match self.shared.remove(&done.id) {
            Some((_, posted)) => posted,
            None => self.take_in_turn(&done),
        };
        self.sender = done.sender().or(self.sender);
        assert!(posted.signaled || !done.status.is_success(), "nobody asked for {done:?}");
        assert!(done.operation == Operation::ReceiveWrite || done.len as usize <= posted.len);
        assert_eq!(done.buffer.as_ref().map(|buffer| buffer.as_ptr()), posted.buffer);
        done.buffer
    }

    fn take_in_turn(&mut self, done: &Completion) -> Posted {
        use Operation::{Receive, ReceiveDatagram, ReceiveWrite};
        let receive = matches!(done.operation, Receive | ReceiveWrite | ReceiveDatagram);
        let queue = self.queues.entry((done.queue_pair, receive)).or_default();
        let turn = queue.iter().position(|posted| posted.id == done.id);
        let turn = turn.unwrap_or_else(|| panic!("{done:?} is not outstanding"));
        let passed = queue.drain(..turn).find(|posted| posted.signaled);
        assert!(passed.is_none(), "{passed:?} never ended, and {done:?} came after it");
        queue.pop_front().unwrap()
    }

    /// Destroys a shared queue, which must give back exactly the receives that have not ended.
    pub fn destroy_srq(&mut self, cq: &mut CompletionQueue, srq: SrqId) -> Vec<Buffer> {
        let mut left = cq.destroy_srq(srq).unwrap();
        left.sort_by_key(|&(id, _)| id);
        let owed = self.shared.extract_if(.., |_, (of, _)| *of == srq);
        let given = left.iter().map(|(id, buffer)| (*id, Some(buffer.as_ptr())));
        assert!(given.eq(owed.map(|(id, (_, posted))| (id, posted.buffer))), "{left:?}");
        left.into_iter().map(|(_, buffer)| buffer).collect()
    }

    /// Destroys a queue pair, which must end whatever it still owes.
    pub fn destroy(&mut self, cq: &mut CompletionQueue, qp: QpId) -> Vec<Buffer> {
        cq.destroy_qp(qp).unwrap();
        self.collect_debts(cq, qp)
    }

    /// The same for a reset. No new life can begin without a port, or on a bnxt whose completion queue
    /// has failed.
    pub fn reset(&mut self, cq: &mut CompletionQueue, qp: QpId) -> Vec<Buffer> {
        if let Err(error) = cq.reset_qp(qp) {
            let has_port = cq.device().port(1).is_ok_and(|port| port.state == PortState::Active);
            assert!(!has_port || self.device_lies || self.has_overrun, "{error}");
        }
        self.collect_debts(cq, qp)
    }

    fn collect_debts(&mut self, cq: &mut CompletionQueue, qp: QpId) -> Vec<Buffer> {
        let buffers = self.drain(cq);
        let left = [false, true].into_iter().flat_map(|receive| self.queues.remove(&(qp, receive)));
        let owed = left.flatten().find(|posted| posted.signaled);
        assert!(owed.is_none(), "{owed:?} never ended");
        buffers
    }
}
