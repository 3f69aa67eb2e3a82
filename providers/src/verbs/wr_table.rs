//! A shadow of a work queue, outside DMA memory, like rdma-core's `wrid[]`.
//!
//! The device can write anything into a CQE, so a CQE supplies only a *position*: the WQE index.
//! The wr_id, the operation and the buffer come from this table. A position is rejected if no WR is
//! outstanding there, or if accepting it would skip a signaled WR.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::keepalive::{QueueProgress, UsedBy};
use super::{Buffer, Completion, Operation, QpId, Status};

/// The outstanding work requests (WRs) of one send or receive queue, indexed by position.
///
/// WRs are also numbered in the order of posting, from 0, in 64 bits so that the numbers never
/// wrap.
pub(super) struct WrTable {
    /// The number of the next WR.
    head: u64,
    /// The number of the oldest outstanding WR.
    tail: u64,
    /// How many WRs may be outstanding: the queue's depth, or 0 while the queue accepts no posts.
    room: u64,
    /// `tail + room`, so that a post checks the state and the space with one comparison.
    limit: u64,
    mask: u32,
    slots: Box<[Slot]>,
    /// How far the queue has come, for threads that drop memory which its WRs borrowed.
    pub progress: Arc<QueueProgress>,
}

/// The WR that was last posted at one position.
#[repr(C, align(32))]
struct Slot {
    number: u64,
    /// The caller's wr_id.
    id: u64,
    /// `None` whenever no WR is outstanding here, so a post without a buffer need not write it.
    buffer: ManuallyDrop<Option<Buffer>>,
    summary: WrSummary,
}

/// A WR's operation, length and signaled flag, which its completion repeats. They are packed into
/// one word, which is usually a constant that one instruction can store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WrSummary(u64);

impl WrSummary {
    /// `reported` is whether the caller wants a completion on success. A WR that was signaled only
    /// to keep the queue from jamming is not reported.
    #[inline(always)]
    pub fn new(operation: Operation, len: u32, reported: bool) -> Self {
        Self(u64::from(len) << 16 | u64::from(reported) << 8 | operation as u64)
    }

    #[inline(always)]
    pub fn operation(self) -> Operation {
        // SAFETY: `new` put an operation in this byte.
        unsafe { std::mem::transmute::<u8, Operation>(self.0 as u8) }
    }

    #[inline(always)]
    pub fn is_reported(self) -> bool {
        self.0 & 1 << 8 != 0
    }

    #[inline(always)]
    fn len(self) -> u32 {
        (self.0 >> 16) as u32
    }
}

/// A WR that has left the table, and has yet to become a [`Completion`].
pub(super) struct RetiredWr {
    pub id: u64,
    pub summary: WrSummary,
    pub buffer: Option<Buffer>,
}

impl RetiredWr {
    #[inline(always)]
    pub fn into_success(self, queue_pair: QpId) -> Completion {
        let Self { id, summary, buffer } = self;
        let (operation, len, status) = (summary.operation(), summary.len(), Status::Success);
        Completion { id, queue_pair, operation, status, len, immediate: None, buffer }
    }

    pub fn into_failure(self, queue_pair: QpId, status: Status) -> Completion {
        Completion { status, len: 0, ..self.into_success(queue_pair) }
    }
}

impl WrTable {
    /// A table that accepts no posts until it is opened. `positions` is rounded up to a power of
    /// two.
    pub fn new(positions: u32, progress: Arc<QueueProgress>) -> Self {
        let positions = positions.next_power_of_two();
        let summary = WrSummary::new(Operation::Receive, 0, false);
        let unused = |_| Slot { number: u64::MAX, id: 0, buffer: ManuallyDrop::new(None), summary };
        let slots = (0..positions).map(unused).collect();
        Self { head: 0, tail: 0, room: 0, limit: 0, mask: positions - 1, slots, progress }
    }

    /// How many positions it has.
    pub fn size(&self) -> u32 {
        self.mask + 1
    }

    /// Lets up to `depth` WRs be outstanding.
    pub fn open(&mut self, depth: u32) {
        (self.room, self.limit) = (depth.into(), self.tail + u64::from(depth));
    }

    /// Makes [`fits`](Self::fits) refuse every post. Outstanding WRs can still retire.
    pub fn close(&mut self) {
        self.open(0);
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u64 {
        self.head - self.tail
    }

    /// Whether `count` more WRs fit.
    #[inline(always)]
    pub fn fits(&self, count: u64) -> bool {
        self.head + (count - 1) < self.limit
    }

    #[inline(always)]
    pub fn free(&self) -> u32 {
        self.limit.saturating_sub(self.head) as u32
    }

    /// The number of the next WR.
    #[inline(always)]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// How many WRs have retired.
    pub fn retired(&self) -> u64 {
        self.tail
    }

    /// Whether any WR came before the one at `position`.
    pub fn has_earlier(&self, position: u32) -> bool {
        self.slots[(position & self.mask) as usize].number > 0
    }

    /// Records that the next WR, which has this `number`, borrows the memory that `used_by` belongs to.
    #[inline(always)]
    pub fn note_borrow(&self, number: u64, used_by: &UsedBy) {
        let progress = &*self.progress;
        used_by.note(progress.bit);
        progress.borrow_until(number + 1);
    }

    /// Records the WR that the provider wrote at `position`. `number` must be [`head`](Self::head):
    /// the caller passes it in to save a load.
    #[inline(always)]
    pub fn push(
        &mut self,
        number: u64,
        position: u32,
        id: u64,
        summary: WrSummary,
        buffer: Option<Buffer>,
    ) {
        debug_assert_eq!(number, self.head);
        self.head = number + 1;
        let slot = self.slot(position);
        (slot.number, slot.id, slot.summary) = (number, id, summary);
        if buffer.is_some() {
            slot.buffer = ManuallyDrop::new(buffer);
        }
    }

    /// Retires the WR at `position`, and every WR before it. Returns `None`, and changes nothing,
    /// if no WR is outstanding there or if an earlier WR is still owed a completion of its own.
    #[inline(always)]
    pub fn retire(&mut self, position: u32) -> Option<RetiredWr> {
        // This also rejects any CQE for an empty queue, in which no slot has the tail's number.
        if self.slot(position).number != self.tail && !self.follows_only_unreported(position) {
            return None;
        }
        let slot = self.slot(position);
        // Read again, so that no register keeps it across the call above.
        let number = slot.number;
        let ended = RetiredWr { id: slot.id, summary: slot.summary, buffer: slot.buffer.take() };
        (self.tail, self.limit) = (number + 1, number + 1 + self.room);
        self.progress.retire_until(number + 1);
        Some(ended)
    }

    /// Whether a WR is outstanding at `position`, and no outstanding WR before it is reported.
    #[cold]
    #[inline(never)]
    fn follows_only_unreported(&self, position: u32) -> bool {
        let (slots, index) = (&*self.slots, (position & self.mask) as usize);
        let earlier = slots[index].number.wrapping_sub(self.tail);
        if earlier >= self.outstanding() {
            return false;
        }
        let first = index.wrapping_sub(earlier as usize) & self.mask as usize;
        if slots[first].number != self.tail {
            return self.walks_clear(position);
        }
        // Each earlier WR has taken one position, so none of the slots between is stale.
        let any_is_reported = |run: &[Slot]| {
            WrSummary(run.iter().fold(0, |all, slot| all | slot.summary.0)).is_reported()
        };
        match first <= index {
            true => !any_is_reported(&slots[first..index]),
            false => !any_is_reported(&slots[first..]) && !any_is_reported(&slots[..index]),
        }
    }

    /// As [`follows_only_unreported`](Self::follows_only_unreported), for WRs that take several positions.
    #[inline(never)]
    fn walks_clear(&self, position: u32) -> bool {
        let (slots, tail) = (&*self.slots, self.tail);
        let (before, from) = slots.split_at((position & self.mask) as usize);
        // A WR can take several positions. The slots that it skips are stale, left from earlier
        // laps of the ring, and their numbers are out of this range.
        let earlier = tail..from[0].number;
        let decides = |slot: &&Slot| {
            slot.number == tail || slot.summary.is_reported() && earlier.contains(&slot.number)
        };
        let found = before.iter().rfind(decides).or_else(|| from.iter().rfind(decides));
        found.is_some_and(|slot| !slot.summary.is_reported())
    }

    /// The positions of the outstanding WRs, oldest first.
    pub fn positions(&self) -> Vec<u32> {
        if self.outstanding() == 0 {
            return Vec::new();
        }
        let number = |&position: &u32| self.slots[position as usize].number;
        let is_outstanding = |position: &u32| (self.tail..self.head).contains(&number(position));
        let mut positions: Vec<_> = (0..=self.mask).filter(is_outstanding).collect();
        positions.sort_by_key(number);
        positions
    }

    /// Retires every outstanding WR, oldest first. The device must have stopped using the queue.
    pub fn retire_all(&mut self) -> Vec<RetiredWr> {
        self.positions().into_iter().filter_map(|position| self.retire(position)).collect()
    }

    #[inline(always)]
    fn slot(&mut self, position: u32) -> &mut Slot {
        // SAFETY: there are `mask + 1` slots.
        unsafe { self.slots.get_unchecked_mut((position & self.mask) as usize) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::super::keepalive::DeferredFree;
    use super::*;
    use crate::provider::Queue;

    proptest! {
        /// Requests take one to four positions, as mlx5's do, and the device names any position.
        #[test]
        fn agrees_with_a_plain_queue(
            longest in prop::sample::select(&[1, 4][..]),
            steps in prop::collection::vec((0..3u8, 0..32u32, prop::bool::weighted(0.3)), 0..400),
        ) {
            const DEPTH: usize = 7;
            let mut table = WrTable::new(32, DeferredFree::default().add_queue(Queue::Send));
            prop_assert!(!table.fits(1));
            table.open(DEPTH as u32);
            let mut model = VecDeque::new();
            let mut next = u32::MAX - 40;
            for (id, (action, number, reported)) in (0u64..).zip(steps) {
                prop_assert_eq!(table.fits(1), model.len() < DEPTH);
                if action == 0 && table.fits(1) {
                    let summary = WrSummary::new(Operation::Write, 0, reported);
                    table.push(table.head(), next, id, summary, None);
                    model.push_back((next % 32, id, reported));
                    next = next.wrapping_add(1 + number % longest);
                    continue;
                }
                let aimed = model.get(number as usize % 4).filter(|_| action == 1);
                let position = aimed.map_or(number, |request| request.0);
                let found = model.iter().position(|request| request.0 == position);
                let due = found.filter(|&index| model.range(..index).all(|request| !request.2));
                let expected = due.and_then(|index| model.drain(..=index).next_back());
                let ended = table.retire(position).map(|ended| ended.id);
                prop_assert_eq!(ended, expected.map(|request| request.1));
            }
            let rest: Vec<_> = table.retire_all().iter().map(|ended| ended.id).collect();
            prop_assert_eq!(rest, model.iter().map(|request| request.1).collect::<Vec<_>>());
        }
    }
}
