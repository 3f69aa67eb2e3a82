//! Creating and dropping objects, in any order and from any thread.

use std::any::Any;
use std::sync::Barrier;
use std::thread;

use bellpull::verbs::{
    Access, CompletionQueue, CqOptions, Operation, ProtectionDomain, QpId, QpOptions, Remote,
    Request, Status,
};
use bellpull_tests::Outcome;

use crate::rig::{ALL_RIGHTS, End, Memory, Rig, next};

pub fn open_descriptors() -> Outcome<usize> {
    Ok(std::fs::read_dir("/proc/self/fd")?.count())
}

/// Whatever leaks keeps its device open, so counting descriptors finds any leak.
pub fn every_drop_order(rig: &Rig) -> Outcome {
    const LEN: usize = 16_384;
    let mut b = rig.far.end(|_| {})?;
    let theirs = b.memory(&[0; LEN], ALL_RIGHTS)?;
    let before = open_descriptors()?;
    for order in 0..(1..=5).product() {
        let mut a = rig.near.end(|_| {})?;
        b.cq.destroy_qp(b.id)?;
        while b.cq.poll()?.is_some() {}
        b.id = b.cq.create_qp(&b.domain, &QpOptions::default())?;
        a.connect(&mut b)?;

        // Reads in both directions are under way, and behind them waits what can never end.
        let (ours, pool) = (a.memory(&[0; LEN], ALL_RIGHTS)?, a.domain.create_buffers(3, 64)?);
        let frozen = pool.take().unwrap().freeze();
        b.qp().post(Request::read(theirs.sink(..)?, ours.remote()))?;
        a.qp().post_receive(0, ours.sink(..)?)?;
        a.qp().post_receive(0, pool.take().unwrap())?;
        a.qp().post(Request::read(ours.sink(..)?, theirs.remote()))?;
        a.qp().post(Request::send(frozen.source(..)?))?;
        a.qp().post(Request::send(pool.take().unwrap()))?;

        let End { device, domain, cq, anchor, .. } = a;
        drop(anchor);
        let mut objects: Vec<Box<dyn Any>> = vec![
            Box::new(device),
            Box::new(domain),
            Box::new(cq),
            Box::new(ours),
            Box::new((pool, frozen)),
        ];
        let mut digits = order;
        for left in (1..=objects.len()).rev() {
            drop(objects.remove(digits % left));
            digits /= left;
        }
        assert_eq!(open_descriptors()?, before, "order {order}");
    }
    Ok(())
}

/// Its requests leave with the next doorbell.
pub fn forgotten_batch(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let target = b.memory(&[0; 4], Access::WRITE)?;
    let mut qp = a.qp();
    let mut batch = qp.batch();
    batch.post(Request::write(b"ab", target.remote()).id(1))?;
    std::mem::forget(batch);
    qp.post(Request::write(b"cd", target.remote().at(2)).id(2))?;
    a.expect(1, Operation::Write, 2);
    a.expect(2, Operation::Write, 2);
    a.settle(&b)?;
    assert_eq!(target.bytes(), b"abcd");
    Ok(())
}

/// A small queue pair that is its own peer.
fn looped(cq: &mut CompletionQueue, domain: &ProtectionDomain) -> Outcome<QpId> {
    let mut options = QpOptions::default();
    (options.limits.send_depth, options.limits.receive_depth) = (4, 4);
    let id = cq.create_qp(domain, &options)?;
    let itself = cq.qp(id)?.endpoint().clone();
    cq.qp(id)?.connect(&itself)?;
    Ok(id)
}

/// Runs `work` on several threads that start together, each with its number and its own queue.
fn on_threads<T: Send>(
    domain: &ProtectionDomain,
    count: usize,
    work: impl Fn(usize, CompletionQueue) -> Outcome<T> + Sync,
) -> Outcome<Vec<T>> {
    let start = Barrier::new(count);
    let run = &|index| {
        start.wait();
        work(index, domain.device().create_cq(&CqOptions::with_depth(512))?)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || run(index))).collect();
        threads.into_iter().map(|thread| thread.join().expect("no panic")).collect()
    })
}

pub fn many_queue_pairs_from_many_threads(rig: &Rig) -> Outcome {
    let domain = rig.near.open()?.create_pd()?;
    let target = Memory::new(&domain, &[0; 8 * 512], ALL_RIGHTS)?;
    let created = on_threads(&domain, 8, |_, mut cq| {
        let ids = (0..64).map(|_| looped(&mut cq, &domain)).collect::<Outcome<Vec<_>>>()?;
        Ok((cq, ids))
    })?;

    // All are alive at once, and each works on another thread than the one that made it.
    let mut numbers = Vec::new();
    for (mut cq, ids) in created {
        for &id in &ids {
            let (mut qp, at) = (cq.qp(id)?, 8 * numbers.len() as u64);
            numbers.push(u64::from(qp.endpoint().number));
            let word = u64::from(qp.endpoint().number).to_ne_bytes();
            qp.post_receive(0, ())?;
            qp.post(Request::write_with_immediate(&word, target.remote().at(at), 0))?;
        }
        (0..2 * ids.len()).for_each(|_| assert_eq!(next(&mut cq).status, Status::Success));
    }
    assert_eq!(Vec::from_iter((0..512).map(|index| target.word(index))), numbers);
    numbers.sort_unstable();
    numbers.dedup();
    assert_eq!(numbers.len(), 512);
    Ok(())
}

/// A destroyed queue pair's handle goes to the next that any thread creates, so cleaning up after
/// the one must not touch the other.
pub fn teardown_beside_other_threads(rig: &Rig) -> Outcome {
    let domain = rig.near.open()?.create_pd()?;
    let work = |index: usize, mut cq: CompletionQueue| {
        for _ in 0..50 {
            let id = looped(&mut cq, &domain)?;
            cq.qp(id)?.post(Request::write((), Remote::default()))?;
            assert_eq!(next(&mut cq).status, Status::Success, "thread {index}");
            // It leaves failures in the ring for the destruction to find.
            cq.qp(id)?.post_receive(0, ())?;
            cq.qp(id)?.abort()?;
            cq.destroy_qp(id)?;
            assert_eq!(next(&mut cq).status, Status::Flushed);
        }
        Ok(())
    };
    on_threads(&domain, 4, work).map(drop)
}
