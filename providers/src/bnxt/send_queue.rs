//! Building send WQEs.
//!
//! A WQE is a run of 16-byte slots, and in a variable ring it may wrap at any of them. The few that
//! start close enough to the end for that are built elsewhere and then copied in, so the code that
//! builds a WQE never thinks of wrapping. The NIC only reads this ring, so ordinary stores will do.

use std::ptr::copy_nonoverlapping;

use bellpull_hw_specs::bnxt::{
    AtomicHdr, DB_EPOCH, HEADER_SLOTS, RdmaHdr, SLOT, STATIC_WQE_SLOTS, Sge, wqe_flag, wqe_type,
};

use super::shape::{LONGEST_WQE, SendShape};
use super::table::Table;
use crate::provider::Wqe;
use crate::short::copy_short;
use crate::verbs::{Data, Mtu, Operation, Segment};

/// The bytes in which a WQE that might wrap is built.
pub(super) const STAGE: usize = LONGEST_WQE * SLOT;

const EPOCH: u32 = DB_EPOCH as u32;

pub(super) struct SendQueue {
    /// Where the next WQE is built: its place in the ring, or `stage`.
    at: *mut u8,
    /// Where in the ring it goes, with the epoch, as the doorbell says it.
    index: u32,
    /// The first index, in this epoch, at which the longest WQE would not fit before the end.
    near_end: u32,
    /// Variable WQEs and an MSN table, as Thor2 has them, so that one branch tells both.
    compact: bool,
    table: Table,
    /// The byte of the ring at which the WQE on the stage belongs.
    staged_for: Option<usize>,
    ring: *mut u8,
    stage: *mut u8,
    shape: SendShape,
}

impl SendQueue {
    /// # Safety
    ///
    /// `ring` must have the pinned size of `shape`, and `stage` [`STAGE`] bytes. Both must outlive
    /// this.
    pub unsafe fn new(ring: *mut u8, stage: *mut u8, shape: SendShape) -> Self {
        // SAFETY: the table is the rest of the pinned bytes.
        let table = unsafe { Table::new(ring.add(shape.ring_bytes()), &shape) };
        let (near_end, compact) =
            (shape.size - shape.longest + 1, shape.variable && table.is_msn());
        Self { at: ring, index: 0, near_end, compact, table, staged_for: None, ring, stage, shape }
    }

    pub fn connect(&mut self, first_psn: u32, mtu: Mtu) {
        self.table.connect(first_psn, mtu);
    }

    /// The end of what has been written, for the doorbell.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Writes a WQE and its entry in the table.
    ///
    /// # Safety
    ///
    /// The ring must have room for it, and `data` be within the limits that shaped the ring.
    #[inline(always)]
    pub unsafe fn write(&mut self, wqe: Wqe, data: Data<'_>) {
        let (at, index) = (self.at, self.index);
        // SAFETY: the longest WQE fits at `at`.
        let slots = unsafe { build(at, &wqe, data) };
        let is_atomic = matches!(wqe.operation, Operation::FetchAdd | Operation::CompareSwap);
        let packets = match data {
            // No WQE holds as much as the smallest MTU.
            Data::Inline(_) => 1,
            _ if is_atomic => 1,
            _ => self.table.packets(wqe.len),
        };
        let next = if self.compact {
            self.table.enter_msn(&wqe, index, packets);
            self.at = at.wrapping_add(slots * SLOT);
            index + slots as u32
        } else {
            match self.table.is_msn() {
                true => self.table.enter_msn(&wqe, index, packets),
                // SAFETY: this is the WQE's index.
                false => unsafe { self.table.enter_psn(&wqe, index, packets) },
            }
            let (steps, slots) =
                if self.shape.variable { (slots as u32, slots) } else { (1, STATIC_WQE_SLOTS) };
            self.at = at.wrapping_add(slots * SLOT);
            index + steps
        };
        self.index = next;
        if next >= self.near_end {
            self.round_the_end();
        }
    }

    /// Moves a WQE from the stage into the ring, wraps the index, and finds the next WQE a place.
    #[cold]
    #[inline(never)]
    fn round_the_end(&mut self) {
        let SendShape { size, longest, .. } = self.shape;
        if let Some(offset) = self.staged_for {
            let len = self.at.addr() - self.stage.addr();
            let before = len.min(self.shape.ring_bytes() - offset);
            // SAFETY: the stage holds `len` bytes, which are split at the ring's end.
            unsafe {
                copy_nonoverlapping(self.stage, self.ring.add(offset), before);
                copy_nonoverlapping(self.stage.add(before), self.ring, len - before);
            }
        }
        if self.index & !EPOCH >= size {
            self.index = (self.index - size) ^ EPOCH;
        }
        self.near_end = (size - longest + 1) | self.index & EPOCH;
        let offset = (self.index & !EPOCH) as usize * self.shape.unit();
        self.staged_for = (self.index >= self.near_end).then_some(offset);
        self.at = self.staged_for.map_or(self.ring.wrapping_add(offset), |_| self.stage);
    }
}

/// Builds a WQE in one piece, and returns the slots that it uses.
///
/// # Safety
///
/// `at` must be writable for that many slots.
#[inline(always)]
unsafe fn build(at: *mut u8, wqe: &Wqe, data: Data<'_>) -> usize {
    let body = at.wrapping_add(HEADER_SLOTS * SLOT);
    // SAFETY: the caller's promise.
    let used = unsafe {
        match data {
            Data::Inline(bytes) => {
                match bytes.len() {
                    ..=64 => copy_short(bytes, body),
                    len => copy_nonoverlapping(bytes.as_ptr(), body, len),
                }
                bytes.len().div_ceil(SLOT)
            }
            _ => write_segments(body, data.segments()),
        }
    };
    let slots = HEADER_SLOTS + used;

    let flag = |set: bool, bit: u8| if set { bit } else { 0 };
    let flags = flag(wqe.signaled, wqe_flag::SIGNAL_COMP)
        | flag(wqe.fenced, wqe_flag::UC_FENCE)
        | flag(wqe.solicited, wqe_flag::SE)
        | flag(matches!(data, Data::Inline(_)), wqe_flag::INLINE);
    let wqe_type = match wqe.operation {
        Operation::Write => wqe_type::RDMA_WRITE,
        Operation::WriteWithImmediate => wqe_type::RDMA_WRITE_IMM,
        Operation::Read => wqe_type::RDMA_READ,
        Operation::Send => wqe_type::SEND,
        Operation::SendWithImmediate => wqe_type::SEND_IMM,
        Operation::FetchAdd => wqe_type::ATOMIC_FA,
        Operation::CompareSwap => wqe_type::ATOMIC_CS,
        Operation::Receive | Operation::ReceiveWrite => wqe_type::RECV,
    };
    let (remote_va, remote_key) = (wqe.remote.address.into(), wqe.remote.key.into());
    if matches!(wqe.operation, Operation::FetchAdd | Operation::CompareSwap) {
        let header = AtomicHdr {
            wqe_type,
            flags,
            reserved16: (slots as u16).into(),
            remote_key,
            remote_va,
            swap_data: wqe.operand.into(),
            cmp_data: wqe.compare.into(),
        };
        // SAFETY: the first two slots.
        unsafe { at.cast::<AtomicHdr>().write(header) };
    } else {
        // On a connection, a send's header is a write's with no address or key, as `wqe` has none.
        let header = RdmaHdr {
            wqe_type,
            flags,
            wqe_size: slots as u8,
            imm_data: wqe.immediate.into(),
            length: wqe.len.into(),
            remote_va,
            remote_key,
            ..Default::default()
        };
        // SAFETY: the first two slots.
        unsafe { at.cast::<RdmaHdr>().write(header) };
    }
    slots
}

/// Writes one slot for each segment, and returns how many.
///
/// # Safety
///
/// `at` must be writable for that many slots.
#[inline(always)]
pub(super) unsafe fn write_segments(at: *mut u8, segments: &[Segment<'_>]) -> usize {
    for (slot, segment) in segments.iter().enumerate() {
        let (va_or_pa, l_key) = (segment.address.into(), segment.key.into());
        let entry = Sge { va_or_pa, l_key, size: segment.len.into() };
        // SAFETY: the caller's promise.
        unsafe { at.cast::<Sge>().add(slot).write(entry) };
    }
    segments.len()
}
