//! Large transfers over several queue pairs and devices.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicU16, Ordering};

use bellpull::ErrorKind::{InvalidInput, Unsupported};
use bellpull::verbs::{DeviceKind, Endpoint, Mtu};
use bellpull::{Pages, Peer, RemoteKey, Signal};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::raw::exchange_endpoints;
use crate::rig::{Origin, Setting, kind_of, refused};
use crate::transfers::round_trips;

const STRIPED: usize = 256 << 10;

pub fn over_queue_pairs_and_devices(setting: &Setting) -> Outcome {
    let wide = setting.with(|s| {
        s.engine.devices.push(s.engine.devices[0].clone());
        s.peer.queue_pairs = 2;
    });
    round_trips(&wide, &[STRIPED - 1, STRIPED, 2 * STRIPED + 1])?;

    let (target, mut origin) = wide.pair(STRIPED)?;
    let local = origin.worker.engine().allocate(STRIPED)?;
    let (mut peer, key) = origin.peer()?;
    assert_eq!(peer.connections().len(), 4);
    peer.put(key, 0, local.span(..)?).wait()?;
    peer.get(key, 0, local.span(..)?).wait()?;
    let shares: Vec<_> = origin.worker.statistics().iter().map(|one| one.rdma_bytes).collect();
    assert_eq!(shares, [STRIPED as u64; 2]);

    // The two ends need not have as many devices.
    let narrow = setting.target(STRIPED)?;
    let three = setting.with(|s| s.peer.queue_pairs = 3);
    for (setting, target) in [(&three, &target), (&wide, &narrow)] {
        let mut origin = setting.origin(target.server.local_addr())?;
        let (mut peer, key) = origin.peer()?;
        peer.put(key, 0, &vec![7u8; STRIPED]).wait()?;
        assert!(target.bytes().iter().all(|&byte| byte == 7));
    }
    Ok(())
}

/// The bytes that `work` moves through each of the origin's two devices, in units of `len`.
fn shares(
    origin: &mut Origin,
    len: usize,
    work: impl FnOnce(&mut Peer<'_>, &RemoteKey) -> Outcome,
) -> Outcome<[u64; 2]> {
    let totals =
        |origin: &Origin| [0, 1].map(|device| origin.worker.statistics()[device].rdma_bytes);
    let before = totals(origin);
    let (mut peer, key) = origin.peer()?;
    work(&mut peer, key).and_then(|()| Ok(peer.flush()?))?;
    Ok([0, 1].map(|device| (totals(origin)[device] - before[device]) / len as u64))
}

pub fn streams_spread_or_keep_to_their_memorys_nics(setting: &Setting) -> Outcome {
    const LEN: usize = 32 << 10;
    let wide = setting.with(|s| s.engine.devices.push(s.engine.devices[0].clone()));
    for (ours, theirs, due) in [
        (None, None, [1, 1]),
        (Some(1), None, [0, 2]),
        (Some(0), None, [2, 0]),
        (None, Some(1), [0, 2]),
    ] {
        let (target, mut origin) =
            wide.with(|s| s.memory.devices = Vec::from_iter(theirs)).pair(STRIPED + 8)?;
        let options = wide.with(|s| s.memory.devices = Vec::from_iter(ours)).memory;
        let local = origin.worker.engine().allocate_with(STRIPED, &options)?;
        local.write(0, &pattern(1, STRIPED))?;
        let (all, part, indices) = (local.span(..)?, local.span(..LEN)?, Vec::from_iter(0..8));
        let streamed = shares(&mut origin, 2 * LEN, |peer, key| {
            (0..2).try_for_each(|_| peer.put(key, 0, part).post())?;
            Ok((0..2)
                .try_for_each(|_| peer.get(key, 0, part).queue().and_then(|it| peer.wait(it)))?)
        });
        let pages = Pages::new(&indices, LEN, LEN);
        let paged = shares(&mut origin, STRIPED / 2, |peer, key| {
            Ok(peer.put_pages(key, 0, pages, all, pages).post()?)
        });
        assert_eq!([streamed?, paged?], [due; 2], "here {ours:?}, and there {theirs:?}");
        assert_same(&target.bytes()[..STRIPED], &pattern(1, STRIPED), "the pages");

        let short = shares(&mut origin, 100, |peer, key| {
            peer.put(key, 0, local.span(..100)?).post()?;
            Ok(peer
                .put_with_signal(key, 0, local.span(..100)?, Signal::set(key, STRIPED, 1))
                .post()?)
        });
        assert_eq!(short?, if due[0] > 0 { [2, 0] } else { [0, 2] });
    }
    let beyond = wide.with(|s| s.memory.devices = vec![2]);
    refused(wide.open()?.allocate_with(8, &beyond.memory), InvalidInput);
    Ok(())
}

/// By a listener and by records. Both planes carry their share.
pub fn within_each_plane(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(STRIPED)?;
    let mut passive = target.engine.worker()?;
    let (passive_id, theirs) = passive.offer(&setting.peer)?;
    let (joined, ours) = origin.worker.offer(&setting.peer)?;
    passive.join(passive_id, &ours)?;
    origin.worker.join(joined, &theirs)?;

    let local = origin.worker.engine().allocate(STRIPED)?;
    for id in [origin.id, joined] {
        let mut peer = origin.worker.peer(id)?;
        let paths = Vec::from_iter(peer.connections().iter().map(|path| path.remote.to_string()));
        assert_eq!(paths, ["::1", "127.0.0.1"]);
        peer.put(&origin.key, 0, local.span(..)?).wait()?;
    }
    let shares: Vec<_> = origin.worker.statistics().iter().map(|one| one.rdma_bytes).collect();
    assert_eq!(shares, [STRIPED as u64; 2]);
    Ok(())
}

pub fn udp_source_ports(setting: &Setting) -> Outcome {
    // Above the ports that Linux hands out, and apart from those of other trials.
    static TAKEN: AtomicU16 = AtomicU16::new(0);
    let first = 61_000 + 16 * (std::process::id() % 256) as u16;
    let first = first + TAKEN.fetch_add(2, Ordering::Relaxed);
    let chosen = setting.with(|s| s.peer.udp_source_ports = vec![first, first + 1]);
    let (target, engine) = (setting.target(STRIPED)?, setting.open()?);
    let (mut worker, address) = (engine.worker()?, target.server.local_addr());

    let low = setting.with(|s| s.peer.udp_source_ports = vec![4791]);
    refused(worker.connect_with(address, &low.peer), InvalidInput);
    if !engine.devices().all(|device| device.capabilities().udp_source_port) {
        let error = refused(worker.connect_with(address, &chosen.peer), Unsupported);
        assert!(error.to_string().contains("more queue pairs"), "{error}");
        assert_eq!(worker.peers().count(), 0);
        return Ok(());
    }
    round_trips(&chosen, &[STRIPED])?;
    if !matches!(kind_of(&engine), DeviceKind::Embedded | DeviceKind::Model) {
        // The conformance suite looks at the packets of a kernel's device.
        return Ok(());
    }

    let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
    let listening = socket.local_addr()?;
    let mut wiretap = Endpoint::new(2, 0, listening.ip().into(), Mtu::MIN);
    wiretap.lid = listening.port();
    let (_, record) =
        target.engine.worker()?.offer(&setting.with(|s| s.peer.queue_pairs = 2).peer)?;
    let (id, _) = worker.offer(&chosen.peer)?;
    worker.join(id, &exchange_endpoints(&record, &[wiretap.clone(), wiretap])?.0)?;
    let mut peer = worker.peer(id)?;
    let key = peer.unpack(&target.grant.pack())?;
    peer.get(&key, 0, engine.allocate(STRIPED)?.span(..)?).post()?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut seen = BTreeSet::new();
    while seen.len() < 2 {
        seen.insert(socket.recv_from(&mut [0; 64])?.1.port());
    }
    assert_eq!(seen, [first, first + 1].into());
    Ok(())
}
