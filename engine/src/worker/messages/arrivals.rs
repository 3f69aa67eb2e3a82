//! A worker's messages, from their arrival until the application takes them.
//!
//! They wait in one line, in the order of their arrival. A peer has at most its window's worth in
//! it, so one that floods delays another by no more than that. A ring that is being polled has one
//! place in the line, and goes to the back each time that it comes up.

use std::collections::VecDeque;

use super::fetch::{Landing, Landings};
use super::inbound::Inbound;
use crate::messages::Spare;
use crate::transport::{LinkIx, RailIx};
use crate::verbs::Buffer;
use crate::wire::Kind;
use crate::worker::{Event, Links, Worker};
use crate::{MessageOptions, PeerId};

/// This many rings are polled for as long as the worker is awake. Others are given up once they are
/// found empty, so that the cost of a look does not grow with the number of peers.
const POLLED_RINGS: usize = 16;
/// A worker that always finds a message is driven after this many, for the sake of its other work.
const TAKES_PER_PROGRESS: u64 = 32;
/// How often a wait looks at the rings between two polls of the devices, which cost far more.
const SPINS: usize = 64;

pub(in crate::worker) struct Arrivals {
    line: VecDeque<Place>,
    /// How many of those are rings.
    rings: usize,
    taken: u64,
    pub(super) spare: Spare,
    pub(super) landings: Landings,
    /// Where a message is copied to from a ring.
    copy: Vec<u8>,
    pub(super) options: MessageOptions,
    /// It is the messages' turn to give an event, and not that of the worker's other sources.
    has_turn: bool,
}

struct Place {
    peer: PeerId,
    /// `None` stands for the peer's ring.
    body: Option<Body>,
}

/// The bytes of a message. Give it to [`Worker::recycle`] once they have been read.
pub(crate) enum Body {
    /// A receive of this rail's.
    Short(Buffer, RailIx),
    /// The first so many bytes are a copy from a ring.
    Copied(Vec<u8>, usize),
    Long(Box<Landing>),
}

impl Body {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Short(buffer, _) => buffer,
            Self::Copied(copy, len) => &copy[..*len],
            Self::Long(landing) => landing.bytes(),
        }
    }
}

impl Arrivals {
    pub fn new(options: &MessageOptions) -> Self {
        Self {
            line: VecDeque::with_capacity(options.buffers as usize),
            rings: 0,
            taken: 0,
            spare: Spare::new(options.buffers),
            landings: Landings::new(options.longest as usize),
            copy: vec![0; options.short as usize],
            options: options.clone(),
            has_turn: false,
        }
    }

    #[inline(always)]
    pub(super) fn push(&mut self, peer: PeerId, body: Body) {
        self.line.push_back(Place { peer, body: Some(body) });
    }

    /// Gives a peer's ring a place in the line, unless it has one.
    pub(super) fn poll_ring(&mut self, peer: PeerId, inbound: &mut Inbound) {
        if inbound.ring.is_some() && !std::mem::replace(&mut inbound.is_polled, true) {
            self.line.push_back(Place { peer, body: None });
            self.rings += 1;
        }
    }

    /// Takes the empty rings out of the line. Their writers will ring a bell.
    pub(super) fn stop_polling(&mut self, links: &mut Links) {
        if self.rings > 0 {
            let before = self.line.len();
            self.line.retain(|it| it.body.is_some() || !inbound(links, it.peer).try_stop_polling());
            self.rings -= before - self.line.len();
        }
    }

    /// Discards what a peer has in the line.
    pub(super) fn forget(&mut self, peer: PeerId, inbound: Inbound) {
        self.line.retain(|place| place.peer != peer);
        self.rings -= usize::from(inbound.is_polled);
        inbound.window.close(&mut self.spare);
    }

    /// Brings the next message to the front of the line, and names its sender.
    #[inline(always)]
    fn peek(&mut self, links: &mut Links, mut on_drained: impl FnMut(PeerId)) -> Option<PeerId> {
        for _ in 0..self.line.len() {
            let Place { peer, body } = self.line.front()?;
            let (peer, is_ring) = (*peer, body.is_none());
            if let Some(Body::Short(..)) = body {
                return Some(peer);
            }
            // A long message's announcement may have overtaken messages in the ring.
            let inbound = inbound(links, peer);
            if inbound.peek_ring().is_some() == is_ring {
                return Some(peer);
            }
            if inbound.take_disconnection() {
                on_drained(peer);
            }
            if is_ring && self.rings > POLLED_RINGS && inbound.try_stop_polling() {
                self.line.pop_front();
                self.rings -= 1;
            } else if !is_ring && !inbound.is_polled {
                // Only a faulty peer writes to its ring and rings no bell.
                return Some(peer);
            } else if !is_ring {
                self.defer_long_messages(peer);
            } else if self.line.len() > 1 {
                self.line.rotate_left(1);
            }
        }
        None
    }

    /// Sends a peer's long messages to the back of the line, all together so that they keep their order.
    #[cold]
    fn defer_long_messages(&mut self, peer: PeerId) {
        self.line.make_contiguous().sort_by_key(|it| it.peer == peer && it.body.is_some());
    }
}

#[inline(always)]
fn inbound(links: &mut Links, peer: PeerId) -> &mut Inbound {
    let exchange = links[LinkIx(peer.index() as u32)].messages.as_mut();
    &mut exchange.expect("a peer leaves the line before it is removed").inbound
}

impl Worker {
    /// The sender of the next message, if there is one.
    #[inline(always)]
    pub(crate) fn peek_message(&mut self) -> Option<PeerId> {
        let mut drained = Vec::new();
        let next = self.arrivals.as_mut()?.peek(&mut self.links, |peer| drained.push(peer));
        drained.into_iter().for_each(|peer| self.announce_disconnection(peer));
        next
    }

    /// As [`peek_message`](Self::peek_message), for a caller that waits. It lingers over the rings.
    pub(crate) fn await_message(&mut self) -> Option<PeerId> {
        let spins = SPINS.checked_div(self.arrivals.as_ref()?.rings).unwrap_or(0);
        (0..=spins).find_map(|_| self.peek_message())
    }

    /// Takes the message that was just [peeked](Self::peek_message) at, and gives its credit back.
    #[inline(always)]
    pub(crate) fn take_message(&mut self) -> Option<Body> {
        let arrivals = self.arrivals.as_mut()?;
        let Place { peer, body } = arrivals.line.pop_front()?;
        let inbound = inbound(&mut self.links, peer);
        let by_device = matches!(body, Some(Body::Short(..)));
        let body = match body {
            Some(body) => body,
            None => {
                arrivals.line.push_back(Place { peer, body: None });
                // The peer may have changed the cell since the peek.
                let (len, ring) = (inbound.peek_ring()?, &inbound.ring.as_ref()?.reader);
                let mut copy = std::mem::take(&mut arrivals.copy);
                copy.resize(arrivals.options.short as usize, 0);
                ring.read(inbound.window.taken(), &mut copy[..len]);
                inbound.window.on_arrival();
                Body::Copied(copy, len)
            }
        };
        let uses_ring = !by_device && inbound.is_polled;
        inbound.window.on_take(&mut arrivals.spare, !uses_ring);
        let taken = inbound.window.taken();
        let owes_credit = inbound.ring.as_ref().is_some_and(|ring| ring.reader.on_take(taken))
            | (!uses_ring && inbound.window.needs_update());
        arrivals.taken += 1;
        let needs_progress = arrivals.taken.is_multiple_of(TAKES_PER_PROGRESS);
        if inbound.take_disconnection() {
            self.announce_disconnection(peer);
        } else if owes_credit {
            self.notify(LinkIx(peer.index() as u32), Kind::Credit);
        }
        if needs_progress {
            self.progress();
        }
        Some(body)
    }

    /// Makes a message's memory ready for another.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, body: Body) {
        match (body, &mut self.arrivals) {
            (Body::Short(buffer, rail), _) => self.rails[rail].post_receive(buffer),
            (Body::Copied(copy, _), Some(arrivals)) => arrivals.copy = copy,
            (Body::Long(landing), Some(arrivals)) => {
                arrivals.landings.recycle(*landing);
                // A fetch may have waited for the room, and the caller may be about to sleep.
                if !self.chores.links().is_empty() {
                    self.sleep.inbox.wake();
                }
            }
            (_, None) => {}
        }
    }

    #[cold]
    fn announce_disconnection(&mut self, peer: PeerId) {
        self.events.push(Event::Disconnected(peer), &self.links);
        self.sleep.inbox.wake();
    }

    /// An event for the next message, or else one from `others`. The two take turns.
    pub(in crate::worker) fn poll_messages_and(
        &mut self,
        others: impl Fn(&mut Self) -> Option<Event>,
    ) -> Option<Event> {
        let Some(arrivals) = &mut self.arrivals else { return others(self) };
        let received = |worker: &mut Self| worker.peek_message().map(Event::Received);
        arrivals.has_turn ^= true;
        match arrivals.has_turn {
            true => received(self).or_else(|| others(self)),
            false => others(self).or_else(|| received(self)),
        }
    }

    #[inline(always)]
    pub(crate) fn takes_messages(&self) -> bool {
        self.arrivals.is_some()
    }
}
