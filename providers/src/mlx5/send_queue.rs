//! The send queue: building WQEs, and telling the NIC of them.
//!
//! A WQE is a run of 16-byte segments. It starts on a 64-byte block (a WQEBB), and may wrap round
//! the ring at any later block. Most WQEs fit in one block, and those are built inline with no test
//! for wrapping. The NIC only reads this ring, so ordinary stores will do.
//!
//! A post takes the same steps as `post_send_db` in rdma-core's `providers/mlx5/qp.c`:
//!
//! 1. Write the WQE: [`SendQueue::write`].
//! 2. [`barrier::to_device`], so that the NIC cannot see the new producer counter before the WQE.
//! 3. Store the producer counter in the doorbell record, which is in host memory.
//! 4. [`barrier::before_doorbell`], so that the doorbell cannot overtake the record.
//! 5. Store to the UAR's doorbell register: the first 8 bytes of the last WQE, or with BlueFlame
//!    the whole WQE.
//! 6. [`barrier::after_doorbell`], to flush the write-combining buffer.
//!
//! [`SendQueue::update_doorbell_record`] is steps 2 and 3, and [`Uar`] does the rest.

use std::mem::offset_of;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use bellpull_hw_specs::mlx5::{
    AtomicSeg, Av, CtrlSeg, DS_MASK, DataSeg, INLINE_SEG, InlDataSeg, RaddrSeg, SEGMENT,
    SEND_WQE_BB, SND_DBR, STRONG_ORDERING, ctrl, opcode,
};

use super::doorbell::{Uar, get_record, set_record};
use crate::dump::Dump;
use crate::format::Format;
use crate::mmio::barrier;
use crate::pages::Pages;
use crate::provider::{RingCursor, Transport, Wqe};
use crate::short::copy_short;
use crate::verbs::{Data, Operation, QueueLimits, Sge};

/// The segments before the data of a write or a read.
pub(super) const HEADER: usize = size_of::<CtrlSeg>() + size_of::<RaddrSeg>();
/// The segments before the data of a datagram, which are exactly its first block.
pub(super) const DATAGRAM_HEADER: usize = size_of::<CtrlSeg>() + size_of::<Av>();
const _: () = assert!(DATAGRAM_HEADER == SEND_WQE_BB);
/// Where the rkey of a write or a read lies in its WQE.
const RKEY: usize = size_of::<CtrlSeg>() + offset_of!(RaddrSeg, rkey);
const INLINE_HEADER: usize = size_of::<InlDataSeg>();
/// The segments of a write or a read with one pointer, or with up to 12 bytes inline.
const SHORT: usize = 3;

/// The blocks of the longest WQE within `limits`. An atomic always fits one.
pub(super) fn blocks_per_request(transport: Transport, limits: &QueueLimits) -> usize {
    let header = if transport == Transport::Ud { DATAGRAM_HEADER } else { HEADER };
    let gathered = limits.send_segments as usize * SEGMENT;
    (header + gathered.max(INLINE_HEADER + limits.inline as usize)).div_ceil(SEND_WQE_BB)
}

pub(super) struct SendQueue {
    ring: *mut u8,
    record: *mut u32,
    uar: Arc<Uar>,
    /// The producer counter: how many blocks have been written. The NIC sees the low 16 bits.
    counter: u64,
    /// The producer counter at the last doorbell.
    rung: u64,
    /// The blocks of the latest deferred WQE that takes more than one. A doorbell needs the start
    /// of the last WQE: if this range does not end at `counter`, that WQE is the one block before
    /// it.
    last_long: Range<u64>,
    mask: u32,
    /// The first 8 bytes of the control segment of a `SHORT` RDMA write, with the QPN. Each WQE
    /// starts as a copy, and then has the bytes that differ patched.
    control: u64,
}

/// A WQE in the ring.
#[derive(Clone, Copy)]
pub(super) struct Written {
    /// The producer counter at its first block.
    start: u64,
    first: *mut u8,
    blocks: usize,
}

impl Written {
    #[inline(always)]
    pub fn position(self) -> u32 {
        self.start as u32
    }
}

impl SendQueue {
    /// # Safety
    ///
    /// `ring` must be `blocks` aligned blocks, a power of two. It and `record` must outlive this.
    pub unsafe fn new(
        ring: *mut u8,
        blocks: u32,
        record: *mut u32,
        number: u32,
        uar: Arc<Uar>,
    ) -> Self {
        let (opcode, qpn_ds) =
            (u64::from(opcode::RDMA_WRITE), u64::from(number << 8) | SHORT as u64);
        let control = (opcode << 32 | qpn_ds).to_be();
        Self { ring, record, uar, counter: 0, rung: 0, last_long: 0..0, mask: blocks - 1, control }
    }

    /// Writes a WQE. The caller must pass the result to [`ring_now`](Self::ring_now) or
    /// [`defer`](Self::defer), which add it to the producer counter.
    ///
    /// # Safety
    ///
    /// The ring must have room for it.
    #[inline(always)]
    pub unsafe fn write(&mut self, wqe: Wqe, data: Data<'_>) -> Written {
        let (start, position) = (self.counter, self.counter as u32);
        let first = self.block(position);
        // An empty read must carry rkey 0: see `Wqe::rkey`. It is patched where it is already known
        // that there is no data, so that other WQEs pay for no test.
        let no_data = || {
            if wqe.operation == Operation::Read {
                // SAFETY: within the block.
                unsafe { first.add(RKEY).cast::<u32>().write(0) };
            }
        };
        // SAFETY: `first` is a free block, which starts with the control segment. The header leaves
        // part of it for the data.
        let len = unsafe {
            let header = write_header(first, &wqe);
            let len = header + self.write_data(first, header, data, no_data);
            self.write_control(first, &wqe, position, len);
            len
        };
        Written { start, first, blocks: len.div_ceil(SEND_WQE_BB) }
    }

    /// As [`write`](Self::write), for a send to the address vector `to`.
    ///
    /// # Safety
    ///
    /// The ring must have room for it, and for at least two blocks.
    #[inline(always)]
    pub unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Av, data: Data<'_>) -> Written {
        let (start, position) = (self.counter, self.counter as u32);
        let (first, second) = (self.block(position), self.block(position.wrapping_add(1)));
        // SAFETY: both blocks are free. The control segment and the vector fill the first.
        let len = unsafe {
            first.add(size_of::<CtrlSeg>()).cast::<Av>().write(*to);
            let len = DATAGRAM_HEADER + self.write_data(second, 0, data, || ());
            self.write_control(first, &wqe, position, len);
            len
        };
        Written { start, first, blocks: len.div_ceil(SEND_WQE_BB) }
    }

    /// Writes the end of a WQE, from `offset` in `block` on, and returns how many bytes that takes.
    /// It calls `no_data` if there are none.
    ///
    /// # Safety
    ///
    /// `offset` must be that of a segment in a block of the ring, with room for the data after it.
    #[inline(always)]
    unsafe fn write_data(
        &self,
        block: *mut u8,
        offset: usize,
        data: Data<'_>,
        no_data: impl FnOnce(),
    ) -> usize {
        let nothing = || {
            no_data();
            0
        };
        // SAFETY: the arms that write in the block check that they fit, and the others wrap.
        unsafe {
            let at = block.add(offset);
            match data {
                Data::Inline([]) => nothing(),
                Data::Inline(bytes) if offset + INLINE_HEADER + bytes.len() <= SEND_WQE_BB => {
                    at.cast::<InlDataSeg>().write(inline_header(bytes));
                    copy_short(bytes, at.add(INLINE_HEADER));
                    INLINE_HEADER + bytes.len()
                }
                Data::Inline(bytes) => self.write_long_inline(at, bytes),
                // A byte count of 0 would mean 2 GiB.
                Data::One(sge) if sge.len == 0 => nothing(),
                Data::One(sge) => {
                    at.cast::<DataSeg>().write(data_segment(&sge));
                    SEGMENT
                }
                Data::Many(sges) => match self.write_gather(at, sges) {
                    0 => nothing(),
                    len => len,
                },
            }
        }
    }

    /// Starts again from the first block, as the NIC does after RESET.
    pub fn reset(&mut self) {
        (self.counter, self.last_long) = (0, 0..0);
        self.update_doorbell_record();
    }

    /// Where the next WQE will lie.
    pub fn cursor(&self, transport: Transport) -> RingCursor {
        RingCursor {
            format: if transport == Transport::Ud { Format::Mlx5Datagram } else { Format::Mlx5Wqe },
            ring: self.ring,
            len: self.end().addr() - self.ring.addr(),
            next: (self.counter as u32 & self.mask) as usize * SEND_WQE_BB,
            longest: DS_MASK as usize * SEGMENT,
        }
    }

    /// Leaves the WQE that was just written to a later doorbell.
    #[inline(always)]
    pub fn defer(&mut self, written: Written) {
        self.counter += written.blocks as u64;
        if written.blocks > 1 {
            self.last_long = written.start..self.counter;
        }
    }

    #[inline]
    pub fn has_unrung(&self) -> bool {
        self.rung != self.counter
    }

    /// Rings the doorbell for the deferred WQEs. There must be at least one.
    #[inline(always)]
    pub fn ring(&mut self) {
        let last = if self.last_long.end == self.counter {
            self.last_long.start
        } else {
            self.counter - 1
        };
        // SAFETY: it is a block of the ring.
        unsafe { self.ring_for(self.block(last as u32)) };
    }

    /// # Safety
    ///
    /// `last` must be a block of the ring.
    #[inline(always)]
    unsafe fn ring_for(&mut self, last: *mut u8) {
        self.update_doorbell_record();
        // SAFETY: the caller's promise.
        self.uar.ring(unsafe { last.cast::<u64>().read() });
    }

    /// Rings the doorbell for the WQE that was just written, and any deferred before it. A WQE that
    /// is alone goes by BlueFlame, if it fits the register and is more than a control segment.
    #[inline(always)]
    pub fn ring_now(&mut self, written: Written, control_only: bool) {
        let Written { start, first, blocks } = written;
        self.counter = start + blocks as u64;
        let (ring, mask, position) = (self.ring, self.mask, written.position());
        if control_only || start != self.rung || blocks > self.uar.blueflame_blocks() {
            // SAFETY: it was written in the ring.
            return unsafe { self.ring_for(first) };
        }
        let block = |index: usize| match index {
            0 => first.cast_const(),
            _ => block_of(ring, mask, position.wrapping_add(index as u32)).cast_const(),
        };
        self.update_doorbell_record();
        // SAFETY: the count was checked, and these are the WQE's blocks, following the wrap.
        unsafe { self.uar.blueflame(blocks, block) };
    }

    /// As [`ring_now`](Self::ring_now). A datagram with up to four segments, or 60 bytes inline, has
    /// two blocks, and for a count that is a constant the BlueFlame copy needs no loop.
    #[inline(always)]
    pub fn ring_for_datagram(&mut self, written: Written) {
        match written.blocks {
            2 => self.ring_now(Written { blocks: 2, ..written }, false),
            _ => self.ring_now(written, false),
        }
    }

    /// Stores the producer counter in the doorbell record, behind the WQEs that it announces.
    #[inline(always)]
    fn update_doorbell_record(&mut self) {
        self.rung = self.counter;
        barrier::to_device();
        // SAFETY: the record outlives the queue.
        unsafe { set_record(self.record, SND_DBR, self.counter as u32 & 0xFFFF) };
    }

    /// # Safety
    ///
    /// `block` must be a block of the ring.
    #[inline(always)]
    unsafe fn write_control(&self, block: *mut u8, wqe: &Wqe, position: u32, len: usize) {
        let opcode = match wqe.operation {
            Operation::Write => opcode::RDMA_WRITE,
            Operation::WriteWithImmediate => opcode::RDMA_WRITE_IMM,
            Operation::Read => opcode::RDMA_READ,
            Operation::Send => opcode::SEND,
            Operation::SendWithImmediate => opcode::SEND_IMM,
            Operation::FetchAdd => opcode::ATOMIC_FA,
            Operation::CompareSwap => opcode::ATOMIC_CS,
            Operation::Receive | Operation::ReceiveWrite | Operation::ReceiveDatagram => {
                opcode::NOP
            }
        };
        let flag = |set: bool, bit: u8| if set { bit } else { 0 };
        let flags = flag(wqe.signaled, ctrl::CQ_UPDATE)
            | flag(wqe.solicited, ctrl::SOLICITED)
            | flag(wqe.fenced, if wqe.strongly_ordered { STRONG_ORDERING } else { ctrl::FENCE });
        let segments = len.div_ceil(SEGMENT);
        // Field by field, the constants in a `CtrlSeg` would take four stores, and not one.
        let tail = u64::from(flags) << 32 | u64::from(wqe.immediate);
        // SAFETY: all of it lies within the first segment.
        unsafe {
            block.cast::<u64>().write(self.control);
            block.add(1).cast::<u16>().write_unaligned((position as u16).to_be());
            // These tests usually fold away, and then cost less than building the word.
            if opcode != opcode::RDMA_WRITE {
                block.add(offset_of!(CtrlSeg, opmod_idx_opcode) + 3).write(opcode);
            }
            if segments != SHORT {
                block.add(offset_of!(CtrlSeg, qpn_ds) + 3).write(segments as u8);
            }
            block.add(offset_of!(CtrlSeg, signature)).cast::<u64>().write(tail.to_be());
        }
    }

    /// # Safety
    ///
    /// `at` must be a segment of the ring, with room after it.
    #[inline(never)]
    unsafe fn write_long_inline(&self, at: *mut u8, bytes: &[u8]) -> usize {
        // SAFETY: the header fits its segment, and the bytes are split at the ring's end.
        unsafe {
            at.cast::<InlDataSeg>().write(inline_header(bytes));
            let at = at.add(INLINE_HEADER);
            let (before, after) = bytes.split_at(bytes.len().min(self.end().addr() - at.addr()));
            ptr::copy_nonoverlapping(before.as_ptr(), at, before.len());
            ptr::copy_nonoverlapping(after.as_ptr(), self.ring, after.len());
        }
        INLINE_HEADER + bytes.len()
    }

    /// # Safety
    ///
    /// `at` must be a segment of the ring, with room after it.
    #[inline(never)]
    unsafe fn write_gather(&self, mut at: *mut u8, sges: &[Sge<'_>]) -> usize {
        let mut len = 0;
        for sge in sges.iter().filter(|sge| sge.len != 0) {
            if at == self.end() {
                at = self.ring;
            }
            // SAFETY: `at` is a whole segment before the ring's end.
            unsafe { at.cast::<DataSeg>().write(data_segment(sge)) };
            at = at.wrapping_add(SEGMENT);
            len += SEGMENT;
        }
        len
    }

    #[inline(always)]
    fn block(&self, counter: u32) -> *mut u8 {
        block_of(self.ring, self.mask, counter)
    }

    fn end(&self) -> *mut u8 {
        self.block(self.mask).wrapping_add(SEND_WQE_BB)
    }

    pub fn dump(&self, memory: &Pages, to: &mut Dump) {
        let (blocks, Self { counter, rung, .. }) = (self.mask as usize + 1, self);
        // SAFETY: the record outlives the queue.
        let record = unsafe { get_record(self.record) }[SND_DBR];
        to.line(format_args!(
            "mlx5 send ring: {blocks} blocks, {counter} written, {rung} rung, doorbell record \
             {record}"
        ));
        to.ring(memory, self.ring, blocks * SEND_WQE_BB, *counter as usize * SEND_WQE_BB);
    }
}

#[inline(always)]
fn block_of(ring: *mut u8, mask: u32, counter: u32) -> *mut u8 {
    ring.wrapping_add((counter & mask) as usize * SEND_WQE_BB)
}

/// Writes the segments between the control segment and the data, and returns where the data go.
///
/// # Safety
///
/// `block` must be 64 writable bytes.
#[inline(always)]
unsafe fn write_header(block: *mut u8, wqe: &Wqe) -> usize {
    if matches!(wqe.operation, Operation::Send | Operation::SendWithImmediate) {
        return size_of::<CtrlSeg>();
    }
    let words = [wqe.remote.address.to_be(), u64::from(wqe.remote.key.to_be()).to_le()];
    // SAFETY: the second segment of the block. This is a `RaddrSeg`, in two stores and not three.
    unsafe { block.add(SEGMENT).cast::<[u64; 2]>().write(words) };
    if !matches!(wqe.operation, Operation::FetchAdd | Operation::CompareSwap) {
        return HEADER;
    }
    let operands = AtomicSeg { swap_add: wqe.operand.into(), compare: wqe.compare.into() };
    // SAFETY: the third segment of the block.
    unsafe { block.add(HEADER).cast::<AtomicSeg>().write(operands) };
    HEADER + SEGMENT
}

#[inline(always)]
fn inline_header(bytes: &[u8]) -> InlDataSeg {
    InlDataSeg { byte_count: (bytes.len() as u32 | INLINE_SEG).into() }
}

#[inline(always)]
pub(super) fn data_segment(sge: &Sge<'_>) -> DataSeg {
    DataSeg { byte_count: sge.len.into(), lkey: sge.lkey.into(), addr: sge.address.into() }
}
