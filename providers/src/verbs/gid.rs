//! Global identifiers: the addresses of ports.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

/// A port's 128-bit address. In RoCE v2 it is an IPv6 address, or an IPv4 address mapped into one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid([u8; 16]);

impl Gid {
    /// Its bytes, in network order.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The IP address that it stands for.
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.0).to_canonical()
    }

    /// How many leading bits it shares with `other`.
    pub(super) fn common_bits(self, other: Self) -> u32 {
        (u128::from_be_bytes(self.0) ^ u128::from_be_bytes(other.0)).leading_zeros()
    }

    /// Whether it is an IP address that no router forwards.
    pub(crate) fn is_link_local(self) -> bool {
        match self.ip() {
            IpAddr::V4(ip) => ip.is_link_local(),
            IpAddr::V6(ip) => ip.is_unicast_link_local(),
        }
    }

    /// Whether, as an InfiniBand GID, it is only a subnet prefix, which names no port.
    pub(super) fn lacks_guid(self) -> bool {
        self.0[8..] == [0; 8]
    }
}

impl From<[u8; 16]> for Gid {
    fn from(octets: [u8; 16]) -> Self {
        Self(octets)
    }
}

impl From<IpAddr> for Gid {
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self(ip.to_ipv6_mapped().octets()),
            IpAddr::V6(ip) => Self(ip.octets()),
        }
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ip().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// A filled entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GidEntry {
    /// Its place in the table, which can change when addresses do.
    pub index: u16,
    /// The address.
    pub gid: Gid,
    /// The protocol that it is for. One address is often listed once for each.
    pub kind: GidKind,
    /// The index of the network interface that has the address, on Ethernet.
    pub interface: Option<u32>,
}

impl GidEntry {
    /// Whether it is unassigned. On InfiniBand such an entry keeps the subnet's prefix.
    pub(crate) fn is_empty(&self) -> bool {
        match self.kind {
            GidKind::InfiniBand => self.gid.lacks_guid(),
            GidKind::RoceV1 | GidKind::RoceV2 => self.gid.0 == [0; 16],
        }
    }
}

/// The protocol that a GID is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GidKind {
    /// InfiniBand.
    InfiniBand,
    /// RoCE v1, which cannot be routed. Bellpull does not use it.
    RoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}
