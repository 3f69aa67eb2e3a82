//! Each step of the handshake, against each frame, secret and version.

use ErrorKind::{
    Closed, Exhausted, InvalidInput, Malformed, PeerFailed, PermissionDenied, TimedOut, Unsupported,
};

use super::*;
use crate::session::Query;
use crate::session::handshake::{ClientStep, ServerStep, Step};

const HELLO: Frame = Frame::Hello { oldest: 1, newest: 1, features: 1, nonce: CLIENT_NONCE };
const WELCOME: Frame =
    Frame::Welcome { version: 1, features: 1, nonce: SERVER_NONCE, wants_secret: false };

const STEPS: [Step; 8] = [
    Step::Client(ClientStep::AwaitingWelcome),
    Step::Client(ClientStep::Welcomed),
    Step::Client(ClientStep::AwaitingOffer),
    Step::Client(ClientStep::Offered),
    Step::Server(ServerStep::AwaitingHello),
    Step::Server(ServerStep::AwaitingOffer),
    Step::Server(ServerStep::Offered),
    Step::Server(ServerStep::AwaitingReady),
];

fn offer(record: &[u8]) -> Frame {
    Frame::Offer { record: record.to_vec(), hmac: [0; 32] }
}

/// A session with no secret that has got as far as `step`, and has nothing to send.
fn at(step: Step) -> Session {
    let mut session = if matches!(step, Step::Client(_)) { client(None) } else { server(None) };
    loop {
        take_output(&mut session);
        match session.handshake.as_ref().unwrap().step() {
            reached if reached == step => return session,
            Step::Client(ClientStep::AwaitingWelcome) => drop(feed(&mut session, &WELCOME)),
            Step::Server(ServerStep::AwaitingHello) => drop(feed(&mut session, &HELLO)),
            Step::Client(ClientStep::Welcomed) | Step::Server(ServerStep::Offered) => {
                session.offer(Vec::new()).unwrap();
            }
            _ => assert_eq!(feed(&mut session, &offer(b"")), [Event::Offered]),
        }
    }
}

#[test]
fn each_side_sends_its_frames_in_turn() {
    let (mut client, mut server) = (client(None), server(None));
    assert_eq!((sent(&mut client), sent(&mut server)), (vec![HELLO], vec![]));
    assert_eq!(feed(&mut server, &HELLO), []);
    assert_eq!(sent(&mut server), [WELCOME]);

    assert_eq!(feed(&mut client, &WELCOME), [Event::Welcomed]);
    assert!(client.is_welcomed());
    client.offer(b"client".to_vec()).unwrap();
    assert_eq!(sent(&mut client), [offer(b"client")]);

    assert_eq!(feed(&mut server, &offer(b"client")), [Event::Offered]);
    assert_eq!(server.take_record().unwrap(), b"client");
    server.offer(b"server".to_vec()).unwrap();
    assert_eq!(sent(&mut server), [offer(b"server")]);

    assert_eq!(feed(&mut client, &offer(b"server")), [Event::Offered]);
    assert_eq!(client.take_record().unwrap(), b"server");
    assert!(!client.is_open());
    client.confirm().unwrap();
    assert_eq!(sent(&mut client), [Frame::Ready]);

    assert!(client.is_open() && !server.is_open());
    assert_eq!(feed(&mut server, &Frame::Ready), [Event::Opened]);
    assert!(server.is_open());
}

#[test]
fn only_the_frame_that_is_due_keeps_a_handshake_going() {
    let frames = [
        HELLO,
        WELCOME,
        offer(b""),
        Frame::Ready,
        Frame::Refusal { kind: Exhausted, reason: "no".into() },
        Frame::Lookup { question: 1, name: "a".into() },
        Frame::Check { question: 1, grant: 2 },
        Frame::Answer { question: 1, found: None },
        Frame::Revoked { grant: 2 },
        Frame::Message(Vec::new()),
        Frame::Taken { count: 1 },
        Frame::Goodbye,
        Frame::Ping,
        Frame::Pong,
        Frame::Unknown,
    ];
    for (step, frame) in STEPS.iter().flat_map(|step| frames.iter().map(move |it| (*step, it))) {
        use {ClientStep as C, ServerStep as S};
        // How the session ends, and whether it tells the peer why.
        let due = match (step, frame) {
            (Step::Client(C::AwaitingWelcome), Frame::Welcome { .. })
            | (
                Step::Client(C::AwaitingOffer) | Step::Server(S::AwaitingOffer),
                Frame::Offer { .. },
            )
            | (Step::Server(S::AwaitingHello), Frame::Hello { .. })
            | (Step::Server(S::AwaitingReady), Frame::Ready) => (None, false),
            (_, Frame::Refusal { .. }) => (Some(Exhausted), false),
            (Step::Client(_), Frame::Goodbye) => (Some(Closed), false),
            (Step::Client(C::AwaitingWelcome), Frame::Offer { .. })
            | (Step::Client(C::AwaitingOffer), Frame::Welcome { .. }) => (Some(Malformed), false),
            _ => (Some(Malformed), true),
        };
        let mut session = at(step);
        let events = feed(&mut session, frame);
        assert_eq!((ending(&session), has_refused(&mut session)), due, "{frame:?} at {step:?}");
        assert!(due.0.is_none() || events.is_empty(), "{frame:?} at {step:?} gave {events:?}");
    }
}

#[test]
fn a_call_out_of_turn_sends_nothing() {
    for step in STEPS {
        let mut session = at(step);
        assert_eq!(session.ask(&Query::Check(1)), None);
        assert!(!session.send_message(b"early").unwrap());
        session.recheck(1);
        session.announce_revocation(1);
        if step != Step::Client(ClientStep::Offered) {
            assert_eq!(session.confirm().unwrap_err().kind(), InvalidInput);
        }
        if !matches!(step, Step::Client(ClientStep::Welcomed) | Step::Server(ServerStep::Offered)) {
            assert_eq!(session.offer(Vec::new()).unwrap_err().kind(), InvalidInput);
        }
        assert_eq!((sent(&mut session), ending(&session)), (vec![], None), "{step:?}");
    }
    let (mut open, _) = open_pair();
    assert!(open.offer(Vec::new()).is_err() && open.confirm().is_err() && open.output().is_empty());
}

#[test]
fn a_later_client_is_met_at_the_newest_common_version() {
    let answer = |oldest, newest| {
        let mut server = server(None);
        feed(&mut server, &Frame::Hello { oldest, newest, features: u64::MAX, nonce: [0; 16] });
        sent(&mut server).remove(0)
    };
    assert_eq!(answer(1, 9), WELCOME);
    assert!(matches!(answer(2, 9), Frame::Refusal { kind: Unsupported, .. }));
    assert!(matches!(answer(0, 0), Frame::Refusal { kind: Unsupported, .. }));
}

#[test]
fn a_client_refuses_a_version_that_it_did_not_offer() {
    for version in [0, 2] {
        let mut client = client(None);
        let welcome = Frame::Welcome { version, features: 0, nonce: [0; 16], wants_secret: false };
        assert_eq!((feed(&mut client, &welcome), ending(&client)), (vec![], Some(Unsupported)));
    }
}

#[test]
fn only_the_same_secret_gets_a_record_across() {
    let secrets = [None, Some("one"), Some("two")];
    for (ours, theirs) in secrets.iter().flat_map(|&ours| secrets.map(|theirs| (ours, theirs))) {
        let (mut client, mut server) = (client(ours), server(theirs));
        relay(&mut client, &mut server);
        if relay(&mut server, &mut client) == [Event::Welcomed] {
            client.offer(b"record".to_vec()).unwrap();
        }
        relay(&mut client, &mut server);
        relay(&mut server, &mut client);
        assert_eq!(server.take_record().is_some(), ours == theirs);
        assert_eq!(ending(&client), (ours != theirs).then_some(PermissionDenied));
    }
}

/// The server asks for the secret without knowing it, and echoes the client's offer.
#[test]
fn a_client_does_not_take_its_own_hmac_for_the_servers() {
    let mut client = client(Some("one"));
    let welcome =
        Frame::Welcome { version: 1, features: 1, nonce: CLIENT_NONCE, wants_secret: true };
    feed(&mut client, &welcome);
    client.offer(b"record".to_vec()).unwrap();
    let echo = sent(&mut client).pop().unwrap();
    assert_eq!(feed(&mut client, &echo), []);
    assert_eq!((ending(&client), client.take_record()), (Some(PermissionDenied), None));
}

#[test]
fn only_a_server_that_waits_for_its_client_times_out() {
    for step in STEPS {
        let mut session = at(step);
        let waits = matches!(step, Step::Server(step) if step != ServerStep::Offered);
        assert_eq!(ticks_to_close(&mut session), waits.then_some(8), "{step:?}");
        assert_eq!(
            (ending(&session), has_refused(&mut session)),
            (waits.then_some(TimedOut), waits)
        );
    }
}

#[test]
fn hello_and_offer_share_one_deadline_and_ready_has_its_own() {
    let mut slow = server(None);
    for byte in &HELLO.encode()[..6] {
        feed_bytes(&mut slow, &[*byte]);
        slow.handle_tick(TIMEOUT);
    }
    feed_bytes(&mut slow, &HELLO.encode()[6..]);
    assert_eq!(ticks_to_close(&mut slow), Some(2));

    let mut unaccepted = at(Step::Server(ServerStep::Offered));
    assert_eq!(ticks_to_close(&mut unaccepted), None);
    unaccepted.offer(Vec::new()).unwrap();
    assert_eq!(ticks_to_close(&mut unaccepted), Some(8));
}

/// A server may accept a client and drop it at once. The client's `connect` still succeeds.
#[test]
fn a_record_that_came_before_the_end_can_still_be_taken() {
    let mut client = at(Step::Client(ClientStep::AwaitingOffer));
    feed(&mut client, &offer(b"record"));
    client.handle_eof();
    assert_eq!(client.take_record().unwrap(), b"record");
    client.confirm().unwrap();
    assert!(ending(&client) == Some(PeerFailed) && has_refused(&mut client));
}
