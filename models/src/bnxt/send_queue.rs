//! A send ring, of static entries or of variable ones.

use bellpull_hw_specs::bnxt::{RESERVED_QP_WRS, SLOT};
use bellpull_roce::{Mtu, Operation, Psn, SendCompletion, SendWqe, Start, Status};

use super::Refusal;
use super::doorbell::{Doorbell, Laps};
use super::sizes::{Ring, Terms};
use super::table::{Row, Table};
use super::wqe::{self, Flaw};
use crate::nic::Dma;

/// A place in the queue, counted in each way.
#[derive(Clone, Copy, Debug, Default)]
struct Mark {
    /// In the doorbell's unit: entries if they are static, and otherwise slots.
    position: u32,
    /// How many entries there have ever been before it.
    ordinal: u64,
    /// How many of those took a row of the table.
    rows: u64,
}

impl Mark {
    /// The place after an entry, whose tag is the count of its rows.
    fn after(self, position: u32, tag: u64) -> Self {
        Self { position, ordinal: self.ordinal + 1, rows: self.rows + tag }
    }
}

#[derive(Debug)]
pub(super) struct SendQueue {
    ring: Dma,
    stride: usize,
    laps: Laps,
    table: Table,
    /// The path's MTU, if each row is to be checked as its entry is taken.
    pub(super) checks_rows: Option<Mtu>,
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
            checks_rows: None,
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
        Start { position, psn }: Start,
        wqe: &mut SendWqe,
        parse: impl FnOnce(&[u8], &mut SendWqe) -> Result<(), Flaw>,
    ) -> Option<Result<(), Flaw>> {
        let announced = self.laps.distance(position, self.announced);
        if announced == 0 {
            return None;
        }
        let start = self.laps.index(position) as usize * self.stride;
        let units = match self.is_variable() {
            true => u32::from(wqe::slots(self.ring.get(start))).clamp(1, announced),
            false => 1,
        };
        wqe.next = self.laps.after(position, units);

        // A variable entry may wrap at any slot.
        let entry = &mut [0; wqe::MAX_SIZE][..wqe::MAX_SIZE.min(units as usize * self.stride)];
        for (at, slot) in (start..).step_by(SLOT).zip(entry.chunks_mut(SLOT)) {
            self.ring.read(at % (self.depth() as usize * self.stride), slot);
        }
        let mut verdict = parse(entry, wqe);
        let is_local = wqe.operation == Operation::Local;
        wqe.tag = u64::from(!(is_local && self.table.skips_local_entries()));
        if position == self.unfetched.position {
            if let Some(mtu) = self.checks_rows.filter(|_| !is_local) {
                verdict = verdict.and_then(|()| self.check_row(psn, mtu, wqe));
            }
            self.unfetched = self.unfetched.after(wqe.next, wqe.tag);
        }
        Some(verdict)
    }

    /// Compares the row of the first unfetched entry with the packets that the entry will take.
    fn check_row(&self, first: Psn, mtu: Mtu, wqe: &SendWqe) -> Result<(), Flaw> {
        let len = wqe.inline.len() as u32 + wqe.sges.iter().map(|sge| sge.len).sum::<u32>();
        let index = self.laps.index(self.unfetched.position);
        let expected = Row { index, first, next: first.after(mtu.packets(len)) };
        let found = self.table.row(self.unfetched.rows);
        if found != expected && !self.table.lacks(self.unfetched.rows) {
            crate::log!(ERROR, ?found, ?expected, "the retransmission table is wrong");
            return Err((Status::LocalQpOperation, "its row would not lead a resend to it"));
        }
        Ok(())
    }

    /// Searches the driver's table, from the oldest entry on, for the one that holds `psn`.
    pub(super) fn locate(&self, psn: Psn, recorded: Start) -> Option<Start> {
        if self.table.lacks(self.oldest.rows) {
            return Some(recorded);
        }
        let mut rows = (self.oldest.rows..self.unfetched.rows).map(|it| self.table.row(it));
        let row = rows.find(|row| row.holds(psn)).filter(|row| row.index < self.depth())?;
        let ahead = self.laps.distance(self.oldest.position, row.index) % self.depth();
        Some(Start { position: self.laps.after(self.oldest.position, ahead), psn: row.first })
    }

    /// Is done with the oldest entry, and returns the `sq_cons_idx` that says so.
    ///
    /// That is one past the entry, counted in entries and left for the driver to wrap. But a
    /// variable entry that has failed is named by its first slot.
    pub(super) fn retire(&mut self, done: SendCompletion) -> u16 {
        let Mark { position, ordinal, .. } = self.oldest;
        self.oldest = self.oldest.after(done.next, done.tag);
        match done.status != Status::Success && self.is_variable() {
            true => self.laps.index(position) as u16,
            false => (ordinal % u64::from(self.depth()) + 1) as u16,
        }
    }
}
