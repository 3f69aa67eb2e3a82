//! The order of the steps by which a worker falls asleep without missing a wake-up.
//!
//! The steps are written against a trait so that the loom tests, which have no device, run this
//! very code.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bellpull_base::clock;

use crate::control::{Inbox, Inboxes};

/// After this long a poller yields between polls, in case what it waits for needs its core.
const YIELD_AFTER: Duration = Duration::from_micros(20);

/// A worker, as its wait loop sees it.
pub(super) trait Sleeper: Sized {
    /// The inbox through which other threads wake this worker.
    fn inbox(&self) -> &Arc<Inbox>;

    /// The inboxes of all the engine's workers.
    fn inboxes(&self) -> &Inboxes;

    /// How long it polls in vain before it sleeps.
    fn spin(&self) -> Duration;

    /// Whether the present wait is for a word, whose signal may come through another worker.
    fn waits_for_word(&self) -> bool;

    /// Whether it has work in flight on a busy device that its polls drive.
    fn moved_packets(&mut self) -> bool;

    /// Polls the devices and the inbox, and tells whether they had anything.
    fn poll_once(&mut self) -> bool;

    /// Asks the devices and the peers to wake it.
    fn arm_devices(&mut self);

    /// Sets the timer that wakes it for its periodic checks.
    fn arm_timer(&mut self);

    /// Sleeps until its inbox, a device or the timer wakes it, or for `timeout`.
    fn sleep(&mut self, timeout: Option<Duration>);
}

/// Makes the worker's descriptor unreadable until something new happens.
///
/// The caller must then look once more for what it awaits, and only then sleep.
pub(super) fn prepare_to_sleep(worker: &mut impl Sleeper) {
    // The poll comes after the notifier is cleared and the devices are armed. The poll finds
    // whatever happened before that, and whatever happens later makes the descriptor readable.
    worker.inbox().notifier.clear();
    worker.arm_devices();
    if worker.poll_once() {
        // The poll may have left more to do, or taken this worker off the list of sleepers.
        worker.inbox().notifier.notify();
    }
    worker.arm_timer();
}

/// As [`prepare_to_sleep`]. A signal that reaches any of the engine's workers also wakes this one.
pub(super) fn prepare_to_sleep_on_word(worker: &mut impl Sleeper) {
    worker.inboxes().add_sleeper(worker.inbox());
    prepare_to_sleep(worker);
}

/// Polls for a moment and then sleeps, until `look` finds something or `deadline` passes.
#[inline]
pub(super) fn block<W: Sleeper, T>(
    worker: &mut W,
    deadline: Option<Instant>,
    mut look: impl FnMut(&mut W) -> Option<T>,
) -> Option<T> {
    let mut idle_since = None;
    loop {
        if let Some(found) = look(worker) {
            return Some(found);
        }
        let busy = worker.poll_once();
        if busy && deadline.is_none() {
            idle_since = None;
            continue;
        }
        let now = clock::now();
        if deadline.is_some_and(|deadline| now >= deadline) {
            return look(worker);
        }
        let idle = now - *idle_since.get_or_insert(now);
        if busy || idle >= YIELD_AFTER.min(worker.spin()) && worker.moved_packets() {
            idle_since = None;
        } else if idle >= worker.spin() {
            if worker.waits_for_word() {
                prepare_to_sleep_on_word(worker);
            } else {
                prepare_to_sleep(worker);
            }
            if let Some(found) = look(worker) {
                return Some(found);
            }
            worker.sleep(deadline.map(|deadline| deadline - now));
        } else if idle >= YIELD_AFTER {
            clock::yield_now();
        }
    }
}
