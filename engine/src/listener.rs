//! Listening for peers.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::clock::Stopwatch;
use bellpull_base::error;
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::control::{Acceptor, Flag, PendingClient};
use crate::engine::FOR_EVER;
use crate::session::MAX_REASON;
use crate::{Engine, ListenOptions, Result, Secret};

/// A TCP socket on which peers connect.
///
/// Its descriptor is readable while a client may be waiting. Dropping it refuses those that wait,
/// and leaves accepted peers alone. To wait for clients beside a worker's other events, see
/// [`Worker::watch_listener`](crate::Worker::watch_listener).
#[must_use = "dropping a listener closes it"]
#[doc(alias = "ucp_listener_h")]
pub struct Listener {
    acceptor: Arc<Acceptor>,
    pub(crate) engine: Engine,
}

/// A client that waits for [`Worker::accept`](crate::Worker::accept). It can be sent to the
/// thread of any of the engine's workers. Nothing exists on a device for it yet. Dropping it refuses the
/// client.
#[must_use = "dropping it refuses the client"]
#[doc(alias("ucp_conn_request_h", "ucp_listener_reject", "RDMA_CM_EVENT_CONNECT_REQUEST"))]
pub struct Incoming {
    pub(crate) client: PendingClient,
    pub(crate) engine: Engine,
    pub(crate) accepted: bool,
}

impl Engine {
    /// Listens on `address`, such as `127.0.0.1:7471`. Port 0 picks a free one.
    ///
    /// Whoever can reach the address can connect, and use every key that is published. See
    /// [`ListenOptions::secret`].
    #[doc(alias("ucp_listener_create", "rdma_listen"))]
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
        let acceptor = Acceptor::listen(&self.shared.control, address, options.secret.clone())?;
        Ok(Listener { acceptor, engine: self.clone() })
    }
}

impl Listener {
    /// The address that it is bound to.
    #[doc(alias("ucp_listener_query", "rdma_get_local_addr"))]
    pub fn local_addr(&self) -> SocketAddr {
        self.acceptor.address
    }

    pub(crate) fn secret(&self) -> Option<&Secret> {
        self.acceptor.backlog.secret()
    }

    pub(crate) fn add_watcher(&self, flag: &Arc<Flag>) {
        self.acceptor.backlog.add_watcher(flag);
    }

    /// Takes the next client, sleeping for up to `timeout` until there is one.
    #[doc(alias = "rdma_get_request")]
    pub fn next(&self, timeout: Duration) -> Result<Option<Incoming>> {
        self.engine.shared.require_own()?;
        let stopwatch = Stopwatch::start();
        loop {
            if let Some(client) = self.acceptor.backlog.take() {
                return Ok(Some(Incoming { client, engine: self.engine.clone(), accepted: false }));
            }
            let left = stopwatch.left_of(timeout).min(FOR_EVER);
            if left.is_zero() {
                return Ok(None);
            }
            // Whatever ends the sleep, the loop looks again.
            ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(left.into()), None)
                .ok();
        }
    }
}

impl Incoming {
    /// The address of the client's TCP socket.
    #[doc(alias("ucp_conn_request_query", "rdma_get_peer_addr"))]
    pub fn peer_addr(&self) -> SocketAddr {
        self.client.channel.address
    }

    /// The client's [greeting](crate::PeerOptions::greeting). To answer it, accept the client with
    /// options that have one.
    #[doc(alias = "private_data")]
    pub fn greeting(&self) -> &[u8] {
        &self.client.offer.greeting
    }

    /// Turns the client away. Its connect fails as
    /// [`PermissionDenied`](crate::ErrorKind::PermissionDenied), with the first 1000 characters of
    /// `reason`.
    #[doc(alias = "rdma_reject")]
    pub fn refuse(self, reason: impl ToString) {
        let reason = String::from_iter(reason.to_string().chars().take(MAX_REASON));
        if !self.engine.shared.is_inherited() {
            self.client.channel.refuse(error!(PermissionDenied, "{reason}"));
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.acceptor.backlog.as_fd()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if !self.engine.shared.is_inherited() {
            self.acceptor.close();
        }
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if !self.accepted && !self.engine.shared.is_inherited() {
            self.client.channel.refuse(error!(Unreachable, "the server turned it away"));
        }
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.acceptor.address)
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Incoming({})", self.peer_addr())
    }
}
