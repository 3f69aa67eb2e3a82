//! UD queue pairs, on a transport that sends to itself.

use std::net::Ipv6Addr;
use std::time::Instant;

use bellpull_hw_specs::roce::{CONTROLLED_QKEY, DEFAULT_PKEY, Grh};
use bellpull_roce::packet::DatagramHeader;
use bellpull_roce::{
    DatagramSettings, Destination, GsoBatch, Mtu, Operation, Path, Psn, QpConfig, QpState, RecvWqe,
    Route, SendWqe, Sending, Status, Transport,
};
use proptest::prelude::*;

use crate::host::{Plain, at, sge, wqe};
use crate::wire::seeded;

const HERE: Ipv6Addr = Ipv6Addr::LOCALHOST;
const NUMBERS: [u32; 2] = [0x12_3456, 0xAB_CDEF];
const QKEY: u32 = 0x1111;
const SLID: u16 = 7;
/// Where the receives lie in memory.
const INBOX: u64 = 4096;

/// The first queue pair sends, and the second receives.
fn transport() -> Transport<Plain> {
    let mut transport = Transport::new(Plain::new(8192, 1), 1 << 16);
    for number in NUMBERS {
        let name = transport.host_mut().add_qp();
        let settings = DatagramSettings { qkey: QKEY, pkey: DEFAULT_PKEY, mtu: Mtu::MIN };
        transport
            .create_qp(number, name, QpConfig { send_depth: 256, recv_depth: Some(256) })
            .unwrap();
        transport.open_datagrams(number, settings).unwrap();
        transport
            .start(number, Sending { psn: Psn::new(0xFF_FFFE), ..Sending::default() })
            .unwrap();
    }
    transport
}

fn datagram(len: u32, dlid: u16, qkey: u32) -> SendWqe {
    let route = Route::from(&Path::new(HERE, HERE, dlid, 0, Mtu::MIN));
    let destination = Some(Destination { route, qp: NUMBERS[1], qkey });
    SendWqe { destination, ..wqe(Operation::Send(Some(len)), &[sge(0, len)]) }
}

/// Sends `wqes`, delivers their packets, and returns the port and the PSN of each.
fn run(transport: &mut Transport<Plain>, wqes: Vec<SendWqe>) -> Vec<(u16, u32)> {
    let (now, mut batch, mut seen) = (Instant::now(), GsoBatch::new(), Vec::new());
    transport.host_mut().queues[0].sends.extend(wqes);
    transport.handle_notice(bellpull_roce::Notice::Doorbell(NUMBERS[0]));
    while transport.poll_transmit(now, &mut batch) {
        for packet in batch.packets() {
            let header = DatagramHeader::parse(packet).unwrap().0;
            seen.push((batch.route().destination.port(), header.psn.get()));
            transport.handle_packet(now, &HERE, &HERE, SLID, packet);
        }
    }
    seen
}

fn post_receive(transport: &mut Transport<Plain>, len: u32) {
    let receive = RecvWqe { sges: vec![sge(INBOX, len)], ..RecvWqe::default() };
    transport.host_mut().queues[1].recvs.push_back(receive);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn each_datagram_takes_its_own_route_and_needs_the_key(
        sends in prop::collection::vec((0..=256u32, 1..3u16, prop::sample::select(&[QKEY, 5, CONTROLLED_QKEY][..])), 0..150),
    ) {
        let mut transport = transport();
        sends.iter().for_each(|_| post_receive(&mut transport, 296));
        let wqes = sends.iter().map(|&(len, dlid, qkey)| datagram(len, dlid, qkey)).collect();
        let expected = sends.iter().zip(0xFF_FFFE..).map(|(send, psn)| (send.1, psn & 0xFF_FFFF));
        prop_assert_eq!(run(&mut transport, wqes), Vec::from_iter(expected));

        let host = transport.host();
        let admitted = Vec::from_iter(sends.iter().filter(|send| send.2 != 5).map(|send| send.0));
        prop_assert_eq!((host.sent.len(), host.received.len()), (sends.len(), admitted.len()));
        for (completion, &len) in host.received.iter().zip(&admitted) {
            let (arrived, origin) = completion.outcome.map(|it| (it, it.origin.unwrap())).unwrap();
            prop_assert_eq!((arrived.len, arrived.immediate), (len + 40, Some(len)));
            prop_assert_eq!((origin.qp, origin.slid, origin.has_grh), (NUMBERS[0], SLID, true));
        }
        if let Some(&len) = admitted.last() {
            let (grh, payload) = host.memory[INBOX as usize..].split_first_chunk().unwrap();
            prop_assert_eq!(Grh(*grh).addresses(), Some([HERE; 2]));
            prop_assert_eq!(&payload[..len as usize], &host.memory[..len as usize]);
        }
    }
}

#[test]
fn a_bad_wqe_fails_the_sender_and_the_rest_are_flushed() {
    let write = SendWqe { operation: Operation::Write(at(0), None), ..datagram(8, 1, QKEY) };
    let unaddressed = SendWqe { destination: None, ..datagram(8, 1, QKEY) };
    let unregistered = SendWqe { sges: vec![sge(1 << 20, 8)], ..datagram(8, 1, QKEY) };
    for (bad, status) in [
        (datagram(257, 1, QKEY), Status::LocalLength),
        (write, Status::LocalQpOperation),
        (unaddressed, Status::LocalQpOperation),
        (unregistered, Status::LocalProtection),
    ] {
        let mut transport = transport();
        let packets = run(&mut transport, vec![datagram(8, 1, QKEY), bad, datagram(8, 1, QKEY)]);
        let statuses = Vec::from_iter(transport.host().sent.iter().map(|sent| sent.status));
        assert_eq!((packets.len(), statuses), (1, vec![Status::Success, status, Status::Flushed]));
        // The one that left found no receive, which does the receiver no harm.
        assert_eq!(transport.status(NUMBERS[1]).unwrap().state, QpState::Sending);
    }
}

#[test]
fn a_receive_needs_room_for_the_route_header() {
    let mut transport = transport();
    [48, 47, 48].into_iter().for_each(|len| post_receive(&mut transport, len));
    run(&mut transport, vec![datagram(8, 1, QKEY); 3]);
    let failures = Vec::from_iter(transport.host().received.iter().map(|it| it.outcome.err()));
    assert_eq!(failures, [None, Some(Status::LocalLength), Some(Status::Flushed)]);
}
