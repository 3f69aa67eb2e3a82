//! Mappings of segments.

use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use super::huge;
use crate::{Error, Result};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Whole pages of a segment, reached only by pointer.
#[derive(Debug)]
pub(crate) struct Mapping {
    /// The addresses that it owns, of which its pages take all but the slack for alignment.
    base: NonZeroUsize,
    size: NonZeroUsize,
    /// The bytes before those that were asked for.
    skip: usize,
    process: u32,
}

impl Mapping {
    /// Maps `size` bytes of whole pages from `first_page` on, and starts `skip` bytes into them.
    pub(super) fn new(
        file: BorrowedFd<'_>,
        first_page: usize,
        size: NonZeroUsize,
        skip: usize,
    ) -> nix::Result<Self> {
        // A huge page takes one TLB entry only at an address that is aligned as its offset is.
        let alignment = huge::size().filter(|&huge| size.get() >= huge).unwrap_or(1);
        let room = size.saturating_add(alignment - 1);
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let base =
            unsafe { mmap_anonymous(None, room, ProtFlags::PROT_NONE, MapFlags::MAP_PRIVATE) }?;
        let start = base.expose_provenance();
        let slack = first_page.wrapping_sub(start.get()) % alignment;
        let mapping =
            Self { base: start, size: room, skip: slack + skip, process: std::process::id() };

        let (at, flags) = (start.saturating_add(slack), MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
        // SAFETY: this replaces part of the room that was just reserved, and nothing else.
        unsafe { mmap(Some(at), size, READ_WRITE, flags, file, first_page as i64) }?;
        // A forked child would go on writing after its parent had acknowledged a revocation.
        // SAFETY: the advice changes nothing in this process.
        unsafe { madvise(base, room.get(), MmapAdvise::MADV_DONTFORK) }?;
        Ok(mapping)
    }

    #[inline(always)]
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
