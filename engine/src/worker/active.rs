//! Which links have work in flight, so that a worker's loop never visits an idle one.

use super::{Link, Links};
use crate::transport::LinkIx;

/// A link's own part of [`ActiveLinks`].
pub(super) struct Activity {
    /// Its place in the list of active links, or [`IDLE`].
    place: u32,
    /// It is in the list of those that need a flush.
    awaits_flush: bool,
}

const IDLE: u32 = u32::MAX;

impl Activity {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.place != IDLE
    }
}

impl Default for Activity {
    fn default() -> Self {
        Self { place: IDLE, awaits_flush: false }
    }
}

#[derive(Default)]
pub(super) struct ActiveLinks {
    /// The links with WRs that are not known to be placed.
    active: Vec<LinkIx>,
    /// The links with WRs that somebody waits for, and that no posted WR will flush. Their flushes
    /// are posted at the next progress, by when one may cover a whole batch.
    to_flush: Vec<LinkIx>,
}

impl ActiveLinks {
    /// Makes room for so many links, so that posting never allocates here.
    pub fn reserve(&mut self, links: usize) {
        for list in [&mut self.active, &mut self.to_flush] {
            list.reserve(links.saturating_sub(list.len()));
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    #[inline(always)]
    pub fn as_slice(&self) -> &[LinkIx] {
        &self.active
    }

    /// Call this after each post.
    #[inline(always)]
    pub fn activate(&mut self, link: &mut Link) {
        if !link.activity.is_active() {
            link.activity.place = self.active.len() as u32;
            link.set_busy(true);
            self.active.push(link.ix());
        }
    }

    /// Moves the last link of [`as_slice`](Self::as_slice) into the place of this one.
    #[inline]
    pub fn deactivate(&mut self, links: &mut Links, index: LinkIx) {
        let link = &mut links[index];
        let place = std::mem::replace(&mut link.activity.place, IDLE);
        if place == IDLE {
            return;
        }
        link.set_busy(false);
        link.watchdog.reset();
        self.active.swap_remove(place as usize);
        if let Some(&moved) = self.active.get(place as usize) {
            links[moved].activity.place = place;
        }
    }

    #[inline(always)]
    pub fn queue_flush(&mut self, link: &mut Link) {
        if !link.activity.awaits_flush {
            link.activity.awaits_flush = true;
            self.to_flush.push(link.ix());
        }
    }

    /// Asks for a flush of all that the link has posted.
    #[inline]
    pub fn request_flush(&mut self, link: &mut Link) {
        if link.rdma.want_all() {
            self.queue_flush(link);
        }
    }

    pub fn request_flush_of_all(&mut self, links: &mut Links) {
        for place in 0..self.active.len() {
            self.request_flush(&mut links[self.active[place]]);
        }
    }

    /// The links whose flushes are queued.
    #[inline(always)]
    pub fn to_flush(&self) -> &[LinkIx] {
        &self.to_flush
    }

    /// Moves the last link of [`to_flush`](Self::to_flush) into the `place` of this one.
    #[inline(always)]
    pub fn dequeue_flush(&mut self, link: &mut Link, place: usize) {
        link.activity.awaits_flush = false;
        self.to_flush.swap_remove(place);
    }

    /// Forgets a link that is about to be removed.
    pub fn forget(&mut self, links: &mut Links, index: LinkIx) {
        self.deactivate(links, index);
        if let Some(place) = self.to_flush.iter().position(|&other| other == index) {
            self.dequeue_flush(&mut links[index], place);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Path;

    fn sorted(list: &[LinkIx]) -> Vec<u32> {
        let mut numbers = Vec::from_iter(list.iter().map(|link| link.0));
        numbers.sort_unstable();
        numbers
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_lists_agree_with_plain_sets(steps in prop::collection::vec((0..4u8, 0..5u32), 0..80)) {
            let (mut links, mut lists) = (Links::new(5), ActiveLinks::default());
            while links.insert(Path::Auto).is_ok() {}
            let (mut active, mut to_flush) = (BTreeSet::new(), BTreeSet::new());
            for (step, number) in steps {
                let link = LinkIx(number);
                match step {
                    0 => (lists.activate(&mut links[link]), active.insert(number)),
                    1 => (lists.deactivate(&mut links, link), active.remove(&number)),
                    2 => (lists.queue_flush(&mut links[link]), to_flush.insert(number)),
                    _ => (lists.forget(&mut links, link), active.remove(&number) | to_flush.remove(&number)),
                };
                prop_assert_eq!(sorted(lists.as_slice()), Vec::from_iter(active.iter().copied()));
                prop_assert_eq!(sorted(lists.to_flush()), Vec::from_iter(to_flush.iter().copied()));
                prop_assert_eq!(links[link].activity.is_active(), active.contains(&number));
            }
        }
    }
}
