//! The control protocol between two engines, as a state machine that does no I/O.
//!
//! A [`Session`] has no socket, lock, thread, clock or source of randomness. Its driver gives it
//! the bytes that arrive and regular ticks, and takes from it the bytes to send and the events to
//! act on. Any reliable, ordered stream can carry it.
//!
//! | Part | What it guards |
//! |---|---|
//! | `stream` | the bytes of frames that are partly read or not yet written |
//! | `handshake` | the order of the handshake, and the choice of a version |
//! | `auth` | the HMAC that shows knowledge of the secret |
//! | `messages` | the application's messages, and the credits for them |
//! | `questions` | look-ups and checks of keys, and their answers |
//! | `heartbeat` | how long the peer has been silent |

mod auth;
mod handshake;
mod heartbeat;
mod messages;
mod questions;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt;
use std::time::Duration;

use bellpull_base::{ErrorExt, error};

pub use self::auth::Nonce;
use self::handshake::Handshake;
use self::heartbeat::{Heartbeat, Liveness};
use self::messages::{MAX_MESSAGE, Messages};
pub use self::questions::{Answer, Query, QuestionId};
use self::questions::{Questions, RECHECK};
use self::stream::{Input, Output};
use crate::wire::Frame;
use crate::{Error, ErrorKind, Result, Secret};

/// The most characters that are kept of a peer's reason for a refusal.
pub(crate) const MAX_REASON: usize = 1000;

/// The most bytes of failover steps that wait for the worker. Each counts as a KiB more than it is.
const MAX_REROUTES: usize = 256 << 10;

/// One end of a control connection.
///
/// The driver's duties are these:
///
/// 1. Pass what arrives to [`handle_input`](Self::handle_input), and then call
///    [`poll_event`](Self::poll_event) until it gives `None`.
/// 2. Call [`handle_tick`](Self::handle_tick) once in each [`tick_period`](Self::tick_period).
/// 3. After any call, send the [`output`](Self::output).
/// 4. Once the session has [`closed`](Self::closed), send what the stream takes at once, which may
///    say why, and end the stream.
///
/// A closed session reads and sends no more frames. What it had received can still be taken.
pub struct Session {
    /// `None` once the session is open. It is boxed so that an idle peer does not pay for it.
    handshake: Option<Box<Handshake>>,
    input: Input,
    output: Output,
    heartbeat: Heartbeat,
    messages: Messages,
    questions: Questions,
    /// The steps of a failover that the worker has yet to take.
    reroutes: Vec<Vec<u8>>,
    sent_goodbye: bool,
    received_goodbye: bool,
    closed: Option<Error>,
}

/// Something that the peer has done, on which the driver must act.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// The server has agreed on a version. The client should [offer](Session::offer) its record.
    Welcomed,
    /// The peer has offered its connection record, and knows the secret. The driver should
    /// [take the record](Session::take_record) and connect its queue pairs. A server then
    /// [offers](Session::offer) its own record, and a client [confirms](Session::confirm).
    Offered,
    /// The client has connected its queue pairs, which opens the server's session.
    Opened,
    /// The peer has a question. [Answer](Session::answer) it before the next poll, since the peer
    /// relies on the order of the answers.
    Asked(QuestionId, Query),
    /// An [answer](Session::take_answer) has come, perhaps to a question that was abandoned.
    Answered,
    /// The peer has answered the oldest [recheck](Session::recheck) of a key.
    Rechecked {
        /// The key has not been revoked.
        stands: bool,
    },
    /// The peer has revoked a key.
    Revoked {
        /// The key's grant.
        grant: u64,
    },
    /// A message can be [taken](Session::take_message).
    Message,
    /// The peer has returned credits, so [`send_message`](Session::send_message) may succeed.
    Credits,
    /// A step of a failover can be [taken](Session::take_reroute).
    Reroute,
    /// The peer has flushed, and waits for this end to finish its operations and close.
    Goodbye,
}

/// A reason to close, and whether the peer is told.
enum Ending {
    Silent(Error),
    Refusal(Error),
}

impl From<Error> for Ending {
    fn from(why: Error) -> Self {
        Self::Refusal(why)
    }
}

/// The driver's side: bytes and ticks in, bytes and events out.
impl Session {
    /// Starts a client's session, whose hello is then in the output. `nonce` must be unpredictable.
    pub fn client(secret: Option<Secret>, nonce: Nonce) -> Self {
        let (handshake, hello) = Handshake::client(secret, nonce);
        let mut session = Self::new(handshake);
        session.send(&hello);
        session
    }

    /// Starts a server's session. `nonce` must be unpredictable.
    pub fn server(secret: Option<Secret>, nonce: Nonce) -> Self {
        Self::new(Handshake::server(secret, nonce))
    }

    fn new(handshake: Handshake) -> Self {
        Self {
            handshake: Some(Box::new(handshake)),
            input: Input::default(),
            output: Output::default(),
            heartbeat: Heartbeat::default(),
            messages: Messages::default(),
            questions: Questions::default(),
            reroutes: Vec::new(),
            sent_goodbye: false,
            received_goodbye: false,
            closed: None,
        }
    }

    /// Takes bytes from the stream, which may start and end anywhere in a frame.
    pub fn handle_input(&mut self, bytes: &[u8]) {
        if self.closed.is_some() || bytes.is_empty() {
            return;
        }
        self.input.push(bytes);
        // Bytes do not extend a handshake, which has one deadline however slowly they come.
        if self.is_open() {
            self.heartbeat.reset();
        }
    }

    /// Takes note that the peer has ended the stream.
    pub fn handle_eof(&mut self) {
        if self.sent_goodbye || self.received_goodbye {
            self.close(departed());
        } else {
            self.refuse(error!(PeerFailed, "it has gone without closing the connection"));
        }
    }

    /// The time between two ticks, for an engine with this timeout.
    pub fn tick_period(timeout: Duration) -> Duration {
        Heartbeat::period(timeout)
    }

    /// Pings a peer that has been quiet, and closes if it has been silent for `timeout`.
    pub fn handle_tick(&mut self, timeout: Duration) {
        let limit = Heartbeat::limit(timeout);
        match (&self.handshake, self.heartbeat.tick()) {
            (None, Liveness::Quiet) => self.send(&Frame::Ping),
            (None, Liveness::Dead) => self.refuse(
                error!(PeerFailed, "it has shown no sign of life for {limit:?}")
                    .remedy("it is stopped, or its host cannot be reached"),
            ),
            (Some(handshake), Liveness::Dead) if handshake.awaits_client() => {
                self.refuse(error!(TimedOut, "the handshake took over {limit:?}"));
            }
            _ => {}
        }
    }

    /// Reads frames from the input until one needs the driver. A bad frame closes the session.
    pub fn poll_event(&mut self) -> Option<Event> {
        while self.closed.is_none() {
            let frame = self.input.next_frame().transpose()?;
            match frame.map_err(Ending::from).and_then(|frame| self.handle_frame(frame)) {
                Ok(Some(event)) => return Some(event),
                Ok(None) => {}
                Err(Ending::Silent(why)) => self.close(why),
                Err(Ending::Refusal(why)) => self.refuse(why),
            }
        }
        None
    }

    /// The next bytes to send. It is empty only if there are none.
    pub fn output(&self) -> &[u8] {
        self.output.front()
    }

    /// Drops the first `len` bytes of the [`output`](Self::output), which the stream has taken.
    pub fn consume_output(&mut self, len: usize) {
        self.output.consume(len);
    }

    fn handle_frame(&mut self, frame: Frame) -> Result<Option<Event>, Ending> {
        if let Frame::Refusal { kind, reason } = frame {
            return Err(Ending::Silent(self.refused(kind, &reason)));
        }
        let Some(handshake) = &mut self.handshake else {
            return Ok(self.serve(frame)?);
        };
        match handshake.handle(frame)? {
            handshake::Action::Send(frame) => {
                self.send(&frame);
                Ok(None)
            }
            handshake::Action::Report(event) => Ok(Some(event)),
            handshake::Action::Open => {
                self.open();
                Ok(Some(Event::Opened))
            }
        }
    }

    /// Handles a frame that comes after the handshake.
    fn serve(&mut self, frame: Frame) -> Result<Option<Event>> {
        Ok(match frame {
            Frame::Lookup { question, name } => {
                Some(Event::Asked(QuestionId(question), Query::LookUp(name)))
            }
            Frame::Check { question, grant } => {
                Some(Event::Asked(QuestionId(question), Query::Check(grant)))
            }
            Frame::Answer { question, found } if QuestionId(question) == RECHECK => {
                Some(Event::Rechecked { stands: found.is_some() })
            }
            Frame::Answer { question, found } => {
                self.questions.on_answer(QuestionId(question), found).then_some(Event::Answered)
            }
            Frame::Revoked { grant } => Some(Event::Revoked { grant }),
            Frame::Message(message) => {
                self.messages.on_message(message)?;
                Some(Event::Message)
            }
            Frame::Taken { count } => {
                self.messages.on_credits(count);
                Some(Event::Credits)
            }
            Frame::Reroute(step) => {
                if self.reroutes.iter().map(|step| step.len() + 1024).sum::<usize>() > MAX_REROUTES
                {
                    return Err(error!(
                        Malformed,
                        "it moves between its NICs without waiting for an answer"
                    ));
                }
                self.reroutes.push(step);
                Some(Event::Reroute)
            }
            Frame::Goodbye => {
                self.received_goodbye = true;
                Some(Event::Goodbye)
            }
            Frame::Ping => {
                self.send(&Frame::Pong);
                None
            }
            Frame::Pong | Frame::Unknown => None,
            _ => return Err(error!(Malformed, "it repeated part of the handshake")),
        })
    }

    /// The error for a refusal from the peer.
    fn refused(&self, kind: ErrorKind, reason: &str) -> Error {
        let reason = crate::escaped(&reason.chars().take(MAX_REASON).collect::<String>());
        if self.is_open() {
            error!(PeerFailed, "it has given up, and says: {reason}")
        } else {
            Error::new(kind, format!("it refused: {reason}"))
        }
    }

    fn open(&mut self) {
        self.handshake = None;
        self.heartbeat.reset();
    }

    fn send(&mut self, frame: &Frame) {
        if self.closed.is_none()
            && let Err(why) = self.output.push(frame)
        {
            self.close(why);
        }
    }
}

/// The application's side. No call waits, and one that comes out of turn sends nothing. The
/// exception is [`say_goodbye`](Self::say_goodbye), which also works during the handshake: a server
/// may close a peer that it has accepted, before the client has confirmed.
impl Session {
    /// Whether a client has been [welcomed](Event::Welcomed), and has yet to offer its record.
    pub fn is_welcomed(&self) -> bool {
        self.handshake.as_ref().is_some_and(|handshake| handshake.is_welcomed())
    }

    /// Sends this end's connection record: a client's once it is welcomed, and a server's once it
    /// has the client's.
    pub fn offer(&mut self, record: Vec<u8>) -> Result<()> {
        let offer = self.handshake.as_mut().ok_or_else(handshake::out_of_turn)?.offer(record)?;
        // The time that a server took to accept does not count against the client.
        self.heartbeat.reset();
        self.send(&offer);
        Ok(())
    }

    /// The connection record that the peer has [offered](Event::Offered).
    pub fn take_record(&mut self) -> Option<Vec<u8>> {
        self.handshake.as_mut()?.take_record()
    }

    /// Tells the server that the client's queue pairs are connected, and opens the client's
    /// session.
    pub fn confirm(&mut self) -> Result<()> {
        let ready = self.handshake.as_ref().ok_or_else(handshake::out_of_turn)?.confirm()?;
        self.open();
        self.send(&ready);
        Ok(())
    }

    /// Whether the handshake has finished. It stays true after the session has closed.
    pub fn is_open(&self) -> bool {
        self.handshake.is_none()
    }

    /// Asks a question. It gives `None` until the session is open, and while too many others are
    /// unanswered or have answers that were not taken.
    pub fn ask(&mut self, query: &Query) -> Option<QuestionId> {
        let question = self.is_open().then(|| self.questions.begin())??;
        self.send(&query.to_frame(question));
        Some(question)
    }

    /// The answer to `question`, if that has come.
    pub fn take_answer(&mut self, question: QuestionId) -> Option<Answer> {
        self.questions.take_answer(question)
    }

    /// Gives up on a question. It counts among the unanswered until its answer has come.
    pub fn abandon(&mut self, question: QuestionId) {
        self.questions.abandon(question);
    }

    /// Asks again about a key whose first connection has ended. Any number of rechecks may be in
    /// flight, and each gives one [`Event::Rechecked`], in order.
    pub fn recheck(&mut self, grant: u64) {
        self.send_if_open(&Query::Check(grant).to_frame(RECHECK));
    }

    /// Answers the peer's [question](Event::Asked).
    pub fn answer(&mut self, question: QuestionId, found: Answer) {
        self.send_if_open(&Frame::Answer { question: question.0, found });
    }

    /// Tells the peer that a key about which it has asked is revoked.
    pub fn announce_revocation(&mut self, grant: u64) {
        self.send_if_open(&Frame::Revoked { grant });
    }

    /// Sends a message, and tells whether it could: the session must be open, and have a credit.
    ///
    /// A session stays [open](Self::is_open) after it has closed, and then drops the message and
    /// may still give `true`. So look at [`closed`](Self::closed) too.
    pub fn send_message(&mut self, message: &[u8]) -> Result<bool> {
        Self::check_message(message)?;
        let may_send = self.is_open() && self.messages.spend_credit();
        if may_send {
            self.send(&Frame::Message(message.to_vec()));
        }
        Ok(may_send)
    }

    /// Refuses a message that is too long to send.
    pub fn check_message(message: &[u8]) -> Result<()> {
        let len = message.len();
        if len > MAX_MESSAGE {
            return Err(error!(
                InvalidInput,
                "a message of {len} bytes; the most is {MAX_MESSAGE}"
            )
            .remedy("put longer data, and send word of it"));
        }
        Ok(())
    }

    /// Whether a message waits to be taken.
    pub fn has_message(&self) -> bool {
        self.messages.has_message()
    }

    /// Takes the oldest message. The peer gets its credits back in batches.
    pub fn take_message(&mut self) -> Option<Vec<u8>> {
        let message = self.messages.take()?;
        if let Some(count) = self.messages.take_credits_due() {
            self.send(&Frame::Taken { count });
        }
        Some(message)
    }

    /// Sends a step of a failover.
    pub fn send_reroute(&mut self, step: Vec<u8>) {
        self.send_if_open(&Frame::Reroute(step));
    }

    /// Takes the oldest step of a failover that the peer has sent.
    pub fn take_reroute(&mut self) -> Option<Vec<u8>> {
        (!self.reroutes.is_empty()).then(|| self.reroutes.remove(0))
    }

    /// Tells the peer that this end has flushed. The peer answers by ending the stream.
    pub fn say_goodbye(&mut self) {
        self.sent_goodbye = true;
        self.send(&Frame::Goodbye);
    }

    /// Whether the peer has said goodbye.
    pub fn is_departing(&self) -> bool {
        self.received_goodbye
    }

    /// Tells the peer why, and closes.
    pub fn refuse(&mut self, why: Error) {
        self.send(&Frame::refusal(&why));
        self.close(why);
    }

    /// Closes without telling the peer why. Only the first reason is kept.
    pub fn close(&mut self, why: Error) {
        self.closed.get_or_insert(why);
        self.input = Input::default();
    }

    /// Why the session has closed, if it has.
    pub fn closed(&self) -> Option<&Error> {
        self.closed.as_ref()
    }

    fn send_if_open(&mut self, frame: &Frame) {
        if self.is_open() {
            self.send(frame);
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session")
            .field("handshake", &self.handshake.as_ref().map(|handshake| handshake.step()))
            .field("closed", &self.closed)
            .finish_non_exhaustive()
    }
}

/// The end of a connection that the peer closed in good order.
pub(crate) fn departed() -> Error {
    error!(Closed, "it has closed the connection")
}
