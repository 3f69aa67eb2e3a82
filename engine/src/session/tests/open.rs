//! An open session: its heartbeat, its limits, and the ways in which it ends.

use ErrorKind::{Closed, InvalidInput, Malformed, PeerFailed};
use bellpull_base::error;

use super::*;
use crate::session::messages::{CREDIT_BATCH, MAX_MESSAGE, WINDOW};
use crate::session::questions::MAX_QUESTIONS;
use crate::session::stream::MAX_OUTPUT;
use crate::session::{Query, QuestionId};

#[test]
fn a_silent_peer_is_pinged_once_and_given_up_after_the_timeout() {
    let (mut session, _) = open_pair();
    assert_eq!(Session::tick_period(TIMEOUT) * 8, TIMEOUT);
    assert_eq!(Session::tick_period(Duration::from_millis(1)), Duration::from_millis(125));
    for tick in 1..8 {
        session.handle_tick(TIMEOUT);
        assert_eq!(sent(&mut session), Vec::from_iter((tick == 2).then_some(Frame::Ping)));
    }
    assert_eq!(ticks_to_close(&mut session), Some(1));
    assert!(ending(&session) == Some(PeerFailed) && has_refused(&mut session));
}

#[test]
fn an_idle_peer_that_answers_pings_is_kept_and_holds_no_buffers() {
    let (mut client, mut server) = open_pair();
    for _ in 0..100 {
        client.handle_tick(TIMEOUT);
        assert_eq!(relay(&mut client, &mut server), []);
        assert_eq!(relay(&mut server, &mut client), []);
    }
    assert_eq!((ending(&client), heap_size(&client), heap_size(&server)), (None, 0, 0));
}

#[test]
fn credits_run_out_and_come_back_in_batches() {
    let (mut sender, mut receiver) = open_pair();
    let send_all = |sender: &mut Session| {
        std::iter::repeat_with(|| sender.send_message(b"m").unwrap()).take_while(|&it| it).count()
    };
    assert_eq!(send_all(&mut sender), WINDOW as usize);
    relay(&mut sender, &mut receiver);
    for taken in 1..=CREDIT_BATCH {
        assert_eq!(receiver.take_message().unwrap(), b"m");
        let events = relay(&mut receiver, &mut sender);
        assert_eq!(events, Vec::from_iter((taken == CREDIT_BATCH).then_some(Event::Credits)));
    }
    assert_eq!(send_all(&mut sender), CREDIT_BATCH as usize);

    feed(&mut sender, &Frame::Taken { count: u32::MAX });
    assert_eq!(send_all(&mut sender), WINDOW as usize);
}

#[test]
fn a_peer_that_ignores_the_limits_on_messages_is_refused() {
    let (mut flooded, mut other) = open_pair();
    let longest = Frame::Message(vec![0; MAX_MESSAGE]);
    (0..WINDOW).for_each(|_| assert_eq!(feed(&mut flooded, &longest), [Event::Message]));
    assert_eq!((feed(&mut flooded, &longest), ending(&flooded)), (vec![], Some(Malformed)));
    assert_eq!(std::iter::from_fn(|| flooded.take_message()).count(), WINDOW as usize);

    let too_long = vec![0; MAX_MESSAGE + 1];
    assert_eq!(other.send_message(&too_long).unwrap_err().kind(), InvalidInput);
    assert_eq!(
        (feed(&mut other, &Frame::Message(too_long)), ending(&other)),
        (vec![], Some(Malformed))
    );
}

#[test]
fn a_peer_that_asks_and_never_reads_is_dropped() {
    let (mut session, _) = open_pair();
    let pings = Frame::Ping.encode().repeat(1000);
    let rounds = (1..1000).find(|_| {
        feed_bytes(&mut session, &pings);
        assert!(heap_size(&session) <= 2 * MAX_OUTPUT);
        session.closed().is_some()
    });
    assert_eq!(rounds, Some(MAX_OUTPUT / pings.len() + 1));
    assert_eq!((ending(&session), heap_size(&session)), (Some(PeerFailed), 0));
}

#[test]
fn a_late_answer_is_not_taken_for_the_next_questions() {
    let (mut asker, mut owner) = open_pair();
    let abandoned = asker.ask(&Query::LookUp("old".into())).unwrap();
    asker.abandon(abandoned);
    asker.recheck(7);
    let awaited = asker.ask(&Query::LookUp("new".into())).unwrap();
    for event in relay(&mut asker, &mut owner) {
        match event {
            Event::Asked(question, Query::LookUp(name)) => {
                owner.answer(question, Some(name.into()))
            }
            Event::Asked(question, Query::Check(7)) => owner.answer(question, None),
            other => panic!("{other:?}"),
        }
    }
    assert_eq!(
        relay(&mut owner, &mut asker),
        [Event::Answered, Event::Rechecked { stands: false }, Event::Answered]
    );
    assert_eq!(asker.take_answer(abandoned), None);
    assert_eq!(asker.take_answer(awaited), Some(Some(b"new".to_vec())));
    assert_eq!(asker.take_answer(awaited), None);
}

#[test]
fn a_question_keeps_its_place_until_it_is_answered_and_done_with() {
    let (mut asker, _) = open_pair();
    let ask_all =
        |asker: &mut Session| Vec::from_iter(std::iter::from_fn(|| asker.ask(&Query::Check(1))));
    let answer = |asker: &mut Session, question: QuestionId, found: &[u8]| {
        feed(asker, &Frame::Answer { question: question.0, found: Some(found.to_vec()) })
    };
    let asked = ask_all(&mut asker);
    assert_eq!((asked.len(), sent(&mut asker).len()), (MAX_QUESTIONS, MAX_QUESTIONS));

    asker.abandon(asked[0]);
    for &question in &asked[1..3] {
        assert_eq!(answer(&mut asker, question, b"first"), [Event::Answered]);
        assert_eq!(answer(&mut asker, question, b"second"), []);
    }
    assert_eq!(answer(&mut asker, QuestionId(999), b"unasked"), []);
    assert_eq!(ask_all(&mut asker), []);

    assert_eq!(answer(&mut asker, asked[0], b"late"), [Event::Answered]);
    assert_eq!(asker.take_answer(asked[1]), Some(Some(b"first".to_vec())));
    asker.abandon(asked[2]);
    assert_eq!(ask_all(&mut asker).len(), 3);
}

#[test]
fn the_end_of_the_stream_is_orderly_only_after_a_goodbye() {
    let (mut leaver, mut other) = open_pair();
    leaver.say_goodbye();
    assert_eq!(relay(&mut leaver, &mut other), [Event::Goodbye]);
    assert!(other.is_departing() && !leaver.is_departing() && other.closed().is_none());
    for mut session in [leaver, other] {
        session.handle_eof();
        assert_eq!((ending(&session), sent(&mut session)), (Some(Closed), vec![]));
    }

    let (mut abandoned, _) = open_pair();
    abandoned.handle_eof();
    assert_eq!(ending(&abandoned), Some(PeerFailed));
}

#[test]
fn a_refusal_is_a_failure_of_the_peer_with_a_short_and_printable_reason() {
    let (mut session, mut refuser) = open_pair();
    refuser.refuse(error!(Exhausted, "\x1b[2J{}", "x".repeat(100_000)));
    relay(&mut refuser, &mut session);
    let text = session.closed().unwrap().to_string();
    assert!(text.contains(r"\u{1b}[2Jxx") && text.len() < 1100, "{text}");
    assert_eq!((ending(&session), sent(&mut session)), (Some(PeerFailed), vec![]));
}

#[test]
fn unknown_frames_are_ignored_and_those_of_the_handshake_are_not() {
    let (mut session, _) = open_pair();
    assert_eq!((feed(&mut session, &Frame::Unknown), ending(&session)), (vec![], None));
    assert_eq!((feed(&mut session, &Frame::Ready), ending(&session)), (vec![], Some(Malformed)));
}

#[test]
fn a_closed_session_keeps_its_first_reason_and_says_no_more() {
    let (mut session, _) = open_pair();
    session.close(error!(Closed, "first"));
    session.refuse(error!(PeerFailed, "second"));
    session.say_goodbye();
    session.handle_eof();
    assert_eq!(feed(&mut session, &Frame::Message(vec![1])), []);
    assert_eq!((ending(&session), heap_size(&session)), (Some(Closed), 0));
}

#[test]
fn steps_of_a_failover_come_in_order_and_take_bounded_memory() {
    let (mut sender, mut receiver) = open_pair();
    (0..2).for_each(|step| sender.send_reroute(vec![step]));
    assert_eq!(relay(&mut sender, &mut receiver), [Event::Reroute, Event::Reroute]);
    let taken = [(); 3].map(|()| receiver.take_reroute());
    assert_eq!(taken, [Some(vec![0]), Some(vec![1]), None]);

    (0..300).for_each(|_| sender.send_reroute(Vec::new()));
    assert_eq!(relay(&mut sender, &mut receiver).len(), 257);
    assert_eq!(receiver.closed().map(Error::kind), Some(ErrorKind::Malformed));
}
