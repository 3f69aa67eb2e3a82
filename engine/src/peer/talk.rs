//! What goes over a peer's control connection: its greeting, keys by name, and small messages.

use std::net::SocketAddr;
use std::time::Duration;

use bellpull_base::error;

use super::Peer;
use crate::session::Session;
use crate::wire::Offer;
use crate::worker::{Link, Unpacking};
use crate::{RemoteKey, Request, Result};

impl Peer<'_> {
    /// The [greeting](crate::PeerOptions::greeting) that it gave when it connected or accepted. It is
    /// empty if it gave none, which holds for every peer of the first release.
    pub fn greeting(&self) -> &[u8] {
        &self.link.greeting
    }

    /// The greeting in a record from [`Worker::offer`](crate::Worker::offer). Reading it creates
    /// nothing on any device.
    pub fn greeting_in(record: &[u8]) -> Result<Vec<u8>> {
        Offer::from_bytes(record).map(|offer| offer.greeting)
    }

    /// Opens a key that this peer [packed](crate::Grant::pack), and maps its memory if it can.
    ///
    /// It asks the peer whether the key still stands, which takes a TCP round trip. So unpack a key
    /// once, and keep it.
    #[doc(alias = "ucp_ep_rkey_unpack")]
    pub fn unpack(&mut self, packed: &[u8]) -> Result<RemoteKey> {
        self.link.unpack(|link, limit| Unpacking::from_bytes(link, packed, limit))
    }

    /// Fetches and [unpacks](Self::unpack) the key that this peer has
    /// [published](crate::Grant::publish) as `name`.
    pub fn look_up(&mut self, name: &str) -> Result<RemoteKey> {
        self.link.unpack(|link, limit| Unpacking::by_name(link, name, limit))
    }

    /// As [`unpack`](Self::unpack), without the wait. The request ends within the engine's timeout,
    /// and dropping it calls it off.
    pub fn start_unpack(&mut self, packed: &[u8]) -> Result<Request<RemoteKey>> {
        self.link.start_unpacking(|link, limit| Unpacking::from_bytes(link, packed, limit))
    }

    /// As [`look_up`](Self::look_up), without the wait. The request ends within the engine's
    /// timeout, and dropping it calls it off.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let grant = engine.allocate(4096)?.grant(.., Access::READ)?;
    /// # ["index", "heap"].into_iter().try_for_each(|name| grant.publish(name))?;
    /// # let server = engine.listen("127.0.0.1:0")?.serve()?;
    /// # let mut worker = engine.worker()?;
    /// # let id = worker.connect(server.local_addr())?;
    /// let mut peer = worker.peer(id)?;
    /// let (index, heap) = (peer.start_look_up("index")?, peer.start_look_up("heap")?);
    /// let (index, heap) = (peer.wait(index)?, peer.wait(heap)?);
    /// # assert_eq!((index.len(), heap.len()), (4096, 4096));
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    pub fn start_look_up(&mut self, name: &str) -> Result<Request<RemoteKey>> {
        self.link.start_unpacking(|link, limit| Unpacking::by_name(link, name, limit))
    }

    /// Starts an errand that has a time limit of its own.
    #[cfg(feature = "tokio")]
    pub(crate) fn start_unpacking(
        &mut self,
        make: impl FnOnce(&Link) -> Result<Unpacking>,
    ) -> Result<Request<RemoteKey>> {
        self.link.start_unpacking(|link, _| make(link))
    }

    /// Sends a message of up to 16 KiB. It waits only while the peer has 64 that it has not taken.
    ///
    /// Messages travel by TCP, in order. They are not ordered with operations, so flush first.
    pub fn send_message(&mut self, message: &[u8]) -> Result<()> {
        let deadline = Some(self.link.reply_deadline());
        self.link.drive(deadline, |link| try_send(link, message)).unwrap_or_else(|| {
            Err(error!(QueueFull, "{self} had still not taken its messages at the deadline"))
        })
    }

    /// As [`send_message`](Self::send_message), or `None` if that would wait.
    pub(crate) fn try_send(&self, message: &[u8]) -> Option<Result<()>> {
        try_send(&self.link, message)
    }

    /// Takes the peer's next message, driving the worker for up to `timeout` until there is one.
    /// Those that came before the connection ended are given before its error.
    pub fn receive_message(&mut self, timeout: Duration) -> Result<Option<Vec<u8>>> {
        self.link.drive(self.link.deadline(Some(timeout)), |link| try_receive(link)).transpose()
    }

    /// As [`receive_message`](Self::receive_message), or `None` if that would wait.
    pub(crate) fn try_receive(&self) -> Option<Result<Vec<u8>>> {
        try_receive(&self.link)
    }

    /// The address at the other end of its control connection, if it has one.
    pub(crate) fn control_address(&self) -> Option<SocketAddr> {
        self.link.channel().map(|channel| channel.address)
    }
}

fn try_send(link: &Link, message: &[u8]) -> Option<Result<()>> {
    let send = || {
        Session::check_message(message)?;
        let channel = link.require_channel()?;
        let sent = link.is_ready()? && channel.with_session(|it| it.send_message(message))?;
        Ok(sent.then_some(()))
    };
    send().transpose()
}

fn try_receive(link: &Link) -> Option<Result<Vec<u8>>> {
    let receive = || match link.require_channel()?.with_session(Session::take_message) {
        Some(message) => Ok(Some(message)),
        None => link.is_ready().map(|_| None),
    };
    receive().transpose()
}
