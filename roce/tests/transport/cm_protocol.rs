//! The connection manager alone: its MADs, its search for a listener, and what a peer can make it keep.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::time::{Duration, Instant};

use bellpull_roce::Psn;
use bellpull_roce::cm::{
    self, Arrival, Body, Event, Handle, MAX_SERVICE_TIME, MAX_SILENCE, Manager, Message, Output,
    Proposal, Request, Search, Service, State, Subject, Terms, Transmit, Unreachable, reason,
};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::rig::GIDS;
use crate::wire::seeded;

const PATH: Proposal =
    Proposal { mtu: 3, ack_timeout: 17, traffic_class: 0, flow_label: 0, pkey: 0xffff };
const PORT: u16 = 7471;
const ROCE: u16 = 4791;

fn service() -> Service {
    Service { space: 0x106, source: (GIDS[0], 40_000).into(), destination: (GIDS[1], PORT).into() }
}

fn place(port: u16) -> SocketAddrV6 {
    SocketAddrV6::new(GIDS[1], port, 0, 0)
}

fn from_port(slid: u16) -> Arrival {
    Arrival { source: GIDS[1], slid, destination: GIDS[0], ifindex: 0 }
}

/// A manager, and a test that plays its peer.
struct Rig {
    manager: Manager,
    now: Instant,
}

impl Rig {
    fn new() -> Self {
        Self { manager: Manager::new(1, 5000, 0), now: Instant::now() }
    }

    /// Asks another host, where the listener may be on either port.
    fn connect(&mut self) -> Handle {
        let search =
            Search::new(SocketAddrV6::new(GIDS[0], 6000, 0, 0), &[PORT, ROCE].map(place), false);
        self.manager.connect(self.now, search.unwrap(), service(), PATH, &Terms::default()).unwrap()
    }

    fn output(&mut self) -> (Vec<Transmit>, Vec<Event>) {
        let (mut sent, mut events) = (Vec::new(), Vec::new());
        while let Some(output) = self.manager.poll_output() {
            match output {
                Output::Transmit(transmit) => sent.push(*transmit),
                Output::Event(_, event) => events.push(event),
                Output::Closed(_) => {}
            }
        }
        (sent, events)
    }

    /// The one MAD that it has sent since it was last asked, which must have gone to this port.
    fn sent_to(&mut self, port: u16) -> Message {
        let (mut sent, events) = self.output();
        assert_eq!((sent.len(), events), (1, vec![]));
        assert_eq!(sent[0].route.destination, place(port));
        sent.remove(0).message
    }

    fn hear(&mut self, slid: u16, message: Message) -> Option<cm::Incoming> {
        self.manager.handle_message(self.now, from_port(slid), message)
    }

    /// Accepts a request from queue pair 5 with queue pair 6, and returns the REP too.
    fn accept(&mut self) -> (Handle, Message) {
        let handle = self.hear(6001, request(77, 5)).unwrap().handle;
        self.manager.accept(self.now, handle, &Terms { qpn: 6, ..Terms::default() }).unwrap();
        (handle, self.sent_to(5001))
    }

    fn answer(&mut self, slid: u16, question: &Message, body: Body) {
        self.hear(slid, Message { sender: 77, receiver: question.sender, body, ..*question });
    }

    fn expire(&mut self) {
        self.now = self.manager.poll_timeout().unwrap();
        self.manager.handle_timeout(self.now);
    }

    /// Lets timers expire, showing `each` what is sent, until an event. Returns that, and the time taken.
    fn await_event(&mut self, mut each: impl FnMut(&mut Self, &Message)) -> (Event, Duration) {
        let start = self.now;
        loop {
            match self.output() {
                (_, events) if !events.is_empty() => return (events[0].clone(), self.now - start),
                (sent, _) => sent.iter().for_each(|it| each(self, &it.message)),
            }
            self.expire();
        }
    }
}

fn request(id: u32, qpn: u32) -> Message {
    let terms = Terms { qpn, ..Terms::default() };
    let (service, psn) = (Some(service()), Psn::new(0));
    let request = Request {
        service,
        guid: 2,
        lid: 5001,
        gids: GIDS,
        is_reliable: true,
        psn,
        path: PATH,
        terms,
    };
    Message { transaction: 9, sender: id, receiver: 0, body: Body::Req(request) }
}

fn reply() -> Body {
    Body::Rep { guid: 2, psn: Psn::new(0), terms: Terms::default() }
}

fn nobody_listens() -> Body {
    Body::Rej {
        subject: Subject::Req,
        reason: reason::INVALID_SERVICE_ID,
        guid: 0,
        private_data: vec![],
    }
}

#[test]
fn the_port_that_answers_decides_where_the_data_go() {
    for (answering, slid, dlid) in [(PORT, 5001, 5001), (PORT, 0, ROCE), (ROCE, 0, 0)] {
        let mut rig = Rig::new();
        let handle = rig.connect();
        let first = rig.sent_to(PORT);
        rig.expire();
        let second = rig.sent_to(ROCE);
        rig.answer(slid, if answering == PORT { &first } else { &second }, reply());
        assert_eq!(rig.manager.agreement(handle).unwrap().path.dlid, dlid);
    }
}

#[test]
fn nobody_listens_only_once_both_ports_have_said_so() {
    let mut rig = Rig::new();
    rig.connect();
    rig.sent_to(PORT);
    rig.manager.handle_refusal(rig.now, None, place(PORT), None);
    let question = rig.sent_to(ROCE);
    rig.answer(0, &question, nobody_listens());
    assert!(matches!(rig.output().1[..], [Event::Rejected { reason: 8, .. }]));

    // rxe's word alone is believed only after the other port has had a few more tries.
    rig.connect();
    rig.sent_to(PORT);
    rig.expire();
    let question = rig.sent_to(ROCE);
    rig.answer(0, &question, nobody_listens());
    let mut tries = 0;
    let (event, time) = rig.await_event(|_, _| tries += 1);
    assert!(
        matches!(event, Event::Rejected { reason: 8, .. }) && tries > 2 && time < MAX_SILENCE / 2
    );
}

#[test]
fn an_mra_buys_time_for_as_long_as_the_peer_lives_but_not_for_ever() {
    let mra = Body::Mra { subject: Subject::Req, service_timeout: 31 };
    let mut rig = Rig::new();
    rig.connect();
    let (event, time) = rig.await_event(|rig, question| rig.answer(5001, question, mra.clone()));
    assert_eq!(event, Event::Unreachable(Unreachable::Undecided));
    assert!(time.abs_diff(MAX_SERVICE_TIME) < Duration::from_secs(1));

    rig.connect();
    let question = rig.sent_to(PORT);
    rig.answer(5001, &question, mra);
    let (event, time) = rig.await_event(|_, _| {});
    assert_eq!(event, Event::Unreachable(Unreachable::Silent));
    assert!(time < MAX_SILENCE + Duration::from_secs(1));
}

#[test]
fn a_peer_at_port_4791_is_answered_there_whatever_its_request_says() {
    let mut rig = Rig::new();
    for (slid, port) in [(0, ROCE), (6001, 5001)] {
        let incoming = rig.hear(slid, request(port.into(), port.into())).unwrap();
        rig.manager.accept(rig.now, incoming.handle, &Terms::default()).unwrap();
        assert!(matches!(rig.sent_to(port).body, Body::Rep { .. }));
    }
}

#[test]
fn a_stranger_cannot_end_a_connection() {
    let mut rig = Rig::new();
    let (handle, ours) = rig.accept();
    rig.answer(5001, &ours, Body::Rtu);
    let dreq = |sender, remote_qpn| Message {
        sender,
        receiver: ours.sender,
        body: Body::Dreq { remote_qpn },
        ..ours
    };
    let elsewhere =
        Arrival { source: Ipv6Addr::from_bits(0xC), slid: 5001, destination: GIDS[0], ifindex: 0 };
    rig.manager.handle_message(rig.now, elsewhere, dreq(77, 6));
    rig.hear(5001, dreq(78, 6));
    rig.hear(5001, dreq(77, 7));
    assert_eq!(rig.manager.state(handle), Some(State::Established));
    rig.hear(5001, dreq(77, 6));
    assert_eq!(rig.manager.state(handle), Some(State::DreqReceived));
}

#[test]
fn a_disconnection_after_a_lost_rtu_is_the_only_event() {
    let mut rig = Rig::new();
    let (_, ours) = rig.accept();
    rig.answer(5001, &ours, Body::Dreq { remote_qpn: 6 });
    assert_eq!(rig.output().1, [Event::Disconnected { timed_out: false }]);
}

#[test]
fn a_released_connection_makes_no_request_stale() {
    let mut rig = Rig::new();
    let (handle, ours) = rig.accept();
    rig.answer(5001, &ours, Body::Rtu);
    rig.manager.release(rig.now, handle);
    assert_eq!(rig.manager.state(handle), Some(State::DreqSent));
    assert!(rig.hear(6001, request(78, 5)).is_some());
}

#[test]
fn a_stale_request_does_not_answer_a_dreq_for_the_application() {
    let mut rig = Rig::new();
    let (handle, ours) = rig.accept();
    rig.answer(5001, &ours, Body::Dreq { remote_qpn: 6 });
    rig.output();
    assert!(rig.hear(6001, request(78, 5)).is_none());
    assert!(matches!(rig.sent_to(6001).body, Body::Rej { reason: reason::STALE_CONNECTION, .. }));
    assert_eq!(rig.manager.state(handle), Some(State::DreqReceived));
}

#[test]
fn a_refusal_moves_on_only_the_request_that_met_it() {
    let mut rig = Rig::new();
    let (refused, first) = (rig.connect(), rig.sent_to(PORT));
    let (delivered, second) = (rig.connect(), rig.sent_to(PORT));
    rig.manager.handle_refusal(rig.now, Some(refused), place(PORT), None);
    assert_eq!(rig.sent_to(ROCE).sender, first.sender);
    rig.answer(5001, &second, reply());
    assert_eq!(rig.manager.state(delivered), Some(State::RepReceived));
}

#[test]
fn a_flood_of_requests_leaves_a_bounded_number_behind_and_then_none() {
    let (mut rig, mut handles) = (Rig::new(), Vec::new());
    for id in 1..1000 {
        rig.manager.refuse(from_port(6001), &request(id, id), reason::INVALID_SERVICE_ID);
    }
    assert!(rig.manager.is_empty());
    for id in 1..6000 {
        handles.push(rig.hear(6001, request(id, id)).unwrap().handle);
        rig.manager.release(rig.now, handles[handles.len() - 1]);
    }
    assert_eq!(handles.iter().filter_map(|&it| rig.manager.state(it)).count(), 4096);
    rig.expire();
    assert!(rig.manager.is_empty());
}

fn requests() -> impl Strategy<Value = Request> {
    let ips = prop_oneof![
        any::<[[u8; 4]; 2]>().prop_map(|ips| ips.map(IpAddr::from)),
        any::<[[u8; 16]; 2]>().prop_map(|ips| ips.map(IpAddr::from)),
    ];
    let service = (ips, any::<[u16; 3]>()).prop_map(|(ips, [space, from, to])| Service {
        space,
        source: SocketAddr::new(ips[0], from),
        destination: SocketAddr::new(ips[1], to),
    });
    let path = (0..16_u8, 0..32_u8, any::<u8>(), 0..1_u32 << 20, any::<u16>()).prop_map(
        |(mtu, ack_timeout, traffic_class, flow_label, pkey)| Proposal {
            mtu,
            ack_timeout,
            traffic_class,
            flow_label,
            pkey,
        },
    );
    let terms = (
        0..1_u32 << 24,
        any::<[u8; 2]>(),
        [0..8_u8, 0..8_u8],
        any::<[bool; 2]>(),
        vec(any::<u8>(), cm::MAX_REQUEST_DATA),
    )
        .prop_map(
            |(
                qpn,
                [responder_resources, initiator_depth],
                [retries, rnr_retries],
                [flow_control, srq],
                private_data,
            )| {
                Terms {
                    qpn,
                    qkey: 0,
                    responder_resources,
                    initiator_depth,
                    retries,
                    rnr_retries,
                    flow_control,
                    srq,
                    private_data,
                }
            },
        );
    (service, path, terms, any::<(u64, u16, [u128; 2], bool, u32)>()).prop_map(
        |(service, path, terms, (guid, lid, gids, is_reliable, psn))| {
            let (service, gids, psn) = (Some(service), gids.map(Into::into), Psn::new(psn));
            Request { service, guid, lid, gids, is_reliable, psn, path, terms }
        },
    )
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_request_survives_the_wire(request in requests(), transaction: u64, sender: u32) {
        let message = Message { transaction, sender, receiver: 0, body: Body::Req(request) };
        assert_eq!(Message::parse(&message.emit()), Some(message));
    }

    #[test]
    fn whatever_parses_reads_the_same_once_it_is_written_again(
        attribute in 0x10..=0x18_u8,
        mut bytes in vec(any::<u8>(), 256),
    ) {
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        (bytes[16], bytes[17]) = (0, attribute);
        // The fourth value of an MRA's or a REJ's subject is reserved.
        let is_reserved = matches!(attribute, 0x11 | 0x12) && bytes[32] >> 6 == 3;
        let message = Message::parse(&bytes);
        assert_eq!(message.is_none(), is_reserved);
        assert_eq!(message.as_ref().and_then(|it| Message::parse(&it.emit())), message);
        assert_eq!(Message::parse(&bytes[..255]), None);
    }
}
