//! The connection manager's sockets, which come and go, and which the data path never reads.
//!
//! They sit in one epoll set. So a look at all of them is one system call, and a thread that sleeps
//! on them does not keep their ports bound once they are closed, as `poll` would.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Weak};

use nix::poll::PollTimeout;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use slab::Slab;

use super::Socket;

/// How many sockets one look serves. The others have their turn at the next.
const MAX_READY: usize = 16;

/// Keeps a socket open and watched, together with its clones.
#[derive(Clone, Debug)]
pub struct Lease(Arc<Leased>);

#[derive(Debug)]
struct Leased {
    socket: Arc<Socket>,
    set: Option<Arc<WatchSet>>,
    is_prober: bool,
}

impl Lease {
    pub fn port(&self) -> u16 {
        self.socket().local().port()
    }

    pub(super) fn socket(&self) -> &Arc<Socket> {
        &self.0.socket
    }

    pub(super) fn is_prober(&self) -> bool {
        self.0.is_prober
    }
}

impl Drop for Leased {
    /// Closing would not do: a path may share the socket, and a forked child may have a copy.
    fn drop(&mut self) {
        if let (Some(set), Some(fd)) = (&self.set, self.socket.fd()) {
            set.0.delete(fd).ok();
        }
    }
}

/// A descriptor that is readable while any leased socket is.
#[derive(Debug)]
pub struct WatchSet(Epoll);

impl AsFd for WatchSet {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.0.as_fd()
    }
}

#[derive(Debug, Default)]
pub struct Leases {
    sockets: Slab<Weak<Leased>>,
    set: Weak<WatchSet>,
}

impl Leases {
    /// Whether none was left at the last [`prune`](Self::prune).
    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    pub fn prune(&mut self) {
        self.sockets.retain(|_, leased| leased.strong_count() > 0);
    }

    pub fn watch_set(&self) -> Option<Arc<WatchSet>> {
        self.set.upgrade().filter(|_| !self.is_empty())
    }

    pub(super) fn find(&self, is_wanted: impl Fn(&Lease, SocketAddr) -> bool) -> Option<Lease> {
        self.live().find(|lease| is_wanted(lease, lease.socket().local()))
    }

    pub(super) fn add(&mut self, socket: Arc<Socket>, is_prober: bool) -> io::Result<Lease> {
        let mut set = None;
        if let Some(fd) = socket.fd() {
            let create = || Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).map(WatchSet).map(Arc::new);
            let set = set.insert(self.set.upgrade().map_or_else(create, Ok)?);
            set.0
                .add(fd, EpollEvent::new(EpollFlags::EPOLLIN, self.sockets.vacant_key() as u64))?;
            self.set = Arc::downgrade(set);
        }
        let leased = Arc::new(Leased { socket, set, is_prober });
        self.sockets.insert(Arc::downgrade(&leased));
        Ok(Lease(leased))
    }

    /// The sockets that have a packet or an error. A simulated one always may.
    pub(super) fn ready(&mut self) -> Vec<Lease> {
        self.prune();
        let Some(set) = self.set.upgrade() else { return self.live().collect() };
        let mut events = [EpollEvent::empty(); MAX_READY];
        let count = set.0.wait(&mut events, PollTimeout::ZERO).unwrap_or(0);
        let lease = |event: &EpollEvent| self.sockets.get(event.data() as usize)?.upgrade();
        events[..count].iter().filter_map(lease).map(Lease).collect()
    }

    fn live(&self) -> impl Iterator<Item = Lease> {
        self.sockets.iter().filter_map(|(_, leased)| leased.upgrade().map(Lease))
    }
}
