//! Device registers, and the barriers around them.

pub(crate) mod barrier;

use std::fmt;
use std::sync::Arc;

use crate::pages::Pages;
use crate::seam::Observer;

/// A mapped page of doorbell registers.
///
/// A model cannot see a store to plain memory, so each is followed by one predictable branch to
/// its observer. That is the only trace of the seam on the data path.
pub(crate) struct Doorbells {
    page: Pages,
    /// Where the page is in the device node.
    offset: u64,
    observer: Option<Arc<dyn Observer>>,
}

impl Doorbells {
    pub fn new(page: Pages, offset: u64, observer: Option<Arc<dyn Observer>>) -> Self {
        Self { page, offset, observer }
    }

    /// The register `at` bytes in, if the page holds `len` aligned bytes there.
    pub fn register(&self, at: usize, len: usize) -> Option<*mut u64> {
        (at.is_multiple_of(8) && at.checked_add(len)? <= self.page.len())
            .then(|| self.page.as_ptr().wrapping_add(at).cast())
    }

    /// Stores `value` in one 64-bit access, as it lies in memory.
    ///
    /// # Safety
    ///
    /// `register` must come from [`register`](Self::register), for at least 8 bytes.
    #[inline(always)]
    pub unsafe fn ring(&self, register: *mut u64, value: u64) {
        // SAFETY: an aligned word of the mapping, to which no reference exists. Threads may share
        // a register, and the assembly makes their race harmless.
        unsafe { barrier::store_register(register, value) };
        if self.observer.is_some() {
            self.notify(register, value, 8);
        }
    }

    /// Copies `blocks` blocks of 64 bytes to a write-combining register, at ascending addresses.
    ///
    /// # Safety
    ///
    /// `register` must come from [`register`](Self::register), for that many bytes, and be aligned
    /// to 64. `block` must give 64 readable bytes, aligned likewise, for each index below `blocks`.
    #[inline(always)]
    pub unsafe fn push(
        &self,
        register: *mut u64,
        blocks: usize,
        block: impl Fn(usize) -> *const u8,
    ) {
        for index in 0..blocks {
            // SAFETY: the caller's promise.
            unsafe { barrier::store_block(register.add(index * 8), block(index)) };
        }
        if self.observer.is_some() {
            // SAFETY: the caller's promise, as no request is empty.
            self.notify(register, unsafe { block(0).cast::<u64>().read() }, blocks * 64);
        }
    }

    #[cold]
    #[inline(never)]
    fn notify(&self, register: *mut u64, first: u64, len: usize) {
        if let Some(observer) = &self.observer {
            let at = (register.addr() - self.page.as_ptr().addr()) as u64;
            observer.stored(self.offset + at, first.to_ne_bytes(), len);
        }
    }
}

impl fmt::Debug for Doorbells {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Doorbells({:#x})", self.offset)
    }
}
