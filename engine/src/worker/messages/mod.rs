//! Messages on the data path.
//!
//! | A message that is | goes | and is read |
//! |---|---|---|
//! | short | as a send, to the peer's shared receive queue | in the receive's buffer |
//! | short, on one host | through a ring in the peer's memory | from a copy |
//! | long | as an announcement, after which the peer reads it | in memory that was made for it |
//!
//! All three count in one sequence for each direction of a link, which is what keeps them in order.
//!
//! | Part | What it holds |
//! |---|---|
//! | [`Outbound`] | one link's credits, and its way into the peer's ring |
//! | [`Inbound`] | one link's window, its ring, and the long message that it is fetching |
//! | [`Arrivals`] | the worker's messages that wait to be taken |

mod arrivals;
mod fetch;
mod inbound;
mod outbound;
mod taking;

use bellpull_base::error;

pub(super) use self::arrivals::Arrivals;
pub(crate) use self::arrivals::Body;
use self::inbound::Inbound;
pub(crate) use self::outbound::{Long, Outbound};
use super::progress::BUDGET;
use super::{Link, Worker};
use crate::transport::{Arrival, LinkIx, RailIx};
use crate::verbs::Operation;
use crate::wire::{Announcement, Header, Kind, MessageOffer};
use crate::{Path, Result};

/// Both directions of a link's messages.
pub(super) struct Exchange {
    outbound: Outbound,
    inbound: Inbound,
    /// The sends with no bytes that are due, as a bit for each [`Kind`].
    owed: u8,
}

/// What may be owed. A limit goes with each, so a credit comes last.
const NOTICES: [Kind; 5] = [Kind::Bell, Kind::NoRing, Kind::Fetched, Kind::Declined, Kind::Credit];

impl Exchange {
    fn owe(&mut self, kind: Kind) {
        self.owed |= 1 << kind as u8;
    }

    /// The header for a send now. Report it to [`on_posted`](Self::on_posted) with no wait between.
    #[inline(always)]
    fn header(&self, kind: Kind) -> u32 {
        Header::new(kind, self.inbound.window.limit()).0
    }

    #[inline(always)]
    fn on_posted(&mut self, kind: Kind) {
        self.owed &= !(1 << Kind::Credit as u8);
        match kind {
            Kind::Credit => self.inbound.window.on_update_sent(),
            _ => self.inbound.window.on_announced(),
        }
    }

    pub fn is_fetching(&self) -> bool {
        self.inbound.fetch.is_some()
    }

    pub fn needs_chores(&self) -> bool {
        self.owed != 0 || self.is_fetching() || self.outbound.needs_chores()
    }
}

impl Link {
    /// A ring's bells could be lost in a failover.
    fn may_use_rings(&self) -> bool {
        self.path() != Path::Rdma && !self.has_failover()
    }

    /// Counts the arrival of a send, if it is a short message for which its peer had a credit. Tells
    /// whether it is.
    #[inline(always)]
    fn admits_short(&mut self, header: Header) -> bool {
        let Some(Exchange { outbound, inbound, .. }) = self.messages.as_deref_mut() else {
            return false;
        };
        let is_admitted = header.is(Kind::Short) && inbound.window.has_room();
        if is_admitted {
            outbound.on_header(header);
            inbound.window.on_arrival();
        }
        is_admitted
    }

    /// How many messages it has received, and how many its peer may send in all. That replaces whatever
    /// it has said or owed on queue pairs that are gone.
    pub(super) fn restate_window(&mut self) -> (u64, u64) {
        let Some(exchange) = &mut self.messages else { return (0, 0) };
        exchange.owed = 0;
        exchange.inbound.window.restate()
    }

    /// Takes what its peer has [restated](Self::restate_window).
    pub(super) fn resume_sending(&mut self, received: u64, limit: u64) -> Result<()> {
        self.messages.as_mut().map_or(Ok(()), |exchange| exchange.outbound.resume(received, limit))
    }

    /// Whether its peer lacks messages that were complete, and so cannot be sent again.
    pub(super) fn has_lost_messages(&self) -> bool {
        !self.has_jobs() && self.messages.as_ref().is_some_and(|it| it.outbound.is_behind())
    }

    /// The sending side of its messages, if both ends take any.
    #[inline(always)]
    pub(crate) fn outbound(&mut self) -> Result<&mut Outbound> {
        if !self.messages.as_ref().is_some_and(|it| it.outbound.is_accepted()) {
            self.is_ready()?;
            let name = self.name();
            return Err(error!(
                Unsupported,
                "messages to {name} need `WorkerOptions::messages` at both ends, and a release that \
                 has it"
            ));
        }
        Ok(&mut self.messages.as_mut().expect("it was just found").outbound)
    }
}

impl Worker {
    /// Prepares a new link to receive, if this worker takes messages. Returns what its peer must know.
    pub(super) fn offer_messages(&mut self, index: LinkIx) -> Result<Option<MessageOffer>> {
        let peers = self.peer_count() as u32;
        let Some(arrivals) = &mut self.arrivals else { return Ok(None) };
        (self.rails.iter_mut())
            .try_for_each(|rail| rail.reserve_receives(peers, &arrivals.options))?;
        let may_map = self.links[index].may_use_rings();
        let (inbound, offer) = Inbound::new(&self.engine, arrivals, may_map);
        let exchange = Exchange { outbound: Outbound::default(), inbound, owed: 0 };
        self.links[index].messages = Some(Box::new(exchange));
        Ok(Some(offer))
    }

    /// Prepares a link that has just been joined to send, as its peer's record says.
    pub(super) fn accept_messages(&mut self, index: LinkIx, theirs: Option<MessageOffer>) {
        let link = &mut self.links[index];
        let (owner, may_map) = (link.incarnation(), link.may_use_rings());
        let Some(exchange) = &mut link.messages else { return };
        let Some(theirs) = theirs else {
            exchange.inbound.ring = None;
            let close = |it: &mut Box<Arrivals>| exchange.inbound.window.close(&mut it.spare);
            return self.arrivals.iter_mut().for_each(close);
        };
        let mapper = may_map.then_some((&self.engine.shared.lease_client, &self.sleep.inbox));
        if !exchange.outbound.accept(owner, theirs, mapper) && theirs.ring != 0 {
            exchange.owe(Kind::NoRing);
        }
        self.add_chore(index);
    }

    /// Takes the completions that wait in a rail's CQ, if the worker takes messages. A burst of those
    /// costs less here than in a poll, and no device is driven. Tells whether there were any.
    #[inline(never)]
    pub(super) fn take_waiting(&mut self, rail_index: RailIx) -> bool {
        let (mut others, mut has_messages) = (0, false);
        // Short messages need no budget: their buffers are not posted again until they are taken.
        while others < BUDGET
            && let Self { links, rails, arrivals: Some(arrivals), .. } = self
        {
            let (rail, before) = (&mut rails[rail_index], arrivals.len());
            let other = loop {
                let mut done = match rail.cq.poll_receive() {
                    Ok(Some(done)) => done,
                    other => break other,
                };
                let header = Header(done.immediate.unwrap_or(0));
                if done.operation == Operation::Receive
                    && done.status.is_success()
                    && let Some((index, _)) = rail.route(done.queue_pair)
                    && let Some(link) = links.get_mut(index)
                    && let Some(buffer) = done.buffer.take_if(|_| link.admits_short(header))
                {
                    let body = Body::Short { len: done.len, buffer, device: rail_index.device() };
                    arrivals.push(link.id(), body);
                } else {
                    break Ok(Some(done));
                }
            };
            has_messages |= arrivals.len() > before;
            if matches!(other, Ok(None)) || !self.take_polled(rail_index, other) {
                break;
            }
            others += 1;
        }
        if others > 0 {
            self.after_completions(rail_index);
        }
        has_messages || others > 0
    }

    /// Takes a receive that has ended on a link's queue pair.
    #[inline(never)]
    pub(super) fn on_arrival(&mut self, index: LinkIx, rail: RailIx) {
        let Some(Arrival { buffer, len, immediate }) = self.rails[rail].arrival.take() else {
            return;
        };
        let (link, header) = (&mut self.links[index], Header(immediate));
        if let Some(arrivals) = &mut self.arrivals
            && link.admits_short(header)
        {
            return arrivals.push(link.id(), Body::Short { len, buffer, device: rail.device() });
        }
        let handled = self.on_notice(index, header, &buffer[..len as usize]);
        self.rails[rail].post_receive(buffer);
        if let Err(why) = handled {
            self.fail(index, why);
        }
    }

    /// Takes any send but a short message that had a credit.
    #[cold]
    fn on_notice(&mut self, index: LinkIx, header: Header, bytes: &[u8]) -> Result<()> {
        let link = &mut self.links[index];
        let (peer, is_alive) = (link.id(), link.failure().is_none());
        let (Some(exchange), Some(arrivals)) = (&mut link.messages, &mut self.arrivals) else {
            return Ok(());
        };
        exchange.outbound.on_header(header);
        match header.kind() {
            Some(Kind::Short) => return Err(error!(Malformed, "it sent a message with no credit")),
            Some(Kind::Long) if is_alive => {
                self.begin_fetch(index, Announcement::decode(bytes)?)?
            }
            Some(Kind::Fetched) => exchange.outbound.on_answer(Long::Fetched),
            Some(Kind::Declined) => exchange.outbound.on_answer(Long::Declined),
            Some(Kind::Bell) => {
                arrivals.poll_ring(peer, &mut exchange.inbound);
                self.lull.on_ring_polled();
            }
            Some(Kind::NoRing) => exchange.inbound.ring = None,
            Some(Kind::Long | Kind::Credit) | None => {}
        }
        Ok(())
    }

    /// Sends a notice now if there is room, and otherwise as a chore.
    #[cold]
    fn notify(&mut self, index: LinkIx, kind: Kind) {
        self.links[index].messages.iter_mut().for_each(|exchange| exchange.owe(kind));
        self.post_notices(index);
        if self.links[index].needs_chores() {
            self.add_chore(index);
        }
    }

    /// Has a notice sent by the next progress, unless another send makes it needless first.
    fn notify_later(&mut self, index: LinkIx, kind: Kind) {
        self.links[index].messages.iter_mut().for_each(|exchange| exchange.owe(kind));
        self.add_chore(index);
    }

    /// Posts the notices that are owed, while there is room. Tells whether it posted any.
    fn post_notices(&mut self, index: LinkIx) -> bool {
        let (link, mut has_posted) = (&mut self.links[index], false);
        for kind in NOTICES {
            let is_open = link.is_open();
            let Some(exchange) = link.messages.as_mut().filter(|_| is_open) else { break };
            if exchange.owed & 1 << kind as u8 == 0 {
                continue;
            }
            if !link.rdma.try_notice(&mut self.rails, exchange.header(kind)) {
                self.active.request_flush_of_all(&mut self.links);
                break;
            }
            exchange.owed &= !(1 << kind as u8);
            exchange.on_posted(kind);
            self.active.activate(link);
            has_posted = true;
        }
        has_posted
    }

    /// Does a link's chores that concern messages. Tells whether anything moved.
    pub(super) fn serve_messages(&mut self, index: LinkIx) -> bool {
        let Some(exchange) = &mut self.links[index].messages else { return false };
        if exchange.outbound.poll_ring(&self.engine.shared.imports) == Some(false) {
            exchange.owe(Kind::NoRing);
        }
        self.advance_fetch(index) | self.post_notices(index)
    }

    /// Asks for a wake from each peer whose ring is being polled, or is full.
    pub(super) fn arm_messages(&mut self) {
        let Some(arrivals) = &mut self.arrivals else { return };
        arrivals.stop_polling(&mut self.links);
        self.lull.end_pause();
        for &index in self.chores.links() {
            self.links[index].messages.iter().for_each(|it| it.outbound.ask_for_credit());
        }
    }

    /// Ends a failed link's part in messages. Tells whether it has some that wait to be taken, in which
    /// case its disconnection is announced after the last of them.
    pub(super) fn stop_messages(&mut self, index: LinkIx) -> bool {
        self.abandon_fetch(index);
        let link = &mut self.links[index];
        let peer = link.id();
        let (Some(exchange), Some(arrivals)) = (&mut link.messages, &mut self.arrivals) else {
            return false;
        };
        (exchange.outbound, exchange.owed) = (Outbound::default(), 0);
        // Its last bell may have been lost.
        arrivals.poll_ring(peer, &mut exchange.inbound);
        exchange.inbound.stop()
    }

    /// Forgets the long message that a link was fetching when it lost its queue pairs, and posts the
    /// receives that those had taken.
    pub(super) fn abandon_fetch(&mut self, index: LinkIx) {
        self.rails.iter_mut().for_each(|rail| rail.refill_receives());
        let link = &mut self.links[index];
        let peer = link.id();
        link.messages.iter_mut().for_each(|exchange| exchange.inbound.fetch = None);
        self.arrivals.iter_mut().for_each(|arrivals| arrivals.landings.leave_line(peer));
    }

    /// Discards the messages of a link that is about to be removed.
    pub(super) fn forget_messages(&mut self, index: LinkIx) {
        let link = &mut self.links[index];
        if let (Some(exchange), Some(arrivals)) = (link.messages.take(), &mut self.arrivals) {
            arrivals.forget(link.id(), exchange.inbound);
            self.rails.iter_mut().for_each(|rail| rail.refill_receives());
        }
    }
}
