//! The invariant CRC, which ends each packet and also covers the IP and UDP headers.
//!
//! It is the Ethernet CRC-32 over eight 0xFF bytes and the whole IP packet, with the fields that
//! a router may change taken as all ones. A UDP socket shows neither header, so they are rebuilt
//! here. The one field that cannot be is the IPv4 identification:
//!
//! - When sending, it is predictable. An unconnected socket that forbids fragmentation uses 0, and
//!   segmentation offload counts up from there.
//! - When receiving, it is solved for. A CRC is linear, so the difference between the received
//!   and the computed value can be run backwards to the place of the identification. If it fits
//!   in those 16 bits, the packet is good. That leaves 16 bits of checking, beside UDP's own.

use std::net::SocketAddrV6;

use bellpull_hw_specs::roce::{Bth, ICRC_LEN};
use crc32fast::Hasher;

use crate::GsoBatch;

const UDP_HEADER: usize = 8;
const IPV4_HEADER: usize = 20;
const UDP: u8 = 17;
const SHORTEST: usize = size_of::<Bth>() + ICRC_LEN;
/// The bytes from the IPv4 identification to the end of the UDP header.
const FROM_ID: usize = IPV4_HEADER - 4 + UDP_HEADER;

/// The IP and UDP headers of packets of one length between two sockets, already digested.
#[derive(Clone, Debug)]
pub struct Envelope {
    /// The CRC of the headers, with an identification of 0.
    crc: u32,
    ipv4: bool,
}

impl Envelope {
    /// The envelope of packets that are `len` bytes long from the BTH to the ICRC inclusive.
    /// IPv4 addresses are given in their mapped form.
    pub fn new(source: SocketAddrV6, destination: SocketAddrV6, len: usize) -> Self {
        let udp_len = (UDP_HEADER + len) as u16;
        let mut bytes = [0xFF; 8 + 40 + UDP_HEADER];
        let ip = &mut bytes[8..];
        let ipv4 = source.ip().to_ipv4_mapped().zip(destination.ip().to_ipv4_mapped());
        let ip_len = if let Some((source, destination)) = ipv4 {
            ip[0] = 0x45;
            ip[2..4].copy_from_slice(&udp_len.wrapping_add(IPV4_HEADER as u16).to_be_bytes());
            ip[4..8].copy_from_slice(&[0, 0, 0x40, 0]); // Identification; don't fragment.
            ip[9] = UDP;
            ip[12..16].copy_from_slice(&source.octets());
            ip[16..20].copy_from_slice(&destination.octets());
            IPV4_HEADER
        } else {
            ip[0] = 0x6F;
            ip[4..6].copy_from_slice(&udp_len.to_be_bytes());
            ip[6] = UDP;
            ip[8..24].copy_from_slice(&source.ip().octets());
            ip[24..40].copy_from_slice(&destination.ip().octets());
            40
        };
        let udp = &mut ip[ip_len..];
        udp[0..2].copy_from_slice(&source.port().to_be_bytes());
        udp[2..4].copy_from_slice(&destination.port().to_be_bytes());
        udp[4..6].copy_from_slice(&udp_len.to_be_bytes());
        Self { crc: crc32fast::hash(&bytes[..8 + ip_len + UDP_HEADER]), ipv4: ipv4.is_some() }
    }

    /// Fills in the ICRC of the packet that will leave as segment `index` of one send.
    #[inline]
    pub fn seal(&self, index: usize, packet: &mut [u8]) {
        if packet.len() >= SHORTEST
            && let Some((covered, icrc)) = packet.split_last_chunk_mut()
        {
            *icrc = self.digest(index, covered).to_le_bytes();
        }
    }

    /// Whether the packet's ICRC is right for some identification. It is quickest if that is
    /// `index`.
    #[inline]
    pub fn verify(&self, index: usize, packet: &[u8]) -> bool {
        let whole = packet.split_last_chunk().filter(|_| packet.len() >= SHORTEST);
        let Some((covered, icrc)) = whole else { return false };
        let difference = self.digest(index, covered) ^ u32::from_le_bytes(*icrc);
        difference == 0 || self.ipv4 && rewind(difference, FROM_ID + covered.len()) >> 16 == 0
    }

    #[inline]
    fn digest(&self, index: usize, covered: &[u8]) -> u32 {
        let id = if self.ipv4 { ID_EFFECT[index % ID_EFFECT.len()] } else { 0 };
        let masking = MASK_EFFECT[usize::from(covered[Bth::VARIANT_BYTE])];
        let mut hasher = Hasher::new_with_initial(self.crc ^ id ^ masking);
        hasher.update(covered);
        hasher.finalize()
    }
}

// A CRC register is a polynomial over GF(2), with x⁰ in its top bit. Feeding it a zero bit
// multiplies it by x, modulo the CRC's own polynomial.

const POLYNOMIAL: u32 = 0xEDB8_8320;
const ONE: u32 = 1 << 31;

const fn times_x(value: u32) -> u32 {
    value >> 1 ^ (POLYNOMIAL * (value & 1))
}

const fn multiply(mut a: u32, mut b: u32) -> u32 {
    let mut product = 0;
    while a != 0 {
        product ^= b * (a >> 31);
        (a, b) = (a << 1, times_x(b));
    }
    product
}

/// How each identification changes the CRC of the IP and UDP headers.
const ID_EFFECT: [u32; GsoBatch::MAX_PACKETS] = {
    let mut effects = [0; GsoBatch::MAX_PACKETS];
    let mut id = 0;
    while id < effects.len() {
        effects[id] = (id as u16).swap_bytes() as u32;
        let mut bit = 0;
        while bit < 8 * FROM_ID {
            effects[id] = times_x(effects[id]);
            bit += 1;
        }
        id += 1;
    }
    effects
};

/// For each value of the BTH's variant byte, the change to the CRC before the BTH that is as good
/// as setting that byte to ones. Setting it in place would stall the wide load that follows.
const MASK_EFFECT: [u32; 256] = {
    let mut effects = [0; 256];
    let mut byte = 0;
    while byte < effects.len() {
        effects[byte] = rewind(byte as u32 ^ 0xFF, Bth::VARIANT_BYTE);
        byte += 1;
    }
    effects
};

/// Entry `k` takes a register back by 2ᵏ zero bytes.
const REWINDS: [u32; usize::BITS as usize] = {
    let inverse_of_x = (ONE ^ POLYNOMIAL) << 1 | 1;
    assert!(times_x(inverse_of_x) == ONE);
    let mut rewinds = [0; usize::BITS as usize];
    let (mut power, mut log2_bits) = (inverse_of_x, 0);
    while log2_bits < rewinds.len() + 3 {
        if log2_bits >= 3 {
            rewinds[log2_bits - 3] = power;
        }
        power = multiply(power, power);
        log2_bits += 1;
    }
    rewinds
};

/// The four bytes, `distance` before the end of a message, whose flipping changes its CRC by
/// `difference`. The first of them is the low byte.
const fn rewind(mut difference: u32, mut distance: usize) -> u32 {
    while distance != 0 {
        difference = multiply(difference, REWINDS[distance.trailing_zeros() as usize]);
        distance &= distance - 1;
    }
    difference
}
