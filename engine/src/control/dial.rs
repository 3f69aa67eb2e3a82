//! Opening a client's TCP connection, without ever waiting.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::{ErrorExt, clock, error};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, connect, socket};

use super::{Reactor, ReplyTo, Resolution, Watched};
use crate::{Error, Result};

/// Connects to the first of a name's addresses that answers. Each gets an equal share of the time
/// that is left. The worker gets mail whenever it should [poll](Self::poll), other than when that
/// is [due](Self::due).
pub(crate) struct Dial {
    resolution: Arc<Resolution>,
    /// How many of the addresses have been tried.
    tried: usize,
    attempt: Option<Attempt>,
    /// Why the latest attempt failed.
    failure: Option<Error>,
    deadline: Instant,
    reactor: Arc<Reactor>,
    reply_to: ReplyTo,
}

/// A socket that is connecting to one address.
struct Attempt {
    stream: TcpStream,
    address: SocketAddr,
    deadline: Instant,
    /// `None` until it has had to wait.
    watch: Option<Watching>,
}

/// Wakes a worker when its socket has connected, or failed to. It has a descriptor of its own,
/// since the socket's channel may be watched before this is forgotten.
struct Watch {
    stream: TcpStream,
    reply_to: ReplyTo,
}

impl Dial {
    pub fn new(
        resolution: Arc<Resolution>,
        deadline: Instant,
        reactor: &Arc<Reactor>,
        reply_to: ReplyTo,
    ) -> Self {
        let reactor = reactor.clone();
        Self { resolution, tried: 0, attempt: None, failure: None, deadline, reactor, reply_to }
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn due(&self) -> Instant {
        self.attempt.as_ref().map_or(self.deadline, |attempt| attempt.deadline)
    }

    /// The connected socket, or `None` until there is one.
    pub fn poll(&mut self) -> Result<Option<(TcpStream, SocketAddr)>> {
        let Some(addresses) = self.resolution.addresses(self.deadline)? else { return Ok(None) };
        loop {
            let (address, attempt) = match (self.attempt.take(), &addresses[self.tried..]) {
                (Some(attempt), _) => (attempt.address, Ok(attempt)),
                (None, untried @ &[address, ..]) => {
                    self.tried += 1;
                    let share = clock::until(self.deadline) / untried.len() as u32;
                    (address, Attempt::start(address, clock::now() + share))
                }
                (None, []) => {
                    let none = || error!(Unreachable, "the name has no address");
                    return Err(self.failure.take().unwrap_or_else(none));
                }
            };
            match attempt.and_then(|attempt| Ok((attempt.is_connected()?, attempt))) {
                Ok((true, attempt)) => return Ok(Some((attempt.stream, address))),
                Ok((false, attempt)) => {
                    self.attempt.insert(attempt).watch(&self.reactor, &self.reply_to)?;
                    return Ok(None);
                }
                Err(cause) => {
                    let error = Error::os(format_args!("connect to {address}"), cause)
                        .remedy("check that the server is running, and listens on that address");
                    self.failure = Some(error);
                }
            }
        }
    }
}

impl Attempt {
    fn start(address: SocketAddr, deadline: Instant) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let stream = TcpStream::from(socket(family, SockType::Stream, flags, None)?);
        match connect(stream.as_raw_fd(), &SockaddrStorage::from(address)) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(Self { stream, address, deadline, watch: None }),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Whether it has connected. It fails once it never will.
    fn is_connected(&self) -> io::Result<bool> {
        match has_settled(&self.stream) {
            true => self.stream.take_error()?.map_or(Ok(true), Err),
            false if clock::now() >= self.deadline => Err(io::ErrorKind::TimedOut.into()),
            false => Ok(false),
        }
    }

    fn watch(&mut self, reactor: &Arc<Reactor>, reply_to: &ReplyTo) -> Result<()> {
        if self.watch.is_none() {
            let stream =
                self.stream.try_clone().map_err(|cause| Error::os("watch a socket", cause))?;
            let watch = Arc::new(Watch { stream, reply_to: reply_to.clone() });
            reactor.watch(watch.clone())?;
            reactor.watch_writes(watch.as_fd(), true);
            self.watch = Some(Watching(reactor.clone(), watch));
        }
        Ok(())
    }
}

/// Whether a socket has connected, or failed to.
fn has_settled(stream: &TcpStream) -> bool {
    poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1)
}

/// Takes a watch from the reactor when it is dropped.
struct Watching(Arc<Reactor>, Arc<Watch>);

impl Drop for Watching {
    fn drop(&mut self) {
        self.0.forget(self.1.as_fd());
    }
}

impl Watched for Watch {
    fn ready(self: Arc<Self>, _: &Reactor) -> bool {
        // The event may have been for the descriptor's previous user.
        let has_settled = has_settled(&self.stream);
        if has_settled {
            self.reply_to.wake();
        }
        !has_settled
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}
