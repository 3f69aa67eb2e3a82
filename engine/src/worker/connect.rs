//! The ways to open a connection.

use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::{ErrorExt, clock, error};

use super::Worker;
use super::errand::{Connecting, Found};
use crate::control::{Channel, Dial, ReplyTo, Resolution};
use crate::transport::{LinkIx, pairing};
use crate::wire::Offer;
use crate::{Incoming, PeerId, PeerOptions, Request, Result};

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
        let (lanes, deadline) = (self.prepare(options)?, self.reply_deadline());
        let dial = self.dial(Resolution::now(address), deadline, (&self.sleep.inbox).into());
        let connected = self.run_errand(Connecting::new(dial, lanes, options).blocking());
        connected.map(Found::into_peer).inspect_err(|_| self.sweep())
    }

    /// As [`connect_with`](Self::connect_with), without the wait. A host's name is resolved on
    /// another thread.
    ///
    /// The request ends within the engine's timeout. Dropping it, before or after its end, frees the
    /// peer. The peer's first events may come before the request has been waited for.
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, Event, PeerOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let server = engine.listen("127.0.0.1:0")?.serve()?;
    /// # let mut worker = engine.worker()?;
    /// let request = worker.start_connect(server.local_addr(), &PeerOptions::default())?;
    /// worker.announce(&request, 7)?;
    /// assert_eq!(worker.next_event(engine.timeout()), Some(Event::Ended(7)));
    /// let id = worker.wait(request)?;
    /// # worker.close(id)?;
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    pub fn start_connect(
        &mut self,
        address: impl ToString,
        options: &PeerOptions,
    ) -> Result<Request<PeerId>> {
        self.start_errand(|worker, deadline, reply_to| {
            let lanes = worker.prepare(options)?;
            let name = worker.errands.resolver.start(address.to_string(), reply_to.clone())?;
            Ok(Connecting::new(worker.dial(name, deadline, reply_to.clone()), lanes, options))
        })
    }

    /// Makes ready for a new link with `options`, and gives its number of lanes.
    fn prepare(&mut self, options: &PeerOptions) -> Result<usize> {
        let lanes = self.count_lanes(options)?;
        options.check_greeting()?;
        if self.links.is_full() {
            // A connect that has just been dropped may still have a link.
            self.clear_up_errands();
        }
        self.sweep();
        Ok(lanes)
    }

    fn dial(&self, name: Arc<Resolution>, deadline: Instant, reply_to: ReplyTo) -> Dial {
        Dial::new(name, deadline, &self.engine.shared.reactor, reply_to)
    }

    /// Accepts a client, without waiting for anything from it.
    ///
    /// On RoCE the kernel may have to look for the client's MAC address, which blocks for up to half
    /// the engine's timeout. [`within`](Self::within) cuts that to one try, of up to a second.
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
        let accepted = checked.and_then(|()| self.prepare(options)).and_then(|_| {
            let lanes = pairing::lanes_to_offer(&client.offer, self.rails.len());
            self.establish(lanes, options, |worker, index, ours| {
                // The search for the client's MAC address gets only half the timeout, since other
                // clients wait meanwhile, each with a timeout of its own.
                let search = clock::until(worker.deadline_in(worker.engine.timeout() / 2));
                worker.join_lanes(index, ours, &client.offer, search)?;
                // An endpoint that is packed after connecting also suits a first-release client.
                channel.accept(client.offer.incarnation, ours.greet(options))?;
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
    /// dies is noticed only by an operation that goes unanswered. To vet a peer before making an
    /// offer to it, see [`Peer::greeting_in`](crate::Peer::greeting_in).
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
        let lanes = self.prepare(options)?;
        let peer = self.establish(lanes, options, |worker, index, ours| {
            record = ours.greet(options);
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
        self.sweep();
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
    pub(super) fn attach(&mut self, index: LinkIx, channel: &Arc<Channel>, is_open: bool) {
        let link = &mut self.links[index];
        link.attach(channel, is_open);
        crate::log!(DEBUG, peer = %channel.address, lanes = link.rdma.lanes().len(), "connected");
        channel.assign(&self.sleep.inbox, link.id());
    }
}
