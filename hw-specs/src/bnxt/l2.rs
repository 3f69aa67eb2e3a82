//! The entries of the rings that HWRM makes: Ethernet's buffer descriptors (BDs) and completions, and
//! the notification queues (NQs) that RoCE uses too. From `bnxt_hsi.h`, `bnxt.h` and `roce_hsi.h`.
//!
//! Each has 16 bytes, and is little-endian. Its type is in the low six bits of its first byte.

use zerocopy::little_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// The size of an entry, in bytes.
pub const ENTRY: usize = 16;
/// In what the NIC writes, the byte whose low bit is 1 on the first lap, and flips with each.
pub const VALID_BYTE: usize = 8;
/// Where an NQ's entry has its queue's toggle, in its first word.
pub const TOGGLE_SHIFT: u32 = 6;
/// Where a receive's completion counts its aggregation buffers, in `misc_v1`.
pub const AGG_BUFS_SHIFT: u32 = 1;
/// The most that it can count.
pub const MAX_AGG_BUFS: usize = 31;
/// Where a transmit header has half the length of a packet's headers, in `hsize_lflags`.
pub const HSIZE_SHIFT: u32 = 16;
/// Where a packet's first BD counts them all, in its flags. 0 stands for 32.
pub const BD_CNT_SHIFT: u32 = 8;

layouts! {
    /// A buffer. `struct rx_bd` is the same.
    struct Bd = "tx_bd", 16 {
        /// In a transmit ring, bits of [`tx_flag`].
        flags_type: U16 => "tx_bd_len_flags_type",
        len: U16 = 2,
        /// It comes back in the completion.
        opaque: U32 = 4 => "tx_bd_opaque",
        address: U64 = 8 => "tx_bd_haddr",
    }

    /// Follows a packet's first BD, if that is a long one.
    struct TxBdExt = "tx_bd_ext", 16 {
        /// Bits of [`offload`].
        hsize_lflags: U32 => "tx_bd_hsize_lflags",
        mss: U32 = 4 => "tx_bd_mss",
        skipped_8: [u8; 8],
    }

    /// Returns a buffer. `struct tx_cmp` and `struct rx_agg_cmp` have these fields too. In a receive's
    /// completion one more entry follows, with checksums and tags.
    struct Cmp = "rx_cmp", 16 {
        flags_type: U16 => "rx_cmp_len_flags_type",
        len: U16 = 2,
        opaque: U32 = 4 => "rx_cmp_opaque",
        misc_v1: U32 = 8 => "rx_cmp_misc_v1",
        skipped_12: [u8; 4],
    }

    /// Says that a response is there. An asynchronous event has its id in place of the sequence.
    struct HwrmCmpl = "hwrm_cmpl", 16 {
        kind: U16 => "type",
        sequence_id: U16 = 2,
        skipped_4: [u8; 12],
    }

    /// Says that an armed CQ has an entry. `struct nq_srq_event` is the same, with an event in
    /// the type's high byte.
    struct NqCn = "nq_cn", 16 {
        kind: U16 => "type",
        skipped_2: [u8; 2],
        cq_handle_low: U32 = 4,
        v: U32 = 8,
        cq_handle_high: U32 = 12,
    }
}

constants! {
    /// The kinds of entry in a completion ring.
    mod entry_type: u16 = "CMP_TYPE_" {
        TX_L2_CMP = 0,
        RX_L2_CMP = 17,
        RX_AGG_CMP = 18,
        HWRM_DONE = 0x20 => "CMPL_BASE_TYPE_HWRM_DONE",
        HWRM_ASYNC_EVENT = 0x2e => "CMPL_BASE_TYPE_HWRM_ASYNC_EVENT",
    }

    /// The kinds of entry that only an NQ has.
    mod nq_type: u16 = "NQ_BASE_TYPE_" {
        CQ_NOTIFICATION = 0x30,
        SRQ_EVENT = 0x32,
    }

    /// What happens to a shared receive queue.
    mod srq_event: u8 = "NQ_SRQ_EVENT_EVENT_" {
        SRQ_THRESHOLD_EVENT = 0x1,
    }

    /// What happens to a function.
    mod async_event: u16 = "ASYNC_EVENT_CMPL_EVENT_ID_" {
        LINK_STATUS_CHANGE = 0x0,
    }

    /// Bits of a transmit BD's [`flags_type`](Bd::flags_type).
    mod tx_flag: u16 = "TX_BD_" {
        TYPE_LONG_TX_BD = 0x10,
        FLAGS_PACKET_END = 0x40,
        FLAGS_NO_CMPL = 0x80,
        FLAGS_BD_CNT = 0x1f00,
    }

    /// Bits of [`TxBdExt::hsize_lflags`].
    mod offload: u32 = "TX_BD_FLAGS_" {
        TCP_UDP_CHKSUM = 0x1,
        /// Cut the packet into TCP segments.
        LSO = 0x20,
    }
}
