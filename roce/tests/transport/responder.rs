//! The responder, fed packets by hand.

use bellpull_roce::packet::{End, Extent, Header, Kind, Nak, Request, Response, Syndrome};
use bellpull_roce::{
    Atomic, Event, Mtu, Path, QpState, Received, Remote, Rights, RnrTimer, Sge, Status,
};

use crate::host::{READ_ONLY, at, sge};
use crate::rig::{A, B, GIDS, MTU, QPN, Rig, Setup, packet};

const FULL: &[u8] = &[0xEE; MTU as usize];
const LAST: End = End::Last(None);
const ACK: Response = Response::Acknowledge(Syndrome::Ack);
const ONLY: Response = Response::Read { first: true, last: true };

fn nak(nak: Nak) -> Response {
    Response::Acknowledge(Syndrome::Nak(nak))
}

fn send(first: bool, end: End) -> Request {
    Request::Send { first, end }
}

fn write(remote: Remote, len: u32, end: End) -> Request {
    Request::Write { first: Some(Extent { remote, len }), end }
}

fn write_more(end: End) -> Request {
    Request::Write { first: None, end }
}

fn read(remote: Remote, len: u32) -> Request {
    Request::Read(Extent { remote, len })
}

fn add(remote: Remote) -> Request {
    Request::Atomic(remote, Atomic::FetchAdd(1))
}

fn replies(rig: &mut Rig) -> Vec<(i32, Response)> {
    let response = |(offset, header, _): (_, Header, _)| match header.kind {
        Kind::Response(response, _) => (offset, response),
        Kind::Request(request) => panic!("the responder sent {request:?}"),
    };
    rig.intercept(B).into_iter().map(response).collect()
}

fn ask(rig: &mut Rig, offset: i32, request: Request, payload: &[u8]) -> Vec<(i32, Response)> {
    rig.inject(B, offset, Kind::Request(request), payload);
    replies(rig)
}

#[test]
fn each_opcode_early_then_expected_then_old() {
    let immediate = End::Last(Some(7));
    let swap = Request::Atomic(at(0), Atomic::CompareSwap { compare: 5, swap: 6 });
    let send_first = Some(send(true, End::More));
    let write_first = |packets| Some(write(at(0), packets * MTU, End::More));
    // The packet that must come before, the packet itself, and its answer.
    let cases = [
        (None, send(true, End::More), ACK),
        (send_first, send(false, End::More), ACK),
        (send_first, send(false, LAST), ACK),
        (send_first, send(false, immediate), ACK),
        (None, send(true, LAST), ACK),
        (None, send(true, immediate), ACK),
        (None, write(at(0), 2 * MTU, End::More), ACK),
        (write_first(3), write_more(End::More), ACK),
        (write_first(2), write_more(LAST), ACK),
        (write_first(2), write_more(immediate), ACK),
        (None, write(at(0), MTU, LAST), ACK),
        (None, write(at(0), MTU, immediate), ACK),
        (None, read(at(0), MTU), ONLY),
        (None, swap, Response::Atomic(5)),
        (None, add(at(0)), Response::Atomic(5)),
    ];
    for (before, request, answer) in cases {
        let rig = &mut Rig::new(Setup::default());
        rig.host(B).memory[..8].copy_from_slice(&5u64.to_ne_bytes());
        (0..2).for_each(|_| rig.post_recv(B, &[sge(0, 4 * MTU)]));
        let turn = before.map_or(0, |before| ask(rig, 0, before, FULL).len() as i32);
        let payload = if answer == ACK { FULL } else { &[] };
        let state = |rig: &mut Rig| (rig.host(B).memory.clone(), rig.host(B).received.len());

        let untouched = state(rig);
        assert_eq!(ask(rig, turn + 1, request, payload), [(turn, nak(Nak::Sequence))]);
        assert_eq!(ask(rig, turn + 2, request, payload), [], "one NAK for one gap");
        assert!(state(rig) == untouched, "early {request:?} was executed");

        assert_eq!(ask(rig, turn, request, payload), [(turn, answer)], "{request:?}");
        assert_eq!(state(rig) == untouched, answer == ONLY, "{request:?}");

        rig.host(B).memory.fill(5);
        let untouched = state(rig);
        assert_eq!(ask(rig, turn, request, payload), [(turn, answer)], "old {request:?}");
        assert!(state(rig) == untouched, "old {request:?} was executed");
    }
}

#[test]
fn a_bad_request_fails_both_sides_and_changes_nothing() {
    let (invalid, access) = (Nak::InvalidRequest, Nak::RemoteAccess);
    let end = Setup::default().memory as u64;
    let (unknown, read_only) =
        (Remote { address: 0, key: 9 }, Remote { address: 0, key: READ_ONLY });
    let cases: [(Request, &[u8], Nak); 20] = [
        (write(unknown, MTU, LAST), FULL, access),
        (write(read_only, MTU, LAST), FULL, access),
        (write(read_only, MTU, End::Last(Some(1))), FULL, access),
        (write(at(end - 2 * u64::from(MTU)), 2 * MTU + 1, End::More), FULL, access),
        (write(at(u64::MAX), MTU, LAST), FULL, access),
        (read(unknown, 1), &[], access),
        (read(at(end - 300), 301), &[], access),
        (add(read_only), &[], access),
        (add(at(end)), &[], access),
        (add(at(4)), &[], invalid),
        (write(at(0), MTU + 1, LAST), FULL, invalid),
        (write(at(0), MTU, End::More), FULL, invalid),
        (write(at(0), 999, End::More), &FULL[4..], invalid),
        (write(at(0), MTU + 4, LAST), &[1; MTU as usize + 4], invalid),
        (write_more(LAST), FULL, invalid),
        (send(false, LAST), FULL, invalid),
        (read(at(0), u32::MAX), &[], invalid),
        (read(at(0), 4), &[0; 4], invalid),
        (Request::SendInvalidate { first: true, key: 1 }, &[1; 4], invalid),
        (Request::Unsupported(0x18), &[], invalid),
    ];
    for (request, payload, why) in cases {
        let rig = &mut Rig::new(Setup::default());
        rig.post_recv(B, &[sge(0, MTU)]);
        let memory = rig.host(B).memory.clone();
        assert_eq!(ask(rig, 0, request, payload), [(0, nak(why))], "{request:?}");
        // The NAK may be lost, so it is repeated, and nothing else is executed.
        assert_eq!(ask(rig, 0, write(at(0), MTU, LAST), FULL), [(0, nak(why))]);
        assert!(rig.host(B).memory == memory, "{request:?}");
        let event = if why == access { Event::AccessViolation } else { Event::InvalidRequest };
        assert_eq!(rig.host(B).events, [event]);
        assert_eq!(rig.host(B).received[0].outcome, Err(Status::Flushed));
        assert_eq!(rig.sides[B].status(QPN).unwrap().state, QpState::Error);

        rig.sides[B].fail(QPN).unwrap();
        assert_eq!(ask(rig, 0, request, payload), []);
    }
}

#[test]
fn a_fault_during_a_send_is_reported_through_its_receive() {
    let read_only = Sge { key: READ_ONLY, ..sge(0, 2 * MTU) };
    let cases = [
        (sge(0, MTU + 3), send(false, LAST), Status::LocalLength, Nak::InvalidRequest),
        (read_only, send(false, LAST), Status::LocalProtection, Nak::RemoteOperation),
        (sge(0, 999), write_more(LAST), Status::RemoteInvalidRequest, Nak::InvalidRequest),
    ];
    for (buffer, second, status, why) in cases {
        let rig = &mut Rig::new(Setup::default());
        rig.post_recv(B, &[buffer]);
        ask(rig, 0, send(true, End::More), FULL);
        assert_eq!(ask(rig, 1, second, &[1; 4])[0].1, nak(why));
        assert_eq!(rig.host(B).received[0].outcome, Err(status));
        assert_eq!(rig.host(B).events, []);
    }
}

#[test]
fn the_queue_pairs_rights_and_read_depth_bind_the_peer() {
    let requests = [(write(at(0), MTU, LAST), FULL), (read(at(0), 8), &[]), (add(at(0)), &[])];
    for (request, payload) in requests {
        let rig = &mut Rig::new(Setup::default());
        rig.sides[B].set_rights(QPN, Rights::default()).unwrap();
        assert_eq!(ask(rig, 0, request, payload), [(0, nak(Nak::InvalidRequest))]);
    }

    let rig = &mut Rig::new(Setup::default());
    (0..5).for_each(|offset| rig.inject(B, offset, Kind::Request(read(at(0), 8)), &[]));
    let answers = [(0, ONLY), (1, ONLY), (2, ONLY), (3, ONLY), (4, nak(Nak::InvalidRequest))];
    assert_eq!(replies(rig), answers);
}

#[test]
fn empty_operations_need_no_key() {
    let rig = &mut Rig::new(Setup::default());
    let nowhere = Remote { address: u64::MAX, key: 0 };
    rig.post_recv(B, &[]);
    assert_eq!(ask(rig, 0, write(nowhere, 0, LAST), &[]), [(0, ACK)]);
    assert_eq!(ask(rig, 1, read(nowhere, 0), &[]), [(1, ONLY)]);
    assert_eq!(ask(rig, 2, write(nowhere, 0, End::Last(Some(9))), &[]), [(2, ACK)]);
    let received = Received {
        write: true,
        len: 0,
        immediate: Some(9),
        invalidated: None,
        solicited: false,
        origin: None,
    };
    assert_eq!(rig.host(B).received[0].outcome, Ok(received));
}

#[test]
fn one_ack_serves_many_and_never_names_a_read() {
    let rig = &mut Rig::new(Setup::default());
    (0..9).for_each(|offset| rig.inject(B, offset, Kind::Request(write(at(0), MTU, LAST)), FULL));
    assert_eq!(replies(rig), [(8, ACK)]);
    ask(rig, 9, read(at(0), 8), &[]);
    assert_eq!(ask(rig, 3, write(at(0), MTU, LAST), FULL), [(8, ACK)]);
}

#[test]
fn a_read_resumes_where_the_duplicate_asks() {
    let rig = &mut Rig::new(Setup::default());
    assert_eq!(ask(rig, 0, read(at(0), 3 * MTU + 1), &[]).len(), 4);
    rig.inject(B, 2, Kind::Request(read(at(512), MTU + 1)), &[]);
    let [(2, first, head), (3, last, tail)] = &rig.intercept(B)[..] else { panic!() };
    assert_eq!(first.kind, Kind::Response(Response::Read { first: true, last: false }, 1));
    assert_eq!(last.kind, Kind::Response(Response::Read { first: false, last: true }, 1));
    assert_eq!([&head[..], tail].concat(), rig.host(B).memory[512..769]);
    assert_eq!(ask(rig, 2, read(at(512), 3 * MTU), &[]), [], "longer than the original");

    rig.host(B).revoked = true;
    assert_eq!(ask(rig, 3, read(at(768), 1), &[]), [(3, nak(Nak::RemoteAccess))]);
    assert_eq!(rig.sides[B].status(QPN).unwrap().state, QpState::Sending);
}

#[test]
fn a_key_revoked_under_a_read_stops_it() {
    let rig = &mut Rig::new(Setup::default());
    rig.inject(B, 0, Kind::Request(read(at(0), 3 * MTU)), &[]);
    rig.host(B).revoked = true;
    assert_eq!(replies(rig), [(0, nak(Nak::RemoteAccess))]);
    assert_eq!(rig.host(B).events, [Event::AccessViolation]);
}

#[test]
fn without_a_receive_only_the_first_packet_is_answered() {
    let rig = &mut Rig::new(Setup::default());
    let not_ready = Response::Acknowledge(Syndrome::ReceiverNotReady(RnrTimer::new(12)));
    for _ in 0..2 {
        assert_eq!(ask(rig, 0, send(true, End::More), FULL), [(0, not_ready)]);
        assert_eq!(ask(rig, 1, send(false, LAST), FULL), []);
    }
}

#[test]
fn strangers_are_not_heard() {
    let rig = &mut Rig::new(Setup::default());
    let good = rig.header(0, Kind::Request(write(at(0), MTU, LAST)));
    let cases = [
        (GIDS[B], GIDS[B], good),
        (GIDS[A], GIDS[A], good),
        (GIDS[A], GIDS[B], Header { pkey: 0x8001, ..good }),
        (GIDS[A], GIDS[B], Header { dest_qp: QPN + 1, ..good }),
    ];
    for (source, destination, header) in cases {
        rig.sides[B].handle_packet(rig.now, &source, &destination, 0, &packet(&header, FULL));
    }
    assert_eq!(replies(rig), []);
    assert_eq!(rig.sides[B].counters().rejected, 4);
    assert!(!rig.sides[B].status(QPN).unwrap().heard_from_peer);
}

#[test]
fn the_first_request_in_rtr_raises_an_event() {
    let (setup, path) = (Setup::default(), Path::new(GIDS[B], GIDS[A], 1, QPN, Mtu::MIN));
    let rig = &mut Rig::new(setup);
    rig.sides[B].reset(QPN).unwrap();
    assert_eq!(ask(rig, 0, read(at(0), 8), &[]), []);
    rig.sides[B].connect(QPN, path, setup.receiving).unwrap();
    (0..2).for_each(|offset| assert_eq!(ask(rig, offset, read(at(0), 8), &[]), [(offset, ONLY)]));
    assert_eq!(rig.host(B).events, [Event::Established]);
}

#[test]
fn a_shared_receive_queue_is_not_flushed() {
    let mut setup = Setup::default();
    setup.config.recv_depth = None;
    let rig = &mut Rig::new(setup);
    (0..2).for_each(|_| rig.post_recv(B, &[sge(0, 999)]));
    ask(rig, 0, send(true, End::More), FULL);
    rig.sides[B].fail(QPN).unwrap();
    assert_eq!(rig.host(B).received.len(), 1, "only the receive in hand");
    assert_eq!(rig.host(B).events, [Event::LastWqeReached]);
}

/// rxe would otherwise ignore the second NAK, and count the timeout against its retries.
#[test]
fn progress_between_two_gaps_in_a_message_is_acknowledged() {
    let rig = &mut Rig::new(Setup::default());
    let mut unasked = |offset, request| {
        let header = Header { ack_request: false, ..rig.header(offset, Kind::Request(request)) };
        rig.sides[B].handle_packet(rig.now, &GIDS[A], &GIDS[B], 0, &packet(&header, FULL));
        replies(rig)
    };
    assert_eq!(unasked(0, write(at(0), 8 * MTU, End::More)), []);
    assert_eq!(unasked(2, write_more(End::More)), [(1, nak(Nak::Sequence))]);
    assert_eq!(unasked(1, write_more(End::More)), []);
    assert_eq!(unasked(3, write_more(End::More)), [(1, ACK), (2, nak(Nak::Sequence))]);
}
