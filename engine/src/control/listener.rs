//! Listening for peers. The engine's thread does each handshake, so a slow client delays nobody.

use std::collections::VecDeque;
use std::fmt;
use std::io::Write;
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use bellpull_providers::error;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::socket::{self, Backlog};

use super::{Bell, Channel, Nonces, SpareDescriptor, Watched};
use crate::engine::{FOR_EVER, Shared};
use crate::wire::{Frame, Offer};
use crate::{Engine, Error, ListenOptions, Result, Secret, lock};

/// The most clients in mid-handshake. One more ousts the oldest.
const MAX_GREETING: usize = 256;
/// The most clients that wait to be accepted. One more is refused.
const MAX_WAITING: usize = 1024;

/// A TCP socket on which peers connect.
///
/// Its descriptor is readable while a client may be waiting. Dropping it refuses those that wait,
/// and leaves accepted peers alone.
#[must_use = "dropping a listener closes it"]
pub struct Listener {
    door: Arc<Door>,
    address: SocketAddr,
    pub(crate) engine: Engine,
}

struct Door {
    socket: TcpListener,
    spare: SpareDescriptor,
    porch: Arc<Porch>,
}

/// The clients that have connected and are not yet accepted.
pub(super) struct Porch {
    pub secret: Option<Secret>,
    greeting: Mutex<VecDeque<Weak<Channel>>>,
    /// `None` once the listener is gone.
    waiting: Mutex<Option<VecDeque<Caller>>>,
    bell: Bell,
}

/// A client that has made its offer.
pub(crate) struct Caller {
    pub channel: Arc<Channel>,
    pub nonces: Nonces,
    pub secret: Option<Secret>,
    pub offer: Offer,
}

/// A client that waits for [`Worker::accept`](crate::Worker::accept). It can be sent to the
/// thread of any of the engine's workers. Dropping it refuses the client.
#[must_use = "dropping it refuses the client"]
pub struct Incoming {
    pub(crate) caller: Caller,
    pub(crate) engine: Engine,
    pub(crate) accepted: bool,
}

impl Engine {
    /// Listens on `address`, such as `127.0.0.1:7471`. Port 0 picks a free one.
    ///
    /// Whoever can reach the address can connect, and use every key that is published. See
    /// [`ListenOptions::secret`].
    pub fn listen(&self, address: impl ToSocketAddrs) -> Result<Listener> {
        self.listen_with(address, &ListenOptions::default())
    }

    /// As [`listen`](Self::listen), with options.
    pub fn listen_with(
        &self,
        address: impl ToSocketAddrs,
        options: &ListenOptions,
    ) -> Result<Listener> {
        self.shared.require_own()?;
        let bind = || {
            let socket = TcpListener::bind(address)?;
            socket.set_nonblocking(true)?;
            socket::listen(&socket, Backlog::MAXCONN)?;
            std::io::Result::Ok((socket.local_addr()?, socket))
        };
        let (address, socket) = bind().map_err(|cause| Error::os("listen", cause))?;
        let porch = Arc::new(Porch {
            secret: options.secret.clone(),
            greeting: Mutex::default(),
            waiting: Mutex::new(Some(VecDeque::new())),
            bell: Bell::new()?,
        });
        let door = Arc::new(Door { socket, spare: SpareDescriptor::new()?, porch });
        self.shared.reactor.watch(door.clone())?;
        Ok(Listener { door, address, engine: self.clone() })
    }
}

impl Listener {
    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    pub(crate) fn secret(&self) -> Option<&Secret> {
        self.door.porch.secret.as_ref()
    }

    /// Takes the next client, sleeping for up to `timeout` until there is one.
    pub fn next(&self, timeout: Duration) -> Result<Option<Incoming>> {
        self.engine.shared.require_own()?;
        let deadline = Instant::now() + timeout.min(FOR_EVER);
        loop {
            if let Some(caller) = self.door.porch.take() {
                return Ok(Some(Incoming { caller, engine: self.engine.clone(), accepted: false }));
            }
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                return Ok(None);
            };
            // Whatever ends the sleep, the loop looks again.
            ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(left.into()), None)
                .ok();
        }
    }
}

impl Incoming {
    /// The address of the client's TCP socket.
    pub fn peer_addr(&self) -> SocketAddr {
        self.caller.channel.address
    }
}

impl Porch {
    /// Moves a client that has passed the handshake to those that wait.
    pub fn admit(&self, channel: &Arc<Channel>, nonces: Nonces, record: &[u8]) -> Result<()> {
        lock(&self.greeting).retain(|other| other.as_ptr() != Arc::as_ptr(channel));
        let offer = Offer::from_bytes(record)?;
        let mut waiting = lock(&self.waiting);
        let waiting = waiting.as_mut().ok_or_else(not_listening)?;
        // Those that have given up still hold a descriptor.
        waiting.retain(|caller| caller.channel.closed().is_none());
        if waiting.len() >= MAX_WAITING {
            return Err(error!(Exhausted, "{MAX_WAITING} clients already wait to be accepted"));
        }
        let secret = self.secret.clone();
        waiting.push_back(Caller { channel: channel.clone(), nonces, secret, offer });
        self.bell.ring();
        Ok(())
    }

    /// The first client that has not given up.
    fn take(&self) -> Option<Caller> {
        let mut waiting = lock(&self.waiting);
        let waiting = waiting.as_mut()?;
        let caller = std::iter::from_fn(|| waiting.pop_front())
            .find(|caller| caller.channel.closed().is_none());
        if waiting.is_empty() {
            self.bell.silence();
        }
        caller
    }

    fn greet(&self, shared: &Shared, channel: &Arc<Channel>) {
        let mut greeting = lock(&self.greeting);
        greeting.retain(|channel| channel.strong_count() > 0);
        if greeting.len() >= MAX_GREETING
            && let Some(oldest) = greeting.pop_front().and_then(|oldest| oldest.upgrade())
        {
            oldest.refuse(shared, error!(Exhausted, "{MAX_GREETING} later handshakes have begun"));
        }
        greeting.push_back(Arc::downgrade(channel));
    }
}

fn not_listening() -> Error {
    error!(Unreachable, "the server has stopped listening")
}

/// Tells a client why it is refused before its handshake, and closes the connection.
fn refuse(mut stream: TcpStream, why: &Error) {
    let frame = Frame::Refusal { kind: why.kind(), reason: why.to_string() }.encode();
    // A new socket has room for one frame. If the client cannot be told, it learns from the close.
    stream.set_nonblocking(true).and_then(|()| stream.write_all(&frame)).ok();
}

impl Watched for Door {
    fn ready(self: Arc<Self>, shared: &Shared) -> bool {
        if lock(&self.porch.waiting).is_none() {
            return false;
        }
        match self.spare.accept(|| self.socket.accept(), |(stream, _), why| refuse(stream, why)) {
            Ok(None) => {}
            Ok(Some((stream, address))) => {
                match Channel::arrived(shared, stream, address, self.porch.clone()) {
                    Ok(channel) => self.porch.greet(shared, &channel),
                    Err(error) => crate::log!(WARN, %address, %error, "dropping a client"),
                }
            }
            Err(error) => {
                crate::log!(WARN, %error, "cannot accept a connection");
                shared.reactor.pause(self);
                return false;
            }
        }
        true
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.door.porch.bell.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let shared = &self.engine.shared;
        if shared.is_inherited() {
            return;
        }
        let waiting = lock(&self.door.porch.waiting).take();
        for caller in waiting.into_iter().flatten() {
            caller.channel.refuse(shared, not_listening());
        }
        // Unlike a close, this frees the port at once, whichever thread or forked child has it too.
        socket::shutdown(self.door.socket.as_raw_fd(), socket::Shutdown::Both).ok();
        shared.reactor.forget(self.door.as_fd());
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        let shared = &self.engine.shared;
        if !self.accepted && !shared.is_inherited() {
            self.caller.channel.refuse(shared, error!(Unreachable, "the server turned it away"));
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.address)
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Incoming({})", self.peer_addr())
    }
}
