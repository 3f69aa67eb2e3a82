//! The ways to open a connection.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::{ErrorExt, clock, error};

use super::Worker;
use crate::control::{Channel, dial};
use crate::session::Session;
use crate::transport::{LinkIx, pairing};
use crate::wire::Offer;
use crate::{Incoming, PeerId, PeerOptions, Result};

impl Worker {
    /// Connects to a [`Listener`](crate::Listener), at an address such as `server:7471`.
    #[doc(alias("ucp_ep_create", "rdma_connect"))]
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
        let deadline = self.reply_deadline();
        let socket @ (_, address) = dial(address, deadline)?;
        let (plane, secret) = (&self.engine.shared.control, options.secret.clone());
        let channel = Channel::client(plane, socket, secret, &self.sleep.inbox)?;
        self.handshake(&channel, lanes, options, deadline)
            .inspect_err(|error| channel.close(error.clone()))
            .map_err(|error| error.about(address))
    }

    /// Does the client's steps of the handshake, which are those that need the device.
    fn handshake(
        &mut self,
        channel: &Arc<Channel>,
        lanes: usize,
        options: &PeerOptions,
        deadline: Instant,
    ) -> Result<PeerId> {
        self.await_step(channel, deadline, |session| session.is_welcomed().then_some(()))?;
        self.establish(lanes, options, |worker, index, ours| {
            channel.with_session(|session| session.offer(ours.to_bytes()))?;
            let record = worker.await_step(channel, deadline, Session::take_record)?;
            let theirs = Offer::from_bytes(&record)?;
            worker.join_lanes(index, ours, &theirs, clock::until(deadline))?;
            channel.confirm(theirs.incarnation)?;
            worker.attach(index, channel, true);
            // Keys from an earlier connection may have been revoked since, and using such a key
            // would end this connection. So wait until the server has answered for each of them.
            worker.block(Some(deadline), |_| {
                (channel.keys_are_current() || channel.closed().is_some()).then_some(())
            });
            Ok(())
        })
    }

    /// Waits until `step` finds what the server was due to send, or the session closes without it.
    fn await_step<T>(
        &mut self,
        channel: &Channel,
        deadline: Instant,
        step: impl Fn(&mut Session) -> Option<T>,
    ) -> Result<T> {
        let look = |session: &mut Session| {
            step(session).map(Ok).or_else(|| session.closed().cloned().map(Err))
        };
        self.block(Some(deadline), |_| channel.with_session(look)).unwrap_or_else(|| {
            Err(error!(TimedOut, "it did not finish the handshake in time")
                .remedy("check that it is a Bellpull listener, and that it accepts its clients"))
        })
    }

    /// Accepts a client, without waiting for anything from it.
    #[doc(alias = "rdma_accept")]
    pub fn accept(&mut self, incoming: Incoming) -> Result<PeerId> {
        self.accept_with(incoming, &PeerOptions::default())
    }

    /// As [`accept`](Self::accept), with options. The secret is the listener's.
    pub fn accept_with(&mut self, mut incoming: Incoming, options: &PeerOptions) -> Result<PeerId> {
        if !Arc::ptr_eq(&incoming.engine.shared, &self.engine.shared) {
            return Err(error!(InvalidInput, "the client came to another engine's listener"));
        }
        incoming.accepted = true;
        let (client, channel) = (&incoming.client, &incoming.client.channel);
        let checked = options.check_secret(client.secret.as_ref());
        let accepted = checked.and_then(|()| self.count_lanes(options)).and_then(|_| {
            let lanes = pairing::lanes_to_offer(&client.offer, self.rails.len());
            self.establish(lanes, options, |worker, index, ours| {
                // The search for the client's MAC address gets only half the timeout, since other
                // clients wait meanwhile, each with a timeout of its own.
                worker.join_lanes(index, ours, &client.offer, worker.engine.timeout() / 2)?;
                // An endpoint that is packed after connecting also suits a first-release client.
                channel.accept(client.offer.incarnation, ours.to_bytes())?;
                worker.attach(index, channel, false);
                Ok(())
            })
        });
        accepted
            .inspect_err(|error| channel.refuse(error.clone()))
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
    #[doc(alias = "ucp_worker_get_address")]
    pub fn offer(&mut self, options: &PeerOptions) -> Result<(PeerId, Vec<u8>)> {
        options.check_secret(None)?;
        let mut record = Vec::new();
        let peer = self.establish(self.count_lanes(options)?, options, |worker, index, ours| {
            record = ours.to_bytes();
            worker.links[index].keep_offer(ours);
            Ok(())
        })?;
        Ok((peer, record))
    }

    /// Finishes a connection that [`offer`](Self::offer) started. The peer must do the same within
    /// the engine's timeout of the first operation.
    pub fn join(&mut self, peer: PeerId, record: &[u8]) -> Result<()> {
        let (index, theirs) = (self.links.find(peer)?, Offer::from_bytes(record)?);
        let Some(ours) = self.links[index].take_offer() else {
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
        if let Some(peer) = self.loopback.filter(|&peer| self.links.find(peer).is_ok()) {
            return Ok(peer);
        }
        let options = PeerOptions::default();
        let peer = self.establish(1, &options, |worker, index, ours| {
            worker.join_lanes(index, ours, ours, worker.engine.timeout())?;
            worker.links[index].is_loopback = true;
            worker.links[index].set_name("the loopback peer".into());
            Ok(())
        })?;
        Ok(*self.loopback.insert(peer))
    }

    /// Gives a joined link its control connection. A client's session `is_open` by now, and a
    /// server's opens when the client confirms.
    fn attach(&mut self, index: LinkIx, channel: &Arc<Channel>, is_open: bool) {
        let link = &mut self.links[index];
        link.attach(channel, is_open);
        crate::log!(DEBUG, peer = %channel.address, lanes = link.rdma.lanes().len(), "connected");
        channel.assign(&self.sleep.inbox, link.id());
    }
}
