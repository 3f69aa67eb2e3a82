//! Posting and polling allocate nothing.

use std::time::Instant;

use bellpull::verbs::{Access, PostError, Request, Status};
use bellpull_tests::{Counting, Outcome, PATIENCE, allocations_in};

use crate::rig::{ALL_RIGHTS, Rig};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

pub fn none_in_posting_or_polling(rig: &Rig) -> Outcome {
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
