//! Counting a thread's allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;

use crate::Outcome;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// The global allocator of a suite that uses [`allocations_in`].
///
/// It counts by thread, since other trials run meanwhile. The work of `soft` counts too, as the
/// thread that polls does it.
#[derive(Debug)]
pub struct Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How often `work` allocates on this thread.
pub fn allocations_in(work: impl FnOnce() -> Outcome) -> Outcome<u64> {
    let before = ALLOCATIONS.get() + 1;
    black_box(Box::new(1));
    assert_eq!(ALLOCATIONS.get(), before, "the suite's global allocator must be `Counting`");
    work()?;
    Ok(ALLOCATIONS.get() - before)
}
