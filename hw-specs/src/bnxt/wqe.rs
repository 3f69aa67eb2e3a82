//! Work queue entries and the retransmission tables, from the kernel driver's `roce_hsi.h`. They
//! are little-endian, immediate data included.
//!
//! An entry is a header of two slots, and then either one [`Sge`] per slot or inline data.

use zerocopy::little_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// The unit of both rings, in bytes.
pub const SLOT: usize = 16;

/// The slots that every entry's header takes.
pub const HEADER_SLOTS: usize = 2;

/// The slots that a static entry takes, however few it uses.
pub const STATIC_WQE_SLOTS: usize = 8;

/// The entries of a send ring that software leaves unused.
pub const RESERVED_QP_WRS: u32 = 128;

/// A ring of variable entries has a multiple of this many slots.
pub const VAR_SLOT_ALIGN: u32 = 256;

/// The bits of a table entry's word that hold a packet sequence number.
pub const PSN_MASK: u32 = 0xff_ffff;

/// Where the opcode lies in `opcode_start_psn`.
pub const PSN_OPCODE_SHIFT: u32 = 24;

/// The bits of a receive's `wr_id` that come back in its completion.
pub const WR_ID_MASK: u32 = 0xf_ffff;

/// The lkey with which the kernel's queue pairs name bus addresses.
pub const RESERVED_LKEY: u32 = u32::MAX;

/// The bits of [`SendHdr::avid`] that name an address handle.
pub const AVID_MASK: u32 = 0xf_ffff;

layouts! {
    /// Opens a send.
    struct SendHdr = "sq_send_hdr", 32 {
        wqe_type: u8,
        flags: u8,
        /// The slots in use, the header's included.
        wqe_size: u8 = 2,
        reserved8_1: u8,
        inv_key_or_imm_data: U32 = 4,
        length: U32 = 8,
        /// This and the next two are for datagrams.
        q_key: U32,
        dst_qp: U32 = 16,
        avid: U32,
        reserved32: U32,
        timestamp: U32,
    }

    /// Opens a write or a read.
    struct RdmaHdr = "sq_rdma_hdr", 32 {
        wqe_type: u8,
        flags: u8,
        /// The slots in use, the header's included.
        wqe_size: u8 = 2,
        reserved8: u8,
        imm_data: U32 = 4,
        length: U32 = 8,
        reserved32_1: U32,
        remote_va: U64 = 16,
        remote_key: U32 = 24,
        timestamp: U32,
    }

    /// Opens an atomic. One [`Sge`] of eight bytes follows.
    struct AtomicHdr = "sq_atomic_hdr", 32 {
        wqe_type: u8,
        flags: u8,
        /// rdma-core puts the entry's size here, as in the other headers. The kernel leaves it 0.
        reserved16: U16 = 2,
        remote_key: U32 = 4,
        remote_va: U64 = 8,
        /// Also the operand of a fetch-and-add.
        swap_data: U64 = 16,
        cmp_data: U64 = 24,
    }

    /// The whole of an entry that invalidates a key. It does not state its size.
    struct LocalInvalidateHdr = "sq_localinvalidate_hdr", 32 {
        wqe_type: u8,
        flags: u8,
        reserved16: U16,
        inv_l_key: U32 = 4,
        reserved64: U64,
        reserved128: [u8; 16] = 16,
    }

    /// Likewise of one that registers a list of pages.
    struct FrPmrHdr = "sq_fr_pmr_hdr", 32 {
        wqe_type: u8,
        flags: u8,
        /// Bits of [`mr_access`](super::rcfw::mr_access).
        access_cntl: u8 = 2,
        /// In bits 0-4, how often 4 KiB are doubled to make a page. Bit 5 makes it start at 0.
        zero_based_page_size_log: u8 = 3,
        l_key: U32 = 4,
        length: [u8; 5] = 8,
        reserved8_1: u8,
        reserved8_2: u8,
        /// The levels of the page table in bits 6-7, and in 0-4 the size of its own pages, as above.
        numlevels_pbl_page_size_log: u8 = 15,
        pblptr: U64 = 16,
        va: U64 = 24,
    }

    /// Opens a receive. At least one [`Sge`] follows, if only an empty one.
    struct RecvHdr = "rq_wqe_hdr", 32 {
        wqe_type: u8,
        flags: u8,
        /// The slots in use, the header's included.
        wqe_size: u8 = 2,
        reserved8: u8,
        reserved32: U32,
        /// The first word comes back in the completion, under [`WR_ID_MASK`].
        wr_id: [U32; 2] = 8,
        reserved128: [u8; 16] = 16,
    }

    /// A piece of local memory.
    struct Sge = "sq_sge", 16 {
        va_or_pa: U64,
        l_key: U32 = 8,
        size: U32 = 12,
    }

    /// The packets of one send entry, in the table of a NIC that has no MSN table. It lies at the
    /// index that the doorbell has for the entry.
    struct PsnSearchExt = "sq_psn_search_ext", 16 {
        /// The entry's first sequence number in bits 0-23. In 24-31 the kernel puts its type, and
        /// rdma-core its `enum ibv_wr_opcode`.
        opcode_start_psn: U32,
        /// The sequence number after its last, in bits 0-23.
        flags_next_psn: U32 = 4,
        start_slot_idx: U16 = 8,
        reserved16: U16,
        reserved32: U32,
    }

    /// The packets of one send entry, in an MSN table. Each entry takes the next place.
    struct MsnSearch = "sq_msn_search", 8 {
        start_idx_next_psn_start_psn: U64,
    }
}

impl MsnSearch {
    /// Describes the entry at `start_idx`, whose packets run from `start_psn` up to `next_psn`.
    #[inline]
    pub const fn new(start_idx: u16, start_psn: u32, next_psn: u32) -> Self {
        let (start_psn, next_psn) = ((start_psn & PSN_MASK) as u64, (next_psn & PSN_MASK) as u64);
        let word = (start_idx as u64) << 48 | next_psn << 24 | start_psn;
        Self { start_idx_next_psn_start_psn: U64::new(word) }
    }

    /// Where in the send ring the entry starts.
    #[inline]
    pub const fn start_idx(self) -> u16 {
        (self.start_idx_next_psn_start_psn.get() >> 48) as u16
    }

    /// The entry's first sequence number.
    #[inline]
    pub const fn start_psn(self) -> u32 {
        self.start_idx_next_psn_start_psn.get() as u32 & PSN_MASK
    }

    /// The sequence number after the entry's last.
    #[inline]
    pub const fn next_psn(self) -> u32 {
        (self.start_idx_next_psn_start_psn.get() >> 24) as u32 & PSN_MASK
    }
}

constants! {
    /// What an entry asks for. These names are rdma-core's.
    mod wqe_type: u8 = "BNXT_RE_WR_OPCD_" {
        SEND = 0x00,
        SEND_IMM = 0x01,
        SEND_INVAL = 0x02,
        RDMA_WRITE = 0x04,
        RDMA_WRITE_IMM = 0x05,
        RDMA_READ = 0x06,
        ATOMIC_CS = 0x08,
        ATOMIC_FA = 0x0b,
        LOC_INVAL = 0x0c,
        FR_PMR = 0x0d => "SQ_FR_PMR_WQE_TYPE_FR_PMR",
        BIND = 0x0e,
        RECV = 0x80,
    }

    /// Bits of a send entry's `flags`.
    mod wqe_flag: u8 = "SQ_SEND_FLAGS_" {
        SIGNAL_COMP = 0x01,
        /// Waits for earlier reads and atomics.
        RD_OR_ATOMIC_FENCE = 0x02,
        /// Waits for every earlier entry.
        UC_FENCE = 0x04,
        SE = 0x08,
        INLINE = 0x10,
    }
}
