//! Spinning, on a CPU that others may want.
//!
//! The next packet often comes sooner than a sleeper can wake, so waiters spin for a moment. They
//! yield now and then, as the peer may need this very CPU. But a yield to a busy stranger costs a
//! whole time slice, whereas a sleeper runs as soon as it is woken. So after such a yield nobody
//! yields or lingers for a while.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use bellpull_base::clock;
use bellpull_base::simulation::Simulation;

/// How long to spin after a packet.
const LINGER: Duration = Duration::from_micros(50);
/// A yield takes as long as a look, so one after each would delay every answer.
const LOOKS_PER_YIELD: u32 = 8;
/// A yield that lasts this long went to a thread that does not yield back.
const SLICE: Duration = Duration::from_micros(500);
const RESPITE: Duration = Duration::from_millis(100);

/// It only steers a heuristic, so threads may race on it.
#[derive(Debug)]
pub struct Spin {
    looks: AtomicU32,
    /// In microseconds since `epoch`.
    crowded_until: AtomicU64,
    epoch: Instant,
}

impl Spin {
    pub fn new() -> Self {
        Self { looks: 0.into(), crowded_until: 0.into(), epoch: clock::now() }
    }

    /// Whether to look again rather than sleep.
    pub fn pays(&self, last_packet: Instant, now: Instant) -> bool {
        now < last_packet + LINGER && !self.is_crowded(now)
    }

    /// A look has found nothing.
    #[inline]
    pub fn rest(&self) {
        let looks = self.looks.load(Relaxed).wrapping_add(1);
        self.looks.store(looks, Relaxed);
        if looks.is_multiple_of(LOOKS_PER_YIELD) && Simulation::current().is_none() {
            self.give_way();
        }
    }

    fn give_way(&self) {
        let before = clock::now();
        if !self.is_crowded(before) {
            thread::yield_now();
            let after = clock::now();
            if after > before + SLICE {
                self.crowded_until.store(self.micros(after + RESPITE), Relaxed);
            }
        }
    }

    fn is_crowded(&self, now: Instant) -> bool {
        self.micros(now) < self.crowded_until.load(Relaxed)
    }

    fn micros(&self, instant: Instant) -> u64 {
        instant.duration_since(self.epoch).as_micros() as u64
    }
}
