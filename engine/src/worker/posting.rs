//! An operation that is not routine, while it posts its WRs.
//!
//! It may have to wait for room, for a fence or for its turn among atomics, and may post many WRs on
//! several lanes. They go through the same [`Sender`] as
//! routine ones do.

use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, error};

use super::atomic_order::Mark;
use super::link_mut::Parts;
use super::wait::deadline_after;
use super::{Ended, Handle, Job, LinkMut};
use crate::import::Import;
use crate::transport::{Avoided, Guard, LaneIx, LaneSet, Room, Sender, SlotId, Stripes, Wr};
use crate::verbs::{Buffer, Payload, PostError, Refused, Remote, Request, Sink};
use crate::{Error, ErrorKind, Result};

/// An atomic waits for its turn for the engine's timeout divided by this, before it holds a doorbell.
const WAITS_PER_TIMEOUT: u32 = 50;

/// One operation's way to its link, with the record of what it has done so far.
#[derive(Debug)]
pub struct Posting<'a> {
    pub(crate) link: LinkMut<'a>,
    /// Where its result goes, if anybody will wait for it.
    slot: Option<SlotId>,
    /// Doorbells wait for the end of a batch.
    batched: bool,
    deadline: Option<Instant>,
    /// The lanes on which it has posted WRs that may take effect.
    lanes_used: LaneSet,
    /// It has copied through a mapping.
    has_copied: bool,
}

impl<'a> Posting<'a> {
    /// Runs an operation, and has `slot` wait for all that it posts. The result is what `issue` had
    /// by the time it returned.
    #[inline(always)]
    pub(crate) fn run(
        link: LinkMut<'a>,
        batched: bool,
        deadline: Option<Instant>,
        slot: Option<SlotId>,
        issue: impl FnOnce(&mut Self) -> Ended,
    ) -> Ended {
        let lanes_used = LaneSet::default();
        let mut op = Self { link, slot, batched, deadline, lanes_used, has_copied: false };
        let Ended { result, buffer } = issue(&mut op);
        if let Some(slot) = slot {
            op.link.track(op.lanes_used, slot);
            if op.has_copied {
                // Stores to a mapping are complete once the CPU no longer holds them back.
                fence(Ordering::SeqCst);
            }
        }
        let result = result.inspect(|_| op.link.count_operation()).map_err(|error| op.fail(error));
        Ended { result, buffer }
    }

    /// Gives a job a turn at posting, in which it cannot wait. `slot` waits for all that it posts.
    pub(super) fn turn<T>(link: LinkMut<'a>, slot: SlotId, job: impl FnOnce(&mut Self) -> T) -> T {
        let (deadline, lanes_used) = (Some(link.worker.ticker.due()), LaneSet::default());
        let mut op = Self {
            link,
            slot: Some(slot),
            batched: false,
            deadline,
            lanes_used,
            has_copied: false,
        };
        let result = job(&mut op);
        op.link.track(op.lanes_used, slot);
        if op.has_posted() && op.link.is_rerouting() {
            op.link.slots()[slot].fail(&error!(Unreachable, "a NIC was lost as it was posted"));
        }
        if op.has_copied {
            fence(Ordering::SeqCst);
        }
        result
    }

    /// The most bytes that a job has in flight on a lane, or copies in one turn. A cancellation waits
    /// for that much.
    pub(crate) const BURST: usize = 4 << 20;

    /// Whether a job should post a WR of `len` bytes on a lane now. If not, a CQE is on its way.
    pub(crate) fn is_hungry(&mut self, lane: LaneIx, len: usize) -> bool {
        let Parts { link, rails, .. } = self.link.parts();
        let (room, outstanding) =
            (link.rdma.room(rails, lane), link.rdma[lane].window().outstanding());
        if room == Room::Free && outstanding as usize * len < Self::BURST {
            return true;
        }
        self.link.request_flush();
        if room == Room::NoCredit {
            self.link.worker.active.request_flush_of_all(&mut self.link.worker.links);
        }
        false
    }

    /// The lanes for a transfer of `len` bytes. Only the primary lane keeps behind a fence by itself.
    #[inline(always)]
    pub(crate) fn stripes(&mut self, len: usize, avoided: Avoided) -> Result<Stripes> {
        match self.link.rdma.stripes(len, avoided) {
            Stripes::PRIMARY => Ok(Stripes::PRIMARY),
            stripes => self.pass_fence().map(|()| stripes),
        }
    }

    /// The size of the WRs in which a job moves `len` bytes over so many `lanes`.
    pub(crate) fn piece_size(&self, len: usize, lanes: usize) -> usize {
        self.link.rdma.request_size(len, lanes).min(Self::BURST / 4)
    }

    /// As [`LinkMut::run_job`], for this operation.
    pub(crate) fn run_job(&mut self, job: Box<dyn Job>, buffer: Option<Buffer>) -> Ended {
        self.link.run_job((job, buffer), self.slot, self.deadline)
    }

    /// Waits until the link's backlog has posted all that it has.
    pub(crate) fn await_backlog(&mut self) -> Result<()> {
        self.link.await_backlog(self.deadline)
    }

    /// Whether any of it may take effect.
    #[inline(always)]
    pub(crate) fn has_acted(&self) -> bool {
        self.has_copied || self.has_posted()
    }

    /// Says in an operation's error whether any of it may have been applied.
    #[cold]
    fn fail(&mut self, error: Error) -> Error {
        self.link.count_error();
        match (self.has_acted(), error.kind()) {
            (false, _) => error,
            (true, ErrorKind::QueueFull) => error.with_kind(ErrorKind::TimedOut).uncertain(),
            (true, _) => error.uncertain(),
        }
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> Option<SlotId> {
        self.slot
    }

    #[inline(always)]
    pub(crate) fn is_batched(&self) -> bool {
        self.batched
    }

    /// A WR of this operation, with nothing but its doorbell settled.
    #[inline(always)]
    pub(crate) fn wr(&self) -> Wr {
        Wr { deferred: self.batched, ..Wr::default() }
    }

    #[inline(always)]
    pub(crate) fn has_posted(&self) -> bool {
        !self.lanes_used.is_empty()
    }

    /// Declares that its WRs so far have all completed, and that none changed anything.
    pub(crate) fn forget_posts(&mut self) {
        self.lanes_used = LaneSet::default();
    }

    /// Counts a copy through a mapping.
    #[inline(always)]
    pub(crate) fn on_copy(&mut self, bytes: usize) {
        self.has_copied |= bytes > 0;
        self.link.count_mapped_bytes(bytes);
    }

    /// Offers pieces to `post`, which tells whether it could post each as a routine WR on the primary
    /// lane. Returns the first piece that is not posted. Without `admit`, it posts none.
    #[inline(always)]
    pub(crate) fn post_while_routine<T>(
        &mut self,
        admit: bool,
        pieces: &mut impl Iterator<Item = T>,
        mut post: impl FnMut(&mut Sender<'_>, &T) -> bool,
    ) -> Option<T> {
        let Some(mut sender) = (if admit { self.link.sender() } else { None }) else {
            return pieces.next();
        };
        let before = sender.lane().window().posted();
        let rest = loop {
            match pieces.next() {
                Some(piece) if post(&mut sender, &piece) => {}
                rest => break rest,
            }
        };
        if sender.lane().window().posted() != before {
            self.lanes_used.insert(LaneIx::PRIMARY);
            self.link.on_posted();
        }
        rest
    }

    /// Posts a WR that owns nothing, once there is room.
    #[inline(always)]
    pub(crate) fn post<P: Payload>(
        &mut self,
        lane: LaneIx,
        wr: Wr,
        request: Request<P>,
    ) -> Result<()> {
        self.admit(lane, wr)?;
        self.send(lane, wr, |sender, wr| sender.post(wr, request)).map_err(|(it, _)| it)
    }

    /// Waits for room, posts unsignaled WRs while the window allows, and then one planned WR. Each is
    /// like `wr`, and is made from a pair of indices. The lists must not be empty. Returns how many
    /// WRs it posted.
    #[inline(always)]
    pub(crate) fn post_run<P: Payload>(
        &mut self,
        lane: LaneIx,
        wr: Wr,
        theirs: &[u32],
        ours: &[u32],
        request: impl Fn(u32, u32) -> Option<Request<P>> + Copy,
    ) -> Result<usize> {
        self.admit(lane, wr)?;
        let Parts { link, rails, active, .. } = self.link.parts();
        let mut sender = link.rdma.sender(rails, lane).ok_or(PostError::Failed)?;
        let most = sender.plain_ahead(wr.bytes).min(theirs.len() - 1);
        let pairs = theirs[..most].iter().zip(&ours[..most]);
        let plain =
            sender.post_plain(wr.bytes, pairs.map(move |(&theirs, &ours)| request(theirs, ours)));
        if plain > 0 {
            active.activate(link);
            self.lanes_used.insert(lane);
        }
        let last = request(theirs[plain], ours[plain]).ok_or(PostError::TooLong)?;
        self.send(lane, wr, |sender, wr| sender.post(wr, last)).map_err(|(error, _)| error)?;
        Ok(plain + 1)
    }

    /// Posts a WR that holds `buffer`, once there is room. A failure hands the buffer back.
    #[inline(always)]
    pub(crate) fn post_buffer(
        &mut self,
        lane: LaneIx,
        wr: Wr,
        buffer: Buffer,
        request: impl FnOnce(Buffer) -> Request<Buffer>,
    ) -> Result<(), (Error, Option<Buffer>)> {
        let (wr, capacity) =
            (Wr { holds_buffer: true, bytes: buffer.len(), ..wr }, buffer.capacity());
        if let Err(error) = self.admit(lane, wr) {
            return Err((error, Some(buffer)));
        }
        self.send(lane, wr, |sender, wr| sender.post(wr, request(buffer)))?;
        if wr.bounced {
            self.link.rdma.on_bounce_posted(capacity);
        }
        Ok(())
    }

    /// Posts a read or an atomic of `len` bytes, at most 8, once there is room. They go to `wr.slot`.
    #[inline(always)]
    pub(crate) fn fetch_word(
        &mut self,
        lane: LaneIx,
        wr: Wr,
        len: usize,
        request: impl FnOnce(Sink<'static>) -> Request<Sink<'static>>,
    ) -> Result<()> {
        let wr = Wr { fetches: true, ..wr };
        self.admit(lane, wr)?;
        let post = |sender: &mut Sender<'_>, wr| sender.fetch_word(wr, len, request);
        self.send(lane, wr, post).map_err(|(error, _)| error)
    }

    /// Follows the write that was just posted with a read of one byte `from` there. This cannot wait or
    /// time out: the read is the lane's flush, for which a place and a credit are always kept.
    pub(crate) fn flush_by_reading(&mut self, lane: LaneIx, from: Remote) -> Result<()> {
        let read = |sender: &mut Sender<'_>, wr| {
            sender.fetch_word(wr, 1, |sink| Request::read(sink, from))
        };
        self.send(lane, Wr { fetches: true, ..self.wr() }, read).map_err(|(error, _)| error)
    }

    /// Posts a flush read once there is room, and makes the next WR wait for it.
    #[inline(never)]
    pub(crate) fn flush_and_fence(&mut self, lane: LaneIx) -> Result<()> {
        self.wait_for_place(lane)?;
        let wr = Wr { deferred: true, ..Wr::FLUSH_READ };
        self.send(lane, wr, |sender, wr| sender.post_flush_read(wr)).map_err(|(error, _)| error)?;
        self.wait_for_place(lane)?;
        self.link.rdma[lane].window_mut().fence_reads();
        Ok(())
    }

    /// Keeps the primary lane's later writes behind its work so far.
    pub(crate) fn fence_writes(&mut self) {
        if let Some(lane) = self.link.rdma.primary_mut() {
            lane.window_mut().fence_writes();
        }
    }

    /// Notes that the peer may place the latest WR of `lane` out of order.
    pub(crate) fn on_relaxed_write(&mut self, lane: LaneIx) {
        self.link.rdma.on_relaxed_write(lane);
    }

    /// Waits until `lane` takes `wr`, and first posts the flush read that a write may need.
    #[inline(always)]
    pub(super) fn admit(&mut self, lane: LaneIx, wr: Wr) -> Result<()> {
        self.wait_for_place(lane)?;
        if self.link.rdma[lane].window().guard(wr) == Guard::FlushFirst {
            self.flush_and_fence(lane)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn wait_for_place(&mut self, lane: LaneIx) -> Result<()> {
        let Parts { link, rails, .. } = self.link.parts();
        if link.is_open() && link.rdma.room(rails, lane) == Room::Free {
            return Ok(());
        }
        self.link.wait_for_place(lane, self.deadline)
    }

    /// Has `post` post `wr` on a lane that has room for it.
    #[inline(always)]
    fn send(
        &mut self,
        lane: LaneIx,
        wr: Wr,
        post: impl FnOnce(&mut Sender<'_>, Wr) -> Result<(), Refused>,
    ) -> Result<(), (Error, Option<Buffer>)> {
        let Parts { link, rails, active, .. } = self.link.parts();
        let mut sender =
            link.rdma.sender(rails, lane).ok_or_else(|| (PostError::Failed.into(), None))?;
        if let Err(Refused { error, buffer, .. }) = post(&mut sender, Wr { is_planned: true, ..wr })
        {
            return Err((Error::from(error).about(link.name()), buffer));
        }
        active.activate(link);
        if !wr.internal {
            self.lanes_used.insert(lane);
        }
        Ok(())
    }

    /// A bounce buffer for the first of `len` bytes on a lane, if one can be had now.
    #[inline]
    pub(crate) fn try_bounce(&mut self, lane: LaneIx, len: usize) -> Result<Option<Buffer>> {
        try_bounce(&mut self.link, lane, len)
    }

    /// As [`try_bounce`](Self::try_bounce), and waits for one.
    #[inline]
    pub(crate) fn bounce(&mut self, lane: LaneIx, len: usize) -> Result<Buffer> {
        match self.try_bounce(lane, len)? {
            Some(buffer) => Ok(buffer),
            None => self.wait_for_room(|link| try_bounce(link, lane, len)),
        }
    }

    /// A copy of `bytes` in one bounce buffer of the primary lane's, once there is one.
    pub(super) fn bounce_whole(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let look = |link: &mut LinkMut<'_>| {
            let Parts { link, rails, .. } = link.parts();
            if link.is_ready()? { link.rdma.try_bounce_whole(rails, bytes.len()) } else { Ok(None) }
        };
        let mut buffer = look(&mut self.link)?.map_or_else(|| self.wait_for_room(look), Ok)?;
        buffer.copy_from_slice(bytes);
        Ok(buffer)
    }

    /// Waits out a fence, for work that will not go behind it on the primary lane.
    #[inline(always)]
    pub(crate) fn pass_fence(&mut self) -> Result<()> {
        if !self.link.rdma.is_fenced() {
            return Ok(());
        }
        self.link.request_flush();
        self.wait_while(|link| link.rdma.is_fenced())
    }

    /// Posts an atomic on the primary lane, in its turn among those through `key`.
    #[inline(always)]
    pub(crate) fn post_atomic(
        &mut self,
        key: &Import,
        wr: Wr,
        atomic: impl FnOnce(Sink<'static>) -> Request<Sink<'static>>,
    ) -> Result<()> {
        self.await_turn_or_hold(key)?;
        self.wait_for_place(LaneIx::PRIMARY)?;
        let blocker = blocker(&self.link, key);
        if blocker.is_some() {
            self.link.ring();
            self.link.rdma[LaneIx::PRIMARY].window_mut().hold_doorbell();
        }
        let posted = self.fetch_word(LaneIx::PRIMARY, wr, 8, atomic);
        let link = self.link.id();
        let window = self.link.rdma[LaneIx::PRIMARY].window_mut();
        if posted.is_ok() {
            let (atomic, worker) = (Mark { link, number: window.posted() }, &mut *self.link.worker);
            worker.atomics.record(
                (key.id(), key.may_meet_cpu_atomics),
                atomic,
                blocker,
                &worker.links,
            );
        } else if blocker.is_some() {
            window.release_doorbell();
        }
        posted
    }

    /// Whether a device has an atomic through `key` that the CPU's would overtake.
    pub(crate) fn has_atomics_in_flight(&mut self, key: &Import) -> bool {
        let worker = &mut *self.link.worker;
        worker.atomics.forget_mapped(&worker.links);
        has_atomics_in_flight(&self.link, key)
    }

    /// Waits until the CPU can use `key` for an atomic.
    pub(crate) fn await_no_atomics(&mut self, key: &Import) -> Result<()> {
        if !self.has_atomics_in_flight(key) {
            return Ok(());
        }
        self.wait_while(|link| has_atomics_in_flight(link, key))
    }

    /// Waits until an atomic through `key` would be rung at once.
    pub(crate) fn await_turn(&mut self, key: &Import) -> Result<()> {
        self.wait_while(|link| is_held(link) || blocker(link, key).is_some())
    }

    /// Waits until an atomic through `key` can be written: for its turn if that comes soon, and
    /// otherwise until the lane is free to hold its doorbell.
    pub(crate) fn await_turn_or_hold(&mut self, key: &Import) -> Result<()> {
        if blocker(&self.link, key).is_none() {
            return Ok(());
        }
        self.link.ring();
        self.link.worker.progress_outside_jobs();
        if !self.link.worker.atomics.is_stalled(key.id(), &self.link.worker.links) {
            let end = self.deadline_in(self.link.engine().timeout() / WAITS_PER_TIMEOUT);
            self.link.drive(Some(end), |link| blocker(link, key).is_none().then_some(()));
            if let Some(atomic) = blocker(&self.link, key).filter(|_| self.deadline != Some(end)) {
                let worker = &mut *self.link.worker;
                worker.atomics.note_stalled(key.id(), atomic, &worker.links);
            }
        }
        self.wait_while(|link| is_held(link) && blocker(link, key).is_some())
    }

    /// Drives the worker for as long as `is_blocked`. A failure of the link ends the wait.
    pub(crate) fn wait_while(&mut self, is_blocked: impl Fn(&LinkMut<'_>) -> bool) -> Result<()> {
        if !is_blocked(&self.link) {
            return Ok(());
        }
        self.wait_for_room(|link| link.is_ready().map(|_| (!is_blocked(link)).then_some(())))
    }

    /// Waits until the primary lane takes `count` WRs in a row. Post all but the first
    /// [on an advance](Self::on_advance).
    pub(crate) fn await_places(&mut self, count: u8) -> Result<()> {
        self.wait_for_room(|link| {
            let room = link.is_ready()?.then(|| link.rdma.room_for(&link.worker.rails, count));
            if room != Some(Room::Free) {
                link.request_flush();
            }
            if room == Some(Room::NoCredit) {
                link.worker.active.request_flush_of_all(&mut link.worker.links);
            }
            Ok((room == Some(Room::Free)).then_some(()))
        })
    }

    /// Lets `posts` overdraw the CQ's credits by `count` WRs of the primary lane, as an idle lane may by one.
    #[cold]
    pub(crate) fn on_advance<T>(&mut self, count: u8, posts: impl FnOnce(&mut Self) -> T) -> T {
        let Some(rail) = self.link.rdma.primary().map(|lane| lane.rail()) else {
            return posts(self);
        };
        let advance = self.link.worker.rails[rail].advance_credits(count);
        let result = posts(self);
        self.link.worker.rails[rail].repay_credits(advance);
        result
    }

    /// Drives the worker until `look` finds the room that it needs.
    pub(crate) fn wait_for_room<T>(
        &mut self,
        look: impl FnMut(&mut LinkMut<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        self.link.wait_for_room(self.deadline, look)
    }

    /// Runs one step of a longer operation, which reports to a slot of its own.
    #[inline]
    pub(crate) fn step(
        &mut self,
        issue: impl FnOnce(&mut Self, SlotId) -> Result<()>,
    ) -> Result<Handle> {
        let handle = self.link.slots().open();
        let earlier = std::mem::take(&mut self.lanes_used);
        let issued = issue(self, handle.slot());
        self.link.track(self.lanes_used, handle.slot());
        self.lanes_used = self.lanes_used.union(earlier);
        match issued {
            Ok(()) => Ok(handle),
            Err(error) => {
                self.link.slots().abandon(handle);
                Err(error)
            }
        }
    }

    /// Waits for the result of a [`step`](Self::step).
    #[inline]
    pub(crate) fn finish(&mut self, step: Handle) -> Ended {
        self.link.finish(step, self.deadline)
    }

    /// Runs `posts` with one doorbell at the end, and wherever one of them has to wait.
    #[inline(always)]
    pub(crate) fn batch<T>(&mut self, posts: impl FnOnce(&mut Self) -> T) -> T {
        let was_batched = std::mem::replace(&mut self.batched, true);
        let result = posts(self);
        self.batched = was_batched;
        if !was_batched {
            self.link.ring();
        }
        result
    }

    /// Runs `steps` with no deadline but the peer's silence.
    pub(crate) fn without_deadline<T>(&mut self, steps: impl FnOnce(&mut Self) -> T) -> T {
        let deadline = self.deadline.take();
        let result = steps(self);
        self.deadline = deadline;
        result
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        self.link.settle(self.deadline).inspect(|()| fence(Ordering::SeqCst))
    }

    pub(crate) fn fence(&mut self) -> Result<()> {
        self.link.fence(self.deadline)
    }

    pub(crate) fn has_deadline(&self) -> bool {
        self.deadline.is_some()
    }

    /// The time `timeout` from now, or the operation's deadline if that is sooner.
    pub(crate) fn deadline_in(&self, timeout: Duration) -> Instant {
        let own = deadline_after(timeout);
        self.deadline.map_or(own, |deadline| deadline.min(own))
    }

    /// The deadline for winning a contended word: the operation's, or else the engine's timeout.
    pub(crate) fn contention_deadline(&self) -> Instant {
        self.deadline.unwrap_or_else(|| deadline_after(self.link.engine().timeout()))
    }

    /// Lends `work` the worker's scratch space, of `words` words.
    pub(crate) fn with_scratch<T>(
        &mut self,
        words: usize,
        work: impl FnOnce(&mut Self, &mut [u64]) -> T,
    ) -> T {
        let mut scratch = std::mem::take(&mut self.link.worker.scratch);
        scratch.resize(words, 0);
        let result = work(self, &mut scratch);
        self.link.worker.scratch = scratch;
        result
    }
}

#[inline]
fn try_bounce(link: &mut LinkMut<'_>, lane: LaneIx, len: usize) -> Result<Option<Buffer>> {
    let Parts { link, rails, .. } = link.parts();
    if link.is_ready()? { link.rdma.try_bounce(rails, lane, len) } else { Ok(None) }
}

fn blocker(link: &LinkMut<'_>, key: &Import) -> Option<Mark> {
    link.worker.atomics.blocker(key.id(), link.id(), &link.worker.links)
}

fn has_atomics_in_flight(link: &LinkMut<'_>, key: &Import) -> bool {
    link.worker.atomics.in_flight(key.id(), &link.worker.links).is_some()
}

fn is_held(link: &LinkMut<'_>) -> bool {
    link.rdma.primary().is_some_and(|lane| lane.window().is_held())
}
