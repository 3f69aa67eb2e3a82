//! What may be registered: `ib_check_mr_access` and `core/umem.c`.

mod dma_buf;

use bellpull_hw_specs::uverbs::access::*;
use bellpull_providers::seam::Protection;
use nix::errno::Errno::{EINVAL, EOPNOTSUPP};

use crate::nic::Memory;
use crate::user::{Caller, Result, page_size, refuse, require};

/// A request for a memory region.
#[derive(Clone, Copy, Debug)]
pub(super) struct Region {
    pub(super) pd: i64,
    /// An address, or an offset into a dma-buf.
    pub(super) start: u64,
    pub(super) length: u64,
    pub(super) iova: u64,
    pub(super) access: u32,
}

impl Region {
    pub(super) fn check(&self) -> Result<()> {
        let asks = |bits| self.access & bits != 0;
        let reason = "the address and the IOVA differ within their pages";
        require(self.start % page_size() == self.iova % page_size(), EINVAL, reason)?;
        let reason = "remote writes and atomics need the local right to write";
        require(asks(LOCAL_WRITE) || !asks(REMOTE_WRITE | REMOTE_ATOMIC), EINVAL, reason)?;
        require(
            !asks(!(((FLUSH_PERSISTENT << 1) - 1) | OPTIONAL_RANGE)),
            EINVAL,
            "an access flag is unknown",
        )?;
        let reason = "the model has neither on-demand paging nor FLUSH";
        require(!asks(ON_DEMAND | FLUSH_GLOBAL | FLUSH_PERSISTENT), EOPNOTSUPP, reason)?;
        require(self.iova.checked_add(self.length).is_some(), EINVAL, "the IOVA range wraps around")
    }

    fn protection(&self) -> Protection {
        match self.access & (LOCAL_WRITE | MW_BIND) {
            0 => Protection::Read,
            _ => Protection::ReadWrite,
        }
    }

    pub(super) fn pin(&self, caller: Caller) -> Result<Memory> {
        require(self.length / page_size() <= u32::MAX.into(), EINVAL, "it has too many pages")?;
        caller.pin(self.start, self.length, self.protection()).map(Memory::Pinned)
    }

    pub(super) fn attach(&self, caller: Caller, fd: i32) -> Result<Memory> {
        let end = self
            .start
            .checked_add(self.length)
            .ok_or_else(|| refuse(EINVAL, "the range wraps around"))?;
        dma_buf::attach(caller, fd, self.start..end, self.protection())
    }
}
