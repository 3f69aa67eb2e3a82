//! The ways to open a connection.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Instant;

use bellpull_providers::{error, world};

use super::link::State;
use super::{Worker, pairing};
use crate::control::{Channel, Nonces, Role, dial};
use crate::wire::{Frame, Offer, Protocols};
use crate::{Incoming, PeerId, PeerOptions, Result};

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
        let Frame::Welcome { version, features, nonce, wants_secret } =
            self.exchange(channel, &hello, deadline)?
        else {
            return Err(error!(Malformed, "it did not answer the greeting"));
        };
        Protocols::OURS.meet(Protocols { oldest: version, newest: version, features })?;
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
            worker.join_lanes(
                index,
                ours,
                &theirs,
                deadline.saturating_duration_since(world::now()),
            )?;
            worker.attach(index, channel, Role::Client, &Frame::Ready);
            // A key that was revoked while there was no connection would cost this one.
            worker.block(Some(deadline), |_| {
                (channel.keys_are_current() || channel.closed().is_some()).then_some(())
            });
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
        let checked = options.check_secret(caller.secret.as_ref());
        let accepted = checked.and_then(|()| self.count_lanes(options)).and_then(|_| {
            let lanes = pairing::lanes_to_offer(&caller.offer, self.rails.len());
            self.establish(lanes, options, |worker, index, ours| {
                let ours = &worker.answer(index, ours, &caller.offer)?;
                // Other clients wait meanwhile, each with a timeout of its own.
                worker.join_lanes(index, ours, &caller.offer, worker.engine.timeout() / 2)?;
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
    /// Such a connection has no secret, names or messages, and carries no revocation. A peer that
    /// dies is noticed only by an operation that goes unanswered.
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, PeerOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// let (mut here, mut there) = (engine.worker()?, engine.worker()?);
    /// let (ours, our_record) = here.offer(&PeerOptions::default())?;
    /// let (theirs, their_record) = there.offer(&PeerOptions::default())?;
    /// here.join(ours, &their_record)?;
    /// there.join(theirs, &our_record)?;
    /// assert!(here.peer(ours)?.failure().is_none());
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    pub fn offer(&mut self, options: &PeerOptions) -> Result<(PeerId, Vec<u8>)> {
        options.check_secret(None)?;
        let mut record = Vec::new();
        let peer = self.establish(self.count_lanes(options)?, options, |worker, index, ours| {
            record = ours.to_bytes();
            worker.links[index].offer = Some(Box::new(ours.clone()));
            Ok(())
        })?;
        Ok((peer, record))
    }

    /// Finishes a connection that [`offer`](Self::offer) started. The peer must do the same within
    /// the engine's timeout of the first operation.
    pub fn join(&mut self, peer: PeerId, record: &[u8]) -> Result<()> {
        let (index, theirs) = (self.find(peer)?, Offer::from_bytes(record)?);
        let link = &mut self.links[index];
        let Some(ours) = link.offer.take().filter(|_| matches!(link.state, State::Offered)) else {
            return Err(error!(InvalidInput, "{peer:?} has been joined already"));
        };
        self.join_lanes(index, &ours, &theirs, self.engine.timeout())
            .inspect_err(|error| self.fail(index, error.clone()))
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
        let peer = self.establish(1, &options, |worker, index, ours| {
            worker.join_lanes(index, ours, ours, worker.engine.timeout())
        })?;
        self.links[peer.index()].name = "the loopback peer".into();
        Ok(*self.loopback.insert(peer))
    }

    pub(crate) fn is_loopback(&self, index: usize) -> bool {
        self.loopback == Some(self.links[index].id)
    }

    /// Gives a joined link its control connection, and ends this side of the handshake.
    fn attach(&mut self, index: usize, channel: &Arc<Channel>, role: Role, last: &Frame) {
        let link = &mut self.links[index];
        (link.name, link.channel) = (format!("peer {}", channel.address), Some(channel.clone()));
        if matches!(role, Role::Server) {
            link.state = State::Answered;
            link.set_gates();
        }
        crate::log!(DEBUG, peer = %channel.address, lanes = link.lanes.len(), "connected");
        channel.finish_handshake(&self.engine.shared, role, link.incarnation, last);
        channel.assign(&self.sleep.inbox, Some(link.id));
    }
}
