//! The counters of one send queue, and the flags that they call for on each work request (WR).
//!
//! WRs are numbered from 1. A NIC acknowledges a write that may still be crossing PCIe at the
//! target, so a WR is first *acknowledged* and later *placed*. Only the completion of a read or an
//! atomic shows that the WRs before it are placed. To *flush* is to post a read for that purpose.
//!
//! Under adaptive routing a NIC also places writes out of order, and only reads and atomics keep
//! their turn. So a write that must not pass earlier ones needs a [`Guard`].
//!
//! Most WRs are *routine*: there is room for them, no CQE is due, and no guard is pending. The
//! window keeps one number, `routine_until`, that stands for all three conditions.

use std::ops::Range;

use super::SlotId;

/// Only CQEs show that a peer is alive, so one is requested after this many bytes. A path that moves
/// them within the engine's timeout is never taken for dead.
pub(super) const BYTES_PER_CQE: usize = 1 << 20;
/// A queue full of writes this short stays far below [`BYTES_PER_CQE`], so they skip that check.
const SHORT: usize = 64;

/// The most WRs that an operation needs to be routine after its first. One that is refused for lack
/// of them takes the CQE that is nearly due, so that the next operation is routine again.
const MAX_FOLLOWERS: u64 = 3;

/// What the transport must know about a WR, besides the verbs request itself.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wr {
    /// The caller's bytes that it moves.
    pub(crate) bytes: usize,
    /// It is a read or an atomic, so its completion flushes the WRs before it.
    pub(crate) fetches: bool,
    /// What it fetches is one word, which lands in the mailbox.
    pub(crate) fetches_word: bool,
    /// Somebody will wait for it. Where an ACK implies placement, its own CQE then saves a flush.
    pub(crate) awaited: bool,
    /// It owns or borrows a pool's buffer, which only a CQE gives back.
    pub(crate) holds_buffer: bool,
    /// That buffer is a bounce buffer.
    pub(crate) bounced: bool,
    /// It is the engine's own, such as a flush read or a wake, and no part of an operation.
    pub(crate) internal: bool,
    /// Its doorbell is left to a later WR, or to the end of a batch.
    pub(crate) deferred: bool,
    /// Where its buffer goes, or else the word that it fetched.
    pub(crate) slot: Option<SlotId>,
    /// The slot to tell once it is placed. An operation of several WRs adds its waiter at the end.
    pub(crate) waiter: Option<SlotId>,
    /// Its flags are worked out at run time, so it can be posted at once even if it is not routine.
    pub(crate) is_planned: bool,
}

impl Wr {
    /// A routine read of the peer's mailbox.
    pub(crate) const FLUSH_READ: Self = Self {
        bytes: 0,
        fetches: true,
        fetches_word: true,
        awaited: false,
        holds_buffer: false,
        bounced: false,
        internal: true,
        deferred: false,
        slot: None,
        waiter: None,
        is_planned: false,
    };

    /// A write of the engine's own. Where an ACK implies placement, its CQE flushes the lane.
    pub(super) fn internal_write() -> Self {
        Self { awaited: true, internal: true, is_planned: true, ..Self::default() }
    }

    #[inline(always)]
    fn is_callers_write(self) -> bool {
        !self.fetches && !self.internal
    }
}

/// How a WR is kept behind earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Guard {
    None,
    /// It waits for earlier reads and atomics, and so for the writes before those.
    Fence,
    /// It waits for earlier writes too. Only some devices can do this.
    StrongOrder,
    /// A flush read must be posted before it, after which a fence will do.
    FlushFirst,
}

/// The window's decision on one WR. Give it back to [`SendWindow::on_post`] once the WR is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Flags {
    pub(super) signaled: bool,
    pub(super) deferred: bool,
    pub(super) guard: Guard,
    is_routine: bool,
}

impl Flags {
    /// For a WR that [is routine](SendWindow::is_routine). They are constants once this is inlined.
    #[inline(always)]
    pub fn routine(wr: Wr) -> Self {
        let signaled = wr.fetches || wr.holds_buffer;
        Self { signaled, deferred: wr.deferred, guard: Guard::None, is_routine: true }
    }

    /// The same, with a CQE for a reason that the window does not know.
    #[inline(always)]
    pub(super) fn signaled_if(self, needs_cqe: bool) -> Self {
        Self { signaled: self.signaled || needs_cqe, ..self }
    }

    /// The same for a routine WR that has a guard of its own.
    #[inline(always)]
    pub(super) fn guarded(self, guard: Guard) -> Self {
        Self { guard, ..self }
    }
}

/// The fields that a routine post touches come first.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct SendWindow {
    /// The number of the latest WR.
    posted: u64,
    /// WRs up to this number are routine. It may lag behind the truth, since any WR that is not
    /// routine brings it up to date.
    routine_until: u64,
    /// The caller's bytes in all WRs so far.
    bytes: u64,
    /// The value of `bytes` at which a CQE is due.
    cqe_due_at: u64,
    /// The latest read or atomic, and the latest signaled write.
    fetched: u64,
    signaled: u64,
    /// The latest WR whose placement somebody waits for.
    wanted: u64,
    acked: u64,
    placed: u64,
    /// A WR may have been written since the last doorbell.
    unrung: bool,
    /// The next WR must wait for earlier reads and atomics.
    fence_next: bool,
    /// What keeps a write behind earlier writes on this path. `None` means that the peer's device
    /// places each write before it acknowledges it, so that any CQE is as good as a flush.
    write_guard: Guard,
    depth: u16,
    /// The most unsignaled WRs in a row: one less than half of the queue.
    unsignaled_run: u16,
    /// The caller's next write must not be placed before this WR.
    write_after: u64,
    /// The latest run of internal WRs: those after `start`, up to `end`.
    internal: Range<u64>,
    /// While the doorbell is held: the latest signaled WR that was rung.
    held: Option<u64>,
    /// The latest WR that is longer than [`BYTES_PER_CQE`], and the most timeouts that any
    /// outstanding one may take.
    long_wr: u64,
    long_wr_timeouts: u32,
}

impl SendWindow {
    /// A window for a send queue of `depth` WRs, at least 4. No WR is routine until it is opened.
    pub fn new(depth: u16) -> Self {
        Self {
            posted: 0,
            routine_until: 0,
            bytes: 0,
            cqe_due_at: BYTES_PER_CQE as u64,
            fetched: 0,
            signaled: 0,
            wanted: 0,
            acked: 0,
            placed: 0,
            unrung: false,
            fence_next: false,
            write_guard: Guard::FlushFirst,
            depth,
            unsignaled_run: depth / 2 - 1,
            write_after: 0,
            internal: 0..0,
            held: None,
            long_wr: 0,
            long_wr_timeouts: 1,
        }
    }

    /// Takes what the two devices can do, once the queue pair is connected.
    pub fn open(&mut self, ack_implies_placed: bool, has_strong_order: bool) {
        self.write_guard = match (ack_implies_placed, has_strong_order) {
            (true, _) => Guard::None,
            (false, true) => Guard::StrongOrder,
            (false, false) => Guard::FlushFirst,
        };
        self.update_routine();
    }

    /// Whether `wr` is routine, and so are the `followers` short WRs after it. `wr` must move at most
    /// [`BYTES_PER_CQE`].
    #[inline(always)]
    pub fn is_routine(&self, wr: Wr, followers: u64) -> bool {
        let lacks_cqe = || self.needs_own_cqe(wr) || self.is_cqe_due(wr.bytes) && wr.bytes > SHORT;
        self.posted + followers < self.routine_until
            && (Flags::routine(wr).signaled || !lacks_cqe())
    }

    /// Whether somebody waits for `wr`, and a CQE of its own would spare them a flush.
    #[inline(always)]
    pub fn needs_own_cqe(&self, wr: Wr) -> bool {
        wr.awaited && self.ack_implies_placed()
    }

    /// How many WRs of `bytes` each, more than 0, may be posted with no flag at all. There is room for
    /// a planned one after them.
    #[inline(always)]
    pub fn plain_ahead(&self, bytes: usize) -> u64 {
        let before_cqe = self.cqe_due_at.saturating_sub(self.bytes + 1) / bytes as u64;
        self.routine_until.saturating_sub(self.posted + 1).min(before_cqe)
    }

    /// Counts deferred WRs that [`plain_ahead`](Self::plain_ahead) allowed. Reads among them flush
    /// nothing, since they have no CQE.
    #[inline(always)]
    pub fn on_plain_posts(&mut self, count: u64, bytes: usize) {
        self.posted += count;
        self.bytes += count * bytes as u64;
        self.unrung |= count > 0;
    }

    /// The flags for any `wr` that there is room for.
    #[inline(always)]
    pub fn plan(&self, wr: Wr) -> Flags {
        let signaled = wr.fetches
            || wr.holds_buffer
            || self.needs_own_cqe(wr)
            || self.posted + MAX_FOLLOWERS.min(u64::from(self.depth / 8)) >= self.last_unsignaled()
            || self.is_cqe_due(wr.bytes);
        let deferred = wr.deferred || self.is_held();
        Flags { signaled, deferred, guard: self.guard(wr), is_routine: false }
    }

    /// Counts a WR that was posted with `flags`.
    #[inline(always)]
    pub fn on_post(&mut self, wr: Wr, flags: Flags) {
        let number = self.posted + 1;
        if wr.internal {
            self.internal = self.last_work()..number;
        }
        self.posted = number;
        self.bytes += wr.bytes as u64;
        if wr.fetches {
            self.fetched = number;
        } else if flags.signaled {
            self.signaled = number;
        }
        // Only an internal WR rings in the middle of a batch, so a caller's routine WR that is not
        // deferred has no flag to clear.
        if flags.deferred || wr.internal || !flags.is_routine {
            self.unrung = flags.deferred;
        }
        if flags.is_routine {
            return;
        }
        // A send queue starts its WRs in order, so a guard on this one serves for all later ones.
        self.fence_next = false;
        if wr.is_callers_write() {
            self.write_after = 0;
        }
        if flags.signaled {
            self.cqe_due_at = self.bytes + BYTES_PER_CQE as u64;
        }
        if wr.bytes > BYTES_PER_CQE {
            let timeouts = wr.bytes.div_ceil(BYTES_PER_CQE) as u32;
            (self.long_wr_timeouts, self.long_wr) = (timeouts.max(self.timeouts()), number);
        }
        self.update_routine();
    }

    /// Takes the CQE of the WR whose number ends in `low_bits`. Returns how many WRs that retires.
    #[inline(always)]
    pub fn on_completion(&mut self, low_bits: u16, fetched: bool) -> u16 {
        let retired = low_bits.wrapping_sub(self.acked as u16);
        self.acked += u64::from(retired);
        if fetched || self.ack_implies_placed() {
            self.placed = self.acked;
        }
        retired
    }

    /// Starts afresh once every WR is placed, so that the next half of a queue is routine.
    #[inline(always)]
    pub fn on_idle(&mut self) {
        debug_assert!(self.is_idle());
        self.fence_next = false;
        self.cqe_due_at = self.bytes + BYTES_PER_CQE as u64;
        self.routine_until = self.posted + u64::from(self.unsignaled_run);
    }

    /// Notes that the latest WR rang the doorbell for those that were deferred before it.
    #[inline(always)]
    pub fn on_rung(&mut self) {
        self.unrung = false;
    }

    /// What `wr` needs in order to keep its place, if it is the next. A read or an atomic never
    /// passes a write, and the engine's own writes need not stay behind the caller's.
    #[inline(always)]
    pub fn guard(&self, wr: Wr) -> Guard {
        if !wr.is_callers_write() || self.placed >= self.write_after {
            return if self.fence_next { Guard::Fence } else { Guard::None };
        }
        // Strong ordering does not wait for reads, so it cannot stand in for a pending fence.
        let awaits_reads = self.fence_next && self.placed < self.fetched;
        if self.fetched >= self.write_after {
            Guard::Fence
        } else if awaits_reads {
            Guard::FlushFirst
        } else {
            self.write_guard
        }
    }

    /// What keeps a routine write behind the writes just before it.
    #[inline(always)]
    pub fn write_guard(&self) -> Guard {
        self.write_guard
    }

    /// Makes the next WR wait for earlier reads and atomics.
    pub fn fence_reads(&mut self) {
        (self.fence_next, self.routine_until) = (true, 0);
    }

    /// Keeps the caller's later writes from being placed before the work so far.
    pub fn fence_writes(&mut self) {
        // A device that places each write before it acknowledges it also places them in order.
        if !self.ack_implies_placed() {
            self.write_after = self.last_work();
            self.update_routine();
        }
    }

    /// Lets WRs be written and not rung, until the release. All so far must have been rung.
    pub fn hold_doorbell(&mut self) {
        (self.held, self.routine_until) = (Some(self.last_signaled()), 0);
    }

    pub fn release_doorbell(&mut self) {
        self.held = None;
    }

    #[inline(always)]
    pub fn is_held(&self) -> bool {
        self.held.is_some()
    }

    /// Whether the doorbell should be rung now. The caller must then ring it.
    #[inline(always)]
    pub fn take_doorbell(&mut self) -> bool {
        self.unrung && !self.is_held() && std::mem::take(&mut self.unrung)
    }

    /// Notes that somebody waits until WR `number` is placed.
    #[inline(always)]
    pub fn want(&mut self, number: u64) {
        self.wanted = self.wanted.max(number);
    }

    /// As [`want`](Self::want), for the latest WR.
    #[inline(always)]
    pub fn want_latest(&mut self) {
        self.wanted = self.posted;
    }

    /// Whether a WR is wanted, and no CQE that is on its way will show it to be placed.
    #[inline(always)]
    pub fn needs_flush(&self) -> bool {
        !self.flushes(self.wanted)
    }

    /// Whether the CQE of a WR that is posted already will show WR `number` to be placed.
    #[inline(always)]
    pub fn flushes(&self, number: u64) -> bool {
        self.fetched >= number || self.ack_implies_placed() && self.signaled >= number
    }

    /// Whether a WR fits. The queue's last place is kept for a flush.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.posted < self.last_that_fits()
    }

    /// Whether `count` WRs fit, or as many as ever will.
    pub fn has_room_for(&self, count: u64) -> bool {
        self.posted + count <= self.last_that_fits() || self.outstanding() == 0
    }

    /// How many of the engine's timeouts the next CQE may take, if one is on its way. A long WR
    /// gives no sign of life until its end. Should the path break meanwhile, its retries run out.
    pub fn timeouts_for_next_cqe(&self) -> Option<u32> {
        let rung = self.held.unwrap_or(if self.unrung { 0 } else { self.last_signaled() });
        (rung > self.acked).then(|| self.timeouts())
    }

    #[inline(always)]
    pub fn ack_implies_placed(&self) -> bool {
        self.write_guard == Guard::None
    }

    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    pub fn acked(&self) -> u64 {
        self.acked
    }

    #[inline(always)]
    pub fn placed(&self) -> u64 {
        self.placed
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many WRs take up places in the queue.
    #[inline(always)]
    pub fn outstanding(&self) -> u64 {
        self.posted - self.acked
    }

    /// The latest WR that was the caller's.
    #[inline(always)]
    pub fn last_work(&self) -> u64 {
        if self.internal.end == self.posted { self.internal.start } else { self.posted }
    }

    /// Whether all of the caller's WRs are placed.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.placed >= self.last_work()
    }

    /// Whether all WRs are placed, the engine's own too.
    #[inline(always)]
    pub fn is_idle(&self) -> bool {
        self.placed == self.posted
    }

    #[inline(always)]
    fn update_routine(&mut self) {
        let needs_care = self.fence_next || self.placed < self.write_after || self.is_held();
        self.routine_until =
            if needs_care { 0 } else { self.last_that_fits().min(self.last_unsignaled()) };
    }

    #[inline(always)]
    fn last_that_fits(&self) -> u64 {
        self.acked + u64::from(self.depth) - 1
    }

    /// Each half of the queue ends with a signaled WR, so that places come free before they run out.
    #[inline(always)]
    fn last_unsignaled(&self) -> u64 {
        self.last_signaled() + u64::from(self.unsignaled_run)
    }

    #[inline(always)]
    fn last_signaled(&self) -> u64 {
        self.signaled.max(self.fetched)
    }

    #[inline(always)]
    fn is_cqe_due(&self, bytes: usize) -> bool {
        self.bytes + bytes as u64 >= self.cqe_due_at
    }

    fn timeouts(&self) -> u32 {
        if self.long_wr > self.acked { self.long_wr_timeouts } else { 1 }
    }
}

#[cfg(test)]
mod tests;
