//! Completion queues, which own their queue pairs and shared receive queues.

use std::fmt;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, clock, error, log};

use super::address::check_qkey;
use super::buffer::ReceiveKey;
use super::poller::Poller;
use super::queue_pair::{Blueprint, Qp};
use super::site::Site;
use super::srq::Srq;
use super::{
    Buffer, Completion, CqOptions, DatagramQueuePair, Device, ProtectionDomain, QpId, QpOptions,
    QueueLimits, QueuePair, SharedReceiveQueue, SrqId, SrqOptions,
};
use crate::dump::Dump;
use crate::provider::{CompletionRing, Handle, NewQp, QpInit, Transport, WorkQueues};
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
    pub(super) poller: Poller,
    id: CqId,
    handle: Handle,
    /// How many CQEs no queue has reserved. `None` if the queue may be oversubscribed.
    unreserved: Option<u32>,
    /// The protection domains of its queue pairs, once each.
    domains: Vec<ProtectionDomain>,
    process: Process,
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
            poller: Poller::new(trace::Cq::wrap(ring, device.name(), id), depth, device.clone()),
            id,
            handle,
            unreserved: (!options.oversubscribe).then_some(depth),
            domains: Vec::new(),
            process: Process::current(),
        })
    }

    /// The name by which device events refer to this queue.
    pub fn id(&self) -> CqId {
        self.id
    }

    /// Its device.
    pub fn device(&self) -> &Device {
        &self.poller.device
    }

    /// Creates a reliable-connection queue pair that completes here. It takes receives at once, and
    /// other requests when it is [connected](QueuePair::connect).
    #[doc(alias = "ibv_create_qp")]
    pub fn create_qp(&mut self, domain: &ProtectionDomain, options: &QpOptions) -> Result<QpId> {
        self.add_qp(domain, options, None)
    }

    /// Creates a UD queue pair that completes here, and is ready at once. It receives the datagrams
    /// that carry `qkey`, whose top bit must be clear.
    #[doc(alias("IBV_QPT_UD", "IBV_QP_QKEY"))]
    pub fn create_datagram_qp(
        &mut self,
        domain: &ProtectionDomain,
        options: &QpOptions,
        qkey: u32,
    ) -> Result<QpId> {
        check_qkey(qkey)?;
        self.add_qp(domain, options, Some(qkey))
    }

    fn add_qp(
        &mut self,
        domain: &ProtectionDomain,
        options: &QpOptions,
        qkey: Option<u32>,
    ) -> Result<QpId> {
        self.check_domain(domain)?;
        let (limits, transport) =
            (options.own_limits(), qkey.map_or(Transport::Rc, |_| Transport::Ud));
        limits.check(self.device().capabilities())?;
        let srq = options.srq.map(|id| self.srq_for(id, domain, transport)).transpose()?;
        self.check_room("queue pair", completions_of(limits))?;
        let id = QpId::from_bits(self.poller.qps.new_id());
        let init = QpInit { pd: domain.0.handle, id, transport, limits, srq };
        let blueprint = Blueprint { init, options: options.clone(), qkey };
        let qp = Qp::create(&mut self.poller.ring, domain, blueprint)
            .map_err(|error| error.about(self.device().name()))?;
        self.unreserved = self.unreserved.map(|left| left - completions_of(limits));
        self.poller.qps.insert(id.index(), qp);
        if !self.domains.iter().any(|known| known.0.id == domain.0.id) {
            self.domains.push(domain.clone());
        }
        Ok(id)
    }

    fn check_domain(&self, domain: &ProtectionDomain) -> Result<()> {
        if !domain.device().is(self.device()) {
            return Err(error!(
                InvalidInput,
                "the protection domain and the completion queue come from different `Device`s"
            ));
        }
        Ok(())
    }

    /// The handle of a shared receive queue, if it can serve such a queue pair.
    fn srq_for(
        &mut self,
        id: SrqId,
        domain: &ProtectionDomain,
        transport: Transport,
    ) -> Result<Handle> {
        let srq = self.srq(id)?.0;
        if srq.transport != transport {
            return Err(error!(
                InvalidInput,
                "the shared receive queue is for the other kind of queue pair"
            )
            .remedy("set `SrqOptions::datagrams` for UD queue pairs, and only for those"));
        }
        if srq.key != ReceiveKey::new(domain.0.id, transport) {
            return Err(error!(
                InvalidInput,
                "the queue pair and its shared receive queue are in different protection domains"
            ));
        }
        Ok(srq.handle)
    }

    /// Refuses a new queue, of the kind `what`, whose completions might not fit.
    fn check_room(&self, what: &str, needed: u32) -> Result<()> {
        match self.unreserved {
            Some(left) if left < needed => Err(error!(
                Exhausted,
                "the {what} needs room for {needed} completions, and {left} of the completion \
                 queue's {} are left; make that deeper, or the {what} shallower",
                self.poller.depth
            )),
            _ => Ok(()),
        }
    }

    /// Borrows one of its reliable-connection queue pairs, to connect it or to post.
    #[inline(always)]
    pub fn qp(&mut self, id: QpId) -> Result<QueuePair<'_>> {
        match self.poller.qps.get_mut(id.index()) {
            Some(qp) if qp.id_if_reliable == id => Ok(QueuePair(qp)),
            _ => Err(no_such_qp(id)),
        }
    }

    /// Borrows one of its UD queue pairs.
    #[inline(always)]
    pub fn datagram_qp(&mut self, id: QpId) -> Result<DatagramQueuePair<'_>> {
        match self.poller.qps.get_mut(id.index()) {
            Some(qp) if qp.id == id && qp.takes_datagrams() => Ok(DatagramQueuePair(qp)),
            _ => Err(no_such_qp(id)),
        }
    }

    /// A queue pair of either kind.
    fn any_qp(&mut self, id: QpId) -> Result<&mut Qp> {
        self.poller.qps.get_mut(id.index()).filter(|qp| qp.id == id).ok_or_else(|| no_such_qp(id))
    }

    /// As [`qp`](Self::qp), without the checks, which take ten instructions.
    ///
    /// # Safety
    ///
    /// `id` must come from this queue's [`create_qp`](Self::create_qp), and not have been destroyed.
    #[inline(always)]
    pub unsafe fn qp_unchecked(&mut self, id: QpId) -> QueuePair<'_> {
        debug_assert!(self.qp(id).is_ok());
        // SAFETY: by the caller's promise, the queue pair is at its index.
        QueuePair(unsafe { self.poller.qps.get_unchecked_mut(id.index()) })
    }

    /// How many packets one of its queue pairs has sent again, if the device tells.
    pub fn retransmissions(&self, id: QpId) -> Option<u64> {
        let qp = self.poller.qps.get(id.index()).filter(|qp| qp.id == id)?;
        self.device().control().retransmissions(qp.handle)
    }

    /// Describes one of its queue pairs for a bug report: its state, and its rings and doorbell
    /// records around the latest requests. The text holds keys and inline data, and its form may
    /// change. It changes nothing, and calls neither the kernel nor the device.
    pub fn dump(&self, id: QpId) -> Result<String> {
        let qp = self.poller.qps.get(id.index());
        let mut dump = Dump::default();
        let qp = qp.filter(|qp| qp.id == id).ok_or_else(|| no_such_qp(id))?;
        qp.dump(&mut dump);
        if let Some(srq) = qp.srq.and_then(|srq| self.poller.srqs.get(srq.index())) {
            srq.dump(&mut dump);
        }
        self.poller.ring.dump(&mut dump);
        Ok(dump.0)
    }

    #[cfg(fuzzing)]
    pub(crate) fn cursor(&self) -> Option<crate::provider::RingCursor> {
        self.poller.ring.cursor()
    }

    /// Destroys a queue pair. Each of its outstanding requests still yields a completion here: with
    /// the status that the device had reported, or else [`Flushed`](super::Status::Flushed). If this call fails,
    /// the queue pair remains.
    ///
    /// One that has a shared receive queue is aborted first. On mlx5 the call then waits, for at most
    /// a second, until the NIC has given up the receive that the queue pair was filling.
    #[doc(alias = "ibv_destroy_qp")]
    pub fn destroy_qp(&mut self, id: QpId) -> Result<()> {
        self.destroy_on_device(id)?;
        if let Some(qp) = self.poller.qps.remove(id.index()) {
            self.unreserved = self.unreserved.map(|left| left + completions_of(qp.limits));
            qp.release();
        }
        let qps = &self.poller.qps;
        self.domains.retain(|domain| qps.iter().any(|qp| qp.domain_id == domain.0.id));
        Ok(())
    }

    /// Destroys the device's queue pair, if it still exists, and ends its requests.
    fn destroy_on_device(&mut self, id: QpId) -> Result<()> {
        let qp = self.any_qp(id)?;
        qp.give_up_shared_receive();
        qp.abort_handle.destroy_qp()?;
        // The handle may already name another thread's queue pair, and must not be used again.
        qp.stopped = true;
        self.poller.evict(id);
        self.poller.ring.forget_qp(id);
        Ok(())
    }

    /// Makes a queue pair of either kind as it was when it was created, whether or not it has
    /// failed. Its outstanding requests end as in [`destroy_qp`](Self::destroy_qp), and are polled
    /// before any later one. Its unread events are discarded.
    ///
    /// It keeps its id and its options, but has a new endpoint to give to its peers. The number in
    /// that may change. Its port is chosen again, unless its settings name one. If this call fails,
    /// it can be made again.
    #[doc(alias = "IBV_QPS_RESET")]
    pub fn reset_qp(&mut self, id: QpId) -> Result<()> {
        let device = self.device().clone();
        let qp = self.any_qp(id)?;
        let about = |error: Error| error.about(device.name());
        let site = Site::survey(&device, &qp.blueprint).map_err(about)?;
        qp.lease.end();
        let done = if qp.queues.can_reset() {
            self.restart_qp(id, site)
        } else {
            self.replace_qp(id, site)
        };
        done.map_err(about)
    }

    fn restart_qp(&mut self, id: QpId, site: Site) -> Result<()> {
        let qp = self.any_qp(id)?;
        qp.give_up_shared_receive();
        // If the reset fails, this leaves a failed queue pair, and none whose state is unknown.
        qp.stop()?;
        let (handle, abort_handle) = (qp.handle, qp.abort_handle.clone());
        abort_handle.suspended(|| {
            self.device().control().reset_qp(handle)?;
            self.poller.evict(id);
            self.begin_again(id, site, None)
        })
    }

    fn replace_qp(&mut self, id: QpId, site: Site) -> Result<()> {
        self.destroy_on_device(id)?;
        let qp = self.any_qp(id)?;
        qp.close();
        let (init, abort_handle) = (qp.blueprint.init, qp.abort_handle.clone());
        self.poller.ring.reuse_id(id);
        let new = self.poller.ring.create_qp(&init)?;
        let handle = new.handle;
        let started = self.begin_again(id, site, Some(new));
        abort_handle.retarget(self.device(), handle);
        started
    }

    fn begin_again(&mut self, id: QpId, site: Site, replacement: Option<NewQp>) -> Result<()> {
        let old = self.poller.qps.remove(id.index()).ok_or_else(|| no_such_qp(id))?;
        let mut qp = old.reborn(site, replacement);
        let started = qp.start();
        if started.is_err() {
            // It has no WR to stop, and from RESET it could not be moved to the error state.
            qp.stopped = true;
            qp.close();
        }
        self.poller.qps.insert(id.index(), qp);
        started
    }

    /// Creates a shared receive queue, for queue pairs of `domain` that complete here.
    #[doc(alias = "ibv_create_srq")]
    pub fn create_srq(&mut self, domain: &ProtectionDomain, options: &SrqOptions) -> Result<SrqId> {
        self.check_domain(domain)?;
        let (depth, most) = (options.depth, self.device().capabilities().max_srq_depth);
        if most == 0 {
            return Err(error!(
                Unsupported,
                "{} has no shared receive queues",
                self.device().name()
            ));
        }
        if !(1..=most).contains(&depth) {
            return Err(error!(
                InvalidInput,
                "a shared receive queue {depth} deep; use 1 to {most}"
            ));
        }
        self.check_room("shared receive queue", depth)?;
        let id = SrqId(self.poller.srqs.new_id());
        let transport = if options.datagrams { Transport::Ud } else { Transport::Rc };
        let srq = Srq::create(&mut self.poller.ring, domain, id, depth, transport)
            .map_err(|error| error.about(self.device().name()))?;
        self.unreserved = self.unreserved.map(|left| left - depth);
        self.poller.srqs.insert(id.index(), srq);
        Ok(id)
    }

    /// Borrows one of its shared receive queues, to post to it or to arm it.
    #[inline(always)]
    pub fn srq(&mut self, id: SrqId) -> Result<SharedReceiveQueue<'_>> {
        match self.poller.srqs.get_mut(id.index()) {
            Some(srq) if srq.id == id => Ok(SharedReceiveQueue(srq)),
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
        if let Some(user) = self.poller.qps.iter().find(|qp| qp.srq == Some(id)) {
            return Err(error!(
                InvalidInput,
                "{:?} receives from {id:?}; destroy it first", user.id
            ));
        }
        self.device().control().destroy_srq(handle)?;
        self.poller.ring.forget_srq(id);
        self.unreserved = self.unreserved.map(|left| left + depth);
        Ok(self.poller.srqs.remove(id.index()).map(|srq| srq.release()).unwrap_or_default())
    }

    /// Takes the next completion, without waiting. The completions of a queue pair's own send or
    /// receive queue come in the order of posting.
    ///
    /// A failed request is a completion too. An `Err` means that the device has garbled, skipped,
    /// repeated or reordered a CQE, or would not stop a queue pair that has failed. If the CQE
    /// names a queue pair, that queue pair fails, and its requests follow as flushed:
    /// on rxe, once it is destroyed or reset. On bnxt an `Err` also reports an overrun, which fails every
    /// queue pair here. On mlx5 a repeated receive CQE can go unnoticed if the receive ring is
    /// full.
    ///
    /// Polling frees no memory. [`wait`](Self::wait) frees a registration that was dropped in
    /// flight.
    #[inline(always)]
    #[doc(alias("ibv_poll_cq", "ibv_start_poll"))]
    pub fn poll(&mut self) -> Result<Option<Completion>> {
        self.poller.poll()
    }

    /// As [`poll`](Self::poll), for a queue in which a receive is likely to be next. That costs less, and
    /// any other completion more.
    ///
    /// It takes only what is there already, and does not drive `soft`. So when it finds nothing, go on
    /// with `poll` or [`wait`](Self::wait).
    #[inline(always)]
    pub fn poll_receive(&mut self) -> Result<Option<Completion>> {
        self.poller.poll_receive()
    }

    /// Whether `soft` has sent or received packets since the last call. Other devices always return
    /// false.
    ///
    /// A poll of `soft` does the device's work. So while this is true, a loop that finds no
    /// completion should go on polling: if it slept, the work would only pass to another thread.
    pub fn moved_packets(&mut self) -> bool {
        self.poller.ring.moved_packets()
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
            if let Some(completion) = self.poller.sleep(left)? {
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
        self.poller.ring.arm(false)
    }

    /// As [`arm`](Self::arm), but only a failure or a [solicited](super::Request::solicited)
    /// receive need wake it. On rxe every completion does.
    pub fn arm_solicited(&mut self) -> Result<()> {
        self.free_dropped_memory();
        self.poller.ring.arm(true)
    }
}

/// The room that a queue pair reserves. When it fails, every request completes, signaled or not.
fn completions_of(limits: QueueLimits) -> u32 {
    limits.send_depth.saturating_add(limits.receive_depth)
}

#[cold]
fn no_such_qp(id: QpId) -> Error {
    error!(
        NotFound,
        "{id:?} was destroyed, belongs to another completion queue, or is of the other kind"
    )
}

#[cold]
fn no_such_srq(id: SrqId) -> Error {
    error!(NotFound, "{id:?} was destroyed, or belongs to another completion queue")
}

impl AsFd for CompletionQueue {
    /// The descriptor that becomes readable after [`arm`](Self::arm). Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.ring.fd()
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // The device's objects are the parent's, so a forked child drops only its own copies.
            self.poller.qps.drain().for_each(drop);
            self.poller.srqs.drain().for_each(drop);
            // SAFETY: the field is not used again, and no device writes this process's pages.
            return unsafe { ManuallyDrop::drop(&mut self.poller.ring) };
        }
        self.poller.qps.drain().for_each(Qp::destroy_or_leak);
        self.poller.srqs.drain().for_each(Srq::destroy_or_leak);
        match self.device().control().destroy_cq(self.handle) {
            // SAFETY: the field is not used again.
            Ok(()) => unsafe { ManuallyDrop::drop(&mut self.poller.ring) },
            Err(error) => log!(WARN, %error, "leaking a completion queue"),
        }
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("device", &self.device().name())
            .field("depth", &self.poller.depth)
            .field("queue_pairs", &self.poller.qps.iter().count())
            .finish()
    }
}
