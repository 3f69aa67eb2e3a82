//! Driving a worker: flushes, completions, news from other threads, and periodic checks.

use std::ops::ControlFlow::{self, Break, Continue};
use std::time::{Duration, Instant};

use bellpull_base::clock;

use super::atomic_order::{Mark, Pending};
use super::{Event, Events, Links, Slots, Worker};
use crate::Error;
use crate::session::departed;
use crate::transport::{Completed, LinkIx, RailIx, Results, SlotId};
use crate::verbs::{Buffer, Completion};

/// The most completions that one loop takes from a device. After a message, a second loop takes the rest.
pub(super) const BUDGET: usize = 256;
/// How often peers with work in flight are checked for silence.
pub(super) const TICK: Duration = Duration::from_millis(50);
/// Reading the clock costs as much as a completion does. So a worker that keeps finding work, in
/// calls that follow each other closely, reads it on only one call in this many.
const BUSY_CALLS_PER_CLOCK: u8 = 16;
/// Calls follow each other closely if two readings of the clock are no further apart than this.
const CLOSELY: Duration = Duration::from_millis(1);

type Polled = crate::Result<Option<Completion>>;

/// When to look for silent peers and missed signals, while there can be any.
pub(super) struct Ticker {
    /// It may lie in the past, which spares the first operation after a pause a look at the clock.
    due: Instant,
    last_reading: Instant,
    /// How many more busy calls may skip the clock.
    skips: u8,
}

impl Ticker {
    pub fn new() -> Self {
        let now = clock::now();
        Self { due: now, last_reading: now, skips: 0 }
    }

    pub fn due(&self) -> Instant {
        self.due
    }

    pub fn last_reading(&self) -> Instant {
        self.last_reading
    }

    pub fn set_due(&mut self, due: Instant) {
        (self.due, self.skips) = (due, 0);
    }

    #[inline(always)]
    fn skips_clock(&mut self, is_busy: bool) -> bool {
        let skips = is_busy && self.skips > 0;
        if skips {
            self.skips -= 1;
        }
        skips
    }

    /// Takes a reading of the clock, and tells whether a tick is due.
    fn is_due(&mut self, now: Instant) -> bool {
        let is_close = now < std::mem::replace(&mut self.last_reading, now) + CLOSELY;
        self.skips = if is_close { BUSY_CALLS_PER_CLOCK - 1 } else { 0 };
        now >= self.due
    }
}

/// Where completions go: to the slots, and to the events of those that have ids.
struct Delivery<'a> {
    slots: &'a mut Slots,
    events: &'a mut Events,
}

impl Results for Delivery<'_> {
    #[inline(always)]
    fn set_buffer(&mut self, slot: SlotId, buffer: Buffer) {
        self.slots[slot].absorb(0, Some(buffer));
    }

    #[inline(always)]
    fn set_word(&mut self, slot: SlotId, word: u64) {
        self.slots[slot].absorb(word, None);
    }

    #[inline(always)]
    fn on_placed(&mut self, slot: SlotId) {
        if let Some(id) = self.slots.end_part(slot, None) {
            self.events.push_ended(id, self.slots);
        }
    }
}

impl Worker {
    /// Does what can be done without waiting, and tells whether there was anything.
    #[doc(alias = "ucp_worker_progress")]
    pub fn progress(&mut self) -> bool {
        let has_flushed = self.active.has_flushes_queued() && self.post_flushes();
        let mut is_busy = match self.lull.is_possible() && self.is_in_lull() {
            true => self.poll_in_lull(),
            false => self.poll(RailIx::FIRST) | (self.rails.len() > 1 && self.poll_other_rails()),
        };
        if self.sleep.inbox.needs_attention() {
            is_busy |= self.attend();
        }
        if self.needs_ticks() && !self.ticker.skips_clock(is_busy || has_flushed) {
            is_busy |= self.tick_if_due();
        }
        is_busy
    }

    /// Posts the flushes that are queued, and tells whether it could post any. Those that find no
    /// credit stay queued.
    #[inline(never)]
    fn post_flushes(&mut self) -> bool {
        let (mut has_posted, mut refused) = (false, None);
        self.active.drain_flushes(
            &mut self.links,
            #[inline(always)]
            |link| {
                match link.rdma.post_flushes(&mut self.rails) {
                    Ok(is_done) => {
                        has_posted |= is_done;
                        is_done
                    }
                    // Any other link that is refused stays queued, and fails at the next call.
                    Err(error) => {
                        refused = Some((link.ix(), error));
                        false
                    }
                }
            },
        );
        if let Some((link, error)) = refused {
            self.fail(link, error);
        }
        has_posted
    }

    #[inline(always)]
    fn poll_other_rails(&mut self) -> bool {
        let mut is_busy = false;
        for rail in (1..self.rails.len() as u8).map(RailIx) {
            is_busy |= self.rails[rail].needs_poll() && self.poll_other(rail);
        }
        is_busy
    }

    #[inline(never)]
    fn poll_other(&mut self, rail: RailIx) -> bool {
        self.poll(rail)
    }

    /// Takes a [bounded](BUDGET) number of completions from one rail, and tells whether there were any.
    #[inline(always)]
    fn poll(&mut self, rail: RailIx) -> bool {
        let mut left = BUDGET;
        loop {
            let polled = self.rails[rail].cq.poll();
            let Some(next) = self.on_poll(rail, polled) else { break };
            left -= 1;
            if next.is_break() {
                self.take_waiting(rail);
                break;
            }
            // With no work in flight, another look would find nothing, and may cost a system call.
            if self.active.is_empty() || left == 0 {
                break;
            }
        }
        if left == BUDGET {
            return false;
        }
        self.after_completions(rail);
        true
    }

    #[inline(always)]
    pub(super) fn after_completions(&mut self, rail: RailIx) {
        if self.atomics.has_holds() {
            self.ring_held_atomics();
        }
        self.rails[rail].cq.free_dropped_memory();
    }

    /// Takes all that the devices have, errors or not.
    #[cold]
    pub(super) fn poll_all(&mut self) {
        for rail in self.rails.indices() {
            // Destroying a queue pair can add a ring's worth of errors to the flushed WRs.
            for _ in 0..2 * self.rails[rail].depth() {
                match self.rails[rail].cq.poll() {
                    Ok(Some(completion)) => _ = self.complete(rail, completion),
                    Ok(None) => break,
                    Err(error) => _ = self.fail_device(rail, &error),
                }
            }
            self.rails[rail].cq.free_dropped_memory();
        }
        self.ring_held_atomics();
    }

    /// Acts on what a poll has found. Gives `None` unless that is a completion, or an error that is news.
    #[inline(always)]
    fn on_poll(&mut self, rail: RailIx, polled: Polled) -> Option<ControlFlow<()>> {
        match polled {
            Ok(completion) => Some(self.complete(rail, completion?)),
            Err(error) => self.fail_device(rail, &error).then_some(Continue(())),
        }
    }

    /// As [`on_poll`](Self::on_poll), out of line. Tells whether there was anything.
    #[inline(never)]
    pub(super) fn take_polled(&mut self, rail: RailIx, polled: Polled) -> bool {
        self.on_poll(rail, polled).is_some()
    }

    /// It breaks after a message, which the application should see before a device is driven again.
    #[inline(always)]
    fn complete(&mut self, rail_index: RailIx, completion: Completion) -> ControlFlow<()> {
        let Self { links, rails, active, slots, events, .. } = self;
        let (rail, qp) = (&mut rails[rail_index], completion.queue_pair);
        let Some((index, lane)) = rail.route(qp) else { return Continue(()) };
        let Some(link) = links.get_mut(index) else { return Continue(()) };
        match link.rdma.complete(rail, lane, completion, &mut Delivery { slots, events }) {
            Completed::Nothing => {}
            Completed::Placed { is_idle: false } => link.lift_fence(),
            Completed::Placed { is_idle: true } => {
                active.deactivate(link);
                link.on_idle();
            }
            Completed::Wake { grant_due } => self.on_wake(index, grant_due),
            Completed::Received => {
                self.on_arrival(index, rail_index);
                return Break(());
            }
            Completed::Failed => self.on_failed_wr(index, rail_index, qp),
        }
        Continue(())
    }

    pub(super) fn fail_part(&mut self, slot: SlotId, error: &Error) {
        if let Some(id) = self.slots.end_part(slot, Some(error)) {
            self.events.push_ended(id, &mut self.slots);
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

    /// Reads the mail, and does the chores. Tells whether there was mail, or anything moved.
    #[cold]
    fn attend(&mut self) -> bool {
        let has_mail = self.sleep.inbox.has_mail();
        if has_mail {
            self.read_mail();
        }
        let has_moved = self.do_chores();
        if self.active.has_flushes_queued() {
            self.post_flushes();
        }
        has_mail || has_moved
    }

    #[cold]
    fn read_mail(&mut self) {
        let mail = self.sleep.inbox.collect();
        for (device, event) in mail.devices {
            self.on_device_event(RailIx(device as u8), event);
        }
        for &peer in &mail.peers {
            if let Ok(link) = self.links.find(peer) {
                self.read_channel(link);
            }
        }
        self.advance_errands(mail.errands, mail.peers);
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
            self.events.push(Event::Message(id), &self.links);
        }
        if self.links[index].has_failover() {
            self.add_chore(index);
        }
        let link = &mut self.links[index];
        match closed {
            Some(why) => self.fail_after_polling(index, why),
            None if !link.is_departing() => {}
            None if link.activity.is_active() || link.has_jobs() => self.active.request_flush(link),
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
        self.ticker.is_due(now) && self.tick(now)
    }

    /// Tells whether it had the sleepers look at their words.
    #[cold]
    fn tick(&mut self, now: Instant) -> bool {
        self.active.prune(&mut self.links);
        for place in 0..self.active.listed().len() {
            // A link that fails may take others with it, or poll their last completions.
            let link = self.active.listed()[place];
            if self.links[link].activity.is_active() {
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

#[cfg(test)]
mod tests {
    use super::*;

    /// How many busy calls in a row skip the clock.
    fn busy_skips(ticker: &mut Ticker) -> usize {
        (0..1000).take_while(|_| ticker.skips_clock(true)).count()
    }

    #[test]
    fn a_tick_is_due_from_its_time_on() {
        let mut ticker = Ticker::new();
        let start = ticker.due();
        assert!(ticker.is_due(start));
        ticker.set_due(start + TICK);
        let are_due = [TICK / 2, TICK, 2 * TICK].map(|after| ticker.is_due(start + after));
        assert_eq!(are_due, [false, true, true]);
    }

    #[test]
    fn only_busy_calls_that_follow_each_other_closely_skip_the_clock() {
        let mut ticker = Ticker::new();
        let start = ticker.due();
        assert_eq!(busy_skips(&mut ticker), 0);
        ticker.is_due(start + CLOSELY / 2);
        assert!(!ticker.skips_clock(false), "an idle call reads it");
        assert_eq!(busy_skips(&mut ticker), usize::from(BUSY_CALLS_PER_CLOCK) - 1);

        ticker.is_due(start + CLOSELY);
        ticker.is_due(start + 2 * CLOSELY);
        assert_eq!(busy_skips(&mut ticker), 0, "after a pause");
    }

    #[test]
    fn a_new_time_is_looked_at_by_the_next_call() {
        let mut ticker = Ticker::new();
        let start = ticker.due();
        ticker.is_due(start);
        assert!(ticker.skips_clock(true));
        ticker.set_due(start + TICK);
        assert_eq!(busy_skips(&mut ticker), 0);
    }
}
