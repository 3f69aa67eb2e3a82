//! A Broadcom Thor or Thor2 and `bnxt_re`, its kernel driver.
//!
//! [`driver`], [`sizes`], [`pages`] and [`pacing`] follow `drivers/infiniband/hw/bnxt_re` in Linux
//! 6.12. In a PCI device Linux's own drivers do that work, and `firmware` serves them. The rest is the
//! silicon, as far as the kernel's and rdma-core's use of it shows.

mod ah;
mod cq;
mod doorbell;
mod driver;
mod fast_keys;
#[cfg(feature = "pci")]
mod firmware;
mod pacing;
mod pages;
mod pbl;
mod qp;
mod receive_queue;
mod send_queue;
mod sizes;
mod srq;
mod table;
mod wqe;

pub(crate) use self::driver::Bnxt;
#[cfg(feature = "pci")]
pub(crate) use self::firmware::Firmware;

/// How many queue pair numbers there are.
const MAX_QPS: u32 = 1 << 17;
/// The most segments in a static entry.
const STATIC_SGES: u32 = 6;
/// The most segments in a variable entry.
const VARIABLE_SGES: u32 = 13;

/// The most reads and atomics that a queue pair has outstanding, in either direction.
const MAX_READS: u8 = 126;
/// The doorbell page that Linux keeps for itself. Only its queues are privileged.
const KERNEL_DPI: u32 = 0;
/// Broadcom's PCI id.
const VENDOR: u16 = 0x14e4;
/// The version that the firmware reports.
const FIRMWARE_VERSION: [u8; 4] = [231, 1, 162, 1];
/// The most bytes in a registration.
const MAX_MR_SIZE: u64 = 1 << 39;

/// Why a doorbell is refused, for the log.
type Refusal = &'static str;

/// A chip's limits. Where Linux takes one from the firmware, the figure is the model's own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Generation {
    name: &'static str,
    /// The chip number, which for these two is also the PCI device id.
    chip: u16,
    /// Variable send entries, the MSN table and toggle pages come with P7.
    is_p7: bool,
    max_wqes: u32,
    max_sges: u32,
    max_cqes: u32,
    fifo_depth: u32,
}

impl Generation {
    pub(crate) const P5: Self = Self {
        name: "bnxt-p5-model",
        chip: 0x1750,
        is_p7: false,
        max_wqes: 0x7fff,
        max_sges: STATIC_SGES,
        max_cqes: 0xf_ffff,
        fifo_depth: 0x2c00,
    };

    pub(crate) const P7: Self = Self {
        name: "bnxt-p7-model",
        chip: 0x1760,
        is_p7: true,
        max_wqes: 4351,
        max_sges: VARIABLE_SGES,
        max_cqes: 0x3f_ffff,
        fifo_depth: 0x8000,
    };
}
