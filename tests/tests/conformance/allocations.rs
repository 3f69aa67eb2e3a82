//! Posting and polling allocate nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::hint::black_box;
use std::time::Instant;

use bellpull::verbs::{Access, PostError, Request, Status};
use bellpull_tests::{Outcome, PATIENCE};

use crate::rig::{ALL_RIGHTS, Rig};

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

/// Counts by thread, since other trials run meanwhile. The work of `soft` counts too, as the thread
/// that polls does it.
struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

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

fn allocations_in(work: impl FnOnce() -> Outcome) -> Outcome<u64> {
    let before = ALLOCATIONS.get();
    work()?;
    Ok(ALLOCATIONS.get() - before)
}

pub fn none_in_posting_or_polling(rig: &Rig) -> Outcome {
    let allocate = || {
        black_box(Box::new(1));
        Ok(())
    };
    assert_eq!(allocations_in(allocate)?, 1, "the counter counts");

    let (mut a, mut b) = rig.pair_with(|qp| qp.limits.send_segments = 2)?;
    let (local, target) = (a.memory(&[0; 9000], Access::NONE)?, b.memory(&[0; 9000], ALL_RIGHTS)?);
    let (ours, theirs) = (a.domain.create_buffers(2, 100)?, b.domain.create_buffers(1, 100)?);
    let (frozen, there, atomics) =
        (ours.take().unwrap().freeze(), target.remote(), a.has_atomics());

    let round = |_| -> Outcome {
        b.qp().post_receive(0, theirs.take().unwrap())?;
        b.qp().post_receive(0, ())?;
        let mut qp = a.qp();
        qp.post(Request::send(ours.take().unwrap()))?;
        qp.post(Request::write(&[1; 8], there).signaled(false))?;
        assert_eq!(qp.post(Request::send(&[1; 65])).unwrap_err().error, PostError::InlineTooLong);
        let mut batch = qp.batch();
        batch.post(Request::write(&[local.source(..5000)?, frozen.source(..)?], there))?;
        batch.post(Request::write_with_immediate(&[1; 64], there, 1))?;
        batch.post(Request::read(local.sink(..)?, there).fenced())?;
        if atomics {
            batch.post(Request::fetch_add(local.sink(..8)?, there, 1))?;
            batch.post(Request::compare_swap(local.sink(..8)?, there, 1, 2))?;
        }
        batch.ring();

        let (mut left, deadline) = (if atomics { 8 } else { 6 }, Instant::now() + PATIENCE);
        while left > 0 {
            assert!(Instant::now() < deadline, "{left} completions never came");
            for done in [a.cq.poll()?, b.cq.poll()?].into_iter().flatten() {
                assert_eq!(done.status, Status::Success);
                left -= 1;
            }
            std::thread::yield_now();
        }
        Ok(())
    };
    assert_eq!(allocations_in(|| (0..100).try_for_each(round))?, 0);
    Ok(())
}
