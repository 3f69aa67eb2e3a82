//! The owner's side of a mapping.

use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Instant;

use bellpull_providers::error;
use nix::errno::Errno;
use nix::sys::socket::{self, Backlog, Shutdown, SockFlag, getsockopt, sockopt};
use nix::unistd::geteuid;

use super::Backing;
use super::wire::{self, Reply};
use crate::control::Watched;
use crate::engine::Shared;
use crate::memory::Holder;
use crate::verbs::Region;
use crate::{Error, Result, lock};

/// An engine's Unix socket, and whom it trusts with memory.
pub(crate) struct Lender {
    other_users: Vec<u32>,
    listening: Mutex<bool>,
}

/// What a grant lets a peer map.
pub(crate) struct Loan {
    /// Keeps a pool from handing the range out again.
    _region: Region,
    backing: Backing,
    lock: Option<Backing>,
}

/// One process's mapping of one grant.
pub(crate) struct Lease {
    socket: OwnedFd,
    pub process: i32,
    term: Mutex<Term>,
    ended: Condvar,
}

enum Term {
    Asking,
    Running(Arc<Loan>),
    Ended,
}

struct Counter(UnixListener);

impl Lender {
    pub fn new(other_users: &[u32]) -> Self {
        Self { other_users: other_users.to_vec(), listening: Mutex::new(false) }
    }

    /// Starts to listen, at the first shared grant.
    pub fn open(&self, shared: &Shared) -> Result<()> {
        let mut listening = lock(&self.listening);
        if !*listening {
            let listen = || {
                let socket = wire::new_socket(SockFlag::SOCK_NONBLOCK)?;
                socket::bind(socket.as_raw_fd(), &wire::address(shared.incarnation)?)?;
                socket::listen(&socket, Backlog::MAXCONN).map(|()| socket)
            };
            let socket = listen().map_err(|cause| Error::os("listen on a Unix socket", cause))?;
            shared.reactor.watch(Arc::new(Counter(socket.into())))?;
            *listening = true;
        }
        Ok(())
    }

    /// The id of the process at the other end of `socket`, if its user is trusted.
    pub fn vet(&self, socket: BorrowedFd<'_>) -> Result<i32> {
        let other = getsockopt(&socket, sockopt::PeerCredentials)
            .map_err(|cause| Error::os("identify the other process", cause))?;
        let (ours, theirs) = (geteuid().as_raw(), other.uid());
        if theirs != ours && !self.other_users.contains(&theirs) {
            return Err(error!(
                PermissionDenied,
                "user {ours} does not share memory with user {theirs}"
            )
            .remedy("see EngineOptions::share_with_users"));
        }
        Ok(other.pid())
    }
}

impl Loan {
    pub fn new(
        region: &Region,
        backing: &Backing,
        range: Range<usize>,
        lock: Option<Backing>,
    ) -> Self {
        let backing = Backing { offset: backing.offset + range.start, ..backing.clone() };
        Self { _region: region.clone(), backing, lock }
    }
}

impl Counter {
    fn serve(shared: &Shared, socket: OwnedFd) -> Result<()> {
        let process = shared
            .lender
            .vet(socket.as_fd())
            .inspect_err(|error| refuse(shared, &socket, error))?;
        let (term, ended) = (Mutex::new(Term::Asking), Condvar::new());
        let lease = Arc::new(Lease { socket, process, term, ended });
        let asking = Arc::downgrade(&lease);
        shared.reactor.after(shared.timeout, move |shared| {
            if let Some(lease) = asking.upgrade().filter(|lease| lease.is_asking()) {
                shared.reactor.forget(lease.as_fd());
            }
        });
        shared.reactor.watch(lease)
    }
}

impl Watched for Counter {
    fn ready(self: Arc<Self>, shared: &Shared) -> bool {
        match self.0.accept().and_then(|(socket, _)| socket.set_nonblocking(true).map(|()| socket))
        {
            Ok(socket) => {
                if let Err(error) = Self::serve(shared, socket.into()) {
                    tracing::info!(%error, "a process may not map memory");
                }
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::WouldBlock => {}
            Err(cause) => {
                tracing::warn!(%cause, "cannot accept a process that would map memory");
                shared.reactor.pause(self);
                return false;
            }
        }
        true
    }
}

fn refuse(shared: &Shared, socket: &OwnedFd, why: &Error) {
    let reply = Reply { refusal: why.to_string(), offset: 0, token: 0 };
    // If it cannot be told, it learns from the connection's end.
    wire::send(socket.as_fd(), &reply.pack(shared.incarnation), &[]).ok();
}

impl Lease {
    /// Asks the process to give its mapping up.
    pub fn recall(&self) {
        socket::shutdown(self.socket.as_raw_fd(), Shutdown::Write).ok();
    }

    /// Tells whether the process has given its mapping up, or died, by `deadline`.
    pub fn wait_for_end(&self, deadline: Instant) -> bool {
        let left = deadline.saturating_duration_since(Instant::now());
        let waited = self
            .ended
            .wait_timeout_while(lock(&self.term), left, |term| !matches!(term, Term::Ended));
        matches!(*waited.unwrap_or_else(PoisonError::into_inner).0, Term::Ended)
    }

    fn is_asking(&self) -> bool {
        matches!(*lock(&self.term), Term::Asking)
    }

    fn begin(self: &Arc<Self>, shared: &Shared, request: &[u8]) -> Result<()> {
        let grant = wire::unpack_request(request)?;
        let loan = shared
            .grants
            .lend(grant, self)
            .ok_or_else(|| error!(Revoked, "the key was revoked"))?;
        *lock(&self.term) = Term::Running(loan.clone());
        let token = shared.locks.enrol(Arc::downgrade(self) as Weak<dyn Holder>);
        let reply = Reply { refusal: String::new(), offset: loan.backing.offset, token };
        let files = [&loan.backing].into_iter().chain(&loan.lock);
        let fds: Vec<_> = files.map(|backing| backing.segment.as_fd()).collect();
        wire::send(self.as_fd(), &reply.pack(shared.incarnation), &fds)
    }
}

impl Watched for Lease {
    fn ready(self: Arc<Self>, shared: &Shared) -> bool {
        match wire::receive(self.as_fd()) {
            Err(Errno::EAGAIN | Errno::EINTR) => return true,
            Ok((request, _)) if !request.is_empty() && self.is_asking() => {
                match self.begin(shared, &request) {
                    Ok(()) => return true,
                    Err(error) => refuse(shared, &self.socket, &error),
                }
            }
            // Whatever else it says is for a later release.
            Ok((bytes, _)) if !bytes.is_empty() => return true,
            _ => {}
        }
        *lock(&self.term) = Term::Ended;
        self.ended.notify_all();
        false
    }

    /// Nobody will hear when this ends, so a pool must never hand its range out again.
    fn abandon(&self) {
        if let Term::Running(loan) = &*lock(&self.term)
            && loan.backing.pooled
            && !wire::receive(self.as_fd()).is_ok_and(|(bytes, _)| bytes.is_empty())
        {
            tracing::warn!(process = self.process, "leaking an allocation that is still mapped");
            std::mem::forget(loan.clone());
        }
    }
}

impl Holder for Lease {
    /// Linux cannot take a mapping back, so a stopped process keeps a lock until it ends.
    fn cut_off(&self) -> bool {
        matches!(*lock(&self.term), Term::Ended)
    }
}

impl AsFd for Lease {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsFd for Counter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
