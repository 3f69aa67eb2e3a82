//! Both sides of the handshake, which agrees on a version and exchanges connection records.
//!
//! ```text
//! client                                    server
//!    Hello: versions, nonce           ->
//!                                     <-    Welcome: version, nonce
//!    (creates its queue pairs)
//!    Offer: record, HMAC              ->
//!                                           (accepts: creates and connects its queue pairs)
//!                                     <-    Offer: record, HMAC
//!    (connects its queue pairs)
//!    Ready                            ->
//! ```
//!
//! The server creates nothing on its device for a client that has not shown the secret, and posts
//! nothing before `Ready`.

use bellpull_base::error;

use super::auth::{Authenticator, Nonce, Role};
use super::{Ending, Event, departed};
use crate::wire::{Frame, Protocol, Protocols};
use crate::{Error, Result, Secret};

pub(super) struct Handshake {
    step: Step,
    auth: Authenticator,
    /// The peer's connection record, from when its HMAC is verified until it is taken.
    record: Option<Vec<u8>>,
}

/// What a handshake waits for. Each side's steps are listed in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Client(ClientStep),
    Server(ServerStep),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ClientStep {
    AwaitingWelcome,
    /// The application has yet to offer its record.
    Welcomed,
    AwaitingOffer,
    /// The application has yet to confirm.
    Offered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ServerStep {
    AwaitingHello,
    AwaitingOffer,
    /// The application has yet to accept the client, by offering its own record.
    Offered,
    AwaitingReady,
}

/// What the session must do after a frame of the handshake.
pub(super) enum Action {
    Send(Frame),
    Report(Event),
    Open,
}

impl Handshake {
    /// Also gives the client's first frame.
    pub fn client(secret: Option<Secret>, nonce: Nonce) -> (Self, Frame) {
        let auth = Authenticator { secret, client_nonce: nonce, server_nonce: Nonce::default() };
        let Protocols { oldest, newest, features } = Protocols::OURS;
        (
            Self { step: Step::Client(ClientStep::AwaitingWelcome), auth, record: None },
            Frame::Hello { oldest, newest, features, nonce },
        )
    }

    pub fn server(secret: Option<Secret>, nonce: Nonce) -> Self {
        let auth = Authenticator { secret, client_nonce: Nonce::default(), server_nonce: nonce };
        Self { step: Step::Server(ServerStep::AwaitingHello), auth, record: None }
    }

    pub fn step(&self) -> Step {
        self.step
    }

    pub fn is_welcomed(&self) -> bool {
        self.step == Step::Client(ClientStep::Welcomed)
    }

    /// Whether this is a server that waits for a frame. Only those steps time out by the session's
    /// ticks. The others end at the deadline of whoever is connecting.
    pub fn awaits_client(&self) -> bool {
        matches!(self.step, Step::Server(step) if step != ServerStep::Offered)
    }

    pub fn handle(&mut self, frame: Frame) -> Result<Action, Ending> {
        match self.step {
            Step::Client(step) => self.handle_as_client(step, frame),
            Step::Server(step) => Ok(self.handle_as_server(step, frame)?),
        }
    }

    /// The frame that carries this end's record.
    pub fn offer(&mut self, record: Vec<u8>) -> Result<Frame> {
        let (role, next) = match self.step {
            Step::Client(ClientStep::Welcomed) => {
                (Role::Client, Step::Client(ClientStep::AwaitingOffer))
            }
            Step::Server(ServerStep::Offered) => {
                (Role::Server, Step::Server(ServerStep::AwaitingReady))
            }
            _ => return Err(out_of_turn()),
        };
        self.step = next;
        Ok(Frame::Offer { hmac: self.auth.sign(role, &record), record })
    }

    pub fn take_record(&mut self) -> Option<Vec<u8>> {
        self.record.take()
    }

    /// The client's last frame.
    pub fn confirm(&self) -> Result<Frame> {
        (self.step == Step::Client(ClientStep::Offered))
            .then_some(Frame::Ready)
            .ok_or_else(out_of_turn)
    }

    /// A client that dislikes a welcome or an offer hangs up, and does not tell the server why.
    fn handle_as_client(&mut self, step: ClientStep, frame: Frame) -> Result<Action, Ending> {
        let (next, event) = match (step, frame) {
            (
                ClientStep::AwaitingWelcome,
                frame @ (Frame::Welcome { .. } | Frame::Offer { .. }),
            ) => {
                self.check_welcome(frame).map_err(Ending::Silent)?;
                (ClientStep::Welcomed, Event::Welcomed)
            }
            (ClientStep::AwaitingOffer, frame @ (Frame::Welcome { .. } | Frame::Offer { .. })) => {
                self.check_offer(Role::Server, frame).map_err(Ending::Silent)?;
                (ClientStep::Offered, Event::Offered)
            }
            // The server's application may close a peer as soon as it has accepted it.
            (_, Frame::Goodbye) => return Err(Ending::Silent(departed())),
            _ => return Err(out_of_order().into()),
        };
        self.step = Step::Client(next);
        Ok(Action::Report(event))
    }

    fn handle_as_server(&mut self, step: ServerStep, frame: Frame) -> Result<Action> {
        let (next, action) = match (step, frame) {
            (ServerStep::AwaitingHello, frame) => {
                (ServerStep::AwaitingOffer, Action::Send(self.welcome(frame)?))
            }
            (ServerStep::AwaitingOffer, frame) => {
                self.check_offer(Role::Client, frame)?;
                (ServerStep::Offered, Action::Report(Event::Offered))
            }
            (ServerStep::AwaitingReady, Frame::Ready) => return Ok(Action::Open),
            _ => return Err(out_of_order()),
        };
        self.step = Step::Server(next);
        Ok(action)
    }

    /// The server's answer to a hello.
    fn welcome(&mut self, hello: Frame) -> Result<Frame> {
        let Frame::Hello { oldest, newest, features, nonce } = hello else {
            return Err(error!(Malformed, "the client did not start with a greeting"));
        };
        let Protocol { version, features } =
            Protocols::OURS.meet(Protocols { oldest, newest, features })?;
        self.auth.client_nonce = nonce;
        let wants_secret = self.auth.secret.is_some();
        Ok(Frame::Welcome { version, features, nonce: self.auth.server_nonce, wants_secret })
    }

    fn check_welcome(&mut self, welcome: Frame) -> Result<()> {
        let Frame::Welcome { version, features, nonce, wants_secret } = welcome else {
            return Err(error!(Malformed, "it did not answer the greeting"));
        };
        Protocols::OURS.meet(Protocols { oldest: version, newest: version, features })?;
        self.auth.server_nonce = nonce;
        match (wants_secret, &self.auth.secret) {
            (true, None) => Err(error!(PermissionDenied, "it requires a secret")),
            (false, Some(_)) => {
                Err(error!(PermissionDenied, "it has no secret, so it cannot prove who it is"))
            }
            _ => Ok(()),
        }
    }

    /// Keeps the record in the peer's offer, if the peer knows the secret.
    fn check_offer(&mut self, sender: Role, offer: Frame) -> Result<()> {
        let Frame::Offer { record, hmac } = offer else {
            return Err(error!(Malformed, "a connection record was due, and something else came"));
        };
        if !self.auth.verify(sender, &record, &hmac) {
            return Err(error!(PermissionDenied, "the two ends have different secrets"));
        }
        self.record = Some(record);
        Ok(())
    }
}

/// The peer's fault.
fn out_of_order() -> Error {
    error!(Malformed, "it broke the order of the handshake")
}

/// The application's fault.
pub(super) fn out_of_turn() -> Error {
    error!(InvalidInput, "that step of the handshake is not due")
}
