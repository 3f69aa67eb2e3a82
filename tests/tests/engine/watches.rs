//! The one wait: interrupts, watched words and listeners, beside messages and completions.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use bellpull::ErrorKind::{InvalidInput, Misaligned, NotFound, OutOfBounds};
use bellpull::tokio::AsyncWorker;
use bellpull::{Event, Listener, PeerId, Signal, Worker};
use bellpull_tests::{Outcome, PATIENCE, Task, allocations_in, assert_same, pattern};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tokio::time::timeout;

use crate::event_loops::{block_on, is_readable};
use crate::rig::{ALL, Setting, refused, rounds};

const NOW: Duration = Duration::ZERO;

/// Has `cause` run while a thread sleeps in `next_event`, and gives the event that woke it.
fn woken_by(worker: &mut Worker, cause: impl FnOnce() -> Outcome) -> Outcome<Event> {
    let (waiting, waiter) = mpsc::channel();
    thread::scope(|scope| {
        let sleeper = scope.spawn(move || {
            waiting.send(Task::current()?)?;
            let began = Instant::now();
            let event = worker.next_event(PATIENCE / 3);
            assert!(began.elapsed() < PATIENCE / 3, "only its deadline woke it");
            Ok(event.expect("an event"))
        });
        waiter.recv_timeout(PATIENCE)?.wait_until_asleep()?;
        cause()?;
        sleeper.join().unwrap()
    })
}

/// Starts a client, which the listener's owner must accept or refuse.
fn dial(
    setting: &Setting,
    listener: &Listener,
) -> Outcome<thread::JoinHandle<bellpull::Result<(Worker, PeerId)>>> {
    let (mut client, address) = (setting.open()?.worker()?, listener.local_addr());
    Ok(thread::spawn(move || client.connect(address).map(|id| (client, id))))
}

fn await_client(listener: &Listener) -> Outcome {
    let fds = &mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)];
    assert_eq!(poll(fds, PollTimeout::try_from(PATIENCE)?)?, 1, "no client came");
    Ok(())
}

pub fn an_interrupt_wakes_a_sleeper(setting: &Setting) -> Outcome {
    let mut worker = setting.target(8)?.sleeper()?;
    let interrupter = worker.interrupter(3)?;
    for _ in 0..rounds(20) {
        let event = woken_by(&mut worker, || {
            interrupter.interrupt();
            Ok(())
        })?;
        assert_eq!(event, Event::Interrupted(3));
    }
    Ok(())
}

/// Each interrupt races the worker as it falls asleep.
pub fn no_interrupt_is_lost(setting: &Setting) -> Outcome {
    let (mut worker, count) = (setting.target(8)?.sleeper()?, rounds(300));
    let (interrupter, (jobs, queue)) = (worker.interrupter(0)?, mpsc::channel());
    thread::scope(|scope| {
        for _ in 0..2 {
            let (interrupter, jobs) = (interrupter.clone(), jobs.clone());
            scope.spawn(move || {
                for _ in 0..count {
                    let (done, answer) = mpsc::channel();
                    jobs.send(done).unwrap();
                    interrupter.interrupt();
                    answer.recv_timeout(PATIENCE / 3).expect("the worker slept on");
                }
            });
        }
        let mut done = 0;
        while done < 2 * count {
            assert_eq!(worker.next_event(PATIENCE), Some(Event::Interrupted(0)));
            done += queue.try_iter().filter(|job| job.send(()).is_ok()).count();
        }
    });
    Ok(())
}

pub fn interrupts_merge_and_outlast_other_waits(setting: &Setting) -> Outcome {
    let (_target, mut origin) = setting.pair(8)?;
    let (first, second) = (origin.worker.interrupter(1)?, origin.worker.interrupter(2)?);
    (0..1000).for_each(|_| first.interrupt());
    drop(first);
    let (mut peer, key) = origin.peer()?;
    peer.put(key, 0, 1u64).wait()?;
    origin.worker.arm();
    assert_eq!(origin.worker.next_event(NOW), Some(Event::Interrupted(1)));
    assert_eq!(origin.worker.next_event(NOW), None);

    // The id's next user hears nothing from its last.
    second.interrupt();
    origin.worker.unwatch(2)?;
    let third = origin.worker.interrupter(2)?;
    second.interrupt();
    assert_eq!(origin.worker.next_event(NOW), None);
    drop(origin);
    third.interrupt();
    Ok(())
}

/// The signals come through the server's worker, and by a mapping if the path is that.
pub fn a_signal_wakes_a_sleeper_with_its_id(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(4096)?;
    let mut worker = target.sleeper()?;
    for word in 0..4 {
        assert_eq!(worker.watch_word(&target.memory, 8 * word, 10 + word as u64)?, 0);
    }
    for round in 1..=rounds(20) as u64 {
        let (word, data) = (round % 4, pattern(round, 4000));
        let event = woken_by(&mut worker, || {
            let (mut peer, key) = origin.peer()?;
            let signal = Signal::set(key, 8 * word as usize, round);
            Ok(peer.put_with_signal(key, 96, &data, signal).post()?)
        })?;
        assert_eq!((event, target.word(word as usize)), (Event::WordChanged(10 + word), round));
        assert_same(&target.bytes()[96..], &data, "what the signal announced");
        assert_eq!(worker.next_event(NOW), None);
    }
    Ok(())
}

pub fn changes_merge_and_end_with_their_watch(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (mut worker, memory) = (engine.worker()?, engine.allocate_with(16, &setting.memory)?);
    memory.store(0, 5)?;
    assert_eq!(worker.watch_word(&memory, 0, 1)?, 5);
    assert_eq!(worker.next_event(NOW), None);
    let mut burst = || {
        (6..1000).try_for_each(|value| memory.store(0, value).map(|()| _ = worker.progress()))?;
        assert_eq!([NOW; 2].map(|now| worker.next_event(now)), [Some(Event::WordChanged(1)), None]);
        Ok(())
    };
    assert_eq!(allocations_in(&mut burst)?, 0);

    memory.store(0, 1)?;
    worker.unwatch(1)?;
    assert_eq!(worker.next_event(NOW), None);

    worker.watch_word(&memory, 8, 1)?;
    memory.store(8, 1)?;
    drop(memory);
    assert_eq!(worker.next_event(NOW), Some(Event::WordChanged(1)));
    Ok(())
}

pub fn bad_watches_change_nothing(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (mut worker, memory) = (engine.worker()?, engine.allocate(16)?);
    let (own, foreign) = (engine.listen("127.0.0.1:0")?, setting.open()?.listen("127.0.0.1:0")?);
    refused(worker.watch_word(&memory, 16, 1), OutOfBounds);
    refused(worker.watch_word(&memory, usize::MAX, 1), OutOfBounds);
    refused(worker.watch_word(&memory, 4, 1), Misaligned);
    refused(worker.watch_listener(&foreign, 1), InvalidInput);
    refused(worker.watch_word(&setting.open()?.allocate(8)?, 0, 1), InvalidInput);
    refused(worker.unwatch(1), NotFound);

    worker.watch_word(&memory, 0, 1)?;
    memory.store(0, 1)?;
    refused(worker.watch_word(&memory, 8, 1), InvalidInput);
    refused(worker.watch_listener(&own, 1), InvalidInput);
    refused(worker.interrupter(1), InvalidInput);
    refused(worker.unwatch(2), NotFound);
    assert_eq!(worker.next_event(NOW), Some(Event::WordChanged(1)));
    Ok(())
}

pub fn a_client_wakes_a_sleeper(setting: &Setting) -> Outcome {
    let target = setting.target(8)?;
    let (listener, mut worker) = (target.engine.listen("127.0.0.1:0")?, target.sleeper()?);
    worker.watch_listener(&listener, 4)?;
    let mut client = None;
    let event = woken_by(&mut worker, || dial(setting, &listener).map(|it| client = Some(it)))?;
    assert_eq!(event, Event::Incoming(4));
    assert_eq!(worker.next_event(NOW), None, "a client that is left waiting is no news");

    let id = worker.accept(listener.next(NOW)?.expect("the client"))?;
    let (mut client, server) = client.unwrap().join().unwrap()?;
    client.peer(server)?.send_message(b"hello")?;
    assert_eq!(worker.next_event(PATIENCE), Some(Event::Message(id)));
    Ok(())
}

pub fn each_waiting_client_has_an_event(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let listener = engine.listen("127.0.0.1:0")?;
    let (mut worker, mut rival) = (engine.worker()?, engine.worker()?);
    let mut clients = vec![dial(setting, &listener)?];
    await_client(&listener)?;
    worker.watch_listener(&listener, 0)?;
    rival.watch_listener(&listener, 1)?;
    // Each event here is a client's arrival, so all three wait by the end.
    assert_eq!(rival.next_event(NOW), Some(Event::Incoming(1)));
    for _ in 0..2 {
        clients.push(dial(setting, &listener)?);
        assert_eq!(rival.next_event(PATIENCE), Some(Event::Incoming(1)));
    }
    for _ in 0..3 {
        assert_eq!(worker.next_event(NOW), Some(Event::Incoming(0)));
        worker.accept(listener.next(NOW)?.expect("a client"))?;
    }
    assert_eq!((worker.next_event(NOW), rival.next_event(NOW)), (None, None));

    worker.unwatch(0)?;
    let late = dial(setting, &listener)?;
    await_client(&listener)?;
    assert_eq!(worker.next_event(NOW), None);
    drop(listener);
    assert_eq!(rival.next_event(NOW), None, "a closed listener has no clients");
    assert!(late.join().unwrap().is_err());
    clients.into_iter().try_for_each(|client| Ok(client.join().unwrap().map(drop)?))
}

/// A word and an interrupter have an event at every call, so no call ever has to wait.
pub fn busy_sources_starve_no_other(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let engine = origin.worker.engine().clone();
    let (listener, memory) = (engine.listen("127.0.0.1:0")?, engine.allocate(16)?);
    let client = dial(setting, &listener)?;
    let id = origin.worker.accept(listener.next(PATIENCE)?.expect("the client"))?;
    let (mut client, server) = client.join().unwrap()?;

    origin.worker.watch_word(&memory, 0, 0)?;
    let interrupter = origin.worker.interrupter(1)?;
    origin.worker.watch_word(&memory, 8, 2)?;
    origin.worker.watch_listener(&listener, 3)?;
    memory.store(8, 1)?;
    let late = dial(setting, &listener)?;
    client.peer(server)?.send_message(b"hello")?;
    let (mut peer, key) = origin.peer()?;
    let request = peer.put(key, 0, 7u64).start_as(4)?;

    let mut due = vec![Event::WordChanged(0), Event::Interrupted(1), Event::WordChanged(2)];
    due.extend([Event::Incoming(3), Event::Ended(4), Event::Message(id)]);
    let (began, mut value) = (Instant::now(), 0);
    while !due.is_empty() {
        assert!(began.elapsed() < PATIENCE, "{due:?} starved");
        value += 1;
        memory.store(0, value)?;
        interrupter.interrupt();
        let event = origin.worker.next_event(NOW).expect("a busy source's event");
        due.retain(|&other| other != event);
        thread::yield_now();
    }
    origin.worker.wait(request)?;
    assert_eq!(target.word(0), 7);
    drop(listener);
    assert!(late.join().unwrap().is_err());
    Ok(())
}

pub fn each_source_makes_the_descriptor_readable(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let (listener, mut worker) = (target.engine.listen("127.0.0.1:0")?, target.engine.worker()?);
    worker.watch_word(&target.memory, 0, 0)?;
    worker.watch_listener(&listener, 1)?;
    let interrupter = worker.interrupter(2)?;
    let mut after = |cause: &mut dyn FnMut() -> Outcome| {
        worker.arm();
        assert_eq!(worker.next_event(NOW), None);
        cause()?;
        loop {
            assert!(is_readable(&worker, PATIENCE)?, "the event loop slept on");
            worker.arm();
            if let Some(event) = worker.next_event(NOW) {
                return Outcome::Ok(event);
            }
        }
    };
    for round in 1..=rounds(10) as u64 {
        let (mut peer, key) = origin.peer()?;
        let event = after(&mut || Ok(peer.signal(Signal::set(key, 0, round)).post()?))?;
        assert_eq!(event, Event::WordChanged(0));
        let event = after(&mut || {
            interrupter.interrupt();
            Ok(())
        })?;
        assert_eq!(event, Event::Interrupted(2));
    }
    let mut client = None;
    let event = after(&mut || dial(setting, &listener).map(|it| client = Some(it)))?;
    assert_eq!(event, Event::Incoming(1));
    drop(listener);
    assert!(client.unwrap().join().unwrap().is_err());
    Ok(())
}

/// One task serves everything. It shares its thread with the client, so it sleeps between events.
pub fn one_tokio_task_waits_for_all(setting: &Setting) -> Outcome {
    let (engine, count) = (setting.open()?, rounds(10) as u64);
    let memory = engine.allocate_with(8, &setting.memory)?;
    let grant = memory.grant(.., ALL)?;
    grant.publish("word")?;
    let (listener, mut worker) = (engine.listen("127.0.0.1:0")?, engine.worker()?);
    worker.watch_listener(&listener, 0)?;
    worker.watch_word(&memory, 0, 1)?;
    let (stop, address) = (worker.interrupter(2)?, listener.local_addr());
    block_on(async {
        let mut worker = AsyncWorker::new(worker)?;
        timeout(NOW, worker.next_event()).await.unwrap_err();
        let service = tokio::spawn(async move {
            assert_eq!(worker.next_event().await?, Event::Incoming(0));
            let client = worker.get_mut().accept(listener.next(NOW)?.expect("the client"))?;
            let mut seen = BTreeSet::new();
            loop {
                match worker.next_event().await? {
                    Event::WordChanged(1) => {
                        seen.insert(memory.load(0)?);
                        worker.send_message(client, b"seen").await?;
                    }
                    event => return Outcome::Ok((event, seen)),
                }
            }
        });
        let (mut client, id) =
            AsyncWorker::connect(&setting.open()?, address, &setting.peer).await?;
        let key = client.look_up(id, "word").await?;
        for round in 1..=count {
            client.peer(id)?.signal(Signal::set(&key, 0, round)).post()?;
            client.receive_message(id).await?;
        }
        stop.interrupt();
        assert_eq!(service.await??, (Event::Interrupted(2), (1..=count).collect()));
        Ok(())
    })
}

/// The worker has no peers, so nothing but the server's worker passing the signal on can wake it.
pub fn a_signal_through_another_worker_wakes_a_task(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let mut worker = target.engine.worker()?;
    worker.watch_word(&target.memory, 0, 0)?;
    block_on(async {
        let mut worker = AsyncWorker::new(worker)?;
        let sleeper = tokio::spawn(async move { worker.next_event().await });
        tokio::task::yield_now().await;
        let (mut peer, key) = origin.peer()?;
        peer.signal(Signal::set(key, 0, 1)).wait()?;
        assert_eq!(sleeper.await??, Event::WordChanged(0));
        Ok(())
    })
}

pub fn a_busy_source_starves_no_other_task(setting: &Setting) -> Outcome {
    let mut worker = setting.open()?.worker()?;
    let interrupter = worker.interrupter(0)?;
    block_on(async {
        let (mut worker, other) = (AsyncWorker::new(worker)?, tokio::spawn(async {}));
        for _ in 0..10_000 {
            interrupter.interrupt();
            assert_eq!(worker.next_event().await?, Event::Interrupted(0));
        }
        assert!(other.is_finished());
        Ok(())
    })
}
