//! Puts, gets and the native atomics.

use std::thread;

use bellpull::{Accumulation, ErrorKind, PeerOptions, Reduce, Signal};
use bellpull_tests::{Case, Outcome, PATIENCE, assert_same, cases, pattern};

use crate::rig::{Setting, contents};

pub const CASES: &[Case<Setting>] = cases![
    every_source_and_size_arrives_whole,
    a_shallow_queue_is_back_pressure,
    clients_and_the_owner_add_to_an_exact_total,
    records_connect_without_tcp,
    a_signal_wakes_a_sleeper,
    both_methods_accumulate,
    a_revoked_key_is_refused,
];

const SIZES: [usize; 12] = [0, 1, 8, 9, 64, 65, 2048, 2049, 4097, 131_073, 262_144, 3_000_001];

fn every_source_and_size_arrives_whole(setting: &Setting) -> Outcome {
    for queue_pairs in [1, 3] {
        let mut setting = setting.clone();
        setting.peer.queue_pairs = queue_pairs;
        let mut rig = setting.rig(3_000_016)?;
        let local = rig.worker.engine().allocate(3_000_016)?;
        let pool = rig.worker.engine().buffers(1, 3_000_016)?;
        let (mut peer, key, memory) = rig.parts()?;
        for (seed, len) in (0..).step_by(3).zip(SIZES) {
            let [slice, spanned, buffered] = [0, 1, 2].map(|form| pattern(seed + form, len));
            let landed = |what, expected: &[u8]| {
                contents(memory).map(|found| assert_same(&found[3..3 + len], expected, what))
            };
            let mut found = vec![0; len];

            peer.put(key, 3, &slice).wait()?;
            landed("a put from a slice", &slice)?;
            peer.get(key, 3, local.span(5..5 + len)?).wait()?;
            assert_same(&contents(&local)?[5..5 + len], &slice, "a get into a span");

            local.write(1, &spanned)?;
            peer.put(key, 3, local.span(1..1 + len)?).wait()?;
            landed("a put from a span", &spanned)?;
            let mut buffer = pool.take().unwrap();
            buffer.set_len(len)?;
            let request = peer.get(key, 3, buffer).start()?;
            let mut buffer = peer.wait(request)?;
            assert_same(&buffer, &spanned, "a get into a buffer");

            buffer.copy_from_slice(&buffered);
            assert_eq!(peer.put(key, 3, buffer).wait()?.len(), len);
            landed("a put from a buffer", &buffered)?;
            peer.get(key, 3, &mut found).wait()?;
            assert_same(&found, &buffered, "a get into a slice");
        }
    }
    Ok(())
}

fn a_shallow_queue_is_back_pressure(setting: &Setting) -> Outcome {
    let mut setting = setting.clone();
    setting.peer.depth = 4;
    let mut rig = setting.rig(8 * 2000)?;
    let (mut peer, key, memory) = rig.parts()?;
    for index in 0..2000 {
        peer.put(key, 8 * index, index as u64).post()?;
    }
    peer.flush()?;
    for index in 0..2000 {
        assert_eq!(memory.load(8 * index)?, index as u64);
    }
    assert_eq!(peer.statistics().operations, 2000);
    Ok(())
}

fn clients_and_the_owner_add_to_an_exact_total(setting: &Setting) -> Outcome {
    let rig = setting.rig(8)?;
    let add = |mut worker: bellpull::Worker, id| {
        let mut peer = worker.peer(id)?;
        let key = peer.unpack(&rig.grant.pack())?;
        (0..200).try_for_each(|_| peer.fetch_add(&key, 0, 3).post())?;
        worker.close(id)
    };
    thread::scope(|scope| {
        let mut owner = rig.target.worker()?;
        let id = owner.loopback()?;
        let mut adders = vec![scope.spawn(move || add(owner, id))];
        for _ in 0..4 {
            let mut worker = setting.open()?.worker()?;
            let id = worker.connect(rig.server.local_addr())?;
            adders.push(scope.spawn(move || add(worker, id)));
        }
        adders.into_iter().try_for_each(|adder| adder.join().unwrap())?;
        assert_eq!(rig.memory.load(0)?, 5 * 200 * 3);
        Ok(())
    })
}

fn records_connect_without_tcp(setting: &Setting) -> Outcome {
    let (target, mut origin) = (setting.open()?, setting.open()?.worker()?);
    let mut passive = target.worker()?;
    let mut wide = PeerOptions::default();
    wide.queue_pairs = 2;
    let (there, from_origin) = origin.offer(&wide)?;
    let (here, from_target) = passive.offer(&PeerOptions::default())?;
    assert_eq!(origin.join(there, &from_target[1..]).unwrap_err().kind(), ErrorKind::Malformed);
    passive.join(here, &from_origin)?;
    origin.join(there, &from_target)?;

    let memory = target.allocate_with(8, &setting.memory)?;
    let grant = memory.grant(.., crate::rig::ALL)?;
    let mut peer = origin.peer(there)?;
    assert_eq!(peer.connections().len(), 1);
    let key = peer.unpack(&grant.pack())?;
    assert_eq!(peer.compare_swap(&key, 0, 0, 7).wait()?, 0);
    assert_eq!(peer.compare_swap(&key, 0, 0, 9).wait()?, 7);
    assert_eq!(memory.load(0)?, 7);
    assert_eq!(peer.look_up("memory").unwrap_err().kind(), ErrorKind::Unsupported);
    Ok(())
}

fn a_signal_wakes_a_sleeper(setting: &Setting) -> Outcome {
    let mut rig = setting.rig(4096)?;
    let mut options = bellpull::WorkerOptions::default();
    options.spin = std::time::Duration::ZERO;
    let mut sleeper = rig.target.worker_with(&options)?;
    let (mut peer, key, memory) = rig.parts()?;
    let (seen, next) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            for round in 1..=50 {
                sleeper.wait_until(memory, 0, 2 * PATIENCE, |word| word == round)?;
                seen.send(contents(memory)?)?;
            }
            Outcome::Ok(())
        });
        for round in 1..=50 {
            let data = pattern(round, 4088);
            let signal =
                if round % 2 == 0 { Signal::set(key, 0, round) } else { Signal::add(key, 0, 1) };
            peer.put_with_signal(key, 8, &data, signal).wait()?;
            assert_same(&next.recv_timeout(PATIENCE)?[8..], &data, "what the signal announced");
        }
        watcher.join().unwrap()
    })
}

fn both_methods_accumulate(setting: &Setting) -> Outcome {
    for accumulation in [Accumulation::Atomics, Accumulation::Locked] {
        let mut setting = setting.clone();
        setting.memory.accumulation = accumulation;
        let mut rig = setting.rig(4096)?;
        let (mut peer, key, _) = rig.parts()?;
        let data: Vec<f32> = (0..201).map(|value| value as f32).collect();
        let mut previous = vec![0.0; data.len()];
        peer.accumulate(key, 4, Reduce::Sum, &data).wait()?;
        peer.get_accumulate(key, 4, Reduce::Product, &data, &mut previous).wait()?;
        assert_eq!(previous, data);
        assert_eq!(peer.get_value::<f32>(key, 4 + 4 * 200).wait()?, 40_000.0);
        assert_eq!(peer.atomic(key, 0, Reduce::Or, 6u32).wait()?, 0);
        assert_eq!(peer.get_value::<u64>(key, 0).wait()?, 6);
    }
    Ok(())
}

fn a_revoked_key_is_refused(setting: &Setting) -> Outcome {
    let crate::rig::Rig { mut worker, id, key, grant, server: _server, .. } = setting.rig(8)?;
    let packed = grant.pack();
    grant.revoke()?;
    let mut peer = worker.peer(id)?;
    assert_eq!(peer.unpack(&packed).unwrap_err().kind(), ErrorKind::Revoked);
    let error = peer.put(&key, 0, 1u64).wait().unwrap_err();
    assert_eq!((error.kind(), error.may_have_applied()), (ErrorKind::Revoked, false));
    assert_eq!(peer.look_up("memory").unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}
