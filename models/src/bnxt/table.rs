//! The retransmission table. The NIC keeps no record of which entry made which packets: the driver
//! works that out as it posts, and the NIC looks only when it has to resend.

use bellpull_hw_specs::bnxt::{MsnSearch, PsnSearchExt};
use bellpull_roce::Psn;

use super::sizes::{Ring, Terms};
use crate::nic::Dma;

#[derive(Debug)]
pub(super) struct Table {
    memory: Dma,
    rows: u32,
    msn: bool,
}

/// What the driver says of one send entry.
#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    /// Its index in the send ring.
    pub(super) index: u32,
    pub(super) first: Psn,
    next: Psn,
}

impl Row {
    pub(super) fn holds(self, psn: Psn) -> bool {
        psn.since(self.first) >= 0 && psn.since(self.next) < 0
    }
}

impl Table {
    /// The table in the `memory` that follows a send `ring`.
    pub(super) fn new(terms: Terms, ring: Ring, memory: Dma) -> Self {
        let rows = match (terms.msn_table, terms.variable) {
            (false, _) => ring.depth,
            (true, false) => ring.depth.next_power_of_two(),
            (true, true) => ring.depth.next_power_of_two() / 2,
        };
        Self { memory, rows, msn: terms.msn_table }
    }

    /// The row of the queue's entry with this ordinal number.
    pub(super) fn row(&self, ordinal: u64) -> Row {
        let place = (ordinal % u64::from(self.rows)) as usize;
        let (index, first, next) = if self.msn {
            let row: MsnSearch = self.memory.get(place * size_of::<MsnSearch>());
            (row.start_idx().into(), row.start_psn(), row.next_psn())
        } else {
            // Only static rings have such a table, and a row lies at its entry's index. The kernel
            // and rdma-core fill in the opcode and the slot differently, so neither can matter.
            let row: PsnSearchExt = self.memory.get(place * size_of::<PsnSearchExt>());
            (place as u32, row.opcode_start_psn.get(), row.flags_next_psn.get())
        };
        Row { index, first: Psn::new(first), next: Psn::new(next) }
    }
}
