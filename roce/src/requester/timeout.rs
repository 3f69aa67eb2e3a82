//! Time has passed with no answer.
//!
//! Two timers run. The queue pair's own timeout is the user's patience: only it spends retries,
//! and it is usually thousands of round trips long. The probe timer follows the measured round
//! trip, and repairs most losses long before.

use std::time::{Duration, Instant};

use super::Requester;
use crate::context::{Failed, QpContext};
use crate::{Host, Status};

/// The probe timer before any round trip has been measured.
const FIRST_PROBE: Duration = Duration::from_millis(5);
const MIN_PROBE: Duration = Duration::from_micros(200);
const MAX_PROBE: Duration = Duration::from_secs(1);
/// A peer that is a process cannot promise to be scheduled sooner.
const MIN_TIMEOUT: Duration = Duration::from_millis(4);

#[derive(Debug, Default)]
pub struct Clock {
    /// When the timeout and the probe timer were last started.
    started: Option<(Instant, Instant)>,
    /// The end of the wait that an RNR NAK asked for.
    paused_until: Option<Instant>,
    /// The request being timed: the number after its last packet, and when it left.
    sample: Option<(u64, Instant)>,
    round_trip: Option<RoundTrip>,
    // Since the last progress:
    silences: u8,
    timeouts: u8,
    rnr_naks: u8,
}

/// The estimator of RFC 6298, in nanoseconds.
#[derive(Clone, Copy, Debug)]
struct RoundTrip {
    mean: u64,
    deviation: u64,
}

impl Clock {
    #[inline]
    pub fn start(&mut self, now: Instant) {
        self.started = Some((now, now));
    }

    /// Times a request that is leaving for the first time, unless another is being timed.
    #[inline]
    pub fn sample(&mut self, end: u64, now: Instant) {
        self.sample.get_or_insert((end, now));
    }

    /// An answer to a resent request could be to either copy, and so measures nothing.
    pub fn forget_sample(&mut self) {
        self.sample = None;
    }

    #[inline]
    pub fn on_progress(&mut self, acked: u64, now: Instant) {
        if let Some((_, sent)) = self.sample.take_if(|(end, _)| *end <= acked) {
            let took = now.duration_since(sent).min(MAX_PROBE).as_nanos() as u64;
            self.round_trip = Some(match self.round_trip {
                None => RoundTrip { mean: took, deviation: took / 2 },
                Some(RoundTrip { mean, deviation }) => RoundTrip {
                    mean: (7 * mean + took) / 8,
                    deviation: (3 * deviation + mean.abs_diff(took)) / 4,
                },
            });
        }
        (self.silences, self.timeouts, self.rnr_naks, self.paused_until) = (0, 0, 0, None);
        self.start(now);
    }

    /// The peer has named a loss, so it is alive, and the repair needs a round trip.
    pub fn on_resend(&mut self, now: Instant) {
        self.silences = 0;
        self.started = self.started.map(|(timeout, _)| (timeout, now));
    }

    /// Stops both timers until `until`. Returns how many RNR NAKs have come in a row.
    pub fn pause(&mut self, until: Instant) -> u8 {
        (self.silences, self.timeouts, self.paused_until) = (0, 0, Some(until));
        self.rnr_naks = self.rnr_naks.saturating_add(1);
        self.rnr_naks
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        self.paused_until.is_some()
    }

    /// Whether a silence has outlasted the first probe.
    #[inline]
    pub fn gave_up_on_flight(&self) -> bool {
        self.silences > 1
    }

    #[inline]
    fn probe_interval(&self) -> Duration {
        let measured = |RoundTrip { mean, deviation }| mean + (4 * deviation).max(mean);
        let base = self.round_trip.map(measured).map_or(FIRST_PROBE, Duration::from_nanos);
        (base.max(MIN_PROBE) * (1 << self.silences.min(16))).min(MAX_PROBE)
    }
}

impl Requester {
    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let (waiting, probed) = self.clock.started.filter(|_| self.acked < self.frontier)?;
        self.clock.paused_until.or_else(|| {
            let probe = probed + self.clock.probe_interval();
            Some(self.timeout().map_or(probe, |timeout| probe.min(waiting + timeout)))
        })
    }

    #[inline]
    fn timeout(&self) -> Option<Duration> {
        let exponent = self.settings.timeout.min(31);
        (exponent > 0).then(|| Duration::from_nanos(4096 << exponent).max(MIN_TIMEOUT))
    }

    pub fn handle_timeout<H: Host>(&mut self, cx: &mut QpContext<'_, H>) -> Result<(), Failed> {
        let now = cx.now;
        let Some((waiting, _)) = self.clock.started else { return Ok(()) };
        if self.clock.paused_until.take().is_some() {
            self.clock.start(now);
            return Ok(());
        }

        let timed_out = self.timeout().is_some_and(|timeout| now >= waiting + timeout);
        if timed_out {
            cx.counters.timeouts += 1;
            if self.clock.timeouts >= self.settings.retries {
                return Err(self.fail(&mut cx.host, Status::RetryExceeded));
            }
            self.clock.timeouts += 1;
            self.clock.start(now);
        } else {
            cx.counters.probes += 1;
            self.clock.started = Some((waiting, now));
        }

        self.clock.silences = self.clock.silences.saturating_add(1);
        if timed_out || self.clock.gave_up_on_flight() {
            self.window.cautious = true;
            self.seek(self.acked);
        } else if self.next > self.acked {
            self.probe_tail();
        }
        Ok(())
    }

    /// Resends only the latest request. If the peer was just slow, that is all it costs. If not,
    /// the answer is an ACK for everything or shows what is missing.
    fn probe_tail(&mut self) {
        let last = self.next - 1;
        // Asked again for a read's end alone, rxe would refuse to go back before it.
        let piece = self.awaited.iter().find(|piece| piece.contains(&last));
        self.seek(piece.map_or(last, |piece| piece.start.max(self.acked)));
        // As if an answer were long overdue: it passes the window, and asks for one.
        self.unasked = u32::MAX.into();
    }
}
