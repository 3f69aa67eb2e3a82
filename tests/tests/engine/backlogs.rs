//! Operations that are queued, and so never wait and can be cancelled.

use std::time::Duration;

use bellpull::ErrorKind::{Cancelled, Closed, InvalidInput, OutOfBounds, QueueFull, Revoked};
use bellpull::{Event, Layout, Pages, Reduce, Signal};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::rig::{Origin, Setting, Stalled, contents, poll_until, refused, uncertain};

const PAGE: usize = 4096;
/// Several times what a backlog has in flight.
const LONG: usize = 12 << 20;

fn shallow(setting: &Setting) -> Setting {
    setting.with(|setting| setting.peer.depth = 4)
}

pub fn every_kind_gives_what_start_does(setting: &Setting) -> Outcome {
    const LEN: usize = 100 * PAGE;
    let (target, mut origin) = shallow(setting).pair(LEN + 8)?;
    let engine = origin.worker.engine().clone();
    let (ours, pool) = (engine.allocate(LEN)?, engine.create_buffers(1, LEN)?);
    let (indices, all) = (Vec::from_iter((0..100).rev()), Layout::strided(100, PAGE, PAGE));
    let pages = Pages::new(&indices, PAGE, PAGE);
    let (front, back) = (ours.span(..PAGE)?, ours.span(PAGE..)?);
    for kind in 0..7 {
        let (bytes, (mut peer, key)) = (pattern(kind, LEN), origin.peer()?);
        ours.write(0, &bytes)?;
        let (span, signal) = (ours.span(..)?, Signal::set(key, LEN, kind));
        let put = match kind {
            0 => peer.put(key, 0, &bytes).queue(),
            1 => peer.put(key, 0, span).queue(),
            2 => peer.put_strided(key, 0, all, &bytes, all).queue(),
            3 => peer.put_vectored(key, &[(PAGE, back), (0, front)]).queue(),
            4 => peer.put_pages(key, 0, pages, span, pages).queue(),
            5 => peer.put_with_signal(key, 0, &bytes, signal).queue(),
            _ => peer.put_pages_with_signal(key, 0, pages, span, pages, signal).queue(),
        }?;
        if kind >= 5 {
            poll_until(&mut origin.worker, |_| target.word(LEN / 8) == kind);
            assert_same(&target.bytes()[..LEN], &bytes, "the data before a signal");
        }
        origin.worker.wait(put)?;
        assert_same(&target.bytes()[..LEN], &bytes, format!("a put of kind {kind}"));

        ours.write(0, &[0; LEN])?;
        let (mut peer, key) = origin.peer()?;
        let get = match kind % 4 {
            0 => peer.get(key, 0, span).queue(),
            1 => peer.get_strided(key, 0, all, span, all).queue(),
            2 => peer.get_vectored(key, &mut [(PAGE, back), (0, front)]).queue(),
            _ => peer.get_pages(key, 0, pages, span, pages).queue(),
        }?;
        let buffer = peer.get(key, 0, pool.take().expect("the buffer")).queue()?;
        let value = peer.get_value::<u16>(key, 3).queue()?;
        assert_eq!(peer.wait(value)?.to_le_bytes(), bytes[3..5]);
        assert_same(&peer.wait(buffer)?, &bytes, "a get into a buffer");
        peer.wait(get)?;
        assert_same(&contents(&ours), &bytes, format!("a get of kind {kind}"));
    }
    Ok(())
}

pub fn keep_atomics_flushes_and_fences_in_order(setting: &Setting) -> Outcome {
    const LEN: usize = 5 << 20;
    let (target, mut origin) = shallow(setting).pair(LEN + 8)?;
    let (mut peer, key) = origin.peer()?;
    let long = peer.put(key, 0, &pattern(1, LEN)).queue()?;
    let adds = Vec::from_iter((0..20).map(|_| peer.fetch_add(key, LEN, 1).queue()));
    let flush = peer.start_flush();
    assert_eq!(peer.fetch_add(key, LEN, 1).wait()?, 20, "an ordinary call has passed the backlog");
    for (count, add) in (0..).zip(adds) {
        assert_eq!(peer.wait(add?)?, count);
    }
    peer.wait(flush)?;
    assert_same(&target.bytes()[..LEN], &pattern(1, LEN), "what the flush covers");
    drop((long, peer.put(key, 0, &pattern(2, LEN)).queue()?));
    peer.fence()?;
    peer.put(key, LEN - 8, 7u64).post()?;
    drop(peer.put(key, 0, &pattern(3, LEN - 8)).queue()?);
    origin.worker.flush()?;
    assert_eq!(target.word(LEN / 8 - 1), 7);
    assert_same(&target.bytes()[..LEN - 8], &pattern(3, LEN - 8), "what a dropped request put");
    Ok(())
}

pub fn a_stalled_peer_blocks_nothing(setting: &Setting) -> Outcome {
    let (mut stalled, Origin { mut worker, id, key, .. }) =
        Stalled::new(&shallow(setting), 16 << 10)?;
    let mut puts = Vec::new();
    let full = loop {
        match worker.peer(id)?.put(&key, 8 * puts.len(), puts.len() as u64).queue() {
            Ok(put) => puts.push(put),
            Err(error) => break error,
        }
    };
    refused(Err::<(), _>(full), QueueFull);
    let flush = worker.peer(id)?.start_flush();
    assert_eq!(puts.len(), 3 + 1024, "the send queue's places, and the backlog's");
    refused(worker.peer(id)?.put(&key, 0, 1u64).within(Duration::ZERO).post(), QueueFull);

    let other = setting.target(8)?;
    let to_other = worker.connect(other.server.local_addr())?;
    let other_key = worker.peer(to_other)?.look_up("memory")?;
    worker.peer(to_other)?.put(&other_key, 0, 5u64).wait()?;

    refused(worker.cancel(puts.remove(100)), Cancelled);
    worker.announce(&puts[1000], 9)?;
    stalled.resume()?;
    assert_eq!(worker.next_event(PATIENCE), Some(Event::Ended(9)));
    worker.wait(flush)?;
    assert!(puts.iter().all(|put| matches!(worker.status(put), Some(Ok(())))));
    let due = |index| if index == 100 { 0 } else { index as u64 };
    assert!((0..1027).all(|index| stalled.target.word(index) == due(index)));
    Ok(())
}

pub fn a_cancelled_transfer_lands_nothing_later(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(LONG + 16)?;
    let ours = origin.worker.engine().allocate(LONG)?;
    ours.write(0, &vec![1; LONG])?;
    let (mut peer, key) = origin.peer()?;
    let long = peer.put_with_signal(key, 0, ours.span(..)?, Signal::set(key, LONG, 1)).queue()?;
    let other = peer.put(key, LONG + 8, 5u64).queue()?;
    uncertain(origin.worker.cancel(long), Cancelled);

    let landed = target.bytes()[..LONG].iter().filter(|&&byte| byte == 1).count();
    assert!((1..LONG).contains(&landed), "{landed} bytes have landed");
    target.memory.write(0, &vec![2; LONG])?;
    origin.worker.wait(other)?;
    origin.worker.flush()?;
    assert_same(&target.bytes()[..LONG], &vec![2; LONG], "the memory that was used again");
    assert_eq!([target.word(LONG / 8), target.word(LONG / 8 + 1)], [0, 5]);

    let (mut peer, key) = origin.peer()?;
    let get = peer.get(key, 0, ours.span(..)?).queue()?;
    let short = peer.get_value::<u64>(key, LONG + 8).queue()?;
    uncertain(origin.worker.cancel(get), Cancelled);
    ours.write(0, &vec![3; LONG])?;
    origin.worker.flush()?;
    assert_same(&contents(&ours), &vec![3; LONG], "the destination of a cancelled get");
    assert_eq!(origin.worker.cancel(short)?, 5, "it was too late");
    Ok(())
}

pub fn end_with_their_peer_or_their_key(setting: &Setting) -> Outcome {
    let (_stalled, Origin { mut worker, id, key, .. }) = Stalled::new(&shallow(setting), LONG)?;
    let (ours, pool) = (worker.engine().allocate(LONG)?, worker.engine().create_buffers(1, 100)?);
    let mut peer = worker.peer(id)?;
    let begun = peer.put(&key, 0, ours.span(..)?).queue()?;
    let waiting = peer.put(&key, 0, pool.take().expect("the buffer")).queue()?;
    let flush = peer.start_flush();
    refused(peer.put(&key, LONG, 1u8).queue(), OutOfBounds);
    refused(peer.get(&key, 0, &mut [0u8; 100]).queue(), InvalidInput);
    refused(peer.atomic(&key, 0, Reduce::Max, 1u64).queue(), InvalidInput);
    worker.abort(id)?;
    uncertain(worker.wait(begun), Closed);
    let failure = worker.wait(waiting).expect_err("its peer is gone");
    assert!(failure.buffer.is_some() && !failure.error.may_have_applied());
    assert_eq!(worker.wait(flush).map_err(|error| error.kind()), Err(Closed));

    let (target, mut origin) = setting.pair(LONG)?;
    let part = target.memory.grant(..8, bellpull::Access::WRITE)?;
    let ours = origin.worker.engine().allocate(LONG)?;
    let (mut peer, key) = origin.peer()?;
    let doomed = peer.unpack(&part.pack())?;
    let (long, late) =
        (peer.put(key, 0, ours.span(..)?).queue()?, peer.put(&doomed, 0, 1u64).queue()?);
    part.revoke()?;
    poll_until(&mut target.engine.worker()?, |_| doomed.is_revoked());
    refused(origin.worker.wait(late), Revoked);
    Ok(origin.worker.wait(long)?)
}
