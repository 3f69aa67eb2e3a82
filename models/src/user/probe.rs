//! Whether `get_user_pages` would succeed.

use std::ffi::c_void;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use bellpull_providers::seam::Protection;
use memmap2::MmapOptions;

use super::page_size;

/// Probes this process.
pub(super) fn accessible(pages: Range<u64>, protection: Protection) -> bool {
    if populating_tells() { populate(pages, protection) } else { listed_here(pages, protection) }
}

fn listed_here(pages: Range<u64>, protection: Protection) -> bool {
    listed(&read_maps("/proc/self/maps".as_ref()), pages, protection)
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
    fn both_probes_see_rights_and_holes() {
        let page = page_size();
        let anonymous = || MmapOptions::new().len(page as usize).map_anon().unwrap();
        let (writable, readable) = (anonymous(), anonymous().make_read_only().unwrap());
        let at = |start: *const u8| start as u64..start as u64 + page;
        for probe in [accessible, listed_here] {
            assert!(probe(at(writable.as_ptr()), Protection::ReadWrite));
            assert!(probe(at(readable.as_ptr()), Protection::Read));
            assert!(!probe(at(readable.as_ptr()), Protection::ReadWrite));
            assert!(!probe(0..page, Protection::Read));
        }
    }
}
