//! Finding the errands that a peer's news or the time concerns, with no look at the others.

use std::collections::BTreeSet;
use std::time::Instant;

use bellpull_base::clock;

use super::Errand;
use crate::PeerId;

/// The numbers of the running errands, by what they wait for.
#[derive(Default)]
pub(super) struct Agenda {
    by_peer: BTreeSet<(PeerId, u64)>,
    by_due: BTreeSet<(Instant, u64)>,
    /// The peers whose errands are to be advanced, although there may be no mail from them.
    stirred: BTreeSet<PeerId>,
}

impl Agenda {
    pub fn insert(&mut self, number: u64, errand: &dyn Errand) {
        self.by_peer.extend(errand.peer().map(|peer| (peer, number)));
        self.by_due.insert((errand.due(), number));
    }

    /// The errand must not have advanced since it was inserted.
    pub fn remove(&mut self, number: u64, errand: &dyn Errand) {
        if let Some(peer) = errand.peer() {
            self.by_peer.remove(&(peer, number));
        }
        self.by_due.remove(&(errand.due(), number));
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.by_due.first().map(|&(due, _)| due)
    }

    /// Tells whether the peer has any errands.
    pub fn stir(&mut self, peer: PeerId) -> bool {
        let has_errands = self.of(peer).next().is_some();
        self.stirred.extend(has_errands.then_some(peer));
        has_errands
    }

    /// The errands of `peers` and of those that were stirred, and the errands that are due.
    pub fn take_concerned(&mut self, peers: BTreeSet<PeerId>) -> impl Iterator<Item = u64> {
        let (stirred, agenda) = (std::mem::take(&mut self.stirred), &*self);
        let due = agenda.by_due.iter().take_while(|&&(due, _)| due <= clock::now());
        let of_peers = peers.into_iter().chain(stirred).flat_map(|peer| agenda.of(peer));
        of_peers.chain(due.map(|&(_, number)| number))
    }

    fn of(&self, peer: PeerId) -> impl Iterator<Item = u64> {
        self.by_peer.range((peer, 0)..=(peer, u64::MAX)).map(|&(_, number)| number)
    }
}
