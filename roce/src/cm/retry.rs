//! When a message is sent again, and when its sender gives up.
//!
//! Linux waits 4.3 s for each of 16 tries. A repeat costs the peer nothing but an MRA, so we start
//! sooner: a lost MAD then delays a connection by 32 ms, and a dead peer is found in seconds.

use std::time::{Duration, Instant};

const FIRST_WAIT: Duration = Duration::from_millis(32);
const LONGEST_WAIT: Duration = Duration::from_millis(512);
const TRIES: u8 = 16;

/// A peer that answers none of the tries is given up within this time.
pub const MAX_SILENCE: Duration = Duration::from_secs(7);

/// The service timeout of our MRAs, as in Linux, and the longest that we honour.
pub(super) const SERVICE_TIMEOUT: u8 = 24;
/// How long a peer that is alive may take to accept or reject: 69 s.
pub const MAX_SERVICE_TIME: Duration = duration(SERVICE_TIMEOUT);

/// A time as InfiniBand encodes it: 4.096 µs × 2^`exponent`.
pub(super) const fn duration(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << (exponent & 31))
}

/// The schedule of one message.
#[derive(Clone, Copy, Debug)]
pub(super) struct Retry {
    wait: Duration,
    tries_left: u8,
    /// When the time ends that the peer's first MRA asked for.
    service_deadline: Option<Instant>,
}

impl Retry {
    pub(super) fn new() -> Self {
        Self { wait: FIRST_WAIT, tries_left: TRIES, service_deadline: None }
    }

    /// Spends a try, and returns when the next is due. `None` says to give up instead.
    pub(super) fn spend(&mut self, now: Instant) -> Option<Instant> {
        if self.ran_out_of_time(now) {
            return None;
        }
        self.tries_left = self.tries_left.checked_sub(1)?;
        let due = now + self.wait;
        self.wait = (2 * self.wait).min(LONGEST_WAIT);
        Some(due)
    }

    /// The peer has the message, and needs time. The tries go on, to learn whether it still lives.
    pub(super) fn on_mra(&mut self, now: Instant, service_timeout: u8) {
        let asked = duration(service_timeout).clamp(MAX_SILENCE, MAX_SERVICE_TIME);
        self.service_deadline.get_or_insert(now + asked);
        self.tries_left = TRIES;
    }

    /// Whether an MRA has come.
    pub(super) fn was_acknowledged(&self) -> bool {
        self.service_deadline.is_some()
    }

    pub(super) fn ran_out_of_time(&self, now: Instant) -> bool {
        self.service_deadline.is_some_and(|deadline| now >= deadline)
    }

    pub(super) fn limit(&mut self, tries: u8) {
        self.tries_left = self.tries_left.min(tries);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tries_end_just_within_the_longest_silence() {
        let (start, mut retry) = (Instant::now(), Retry::new());
        let tries: Vec<_> = std::iter::successors(Some(start), |&now| retry.spend(now)).collect();
        let spent = tries[usize::from(TRIES)] - start;
        assert_eq!(tries.len(), usize::from(TRIES) + 1);
        assert!(spent < MAX_SILENCE && spent + LONGEST_WAIT > MAX_SILENCE, "{spent:?}");
    }
}
