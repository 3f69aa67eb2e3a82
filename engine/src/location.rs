//! Where bytes really are, so that a transfer can tell whether its two sides overlap.
//!
//! Comparing addresses is not enough: one memfd can be mapped twice, and a key's address is not a
//! pointer.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, Ordering};

use bellpull_base::os::Process;

use crate::lock;
use crate::verbs::DmaBuf;
use crate::wire::Key;

/// One byte of memory, under the same name however it is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    space: Space,
    /// An address in this process, or an offset in the file.
    offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Space {
    Process,
    Memfd { inode: u64 },
    DmaBuf { inode: u64 },
}

impl Location {
    pub fn of_address(address: usize) -> Self {
        let entries = lock(&Directory::get().entries);
        match entries.mappings.range(..=address).next_back() {
            Some((&start, &(len, first))) if address - start < len => first.at(address - start),
            _ => Self { space: Space::Process, offset: address as u64 },
        }
    }

    pub fn of_dma_buf(dma_buf: &DmaBuf) -> Self {
        Self { space: Space::DmaBuf { inode: inode(dma_buf.as_fd()) }, offset: 0 }
    }

    /// The first byte of a key, if it is `mapped` at an address or if one of this process's engines
    /// granted it.
    pub fn of_key(key: &Key, mapped: Option<usize>) -> Option<Self> {
        let granted =
            || lock(&Directory::get().entries).grants.get(&(key.owner, key.grant)).copied();
        mapped.map(Self::of_address).or_else(granted)
    }

    /// The byte that lies `offset` further on.
    #[inline]
    pub fn at(self, offset: usize) -> Self {
        Self { offset: self.offset.saturating_add(offset as u64), ..self }
    }

    /// `len` bytes from here. Ranges are comparable if their locations [overlap](Self::overlaps).
    #[inline]
    pub fn range(self, len: usize) -> Range<u64> {
        self.offset..self.at(len).offset
    }

    /// Whether `len` bytes from here and `other_len` from `other` have a byte in common.
    #[inline]
    pub fn overlaps(self, len: usize, other: Self, other_len: usize) -> bool {
        let (ours, theirs) = (self.range(len), other.range(other_len));
        self.space == other.space && ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }
}

/// The file's inode. `fstat` does not fail on an open file. If it did, unrelated files would only
/// seem to overlap.
fn inode(file: BorrowedFd<'_>) -> u64 {
    nix::sys::stat::fstat(file).map_or(0, |status| status.st_ino)
}

/// Keeps a grant or a mapping in the process's directory, until it is dropped.
#[derive(Debug)]
pub(crate) struct Listing {
    process: Process,
    subject: Subject,
}

#[derive(Debug)]
enum Subject {
    Grant((u64, u64)),
    Mapping(usize),
}

impl Listing {
    pub fn grant(key: &Key, first: Location) -> Self {
        let name = (key.owner, key.grant);
        lock(&Directory::get().entries).grants.insert(name, first);
        Self { process: Process::current(), subject: Subject::Grant(name) }
    }

    /// Lists `addresses`, which map `memfd` from `offset` on. Drop the listing before they are
    /// unmapped.
    pub fn mapping(addresses: Range<usize>, memfd: BorrowedFd<'_>, offset: usize) -> Self {
        let first = Location { space: Space::Memfd { inode: inode(memfd) }, offset: offset as u64 };
        lock(&Directory::get().entries).mappings.insert(addresses.start, (addresses.len(), first));
        Self { process: Process::current(), subject: Subject::Mapping(addresses.start) }
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        if self.process.is_current() {
            let mut entries = lock(&Directory::get().entries);
            match &self.subject {
                Subject::Grant(name) => _ = entries.grants.remove(name),
                Subject::Mapping(start) => _ = entries.mappings.remove(start),
            }
        }
    }
}

/// The locations of grants and mappings. There is one directory for the whole process, since two
/// engines can share a region.
struct Directory {
    process: Process,
    entries: Mutex<Entries>,
}

#[derive(Default)]
struct Entries {
    /// The first byte of each grant, by owner and grant.
    grants: HashMap<(u64, u64), Location>,
    /// The length and the first byte of each mapping of a memfd, by address.
    mappings: BTreeMap<usize, (usize, Location)>,
}

impl Directory {
    /// This process's directory. A forked child starts its own, since its parent's addresses mean
    /// nothing to it, and another thread may have held the lock at the fork.
    fn get() -> &'static Self {
        static TABLE: AtomicPtr<Directory> = AtomicPtr::new(std::ptr::null_mut());
        loop {
            let seen = TABLE.load(Ordering::Acquire);
            // SAFETY: it is null or a leaked box, which is only ever shared.
            if let Some(table) = unsafe { seen.as_ref() }.filter(|it| it.process.is_current()) {
                return table;
            }
            let fresh = Box::new(Self { process: Process::current(), entries: Mutex::default() });
            let fresh = Box::into_raw(fresh);
            if TABLE.compare_exchange(seen, fresh, Ordering::Release, Ordering::Relaxed).is_err() {
                // SAFETY: another thread stored its directory first, so this box was never shared.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}
