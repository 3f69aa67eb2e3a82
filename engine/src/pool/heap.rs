//! A best-fit allocator of offsets. It keeps nothing in the memory, which peers can write.

use std::collections::{BTreeMap, BTreeSet};

/// The free ranges, of which no two touch.
#[derive(Default)]
pub(super) struct Heap {
    by_offset: BTreeMap<usize, usize>,
    /// Each as its length and offset.
    by_len: BTreeSet<(usize, usize)>,
}

impl Heap {
    pub fn new(len: usize) -> Self {
        let mut heap = Self::default();
        heap.insert(0, len);
        heap
    }

    pub fn longest(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    /// Takes `len` bytes from the shortest range that has them at a multiple of `alignment`.
    pub fn take(&mut self, len: usize, alignment: usize) -> Option<usize> {
        let padding = |offset: usize| offset.next_multiple_of(alignment) - offset;
        let mut ranges = self.by_len.range((len, 0)..);
        let &(room, offset) = ranges.find(|&&(room, offset)| padding(offset) <= room - len)?;
        let start = offset + padding(offset);
        self.remove(offset, room);
        self.insert(offset, start - offset);
        self.insert(start + len, offset + room - (start + len));
        Some(start)
    }

    pub fn give_back(&mut self, mut offset: usize, mut len: usize) {
        if let Some(&after) = self.by_offset.get(&(offset + len)) {
            self.remove(offset + len, after);
            len += after;
        }
        if let Some((&start, &before)) = self.by_offset.range(..offset).next_back()
            && start + before == offset
        {
            self.remove(start, before);
            (offset, len) = (start, len + before);
        }
        self.insert(offset, len);
    }

    fn insert(&mut self, offset: usize, len: usize) {
        if len > 0 {
            self.by_offset.insert(offset, len);
            self.by_len.insert((len, offset));
        }
    }

    fn remove(&mut self, offset: usize, len: usize) {
        self.by_offset.remove(&offset);
        self.by_len.remove(&(len, offset));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const LEN: usize = 256;

    proptest! {
        /// Against a map of the bytes in use.
        #[test]
        fn never_overlaps_never_refuses_what_fits_and_ends_whole(
            steps in prop::collection::vec((1..80usize, 0..5u32, any::<Option<Index>>()), 0..100),
        ) {
            let (mut heap, mut used, mut live) = (Heap::new(LEN), [false; LEN], Vec::new());
            for (len, shift, free) in steps {
                let is_free = |at: usize| used.get(at..at + len).is_some_and(|r| !r.contains(&true));
                match heap.take(len, 1 << shift) {
                    Some(at) => {
                        prop_assert!(at % (1 << shift) == 0 && is_free(at));
                        used[at..at + len].fill(true);
                        live.push((at, len));
                    }
                    None => prop_assert!(!(0..LEN).step_by(1 << shift).any(is_free)),
                }
                if let Some(index) = free.filter(|_| !live.is_empty()) {
                    let (at, len) = live.swap_remove(index.index(live.len()));
                    used[at..at + len].fill(false);
                    heap.give_back(at, len);
                }
            }
            live.into_iter().for_each(|(at, len)| heap.give_back(at, len));
            prop_assert_eq!(heap.longest(), LEN);
        }
    }
}
