//! Once queue pairs are connected, the transport allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use bellpull_roce::{Atomic, GsoBatch, Operation, Status};

use crate::host::{at, sge, wqe};
use crate::rig::{A, B, GIDS, Rig, Setup};

struct Counting;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

// SAFETY: every call is passed on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are those that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn not_even_for_the_first_operations_or_under_loss() {
    let rig = &mut Rig::new(Setup::default());
    let add = Operation::Atomic(at(0), Atomic::FetchAdd(1));
    let operations = [Operation::Send(None), Operation::Write(at(0), None), Operation::Read(at(0))];
    for _ in 0..50 {
        operations.iter().for_each(|&operation| rig.post(A, wqe(operation, &[sge(0, 3000)])));
        rig.post(A, wqe(add, &[sge(0, 8)]));
        rig.post_recv(B, &[sge(0, 3000)]);
    }
    rig.host(A).sent.reserve(200);
    rig.host(B).received.reserve(50);
    let (mut batch, mut random) = (GsoBatch::new(), fastrand::Rng::with_seed(1));

    let before = ALLOCATIONS.get();
    while rig.host(A).sent.len() < 200 {
        let mut quiet = true;
        for (from, to) in [(A, B), (B, A)] {
            quiet &= !rig.sides[from].poll_transmit(rig.now, &mut batch);
            for packet in batch.packets().filter(|_| random.u8(..20) > 0) {
                rig.sides[to].handle_packet(rig.now, &GIDS[from], &GIDS[to], 0, packet);
            }
        }
        if quiet {
            rig.expire(A);
        }
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert_eq!(rig.statuses(A), [Status::Success; 200]);
    assert!(rig.sides[A].counters().retransmitted > 0);
}
