//! The packet parser and the ICRC.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6};

use bellpull_roce::icrc::Envelope;
use bellpull_roce::packet::{
    DatagramHeader, End, Extent, Header, Kind, Request, Response, Syndrome,
};
use bellpull_roce::{Atomic, Psn, Remote};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use proptest::{collection, option};

use crate::host::KEY;
use crate::rig::packet;

/// The same cases in every run, unless `PROPTEST_RNG_SEED` asks for others.
pub fn seeded() -> ProptestConfig {
    let mut config = ProptestConfig::default();
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(4791);
    }
    config
}

/// Any header, with a bias towards addresses, keys and lengths that a test host accepts.
pub fn headers() -> impl Strategy<Value = Header> {
    let remote = || {
        let address = prop_oneof![Just(0), 0..4096u64, any::<u64>()];
        (address, prop_oneof![4 => Just(KEY), 1 => any::<u32>()])
            .prop_map(|(address, key)| Remote { address, key })
    };
    let extent = || {
        let len = prop_oneof![Just(8), Just(256), 0..2000u32, any::<u32>()];
        (remote(), len).prop_map(|(remote, len)| Extent { remote, len })
    };
    let end = || prop_oneof![Just(End::More), any::<Option<u32>>().prop_map(End::Last)];
    let atomic = prop_oneof![
        any::<u64>().prop_map(Atomic::FetchAdd),
        any::<(u64, u64)>().prop_map(|(compare, swap)| Atomic::CompareSwap { compare, swap }),
    ];
    let request = prop_oneof![
        (any::<bool>(), end()).prop_map(|(first, end)| Request::Send { first, end }),
        (option::of(extent()), end()).prop_map(|(first, end)| Request::Write { first, end }),
        extent().prop_map(Request::Read),
        (remote(), atomic).prop_map(|(remote, atomic)| Request::Atomic(remote, atomic)),
        any::<(bool, u32)>().prop_map(|(first, key)| Request::SendInvalidate { first, key }),
        prop_oneof![Just(0x15), 0x18..0x20u8].prop_map(Request::Unsupported),
    ];
    let response = prop_oneof![
        prop_oneof![Just(0x1F), 0x20..0x40u8, Just(0x60), 0x60..0x64u8]
            .prop_map(|byte| Response::Acknowledge(Syndrome::decode(byte).unwrap())),
        any::<(bool, bool)>().prop_map(|(first, last)| Response::Read { first, last }),
        any::<u64>().prop_map(Response::Atomic),
    ];
    let kind = prop_oneof![
        request.prop_map(Kind::Request),
        (response, 0..1u32 << 24).prop_map(|(response, msn)| match response {
            Response::Read { first: false, last: false } => Kind::Response(response, 0),
            _ => Kind::Response(response, msn),
        }),
    ];
    (any::<(u16, u32, bool, bool, bool)>(), 0..1u32 << 24, kind).prop_map(
        |((pkey, psn, ack_request, solicited, ordered), dest_qp, kind)| Header {
            pkey,
            dest_qp,
            psn: Psn::new(psn),
            ack_request,
            solicited,
            ordered,
            kind,
        },
    )
}

/// The ICRC as the specification words it, one bit at a time over the whole masked IP packet.
fn reference_icrc(from: SocketAddrV6, to: SocketAddrV6, id: u16, packet: &[u8]) -> [u8; 4] {
    let udp_len = 8 + packet.len() as u16;
    let mut bytes = vec![0xFF; 8];
    if let Some((from, to)) = from.ip().to_ipv4_mapped().zip(to.ip().to_ipv4_mapped()) {
        let words = [0x45FF, 20 + udp_len, id, 0x4000, 0xFF11, 0xFFFF];
        bytes.extend(words.iter().flat_map(|word| word.to_be_bytes()));
        bytes.extend([from.octets(), to.octets()].concat());
    } else {
        bytes.extend([0x6FFF, 0xFFFF, udp_len, 0x11FF].iter().flat_map(|word| word.to_be_bytes()));
        bytes.extend([from.ip().octets(), to.ip().octets()].concat());
    }
    bytes.extend([from.port(), to.port(), udp_len, 0xFFFF].iter().flat_map(|w| w.to_be_bytes()));
    bytes.extend([&packet[..4], &[0xFF], &packet[5..packet.len() - 4]].concat());
    let bit = |crc: u32, _| if crc & 1 == 1 { crc >> 1 ^ 0xEDB8_8320 } else { crc >> 1 };
    (!bytes.iter().fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), bit))).to_le_bytes()
}

fn endpoints() -> impl Strategy<Value = [SocketAddrV6; 2]> {
    let ipv4 = any::<[u32; 2]>().prop_map(|ips| ips.map(|ip| Ipv4Addr::from(ip).to_ipv6_mapped()));
    let ipv6 = any::<[u128; 2]>().prop_map(|ips| ips.map(Ipv6Addr::from));
    (prop_oneof![ipv4, ipv6], any::<[u16; 2]>())
        .prop_map(|(ips, ports)| [0, 1].map(|end| SocketAddrV6::new(ips[end], ports[end], 0, 0)))
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn packets_round_trip(header in headers(), payload in collection::vec(any::<u8>(), 0..40)) {
        assert_eq!(Header::parse(&packet(&header, &payload)), Some((header, &payload[..])));
    }

    #[test]
    fn datagrams_round_trip(
        (pkey, psn, solicited, qkey, immediate) in any::<(u16, u32, bool, u32, Option<u32>)>(),
        [dest_qp, source_qp] in [0..1u32 << 24, 0..1u32 << 24],
        payload in collection::vec(any::<u8>(), 0..40),
    ) {
        let psn = Psn::new(psn);
        let header = DatagramHeader { pkey, dest_qp, psn, solicited, qkey, source_qp, immediate };
        let mut packet = vec![0xEE; header.packet_len(payload.len())];
        header.emit(&mut packet, payload.len()).copy_from_slice(&payload);
        assert_eq!(DatagramHeader::parse(&packet), Some((header, &payload[..])));
        assert_eq!(Header::parse(&packet), None);
        (0..header.packet_len(0)).for_each(|len| assert_eq!(DatagramHeader::parse(&packet[..len]), None));
    }

    #[test]
    fn a_truncated_header_is_refused(header in headers()) {
        let packet = packet(&header, &[]);
        (0..packet.len()).for_each(|len| assert_eq!(Header::parse(&packet[..len]), None));
    }

    #[test]
    fn whatever_parses_accounts_for_every_byte(
        opcode in 0..0x24u8,
        pad in 0..4u8,
        rest in collection::vec(any::<u8>(), 0..64),
    ) {
        let packet = [&[opcode, pad << 4], &rest[..]].concat();
        if let Some((header, payload)) = Header::parse(&packet) {
            assert_eq!(header.packet_len(payload.len()), packet.len());
        }
    }

    #[test]
    fn the_icrc_is_the_specifications(
        [from, to] in endpoints(),
        mut packet in collection::vec(any::<u8>(), 16..4200),
        index in 0..64usize,
        hidden_id: u16,
        flip: prop::sample::Index,
    ) {
        let (envelope, icrc) = (Envelope::new(from, to, packet.len()), packet.len() - 4);
        envelope.seal(index, &mut packet);
        assert_eq!(packet[icrc..], reference_icrc(from, to, index as u16, &packet));

        let foreign = reference_icrc(from, to, hidden_id, &packet);
        packet[icrc..].copy_from_slice(&foreign);
        assert!(envelope.verify(index, &packet));

        let bit = flip.index(8 * packet.len());
        packet[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(envelope.verify(index, &packet), bit / 8 == 4, "only byte 4 may vary");
    }
}
