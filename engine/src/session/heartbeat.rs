//! Telling a quiet peer from one that is stopped, or whose host has gone.
//!
//! Silence is counted in ticks and not read from a clock. A process that was itself stopped gets no
//! ticks meanwhile, so it does not blame its peers for the pause.

use std::time::Duration;

/// The ticks in one timeout.
const TICKS: u32 = 8;
/// The tick at which a quiet peer is pinged. The peer then has the remaining ticks to answer, so
/// the shortest pause that can end a connection is three quarters of the timeout.
const PING_AT: u32 = 2;
/// Shorter timeouts are raised to this, since a busy host can keep a healthy thread waiting for a
/// good part of it.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

/// The ticks since the peer was last heard.
#[derive(Default)]
pub(super) struct Heartbeat(u32);

pub(super) enum Liveness {
    Alive,
    /// It is time to ping the peer.
    Quiet,
    Dead,
}

impl Heartbeat {
    /// The longest silence, given the engine's timeout.
    pub fn limit(timeout: Duration) -> Duration {
        timeout.max(MIN_TIMEOUT)
    }

    /// The time between two ticks.
    pub fn period(timeout: Duration) -> Duration {
        Self::limit(timeout) / TICKS
    }

    pub fn reset(&mut self) {
        self.0 = 0;
    }

    pub fn tick(&mut self) -> Liveness {
        self.0 = self.0.saturating_add(1);
        match self.0 {
            PING_AT => Liveness::Quiet,
            TICKS.. => Liveness::Dead,
            _ => Liveness::Alive,
        }
    }
}
