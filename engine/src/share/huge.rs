//! Huge pages for segments.
//!
//! They are transparent huge pages, and not those of hugetlbfs. Whoever has a memfd can punch a
//! hole in it, which no seal forbids while it stays writable. On hugetlbfs that gives up the page's
//! reservation, and the next touch is a SIGBUS if the system has no other. Here it is a small page.

use std::fs;
use std::sync::LazyLock;

use bellpull_base::os::page_size;
use bellpull_base::{ErrorExt, error};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::libc;
use nix::unistd::{SysconfVar, sysconf};

use super::Segment;
use crate::{Error, ErrorKind, Result};

/// From `asm-generic/mman-common.h`. `libc` has it only for glibc.
const MADV_COLLAPSE: libc::c_int = 25;
/// A collapse gives up on a page that the kernel is using for a moment.
const ATTEMPTS: usize = 8;

/// The size of a huge page, if the kernel has them.
pub(super) fn size() -> Option<usize> {
    static SIZE: LazyLock<Option<usize>> = LazyLock::new(|| {
        let text = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").ok()?;
        text.trim().parse().ok().filter(|size: &usize| size.is_power_of_two())
    });
    *SIZE
}

/// The size of a huge page, if `len` bytes of them are conceivable.
pub(super) fn size_for(len: usize) -> Result<usize> {
    let pages = sysconf(SysconfVar::_PHYS_PAGES).ok().flatten();
    if pages.is_some_and(|pages| len / page_size() >= pages as usize) {
        return Err(error!(Exhausted, "{len} bytes of huge pages are more than the host's memory"));
    }
    size().ok_or_else(|| error!(Unsupported, "this kernel has no transparent huge pages"))
}

/// Gives huge pages to the first `len` bytes of a new segment.
pub(super) fn fill(segment: &Segment, len: usize) -> Result<()> {
    let (mapping, size) = (segment.map(0, len)?, size_for(len)?);
    let collapse = |offset: usize| {
        // The kernel collapses no range that is wholly empty.
        fallocate(segment, FallocateFlags::empty(), offset as i64, 1)?;
        let page = mapping.start().wrapping_add(offset).cast();
        // SAFETY: the range is within the mapping, and the advice leaves its contents as they are.
        Errno::result(unsafe { libc::madvise(page, size, MADV_COLLAPSE) }).map(drop)
    };
    let persist = |offset| {
        let mut results = (0..ATTEMPTS).map(|_| collapse(offset));
        results.find(|result| !matches!(result, Err(Errno::EAGAIN | Errno::EINTR)))
    };
    let filled =
        (0..len).step_by(size).try_for_each(|offset| persist(offset).unwrap_or(Err(Errno::EAGAIN)));
    filled.map_err(|cause| {
        let error = Error::os(format_args!("get {len} bytes of huge pages"), cause);
        match cause {
            Errno::EINVAL => error.with_kind(ErrorKind::Unsupported).remedy(
                "shared huge pages need Linux 6.1, and a transparent_hugepage/shmem_enabled \
                 other than deny",
            ),
            _ => error.with_kind(ErrorKind::Exhausted).remedy("free some memory, or do without"),
        }
    })
}
