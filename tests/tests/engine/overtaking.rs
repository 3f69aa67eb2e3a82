//! What must not overtake: a write its fence, a signal its data, and an atomic an earlier one.

use std::time::Duration;

use bellpull::ErrorKind::QueueFull;
use bellpull::{Access, Event, Path, Reduce, Signal};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};
use fastrand::Rng;

use crate::child::{Child, Part};
use crate::rig::{ALL, Setting, Stalled, Way, poll_until, refused, rounds};

pub fn signals_follow_their_data(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(16 << 10)?;
    for round in 1..=rounds(60) {
        let (data, value) = (pattern(round as u64, [8, 200, 12_000][round % 3]), round as u64);
        let (mut peer, key) = origin.peer()?;
        let signal = Signal::set(key, 0, value);
        match round % 2 {
            0 => peer.put_with_signal(key, 8, &data, signal).post()?,
            _ => peer.put(key, 8, &data).post().and_then(|()| peer.signal(signal).post())?,
        }
        poll_until(&mut origin.worker, |_| target.word(0) == value);
        assert_same(&target.bytes()[8..][..data.len()], &data, format_args!("signal {round}"));
    }
    Ok(())
}

/// A fence holds back every later put, whatever comes between the two.
pub fn a_fence_holds_more_than_the_next_request(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(24)?;
    for round in 1..=rounds(90) as u64 {
        let (mut peer, key) = origin.peer()?;
        peer.batch(|peer| {
            peer.put(key, 0, !round).post()?;
            peer.fence()?;
            match round % 3 {
                0 => peer.get_value::<u64>(key, 8).post()?,
                1 => peer.put(key, 16, round).post()?,
                _ => {}
            }
            peer.put(key, 0, round).post()
        })?;
        peer.flush()?;
        assert_eq!(target.word(0), round);
    }
    Ok(())
}

/// The signal follows its data through the device, and the next atomic goes through a mapping.
pub fn a_mapped_atomic_follows_a_posted_one(setting: &Setting) -> Outcome {
    let mapped = setting.with(|s| {
        (s.way, s.engine.path, s.memory.shared) = (Way::P2p, Some(Path::Auto), true);
    });
    for (setting, accumulates) in [(&mapped, false), (&mapped, true), (&mapped.locked(), true)] {
        let (target, mut origin) = setting.pair(8)?;
        let private = target.engine.allocate(8)?.grant(.., Access::WRITE)?;
        let (mut peer, flag) = origin.peer()?;
        let data = peer.unpack(&private.pack())?;
        for round in 1..=rounds(30) as u64 {
            peer.put_with_signal(&data, 0, round, Signal::add(flag, 0, 1)).post()?;
            let mut seen = [0];
            match accumulates {
                true => peer.accumulate(flag, 0, Reduce::Product, &[0u64]).wait()?,
                false => seen[0] = peer.fetch_add(flag, 0, 0).wait()?,
            }
            peer.flush()?;
            let due = if accumulates { 0 } else { round };
            assert_eq!((seen[0], target.word(0)), (due, due));
        }
    }
    Ok(())
}

/// Sends its key, its server's address and a record. It joins the record that it is sent back.
pub fn late_owner(Part { setting, target, .. }: &Part) -> Outcome {
    let owner = setting.target(8)?;
    let mut worker = owner.engine.worker()?;
    let (control, (id, record)) =
        (worker.connect(target)?, worker.offer(&Stalled::options(setting))?);
    let mut peer = worker.peer(control)?;
    for message in [owner.grant.pack(), owner.server.local_addr().to_string().into(), record] {
        peer.send_message(&message)?;
    }
    let theirs = peer.receive_message(PATIENCE)?.expect("a record");
    worker.join(id, &theirs)?;
    while let Some(Event::Message(_)) = worker.next_event(PATIENCE) {}
    Ok(())
}

/// A key whose owner is slow to send its memory does without a mapping, until it is dropped.
pub fn a_mapped_atomic_follows_one_from_before_the_mapping(setting: &Setting) -> Outcome {
    let setting = setting.with(|s| (s.way, s.engine.path) = (Way::Mixed, Some(Path::Auto)));
    // A worker's only connection to an engine keeps fewer records than one of two.
    for has_second_connection in [false, true] {
        let (mut control, mut worker) = (setting.open()?.worker()?, setting.open()?.worker()?);
        let listener = control.engine().listen("127.0.0.1:0")?;
        let owner = Child::spawn("overtaking::late_owner", &setting, listener.local_addr(), 0)?;
        let id = control.accept(listener.next(PATIENCE)?.expect("the child"))?;
        let mut control = control.peer(id)?;
        let [packed, address, theirs] =
            [(); 3].map(|()| control.receive_message(PATIENCE).unwrap().expect("a message"));
        // Nothing on this connection is answered until the owner has our record.
        let (id, ours) = worker.offer(&Stalled::options(&setting))?;
        worker.join(id, &theirs)?;
        if has_second_connection {
            worker.connect(String::from_utf8_lossy(&address).as_ref())?;
        }

        owner.stop()?;
        let unmapped = worker.within(Duration::ZERO, |it| it.peer(id)?.unpack(&packed))?;
        assert!(unmapped.view().is_none());
        let mut peer = worker.peer(id)?;
        let first = peer.fetch_add(&unmapped, 0, 1).start()?;
        drop(unmapped);
        owner.resume()?;

        let mapped = peer.unpack(&packed)?;
        assert_eq!(peer.path(&mapped).atomics, Path::P2p);
        refused(peer.fetch_add(&mapped, 0, 2).within(Duration::ZERO).wait(), QueueFull);
        control.send_message(&ours)?;
        assert_eq!(peer.fetch_add(&mapped, 0, 2).wait()?, 1);
        assert_eq!(worker.wait(first)?, 0);
    }
    Ok(())
}

/// On the mapped path, one of the two connections keeps to the device.
pub fn atomics_keep_their_order_over_two_connections(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let (worker, first) = (&mut origin.worker, origin.id);
    worker.peer(first)?.set_path(Path::Rdma)?;
    let second = worker.connect(target.server.local_addr())?;
    for round in 1..=rounds(30) as u64 {
        let mut peer = worker.peer(first)?;
        (0..40).try_for_each(|_| peer.fetch_add(&origin.key, 0, 1).post())?;
        assert_eq!(worker.peer(second)?.fetch_add(&origin.key, 0, 0).wait()?, 40 * round);
    }
    Ok(())
}

/// A worker's only connection to an engine does not note the keys of its atomics.
pub fn atomics_keep_their_order_when_a_second_connection_opens(setting: &Setting) -> Outcome {
    let (mut stalled, mut origin) = Stalled::new(setting, 16)?;
    let (address, other) =
        (stalled.target.server.local_addr(), stalled.target.memory.grant(8.., ALL)?);
    let (mut peer, key) = origin.peer()?;
    let other = peer.unpack(&other.pack())?;
    let mut requests = Vec::new();
    for _ in 0..10 {
        requests.push(peer.fetch_add(key, 0, 1).start()?);
    }
    peer.fetch_add(&other, 0, 1).post()?;

    let second = origin.worker.connect(address)?;
    for id in [second, second, origin.id] {
        let mut peer = origin.worker.peer(id)?;
        requests.push(peer.fetch_add(&origin.key, 0, 1).within(Duration::ZERO).start()?);
    }
    let mut witness = setting.origin(address)?;
    let (mut peer, key) = witness.peer()?;
    assert_eq!(peer.fetch_add(key, 0, 0).wait()?, 0, "none has gone ahead");

    stalled.resume()?;
    for (due, request) in (0..).zip(requests) {
        assert_eq!(origin.worker.wait(request)?, due);
    }
    assert_eq!([0, 1].map(|index| stalled.target.word(index)), [13, 1]);
    Ok(())
}

/// The worker is not driven after its last post, so that one must have been rung.
pub fn a_posted_atomic_needs_no_later_call(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let second = origin.worker.connect(target.server.local_addr())?;
    for id in [origin.id, second, origin.id] {
        origin.worker.peer(id)?.fetch_add(&origin.key, 0, 1).post()?;
    }
    poll_until(&mut target.engine.worker()?, |_| target.word(0) == 3);
    Ok(())
}

pub fn a_locked_accumulate_keeps_its_deadline(setting: &Setting) -> Outcome {
    let (stalled, mut origin) = Stalled::new(&setting.locked(), 8)?;
    let sound = origin.worker.connect(stalled.target.server.local_addr())?;
    origin.worker.peer(origin.id)?.fetch_add(&origin.key, 0, 1).post()?;
    let mut peer = origin.worker.peer(sound)?;
    let accumulate = peer.accumulate(&origin.key, 0, Reduce::Sum, &[1u64]);
    refused(accumulate.within(Duration::ZERO).wait(), QueueFull);
    Ok(())
}

/// Two keys and three connections, so that doorbells are held for each other.
pub fn atomics_keep_their_order_over_any_connections(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(16)?;
    let (address, grant) = (target.server.local_addr(), target.memory.grant(8.., ALL)?);
    let keys = [origin.key.clone(), origin.peer()?.0.unpack(&grant.pack())?];
    let worker = &mut origin.worker;
    let ids = [origin.id, worker.connect(address)?, worker.connect(address)?];
    let (mut rng, mut counts, mut requests) = (Rng::with_seed(5), [0, 0], Vec::new());
    for _ in 0..rounds(600) {
        let (mut peer, which) = (worker.peer(ids[rng.usize(..3)])?, rng.usize(..2));
        let request = match peer.fetch_add(&keys[which], 0, 1).within(Duration::ZERO).start() {
            Err(error) if error.kind() == QueueFull => peer.fetch_add(&keys[which], 0, 1).start(),
            started => started,
        };
        requests.push((request?, counts[which]));
        counts[which] += 1;
    }
    for (request, due) in requests {
        assert_eq!(worker.wait(request)?, due);
    }
    Ok(())
}

/// A stalled connection holds back its key's later atomics until it ends, and blocks no call.
pub fn atomics_go_on_after_their_connection_ends(setting: &Setting) -> Outcome {
    let (stalled, mut origin) = Stalled::new(setting, 8)?;
    let sound = origin.worker.connect(stalled.target.server.local_addr())?;
    let other = stalled.target.memory.grant(.., ALL)?;
    let (mut peer, key) = origin.peer()?;
    peer.fetch_add(key, 0, 1).post()?;

    let mut peer = origin.worker.peer(sound)?;
    let other = peer.unpack(&other.pack())?;
    assert_eq!(peer.fetch_add(&other, 0, 2).wait()?, 0, "another key is not held up");
    let held = peer.fetch_add(&origin.key, 0, 4).within(Duration::ZERO).start()?;
    let mut third = origin.worker.engine().worker()?;
    let id = third.connect(stalled.target.server.local_addr())?;
    assert_eq!(third.peer(id)?.fetch_add(&other, 0, 8).wait()?, 2, "it has not applied");

    origin.worker.abort(origin.id)?;
    assert_eq!(origin.worker.wait(held)?, 10);
    Ok(())
}
