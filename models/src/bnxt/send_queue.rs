//! A send ring, of static entries or of variable ones.

use bellpull_hw_specs::bnxt::{RESERVED_QP_WRS, SLOT, SendHdr};
use bellpull_roce::{Psn, SendWqe, Start};

use super::Refusal;
use super::doorbell::{Doorbell, Laps};
use super::sizes::{Ring, Terms};
use super::table::Table;
use super::wqe::{self, Flaw};
use crate::nic::Dma;

/// A place in the queue, counted both ways.
#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    /// In the doorbell's unit: entries if they are static, and otherwise slots.
    position: u32,
    /// How many entries there have ever been before it.
    ordinal: u64,
}

#[derive(Debug)]
pub(super) struct SendQueue {
    ring: Dma,
    stride: usize,
    laps: Laps,
    table: Table,
    announced: u32,
    /// The first entry that has never been fetched.
    unfetched: Mark,
    /// The oldest entry that is not done.
    oldest: Mark,
}

impl SendQueue {
    pub(super) fn new(terms: Terms, size: Ring, memory: Dma) -> Self {
        Self {
            ring: memory.part(0, size.len()),
            stride: size.stride,
            laps: Laps { depth: size.depth },
            table: Table::new(terms, size, memory.part(size.len(), usize::MAX)),
            announced: 0,
            unfetched: Mark::default(),
            oldest: Mark::default(),
        }
    }

    pub(super) fn reset(&mut self) {
        (self.announced, self.unfetched, self.oldest) = Default::default();
    }

    pub(super) fn depth(&self) -> u32 {
        self.laps.depth
    }

    fn is_variable(&self) -> bool {
        self.stride == SLOT
    }

    pub(super) fn is_busy(&self) -> bool {
        self.oldest.position != self.announced
    }

    pub(super) fn ring(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        let spare = if self.is_variable() { 1 } else { RESERVED_QP_WRS };
        let room = self.depth() - spare - self.laps.distance(self.oldest.position, self.announced);
        self.announced = self.laps.accept(doorbell, self.announced, room)?;
        Ok(())
    }

    /// Has `parse` describe the entry at `position`, if one has been announced there.
    pub(super) fn fetch(
        &mut self,
        position: u32,
        wqe: &mut SendWqe,
        parse: impl FnOnce(&[u8], &mut SendWqe) -> Result<(), Flaw>,
    ) -> Option<Result<(), Flaw>> {
        let announced = self.laps.distance(position, self.announced);
        if announced == 0 {
            return None;
        }
        let start = self.laps.index(position) as usize * self.stride;
        let units = match self.is_variable() {
            true => u32::from(self.ring.get::<SendHdr>(start).wqe_size).clamp(1, announced),
            false => 1,
        };
        wqe.next = self.laps.after(position, units);
        if position == self.unfetched.position {
            self.unfetched = Mark { position: wqe.next, ordinal: self.unfetched.ordinal + 1 };
        }

        // A variable entry may wrap at any slot.
        let entry = &mut [0; wqe::MAX_SIZE][..wqe::MAX_SIZE.min(units as usize * self.stride)];
        for (at, slot) in (start..).step_by(SLOT).zip(entry.chunks_mut(SLOT)) {
            self.ring.read(at % (self.depth() as usize * self.stride), slot);
        }
        Some(parse(entry, wqe))
    }

    /// Searches the driver's table, from the oldest entry on, for the one that holds `psn`.
    pub(super) fn locate(&self, psn: Psn) -> Option<Start> {
        let mut rows = (self.oldest.ordinal..self.unfetched.ordinal).map(|it| self.table.row(it));
        let row = rows.find(|row| row.holds(psn)).filter(|row| row.index < self.depth())?;
        let ahead = self.laps.distance(self.oldest.position, row.index) % self.depth();
        Some(Start { position: self.laps.after(self.oldest.position, ahead), psn: row.first })
    }

    /// Is done with the oldest entry, and returns the `sq_cons_idx` that says so.
    ///
    /// That is one past the entry, counted in entries and left for the driver to wrap. But a
    /// variable entry that has `failed` is named by its first slot.
    pub(super) fn retire(&mut self, next: u32, failed: bool) -> u16 {
        let Mark { position, ordinal } = self.oldest;
        self.oldest = Mark { position: next, ordinal: ordinal + 1 };
        match failed && self.is_variable() {
            true => self.laps.index(position) as u16,
            false => (ordinal % u64::from(self.depth()) + 1) as u16,
        }
    }
}
