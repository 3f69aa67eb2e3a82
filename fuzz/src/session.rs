//! Either side of a control session, with an attacker between it and an honest peer.
//!
//! The peer is a real session that usually knows the secret, so an input that does no harm gets
//! past the HMAC, and the attacker can start from any step. It alters, drops, repeats and invents
//! frames, and splits the stream anywhere. The application under test may be slow to offer and to
//! confirm, so that frames, ticks and the end of the stream also arrive while those calls are due.

use std::collections::VecDeque;
use std::time::Duration;

use bellpull::fuzzing::first_frame;
use bellpull::session::{Event, Query, QuestionId, Session};
use bellpull::{ErrorKind, Secret};

use crate::support::envelope::{body, forge, seal};
use crate::support::{Input, assert_printable};

/// The kind of record.
const FRAME: u8 = 4;
/// Types of frame.
const REFUSAL: u8 = 5;
const PONG: u8 = 14;
/// The most messages that may wait to be taken.
const WINDOW: usize = 64;
/// The most questions that may be open.
const QUESTIONS: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Client,
    Server,
}

/// A session, and its application.
struct End {
    side: Side,
    session: Session,
    record: Vec<u8>,
    /// The application takes its turn in the handshake only at a [`Call::Proceed`].
    is_slow: bool,
    /// The event of the handshake that the application has yet to act on.
    due: Option<Event>,
    /// The record that the session took from its peer.
    accepted: Option<Vec<u8>>,
    events: Vec<Event>,
    /// The messages that have come and are not yet taken.
    waiting: usize,
    /// The questions that were neither abandoned nor had their answers taken.
    questions: Vec<QuestionId>,
}

/// Something that an application or its driver does unprompted.
#[derive(Clone, Copy)]
enum Call<'a> {
    Send(&'a [u8], usize),
    Take(usize),
    LookUp(usize),
    TakeAnswers,
    Abandon,
    Recheck,
    Revoke,
    Goodbye,
    Tick(usize),
    /// Offers or confirms, if that is due.
    Proceed,
}

struct Attack {
    /// The session under test, which gets its input in pieces.
    victim: End,
    /// The same session again, which gets its input whole. The two must never differ.
    twin: End,
    peer: End,
    /// The peer's frames that the attacker has yet to pass on.
    held: VecDeque<Vec<u8>>,
    /// Every frame from either end, to replay or to echo.
    seen: Vec<Vec<u8>>,
}

pub fn run(side: Side, bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    let secret = input.pick(&[Some("secret"), None]);
    let peer_secret = if input.one_in(8) { input.pick(&[Some("other"), None]) } else { secret };
    let peer_side = if side == Side::Client { Side::Server } else { Side::Client };
    let is_slow = input.one_in(2);
    let mut attack = Attack {
        victim: End { is_slow, ..End::new(side, secret, b"record") },
        twin: End { is_slow, ..End::new(side, secret, b"record") },
        peer: End::new(peer_side, peer_secret, input.bytes(16)),
        held: VecDeque::new(),
        seen: Vec::new(),
    };
    let mut is_undisturbed = true;
    attack.exchange();
    while input.more() {
        is_undisturbed &= attack.step(input);
        attack.exchange();
    }
    while attack.victim.due.is_some() || !attack.held.is_empty() {
        attack.call_victim(Call::Proceed);
        let frame = attack.held.pop_front().unwrap_or_default();
        attack.deliver(input, &frame);
        attack.exchange();
    }

    let Attack { victim, peer, .. } = &attack;
    if is_undisturbed {
        assert_eq!(victim.session.is_open(), secret == peer_secret, "{:?}", victim.session);
    }
    if let (Some(_), Some(record)) = (secret, &victim.accepted) {
        assert!(secret == peer_secret && *record == peer.record, "a forged record was accepted");
    }
    if let Some(error) = victim.session.closed() {
        assert_printable(&error.to_string());
        assert_ne!(error.kind(), ErrorKind::InvalidInput, "the peer's fault was taken for ours");
    }
}

impl Attack {
    /// Tells whether the step was one that cannot spoil a handshake.
    fn step(&mut self, input: &mut Input<'_>) -> bool {
        let bytes = match input.below(14) {
            0..4 => {
                let count = self.held.len().min(input.pick(&[1, 1, 3, 100]));
                let frames = Vec::from_iter(self.held.drain(..count));
                self.deliver(input, &frames.concat());
                return true;
            }
            4 | 5 => {
                let call = Call::invent(input);
                self.peer.call(call);
                return call.is_harmless();
            }
            6 => {
                let call = Call::invent(input);
                self.call_victim(call);
                return call.is_harmless();
            }
            7 => self.held.pop_front().map(|frame| forge(input, &frame)).unwrap_or_default(),
            8 => input
                .among(&mut self.seen)
                .cloned()
                .unwrap_or_default()
                .repeat(input.pick(&[1, WINDOW + 1])),
            // The zeroes make up whatever fields the type needs.
            9 => seal(FRAME, &[&[input.below(16) as u8], input.bytes(32), &[0; 40]].concat()),
            10 => {
                let mut frame = self.held.pop_front().unwrap_or_default();
                frame.truncate(input.below(frame.len() + 1));
                [&frame, input.bytes(32)].concat()
            }
            11 | 12 => {
                self.call_victim(Call::Proceed);
                return true;
            }
            _ => {
                self.victim.session.handle_eof();
                self.twin.session.handle_eof();
                assert!(self.victim.session.closed().is_some());
                Vec::new()
            }
        };
        self.deliver(input, &bytes);
        false
    }

    fn call_victim(&mut self, call: Call<'_>) {
        self.victim.call(call);
        self.twin.call(call);
    }

    fn deliver(&mut self, input: &mut Input<'_>, bytes: &[u8]) {
        self.twin.receive(bytes);
        for piece in bytes.chunks(input.pick(&[usize::MAX, 1, 15, 16, 17, 50])) {
            self.victim.receive(piece);
        }
    }

    /// Passes the victim's frames to the peer, and holds the peer's.
    fn exchange(&mut self) {
        let (victim, twin) = (&mut self.victim, &mut self.twin);
        let frames = victim.take_frames();
        assert_eq!(frames, twin.take_frames());
        assert_eq!(std::mem::take(&mut victim.events), std::mem::take(&mut twin.events));
        let ending = |end: &End| end.session.closed().map(ToString::to_string);
        assert_eq!(ending(victim), ending(twin));

        let types = Vec::from_iter(frames.iter().map(|frame| body(frame)[0]));
        assert!(victim.session.is_open() || !types.contains(&PONG), "a stranger was answered");
        assert!(!types.iter().rev().skip(1).any(|&it| it == REFUSAL), "a frame followed a refusal");

        self.peer.receive(&frames.concat());
        self.seen.extend(frames);
        for frame in self.peer.take_frames() {
            self.seen.push(frame.clone());
            self.held.push_back(frame);
        }
    }
}

impl End {
    fn new(side: Side, secret: Option<&str>, record: &[u8]) -> Self {
        let secret = secret.map(|secret| Secret::new(secret).unwrap());
        let session = match side {
            Side::Client => Session::client(secret, [1; 16]),
            Side::Server => Session::server(secret, [2; 16]),
        };
        Self {
            side,
            session,
            record: record.to_vec(),
            is_slow: false,
            due: None,
            accepted: None,
            events: Vec::new(),
            waiting: 0,
            questions: Vec::new(),
        }
    }

    fn receive(&mut self, bytes: &[u8]) {
        self.session.handle_input(bytes);
        while let Some(event) = self.session.poll_event() {
            let session = &mut self.session;
            let is_handshake = matches!(event, Event::Welcomed | Event::Offered);
            assert_eq!(is_handshake, !session.is_open(), "{event:?} came in {session:?}");
            assert!(session.closed().is_none(), "{event:?} came after the end");
            assert_eq!(self.due, None, "{event:?} came in the application's turn");
            match &event {
                Event::Welcomed | Event::Offered => self.due = Some(event.clone()),
                Event::Opened => assert!(self.accepted.is_some()),
                Event::Asked(question, _) => session.answer(*question, Some(b"key".to_vec())),
                Event::Message => self.waiting += 1,
                _ => {}
            }
            assert!(self.waiting <= WINDOW);
            self.events.push(event);
            if !self.is_slow {
                self.proceed();
            }
        }
    }

    /// Takes the application's turn in the handshake, even if the session has closed meanwhile.
    fn proceed(&mut self) {
        let Some(event) = self.due.take() else { return };
        let session = &mut self.session;
        if event == Event::Offered {
            assert!(self.accepted.replace(session.take_record().unwrap()).is_none());
        }
        match (event, self.side) {
            (Event::Offered, Side::Client) => session.confirm().unwrap(),
            _ => session.offer(self.record.clone()).unwrap(),
        }
    }

    fn call(&mut self, call: Call<'_>) {
        let session = &mut self.session;
        match call {
            Call::Send(message, count) => {
                let sent = (0..count).filter(|_| session.send_message(message).unwrap()).count();
                assert!(sent <= if session.is_open() { WINDOW } else { 0 });
            }
            Call::Take(most) => {
                let taken = std::iter::from_fn(|| session.take_message()).take(most).count();
                assert_eq!(taken, most.min(self.waiting));
                self.waiting -= taken;
            }
            Call::LookUp(count) => {
                let ask = || session.ask(&Query::LookUp("k".into()));
                self.questions.extend(std::iter::from_fn(ask).take(count));
                assert!(self.questions.len() <= if session.is_open() { QUESTIONS } else { 0 });
            }
            Call::TakeAnswers => self.questions.retain(|&it| session.take_answer(it).is_none()),
            Call::Abandon => {
                if let Some(question) = self.questions.pop() {
                    session.abandon(question);
                    assert_eq!(session.take_answer(question), None);
                }
            }
            Call::Recheck => session.recheck(1),
            Call::Revoke => session.announce_revocation(1),
            Call::Goodbye => session.say_goodbye(),
            Call::Tick(count) => {
                let awaits_application = self.due.is_some() && session.closed().is_none();
                (0..count).for_each(|_| session.handle_tick(TIMEOUT));
                let has_closed = session.closed().is_some();
                assert!(!(awaits_application && has_closed), "the peer was blamed for our delay");
            }
            Call::Proceed => self.proceed(),
        }
    }

    fn take_frames(&mut self) -> Vec<Vec<u8>> {
        let mut stream = Vec::new();
        while let output @ [_, ..] = self.session.output() {
            stream.extend(output);
            self.session.consume_output(output.len());
        }
        let (mut rest, mut frames) = (&stream[..], Vec::new());
        while !rest.is_empty() {
            let (frame, len) = first_frame(rest).unwrap().expect("a whole frame");
            frames.push(frame);
            rest = &rest[len..];
        }
        frames
    }
}

impl<'a> Call<'a> {
    fn invent(input: &mut Input<'a>) -> Self {
        match input.below(9) {
            0 => Self::Send(input.bytes(8), input.pick(&[1, 20, WINDOW + 1])),
            1 => Self::Take(input.pick(&[1, 16, WINDOW + 1])),
            2 => Self::LookUp(input.pick(&[1, QUESTIONS + 1])),
            3 => Self::Recheck,
            4 => Self::Revoke,
            5 => Self::Goodbye,
            6 => Self::TakeAnswers,
            7 => Self::Abandon,
            _ => Self::Tick(input.pick(&[1, 2, 8])),
        }
    }

    /// Whether a handshake goes on regardless.
    fn is_harmless(self) -> bool {
        !matches!(self, Self::Goodbye | Self::Tick(_))
    }
}
