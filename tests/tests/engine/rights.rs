//! A peer that posts raw verbs, and so makes none of the engine's checks.

use bellpull::internal::RemoteKeyExt;
use bellpull::verbs::{CqOptions, QpOptions, Region, Remote, Request, Status};
use bellpull::{Access, Grant, PeerOptions};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::raw::exchange_endpoints;
use crate::rig::{ALL, Setting, poll_until};

pub fn the_device_enforces_them(setting: &Setting) -> Outcome {
    let target = setting.target(4096)?;
    let mut passive = target.engine.worker()?;
    let loopback = passive.loopback()?;
    let mut expected = pattern(1, 4096);
    target.memory.write(0, &expected)?;

    let mut place =
        |grant: &Grant| Outcome::Ok(passive.peer(loopback)?.unpack(&grant.pack())?.remote());
    let mut attempts = Vec::new();
    let mut standing = Vec::new();
    let rights = [Access::READ, Access::WRITE, Access::ATOMIC];
    for given in rights {
        let grant = target.memory.grant(1024..1088, given)?;
        let first = place(&grant)?;
        attempts.extend(rights.map(|used| (used, first.at(56), used == given)));
        attempts.push((given, first.at(64), false));
        attempts.push((given, Remote { address: first.address - 8, ..first }, false));
        standing.push(grant);
    }
    let revoked = target.memory.grant(.., ALL)?;
    let gone = place(&revoked)?;
    attempts.extend(rights.map(|used| (used, gone, false)));

    let raw = setting.open()?;
    let device = raw.devices().next().expect("a device");
    let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
    let local = domain.register(&Region::new(8)?, .., Access::NONE)?;
    revoked.revoke()?;
    for (used, at, allowed) in attempts {
        let qp = cq.create_qp(&domain, &QpOptions::default())?;
        let (id, record) = passive.offer(&PeerOptions::default())?;
        let (forged, theirs) = exchange_endpoints(&record, &[cq.qp(qp)?.endpoint().clone()])?;
        passive.join(id, &forged)?;
        cq.qp(qp)?.connect(&theirs[0])?;
        match used {
            Access::READ => cq.qp(qp)?.post(Request::read(local.sink(..)?, at))?,
            Access::WRITE => cq.qp(qp)?.post(Request::write(&[0; 8], at))?,
            _ => cq.qp(qp)?.post(Request::fetch_add(local.sink(..)?, at, 5))?,
        }
        let status = cq.wait(PATIENCE)?.expect("a completion").status;
        let due = if allowed { Status::Success } else { Status::RemoteAccess };
        assert_eq!(status, due, "{used:?} at {at:?}");
        if allowed && used == Access::WRITE {
            // Its acknowledgement does not mean that it has landed.
            poll_until(&mut passive, |_| target.word(1080 / 8) == 0);
        }
        cq.destroy_qp(qp)?;
        passive.abort(id)?;
    }
    expected[1080..1088].copy_from_slice(&5u64.to_le_bytes());
    assert_same(&target.bytes(), &expected, "one write and one addition were allowed");
    Ok(())
}
