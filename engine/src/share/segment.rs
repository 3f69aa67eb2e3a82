//! Sealed memory files, and mappings of them.

use std::fs::File;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::Arc;

use bellpull_providers::error;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};
use nix::unistd::{SysconfVar, sysconf};

use crate::verbs::Region;
use crate::{Error, Result};

/// A memfd whose size nobody can change, so that no access within it can raise SIGBUS.
#[derive(Debug)]
pub(crate) struct Segment {
    file: File,
    len: usize,
    page: usize,
}

/// Where a region lies in a segment.
#[derive(Clone, Debug)]
pub(crate) struct Backing {
    pub segment: Arc<Segment>,
    pub offset: usize,
    /// Whether the range will be handed out again when its region is dropped.
    pub pooled: bool,
}

const FIXED_SIZE: SealFlag = SealFlag::F_SEAL_SHRINK.union(SealFlag::F_SEAL_GROW);

impl Segment {
    /// Makes a zeroed segment of at least `len` bytes.
    pub fn create(len: usize, huge_pages: bool) -> Result<Self> {
        let create = || {
            let huge = if huge_pages { MFdFlags::MFD_HUGETLB } else { MFdFlags::empty() };
            let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING | huge;
            let file = File::from(memfd_create(c"bellpull", flags)?);
            let size = (len as u64).checked_next_multiple_of(file.metadata()?.blksize());
            let size = size.and_then(|size| i64::try_from(size).ok()).ok_or(nix::Error::ENOMEM)?;
            file.set_len(size as u64)?;
            if huge_pages {
                // A huge page that is missing at its first touch would be a SIGBUS.
                fallocate(&file, FallocateFlags::empty(), 0, size)?;
            }
            fcntl(&file, FcntlArg::F_ADD_SEALS(FIXED_SIZE | SealFlag::F_SEAL_SEAL))?;
            std::io::Result::Ok(file)
        };
        let file = create().map_err(|cause| {
            let error = Error::os(format_args!("make {len} bytes of shared memory"), cause);
            match huge_pages {
                true => {
                    error.with_kind(crate::ErrorKind::Exhausted).remedy("raise vm.nr_hugepages")
                }
                false => error,
            }
        })?;
        Self::adopt(file.into())
    }

    /// Takes a descriptor from another process, if it is a segment.
    pub fn adopt(fd: OwnedFd) -> Result<Self> {
        let file = File::from(fd);
        let Ok(seals) = fcntl(&file, FcntlArg::F_GET_SEALS) else {
            return Err(error!(InvalidInput, "the descriptor is not a memfd"));
        };
        if !SealFlag::from_bits_truncate(seals).contains(FIXED_SIZE) {
            return Err(error!(PermissionDenied, "the memfd is not sealed against resizing"));
        }
        let metadata = file.metadata().map_err(|cause| Error::os("size a memfd", cause))?;
        let base_page = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(1) as usize;
        let page = base_page.max(metadata.blksize() as usize);
        Ok(Self { file, len: metadata.len() as usize, page })
    }

    /// A region in a new segment of its own.
    pub fn allocate(len: usize, huge_pages: bool) -> Result<(Region, Backing)> {
        let segment = Arc::new(Self::create(len, huge_pages)?);
        let mapping = segment.map(0, len)?;
        // SAFETY: the mapping covers these bytes until it is dropped, and lends no references.
        let region = unsafe { Region::guarded(mapping.start(), len, Box::new(mapping)) };
        Ok((region, Backing { segment, offset: 0, pooled: false }))
    }

    /// Maps the pages that hold `len` bytes at `offset`.
    pub fn map(&self, offset: usize, len: usize) -> Result<Mapping> {
        let skip = offset % self.page;
        let within = offset.checked_add(len).is_some_and(|end| end <= self.len);
        let Some(size) =
            within.then(|| (skip + len).next_multiple_of(self.page)).and_then(NonZeroUsize::new)
        else {
            let size = self.len;
            return Err(error!(
                OutOfBounds,
                "{len} bytes at {offset} are outside a memfd of {size}"
            ));
        };
        let first_page = (offset - skip) as i64;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base = unsafe {
            mmap(None, size, READ_WRITE, MapFlags::MAP_SHARED, &self.file, first_page)
        }
        .map_err(|cause| Error::os(format_args!("map {len} bytes of shared memory"), cause))?;
        // A forked child would go on writing after its parent had acknowledged a revocation.
        // SAFETY: the advice changes nothing in this process.
        unsafe { madvise(base, size.get(), MmapAdvise::MADV_DONTFORK) }.ok();
        let base = base.expose_provenance();
        Ok(Mapping { base, size, skip, process: std::process::id() })
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Whole pages of a segment, reached only by pointer.
#[derive(Debug)]
pub(crate) struct Mapping {
    base: NonZeroUsize,
    size: NonZeroUsize,
    /// The bytes before those that were asked for.
    skip: usize,
    process: u32,
}

impl Mapping {
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.base.get() + self.skip)
    }

    /// Puts private blank pages in its place. When this returns, no thread can reach the segment
    /// through it, and one that is in mid-copy finishes harmlessly.
    pub fn blank(&self) -> Result<()> {
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED | MapFlags::MAP_NORESERVE;
        // SAFETY: these pages are this mapping's own, and their bytes may change at any moment.
        unsafe { mmap_anonymous(Some(self.base), self.size, READ_WRITE, flags) }
            .map(drop)
            .map_err(|cause| Error::os("replace a mapping", cause))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child these addresses are free, and may have been given to someone else.
        if self.process == std::process::id() {
            // SAFETY: whoever uses the pages holds this.
            unsafe { munmap(NonNull::with_exposed_provenance(self.base), self.size.get()) }.ok();
        }
    }
}
