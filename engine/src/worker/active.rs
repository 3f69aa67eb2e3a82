//! Which links have work in flight, so that a worker's loop never visits an idle one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::{Link, Links};
use crate::transport::LinkIx;

/// A link's own part of [`ActiveLinks`].
#[derive(Default)]
pub(super) struct Activity {
    state: State,
    /// It is in the chain of those that need a flush, and this link comes after it.
    awaits_flush: bool,
    next_to_flush: Option<LinkIx>,
    /// A copy of "is active" for the control thread, which makes a peer that says goodbye wait.
    is_busy: Arc<AtomicBool>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// It is idle, and not in [`ActiveLinks::listed`].
    #[default]
    Unlisted,
    /// It is idle, and stays in that list until the next prune.
    Listed,
    /// It has WRs in flight, and is in that list.
    Active,
}

impl Activity {
    /// Whether the link has WRs that are not known to be placed.
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.state == State::Active
    }

    /// From now on, shows in `is_busy` whether it is active.
    pub fn show_in(&mut self, is_busy: Arc<AtomicBool>) {
        is_busy.store(self.is_active(), Ordering::Relaxed);
        self.is_busy = is_busy;
    }
}

#[derive(Default)]
pub(super) struct ActiveLinks {
    /// How many links are active.
    count: usize,
    /// The active links, and some that have become idle since the list was last walked. A link that
    /// does one operation at a time thus need not enter and leave it for each.
    listed: Vec<LinkIx>,
    /// The first in a chain of links whose WRs somebody waits for. Their flushes are posted at the next
    /// progress, by when one may cover a whole batch.
    to_flush: Option<LinkIx>,
}

impl ActiveLinks {
    /// Makes room for so many links, so that posting never allocates here.
    pub fn reserve(&mut self, links: usize) {
        self.listed.reserve(links.saturating_sub(self.listed.len()));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The active links, and perhaps some idle ones. Only [`prune`](Self::prune) shortens it.
    #[inline(always)]
    pub fn listed(&self) -> &[LinkIx] {
        &self.listed
    }

    /// Leaves only the active links listed.
    pub fn prune(&mut self, links: &mut Links) {
        if self.listed.len() > self.count {
            self.listed.retain(|&link| {
                let activity = &mut links[link].activity;
                if activity.state == State::Listed {
                    activity.state = State::Unlisted;
                }
                activity.is_active()
            });
        }
    }

    /// Call this after each post.
    #[inline(always)]
    pub fn activate(&mut self, link: &mut Link) {
        match link.activity.state {
            State::Active => return,
            State::Listed => {}
            State::Unlisted => self.list(link),
        }
        link.activity.state = State::Active;
        link.activity.is_busy.store(true, Ordering::Relaxed);
        self.count += 1;
    }

    #[cold]
    #[inline(never)]
    fn list(&mut self, link: &Link) {
        self.listed.push(link.ix());
    }

    #[inline(always)]
    pub fn deactivate(&mut self, link: &mut Link) {
        if link.activity.is_active() {
            link.activity.state = State::Listed;
            link.activity.is_busy.store(false, Ordering::Relaxed);
            self.count -= 1;
        }
    }

    #[inline(always)]
    pub fn queue_flush(&mut self, link: &mut Link) {
        if !link.activity.awaits_flush {
            link.activity.awaits_flush = true;
            link.activity.next_to_flush = self.to_flush.replace(link.ix());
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
        self.prune(links);
        for place in 0..self.listed.len() {
            self.request_flush(&mut links[self.listed[place]]);
        }
    }

    #[inline(always)]
    pub fn has_flushes_queued(&self) -> bool {
        self.to_flush.is_some()
    }

    /// Empties the chain of queued flushes, and gives `visit` each link that was in it. A link for
    /// which that returns `false` is queued again.
    #[inline(always)]
    pub fn drain_flushes(&mut self, links: &mut Links, mut visit: impl FnMut(&mut Link) -> bool) {
        let mut next = self.to_flush.take();
        while let Some(index) = next {
            let link = &mut links[index];
            (next, link.activity.awaits_flush) = (link.activity.next_to_flush, false);
            if !visit(link) {
                self.queue_flush(link);
            }
        }
    }

    /// Forgets a link that is about to be removed.
    pub fn forget(&mut self, links: &mut Links, index: LinkIx) {
        self.deactivate(&mut links[index]);
        self.prune(links);
        if links[index].activity.awaits_flush {
            self.drain_flushes(links, |link| link.ix() == index);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;
    use crate::Path;

    fn sorted(list: &[LinkIx]) -> Vec<u32> {
        let mut numbers = Vec::from_iter(list.iter().map(|link| link.0));
        numbers.sort_unstable();
        numbers
    }

    proptest! {
        #[test]
        fn the_lists_agree_with_plain_sets(steps in prop::collection::vec((0..4u8, 0..5u32), 0..80)) {
            let (mut links, mut lists) = (Links::new(5), ActiveLinks::default());
            while links.insert(Path::Auto, 0).is_ok() {}
            let (mut active, mut to_flush) = (BTreeSet::new(), BTreeSet::new());
            for (step, number) in steps {
                let link = LinkIx(number);
                match step {
                    0 => (lists.activate(&mut links[link]), active.insert(number)),
                    1 => (lists.deactivate(&mut links[link]), active.remove(&number)),
                    2 => (lists.queue_flush(&mut links[link]), to_flush.insert(number)),
                    _ => (lists.forget(&mut links, link), active.remove(&number) | to_flush.remove(&number)),
                };
                prop_assert_eq!(lists.is_empty(), active.is_empty());
                if step > 1 {
                    lists.prune(&mut links);
                    prop_assert_eq!(sorted(lists.listed()), Vec::from_iter(active.iter().copied()));
                }
                let mut queued = Vec::new();
                lists.drain_flushes(&mut links, |link| {
                    queued.push(link.ix());
                    false
                });
                prop_assert_eq!(sorted(&queued), Vec::from_iter(to_flush.iter().copied()));
                prop_assert_eq!(links[link].activity.is_active(), active.contains(&number));
            }
        }
    }
}
