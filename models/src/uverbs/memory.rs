//! What may be registered: `ib_check_mr_access`, `core/umem.c` and `core/umem_dmabuf.c`.

use std::fs::File;
use std::os::fd::AsRawFd;

use bellpull_hw_specs::uverbs::access::*;
use bellpull_providers::seam::Protection;
use memmap2::MmapOptions;
use nix::errno::Errno::{EBADF, EINVAL, EOPNOTSUPP};

use crate::nic::Memory;
use crate::user::{Caller, Result, ensure, errno_of, page_size};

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
        ensure(self.start % page_size() == self.iova % page_size(), EINVAL)?;
        ensure(asks(LOCAL_WRITE) || !asks(REMOTE_WRITE | REMOTE_ATOMIC), EINVAL)?;
        ensure(!asks(!(((FLUSH_PERSISTENT << 1) - 1) | OPTIONAL_RANGE)), EINVAL)?;
        ensure(!asks(ON_DEMAND | FLUSH_GLOBAL | FLUSH_PERSISTENT), EOPNOTSUPP)?;
        ensure(self.iova.checked_add(self.length).is_some(), EINVAL)
    }

    fn protection(&self) -> Protection {
        match self.access & (LOCAL_WRITE | MW_BIND) {
            0 => Protection::Read,
            _ => Protection::ReadWrite,
        }
    }

    pub(super) fn pin(&self, caller: Caller) -> Result<Memory> {
        caller.pin(self.start, self.length, self.protection()).map(Memory::Pinned)
    }

    /// Reaches a dma-buf by mapping it, so any file that can be mapped may stand in for one.
    pub(super) fn attach(&self, caller: Caller, fd: i32) -> Result<Memory> {
        let end = self.start.checked_add(self.length).ok_or(EINVAL)?;
        let file = std::fs::metadata(caller.descriptor(fd)).map_err(|_| EBADF)?;
        ensure(self.length > 0 && end <= file.len(), EINVAL)?;
        let writable = self.protection() == Protection::ReadWrite;
        let reopen = || File::options().read(true).write(writable).open(caller.descriptor(fd));
        let ours = caller.is_foreign().then(reopen).transpose().map_err(errno_of)?;
        let fd = ours.as_ref().map_or(fd, File::as_raw_fd);
        let mut options = MmapOptions::new();
        options.offset(self.start).len(self.length as usize);
        let mapping = match self.protection() {
            Protection::Read => options.map_raw_read_only(fd),
            Protection::ReadWrite => options.map_raw(fd),
        };
        mapping.map(Memory::Mapped).map_err(errno_of)
    }
}
