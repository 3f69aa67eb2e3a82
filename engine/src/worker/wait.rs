//! A worker's waits, and the one descriptor on which they sleep.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use bellpull_providers::{error, world};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::sleep::{self, Sleeper};
use super::{Counter, Ended, Rail, Request, SlotId, Worker};
use crate::control::{Inbox, Inboxes};
use crate::engine::{FOR_EVER, Shared};
use crate::verbs::{AtomicWord, CompletionQueue};
use crate::{Error, Memory, Outcome, Result};

pub(super) struct Sleep {
    pub inbox: Arc<Inbox>,
    /// Over the inbox, the timer and the completion queues.
    epoll: Epoll,
    timer: TimerFd,
    timer_set_for: Option<Instant>,
    spin: Duration,
    /// The present wait is for a word.
    on_word: bool,
}

impl Sleep {
    pub fn new(shared: &Shared, rails: &[Rail], spin: Duration) -> Result<Self> {
        let inbox = shared.inboxes.create()?;
        let create = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
            let queues = rails.iter().map(|rail| rail.cq.as_fd());
            for fd in queues.chain([inbox.bell.as_fd(), timer.as_fd()]) {
                epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            nix::Result::Ok((epoll, timer))
        };
        let (epoll, timer) =
            create().map_err(|cause| Error::os("create a worker's descriptors", cause))?;
        Ok(Self { inbox, epoll, timer, timer_set_for: None, spin, on_word: false })
    }

    /// Wakes for the completions of a queue that replaces one which is [ignored](Self::ignore).
    pub fn heed(&self, cq: &CompletionQueue) -> Result<()> {
        let added = self.epoll.add(cq, EpollEvent::new(EpollFlags::EPOLLIN, 0));
        added.map_err(|cause| Error::os("watch a completion queue", cause))
    }

    pub fn ignore(&self, cq: &CompletionQueue) {
        // This fails only for one that is ignored already.
        self.epoll.delete(cq).ok();
    }

    fn set_timer(&mut self, at: Option<Instant>) {
        let left = at.map(|at| at.saturating_duration_since(world::now()));
        if at != self.timer_set_for || left.is_some_and(|left| left.is_zero()) {
            // A time of 0 stops it. Either way, it is no longer readable.
            let left = left.map_or(Duration::ZERO, |left| left.max(Duration::from_micros(1)));
            self.timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty()).ok();
            self.timer_set_for = at;
        }
    }
}

pub(super) fn deadline_after(timeout: Duration) -> Instant {
    world::now() + timeout.min(FOR_EVER)
}

impl Worker {
    /// Waits until every operation so far, to every peer, is complete. It reports the first peer
    /// that has failed with operations in flight since the last flush.
    pub fn flush(&mut self) -> Result<()> {
        if !self.active.is_empty() {
            self.block(self.deadline, |worker| worker.is_flushed().then_some(()))
                .ok_or_else(late)?;
        }
        fence(Ordering::SeqCst);
        self.lost.take().map_or(Ok(()), Err)
    }

    /// Whether a flush would return at once. If not, it has been set going.
    pub(crate) fn is_flushed(&mut self) -> bool {
        self.want_everything();
        self.active.iter().all(|&index| self.links[index].is_settled())
    }

    /// Waits for a request, and gives its result. At a deadline the request is abandoned, as if
    /// dropped: to keep it, [`test`](Self::test) it instead.
    pub fn wait<T: Outcome>(&mut self, request: Request<T>) -> Result<T, T::Error> {
        T::conclude(match self.slots.take_back(request.handle) {
            Ok(slot) => self.finish(slot),
            Err(error) => Result::<()>::Err(error).into(),
        })
    }

    /// Makes progress, and tells whether [`wait`](Self::wait) would return at once, if only
    /// with an error.
    pub fn test<T: Outcome>(&mut self, request: &Request<T>) -> bool {
        self.progress();
        self.slots.find(&request.handle).map_or(true, |slot| self.slots.has_ended(slot))
    }

    /// Waits for a slot that the worker holds, and frees it.
    pub(crate) fn finish(&mut self, slot: SlotId) -> Ended {
        if self.block(self.deadline, |worker| worker.slots.has_ended(slot).then_some(())).is_some()
        {
            return self.slots.close(slot);
        }
        self.slots.abandon(slot);
        Result::<()>::Err(late()).into()
    }

    /// Makes a counter that stands at 0.
    pub fn counter(&mut self) -> Counter {
        let slot = self.slots.open();
        let counter = Counter(self.slots.hand_over(slot));
        self.slots.end_part(slot, None);
        counter
    }

    /// Makes progress, and gives the number of the counter's operations that are complete. Once one
    /// has failed, it gives that error.
    pub fn count(&mut self, counter: &Counter) -> Result<u64> {
        self.progress();
        let slot = &self.slots[self.slots.find(&counter.0)?];
        slot.error.clone().map_or(Ok(slot.value), Err)
    }

    /// Waits until the counter has reached `count`.
    pub fn wait_for_count(&mut self, counter: &Counter, count: u64) -> Result<()> {
        let slot = self.slots.find(&counter.0)?;
        self.block(self.deadline, |worker| worker.reached(slot, count)).ok_or_else(late)?
    }

    pub(crate) fn reached(&self, counter: SlotId, count: u64) -> Option<Result<()>> {
        let slot = &self.slots[counter];
        match &slot.error {
            Some(error) => Some(Err(error.clone())),
            None if slot.value >= count => Some(Ok(())),
            None => self.slots.has_ended(counter).then(|| {
                Err(error!(
                    InvalidInput,
                    "the counter stands at {}, with nothing in flight to bring it to {count}",
                    slot.value
                ))
            }),
        }
    }

    /// Waits for up to `timeout` until the aligned 64-bit word at `offset` satisfies `condition`,
    /// and gives its value. It polls for [a moment](crate::WorkerOptions::spin), then sleeps.
    ///
    /// Only a [`Signal`](crate::Signal) ends the sleep early. If that comes through another of the
    /// engine's workers, some thread must be driving that one.
    pub fn wait_until(
        &mut self,
        memory: &Memory,
        offset: usize,
        timeout: Duration,
        condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        self.wait_for_word(None, memory, offset, timeout, condition)
    }

    /// As [`wait_until`](Self::wait_until). It also ends if the link `from` fails.
    pub(crate) fn wait_for_word(
        &mut self,
        from: Option<usize>,
        memory: &Memory,
        offset: usize,
        timeout: Duration,
        mut condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        let word = memory.region().word(offset)?;
        let mut look = |worker: &mut Self| worker.look_at(word, from, &mut condition);
        if let Some(found) = look(self) {
            return found;
        }
        self.sleep.on_word = true;
        let found = self.block(Some(self.limit(timeout)), look);
        self.sleep.on_word = false;
        found.unwrap_or_else(|| {
            Err(error!(
                TimedOut,
                "the word at offset {offset} was still {} at the deadline",
                word.load()
            ))
        })
    }

    pub(crate) fn look_at(
        &self,
        word: AtomicWord<'_>,
        from: Option<usize>,
        mut condition: impl FnMut(u64) -> bool,
    ) -> Option<Result<u64>> {
        let value = word.load();
        if condition(value) {
            return Some(Ok(value));
        }
        self.links[from?].is_open().err().map(Err)
    }

    /// Makes its file descriptor unreadable until there is more to do, for an event loop.
    ///
    /// Arm it after starting operations. Then look at all that you wait for (requests, counters,
    /// events and signalled words), and only then sleep. A wake-up may find nothing.
    pub fn arm(&mut self) {
        sleep::prepare_to_sleep_on_word(self);
    }

    pub(crate) fn prepare_to_sleep(&mut self) {
        sleep::prepare_to_sleep(self);
    }

    /// The time `timeout` from now, or the caller's deadline if that is sooner.
    pub(crate) fn limit(&self, timeout: Duration) -> Instant {
        let own = deadline_after(timeout);
        self.deadline.map_or(own, |deadline| deadline.min(own))
    }

    /// The deadline for one answer from a peer.
    pub(crate) fn patience(&self) -> Instant {
        self.deadline.unwrap_or_else(|| deadline_after(self.engine.shared.timeout))
    }

    /// Drives the worker until `look` finds something, or `deadline` passes. With no deadline, it
    /// must be waiting on requests in flight, which end when their peer falls silent.
    pub(crate) fn block<T>(
        &mut self,
        deadline: Option<Instant>,
        look: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        sleep::block(self, deadline, look)
    }
}

impl Sleeper for Worker {
    fn inbox(&self) -> &Arc<Inbox> {
        &self.sleep.inbox
    }

    fn inboxes(&self) -> &Inboxes {
        &self.engine.shared.inboxes
    }

    fn spin(&self) -> Duration {
        self.sleep.spin
    }

    fn waits_for_word(&self) -> bool {
        self.sleep.on_word
    }

    fn is_stirring(&mut self) -> bool {
        !self.active.is_empty() && self.rails.iter_mut().any(|rail| rail.cq.is_stirring())
    }

    #[inline]
    fn poll_once(&mut self) -> bool {
        self.progress()
    }

    fn arm_devices(&mut self) {
        self.allow_wakes();
        self.slots.sweep();
        for rail in 0..self.rails.len() {
            if !self.rails[rail].broken
                && let Err(error) = self.rails[rail].cq.arm()
            {
                self.fail_device(rail, &error);
            }
        }
    }

    fn arm_timer(&mut self) {
        let ticking = !self.active.is_empty() || self.wakes.recheck_at().is_some();
        self.sleep.set_timer(self.next_tick.filter(|_| ticking));
    }

    fn sleep(&mut self, timeout: Option<Duration>) {
        let readable = PollFd::new(self.as_fd(), PollFlags::POLLIN);
        // Whatever ends the sleep, the caller looks again.
        ppoll(&mut [readable], timeout.map(Into::into), None).ok();
    }
}

pub(crate) fn late() -> Error {
    error!(TimedOut, "operations were still in flight at the deadline").uncertain()
}

impl AsFd for Worker {
    /// The descriptor that becomes readable after [`arm`](Self::arm). Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sleep.epoll.0.as_fd()
    }
}
