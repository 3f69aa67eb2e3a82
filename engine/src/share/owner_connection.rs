//! The importer's side of its connection to one owner.
//!
//! The worker that unpacks a key sends the request. The engine's thread reads all that the owner
//! sends: it wakes that worker for the reply, and answers each recall itself.

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::RefUnwindSafe;
use std::sync::{Arc, Mutex, Weak};

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error};
use nix::errno::Errno;
use nix::sys::socket::{Shutdown, SockFlag, connect, shutdown};

use super::outbox::Outbox;
use super::socket::{self, Packet};
use super::wire::{LeaseId, MAX_PACKET, Message, ONLY_LEASE, Reply};
use super::{Attachment, MappedKey};
use crate::control::{Reactor, ReplyTo, Watched};
use crate::weak_map::WeakMap;
use crate::wire::Key;
use crate::{Error, Result, lock};

/// The most requests that may be outstanding. Only an owner that is stopped lets so many build up.
const MAX_UNANSWERED: usize = super::importer_connection::MAX_UNSENT_REPLIES / 2;

/// The importer's side of an engine: its connections to the owners whose memory it maps.
pub(crate) struct LeaseClient {
    reactor: Arc<Reactor>,
    /// The users besides this process's own whose memory may be mapped.
    other_users: Vec<u32>,
    /// By the owner's incarnation.
    connections: Mutex<WeakMap<u64, OwnerConnection>>,
}

/// A connection to an owner's Unix socket. It is closed with its last lease.
pub(super) struct OwnerConnection {
    socket: OwnedFd,
    reactor: Weak<Reactor>,
    state: Mutex<State>,
}

// `View` is promised to be unwind safe, and only reads its mapping, never the engine.
impl RefUnwindSafe for OwnerConnection {}

struct State {
    leases: HashMap<LeaseId, Entry>,
    last_lease: LeaseId,
    unanswered: usize,
    outbox: Outbox,
    /// Why the connection has ended, if it has. No more leases are then asked for.
    ended: Option<Error>,
}

#[derive(Default)]
struct Entry {
    /// The owner's reply, from its arrival until the thread that asked takes it.
    answer: Option<Result<(Reply, Vec<OwnedFd>)>>,
    /// The key, once its memory is mapped.
    import: Option<Weak<dyn MappedKey>>,
    recalled: bool,
    /// The worker that asked, until it has been woken.
    asker: ReplyTo,
}

/// One lease, which is released when this is dropped. Its mappings must have gone by then.
pub(super) struct LeaseGuard {
    connection: Arc<OwnerConnection>,
    id: LeaseId,
    process: Process,
}

impl LeaseClient {
    pub fn new(reactor: Arc<Reactor>, other_users: &[u32]) -> Self {
        Self { reactor, other_users: other_users.to_vec(), connections: Mutex::default() }
    }

    /// Sends a request for the key's memory, over the connection to its owner or a new one.
    pub(super) fn ask(&self, key: &Key) -> Result<LeaseGuard> {
        let over_open_connection = |connections: &WeakMap<u64, OwnerConnection>| {
            connections.get(&key.owner).filter(|_| key.multiplexed)?.ask(&self.reactor, key)
        };
        if let Some(lease) = over_open_connection(&lock(&self.connections)) {
            return lease;
        }
        // The lock is not held for the system calls, so another thread may connect meanwhile.
        let socket = dial(key.owner)?;
        socket::check_user(socket.as_fd(), &self.other_users, "EngineOptions")?;
        let mut connections = lock(&self.connections);
        if let Some(lease) = over_open_connection(&connections) {
            return lease;
        }
        let state = State {
            leases: HashMap::new(),
            last_lease: ONLY_LEASE,
            unanswered: 0,
            outbox: Outbox::new(key.owner),
            ended: None,
        };
        let connection = Arc::new(OwnerConnection {
            socket,
            reactor: Arc::downgrade(&self.reactor),
            state: Mutex::new(state),
        });
        self.reactor.watch(connection.clone())?;
        if key.multiplexed {
            connections.insert(key.owner, Arc::downgrade(&connection));
        }
        // The owner may have refused the connection already.
        let lease = connection.ask(&self.reactor, key);
        lease.unwrap_or_else(|| Err(lock(&connection.state).why_ended()))
    }
}

fn dial(owner: u64) -> Result<OwnedFd> {
    let dial = || {
        // If the owner's backlog is full, `connect` fails and does not wait.
        let socket = socket::create(SockFlag::SOCK_NONBLOCK)?;
        connect(socket.as_raw_fd(), &socket::address(owner)?).map(|()| socket)
    };
    dial().map_err(|cause| match cause {
        Errno::ECONNREFUSED => {
            error!(Unreachable, "its owner is on another host, or in another network namespace")
        }
        _ => Error::os("reach its owner's Unix socket", cause),
    })
}

fn hung_up() -> Error {
    error!(Unreachable, "its owner hung up without an answer")
}

impl State {
    fn awaits_answer(&self, lease: LeaseId) -> bool {
        self.ended.is_none() && self.leases.get(&lease).is_some_and(|it| it.answer.is_none())
    }

    fn why_ended(&self) -> Error {
        self.ended.clone().unwrap_or_else(hung_up)
    }
}

impl OwnerConnection {
    /// Requests a lease on the key's memory. It gives `None` if the connection has ended.
    fn ask(self: &Arc<Self>, reactor: &Reactor, key: &Key) -> Option<Result<LeaseGuard>> {
        let mut state = lock(&self.state);
        if state.ended.is_some() {
            return None;
        }
        if state.unanswered >= MAX_UNANSWERED {
            let error = error!(Exhausted, "its owner has not answered {MAX_UNANSWERED} requests");
            return Some(Err(error));
        }
        state.last_lease += u64::from(key.multiplexed);
        state.unanswered += 1;
        let id = state.last_lease;
        state.leases.insert(id, Entry::default());
        self.send(reactor, &mut state, Message::Request { grant: key.grant, lease: id });
        Some(Ok(LeaseGuard { connection: self.clone(), id, process: Process::current() }))
    }

    fn send(&self, reactor: &Reactor, state: &mut State, message: Message) {
        if state.outbox.send(reactor, self.as_fd(), message, Vec::new()).is_err() {
            self.stop_reading();
        }
    }

    /// Ends a connection on which nothing more can be sent. The engine's thread reads what has
    /// come, which may say why, and then finds the connection at its end. The owner sees no change.
    fn stop_reading(&self) {
        shutdown(self.socket.as_raw_fd(), Shutdown::Read).ok();
    }

    fn release(&self, id: LeaseId) {
        let mut state = lock(&self.state);
        if state.leases.remove(&id).is_none() {
            return;
        }
        if state.leases.is_empty() {
            state.ended.get_or_insert_with(hung_up);
            // A shutdown, unlike a close, also ends the copies that forked children hold.
            shutdown(self.socket.as_raw_fd(), Shutdown::Both).ok();
        } else if let (None, Some(reactor)) = (&state.ended, self.reactor.upgrade()) {
            self.send(&reactor, &mut state, Message::End { lease: id });
        }
    }

    fn handle(&self, packet: Packet) {
        let mut state = lock(&self.state);
        match Message::unpack(&packet.bytes) {
            Ok(Message::Reply(reply)) => {
                state.unanswered = state.unanswered.saturating_sub(1);
                let (id, refused) = (reply.lease, !reply.refusal.is_empty());
                let answer = match packet.fds {
                    _ if refused => Err(reply.error()),
                    Ok(fds) => Ok((reply, fds)),
                    Err(cause) => Err(Error::os("receive the memory", cause)),
                };
                match (state.leases.get_mut(&id), answer) {
                    (Some(entry), answer) => {
                        entry.answer = Some(answer);
                        entry.wake_asker();
                    }
                    (None, Err(why)) if id == ONLY_LEASE => {
                        state.ended = Some(why);
                        self.stop_reading();
                    }
                    // The thread that asked has given up, and released the lease.
                    (None, _) => {}
                }
            }
            Ok(Message::End { lease }) => {
                let import = state.leases.get_mut(&lease).and_then(Entry::recall);
                drop(state);
                if let Some(import) = import {
                    Attachment::surrender(&*import);
                }
            }
            // Any other record is from a later release, and is ignored.
            _ => {}
        }
    }

    /// The owner has shut its side, which recalls every lease.
    fn recall_all(&self) {
        let mut state = lock(&self.state);
        state.ended.get_or_insert_with(hung_up);
        let imports = Vec::from_iter(state.leases.values_mut().filter_map(Entry::recall));
        drop(state);
        imports.iter().for_each(|import| Attachment::surrender(&**import));
    }
}

impl Entry {
    fn wake_asker(&mut self) {
        std::mem::take(&mut self.asker).wake();
    }

    /// The key whose mapping must now be given up. With none, the lease is left to another thread:
    /// one that is still mapping the memory, or is already unmapping it.
    ///
    /// Dropping the key can release its lease, so the caller must unlock the connection first.
    fn recall(&mut self) -> Option<Arc<dyn MappedKey>> {
        self.recalled = true;
        self.wake_asker();
        self.import.as_ref()?.upgrade()
    }
}

impl LeaseGuard {
    /// Whether the owner has replied, or never will.
    pub fn is_answered(&self) -> bool {
        !lock(&self.connection.state).awaits_answer(self.id)
    }

    /// Has `asker` woken when that comes true.
    pub fn wake_on_answer(&self, asker: ReplyTo) {
        let mut state = lock(&self.connection.state);
        match (state.awaits_answer(self.id), state.leases.get_mut(&self.id)) {
            (true, Some(entry)) => entry.asker = asker,
            _ => asker.wake(),
        }
    }

    /// The owner's reply with its descriptors, unless it is a refusal or has not come.
    pub fn take_reply(&self) -> Result<(Reply, Vec<OwnedFd>)> {
        let mut state = lock(&self.connection.state);
        match state.leases.get_mut(&self.id).and_then(|entry| entry.answer.take()) {
            Some(answer) => answer,
            None if state.ended.is_some() => Err(state.why_ended()),
            None => Err(error!(TimedOut, "its owner did not answer in time")),
        }
    }

    /// Has the engine's thread give up `import`'s mapping when the lease is recalled. Returns false
    /// if that has happened already, and the caller must give it up.
    pub fn watch(&self, import: &Arc<dyn MappedKey>) -> bool {
        let mut state = lock(&self.connection.state);
        state.leases.get_mut(&self.id).is_some_and(|entry| {
            entry.import = Some(Arc::downgrade(import));
            !entry.recalled
        })
    }

    /// Tells the owner that nothing here can reach the memory through this lease any more.
    pub fn release(&self) {
        self.connection.release(self.id);
    }
}

impl Drop for LeaseGuard {
    fn drop(&mut self) {
        if self.process.is_current() {
            self.release();
        }
    }
}

impl Watched for OwnerConnection {
    fn ready(self: Arc<Self>, reactor: &Reactor) -> bool {
        if lock(&self.state).outbox.flush(reactor, self.as_fd()).is_err() {
            self.stop_reading();
        }
        match socket::receive(self.as_fd(), MAX_PACKET) {
            Ok(packet) if !packet.bytes.is_empty() => self.handle(packet),
            // An owner that closes without reading resets the connection. Its refusal follows.
            Err(Errno::EAGAIN | Errno::EINTR | Errno::ECONNRESET) => {}
            Ok(_) | Err(_) => {
                self.recall_all();
                return false;
            }
        }
        true
    }
}

impl AsFd for OwnerConnection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
