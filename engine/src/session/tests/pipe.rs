//! Two sessions, over a pipe that splits, delays, cuts and corrupts their bytes anywhere.

use std::collections::VecDeque;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::session::messages::{MAX_MESSAGE, WINDOW};
use crate::session::questions::MAX_QUESTIONS;
use crate::session::{Answer, Query, QuestionId};

const RECORDS: [&[u8]; 2] = [b"the client's record", b"the server's record"];

/// What one end has told the other, by kind. Each kind must arrive in its order.
#[derive(Clone, Debug, Default, PartialEq)]
struct Log {
    record: Option<Vec<u8>>,
    messages: Vec<Vec<u8>>,
    revocations: Vec<u64>,
}

/// A session, and an application that does at once whatever the session needs.
struct End {
    session: Session,
    /// 0 for the client, and 1 for the server.
    side: usize,
    /// What the stream has taken from the session, and has yet to deliver.
    in_flight: VecDeque<u8>,
    said: Log,
    heard: Log,
    /// The unanswered questions, each with the answer that is due unless it was abandoned.
    questions: VecDeque<(QuestionId, Option<Answer>)>,
    /// The answers that are due to rechecks.
    rechecks: VecDeque<bool>,
}

#[derive(Clone, Debug)]
enum Action {
    /// The stream takes up to this many bytes from the session.
    Write(usize),
    /// The stream delivers up to this many to the other end.
    Deliver(usize),
    Send {
        count: usize,
        len: usize,
    },
    Take(usize),
    LookUp(usize),
    Abandon(Index),
    Recheck(u64),
    Revoke(u64),
}

/// Each is for the side with that index.
fn actions() -> impl Strategy<Value = Vec<(usize, Action)>> {
    let len = || prop_oneof![1..4usize, 1..60usize, Just(usize::MAX)];
    let action = prop_oneof![
        6 => len().prop_map(Action::Write),
        6 => len().prop_map(Action::Deliver),
        2 => (1..50usize, 0..40usize).prop_map(|(count, len)| Action::Send { count, len }),
        1 => (1..40usize).prop_map(Action::Take),
        1 => (1..12usize).prop_map(Action::LookUp),
        1 => any::<Index>().prop_map(Action::Abandon),
        1 => any::<u64>().prop_map(Action::Recheck),
        1 => any::<u64>().prop_map(Action::Revoke),
    ];
    vec((0..2usize, action), 0..400)
}

struct Pipe([End; 2]);

impl Pipe {
    fn new(secret: Option<&str>) -> Self {
        Self([(0, client(secret)), (1, server(secret))].map(|(side, session)| End {
            session,
            side,
            in_flight: VecDeque::new(),
            said: Log::default(),
            heard: Log::default(),
            questions: VecDeque::new(),
            rechecks: VecDeque::new(),
        }))
    }

    fn act(&mut self, side: usize, action: &Action) {
        let End { session, in_flight, said, heard, questions, rechecks, .. } = &mut self.0[side];
        match *action {
            Action::Write(most) => {
                let len = most.min(session.output().len());
                in_flight.extend(&session.output()[..len]);
                session.consume_output(len);
            }
            Action::Deliver(most) => {
                let bytes = Vec::from_iter(in_flight.drain(..most.min(in_flight.len())));
                self.0[1 - side].receive(&bytes);
            }
            Action::Send { count, len } => {
                for _ in 0..count {
                    let message = vec![said.messages.len() as u8; len];
                    if session.send_message(&message).unwrap() {
                        said.messages.push(message);
                    }
                }
            }
            Action::Take(most) => {
                heard.messages.extend(std::iter::from_fn(|| session.take_message()).take(most));
            }
            Action::LookUp(count) => {
                for name in (0..count).map(|name| name.to_string()) {
                    let has_room = session.is_open() && questions.len() < MAX_QUESTIONS;
                    let question = session.ask(&Query::LookUp(name.clone()));
                    assert_eq!(question.is_some(), has_room);
                    questions.extend(question.map(|id| (id, Some(Some(name.into())))));
                }
            }
            Action::Abandon(which) if !questions.is_empty() => {
                let (id, due) = which.get_mut(questions.make_contiguous());
                session.abandon(*id);
                *due = None;
            }
            Action::Recheck(grant) if session.is_open() => {
                session.recheck(grant);
                rechecks.push_back(grant.is_multiple_of(2));
            }
            Action::Revoke(grant) if session.is_open() => {
                session.announce_revocation(grant);
                said.revocations.push(grant);
            }
            Action::Abandon(_) | Action::Recheck(_) | Action::Revoke(_) => {}
        }
    }

    /// Delivers and takes everything.
    fn settle(&mut self) {
        // A handshake takes three round trips, and output that wraps round takes two writes.
        for side in [0, 1].repeat(8) {
            for action in [Action::Take, Action::Write, Action::Deliver] {
                self.act(side, &action(usize::MAX));
            }
        }
    }

    /// Checks that each end has heard the start of what the other said, and nothing else.
    fn assert_nothing_is_invented(&self) {
        for [from, to] in [[0, 1], [1, 0]] {
            let (said, heard) = (&self.0[from].said, &self.0[to].heard);
            assert!(heard.record.is_none() || heard.record == said.record);
            assert!(said.messages.starts_with(&heard.messages));
            assert!(said.revocations.starts_with(&heard.revocations));
            assert!(said.messages.len() - heard.messages.len() <= WINDOW as usize);
        }
    }
}

impl End {
    fn receive(&mut self, bytes: &[u8]) {
        self.session.handle_input(bytes);
        while let Some(event) = self.session.poll_event() {
            match event {
                Event::Welcomed => self.offer(),
                Event::Offered => {
                    self.heard.record = self.session.take_record();
                    if self.side == 0 { self.session.confirm().unwrap() } else { self.offer() }
                }
                // A name stands for itself, and even grants stand.
                Event::Asked(id, Query::LookUp(name)) => self.session.answer(id, Some(name.into())),
                Event::Asked(id, Query::Check(grant)) => {
                    self.session.answer(id, grant.is_multiple_of(2).then(Vec::new));
                }
                Event::Answered => {
                    let (id, due) = self.questions.pop_front().expect("a question");
                    assert_eq!(self.session.take_answer(id), due);
                }
                Event::Rechecked { stands } => assert_eq!(self.rechecks.pop_front(), Some(stands)),
                Event::Revoked { grant } => self.heard.revocations.push(grant),
                Event::Opened | Event::Message | Event::Credits | Event::Goodbye => {}
                Event::Reroute => panic!("nobody has sent a step of a failover"),
            }
        }
    }

    fn offer(&mut self) {
        self.said.record = Some(RECORDS[self.side].to_vec());
        self.session.offer(RECORDS[self.side].to_vec()).unwrap();
    }
}

fn secrets() -> impl Strategy<Value = Option<&'static str>> {
    prop::option::of(Just("secret"))
}

/// Frames that a peer may send to an open session, with the longest messages and frames among them.
fn heavy_frames() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        8 => (0..=MAX_MESSAGE).prop_map(|len| Frame::Message(vec![0; len])),
        1 => (0..130_000usize).prop_map(|len| Frame::Lookup { question: 1, name: "n".repeat(len) }),
        1 => any::<u32>().prop_map(|count| Frame::Taken { count }),
        1 => Just(Frame::Ping),
    ]
    .prop_map(|frame| frame.encode())
}

proptest! {
    #[test]
    fn everything_arrives_however_it_is_split_and_delayed(secret in secrets(), actions in actions()) {
        let mut pipe = Pipe::new(secret);
        for (side, action) in &actions {
            pipe.act(*side, action);
            pipe.assert_nothing_is_invented();
        }
        pipe.settle();
        for [end, other] in [[0, 1], [1, 0]].map(|sides| sides.map(|side| &pipe.0[side])) {
            prop_assert!(end.session.is_open() && end.session.closed().is_none());
            prop_assert_eq!(&end.heard, &other.said);
            prop_assert!(end.questions.is_empty() && end.rechecks.is_empty());
            prop_assert_eq!(heap_size(&end.session), 0);
        }
    }

    #[test]
    fn a_cut_anywhere_is_a_failure_that_loses_only_the_tail(
        secret in secrets(),
        actions in actions(),
    ) {
        let mut pipe = Pipe::new(secret);
        actions.iter().for_each(|(side, action)| pipe.act(*side, action));
        for side in 0..2 {
            let had_message = pipe.0[side].session.has_message();
            pipe.0[side].session.handle_eof();
            prop_assert_eq!(ending(&pipe.0[side].session), Some(ErrorKind::PeerFailed));
            prop_assert_eq!(pipe.0[side].session.has_message(), had_message);
            pipe.act(side, &Action::Take(usize::MAX));
        }
        pipe.assert_nothing_is_invented();
    }

    /// A flip in a frame's length can make the receiver wait for more, which its heartbeat ends.
    #[test]
    fn a_flipped_bit_ends_the_session_and_is_never_believed(
        actions in actions(),
        side in 0..2usize,
        (at, bit) in (any::<Index>(), 0..8u8),
    ) {
        let mut pipe = Pipe::new(Some("secret"));
        pipe.settle();
        actions.iter().for_each(|(side, action)| pipe.act(*side, action));
        pipe.act(side, &Action::Revoke(1));
        pipe.act(side, &Action::Write(usize::MAX));
        *at.get_mut(pipe.0[side].in_flight.make_contiguous()) ^= 1 << bit;
        pipe.settle();
        pipe.assert_nothing_is_invented();
        let receiver = &pipe.0[1 - side].session;
        prop_assert!(receiver.closed().is_some() || receiver.input.heap_size() > 0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn memory_is_bounded_whatever_a_peer_sends(
        frames in vec(heavy_frames(), 0..120),
        read_size in 1000..=16usize << 10,
    ) {
        // A window of messages, and a frame that is partly read into a buffer that may have
        // doubled.
        const BOUND: usize = WINDOW as usize * MAX_MESSAGE + 2 * ((128 + 16) << 10);
        let (mut session, _) = open_pair();
        for bytes in frames.concat().chunks(read_size) {
            feed_bytes(&mut session, bytes);
            take_output(&mut session);
            prop_assert!(heap_size(&session) <= BOUND);
        }
        let messages = frames.iter().filter(|frame| frame[16] == 10).count();
        prop_assert_eq!(session.closed().is_some(), messages > WINDOW as usize);
    }
}
