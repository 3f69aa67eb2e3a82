//! Keys: what they allow, their errors, and revocation.

use std::thread;

use bellpull::ErrorKind::{
    ForeignKey, InvalidInput, Malformed, Misaligned, NotFound, OutOfBounds, PermissionDenied,
    Revoked,
};
use bellpull::{Access, Layout, Path, Reduce, Signal};
use bellpull_tests::{Outcome, assert_same, pattern};

use crate::rig::{ALL, READ_WRITE, Setting, Way, contents, poll_until, refused, rounds};

pub fn bad_bytes(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let (stranger, mut other) = setting.pair(8)?;
    let record = origin.worker.offer(&setting.peer)?.1;
    let (mut peer, key) = origin.peer()?;
    let packed = target.grant.pack();
    for at in 0..packed.len() {
        refused(peer.unpack(&packed[..at]), Malformed);
        let mut altered = packed.clone();
        altered[at] ^= 1 << (at % 8);
        refused(peer.unpack(&altered), Malformed);
    }
    refused(peer.unpack(&record), Malformed);

    // A target that has restarted is such a stranger.
    refused(peer.unpack(&stranger.grant.pack()), ForeignKey);
    let (_, foreign) = other.peer()?;
    refused(peer.put(foreign, 0, 1u64).post(), ForeignKey);
    refused(peer.get_value::<u64>(foreign, 0).wait(), ForeignKey);
    refused(peer.fetch_add(foreign, 0, 1).wait(), ForeignKey);
    assert_eq!((target.word(0), stranger.word(0)), (0, 0));

    target.grant.revoke()?;
    refused(peer.unpack(&packed), Revoked);
    assert!(key.is_revoked());
    refused(peer.put(key, 0, 1u64).post(), Revoked);
    refused(peer.get_value::<u64>(key, 0).wait(), Revoked);
    refused(peer.fetch_add(key, 0, 1).wait(), Revoked);
    Ok(())
}

pub fn bad_requests_post_nothing(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(64)?;
    let grants = [Access::READ, Access::WRITE].map(|right| target.memory.grant(.., right).unwrap());
    let pool = origin.worker.engine().create_buffers(1, 100)?;
    let counter = origin.worker.engine().worker()?.counter();
    let (mut peer, key) = origin.peer()?;
    let (readable, writable) = (peer.unpack(&grants[0].pack())?, peer.unpack(&grants[1].pack())?);

    refused(peer.put(&readable, 0, 1u8).post(), PermissionDenied);
    refused(peer.get(&writable, 0, &mut [0u8]).wait(), PermissionDenied);
    refused(peer.fetch_add(&writable, 0, 1).post(), PermissionDenied);
    refused(peer.accumulate(&writable, 0, Reduce::Sum, &[1]).wait(), PermissionDenied);
    refused(
        peer.put_with_signal(key, 0, 1u8, Signal::add(&writable, 8, 1)).post(),
        PermissionDenied,
    );

    for offset in [57, 64, 65, usize::MAX - 7, usize::MAX] {
        refused(peer.put(key, offset, 1u64).post(), OutOfBounds);
        refused(peer.get_value::<u64>(key, offset).start(), OutOfBounds);
        refused(peer.fetch_add(key, offset, 1).wait(), OutOfBounds);
        refused(peer.accumulate(key, offset, Reduce::Sum, &[1u8; 8]).wait(), OutOfBounds);
        refused(peer.put_vectored(key, &[(0, 1u64), (offset, 1)]).wait(), OutOfBounds);
        refused(peer.put_with_signal(key, 0, 1u8, Signal::set(key, offset, 1)).wait(), OutOfBounds);
    }
    let (wide, four) = (Layout::strided(4, 1, 3), Layout::contiguous(4));
    refused(peer.put_strided(key, 0, wide, &[1u64; 4], four).wait(), OutOfBounds);
    refused(peer.put_strided(key, 0, four, &[1u64; 4], wide).wait(), OutOfBounds);
    refused(peer.put_strided(key, 0, Layout::contiguous(3), &[1u64; 4], four).wait(), InvalidInput);
    let overlapping = Layout::strided(2, 2, 1);
    refused(peer.put_strided(key, 0, overlapping, &[1u64; 4], four).wait(), InvalidInput);

    for offset in 1..8 {
        refused(peer.fetch_add(key, offset, 1).post(), Misaligned);
        refused(peer.signal(Signal::set(key, offset, 1)).post(), Misaligned);
        refused(peer.accumulate(key, offset, Reduce::Sum, &[1.0]).post(), Misaligned);
        if offset != 4 {
            refused(peer.atomic(key, offset, Reduce::Or, 1u32).wait(), Misaligned);
        }
        if offset % 2 == 1 {
            refused(peer.atomic_compare_swap(key, offset, 0u16, 1).wait(), Misaligned);
        }
    }
    refused(peer.atomic(key, 0, Reduce::Xor, 1.0).wait(), InvalidInput);
    refused(peer.accumulate(key, 0, Reduce::LogicalOr, &[1.0]).wait(), InvalidInput);
    refused(peer.get_accumulate(key, 0, Reduce::Sum, &[1, 1], &mut [0]).wait(), InvalidInput);
    refused(peer.put(key, 0, 1u8).count(&counter), InvalidInput);

    let buffer = peer.put(key, 0, pool.take().unwrap()).start().unwrap_err().buffer.unwrap();
    let failure = peer.get(key, 0, buffer).wait().unwrap_err();
    assert_eq!((failure.error.kind(), failure.buffer.unwrap().len()), (OutOfBounds, 100));

    let counts = peer.statistics();
    assert_eq!((counts.operations, counts.p2p_bytes), (0, 0));
    assert_eq!(origin.worker.statistics()[0].operations, 0, "requests posted");
    assert_eq!(target.bytes(), [0; 64]);
    Ok(())
}

pub fn names(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(64)?;
    let (mut peer, _) = origin.peer()?;
    let (old, new) = (target.memory.grant(..8, ALL)?, target.memory.grant(..16, ALL)?);
    refused(peer.look_up("log"), NotFound);
    old.publish("log")?;
    assert_eq!(peer.look_up("log")?.len(), 8);
    new.publish("log")?;
    old.revoke()?;
    assert_eq!(peer.look_up("log")?.len(), 16);
    for name in [String::new(), "n".repeat(256)] {
        refused(new.publish(&name), InvalidInput);
        refused(peer.look_up(&name), InvalidInput);
    }
    drop(new);
    refused(peer.look_up("log"), NotFound);
    Ok(())
}

pub fn parts_and_handed_over_memory(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(10_000)?;
    let (mut peer, _) = origin.peer()?;
    refused(target.memory.grant(9000..10_001, ALL), OutOfBounds);
    refused(target.memory.grant(4..12, ALL), Misaligned);
    refused(target.memory.grant(8..20, ALL), Misaligned);
    refused(target.memory.grant(8..8, READ_WRITE), InvalidInput);

    let handed_over = target.engine.register(vec![0; 10_000])?;
    for memory in [&target.memory, &handed_over] {
        let grant = memory.grant(4099..8200, READ_WRITE)?;
        let key = peer.unpack(&grant.pack());
        // Forced to p2p, the engine says why it cannot reach private memory.
        let key = key.or_else(|error| {
            assert!(error.to_string().contains("does not share"), "{error}");
            peer.set_path(Path::Auto).and_then(|()| peer.unpack(&grant.pack()))
        })?;
        let mut expected = vec![0; 10_000];
        expected[4099..8200].copy_from_slice(&pattern(1, 4101));
        peer.put(&key, 0, &expected[4099..8200]).wait()?;
        refused(peer.put(&key, 4101, 1u8).wait(), OutOfBounds);
        assert_same(&contents(memory), &expected, "the part, and all around it");
    }
    Ok(())
}

pub fn revocation_fences_an_old_leader(setting: &Setting) -> Outcome {
    let (target, mut successor) = setting.pair(8)?;
    for _ in 0..rounds(5) {
        let mut leader = setting.origin(target.server.local_addr())?;
        let term = target.memory.grant(.., Access::WRITE)?;
        let key = leader.peer()?.0.unpack(&term.pack())?;
        thread::scope(|scope| {
            let writing = scope.spawn(move || {
                let mut peer = leader.worker.peer(leader.id).unwrap();
                (1u64..).try_for_each(|entry| peer.put(&key, 0, entry).post()).unwrap_err()
            });
            poll_until(&mut successor.worker, |_| target.word(0) > 100);
            term.revoke()?;
            target.memory.store(0, 0)?;
            let error = writing.join().unwrap();
            let heard_too_late = setting.way == Way::Rdma && error.kind() != Revoked;
            assert!(error.kind() == Revoked || heard_too_late, "{error}");
            let (mut peer, key) = successor.peer()?;
            assert_eq!(peer.fetch_add(key, 0, 0).wait()?, 0, "an entry landed after the fence");
            Outcome::Ok(())
        })?;
    }
    Ok(())
}

/// The revocation meets each operation somewhere among its many pieces.
/// Each copy is long, so that the revocation nearly always comes in the middle of one.
pub fn revocation_in_mid_copy_counts_as_an_error(setting: &Setting) -> Outcome {
    let data = vec![1u8; 1 << 20];
    let (target, mut watcher) = setting.pair(data.len())?;
    for round in 0..4 {
        let mut origin = setting.origin(target.server.local_addr())?;
        let (grant, counter) = (target.memory.grant(.., READ_WRITE)?, origin.worker.counter());
        let (mut peer, _) = origin.peer()?;
        let key = peer.unpack(&grant.pack())?;
        target.memory.store(0, 0)?;
        let (accepted, error) = thread::scope(|scope| {
            let writing = scope.spawn(|| {
                let mut put = || match round % 2 {
                    0 => peer.put(&key, 0, &data).start().map(drop),
                    _ => peer.put(&key, 0, &data).count(&counter),
                };
                (0u64..).find_map(|accepted| Some((accepted, put().err()?))).unwrap()
            });
            poll_until(&mut watcher.worker, |_| target.word(0) != 0);
            grant.revoke().map(|()| writing.join().unwrap())
        })?;
        let counts = peer.statistics();
        assert_eq!((error.kind(), counts.operations, counts.errors), (Revoked, accepted, 1));
    }
    Ok(())
}

pub fn revocation_in_mid_operation_is_uncertain(setting: &Setting) -> Outcome {
    const WORDS: usize = 1 << 15;
    let (target, mut watcher) = setting.pair(16 * WORDS)?;
    let (sparse, dense) = (Layout::strided(WORDS, 1, 2), Layout::contiguous(WORDS));
    for round in 0..rounds(if setting.way == Way::Rdma { 2 } else { 20 }) {
        let mut origin = setting.origin(target.server.local_addr())?;
        let grant = target.memory.grant(.., ALL)?;
        let (mut peer, _) = origin.peer()?;
        let key = peer.unpack(&grant.pack())?;
        target.memory.store(0, 0)?;
        let (value, error) = thread::scope(|scope| {
            let writing = scope.spawn(|| {
                let mut data = vec![0; WORDS];
                let mut write = |value| {
                    data.fill(value);
                    match round % 2 {
                        0 => peer.put_strided(&key, 0, sparse, &data, dense).wait(),
                        _ => peer
                            .accumulate_strided(
                                &key,
                                0,
                                sparse,
                                Reduce::Replace,
                                &data,
                                dense,
                                None,
                            )
                            .wait(),
                    }
                };
                (1u64..).find_map(|value| Some((value, write(value).err()?))).unwrap()
            });
            poll_until(&mut watcher.worker, |_| target.word(0) != 0);
            grant.revoke().map(|()| writing.join().unwrap())
        })?;
        assert!(error.may_have_applied() || target.word(0) != value, "it began, yet: {error}");
    }
    Ok(())
}
