//! The ways to learn that an operation is complete.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bellpull::ErrorKind::{Closed, InvalidInput, QueueFull};
use bellpull::{Event, Peer, RemoteKey, Request};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::rig::{Setting, Stalled, poll_until, refused, rounds, uncertain, wrs_posted};

/// A model acknowledges a write some time before it places it. So there, each way fails if it
/// takes the acknowledgement for the end.
pub fn means_visible(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(3000)?;
    let counter = origin.worker.counter();
    let mut counted = 0;
    for round in 0..rounds(240) {
        let data = pattern(round as u64, [8, 3000][round % 2]);
        let (mut peer, key) = origin.peer()?;
        let put = peer.put(key, 0, &data);
        match round / 2 % 8 {
            0 => put.wait()?,
            1 => put.post().and_then(|()| peer.flush())?,
            2 => put.post().and_then(|()| origin.worker.flush())?,
            3 => put.start().and_then(|request| peer.wait(request))?,
            4 => {
                let request = put.start()?;
                poll_until(&mut origin.worker, |worker| worker.test(&request));
            }
            5 => {
                counted += 1;
                put.count(&counter)?;
                origin.worker.wait_for_count(&counter, counted)?;
            }
            6 => {
                put.post()?;
                let flushed = peer.start_flush();
                peer.wait(flushed)?;
            }
            _ => {
                let _request = put.start_as(9)?;
                assert_eq!(origin.worker.next_event(PATIENCE), Some(Event::Ended(9)));
            }
        }
        assert_same(&target.bytes()[..data.len()], &data, format_args!("round {round}"));
    }
    let (mut peer, key) = origin.peer()?;
    peer.put(key, 0, 77u64).post()?;
    origin.worker.close(origin.id)?;
    assert_eq!(target.word(0), 77, "closing flushes");
    Ok(())
}

pub fn a_started_flush_ends_with_its_work(setting: &Setting) -> Outcome {
    for resumed in [true, false] {
        let (mut stalled, mut origin) = Stalled::new(setting, 8)?;
        let (mut peer, key) = origin.peer()?;
        let nothing = peer.start_flush();
        peer.put(key, 0, 7u64).post()?;
        let flushed = peer.start_flush();
        assert!(origin.worker.test(&nothing) && !origin.worker.test(&flushed));
        if resumed {
            stalled.resume()?;
            origin.worker.wait(flushed)?;
            assert_eq!(stalled.target.word(0), 7);
        } else {
            origin.worker.abort(origin.id)?;
            uncertain(origin.worker.wait(flushed), Closed);
        }
    }
    Ok(())
}

/// Puts 1 to each word from the second on until the queue is full, and then starts many flushes.
/// Gives the number of puts too.
fn fill_and_flush(peer: &mut Peer<'_>, key: &RemoteKey) -> (usize, Vec<Request<()>>) {
    let mut put = |word: usize| peer.put(key, 8 * word, 1u64).within(Duration::ZERO).post();
    let (puts, error) = (0..).find_map(|puts| Some((puts, put(puts + 1).err()?))).unwrap();
    assert_eq!(error.kind(), QueueFull, "{error}");
    (puts, Vec::from_iter((0..100).map(|_| peer.start_flush())))
}

pub fn started_flushes_share_the_last_place_of_a_full_queue(setting: &Setting) -> Outcome {
    for depth in [4, 9] {
        let (mut stalled, mut origin) = Stalled::new(&setting.with(|s| s.peer.depth = depth), 128)?;
        let (mut peer, key) = origin.peer()?;
        let (puts, flushes) = fill_and_flush(&mut peer, key);
        assert!(!flushes.iter().any(|flush| origin.worker.test(flush)));
        assert_eq!(puts, depth as usize - 1);
        assert!(wrs_posted(&origin.worker) <= depth.into());
        stalled.resume()?;
        for flush in flushes.into_iter().rev() {
            origin.worker.wait(flush)?;
            assert!((1..=puts).all(|index| stalled.target.word(index) == 1));
        }
    }
    Ok(())
}

/// The second connection's atomic waits for the first's, and must not be rung by a flush.
pub fn started_flushes_wait_behind_a_held_doorbell(setting: &Setting) -> Outcome {
    let setting = setting.with(|s| s.peer.depth = 8);
    let (mut stalled, mut origin) = Stalled::new(&setting, 128)?;
    let address = stalled.target.server.local_addr();
    let second = origin.worker.connect_with(address, &setting.peer)?;
    origin.worker.peer(origin.id)?.fetch_add(&origin.key, 0, 1).post()?;
    let (mut peer, key) = (origin.worker.peer(second)?, &origin.key);
    let held = peer.fetch_add(key, 0, 2).within(Duration::ZERO).start()?;
    let mut flushes = vec![peer.start_flush()];
    peer.put(key, 120, 1u64).post()?;
    flushes.push(peer.start_flush());
    let (puts, later) = fill_and_flush(&mut peer, key);

    assert!(!flushes.iter().chain(&later).any(|flush| origin.worker.test(flush)));
    let mut witness = setting.origin(address)?;
    let (mut peer, key) = witness.peer()?;
    assert_eq!(peer.fetch_add(key, 0, 0).wait()?, 0, "the held atomic has not been rung");

    stalled.resume()?;
    flushes.into_iter().try_for_each(|flush| origin.worker.wait(flush))?;
    assert_eq!([0, 15].map(|index| stalled.target.word(index)), [3, 1]);
    later.into_iter().try_for_each(|flush| origin.worker.wait(flush))?;
    assert!(puts > 0 && (1..=puts).all(|index| stalled.target.word(index) == 1));
    assert_eq!(origin.worker.wait(held)?, 1);
    Ok(())
}

/// Each put is followed by flushes, in a batch and out of one. The longer runs overfill the queue.
pub fn each_started_flush_covers_the_puts_before_it(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.with(|s| s.peer.depth = 8).pair(8 * 30)?;
    for (value, (count, batched)) in (1u64..).zip([(2, true), (30, true), (30, false)]) {
        let (mut peer, key) = origin.peer()?;
        let mut flushes = Vec::new();
        let mut post = |peer: &mut Peer<'_>| {
            (0..count).try_for_each(|index| {
                peer.put(key, 8 * index, value).post()?;
                flushes.extend([(); 3].map(|()| (index, peer.start_flush())));
                Outcome::Ok(())
            })
        };
        if batched { peer.batch(post) } else { post(&mut peer) }?;
        if count == 2 {
            assert_eq!(wrs_posted(&origin.worker), 2, "a flush would have rung in the batch");
        }
        for (last, flush) in flushes {
            origin.worker.wait(flush)?;
            assert!((0..=last).all(|index| target.word(index) == value), "flush {last} of {count}");
        }
    }
    Ok(())
}

pub fn counters(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.with(|s| s.peer.depth = 8).pair(8 * 50)?;
    let (puts, gets) = (origin.worker.counter(), origin.worker.counter());
    let pool = origin.worker.engine().create_buffers(50, 100)?;
    for index in 0..50 {
        let (mut peer, key) = origin.peer()?;
        peer.put(key, 8 * index, 1u64).count(&puts)?;
        peer.get(key, 0, pool.take().unwrap()).count(&gets)?;
        peer.put(key, 8 * 50, 1u64).count(&puts).unwrap_err();
    }
    // Reading a counter is all that drives the worker here.
    let deadline = Instant::now() + PATIENCE;
    while origin.worker.count(&puts)? < 50 {
        assert!(Instant::now() < deadline);
        std::thread::yield_now();
    }
    assert!((0..50).all(|index| target.word(index) == 1));
    origin.worker.wait_for_count(&gets, 50)?;
    assert_eq!((origin.worker.count(&puts)?, pool.available()), (50, 50));
    refused(origin.worker.wait_for_count(&puts, 51), InvalidInput);
    Ok(())
}

pub fn events(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8 * 300)?;
    let mut requests = Vec::new();
    for index in 0..300 {
        target.memory.store(8 * index, 1000 + index as u64)?;
        let (mut peer, key) = origin.peer()?;
        requests.push(Some(peer.get_value::<u64>(key, 8 * index).start_as(index as u64)?));
    }
    let mut ended = BTreeSet::new();
    while ended.len() < 300 {
        let Some(Event::Ended(id)) = origin.worker.next_event(PATIENCE) else { panic!("no end") };
        assert!(ended.insert(id), "{id} ended twice");
        let request = requests[id as usize].take().unwrap();
        let value = origin.worker.within(Duration::ZERO, |worker| worker.wait(request))?;
        assert_eq!(value, 1000 + id);
    }
    assert_eq!(origin.worker.next_event(Duration::ZERO), None);

    drop(target.server);
    assert_eq!(origin.worker.next_event(PATIENCE), Some(Event::Disconnected(origin.id)));
    Ok(())
}
