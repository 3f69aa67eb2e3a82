//! The lanes to one peer, and the order of work among them.

mod setup;
#[cfg(test)]
mod tests;

use std::ops::{Index, IndexMut};

pub(crate) use setup::{Stopped, count_lanes};

use super::mailbox::{self, Mailbox};
use super::stripes::{Avoided, SPREAD, STRIPED, Stripes};
use super::wake::WakeCredits;
use super::wr_id::WrId;
use bellpull_base::error;

use super::{
    Arrival, Guard, Lane, LaneIx, LaneSet, Rail, RailIx, Rails, Sender, SlotId, Statistics, Wr,
};
use crate::verbs::{Buffer, Completion, Operation, PostError, Request};
use crate::{Error, Result};

/// The most bytes of bounce buffers that one connection holds.
const MAX_BOUNCED: usize = 2 << 20;

/// The queue pairs to one peer. It has none before it is set up, and none after it is stopped.
#[derive(Default)]
pub(crate) struct Connection {
    lanes: Vec<Lane>,
    /// The most bytes in one WR, and the most that a WQE carries inline.
    max_request: usize,
    inline: usize,
    /// The longest transfer that [is one piece](Self::is_one_piece).
    longest_piece: u32,
    /// The lane on this end's first device. It is the primary unless the peer lists its NICs in
    /// another order.
    home: LaneIx,
    /// The lane that last had its turn.
    turn: u8,
    /// Until this WR of the primary lane is placed, no work may take another way. 0 if none.
    fence: u64,
    /// The latest write on the primary lane that the peer may place out of order.
    last_relaxed: u64,
    /// The bytes of bounce buffers that it holds.
    bounced: usize,
    wakes: WakeCredits,
    mailbox: Option<Mailbox>,
    /// The traffic of its lanes, once they are gone.
    past: Statistics,
}

/// Whether a lane takes a WR now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Room {
    Free,
    /// A CQE is on its way that will free places in the send queue.
    QueueFull,
    /// The rail has no credits. Unsignaled WRs keep theirs until their lanes are flushed.
    NoCredit,
}

/// Where completions leave what they bring.
pub(crate) trait Results {
    fn set_buffer(&mut self, slot: SlotId, buffer: Buffer);
    fn set_word(&mut self, slot: SlotId, word: u64);
    /// A WR that `slot` waited for is placed.
    fn on_placed(&mut self, slot: SlotId);
}

/// What a completion means to a connection's owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Completed {
    Nothing,
    /// More WRs are placed. With `is_idle`, all of the connection's are.
    Placed {
        is_idle: bool,
    },
    /// The peer has sent a wake. With `grant_due`, it had all its credits until then, so the owner
    /// has yet to list it among the peers that need more.
    Wake {
        grant_due: bool,
    },
    /// The peer has sent something, which is now the rail's [`arrival`](Rail::arrival).
    Received,
    /// The lane's queue pair has failed.
    Failed,
}

impl Connection {
    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    pub fn uses(&self, rail: RailIx) -> bool {
        self.lanes.iter().any(|lane| lane.rail == rail)
    }

    #[inline(always)]
    pub fn primary(&self) -> Option<&Lane> {
        self.lanes.first()
    }

    #[inline(always)]
    pub fn primary_mut(&mut self) -> Option<&mut Lane> {
        self.lanes.first_mut()
    }

    /// The only lane that can post the engine's `Buffer`s in place.
    pub fn home(&self) -> LaneIx {
        self.home
    }

    #[inline(always)]
    pub fn max_request(&self) -> usize {
        self.max_request
    }

    #[inline(always)]
    pub fn max_inline(&self) -> usize {
        self.inline
    }

    /// Whether `len` bytes make one WR that needs no longer timeout, and are too few to stripe.
    #[inline(always)]
    pub fn is_one_piece(&self, len: usize) -> bool {
        len.wrapping_sub(1) < self.longest_piece as usize
    }

    /// The lanes for a transfer of `len` bytes.
    #[inline(always)]
    pub fn stripes(&mut self, len: usize, avoided: Avoided) -> Stripes {
        if self.lanes.len() <= 1 || len < SPREAD && avoided.is_none() {
            return Stripes::PRIMARY;
        }
        self.choose_stripes(len, avoided)
    }

    #[inline(never)]
    fn choose_stripes(&mut self, len: usize, avoided: Avoided) -> Stripes {
        let all =
            Stripes::among(self.lanes.iter().map(|it| (it.rail.0, it.remote_device)), avoided);
        if len >= STRIPED {
            return all;
        }
        if len < SPREAD || !self.has_several_nics() {
            return all.only(0);
        }
        self.turn = (self.turn + 1) % all.count() as u8;
        all.only(self.turn.into())
    }

    fn has_several_nics(&self) -> bool {
        let devices = |lane: &Lane| (lane.rail, lane.remote_device);
        self.lanes.iter().any(|lane| devices(lane) != devices(&self.lanes[0]))
    }

    /// The size of the WRs into which to split `len` bytes.
    ///
    /// Each CQE shows that the peer is alive, so no WR is huge. A long transfer still fits in a
    /// send queue, so that starting one need not wait.
    #[inline(always)]
    pub fn request_size(&self, len: usize, stripes: usize) -> usize {
        if len < STRIPED {
            return self.max_request;
        }
        let size = (len / 64).clamp(1 << 20, 16 << 20).min(len.div_ceil(stripes));
        size.next_multiple_of(4096).min(self.max_request)
    }

    #[inline(always)]
    pub fn room(&self, rails: &Rails, lane: LaneIx) -> Room {
        let lane = &self[lane];
        if !lane.window.has_room() {
            Room::QueueFull
        } else if rails[lane.rail].credits.allow_wr(lane.window.outstanding()) {
            Room::Free
        } else {
            Room::NoCredit
        }
    }

    /// As [`room`](Self::room), for `count` WRs that must go together on the primary lane.
    pub fn room_for(&self, rails: &Rails, count: u8) -> Room {
        let Lane { window, rail, .. } = &self[LaneIx::PRIMARY];
        let count = count + u8::from(window.guard(Wr::default()) == Guard::FlushFirst);
        if !window.has_room_for(count.into()) {
            Room::QueueFull
        } else if rails[*rail].credits.allow_wrs(count.into(), window.outstanding()) {
            Room::Free
        } else {
            Room::NoCredit
        }
    }

    #[inline(always)]
    pub fn sender<'a>(&'a mut self, rails: &'a mut Rails, lane: LaneIx) -> Option<Sender<'a>> {
        Some(self.lanes.get_mut(usize::from(lane.0))?.sender(rails))
    }

    /// A bounce buffer for the first of `len` bytes on a lane, if one can be had now. Report it to
    /// [`on_bounce_posted`](Self::on_bounce_posted) once a WR owns it.
    #[inline]
    pub fn try_bounce(
        &self,
        rails: &mut Rails,
        lane: LaneIx,
        len: usize,
    ) -> Result<Option<Buffer>> {
        if self.bounced >= MAX_BOUNCED {
            return Ok(None);
        }
        rails[self[lane].rail].bounce.take(len.min(self.max_request), self.bounced == 0)
    }

    #[inline(always)]
    pub fn on_bounce_posted(&mut self, capacity: usize) {
        self.bounced += capacity;
    }

    /// A bounce buffer on the primary lane for all of `len` bytes, if one can be had now.
    pub fn try_bounce_whole(&self, rails: &mut Rails, len: usize) -> Result<Option<Buffer>> {
        if self.bounced >= MAX_BOUNCED {
            return Ok(None);
        }
        match rails[self[LaneIx::PRIMARY].rail].bounce.take(len, false)? {
            Some(buffer) if buffer.len() < len => {
                Err(error!(Exhausted, "there is no locked memory for a buffer of {len} bytes"))
            }
            buffer => Ok(buffer),
        }
    }

    /// Copies `bytes` to a bounce buffer, and posts that as one routine WR on the primary lane. Tells
    /// whether it could.
    #[inline(always)]
    pub fn try_bounced(
        &mut self,
        rails: &mut Rails,
        wr: Wr,
        bytes: &[u8],
        request: impl FnOnce(Buffer) -> Request<Buffer>,
    ) -> bool {
        let (len, is_planned) = (bytes.len(), false);
        let wr = Wr { bytes: len, holds_buffer: true, bounced: true, slot: None, is_planned, ..wr };
        let fits = |sender: Sender<'_>| sender.takes_whole(len) && sender.takes(wr, 0);
        if !self.sender(rails, LaneIx::PRIMARY).is_some_and(fits) {
            return false;
        }
        let buffer = self.try_bounce(rails, LaneIx::PRIMARY, len).ok().flatten();
        let Some(mut buffer) = buffer.filter(|buffer| buffer.len() == len) else { return false };
        buffer.copy_from_slice(bytes);
        let (capacity, mut sender) = (buffer.capacity(), self.lanes[0].sender(rails));
        let is_posted = sender.post(wr, request(buffer)).is_ok();
        if is_posted {
            self.on_bounce_posted(capacity);
        }
        is_posted
    }

    /// Notes that the peer may place the latest WR of `lane` out of order.
    pub fn on_relaxed_write(&mut self, lane: LaneIx) {
        if lane == LaneIx::PRIMARY {
            self.last_relaxed = self[lane].window.posted();
        }
    }

    /// Rings the doorbells that were deferred, and are not held.
    #[inline]
    pub fn ring(&mut self, rails: &mut Rails) {
        self.lanes.iter_mut().for_each(|lane| lane.ring(rails));
    }

    /// Has `slot` wait until the caller's work on `lanes` is placed. Returns how many times the slot
    /// will be reported, and whether that takes a flush.
    #[inline(always)]
    pub fn add_waiter(&mut self, lanes: LaneSet, slot: SlotId) -> (u32, bool) {
        let (mut parts, mut needs_flush) = (0, false);
        for (index, lane) in self.lanes.iter_mut().enumerate() {
            if lanes.contains(LaneIx(index as u8)) && !lane.window.is_settled() {
                parts += 1;
                needs_flush |= lane.add_waiter(lane.window.last_work(), slot);
            }
        }
        (parts, needs_flush)
    }

    /// Notes that somebody waits for all WRs so far. Tells whether that takes a flush.
    #[inline(always)]
    pub fn want_all(&mut self) -> bool {
        let mut needs_flush = false;
        for Lane { window, .. } in &mut self.lanes {
            window.want_latest();
            needs_flush |= window.needs_flush();
        }
        needs_flush
    }

    /// Posts a flush on each lane that needs one. Tells whether there were credits for all.
    #[inline(always)]
    pub fn post_flushes(&mut self, rails: &mut Rails) -> Result<bool> {
        for lane in &mut self.lanes {
            if !lane.window.needs_flush() {
                lane.ring(rails);
            } else if !lane.post_flush(rails)? {
                self.ring(rails);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// As [`add_waiter`](Self::add_waiter) on every lane, and posts the flushes that this takes. Its
    /// second result tells whether any of them could not be posted.
    #[inline(always)]
    pub fn flush_for(&mut self, slot: SlotId, rails: &mut Rails) -> (u32, bool) {
        let (mut parts, mut needs_flush) = (0, false);
        for lane in self.lanes.iter_mut().filter(|lane| !lane.window.is_settled()) {
            parts += 1;
            if lane.add_waiter(lane.window.last_work(), slot) {
                needs_flush |= !matches!(lane.post_flush(rails), Ok(true));
            }
        }
        (parts, needs_flush)
    }

    /// Makes the work so far take effect before any later work, if the devices can do that by
    /// themselves. They cannot after striped or relaxed writes: the caller must then flush.
    pub fn try_fence(&mut self) -> bool {
        let Some((primary, others)) = self.lanes.split_first_mut() else { return true };
        let window = &mut primary.window;
        if window.placed() < self.last_relaxed || !others.iter().all(|lane| lane.window.is_idle()) {
            return false;
        }
        if !window.is_settled() {
            self.fence = window.last_work();
            window.fence_reads();
            window.fence_writes();
        }
        true
    }

    /// Whether a fence still holds back whatever does not go down the primary lane.
    #[inline(always)]
    pub fn is_fenced(&self) -> bool {
        self.fence != 0
    }

    /// Ends a fence whose work is all placed. Tells whether there was one.
    #[inline(always)]
    pub fn lift_fence(&mut self) -> bool {
        let has_passed =
            self.is_fenced() && self.primary().is_none_or(|it| it.window.placed() >= self.fence);
        if has_passed {
            self.fence = 0;
        }
        has_passed
    }

    /// Whether all of the caller's work is placed.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.lanes.iter().all(|lane| lane.window.is_settled())
    }

    /// Takes a completion that `rail` has routed to `lane`. Those of a stopped connection still hand
    /// back their buffers.
    #[inline(always)]
    pub fn complete(
        &mut self,
        rail: &mut Rail,
        lane: LaneIx,
        completion: Completion,
        results: &mut impl Results,
    ) -> Completed {
        let Completion { id, queue_pair, status, buffer, operation, len, immediate, .. } =
            completion;
        let id = WrId(id);
        if let Some(buffer) = buffer {
            if id.is_bounced() {
                self.bounced -= buffer.capacity();
            }
            match id.slot_for_buffer() {
                Some(slot) => results.set_buffer(slot, buffer),
                None if id.is_bounced() => rail.bounce.keep(buffer),
                None if id.is_receive()
                    && status.is_success()
                    && operation == Operation::Receive =>
                {
                    rail.arrival = Some(Arrival { buffer, len, immediate: immediate.unwrap_or(0) });
                    return Completed::Received;
                }
                None if id.is_receive() => rail.post_receive(buffer),
                None => {}
            }
        }
        let lane = match self.lanes.get_mut(usize::from(lane.0)) {
            Some(lane) if lane.qp == queue_pair => lane,
            _ => return Completed::Nothing,
        };
        if !status.is_success() {
            return Completed::Failed;
        }
        if !id.fetches() && id.is_receive() {
            return Completed::Wake { grant_due: self.wakes.on_receive() };
        }
        rail.credits.give_back(lane.window.on_completion(id.number(), id.fetches()).into());
        if !id.fetches() && !lane.window.ack_implies_placed() {
            return Completed::Nothing;
        }
        if let Some(slot) = id.slot_for_word() {
            // SAFETY: a connection that has lanes has its mailbox.
            let word = unsafe { lane.mailbox.load(lane.mailbox.fetched_word(id.number())) };
            results.set_word(slot, word);
        }
        lane.waiters.take_until(
            lane.window.placed(),
            #[inline(always)]
            |slot| results.on_placed(slot),
        );
        if !lane.window.is_idle() {
            return Completed::Placed { is_idle: false };
        }
        lane.window.on_idle();
        Completed::Placed {
            is_idle: self.lanes.len() == 1 || self.lanes.iter().all(|lane| lane.window.is_idle()),
        }
    }

    /// Whether the peer has granted a credit for a wake that has not been sent.
    #[inline(always)]
    pub fn may_wake(&self) -> bool {
        // SAFETY: a connection that has lanes has its mailbox.
        let granted = |lane: &Lane| unsafe { lane.mailbox.load(mailbox::CREDITS_IN) };
        self.primary().is_some_and(|lane| self.wakes.may_send(granted(lane)))
    }

    /// Posts a wake behind all that the primary lane has. The lane must have room.
    pub fn post_wake(&mut self, rails: &mut Rails) -> Result<()> {
        self.wakes.on_send();
        let mut sender = self.sender(rails, LaneIx::PRIMARY).ok_or(PostError::Failed)?;
        let wake = Request::write_with_immediate((), sender.lane().remote_mailbox, 0).fenced();
        Ok(sender.post(Wr::internal_write(), wake)?)
    }

    /// Posts a send that has only an `immediate` on the primary lane, and tells whether there was room.
    pub fn try_notice(&mut self, rails: &mut Rails, immediate: u32) -> bool {
        let notice = Request::send_with_immediate((), immediate);
        self.primary().is_some()
            && self.room(rails, LaneIx::PRIMARY) == Room::Free
            && self.lanes[0].sender(rails).post(Wr::internal_write(), notice).is_ok()
    }

    /// Posts receives for the wakes that the peer lacks credits for, and writes it the new total.
    /// Tells whether that could be done now. If not, a flush will make it possible.
    pub fn grant_wakes(&mut self, rails: &mut Rails) -> Result<bool> {
        let (Some(primary), Some(mailbox)) = (self.lanes.first(), &self.mailbox) else {
            return Err(Error::from(PostError::Failed));
        };
        // The last total must not land after the new one. So a flush read goes between the two
        // writes, and a fence holds the second until that read has completed.
        let (window, last) = (&primary.window, self.wakes.last_grant);
        let is_ordered = last == 0 || window.ack_implies_placed() || window.flushes(last);
        if !is_ordered || !window.has_room() || rails[primary.rail].credits.left() <= 0 {
            return Ok(false);
        }
        let home = &self.lanes[usize::from(self.home.0)];
        while self.wakes.due() > 0 {
            // A shared queue always has receives for each peer's wakes.
            if rails[home.rail].srq().is_none() {
                rails[home.rail].cq.qp(home.qp)?.post_receive(WrId::RECEIVE.0, ())?;
            }
            self.wakes.on_receive_posted();
        }
        // An earlier WR may still read this word. It would then send the new total early, which
        // does no harm, since the receives are posted.
        mailbox.store(mailbox::CREDITS_OUT, self.wakes.granted().to_le())?;
        // SAFETY: the connection keeps the mailbox until its queue pairs are destroyed, and for
        // ever if that fails.
        let total = unsafe { primary.mailbox.source(mailbox::CREDITS_OUT) };
        let to = primary.remote_mailbox.at(mailbox::CREDITS_IN as u64);
        self.wakes.last_grant = window.posted() + 1;
        let mut sender = self.sender(rails, LaneIx::PRIMARY).ok_or(PostError::Failed)?;
        sender.post(Wr::internal_write(), Request::write(total, to).fenced())?;
        Ok(true)
    }

    /// The total of acknowledged WRs.
    pub fn acked(&self) -> u64 {
        self.lanes.iter().map(|lane| lane.window.acked()).sum()
    }

    /// The lane whose next CQE may take longest, and how many timeouts that is.
    pub fn slowest(&self) -> Option<(&Lane, u32)> {
        let waiting =
            self.lanes.iter().filter_map(|lane| Some((lane, lane.window.timeouts_for_next_cqe()?)));
        waiting.max_by_key(|&(_, timeouts)| timeouts)
    }

    /// The WRs, bytes and retransmissions of all its lanes, past and present.
    pub fn statistics(&self, rails: &Rails) -> Statistics {
        let mut counts = self.past;
        self.lanes.iter().for_each(|lane| counts.add(lane.statistics(rails)));
        counts
    }
}

impl Index<LaneIx> for Connection {
    type Output = Lane;

    #[inline(always)]
    fn index(&self, lane: LaneIx) -> &Lane {
        &self.lanes[usize::from(lane.0)]
    }
}

impl IndexMut<LaneIx> for Connection {
    #[inline(always)]
    fn index_mut(&mut self, lane: LaneIx) -> &mut Lane {
        &mut self.lanes[usize::from(lane.0)]
    }
}
