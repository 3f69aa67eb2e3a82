//! Driving a worker: flushes, completions, news from other threads, and periodic checks.

use std::time::{Duration, Instant};

use bellpull_base::clock;

use super::atomic_order::{Mark, Pending};
use super::{Event, Links, Worker};
use crate::Error;
use crate::session::departed;
use crate::transport::{Completed, LaneIx, LinkIx, RailIx, SlotId};
use crate::verbs::Completion;

/// The most completions that one call takes from each device.
const BUDGET: usize = 256;
/// How often peers with work in flight are checked for silence.
const TICK: Duration = Duration::from_millis(50);
/// Reading the clock costs as much as a completion does, so a worker that keeps finding work reads
/// it on only one call in this many.
const BUSY_CALLS_PER_CLOCK: u8 = 16;

/// When to look for silent peers and missed signals, while there can be any.
pub(super) struct Ticker {
    /// It may lie in the past, which spares the first operation after a pause a look at the clock.
    pub due: Instant,
    busy_calls: u8,
}

impl Ticker {
    pub fn new() -> Self {
        Self { due: clock::now(), busy_calls: 0 }
    }

    #[inline(always)]
    fn should_read_clock(&mut self, is_busy: bool) -> bool {
        self.busy_calls = self.busy_calls.wrapping_add(1);
        !is_busy || self.busy_calls.is_multiple_of(BUSY_CALLS_PER_CLOCK)
    }
}

impl Worker {
    /// Does what can be done without waiting, and tells whether there was anything.
    #[doc(alias = "ucp_worker_progress")]
    pub fn progress(&mut self) -> bool {
        let has_flushed = !self.active.to_flush().is_empty() && self.post_flushes();
        let mut is_busy = false;
        for rail in self.rails.indices() {
            if self.poll(rail) {
                self.rails[rail].cq.free_dropped_memory();
                is_busy = true;
            }
        }
        if self.sleep.inbox.has_mail() {
            self.read_mail();
            is_busy = true;
        }
        if self.needs_ticks() && self.ticker.should_read_clock(is_busy || has_flushed) {
            is_busy |= self.tick_if_due();
        }
        is_busy
    }

    /// Posts the flushes that are queued, and tells whether it could post any. Those that find no
    /// credit stay queued.
    #[inline(never)]
    fn post_flushes(&mut self) -> bool {
        let queued = self.active.to_flush().len();
        for place in (0..queued).rev() {
            let index = self.active.to_flush()[place];
            let link = &mut self.links[index];
            let posted = link.rdma.post_flushes(&mut self.rails);
            if !matches!(posted, Ok(false)) {
                self.active.dequeue_flush(link, place);
            }
            if let Err(error) = posted {
                self.fail(index, error);
            }
        }
        self.active.to_flush().len() < queued
    }

    #[inline(always)]
    fn poll(&mut self, rail: RailIx) -> bool {
        for taken in 0..BUDGET {
            match self.rails[rail].cq.poll() {
                Ok(Some(completion)) => self.complete(rail, completion),
                Ok(None) => return taken > 0,
                Err(error) => return self.fail_device(rail, &error) || taken > 0,
            }
            // Another look costs a software device a system call, and there is nothing to find.
            if self.active.is_empty() {
                break;
            }
        }
        true
    }

    /// Takes all that the devices have, errors or not.
    #[cold]
    pub(super) fn poll_all(&mut self) {
        for rail in self.rails.indices() {
            // Destroying a queue pair can add a ring's worth of errors to the flushed WRs.
            for _ in 0..2 * self.rails[rail].depth() {
                match self.rails[rail].cq.poll() {
                    Ok(Some(completion)) => self.complete(rail, completion),
                    Ok(None) => break,
                    Err(error) => drop(self.fail_device(rail, &error)),
                }
            }
            self.rails[rail].cq.free_dropped_memory();
        }
    }

    #[inline(always)]
    fn complete(&mut self, index: RailIx, completion: Completion) {
        let (rail, qp) = (&mut self.rails[index], completion.queue_pair);
        let Some((link, lane)) = rail.route(qp) else { return };
        match self.links[link].rdma.complete(rail, lane, completion, &mut self.slots) {
            Completed::Nothing => {}
            Completed::Placed => self.on_placed(link, lane),
            Completed::Wake { grant_due } => self.on_wake(link, grant_due),
            Completed::Failed => self.on_failed_wr(link, index, qp),
        }
    }

    /// Tells whoever waited for a lane's WRs that are now placed.
    #[inline(always)]
    fn on_placed(&mut self, index: LinkIx, lane: LaneIx) {
        let mut link = &mut self.links[index];
        while let Some(slot) = link.rdma[lane].pop_placed() {
            if let Some(id) = self.slots.end_part(slot, None) {
                self.announce(Event::Ended(id));
                link = &mut self.links[index];
            }
        }
        link.lift_fence();
        if link.rdma.is_idle() {
            if link.is_departing()
                && let Some(channel) = link.channel()
            {
                channel.close(departed());
            }
            self.active.deactivate(&mut self.links, index);
        }
        if self.atomics.has_holds() {
            self.ring_held_atomics();
        }
    }

    pub(super) fn fail_part(&mut self, slot: SlotId, error: &Error) {
        if let Some(id) = self.slots.end_part(slot, Some(error)) {
            self.announce(Event::Ended(id));
        }
    }

    /// Rings the held doorbells whose turn has come.
    #[cold]
    pub(super) fn ring_held_atomics(&mut self) {
        while let Some(peer) = self.atomics.pop_released(&self.links) {
            if let Ok(index) = self.links.find(peer)
                && let Some(lane) = self.links[index].rdma.primary_mut()
            {
                lane.window_mut().release_doorbell();
                self.links[index].rdma.ring(&mut self.rails);
            }
        }
    }

    #[cold]
    fn read_mail(&mut self) {
        let mail = self.sleep.inbox.collect();
        for (device, event) in mail.devices {
            self.on_device_event(RailIx(device as u8), event);
        }
        for peer in mail.peers {
            if let Ok(link) = self.links.find(peer) {
                self.read_channel(link);
            }
        }
        self.grant_wake_credits();
    }

    fn read_channel(&mut self, index: LinkIx) {
        if let Some(why) = self.cut_off(index) {
            return self.fail(index, why);
        }
        let link = &mut self.links[index];
        // This is read first, since all that the peer said came before the channel's end.
        let Some(closed) = link.channel().map(|channel| channel.closed()) else { return };
        if link.read_channel() {
            let id = link.id();
            self.announce(Event::Message(id));
        }
        let link = &mut self.links[index];
        match closed {
            Some(why) => self.fail_after_polling(index, why),
            None if !link.is_departing() => {}
            None if link.activity.is_active() => self.active.request_flush(link),
            None => self.fail(index, departed()),
        }
    }

    #[inline(always)]
    pub(super) fn needs_ticks(&self) -> bool {
        !self.active.is_empty() || self.wakes.recheck_at().is_some()
    }

    #[inline(never)]
    fn tick_if_due(&mut self) -> bool {
        let now = clock::now();
        now >= self.ticker.due && self.tick(now)
    }

    /// Tells whether it had the sleepers look at their words.
    #[cold]
    fn tick(&mut self, now: Instant) -> bool {
        // A link that fails leaves the list, and may take others with it.
        for place in (0..self.active.as_slice().len()).rev() {
            if let Some(&link) = self.active.as_slice().get(place) {
                self.check_silence(link, now);
            }
        }
        // For the grants that had found no room.
        self.grant_wake_credits();
        let has_rechecked = self.recheck_words(now);
        let next = now + TICK.min(self.engine.timeout() / 4);
        self.ticker.due = self.wakes.recheck_at().map_or(next, |recheck| recheck.min(next));
        has_rechecked
    }
}

impl Pending for Links {
    fn is_pending(&self, atomic: Mark) -> bool {
        let lane = self.get(atomic.link).and_then(|link| link.rdma.primary());
        lane.is_some_and(|lane| lane.window().placed() < atomic.number)
    }
}
