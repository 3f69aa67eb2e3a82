//! Sealed memory files.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use bellpull_base::os::page_size;
use bellpull_base::{ErrorExt, error, limits};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use super::{Mapping, Stragglers, huge};
use crate::verbs::Region;
use crate::{Error, Result};

/// A memfd within which no access can raise SIGBUS: nobody can change its size, and a hole that
/// somebody punches in it is filled with zeroes at the next touch.
#[derive(Debug)]
pub(crate) struct Segment {
    file: File,
    pub len: usize,
    /// Identifies the memfd, in every process that has it.
    pub inode: u64,
}

/// Where a region lies in a segment.
#[derive(Clone, Debug)]
pub(crate) struct Backing {
    pub segment: Arc<Segment>,
    pub offset: usize,
    /// Present if the range will be handed out again when its region is dropped.
    pub pooled: Option<Arc<Stragglers>>,
}

/// More than any address space holds, and so far below `i64::MAX` that sums of sizes fit in that.
const MAX_SIZE: usize = 1 << 60;

const FIXED_SIZE: SealFlag = SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW);

impl Segment {
    /// Makes a zeroed segment of at least `len` bytes.
    pub fn create(len: usize, huge_pages: bool) -> Result<Self> {
        Self::create_with_spare(Self::round_up(len, huge_pages)?, huge_pages, 0)
    }

    /// The size of the whole pages that hold `len` bytes.
    pub fn round_up(len: usize, huge_pages: bool) -> Result<usize> {
        let page = if huge_pages { huge::size_for(len)? } else { page_size() };
        let size = len.checked_next_multiple_of(page).filter(|&size| size <= MAX_SIZE);
        size.ok_or_else(|| error!(Exhausted, "{len} bytes of shared memory are too many to map"))
    }

    /// Makes a zeroed segment of `size` bytes from [`round_up`](Self::round_up), and then at least
    /// `spare` more, which are never given huge pages.
    pub fn create_with_spare(size: usize, huge_pages: bool, spare: usize) -> Result<Self> {
        let total = Self::check_size(size, spare)?;
        let create = || {
            let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
            let file = File::from(memfd_create(c"bellpull", flags)?);
            file.set_len(total)?;
            fcntl(&file, FcntlArg::F_ADD_SEALS(FIXED_SIZE | SealFlag::F_SEAL_SEAL))?;
            std::io::Result::Ok(file)
        };
        let file = create().map_err(|cause| {
            Error::os(format_args!("make {size} bytes of shared memory"), cause)
        })?;
        let segment = Self::adopt(file.into())?;
        if huge_pages {
            huge::fill(&segment, size)?;
        }
        Ok(segment)
    }

    /// The length of such a segment's memfd, if this process may make a file that long.
    pub fn check_size(size: usize, spare: usize) -> Result<u64> {
        let total = (size + spare.next_multiple_of(page_size())) as u64;
        limits::check_file_size(format_args!("make {size} bytes of shared memory"), total)?;
        Ok(total)
    }

    /// Takes a descriptor from another process, if it is a segment.
    pub fn adopt(fd: OwnedFd) -> Result<Self> {
        let file = File::from(fd);
        let Ok(seals) = fcntl(&file, FcntlArg::F_GET_SEALS) else {
            return Err(error!(InvalidInput, "the descriptor is not a memfd"));
        };
        if !fstatfs(&file).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC) {
            return Err(error!(
                InvalidInput,
                "the memfd is on hugetlbfs, where a hole is a SIGBUS"
            ));
        }
        if !SealFlag::from_bits_truncate(seals).contains(FIXED_SIZE) {
            return Err(error!(PermissionDenied, "the memfd is not sealed against resizing"));
        }
        let metadata = file.metadata().map_err(|cause| Error::os("size a memfd", cause))?;
        Ok(Self { file, len: metadata.len() as usize, inode: metadata.ino() })
    }

    /// A region in a new segment of its own.
    pub fn allocate(len: usize, huge_pages: bool) -> Result<(Region, Backing)> {
        let segment = Arc::new(Self::create(len, huge_pages)?);
        let mapping = segment.map(0, segment.len)?;
        // SAFETY: the mapping covers these bytes until it is dropped, and lends no references.
        let region = unsafe { Region::from_raw_parts(mapping.start(), len, mapping) };
        Ok((region, Backing { segment, offset: 0, pooled: None }))
    }

    /// Maps the pages that hold `len` bytes at `offset`.
    pub fn map(&self, offset: usize, len: usize) -> Result<Mapping> {
        let skip = offset % page_size();
        let within = offset.checked_add(len).is_some_and(|end| end <= self.len);
        let size = within.then(|| (skip + len).next_multiple_of(page_size()));
        let Some(size) = size.and_then(NonZeroUsize::new) else {
            let size = self.len;
            return Err(error!(
                OutOfBounds,
                "{len} bytes at {offset} are outside a memfd of {size}"
            ));
        };
        Mapping::new(self.as_fd(), offset - skip, size, skip).map_err(|cause| {
            limits::cannot_map(format_args!("map {len} bytes of shared memory"), cause)
        })
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
