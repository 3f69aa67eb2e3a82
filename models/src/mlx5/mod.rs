//! A ConnectX, beneath a model of its kernel driver or beneath its firmware.
//!
//! [`driver`] and [`uar`] follow `drivers/infiniband/hw/mlx5` in Linux 6.12, and `firmware` answers
//! the real driver. [`qp`], [`srq`], [`wqe`], [`umr`] and [`cq`] are the silicon, as far as the
//! kernel's and rdma-core's use of it shows.

mod combiner;
mod cq;
mod driver;
#[cfg(feature = "pci")]
mod firmware;
mod qp;
mod srq;
mod uar;
mod umr;
mod wqe;

use bellpull_providers::seam::Protection;
use nix::errno::Errno::EINVAL;

pub(crate) use self::driver::Mlx5;
#[cfg(feature = "pci")]
pub(crate) use self::firmware::Firmware;
use crate::nic::Dma;
use crate::user::{Caller, Result, require};

/// How many queue pair numbers there are.
const MAX_QPS: u32 = 1 << 17;
/// The most entries of a receive ring, and blocks of a send ring.
const MAX_QP_SIZE: u32 = 1 << 15;
const MAX_CQ_SIZE: u32 = 1 << 22;
/// The most reads and atomics that a queue pair can have outstanding.
const MAX_READS: u8 = 16;
/// The largest send entry, in bytes.
const MAX_SEND_WQE_SIZE: usize = 1024;
/// The largest receive entry, in bytes.
const MAX_RECV_WQE_SIZE: usize = 512;
/// The longest message, in bytes.
const MAX_MESSAGE: u64 = 1 << 30;

/// A doorbell record: two big-endian words that software keeps up to date.
#[derive(Clone, Debug)]
struct Record(Dma);

impl Record {
    fn pin(caller: Caller, address: u64) -> Result<Self> {
        let words = caller.pin(address, 8, Protection::Read)?;
        // The firmware's rule; the kernel passes any address on.
        let reason = "the doorbell record is not aligned to 8 bytes";
        require(address.is_multiple_of(8), EINVAL, reason).map(|()| Self(words.into()))
    }

    fn word(&self, index: usize) -> u32 {
        u32::from_be(self.0.load(index * size_of::<u32>()))
    }
}
