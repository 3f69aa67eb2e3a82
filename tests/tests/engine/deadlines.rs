//! Calls that give up on a target that does not answer, and what becomes of their work.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use bellpull::ErrorKind::{QueueFull, TimedOut};
use bellpull::{Reduce, Signal};
use bellpull_tests::{Outcome, assert_same, pattern};

use crate::rig::{Setting, Stalled, refused, uncertain};

const BRIEF: Duration = Duration::from_millis(2);

pub fn end_every_wait(setting: &Setting) -> Outcome {
    let (mut stalled, mut origin) = Stalled::new(&setting.with(|s| s.peer.depth = 16), 4096)?;
    let (pool, counter) =
        (origin.worker.engine().create_buffers(2, 1000)?, origin.worker.counter());
    let (mut peer, key) = origin.peer()?;
    let mut untouched = [7u8; 100];

    uncertain(peer.put(key, 0, 1u64).within(BRIEF).wait(), TimedOut);
    uncertain(peer.get(key, 0, &mut untouched).within(BRIEF).wait(), TimedOut);
    uncertain(peer.fetch_add(key, 8, 2).within(Duration::ZERO).wait(), TimedOut);
    uncertain(peer.accumulate(key, 16, Reduce::Sum, &[3u64]).within(BRIEF).wait(), TimedOut);
    let mut buffer = pool.take().unwrap();
    buffer.copy_from_slice(&pattern(1, 1000));
    let failure = peer.put(key, 1000, buffer).within(BRIEF).wait().unwrap_err();
    assert!(failure.buffer.is_none() && pool.available() == 1, "the device still has the buffer");
    peer.put(key, 24, 4u64).count(&counter)?;
    let request = peer.put(key, 32, 5u64).start()?;

    let add = |_: &u64| peer.fetch_add(key, 40, 1).within(Duration::ZERO).post().is_ok();
    let accepted = (0..100).take_while(add).count() as u64;
    assert!((1..16).contains(&accepted), "{accepted}");
    refused(peer.put(key, 48, 6u64).within(BRIEF).post(), QueueFull);
    let failure = peer.get(key, 0, pool.take().unwrap()).within(BRIEF).start().unwrap_err();
    assert!(failure.error.kind() == QueueFull && failure.buffer.is_some());
    drop(failure);

    let (id, worker) = (origin.id, &mut origin.worker);
    uncertain(worker.within(BRIEF, |worker| worker.peer(id)?.flush()), TimedOut);
    uncertain(worker.within(BRIEF, |worker| worker.flush()), TimedOut);
    uncertain(worker.within(BRIEF, |worker| worker.wait_for_count(&counter, 1)), TimedOut);
    uncertain(worker.within(BRIEF, |worker| worker.wait(request)), TimedOut);
    refused(worker.wait_until(&stalled.target.memory, 0, BRIEF, |word| word != 0), TimedOut);
    assert_eq!(worker.next_event(BRIEF), None);

    stalled.resume()?;
    worker.flush()?;
    let words: Vec<_> = (0..7).map(|index| stalled.target.word(index)).collect();
    assert_eq!(words, [1, 2, 3, 4, 5, accepted, 0], "each ends once, and a refusal never");
    assert_same(&stalled.target.bytes()[1000..2000], &pattern(1, 1000), "the buffer");
    assert_eq!((untouched, pool.available(), worker.count(&counter)?), ([7; 100], 2, 1));
    Ok(())
}

/// An event loop posts with no time to wait, and must be able to try again.
pub fn never_part_data_from_their_signal(setting: &Setting) -> Outcome {
    for depth in [8, 9] {
        let (_stalled, mut origin) = Stalled::new(&setting.with(|s| s.peer.depth = depth), 16)?;
        let (mut peer, key) = origin.peer()?;
        let full = (0..depth).try_for_each(|_| {
            peer.put_with_signal(key, 8, 1u64, Signal::add(key, 0, 1)).within(Duration::ZERO).post()
        });
        refused(full, QueueFull);
    }
    Ok(())
}

/// The worker's CQ runs out of room before the send queue does.
pub fn never_part_data_from_their_signal_for_lack_of_credits(setting: &Setting) -> Outcome {
    for (credits, adds) in [(2, false), (3, true), (7, true), (7, false)] {
        let (mut stalled, mut origin) =
            Stalled::new(&setting.with(|s| s.max_outstanding = credits), 32)?;
        let sound = origin.worker.connect(stalled.target.server.local_addr())?;
        let (worker, key) = (&mut origin.worker, &origin.key);
        let (mut peer, mut accepted) = (worker.peer(origin.id)?, 0);
        let full = (1..=credits.into()).try_for_each(|round: u64| {
            let signal = if adds { Signal::add(key, 0, 1) } else { Signal::set(key, 0, round) };
            let put = peer.put_with_signal(key, 8, round, signal);
            put.within(Duration::ZERO).post().map(|()| accepted = round)
        });
        refused(full, QueueFull);

        // A peer that sits on all the credits must not keep another from its signals.
        while peer.put(key, 8, accepted).within(Duration::ZERO).post().is_ok() {}
        let mut peer = worker.peer(sound)?;
        let put = peer.put_with_signal(key, 24, 5u64, Signal::set(key, 16, 6));
        put.within(Duration::ZERO).post()?;
        peer.flush()?;

        stalled.resume()?;
        worker.flush()?;
        assert_eq!([0, 1, 2, 3].map(|word| stalled.target.word(word)), [accepted, accepted, 6, 5]);
    }
    Ok(())
}

pub fn end_with_their_call_although_it_panics(setting: &Setting) -> Outcome {
    let (_target, mut origin) = setting.pair(8)?;
    let panics = || origin.worker.within(Duration::ZERO, |_| resume_unwind(Box::new(())));
    catch_unwind::<_, ()>(AssertUnwindSafe(panics)).unwrap_err();
    let start = Instant::now();
    assert_eq!(origin.worker.next_event(BRIEF), None);
    assert!(start.elapsed() >= BRIEF, "the deadline has outlived its call");
    Ok(())
}
