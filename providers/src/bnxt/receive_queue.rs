//! Building receive WQEs: a header and a list of segments, at a fixed stride.

use bellpull_hw_specs::bnxt::{DB_EPOCH, HEADER_SLOTS, RecvHdr, SLOT, Sge, wqe_type};

use super::send_queue::write_segments;
use super::shape::ReceiveShape;
use crate::dump::Dump;
use crate::format::Format;
use crate::pages::Pages;
use crate::provider::RingCursor;
use crate::verbs::Data;

pub(super) struct ReceiveQueue {
    ring: *mut u8,
    shape: ReceiveShape,
    /// The entry that is next.
    next: u32,
    epoch: u32,
}

impl ReceiveQueue {
    /// # Safety
    ///
    /// `ring` must have the size of `shape`, and outlive this.
    pub unsafe fn new(ring: *mut u8, shape: ReceiveShape) -> Self {
        Self { ring, shape, next: 0, epoch: 0 }
    }

    /// The end of what has been written, for the doorbell.
    #[inline(always)]
    pub fn index(&self) -> u32 {
        self.next | self.epoch
    }

    /// Where the next WQE will lie.
    pub fn cursor(&self) -> RingCursor {
        let (len, longest) = (self.shape.bytes(), self.shape.stride);
        let next = self.next as usize * longest;
        RingCursor { format: Format::BnxtWqe, ring: self.ring, len, next, longest }
    }

    /// Writes a WQE, and returns its place in the ring, which its completion will repeat.
    ///
    /// # Safety
    ///
    /// An entry must be free, and wide enough for `data`.
    #[inline(always)]
    pub unsafe fn write(&mut self, data: Data<'_>) -> u32 {
        let place = self.next;
        // SAFETY: the caller's promise is the same.
        unsafe { self.write_as(place, data) };
        place
    }

    /// Writes a WQE whose completion will repeat `position`.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn write_as(&mut self, position: u32, data: Data<'_>) {
        let entry = self.ring.wrapping_add(self.next as usize * self.shape.stride);
        // SAFETY: the caller's promise, and every entry has room for one segment.
        unsafe {
            let list = entry.add(HEADER_SLOTS * SLOT);
            let count = write_segments(list, data);
            if count == 0 {
                // The NIC wants a segment even so.
                list.cast::<Sge>().write(Sge::default());
            }
            entry.cast::<RecvHdr>().write(RecvHdr {
                wqe_type: wqe_type::RECV,
                wqe_size: (HEADER_SLOTS + count.max(1)) as u8,
                wr_id: [position.into(), 0.into()],
                ..Default::default()
            });
        }
        self.next += 1;
        if self.next == self.shape.entries {
            (self.next, self.epoch) = (0, self.epoch ^ DB_EPOCH as u32);
        }
    }

    pub fn dump(&self, memory: &Pages, to: &mut Dump) {
        let (shape, index) = (self.shape, self.index());
        to.line(format_args!("bnxt receive ring: {shape:?}, doorbell index {index:#x}"));
        to.ring(memory, self.ring, shape.bytes(), self.next as usize * shape.stride);
    }
}
