//! The process's memory as a kernel sees it: addresses that may be bad.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::OnceLock;

use bellpull_providers::racy::{self, Word};
use bellpull_providers::seam::Protection;
use memmap2::MmapOptions;
use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// What a system call returns.
pub(crate) type Result<T> = std::result::Result<T, Errno>;

/// Fails with `errno` unless `condition` holds.
pub(crate) fn ensure(condition: bool, errno: Errno) -> Result<()> {
    if condition { Ok(()) } else { Err(errno) }
}

/// The errno of a failed call to the host's kernel.
pub(crate) fn errno_of(error: std::io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EINVAL, Errno::from_raw)
}

pub(crate) fn page_size() -> u64 {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as u64)
}

/// Stands for the promise of whoever called `Kernel::ioctl`: that the addresses in the command
/// are ours to use, for as long as the command or the object that it creates needs them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Caller(());

impl Caller {
    /// # Safety
    ///
    /// The result must be used only for addresses that one call of `Kernel::ioctl` was given, and
    /// each [`Span`] only for as long as that call's contract keeps its memory mapped.
    pub(crate) unsafe fn vouches() -> Self {
        Self(())
    }

    /// A buffer that is read or written during the command. A bad one gives `EFAULT`.
    pub(crate) fn buffer(self, address: u64, len: usize, protection: Protection) -> Result<Span> {
        if len > 0 {
            let pages = pages_of(address, len as u64).ok_or(Errno::EFAULT)?;
            ensure(accessible(pages, protection), Errno::EFAULT)?;
        }
        Ok(Span { address, len, protection })
    }

    /// Memory that the device keeps, as `ib_umem_get` takes it.
    pub(crate) fn pin(self, address: u64, len: u64, protection: Protection) -> Result<Span> {
        let pages = pages_of(address, len).filter(|pages| !pages.is_empty());
        ensure(accessible(pages.ok_or(Errno::EINVAL)?, protection), Errno::EFAULT)?;
        Ok(Span { address, len: len as usize, protection })
    }
}

/// Bytes of the process that were found mapped. Accesses beyond them are cut short.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    address: u64,
    len: usize,
    protection: Protection,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { address: 0, len: 0, protection: Protection::Read };

    pub(crate) fn len(self) -> usize {
        self.len
    }

    pub(crate) fn as_ptr(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address as usize)
    }

    /// The part that starts at `offset` and is at most `len` long.
    pub(crate) fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self { address: self.address + offset as u64, len: len.min(self.len - offset), ..self }
    }

    pub(crate) fn read(self, offset: usize, to: &mut [u8]) {
        let from = self.part(offset, to.len());
        if from.len > 0 {
            // SAFETY: the span was readable when it was made, and its `Caller` keeps it so.
            unsafe { racy::read(from.as_ptr(), &mut to[..from.len]) }
        }
    }

    pub(crate) fn get<T: FromBytes + IntoBytes>(self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    pub(crate) fn write(self, offset: usize, from: &(impl IntoBytes + Immutable + ?Sized)) {
        let from = from.as_bytes();
        let to = self.part(offset, from.len());
        if to.len > 0 && self.protection == Protection::ReadWrite {
            // SAFETY: the span was writable when it was made, and its `Caller` keeps it so and
            // keeps references away from it.
            unsafe { racy::write(to.as_ptr(), &from[..to.len]) }
        }
    }

    fn word(self, offset: usize) -> Option<*mut u32> {
        let word = self.part(offset, size_of::<u32>());
        Some(word.as_ptr().cast::<u32>())
            .filter(|it| word.len == size_of::<u32>() && it.is_aligned())
    }

    /// Loads an aligned word whole, and before any later read.
    pub(crate) fn load(self, offset: usize) -> u32 {
        // SAFETY: as for `read`, and the word is aligned.
        self.word(offset).map_or(0, |word| unsafe { u32::load(word) })
    }

    /// Stores an aligned word whole, and after every earlier write.
    pub(crate) fn store(self, offset: usize, value: u32) {
        if let Some(word) = self.word(offset).filter(|_| self.protection == Protection::ReadWrite) {
            // SAFETY: as for `write`, and the word is aligned.
            unsafe { u32::store(word, value) }
        }
    }
}

/// The whole pages that hold some bytes, unless they would pass the end of the address space.
fn pages_of(address: u64, len: u64) -> Option<Range<u64>> {
    let page = page_size();
    Some(address / page * page..address.checked_add(len)?.checked_next_multiple_of(page)?)
}

/// Whether `get_user_pages` would succeed.
fn accessible(pages: Range<u64>, protection: Protection) -> bool {
    if populating_tells() { populate(pages, protection) } else { listed(pages, protection) }
}

/// Faults pages in, as pinning does. Linux has offered this since 5.14.
fn populate(pages: Range<u64>, protection: Protection) -> bool {
    let advice = match protection {
        Protection::Read => libc::MADV_POPULATE_READ,
        Protection::ReadWrite => libc::MADV_POPULATE_WRITE,
    };
    let len = (pages.end - pages.start) as usize;
    // SAFETY: populating changes no byte and no mapping, and fails cleanly on any address.
    unsafe { libc::madvise(pages.start as *mut c_void, len, advice) == 0 }
}

/// Older kernels refuse every request to populate, and emulators grant every one.
fn populating_tells() -> bool {
    static TELLS: OnceLock<bool> = OnceLock::new();
    *TELLS.get_or_init(|| {
        let page = MmapOptions::new().len(1).map_anon().and_then(|page| page.make_read_only());
        page.is_ok_and(|page| {
            let start = page.as_ptr() as u64;
            let allows = |protection| populate(start..start + page_size(), protection);
            allows(Protection::Read) && !allows(Protection::ReadWrite)
        })
    })
}

/// Looks the pages up in the process's list of mappings, which is in ascending order.
fn listed(pages: Range<u64>, protection: Protection) -> bool {
    let rights = if protection == Protection::Read { "r" } else { "rw" };
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let mappings = maps.lines().filter_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        rest.starts_with(rights).then_some(hex(start)?..hex(end)?)
    });
    let reach = |at, mapping: Range<u64>| if mapping.contains(&at) { mapping.end } else { at };
    mappings.fold(pages.start, reach) >= pages.end
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_probes_see_rights_and_holes() {
        let page = page_size();
        let anonymous = || MmapOptions::new().len(page as usize).map_anon().unwrap();
        let (writable, readable) = (anonymous(), anonymous().make_read_only().unwrap());
        let at = |start: *const u8| start as u64..start as u64 + page;
        for probe in [accessible, listed] {
            assert!(probe(at(writable.as_ptr()), Protection::ReadWrite));
            assert!(probe(at(readable.as_ptr()), Protection::Read));
            assert!(!probe(at(readable.as_ptr()), Protection::ReadWrite));
            assert!(!probe(0..page, Protection::Read));
        }
    }
}
