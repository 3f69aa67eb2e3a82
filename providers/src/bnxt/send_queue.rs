//! Building send WQEs.
//!
//! A WQE is a run of 16-byte slots, and in a variable ring it may wrap at any of them. The few that
//! start close enough to the end for that are built elsewhere and then copied in, so the code that
//! builds a WQE never thinks of wrapping. The NIC only reads this ring, so ordinary stores will do.

use std::ptr::copy_nonoverlapping;

use bellpull_hw_specs::bnxt::{DB_EPOCH, HEADER_SLOTS, SLOT, Sge, wqe_flag, wqe_type};

use super::shape::{LONGEST_WQE, SendShape};
use super::table::Table;
use crate::dump::Dump;
use crate::format::Format;
use crate::pages::Pages;
use crate::provider::{Destination, RingCursor, Wqe};
use crate::short::copy_short;
use crate::verbs::{Data, Mtu, Operation};

/// The bytes in which a WQE that might wrap is built.
pub(super) const STAGE: usize = LONGEST_WQE * SLOT;

const EPOCH: u32 = DB_EPOCH as u32;

pub(super) struct SendQueue {
    /// Where the next WQE goes, with the epoch, as the doorbell says it.
    index: u32,
    /// The first index, in this epoch, at which the longest WQE would not fit before the end.
    near_end: u32,
    /// The next WQE is built at `origin + index * unit`, which is its place in the ring or `stage`.
    origin: *mut u8,
    unit: usize,
    /// What a WQE of so many slots adds to the index. Looking it up spares a branch on the mode.
    steps: [u32; LONGEST_WQE + 1],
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
    /// `ring` must have the pinned size of `shape`, and `stage` [`STAGE`] bytes. Both must be
    /// aligned to a slot, and outlive this.
    pub unsafe fn new(ring: *mut u8, stage: *mut u8, shape: SendShape) -> Self {
        // SAFETY: the table is the rest of the pinned bytes.
        let table = unsafe { Table::new(ring.add(shape.ring_bytes()), &shape) };
        Self {
            index: 0,
            near_end: shape.size - shape.longest + 1,
            origin: ring,
            unit: shape.unit(),
            steps: std::array::from_fn(|slots| if shape.variable { slots as u32 } else { 1 }),
            table,
            staged_for: None,
            ring,
            stage,
            shape,
        }
    }

    pub fn connect(&mut self, first_psn: u32, mtu: Mtu) {
        self.table.connect(first_psn, mtu);
    }

    /// The end of what has been written, for the doorbell.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Where the next WQE will lie.
    pub fn cursor(&self) -> RingCursor {
        let (len, next) = (self.shape.ring_bytes(), (self.index & !EPOCH) as usize * self.unit);
        RingCursor { format: Format::BnxtWqe, ring: self.ring, len, next, longest: STAGE }
    }

    /// Writes a WQE and its entry in the table.
    ///
    /// # Safety
    ///
    /// The ring must have room for it, and `data` be within the limits that shaped the ring.
    #[inline(always)]
    pub unsafe fn write(&mut self, wqe: Wqe, data: Data<'_>) {
        let (at, index) = (self.at(), self.index);
        // SAFETY: the longest WQE fits at `at`.
        let slots = unsafe { build(at, &wqe, None, data) };
        let packets = match data {
            // No WQE holds as much as the smallest MTU.
            Data::Inline(_) => 1,
            _ if is_atomic(&wqe) => 1,
            _ => self.table.packets(wqe.len),
        };
        match self.table.is_msn() {
            true => self.table.enter_msn(&wqe, index, packets),
            // SAFETY: this is the WQE's index.
            false => unsafe { self.table.enter_psn(&wqe, index, packets) },
        }
        self.advance(index, slots);
    }

    /// Writes a datagram's WQE. It is never sent again, and so has no entry in the table.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) {
        let (at, index) = (self.at(), self.index);
        // SAFETY: the longest WQE fits at `at`.
        self.advance(index, unsafe { build(at, &wqe, Some(to), data) });
    }

    /// Moves past the WQE at `index`, which has this many `slots`.
    #[inline(always)]
    fn advance(&mut self, index: u32, slots: usize) {
        self.index = index + self.steps[slots % self.steps.len()];
        if self.index >= self.near_end {
            self.round_the_end();
        }
    }

    #[inline(always)]
    fn at(&self) -> *mut u8 {
        self.origin.wrapping_add(self.index as usize * self.unit)
    }

    /// Moves a WQE from the stage into the ring, wraps the index, and finds the next WQE a place.
    #[cold]
    #[inline(never)]
    fn round_the_end(&mut self) {
        let SendShape { size, longest, .. } = self.shape;
        if let Some(offset) = self.staged_for {
            let len = self.at().addr() - self.stage.addr();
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
        let offset = (self.index & !EPOCH) as usize * self.unit;
        self.staged_for = (self.index >= self.near_end).then_some(offset);
        let at = self.staged_for.map_or(self.ring.wrapping_add(offset), |_| self.stage);
        self.origin = at.wrapping_sub(self.index as usize * self.unit);
    }

    pub fn dump(&self, memory: &Pages, to: &mut Dump) {
        let (shape, index) = (self.shape, self.index);
        to.line(format_args!("bnxt send ring: {shape:?}, doorbell index {index:#x}"));
        to.ring(memory, self.ring, shape.ring_bytes(), (index & !EPOCH) as usize * self.unit);
    }
}

/// Builds a WQE in one piece, and returns the slots that it uses. Only a datagram has a `to`.
///
/// # Safety
///
/// `at` must be writable for that many slots.
#[inline(always)]
unsafe fn build(at: *mut u8, wqe: &Wqe, to: Option<&Destination>, data: Data<'_>) -> usize {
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
            _ => write_segments(body, data),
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
        Operation::Receive | Operation::ReceiveWrite | Operation::ReceiveDatagram => wqe_type::RECV,
    };
    // The header as four words. Field by field, its constants would take twice the stores.
    let join = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
    let first =
        |second_half| join(u32::from_le_bytes([wqe_type, flags, slots as u8, 0]), second_half);
    let (address, key) = (wqe.remote.address, wqe.rkey());
    let header = match to {
        // A `SendHdr`.
        Some(to) => {
            [first(wqe.immediate), join(wqe.len, to.qkey), join(to.number, to.ah_number), 0]
        }
        // An `AtomicHdr`.
        None if is_atomic(wqe) => [first(key), address, wqe.operand, wqe.compare],
        // An `RdmaHdr`, or with no address and no key a `SendHdr`.
        None => [first(wqe.immediate), wqe.len.into(), address, key.into()],
    };
    // SAFETY: the first two slots, which are aligned to their size.
    unsafe { at.cast::<[u64; 4]>().write(header.map(u64::to_le)) };
    slots
}

#[inline(always)]
fn is_atomic(wqe: &Wqe) -> bool {
    matches!(wqe.operation, Operation::FetchAdd | Operation::CompareSwap)
}

/// Writes one slot for each segment, and returns how many.
///
/// # Safety
///
/// `at` must be writable for that many slots.
#[inline(always)]
pub(super) unsafe fn write_segments(at: *mut u8, data: Data<'_>) -> usize {
    let mut count = 0;
    data.for_each_sge(|segment| {
        let (va_or_pa, l_key) = (segment.address.into(), segment.lkey.into());
        let entry = Sge { va_or_pa, l_key, size: segment.len.into() };
        // SAFETY: the caller's promise.
        unsafe { at.cast::<Sge>().add(count).write(entry) };
        count += 1;
    });
    count
}
