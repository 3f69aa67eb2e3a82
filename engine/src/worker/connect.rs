//! Opening and closing connections.

use std::net::ToSocketAddrs;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bellpull_providers::{error, world};

use super::lane::Lane;
use super::link::{FETCHED, Mailbox, State, Switch};
use super::offer::{LaneOffer, MAX_LANES};
use super::{Link, Offer, PeerId, Worker, wake};
use crate::control::{Channel, Frame, Nonces, Role, VERSIONS, dial};
use crate::memory::Holder;
use crate::verbs::{Access, Connection, QpOptions, Region};
use crate::{Incoming, PeerOptions, Result, lock};

/// The longest that a close waits for the peer's own operations to end.
const LINGER: Duration = Duration::from_millis(500);
/// The most bytes that the engine puts in a request itself.
pub(crate) const INLINE: usize = 64;

impl Worker {
    /// Connects to a [`Listener`](crate::Listener), at an address such as `server:7471`.
    pub fn connect(&mut self, address: impl ToSocketAddrs) -> Result<PeerId> {
        self.connect_with(address, &PeerOptions::default())
    }

    /// As [`connect`](Self::connect), with options.
    pub fn connect_with(
        &mut self,
        address: impl ToSocketAddrs,
        options: &PeerOptions,
    ) -> Result<PeerId> {
        let lanes = self.count_lanes(options)?;
        let deadline = self.patience();
        let (stream, address) = dial(address, deadline)?;
        let channel = Channel::dialed(&self.engine.shared, stream, address)?;
        channel.assign(&self.sleep.inbox, None);
        let greeted = self.greet(&channel, lanes, options, deadline);
        greeted
            .inspect_err(|error| channel.close(error.clone()))
            .map_err(|error| error.about(address))
    }

    fn greet(
        &mut self,
        channel: &Arc<Channel>,
        lanes: usize,
        options: &PeerOptions,
        deadline: Instant,
    ) -> Result<PeerId> {
        let (mut nonces, hello) = Nonces::hello()?;
        let secret = options.secret.as_ref();
        let Frame::Welcome { version, nonce, wants_secret, .. } =
            self.exchange(channel, &hello, deadline)?
        else {
            return Err(error!(Malformed, "it did not answer the greeting"));
        };
        if !VERSIONS.contains(&version) {
            return Err(error!(
                Unsupported,
                "it chose version {version} of the protocol, not one of {VERSIONS:?}"
            ));
        }
        if wants_secret != secret.is_some() {
            let problem = if wants_secret {
                "requires a secret"
            } else {
                "has no secret, so it cannot prove who it is"
            };
            return Err(error!(PermissionDenied, "it {problem}"));
        }
        nonces.server = nonce;
        self.establish(lanes, options, |worker, index, ours| {
            let offer = nonces.offer(Role::Client, secret, ours.to_bytes());
            let answer = worker.exchange(channel, &offer, deadline)?;
            let theirs = Offer::from_bytes(&nonces.open(Role::Server, secret, answer)?)?;
            worker.join_lanes(index, &theirs)?;
            worker.attach(index, channel, Role::Client, &Frame::Ready);
            Ok(())
        })
    }

    /// Sends a frame of the handshake, and waits for the next.
    fn exchange(&mut self, channel: &Channel, frame: &Frame, deadline: Instant) -> Result<Frame> {
        channel.send(&self.engine.shared, frame);
        let look = |_: &mut Self| {
            let closed = channel.closed();
            channel.take_reply().map(Ok).or(closed.map(Err))
        };
        self.block(Some(deadline), look).unwrap_or_else(|| {
            Err(error!(TimedOut, "it did not finish the handshake in time")
                .remedy("check that it is a Bellpull listener, and that it accepts its clients"))
        })
    }

    /// Accepts a client, without waiting for anything from it.
    pub fn accept(&mut self, incoming: Incoming) -> Result<PeerId> {
        self.accept_with(incoming, &PeerOptions::default())
    }

    /// As [`accept`](Self::accept), with options. The secret is the listener's.
    pub fn accept_with(&mut self, mut incoming: Incoming, options: &PeerOptions) -> Result<PeerId> {
        if !Arc::ptr_eq(&incoming.engine.shared, &self.engine.shared) {
            return Err(error!(InvalidInput, "the client came to another engine's listener"));
        }
        incoming.accepted = true;
        let (caller, channel) = (&incoming.caller, &incoming.caller.channel);
        let accepted = self.count_lanes(options).and_then(|_| {
            self.establish(caller.offer.lanes.len(), options, |worker, index, ours| {
                worker.join_lanes(index, &caller.offer)?;
                let answer =
                    caller.nonces.offer(Role::Server, caller.secret.as_ref(), ours.to_bytes());
                worker.attach(index, channel, Role::Server, &answer);
                Ok(())
            })
        });
        accepted
            .inspect_err(|error| channel.refuse(&self.engine.shared, error.clone()))
            .map_err(|error| error.about(channel.address))
    }

    /// Starts a connection that needs no TCP. Send the record to the peer by any means, and give
    /// the peer's own to [`join`](Self::join).
    ///
    /// Such a connection has no names or messages, and hears of no revocation. A peer that dies is
    /// noticed only by an operation that goes unanswered.
    pub fn offer(&mut self, options: &PeerOptions) -> Result<(PeerId, Vec<u8>)> {
        let mut record = Vec::new();
        let peer = self.establish(self.count_lanes(options)?, options, |_, _, ours| {
            record = ours.to_bytes();
            Ok(())
        })?;
        Ok((peer, record))
    }

    /// Finishes a connection that [`offer`](Self::offer) started. The peer must do the same before
    /// the first operation runs out of retries, which by default takes about 2 s.
    pub fn join(&mut self, peer: PeerId, record: &[u8]) -> Result<()> {
        let (index, theirs) = (self.find(peer)?, Offer::from_bytes(record)?);
        if !matches!(self.links[index].state, State::Offered) {
            return Err(error!(InvalidInput, "{peer:?} has been joined already"));
        }
        self.join_lanes(index, &theirs).inspect_err(|error| self.fail(index, error.clone()))
    }

    /// The peer that is this engine itself, which is connected when first asked for.
    ///
    /// The owner of some memory does its atomics through this, so that they are atomic against its
    /// peers' on any device.
    pub fn loopback(&mut self) -> Result<PeerId> {
        if let Some(peer) = self.loopback.filter(|&peer| self.find(peer).is_ok()) {
            return Ok(peer);
        }
        let options = PeerOptions::default();
        let peer =
            self.establish(1, &options, |worker, index, ours| worker.join_lanes(index, ours))?;
        self.links[peer.index()].name = "the loopback peer".into();
        Ok(*self.loopback.insert(peer))
    }

    pub(crate) fn is_loopback(&self, index: usize) -> bool {
        self.loopback == Some(self.links[index].id)
    }

    /// Flushes a peer, and then frees it, whether or not the flush succeeded. The peer is given a
    /// moment to finish its own operations.
    pub fn close(&mut self, peer: PeerId) -> Result<()> {
        let index = self.find(peer)?;
        let flushed = self.peer(peer)?.flush();
        if let Some(parted) = flushed.is_ok().then(|| self.say_goodbye(index)).flatten() {
            self.block(Some(self.limit(LINGER)), |_| parted().then_some(()));
        }
        self.abort(peer).and(flushed)
    }

    /// Gives the test of whether to wait no longer. The worker is woken when that comes true.
    pub(crate) fn say_goodbye(&mut self, index: usize) -> Option<impl Fn() -> bool + use<>> {
        let (channel, shared) = (self.links[index].channel.clone()?, &self.engine.shared);
        channel.say_goodbye(shared);
        let (end, inbox) = (world::now() + LINGER, Arc::downgrade(&self.sleep.inbox));
        shared
            .reactor
            .after(LINGER, move |_| inbox.upgrade().iter().for_each(|inbox| inbox.wake()));
        // If both close at once, neither has anything in flight.
        Some(move || channel.closed().is_some() || channel.is_departing() || world::now() >= end)
    }

    /// Frees a peer at once. Its operations in flight fail, and hand back their buffers.
    pub fn abort(&mut self, peer: PeerId) -> Result<()> {
        let index = self.find(peer)?;
        // The caller knows of this loss, so the next flush need not report it.
        self.end(index, error!(Closed, "the connection was closed at this end"), false);
        self.events.retain(|&event| event != super::Event::Disconnected(peer));
        self.wakes.owed.retain(|&other| other != peer);
        self.unproven.retain(|&other| other != index);
        self.links[index] = Link::vacant();
        self.vacant.push(index);
        Ok(())
    }

    fn count_lanes(&self, options: &PeerOptions) -> Result<usize> {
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
    fn establish(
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
        }
        let id = PeerId(u64::from(CREATED.fetch_add(1, Ordering::Relaxed)) << 32 | index as u64);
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
            .map(|domain| domain.register(&region, .., Access::READ | Access::WRITE))
            .collect::<Result<_>>()?;
        let mailbox = link.mailbox.insert(Mailbox { region, registrations });
        let inbox = self.sleep.inbox.clone();
        let switch =
            Switch { breakers: Mutex::default(), thrown: false.into(), inbox, peer: link.id };
        let switch = link.switch.insert(Arc::new(switch));
        let token = shared.locks.enrol(Arc::downgrade(switch) as Weak<dyn Holder>);
        link.max_request = options.max_request.map_or(usize::MAX, |most| most as usize);

        let mut lanes = Vec::new();
        for number in 0..count {
            let device = number % self.rails.len();
            let (rail, domain) = (&mut self.rails[device], &shared.domains[device]);
            let mut qp = QpOptions::default();
            qp.limits.send_depth = options.depth;
            qp.limits.receive_depth = if number == 0 { wake::CREDITS } else { 0 };
            qp.limits.inline = INLINE as u32;
            qp.path = options.settings.or(domain.device().path_defaults());
            qp.path.ack_timeout = qp.path.ack_timeout.or(shared.patient_ack_timeout());
            if let Some(&port) = options.udp_source_ports.iter().cycle().nth(number) {
                qp.path.udp_source_port = Some(port);
            }
            rail.mend(|cq| self.sleep.heed(cq))?;
            let id = rail.cq.create_qp(domain, &qp)?;
            link.lanes.push(Lane::new(id, device, options.depth));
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
        Ok(Offer { incarnation: shared.incarnation, token, lanes })
    }

    /// Connects as many lanes as both ends have, and destroys the rest.
    fn join_lanes(&mut self, index: usize, theirs: &Offer) -> Result<()> {
        let link = &mut self.links[index];
        if let Some(error) = link.failure() {
            return Err(error.clone());
        }
        while let Some(spare) = link.lanes.get(theirs.lanes.len()..).and_then(<[Lane]>::last) {
            link.switch.iter().for_each(|switch| drop(lock(&switch.breakers).pop()));
            self.rails[spare.rail].cq.destroy_qp(spare.qp)?;
            link.lanes.pop();
        }
        for (lane, offer) in link.lanes.iter_mut().zip(&theirs.lanes) {
            lane.connection = Some(self.rails[lane.rail].cq.qp(lane.qp)?.connect(&offer.endpoint)?);
            (lane.remote_device, lane.mailbox) = (offer.device.into(), offer.mailbox);
            lane.acks_prove = offer.places_before_ack;
        }
        if let Some(Connection { remote, .. }) = link.lanes[0].connection {
            link.name = format!("the peer at {remote}");
        }
        (link.incarnation, link.lock_word) = (theirs.incarnation, u64::from(theirs.token) << 32);
        link.state = State::Open;
        link.set_gates();
        self.sleep.inbox.remind();
        Ok(())
    }

    /// Gives a joined link its control connection, and ends this side of the handshake.
    fn attach(&mut self, index: usize, channel: &Arc<Channel>, role: Role, last: &Frame) {
        let link = &mut self.links[index];
        (link.name, link.channel) = (format!("peer {}", channel.address), Some(channel.clone()));
        if matches!(role, Role::Server) {
            link.state = State::Answered;
            link.set_gates();
        }
        tracing::debug!(peer = %channel.address, lanes = link.lanes.len(), "connected");
        channel.finish_handshake(&self.engine.shared, role, link.incarnation, last);
        channel.assign(&self.sleep.inbox, Some(link.id));
    }
}
