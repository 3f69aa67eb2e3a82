//! Making a link's queue pairs, and connecting them to a peer's.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bellpull_providers::{error, world};

use super::lane::Lane;
use super::link::{FETCHED, Mailbox, State, Switch};
use super::{Link, Worker, pairing, wake};
use crate::memory::{Holder, register_strict_or_relaxed};
use crate::verbs::{Access, Connection, QpOptions, Region};
use crate::wire::{LaneOffer, MAX_LANES, Offer, Protocols};
use crate::{PeerId, PeerOptions, Result, lock};

impl Worker {
    pub(super) fn count_lanes(&self, options: &PeerOptions) -> Result<usize> {
        self.engine.shared.require_own()?;
        let lanes =
            (options.queue_pairs as usize * self.rails.len()).max(options.udp_source_ports.len());
        if options.queue_pairs == 0 || lanes > MAX_LANES {
            return Err(error!(
                InvalidInput,
                "{lanes} queue pairs to one peer; use 1 to {MAX_LANES}"
            ));
        }
        if !(4..=4096).contains(&options.depth) {
            return Err(error!(InvalidInput, "a depth of {}; use 4 to 4096", options.depth));
        }
        if let Some(most @ ..8) = options.max_request {
            return Err(error!(InvalidInput, "a max_request of {most} bytes; use at least 8"));
        }
        Ok(lanes)
    }

    /// Makes a link and gives its record to `connect`. If either fails, nothing is left.
    pub(super) fn establish(
        &mut self,
        lanes: usize,
        options: &PeerOptions,
        connect: impl FnOnce(&mut Self, usize, &Offer) -> Result<()>,
    ) -> Result<PeerId> {
        static CREATED: AtomicU32 = AtomicU32::new(1);
        if self.peer_count() >= self.max_peers {
            return Err(error!(Exhausted, "the worker has its {} peers", self.max_peers)
                .remedy("close some, or raise its max_peers"));
        }
        let index = self.vacant.pop().unwrap_or(self.links.len());
        if index == self.links.len() {
            self.links.push(Link::vacant());
            // So that a link's first operation need not allocate, to enter it in this list.
            self.active.reserve(self.links.len() - self.active.len());
        }
        let id = PeerId::new(CREATED.fetch_add(1, Ordering::Relaxed), index);
        let link = &mut self.links[index];
        (link.id, link.state, link.path) = (id, State::Offered, self.engine.shared.path);
        link.name = format!("peer {index}");
        match self
            .create_lanes(index, lanes, options)
            .and_then(|offer| connect(self, index, &offer))
        {
            Ok(()) => {
                self.wakes.owed.push(id);
                Ok(id)
            }
            Err(error) => self.abort(id).and(Err(error)),
        }
    }

    fn create_lanes(&mut self, index: usize, count: usize, options: &PeerOptions) -> Result<Offer> {
        let (shared, link) = (&self.engine.shared, &mut self.links[index]);
        let region = Region::new(FETCHED + 8 * options.depth as usize)?;
        let registrations = (shared.domains.iter().take(count))
            .map(|domain| {
                let register = |access| domain.register(&region, .., access);
                register_strict_or_relaxed(Access::READ | Access::WRITE, register)
            })
            .collect::<Result<_>>()?;
        let mailbox = link.mailbox.insert(Mailbox { region, registrations });
        let inbox = self.sleep.inbox.clone();
        let switch =
            Switch { breakers: Mutex::default(), thrown: false.into(), inbox, peer: link.id };
        let switch = link.switch.insert(Arc::new(switch));
        let token = shared.locks.enrol(Arc::downgrade(switch) as Weak<dyn Holder>);
        link.max_request = options.max_request.map_or(usize::MAX, |most| most as usize);

        let limits = shared.domains.iter().map(|domain| domain.device().capabilities().max_inline);
        link.inline = limits.fold(options.inline, u32::min) as usize;

        let mut lanes = Vec::new();
        for number in 0..count {
            let device = number % self.rails.len();
            let (rail, domain) = (&mut self.rails[device], &shared.domains[device]);
            let mut qp = QpOptions::default();
            qp.limits.send_depth = options.depth;
            qp.limits.receive_depth = if number == 0 { wake::CREDITS } else { 0 };
            qp.limits.inline = link.inline as u32;
            qp.path_settings = options.path_settings.or(domain.device().path_defaults());
            crate::retries::outlast(&mut qp.path_settings, shared.timeout, domain.device().kind());
            if let Some(&port) = options.udp_source_ports.iter().cycle().nth(number) {
                qp.path_settings.udp_source_port = Some(port);
            }
            rail.mend(|cq| self.sleep.heed(cq))?;
            let id = rail.cq.create_qp(domain, &qp)?;
            let strong_order = domain.device().capabilities().strong_order;
            link.lanes.push(Lane::new(id, device, options.depth, strong_order));
            rail.set_route(id, Some((index, number)));

            let qp = rail.cq.qp(id)?;
            lock(&switch.breakers).push(Box::new(qp.breaker()));
            link.max_request = link.max_request.min(qp.max_message() as usize);
            lanes.push(LaneOffer {
                device: device as u8,
                places_before_ack: domain.device().capabilities().places_before_ack,
                mailbox: mailbox.registrations[device].remote(),
                endpoint: qp.endpoint().clone(),
            });
        }
        Ok(Offer { incarnation: shared.incarnation, token, lanes, protocols: Protocols::OURS })
    }

    /// The record that a server sends in place of `ours`, having seen the client's. It differs
    /// only for a client of the first release, which pairs lanes by position.
    pub(super) fn answer(&mut self, index: usize, ours: &Offer, theirs: &Offer) -> Result<Offer> {
        let mut answer = ours.clone();
        let lanes = self.links[index].lanes.iter().zip(&mut answer.lanes);
        for ((lane, ours), theirs) in lanes.zip(&theirs.lanes) {
            ours.endpoint = self.rails[lane.rail].cq.qp(lane.qp)?.answer(&theirs.endpoint).clone();
        }
        Ok(answer)
    }

    /// Connects each lane to its partner in `theirs`, and destroys those that have none. The search
    /// for the peer's MAC addresses goes on for up to `timeout`.
    pub(super) fn join_lanes(
        &mut self,
        index: usize,
        ours: &Offer,
        theirs: &Offer,
        timeout: Duration,
    ) -> Result<()> {
        if let Some(error) = self.links[index].failure() {
            return Err(error.clone());
        }
        let protocol = ours.protocols.meet(theirs.protocols)?;
        let pairs = pairing::pair(ours, theirs, protocol);
        self.keep_lanes(index, &Vec::from_iter(pairs.iter().map(|&(ours, _)| ours)))?;

        let (link, deadline) = (&mut self.links[index], world::now() + timeout);
        for (lane, &(_, partner)) in link.lanes.iter_mut().zip(&pairs) {
            let (offer, mut qp) = (&theirs.lanes[partner], self.rails[lane.rail].cq.qp(lane.qp)?);
            let time_left = deadline.saturating_duration_since(world::now());
            lane.connection = Some(qp.connect_within(&offer.endpoint, time_left)?);
            (lane.remote_device, lane.mailbox) = (offer.device.into(), offer.mailbox);
            lane.acks_prove = offer.places_before_ack;
        }
        link.wakes.lane = pairs.iter().position(|&(ours, _)| ours == 0).unwrap_or(0);
        link.protocol = protocol;
        if let Some(Connection { remote, .. }) = link.lanes[0].connection {
            link.name = format!("the peer at {remote}");
        }
        (link.incarnation, link.lock_word) = (theirs.incarnation, u64::from(theirs.token) << 32);
        link.state = State::Open;
        link.set_gates();
        self.sleep.inbox.remind();
        Ok(())
    }

    /// Leaves the link with the lanes that have the indices `kept`, in that order.
    fn keep_lanes(&mut self, index: usize, kept: &[usize]) -> Result<()> {
        let link = &mut self.links[index];
        let order = Vec::from_iter(kept.iter().map(|&number| link.lanes[number].qp));
        for number in (0..link.lanes.len()).rev().filter(|number| !kept.contains(number)) {
            let Lane { rail, qp, .. } = link.lanes[number];
            link.switch.iter().for_each(|switch| drop(lock(&switch.breakers).remove(number)));
            self.rails[rail].cq.destroy_qp(qp)?;
            self.rails[rail].set_route(qp, None);
            link.lanes.remove(number);
        }
        link.lanes.sort_by_key(|lane| order.iter().position(|&qp| qp == lane.qp));
        for (number, lane) in link.lanes.iter().enumerate() {
            self.rails[lane.rail].set_route(lane.qp, Some((index, number)));
        }
        Ok(())
    }
}
