//! An engine's Unix socket, on which processes of this host ask to map its memory.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bellpull_base::ErrorExt;
use nix::sys::socket::{Backlog, SockFlag, bind, listen};

use super::importer_connection::{ImporterConnection, refuse};
use super::{Lease, Loan, socket};
use crate::control::{Reactor, SpareDescriptor, Watched};
use crate::holders::LockHolders;
use crate::{Error, Result, lock};

/// The owner's side of an engine: what may be mapped, and the leases that importers have on it.
pub(crate) struct LeaseServer {
    pub(super) incarnation: u64,
    /// How long an importer may stay connected without asking for anything.
    pub(super) timeout: Duration,
    /// The users besides this process's own that may map memory.
    pub(super) other_users: Vec<u32>,
    pub(super) lock_holders: Arc<LockHolders>,
    is_listening: Mutex<bool>,
    /// By grant.
    loans: Mutex<HashMap<u64, Entry>>,
}

struct Entry {
    loan: Arc<Loan>,
    leases: Vec<Weak<Lease>>,
}

struct LeaseListener {
    socket: UnixListener,
    spare: SpareDescriptor,
    server: Arc<LeaseServer>,
}

impl LeaseServer {
    pub fn new(
        incarnation: u64,
        timeout: Duration,
        other_users: &[u32],
        lock_holders: Arc<LockHolders>,
    ) -> Arc<Self> {
        Arc::new(Self {
            incarnation,
            timeout,
            other_users: other_users.to_vec(),
            lock_holders,
            is_listening: Mutex::new(false),
            loans: Mutex::default(),
        })
    }

    /// Lets importers that know `grant` map the loan. The first call opens the Unix socket.
    pub fn offer(self: &Arc<Self>, reactor: &Reactor, grant: u64, loan: Loan) -> Result<()> {
        self.listen(reactor)?;
        lock(&self.loans).insert(grant, Entry { loan: Arc::new(loan), leases: Vec::new() });
        Ok(())
    }

    /// Stops lending `grant`, and recalls its leases. It returns those, which have yet to end.
    pub fn recall(&self, reactor: &Reactor, grant: u64) -> Vec<Arc<Lease>> {
        let Some(entry) = lock(&self.loans).remove(&grant) else { return Vec::new() };
        let leases = entry.leases.iter().filter_map(Weak::upgrade);
        leases.inspect(|lease| lease.recall(reactor)).collect()
    }

    /// What an importer may map of `grant`. If anything, `lease` will be recalled with the grant.
    pub(super) fn lend(&self, grant: u64, lease: &Arc<Lease>) -> Option<Arc<Loan>> {
        let mut loans = lock(&self.loans);
        let Entry { loan, leases } = loans.get_mut(&grant)?;
        // Ended leases are shed only as the list grows, at a constant cost for each.
        if leases.len() == leases.capacity() {
            leases.retain(|other| other.strong_count() > 0);
            leases.reserve(leases.len());
        }
        leases.push(Arc::downgrade(lease));
        Some(loan.clone())
    }

    fn listen(self: &Arc<Self>, reactor: &Reactor) -> Result<()> {
        let mut is_listening = lock(&self.is_listening);
        if !*is_listening {
            let open = || {
                let socket = socket::create(SockFlag::SOCK_NONBLOCK)?;
                bind(socket.as_raw_fd(), &socket::address(self.incarnation)?)?;
                listen(&socket, Backlog::MAXCONN).map(|()| socket)
            };
            let socket =
                open().map_err(|cause| Error::os("listen on a Unix socket", cause))?.into();
            let spare = SpareDescriptor::new()?;
            reactor.watch(Arc::new(LeaseListener { socket, spare, server: self.clone() }))?;
            *is_listening = true;
        }
        Ok(())
    }
}

impl Watched for LeaseListener {
    fn ready(self: Arc<Self>, reactor: &Reactor) -> bool {
        let accept = || self.socket.accept().map(|(socket, _)| socket);
        match self.spare.accept(accept, |socket, why| refuse(&self.server, socket.as_fd(), why)) {
            Ok(None) => {}
            Ok(Some(socket)) => {
                if let Err(error) = ImporterConnection::serve(&self.server, reactor, socket.into())
                {
                    crate::log!(INFO, %error, "a process may not map memory");
                }
            }
            Err(error) => {
                crate::log!(WARN, %error, "cannot accept a process that would map memory");
                reactor.pause(self);
                return false;
            }
        }
        true
    }
}

impl AsFd for LeaseListener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
