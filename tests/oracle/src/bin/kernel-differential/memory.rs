//! The memory that commands give to both devices. Nothing is posted, so all rings can share it.

use std::mem::ManuallyDrop;

use anyhow::Result;
use memmap2::MmapOptions;
use nix::errno::Errno;
use nix::libc::{PROT_NONE, PROT_READ, mprotect};

use crate::fields::{Name, Names};

/// The guest is x86-64.
pub const PAGE: i64 = 4096;

/// How many pages lie between [`Name::Rings`] and [`Name::End`].
pub const RING_PAGES: i64 = 256;

/// Maps it for as long as the process lives, and returns its addresses.
pub fn map() -> Result<Names> {
    let end = 1 + RING_PAGES;
    let (read_only, last) = (end + 1, end + 32);
    let len = (last + 1) * PAGE;
    let memory = ManuallyDrop::new(MmapOptions::new().len(len as usize).map_anon()?);
    let start = memory.as_ptr().expose_provenance() as i64;
    // A page with no rights follows each part, so that a ring that is too long is refused.
    for (pages, rights) in [(end..last + 1, PROT_NONE), (read_only..last, PROT_READ)] {
        let (address, len) = (start + pages.start * PAGE, (pages.end - pages.start) * PAGE);
        // SAFETY: the pages are of our own mapping, which nothing here reads or writes.
        Errno::result(unsafe { mprotect(address as _, len as usize, rights) })?;
    }
    let pages =
        [(Name::Record, 0), (Name::Rings, 1), (Name::End, end), (Name::ReadOnly, read_only)];
    Ok(pages.into_iter().map(|(name, page)| (name, (start + page * PAGE) as u128)).collect())
}
