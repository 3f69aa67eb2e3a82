//! A best-fit allocator of offsets. It keeps nothing in the memory, which peers can write.

use std::collections::{BTreeMap, BTreeSet};

/// Allocations start at multiples of this, so no two share a cache line.
pub(super) const GRAIN: usize = 64;

/// The free ranges, of which no two touch.
pub(super) struct Heap {
    page: usize,
    by_offset: BTreeMap<usize, usize>,
    /// Each free range, as its length and offset.
    by_len: BTreeSet<(usize, usize)>,
    /// The ranges with a page or more after their first page boundary, as that length and their
    /// offset. Without this, finding room at a boundary would search all the ranges that narrowly
    /// lack it.
    by_aligned_len: BTreeSet<(usize, usize)>,
}

impl Heap {
    pub fn new(len: usize, page: usize) -> Self {
        let (by_offset, by_len, by_aligned_len) = Default::default();
        let mut heap = Self { page, by_offset, by_len, by_aligned_len };
        heap.insert(0, len);
        heap
    }

    pub fn longest(&self) -> usize {
        self.by_len.last().map_or(0, |&(len, _)| len)
    }

    /// Takes `len` bytes from the shortest range that has them. If `aligned`, they must be at least
    /// a page, and they start at a page boundary.
    pub fn take(&mut self, len: usize, aligned: bool) -> Option<usize> {
        let ranges = if aligned { &self.by_aligned_len } else { &self.by_len };
        let &(_, offset) = ranges.range((len, 0)..).next()?;
        let room = self.by_offset[&offset];
        let start = if aligned { offset.next_multiple_of(self.page) } else { offset };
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
            self.by_aligned_len.extend(self.aligned_entry(offset, len));
        }
    }

    fn remove(&mut self, offset: usize, len: usize) {
        self.by_offset.remove(&offset);
        self.by_len.remove(&(len, offset));
        if let Some(entry) = self.aligned_entry(offset, len) {
            self.by_aligned_len.remove(&entry);
        }
    }

    fn aligned_entry(&self, offset: usize, len: usize) -> Option<(usize, usize)> {
        let aligned_len = (offset + len).checked_sub(offset.next_multiple_of(self.page))?;
        (aligned_len >= self.page).then_some((aligned_len, offset))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    const LEN: usize = 256;
    const PAGE: usize = 16;

    proptest! {
        /// Against a map of the bytes in use.
        #[test]
        fn never_overlaps_never_refuses_what_fits_and_ends_whole(
            steps in prop::collection::vec((1..80usize, any::<Option<Index>>()), 0..100),
        ) {
            let (mut heap, mut used, mut live) = (Heap::new(LEN, PAGE), [false; LEN], Vec::new());
            for (len, free) in steps {
                let alignment = if len >= PAGE { PAGE } else { 1 };
                let is_free = |at: usize| used.get(at..at + len).is_some_and(|r| !r.contains(&true));
                match heap.take(len, len >= PAGE) {
                    Some(at) => {
                        prop_assert!(at % alignment == 0 && is_free(at));
                        used[at..at + len].fill(true);
                        live.push((at, len));
                    }
                    None => prop_assert!(!(0..LEN).step_by(alignment).any(is_free)),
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
