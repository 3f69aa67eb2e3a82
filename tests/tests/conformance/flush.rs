//! When a queue pair fails or is destroyed, each of its requests ends exactly once.

use std::collections::HashMap;

use bellpull::ErrorKind;
use bellpull::verbs::{
    Access, BufferPool, Completion, Operation, PostError, QpOptions, Remote, Request, Status,
};
use bellpull_tests::Outcome;

use crate::rig::{End, Rig};

/// Takes `count` completions, and returns those of the send queue and of the receive queue.
fn by_queue(end: &mut End, count: usize) -> (Vec<Completion>, Vec<Completion>) {
    let all: Vec<_> = (0..count).map(|_| end.next()).collect();
    end.expect_nothing();
    all.into_iter().partition(|done| done.operation != Operation::Receive)
}

fn outcomes(completions: &[Completion]) -> Vec<(u64, Status)> {
    completions.iter().map(|done| (done.id, done.status)).collect()
}

fn flushed(ids: std::ops::Range<u64>) -> Vec<(u64, Status)> {
    ids.map(|id| (id, Status::Flushed)).collect()
}

/// Posts receives 0 to 3, and sends 0 to 7 that the peer has no receives for. Every other send is
/// unsignaled, and the rest hold buffers.
fn stall(end: &mut End) -> Outcome<BufferPool> {
    let pool = end.domain.create_buffers(8, 16)?;
    for id in 0..4 {
        end.qp().post_receive(id, pool.take().unwrap())?;
        end.qp().post(Request::send(&[0; 60]).id(2 * id).signaled(false))?;
        end.qp().post(Request::send(pool.take().unwrap()).id(2 * id + 1))?;
    }
    Ok(pool)
}

/// All that [`stall`] posted comes back flushed, in order, with its buffer.
fn expect_flush(end: &mut End, pool: &BufferPool) {
    let (sends, receives) = by_queue(end, 12);
    assert_eq!((outcomes(&sends), outcomes(&receives)), (flushed(0..8), flushed(0..4)));
    assert!(sends.iter().all(|done| done.buffer.is_some() == (done.id % 2 == 1)));
    assert!(receives.iter().all(|done| done.buffer.is_some()));
    assert_eq!(pool.available(), 0);
    drop((sends, receives));
    assert_eq!(pool.available(), 8);
}

pub fn one_cause_and_every_buffer(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let (pool, target) = (a.domain.create_buffers(24, 8)?, b.memory(&[0; 20], Access::WRITE)?);
    (0..4).try_for_each(|id| a.qp().post_receive(id, pool.take().unwrap()))?;
    let mut qp = a.qp();
    let mut batch = qp.batch();
    for id in 0..20 {
        let mut buffer = pool.take().unwrap();
        buffer.set_len(1)?;
        buffer[0] = 1;
        let there = target.remote().at(if id == 5 { 20 } else { id });
        batch.post(Request::write(buffer, there).id(id))?;
    }
    batch.ring();

    let (sends, receives) = by_queue(&mut a, 24);
    let before = (0..5).map(|id| (id, Status::Success));
    let expected = before.chain([(5, Status::RemoteAccess)]).chain(flushed(6..20));
    assert_eq!(outcomes(&sends), Vec::from_iter(expected));
    assert_eq!(outcomes(&receives), flushed(0..4));
    assert!(sends.iter().chain(&receives).all(|done| done.buffer.is_some()));
    let cause = a.qp().failure().unwrap();
    assert_eq!((cause.id, cause.status, cause.ever_worked), (5, Status::RemoteAccess, true));
    assert_eq!(target.bytes()[5..], [0; 15], "nothing after the failure is applied");
    Ok(())
}

pub fn abort(rig: &Rig) -> Outcome {
    let (mut a, _b) = rig.pair()?;
    let pool = stall(&mut a)?;
    a.qp().abort()?;
    assert_eq!(a.qp().post(Request::send(())).unwrap_err().error, PostError::Failed);
    expect_flush(&mut a, &pool);
    a.qp().abort()?;
    a.expect_nothing();
    Ok(())
}

pub fn abort_from_another_thread(rig: &Rig) -> Outcome {
    let (mut a, _b) = rig.pair()?;
    let (pool, handle) = (stall(&mut a)?, a.qp().abort_handle());
    let aborter = std::thread::spawn(move || handle.abort());
    expect_flush(&mut a, &pool);
    aborter.join().expect("no panic")?;
    assert_eq!(a.qp().post(Request::send(())).unwrap_err().error, PostError::Failed);
    Ok(())
}

/// A request whose doorbell has not rung comes back flushed, whoever aborts.
pub fn abort_with_deferred_requests(rig: &Rig) -> Outcome {
    for by_handle in [false, true] {
        let (mut a, b) = rig.pair()?;
        let (pool, target) = (a.domain.create_buffers(3, 8)?, b.memory(&[0; 8], Access::WRITE)?);
        for id in 0..3 {
            let mut buffer = pool.take().unwrap();
            buffer.fill(1);
            a.qp().post_deferred(Request::write(buffer, target.remote()).id(id))?;
        }
        if by_handle {
            a.qp().abort_handle().abort()?;
            a.qp().ring_deferred();
        } else {
            a.qp().abort()?;
        }
        let (sends, _) = by_queue(&mut a, 3);
        assert_eq!(outcomes(&sends), flushed(0..3));
        assert!(sends.iter().all(|done| done.buffer.is_some()));
        assert_eq!(target.bytes(), [0; 8], "a deferred request was executed");
    }
    Ok(())
}

pub fn abort_before_connecting(rig: &Rig) -> Outcome {
    let mut a = rig.near.end(|_| {})?;
    (0..3).try_for_each(|id| a.qp().post_receive(id, ()))?;
    a.qp().abort()?;
    assert_eq!(outcomes(&by_queue(&mut a, 3).1), flushed(0..3));
    Ok(())
}

pub fn destroying_ends_every_request(rig: &Rig) -> Outcome {
    for abort_first in [false, true] {
        let (mut a, _b) = rig.pair()?;
        let pool = stall(&mut a)?;
        if abort_first {
            a.qp().abort()?;
        }
        a.cq.destroy_qp(a.id)?;
        assert_eq!(a.cq.qp(a.id).unwrap_err().kind(), ErrorKind::NotFound);
        expect_flush(&mut a, &pool);
    }
    Ok(())
}

/// Two queue pairs' completions lie interleaved in the ring when one is destroyed, and its
/// successor takes its index at once. None may be lost, repeated or given to the wrong one.
pub fn destroying_spares_the_neighbours(rig: &Rig) -> Outcome {
    const WRITES: u64 = 6;
    let (mut a, mut b) = rig.pair()?;
    let (survivor, survivors_peer) = (a.id, b.id);
    // The id that each queue pair's next completion must have, and one past its last.
    let mut due = HashMap::from([(survivor, 0..0)]);
    for round in 0..20 {
        a.id = a.cq.create_qp(&a.domain, &QpOptions::default())?;
        b.id = b.cq.create_qp(&b.domain, &QpOptions::default())?;
        a.connect(&mut b)?;
        for qp in [survivor, a.id].repeat(WRITES as usize) {
            let ids = due.entry(qp).or_insert(round * 100..round * 100);
            a.cq.qp(qp)?.post(Request::write((), Remote::default()).id(ids.end))?;
            ids.end += 1;
        }
        // By the time that this arrives, most of the writes have completed.
        b.cq.qp(survivors_peer)?.post_receive(0, ())?;
        a.cq.qp(survivor)?.post(Request::send(()).signaled(false))?;
        assert_eq!(b.next().status, Status::Success);
        a.cq.destroy_qp(a.id)?;
        b.cq.destroy_qp(b.id)?;

        while round % 4 == 3 && due.values().any(|ids| !ids.is_empty()) {
            let done = a.next();
            assert_eq!(due.get_mut(&done.queue_pair).unwrap().next(), Some(done.id));
            let flushed = done.status == Status::Flushed && done.queue_pair != survivor;
            assert!(done.status.is_success() || flushed, "{done:?}");
        }
    }
    a.expect_nothing();
    Ok(())
}
