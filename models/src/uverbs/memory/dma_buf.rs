//! What may stand for a dma-buf: `dma_buf_get`, and `core/umem_dmabuf.c`.
//!
//! Linux takes only a true dma-buf, whose size never changes. A model also takes a memfd, so that
//! tests need no exporter. That can shrink, and a mapping of it would then raise SIGBUS, so it is
//! reached by `pread` and `pwrite`.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;

use bellpull_providers::seam::Protection;
use memmap2::MmapOptions;
use nix::errno::Errno::{EBADF, EINVAL};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use crate::nic::Memory;
use crate::user::{Caller, Result, decline, errno_of, refuse, require};

/// From `linux/magic.h`.
const DMA_BUF_MAGIC: u64 = 0x444d_4142;

/// Attaches the device to `range` of the caller's descriptor `fd`.
pub(super) fn attach(
    caller: Caller,
    fd: i32,
    range: Range<u64>,
    protection: Protection,
) -> Result<Memory> {
    let path = caller.descriptor(fd);
    // With -1, libraries ask whether the device takes dma-bufs at all.
    let tell = if fd == -1 { decline } else { refuse };
    let metadata =
        fs::metadata(&path).map_err(|_| tell(EBADF, format!("descriptor {fd} is not open")))?;
    let (size, name) = (metadata.len(), fs::read_link(&path));
    let file_system = statfs(&path).map_err(|errno| errno_of(errno.into()))?.filesystem_type();
    let is_memfd = file_system == TMPFS_MAGIC
        && name.is_ok_and(|name| name.as_os_str().as_bytes().starts_with(b"/memfd:"));
    if !is_memfd && file_system.0 as u64 != DMA_BUF_MAGIC {
        crate::log!(WARN, "only a dma-buf, or on a model a memfd, can be registered as a dma-buf");
        return Err(EINVAL);
    }
    require(
        !range.is_empty() && range.end <= size,
        EINVAL,
        "the range is empty, or beyond the dma-buf",
    )?;

    let writable = protection == Protection::ReadWrite;
    let reopen = || File::options().read(true).write(writable).open(&path).map_err(errno_of);
    if is_memfd {
        return Ok(Memory::Memfd { file: reopen()?.into(), range });
    }
    let ours = caller.is_foreign().then(reopen).transpose()?;
    let fd = ours.as_ref().map_or(fd, File::as_raw_fd);
    let mut options = MmapOptions::new();
    options.offset(range.start).len((range.end - range.start) as usize);
    let mapping = if writable { options.map_raw(fd) } else { options.map_raw_read_only(fd) };
    mapping.map(Memory::Mapped).map_err(errno_of)
}
