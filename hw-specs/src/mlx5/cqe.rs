//! Completion queue entries, from `infiniband/mlx5dv.h`. They are big-endian.

use zerocopy::big_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// The bit of `op_own` that holds the parity of the lap in which the entry was written.
pub const CQE_OWNER_MASK: u8 = 1;

/// The bit of `op_own` that marks a solicited receive.
pub const CQE_SOLICITED: u8 = 1 << 1;

/// Where the opcode lies in `op_own`.
pub const CQE_OPCODE_SHIFT: u8 = 4;

/// The bits of [`Cqe64::flags_rqpn`] that are not all zero if a datagram came with a route header.
pub const CQE_GRH_MASK: u32 = 3 << 28;

layouts! {
    /// A successful completion.
    struct Cqe64 = "mlx5_cqe64", 64 {
        rsvd0: [u8; 2],
        wqe_id: U16,
        rsvd4: [u8; 13],
        ml_path: u8,
        rsvd20: [u8; 4],
        slid: U16 = 22,
        /// For a datagram, [`CQE_GRH_MASK`] and the sending queue pair in bits 0-23.
        flags_rqpn: U32,
        hds_ip_ext: u8,
        l4_hdr_type_etc: u8,
        vlan_info: U16,
        /// With CQE version 1, the queue pair's user index in bits 0-23.
        srqn_uidx: U32 = 32,
        imm_inval_pkey: U32 = 36,
        app: u8,
        app_op: u8,
        app_info: U16,
        byte_cnt: U32 = 44,
        timestamp: U64,
        /// The send entry's opcode in bits 24-31, the queue pair number in 0-23.
        sop_drop_qpn: U32 = 56,
        /// The counter of the send entry's first block, or of the receive entry.
        wqe_counter: U16 = 60,
        signature: u8,
        op_own: u8 = 63,
    }

    /// A completion whose opcode is `REQ_ERR` or `RESP_ERR`.
    struct ErrCqe = "mlx5_err_cqe", 64 {
        rsvd0: [u8; 32],
        /// As [`Cqe64::srqn_uidx`].
        srqn: U32 = 32,
        rsvd1: [u8; 18],
        vendor_err_synd: u8 = 54,
        syndrome: u8 = 55,
        s_wqe_opcode_qpn: U32 = 56,
        wqe_counter: U16 = 60,
        signature: u8,
        op_own: u8 = 63,
    }
}

constants! {
    /// The high four bits of `op_own`.
    mod cqe_opcode: u8 = "MLX5_CQE_" {
        REQ = 0,
        RESP_WR_IMM = 1,
        RESP_SEND = 2,
        RESP_SEND_IMM = 3,
        RESP_SEND_INV = 4,
        /// The last entry of a ring that has been replaced.
        RESIZE_CQ = 5,
        REQ_ERR = 13,
        RESP_ERR = 14,
        INVALID = 15,
    }

    /// Values of [`ErrCqe::syndrome`].
    mod syndrome: u8 = "MLX5_CQE_SYNDROME_" {
        LOCAL_LENGTH_ERR = 0x01,
        LOCAL_QP_OP_ERR = 0x02,
        LOCAL_PROT_ERR = 0x04,
        WR_FLUSH_ERR = 0x05,
        MW_BIND_ERR = 0x06,
        BAD_RESP_ERR = 0x10,
        LOCAL_ACCESS_ERR = 0x11,
        REMOTE_INVAL_REQ_ERR = 0x12,
        REMOTE_ACCESS_ERR = 0x13,
        REMOTE_OP_ERR = 0x14,
        TRANSPORT_RETRY_EXC_ERR = 0x15,
        RNR_RETRY_EXC_ERR = 0x16,
        REMOTE_ABORTED_ERR = 0x22,
    }
}
