//! RoCE v2 packets in Ethernet frames: the MAC, IP and UDP headers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddrV6};

use bellpull_hw_specs::roce::UDP_PORT;

use crate::Route;

const IPV4: u16 = 0x0800;
const VLAN: u16 = 0x8100;
const IPV6: u16 = 0x86dd;
const UDP: u8 = 17;
const HOP_LIMIT: u8 = 64;
const DONT_FRAGMENT: u16 = 0x4000;
/// Version 4, and a header of five words: RoCE allows no options.
const PLAIN_IPV4: u8 = 0x45;
const IPV4_HEADER: usize = 20;
const UDP_HEADER: usize = 8;
/// With a VLAN tag, over IPv6.
const LONGEST_HEADERS: usize = 18 + 40 + UDP_HEADER;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// What an Ethernet header says, apart from the type of its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MacHeader {
    /// The next hop.
    pub destination: Mac,
    /// The sender.
    pub source: Mac,
    /// The priority and VLAN ID, as in an 802.1Q tag. With 0 there is no tag.
    pub vlan: u16,
}

/// Puts a packet in a frame, with `id` as its IPv4 identification. As from a NIC, the UDP checksum
/// is zero.
pub fn wrap(route: &Route, id: u16, packet: &[u8]) -> Vec<u8> {
    fn put<const N: usize>(frame: &mut Vec<u8>, words: [u16; N]) {
        frame.extend_from_slice(words.map(u16::to_be_bytes).as_flattened());
    }
    let &Route { source, destination, traffic_class, mac_header } = route;
    let (class, udp_len) = (u16::from(traffic_class), (UDP_HEADER + packet.len()) as u16);
    let mut frame = Vec::with_capacity(LONGEST_HEADERS + packet.len());
    frame.extend_from_slice([mac_header.destination, mac_header.source].as_flattened());
    if mac_header.vlan != 0 {
        put(&mut frame, [VLAN, mac_header.vlan]);
    }
    if let Some((from, to)) = source.ip().to_ipv4_mapped().zip(destination.ip().to_ipv4_mapped()) {
        put(&mut frame, [IPV4]);
        let (start, len) = (frame.len(), udp_len.wrapping_add(IPV4_HEADER as u16));
        let first = u16::from(PLAIN_IPV4) << 8 | class;
        put(&mut frame, [first, len, id, DONT_FRAGMENT, u16::from_be_bytes([HOP_LIMIT, UDP]), 0]);
        frame.extend_from_slice([from.octets(), to.octets()].as_flattened());
        let sum = checksum(&frame[start..]);
        frame[start + 10..start + 12].copy_from_slice(&sum.to_be_bytes());
    } else {
        let protocol = u16::from_be_bytes([UDP, HOP_LIMIT]);
        put(&mut frame, [IPV6, 6 << 12 | class << 4, 0, udp_len, protocol]);
        frame.extend_from_slice([source.ip().octets(), destination.ip().octets()].as_flattened());
    }
    put(&mut frame, [source.port(), destination.port(), udp_len, 0]);
    frame.extend_from_slice(packet);
    frame
}

/// The route and the packet of a frame, if it is RoCE v2. The ICRC is not checked.
pub fn unwrap(mut frame: &[u8]) -> Option<(Route, &[u8])> {
    let rest = &mut frame;
    let mut mac_header = MacHeader { destination: take(rest)?, source: take(rest)?, vlan: 0 };
    let mut ether_type = word(rest)?;
    if ether_type == VLAN {
        (mac_header.vlan, ether_type) = (word(rest)?, word(rest)?);
    }
    let (traffic_class, from, to) = match ether_type {
        IPV4 => {
            let is_intact = checksum(rest.get(..IPV4_HEADER)?) == 0;
            let [PLAIN_IPV4, class, _, _, _, _, flags, offset, _, UDP, _, _] = take(rest)? else {
                return None;
            };
            let is_whole = u16::from_be_bytes([flags, offset]) & !DONT_FRAGMENT == 0;
            let mut address = || take::<4>(rest).map(|it| Ipv4Addr::from(it).to_ipv6_mapped());
            (is_intact && is_whole).then_some((class, address()?, address()?))?
        }
        IPV6 => {
            let [high @ 0x60..0x70, low, _, _, _, _, UDP, _] = take(rest)? else { return None };
            let mut address = || take::<16>(rest).map(Ipv6Addr::from);
            (high << 4 | low >> 4, address()?, address()?)
        }
        _ => return None,
    };
    let [source_port, UDP_PORT, len, _] = [word(rest)?, word(rest)?, word(rest)?, word(rest)?]
    else {
        return None;
    };
    // What follows the datagram is padding.
    let packet = rest.get(..usize::from(len).checked_sub(UDP_HEADER)?)?;
    let [source, destination] =
        [(from, source_port), (to, UDP_PORT)].map(|(ip, port)| SocketAddrV6::new(ip, port, 0, 0));
    Some((Route { source, destination, traffic_class, mac_header }, packet))
}

fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
    let (&taken, after) = rest.split_first_chunk()?;
    *rest = after;
    Some(taken)
}

fn word(rest: &mut &[u8]) -> Option<u16> {
    take(rest).map(u16::from_be_bytes)
}

fn checksum(bytes: &[u8]) -> u16 {
    let words = bytes.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word)));
    let fold = |sum: u32| (sum & 0xffff) + (sum >> 16);
    !fold(fold(words.sum())) as u16
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    fn route(from: &str, to: &str) -> Route {
        let (source, destination) = (from.parse().unwrap(), to.parse().unwrap());
        Route { source, destination, traffic_class: 0x68, mac_header: MacHeader::default() }
    }

    fn over_ipv4() -> Route {
        route("[::ffff:192.0.2.1]:49153", "[::ffff:192.0.2.2]:4791")
    }

    fn routes() -> impl Strategy<Value = Route> {
        let plain =
            prop_oneof![Just(over_ipv4()), Just(route("[fe80::1]:50000", "[fe80::2]:4791"))];
        (plain, any::<(Mac, Mac, u8)>(), prop_oneof![Just(0), any::<u16>()]).prop_map(
            |(plain, (destination, source, traffic_class), vlan)| {
                let mac_header = MacHeader { destination, source, vlan };
                Route { traffic_class, mac_header, ..plain }
            },
        )
    }

    #[test]
    fn an_ipv4_frame_has_its_lengths_and_its_checksum() {
        let frame = wrap(&over_ipv4(), 3, &[0; 100]);
        assert_eq!(frame[12..26], [8, 0, 0x45, 0x68, 0, 128, 0, 3, 0x40, 0, 64, 17, 0xb5, 0xfe]);
        assert_eq!(frame[34..42], [0xc0, 1, 0x12, 0xb7, 0, 108, 0, 0]);
    }

    #[test]
    fn other_ports_and_damaged_headers_are_not_roce() {
        let dns = route("[::ffff:192.0.2.1]:4791", "[::ffff:192.0.2.2]:53");
        assert_eq!(unwrap(&wrap(&dns, 0, &[0; 16])), None);
        for at in 12..34 {
            let mut frame = wrap(&over_ipv4(), 0, &[0; 16]);
            frame[at] ^= 0x20;
            assert_eq!(unwrap(&frame), None, "byte {at}");
        }
    }

    proptest! {
        #[test]
        fn a_frame_reads_back_padded_and_not_cut_short(
            route in routes(),
            id: u16,
            packet in vec(any::<u8>(), 0..100),
        ) {
            let mut frame = wrap(&route, id, &packet);
            (0..frame.len()).for_each(|len| assert_eq!(unwrap(&frame[..len]), None));
            frame.extend([0; 9]);
            assert_eq!(unwrap(&frame), Some((route, &packet[..])));
        }
    }
}
