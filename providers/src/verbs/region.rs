//! Memory that a peer may write.

use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bellpull_base::contain_panic;
use bellpull_base::error;
use bellpull_base::racy::{self, Word};

use crate::pages::Pages;
use crate::{Error, Result};

/// Memory that a device or a peer may write at any moment.
///
/// It therefore never lends a slice safely: copy in and out, or use its atomic words. A copy that
/// races with a write gets a mix of old and new bytes. Clones share the memory, which is freed when
/// they, its registrations and all requests that use it are gone.
///
/// A region belongs to no device, and can be registered with several.
#[derive(Clone)]
pub struct Region(Arc<Span>);

struct Span {
    start: *mut u8,
    len: usize,
    owner: Owner,
}

enum Owner {
    Pages {
        _mapping: Pages,
    },
    Box,
    /// The application's value, which is present until the drop.
    Other(Option<Box<dyn Send + Sync>>),
}

// SAFETY: the bytes are reached only through `racy`, which any thread may use at any time.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Drop for Span {
    fn drop(&mut self) {
        match &mut self.owner {
            Owner::Pages { .. } => {}
            // SAFETY: this is the pointer and length that `Box::into_raw` gave.
            Owner::Box => drop(unsafe {
                Box::from_raw(std::ptr::slice_from_raw_parts_mut(self.start, self.len))
            }),
            // The last reference may go in the middle of a teardown. Unwinding from there would
            // free the rings of queue pairs that the device still has.
            Owner::Other(owner) => contain_panic(|| drop(owner.take())),
        }
    }
}

impl Region {
    /// Allocates `len` zeroed bytes, aligned to a page.
    pub fn new(len: usize) -> Result<Self> {
        Pages::zeroed(len).map(|pages| Self::from_pages(pages, len))
    }

    /// Allocates `len` zeroed bytes on huge pages, which the system must have reserved.
    pub fn with_huge_pages(len: usize) -> Result<Self> {
        Pages::huge(len).map(|pages| Self::from_pages(pages, len))
    }

    fn from_pages(pages: Pages, len: usize) -> Self {
        let start = pages.as_ptr();
        Self(Arc::new(Span { start, len, owner: Owner::Pages { _mapping: pages } }))
    }

    /// Wraps memory that the application has, such as a mapping or part of an arena. To hand over
    /// a vector or a box safely, use `Region::from`.
    ///
    /// `owner` is dropped, on any thread, once no clone, registration or request can touch the
    /// memory. A panic in its drop goes no further. Pass `()` for memory that is never freed.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` must be initialised and writable until `owner` is dropped. No
    /// Rust reference may cover bytes that are being written through the region, by a device or
    /// the CPU, and no `&mut` those that are being read.
    pub unsafe fn from_raw_parts(
        start: *mut u8,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        Self(Arc::new(Span { start, len, owner: Owner::Other(Some(Box::new(owner))) }))
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether its size is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its first byte. A slice made from this is sound only while nothing writes those bytes.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start
    }

    /// Fills `to` with the bytes at `offset`.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) -> Result<()> {
        let from = self.at(offset, to.len())?;
        // SAFETY: `at` checked the range, and `self` keeps it mapped.
        unsafe { racy::read(from, to) };
        Ok(())
    }

    /// Copies `from` to `offset`.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        let to = self.at(offset, from.len())?;
        // SAFETY: `at` checked the range, `self` keeps it mapped, and regions lend no references.
        unsafe { racy::write(to, from) };
        Ok(())
    }

    /// The 64-bit word at `offset`, whose address must be a multiple of 8.
    #[inline]
    pub fn word(&self, offset: usize) -> Result<AtomicWord<'_>> {
        let word = self.at(offset, 8)?.cast::<u64>();
        if !word.is_aligned() {
            return Err(error!(
                Misaligned,
                "the word at offset {offset} is not aligned to 8 bytes"
            ));
        }
        Ok(AtomicWord { word, region: PhantomData })
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> Result<*mut u8> {
        if offset > self.len() || len > self.len() - offset {
            return Err(outside(offset, len, self.len()));
        }
        Ok(self.as_ptr().wrapping_add(offset))
    }
}

impl From<Box<[u8]>> for Region {
    /// Takes over the memory where it lies, without a copy.
    ///
    /// Before Linux 5.9, do not fork while a NIC has it registered: the child may get the pinned
    /// pages, and the parent copies that the NIC never sees. [`Region::new`] has no such limit.
    fn from(memory: Box<[u8]>) -> Self {
        let len = memory.len();
        Self(Arc::new(Span { start: Box::into_raw(memory).cast(), len, owner: Owner::Box }))
    }
}

impl From<Vec<u8>> for Region {
    /// Takes over the vector's bytes, as it does a box's, after shedding its spare capacity.
    fn from(memory: Vec<u8>) -> Self {
        memory.into_boxed_slice().into()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes at {:p})", self.len(), self.as_ptr())
    }
}

/// An aligned 64-bit word of a [`Region`]. Loads acquire, and stores release.
///
/// Its updates are the CPU's atomics. They lose, and are lost to, a device's atomics on the same
/// word unless the device's atomicity is [`Global`](super::Atomicity::Global).
#[derive(Clone, Copy, Debug)]
pub struct AtomicWord<'a> {
    word: *mut u64,
    region: PhantomData<&'a Region>,
}

// SAFETY: it is a shared borrow of a `Region`, which is `Sync`.
unsafe impl Send for AtomicWord<'_> {}
// SAFETY: as above.
unsafe impl Sync for AtomicWord<'_> {}

impl AtomicWord<'_> {
    /// Reads the word.
    #[inline]
    pub fn load(self) -> u64 {
        // SAFETY: `Region::word` checked its place and alignment, and the region is borrowed.
        unsafe { u64::load(self.word) }
    }

    /// Writes the word.
    #[inline]
    pub fn store(self, value: u64) {
        // SAFETY: as in `load`.
        unsafe { u64::store(self.word, value) }
    }

    /// Adds `value`, wrapping, and returns the previous value.
    #[inline]
    pub fn fetch_add(self, value: u64) -> u64 {
        // SAFETY: as in `load`.
        unsafe { racy::fetch_add(self.word, value) }
    }

    /// Stores `new` if the word holds `expected`. Either way it returns the previous value.
    #[inline]
    pub fn compare_swap(self, expected: u64, new: u64) -> u64 {
        // SAFETY: as in `load`.
        unsafe { racy::compare_swap(self.word, expected, new) }
    }
}

#[cold]
fn outside(offset: usize, len: usize, total: usize) -> Error {
    error!(OutOfBounds, "{len} bytes at offset {offset} are outside a region of {total} bytes")
}
