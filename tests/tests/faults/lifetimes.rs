//! Memory and hidden handles that are dropped early, or kept too long.

use std::sync::Arc;

use bellpull::Worker;
use bellpull::verbs::{AbortHandle, Access, Region, Request, Status};
use bellpull_tests::{Outcome, PATIENCE, cases};

use crate::Cases;
use crate::queues::Queues;
use crate::rig::{Setting, Visit, until};

pub const CASES: Cases = cases![
    a_worker_frees_dropped_memory_when_its_operations_end,
    a_wait_frees_dropped_memory_when_its_request_ends,
    an_abort_handle_does_nothing_once_its_queue_pair_has_gone,
    a_doorbell_for_nothing_does_nothing,
];

/// A region, and a value that has one reference more for as long as the region is allocated.
fn watched_region() -> (Region, Arc<Region>) {
    let bytes = Arc::new(Region::from(vec![0; 4096]));
    // SAFETY: the owner keeps the bytes, and lends no reference to them.
    (unsafe { Region::from_raw_parts(bytes.as_ptr(), 4096, bytes.clone()) }, bytes)
}

fn a_worker_frees_dropped_memory_when_its_operations_end(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let visit = Visit::new(&mut worker, site.address())?;
    let ways_to_wait: [fn(&mut Worker, &Visit) -> Outcome; 3] = [
        |worker, _| Ok(worker.flush()?),
        |worker, visit| Ok(worker.peer(visit.id)?.flush()?),
        |worker, visit| {
            let flush = worker.peer(visit.id)?.start_flush();
            until("the flush has ended", || worker.test(&flush));
            Ok(())
        },
    ];
    for (wait, is_put) in ways_to_wait.into_iter().flat_map(|wait| [(wait, true), (wait, false)]) {
        let (region, watch) = watched_region();
        let memory = worker.engine().register(region)?;
        let (mut peer, span) = (worker.peer(visit.id)?, memory.span(..)?);
        match is_put {
            true => peer.put(&visit.key, 0, span).post()?,
            false => peer.get(&visit.key, 0, span).post()?,
        }
        drop(memory);
        assert_eq!(Arc::strong_count(&watch), 2, "it was freed in flight");
        wait(&mut worker, &visit)?;
        assert_eq!(Arc::strong_count(&watch), 1, "it is still allocated");
    }
    Ok(())
}

fn a_wait_frees_dropped_memory_when_its_request_ends(setting: &Setting) -> Outcome {
    let (mut queues, (region, watch)) = (Queues::new(setting)?, watched_region());
    let source = queues.domain.register(&region, .., Access::NONE)?;
    let target = queues.domain.register(&Region::new(4096)?, .., Access::WRITE)?;
    queues.near().post(Request::write(source.source(..)?, target.remote()))?;
    drop((source, region));
    assert_eq!(Arc::strong_count(&watch), 2, "it was freed in flight");
    assert_eq!(queues.cq.wait(PATIENCE)?.expect("a completion").status, Status::Success);
    assert_eq!(Arc::strong_count(&watch), 1, "it is still allocated");
    Ok(())
}

fn an_abort_handle_does_nothing_once_its_queue_pair_has_gone(setting: &Setting) -> Outcome {
    let mut queues = Queues::new(setting)?;
    let stale = [queues.near().abort_handle(), queues.far().abort_handle()];
    queues.ids.into_iter().try_for_each(|id| queues.cq.destroy_qp(id))?;
    // The device gives these the handles that have just been freed.
    queues.ids = Queues::connect(&queues.domain, &mut queues.cq)?;
    stale.iter().try_for_each(AbortHandle::abort)?;
    let target = queues.domain.register(&Region::new(8)?, .., Access::WRITE)?;
    queues.near().post(Request::write(&[1; 8], target.remote()))?;
    assert_eq!(queues.cq.wait(PATIENCE)?.expect("a completion").status, Status::Success);
    Ok(())
}

fn a_doorbell_for_nothing_does_nothing(setting: &Setting) -> Outcome {
    let mut queues = Queues::new(setting)?;
    let target = queues.domain.register(&Region::new(64)?, .., Access::WRITE)?;
    queues.near().ring_deferred();
    for id in 0..4 {
        // On mlx5 this takes two blocks, and a doorbell that names the second is refused.
        let (request, mut qp) = (Request::write(&[1; 60], target.remote()).id(id), queues.near());
        if id % 2 == 0 { qp.post(request) } else { qp.post_deferred(request) }?;
        qp.ring_deferred();
        qp.ring_deferred();
        let done = queues.cq.wait(PATIENCE)?.expect("a completion");
        assert_eq!((done.id, done.status), (id, Status::Success));
    }
    Ok(())
}
