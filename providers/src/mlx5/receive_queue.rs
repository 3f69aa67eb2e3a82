//! Building receive WQEs: lists of data segments at a fixed stride.

use bellpull_hw_specs::mlx5::{DataSeg, INVALID_LKEY, RCV_DBR, SEGMENT, SEND_WQE_BB};

use super::doorbell::{get_record, set_record};
use super::send_queue::data_segment;
use crate::dump::Dump;
use crate::format::Format;
use crate::mmio::barrier;
use crate::pages::Pages;
use crate::provider::RingCursor;
use crate::verbs::{Data, QueueLimits};

/// The size of a receive ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub entries: u32,
    /// The base-2 logarithm of the stride.
    pub shift: u32,
}

impl Shape {
    pub fn new(limits: &QueueLimits) -> Self {
        if limits.receive_depth == 0 {
            return Self { entries: 0, shift: 0 };
        }
        let stride = limits.receive_segments.next_power_of_two() * SEGMENT as u32;
        // The send ring follows, and must start on a block.
        let entries = limits.receive_depth.next_power_of_two().max(SEND_WQE_BB as u32 / stride);
        Self { entries, shift: stride.ilog2() }
    }

    pub fn bytes(self) -> usize {
        (self.entries as usize) << self.shift
    }
}

pub(super) struct ReceiveQueue {
    ring: *mut u8,
    record: *mut u32,
    shape: Shape,
    counter: u32,
}

impl ReceiveQueue {
    /// # Safety
    ///
    /// `ring` must have the size of `shape`. It and `record` must outlive this.
    pub unsafe fn new(ring: *mut u8, shape: Shape, record: *mut u32) -> Self {
        Self { ring, record, shape, counter: 0 }
    }

    /// Starts again from the first entry, as the NIC does after RESET.
    pub fn reset(&mut self) {
        self.counter = 0;
        // SAFETY: the record outlives the queue.
        unsafe { set_record(self.record, RCV_DBR, 0) };
    }

    /// Where the next WQE will lie.
    pub fn cursor(&self) -> RingCursor {
        let Shape { entries, shift } = self.shape;
        let (len, next) = (self.shape.bytes(), ((self.counter % entries.max(1)) as usize) << shift);
        RingCursor { format: Format::Mlx5Receive, ring: self.ring, len, next, longest: 1 << shift }
    }

    /// There is no doorbell: the NIC reads the record when a message comes.
    ///
    /// # Safety
    ///
    /// An entry must be free, and wide enough for `data`.
    #[inline(always)]
    pub unsafe fn post(&mut self, data: Data<'_>) -> u32 {
        let position = self.counter;
        let index = (position & (self.shape.entries - 1)) as usize;
        let entry = self.ring.wrapping_add(index << self.shape.shift).cast::<DataSeg>();
        let mut count = 0;
        // SAFETY: the caller's promise covers the segments, and the terminator is checked to fit.
        unsafe {
            data.for_each_sge(|segment| {
                if segment.len != 0 {
                    entry.add(count).write(data_segment(&segment));
                    count += 1;
                }
            });
            if count * SEGMENT < 1 << self.shape.shift {
                entry.add(count).write(DataSeg { lkey: INVALID_LKEY.into(), ..Default::default() });
            }
        }
        self.counter = position.wrapping_add(1);
        barrier::to_device();
        // SAFETY: the record outlives the queue.
        unsafe { set_record(self.record, RCV_DBR, self.counter & 0xFFFF) };
        position
    }

    pub fn dump(&self, memory: &Pages, to: &mut Dump) {
        let (Shape { entries, shift }, counter) = (self.shape, self.counter);
        // SAFETY: the record outlives the queue.
        let record = unsafe { get_record(self.record) }[RCV_DBR];
        to.line(format_args!(
            "mlx5 receive ring: {entries} entries, {counter} written, doorbell record {record}"
        ));
        to.ring(memory, self.ring, self.shape.bytes(), (counter as usize) << shift);
    }
}
