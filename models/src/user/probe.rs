//! Whether `get_user_pages` would succeed.

use std::ffi::c_void;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use bellpull_providers::seam::Protection;
use memmap2::MmapOptions;
use nix::errno::Errno;

use super::page_size;

/// Probes this process.
pub(super) fn accessible(pages: Range<u64>, protection: Protection) -> bool {
    if populating_tells() { populate(pages, protection) } else { touch(pages, protection) }
}

pub(super) fn read_maps(path: &Path) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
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

/// The same for any kernel, a page at a time: a futex call reads a word, or adds 0 to it.
fn touch(pages: Range<u64>, protection: Protection) -> bool {
    let add_nothing = libc::FUTEX_OP(libc::FUTEX_OP_ADD, 0, libc::FUTEX_OP_CMP_EQ, -1);
    let ours = 0_u32;
    let ours = (&raw const ours).expose_provenance() as u64;
    pages.step_by(page_size() as usize).all(|page| {
        let (operation, first, second, argument) = match protection {
            Protection::Read => (libc::FUTEX_CMP_REQUEUE, page, ours, 0),
            Protection::ReadWrite => (libc::FUTEX_WAKE_OP, ours, page, add_nothing),
        };
        let operation = operation | libc::FUTEX_PRIVATE_FLAG;
        // SAFETY: neither call changes a byte, and both fail cleanly on any address. At worst a
        // thread that waits on the word wakes early, which every user of a futex must allow for.
        let result = unsafe {
            libc::syscall(libc::SYS_futex, first, operation, 0, 0_usize, second, argument)
        };
        matches!(Errno::result(result), Ok(_) | Err(Errno::EAGAIN))
    })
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

/// Looks the pages up in a process's list of mappings, which is in ascending order.
pub(super) fn listed(maps: &str, pages: Range<u64>, protection: Protection) -> bool {
    let rights = if protection == Protection::Read { "r" } else { "rw" };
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
    fn both_probes_see_rights_and_holes_and_change_nothing() {
        let page = page_size();
        let anonymous = || MmapOptions::new().len(page as usize).map_anon().unwrap();
        let (mut writable, readable) = (anonymous(), anonymous().make_read_only().unwrap());
        writable.fill(7);
        let at = |start: *const u8| start as u64..start as u64 + page;
        for probe in [accessible, touch] {
            assert!(probe(at(writable.as_ptr()), Protection::ReadWrite));
            assert!(probe(at(writable.as_ptr()), Protection::Read));
            assert!(probe(at(readable.as_ptr()), Protection::Read));
            assert!(!probe(at(readable.as_ptr()), Protection::ReadWrite));
            assert!(!probe(0..page, Protection::Read));
            assert!(!probe(0..page, Protection::ReadWrite));
        }
        assert!(writable.iter().all(|&byte| byte == 7));
    }

    #[test]
    fn a_list_of_mappings_shows_rights_and_holes() {
        let maps = "10000-20000 rw-p 0\n20000-30000 r--p 0\n40000-50000 rw-s 0 /a b\n";
        assert!(listed(maps, 0x10000..0x20000, Protection::ReadWrite));
        assert!(listed(maps, 0x10000..0x30000, Protection::Read));
        assert!(!listed(maps, 0x10000..0x30000, Protection::ReadWrite));
        assert!(!listed(maps, 0x20000..0x50000, Protection::Read));
    }
}
