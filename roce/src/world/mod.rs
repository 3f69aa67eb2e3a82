//! Time, chance and the network: all that makes one run differ from the next.
//!
//! They are the real ones, unless the `simulation` feature is on and the calling thread has started
//! a [`Simulation`]. Without the feature, each function here is the plain call that it wraps.

mod simulation;

use std::time::Instant;
use std::{io, thread};

pub use self::simulation::{Simulation, Weather};

/// The time.
#[inline(always)]
pub fn now() -> Instant {
    Simulation::current().map_or_else(Instant::now, |simulation| simulation.now())
}

/// Lets others run, as the caller has nothing to do.
#[inline(always)]
pub fn yield_now() {
    Simulation::current().map_or_else(thread::yield_now, |simulation| simulation.idle());
}

/// An unpredictable number.
pub fn random() -> io::Result<u64> {
    match Simulation::current() {
        Some(simulation) => Ok(simulation.random()),
        None => getrandom::u64().map_err(|error| io::Error::other(error.to_string())),
    }
}
