//! The 40 bytes that precede each datagram in its receive.

use core::net::{Ipv4Addr, Ipv6Addr};

/// What a device writes ahead of a datagram, as `union rdma_network_hdr`.
///
/// On InfiniBand it is the global route header (8.3), and in RoCE v2 the IPv6 header, which has
/// the same layout. An IPv4 header takes only the last 20 bytes, and leaves the rest undefined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh(pub [u8; Self::LEN]);

const UDP: u8 = 17;
/// The next header of a GRH on InfiniBand: a BTH.
const BTH: u8 = 0x1B;
const UDP_HEADER: u16 = 8;
const HOP_LIMIT: u8 = 64;
/// Version 4, and five words.
const PLAIN_IPV4: u8 = 0x45;

impl Grh {
    /// Its size, which a receive's length and a completion's count of bytes include.
    pub const LEN: usize = 40;
    /// Where an IPv4 header starts.
    pub const IPV4_START: usize = 20;

    /// The IP header of a RoCE v2 packet that has `len` bytes after its UDP header. IPv4 addresses
    /// are given as their GIDs.
    pub fn roce(source: Ipv6Addr, destination: Ipv6Addr, len: u16) -> Self {
        let len = len.saturating_add(UDP_HEADER);
        let Some((from, to)) = source.to_ipv4_mapped().zip(destination.to_ipv4_mapped()) else {
            return Self::wide(source, destination, len, UDP);
        };
        const DONT_FRAGMENT: u8 = 0x40;
        let [high, low] = len.saturating_add(20).to_be_bytes();
        let mut bytes = [0; Self::LEN];
        let header = &mut bytes[Self::IPV4_START..];
        header[..10].copy_from_slice(&[
            PLAIN_IPV4,
            0,
            high,
            low,
            0,
            0,
            DONT_FRAGMENT,
            0,
            HOP_LIMIT,
            UDP,
        ]);
        header[12..16].copy_from_slice(&from.octets());
        header[16..].copy_from_slice(&to.octets());
        let checksum = checksum(header);
        header[10..12].copy_from_slice(&checksum.to_be_bytes());
        Self(bytes)
    }

    /// The GRH of an InfiniBand packet that has `len` bytes after it.
    pub fn infiniband(source: Ipv6Addr, destination: Ipv6Addr, len: u16) -> Self {
        Self::wide(source, destination, len, BTH)
    }

    fn wide(source: Ipv6Addr, destination: Ipv6Addr, len: u16, next_header: u8) -> Self {
        let (mut bytes, [high, low]) = ([0; Self::LEN], len.to_be_bytes());
        bytes[..8].copy_from_slice(&[6 << 4, 0, 0, 0, high, low, next_header, HOP_LIMIT]);
        bytes[8..24].copy_from_slice(&source.octets());
        bytes[24..].copy_from_slice(&destination.octets());
        Self(bytes)
    }

    /// The GIDs of the packet's source and of its destination, unless the bytes are no header.
    #[inline(always)]
    pub fn addresses(&self) -> Option<[Ipv6Addr; 2]> {
        Some(match self.is_ipv4()? {
            true => [32, 36].map(|at| Ipv4Addr::from(self.field::<4>(at)).to_ipv6_mapped()),
            false => [8, 24].map(|at| self.field::<16>(at).into()),
        })
    }

    /// The packet's traffic class, unless the bytes are no header. On RoCE it lacks the two ECN
    /// bits, which switches change.
    #[inline(always)]
    pub fn traffic_class(&self) -> Option<u8> {
        const ECN: u8 = 3;
        let [first, second, .., next_header] = self.field::<7>(0);
        let class = first << 4 | second >> 4;
        Some(match self.is_ipv4()? {
            true => self.0[Self::IPV4_START + 1] & !ECN,
            false if next_header == BTH => class,
            false => class & !ECN,
        })
    }

    /// `None` if the bytes are no header.
    ///
    /// The undefined bytes before an IPv4 header can look like the start of an IPv6 header. As in
    /// Linux's `ib_get_rdma_header_version`, the IPv4 checksum then decides.
    #[inline]
    fn is_ipv4(&self) -> Option<bool> {
        let ipv4 = &self.0[Self::IPV4_START..];
        match self.0[0] >> 4 {
            6 => Some(ipv4[0] == PLAIN_IPV4 && checksum(ipv4) == 0),
            _ => (ipv4[0] >> 4 == 4).then_some(true),
        }
    }

    #[inline]
    fn field<const N: usize>(&self, at: usize) -> [u8; N] {
        core::array::from_fn(|index| self.0[at + index])
    }
}

/// The Internet checksum, which is 0 over a header that holds its own.
#[inline]
fn checksum(header: &[u8]) -> u16 {
    let words = header.as_chunks().0.iter().map(|&word| u16::from_be_bytes(word));
    !words.fold(0, |sum: u16, word| {
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ipv4_header_has_its_checksum_and_is_found_behind_any_bytes() {
        let gids =
            [[192, 168, 0, 1], [192, 168, 0, 199]].map(|ip| Ipv4Addr::from(ip).to_ipv6_mapped());
        let mut grh = Grh::roce(gids[0], gids[1], 87);
        let header = b"\x45\0\0\x73\0\0\x40\0\x40\x11\xb8\x61\xc0\xa8\0\x01\xc0\xa8\0\xc7";
        assert_eq!(&grh.0[Grh::IPV4_START..], header);
        for junk in 0..=u8::MAX {
            grh.0[..Grh::IPV4_START].fill(junk);
            assert_eq!(grh.addresses(), Some(gids));
        }
    }

    #[test]
    fn an_ipv6_address_may_look_like_the_start_of_an_ipv4_header() {
        let gids = [Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0x4500, 1), Ipv6Addr::LOCALHOST];
        assert_eq!(Grh::roce(gids[0], gids[1], 32).addresses(), Some(gids));
        assert_eq!(Grh::infiniband(gids[0], gids[1], 32).addresses(), Some(gids));
        assert_eq!(Grh([0; Grh::LEN]).addresses(), None);
    }
}
