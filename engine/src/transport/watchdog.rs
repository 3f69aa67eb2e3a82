//! Telling when a peer has left work unanswered for too long.

use std::time::{Duration, Instant};

/// Measures how long a connection has gone without a CQE. It is checked at intervals.
#[derive(Debug, Default)]
pub(crate) struct Watchdog(Option<Sample>);

#[derive(Clone, Copy, Debug)]
struct Sample {
    acked: u64,
    taken: Instant,
    silence: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Alive,
    /// Nothing has moved, but no WR has asked for a CQE either. A flush should be posted.
    Unasked,
    /// The peer has been silent for this long.
    Dead(Duration),
}

impl Watchdog {
    /// `acked` is the total of acknowledged WRs. `timeouts` is how many times `timeout` the next CQE
    /// may take, if one is on its way.
    pub fn check(
        &mut self,
        now: Instant,
        acked: u64,
        timeouts: Option<u32>,
        timeout: Duration,
    ) -> Verdict {
        let fresh = Sample { acked, taken: now, silence: Duration::ZERO };
        let Some(last) = self.0.replace(fresh).filter(|last| last.acked == acked) else {
            return Verdict::Alive;
        };
        let Some(timeouts) = timeouts else { return Verdict::Unasked };
        // A long gap between checks is this side's absence, in which it may not even have asked.
        let silence = last.silence + (now - last.taken).min(timeout / 4);
        self.0 = Some(Sample { silence, ..fresh });
        let limit = timeout.saturating_mul(timeouts);
        if silence >= limit { Verdict::Dead(limit) } else { Verdict::Alive }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(4);

    /// The second at which a peer that is checked every `period` seconds is first found dead.
    fn death(period: u64, acked: impl Fn(u64) -> u64, timeouts: u32) -> Option<u64> {
        let (start, mut watchdog) = (Instant::now(), Watchdog::default());
        (0..100).map(|check| check * period).find(|&second| {
            let now = start + Duration::from_secs(second);
            watchdog.check(now, acked(second), Some(timeouts), TIMEOUT) != Verdict::Alive
        })
    }

    #[test]
    fn a_peer_is_dead_a_timeout_after_its_last_answer() {
        assert_eq!(death(1, |_| 0, 1), Some(4));
        assert_eq!(death(1, |second| second.min(7), 1), Some(11));
        assert_eq!(death(1, |second| second / 3, 1), None);
    }

    #[test]
    fn a_long_wr_gets_more_time() {
        assert_eq!(death(1, |_| 0, 3), Some(12));
    }

    #[test]
    fn this_ends_absence_counts_for_a_quarter_of_the_timeout() {
        assert_eq!(death(60, |_| 0, 1), Some(240));
    }

    #[test]
    fn silence_starts_only_once_a_cqe_is_asked_for() {
        let (start, mut watchdog) = (Instant::now(), Watchdog::default());
        let mut check = |second, timeouts| {
            watchdog.check(start + Duration::from_secs(second), 0, timeouts, TIMEOUT)
        };
        assert_eq!(check(0, None), Verdict::Alive);
        assert!((1..10).all(|second| check(second, None) == Verdict::Unasked));
        assert!((10..13).all(|second| check(second, Some(1)) == Verdict::Alive));
        assert_eq!(check(13, Some(1)), Verdict::Dead(TIMEOUT));
    }
}
