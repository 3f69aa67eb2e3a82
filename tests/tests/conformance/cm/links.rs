//! rdma_cm: connections that work.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use bellpull::verbs::cm::{Link, Listener};
use bellpull::verbs::{Access, DeviceKind, Operation, QpOptions, Request, SrqOptions, Status};
use bellpull_hw_specs::roce::opcode::SEND_ONLY;
use bellpull_tests::{Outcome, PATIENCE, Stop, assert_same, pattern};
use nix::poll::{PollFd, PollFlags, poll};

use super::{Scene, expect_flushed};
use crate::addresses::exchange;
use crate::events::is_readable;
use crate::rig::{End, Rig};

fn whole_life(mut scene: Scene<'_>, closer: usize) -> Outcome {
    let (asked, told) = (pattern(1, Link::MAX_CONNECT_DATA), pattern(2, Link::MAX_ACCEPT_DATA));
    for end in scene.ends() {
        let pool = end.domain.create_buffers(2, 5)?;
        (0..2).try_for_each(|id| end.qp().post_receive(id, pool.take().unwrap()))?;
    }
    let mut links = scene.request(&asked)?;
    assert_eq!(links[1].private_data(), asked);
    scene.accept(&mut links[1], &told)?;
    scene.establish(&mut links)?;

    let Scene { mut client, mut server, listener, .. } = scene;
    let ([ours, theirs], address) = (&links, listener.local_addr());
    assert_eq!((ours.private_data(), ours.reject_reason()), (&told[..], None));
    assert_eq!([ours.peer_addr(), theirs.local_addr()], [address; 2]);
    assert_eq!(theirs.peer_addr(), ours.local_addr());
    let (there, back) = (client.qp().connection().unwrap(), server.qp().connection().unwrap());
    assert_eq!((there.local, there.remote, there.mtu), (back.remote, back.local, back.mtu));
    drop(listener);

    let talk = |from: &mut End, to: &mut End| {
        exchange(from, to)?;
        from.qp().post(Request::send(b"hello").id(9))?;
        from.expect(9, Operation::Send, 5);
        assert_same(&to.expect(0, Operation::Receive, 5).buffer.unwrap(), b"hello", "the message");
        Outcome::Ok(())
    };
    talk(&mut server, &mut client).and_then(|()| talk(&mut client, &mut server))?;

    assert!(!links[0].poll_closed()? && !links[1].poll_closed()?);
    links[closer].disconnect()?;
    assert!(links[1 - closer].wait_closed(PATIENCE)? && links[closer].wait_closed(PATIENCE)?);
    for (link, end) in links.iter_mut().zip([&mut client, &mut server]) {
        expect_flushed(end, 1);
        link.disconnect()?;
        assert!(link.poll_established(&mut end.cq)? && !is_readable(link, Duration::ZERO));
    }
    Ok(())
}

pub fn either_end_disconnects(rig: &Rig) -> Outcome {
    (0..2).try_for_each(|closer| whole_life(Scene::new(rig)?, closer))
}

pub fn ipv6(rig: &Rig) -> Outcome {
    let scene = Scene::with(rig, true, |_| {}, |_| {})?;
    if scene.listener.local_addr().is_ipv4() {
        return Err(Stop::HostLacks(format!("{} has no IPv6 address", rig.far.label)));
    }
    whole_life(scene, 0)
}

pub fn the_unspecified_address(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let ip = scene.listener.local_addr().ip();
    for any in [IpAddr::from(Ipv4Addr::UNSPECIFIED), Ipv6Addr::UNSPECIFIED.into()] {
        scene.listener = Listener::bind(&scene.server.device, (any, 0))?;
        let address = SocketAddr::new(ip, scene.listener.local_addr().port());
        let mut links = [scene.dial(address, &[])?, scene.listener.wait(PATIENCE)?.unwrap()];
        assert_eq!(links[1].local_addr(), address);
        scene.accept(&mut links[1], &[])?;
        scene.establish(&mut links)?;
        exchange(&mut scene.client, &scene.server)?;
        scene.renew()?;
    }
    Ok(())
}

pub fn depths_and_retries_are_negotiated(rig: &Rig) -> Outcome {
    for (client_depth, server_depth) in [(8, 2), (4, 16)] {
        let client = |options: &mut QpOptions| {
            let path = &mut options.path_settings;
            (path.read_depth, path.retries, path.rnr_retries) =
                (Some(client_depth), Some(5), Some(3));
        };
        let server =
            |options: &mut QpOptions| options.path_settings.read_depth = Some(server_depth);
        let mut scene = Scene::with(rig, false, client, server)?;
        let (links, depth) = (scene.connect()?, client_depth.min(server_depth));
        for link in &links {
            let terms = link.terms().expect("the terms of an established link");
            let found = (terms.reads_out, terms.reads_in, terms.retries, terms.rnr_retries);
            assert_eq!(found, (depth, depth, 5, 3));
        }

        // A responder refuses more reads than it has agreed to.
        let Scene { mut client, mut server, .. } = scene;
        let far = server.memory(&pattern(3, 4096), Access::READ)?;
        let near = client.memory(&[0; 4096], Access::NONE)?;
        (0..32).try_for_each(|id| {
            Outcome::Ok(client.qp().post(Request::read(near.sink(..)?, far.remote()).id(id))?)
        })?;
        (0..32).for_each(|id| _ = client.expect(id, Operation::Read, 4096));
        // By default the server would retry for ever.
        server.qp().post(Request::send(()))?;
        assert_eq!(server.next().status, Status::RnrRetriesExceeded);
    }
    Ok(())
}

/// One thread, which sleeps only on the descriptors, is both ends of several links at once. The
/// server's queue pairs share their receives.
pub fn an_event_loop_with_a_shared_receive_queue(rig: &Rig) -> Outcome {
    const CLIENTS: u8 = 4;
    let Scene { mut client, mut server, mut listener, .. } = Scene::new(rig)?;
    let srq = server.cq.create_srq(&server.domain, &SrqOptions::with_depth(CLIENTS.into()))?;
    let pool = server.domain.create_buffers(CLIENTS.into(), 1)?;
    std::iter::from_fn(|| pool.take())
        .try_for_each(|it| Outcome::Ok(server.cq.srq(srq)?.post_receive(0, it)?))?;
    let mut small = QpOptions::default();
    (small.limits.send_depth, small.limits.receive_depth) = (1, 1);
    let mut shared = small.clone();
    shared.srq = Some(srq);

    let (mut connecting, mut accepting, mut done, mut served) = (vec![], vec![], vec![], vec![]);
    for number in 0..CLIENTS {
        let qp = client.cq.create_qp(&client.domain, &small)?;
        let link = Link::connect(&mut client.cq, qp, listener.local_addr(), &[number])?;
        connecting.push((link, qp));
    }
    while done.len() < 2 * usize::from(CLIENTS) {
        let links = connecting.iter().map(|(link, _)| link).chain(&accepting).map(Link::as_fd);
        let fds = links.chain([listener.as_fd()]).map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        assert_ne!(poll(&mut Vec::from_iter(fds), PATIENCE.as_millis() as u16)?, 0, "all is quiet");

        while let Some(mut link) = listener.poll()? {
            let (qp, number) =
                (server.cq.create_qp(&server.domain, &shared)?, link.private_data()[0]);
            link.accept(&mut server.cq, qp, &[number + 100])?;
            served.push((qp, number + 100));
            accepting.push(link);
        }
        for (mut link, qp) in std::mem::take(&mut connecting) {
            if link.poll_established(&mut client.cq)? {
                client.cq.qp(qp)?.post(Request::send(&link.private_data()[..1]))?;
                done.push(link);
            } else {
                connecting.push((link, qp));
            }
        }
        for mut link in std::mem::take(&mut accepting) {
            let is_done = link.poll_established(&mut server.cq)?;
            assert!(!link.poll_closed()?);
            if is_done { &mut done } else { &mut accepting }.push(link);
        }
    }
    let received = (0..CLIENTS).map(|_| server.next());
    let mut received = Vec::from_iter(received.map(|it| (it.queue_pair, it.buffer.unwrap()[0])));
    received.sort();
    assert_eq!(received, served);
    Ok(())
}

/// Neither of the two polls takes the wake-up that is the other's.
pub fn a_short_lived_client_wakes_each_poll(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let [mut ours, mut theirs] = scene.request(&[])?;
    scene.accept(&mut theirs, &[])?;
    for (link, end) in [&mut ours, &mut theirs].into_iter().zip(scene.ends()) {
        assert!(is_readable(link, PATIENCE) && !link.poll_closed()?);
        assert!(is_readable(link, Duration::ZERO), "poll_closed has taken the handshake's event");
        if link.terms().is_none() {
            assert!(link.poll_established(&mut end.cq)?);
            link.disconnect()?;
        }
    }
    // This is time for the disconnection to arrive. Its answer needs the server's program.
    assert!(!ours.wait_closed(Duration::from_millis(20))?);
    assert!(theirs.poll_established(&mut scene.server.cq)?);
    assert!(is_readable(&theirs, PATIENCE), "poll_established has taken the disconnection");
    assert!(theirs.poll_closed()? && ours.wait_closed(PATIENCE)?);
    Ok(())
}

/// A thread that sleeps on the completion queue learns of a disconnection from one that has the link.
pub fn a_link_on_another_thread_flushes_its_queue_pair(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    scene.server.qp().post_receive(7, ())?;
    let [ours, mut theirs] = scene.connect()?;
    let watcher = thread::spawn(move || theirs.wait_closed(PATIENCE));
    drop(ours);
    expect_flushed(&mut scene.server, 7);
    assert!(watcher.join().expect("no panic")?);
    Ok(())
}

pub fn link_local_ipv6(rig: &Rig) -> Outcome {
    let mut scene = Scene::new(rig)?;
    let link_local = scene.server.device.gids(1)?.into_iter().find_map(|it| match it.gid.ip() {
        IpAddr::V6(ip) if ip.is_unicast_link_local() => Some((ip, it.interface?)),
        _ => None,
    });
    let lacks = || Stop::HostLacks(format!("{} has no link-local address", rig.far.label));
    let (ip, interface) = link_local.ok_or_else(lacks)?;
    scene.listener = Listener::bind(&scene.server.device, SocketAddrV6::new(ip, 0, 0, interface))?;
    let address = SocketAddrV6::new(ip, scene.listener.local_addr().port(), 0, interface);
    let mut links = [scene.dial(address.into(), &[])?, scene.listener.wait(PATIENCE)?.unwrap()];
    scene.accept(&mut links[1], &[])?;
    scene.establish(&mut links)?;
    exchange(&mut scene.client, &scene.server)
}

/// The server has no settings of its own, and its capture shows how it sends.
pub fn the_clients_path_settings_reach_the_server(rig: &Rig) -> Outcome {
    const CLASS: u8 = 104;
    const TIMEOUT: Duration = Duration::from_millis(4);
    let path = std::env::temp_dir().join(format!("bellpull-{:x}.pcap", fastrand::u64(..)));
    let rig = Rig { near: rig.near.clone(), far: rig.far.clone().capturing(&path) };
    let client = |options: &mut QpOptions| {
        let path = &mut options.path_settings;
        (path.traffic_class, path.ack_timeout, path.retries) =
            (Some(CLASS), Some(TIMEOUT), Some(2));
    };
    let mut scene = Scene::with(&rig, false, client, |_| {})?;
    let [_ours, theirs] = scene.connect()?;
    assert_eq!(theirs.terms().map(|terms| terms.retries), Some(2));
    scene.client.qp().abort()?;
    scene.server.qp().post(Request::send(()))?;
    assert_eq!(scene.server.next().status, Status::RetriesExceeded);

    // Each record has 16 bytes of its own, and then Ethernet, IPv4, UDP and the opcode.
    let (capture, mut classes) = (std::fs::read(&path)?, Vec::new());
    std::fs::remove_file(path)?;
    let (mut rest, mut timeout) = (&capture[24..], None);
    while let Some((header, more)) = rest.split_first_chunk::<16>() {
        let frame;
        (frame, rest) = more.split_at(u32::from_le_bytes(header[8..12].try_into()?) as usize);
        classes.extend((frame[42] == SEND_ONLY).then_some(frame[15]));
        // The first packet is the request. Its fields follow the BTH, DETH and MAD header.
        timeout.get_or_insert_with(|| frame[42 + 12 + 8 + 24 + 95] >> 3);
    }
    // 4 ms is code 10, which a kernel raises to its device's ACK delay.
    assert_eq!(
        timeout,
        Some(if scene.client.device.kind() == DeviceKind::Kernel { 15 } else { 10 })
    );
    // `soft` also resends before the timeout, which spends no retry.
    assert!(classes.len() > 2 && classes.iter().all(|&class| class == CLASS), "{classes:?}");
    Ok(())
}
