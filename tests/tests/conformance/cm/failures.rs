//! rdma_cm: connections that are refused, given up or cut off.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::num::NonZeroU32;
use std::process::Command;
use std::time::Duration;

use bellpull::verbs::cm::{self, Link, Listener};
use bellpull::verbs::{DeviceKind, DeviceOptions, Fault, Mtu, Operation, QpOptions, Request};
use bellpull::{Error, ErrorKind};
use bellpull_tests::{Outcome, PATIENCE, pattern};

use super::{Scene, expect, expect_flushed, padded};
use crate::addresses::exchange;
use crate::events::is_readable;
use crate::lifetimes::open_descriptors;
use crate::rig::{End, Rig};
use crate::target::Target;
use crate::wire;

/// Loses every packet of the client's from now on, or none.
fn cut(scene: &Scene<'_>, is_cut: bool) -> Outcome {
    let lost = if is_cut { "loss 100%" } else { "" };
    match scene.client.device.kind() {
        DeviceKind::Model => {
            Ok(scene.client.device.inject(if is_cut { Fault::PortDown } else { Fault::PortUp })?)
        }
        DeviceKind::Embedded => wire::shape(["", lost]),
        _ => wire::shape([lost, ""]),
    }
}

/// The queue pair and its receive are none the worse for it.
pub fn a_rejection_has_a_reason_and_data(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    scene.client.qp().post_receive(1, ())?;
    for data in [&pattern(1, Link::MAX_REJECT_DATA)[..], b"no"] {
        let [mut ours, mut theirs] = scene.request(b"please")?;
        assert_eq!(theirs.private_data(), padded(b"please", Link::MAX_CONNECT_DATA));
        theirs.reject(data)?;
        for _ in 0..2 {
            let outcome = ours.wait_established(&mut scene.client.cq, PATIENCE);
            expect(outcome, ErrorKind::PeerFailed, "its program refused");
        }
        assert_eq!(ours.reject_reason(), Some(Link::REASON_REFUSED));
        assert_eq!(ours.private_data(), padded(data, Link::MAX_REJECT_DATA));
        assert!(theirs.poll_closed()? && !is_readable(&ours, Duration::ZERO));
    }
    let _links = scene.connect()?;
    scene.server.qp().post(Request::send(()))?;
    scene.client.expect(1, Operation::Receive, 0);
    Ok(())
}

pub fn nobody_listens(rig: &Rig) -> Outcome {
    let Scene { mut client, listener, server: _server, .. } = Scene::new(rig)?;
    // A software device's ports are UDP's. This keeps one from other tests, and takes no packet.
    let ip = listener.local_addr().ip();
    let reserved = rig.far.within(|| Ok(UdpSocket::bind((ip, 0))?))?;
    let address = reserved.local_addr()?;
    reserved.connect(address)?;
    rig.near.within(|| {
        let mut link = Link::connect(&mut client.cq, client.id, address, &[])?;
        let outcome = link.wait_established(&mut client.cq, PATIENCE);
        expect(outcome, ErrorKind::Unreachable, &format!("{address} rejected"));
        assert_eq!(link.reject_reason(), Some(Link::REASON_NO_LISTENER));
        Ok(())
    })
}

/// Dropping is what the kernel does for a process that dies.
pub fn either_end_leaves_at_each_step(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let [mut ours, theirs] = scene.request(&[])?;
    drop(theirs);
    expect(ours.wait_established(&mut scene.client.cq, PATIENCE), ErrorKind::PeerFailed, "ended");

    // The server hears of it when it accepts, or just after.
    let [ours, mut theirs] = scene.request(&[])?;
    drop(ours);
    assert!(!theirs.wait_closed(Duration::from_millis(20))?, "a request hears nothing");
    let accepted = theirs.accept(&mut scene.server.cq, scene.server.id, &[]);
    let outcome = accepted.and_then(|()| theirs.wait_established(&mut scene.server.cq, PATIENCE));
    expect(outcome, ErrorKind::PeerFailed, &theirs.peer_addr().to_string());

    scene.renew()?;
    scene.server.qp().post_receive(1, ())?;
    let [ours, mut theirs] = scene.request(&[])?;
    scene.accept(&mut theirs, &[])?;
    assert!(is_readable(&ours, PATIENCE), "no reply came");
    drop(ours);
    let outcome = theirs.wait_established(&mut scene.server.cq, PATIENCE);
    expect(outcome, ErrorKind::PeerFailed, "rejected");
    expect_flushed(&mut scene.server, 1);

    for leaver in 0..2 {
        scene.renew()?;
        scene.ends().try_for_each(|end| end.qp().post_receive(2, ()))?;
        let mut links = Vec::from(scene.connect()?);
        drop(links.remove(leaver));
        assert!(links[0].wait_closed(PATIENCE)?);
        scene.ends().for_each(|end| expect_flushed(end, 2));
    }

    scene.renew()?;
    let address = scene.listen_anew()?;
    let mut ours = scene.dial(address, &[])?;
    assert!(is_readable(&scene.listener, PATIENCE), "no request came");
    drop(scene.listener);
    expect(ours.wait_established(&mut scene.client.cq, PATIENCE), ErrorKind::PeerFailed, "ended");
    Ok(())
}

pub fn a_wait_that_times_out_can_be_resumed(rig: &Rig) -> Outcome {
    const BRIEFLY: Duration = Duration::from_millis(2);
    let mut scene = Scene::new(rig)?;
    assert!(scene.listener.wait(BRIEFLY)?.is_none());
    let mut links = scene.request(&[])?;
    let outcome = links[0].wait_established(&mut scene.client.cq, BRIEFLY);
    expect(outcome, ErrorKind::TimedOut, "an answer from");
    scene.accept(&mut links[1], &[])?;
    let outcome = links[1].wait_established(&mut scene.server.cq, BRIEFLY);
    expect(outcome, ErrorKind::TimedOut, "a confirmation from");
    scene.establish(&mut links)?;
    assert!(!links[0].wait_closed(BRIEFLY)?);
    exchange(&mut scene.client, &scene.server)
}

pub fn bad_calls_lose_nothing(rig: &Rig) -> Outcome {
    use ErrorKind::{InvalidInput, NotFound};
    let mut scene = Scene::new(rig)?;
    let (address, long) = (scene.listener.local_addr(), [0; 300]);
    let device = &scene.server.device;
    for foreign in ["203.0.113.9:0", "224.0.0.1:0"] {
        expect(Listener::bind(device, foreign), NotFound, "is not an address of");
    }
    for taken in [address, (Ipv4Addr::UNSPECIFIED, address.port()).into()] {
        expect(Listener::bind(device, taken), ErrorKind::Io, "in use");
    }
    let End { cq, id, .. } = &mut scene.client;
    expect(Link::connect(cq, *id, address, &long[..57]), InvalidInput, "holds 56");
    expect(Link::connect(cq, *id, "no port", &[]), InvalidInput, "cannot resolve");
    expect(Link::connect(cq, *id, (address.ip(), 0), &[]), InvalidInput, "one server");
    expect(Link::connect(cq, scene.server.id, address, &[]), NotFound, "another completion queue");

    let mut links = scene.request(&[])?;
    let ([ours, theirs], Scene { client, server, .. }) = (&mut links, &mut scene);
    expect(Link::connect(&mut client.cq, client.id, address, &[]), InvalidInput, "is used");
    let endpoint = server.qp().endpoint().clone();
    expect(client.qp().connect(&endpoint), InvalidInput, "is used");
    expect(ours.reject(&[]), InvalidInput, "not a request");
    expect(ours.poll_established(&mut server.cq), NotFound, "another completion queue");
    expect(theirs.poll_established(&mut server.cq), InvalidInput, "not accepted");
    expect(theirs.reject(&long[..149]), InvalidInput, "holds 148");
    expect(theirs.accept(&mut server.cq, server.id, &long[..197]), InvalidInput, "holds 196");
    expect(theirs.accept(&mut client.cq, client.id, &[]), InvalidInput, "listener's `Device`");

    scene.accept(&mut links[1], &[])?;
    expect(links[1].reject(&[]), InvalidInput, "not a request");
    scene.establish(&mut links)?;
    exchange(&mut scene.client, &scene.server)
}

pub fn a_reset_frees_the_queue_pair_from_its_link(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let [mut ours, _theirs] = scene.request(&[])?;
    scene.client.qp().abort()?;
    let outcome = ours.poll_established(&mut scene.client.cq);
    expect(outcome, ErrorKind::InvalidInput, "stopped during the handshake");

    scene.renew()?;
    let [mut ours, mut theirs] = scene.connect()?;
    scene.renew()?;
    // The old link ends while the queue pairs have another connection.
    scene.client.connect(&mut scene.server)?;
    ours.disconnect()?;
    assert!(theirs.wait_closed(PATIENCE)? && ours.wait_closed(PATIENCE)?);
    exchange(&mut scene.client, &scene.server)?;

    scene.renew()?;
    let _links = scene.connect()?;
    exchange(&mut scene.client, &scene.server)
}

pub fn destroying_the_queue_pair_ends_the_handshake(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let [mut ours, mut theirs] = scene.request(&[])?;
    scene.accept(&mut theirs, &[])?;
    assert!(is_readable(&ours, PATIENCE), "no reply came");
    scene.client.cq.destroy_qp(scene.client.id)?;
    let outcome = ours.poll_established(&mut scene.client.cq);
    expect(outcome, ErrorKind::InvalidInput, "stopped during the handshake");
    let outcome = theirs.wait_established(&mut scene.server.cq, PATIENCE);
    expect(outcome, ErrorKind::PeerFailed, "rejected");
    Ok(())
}

/// The client chooses the MTU, so a server with less must refuse.
pub fn an_mtu_that_the_server_lacks(rig: &Rig) -> Outcome {
    let cap = |options: &mut QpOptions| options.path_settings.mtu = Some(Mtu::MIN);
    let mut scene = Scene::with(rig, false, |_| {}, cap)?;
    let [mut ours, mut theirs] = scene.request(&[])?;
    let outcome = theirs.accept(&mut scene.server.cq, scene.server.id, &[]);
    expect(outcome, ErrorKind::Unsupported, "this end's is 256");
    expect(ours.wait_established(&mut scene.client.cq, PATIENCE), ErrorKind::PeerFailed, "refused");
    Ok(())
}

pub fn nothing_is_left_open(rig: &Rig) -> Outcome {
    let before = open_descriptors()?;
    either_end_leaves_at_each_step(rig).and_then(|()| a_rejection_has_a_reason_and_data(rig))?;
    assert_eq!(open_descriptors()?, before);

    // The port is free at once, though the device lives on.
    let Scene { listener, server, .. } = Scene::new(rig)?;
    let address = listener.local_addr();
    drop(listener);
    assert_eq!(Listener::bind(&server.device, address)?.local_addr(), address);
    Ok(())
}

pub fn a_message_stands_in_for_a_lost_rtu(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    scene.server.qp().post_receive(1, ())?;
    let [mut ours, mut theirs] = scene.request(&[])?;
    scene.accept(&mut theirs, &[])?;
    assert!(is_readable(&ours, PATIENCE), "no reply came");
    cut(&scene, true)?;
    assert!(ours.poll_established(&mut scene.client.cq)?);
    cut(&scene, false)?;
    scene.client.qp().post(Request::send(()))?;
    scene.client.expect(0, Operation::Send, 0);

    // No repeated RTU can help now. The wait finds the message, and leaves it to be polled.
    cut(&scene, true)?;
    theirs.wait_established(&mut scene.server.cq, PATIENCE)?;
    scene.server.expect(1, Operation::Receive, 0);
    cut(&scene, false)?;
    // The connection manager knows it too, or it would send no DREQ.
    theirs.disconnect()?;
    assert!(ours.wait_closed(PATIENCE)? && theirs.wait_closed(PATIENCE)?);
    Ok(())
}

/// The server's manager reports only the disconnection, but the link was established all the same.
pub fn a_disconnection_stands_in_for_a_lost_rtu(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let [mut ours, mut theirs] = scene.request(&[])?;
    scene.accept(&mut theirs, &[])?;
    assert!(is_readable(&ours, PATIENCE), "no reply came");
    cut(&scene, true)?;
    assert!(ours.poll_established(&mut scene.client.cq)?);
    // From now on a repeated reply draws no RTU, and only a repeat of the DREQ gets through.
    ours.disconnect()?;
    cut(&scene, false)?;
    theirs.wait_established(&mut scene.server.cq, PATIENCE)?;
    assert!(theirs.wait_closed(PATIENCE)? && ours.wait_closed(PATIENCE)?);
    Ok(())
}

/// The server misses the client's giving up, and then hears from the same queue pair again.
pub fn a_stale_connection_is_named(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let [ours, theirs] = scene.request(&[])?;
    cut(&scene, true)?;
    drop(ours);
    cut(&scene, false)?;
    let (address, End { cq, id, .. }) = (scene.listener.local_addr(), &mut scene.client);
    rig.near.within(|| {
        let mut again = Link::connect(cq, *id, address, &[])?;
        let outcome = again.wait_established(cq, PATIENCE);
        expect(outcome, ErrorKind::PeerFailed, "use a new queue pair");
        assert_eq!(again.reject_reason(), Some(Link::REASON_STALE));
        Ok(())
    })?;
    drop(theirs);
    let _links = scene.connect()?;
    exchange(&mut scene.client, &scene.server)
}

/// The server's device goes, under a listener, a request and an established link.
fn outlive(mut scene: Scene<'_>, remove: impl FnOnce(&End) -> Outcome) -> Outcome {
    let [_ours, mut established] = scene.connect()?;
    for end in scene.ends() {
        end.id = end.cq.create_qp(&end.domain, &QpOptions::default())?;
    }
    let [_asking, mut request] = scene.request(&[])?;
    remove(&scene.server)?;

    let (End { cq, id, device, .. }, gone) = (&mut scene.server, ErrorKind::DeviceFailed);
    match established.wait_closed(PATIENCE) {
        // There the client is on the same device, and the kernel may take its end apart first.
        Ok(true) if device.kind() == DeviceKind::Kernel => {}
        outcome => expect(outcome, gone, "removed"),
    }
    expect(scene.listener.wait(PATIENCE), gone, "removed");
    match request.accept(cq, *id, &[]) {
        // The same holds for the client that is asking.
        Err(error)
            if device.kind() == DeviceKind::Kernel && error.kind() == ErrorKind::PeerFailed => {}
        outcome => expect(outcome, gone, device.name()),
    }
    Ok(())
}

pub fn a_removed_card_ends_every_wait(rig: &Rig) -> Outcome {
    outlive(Scene::new(rig)?, |server| Ok(server.device.inject(Fault::Removal)?))
}

/// The kernel has one connection manager for all of its devices.
pub fn a_second_device_comes_and_goes(rig: &Rig) -> Outcome {
    wire::run("ip link add second type dummy")?;
    wire::run("ip address add 198.51.100.1/24 dev second")?;
    wire::run("ip link set second up")?;
    wire::run("rdma link add rxe1 type rxe netdev second")?;
    let by = |ip: &str| cm::open_for((ip, 1), &DeviceOptions::default());
    for (ip, name) in [("192.0.2.2", "rxe0"), ("198.51.100.7", "rxe1"), ("127.0.0.1", "soft")] {
        assert_eq!(by(ip)?.name(), name);
    }
    expect(by("203.0.113.9"), ErrorKind::NotFound, "cannot find a route");
    let from = |gid: &str| {
        let mut options = DeviceOptions::default();
        options.path_settings.set("gid", gid).and_then(|()| cm::open_for("192.0.2.2:1", &options))
    };
    assert_eq!(from("198.51.100.1")?.name(), "rxe1");
    expect(from("127.0.0.1"), ErrorKind::NotFound, "meets the path settings");

    let second = Rig::of(&Target::named("rxe1"));
    let (mut scene, first) = (Scene::new(&second)?, rig.near.open()?);
    for foreign in ["198.51.100.1:0", "127.0.0.1:0"] {
        expect(Listener::bind(&first, foreign), ErrorKind::NotFound, "not an address of rxe0");
    }
    let mut everywhere = Listener::bind(&first, "0.0.0.0:0")?;
    let address = (scene.listener.local_addr().ip(), everywhere.local_addr().port());
    let mut ours = scene.dial(address.into(), &[])?;
    assert!(is_readable(&everywhere, PATIENCE) && everywhere.poll()?.is_none());
    expect(ours.wait_established(&mut scene.client.cq, PATIENCE), ErrorKind::PeerFailed, "refused");
    drop(ours);

    // The removal ends only when the device is closed.
    let mut removal = None;
    outlive(scene, |_| {
        removal = Some(Command::new("rdma").args(["link", "delete", "rxe1"]).spawn()?);
        Ok(())
    })?;
    assert!(removal.expect("it was started").wait()?.success());
    wire::run("ip link delete second")
}

/// `soft` is no stand-in for the device that the route leaves by.
pub fn the_kernels_connection_manager_is_missing(_: &Rig) -> Outcome {
    let (node, hidden) = ("/dev/infiniband/rdma_cm", "/dev/infiniband/hidden");
    std::fs::rename(node, hidden)?;
    let [by_rxe, by_loopback] =
        ["192.0.2.2:1", "127.0.0.1:1"].map(|it| cm::open_for(it, &DeviceOptions::default()));
    std::fs::rename(hidden, node)?;
    expect(by_rxe, ErrorKind::NotFound, "modprobe rdma_ucm");
    assert_eq!(by_loopback?.name(), "soft");
    Ok(())
}

pub fn no_route_leads_there(rig: &Rig) -> Outcome {
    let End { mut cq, id, .. } = rig.near.end(|_| {})?;
    let outcome = Link::connect(&mut cq, id, "127.0.0.1:7471", &[]);
    expect(outcome, ErrorKind::Unreachable, "even for a peer on this host");
    let outcome = Link::connect(&mut cq, id, "[2001:db8:9::1]:7471", &[])
        .and_then(|mut link| link.wait_established(&mut cq, PATIENCE));
    expect(outcome, ErrorKind::Unreachable, "cannot find a path");
    Ok(())
}

/// Whichever command fails at either end, the error names it, and the next attempt starts afresh.
pub fn each_command_fails_in_turn(rig: &Rig) -> Outcome {
    for victim in 0..2 {
        let mut scene = Scene::new(rig)?;
        let device = scene.ends().nth(victim).expect("an end").device.clone();
        let mut failed = Vec::new();
        for nth in (1..=16).filter_map(NonZeroU32::new) {
            let address = scene.listen_anew()?;
            device.inject(Fault::FailCommand(nth))?;
            let outcome = connect_step_by_step(&mut scene, address);
            // These take the fault, if the handshake had fewer commands.
            (0..nth.get()).for_each(|_| drop(device.port(1)));
            if let Err(error) = outcome {
                assert_eq!(error.raw_os_error(), Some(libc::ENOMEM), "command {nth}: {error}");
                failed.push(nth.get());
            }
            scene.renew()?;
        }
        assert!(failed.len() > 7 && !failed.contains(&16), "these commands failed: {failed:?}");
    }
    Ok(())
}

/// Ends at the first error, so the end at fault is heard before its peer.
fn connect_step_by_step(scene: &mut Scene<'_>, address: SocketAddr) -> Result<(), Error> {
    let Scene { client, server, listener, .. } = scene;
    let mut ours = Link::connect(&mut client.cq, client.id, address, &[])?;
    ours.poll_established(&mut client.cq)?;
    let mut theirs = listener.wait(PATIENCE)?.expect("a request");
    theirs.accept(&mut server.cq, server.id, &[])?;
    ours.wait_established(&mut client.cq, PATIENCE)?;
    theirs.wait_established(&mut server.cq, PATIENCE)
}
