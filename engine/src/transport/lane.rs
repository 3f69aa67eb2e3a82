//! One queue pair of a connection, and the `Sender` that posts on it.

use super::credits::Credits;
use super::mailbox::{self, MailboxKey};
use super::waiters::Waiters;
use super::window::{Flags, SendWindow};
use super::wr_id::WrId;
use super::{Guard, RailIx, Rails, SlotId, Statistics, Wr};
use crate::verbs::{self, Payload, QpId, QueuePair, Refused, Remote, Request, Sink};

/// A lane that belongs to a [`Connection`](super::Connection) has a live queue pair on its rail:
/// `setup.rs` takes a lane out whenever it destroys one.
///
/// The fields that a routine post touches come first.
#[repr(C)]
pub(crate) struct Lane {
    pub(super) qp: QpId,
    pub(super) rail: RailIx,
    /// Which of a key's entries is good on this lane: the index of the peer's device.
    pub(super) remote_device: u8,
    /// The longest transfer that is neither split nor spread, and needs no longer timeout.
    pub(super) longest_routine: u32,
    /// This end's mailbox, where fetched words land.
    pub(super) mailbox: MailboxKey,
    pub(super) window: SendWindow,
    pub(super) waiters: Waiters,
    /// The peer's mailbox, which flush reads and wakes are aimed at.
    pub(super) remote_mailbox: Remote,
    pub(super) path: Option<verbs::Connection>,
}

impl Lane {
    pub(super) fn new(qp: QpId, rail: RailIx, depth: u32, mailbox: MailboxKey) -> Self {
        Self {
            qp,
            rail,
            remote_device: 0,
            longest_routine: 0,
            mailbox,
            window: SendWindow::new(depth as u16),
            waiters: Waiters::default(),
            remote_mailbox: Remote::default(),
            path: None,
        }
    }

    /// Finds its queue pair, for one post or for many.
    #[inline(always)]
    pub(super) fn sender<'a>(&'a mut self, rails: &'a mut Rails) -> Sender<'a> {
        // SAFETY: only a connection calls this, for one of its lanes, and a worker has one set of
        // rails. So the rail exists, and its CQ has the queue pair.
        unsafe {
            let rail = rails.get_unchecked_mut(self.rail);
            let credits = &mut rail.credits;
            Sender { qp: rail.cq.qp_unchecked(self.qp), credits, lane: self }
        }
    }

    /// Rings for the WRs that were deferred, unless the doorbell is held.
    #[inline(always)]
    pub(super) fn ring(&mut self, rails: &mut Rails) {
        if self.window.take_doorbell() {
            self.sender(rails).qp.ring_deferred();
        }
    }

    /// Posts a flush, if the rail has a credit for one. Tells whether it had. The doorbell rings for
    /// any deferred WRs too.
    #[inline(always)]
    pub(super) fn post_flush(&mut self, rails: &mut Rails) -> Result<bool, Refused> {
        let mut sender = self.sender(rails);
        if sender.lane.window.ack_implies_placed() || !sender.takes(Wr::FLUSH_READ, 0) {
            return self.post_planned_flush(rails);
        }
        sender.post_flush_read(Wr::FLUSH_READ).map(|()| true)
    }

    #[inline(never)]
    fn post_planned_flush(&mut self, rails: &mut Rails) -> Result<bool, Refused> {
        if !rails[self.rail].credits.allow_flush() {
            return Ok(false);
        }
        let mut sender = self.sender(rails);
        let to = sender.lane.remote_mailbox;
        match sender.lane.window.ack_implies_placed() {
            // An empty write costs such a peer less than a read.
            true => sender.post(Wr::internal_write(), Request::write((), to))?,
            false => sender.post_flush_read(Wr { is_planned: true, ..Wr::FLUSH_READ })?,
        }
        Ok(true)
    }

    /// Has `slot` wait until WR `number` is placed. Tells whether that takes a flush.
    #[inline(always)]
    pub(super) fn add_waiter(&mut self, number: u64, slot: SlotId) -> bool {
        self.waiters.push(number, slot);
        let needs_flush = !self.window.flushes(number);
        if needs_flush {
            self.window.want(number);
        }
        needs_flush
    }

    #[inline(always)]
    pub fn window(&self) -> &SendWindow {
        &self.window
    }

    #[inline(always)]
    pub fn window_mut(&mut self) -> &mut SendWindow {
        &mut self.window
    }

    pub fn qp(&self) -> QpId {
        self.qp
    }

    #[inline(always)]
    pub fn rail(&self) -> RailIx {
        self.rail
    }

    #[inline(always)]
    pub fn remote_device(&self) -> usize {
        self.remote_device.into()
    }

    /// The addresses and MTU of its queue pair, once that is connected.
    pub fn path(&self) -> Option<verbs::Connection> {
        self.path
    }

    pub fn statistics(&self, rails: &Rails) -> Statistics {
        Statistics {
            operations: self.window.posted(),
            rdma_bytes: self.window.bytes(),
            retransmissions: rails[self.rail].cq.retransmissions(self.qp),
            ..Statistics::default()
        }
    }
}

/// A lane that is ready to post: with its queue pair, and the credits of its rail.
///
/// Ask whether it [`takes`](Self::takes) a WR, and then [`post`](Self::post) it.
pub(crate) struct Sender<'a> {
    qp: QueuePair<'a>,
    lane: &'a mut Lane,
    credits: &'a mut Credits,
}

impl Sender<'_> {
    /// Whether `wr` can be posted with no wait, and then `followers` routine WRs. Unless `wr` is
    /// planned, it must be routine itself.
    #[inline(always)]
    pub fn takes(&self, wr: Wr, followers: u8) -> bool {
        let window = &self.lane.window;
        if !wr.is_planned {
            return window.is_routine(wr, followers.into())
                && self.credits.ample() > followers.into();
        }
        let fits = followers == 0 && window.has_room() && window.guard(wr) != Guard::FlushFirst;
        fits && self.credits.left() > 0
    }

    /// Whether `len` bytes make one WR, which may be routine.
    #[inline(always)]
    pub fn takes_whole(&self, len: usize) -> bool {
        len.wrapping_sub(1) < self.lane.longest_routine as usize
    }

    /// The most bytes that a WQE carries inline.
    #[inline(always)]
    pub fn max_inline(&self) -> usize {
        self.qp.limits().inline as usize
    }

    /// Writes the WQE and, unless it is deferred, rings the doorbell.
    #[inline(always)]
    pub fn post<P: Payload>(&mut self, wr: Wr, request: Request<P>) -> Result<(), Refused> {
        let flags = match wr.is_planned {
            true => self.lane.window.plan(wr).signaled_if(self.credits.ample() <= 0),
            false => Flags::routine(wr),
        };
        self.post_with(wr, flags, request)
    }

    #[inline(always)]
    fn post_with<P: Payload>(
        &mut self,
        wr: Wr,
        flags: Flags,
        request: Request<P>,
    ) -> Result<(), Refused> {
        let mut request = request.signaled(flags.signaled);
        if flags.signaled {
            request = request.id(WrId::new(self.lane.window.posted() + 1, wr).0);
        }
        let request = match flags.guard {
            Guard::None => request,
            Guard::StrongOrder => request.strongly_ordered(),
            Guard::Fence | Guard::FlushFirst => request.fenced(),
        };
        if flags.deferred { self.qp.post_deferred(request) } else { self.qp.post(request) }?;
        self.lane.window.on_post(wr, flags);
        self.credits.take(1);
        if let Some(waiter) = wr.waiter {
            if !wr.fetches {
                self.lane.window.want_latest();
            }
            self.lane.waiters.push(self.lane.window.posted(), waiter);
        }
        Ok(())
    }

    /// The most WRs of `bytes` each that [`post_plain`](Self::post_plain) takes now.
    #[inline(always)]
    pub fn plain_ahead(&self, bytes: usize) -> usize {
        self.lane.window.plain_ahead(bytes).min((self.credits.ample() - 1).max(0) as u64) as usize
    }

    /// Posts deferred, unsignaled WRs of `bytes` each until one is refused, and counts them all at once.
    /// Returns how many it posted. A planned WR of the same kind must follow them.
    #[inline(never)]
    pub fn post_plain<P: Payload>(
        &mut self,
        bytes: usize,
        requests: impl ExactSizeIterator<Item = Option<Request<P>>>,
    ) -> usize {
        let (mut count, qp) = (0, &mut self.qp);
        debug_assert!(requests.len() as u64 <= self.lane.window.plain_ahead(bytes));
        for request in requests {
            match request.map(|request| qp.post_deferred(request.signaled(false))) {
                Some(Ok(())) => count += 1,
                _ => break,
            }
        }
        self.lane.window.on_plain_posts(count as u64, bytes);
        self.credits.take(count as i32);
        count
    }

    /// As [`post`](Self::post), for a read or an atomic of `len` bytes, at most 8. They land in the
    /// mailbox, from where the completion takes them to the WR's slot.
    #[inline(always)]
    pub fn fetch_word(
        &mut self,
        wr: Wr,
        len: usize,
        request: impl FnOnce(Sink<'static>) -> Request<Sink<'static>>,
    ) -> Result<(), Refused> {
        let key = self.lane.mailbox;
        let offset = match wr.slot {
            Some(_) => key.fetched_word((self.lane.window.posted() + 1) as u16),
            None => mailbox::FLUSH_SINK,
        };
        // SAFETY: the lane's connection keeps the mailbox until the queue pair is destroyed, and
        // for ever if that fails.
        let sink = unsafe { key.sink(offset, len) };
        self.post(Wr { fetches_word: true, ..wr }, request(sink))
    }

    /// Posts a read of the peer's mailbox, which forces the lane's earlier writes into place.
    #[inline(always)]
    pub fn post_flush_read(&mut self, wr: Wr) -> Result<(), Refused> {
        let from = self.lane.remote_mailbox;
        self.fetch_word(wr, 8, |sink| Request::read(sink, from))
    }

    /// Posts a routine write that may not be placed before the writes ahead of it. A flush read may go
    /// first, so the caller must know that two WRs are routine.
    #[inline(always)]
    pub fn post_ordered<P: Payload>(&mut self, wr: Wr, request: Request<P>) -> Result<(), Refused> {
        let guard = self.lane.window.write_guard();
        if guard == Guard::FlushFirst {
            self.post_flush_read(Wr { deferred: true, ..Wr::FLUSH_READ })?;
        }
        self.post_with(wr, Flags::routine(wr).guarded(guard), request)?;
        if !wr.deferred {
            self.lane.window.on_rung();
        }
        Ok(())
    }

    /// Fails the queue pair, for a caller that has posted part of an operation and cannot post the
    /// rest. The operation's `waiter` hears of the failure with all the others.
    #[cold]
    pub fn abort(mut self, waiter: Option<SlotId>) {
        self.qp.abort().ok();
        if let Some(waiter) = waiter {
            self.lane.add_waiter(self.lane.window.posted(), waiter);
        }
    }

    #[inline(always)]
    pub fn lane(&self) -> &Lane {
        self.lane
    }
}
