//! A listening TCP socket, and the clients that have connected to it and are not yet accepted.
//!
//! The engine's thread does the server's side of each handshake, so a slow client delays nobody.

use std::collections::VecDeque;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};

use bellpull_base::os::Notifier;
use bellpull_base::{ErrorExt, error};
use nix::sys::socket;

use super::flag::Watchers;
use super::{Channel, ControlPlane, Flag, Reactor, SpareDescriptor, Watched};
use crate::wire::{Frame, Offer};
use crate::{Error, Result, Secret, lock};

/// The most clients in mid-handshake. One more ousts the oldest.
const MAX_HANDSHAKES: usize = 256;
/// The most clients that wait to be accepted. One more is refused.
const MAX_PENDING: usize = 1024;

/// Takes connections from a listening socket, and starts a handshake on each.
pub(crate) struct Acceptor {
    socket: TcpListener,
    pub address: SocketAddr,
    spare: SpareDescriptor,
    plane: Arc<ControlPlane>,
    pub backlog: Arc<Backlog>,
}

/// The clients that have connected and are not yet accepted. Its descriptor is readable while one
/// may be pending.
pub(crate) struct Backlog {
    secret: Option<Secret>,
    /// The clients that have yet to make their offer, oldest first.
    handshakes: Mutex<VecDeque<Weak<Channel>>>,
    /// The clients that have made it. `None` once the acceptor is closed.
    pending: Mutex<Option<VecDeque<PendingClient>>>,
    notifier: Notifier,
    /// The workers that want an event for a pending client. It is locked after `pending`.
    watchers: Mutex<Watchers>,
}

/// A client that knows the secret, and has offered a well-formed connection record.
pub(crate) struct PendingClient {
    pub channel: Arc<Channel>,
    /// The listener's.
    pub secret: Option<Secret>,
    pub offer: Offer,
}

impl Acceptor {
    /// Binds a socket, and has the engine's thread serve it until it is [closed](Self::close).
    pub fn listen(
        plane: &Arc<ControlPlane>,
        address: impl ToSocketAddrs,
        secret: Option<Secret>,
    ) -> Result<Arc<Self>> {
        let bind = || {
            let socket = TcpListener::bind(address)?;
            socket.set_nonblocking(true)?;
            socket::listen(&socket, socket::Backlog::MAXCONN)?;
            std::io::Result::Ok((socket.local_addr()?, socket))
        };
        let (address, socket) = bind().map_err(|cause| Error::os("listen", cause))?;
        let backlog = Arc::new(Backlog {
            secret,
            handshakes: Mutex::default(),
            pending: Mutex::new(Some(VecDeque::new())),
            notifier: Notifier::new()?,
            watchers: Mutex::default(),
        });
        let spare = SpareDescriptor::new()?;
        let acceptor = Arc::new(Self { socket, address, spare, plane: plane.clone(), backlog });
        plane.reactor.watch(acceptor.clone())?;
        Ok(acceptor)
    }

    /// Refuses the pending clients, and frees the port.
    pub fn close(&self) {
        let pending = lock(&self.backlog.pending).take();
        lock(&self.backlog.watchers).set(false);
        for client in pending.into_iter().flatten() {
            client.channel.refuse(not_listening());
        }
        // Unlike a close, a shutdown frees the port at once, even if another thread or a forked
        // child still has the socket.
        socket::shutdown(self.socket.as_raw_fd(), socket::Shutdown::Both).ok();
        self.plane.reactor.forget(self.as_fd());
    }
}

impl Watched for Acceptor {
    fn ready(self: Arc<Self>, reactor: &Reactor) -> bool {
        if lock(&self.backlog.pending).is_none() {
            return false;
        }
        match self.spare.accept(|| self.socket.accept(), |(stream, _), why| refuse(stream, why)) {
            Ok(None) => {}
            Ok(Some(client @ (_, address))) => {
                match Channel::server(&self.plane, client, &self.backlog) {
                    Ok(channel) => self.backlog.add_handshake(&channel),
                    Err(error) => crate::log!(WARN, %address, %error, "dropping a client"),
                }
            }
            Err(error) => {
                crate::log!(WARN, %error, "cannot accept a connection");
                reactor.pause(self);
                return false;
            }
        }
        true
    }
}

impl Backlog {
    pub fn secret(&self) -> Option<&Secret> {
        self.secret.as_ref()
    }

    /// Takes the first pending client that has not given up.
    pub fn take(&self) -> Option<PendingClient> {
        let mut pending = lock(&self.pending);
        let pending = pending.as_mut()?;
        let client = std::iter::from_fn(|| pending.pop_front())
            .find(|client| client.channel.closed().is_none());
        if pending.is_empty() {
            self.notifier.clear();
        }
        // A worker that takes one client for each event needs another event for the next.
        lock(&self.watchers).set(!pending.is_empty());
        client
    }

    /// Has `flag` raised whenever a client comes, or is left when another is taken.
    pub fn add_watcher(&self, flag: &Arc<Flag>) {
        let pending = lock(&self.pending);
        lock(&self.watchers).add(flag);
        if pending.as_ref().is_some_and(|pending| !pending.is_empty()) {
            flag.raise();
        }
    }

    /// Makes a client pending, now that it has offered `record`.
    pub(super) fn admit(&self, channel: &Arc<Channel>, record: &[u8]) -> Result<()> {
        lock(&self.handshakes).retain(|other| other.as_ptr() != Arc::as_ptr(channel));
        let offer = Offer::from_bytes(record)?;
        let mut pending = lock(&self.pending);
        let pending = pending.as_mut().ok_or_else(not_listening)?;
        // A client that has given up holds a descriptor for as long as it is listed.
        pending.retain(|client| client.channel.closed().is_none());
        if pending.len() >= MAX_PENDING {
            return Err(error!(Exhausted, "{MAX_PENDING} clients already wait to be accepted"));
        }
        let secret = self.secret.clone();
        pending.push_back(PendingClient { channel: channel.clone(), secret, offer });
        self.notifier.notify();
        lock(&self.watchers).set(true);
        Ok(())
    }

    fn add_handshake(&self, channel: &Arc<Channel>) {
        let mut handshakes = lock(&self.handshakes);
        handshakes.retain(|channel| channel.strong_count() > 0);
        if handshakes.len() >= MAX_HANDSHAKES
            && let Some(oldest) = handshakes.pop_front().and_then(|oldest| oldest.upgrade())
        {
            oldest.refuse(error!(Exhausted, "{MAX_HANDSHAKES} later handshakes have begun"));
        }
        handshakes.push_back(Arc::downgrade(channel));
    }
}

fn not_listening() -> Error {
    error!(Unreachable, "the server has stopped listening")
}

/// Tells a client why it is refused before its handshake, and closes the connection.
fn refuse(mut stream: TcpStream, why: &Error) {
    let frame = Frame::refusal(why).encode();
    // A new socket has room for one frame. If the client cannot be told, it learns from the close.
    stream.set_nonblocking(true).and_then(|()| stream.write_all(&frame)).ok();
}

impl AsFd for Acceptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsFd for Backlog {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}
