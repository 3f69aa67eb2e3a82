//! A peer can touch only what it holds a key for.

use std::net::SocketAddr;
use std::time::Duration;

use bellpull::internal::RemoteKeyExt;
use bellpull::verbs::{self, CqOptions, DeviceOptions, QpOptions, Region, Request, Status};
use bellpull::{Access, ErrorKind};
use bellpull_base::record::{Format, HEADER, Reader, Writer};
use bellpull_tests::{Outcome, PATIENCE, assert_same, cases};

use crate::Cases;
use crate::rig::{LEN, Setting, Visit, assert_error};

pub const CASES: Cases = cases![a_forged_key_changes_nothing];

/// These need a device for each of several addresses.
pub const SOFTWARE: Cases = cases![packets_from_another_address_change_nothing];

/// A packed key with one field replaced, and a checksum to match.
pub fn forge(packed: &[u8], old: &[u8], new: &[u8]) -> Outcome<Vec<u8>> {
    let format = Format { kind: packed[2], version: packed[3], name: "key" };
    let mut body = packed[HEADER..packed.len() - 4].to_vec();
    let at = body.windows(old.len()).position(|field| field == old).expect("the field");
    body[at..at + new.len()].copy_from_slice(new);
    let mut forged = Writer::new(format, Reader::new(format, packed)?.incarnation);
    for byte in body {
        forged.put([byte]);
    }
    Ok(forged.finish())
}

/// The origin's own checks believe the key, so it is the target's device that refuses.
fn a_forged_key_changes_nothing(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let bystander = Visit::new(&mut worker, site.address())?;
    let writable = site.memory.grant(4096..8192, Access::WRITE)?;
    let readable = site.memory.grant(4096..8192, Access::READ)?;
    let remote = worker.peer(bystander.id)?.unpack(&writable.pack())?.remote();

    let extent =
        |len: u64, rights: Access| [&len.to_le_bytes()[..], &rights.bits().to_le_bytes()].concat();
    let (address, key) = (remote.address.to_le_bytes(), remote.key.to_le_bytes());
    let forgeries = [
        (
            forge(&writable.pack(), &extent(4096, Access::WRITE), &extent(8192, Access::WRITE))?,
            4092,
        ),
        (forge(&readable.pack(), &extent(4096, Access::READ), &extent(4096, Access::WRITE))?, 0),
        (forge(&writable.pack(), &address, &(remote.address - 8).to_le_bytes())?, 0),
        (forge(&writable.pack(), &key, &(remote.key ^ 0x55).to_le_bytes())?, 0),
    ];
    for (forged, offset) in forgeries {
        let id = worker.connect(site.address())?;
        let mut peer = worker.peer(id)?;
        let key = peer.unpack(&forged)?;
        let error = peer.put(&key, offset, u64::MAX).wait().unwrap_err();
        // The target's word, over TCP, can overtake its device's.
        let kind = match error.to_string().contains("it has given up") {
            true => ErrorKind::PeerFailed,
            false => ErrorKind::PermissionDenied,
        };
        assert_error(&error, kind, &["remote access error"]);
        worker.abort(id)?;
    }
    assert_same(&site.contents()?, &vec![0; LEN], "the target's memory");
    Ok(bystander.assert_works(&mut worker)?)
}

/// The impostor knows the queue pair, the sequence number and the key.
fn packets_from_another_address_change_nothing(setting: &Setting) -> Outcome {
    let end = |host: u8| {
        let mut options = DeviceOptions::named(&setting.device);
        options.address = Some(SocketAddr::from(([127, 0, 0, host], 0)));
        let device = verbs::open(&options)?;
        let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
        let mut qp = QpOptions::default();
        qp.first_psn = Some(7);
        qp.path_settings.ack_timeout = (host == 3).then_some(Duration::from_millis(10));
        cq.create_qp(&domain, &qp).map(|id| (domain, cq, id))
    };
    let ((domain, mut target, id), rightful, impostor) = (end(1)?, end(2)?, end(3)?);
    let region = Region::new(8)?;
    let registration = domain.register(&region, .., Access::ATOMIC)?;
    let (mut target, mut rightful) = (target.qp(id)?, rightful);
    target.connect(rightful.1.qp(rightful.2)?.endpoint())?;

    let turns = [(impostor, Status::RetriesExceeded, 0), (rightful, Status::Success, 1)];
    for ((domain, mut cq, id), status, total) in turns {
        let (mut qp, pool) = (cq.qp(id)?, domain.create_buffers(1, 8)?);
        qp.connect(target.endpoint())?;
        qp.post(Request::fetch_add(pool.take().unwrap(), registration.remote(), 1))?;
        assert_eq!(cq.wait(PATIENCE)?.expect("a completion").status, status);
        assert_eq!(region.word(0)?.load(), total);
    }
    Ok(())
}
