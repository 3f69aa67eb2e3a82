//! Mappings of segments.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

use bellpull_base::ErrorExt;
use bellpull_base::os::Process;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{
    MRemapFlags, MapFlags, MmapAdvise, ProtFlags, madvise, mmap, mmap_anonymous, mremap, munmap,
};

use super::huge;
use crate::location::Listing;
use crate::{Error, Result};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// Whole pages of a segment, reached only by pointer.
#[derive(Debug)]
pub(crate) struct Mapping {
    /// The start of the reserved addresses. They hold the segment's pages, and any padding for
    /// alignment.
    base: NonZeroUsize,
    size: NonZeroUsize,
    /// The distance from `base` to the first byte that was asked for.
    skip: usize,
    process: Process,
    listing: Option<Listing>,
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
        let mut mapping = Self {
            base: start,
            size: room,
            skip: slack + skip,
            process: Process::current(),
            listing: None,
        };

        let (at, flags) = (start.saturating_add(slack), MapFlags::MAP_SHARED | MapFlags::MAP_FIXED);
        // SAFETY: this replaces part of the room that was just reserved, and nothing else.
        unsafe { mmap(Some(at), size, READ_WRITE, flags, file, first_page as i64) }?;
        // A forked child would go on writing after its parent had acknowledged a revocation.
        // SAFETY: the advice changes nothing in this process.
        unsafe { madvise(base, room.get(), MmapAdvise::MADV_DONTFORK) }?;
        mapping.listing = Some(Listing::mapping(at.get()..at.get() + size.get(), file, first_page));
        Ok(mapping)
    }

    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.base.get() + self.skip)
    }

    /// Puts private blank pages in its place. When this returns, no thread can reach the segment
    /// through it, and one that is in mid-copy finishes harmlessly.
    ///
    /// Anonymous pages need no descriptor, but `vm.overcommit_memory=2` and `RLIMIT_DATA` charge
    /// for all of them at once. A memfd is charged only for those that are touched. If neither can
    /// be had, the mapping is left as it was.
    pub fn blank(&self) -> Result<()> {
        self.cover_with_anonymous_pages()
            .or_else(|_| self.cover_with_memfd())
            .map_err(|cause| Error::os("replace a mapping", cause))
    }

    /// The pages are made elsewhere and then moved. Before Linux 6.12, `MAP_FIXED` unmaps the old
    /// pages before it charges for the new, so a refusal would leave a hole under a running copy.
    fn cover_with_anonymous_pages(&self) -> nix::Result<()> {
        let (len, base) = (self.size.get(), NonNull::with_exposed_provenance(self.base));
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel picks the address, so no existing mapping is replaced.
        let blank = unsafe { mmap_anonymous(None, self.size, READ_WRITE, flags) }?;
        let flags = MRemapFlags::MREMAP_MAYMOVE | MRemapFlags::MREMAP_FIXED;
        // SAFETY: the pages at `base` are this mapping's own, and their bytes may change at any
        // moment.
        unsafe { mremap(blank, len, len, flags, Some(base)) }.map(drop).inspect_err(|_| {
            // SAFETY: the blank pages were not moved, and nothing else knows their address.
            unsafe { munmap(blank, len) }.ok();
        })
    }

    fn cover_with_memfd(&self) -> io::Result<()> {
        bellpull_base::limits::check_file_size("make blank pages", self.size.get() as u64)?;
        let file = File::from(memfd_create(c"bellpull-revoked", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(self.size.get() as u64)?;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        // SAFETY: these pages are this mapping's own, and their bytes may change at any moment.
        unsafe { mmap(Some(self.base), self.size, READ_WRITE, flags, &file, 0) }?;
        Ok(())
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // The listing goes before the pages, since the next mapping may get these addresses.
        self.listing = None;
        // In a forked child these addresses are free, and may have been given to someone else.
        if self.process.is_current() {
            // SAFETY: every user of the pages keeps this mapping alive, so none is left.
            unsafe { munmap(NonNull::with_exposed_provenance(self.base), self.size.get()) }.ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::libc;

    use super::super::Segment;
    use crate::verbs::Region;

    const LEN: usize = 256 << 20;

    /// `RLIMIT_DATA` refuses private pages as `vm.overcommit_memory=2` does, for one process alone.
    #[test]
    #[cfg_attr(asan, ignore = "the sanitizer's shadow memory is above any such limit")]
    fn blanking_detaches_the_segment_even_if_private_pages_are_refused() {
        const LIMITED: &str = "BELLPULL_TEST_LIMITED";
        if std::env::var_os(LIMITED).is_some() {
            let limit = libc::rlimit { rlim_cur: LEN as u64 / 2, rlim_max: LEN as u64 / 2 };
            // SAFETY: the pointer is to a limit, and this test has its process to itself.
            assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_DATA, &limit) }, 0);
        }
        let segment = Segment::create(LEN, false).unwrap();
        let mappings = [(); 2].map(|()| segment.map(0, LEN).unwrap());
        // SAFETY: the mappings outlive the regions, and lend no references.
        let [owner, peer] =
            [0, 1].map(|it| unsafe { Region::from_raw_parts(mappings[it].start(), LEN, ()) });
        let [owner, peer] = [&owner, &peer].map(|region| region.word(LEN - 8).unwrap());
        peer.store(1);
        mappings[1].blank().unwrap();
        assert_eq!(peer.fetch_add(2), 0);
        assert_eq!((owner.load(), peer.load()), (1, 2));

        if std::env::var_os(LIMITED).is_none() {
            let _alone = crate::share::CHILD_PROCESSES.write();
            let mut child = std::process::Command::new(std::env::current_exe().unwrap());
            let output = child.arg("blanking_detaches").env(LIMITED, "1").output().unwrap();
            assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
        }
    }
}
