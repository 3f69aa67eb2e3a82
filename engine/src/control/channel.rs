//! A control connection: a [`Session`] on a TCP socket.
//!
//! The engine's thread reads the socket and dispatches the session's events. Any thread may call
//! the session, and then writes its output without blocking.

use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use bellpull_base::{ErrorExt, error};

use super::acceptor::Backlog;
use super::{ControlPlane, Inbox, Notice, Reactor, ReplyTo, Subscriber, Watched};
use crate::session::{Event, Nonce, Query, Session, departed};
use crate::{Error, PeerId, Result, Secret, lock};

/// The most bytes that are read in one turn of the reactor.
const READ_SIZE: usize = 16 << 10;

pub(crate) struct Channel {
    stream: TcpStream,
    pub address: SocketAddr,
    /// Whether this side has operations in flight, for which a departing peer should wait.
    pub busy: Arc<AtomicBool>,
    /// The same, for operations in this side's backlog.
    pub has_backlog: AtomicBool,
    plane: Arc<ControlPlane>,
    state: Mutex<State>,
    /// Set when the session opens.
    subscriber: OnceLock<Arc<dyn Subscriber>>,
}

struct State {
    session: Session,
    owner: Owner,
    /// The peer's incarnation. It is 0 until a worker has connected its queue pairs.
    peer: u64,
    /// The socket is full, and the reactor will report when it has room.
    is_blocked: bool,
    /// The session has closed, and the socket was shut down.
    is_shut: bool,
}

/// Who is told of the session's events.
enum Owner {
    /// The listener, until the client has made its offer.
    Listener(Arc<Backlog>),
    /// Nobody, while the client waits to be accepted.
    None,
    /// A worker that waits for the handshake, and has no id for the peer yet.
    Connecting(ReplyTo),
    Worker(Arc<Inbox>, PeerId),
}

impl Channel {
    /// Starts a client's handshake. `reply_to` is woken at each of its steps.
    pub fn client(
        plane: &Arc<ControlPlane>,
        (stream, address): (TcpStream, SocketAddr),
        secret: Option<Secret>,
        reply_to: ReplyTo,
    ) -> Result<Arc<Self>> {
        let session = Session::client(secret, nonce()?);
        Self::new(plane, stream, address, session, Owner::Connecting(reply_to))
    }

    /// Starts a server's handshake, which puts the client in `backlog` if it goes well.
    pub(super) fn server(
        plane: &Arc<ControlPlane>,
        (stream, address): (TcpStream, SocketAddr),
        backlog: &Arc<Backlog>,
    ) -> Result<Arc<Self>> {
        let session = Session::server(backlog.secret().cloned(), nonce()?);
        Self::new(plane, stream, address, session, Owner::Listener(backlog.clone()))
    }

    fn new(
        plane: &Arc<ControlPlane>,
        stream: TcpStream,
        address: SocketAddr,
        session: Session,
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let tuned = stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true));
        tuned.map_err(|cause| Error::os("set up a TCP connection", cause))?;
        let channel = Arc::new(Self {
            stream,
            address,
            busy: Arc::default(),
            has_backlog: false.into(),
            plane: plane.clone(),
            state: Mutex::new(State { session, owner, peer: 0, is_blocked: false, is_shut: false }),
            subscriber: OnceLock::new(),
        });
        plane.reactor.watch(channel.clone())?;
        plane.reactor.keep_ticking(Session::tick_period(plane.timeout));
        channel.flush(&mut lock(&channel.state));
        Ok(channel)
    }

    /// Calls the session, and then writes its output. It never blocks. If the session has closed,
    /// it shuts the socket down and tells the worker.
    ///
    /// While the socket is full, the output is left to the reactor, which hears when it has room.
    pub fn with_session<T>(&self, call: impl FnOnce(&mut Session) -> T) -> T {
        let mut state = lock(&self.state);
        let result = call(&mut state.session);
        if !state.is_blocked || state.session.closed().is_some() {
            self.flush(&mut state);
        }
        result
    }

    /// Ends a client's handshake, once its queue pairs are connected to those of the engine `peer`.
    pub fn confirm(self: &Arc<Self>, peer: u64) -> Result<()> {
        lock(&self.state).peer = peer;
        self.with_session(Session::confirm)?;
        self.subscribe(peer);
        Ok(())
    }

    /// Sends a server's connection record to the engine `peer`. The session opens when the client
    /// confirms.
    pub fn accept(&self, peer: u64, record: Vec<u8>) -> Result<()> {
        lock(&self.state).peer = peer;
        self.with_session(|session| session.offer(record))
    }

    /// Gives the channel to a worker, which is told at once in case it has missed an event.
    pub fn assign(&self, inbox: &Arc<Inbox>, peer: PeerId) {
        let mut state = lock(&self.state);
        state.owner = Owner::Worker(inbox.clone(), peer);
        state.owner.notify();
    }

    pub fn wake_worker(&self) {
        lock(&self.state).owner.notify();
    }

    /// Whether the peer has said, of each key whose first channel has ended, whether it stands.
    pub fn keys_are_current(&self) -> bool {
        self.subscriber.get().is_none_or(|subscriber| subscriber.is_current())
    }

    /// Asks the peer again whether a key stands. The [`Subscriber`] gets the answer.
    pub fn recheck(&self, grant: u64) {
        self.with_session(|session| session.recheck(grant));
    }

    /// Whether the peer's queue pairs were connected. It stays true after the channel has closed.
    pub fn is_open(&self) -> bool {
        lock(&self.state).session.is_open()
    }

    /// Whether the peer has said goodbye.
    pub fn is_departing(&self) -> bool {
        lock(&self.state).session.is_departing()
    }

    pub fn has_message(&self) -> bool {
        lock(&self.state).session.has_message()
    }

    /// Why the channel has closed, if it has.
    pub fn closed(&self) -> Option<Error> {
        lock(&self.state).session.closed().cloned()
    }

    pub fn say_goodbye(&self) {
        self.with_session(Session::say_goodbye);
    }

    /// Tells the peer why, and closes.
    pub fn refuse(&self, why: Error) {
        self.with_session(|session| session.refuse(why));
    }

    /// Closes without telling the peer why.
    pub fn close(&self, why: Error) {
        self.with_session(|session| session.close(why));
    }

    /// Writes as much of the session's output as the socket takes.
    fn flush(&self, state: &mut State) {
        if state.is_shut {
            return;
        }
        let session = &mut state.session;
        while !session.output().is_empty() {
            match (&self.stream).write(session.output()) {
                Ok(written) => session.consume_output(written),
                Err(cause) if cause.kind() == IoKind::Interrupted => {}
                Err(cause) if cause.kind() == IoKind::WouldBlock => break,
                // The next read reports the failure, after any last frames from the peer.
                Err(_) => session.consume_output(usize::MAX),
            }
        }
        if let Some(why) = session.closed() {
            crate::log!(DEBUG, peer = %self.address, %why, "control connection closed");
            session.consume_output(usize::MAX);
            // This makes the socket readable, so the engine's thread comes to forget the channel.
            self.stream.shutdown(Shutdown::Both).ok();
            state.is_shut = true;
            return state.owner.notify();
        }
        let is_blocked = !session.output().is_empty();
        if std::mem::replace(&mut state.is_blocked, is_blocked) != is_blocked {
            self.plane.reactor.watch_writes(self.as_fd(), is_blocked);
        }
    }

    /// Gives the session what the socket has.
    fn read(&self) {
        let mut bytes = [0; READ_SIZE];
        let read = (&self.stream).read(&mut bytes);
        self.with_session(|session| match read {
            Ok(0) => session.handle_eof(),
            Ok(len) => session.handle_input(&bytes[..len]),
            Err(cause) if matches!(cause.kind(), IoKind::WouldBlock | IoKind::Interrupted) => {}
            Err(cause) => {
                session.refuse(error!(PeerFailed, "its control connection broke: {cause}"))
            }
        });
    }

    /// Acts on an event. The channel is not locked meanwhile, since the backlog and the subscriber
    /// take their own locks before a channel's.
    fn dispatch(self: &Arc<Self>, event: Event) {
        let ControlPlane { directory, imports, .. } = &*self.plane;
        let peer = || lock(&self.state).peer;
        match event {
            Event::Welcomed
            | Event::Answered
            | Event::Message
            | Event::Credits
            | Event::Reroute => self.wake_worker(),
            Event::Offered => self.pass_on_record(),
            Event::Opened => {
                self.subscribe(peer());
                self.wake_worker();
            }
            Event::Asked(question, query) => {
                let found = match query {
                    Query::LookUp(name) => directory.look_up(&name),
                    Query::Check(grant) => directory.subscribe(grant, self).then(Vec::new),
                };
                self.with_session(|session| session.answer(question, found));
            }
            Event::Rechecked { stands } => {
                if let Some(subscriber) = self.subscriber.get() {
                    subscriber.on_rechecked(self, stands);
                }
            }
            Event::Revoked { grant } => imports.on_revoked(peer(), grant),
            // A worker with operations in flight closes the channel itself, once they have ended.
            Event::Goodbye => {
                self.wake_worker();
                if !self.busy.load(Ordering::Relaxed) && !self.has_backlog.load(Ordering::Relaxed) {
                    self.close(departed());
                }
            }
        }
    }

    /// A client's record goes to the listener's backlog. A server's is taken by the worker that
    /// is connecting.
    fn pass_on_record(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        let Owner::Listener(backlog) = &state.owner else { return state.owner.notify() };
        let (backlog, record) = (backlog.clone(), state.session.take_record());
        state.owner = Owner::None;
        drop(state);
        if let Err(why) = backlog.admit(self, &record.unwrap_or_default()) {
            self.refuse(why);
        }
    }

    /// Offers this channel to carry the revocations of the keys from the engine `peer`.
    fn subscribe(self: &Arc<Self>, peer: u64) {
        self.subscriber.get_or_init(|| self.plane.imports.subscriber(peer)).on_opened(self);
    }
}

impl Owner {
    fn notify(&self) {
        match self {
            Self::Listener(_) | Self::None => {}
            Self::Connecting(reply_to) => reply_to.wake(),
            Self::Worker(inbox, peer) => inbox.tell(Notice::Channel(*peer)),
        }
    }
}

impl Watched for Channel {
    fn ready(self: Arc<Self>, _: &Reactor) -> bool {
        self.flush(&mut lock(&self.state));
        self.read();
        while let Some(event) = self.with_session(Session::poll_event) {
            self.dispatch(event);
        }
        let is_shut = lock(&self.state).is_shut;
        if is_shut && let Some(subscriber) = self.subscriber.get() {
            subscriber.on_closed(&self);
        }
        !is_shut
    }

    fn tick(&self) -> bool {
        self.with_session(|session| session.handle_tick(self.plane.timeout));
        true
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

fn nonce() -> Result<Nonce> {
    let mut nonce = Nonce::default();
    getrandom::fill(&mut nonce)
        .map_err(|cause| error!(Io, "cannot get random numbers: {cause}"))?;
    Ok(nonce)
}

// Each idle peer has a channel, so its size is part of what a peer costs.
const _: () = assert!(size_of::<Channel>() <= 328);

#[cfg(test)]
mod tests;
