//! The library's one clock, and the ways to wait on it.
//!
//! It is the monotonic clock, unless the calling thread runs a [`Simulation`]. Then time passes
//! only when the thread reads the clock or waits here. Without the `simulation` feature, each
//! function is the plain call that it wraps.
//!
//! Every [`Instant`] in the library comes from [`now`], so that any two can be compared. Clippy
//! refuses `Instant::now` and `Instant::elapsed` there.

use std::thread;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, ppoll};

use crate::simulation::Simulation;

/// It keeps any timeout within what a `timespec` holds.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// The time.
#[inline(always)]
pub fn now() -> Instant {
    Simulation::current().map_or_else(Instant::now, |simulation| simulation.now())
}

/// The time that has passed since `start`.
#[inline]
pub fn since(start: Instant) -> Duration {
    now().saturating_duration_since(start)
}

/// The time that is left until `deadline`, or zero.
#[inline]
pub fn until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(now())
}

/// Lets other threads run, as the caller has nothing to do.
#[inline(always)]
pub fn yield_now() {
    Simulation::current().map_or_else(thread::yield_now, |simulation| simulation.idle());
}

/// Sleeps until one of `fds` is ready, or for `timeout`. It may return sooner, as after a signal,
/// so the caller must check again whatever it waits for.
///
/// A simulation does not block. It lets some of its own time pass, and then looks at `fds`.
pub fn sleep_on(fds: &mut [PollFd<'_>], mut timeout: Option<Duration>) -> nix::Result<()> {
    if let Some(simulation) = Simulation::current() {
        simulation.idle();
        timeout = Some(Duration::ZERO);
    }
    match ppoll(fds, timeout.map(|timeout| timeout.min(LONGEST_SLEEP).into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(cause) => Err(cause),
    }
}

/// Measures real time, even in a simulation. It is for a wait on something that no simulation
/// includes, such as another process or a TCP socket. It yields only durations, so that its
/// readings cannot be compared with those of [`now`].
#[derive(Clone, Copy, Debug)]
pub struct Stopwatch(Instant);

impl Stopwatch {
    /// Starts from zero.
    pub fn start() -> Self {
        Self(Instant::now())
    }

    /// The time since the start.
    pub fn elapsed(self) -> Duration {
        self.0.elapsed()
    }

    /// What is left of a `timeout` that began at the start, or zero.
    pub fn left_of(self, timeout: Duration) -> Duration {
        timeout.saturating_sub(self.elapsed())
    }
}

#[cfg(all(test, feature = "simulation"))]
mod tests {
    use super::*;

    #[test]
    fn a_simulation_moves_the_clock_and_not_a_stopwatch() {
        const HOUR: Duration = Duration::from_secs(3600);
        Simulation::run(0, |_| {
            let (start, stopwatch) = (now(), Stopwatch::start());
            while since(start) < HOUR {
                yield_now();
            }
            assert_eq!(until(start + HOUR), Duration::ZERO);
            assert!(!stopwatch.left_of(HOUR).is_zero());
        });
    }
}
