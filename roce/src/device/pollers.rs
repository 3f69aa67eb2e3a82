//! What the device's thread knows of the threads that poll.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

const GONE: u8 = 0;
const SEEN: u8 = 1;
/// A busy step outlasts a nap, and must not pass for an absence.
const STEPPING: u8 = 2;

/// It only steers who drives the device, so threads may race on it.
#[derive(Debug, Default)]
pub struct Pollers(AtomicU8);

impl Pollers {
    #[inline]
    pub fn are_here(&self) {
        self.0.store(STEPPING, Relaxed);
    }

    #[inline]
    pub fn were_here(&self) {
        self.0.store(SEEN, Relaxed);
    }

    pub fn have_left(&self) {
        self.0.store(GONE, Relaxed);
    }

    /// Whether one is polling, or has polled since this was last asked.
    pub fn are_about(&self) -> bool {
        self.0.compare_exchange(SEEN, GONE, Relaxed, Relaxed) != Err(GONE)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_step_counts_until_it_ends_and_once_more() {
        let pollers = super::Pollers::default();
        assert!(!pollers.are_about());
        pollers.are_here();
        assert!(pollers.are_about() && pollers.are_about());
        pollers.were_here();
        assert!(pollers.are_about());
        assert!(!pollers.are_about());
    }
}
