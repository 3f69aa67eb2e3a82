//! A worker's waits, and the one descriptor on which they sleep.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, clock, error};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use super::progress::TICK;
use super::sleep::{self, Sleeper};
use super::{Counter, Ended, Handle, Outcome, Request, Worker};
use crate::control::{Inbox, Inboxes};
use crate::engine::FOR_EVER;
use crate::transport::Rails;
use crate::verbs::CompletionQueue;
use crate::{Error, Memory, PeerId, Result};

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
    pub fn new(inboxes: &Inboxes, rails: &Rails, spin: Duration) -> Result<Self> {
        let inbox = inboxes.create()?;
        let create = || {
            let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            let flags = TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK;
            let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, flags)?;
            let queues = rails.iter().map(|rail| rail.cq.as_fd());
            for fd in queues.chain([inbox.notifier.as_fd(), timer.as_fd()]) {
                epoll.add(fd, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
            }
            nix::Result::Ok((epoll, timer))
        };
        let (epoll, timer) =
            create().map_err(|cause| Error::os("create a worker's descriptors", cause))?;
        Ok(Self { inbox, epoll, timer, timer_set_for: None, spin, on_word: false })
    }

    /// Wakes for the completions of a CQ that replaces a broken one.
    pub fn watch_cq(&self, cq: &CompletionQueue) -> Result<()> {
        let added = self.epoll.add(cq, EpollEvent::new(EpollFlags::EPOLLIN, 0));
        added.map_err(|cause| Error::os("watch a completion queue", cause))
    }

    pub fn unwatch_cq(&self, cq: &CompletionQueue) {
        // This fails only for a CQ that is not watched.
        self.epoll.delete(cq).ok();
    }

    fn set_timer(&mut self, at: Option<Instant>) {
        let left = at.map(|at| at.saturating_duration_since(clock::now()));
        if at != self.timer_set_for || left.is_some_and(|left| left.is_zero()) {
            // A time of 0 stops it. Either way, it is no longer readable.
            let left = left.map_or(Duration::ZERO, |left| left.max(Duration::from_micros(1)));
            self.timer.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty()).ok();
            self.timer_set_for = at;
        }
    }
}

pub(super) fn deadline_after(timeout: Duration) -> Instant {
    clock::now() + timeout.min(FOR_EVER)
}

impl Worker {
    /// Waits until every operation so far, to every peer, is complete. It reports the first peer
    /// that has failed with operations in flight since the last flush.
    #[doc(alias = "ucp_worker_flush_nbx")]
    pub fn flush(&mut self) -> Result<()> {
        if !self.active.is_empty() || !self.chores.links().is_empty() {
            self.block(self.deadline, Self::poll_flush).ok_or_else(timed_out)?;
        }
        // Stores to a mapping are complete once the CPU no longer holds them back.
        fence(Ordering::SeqCst);
        self.failures.take_unreported().map_or(Ok(()), Err)
    }

    /// Waits for a request, and gives its result. At a deadline the request is abandoned, as if
    /// dropped: to keep it, [`test`](Self::test) it instead.
    #[inline(always)]
    pub fn wait<T: Outcome>(&mut self, request: Request<T>) -> Result<T, T::Error> {
        if let Some(collect) = T::COLLECT {
            return collect(self, request);
        }
        T::conclude(match self.slots.find(&request.handle) {
            Ok(slot) if self.slots[slot].has_ended() => self.slots.close(request.handle),
            Ok(_) => self.finish(request.handle, self.deadline),
            Err(error) => Result::<()>::Err(error).into(),
        })
    }

    /// Makes progress, and tells whether [`wait`](Self::wait) would return at once, if only
    /// with an error.
    #[doc(alias = "ucp_request_check_status")]
    #[inline(always)]
    pub fn test<T: Outcome>(&mut self, request: &Request<T>) -> bool {
        self.progress();
        self.poll_request(request).is_some()
    }

    /// Waits for a slot's result, and frees the slot.
    #[inline(never)]
    pub(super) fn finish(&mut self, handle: Handle, deadline: Option<Instant>) -> Ended {
        let slot = handle.slot();
        self.slots.silence(&handle);
        if self.block(deadline, |worker| worker.slots[slot].has_ended().then_some(())).is_some() {
            return self.slots.close(handle);
        }
        self.slots.abandon(handle);
        Result::<()>::Err(timed_out()).into()
    }

    /// Makes a counter that stands at 0.
    pub fn counter(&mut self) -> Counter {
        Counter(self.slots.open())
    }

    /// Makes progress, and gives the number of the counter's operations that are complete. Once one
    /// has failed, it gives that error.
    #[inline]
    pub fn count(&mut self, counter: &Counter) -> Result<u64> {
        self.progress();
        self.slots[self.slots.find(&counter.0)?].count()
    }

    /// Waits until the counter has reached `count`.
    pub fn wait_for_count(&mut self, counter: &Counter, count: u64) -> Result<()> {
        self.block(self.deadline, |worker| worker.poll_count(counter, count))
            .ok_or_else(timed_out)?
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

    /// As [`wait_until`](Self::wait_until). It also ends if the peer `from` fails.
    pub(super) fn wait_for_word(
        &mut self,
        from: Option<PeerId>,
        memory: &Memory,
        offset: usize,
        timeout: Duration,
        mut condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        let word = memory.region().word(offset)?;
        let mut look = |worker: &mut Self| worker.poll_word(word, from, &mut condition);
        if let Some(found) = look(self) {
            return found;
        }
        self.drive_for_words(timeout, look).unwrap_or_else(|| {
            Err(error!(
                TimedOut,
                "the word at offset {offset} was still {} at the deadline",
                word.load()
            ))
        })
    }

    /// Makes its file descriptor unreadable until there is more to do, for an event loop.
    ///
    /// Arm it after starting operations. Then look at all that you wait for (requests, counters,
    /// events and signalled words), and only then sleep. A wake-up may find nothing.
    #[doc(alias = "ucp_worker_arm")]
    pub fn arm(&mut self) {
        sleep::prepare_to_sleep_on_word(self);
    }

    /// The time `timeout` from now, or the caller's deadline if that is sooner.
    pub(super) fn deadline_in(&self, timeout: Duration) -> Instant {
        let own = deadline_after(timeout);
        self.deadline.map_or(own, |deadline| deadline.min(own))
    }

    /// The deadline for one answer from a peer.
    pub(super) fn reply_deadline(&self) -> Instant {
        self.deadline.unwrap_or_else(|| deadline_after(self.engine.shared.timeout))
    }

    /// Drives the worker until `look` finds something, for up to `timeout`.
    pub(crate) fn drive_for<T>(
        &mut self,
        timeout: Duration,
        look: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.block(Some(self.deadline_in(timeout)), look)
    }

    /// As [`drive_for`](Self::drive_for). A signal to any of the engine's workers ends its sleep.
    pub(super) fn drive_for_words<T>(
        &mut self,
        timeout: Duration,
        look: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        self.sleep.on_word = true;
        let found = self.drive_for(timeout, look);
        self.sleep.on_word = false;
        found
    }

    /// Drives the worker until `look` finds something, or `deadline` passes. With no deadline, it
    /// must be waiting on WRs in flight, which end when their peer falls silent.
    #[inline]
    pub(super) fn block<T>(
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

    fn moved_packets(&mut self) -> bool {
        !self.active.is_empty() && self.rails.iter_mut().any(|rail| rail.cq.moved_packets())
    }

    #[inline]
    fn poll_once(&mut self) -> bool {
        self.progress()
    }

    fn arm_devices(&mut self) {
        self.grant_wake_credits();
        self.arm_messages();
        self.slots.reclaim();
        for rail in self.rails.indices() {
            if !self.rails[rail].is_broken()
                && let Err(error) = self.rails[rail].cq.arm()
            {
                self.fail_device(rail, &error);
            }
        }
    }

    fn arm_timer(&mut self) {
        // A job that waits for its peer's application has a deadline, and no WR in flight.
        let has_waiting = self.chores.links().iter().any(|&it| self.links[it].awaits_peer());
        let tick = self.needs_ticks().then_some(self.ticker.due());
        self.sleep.set_timer(tick.or_else(|| has_waiting.then(|| clock::now() + TICK)));
    }

    fn sleep(&mut self, timeout: Option<Duration>) {
        let readable = PollFd::new(self.as_fd(), PollFlags::POLLIN);
        // Whatever ends the sleep, the caller looks again.
        ppoll(&mut [readable], timeout.map(Into::into), None).ok();
    }
}

#[cold]
pub(super) fn timed_out() -> Error {
    error!(TimedOut, "operations were still in flight at the deadline").uncertain()
}

impl AsFd for Worker {
    /// The descriptor that becomes readable after [`arm`](Self::arm). Do not read it.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.sleep.epoll.0.as_fd()
    }
}
