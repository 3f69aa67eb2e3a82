//! Resetting a queue pair, so that it can be used again.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use bellpull::verbs::{
    AbortHandle, Access, Fault, Operation, PostError, Region, Remote, Request, Status,
};
use bellpull_tests::{Outcome, PATIENCE};

use crate::addresses::exchange;
use crate::datagrams::{self, Station};
use crate::events::is_readable;
use crate::rig::{End, Rig};

fn reconnect(rig: &Rig, a: &mut End, b: &mut End) -> Outcome {
    rig.near.within(|| Ok(a.cq.reset_qp(a.id)?))?;
    rig.far.within(|| Ok(b.cq.reset_qp(b.id)?))?;
    a.connect(b)
}

/// Takes every completion that is waiting, and returns their ids in ascending order.
fn drain(end: &mut End) -> Outcome<Vec<u64>> {
    let mut ids = Vec::new();
    while let Some(done) = end.cq.poll()? {
        assert!(done.queue_pair == end.id && done.buffer.is_some(), "{done:?}");
        ids.push(done.id);
    }
    ids.sort_unstable();
    Ok(ids)
}

/// Each life ends at another place in the rings, some of them after a whole lap.
pub fn a_failed_connection_works_again(rig: &Rig) -> Outcome {
    let (mut a, mut b) =
        rig.pair_with(|qp| (qp.limits.send_depth, qp.limits.receive_depth) = (4, 4))?;
    for messages in [0, 1, 5, 11, 70] {
        for id in 0..messages {
            b.qp().post_receive(id, ())?;
            a.qp().post(Request::send_with_immediate((), id as u32).id(id))?;
            a.expect(id, Operation::SendWithImmediate, 0);
            assert_eq!(b.expect(id, Operation::Receive, 0).immediate, Some(id as u32));
        }
        a.qp().post(Request::write(b"no key", Remote::default()))?;
        assert_eq!(a.next().status, Status::RemoteAccess);

        reconnect(rig, &mut a, &mut b)?;
        for end in [&mut a, &mut b] {
            assert!(end.qp().failure().is_none());
            assert_eq!((end.qp().send_room(), end.device.next_event()?), (4, None));
            end.expect_nothing();
        }
        exchange(&mut a, &b)?;
        exchange(&mut b, &a)?;
    }
    Ok(())
}

/// At the reset some requests have CQEs that nobody polled, some wait in the device, and one has
/// had no doorbell. The new life uses the same places in the rings.
pub fn every_buffer_comes_back_once(rig: &Rig) -> Outcome {
    let (mut a, mut b) = rig.pair()?;
    let (pool, theirs) = (a.domain.create_buffers(7, 8)?, b.domain.create_buffers(1, 8)?);
    for _ in 0..3 {
        (0..3).try_for_each(|id| a.qp().post_receive(id, pool.take().unwrap()))?;
        b.qp().post(Request::send(b"old life"))?;
        b.expect(0, Operation::Send, 8);
        b.qp().post_receive(0, theirs.take().unwrap())?;
        (3..6).try_for_each(|id| a.qp().post(Request::send(pool.take().unwrap()).id(id)))?;
        a.qp().post_deferred(Request::send(pool.take().unwrap()).id(6))?;
        b.expect(0, Operation::Receive, 8);

        reconnect(rig, &mut a, &mut b)?;
        a.qp().post_receive(100, ())?;
        assert_eq!(drain(&mut a)?, [0, 1, 2, 3, 4, 5, 6]);
        assert_eq!(pool.available(), 7);

        b.qp().post(Request::send_with_immediate((), 9))?;
        b.expect(0, Operation::SendWithImmediate, 0);
        assert_eq!(a.expect(100, Operation::Receive, 0).immediate, Some(9));
        a.expect_nothing();
    }
    Ok(())
}

/// A requester that remembered the read would take the atomic's answer for one of its responses.
pub fn amid_a_read(rig: &Rig) -> Outcome {
    /// Far more than a responder sends in one step.
    const LONG: usize = 4 << 20;
    let mut a = rig.far.end(|qp| qp.path_settings.ack_timeout = Some(Duration::from_secs(4)))?;
    let mut b = rig.near.clone().stalling().end(|_| {})?;
    a.connect(&mut b)?;
    let (sink, source) =
        (a.memory(&vec![0; LONG], Access::NONE)?, b.memory(&vec![1; LONG], Access::READ)?);
    a.qp().post(Request::read(sink.sink(..)?, source.remote()).id(1))?;
    let start = Instant::now();
    while sink.word(0) == 0 {
        assert!(start.elapsed() < PATIENCE, "the read has not begun");
        b.device.progress();
        assert!(a.cq.wait(Duration::from_millis(20))?.is_none(), "the read has ended");
    }
    rig.far.within(|| Ok(a.cq.reset_qp(a.id)?))?;
    let done = a.next();
    assert_eq!((done.id, done.status), (1, Status::Flushed));
    drop((b, source));

    let mut b = rig.near.end(|_| {})?;
    a.connect(&mut b)?;
    if a.has_atomics() {
        let word = b.memory(&7_u64.to_ne_bytes(), Access::ATOMIC)?;
        a.qp().post(Request::fetch_add(sink.sink(..8)?, word.remote(), 1).id(2))?;
        a.expect(2, Operation::FetchAdd, 8);
        assert_eq!((sink.word(0), word.word(0)), (7, 8));
    }
    exchange(&mut a, &b)
}

pub fn datagrams_flow_again(rig: &Rig) -> Outcome {
    let (mut a, mut b, mut to_b) = datagrams::pair(rig)?;
    for has_failed in [false, true, false] {
        (0..3).try_for_each(|id| b.listen(id))?;
        b.end.cq.arm()?;
        a.say(b"never polled", &to_b)?;
        assert!(is_readable(&b.end.cq, PATIENCE));
        // A device may send this without a doorbell, so nobody may be able to receive it.
        let (mut unsent, nowhere) = (a.pool.take().unwrap(), to_b.with_queue_pair(0xFFFF, 0)?);
        unsent.set_len(8)?;
        a.qp().post_deferred(Request::send(unsent).id(4), &nowhere)?;
        a.listen(3)?;
        if has_failed {
            b.qp().abort()?;
        }
        rig.near.within(|| Ok(a.end.cq.reset_qp(a.end.id)?))?;
        rig.far.within(|| Ok(b.end.cq.reset_qp(b.end.id)?))?;
        assert_eq!((drain(&mut a.end)?, drain(&mut b.end)?), (vec![3, 4], vec![0, 1, 2]));
        assert_eq!([&a, &b].map(|it| it.pool.available()), [Station::BUFFERS; 2]);

        // The sender's handle outlasts its reset. The receiver may have a new number.
        to_b = to_b.with_queue_pair(b.qp().endpoint().number, datagrams::QKEY)?;
        b.listen(10)?;
        a.say(b"new life", &to_b)?;
        let sender = b.hear(10, b"new life").sender().unwrap();
        assert_eq!(sender.number, a.qp().endpoint().number);
    }
    Ok(())
}

/// On rxe the flush runs in a task of its own, which races with the reset.
pub fn amid_a_flush(rig: &Rig) -> Outcome {
    let (mut a, _b, to_b) = datagrams::pair(rig)?;
    for round in 0..32 {
        let ids = Vec::from_iter(0..1 + round % 8);
        for &id in &ids {
            let mut buffer = a.pool.take().unwrap();
            buffer.set_len(8)?;
            a.qp().post_deferred(Request::send(buffer).id(id), &to_b)?;
        }
        a.end.cq.reset_qp(a.end.id)?;
        assert_eq!(drain(&mut a.end)?, ids);
        a.say(b"alive", &to_b)?;
    }
    Ok(())
}

/// Its CQEs lie among those of a neighbour, which must all arrive, and in order.
pub fn the_neighbours_are_spared(rig: &Rig) -> Outcome {
    let (mut a, mut b) = rig.pair()?;
    let (first, mut c) = (a.id, rig.far.end(|_| {})?);
    a.id = a.cq.create_qp(&a.domain, &Default::default())?;
    a.connect(&mut c)?;
    for id in 0..6 {
        let (qp, peer) = if id % 2 == 0 { (first, &mut b) } else { (a.id, &mut c) };
        a.cq.qp(qp)?.post_receive(id, ())?;
        peer.qp().post(Request::send(()))?;
        peer.expect(0, Operation::Send, 0);
    }
    a.cq.reset_qp(first)?;
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..6)
        .map(|_| a.cq.wait(PATIENCE).unwrap().unwrap())
        .partition(|it| it.queue_pair == first);
    assert!(ours.iter().map(|it| it.id).eq([0, 2, 4]), "{ours:?}");
    assert!(
        theirs.iter().map(|it| (it.id, it.status)).eq([1, 3, 5].map(|id| (id, Status::Success)))
    );
    a.expect_nothing();
    exchange(&mut a, &c)
}

pub fn an_abort_handle_serves_the_next_life(rig: &Rig) -> Outcome {
    let mut a = rig.near.end(|_| {})?;
    let handle = a.qp().abort_handle();
    for id in 0..3 {
        a.cq.reset_qp(a.id)?;
        assert_eq!(a.qp().post(Request::send(())).unwrap_err().error, PostError::NotConnected);
        a.qp().post_receive(id, ())?;
        assert!(a.cq.wait(Duration::from_millis(1))?.is_none());
        handle.abort()?;
        let done = a.next();
        assert_eq!((done.id, done.status), (id, Status::Flushed));
    }
    Ok(())
}

/// The reset ends the last request that uses a dropped region, and so drops the region's owner.
pub fn memory_that_it_frees_may_abort(rig: &Rig) -> Outcome {
    struct Aborts(AbortHandle, mpsc::Sender<bool>);

    impl Drop for Aborts {
        fn drop(&mut self) {
            self.1.send(self.0.abort().is_ok()).ok();
        }
    }

    let (mut a, backing, (tell, told)) = (rig.near.end(|_| {})?, Region::new(8)?, mpsc::channel());
    let aborts = Aborts(a.qp().abort_handle(), tell);
    // SAFETY: the owner keeps the bytes mapped, and no reference to them is ever made.
    let region = unsafe { Region::from_raw_parts(backing.as_ptr(), 8, (backing, aborts)) };
    let inbox = a.domain.register(&region, .., Access::NONE)?;
    a.qp().post_receive(0, inbox.sink(..)?)?;
    drop((inbox, region));
    assert!(told.try_recv().is_err(), "it was freed in flight");
    let reset = thread::spawn(move || a.cq.reset_qp(a.id));
    assert_eq!(told.recv_timeout(PATIENCE), Ok(true), "the abort never returns");
    Ok(reset.join().unwrap()?)
}

/// Whichever of its commands fails, no buffer is lost, and the next try works.
pub fn a_failed_reset_can_be_repeated(rig: &Rig) -> Outcome {
    const MOST_COMMANDS: u32 = 10;
    let mut failed = Vec::new();
    for command in 1..=MOST_COMMANDS {
        let (mut a, mut b) = rig.pair()?;
        let pool = a.domain.create_buffers(1, 8)?;
        a.qp().post_receive(7, pool.take().unwrap())?;
        a.device.inject(Fault::FailCommand(command.try_into()?))?;
        if a.cq.reset_qp(a.id).is_err() {
            failed.push(command);
            reconnect(rig, &mut a, &mut b)?;
            assert_eq!(drain(&mut a)?, [7], "command {command}");
            exchange(&mut a, &b)?;
        }
    }
    assert!(failed.len() >= 3 && !failed.contains(&MOST_COMMANDS), "{failed:?}");
    Ok(())
}
