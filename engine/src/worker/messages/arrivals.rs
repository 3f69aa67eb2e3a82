//! A worker's messages, from their arrival until the application takes them.
//!
//! They wait in one line, in the order of their arrival. A peer has at most its window's worth in
//! it, so one that floods delays another by no more than that. A ring that is being polled has one
//! place in the line, and goes to the back each time that it comes up.

use std::collections::VecDeque;

use super::fetch::{Landing, Landings};
use super::inbound::Inbound;
use crate::messages::{MAX_WINDOW, Spare};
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
    /// The worker was armed while a ring had messages. Once they are taken, it may sleep with no other
    /// call, so such a ring must not be left polled.
    may_sleep: bool,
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
            may_sleep: false,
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
        self.may_sleep = self.rings > 0;
    }

    /// The peer's next message. It gives `None` only if the peer has erased that since the peek.
    #[inline(always)]
    fn copy_from_ring(&mut self, inbound: &mut Inbound) -> Option<Body> {
        let (len, ring) = (inbound.peek_ring()?, &inbound.ring.as_ref()?.reader);
        let mut copy = std::mem::take(&mut self.copy);
        copy.resize(self.options.short as usize, 0);
        ring.read(inbound.window.taken(), &mut copy[..len]);
        inbound.window.on_arrival();
        Some(Body::Copied(copy, len))
    }

    /// Discards what a peer has in the line.
    pub(super) fn forget(&mut self, peer: PeerId, mut inbound: Inbound) {
        self.line.retain(|place| place.peer != peer);
        self.rings -= usize::from(inbound.is_polled);
        inbound.window.close(&mut self.spare);
    }

    /// Brings the place of the next message to the front of the line, and names its sender.
    #[inline(always)]
    fn peek(&mut self, links: &mut Links, mut on_drained: impl FnMut(PeerId)) -> Option<PeerId> {
        for _ in 0..self.line.len() {
            let &Place { peer, ref body } = self.line.front()?;
            if body.is_some() {
                return Some(peer);
            }
            let inbound = inbound(links, peer);
            if inbound.peek_ring().is_some() {
                return Some(peer);
            }
            if inbound.take_disconnection() {
                on_drained(peer);
            }
            if (self.may_sleep || self.rings > POLLED_RINGS) && inbound.try_stop_polling() {
                self.line.pop_front();
                self.rings -= 1;
                self.may_sleep &= self.rings > 0;
            } else if self.line.len() > 1 {
                self.line.rotate_left(1);
            }
        }
        None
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
            // The announcement of a long message may have overtaken messages in the ring.
            Some(Body::Long(landing)) if inbound.ring_precedes(landing.latest_number) => {
                arrivals.line.push_front(Place { peer, body: Some(Body::Long(landing)) });
                arrivals.copy_from_ring(inbound)?
            }
            Some(body) => body,
            None => {
                arrivals.line.push_back(Place { peer, body: None });
                arrivals.copy_from_ring(inbound)?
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
            self.catch_up();
        }
        Some(body)
    }

    /// Brings what the devices have into the line. With no WR in flight, a progress takes only one.
    #[inline(never)]
    fn catch_up(&mut self) {
        (0..MAX_WINDOW).all(|_| self.progress());
    }

    /// Drives the worker until there is a message, or nothing more to do at once.
    #[inline(always)]
    pub(crate) fn poll_for_message(&mut self) -> Option<PeerId> {
        for _ in 0..MAX_WINDOW {
            let is_busy = self.progress();
            match self.peek_message() {
                None if is_busy => {}
                next => return next,
            }
        }
        None
    }

    /// Makes a message's memory ready for another.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, body: Body) {
        if self.engine.shared.is_inherited() {
            return std::mem::forget(body);
        }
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
