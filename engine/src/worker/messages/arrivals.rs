//! A worker's messages, from their arrival until the application takes them.
//!
//! They wait in one line, in the order of their arrival. A peer has at most its window's worth in
//! it, so one that floods delays another by no more than that. A ring that is being polled has one
//! place in the line, and goes to the back each time that it comes up.

use std::collections::VecDeque;

use super::fetch::{Landing, Landings};
use super::inbound::Inbound;
use crate::messages::Spare;
use crate::transport::LinkIx;
use crate::verbs::Buffer;
use crate::worker::Links;
use crate::{MessageOptions, PeerId};

/// This many rings are polled for as long as the worker is awake. Others are given up once they are
/// found empty, so that the cost of a look does not grow with the number of peers.
const POLLED_RINGS: usize = 16;
/// A worker that always finds a message is driven after this many, for the sake of its other work.
const TAKES_PER_PROGRESS: u32 = 32;

pub(in crate::worker) struct Arrivals {
    line: VecDeque<Place>,
    /// How many of those are rings.
    rings: usize,
    /// The worker was armed while a ring had messages. Once they are taken, it may sleep with no other
    /// call, so such a ring must not be left polled.
    may_sleep: bool,
    /// How many more messages may be taken before the worker is driven.
    takes_left: u32,
    /// The sender of the latest message is owed a credit, unless an answer carries it.
    pub(super) creditor: Option<LinkIx>,
    pub(super) spare: Spare,
    pub(super) landings: Landings,
    /// Where a message is copied to from a ring. A [`Body`] borrows it.
    copy: Option<Box<[u8]>>,
    pub(super) options: MessageOptions,
    /// It is the messages' turn to give an event, and not that of the worker's other sources.
    has_turn: bool,
}

struct Place {
    peer: PeerId,
    /// `None` stands for the peer's ring.
    body: Option<Body>,
}

/// A message that has left the line.
pub(super) struct Taken {
    pub peer: PeerId,
    pub body: Body,
    pub after: Option<AfterTake>,
}

/// The taking of a message calls for more: a credit, a progress, or the news of a disconnection.
pub(super) struct AfterTake {
    pub owes_credit: bool,
}

/// The bytes of a message. Give it to [`Worker::recycle`](crate::Worker::recycle) once they have been read.
// The fields leave no padding, and are not narrower than the tag. The compiler would move odd bytes
// through the stack in pieces, and the CPU stalls on each load that spans two recent stores.
#[repr(u32)]
pub(crate) enum Body {
    /// The start of a receive, on the rail of this device.
    Short {
        len: u32,
        buffer: Buffer,
        device: usize,
    },
    /// The start of a copy from a ring.
    Copied {
        len: u32,
        copy: Box<[u8]>,
    },
    Long(Box<Landing>),
}

impl Body {
    #[inline(always)]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Short { len, buffer, .. } => &buffer[..*len as usize],
            Self::Copied { len, copy } => &copy[..*len as usize],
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
            takes_left: TAKES_PER_PROGRESS,
            creditor: None,
            spare: Spare::new(options.buffers),
            landings: Landings::new(options.longest as usize),
            copy: Some(vec![0; options.short as usize].into()),
            options: options.clone(),
            has_turn: false,
        }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        self.line.len()
    }

    #[inline(always)]
    pub(super) fn rings(&self) -> usize {
        self.rings
    }

    /// Whether so many messages have been taken that the worker must be driven.
    pub(super) fn needs_progress(&self) -> bool {
        self.takes_left == 0
    }

    pub(super) fn on_progress(&mut self) {
        self.takes_left = TAKES_PER_PROGRESS;
    }

    /// Whether a message goes before the worker's other events this time. They take turns.
    pub(super) fn take_turn(&mut self) -> bool {
        self.has_turn ^= true;
        self.has_turn
    }

    /// Takes back the memory of a [copied](Body::Copied) message.
    pub(super) fn keep_copy(&mut self, copy: Box<[u8]>) {
        self.copy = Some(copy);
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

    /// The peer's next message, if that is in its ring.
    #[inline(always)]
    fn copy_from_ring(&mut self, inbound: &mut Inbound) -> Option<Body> {
        let (len, ring) = (inbound.peek_ring()?, &inbound.ring.as_ref()?.reader);
        // It is gone only if a message was leaked.
        let anew = || vec![0; self.options.short as usize].into();
        let mut copy = self.copy.take().unwrap_or_else(anew);
        ring.read(inbound.window.taken(), &mut copy[..len]);
        inbound.window.on_arrival();
        Some(Body::Copied { len: len as u32, copy })
    }

    /// Takes the message at the front of the line, unless that is a long one or an empty ring.
    #[inline(always)]
    pub(super) fn pop_short(&mut self, links: &mut Links) -> Option<Taken> {
        if self.rings > 0
            && let Place { peer, body: None } = *self.line.front()?
        {
            let inbound = inbound(links, peer);
            let body = self.copy_from_ring(inbound)?;
            if self.line.len() > 1 {
                self.rotate();
            }
            return Some(Taken { peer, body, after: self.on_take(inbound, false) });
        }
        match self.line.pop_front()? {
            Place { peer, body: Some(Body::Short { len, buffer, device }) } => {
                let after = self.on_take(inbound(links, peer), true);
                Some(Taken { peer, body: Body::Short { len, buffer, device }, after })
            }
            other => {
                self.put_back(other);
                None
            }
        }
    }

    /// Takes its sender's next message, if a long one is at the front of the line.
    pub(super) fn pop_long(&mut self, links: &mut Links) -> Option<Taken> {
        let Place { peer, body: Some(Body::Long(ref landing)) } = *self.line.front()? else {
            return None;
        };
        let inbound = inbound(links, peer);
        // Its announcement may have overtaken messages in the ring.
        let body = match inbound.ring_precedes(landing.latest_number) {
            true => self.copy_from_ring(inbound)?,
            false => self.line.pop_front()?.body?,
        };
        let needs_receives = !inbound.is_polled;
        Some(Taken { peer, body, after: self.on_take(inbound, needs_receives) })
    }

    #[inline(never)]
    fn rotate(&mut self) {
        self.line.rotate_left(1);
    }

    #[cold]
    #[inline(never)]
    fn put_back(&mut self, place: Place) {
        self.line.push_front(place);
    }

    /// Frees the credit of a message that has been taken. A peer that uses its ring no longer
    /// `needs_receives`.
    #[inline(always)]
    fn on_take(&mut self, inbound: &mut Inbound, needs_receives: bool) -> Option<AfterTake> {
        self.takes_left -= 1;
        let needs_progress = self.takes_left == 0;
        inbound.window.on_take(&mut self.spare, needs_receives);
        let taken = inbound.window.taken();
        let owes_credit = inbound.ring.as_ref().is_some_and(|ring| ring.reader.on_take(taken))
            || needs_receives && inbound.window.needs_update();
        (owes_credit || needs_progress || inbound.owes_disconnection())
            .then_some(AfterTake { owes_credit })
    }

    /// Discards what a peer has in the line.
    pub(super) fn forget(&mut self, peer: PeerId, mut inbound: Inbound) {
        self.line.retain(|place| place.peer != peer);
        self.rings -= usize::from(inbound.is_polled);
        inbound.window.close(&mut self.spare);
    }

    /// Brings the place of the next message to the front of the line, and names its sender.
    #[inline(always)]
    pub(super) fn peek(
        &mut self,
        links: &mut Links,
        mut on_drained: impl FnMut(PeerId),
    ) -> Option<PeerId> {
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
                self.rotate();
            }
        }
        None
    }
}

#[inline(always)]
pub(super) fn inbound(links: &mut Links, peer: PeerId) -> &mut Inbound {
    let Some(exchange) = &mut links[LinkIx(peer.index() as u32)].messages else {
        unreachable!("a peer leaves the line before it is removed")
    };
    &mut exchange.inbound
}
