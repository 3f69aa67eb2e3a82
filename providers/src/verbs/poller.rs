//! Turning CQEs into completions.
//!
//! A CQE gives the index of a queue pair and a position in one of its queues. All else comes from
//! that queue's table, so a CQE that makes no sense can fail a queue pair, but never return a buffer
//! twice.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::time::Duration;

use bellpull_base::error;

use super::queue_pair::{Qp, State};
use super::queue_table::QueueTable;
use super::srq::Srq;
use super::wr_table::RetiredWr;
use super::{Completion, Device, Operation, QpId, Status};
use crate::Result;
use crate::dispatch::{AnyCompletionRing, with_nic_ring};
use crate::hint::cold;
use crate::provider::{CompletionRing, Cqe, CqeKind, FastPoll, Message, Queue, WorkQueues};

/// A completion ring, and the queues whose WRs its CQEs end.
pub(super) struct Poller {
    /// Whoever destroys the device's queue drops this.
    pub ring: ManuallyDrop<AnyCompletionRing>,
    pub qps: QueueTable<Qp>,
    pub srqs: QueueTable<Srq>,
    /// What `poll` must return before it reads the ring again: errors, WRs that were flushed in
    /// software, and CQEs that were read ahead.
    backlog: VecDeque<Result<Completion>>,
    pub depth: u32,
    pub device: Device,
}

impl Poller {
    pub fn new(ring: AnyCompletionRing, depth: u32, device: Device) -> Self {
        let (qps, srqs, backlog) = (QueueTable::new(), QueueTable::new(), VecDeque::new());
        Self { ring: ManuallyDrop::new(ring), qps, srqs, backlog, depth, device }
    }

    /// Only a successful send is handled inline. With receives here too, every poll would take 2 to
    /// 7 instructions more, even an empty one.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        if self.backlog.is_empty() {
            match self.ring.poll_fast() {
                FastPoll::Empty => return Ok(None),
                FastPoll::Sent { qp, position } => {
                    if let Some(completion) = self.complete_send(qp, position) {
                        return Ok(Some(completion));
                    }
                }
                FastPoll::Other => {}
            }
        }
        // The slow path writes to a variable of its own. If it shared the return value with the
        // fast path above, that value could not stay in registers.
        let mut found = None;
        self.poll_other(&mut found).map(|()| found)
    }

    /// The counterpart of [`poll`](Self::poll): only a successful receive is handled inline.
    #[inline(always)]
    pub fn poll_receive(&mut self) -> Result<Option<Completion>> {
        if let Some(completion) = self.receive_from_nic() {
            return Ok(Some(completion));
        }
        cold();
        let mut found = None;
        self.poll_waiting(&mut found).map(|()| found)
    }

    #[inline(never)]
    fn poll_waiting(&mut self, found: &mut Option<Completion>) -> Result<()> {
        self.poll_slow(CompletionRing::next_waiting, found)
    }

    /// Takes the next completion, if it is a successful receive on a NIC.
    #[inline(always)]
    fn receive_from_nic(&mut self) -> Option<Completion> {
        if !self.backlog.is_empty() {
            return None;
        }
        with_nic_ring!(&mut *self.ring, |ring| {
            let (qp, position, message) = ring.next_received()?;
            self.complete_receive(qp, position, message)
        })
    }

    /// The first part of the slow path, which spares a successful receive the rest.
    #[inline(never)]
    fn poll_other(&mut self, found: &mut Option<Completion>) -> Result<()> {
        if let Some(completion) = self.receive_from_nic() {
            // What it replaces is `None`. Forgetting that spares the test for a buffer.
            std::mem::forget(found.replace(completion));
            return Ok(());
        }
        self.poll_slow(CompletionRing::next, found)
    }

    /// `next` takes a CQE from the ring.
    #[inline(never)]
    fn poll_slow(
        &mut self,
        next: impl Fn(&mut AnyCompletionRing) -> Option<Cqe>,
        found: &mut Option<Completion>,
    ) -> Result<()> {
        while found.is_none() {
            *found = match self.backlog.pop_front() {
                Some(outcome) => Some(outcome?),
                None => match next(&mut self.ring) {
                    Some(cqe) => self.complete(cqe),
                    None => break,
                },
            };
        }
        Ok(())
    }

    /// Sleeps until a completion may have come. The last poll must have found none.
    pub fn sleep(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        Ok(self.ring.sleep(timeout)?.and_then(|cqe| self.complete(cqe)))
    }

    /// Moves the ring's CQEs to the backlog. The device may go on adding more, so this needs a bound.
    pub fn read_ahead(&mut self) {
        let own = self.qps.iter().map(|qp| qp.send.outstanding() + qp.receive.outstanding());
        let shared = self.srqs.iter().map(|srq| u64::from(srq.outstanding()));
        for _ in 0..own.chain(shared).sum::<u64>() + u64::from(self.depth) {
            let Some(cqe) = self.ring.next() else { break };
            let completion = self.complete(cqe).map(Ok);
            self.backlog.extend(completion);
        }
    }

    /// Ends every WR of a queue pair that the device has destroyed or reset, and leaves none of its
    /// CQEs in the ring. Its index and its number can then be used again.
    pub fn evict(&mut self, id: QpId) {
        // The device has written them all by now.
        self.read_ahead();
        if let Some(qp) = self.qps.get_mut(id.index()) {
            let ended = qp.send.retire_all().into_iter().chain(qp.receive.retire_all());
            self.backlog.extend(ended.map(|ended| Ok(ended.into_failure(id, Status::Flushed))));
        }
    }

    /// Retires the WR that a CQE names. Returns `None` if the WR succeeded and was unsignaled, or
    /// if the outcome has gone into the backlog.
    #[inline(always)]
    fn complete(&mut self, Cqe { qp: index, position, kind }: Cqe) -> Option<Completion> {
        match kind {
            CqeKind::Sent => return self.complete_send(index, position),
            CqeKind::Received(message) => return self.complete_receive(index, position, message),
            CqeKind::Failed { queue, status, vendor_error } => {
                return self.complete_failure(index, position, queue, (status, vendor_error));
            }
            CqeKind::Abandoned => self.qps.get_mut(index as usize)?.flush(&mut self.backlog),
            CqeKind::Overrun => self.overrun(),
            CqeKind::Unknown(opcode) => self.unknown(opcode),
        }
        None
    }

    /// As [`complete`](Self::complete), for a send WR that succeeded.
    #[inline(always)]
    fn complete_send(&mut self, index: u32, position: u32) -> Option<Completion> {
        let Some(qp) = self.qps.get_mut(index as usize) else {
            self.reject_cqe(index, position);
            return None;
        };
        match qp.send.retire(position) {
            Some(ended) if ended.summary.is_reported() => return Some(ended.into_success(qp.id)),
            // Only a reported WR holds a buffer. Forgetting spares the poll the test for one.
            Some(ended) => std::mem::forget(ended),
            None => {
                // Reading it again frees a register in the caller's loop.
                let index = qp.id.tag();
                self.reject_cqe(index, position);
            }
        }
        None
    }

    /// As [`complete`](Self::complete), for a receive that succeeded.
    #[inline(always)]
    fn complete_receive(
        &mut self,
        index: u32,
        position: u32,
        message: Message,
    ) -> Option<Completion> {
        if let Some(qp) = self.qps.get_mut(index as usize) {
            // Each arm ends by itself. Joined, they would pack the WR's summary only to unpack it.
            match qp.srq {
                Some(srq) => {
                    let srq = self.srqs.get_mut(srq.index());
                    if let Some(ended) = srq.and_then(|srq| srq.retire(position)) {
                        qp.has_received_shared = true;
                        return Some(received(qp, ended, message));
                    }
                }
                None => {
                    if let Some(ended) = qp.receive.retire(position) {
                        return Some(received(qp, ended, message));
                    }
                }
            }
        }
        self.reject_cqe(index, position);
        None
    }

    /// As [`complete`](Self::complete), for a WR that failed with this status and vendor's code.
    #[cold]
    fn complete_failure(
        &mut self,
        index: u32,
        position: u32,
        queue: Queue,
        (status, vendor_error): (Status, u32),
    ) -> Option<Completion> {
        let completion = self.qps.get_mut(index as usize).and_then(|qp| match (queue, qp.srq) {
            (Queue::Receive, Some(srq)) => {
                let ended = self.srqs.get_mut(srq.index())?.retire(position)?;
                Some(qp.fail_shared(ended, status, vendor_error))
            }
            _ => qp.fail(queue, position, status, vendor_error),
        });
        if completion.is_none() {
            self.reject_cqe(index, position);
        }
        completion
    }

    /// Handles a CQE that names no outstanding WR, or that skips a signaled one. Nothing now tells
    /// what has become of the queue pair's WRs, so the queue pair is moved to the error state and
    /// they are flushed in software.
    #[cold]
    fn reject_cqe(&mut self, index: u32, position: u32) {
        let qp = self.qps.get_mut(index as usize);
        // After a flush in software, the device's own flush CQEs all come here. Report only the CQE
        // that failed the queue pair.
        if qp.as_ref().is_none_or(|qp| qp.state != State::Failed) {
            self.backlog.push_back(Err(error!(
                DeviceFailed,
                "{} has skipped, repeated or invented a completion: entry {position} of queue pair \
                 index {index} came out of turn",
                self.device.name()
            )));
        }
        match qp {
            // The buffers must stay in the tables until the queue pair is destroyed.
            Some(qp) if !qp.queues.stops_dma_in_error_state() => {
                qp.close();
                qp.stop().ok();
            }
            Some(qp) => qp.flush(&mut self.backlog),
            None => {}
        }
    }

    #[cold]
    fn overrun(&mut self) {
        let (device, depth) = (self.device.name(), self.depth);
        self.backlog.push_back(Err(error!(
            DeviceFailed,
            "{device} has lost completions: a completion queue {depth} deep has overrun"
        )));
    }

    #[cold]
    fn unknown(&mut self, opcode: u32) {
        let device = self.device.name();
        let error =
            error!(DeviceFailed, "{device} wrote an unreadable completion of type {opcode:#x}");
        self.backlog.push_back(Err(error));
    }
}

/// The completion of a receive that `message` has filled.
#[inline(always)]
fn received(qp: &Qp, ended: RetiredWr, mut message: Message) -> Completion {
    let done = ended.into_success(qp.id);
    if done.operation != Operation::ReceiveDatagram {
        return done.of_message(message);
    }
    message.origin.lid &= qp.lid_mask;
    done.of_datagram(message)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{
        CompletionQueue, CqOptions, DeviceOptions, Progress, ProtectionDomain, QpOptions, Request,
        SrqOptions,
    };
    use super::*;
    use crate::{ErrorKind, open_device};

    /// A queue pair whose peer is not connected, so that the device completes nothing by itself.
    fn unanswered() -> Result<(ProtectionDomain, CompletionQueue, QpId)> {
        let mut options = DeviceOptions::named("soft");
        (options.address, options.progress) = (Some(([127, 0, 0, 1], 0).into()), Progress::Manual);
        let device = open_device(&options, Vec::new())?;
        let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
        let [near, far] = [(); 2].map(|()| cq.create_qp(&domain, &QpOptions::default()));
        let (near, far) = (near?, cq.qp(far?)?.endpoint().clone());
        cq.qp(near)?.connect(&far)?;
        Ok((domain, cq, near))
    }

    #[test]
    fn a_datagram_that_is_shorter_than_its_route_header_is_empty() -> Result<()> {
        let (domain, mut cq, _) = unanswered()?;
        let id = cq.create_datagram_qp(&domain, &QpOptions::default(), 1)?;
        let pool = domain.create_datagram_buffers(4, 8)?;
        for (position, (len, expected)) in (0..).zip([(0, 0), (39, 0), (43, 3), (49, 8)]) {
            cq.datagram_qp(id)?.post_receive(0, pool.take().unwrap())?;
            let kind = CqeKind::Received(Message { len, ..Message::default() });
            let done = cq.poller.complete(Cqe { qp: id.tag(), position, kind }).unwrap();
            assert_eq!((done.operation, done.len), (Operation::ReceiveDatagram, expected));
        }
        Ok(())
    }

    proptest! {
        /// The device writes `honest` correct CQEs, and then CQEs for any position.
        #[test]
        fn whatever_a_device_reports_each_buffer_returns_once_with_its_request(
            queue in prop::sample::select(&[Queue::Send, Queue::Receive][..]),
            holds in prop::collection::vec(any::<bool>(), 1..10),
            honest in 0..5usize,
            lies in prop::collection::vec((0..11u32, prop::bool::weighted(0.2)), 1..4),
        ) {
            let (domain, mut cq, id) = unanswered()?;
            let (pool, mut owed) = (domain.create_buffers(10, 1)?, Vec::new());
            for (number, holds) in (0..).zip(holds) {
                let (mut qp, mut buffer) = (cq.qp(id)?, pool.take().unwrap());
                buffer[0] = number as u8;
                match queue {
                    Queue::Receive => qp.post_receive(number, buffer)?,
                    Queue::Send if holds => qp.post(Request::send(buffer).id(number))?,
                    Queue::Send => qp.post(Request::send(()).id(number).signaled(false))?,
                }
                owed.extend((holds || queue == Queue::Receive).then_some(number));
            }

            let truths = owed.iter().take(honest).map(|&number| (number as u32, false));
            let entries: Vec<_> = truths.chain(lies).collect();
            for &(position, failed) in &entries {
                let kind = match (failed, queue) {
                    (true, _) => CqeKind::Failed { queue, status: Status::Fatal, vendor_error: 0 },
                    (_, Queue::Send) => CqeKind::Sent,
                    _ => CqeKind::Received(Message { len: 1, ..Message::default() }),
                };
                let completion = cq.poller.complete(Cqe { qp: id.tag(), position, kind });
                cq.poller.backlog.extend(completion.map(Ok));
            }
            cq.destroy_qp(id)?;

            let (mut returned, mut errors) = (Vec::new(), 0);
            while let Some(outcome) = cq.poll().transpose() {
                let Ok(done) = outcome.inspect_err(|error| {
                    assert_eq!(error.kind(), ErrorKind::DeviceFailed);
                    errors += 1;
                }) else {
                    continue;
                };
                let is_vouched_for = errors == 0 && entries.contains(&(done.id as u32, false));
                prop_assert!(is_vouched_for || !done.status.is_success(), "{done:?}");
                returned.extend(done.buffer.map(|buffer| [done.id, buffer[0].into()]));
            }
            prop_assert_eq!(returned, Vec::from_iter(owed.iter().map(|&number| [number; 2])));
            prop_assert_eq!((pool.available(), errors <= 1), (10, true));
        }

        /// Each step is a post, a CQE for any position, or the end of one of three queue pairs.
        #[test]
        fn whatever_a_device_reports_each_shared_buffer_returns_once_with_its_id(
            steps in prop::collection::vec((0..16u8, 0..3usize, 0..8u32), 0..60),
        ) {
            let (domain, mut cq, _) = unanswered()?;
            let srq = cq.create_srq(&domain, &SrqOptions::with_depth(4))?;
            let options = QpOptions { srq: Some(srq), ..QpOptions::default() };
            let qps = [(); 3].map(|()| cq.create_qp(&domain, &options).unwrap());
            let (pool, mut posted, mut returned) = (domain.create_buffers(5, 1)?, 0, Vec::new());
            for (action, qp, position) in steps {
                let kind = match action {
                    0..7 => {
                        let mut buffer = pool.take().unwrap();
                        buffer[0] = posted as u8;
                        posted += u64::from(cq.srq(srq)?.post_receive(posted, buffer).is_ok());
                        continue;
                    }
                    7..13 => CqeKind::Received(Message { len: 9, ..Message::default() }),
                    13 => CqeKind::Failed { queue: Queue::Receive, status: Status::Fatal, vendor_error: 0 },
                    14 => CqeKind::Sent,
                    _ => {
                        cq.destroy_qp(qps[qp]).ok();
                        continue;
                    }
                };
                if let Some(done) = cq.poller.complete(Cqe { qp: qps[qp].tag(), position, kind }) {
                    prop_assert!(action < 14 && done.queue_pair == qps[qp] && done.len <= 1);
                    returned.push([done.id, done.buffer.unwrap()[0].into()]);
                } else if let Ok(qp) = cq.qp(qps[qp]) {
                    prop_assert_eq!(qp.0.state, State::Failed);
                }
            }
            qps.into_iter().for_each(|qp| drop(cq.destroy_qp(qp)));
            let rest = cq.destroy_srq(srq)?;
            returned.extend(rest.into_iter().map(|(id, buffer)| [id, buffer[0].into()]));
            returned.sort_unstable();
            prop_assert_eq!(returned, Vec::from_iter((0..posted).map(|id| [id; 2])));
            prop_assert_eq!(pool.available(), 5);
        }
    }
}
