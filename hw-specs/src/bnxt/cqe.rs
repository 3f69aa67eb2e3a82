//! Completion queue entries, from the kernel driver's `roce_hsi.h`. They are little-endian.

use zerocopy::little_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// The bit of `cqe_type_toggle` that holds the phase, which flips with each lap.
pub const CQE_PHASE: u8 = 1;

/// The bits of `cqe_type_toggle` that hold a [`cqe_type`].
pub const CQE_TYPE_MASK: u8 = 0x1e;

/// An index of [`CqTerminal`] that reports nothing.
pub const NO_CONS_IDX: u16 = 0xffff;

/// The bits of [`CqResUd::length`] that hold it.
pub const UD_LENGTH_MASK: u16 = 0x3fff;

/// Where a cut-off entry has, in `cqe_type_toggle`, the toggle that its acknowledgement must echo.
pub const RESIZE_TOGGLE_SHIFT: u32 = 5;

layouts! {
    /// What all entries have in common.
    struct CqBase = "cq_base", 32 {
        reserved64_1: U64,
        reserved64_2: U64,
        reserved64_3: U64,
        cqe_type_toggle: u8 = 24,
        status: u8 = 25,
        reserved16: U16,
        opaque: U32,
    }

    /// Completes one or more send entries.
    struct CqReqEntry = "cq_req", 32 {
        qp_handle: U64,
        /// One past the last entry that is complete, counted in entries. After an error in a ring
        /// of variable entries, it is the first slot of the one that failed.
        sq_cons_idx: U16 = 8,
        reserved16_1: U16,
        reserved32_2: U32,
        reserved64: U64,
        cqe_type_toggle: u8 = 24,
        /// A [`req_status`].
        status: u8 = 25,
        reserved16_2: U16,
        reserved32_1: U32,
    }

    /// Completes one receive entry of a reliable connection.
    struct CqResRc = "cq_res_rc", 32 {
        length: U32,
        imm_data_or_inv_r_key: U32 = 4,
        qp_handle: U64 = 8,
        mr_handle: U64,
        cqe_type_toggle: u8 = 24,
        /// A [`res_status`].
        status: u8 = 25,
        /// Bits of [`res_flag`].
        flags: U16 = 26,
        srq_or_rq_wr_id: U32 = 28,
    }

    /// Completes one receive entry of a datagram queue pair. Its statuses, and its flags for a
    /// shared queue and for immediate data, are those of [`CqResRc`].
    struct CqResUd = "cq_res_ud", 32 {
        /// Under [`UD_LENGTH_MASK`], and with the route header's 40 bytes.
        length: U16,
        cfa_metadata: U16,
        imm_data: U32 = 4,
        qp_handle: U64 = 8,
        src_mac: [u8; 6] = 16,
        src_qp_low: U16 = 22,
        cqe_type_toggle: u8 = 24,
        status: u8 = 25,
        flags: U16 = 26,
        /// Bits 16-23 of the sending queue pair in bits 24-31, and the receive's id in 0-19.
        src_qp_high_srq_or_rq_wr_id: U32 = 28,
    }

    /// The last entry of a queue pair that has entered the error state.
    struct CqTerminal = "cq_terminal", 32 {
        qp_handle: U64,
        /// One past the last send entry that succeeded, or [`NO_CONS_IDX`].
        sq_cons_idx: U16 = 8,
        rq_cons_idx: U16 = 10,
        reserved32_1: U32,
        reserved64_3: U64,
        cqe_type_toggle: u8 = 24,
        status: u8 = 25,
        reserved16: U16,
        reserved32_2: U32,
    }
}

constants! {
    /// The kinds of entry, in their place in `cqe_type_toggle`.
    mod cqe_type: u8 = "CQ_BASE_CQE_TYPE_" {
        REQ = 0x0 << 1,
        RES_RC = 0x1 << 1,
        RES_UD = 0x2 << 1,
        NO_OP = 0xd << 1,
        TERMINAL = 0xe << 1,
        CUT_OFF = 0xf << 1,
    }

    /// Values of [`CqReqEntry::status`].
    mod req_status: u8 = "CQ_REQ_STATUS_" {
        OK = 0x0,
        BAD_RESPONSE_ERR = 0x1,
        LOCAL_LENGTH_ERR = 0x2,
        LOCAL_QP_OPERATION_ERR = 0x3,
        LOCAL_PROTECTION_ERR = 0x4,
        MEMORY_MGT_OPERATION_ERR = 0x5,
        REMOTE_INVALID_REQUEST_ERR = 0x6,
        REMOTE_ACCESS_ERR = 0x7,
        REMOTE_OPERATION_ERR = 0x8,
        RNR_NAK_RETRY_CNT_ERR = 0x9,
        TRANSPORT_RETRY_CNT_ERR = 0xa,
        WORK_REQUEST_FLUSHED_ERR = 0xb,
    }

    /// Values of [`CqResRc::status`].
    mod res_status: u8 = "CQ_RES_RC_STATUS_" {
        OK = 0x0,
        LOCAL_ACCESS_ERROR = 0x1,
        LOCAL_LENGTH_ERR = 0x2,
        LOCAL_PROTECTION_ERR = 0x3,
        LOCAL_QP_OPERATION_ERR = 0x4,
        MEMORY_MGT_OPERATION_ERR = 0x5,
        REMOTE_INVALID_REQUEST_ERR = 0x6,
        WORK_REQUEST_FLUSHED_ERR = 0x7,
        HW_FLUSH_ERR = 0x8,
    }

    /// Bits of [`CqResRc::flags`].
    mod res_flag: u16 = "CQ_RES_RC_FLAGS_" {
        SRQ = 0x1,
        IMM = 0x2,
        INV = 0x4,
        /// A write with immediate data, and not a send.
        RDMA = 0x8,
        /// For a datagram only: `cfa_metadata` holds its VLAN tag.
        VLAN = 0x40 => "CQ_RES_UD_FLAGS_META_FORMAT_VLAN",
        /// For a datagram only.
        ROCE_V2_IPV4 = 0x20 => "CQ_RES_UD_FLAGS_ROCE_IP_VER_V2IPV4",
        /// For a datagram only.
        ROCE_V2_IPV6 = 0x30 => "CQ_RES_UD_FLAGS_ROCE_IP_VER_V2IPV6",
    }
}
