//! Revocation, where the device reuses keys and where keys outlive their connections.

use std::fs::File;

use bellpull::ErrorKind::{PermissionDenied, Revoked};
use bellpull::internal::RemoteKeyExt;
use bellpull::verbs::{DeviceKind, DmaBuf};
use bellpull::{Engine, Grant, Memory, MemoryOptions, Pool};
use bellpull_tests::Outcome;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::rig::{ALL, Setting, contents, kind_of, poll_until, refused, uncertain};

const LEN: usize = 1 << 16;

/// The same bytes, fresh bytes at the same address, and a pool's range that is handed out again.
pub fn a_stale_key_reaches_no_later_grant(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let is_untouched = |memory: &Memory| contents(memory) == [0; LEN];

    let memory = engine.allocate(LEN)?;
    try_stale_keys(
        setting,
        &engine,
        || Ok((memory.grant(.., ALL)?, ())),
        |()| is_untouched(&memory),
    )?;

    let grant_all = |memory: Memory| Ok((memory.grant(.., ALL)?, memory));
    try_stale_keys(setting, &engine, || grant_all(engine.allocate(LEN)?), is_untouched)?;

    let pool = Pool::new(LEN)?;
    let pooled =
        || grant_all(engine.register_allocation(&pool.allocate(LEN)?, &MemoryOptions::default())?);
    try_stale_keys(setting, &engine, pooled, is_untouched)
}

/// Every dma-buf starts at offset 0, so offsets cannot tell two of them apart.
pub fn a_stale_key_reaches_no_later_dma_buf(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    assert_eq!(kind_of(&engine), DeviceKind::Model);
    let exported = || {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = File::from(memfd_create(c"dma-buf", flags)?);
        file.set_len(LEN as u64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK))?;
        let memory = engine.register_dma_buf(DmaBuf::new(file.try_clone()?.into())?)?;
        Ok((memory.grant(.., ALL)?, file))
    };
    try_stale_keys(setting, &engine, exported, |file| {
        let mut bytes = vec![1; LEN];
        std::os::unix::fs::FileExt::read_exact_at(file, &mut bytes, 0).is_ok() && bytes == [0; LEN]
    })
}

/// Revokes what `grant` makes and makes another, and then has a peer that was never told put, get
/// and add through the old key.
fn try_stale_keys<M>(
    setting: &Setting,
    engine: &Engine,
    grant: impl Fn() -> Outcome<(Grant, M)>,
    is_untouched: impl Fn(&M) -> bool,
) -> Outcome {
    let (mut passive, mut worker) = (engine.worker()?, setting.open()?.worker()?);
    for operation in 0..3 {
        // With no control connection, the origin cannot hear of the revocation.
        let (passive_id, theirs) = passive.offer(&setting.peer)?;
        let (id, ours) = worker.offer(&setting.peer)?;
        passive.join(passive_id, &ours)?;
        worker.join(id, &theirs)?;
        let mut peer = worker.peer(id)?;

        let (old, memory) = grant()?;
        let stale = peer.unpack(&old.pack())?;
        old.revoke()?;
        drop(memory);
        let (new, memory) = grant()?;
        if kind_of(engine) == DeviceKind::Model {
            assert_eq!(peer.unpack(&new.pack())?.remote().key, stale.remote().key, "a reused rkey");
        }
        let outcome = match operation {
            0 => peer.put(&stale, 0, 0xdead_u64).wait(),
            1 => peer.get_value::<u64>(&stale, 0).wait().map(drop),
            _ => peer.fetch_add(&stale, 0, 1).wait().map(drop),
        };
        uncertain(outcome, PermissionDenied);
        assert!(is_untouched(&memory), "operation {operation} landed");
        worker.abort(id)?;
        passive.abort(passive_id)?;
    }
    Ok(())
}

pub fn a_key_hears_over_a_later_connection(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    origin.worker.abort(origin.id)?;
    origin.id = origin.worker.connect(target.server.local_addr())?;
    origin.worker.peer(origin.id)?.put(&origin.key, 0, 1u64).wait()?;

    target.grant.revoke()?;
    poll_until(&mut origin.worker, |_| origin.key.is_revoked());
    let (mut peer, key) = origin.peer()?;
    refused(peer.put(key, 0, 2u64).wait(), Revoked);
    assert!(peer.failure().is_none());
    Ok(())
}

pub fn a_key_hears_through_another_worker(setting: &Setting) -> Outcome {
    let (target, origin) = setting.pair(8)?;
    let mut other = origin.worker.engine().worker()?;
    let id = other.connect(target.server.local_addr())?;
    drop(origin.worker);

    target.grant.revoke()?;
    poll_until(&mut other, |_| origin.key.is_revoked());
    refused(other.peer(id)?.put(&origin.key, 0, 1u64).wait(), Revoked);
    Ok(())
}

/// There are more keys than are asked about at once.
pub fn connecting_tells_which_keys_were_revoked_meanwhile(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let (mut peer, _) = origin.peer()?;
    let (mut grants, mut keys) = (Vec::new(), Vec::new());
    for _ in 0..300 {
        let grant = target.memory.grant(.., ALL)?;
        keys.push(peer.unpack(&grant.pack())?);
        grants.push(Some(grant));
    }
    origin.worker.abort(origin.id)?;
    grants.iter_mut().step_by(3).for_each(|grant| *grant = None);

    origin.worker.connect(target.server.local_addr())?;
    for (index, (key, grant)) in keys.iter().zip(&grants).enumerate() {
        assert_eq!(key.is_revoked(), grant.is_none(), "key {index}");
    }
    drop(grants);
    poll_until(&mut origin.worker, |_| keys.iter().all(|key| key.is_revoked()));
    Ok(())
}
