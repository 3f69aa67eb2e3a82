//! Connections over each kind of address, and what their packets look like from outside.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use bellpull::ErrorKind;
use bellpull::verbs::{
    self, Access, Device, DeviceKind, DeviceOptions, Endpoint, Gid, GidChoice, GidKind, LinkLayer,
    Mtu, Operation, PathSettings, QpOptions, Remote, Request,
};
use bellpull_tests::{Outcome, PATIENCE, Stop, assert_same, in_guest, pattern};

use crate::rig::{End, Rig};
use crate::wire;

pub fn exchange(a: &mut End, b: &End) -> Outcome {
    let bytes = pattern(1, 9000);
    let (source, target) = (a.memory(&bytes, Access::NONE)?, b.memory(&[0; 9000], Access::WRITE)?);
    a.qp().post(Request::write(source.source(..)?, target.remote()))?;
    a.expect(0, Operation::Write, bytes.len());
    a.settle(b)?;
    assert_same(&target.bytes(), &bytes, "the write");
    Ok(())
}

/// One of the device's own addresses. An InfiniBand GID counts as IPv6.
pub fn gid_of_family(device: &Device, family: &str, wanted: fn(IpAddr) -> bool) -> Outcome<Gid> {
    let usable = device.gids(1)?.into_iter().filter(|entry| entry.kind != GidKind::RoceV1);
    let routable = |gid: &Gid| match gid.ip() {
        IpAddr::V6(ip) => !ip.is_unicast_link_local(),
        IpAddr::V4(_) => true,
    };
    let gids = usable.map(|entry| entry.gid).filter(|gid| wanted(gid.ip()));
    gids.max_by_key(|gid| (gid.ip().is_loopback(), routable(gid)))
        .ok_or_else(|| Stop::HostLacks(format!("{} has no {family} address", device.name())))
}

fn over(rig: &Rig, family: &str, wanted: fn(IpAddr) -> bool) -> Outcome {
    let device = rig.near.open()?;
    let gid = gid_of_family(&device, family, wanted)?;
    let mut options = QpOptions::default();
    options.path_settings.gid = Some(GidChoice::Address(gid));
    let (mut a, mut b) = (End::new(device, &options)?, rig.far.end(|_| {})?);
    a.connect(&mut b)?;
    assert_eq!(a.qp().connection().map(|path| path.local), Some(gid));
    exchange(&mut a, &b)
}

pub fn ipv4(rig: &Rig) -> Outcome {
    if rig.near.open()?.port(1)?.link_layer == LinkLayer::InfiniBand {
        let (mut a, peer) = (rig.near.end(|_| {})?, Ipv4Addr::LOCALHOST.to_ipv6_mapped().octets());
        let error = a.qp().connect(&Endpoint::new(2, 0, peer.into(), Mtu::MIN)).unwrap_err();
        assert!(error.to_string().contains("on InfiniBand and the peer's on Ethernet"), "{error}");
        return Ok(());
    }
    over(rig, "IPv4", |ip| ip.is_ipv4())
}

pub fn ipv6(rig: &Rig) -> Outcome {
    over(rig, "IPv6", |ip| ip.is_ipv6())
}

/// Two queue pairs of one `Device`, and then one that is its own peer.
pub fn own_device(rig: &Rig) -> Outcome {
    let mut a = rig.near.end(|_| {})?;
    let mut b = End::new(a.device.clone(), &QpOptions::default())?;
    a.connect(&mut b)?;
    exchange(&mut a, &b)?;

    let mut alone = End::new(a.device.clone(), &QpOptions::default())?;
    let itself = alone.qp().endpoint().clone();
    alone.qp().connect(&itself)?;
    let memory = alone.memory(b"from....", Access::READ)?;
    alone.qp().post(Request::read(memory.sink(4..)?, memory.remote()))?;
    alone.expect(0, Operation::Read, 4);
    assert_eq!(memory.bytes(), b"fromfrom");
    Ok(())
}

/// A plain socket plays the peer, and sees which port the packets come from.
pub fn udp_source_port(rig: &Rig) -> Outcome {
    let device = rig.near.open()?;
    for port in [0xC000, 0xFFFE] {
        let mut options = QpOptions::default();
        options.path_settings.udp_source_port = Some(port);
        if !device.capabilities().udp_source_port {
            let mut cq = device.create_cq(&Default::default())?;
            let error = cq.create_qp(&device.create_pd()?, &options).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains("more queue pairs"), "{error}");
            continue;
        }
        let (mut a, mut b) = (End::new(device.clone(), &options)?, rig.far.end(|_| {})?);
        a.connect(&mut b)?;
        exchange(&mut a, &b)?;
        drop(a);
        if device.port(1)?.link_layer == LinkLayer::InfiniBand {
            continue;
        }

        let socket = match device.kind() {
            DeviceKind::Embedded | DeviceKind::Model => UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?,
            // The guest's card has nobody on its cable. Its firmware's own tests read the packets.
            DeviceKind::Hardware if in_guest() => continue,
            _ if in_guest() => {
                wire::shape(wire::CLEAN)?;
                wire::at_the_far_end(|| Ok(UdpSocket::bind((wire::FAR_IPV4, wire::ROCE_PORT))?))?
            }
            _ => return Err(Stop::HostLacks("a second host, to look at the packets".into())),
        };
        let listening = socket.local_addr()?;
        let mut peer = Endpoint::new(2, 0, listening.ip().into(), Mtu::MIN);
        peer.lid = listening.port();
        let mut a = End::new(device.clone(), &options)?;
        a.qp().connect(&peer)?;
        a.qp().post(Request::write((), Remote::default()))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        assert_eq!(socket.recv_from(&mut [0; 64])?.1.port(), port);
    }
    Ok(())
}

pub fn endpoints_rank_each_other(rig: &Rig) -> Outcome {
    let (mut a, mut b) = (rig.near.end(|_| {})?, rig.far.end(|_| {})?);
    let (ours, theirs) = (a.qp().endpoint().clone(), b.qp().endpoint().clone());
    assert!(ours.affinity(&theirs).is_some());
    assert_eq!(ours.affinity(&theirs), theirs.affinity(&ours));
    let mut unreachable = theirs.clone();
    unreachable.addresses.clear();
    assert_eq!(ours.affinity(&unreachable), None);
    Ok(())
}

pub fn path_settings_come_from_the_queue_pair_and_then_the_device(rig: &Rig) -> Outcome {
    let mut options = DeviceOptions::named(rig.near.open()?.name());
    options.path_settings.retries = Some(1);
    options.path_settings.rnr_retries = Some(2);
    let mut asked = PathSettings::default();
    asked.retries = Some(3);
    let filled = verbs::open(&options)?.fill_path_settings(&asked);
    assert_eq!((filled.retries, filled.rnr_retries, filled.rnr_delay), (Some(3), Some(2), None));
    Ok(())
}
