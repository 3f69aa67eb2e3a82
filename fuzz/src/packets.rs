//! RoCE packets: into the parser, and from a lawless peer into RC and UD queue pairs.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};
use std::ops::Range;

use bellpull::verbs::{Access, CqOptions, Endpoint, Gid, Mtu, Region, Registration};
use bellpull_hw_specs::roce::{Bth, ICRC_LEN};
use bellpull_roce::icrc::Envelope;
use bellpull_roce::packet::{
    DatagramHeader, End, Extent, Header, Kind, Request, Response, Syndrome,
};
use bellpull_roce::{Atomic, Psn, Remote};

use crate::support::book::Book;
use crate::support::medley::{Medley, QKEY};
use crate::support::world::{self, HOME, Nic, Simulation};
use crate::support::{GUARD, Input, assert_guarded, contents, traffic};

const MTU: usize = 256;
const PEER_QP: u32 = 0x11;
/// The parts of the victim's memory. Guards lie between them.
const OPEN: Range<usize> = 512..1536;
const READABLE: Range<usize> = 2048..2560;
const PRIVATE: Range<usize> = 3072..3840;

pub fn run(bytes: &[u8]) {
    let input = &mut Input::new(bytes);
    match input.below(4) {
        0 => parse(input),
        1 => world::run(0, |world| pelt(world, input)),
        _ => world::run(0, |world| converse(world, input)),
    }
}

fn parse(input: &mut Input<'_>) {
    let (index, flip, mut packet) = (input.below(64), input.any::<u16>(), input.rest().to_vec());
    if let Some((header, payload)) = DatagramHeader::parse(&packet) {
        let again = emit_datagram(&header, payload);
        assert_eq!(DatagramHeader::parse(&again), Some((header, payload)));
        assert!(again.len() == packet.len() && Header::parse(&packet).is_none());
    }
    let Some((header, payload)) = Header::parse(&packet) else { return };
    let again = emit(&header, payload);
    assert_eq!((again.len(), Header::parse(&again)), (packet.len(), Some((header, payload))));

    // Over IPv4 the ICRC covers an identification that a socket never shows, so it is weaker.
    let end = SocketAddrV6::new(Ipv6Addr::LOCALHOST, 4791, 0, 0);
    let envelope = Envelope::new(end, end, packet.len());
    envelope.seal(index, &mut packet);
    let at = usize::from(flip / 8) % packet.len();
    packet[at] ^= 1 << (flip % 8);
    assert_eq!(envelope.verify(index, &packet), at == Bth::VARIANT_BYTE);
}

fn emit(header: &Header, payload: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; header.packet_len(payload.len())];
    header.emit(&mut packet, payload.len()).copy_from_slice(payload);
    packet
}

fn emit_datagram(header: &DatagramHeader, payload: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; header.packet_len(payload.len())];
    header.emit(&mut packet, payload.len()).copy_from_slice(payload);
    packet
}

/// A stranger's datagrams stay within their receives, each of which ends once.
fn pelt(world: &Simulation, input: &mut Input<'_>) {
    let ip = input.pick(&[HOME, Ipv6Addr::LOCALHOST.into()]);
    let [home, abroad] = [0, 1].map(|number| world::address(ip, number));
    let nic = Nic::open(world::any_device(input), home);
    world::drive(world, &[&nic]);
    let (mut medley, from, to) = (Medley::new(&nic.device, input), mapped(abroad), mapped(home));
    while input.more() {
        medley.step(input);
        let Some(victim) = medley.listener(input) else { continue };
        let header = DatagramHeader {
            pkey: 0xffff,
            dest_qp: victim.number,
            psn: Psn::new(0),
            solicited: input.any(),
            qkey: QKEY,
            source_qp: input.pick(&[PEER_QP, 0, 1, 0xff_ffff]),
            immediate: input.any(),
        };
        let mut packet = emit_datagram(&header, &vec![1; input.pick(&[8, 0, MTU, 301, 4097])]);
        if input.one_in(4) {
            input.edit(&mut packet);
        }
        Envelope::new(from, to, packet.len()).seal(0, &mut packet);
        world.send(from, to, &packet);
        world.idle();
        while let Some((_, reply)) = world.receive(from) {
            assert!(DatagramHeader::parse(&reply).is_some(), "the victim sent rubbish");
        }
    }
    medley.close();
}

/// Whatever the peer sends, it reaches only what it has keys for, it is answered with good
/// packets, and each of the victim's requests ends once.
fn converse(world: &Simulation, input: &mut Input<'_>) {
    let ip = input.pick(&[HOME, Ipv6Addr::LOCALHOST.into()]);
    let [home, abroad] = [0, 1].map(|number| world::address(ip, number));
    let nic = Nic::open(world::any_device(input), home);
    world::drive(world, &[&nic]);

    let (domain, region) = (nic.device.create_pd().unwrap(), Region::new(4096).unwrap());
    region.write(0, &[GUARD; 4096]).unwrap();
    let all = Access::READ | Access::WRITE | Access::ATOMIC;
    let keys =
        [(OPEN, all), (READABLE, Access::READ), (PRIVATE, Access::NONE)].map(|(at, rights)| {
            region.write(at.start, &vec![0; at.len()]).unwrap();
            domain.register(&region, at, rights).unwrap()
        });
    let mut cq = nic.device.create_cq(&CqOptions::with_depth(16)).unwrap();
    let qp = cq.create_qp(&domain, &traffic::qp_options(input)).unwrap();
    let mut theirs = Endpoint::new(PEER_QP, 0xff_fffc, ip.into(), Mtu::MIN);
    (theirs.lid, theirs.read_depth) = (abroad.port(), 4);
    cq.qp(qp).unwrap().connect(&theirs).unwrap();

    let ours = cq.qp(qp).unwrap().endpoint().clone();
    let mut peer = Peer {
        world,
        address: mapped(abroad),
        victim: mapped(home),
        victim_qp: ours.number,
        keys: &keys,
        request: Psn::new(theirs.psn),
        response: Psn::new(ours.psn),
        wrote_guards: false,
    };
    let mut book = Book::default();
    while input.more() {
        match input.below(8) {
            0..3 => peer.ask(input),
            3 | 4 => peer.answer(input),
            5 => {
                let queue = (cq.qp(qp).unwrap(), &mut book);
                traffic::post(input, queue, (&keys[2], None), keys[0].remote());
            }
            6 => world::wait(world, input),
            _ => _ = book.drain(&mut cq),
        }
        peer.listen();
    }
    (0..4).for_each(|_| world.idle());
    peer.listen();
    book.destroy(&mut cq, qp);

    let memory = contents(&region);
    assert!(memory[READABLE] == [0; READABLE.end - READABLE.start], "a read-only key wrote");
    let gaps = [0..OPEN.start, OPEN.end..READABLE.start, READABLE.end..PRIVATE.start];
    gaps.into_iter().for_each(|gap| assert_guarded(&memory[gap]));
    assert_guarded(&memory[PRIVATE.end..]);
}

struct Peer<'a> {
    world: &'a Simulation,
    address: SocketAddrV6,
    victim: SocketAddrV6,
    victim_qp: u32,
    keys: &'a [Registration],
    /// The PSNs that an honest peer would use next.
    request: Psn,
    response: Psn,
    /// Whether it may have put bytes in the victim's memory that look like guards.
    wrote_guards: bool,
}

impl Peer<'_> {
    fn ask(&mut self, input: &mut Input<'_>) {
        let key = &self.keys[input.pick(&[0, 0, 0, 1, 2])];
        let (room, key) = (key.len(), key.remote());
        let len = input.pick(&[8, MTU, OPEN.len()]);
        let len = input.number(len) as u32;
        let offset = input.start(room, len.into());
        let remote = Remote { address: key.address.wrapping_add(offset), key: key.key };
        let extent = Extent { remote, len };
        let (first, len) = (!input.one_in(3), extent.len as usize);
        let end = input.pick(&[End::Last(None), End::More, End::Last(Some(7))]);
        let carried = if end == End::More { MTU } else { len % (MTU + 8) };
        let (request, payload, packets) = match input.below(5) {
            0 => (Request::Write { first: first.then_some(extent), end }, carried, 1),
            1 => (Request::Send { first, end }, carried, 1),
            2 => (Request::Read(extent), 0, len.div_ceil(MTU).max(1) as u32),
            3 => (Request::Atomic(remote, Atomic::FetchAdd(1)), 0, 1),
            _ => (Request::Atomic(remote, Atomic::CompareSwap { compare: 0, swap: 1 }), 0, 1),
        };
        let psn = next(input, &mut self.request, packets);
        self.send(input, psn, Kind::Request(request), payload);
    }

    fn answer(&mut self, input: &mut Input<'_>) {
        let (first, last) = (!input.any::<bool>(), !input.any::<bool>());
        let (response, payload) = match input.below(4) {
            0 => (Response::Acknowledge(Syndrome::Ack), 0),
            1 => (Response::Acknowledge(Syndrome::decode(input.any()).unwrap_or(Syndrome::Ack)), 0),
            2 => (Response::Atomic(1), 0),
            _ if last => (Response::Read { first, last }, input.range(MTU + 8).len()),
            _ => (Response::Read { first, last }, MTU),
        };
        let psn = next(input, &mut self.response, 1);
        self.send(input, psn, Kind::Response(response, 0), payload);
    }

    fn send(&mut self, input: &mut Input<'_>, psn: Psn, kind: Kind, payload: usize) {
        let (ack_request, solicited) = input.pick(&[(true, false), (false, false), (true, true)]);
        let dest_qp = self.victim_qp;
        let header =
            Header { pkey: 0xffff, dest_qp, psn, ack_request, solicited, ordered: solicited, kind };
        let mut packet = emit(&header, &vec![1; payload]);
        if input.one_in(4) {
            input.edit(&mut packet);
            self.wrote_guards = true;
        }
        Envelope::new(self.address, self.victim, packet.len()).seal(0, &mut packet);
        self.world.send(self.address, self.victim, &packet);
        if !input.one_in(4) {
            self.world.idle();
        }
    }

    fn listen(&self) {
        while let Some((source, packet)) = self.world.receive(self.address) {
            assert!(Envelope::new(source, self.address, packet.len()).verify(0, &packet));
            let (header, payload) = Header::parse(&packet).expect("the victim sent rubbish");
            assert!(header.dest_qp == PEER_QP && payload.len() <= MTU, "{header:?}");
            let disclosed = !self.wrote_guards && payload.contains(&GUARD);
            assert!(!disclosed, "guard bytes left in {:x?}", &packet[..packet.len() - ICRC_LEN]);
        }
    }
}

/// Usually the PSN that is due, and otherwise one ahead of it or behind.
fn next(input: &mut Input<'_>, due: &mut Psn, packets: u32) -> Psn {
    let psn = due.after(input.pick(&[0, 0, 0, 0, 0, 1, 3, -1, -2, -5, 1 << 23]) as u32);
    if psn == *due || input.any() {
        *due = psn.after(packets);
    }
    psn
}

fn mapped(address: SocketAddr) -> SocketAddrV6 {
    SocketAddrV6::new(Gid::from(address.ip()).octets().into(), address.port(), 0, 0)
}
