//! Polling an idle embedded device less often, for the sake of messages that come through memory.
//!
//! A poll of `soft` is a system call, which takes several times as long as a round trip through two
//! rings. So while a worker polls rings and has no WR in flight, the pause between two such polls grows
//! with the time for which the device has been idle. A packet that ends the lull waits for that long
//! at most.

use std::time::{Duration, Instant};

use bellpull_base::clock;

use super::Worker;
use crate::transport::Rails;
use crate::verbs::DeviceKind;

/// A pause is this many times shorter than the idle time before it.
const IDLE_PER_PAUSE: u32 = 32;
const LONGEST_PAUSE: Duration = Duration::from_micros(25);

pub(super) struct Lull {
    /// The worker has an embedded device, and may be polling a ring.
    is_possible: bool,
    has_embedded_device: bool,
    idle_since: Instant,
    /// When the devices were last driven, until the pause after that has been chosen.
    polled_at: Option<Instant>,
    next_poll: Instant,
}

impl Lull {
    pub fn new(rails: &Rails) -> Self {
        let has_embedded_device =
            rails.iter().any(|rail| rail.cq.device().kind() == DeviceKind::Embedded);
        let now = clock::now();
        Self {
            is_possible: false,
            has_embedded_device,
            idle_since: now,
            polled_at: None,
            next_poll: now,
        }
    }

    #[inline(always)]
    pub fn is_possible(&self) -> bool {
        self.is_possible
    }

    pub fn on_ring_polled(&mut self) {
        self.is_possible = self.has_embedded_device;
    }

    /// Has the next progress drive the devices, as one before a sleep must.
    pub fn end_pause(&mut self) {
        (self.polled_at, self.next_poll) = (None, self.idle_since);
    }

    /// Tells whether to drive the devices `now`. After each poll, it asks whether they `have_moved` any
    /// packet since it last asked.
    fn is_due(&mut self, now: Instant, have_moved: impl FnOnce() -> bool) -> bool {
        if let Some(polled_at) = self.polled_at {
            if have_moved() {
                self.idle_since = polled_at;
            }
            let pause = (polled_at - self.idle_since) / IDLE_PER_PAUSE;
            self.next_poll = polled_at + pause.min(LONGEST_PAUSE);
        }
        self.polled_at = (now >= self.next_poll).then_some(now);
        self.polled_at.is_some()
    }
}

impl Worker {
    /// Whether this progress should leave the devices undriven.
    #[inline(never)]
    pub(super) fn is_in_lull(&mut self) -> bool {
        if !self.polls_rings() {
            self.lull.is_possible = false;
            return false;
        }
        let have_moved =
            || self.rails.iter_mut().fold(false, |any, it| any | it.cq.moved_packets());
        self.active.is_empty() && !self.lull.is_due(clock::now(), have_moved)
    }

    /// Takes the messages that the devices have already placed, and tells whether there were any.
    #[inline(never)]
    pub(super) fn poll_in_lull(&mut self) -> bool {
        self.rails.indices().fold(false, |any, rail| any | self.take_waiting(rail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICROSECOND: Duration = Duration::from_micros(1);

    #[test]
    fn the_pause_grows_with_the_idle_time_up_to_a_limit_and_a_packet_ends_it() {
        let mut lull = Lull::new(&Rails::default());
        let start = lull.idle_since;
        let mut pause_at = |micros: u32, have_moved| {
            let now = start + micros * MICROSECOND;
            assert!(lull.is_due(now, || false));
            (0..).find(|&wait| lull.is_due(now + wait * MICROSECOND, || have_moved)).unwrap()
        };
        let idle = [0, 64, 320, 100_000].map(|micros| pause_at(micros, false));
        assert_eq!(idle, [0, 2, 10, 25]);
        assert_eq!([pause_at(200_000, true), pause_at(200_032, false)], [0, 1]);
    }

    #[test]
    fn a_pause_ends_before_a_sleep() {
        let mut lull = Lull::new(&Rails::default());
        let now = lull.idle_since + Duration::from_secs(1);
        assert_eq!([(); 2].map(|()| lull.is_due(now, || false)), [true, false]);
        lull.end_pause();
        assert!(lull.is_due(now, || false));
    }
}
