//! How a model learns its peer's UDP port, for which verbs has no field.
//!
//! Bellpull's software devices pass the port as their LID. Other programs may exchange no LID on
//! Ethernet, or put something else in its place, so a model that serves them takes a loopback
//! address that spells its port: 127.66.1.2 listens on port 0x0102.
//!
//! A model's MAC address and its GUID end in its port too.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

const PREFIX: [u8; 2] = [127, 66];

/// The address that spells this port, with the port.
pub(crate) fn spelling(port: u16) -> SocketAddr {
    let ([a, b], [high, low]) = (PREFIX, port.to_be_bytes());
    (Ipv4Addr::new(a, b, high, low), port).into()
}

/// The port that a GID spells, if it does.
pub(super) fn spelt(gid: Ipv6Addr) -> Option<u16> {
    let [a, b, high, low] = gid.to_ipv4_mapped()?.octets();
    ([a, b] == PREFIX).then_some(u16::from_be_bytes([high, low]))
}

const MAC_PREFIX: [u8; 4] = [0x02, 0xbe, 0, 0];

/// The MAC address of whoever listens on this port, with 0 for 4791.
pub(crate) fn mac_address(port: u16) -> [u8; 6] {
    let ([a, b, c, d], [high, low]) = (MAC_PREFIX, port.to_be_bytes());
    [a, b, c, d, high, low]
}

/// The port that a MAC address stands for, if it does.
pub(crate) fn port_of_mac([prefix @ .., high, low]: [u8; 6]) -> Option<u16> {
    (prefix == MAC_PREFIX).then_some(u16::from_be_bytes([high, low]))
}

/// Locally administered, and unique among the models that can reach each other on one host.
pub(crate) fn guid(host: Ipv6Addr, port: u16) -> u64 {
    0x02be << 48 | u64::from(host.to_bits() as u32) << 16 | u64::from(port)
}

/// The GID of the InfiniBand port with this GUID, under the default subnet prefix.
pub(crate) fn infiniband_gid(guid: u64) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(guid))
}
