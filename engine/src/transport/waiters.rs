//! The slots that wait for a lane's WRs to be placed.

use super::SlotId;

/// A queue in the order of the WRs' numbers.
///
/// It is usually drained, and then starts again at the front. So a `Vec` with a cursor does the work
/// of a `VecDeque`, in half the instructions.
#[derive(Default)]
pub(super) struct Waiters {
    /// The low half of each WR's number, and the slot.
    list: Vec<(u32, SlotId)>,
    /// Those before this index have been taken.
    next: usize,
}

impl Waiters {
    /// `number` must be at least that of the last push.
    #[inline(always)]
    pub fn push(&mut self, number: u64, slot: SlotId) {
        let number = number as u32;
        if self.list.len() == self.list.capacity() {
            return self.make_room_and_push(number, slot);
        }
        self.list.push((number, slot));
    }

    #[cold]
    #[inline(never)]
    fn make_room_and_push(&mut self, number: u32, slot: SlotId) {
        // Moving the rest to the front pays only if that frees half of the list.
        if self.next >= self.list.len() / 2 {
            self.list.drain(..std::mem::take(&mut self.next));
        }
        self.list.push((number, slot));
    }

    /// Gives `visit` each slot that waits for no WR after `placed`, and forgets it.
    #[inline(always)]
    pub fn take_until(&mut self, placed: u64, mut visit: impl FnMut(SlotId)) {
        let mut next = self.next;
        while let Some(&(number, slot)) = self.list.get(next) {
            if number.wrapping_sub(placed as u32).cast_signed() > 0 {
                self.next = next;
                return;
            }
            next += 1;
            visit(slot);
        }
        self.list.clear();
        self.next = 0;
    }

    pub fn into_slots(self) -> impl Iterator<Item = SlotId> {
        self.list.into_iter().skip(self.next).map(|(_, slot)| slot)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_a_plain_queue_in_bounded_memory(
            steps in prop::collection::vec((any::<bool>(), 0..3u64), 0..300),
        ) {
            let (mut waiters, mut plain) = (Waiters::default(), VecDeque::new());
            let start = u64::from(u32::MAX) - 50;
            let (mut posted, mut placed, mut longest) = (start, start, 0);
            for (slot, (pushes, step)) in (0..).map(SlotId).zip(steps) {
                if pushes {
                    posted += step;
                    waiters.push(posted, slot);
                    plain.push_back((posted, slot));
                } else {
                    placed = posted.min(placed + step);
                    let mut taken = Vec::new();
                    waiters.take_until(placed, |slot| taken.push(slot));
                    let due = plain.iter().take_while(|it| it.0 <= placed).count();
                    prop_assert_eq!(taken, Vec::from_iter(plain.drain(..due).map(|it| it.1)));
                }
                longest = longest.max(plain.len());
                prop_assert!(waiters.list.capacity() <= 4 * longest);
            }
            prop_assert!(waiters.into_slots().eq(plain.into_iter().map(|it| it.1)));
        }
    }
}
