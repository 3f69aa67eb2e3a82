//! Atomics on one value.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::thread;

use bellpull::ErrorKind::{PermissionDenied, Unsupported};
use bellpull::verbs::Atomicity;
use bellpull::{Path, Reduce, Signal};
use bellpull_tests::{Outcome, is_emulated, pattern};
use fastrand::Rng;

use crate::reference::{Place, TYPES};
use crate::rig::{ALL, Setting, Way, refused, rounds};

/// Every operation on every type, at every place in a word, with its neighbours as guards.
pub fn match_the_reference(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(24)?;
    let mut rng = Rng::with_seed(4);
    for kind in TYPES {
        let operations = kind.operations().iter().copied().map(Some).chain([None, None]);
        for (op, offset) in operations.flat_map(|op| (8..16usize).map(move |offset| (op, offset))) {
            if !offset.is_multiple_of(kind.width) || is_emulated() && rng.usize(..4) > 0 {
                continue;
            }
            let [held, mut first, second] = [(); 3].map(|()| kind.draw(&mut rng));
            let mut expected =
                if rng.usize(..4) > 0 { pattern(rng.u64(..), 24) } else { vec![0; 24] };
            kind.store(&mut expected, offset, held);
            target.memory.write(0, &expected)?;
            match op {
                Some(op) => drop(kind.apply(&mut expected, offset, op, first)),
                None if rng.bool() || first == held => {
                    first = held;
                    kind.store(&mut expected, offset, second);
                }
                None => {}
            }
            let (mut peer, key) = origin.peer()?;
            let previous =
                (kind.atomic)(Place { peer: &mut peer, key, offset }, op, [first, second])?;
            let what = format!("{op:?} of {} {first:#x} at {offset}", kind.name);
            assert_eq!((previous, target.bytes()), (held, expected), "{what}");
        }
    }
    Ok(())
}

/// None of these commutes with its neighbours, and no fence lies between.
pub fn apply_in_order(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let (mut rng, mut expected, mut fetches) = (Rng::with_seed(5), 0u64, Vec::new());
    for _ in 0..rounds(300) {
        let ((mut peer, key), value) = (origin.peer()?, rng.u64(..) | 1);
        expected = match rng.usize(..6) {
            0 => peer.fetch_add(key, 0, value).post().map(|()| expected.wrapping_add(value)),
            1 => peer.compare_swap(key, 0, expected, value).post().map(|()| value),
            2 => peer.atomic(key, 0, Reduce::Xor, value).post().map(|()| expected ^ value),
            3 => {
                let high = peer.atomic(key, 4, Reduce::Sum, value as u32).start()?;
                fetches.push((high, (expected >> 32) as u32));
                Ok(expected.wrapping_add(value << 32))
            }
            4 => {
                let sum = peer.accumulate(key, 0, Reduce::Sum, &[value]).post();
                sum.map(|()| expected.wrapping_add(value))
            }
            _ => {
                let product = peer.accumulate(key, 0, Reduce::Product, &[value]).post();
                product.map(|()| expected.wrapping_mul(value))
            }
        }?;
    }
    for (request, due) in fetches {
        assert_eq!(origin.worker.wait(request)?, due);
    }
    origin.worker.flush()?;
    assert_eq!(target.word(0), expected);
    Ok(())
}

/// On `mlx5-model` and rxe, any of the three that used its CPU would lose updates.
pub fn owner_and_peers_reach_an_exact_total(setting: &Setting) -> Outcome {
    let (target, mut near) = setting.pair(8)?;
    let remote = setting.with(|s| (s.way, s.engine.path) = (Way::Rdma, Some(Path::Rdma)));
    let mut far = remote.origin(target.server.local_addr())?;
    let mut owner = target.engine.worker()?;
    let loopback = owner.loopback()?;
    let mut own = owner.peer(loopback)?;
    let key = own.unpack(&target.grant.pack())?;

    let device = target.engine.devices().next().expect("a device");
    let is_global = device.capabilities().atomics == Atomicity::Global;
    let by_cpu = is_global && setting.way != Way::Rdma;
    assert_eq!(own.path(&key).atomics == Path::P2p, by_cpu);
    assert_eq!(near.worker.peer(near.id)?.path(&near.key).atomics == Path::P2p, by_cpu);
    if let Some(view) = key.view().filter(|_| !is_global) {
        refused(view.fetch_add(0, 1), Unsupported);
    }

    // The remote peer waits for the others to start, and they go on for as long as it does.
    let (count, started, done) = (rounds(3000) as u64, AtomicU32::new(0), AtomicBool::new(false));
    let meanwhile = |add: &mut dyn FnMut() -> Outcome| {
        let first = add();
        started.fetch_add(1, Ordering::Relaxed);
        let mut added = first.map(|()| 1u64)?;
        while !done.load(Ordering::Relaxed) {
            add()?;
            added += 1;
        }
        Outcome::Ok(added)
    };
    let total = thread::scope(|scope| {
        let adders = [
            scope.spawn(|| meanwhile(&mut || Ok(own.fetch_add(&key, 0, 1).post()?))),
            scope.spawn(|| {
                meanwhile(&mut || {
                    let (mut peer, key) = near.peer()?;
                    Ok(peer.fetch_add(key, 0, 1).post()?)
                })
            }),
        ];
        while started.load(Ordering::Relaxed) < 2 {
            thread::yield_now();
        }
        let added = far.peer().and_then(|(mut peer, key)| {
            (0..count).try_for_each(|_| peer.fetch_add(key, 0, 1).post())?;
            Ok(peer.flush().map(|()| count)?)
        });
        done.store(true, Ordering::Relaxed);
        adders.map(|adder| adder.join().unwrap()).into_iter().chain([added]).sum::<Outcome<u64>>()
    })?;
    own.flush()?;
    near.worker.flush()?;
    assert_eq!(target.word(0), total);
    Ok(())
}

pub fn are_refused_at_set_up(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    assert!(!target.engine.has_atomics());
    let error = refused(target.memory.grant(.., ALL), Unsupported);
    for words in ["bnxt-p5-model has no atomics", "PCIe", "Signal::set"] {
        assert!(error.to_string().contains(words), "{error}");
    }
    refused(target.engine.allocate_with(8, &setting.locked().memory), Unsupported);
    let (mut peer, key) = origin.peer()?;
    refused(peer.fetch_add(key, 0, 1).wait(), PermissionDenied);

    // A target that has them is no help to an origin that lacks them, unless it is mapped.
    let able = setting.with(|s| s.engine.devices[0].model = None).target(8)?;
    let mut origin = setting.origin(able.server.local_addr())?;
    let (mut peer, key) = (origin.worker.peer(origin.id)?, &origin.key);
    peer.fetch_add(key, 0, 1).wait()?;
    peer.accumulate(key, 0, Reduce::Sum, &[1u64]).wait()?;
    peer.set_path(Path::Rdma)?;
    refused(peer.fetch_add(key, 0, 1).wait(), Unsupported);
    refused(peer.accumulate(key, 0, Reduce::Sum, &[1u64]).wait(), Unsupported);
    refused(peer.put_with_signal(key, 0, 9u8, Signal::add(key, 0, 1)).wait(), Unsupported);
    assert_eq!(able.word(0), 2);
    Ok(())
}
