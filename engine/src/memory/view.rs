//! Direct access to a same-host peer's memory.

use std::fmt;
use std::sync::atomic::{Ordering, fence};

use bellpull_base::racy::{self, Word};
use bellpull_base::{ErrorExt, error};

use crate::import::Import;
use crate::verbs::Access;
use crate::{RemoteKey, Result, Span};

/// A same-host peer's memory, mapped in this process. It keeps to the key's range and rights,
/// needs no worker, and can be shared between threads.
///
/// Its accesses are not ordered with a worker's operations that are still in flight.
#[derive(Clone, Copy)]
pub struct View<'a>(pub(crate) &'a Import);

impl RemoteKey {
    /// The key's memory, if this process has mapped it. It is `None` for a peer on another host,
    /// and for memory that is not [shared](crate::MemoryOptions::shared).
    #[doc(alias("ucp_rkey_ptr", "shmem_ptr"))]
    pub fn view(&self) -> Option<View<'_>> {
        self.import.attachment.is_ok().then_some(View(&self.import))
    }
}

impl View<'_> {
    /// Fills `to` with the bytes at `offset`.
    #[inline(always)]
    pub fn read(self, offset: usize, to: &mut [u8]) -> Result<()> {
        if !self.0.direct_reads.admits(offset, to.len()) {
            self.0.check(Access::READ, offset, to.len())?;
        }
        // SAFETY: the range is within the key, all of which a view's import keeps mapped.
        unsafe { racy::read(self.at(offset), to) };
        self.confirm()
    }

    /// Copies `from` to `offset`.
    #[inline(always)]
    pub fn write(self, offset: usize, from: &[u8]) -> Result<()> {
        if !self.0.direct_writes.admits(offset, from.len()) {
            self.0.check(Access::WRITE, offset, from.len())?;
        }
        // SAFETY: as in `read`, and no reference to the mapping is ever lent safely.
        unsafe { racy::write(self.at(offset), from) };
        self.confirm()
    }

    /// Reads the aligned 64-bit word at `offset` whole, before any later read of this thread.
    pub fn load(self, offset: usize) -> Result<u64> {
        self.0.check_aligned(Access::READ, offset, 8, 8)?;
        // SAFETY: as in `read`, and the mapping is aligned as the owner's is.
        let value = unsafe { u64::load(self.at(offset).cast()) };
        self.confirm().map(|()| value)
    }

    /// Writes the aligned 64-bit word at `offset` whole, after all earlier writes of this thread.
    pub fn store(self, offset: usize, value: u64) -> Result<()> {
        self.0.check_aligned(Access::WRITE, offset, 8, 8)?;
        // SAFETY: as in `load`.
        unsafe { u64::store(self.at(offset).cast(), value) };
        self.confirm()
    }

    /// Adds to the aligned 64-bit word at `offset`, wrapping, and returns what it held.
    ///
    /// It is refused where the owner's device is not atomic against CPUs. Go through a
    /// [`Peer`](crate::Peer) there.
    #[inline(always)]
    pub fn fetch_add(self, offset: usize, value: u64) -> Result<u64> {
        let word = self.atomic_word(offset)?;
        // SAFETY: `atomic_word` checked its place and alignment.
        let previous = unsafe { racy::fetch_add(word, value) };
        self.confirm().map(|()| previous)
    }

    /// Stores `new` if the word holds `expected`, and returns what it held. It is refused where
    /// [`fetch_add`](Self::fetch_add) is.
    #[inline(always)]
    pub fn compare_swap(self, offset: usize, expected: u64, new: u64) -> Result<u64> {
        let word = self.atomic_word(offset)?;
        // SAFETY: as in `fetch_add`.
        let previous = unsafe { racy::compare_swap(word, expected, new) };
        self.confirm().map(|()| previous)
    }

    /// The address of the key's first byte, valid for its length while the key lives.
    ///
    /// Using it is `unsafe`. Other processes write these bytes at any moment, nothing checks the
    /// key's rights, and a revocation turns them into private zeroes.
    pub fn as_ptr(self) -> *mut u8 {
        self.at(0)
    }

    /// Copies between `offset` and a span: to the peer if `right` is that to write.
    pub(crate) fn copy(self, offset: usize, span: Span<'_>, right: Access) -> Result<()> {
        self.0.check(right, offset, span.len)?;
        let region =
            span.region.ok_or_else(|| error!(Unsupported, "the CPU cannot reach the span"))?;
        let (ours, theirs) = (region.as_ptr().wrapping_add(span.start), self.at(offset));
        let (from, to) = if right == Access::WRITE { (ours, theirs) } else { (theirs, ours) };
        // SAFETY: a span lies within its region, and the other range is as in `write`.
        unsafe { racy::copy(from, to, span.len) };
        // Otherwise aarch64 may look for a revocation first, and load from the blank pages after.
        fence(Ordering::Acquire);
        self.confirm()
    }

    /// Replaces a word by a function of it, atomically, and returns what it held.
    #[inline(always)]
    pub(crate) fn update(self, offset: usize, change: impl Fn(u64) -> u64) -> Result<u64> {
        let word = self.atomic_word(offset)?;
        // SAFETY: as in `fetch_add`.
        let mut seen = unsafe { u64::load(word) };
        loop {
            // SAFETY: as in `fetch_add`.
            match unsafe { racy::compare_swap(word, seen, change(seen)) } {
                found if found == seen => return self.confirm().map(|()| seen),
                found => seen = found,
            }
        }
    }

    #[inline(always)]
    fn atomic_word(self, offset: usize) -> Result<*mut u64> {
        if !self.0.direct_atomics.admits(offset, 8) || !offset.is_multiple_of(8) {
            return Err(self.why_not_atomic(offset));
        }
        Ok(self.at(offset).cast())
    }

    #[cold]
    fn why_not_atomic(self, offset: usize) -> crate::Error {
        self.0.check_aligned(Access::ATOMIC, offset, 8, 8).err().unwrap_or_else(|| {
            error!(Unsupported, "the owner's device would undo a CPU's atomics on this memory")
                .remedy("do them through a worker")
        })
    }

    #[inline(always)]
    pub(crate) fn at(self, offset: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.0.mapped.wrapping_add(offset))
    }

    /// An access that a revocation overtook may have met blank pages.
    #[inline(always)]
    pub(crate) fn confirm(self) -> Result<()> {
        #[cold]
        fn overtaken() -> crate::Error {
            Import::revoked().uncertain()
        }
        if self.0.is_revoked() { Err(overtaken()) } else { Ok(()) }
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "View({} bytes at {:p})", self.0.key.len, self.as_ptr())
    }
}
