//! How a model learns its peer's UDP port, for which verbs has no field.
//!
//! Bellpull's software devices pass the port as their LID. Other programs may exchange no LID on
//! Ethernet, or put something else in its place, so a model that serves them takes a loopback
//! address that spells its port: 127.66.1.2 listens on port 0x0102.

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
