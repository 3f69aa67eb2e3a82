//! The target's side of an accumulate lock: the word, and the watchdog that breaks it.
//!
//! The word is 0, or a holder's token in the high half and a count in the low. Only the target
//! clears it on a holder's behalf, and only when that holder can no longer write.

use std::sync::{Arc, Weak};
use std::time::Duration;

use crate::control::Reactor;
use crate::holders::LockHolders;
use crate::share::{Backing, Segment};
use crate::verbs::Region;
use crate::{Engine, Result};

/// The word is sampled this many times in the engine's timeout.
const SAMPLES_PER_TIMEOUT: u32 = 24;
/// A holder that is seen this many times in a row is cut off. That is two thirds of the timeout,
/// which outlasts a short pause and still frees the lock before those who wait for it give up.
const MAX_REPEATS: u32 = 16;

pub(super) struct Lock {
    pub region: Region,
    /// Present if the memory that it guards is shared.
    pub backing: Option<Backing>,
}

impl Lock {
    pub fn new(engine: &Engine, shared: bool) -> Result<Arc<Self>> {
        engine.shared.require_atomics()?;
        let lock = Arc::new(match shared {
            true => Segment::allocate(8, false)
                .map(|(region, at)| Self { region, backing: Some(at) })?,
            false => Self { region: Region::new(8)?, backing: None },
        });
        let watchdog = Watchdog {
            lock: Arc::downgrade(&lock),
            holders: engine.shared.locks.clone(),
            period: engine.timeout() / SAMPLES_PER_TIMEOUT,
            last_seen: 0,
            repeats: 0,
            holder_stopped: false,
        };
        watchdog.schedule(&engine.shared.reactor);
        Ok(lock)
    }
}

/// Samples a lock's word on the engine's thread, and breaks the lock if its holder dies or stalls.
struct Watchdog {
    lock: Weak<Lock>,
    holders: Arc<LockHolders>,
    period: Duration,
    last_seen: u64,
    /// How many samples in a row have seen that value.
    repeats: u32,
    /// The holder had stopped by the last sample, so its last writes have landed by this one.
    holder_stopped: bool,
}

impl Watchdog {
    fn schedule(self, reactor: &Reactor) {
        reactor.after(self.period, |reactor| self.sample(reactor));
    }

    fn sample(mut self, reactor: &Reactor) {
        let Some(lock) = self.lock.upgrade() else { return };
        let Ok(word) = lock.region.word(0) else { return };
        let held = word.load();
        if held == 0 || held != self.last_seen {
            self.last_seen = held;
            self.repeats = 0;
            self.holder_stopped = false;
        }
        self.repeats = self.repeats.saturating_add(1);
        if self.holder_stopped {
            // A NIC's failing compare-and-swap may write the old value back. The next sample then
            // clears the word again.
            word.compare_swap(held, 0);
            crate::log!(WARN, "broke the accumulate lock of a peer that died or stalled");
        } else if held != 0 {
            let holder = self.holders.find((held >> 32) as u32);
            self.holder_stopped =
                holder.is_none_or(|holder| self.repeats > MAX_REPEATS && holder.cut_off());
        }
        self.schedule(reactor);
    }
}
