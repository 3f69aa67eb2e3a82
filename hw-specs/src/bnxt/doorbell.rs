//! The doorbell, and the page through which the kernel paces it.
//!
//! All queues of a context share one register, at the start of the doorbell page. It takes one
//! little-endian 64-bit store. From the kernel driver's `qplib_res.h`.

use crate::layout::{constants, layouts};

/// The bits of a doorbell that hold a ring's index, already wrapped.
pub const DB_INDEX_MASK: u64 = 0xff_ffff;
/// The bit of a doorbell that flips each time that its index wraps.
pub const DB_EPOCH: u64 = 1 << 24;
/// Where an arm request echoes the two bits of the queue's toggle page.
pub const DB_TOGGLE_SHIFT: u32 = 25;
/// The bits of a toggle, before the shift.
pub const DB_TOGGLE_MASK: u32 = 3;
/// Where a doorbell names its queue.
pub const DB_XID_SHIFT: u32 = 32;
/// The bits of a queue's id, before the shift.
pub const DB_XID_MASK: u32 = 0xf_ffff;
/// Set in the doorbells of Ethernet's rings.
pub const DB_PATH_L2: u64 = 1 << 56;
/// Set in every doorbell.
pub const DB_VALID: u64 = 1 << 58;
/// Where a doorbell's [`db_type`] lies.
pub const DB_TYPE_SHIFT: u32 = 60;

/// A doorbell of type `kind` for the queue `xid`, with index 0 of the first epoch.
#[inline]
pub const fn doorbell(kind: u8, xid: u32) -> u64 {
    (kind as u64) << DB_TYPE_SHIFT | DB_VALID | ((xid & DB_XID_MASK) as u64) << DB_XID_SHIFT
}

constants! {
    /// What a doorbell announces. These names are rdma-core's.
    mod db_type: u8 = "BNXT_RE_QUE_TYPE_" {
        SQ = 0x0,
        RQ = 0x1,
        SRQ = 0x2,
        /// Arms a shared receive queue. The index is its limit.
        SRQ_ARM = 0x3,
        CQ = 0x4,
        /// Arms for a solicited or failed completion.
        CQ_ARMSE = 0x5,
        CQ_ARMALL = 0x6,
        CQ_ARMENA = 0x7,
        SRQ_ARMENA = 0x8,
        CQ_CUT_ACK = 0x9,
        NQ = 0xa => "DBC_DBC_TYPE_NQ",
        NQ_ARM = 0xb => "DBC_DBC_TYPE_NQ_ARM",
        NQ_MASK = 0xe => "DBC_DBC_TYPE_NQ_MASK",
        NULL = 0xf,
    }
}

layouts! {
    /// The read-only pacing page, in host byte order. The kernel changes it as the load changes.
    ///
    /// The NIC's doorbell FIFO holds `fifo_max_depth - ((register & fifo_room_mask) >>
    /// fifo_room_shift)` doorbells, where `register` must be read as 32 bits.
    struct PacingData = "bnxt_qplib_db_pacing_data", 32 {
        /// How many doorbells in 65536 should look at the FIFO first.
        do_pacing: u32,
        /// A doorbell that looks waits while the FIFO holds more than this.
        pacing_th: u32 = 4,
        /// Above this, unless it is zero, the kernel wants to be told.
        alarm_th: u32 = 8,
        fifo_max_depth: u32,
        fifo_room_mask: u32,
        fifo_room_shift: u32,
        /// Modulo the page size, where the register lies in the `DBR_BAR_PAGE`.
        grc_reg_offset: u32 = 24,
        dev_err_state: u32,
    }
}
