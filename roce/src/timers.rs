//! One deadline for each queue pair, with the earliest at hand.

use std::time::Instant;

/// A binary heap that knows where each slot's entry is. A deadline moves with every ACK, and
/// moving it in place leaves no stale entries to pile up.
#[derive(Debug, Default)]
pub struct Timers {
    heap: Vec<(Instant, usize)>,
    places: Vec<Option<usize>>,
}

impl Timers {
    /// Makes room for `slots` timers, so that setting one never allocates.
    pub fn grow(&mut self, slots: usize) {
        self.places.resize(slots.max(self.places.len()), None);
        self.heap.reserve(self.places.len() - self.heap.len());
    }

    /// The earliest deadline, and whose it is.
    #[inline]
    pub fn first(&self) -> Option<(Instant, usize)> {
        self.heap.first().copied()
    }

    #[inline]
    pub fn set(&mut self, slot: usize, deadline: Option<Instant>) {
        match (self.places[slot], deadline) {
            (None, None) => {}
            (None, Some(deadline)) => {
                self.heap.push((deadline, slot));
                self.sift(self.heap.len() - 1);
            }
            (Some(place), Some(deadline)) => {
                self.heap[place].0 = deadline;
                self.sift(place);
            }
            (Some(place), None) => {
                self.places[slot] = None;
                self.heap.swap_remove(place);
                if place < self.heap.len() {
                    self.sift(place);
                }
            }
        }
    }

    /// Moves the entry at `place` up or down to where it belongs.
    fn sift(&mut self, mut place: usize) {
        let entry = self.heap[place];
        loop {
            let parent = place.checked_sub(1).map(|above| above / 2);
            let children = 2 * place + 1..self.heap.len().min(2 * place + 3);
            let child = children.min_by_key(|&child| self.heap[child]);
            let up = parent.filter(|&parent| entry < self.heap[parent]);
            let Some(other) = up.or(child.filter(|&child| self.heap[child] < entry)) else { break };
            self.put(place, self.heap[other]);
            self.heap[other] = entry;
            place = other;
        }
        self.put(place, entry);
    }

    fn put(&mut self, place: usize, entry: (Instant, usize)) {
        self.heap[place] = entry;
        self.places[entry.1] = Some(place);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::{collection, option, proptest};

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_a_scan(changes in collection::vec((0..20usize, option::of(0..50u64)), 0..300)) {
            let start = Instant::now();
            let (mut timers, mut plain) = (Timers::default(), [None; 20]);
            timers.grow(plain.len());
            for (slot, seconds) in changes {
                plain[slot] = seconds.map(|seconds| start + Duration::from_secs(seconds));
                timers.set(slot, plain[slot]);
                let set = plain.iter().zip(0..).filter_map(|(when, slot)| Some(((*when)?, slot)));
                assert_eq!(timers.first(), set.min());
            }
        }
    }
}
