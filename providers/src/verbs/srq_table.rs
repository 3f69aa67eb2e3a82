//! A shadow of a shared receive queue, outside DMA memory.
//!
//! Its receives end in any order, so unlike a [`WrTable`](super::wr_table::WrTable) it keeps a list
//! of the free positions. A position that is freed goes to the back of that list, and so a repeated
//! CQE finds it still empty for as long as possible.

use super::Buffer;

/// The outstanding receives of one shared queue, indexed by position.
pub(super) struct SrqTable {
    /// The ends of the list of free positions, which is never empty.
    first_free: u32,
    last_free: u32,
    /// How many more receives may be outstanding.
    room: u32,
    slots: Box<[Slot]>,
}

struct Slot {
    /// The caller's wr_id.
    id: u64,
    /// Present while a receive is outstanding here.
    buffer: Option<Buffer>,
    /// The position after this one in the list of free positions. It is always within the table.
    next_free: u32,
}

impl SrqTable {
    /// A table for `depth` receives, of which at most `positions - 1` can be had.
    pub fn new(positions: u32, depth: u32) -> Self {
        let last_free = positions.saturating_sub(1);
        let slot = |at: u32| Slot { id: 0, buffer: None, next_free: (at + 1).min(last_free) };
        let slots = (0..=last_free).map(slot).collect();
        Self { first_free: 0, last_free, room: depth.min(last_free), slots }
    }

    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.room
    }

    /// Records a receive, for which there must be room. Returns its position.
    #[inline(always)]
    pub fn push(&mut self, id: u64, buffer: Buffer) -> u32 {
        let position = self.first_free;
        // SAFETY: the list of free positions holds only indices of slots.
        let slot = unsafe { self.slots.get_unchecked_mut(position as usize) };
        (self.first_free, self.room, slot.id) = (slot.next_free, self.room - 1, id);
        // A free slot holds no buffer. Forgetting spares the post the test for one.
        std::mem::forget(slot.buffer.replace(buffer));
        position
    }

    /// Takes the wr_id and the buffer of the receive at `position`. Returns `None`, and changes
    /// nothing, if none is outstanding there.
    #[inline(always)]
    pub fn retire(&mut self, position: u32) -> Option<(u64, Buffer)> {
        let slot = self.slots.get_mut(position as usize)?;
        let ended = (slot.id, slot.buffer.take()?);
        // SAFETY: as in `push`.
        unsafe { self.slots.get_unchecked_mut(self.last_free as usize) }.next_free = position;
        (self.last_free, self.room) = (position, self.room + 1);
        Some(ended)
    }

    /// Every outstanding receive. The device must have stopped using the queue.
    pub fn into_outstanding(self) -> Vec<(u64, Buffer)> {
        self.slots.into_iter().filter_map(|slot| Some((slot.id, slot.buffer?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, VecDeque};

    use proptest::prelude::*;

    use super::super::DeviceOptions;
    use super::*;

    proptest! {
        /// `None` is a post, and `Some` a CQE for any position.
        #[test]
        fn agrees_with_a_map_and_a_queue_of_free_positions(
            (depth, spare) in (1..8u32, 1..4u32),
            steps in prop::collection::vec(prop::option::of(0..12u32), 0..300),
        ) {
            let device = crate::open_device(&DeviceOptions::named("soft"), Vec::new())?;
            let pool = device.create_pd()?.create_buffers(8, 8)?;
            let mut table = SrqTable::new(depth + spare, depth);
            let (mut free, mut posted) = (VecDeque::from_iter(0..depth + spare), BTreeMap::new());
            let name = |(id, buffer): (u64, Buffer)| (id, buffer.as_ptr());
            for (id, step) in (0u64..).zip(steps) {
                prop_assert_eq!(table.room(), depth - posted.len() as u32);
                if let Some(position) = step {
                    let expected = posted.remove(&position);
                    prop_assert_eq!(table.retire(position).map(name), expected);
                    free.extend(expected.map(|_| position));
                } else if table.room() > 0 {
                    let (buffer, position) = (pool.take().unwrap(), free.pop_front().unwrap());
                    posted.insert(position, (id, buffer.as_ptr()));
                    prop_assert_eq!(table.push(id, buffer), position);
                }
            }
            let rest = Vec::from_iter(table.into_outstanding().into_iter().map(name));
            prop_assert_eq!(rest, Vec::from_iter(posted.into_values()));
            prop_assert_eq!(pool.available(), 8);
        }
    }
}
