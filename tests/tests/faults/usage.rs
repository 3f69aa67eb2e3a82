//! What the process holds.

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bellpull_tests::Outcome;

use crate::rig::until;

static HEAP: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes every call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(HEAP.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn heap() -> usize {
    HEAP.load(Relaxed)
}

/// The most by which the heap grows during `work`.
pub fn heap_growth(work: impl FnOnce() -> Outcome) -> Outcome<usize> {
    let before = heap();
    PEAK.store(before, Relaxed);
    work().map(|()| PEAK.load(Relaxed) - before)
}

pub fn resident() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

pub fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// Whatever leaks keeps its device open, so counting descriptors and threads finds any leak.
pub fn leaks_nothing<T>(what: impl std::fmt::Display, work: impl FnOnce() -> T) -> T {
    // A thread that was joined can stay listed for a moment, so there may be fewer afterwards.
    let before = (descriptors(), threads());
    let outcome = work();
    until(&format!("{what} has leaked nothing"), || {
        descriptors() == before.0 && threads() <= before.1
    });
    outcome
}
