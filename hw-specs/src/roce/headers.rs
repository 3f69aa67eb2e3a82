//! The base transport header, and the extended headers that follow it.

use core::mem::offset_of;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Psn, Syndrome};

const LOW_24: u32 = 0x00FF_FFFF;

/// The base transport header, which starts every packet (9.2, `struct rxe_bth`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Bth {
    /// One of [`super::opcode`].
    pub opcode: u8,
    /// Solicited event (bit 7), migration state (6), pad count (5-4) and header version (3-0).
    pub flags: u8,
    /// The partition key.
    pub pkey: U16,
    /// Congestion marks in the top byte, then the destination queue pair.
    pub qpn: U32,
    /// The acknowledge request in the top bit, and the PSN in the low 24.
    pub apsn: U32,
}

impl Bth {
    /// The byte that switches may rewrite, and that the ICRC therefore takes as all ones.
    pub const VARIANT_BYTE: usize = offset_of!(Self, qpn);

    const SOLICITED: u8 = 0x80;
    /// Without an alternate path, a queue pair is in the migrated state.
    const MIGRATED: u8 = 0x40;
    const ACK_REQUEST: u32 = 1 << 31;
    /// A reserved bit, which other receivers ignore.
    const ORDERED: u32 = 1 << 24;

    /// A header of version 0 with no flag raised, for a payload followed by `pad` bytes.
    #[inline]
    pub const fn new(opcode: u8, pkey: u16, dest_qp: u32, psn: Psn, pad: usize) -> Self {
        Self {
            opcode,
            flags: Self::MIGRATED | (pad as u8 & 3) << 4,
            pkey: U16::new(pkey),
            qpn: U32::new(dest_qp & LOW_24),
            apsn: U32::new(psn.get()),
        }
    }

    /// Raises the solicited event bit if `solicited`.
    #[inline]
    pub const fn with_solicited(mut self, solicited: bool) -> Self {
        self.flags |= if solicited { Self::SOLICITED } else { 0 };
        self
    }

    /// Raises the acknowledge request bit if `request`.
    #[inline]
    pub const fn with_ack_request(mut self, request: bool) -> Self {
        self.apsn = U32::new(self.apsn.get() | if request { Self::ACK_REQUEST } else { 0 });
        self
    }

    /// Marks a packet that must be placed after all earlier ones. This is no standard: it is how
    /// one model tells another of mlx5's strong ordering, whose real mechanism is not public.
    #[inline]
    pub const fn with_ordered(mut self, ordered: bool) -> Self {
        self.apsn = U32::new(self.apsn.get() | if ordered { Self::ORDERED } else { 0 });
        self
    }

    /// Whether it has [that mark](Self::with_ordered).
    #[inline]
    pub const fn ordered(&self) -> bool {
        self.apsn.get() & Self::ORDERED != 0
    }

    /// Whether the receive completion should wake a queue armed for solicited events.
    #[inline]
    pub const fn solicited(&self) -> bool {
        self.flags & Self::SOLICITED != 0
    }

    /// How many bytes pad the payload to a multiple of four.
    #[inline]
    pub const fn pad(&self) -> usize {
        (self.flags >> 4 & 3) as usize
    }

    /// The transport header version. Only 0 is defined.
    #[inline]
    pub const fn version(&self) -> u8 {
        self.flags & 0x0F
    }

    /// The queue pair that the packet is for.
    #[inline]
    pub const fn dest_qp(&self) -> u32 {
        self.qpn.get() & LOW_24
    }

    /// Whether the responder must acknowledge this packet.
    #[inline]
    pub const fn ack_request(&self) -> bool {
        self.apsn.get() & Self::ACK_REQUEST != 0
    }

    /// The packet sequence number.
    #[inline]
    pub const fn psn(&self) -> Psn {
        Psn::new(self.apsn.get())
    }
}

/// The key and the sender of a datagram (9.3.2, `struct rxe_deth`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Deth {
    /// The Q_Key, which must be that of the receiving queue pair.
    pub qkey: U32,
    /// A reserved byte, then the sending queue pair.
    pub sqp: U32,
}

impl Deth {
    /// A header that carries the low 24 bits of `source_qp`.
    #[inline]
    pub const fn new(qkey: u32, source_qp: u32) -> Self {
        Self { qkey: U32::new(qkey), sqp: U32::new(source_qp & LOW_24) }
    }

    /// The queue pair that sent the datagram.
    #[inline]
    pub const fn source_qp(&self) -> u32 {
        self.sqp.get() & LOW_24
    }
}

/// The target of a read, or of a write in its first packet (9.3.3, `struct rxe_reth`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Reth {
    /// The first byte's address.
    pub va: U64,
    /// The key that grants access.
    pub rkey: U32,
    /// The length of the whole operation.
    pub len: U32,
}

/// The target and operands of an atomic (9.3.4, `struct rxe_atmeth`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct AtomicEth {
    /// The word's address, a multiple of eight.
    pub va: U64,
    /// The key that grants access.
    pub rkey: U32,
    /// The value to store, or to add.
    pub swap_add: U64,
    /// The value that a compare-and-swap expects.
    pub compare: U64,
}

/// The verdict in a response (9.3.5, `struct rxe_aeth`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Aeth {
    /// The syndrome in the top byte, then the message sequence number.
    pub smsn: U32,
}

impl Aeth {
    /// A header that carries the low 24 bits of `msn`.
    #[inline]
    pub const fn new(syndrome: Syndrome, msn: u32) -> Self {
        Self { smsn: U32::new((syndrome.encode() as u32) << 24 | msn & LOW_24) }
    }

    /// The syndrome, unless its code is reserved.
    #[inline]
    pub const fn syndrome(&self) -> Option<Syndrome> {
        Syndrome::decode((self.smsn.get() >> 24) as u8)
    }

    /// How many messages the responder has finished, modulo 2²⁴.
    #[inline]
    pub const fn msn(&self) -> u32 {
        self.smsn.get() & LOW_24
    }
}

/// An atomic's result, which follows the [`Aeth`] (9.3.5.3, `struct rxe_atmack`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct AtomicAckEth {
    /// What the word held before.
    pub original: U64,
}

/// Immediate data, in the last packet of a send or write (9.3.6, `struct rxe_immdt`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct ImmDt {
    /// The value for the receive completion.
    pub value: U32,
}

/// The invalidate extended transport header, in the last packet of a send (`struct rxe_ieth`).
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Ieth {
    /// The key that the responder is to invalidate.
    pub rkey: U32,
}

const _: () = {
    assert!(size_of::<Bth>() == 12 && offset_of!(Bth, qpn) == 4 && offset_of!(Bth, apsn) == 8);
    assert!(size_of::<Deth>() == 8 && offset_of!(Deth, sqp) == 4);
    assert!(size_of::<Reth>() == 16 && offset_of!(Reth, rkey) == 8 && offset_of!(Reth, len) == 12);
    assert!(size_of::<AtomicEth>() == 28 && offset_of!(AtomicEth, rkey) == 8);
    assert!(offset_of!(AtomicEth, swap_add) == 12 && offset_of!(AtomicEth, compare) == 20);
    assert!(size_of::<Aeth>() == 4 && size_of::<AtomicAckEth>() == 8 && size_of::<ImmDt>() == 4);
    assert!(size_of::<Ieth>() == 4);
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::roce::{Nak, opcode};

    #[test]
    fn fields_lie_where_the_wire_has_them() {
        let bth = Bth::new(opcode::WRITE_ONLY, 0x8001, 0x12_3456, Psn::new(0xAB_CDEF), 3);
        assert_eq!(bth.as_bytes(), b"\x0A\x70\x80\x01\x00\x12\x34\x56\x00\xAB\xCD\xEF");
        let bth = bth.with_solicited(true).with_ack_request(true);
        assert_eq!(bth.as_bytes(), b"\x0A\xF0\x80\x01\x00\x12\x34\x56\x80\xAB\xCD\xEF");
        let aeth = Aeth::new(Syndrome::Nak(Nak::RemoteAccess), 0xFF01_0203);
        assert_eq!(aeth.as_bytes(), b"\x62\x01\x02\x03");
        let deth = Deth::new(0x8001_0000, 0xFF12_3456);
        assert_eq!(deth.as_bytes(), b"\x80\x01\x00\x00\x00\x12\x34\x56");
    }
}
