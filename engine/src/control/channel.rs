//! A control connection. The engine's thread reads it, and any thread may write.

use std::collections::VecDeque;
use std::io::{ErrorKind as IoKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use bellpull_providers::error;

use super::listener::Porch;
use super::pulse::{Pulse, Verdict};
use super::{Inbox, Nonces, Notice, Role, Subscriptions, Watched, subscriptions};
use crate::engine::Shared;
use crate::wire::Frame;
use crate::{Error, ErrorKind, PeerId, Result, lock};

/// The longest message between peers.
pub(crate) const MAX_MESSAGE: usize = 16 << 10;
/// The most messages that are sent and not yet taken.
const WINDOW: u32 = 64;
/// The most bytes that wait to be written. Only a peer that asks and never reads gets here.
const MAX_UNWRITTEN: usize = 2 << 20;
/// The most characters that are kept of a peer's reason for a refusal.
const MAX_REASON: usize = 1000;

pub(crate) struct Channel {
    stream: TcpStream,
    pub address: SocketAddr,
    /// Whether this side has operations in flight, for which a departing peer should wait.
    pub busy: AtomicBool,
    /// The start of a frame. Only the engine's thread uses it.
    unread: Mutex<Vec<u8>>,
    state: Mutex<State>,
    /// Those of this engine's keys to the peer, from when the channel is open.
    subscriptions: OnceLock<Arc<Subscriptions>>,
}

struct State {
    stage: Stage,
    pulse: Pulse,
    unwritten: VecDeque<u8>,
    /// Who is told when anything below changes, and the name that it knows the peer by.
    owner: Option<(Arc<Inbox>, Option<PeerId>)>,
    /// The latest answer to the owner, which asks one thing at a time.
    reply: Option<Frame>,
    messages: VecDeque<Vec<u8>>,
    may_send: u32,
    taken: u32,
    /// The peer has said goodbye.
    departing: bool,
    /// This end has, and the peer will answer by hanging up.
    leaving: bool,
    closed: Option<Error>,
}

#[derive(Clone)]
enum Stage {
    /// A server's, in order.
    AwaitingHello(Arc<Porch>),
    AwaitingOffer(Arc<Porch>, Nonces),
    Unaccepted,
    AwaitingReady(u64),
    /// A client's, until its worker has checked the server.
    Dialing,
    /// With the peer's incarnation.
    Open(u64),
}

impl Channel {
    pub fn dialed(shared: &Shared, stream: TcpStream, address: SocketAddr) -> Result<Arc<Self>> {
        Self::new(shared, stream, address, Stage::Dialing)
    }

    pub(super) fn arrived(
        shared: &Shared,
        stream: TcpStream,
        address: SocketAddr,
        porch: Arc<Porch>,
    ) -> Result<Arc<Self>> {
        Self::new(shared, stream, address, Stage::AwaitingHello(porch))
    }

    fn new(
        shared: &Shared,
        stream: TcpStream,
        address: SocketAddr,
        stage: Stage,
    ) -> Result<Arc<Self>> {
        let tuned = stream.set_nonblocking(true).and_then(|()| stream.set_nodelay(true));
        tuned.map_err(|cause| Error::os("set up a TCP connection", cause))?;
        let state = State {
            stage,
            pulse: Pulse::default(),
            unwritten: VecDeque::new(),
            owner: None,
            reply: None,
            messages: VecDeque::new(),
            may_send: WINDOW,
            taken: 0,
            departing: false,
            leaving: false,
            closed: None,
        };
        let (busy, unread, subscriptions) = Default::default();
        let channel = Arc::new(Self {
            stream,
            address,
            busy,
            unread,
            state: Mutex::new(state),
            subscriptions,
        });
        shared.reactor.watch(channel.clone())?;
        shared.reactor.keep_beating(Pulse::period(shared.timeout));
        Ok(channel)
    }

    /// Gives it to a worker, which is told at once in case it has missed something.
    pub fn assign(&self, inbox: &Arc<Inbox>, peer: Option<PeerId>) {
        let mut state = lock(&self.state);
        state.owner = Some((inbox.clone(), peer));
        state.tell();
    }

    /// Sends the last frame of this side's handshake. A client then serves the peer at once, and
    /// a server when the client is ready.
    pub fn finish_handshake(
        self: &Arc<Self>,
        shared: &Shared,
        role: Role,
        incarnation: u64,
        last: &Frame,
    ) {
        let mut state = lock(&self.state);
        state.stage = match role {
            Role::Client => Stage::Open(incarnation),
            Role::Server => Stage::AwaitingReady(incarnation),
        };
        state.pulse = Pulse::default();
        self.write(shared, &mut state, last);
        drop(state);
        if matches!(role, Role::Client) {
            self.subscribe(shared, incarnation);
        }
    }

    /// Takes over the keys to `peer` that have outlived their own channels.
    fn subscribe(self: &Arc<Self>, shared: &Shared, peer: u64) {
        self.subscriptions.get_or_init(|| shared.imports.subscriptions(peer)).opened(shared, self);
    }

    /// Whether the peer has said of each key that had lost its channel whether it still stands.
    pub fn keys_are_current(&self) -> bool {
        self.subscriptions.get().is_none_or(|keys| keys.is_current())
    }

    pub(super) fn wake_owner(&self) {
        lock(&self.state).tell();
    }

    /// Whether the peer's queue pairs are connected.
    pub fn is_open(&self) -> bool {
        matches!(lock(&self.state).stage, Stage::Open(_))
    }

    pub fn is_departing(&self) -> bool {
        lock(&self.state).departing
    }

    /// Why it has closed, if it has.
    pub fn closed(&self) -> Option<Error> {
        lock(&self.state).closed.clone()
    }

    pub fn take_reply(&self) -> Option<Frame> {
        lock(&self.state).reply.take()
    }

    pub fn has_message(&self) -> bool {
        !lock(&self.state).messages.is_empty()
    }

    pub fn take_message(&self, shared: &Shared) -> Option<Vec<u8>> {
        let mut state = lock(&self.state);
        let message = state.messages.pop_front()?;
        state.taken += 1;
        if state.taken >= WINDOW / 4 {
            let count = std::mem::take(&mut state.taken);
            self.write(shared, &mut state, &Frame::Taken { count });
        }
        Some(message)
    }

    /// Sends a message unless the peer has too many waiting.
    pub fn offer_message(&self, shared: &Shared, message: &[u8]) -> bool {
        let mut state = lock(&self.state);
        let Some(left) = state.may_send.checked_sub(1) else { return false };
        state.may_send = left;
        self.write(shared, &mut state, &Frame::Message(message.to_vec()));
        true
    }

    /// Never blocks. A failure closes the channel, which its owner then hears of.
    pub fn send(&self, shared: &Shared, frame: &Frame) {
        self.write(shared, &mut lock(&self.state), frame);
    }

    pub fn say_goodbye(&self, shared: &Shared) {
        let mut state = lock(&self.state);
        state.leaving = true;
        self.write(shared, &mut state, &Frame::Goodbye);
    }

    /// Tells the peer why, and closes.
    pub fn refuse(&self, shared: &Shared, why: Error) {
        self.send(shared, &Frame::Refusal { kind: why.kind(), reason: why.to_string() });
        self.close(why);
    }

    pub fn close(&self, why: Error) {
        self.shut(&mut lock(&self.state), why);
    }

    fn shut(&self, state: &mut State, why: Error) {
        if state.closed.is_none() {
            crate::log!(DEBUG, peer = %self.address, %why, "control connection closed");
            state.closed = Some(why);
            state.unwritten = VecDeque::new();
            // The engine's thread then finds it at its end, and forgets it.
            self.stream.shutdown(Shutdown::Both).ok();
            state.tell();
        }
    }

    fn write(&self, shared: &Shared, state: &mut State, frame: &Frame) {
        if state.closed.is_some() {
            return;
        }
        let was_idle = state.unwritten.is_empty();
        state.unwritten.extend(frame.encode());
        if state.unwritten.len() > MAX_UNWRITTEN {
            self.shut(state, error!(PeerFailed, "it has stopped reading its control connection"));
        } else if was_idle && !self.drain(state) {
            shared.reactor.watch_writes(self.as_fd(), true);
        }
    }

    /// Writes what the socket takes, and tells whether that was all.
    fn drain(&self, state: &mut State) -> bool {
        while !state.unwritten.is_empty() {
            match (&self.stream).write(state.unwritten.as_slices().0) {
                Ok(written) => drop(state.unwritten.drain(..written)),
                Err(cause) if cause.kind() == IoKind::Interrupted => {}
                Err(cause) if cause.kind() == IoKind::WouldBlock => return false,
                // Reading reports it, after any last words of the peer's.
                Err(_) => state.unwritten.clear(),
            }
        }
        true
    }

    fn read(self: &Arc<Self>, shared: &Shared) -> Result<()> {
        let mut chunk = [0; 16 << 10];
        let len = match (&self.stream).read(&mut chunk) {
            Ok(0) if self.is_departing() || lock(&self.state).leaving => return Err(departed()),
            Ok(0) => return Err(error!(PeerFailed, "it has gone without closing the connection")),
            Ok(len) => len,
            Err(cause) if matches!(cause.kind(), IoKind::WouldBlock | IoKind::Interrupted) => 0,
            Err(cause) => return Err(error!(PeerFailed, "its control connection broke: {cause}")),
        };
        let mut unread = lock(&self.unread);
        unread.extend_from_slice(&chunk[..len]);
        let mut used = 0;
        while self.closed().is_none()
            && let Some((frame, len)) = Frame::decode(&unread[used..])?
        {
            used += len;
            self.handle(shared, frame)?;
        }
        unread.drain(..used);
        // A handshake has one deadline, however its bytes trickle in.
        let mut state = lock(&self.state);
        if len > 0 && matches!(state.stage, Stage::Open(_)) {
            state.pulse = Pulse::default();
        }
        Ok(())
    }

    fn handle(self: &Arc<Self>, shared: &Shared, frame: Frame) -> Result<()> {
        let stage = lock(&self.state).stage.clone();
        match (stage, frame) {
            (stage, Frame::Refusal { kind, reason }) => {
                let reason = crate::escaped(&reason.chars().take(MAX_REASON).collect::<String>());
                self.close(match stage {
                    Stage::Open(_) => error!(PeerFailed, "it has given up, and says: {reason}"),
                    _ => Error::new(kind, format!("it refused: {reason}")),
                });
            }
            (Stage::Dialing, Frame::Goodbye) => self.close(departed()),
            (Stage::AwaitingHello(porch), hello) => {
                let (nonces, welcome) = Nonces::welcome(&hello, porch.secret.is_some())?;
                lock(&self.state).stage = Stage::AwaitingOffer(porch, nonces);
                self.send(shared, &welcome);
            }
            (Stage::AwaitingOffer(porch, nonces), offer) => {
                let record = nonces.open(Role::Client, porch.secret.as_ref(), offer)?;
                lock(&self.state).stage = Stage::Unaccepted;
                porch.admit(self, nonces, &record)?;
            }
            (Stage::AwaitingReady(peer), Frame::Ready) => {
                self.subscribe(shared, peer);
                self.update(|s| s.stage = Stage::Open(peer));
            }
            (Stage::Open(_), Frame::Answer { question: subscriptions::QUESTION, found }) => {
                if let Some(keys) = self.subscriptions.get() {
                    keys.answered(shared, self, found.is_some());
                }
            }
            (Stage::Dialing, reply @ (Frame::Welcome { .. } | Frame::Offer { .. }))
            | (Stage::Open(_), reply @ Frame::Answer { .. }) => {
                self.update(|s| s.reply = Some(reply))
            }
            (Stage::Open(peer), frame) => self.serve(shared, peer, frame)?,
            _ => return Err(error!(Malformed, "it broke the order of the handshake")),
        }
        Ok(())
    }

    fn serve(self: &Arc<Self>, shared: &Shared, peer: u64, frame: Frame) -> Result<()> {
        match frame {
            Frame::Lookup { question, name } => {
                let found = shared.grants.look_up(&name);
                self.send(shared, &Frame::Answer { question, found });
            }
            Frame::Check { question, grant } => {
                let found = shared.grants.subscribe(grant, self).then(Vec::new);
                self.send(shared, &Frame::Answer { question, found });
            }
            Frame::Revoked { grant } => shared.imports.revoke(peer, grant),
            Frame::Message(message) => {
                if message.len() > MAX_MESSAGE
                    || lock(&self.state).messages.len() >= WINDOW as usize
                {
                    return Err(error!(Malformed, "it sent more messages than it may"));
                }
                self.update(|state| state.messages.push_back(message));
            }
            Frame::Taken { count } => {
                self.update(|state| {
                    state.may_send = state.may_send.saturating_add(count).min(WINDOW)
                });
            }
            Frame::Goodbye => {
                self.update(|state| state.departing = true);
                if !self.busy.load(Ordering::Relaxed) {
                    self.close(departed());
                }
            }
            Frame::Ping => self.send(shared, &Frame::Pong),
            Frame::Pong | Frame::Unknown => {}
            _ => return Err(error!(Malformed, "it repeated part of the handshake")),
        }
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        state.tell();
    }
}

impl State {
    fn tell(&self) {
        match &self.owner {
            Some((inbox, Some(peer))) => inbox.tell(Notice::Channel(*peer)),
            Some((inbox, None)) => inbox.wake(),
            None => {}
        }
    }
}

/// The end of a connection that the peer closed in good order.
pub(crate) fn departed() -> Error {
    error!(Closed, "it has closed the connection")
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.stream.as_fd()
    }
}

impl Watched for Channel {
    fn ready(self: Arc<Self>, shared: &Shared) -> bool {
        if self.closed().is_none()
            && let Err(why) = self.read(shared)
        {
            if why.kind() == ErrorKind::Closed { self.close(why) } else { self.refuse(shared, why) }
        }
        let mut state = lock(&self.state);
        if !state.unwritten.is_empty() && self.drain(&mut state) {
            shared.reactor.watch_writes(self.as_fd(), false);
        }
        let is_open = state.closed.is_none();
        drop(state);
        if !is_open && let Some(keys) = self.subscriptions.get() {
            keys.closed(shared, &self);
        }
        is_open
    }

    fn beat(&self, shared: &Shared) -> bool {
        let mut state = lock(&self.state);
        let (verdict, stage, timeout) =
            (state.pulse.beat(), state.stage.clone(), Pulse::span(shared.timeout));
        drop(state);
        match (stage, verdict) {
            // These wait for the client's deadline.
            (Stage::Dialing | Stage::Unaccepted, _) => {}
            (Stage::Open(_), Verdict::Quiet) => self.send(shared, &Frame::Ping),
            (Stage::Open(_), Verdict::Dead) => {
                let why = error!(PeerFailed, "it has shown no sign of life for {timeout:?}");
                self.refuse(shared, why.remedy("it is stopped, or its host cannot be reached"));
            }
            (_, Verdict::Dead) => {
                self.refuse(shared, error!(TimedOut, "the handshake took over {timeout:?}"));
            }
            _ => {}
        }
        true
    }
}
