//! Work queue entries, from `infiniband/mlx5dv.h`. They are big-endian.
//!
//! A send entry is a control segment, a remote address if the operation has one, atomic operands
//! if it has those, and then data segments or inline data. A datagram's has an address vector after
//! its control segment. A receive entry is data segments alone.

use zerocopy::big_endian::{U16, U32, U64};

use crate::layout::{constants, layouts};

/// The send ring's unit, the basic block, in bytes.
pub const SEND_WQE_BB: usize = 64;

/// The unit of a segment and of the control segment's `ds`, in bytes.
pub const SEGMENT: usize = 16;

/// The bits of `qpn_ds` that count segments.
pub const DS_MASK: u32 = 0x3f;

/// Marks a byte count as that of inline data.
pub const INLINE_SEG: u32 = 1 << 31;

/// Marks [`Av::dqp_dct`] in an address vector that is whole. Without it, only the first segment of
/// the vector is there.
pub const EXTENDED_UD_AV: u32 = 1 << 31;

/// The bit of [`Av::grh_gid_fl`] that asks for a global route header on InfiniBand.
pub const AV_GRH: u32 = 1 << 30;
/// Where the index of the source GID lies in [`Av::grh_gid_fl`].
pub const AV_GID_INDEX_SHIFT: u32 = 20;

/// The key that ends a receive entry's list early.
pub const INVALID_LKEY: u32 = 0x100;

/// The bits of [`CtrlSeg::fm_ce_se`] that hold the fence mode.
pub const FENCE_MODE_MASK: u8 = 7 << 5;
/// The fence mode that holds a WQE until all earlier ones have been executed, writes included. It
/// is Linux's `MLX5_FENCE_MODE_STRONG_ORDERING`, which rdma-core's headers lack.
pub const STRONG_ORDERING: u8 = 3 << 5;

layouts! {
    /// Opens every send entry. Its first eight bytes are also the doorbell.
    struct CtrlSeg = "mlx5_wqe_ctrl_seg", 16 {
        /// Modifier in bits 24-31, the entry's block counter in 8-23, opcode in 0-7.
        opmod_idx_opcode: U32,
        /// Queue pair number in bits 8-31, size in segments in 0-5.
        qpn_ds: U32,
        signature: u8 = 8,
        dci_stream_channel_id: U16,
        fm_ce_se: u8 = 11,
        imm: U32 = 12,
    }

    /// The target of a write, a read or an atomic.
    struct RaddrSeg = "mlx5_wqe_raddr_seg", 16 {
        raddr: U64,
        rkey: U32 = 8,
        reserved: U32,
    }

    /// The operands of an atomic.
    struct AtomicSeg = "mlx5_wqe_atomic_seg", 16 {
        swap_add: U64,
        compare: U64 = 8,
    }

    /// The address vector of a datagram.
    struct Av = "mlx5_wqe_av", 48 {
        qkey: U32 => "key.qkey.qkey",
        reserved: U32 => "key.qkey.reserved",
        /// The destination queue pair in bits 0-23, with [`EXTENDED_UD_AV`].
        dqp_dct: U32 = 8,
        /// The service level: in bits 0-3 on InfiniBand, and in bits 1-3 on Ethernet.
        stat_rate_sl: u8 = 12,
        fl_mlid: u8,
        /// The destination's LID, or in RoCE v2 the UDP source port.
        rlid: U16 = 14,
        reserved0: [u8; 4],
        rmac: [u8; 6] = 20,
        tclass: u8,
        hop_limit: u8,
        /// [`AV_GRH`], the index of the source GID in bits 20-27, and the flow label in 0-19.
        grh_gid_fl: U32 = 28,
        rgid: [u8; 16] = 32,
    }

    /// A piece of local memory.
    struct DataSeg = "mlx5_wqe_data_seg", 16 {
        /// Zero means 2 GiB.
        byte_count: U32,
        lkey: U32,
        addr: U64 = 8,
    }

    /// Opens each entry of a shared receive queue, and links it to the next.
    struct SrqNextSeg = "mlx5_wqe_srq_next_seg", 16 {
        rsvd0: [u8; 2],
        next_wqe_index: U16 = 2,
        signature: u8,
        rsvd1: [u8; 11],
    }

    /// Precedes inline data, which is padded with it to whole segments.
    struct InlDataSeg = "mlx5_wqe_inl_data_seg", 4 {
        /// The length, with [`INLINE_SEG`].
        byte_count: U32,
    }
}

constants! {
    /// What a send entry asks for.
    mod opcode: u8 = "MLX5_OPCODE_" {
        NOP = 0x00,
        SEND_INVAL = 0x01,
        RDMA_WRITE = 0x08,
        RDMA_WRITE_IMM = 0x09,
        SEND = 0x0a,
        SEND_IMM = 0x0b,
        TSO = 0x0e,
        RDMA_READ = 0x10,
        ATOMIC_CS = 0x11,
        ATOMIC_FA = 0x12,
        UMR = 0x25,
    }

    /// Bits of [`CtrlSeg::fm_ce_se`].
    mod ctrl: u8 = "MLX5_WQE_CTRL_" {
        SOLICITED = 1 << 1,
        CQ_UPDATE = 2 << 2,
        INITIATOR_SMALL_FENCE = 1 << 5,
        FENCE = 4 << 5,
    }
}
