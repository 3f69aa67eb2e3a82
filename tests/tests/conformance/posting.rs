//! The ways of posting: owned buffers, signalling, fences and batches.

use bellpull::verbs::{Access, Operation, PostError, Request};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};
use std::time::Instant;

use crate::rig::{ALL_RIGHTS, Rig};

pub fn buffers_come_back(rig: &Rig) -> Outcome {
    let (mut a, mut b) = rig.pair()?;
    let (ours, theirs) = (a.domain.create_buffers(1, 100)?, b.domain.create_buffers(1, 200)?);
    let (bytes, target) = (pattern(1, 100), b.memory(&[0; 104], ALL_RIGHTS)?);

    let mut buffer = ours.take().unwrap();
    buffer.copy_from_slice(&bytes);
    // It has to come back, so it is signaled whatever the request says.
    a.qp().post(Request::write(buffer, target.remote()).signaled(false))?;
    assert!(ours.take().is_none());
    let mut buffer = a.expect(0, Operation::Write, 100).buffer.unwrap();

    buffer.fill(0);
    a.qp().post(Request::read(buffer, target.remote()))?;
    let mut buffer = a.expect(0, Operation::Read, 100).buffer.unwrap();
    assert_eq!(buffer[..], bytes);

    buffer.set_len(40)?;
    b.qp().post_receive(0, theirs.take().unwrap())?;
    a.qp().post(Request::send(buffer))?;
    assert_eq!(a.expect(0, Operation::Send, 40).buffer.unwrap().len(), 40);
    let received = b.expect(0, Operation::Receive, 40).buffer.unwrap();
    assert_eq!(received[..], [&bytes[..40], &[0; 160]].concat());
    assert_eq!(ours.available(), 1);
    Ok(())
}

pub fn frozen_buffer(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let (pool, bytes) = (a.domain.create_buffers(1, 1000)?, pattern(1, 1000));
    let target = b.memory(&[0; 8000], Access::WRITE)?;
    let mut buffer = pool.take().unwrap();
    buffer.copy_from_slice(&bytes);
    let frozen = buffer.freeze();
    for copy in 0..8 {
        a.qp().post(Request::write(frozen.source(..)?, target.remote().at(copy * 1000)))?;
    }
    drop(frozen);
    for _ in 0..8 {
        assert_eq!(pool.available(), 0, "requests still use it");
        a.expect(0, Operation::Write, 1000);
    }
    assert_eq!(pool.available(), 1);
    a.settle(&b)?;
    assert_same(&target.bytes(), &bytes.repeat(8), "the copies");
    Ok(())
}

pub fn selective_signalling(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair_with(|qp| qp.limits.send_depth = 32)?;
    let target = b.memory(&[0; 256], Access::WRITE)?;
    for id in 0..=255 {
        let (byte, signaled) = ([id as u8], id % 16 == 3 || id % 16 == 15);
        a.qp().post(Request::write(&byte, target.remote().at(id)).id(id).signaled(signaled))?;
        if id % 16 == 15 {
            a.expect(id - 12, Operation::Write, 1);
            assert_eq!(a.qp().send_room(), 32 - 12);
            a.expect(id, Operation::Write, 1);
            assert_eq!(a.qp().send_room(), 32);
        }
    }
    a.settle(&b)?;
    assert_eq!(target.bytes(), Vec::from_iter(0..=255));
    Ok(())
}

pub fn unsignaled_requests_cannot_jam(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair_with(|qp| qp.limits.send_depth = 4)?;
    let target = b.memory(&[0; 200], Access::WRITE)?;
    let deadline = Instant::now() + PATIENCE;
    for index in 0..200 {
        let byte = [index as u8];
        let request = || Request::write(&byte, target.remote().at(index)).signaled(false);
        while let Err(refused) = a.qp().post(request()) {
            assert_eq!(refused.error, PostError::QueueFull);
            assert!(Instant::now() < deadline, "polling makes no room");
            a.expect_nothing();
            std::thread::yield_now();
        }
    }
    while a.qp().send_room() == 0 {
        assert!(Instant::now() < deadline, "polling makes no room");
        a.expect_nothing();
    }
    a.settle(&b)?;
    assert_eq!(target.bytes(), Vec::from_iter(0..200));
    Ok(())
}

/// A fenced write forwards what the read before it fetched, and overwrites what that read reads.
pub fn fence(rig: &Rig) -> Outcome {
    const LEN: usize = 20_000;
    let (mut a, b) = rig.pair()?;
    for round in 0..4 {
        let old = pattern(round, 2 * LEN);
        let (target, relay) = (b.memory(&old, ALL_RIGHTS)?, a.memory(&[0; LEN], Access::NONE)?);
        let mut qp = a.qp();
        let mut batch = qp.batch();
        batch.post(Request::read(relay.sink(..)?, target.remote()).signaled(false))?;
        let halfway = target.remote().at(LEN as u64 / 2);
        batch.post(Request::write(relay.source(..)?, halfway).fenced())?;
        batch.ring();
        a.expect(0, Operation::Write, LEN);
        a.settle(&b)?;
        let mut expected = old;
        expected.copy_within(..LEN, LEN / 2);
        assert_same(&target.bytes(), &expected, "the moved bytes");
    }
    Ok(())
}

pub fn deferred_requests_leave_with_the_next_doorbell(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let target = b.memory(&[0; 32], Access::WRITE)?;
    let (words, to) = ([1, 2, 3, 4].map(u64::to_ne_bytes), target.remote());
    let write = |id: u64| Request::write(&words[id as usize], to.at(8 * id)).id(id);
    let room = a.qp().send_room();
    (0..2).try_for_each(|id| a.qp().post_deferred(write(id)))?;
    assert_eq!(a.qp().send_room(), room - 2);
    a.qp().ring_deferred();
    (0..2).for_each(|id| drop(a.expect(id, Operation::Write, 8)));

    a.qp().post_deferred(write(2))?;
    a.qp().post(write(3))?;
    (2..4).for_each(|id| drop(a.expect(id, Operation::Write, 8)));
    a.settle(&b)?;
    assert_eq!(target.bytes(), words.concat());
    Ok(())
}

/// Whichever kind of post finds the queue full of deferred requests, polling then makes room.
pub fn deferred_requests_cannot_jam(rig: &Rig) -> Outcome {
    const DEPTH: u64 = 4;
    let (mut a, b) = rig.pair_with(|qp| qp.limits.send_depth = DEPTH as u32)?;
    let target = b.memory(&[0; 8], Access::WRITE)?;
    let write = |id| Request::write(&[1; 8], target.remote()).id(id);
    for kind in ["deferred", "plain", "batch"] {
        (0..DEPTH).try_for_each(|id| a.qp().post_deferred(write(id)))?;
        let posted = match kind {
            "deferred" => a.qp().post_deferred(write(DEPTH)),
            "plain" => a.qp().post(write(DEPTH)),
            _ => a.qp().batch().post(write(DEPTH)),
        };
        assert_eq!(posted.unwrap_err().error, PostError::QueueFull, "{kind}");
        (0..DEPTH).for_each(|id| drop(a.expect(id, Operation::Write, 8)));
    }
    Ok(())
}

pub fn batch(rig: &Rig) -> Outcome {
    const DEPTH: u64 = 13;
    let (mut a, b) = rig.pair_with(|qp| qp.limits.send_depth = DEPTH as u32)?;
    let target = b.memory(&[0; 8 * DEPTH as usize], Access::WRITE)?;
    for size in 0..=DEPTH {
        let mut qp = a.qp();
        let mut batch = qp.batch();
        for index in 0..size {
            let word = (size * 100 + index).to_ne_bytes();
            batch.post(Request::write(&word, target.remote().at(8 * index)).id(index))?;
        }
        // A refusal leaves the earlier requests standing.
        let refused = batch.post(Request::write(&[0; 65], target.remote())).unwrap_err();
        assert_eq!(refused.error, PostError::InlineTooLong);
        drop(batch);
        (0..size).for_each(|index| drop(a.expect(index, Operation::Write, 8)));
        a.settle(&b)?;
        (0..size).for_each(|index| assert_eq!(target.word(index as usize), size * 100 + index));
    }
    Ok(())
}

pub fn smallest_queues(rig: &Rig) -> Outcome {
    let mut a = rig.near.end(|qp| {
        (qp.limits.send_depth, qp.limits.receive_depth, qp.limits.inline) = (1, 0, 0);
    })?;
    let mut b = rig.far.end(|qp| (qp.limits.send_depth, qp.limits.receive_depth) = (1, 1))?;
    a.connect(&mut b)?;
    assert_eq!(a.qp().post_receive(0, ()).unwrap_err().error, PostError::QueueFull);
    for id in 0..20 {
        b.qp().post_receive(id, ())?;
        a.qp().post(Request::send_with_immediate((), id as u32).id(id))?;
        a.expect(id, Operation::SendWithImmediate, 0);
        assert_eq!(b.expect(id, Operation::Receive, 0).immediate, Some(id as u32));
    }
    Ok(())
}

/// The peer says "not ready" until it has a receive, and what is behind the send waits too.
pub fn send_waits_for_a_receive(rig: &Rig) -> Outcome {
    let (mut a, mut b) = rig.pair()?;
    let len = 2 * a.mtu() + 1;
    let (source, target) = (a.memory(&pattern(1, len), Access::NONE)?, vec![0; len]);
    let (sent, written) = (b.memory(&target, Access::NONE)?, b.memory(&target, Access::WRITE)?);
    a.qp().post(Request::write((), written.remote()).id(1))?;
    a.qp().post(Request::send(source.source(..)?).id(2))?;
    a.qp().post(Request::write_with_immediate(source.source(..)?, written.remote(), 7).id(3))?;

    let rounds = [
        (2, Operation::Send, Operation::Receive),
        (3, Operation::WriteWithImmediate, Operation::ReceiveWrite),
    ];
    a.expect(1, Operation::Write, 0);
    for (id, ours, theirs) in rounds {
        // Long enough for several refusals, each of which asks for 640 µs.
        assert!(a.cq.wait(std::time::Duration::from_millis(10))?.is_none());
        b.qp().post_receive(id, sent.sink(..)?)?;
        a.expect(id, ours, len);
        b.expect(id, theirs, len);
    }
    assert_same(&sent.bytes(), &source.bytes(), "the send");
    assert_same(&written.bytes(), &source.bytes(), "the write");
    Ok(())
}
