//! A worker, borrowed for the sake of one of its links.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, error};

use super::slots::Slots;
use super::wait::timed_out;
use super::{Counter, Ended, Handle, Link, Outcome, Request, Worker};
use crate::import::Import;
use crate::transport::{LaneIx, LaneSet, LinkIx, Rails, Room, Sender, SlotId, Statistics, Wr};
use crate::verbs::{self, CompletionQueue, Remote};
use crate::{Memory, PeerId, Result};

/// What a [`Peer`](crate::Peer) holds. It derefs to the link.
pub struct LinkMut<'a> {
    pub(super) worker: &'a mut Worker,
    /// One of the worker's links, found once.
    link: NonNull<Link>,
}

impl Worker {
    #[inline(always)]
    pub(crate) fn link_mut(&mut self, id: PeerId) -> Result<LinkMut<'_>> {
        self.links.find(id).map(|link| LinkMut::new(self, link))
    }
}

impl<'a> LinkMut<'a> {
    #[inline(always)]
    pub(super) fn new(worker: &'a mut Worker, link: LinkIx) -> Self {
        Self { link: worker.links.pointer(link), worker }
    }

    #[inline(always)]
    pub(crate) fn reborrow(&mut self) -> LinkMut<'_> {
        LinkMut { worker: self.worker, link: self.link }
    }

    /// The link, and the parts of the worker that it is used with.
    #[inline(always)]
    pub(super) fn parts(&mut self) -> Parts<'_> {
        let Worker { rails, active, slots, atomics, .. } = self.worker;
        // SAFETY: the link lives as long as the worker, which is borrowed for as long as the
        // result. The table is the only other way to the link, and is not among the parts.
        Parts { link: unsafe { self.link.as_mut() }, rails, active, slots, atomics }
    }

    /// As [`Worker::wait`].
    #[inline(always)]
    pub(crate) fn wait<T: Outcome>(&mut self, request: Request<T>) -> Result<T, T::Error> {
        self.ring();
        self.worker.wait(request)
    }

    /// Has the engine's other workers look at the words on which they sleep.
    pub(crate) fn wake_sleepers(&self) {
        self.worker.wake_sleepers();
    }

    pub(crate) fn engine(&self) -> &crate::Engine {
        &self.worker.engine
    }

    #[inline(always)]
    pub(crate) fn slots(&mut self) -> &mut Slots {
        &mut self.worker.slots
    }

    #[inline(always)]
    pub(crate) fn find_counter(&self, counter: &Counter) -> Result<SlotId> {
        self.worker.slots.find(&counter.0)
    }

    /// The primary lane, for routine WRs. Follow those with [`on_posted`](Self::on_posted).
    #[inline(always)]
    pub(crate) fn sender(&mut self) -> Option<Sender<'_>> {
        let Parts { link, rails, .. } = self.parts();
        link.rdma.sender(rails, LaneIx::PRIMARY)
    }

    /// As [`Connection::try_bounced`](crate::transport::Connection::try_bounced), for a write.
    #[inline(always)]
    pub(crate) fn try_bounced_write(&mut self, wr: Wr, bytes: &[u8], to: Remote) -> bool {
        let Parts { link, rails, .. } = self.parts();
        link.rdma.try_bounced(rails, wr, bytes, |buffer| verbs::Request::write(buffer, to))
    }

    /// As [`sender`](Self::sender), for an atomic through `key` that can overtake no other. Once it
    /// is posted, store its number in the second result.
    #[inline(always)]
    pub(crate) fn atomic_sender(&mut self, key: &Import) -> Option<(Sender<'_>, &mut u64)> {
        let Parts { link, rails, atomics, .. } = self.parts();
        let id = link.id();
        let latest = match &mut link.sole_atomic {
            Some(latest) if !key.may_meet_cpu_atomics => latest,
            _ => atomics.latest_on(key.id(), key.may_meet_cpu_atomics, id)?,
        };
        Some((link.rdma.sender(rails, LaneIx::PRIMARY)?, latest))
    }

    /// Whether the CPU may do an atomic through `key` at once.
    #[inline(always)]
    pub(crate) fn admits_cpu_atomics(&self, key: &Import) -> bool {
        self.admits_mapping(key) && self.worker.atomics.leaves_cpu_free()
    }

    #[inline(always)]
    pub(crate) fn on_posted(&mut self) {
        let Parts { link, active, .. } = self.parts();
        active.activate(link);
    }

    /// Has the next progress flush the writes that somebody waits for.
    #[inline(always)]
    pub(crate) fn queue_flush(&mut self) {
        let Parts { link, active, .. } = self.parts();
        active.queue_flush(link);
    }

    /// Has `slot` wait for the caller's work on `lanes`.
    #[inline(always)]
    pub(super) fn track(&mut self, lanes: LaneSet, slot: SlotId) {
        let Parts { link, active, slots, .. } = self.parts();
        if let Some(error) = link.loss().filter(|_| !lanes.is_empty()) {
            slots[slot].fail(&error.clone().uncertain());
        }
        let (parts, needs_flush) = link.rdma.add_waiter(lanes, slot);
        slots[slot].add_parts(parts);
        if needs_flush {
            active.queue_flush(link);
        }
    }

    /// Makes the end of `slot` an event with `id`, even if it has come already.
    #[inline]
    pub(crate) fn announce_end(&mut self, slot: SlotId, id: u64) {
        self.worker.slots[slot].set_id(id);
        if self.worker.slots[slot].has_ended() {
            self.worker.events.push_ended(id, &mut self.worker.slots);
        }
    }

    /// Rings the doorbells that were deferred.
    #[inline]
    pub(crate) fn ring(&mut self) {
        let Parts { link, rails, .. } = self.parts();
        link.rdma.ring(rails);
    }

    /// The caller's deadline, or the time `timeout` from now if that is sooner.
    #[inline]
    pub(crate) fn deadline(&self, timeout: Option<Duration>) -> Option<Instant> {
        timeout.map(|timeout| self.worker.deadline_in(timeout)).or(self.worker.deadline)
    }

    /// The deadline for one answer from the peer's engine.
    pub(crate) fn reply_deadline(&self) -> Instant {
        self.worker.reply_deadline()
    }

    /// Drives the worker until `look` finds something in the link, or `deadline` passes. For a job in
    /// the backlog, any deadline has passed.
    #[inline]
    pub(crate) fn drive<T>(
        &mut self,
        deadline: Option<Instant>,
        mut look: impl FnMut(&mut LinkMut<'_>) -> Option<T>,
    ) -> Option<T> {
        self.ring();
        if self.worker.chores.is_running() && deadline.is_some() {
            return look(self);
        }
        let link = self.link;
        self.worker.block(deadline, |worker| look(&mut LinkMut { worker, link }))
    }

    /// Drives the worker until `look` finds the room that it needs.
    #[cold]
    pub(crate) fn wait_for_room<T>(
        &mut self,
        deadline: Option<Instant>,
        mut look: impl FnMut(&mut LinkMut<'_>) -> Result<Option<T>>,
    ) -> Result<T> {
        self.drive(deadline, |link| look(link).transpose()).unwrap_or_else(|| {
            Err(error!(QueueFull, "{}: the queue was still full at the deadline", self.name()))
        })
    }

    /// Waits until `lane` takes a WR.
    #[cold]
    pub(super) fn wait_for_place(&mut self, lane: LaneIx, deadline: Option<Instant>) -> Result<()> {
        let look = |link: &mut LinkMut<'_>| {
            if !link.is_ready()? {
                return Ok(None);
            }
            let room = link.rdma.room(&link.worker.rails, lane);
            if room == Room::NoCredit {
                link.worker.active.request_flush_of_all(&mut link.worker.links);
            }
            Ok((room == Room::Free).then_some(()))
        };
        look(self)?.map_or_else(|| self.wait_for_room(deadline, look), Ok)
    }

    /// Waits for a slot's result, and frees the slot.
    #[inline]
    pub(crate) fn finish(&mut self, handle: Handle, deadline: Option<Instant>) -> Ended {
        self.ring();
        self.worker.finish(handle, deadline)
    }

    /// Asks for a flush of all WRs so far, which the next progress posts.
    #[inline]
    pub(crate) fn request_flush(&mut self) {
        let Parts { link, active, .. } = self.parts();
        active.request_flush(link);
    }

    /// Waits until every operation so far is complete.
    #[inline(always)]
    pub(crate) fn flush(&mut self, deadline: impl FnOnce(&Self) -> Option<Instant>) -> Result<()> {
        if self.activity.is_active() || !self.is_plain() {
            self.settle_and_report(deadline(self))?;
        }
        // Stores to a mapping are complete once the CPU no longer holds them back.
        fence(Ordering::SeqCst);
        Ok(())
    }

    #[inline(never)]
    fn settle_and_report(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.settle(deadline)?;
        self.take_unreported().map_or(Ok(()), Err)
    }

    #[inline(never)]
    pub(super) fn settle(&mut self, deadline: Option<Instant>) -> Result<()> {
        self.drive(deadline, |link| link.poll_flush()).ok_or_else(timed_out)?
    }

    /// Sets a flush going, and gives its result once that is known.
    pub(crate) fn poll_flush(&mut self) -> Option<Result<()>> {
        self.request_flush();
        self.flush_result().filter(|_| !self.must_await_jobs())
    }

    /// Whether a flush has to wait for the backlog. One that a job asks for does not.
    fn must_await_jobs(&self) -> bool {
        self.has_jobs() && !self.worker.chores.is_running()
    }

    /// A slot that ends when every operation so far is complete. The flushes are posted at once,
    /// unless that would ring the doorbell of a batch.
    #[inline(always)]
    pub(crate) fn start_flush(&mut self, batched: bool) -> Handle {
        fence(Ordering::SeqCst);
        if batched || !self.is_plain() {
            return self.queue_flush_with_slot();
        }
        let Parts { link, rails, active, slots, .. } = self.parts();
        let handle = slots.open_with_part();
        let (parts, needs_flush) = link.rdma.flush_for(handle.slot(), rails);
        if parts != 1 {
            slots[handle.slot()].set_parts(parts);
        }
        if needs_flush {
            active.queue_flush(link);
        }
        handle
    }

    #[cold]
    fn queue_flush_with_slot(&mut self) -> Handle {
        let handle = self.worker.slots.open();
        let slot = handle.slot();
        if self.is_plain() || self.is_ready().is_err() {
            self.track(LaneSet::ALL, slot);
            return handle;
        }
        self.worker.slots[slot].set_parts(1);
        if let Err(error) = self.queue_flush_job(slot) {
            self.worker.slots.end_part(slot, Some(&error));
        }
        handle
    }

    /// Makes every operation so far take effect before any later one.
    pub(crate) fn fence(&mut self, deadline: Option<Instant>) -> Result<()> {
        fence(Ordering::SeqCst);
        self.is_ready()?;
        if self.must_await_jobs() || !self.try_fence() {
            self.settle(deadline)?;
        }
        self.check_unreported()
    }

    /// Does what follows a signal: sends a wake if the target sleeps, and makes sure that the WRs
    /// leave unless they are `batched`. With room for one WR, it neither waits nor fails.
    #[inline(always)]
    pub(crate) fn after_signal(&mut self, batched: bool) -> Result<()> {
        if self.rdma.may_wake() {
            return self.send_wake();
        }
        if self.worker.wakes.devices_batch() && !batched && self.activity.is_active() {
            self.worker.progress_outside_jobs();
        }
        Ok(())
    }

    #[cold]
    #[inline(never)]
    fn send_wake(&mut self) -> Result<()> {
        // The signal has left, so no caller's deadline counts. A job tries again at its next turn.
        let deadline = self.worker.chores.is_running().then(|| self.worker.ticker.due());
        self.wait_for_place(LaneIx::PRIMARY, deadline)?;
        let Parts { link, rails, active, .. } = self.parts();
        link.rdma.post_wake(rails)?;
        active.activate(link);
        // A software device would hold the wake back, in the hope of a fuller batch.
        self.worker.progress_outside_jobs();
        Ok(())
    }

    /// As [`Worker::wait_until`]. It also ends if the link fails.
    pub(crate) fn wait_for_word(
        &mut self,
        memory: &Memory,
        offset: usize,
        timeout: Duration,
        condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        self.ring();
        self.worker.wait_for_word(Some(self.id()), memory, offset, timeout, condition)
    }

    pub(crate) fn statistics(&self) -> Statistics {
        Link::statistics(self, &self.worker.rails)
    }

    /// The CQ of each lane.
    pub(crate) fn cqs(&self) -> impl Iterator<Item = &CompletionQueue> {
        self.rdma.lanes().iter().map(|lane| &self.worker.rails[lane.rail()].cq)
    }
}

pub(super) struct Parts<'a> {
    pub link: &'a mut Link,
    pub rails: &'a mut Rails,
    pub active: &'a mut super::ActiveLinks,
    pub slots: &'a mut Slots,
    pub atomics: &'a mut super::AtomicOrder,
}

impl Deref for LinkMut<'_> {
    type Target = Link;

    #[inline(always)]
    fn deref(&self) -> &Link {
        // SAFETY: the link lives as long as the worker, which is borrowed for as long as the result.
        unsafe { self.link.as_ref() }
    }
}

impl DerefMut for LinkMut<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Link {
        self.parts().link
    }
}

impl fmt::Debug for LinkMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Link::fmt(self, f)
    }
}
