//! The private record of a queue's outstanding requests.
//!
//! It lies outside DMA memory and is all that a completion is believed about: the device names a
//! position, and the id, the operation and the buffer come from here. Even the position is believed
//! only if it is that request's turn.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::keepalive::{Marks, Usage};
use super::{Buffer, Completion, Operation, QpId, Status};

/// Requests are numbered from 0, in 64 bits so that the numbers never wrap.
pub(super) struct Ledger {
    /// The number of the next request.
    head: u64,
    /// The number of the oldest outstanding request.
    tail: u64,
    /// How many may be outstanding, which is 0 while the queue takes none.
    room: u64,
    /// `tail + room`, so that a post checks the state and the space with one comparison.
    limit: u64,
    mask: u32,
    slots: Box<[Slot]>,
    pub marks: Arc<Marks>,
}

#[repr(C, align(32))]
struct Slot {
    number: u64,
    id: u64,
    /// `None` between requests, so that only a request with a buffer need write it.
    buffer: ManuallyDrop<Option<Buffer>>,
    summary: Summary,
}

/// What a completion repeats of its request. It is one word, and usually a constant that is small
/// enough to be stored by one instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Summary(u64);

impl Summary {
    /// `reported` tells whether the caller wants to hear of its success.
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

pub(super) struct Ended {
    pub id: u64,
    pub summary: Summary,
    pub buffer: Option<Buffer>,
}

impl Ended {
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

impl Ledger {
    /// A closed ledger. `positions` is rounded up to a power of two.
    pub fn new(positions: u32, marks: Arc<Marks>) -> Self {
        let positions = positions.next_power_of_two();
        let summary = Summary::new(Operation::Receive, 0, false);
        let unused = |_| Slot { number: u64::MAX, id: 0, buffer: ManuallyDrop::new(None), summary };
        let slots = (0..positions).map(unused).collect();
        Self { head: 0, tail: 0, room: 0, limit: 0, mask: positions - 1, slots, marks }
    }

    pub fn open(&mut self, depth: u32) {
        (self.room, self.limit) = (depth.into(), self.tail + u64::from(depth));
    }

    pub fn close(&mut self) {
        self.open(0);
    }

    #[inline(always)]
    pub fn outstanding(&self) -> u64 {
        self.head - self.tail
    }

    /// Whether `count` more requests fit.
    #[inline(always)]
    pub fn fits(&self, count: u64) -> bool {
        self.head + (count - 1) < self.limit
    }

    #[inline(always)]
    pub fn free(&self) -> u32 {
        self.limit.saturating_sub(self.head) as u32
    }

    /// The number of the next request.
    #[inline(always)]
    pub fn head(&self) -> u64 {
        self.head
    }

    /// How many requests have ended.
    pub fn retired(&self) -> u64 {
        self.tail
    }

    /// Whether any request came before the one at `position`.
    pub fn has_earlier(&self, position: u32) -> bool {
        self.slots[(position & self.mask) as usize].number > 0
    }

    /// Notes that the next request borrows memory.
    #[inline(always)]
    pub fn note_borrow(&self, usage: &Usage) {
        usage.note(self.marks.bit);
        self.marks.borrow_until(self.head + 1);
    }

    /// Enters the request that the provider wrote at `position`. Its `number` is the head, which
    /// the caller has at hand.
    #[inline(always)]
    pub fn push(
        &mut self,
        number: u64,
        position: u32,
        id: u64,
        summary: Summary,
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

    /// Ends the request at `position`, and with it all before. `None` if none is outstanding there,
    /// or if one before it is still owed a completion of its own.
    #[inline(always)]
    pub fn retire(&mut self, position: u32) -> Option<Ended> {
        // No slot has the tail's number while the queue is empty.
        let number = self.slot(position).number;
        if number != self.tail && !self.follows_only_unreported(position) {
            return None;
        }
        let slot = self.slot(position);
        let ended = Ended { id: slot.id, summary: slot.summary, buffer: slot.buffer.take() };
        (self.tail, self.limit) = (number + 1, number + 1 + self.room);
        self.marks.retire_until(number + 1);
        Some(ended)
    }

    /// Whether a request is outstanding at `position`, and nobody asked to hear of those before it.
    ///
    /// A count kept by each post would spare this walk, but would cost the posts more.
    #[cold]
    #[inline(never)]
    fn follows_only_unreported(&self, position: u32) -> bool {
        let (slots, tail) = (&*self.slots, self.tail);
        let (before, from) = slots.split_at((position & self.mask) as usize);
        if !(tail..self.head).contains(&from[0].number) {
            return false;
        }
        // Between the requests lie slots that earlier laps used, whose numbers are out of range.
        let earlier = tail..from[0].number;
        let decides = |slot: &&Slot| {
            slot.number == tail || slot.summary.is_reported() && earlier.contains(&slot.number)
        };
        let found = before.iter().rfind(decides).or_else(|| from.iter().rfind(decides));
        found.is_some_and(|slot| !slot.summary.is_reported())
    }

    /// Those of the outstanding requests, oldest first.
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

    /// Ends every outstanding request, oldest first. The device must have let go of the queue.
    pub fn retire_all(&mut self) -> Vec<Ended> {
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

    use super::super::keepalive::Keeper;
    use super::*;
    use crate::provider::Queue;

    proptest! {
        /// Requests take one to four positions, as mlx5's do, and the device names any position.
        #[test]
        fn agrees_with_a_plain_queue(
            steps in prop::collection::vec((0..3u8, 0..32u32, prop::bool::weighted(0.3)), 0..400),
        ) {
            const DEPTH: usize = 7;
            let mut ledger = Ledger::new(32, Keeper::default().add_queue(Queue::Send));
            prop_assert!(!ledger.fits(1));
            ledger.open(DEPTH as u32);
            let mut model = VecDeque::new();
            let mut next = u32::MAX - 40;
            for (id, (action, number, reported)) in (0u64..).zip(steps) {
                prop_assert_eq!(ledger.fits(1), model.len() < DEPTH);
                if action == 0 && ledger.fits(1) {
                    let summary = Summary::new(Operation::Write, 0, reported);
                    ledger.push(ledger.head(), next, id, summary, None);
                    model.push_back((next % 32, id, reported));
                    next = next.wrapping_add(1 + number % 4);
                    continue;
                }
                let aimed = model.get(number as usize % 4).filter(|_| action == 1);
                let position = aimed.map_or(number, |request| request.0);
                let found = model.iter().position(|request| request.0 == position);
                let due = found.filter(|&index| model.range(..index).all(|request| !request.2));
                let expected = due.and_then(|index| model.drain(..=index).next_back());
                let ended = ledger.retire(position).map(|ended| ended.id);
                prop_assert_eq!(ended, expected.map(|request| request.1));
            }
            let rest: Vec<_> = ledger.retire_all().iter().map(|ended| ended.id).collect();
            prop_assert_eq!(rest, model.iter().map(|request| request.1).collect::<Vec<_>>());
        }
    }
}
