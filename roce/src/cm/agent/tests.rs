//! What an agent makes of packets that no device of ours would send.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use bellpull_base::os::Notifier;

use super::*;
use crate::Mtu;
use crate::cm::{Body, Proposal, Request, State, Terms, reason};

const LOOPBACK: Ipv6Addr = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
const PUBLIC: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
const PORT: u16 = 7471;
const SOURCE_PORT: u16 = 6001;
const LID: u16 = 53;

/// One with no ID. It has no socket either, so what it sends stays in its manager.
fn agent() -> Agent {
    let local = |gid| LocalGid { gid, ifindex: 1, interface: String::new(), mtu: Mtu::MIN };
    let gids = [LOOPBACK, PUBLIC].map(local).into();
    Agent::new((Ipv6Addr::UNSPECIFIED, 5000).into(), gids, &crate::Options::default()).unwrap()
}

fn listening(room: u32) -> Agent {
    let (mut agent, options) = (agent(), IdOptions::default());
    let channel = Channel(agent.channels.insert(Queue::new(Arc::new(Notifier::new().unwrap()))));
    agent.ids.insert(Entry {
        stage: Stage::Listening { room, logged: BTreeSet::new() },
        local: Some((Ipv4Addr::LOCALHOST, PORT).into()),
        ..Entry::new(channel, options)
    });
    agent.ports.insert((options.space, PORT, Id(0)));
    agent
}

fn request(port: u16) -> Request {
    let [source, destination] =
        [40_000, port].map(|it| (IpAddr::from(Ipv4Addr::LOCALHOST), it).into());
    Request {
        service: Some(Service { space: port_space::TCP, source, destination }),
        guid: 2,
        lid: LID,
        gids: [LOOPBACK; 2],
        is_reliable: true,
        psn: Psn::new(0),
        path: Proposal { mtu: 1, ack_timeout: 17, traffic_class: 0, flow_label: 0, pkey: 0xffff },
        terms: Terms { qpn: 5, ..Terms::default() },
    }
}

/// Returns the port and the reason of each REJ that it draws.
fn hear(agent: &mut Agent, to: Ipv6Addr, sender: u32, request: Request) -> Vec<(u16, u16)> {
    let message = Message { transaction: 9, sender, receiver: 0, body: Body::Req(request) };
    let header = header_of_mad(0xffff, Psn::new(0));
    let mut packet = vec![0; header.packet_len(MAD_LEN)];
    header.emit(&mut packet, MAD_LEN).copy_from_slice(&message.emit());
    agent.handle_packet(Instant::now(), &LOOPBACK, &to, SOURCE_PORT, &packet);
    let rejection = |output| match output {
        Output::Transmit(sent) => match sent.message.body {
            Body::Rej { reason, .. } => Some((sent.route.destination.port(), reason)),
            _ => None,
        },
        _ => None,
    };
    std::iter::from_fn(|| agent.manager.poll_output()).filter_map(rejection).collect()
}

#[test]
fn an_ipv6_packet_cannot_pass_for_one_from_ipv4_loopback() {
    let mut agent = listening(1);
    hear(&mut agent, PUBLIC, 1, request(PORT));
    assert!(agent.owners.is_empty());
    hear(&mut agent, LOOPBACK, 1, request(PORT));
    assert_eq!(agent.owners.len(), 1);
}

#[test]
fn only_a_user_of_rdma_cm_answers_strangers_and_only_at_their_own_port() {
    assert_eq!(hear(&mut agent(), LOOPBACK, 1, request(PORT)), []);
    let answers = hear(&mut listening(1), LOOPBACK, 1, request(PORT + 1));
    assert_eq!(answers, [(SOURCE_PORT, reason::INVALID_SERVICE_ID)]);
}

#[test]
fn only_a_request_that_a_listener_would_take_ends_a_stale_connection() {
    let (mut agent, now) = (listening(2), Instant::now());
    hear(&mut agent, LOOPBACK, 1, request(PORT));
    let handle = *agent.owners.keys().next().unwrap();
    agent.manager.accept(now, handle, &Terms::default()).unwrap();
    agent.manager.establish(now, handle).unwrap();
    hear(&mut agent, LOOPBACK, 2, request(PORT + 1));
    assert_eq!(agent.manager.state(handle), Some(State::Established));
    let answers = hear(&mut agent, LOOPBACK, 3, request(PORT));
    assert_eq!(answers, [(SOURCE_PORT, reason::STALE_CONNECTION)]);
    assert_eq!(agent.manager.state(handle), Some(State::DreqSent));
}

#[test]
fn a_listener_logs_why_it_refuses() {
    let good = request(PORT);
    for (refusal, request, reason) in [
        (Refusal::Backlog, good.clone(), None),
        (Refusal::NoLid, Request { lid: 0, ..good.clone() }, None),
        (
            Refusal::Transport,
            Request { is_reliable: false, ..good.clone() },
            Some(reason::INVALID_TRANSPORT_TYPE),
        ),
        (
            Refusal::Mtu,
            Request { path: Proposal { mtu: 2, ..good.path }, ..good.clone() },
            Some(reason::INVALID_MTU),
        ),
    ] {
        let mut agent = listening(0);
        let answers = hear(&mut agent, LOOPBACK, 1, request);
        assert_eq!(answers.first().map(|it| it.1), reason);
        let Stage::Listening { logged, .. } = &agent.ids[0].stage else { unreachable!() };
        assert_eq!(*logged, [refusal].into());
        assert!(agent.manager.is_empty());
    }
}
