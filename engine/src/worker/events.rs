//! The events that wait for a worker's user.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::{Links, Slots};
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
    /// The word that is [watched with this id](crate::Worker::watch_word) has changed.
    WordChanged(u64),
    /// The listener that is [watched with this id](crate::Worker::watch_listener) has a client.
    /// Take it from [`Listener::next`](crate::Listener::next), with a timeout of 0. This comes again
    /// if that leaves others waiting, and for each later one.
    Incoming(u64),
    /// The [interrupter with this id](crate::Worker::interrupter) has been used.
    Interrupted(u64),
    /// The next message that [`Worker::receive`](crate::Worker::receive) gives is this peer's. It comes
    /// again for as long as there is any, and before the peer's [`Disconnected`](Self::Disconnected).
    Received(PeerId),
}

/// A queue that stays in proportion to the worker's peers and requests, even if nobody reads it:
/// when it grows, it sheds the events whose subjects have gone.
#[derive(Default)]
pub(super) struct Events {
    queue: VecDeque<Event>,
    /// How many of them are [`Event::Ended`].
    ended: usize,
    /// Scratch space for shedding.
    ids: FxHashSet<u64>,
}

impl Events {
    /// Adds an event about one of `links`.
    pub fn push(&mut self, event: Event, links: &Links) {
        if is_overgrown(self.queue.len() - self.ended, links.len()) {
            self.queue.retain(|&event| match event {
                Event::Message(peer) | Event::Disconnected(peer) => links.get(peer).is_some(),
                _ => true,
            });
        }
        self.queue.push_back(event);
    }

    /// Adds the end of the request with `id`, which has one of `slots`.
    #[inline(never)]
    pub fn push_ended(&mut self, id: u64, slots: &mut Slots) {
        if is_overgrown(self.ended, slots.len()) {
            self.ids.clear();
            self.ids.reserve(slots.len());
            self.ids.extend(slots.request_ids());
            self.queue.retain(|&event| match event {
                Event::Ended(id) if !self.ids.remove(&id) => {
                    self.ended -= 1;
                    false
                }
                _ => true,
            });
        }
        self.queue.push_back(Event::Ended(id));
        self.ended += 1;
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn pop(&mut self) -> Option<Event> {
        let event = self.queue.pop_front()?;
        self.ended -= usize::from(matches!(event, Event::Ended(_)));
        Some(event)
    }

    /// Takes out the ends of requests that `take` wants, newest first.
    #[cfg(feature = "tokio")]
    pub fn extract_ended(&mut self, mut take: impl FnMut(u64) -> bool) {
        let (mut unseen, mut place) = (self.ended, self.queue.len());
        while unseen > 0 {
            place -= 1;
            if let Event::Ended(id) = self.queue[place] {
                unseen -= 1;
                if take(id) {
                    self.queue.remove(place);
                    self.ended -= 1;
                }
            }
        }
    }

    /// Takes back the news that a peer has gone, since the user has closed it.
    pub fn retract_disconnected(&mut self, peer: PeerId) {
        self.queue.retain(|&event| event != Event::Disconnected(peer));
    }
}

/// Whether most of so many `events` must have lost their subject.
fn is_overgrown(events: usize, subjects: usize) -> bool {
    events > 4 * subjects + 64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unread_events_are_shed_unless_they_still_have_a_subject() {
        let (mut events, mut slots, mut links) =
            (Events::default(), Slots::default(), Links::new(1));
        let (request, link) = (slots.open(), links.insert(crate::Path::Auto, 0).unwrap());
        slots[request.slot()].set_id(7);
        let kept = [Event::Disconnected(links[link].id()), Event::Ended(7)];
        events.push(kept[0], &links);
        events.push_ended(7, &mut slots);
        for number in 8..10_000 {
            events.push(Event::Message(PeerId::new(number, 1)), &links);
            events.push_ended(number.into(), &mut slots);
            assert!(events.queue.len() < 200);
        }
        assert_eq!([events.pop(), events.pop()], kept.map(Some));
    }
}
