//! The owner's side of its connection to one importer.

use std::collections::{HashMap, HashSet};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bellpull_base::error;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::kill;
use nix::sys::socket::{Shutdown, shutdown};
use nix::unistd::Pid;

use super::outbox::Outbox;
use super::wire::{LeaseId, MAX_PACKET, Message, ONLY_LEASE, Reply};
use super::{Lease, LeaseServer, Segment, socket};
use crate::control::{Reactor, Watched};
use crate::holders::Holder;
use crate::{Error, Result, lock};

/// How often a process that has not answered a recall is checked for life.
const LIVENESS_PERIOD: Duration = Duration::from_millis(100);
/// The most leases on one connection. It bounds the memory that an importer can make the owner
/// hold.
const MAX_LEASES: usize = 1 << 20;
/// An importer that leaves more replies than this unread loses its leases. An honest importer never
/// has so many requests outstanding.
pub(super) const MAX_UNSENT_REPLIES: usize = 1024;

/// A connection from an engine of this host that maps this engine's memory.
pub(super) struct ImporterConnection {
    socket: OwnedFd,
    /// The importer's process id, or 0 if it is in another PID namespace.
    pub process: i32,
    server: Arc<LeaseServer>,
    state: Mutex<State>,
}

struct State {
    leases: HashMap<LeaseId, Arc<Lease>>,
    /// The leases that were recalled, and that the importer has yet to release.
    recalled: HashSet<LeaseId>,
    outbox: Outbox,
    has_asked: bool,
    /// This side of the socket is shut, which recalls every lease. No more are given.
    is_shut: bool,
    /// A timer is set to check that the process lives.
    is_checking_liveness: bool,
}

/// Tells a process why its whole connection is refused. The caller then closes that.
pub(super) fn refuse(server: &LeaseServer, socket: BorrowedFd<'_>, why: &Error) {
    let reply = Message::Reply(Reply::refusal(ONLY_LEASE, why));
    // If the process cannot be told, it learns from the connection's end.
    socket::send(socket, &reply.pack(server.incarnation), &[]).ok();
}

impl ImporterConnection {
    /// Has the engine's thread serve a new connection, if its user may map memory.
    pub fn serve(server: &Arc<LeaseServer>, reactor: &Reactor, socket: OwnedFd) -> Result<()> {
        let checked = socket::check_user(socket.as_fd(), &server.other_users, "EngineOptions");
        let process = checked.inspect_err(|error| refuse(server, socket.as_fd(), error))?;
        let state = State {
            leases: HashMap::new(),
            recalled: HashSet::new(),
            outbox: Outbox::new(server.incarnation),
            has_asked: false,
            is_shut: false,
            is_checking_liveness: false,
        };
        let connection =
            Arc::new(Self { socket, process, server: server.clone(), state: Mutex::new(state) });
        let silent = Arc::downgrade(&connection);
        reactor.after(server.timeout, move |reactor| {
            if let Some(connection) = silent.upgrade().filter(|it| !lock(&it.state).has_asked) {
                reactor.forget(connection.as_fd());
            }
        });
        reactor.watch(connection)
    }

    /// Asks the process to give up one mapping.
    pub fn recall(self: &Arc<Self>, reactor: &Reactor, lease: LeaseId) {
        let mut state = lock(&self.state);
        if !state.leases.contains_key(&lease) || !state.recalled.insert(lease) {
            return;
        }
        match lease {
            ONLY_LEASE => self.shut(reactor, &mut state),
            _ => self.send(reactor, &mut state, Message::End { lease }, Vec::new()),
        }
        if !std::mem::replace(&mut state.is_checking_liveness, true) {
            Self::check_liveness(Arc::downgrade(self), reactor);
        }
    }

    /// Checks now and then that the process lives, for as long as it owes an answer to a recall.
    fn check_liveness(weak: Weak<Self>, reactor: &Reactor) {
        reactor.after(LIVENESS_PERIOD, |reactor| {
            let Some(connection) = weak.upgrade() else { return };
            let mut state = lock(&connection.state);
            state.is_checking_liveness =
                !state.recalled.is_empty() && !connection.hang_up_if_dead();
            if state.is_checking_liveness {
                Self::check_liveness(weak, reactor);
            }
        });
    }

    /// Asks the kernel, since the socket does not always show it: a forked child of the importer
    /// keeps the socket open, though it has none of the mappings.
    pub fn has_died(&self) -> bool {
        self.process > 0 && kill(Pid::from_raw(self.process), None) == Err(Errno::ESRCH)
    }

    /// Tells whether the process is dead. If so, the engine's thread finds the socket at its end.
    pub fn hang_up_if_dead(&self) -> bool {
        self.has_died() && shutdown(self.socket.as_raw_fd(), Shutdown::Both).is_ok()
    }

    /// Whether both ends have shut the socket.
    pub fn has_hung_up(&self) -> bool {
        let mut fds = [PollFd::new(self.as_fd(), PollFlags::empty())];
        poll(&mut fds, PollTimeout::ZERO).is_ok()
            && fds[0].revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))
    }

    fn handle(self: &Arc<Self>, reactor: &Reactor, packet: &[u8]) {
        let mut state = lock(&self.state);
        let is_first = !std::mem::replace(&mut state.has_asked, true);
        match Message::unpack(packet) {
            Ok(Message::Request { grant, lease })
                if (is_first || lease != ONLY_LEASE)
                    && !state.is_shut
                    && !state.leases.contains_key(&lease) =>
            {
                let lent = self.lend(&mut state, grant, lease);
                let (reply, files) =
                    lent.unwrap_or_else(|why| (Reply::refusal(lease, &why), Vec::new()));
                self.send(reactor, &mut state, Message::Reply(reply), files);
            }
            Ok(Message::End { lease }) => {
                state.recalled.remove(&lease);
                let lease = state.leases.remove(&lease);
                drop(state);
                if let Some(lease) = lease {
                    lease.end();
                }
            }
            Err(why) if is_first => {
                refuse(&self.server, self.as_fd(), &why);
                shutdown(self.socket.as_raw_fd(), Shutdown::Both).ok();
            }
            // Any other record is from a later release, and is ignored.
            _ => {}
        }
    }

    /// Starts a lease, and gives its reply. `state` stays locked until the reply is queued, so a
    /// recall always follows the reply.
    fn lend(
        self: &Arc<Self>,
        state: &mut State,
        grant: u64,
        id: LeaseId,
    ) -> Result<(Reply, Vec<Arc<Segment>>)> {
        if state.leases.len() >= MAX_LEASES {
            return Err(error!(Exhausted, "one engine may map {MAX_LEASES} of another's keys"));
        }
        let lease = Lease::new(self, id);
        let loan = self.server.lend(grant, &lease);
        let loan = loan.ok_or_else(|| error!(Revoked, "the key was revoked"))?;
        let (offset, files) = (loan.offset(), loan.files());
        lease.begin(loan);
        let token = self.server.lock_holders.enrol(Arc::downgrade(&lease) as Weak<dyn Holder>);
        state.leases.insert(id, lease);
        Ok((Reply { lease: id, offset, token, refusal: String::new(), exhausted: false }, files))
    }

    /// Sends or queues a message. If it cannot be delivered, every lease is recalled instead.
    fn send(
        &self,
        reactor: &Reactor,
        state: &mut State,
        message: Message,
        files: Vec<Arc<Segment>>,
    ) {
        if state.is_shut {
            return;
        }
        let sent = state.outbox.send(reactor, self.as_fd(), message, files);
        if sent.is_err() || state.outbox.unsent_replies() > MAX_UNSENT_REPLIES {
            self.shut(reactor, state);
        }
    }

    /// Recalls every lease. A lease lasts until the importer releases it, or shuts its own side of
    /// the socket.
    fn shut(&self, reactor: &Reactor, state: &mut State) {
        state.is_shut = true;
        state.outbox.discard(reactor, self.as_fd());
        shutdown(self.socket.as_raw_fd(), Shutdown::Write).ok();
    }
}

impl Watched for ImporterConnection {
    fn ready(self: Arc<Self>, reactor: &Reactor) -> bool {
        let mut state = lock(&self.state);
        if state.outbox.flush(reactor, self.as_fd()).is_err() {
            self.shut(reactor, &mut state);
        }
        drop(state);
        match socket::receive(self.as_fd(), MAX_PACKET) {
            Ok(packet) if !packet.bytes.is_empty() => self.handle(reactor, &packet.bytes),
            // Only the end of the importer's side shows that its mappings have gone.
            Ok(_) | Err(Errno::ECONNRESET) => {
                let leases = std::mem::take(&mut lock(&self.state).leases);
                leases.into_values().for_each(|lease| lease.end());
                return false;
            }
            Err(_) => {}
        }
        true
    }

    fn abandon(self: Arc<Self>) {
        shutdown(self.socket.as_raw_fd(), Shutdown::Write).ok();
        let mut state = lock(&self.state);
        let leases = std::mem::take(&mut state.leases);
        // A pool may keep this connection for long, and the unsent replies would keep their files
        // open.
        state.outbox = Outbox::new(0);
        drop(state);
        leases.into_values().for_each(|lease| lease.abandon(&self));
    }
}

impl AsFd for ImporterConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
