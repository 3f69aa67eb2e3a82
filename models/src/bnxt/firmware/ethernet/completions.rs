//! A completion ring of Ethernet's.

use std::sync::Arc;

use bellpull_hw_specs::bnxt::db_type;
use zerocopy::{Immutable, IntoBytes};

use crate::bnxt::Refusal;
use crate::bnxt::doorbell::Doorbell;
use crate::bnxt::firmware::nq::Notifier;
use crate::bnxt::firmware::ring::Reports;
use crate::nic::{Alarm, Armed, Dma};

#[derive(Debug)]
pub(super) struct Completions {
    entries: Reports,
    alarm: Alarm,
}

impl Completions {
    pub(super) fn new(ring: Dma, notifier: Arc<Notifier>) -> Self {
        Self { entries: Reports::new(ring), alarm: Alarm::new(notifier) }
    }

    pub(super) fn room(&self) -> usize {
        self.entries.room() as usize
    }

    /// Writes entries that belong together, and only then raises the event.
    pub(super) fn push(&mut self, entries: &[impl IntoBytes + Immutable]) {
        entries.iter().for_each(|entry| _ = self.entries.push(entry));
        if self.alarm.count(false) {
            self.alarm.raise();
        }
    }

    pub(super) fn ring(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        self.entries.ring(doorbell)?;
        let arms = doorbell.kind() == db_type::CQ_ARMALL;
        if arms && self.alarm.arm(Armed::ForAny, self.entries.unread().into()) {
            self.alarm.raise();
        }
        Ok(())
    }
}
