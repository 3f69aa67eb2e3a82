//! Doorbell records, which lie in host memory, and the registers of a UAR.
//!
//! A record is two big-endian 32-bit words. From `infiniband/mlx5dv.h` and `linux/mlx5/cq.h`.

/// The word of a queue pair's record that counts receive entries, in 16 bits.
pub const RCV_DBR: usize = 0;
/// The word of a queue pair's record that counts send blocks, in 16 bits.
pub const SND_DBR: usize = 1;
/// The word of a completion queue's record that counts consumed entries, in 24 bits.
pub const CQ_SET_CI: usize = 0;
/// The word of a completion queue's record that holds the last [`cq_arm`] request.
pub const CQ_ARM_DB: usize = 1;

/// The size of a UAR, whatever the host's page size.
pub const UAR_SIZE: usize = 4096;
/// Where in a UAR completion queues are armed, with the big-endian words [`cq_arm`] and `cqn`.
pub const CQ_DOORBELL: usize = 0x20;
/// Where in a UAR the first BlueFlame register lies, which is also the plain send doorbell.
pub const BF_OFFSET: usize = 0x800;
/// How many BlueFlame registers of a UAR software may use, `bf_reg_size` apart.
pub const NON_FP_BFREGS_PER_UAR: usize = 2;

/// The bits of a consumer index that the NIC sees.
pub const CQ_CI_MASK: u32 = 0xff_ffff;
/// In an arm request: only a solicited or failed completion raises the event.
pub const CQ_DB_REQ_NOT_SOL: u32 = 1 << 24;
/// Where an arm request's two-bit sequence number lies.
pub const CQ_ARM_SN_SHIFT: u32 = 28;

/// An arm request. `events` counts the events that the queue has raised so far.
#[inline]
pub const fn cq_arm(events: u32, solicited_only: bool, consumer_index: u32) -> u32 {
    let command = if solicited_only { CQ_DB_REQ_NOT_SOL } else { 0 };
    (events & 3) << CQ_ARM_SN_SHIFT | command | consumer_index & CQ_CI_MASK
}
