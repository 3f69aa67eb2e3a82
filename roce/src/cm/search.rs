//! The places where a request's listener may be, and which of them to ask next.

use std::net::{Ipv6Addr, SocketAddrV6};

use bellpull_hw_specs::roce::UDP_PORT;

use super::{Handle, Message};

/// The transaction ID of a request. An answer repeats it, and so tells [`place_of`] which place was
/// asked: the place's index is its upper half, and the connection's ID its lower.
pub(super) fn transaction_for(place: usize, handle: Handle) -> u64 {
    (place as u64) << 32 | u64::from(handle.0)
}

/// The index of the place that an answer is for.
pub(super) fn place_of(answer: &Message) -> usize {
    (answer.transaction >> 32) as usize
}

/// A request's way to its listener, until somebody answers.
///
/// Within a host, the kernel says at once that a port is closed, and never loses that word. So each
/// place is asked until it refuses, and an earlier one always wins. Across a network, a firewall may
/// swallow the request or the refusal. So the places take turns.
#[derive(Clone, Debug)]
pub struct Search {
    source: SocketAddrV6,
    places: Vec<Place>,
    current: usize,
    is_within_host: bool,
}

#[derive(Clone, Copy, Debug)]
struct Place {
    address: SocketAddrV6,
    has_refused: bool,
}

impl Search {
    /// Requests leave from `source`, where the network's refusals must come back to. Returns `None`
    /// if there are no places.
    pub fn new(
        source: SocketAddrV6,
        places: &[SocketAddrV6],
        is_within_host: bool,
    ) -> Option<Self> {
        let places: Vec<_> =
            places.iter().map(|&address| Place { address, has_refused: false }).collect();
        (!places.is_empty()).then_some(Self { source, places, current: 0, is_within_host })
    }

    pub(super) fn source(&self) -> SocketAddrV6 {
        self.source
    }

    /// The place to ask, and its index.
    pub(super) fn current(&self) -> (usize, SocketAddrV6) {
        (self.current, self.places[self.current].address)
    }

    /// The index of a place that has yet to refuse.
    pub(super) fn find(&self, address: SocketAddrV6) -> Option<usize> {
        let ends = |it: SocketAddrV6| (*it.ip(), it.port());
        self.places.iter().position(|it| !it.has_refused && ends(it.address) == ends(address))
    }

    /// Whether `sender` may answer for a place. Within a host, a device answers from its own
    /// address, whichever of the host's it was asked at.
    pub(super) fn admits(&self, index: usize, sender: &Ipv6Addr) -> bool {
        self.places.get(index).is_some_and(|place| {
            !place.has_refused
                && (place.address.ip() == sender
                    || self.is_within_host && sender.to_canonical().is_loopback())
        })
    }

    pub(super) fn address(&self, index: usize) -> SocketAddrV6 {
        self.places[index].address
    }

    /// Whether the place is RoCE's own port, where rxe and NICs listen.
    pub(super) fn is_well_known(&self, index: usize) -> bool {
        self.places[index].address.port() == UDP_PORT
    }

    /// The listener is at this place, so no other is asked.
    pub(super) fn settle_on(&mut self, index: usize) {
        self.current = index;
        for (other, place) in self.places.iter_mut().enumerate() {
            place.has_refused = other != index;
        }
    }

    /// Strikes a place out, and returns whether any is left.
    pub(super) fn strike(&mut self, index: usize) -> bool {
        self.places[index].has_refused = true;
        index != self.current || self.advance()
    }

    /// The current place has not answered in time.
    pub(super) fn on_silence(&mut self) {
        if !self.is_within_host {
            self.advance();
        }
    }

    fn advance(&mut self) -> bool {
        let count = self.places.len();
        let mut others = (1..=count).map(|step| (self.current + step) % count);
        let next = others.find(|&index| !self.places[index].has_refused);
        self.current = next.unwrap_or(self.current);
        next.is_some()
    }
}
