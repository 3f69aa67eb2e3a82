//! Mapped pages that a device reads or writes.

use std::mem::ManuallyDrop;

use bellpull_base::os::{Process, page_size};
use bellpull_base::{ErrorExt, error, log};
use memmap2::{Advice, MmapOptions, MmapRaw};

use crate::Result;

/// A mapping that is reached only by pointer, and that a forked child neither inherits nor unmaps.
///
/// Before Linux 5.12 a fork could leave the child with the pinned pages and the parent with
/// copies, so that the parent's DMA went astray.
#[derive(Debug)]
pub(crate) struct Pages {
    map: ManuallyDrop<MmapRaw>,
    process: Process,
}

impl Pages {
    /// Zeroed memory, given pages as it is touched or pinned.
    pub fn zeroed(len: usize) -> Result<Self> {
        Self::anonymous(MmapOptions::new().len(len), len)
    }

    /// Zeroed memory for a ring. The kernel pins rings without write intent, which for an
    /// untouched page would pin the shared zero page, so every page is faulted in here.
    pub fn ring(len: usize) -> Result<Self> {
        let pages = Self::zeroed(len)?;
        for offset in (0..len).step_by(page_size()) {
            // SAFETY: within a fresh writable mapping that nothing else knows of.
            unsafe { pages.as_ptr().add(offset).write_volatile(0) };
        }
        Ok(pages)
    }

    /// Zeroed memory from the system's pool of huge pages of the default size.
    pub fn huge(len: usize) -> Result<Self> {
        let size = proc_field_bytes("/proc/meminfo", "Hugepagesize:")
            .ok_or_else(|| error!(Unsupported, "this kernel has no huge pages"))?;
        let count = len.div_ceil(size);
        let rounded = count.saturating_mul(size);
        Self::anonymous(MmapOptions::new().len(rounded).huge(None), len).map_err(|error| {
            error.remedy(format_args!(
                "it takes {count} free huge pages of {size} bytes: raise vm.nr_hugepages"
            ))
        })
    }

    fn anonymous(options: &MmapOptions, len: usize) -> Result<Self> {
        let map = options
            .map_anon()
            .map_err(|e| bellpull_base::limits::cannot_map(format_args!("map {len} bytes"), e))?;
        Ok(Self::adopt(map.into()))
    }

    /// Takes over a mapping of a device.
    pub fn adopt(map: MmapRaw) -> Self {
        if let Err(cause) = map.advise(Advice::DontFork) {
            log!(DEBUG, %cause, "a forked child will inherit a DMA mapping");
        }
        Self { map: ManuallyDrop::new(map), process: Process::current() }
    }

    #[inline(always)]
    pub fn as_ptr(&self) -> *mut u8 {
        self.map.as_mut_ptr()
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // In a forked child these addresses are free, and may have been given to someone else.
        if self.process.is_current() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.map) };
        }
    }
}

/// Reads a line such as `VmPin:  128 kB` from a file in /proc.
pub(crate) fn proc_field_bytes(path: &str, label: &str) -> Option<usize> {
    let text = std::fs::read_to_string(path).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    value.trim().strip_suffix("kB")?.trim().parse::<usize>().ok()?.checked_mul(1024)
}
