//! The retransmission table. The NIC keeps no record of which entry made which packets: the driver
//! works that out as it posts, and a card looks only when it has to resend.

use bellpull_hw_specs::bnxt::{MsnSearch, PsnSearchExt, SLOT};
use bellpull_roce::Psn;

use super::sizes::{Ring, Terms};
use crate::nic::Dma;

#[derive(Debug)]
pub(super) struct Table {
    memory: Dma,
    rows: u32,
    msn: bool,
    /// How much an MSN row's index grows with each place of the ring.
    scale: u32,
    /// How many rows are missing at first. `bnxt_qplib_post_send` chooses a PSN row by where the
    /// entry lay a lap earlier, so it writes all those of the first lap over row 0.
    missing: u32,
}

/// What the driver says of one send entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Row {
    /// Its index in the send ring.
    pub(super) index: u32,
    pub(super) first: Psn,
    pub(super) next: Psn,
}

impl Row {
    pub(super) fn holds(self, psn: Psn) -> bool {
        psn.since(self.first) >= 0 && psn.since(self.next) < 0
    }
}

impl Table {
    /// The table in the `memory` that follows a send `ring`.
    pub(super) fn new(terms: Terms, ring: Ring, memory: Dma) -> Self {
        // In a static ring Linux names an entry by its first slot, and rdma-core by its index.
        let scale = if terms.in_kernel { ring.stride / SLOT } else { 1 } as u32;
        let missing = if terms.in_kernel && !terms.msn_table { ring.depth } else { 0 };
        Self { memory, rows: Self::rows(terms, ring), msn: terms.msn_table, scale, missing }
    }

    fn rows(terms: Terms, ring: Ring) -> u32 {
        match (terms.msn_table, terms.variable) {
            (false, _) => ring.depth,
            (true, false) => ring.depth.next_power_of_two(),
            (true, true) => ring.depth.next_power_of_two() / 2,
        }
    }

    /// How many bytes of it the NIC reads.
    pub(super) fn len(terms: Terms, ring: Ring) -> usize {
        let row = if terms.msn_table { size_of::<MsnSearch>() } else { size_of::<PsnSearchExt>() };
        Self::rows(terms, ring) as usize * row
    }

    /// Whether an entry that sends nothing takes no row.
    pub(super) fn skips_local_entries(&self) -> bool {
        self.msn
    }

    /// Whether the row after `ordinal` others is one that the NIC has to do without.
    pub(super) fn lacks(&self, ordinal: u64) -> bool {
        ordinal < self.missing.into()
    }

    /// The row that was written after `ordinal` others.
    pub(super) fn row(&self, ordinal: u64) -> Row {
        let place = (ordinal % u64::from(self.rows)) as usize;
        let (index, first, next) = if self.msn {
            let row: MsnSearch = self.memory.get(place * size_of::<MsnSearch>());
            (u32::from(row.start_idx()) / self.scale, row.start_psn(), row.next_psn())
        } else {
            // Only static rings have such a table, and a row lies at its entry's index. The kernel
            // and rdma-core fill in the opcode and the slot differently, so neither can matter.
            let row: PsnSearchExt = self.memory.get(place * size_of::<PsnSearchExt>());
            (place as u32, row.opcode_start_psn.get(), row.flags_next_psn.get())
        };
        Row { index, first: Psn::new(first), next: Psn::new(next) }
    }
}
