//! When injected faults are due.

use std::cell::RefCell;
use std::num::NonZeroU32;
use std::time::{Duration, Instant};

use bellpull_providers::Fault;

/// The faults that are still to come.
#[derive(Debug)]
pub(super) struct Schedule {
    /// The next is last.
    faults: Vec<(Duration, Fault)>,
    start: Option<Instant>,
}

impl Schedule {
    pub(super) fn new(faults: &[(Duration, Fault)]) -> Self {
        let mut faults = faults.to_vec();
        faults.sort_by_key(|&(at, _)| at);
        faults.reverse();
        Self { faults, start: None }
    }

    /// Starts the clock, unless it runs.
    pub(super) fn start(&mut self, now: Instant) {
        self.start.get_or_insert(now);
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.start?.checked_add(self.faults.last()?.0)
    }

    pub(super) fn next_due(&mut self, now: Instant) -> Option<Fault> {
        self.deadline().filter(|&due| due <= now)?;
        self.faults.pop().map(|(_, fault)| fault)
    }
}

/// For each command that is to fail, how many are left up to and including it.
#[derive(Debug, Default)]
pub(super) struct Countdowns(RefCell<Vec<u32>>);

impl Countdowns {
    pub(super) fn add(&self, number: NonZeroU32) {
        self.0.borrow_mut().push(number.get());
    }

    pub(super) fn spares_command(&self) -> bool {
        let mut countdowns = self.0.borrow_mut();
        countdowns.iter_mut().for_each(|left| *left -= 1);
        countdowns.extract_if(.., |left| *left == 0).count() == 0
    }
}
