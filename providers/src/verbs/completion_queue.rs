//! Completion queues, which own their queue pairs and shared receive queues.

use std::collections::VecDeque;
use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, clock, error, log};

use super::queue_pair::{Qp, State};
use super::srq::Srq;
use super::{
    Buffer, Completion, CqOptions, Device, ProtectionDomain, QpId, QpOptions, QueuePair,
    SharedReceiveQueue, SrqId, SrqOptions, Status,
};
use crate::dispatch::AnyCompletionRing;
use crate::dump::Dump;
use crate::provider::{CompletionRing, Cqe, CqeKind, FastPoll, Handle, WorkQueues};
use crate::{Error, Result, trace};

/// Names a completion queue in a [`DeviceEvent`](super::DeviceEvent).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CqId(pub(crate) u64);

/// A completion queue, and the queue pairs whose sends and receives complete on it.
///
/// The queue and its queue pairs belong to one thread at a time and move together, so posting and
/// polling take no lock. Dropping the queue destroys the queue pairs, with whatever they have in
/// flight. It owns its shared receive queues in the same way.
pub struct CompletionQueue {
    ring: ManuallyDrop<AnyCompletionRing>,
    /// The queue pairs, indexed by [`QpId::index`].
    qps: Vec<Option<Box<Qp>>>,
    /// What `poll` must return before it reads the ring again: errors, WRs that were flushed in
    /// software, and CQEs that were drained when a queue pair was destroyed.
    backlog: VecDeque<Result<Completion>>,
    id: CqId,
    handle: Handle,
    depth: u32,
    /// How many CQEs no queue pair has reserved. `None` if the queue may be oversubscribed.
    unreserved: Option<u32>,
    device: Device,
    /// The protection domains of its queue pairs, once each.
    domains: Vec<ProtectionDomain>,
    process: Process,
    /// The shared receive queues, indexed by [`SrqId::index`].
    srqs: Vec<Option<Box<Srq>>>,
}

impl CompletionQueue {
    pub(super) fn new(device: &Device, options: &CqOptions) -> Result<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(1);
        let (depth, most) = (options.depth, device.capabilities().max_cq_depth);
        if !(1..=most).contains(&depth) {
            return Err(error!(InvalidInput, "a completion queue {depth} deep; use 1 to {most}"));
        }
        let id = CqId(CREATED.fetch_add(1, Ordering::Relaxed));
        let (handle, ring) = device.provider().create_cq(id, depth)?;
        Ok(Self {
            ring: ManuallyDrop::new(trace::Cq::wrap(ring, device.name(), id)),
            qps: Vec::new(),
            backlog: VecDeque::new(),
            id,
            handle,
            depth,
            unreserved: (!options.oversubscribe).then_some(depth),
            device: device.clone(),
            domains: Vec::new(),
            process: Process::current(),
            srqs: Vec::new(),
        })
    }

    /// The name by which device events refer to this queue.
    pub fn id(&self) -> CqId {
        self.id
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Creates a queue pair that completes here. It takes receives at once, and other requests
    /// when it is [connected](QueuePair::connect).
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp(&mut self, domain: &ProtectionDomain, options: &QpOptions) -> Result<QpId> {
        self.check_domain(domain)?;
        let limits = options.own_limits();
        limits.check(self.device.capabilities())?;
        let srq = options.srq.map(|id| self.srq(id)).transpose()?.map(|srq| &*srq.0);
        if srq.is_some_and(|srq| srq.domain_id != domain.0.id) {
            return Err(error!(
                InvalidInput,
                "the queue pair and its shared receive queue are in different protection domains"
            ));
        }
        let srq = srq.map(|srq| srq.handle);
        // When a queue pair fails, every request completes, signaled or not.
        let needed = limits.send_depth.saturating_add(limits.receive_depth);
        self.check_room("queue pair", needed)?;
        let index = self.qps.iter().position(Option::is_none).unwrap_or(self.qps.len());
        let id = QpId::new(index as u32);
        let qp = Qp::create(&mut self.ring, domain, id, options, srq)
            .map_err(|error| error.about(self.device.name()))?;
        self.unreserved = self.unreserved.map(|left| left - needed);
        match self.qps.get_mut(index) {
            Some(slot) => *slot = Some(qp),
            None => self.qps.push(Some(qp)),
        }
        if !self.domains.iter().any(|known| known.0.id == domain.0.id) {
            self.domains.push(domain.clone());
        }
        Ok(id)
    }

    fn check_domain(&self, domain: &ProtectionDomain) -> Result<()> {
        if !domain.device().is(&self.device) {
            return Err(error!(
                InvalidInput,
                "the protection domain and the completion queue come from different `Device`s"
            ));
        }
        Ok(())
    }

    /// Refuses a new queue, of the kind `what`, whose completions might not fit.
    fn check_room(&self, what: &str, needed: u32) -> Result<()> {
        match self.unreserved {
            Some(left) if left < needed => Err(error!(
                Exhausted,
                "the {what} needs room for {needed} completions, and {left} of the completion \
                 queue's {} are left; make that deeper, or the {what} shallower",
                self.depth
            )),
            _ => Ok(()),
        }
    }

    /// Borrows one of its queue pairs, to connect it or to post.
    #[inline(always)]
    pub fn qp(&mut self, id: QpId) -> Result<QueuePair<'_>> {
        match self.qps.get_mut(id.index()) {
            Some(Some(qp)) if qp.id == id => Ok(QueuePair(qp)),
            _ => Err(no_such_qp(id)),
        }
    }

    /// As [`qp`](Self::qp), without the checks, which take ten instructions.
    ///
    /// # Safety
    ///
    /// `id` must name a queue pair that this queue created, and has not destroyed.
    #[inline(always)]
    pub unsafe fn qp_unchecked(&mut self, id: QpId) -> QueuePair<'_> {
        debug_assert!(self.qp(id).is_ok());
        // SAFETY: by the caller's promise, the queue pair is at its index.
        QueuePair(unsafe { self.qps.get_unchecked_mut(id.index()).as_mut().unwrap_unchecked() })
    }

    /// How many packets one of its queue pairs has sent again, if the device tells.
    pub fn retransmissions(&self, id: QpId) -> Option<u64> {
        let qp = self.qps.get(id.index())?.as_ref().filter(|qp| qp.id == id)?;
        self.device.control().retransmissions(qp.handle)
    }

    /// Describes one of its queue pairs for a bug report: its state, and its rings and doorbell
    /// records around the latest requests. The text holds keys and inline data, and its form may
    /// change. It changes nothing, and calls neither the kernel nor the device.
    pub fn dump(&self, id: QpId) -> Result<String> {
        let qp = self.qps.get(id.index()).and_then(Option::as_ref);
        let mut dump = Dump::default();
        let qp = qp.filter(|qp| qp.id == id).ok_or_else(|| no_such_qp(id))?;
        qp.dump(&mut dump);
        if let Some(srq) = qp.srq.and_then(|srq| self.srqs[srq.index()].as_ref()) {
            srq.dump(&mut dump);
        }
        self.ring.dump(&mut dump);
        Ok(dump.0)
    }

    #[cfg(fuzzing)]
    pub(crate) fn cursor(&self) -> Option<crate::provider::RingCursor> {
        self.ring.cursor()
    }

    /// Destroys a queue pair. Each of its outstanding requests still yields a completion here: with
    /// the status that the device had reported, or else [`Status::Flushed`]. If this call fails,
    /// the queue pair remains.
    ///
    /// One that has a shared receive queue is aborted first. On mlx5 the call then waits, for at most
    /// a second, until the NIC has given up the receive that the queue pair was filling.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy_qp(&mut self, id: QpId) -> Result<()> {
        self.qp(id)?.0.give_up_shared_receive();
        self.qp(id)?.0.abort_handle.destroy_qp()?;
        // The handle may already name another thread's queue pair, and must not be used again.
        self.qp(id)?.0.stopped = true;

        // The queue pair's index and QPN can be reused only when the ring holds none of its CQEs.
        // The device has written them all by now.
        self.read_ahead();
        self.ring.forget_qp(id);

        if let Some(mut qp) = self.qps[id.index()].take() {
            let ended = qp.send.retire_all().into_iter().chain(qp.receive.retire_all());
            self.backlog.extend(ended.map(|ended| Ok(ended.into_failure(id, Status::Flushed))));
            let reserved = qp.limits.send_depth + qp.limits.receive_depth;
            self.unreserved = self.unreserved.map(|left| left + reserved);
            qp.release();
        }
        self.domains
            .retain(|domain| self.qps.iter().flatten().any(|qp| qp.domain_id == domain.0.id));
        Ok(())
    }

    /// Moves the ring's CQEs to the backlog. The device may go on adding more, so this needs a bound.
    pub(super) fn read_ahead(&mut self) {
        let bound: u64 = self.qps.iter().flatten().map(|qp| outstanding(qp)).sum();
        let shared: u64 = self.srqs.iter().flatten().map(|srq| u64::from(srq.outstanding())).sum();
        for _ in 0..bound + shared + u64::from(self.depth) {
            let Some(cqe) = self.ring.next() else { break };
            let completion = self.complete(cqe).map(Ok);
            self.backlog.extend(completion);
        }
    }

    /// Creates a shared receive queue, for queue pairs of `domain` that complete here.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&mut self, domain: &ProtectionDomain, options: &SrqOptions) -> Result<SrqId> {
        self.check_domain(domain)?;
        let (depth, most) = (options.depth, self.device.capabilities().max_srq_depth);
        if most == 0 {
            return Err(error!(Unsupported, "{} has no shared receive queues", self.device.name()));
        }
        if !(1..=most).contains(&depth) {
            return Err(error!(
                InvalidInput,
                "a shared receive queue {depth} deep; use 1 to {most}"
            ));
        }
        self.check_room("shared receive queue", depth)?;
        let index = self.srqs.iter().position(Option::is_none).unwrap_or(self.srqs.len());
        let id = SrqId::new(index as u32);
        let srq = Srq::create(&mut self.ring, domain, id, depth)
            .map_err(|error| error.about(self.device.name()))?;
        self.unreserved = self.unreserved.map(|left| left - depth);
        match self.srqs.get_mut(index) {
            Some(slot) => *slot = Some(srq),
            None => self.srqs.push(Some(srq)),
        }
        Ok(id)
    }

    /// Borrows one of its shared receive queues, to post to it or to arm it.
    #[inline(always)]
    pub fn srq(&mut self, id: SrqId) -> Result<SharedReceiveQueue<'_>> {
        match self.srqs.get_mut(id.index()) {
            Some(Some(srq)) if srq.id == id => Ok(SharedReceiveQueue(srq)),
            _ => Err(no_such_srq(id)),
        }
    }

    /// Destroys a shared receive queue, whose queue pairs must have been destroyed. If this call
    /// fails, the queue remains.
    ///
    /// Returns the wr_id and the buffer of each receive that has not completed, in any order. They
    /// belong to no queue pair, and so yield no completion.
    #[doc(alias = "ibv_destroy_srq")]
    pub fn destroy_srq(&mut self, id: SrqId) -> Result<Vec<(u64, Buffer)>> {
        let &mut Srq { handle, depth, .. } = self.srq(id)?.0;
        if let Some(user) = self.qps.iter().flatten().find(|qp| qp.srq == Some(id)) {
            return Err(error!(
                InvalidInput,
                "{:?} receives from {id:?}; destroy it first", user.id
            ));
        }
        self.device.control().destroy_srq(handle)?;
        self.ring.forget_srq(id);
        self.unreserved = self.unreserved.map(|left| left + depth);
        Ok(self.srqs[id.index()].take().map(|srq| srq.release()).unwrap_or_default())
    }

    /// Takes the next completion, without waiting. The completions of a queue pair's own send or
    /// receive queue come in the order of posting.
    ///
    /// A failed request is a completion too. An `Err` means that the device has garbled, skipped,
    /// repeated or reordered a CQE, or would not stop a queue pair that has failed. If the CQE
    /// names a queue pair, that queue pair fails, and its requests follow as [`Status::Flushed`]:
    /// on rxe, once it is destroyed. On bnxt an `Err` also reports an overrun, which fails every
    /// queue pair here. On mlx5 a repeated receive CQE can go unnoticed if the receive ring is
    /// full.
    ///
    /// Polling frees no memory. [`wait`](Self::wait) frees a registration that was dropped in
    /// flight.
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll"))]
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
        self.poll_slow(&mut found).map(|()| found)
    }

    #[inline(never)]
    fn poll_slow(&mut self, found: &mut Option<Completion>) -> Result<()> {
        while found.is_none() {
            *found = match self.backlog.pop_front() {
                Some(outcome) => Some(outcome?),
                None => match self.ring.next() {
                    Some(cqe) => self.complete(cqe),
                    None => break,
                },
            };
        }
        Ok(())
    }

    /// Whether `soft` has sent or received packets since the last call. Other devices always return
    /// false.
    ///
    /// A poll of `soft` does the device's work. So while this is true, a loop that finds no
    /// completion should go on polling: if it slept, the work would only pass to another thread.
    pub fn moved_packets(&mut self) -> bool {
        self.ring.moved_packets()
    }

    /// Frees each [`Registration`](super::Registration) and [`FrozenBuffer`](super::FrozenBuffer)
    /// that was dropped while requests used it, if those requests have since been polled.
    ///
    /// [`wait`](Self::wait) and [`arm`](Self::arm) do this themselves. A loop that only calls
    /// [`poll`](Self::poll) should call it now and then.
    #[inline]
    pub fn free_dropped_memory(&self) {
        #[inline(never)]
        fn sweep(domains: &[ProtectionDomain]) {
            domains.iter().for_each(|domain| domain.0.deferred_free.sweep_after_polling());
        }
        // Nearly every queue has one domain, and then needs no loop.
        match &self.domains[..] {
            [only] => only.0.deferred_free.sweep_after_polling(),
            domains => sweep(domains),
        }
    }

    /// Takes the next completion, sleeping for up to `timeout` until there is one.
    ///
    /// It also frees the memory that was dropped while requests used it, if those have ended.
    #[doc(alias = "ibv_get_cq_event")]
    pub fn wait(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let found = self.poll_or_sleep(timeout);
        self.free_dropped_memory();
        found
    }

    fn poll_or_sleep(&mut self, timeout: Duration) -> Result<Option<Completion>> {
        let start = clock::now();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(Some(completion));
            }
            let Some(left) = timeout.checked_sub(clock::since(start)) else { return Ok(None) };
            self.free_dropped_memory();
            if let Some(cqe) = self.ring.sleep(left)?
                && let Some(completion) = self.complete(cqe)
            {
                return Ok(Some(completion));
            }
        }
    }

    /// Makes the queue's file descriptor unreadable until the next completion comes, for an event
    /// loop.
    ///
    /// Completions that came before do not count. So arm, then poll until there are none, and
    /// only then sleep. A wake-up may find nothing.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&mut self) -> Result<()> {
        self.free_dropped_memory();
        self.ring.arm(false)
    }

    /// As [`arm`](Self::arm), but only a failure or a [solicited](super::Request::solicited)
    /// receive need wake it. On rxe every completion does.
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.free_dropped_memory();
        self.ring.arm(true)
    }

    /// Retires the WR that a CQE names. Returns `None` if the WR succeeded and was unsignaled, or
    /// if the outcome has gone into the backlog.
    #[inline(always)]
    fn complete(&mut self, Cqe { qp: index, position, kind }: Cqe) -> Option<Completion> {
        let qp = self.qps.get_mut(index as usize).and_then(Option::as_deref_mut);
        let completion = match kind {
            CqeKind::Sent => return self.complete_send(index, position),
            CqeKind::Received { len, immediate, written } => qp.and_then(|qp| {
                let done = qp.receive.retire(position)?.into_success(qp.id);
                Some(done.of_message(len, immediate, written))
            }),
            CqeKind::Failed { queue, status, vendor_error } => {
                qp.and_then(|qp| qp.fail(queue, position, status, vendor_error))
            }
            CqeKind::Abandoned => {
                qp?.flush(&mut self.backlog);
                return None;
            }
            CqeKind::Overrun => {
                self.overrun();
                return None;
            }
            CqeKind::Unknown(opcode) => {
                self.unknown(opcode);
                return None;
            }
        };
        completion.or_else(|| self.complete_shared(Cqe { qp: index, position, kind }))
    }

    /// As [`complete`](Self::complete), for a CQE that names nothing in its queue pair's own tables.
    /// Looking here last spares other queue pairs the test for a shared queue.
    #[inline(never)]
    fn complete_shared(&mut self, Cqe { qp: index, position, kind }: Cqe) -> Option<Completion> {
        let qp = self.qps.get_mut(index as usize).and_then(Option::as_deref_mut);
        let completion =
            qp.and_then(|qp| self.srqs[qp.srq?.index()].as_mut()?.complete(qp, position, kind));
        if completion.is_none() {
            self.reject_cqe(index, position);
        }
        completion
    }

    /// As [`complete`](Self::complete), for a send WR that succeeded.
    #[inline(always)]
    fn complete_send(&mut self, index: u32, position: u32) -> Option<Completion> {
        if let Some(Some(qp)) = self.qps.get_mut(index as usize)
            && let Some(ended) = qp.send.retire(position)
        {
            if ended.summary.is_reported() {
                return Some(ended.into_success(qp.id));
            }
            // Only a reported WR holds a buffer. Forgetting spares the poll the test for one.
            std::mem::forget(ended);
        } else {
            self.reject_cqe(index, position);
        }
        None
    }

    /// Handles a CQE that names no outstanding WR, or that skips a signaled one. Nothing now tells
    /// what has become of the queue pair's WRs, so the queue pair is moved to the error state and
    /// they are flushed in software.
    #[cold]
    fn reject_cqe(&mut self, index: u32, position: u32) {
        let qp = self.qps.get_mut(index as usize).and_then(Option::as_deref_mut);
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

fn outstanding(qp: &Qp) -> u64 {
    qp.send.outstanding() + qp.receive.outstanding()
}

#[cold]
fn no_such_qp(id: QpId) -> Error {
    error!(NotFound, "{id:?} was destroyed, or belongs to another completion queue")
}

#[cold]
fn no_such_srq(id: SrqId) -> Error {
    error!(NotFound, "{id:?} was destroyed, or belongs to another completion queue")
}

impl AsFd for CompletionQueue {
    /// The descriptor that becomes readable after [`arm`](Self::arm). Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.fd()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The device's objects are the parent's, so a forked child drops only its own copies.
            self.qps.clear();
            self.srqs.clear();
            // SAFETY: the field is not used again, and no device writes this process's pages.
            return unsafe { ManuallyDrop::drop(&mut self.ring) };
        }
        self.qps.drain(..).flatten().for_each(Qp::destroy_or_leak);
        self.srqs.drain(..).flatten().for_each(Srq::destroy_or_leak);
        match self.device.control().destroy_cq(self.handle) {
            // SAFETY: the field is not used again.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.ring) },
            Err(error) => log!(WARN, %error, "leaking a completion queue"),
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("device", &self.device.name())
            .field("depth", &self.depth)
            .field("queue_pairs", &self.qps.iter().flatten().count())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::{DeviceOptions, Progress, Request};
    use super::*;
    use crate::provider::Queue;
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
                    _ => CqeKind::Received { len: 1, immediate: None, written: false },
                };
                let completion = cq.complete(Cqe { qp: id.tag(), position, kind });
                cq.backlog.extend(completion.map(Ok));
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
                    7..13 => CqeKind::Received { len: 9, immediate: None, written: false },
                    13 => CqeKind::Failed { queue: Queue::Receive, status: Status::Fatal, vendor_error: 0 },
                    14 => CqeKind::Sent,
                    _ => {
                        cq.destroy_qp(qps[qp]).ok();
                        continue;
                    }
                };
                if let Some(done) = cq.complete(Cqe { qp: qps[qp].tag(), position, kind }) {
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
