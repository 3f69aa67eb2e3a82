//! The opcodes of the reliable connection and unreliable datagram services (9.2.1, `IB_OPCODE_RC_*`
//! and `IB_OPCODE_UD_*` in Linux).

/// The first packet of a send.
pub const SEND_FIRST: u8 = 0x00;
/// An inner packet of a send.
pub const SEND_MIDDLE: u8 = 0x01;
/// The last packet of a send.
pub const SEND_LAST: u8 = 0x02;
/// The last packet of a send, with immediate data.
pub const SEND_LAST_IMMEDIATE: u8 = 0x03;
/// A send in one packet.
pub const SEND_ONLY: u8 = 0x04;
/// A send in one packet, with immediate data.
pub const SEND_ONLY_IMMEDIATE: u8 = 0x05;
/// The first packet of a write.
pub const WRITE_FIRST: u8 = 0x06;
/// An inner packet of a write.
pub const WRITE_MIDDLE: u8 = 0x07;
/// The last packet of a write.
pub const WRITE_LAST: u8 = 0x08;
/// The last packet of a write, with immediate data.
pub const WRITE_LAST_IMMEDIATE: u8 = 0x09;
/// A write in one packet.
pub const WRITE_ONLY: u8 = 0x0A;
/// A write in one packet, with immediate data.
pub const WRITE_ONLY_IMMEDIATE: u8 = 0x0B;
/// A read, which takes one PSN for each packet of its response.
pub const READ_REQUEST: u8 = 0x0C;
/// The first packet of a read's response.
pub const READ_RESPONSE_FIRST: u8 = 0x0D;
/// An inner packet of a read's response, which has no AETH.
pub const READ_RESPONSE_MIDDLE: u8 = 0x0E;
/// The last packet of a read's response.
pub const READ_RESPONSE_LAST: u8 = 0x0F;
/// A read's response in one packet.
pub const READ_RESPONSE_ONLY: u8 = 0x10;
/// An ACK or a NAK.
pub const ACKNOWLEDGE: u8 = 0x11;
/// An atomic's response.
pub const ATOMIC_ACKNOWLEDGE: u8 = 0x12;
/// An atomic compare-and-swap.
pub const COMPARE_SWAP: u8 = 0x13;
/// An atomic fetch-and-add.
pub const FETCH_ADD: u8 = 0x14;
/// The last packet of a send, with an rkey to invalidate.
pub const SEND_LAST_INVALIDATE: u8 = 0x16;
/// A send in one packet, with an rkey to invalidate.
pub const SEND_ONLY_INVALIDATE: u8 = 0x17;

/// A datagram.
pub const UD_SEND_ONLY: u8 = 0x64;
/// A datagram with immediate data.
pub const UD_SEND_ONLY_IMMEDIATE: u8 = 0x65;

/// Whether `opcode` belongs to the reliable connection service, defined or not.
pub const fn is_reliable_connection(opcode: u8) -> bool {
    opcode >> 5 == 0
}
