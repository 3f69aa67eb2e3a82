//! Signals, and those who sleep until one comes.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use bellpull::ErrorKind::QueueFull;
use bellpull::{Access, Signal};
use bellpull_tests::{Outcome, PATIENCE, Task, assert_same, pattern};

use crate::rig::{Setting, Target, poll_until, refused, rounds, wrs_posted};

const LEN: usize = 4096;

pub fn wake_a_sleeper(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(LEN)?;
    let adds = target.engine.has_atomics();
    beside_a_sleeper(&target, rounds(50), |round, data| {
        let (mut peer, key) = origin.peer()?;
        let signal = match adds && round % 2 == 1 {
            true => Signal::add(key, 0, 1),
            false => Signal::set(key, 0, round),
        };
        Ok(peer.put_with_signal(key, 8, data, signal).post()?)
    })
}

pub fn from_the_owner(setting: &Setting) -> Outcome {
    let target = setting.target(LEN)?;
    let mut owner = target.engine.worker()?;
    let id = owner.loopback()?;
    let mut peer = owner.peer(id)?;
    let key = peer.unpack(&target.grant.pack())?;
    beside_a_sleeper(&target, 10, |_, data| {
        Ok(peer.put_with_signal(&key, 8, data, Signal::add(&key, 0, 1)).post()?)
    })
}

/// The worker that has the connection never sleeps, and another one does.
pub fn through_a_worker_that_only_polls(setting: &Setting) -> Outcome {
    let target = setting.target(LEN)?;
    let (mut poller, mut origin) = (target.engine.worker()?, setting.open()?.worker()?);
    let ((here, theirs), (there, ours)) =
        (poller.offer(&setting.peer)?, origin.offer(&setting.peer)?);
    poller.join(here, &ours)?;
    origin.join(there, &theirs)?;
    let key = origin.peer(there)?.unpack(&target.grant.pack())?;
    beside_a_sleeper(&target, 10, |round, data| {
        origin.peer(there)?.put_with_signal(&key, 8, data, Signal::set(&key, 0, round)).post()?;
        poll_until(&mut poller, |_| {
            origin.progress();
            target.word(LEN / 8 - 1) == round
        });
        Ok(())
    })
}

/// A sleeper also looks at its word now and then, which would hide a lost wake. So this watches for
/// the WR with which the target renews the credit that a wake has used.
pub fn come_whole_with_their_wake_however_full_the_queue(setting: &Setting) -> Outcome {
    let (target, engine) = (setting.target(LEN)?, setting.open()?);
    let home = engine.allocate(8)?.grant(.., Access::READ)?;
    let mut value = 0;
    for depth in [4, 7, 16] {
        let options = setting.with(|s| s.peer.depth = depth).peer;
        let (mut sleeper, mut origin) = (target.sleeper()?, engine.worker()?);
        let ((here, theirs), (there, ours)) = (sleeper.offer(&options)?, origin.offer(&options)?);
        sleeper.join(here, &ours)?;
        origin.join(there, &theirs)?;
        let back = sleeper.peer(here)?.unpack(&home.pack())?;
        let mut peer = origin.peer(there)?;
        let key = peer.unpack(&target.grant.pack())?;
        sleeper.arm();

        for (filled, len) in (0..depth).flat_map(|filled| [(filled, 8), (filled, 200)]) {
            // A read leaves its queue empty. The sleeper's also puts its credits in place.
            sleeper.peer(here)?.get_value::<u64>(&back, 0).wait()?;
            peer.get_value::<u64>(&key, 0).wait()?;
            let (before, wrs) = (target.bytes(), wrs_posted(&sleeper));
            (0..filled).try_for_each(|_| peer.put(&key, LEN - 8, 0u64).post())?;

            value += 1;
            let (data, signal) = (pattern(value, len), Signal::set(&key, 0, value));
            let what = format!("{len} bytes behind {filled} WRs of {depth}");
            let posted = peer.put_with_signal(&key, 8, &data, signal).within(Duration::ZERO).post();
            if posted.is_err() {
                refused(posted, QueueFull);
                assert!(filled > 0, "an empty queue refused {what}");
                peer.get_value::<u64>(&key, 0).wait()?;
                assert_same(&target.bytes(), &before, format_args!("refusing {what}"));
                peer.put_with_signal(&key, 8, &data, signal).within(Duration::ZERO).post()?;
            }
            poll_until(&mut sleeper, |sleeper| {
                sleeper.arm();
                wrs_posted(sleeper) > wrs
            });
            assert_eq!(target.word(0), value, "{what}");
            assert_same(&target.bytes()[8..][..len], &data, what);
        }
    }
    Ok(())
}

/// Has `send` put data behind the first word and bring that to each round's number. A thread that
/// has fallen asleep must then see both, and leaves the number in the last word.
fn beside_a_sleeper(
    target: &Target,
    rounds: usize,
    mut send: impl FnMut(u64, &[u8]) -> Outcome,
) -> Outcome {
    let mut sleeper = target.sleeper()?;
    let ((waiting, waiter), (seen, woken)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            for round in 1..=rounds as u64 {
                waiting.send(Task::current()?)?;
                let began = Instant::now();
                sleeper.wait_until(&target.memory, 0, PATIENCE / 3, |word| word == round)?;
                assert!(began.elapsed() < PATIENCE / 3, "only its deadline woke it");
                seen.send(target.bytes())?;
                target.memory.store(LEN - 8, round)?;
            }
            Outcome::Ok(())
        });
        for round in 1..=rounds as u64 {
            let data = pattern(round, LEN - 16);
            waiter.recv_timeout(PATIENCE)?.wait_until_asleep()?;
            send(round, &data)?;
            let found = woken.recv_timeout(PATIENCE)?;
            assert_same(&found[8..LEN - 8], &data, "what the signal announced");
        }
        watcher.join().unwrap()
    })
}

pub fn from_many_peers_add_up(setting: &Setting) -> Outcome {
    let (target, count) = (setting.target(8 + 3 * 8 * 100)?, rounds(100));
    let mut sleeper = target.sleeper()?;
    thread::scope(|scope| {
        let mut senders = Vec::new();
        for rank in 0..3 {
            let mut origin = setting.origin(target.server.local_addr())?;
            senders.push(scope.spawn(move || {
                for index in rank * count..(rank + 1) * count {
                    let (mut peer, key) = origin.peer()?;
                    peer.put_with_signal(key, 8 + 8 * index, 1u64, Signal::add(key, 0, 1))
                        .post()?;
                }
                Outcome::Ok(origin.worker.close(origin.id)?)
            }));
        }
        let mut announced = 0;
        while announced < 3 * count as u64 {
            announced = sleeper.wait_until(&target.memory, 0, PATIENCE, |word| word > announced)?;
            let landed: u64 = (1..=3 * count).map(|index| target.word(index)).sum();
            assert!(landed >= announced, "{announced} signals for {landed} puts");
        }
        senders.into_iter().try_for_each(|sender| sender.join().unwrap())
    })
}
