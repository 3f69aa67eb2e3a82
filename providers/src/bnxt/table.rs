//! The retransmission table, which lies right after the send ring.
//!
//! When a packet is lost, the NIC looks its sequence number up here to find the WQE that it must
//! fetch again. So the driver counts each request's packets exactly as the NIC will, and a mistake
//! shows only under loss.

use bellpull_hw_specs::bnxt::{DB_INDEX_MASK, MsnSearch, PSN_MASK, PSN_OPCODE_SHIFT, PsnSearchExt};

use super::shape::SendShape;
use crate::provider::Wqe;
use crate::verbs::{Mtu, Operation};

pub(super) struct Table {
    start: *mut u8,
    /// The first sequence number of the next request, in the low 24 bits.
    psn: u32,
    /// One less than the places in an MSN table, or 0 for a PSN table.
    msn_mask: u32,
    /// The base-2 logarithm of the path's MTU.
    mtu_shift: u32,
}

impl Table {
    /// # Safety
    ///
    /// `start` must be followed by the table that `shape` describes, which must outlive this.
    pub unsafe fn new(start: *mut u8, shape: &SendShape) -> Self {
        let msn_mask = shape.msn_entries.map_or(0, |entries| entries - 1);
        Self { start, psn: 0, msn_mask, mtu_shift: 0 }
    }

    pub fn connect(&mut self, first_psn: u32, mtu: Mtu) {
        (self.psn, self.mtu_shift) = (first_psn, mtu.bytes().ilog2());
    }

    #[inline(always)]
    pub fn is_msn(&self) -> bool {
        self.msn_mask != 0
    }

    /// The sequence numbers that a message takes. A read's are those of its response, and an empty
    /// message takes one.
    #[inline(always)]
    pub fn packets(&self, len: u32) -> u32 {
        (len.saturating_sub(1) >> self.mtu_shift) + 1
    }

    /// Enters a request in an MSN table. `index` is the doorbell's index of its start.
    #[inline(always)]
    pub fn enter_msn(&mut self, wqe: &Wqe, index: u32, packets: u32) {
        let place = (wqe.number & self.msn_mask) as usize * size_of::<MsnSearch>();
        let entry = self.start.wrapping_add(place);
        let (first, next) = self.take(packets);
        // Three fields of 24, 24 and 16 bits. Each store covers the spare byte of the one before,
        // which takes half the instructions of masking and shifting.
        // SAFETY: the mask keeps the entry within the table, and all three are within the entry.
        unsafe {
            entry.cast::<u32>().write_unaligned(first.to_le());
            entry.add(3).cast::<u32>().write_unaligned(next.to_le());
            entry.add(6).cast::<u16>().write_unaligned((index as u16).to_le());
        }
    }

    /// Enters a request in a PSN table.
    ///
    /// # Safety
    ///
    /// `index` must be the doorbell's index of its start.
    #[inline(always)]
    pub unsafe fn enter_psn(&mut self, wqe: &Wqe, index: u32, packets: u32) {
        let index = index & DB_INDEX_MASK as u32;
        let (first, next) = self.take(packets);
        let entry = PsnSearchExt {
            opcode_start_psn: (opcode(wqe.operation) << PSN_OPCODE_SHIFT | first & PSN_MASK).into(),
            flags_next_psn: (next & PSN_MASK).into(),
            start_slot_idx: (index as u16).into(),
            ..Default::default()
        };
        // SAFETY: the table has an entry for each index.
        unsafe { self.start.cast::<PsnSearchExt>().add(index as usize).write(entry) };
    }

    #[inline(always)]
    fn take(&mut self, packets: u32) -> (u32, u32) {
        let first = self.psn;
        self.psn = first.wrapping_add(packets);
        (first, self.psn)
    }
}

/// The kernel puts the WQE's type in a PSN entry, and rdma-core its `enum ibv_wr_opcode`. This
/// follows rdma-core, whose bytes are the ones that a process's queue pairs have always had.
#[inline(always)]
fn opcode(operation: Operation) -> u32 {
    match operation {
        Operation::Write
        | Operation::Receive
        | Operation::ReceiveWrite
        | Operation::ReceiveDatagram => 0,
        Operation::WriteWithImmediate => 1,
        Operation::Send => 2,
        Operation::SendWithImmediate => 3,
        Operation::Read => 4,
        Operation::CompareSwap => 5,
        Operation::FetchAdd => 6,
    }
}
