//! The events that wait for a worker's user.

use std::collections::{HashSet, VecDeque};

use crate::PeerId;

/// Something that [`Worker::next_event`](crate::Worker::next_event) reports. Its subject may have
/// been dealt with since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The request that was [started with this id](crate::Op::start_as) has ended.
    Ended(u64),
    /// The peer has messages to [receive](crate::Peer::receive_message). Take them all: this comes
    /// again only for later ones.
    Message(PeerId),
    /// The peer has failed or left. [`Peer::failure`](crate::Peer::failure) says why, and
    /// [`Worker::close`](crate::Worker::close) frees it.
    Disconnected(PeerId),
}

/// A queue that stays in proportion to the worker's peers and requests, even if nobody reads it.
#[derive(Default)]
pub(super) struct Events(VecDeque<Event>);

impl Events {
    pub fn push(&mut self, event: Event) {
        self.0.push_back(event);
    }

    pub fn pop(&mut self) -> Option<Event> {
        self.0.pop_front()
    }

    pub fn retract(&mut self, event: Event) {
        self.0.retain(|&other| other != event);
    }

    /// Whether most events must have lost their subject, of which the worker has `subjects`.
    pub fn is_overgrown(&self, subjects: usize) -> bool {
        self.0.len() > 4 * subjects + 64
    }

    /// Keeps the events of peers that still exist, and one event for each id in `requests`.
    #[cold]
    pub fn shed(&mut self, mut requests: HashSet<u64>, exists: impl Fn(PeerId) -> bool) {
        self.0.retain(|&event| match event {
            Event::Ended(id) => requests.remove(&id),
            Event::Message(peer) | Event::Disconnected(peer) => exists(peer),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shedding_keeps_what_still_has_a_subject_in_order() {
        let (mut events, [kept, gone]) = (Events::default(), [1, 2].map(|it| PeerId::new(it, 0)));
        events.push(Event::Message(gone));
        events.push(Event::Disconnected(kept));
        (0..100).for_each(|id| events.push(Event::Ended(id % 50)));
        assert!(events.is_overgrown(2));

        events.shed([7].into(), |peer| peer == kept);
        let left = Vec::from_iter(std::iter::from_fn(|| events.pop()));
        assert_eq!(left, [Event::Disconnected(kept), Event::Ended(7)]);
    }
}
