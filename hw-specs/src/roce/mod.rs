//! RoCE v2 on the wire: the InfiniBand transport headers, as they follow a UDP header.
//!
//! Section numbers refer to volume 1 of the InfiniBand Architecture Specification. Each layout
//! also names the struct of Linux's `rxe_hdr.h` that it mirrors.

mod grh;
mod headers;
pub mod mad;
pub mod opcode;
mod psn;
mod syndrome;

pub use grh::Grh;
pub use headers::{Aeth, AtomicAckEth, AtomicEth, Bth, Deth, Ieth, ImmDt, Reth};
pub use psn::Psn;
pub use syndrome::{Nak, RnrTimer, Syndrome};

/// The UDP port that NICs and rxe listen on, and send every packet to.
pub const UDP_PORT: u16 = 4791;

/// The length of the invariant CRC that ends each packet.
pub const ICRC_LEN: usize = 4;

/// Full membership of the default partition.
pub const DEFAULT_PKEY: u16 = 0xFFFF;

/// Marks a Q_Key that only a privileged process may give a queue pair. In a send request it stands
/// for the queue pair's own Q_Key (10.2.5).
pub const CONTROLLED_QKEY: u32 = 1 << 31;

/// The longest message, in bytes.
pub const MAX_MESSAGE: u32 = 1 << 31;

/// Whether holders of these two partition keys may talk: the partition is the same and valid, and
/// at least one of them is a full member.
pub const fn pkeys_match(a: u16, b: u16) -> bool {
    const FULL_MEMBER: u16 = 0x8000;
    (a ^ b) & !FULL_MEMBER == 0 && a & !FULL_MEMBER != 0 && (a | b) & FULL_MEMBER != 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partition_keys_need_one_partition_and_one_full_member() {
        assert!(pkeys_match(0xFFFF, 0xFFFF));
        assert!(pkeys_match(0x7FFF, 0xFFFF));
        assert!(!pkeys_match(0x7FFF, 0x7FFF));
        assert!(!pkeys_match(0x8001, 0x8002));
        assert!(!pkeys_match(0x8000, 0x8000));
    }
}
