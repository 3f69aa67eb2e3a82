//! Links that outlive a NIC.

use std::time::Duration;

use bellpull::ErrorKind::{Closed, DeviceFailed, PeerFailed, Unreachable};
use bellpull::verbs::{DeviceEvent, Fault};
use bellpull::{Engine, Event, MessageOptions, Peer, PeerId, RemoteKey, Signal, Worker, internal};
use bellpull_tests::{Outcome, PATIENCE, assert_same, pattern};

use crate::connecting::incoming;
use crate::rig::{ALL, Origin, Setting, contents, poll_until, refused, uncertain};

const LEN: usize = 600_000;

fn inject(engine: &Engine, device: usize, fault: Fault) -> Outcome {
    Ok(engine.devices().nth(device).expect("two devices").inject(fault)?)
}

fn await_lanes(worker: &mut Worker, peer: PeerId, count: usize) {
    poll_until(worker, |worker| worker.peer(peer).unwrap().connections().len() == count);
}

/// A client and a server, of which each has its worker in a thread of its own or none.
fn talkers(setting: &Setting) -> Outcome<[(Worker, PeerId); 2]> {
    let mut options = setting.worker_options();
    (options.messages, options.max_peers) = (Some(MessageOptions::default()), 2);
    let [mut client, mut server] =
        [setting.open()?.worker_with(&options)?, setting.open()?.worker_with(&options)?];
    let listener = server.engine().listen("127.0.0.1:0")?;
    let connecting = client.start_connect(listener.local_addr(), &setting.peer)?;
    let mut to_client = None;
    poll_until(&mut server, |server| {
        let incoming = listener.next(Duration::ZERO).unwrap();
        to_client = to_client.or(incoming.map(|it| server.accept(it).unwrap()));
        client.test(&connecting)
    });
    let to_server = client.wait(connecting)?;
    let to_client = to_client.expect("it has connected");
    // Only a link that is open at both ends can move.
    server.peer(to_client)?.send("open").wait()?;
    assert!(client.receive(PATIENCE)?.is_some());
    Ok([(client, to_server), (server, to_client)])
}

pub fn work_goes_on_whichever_nic_is_lost(setting: &Setting) -> Outcome {
    let losses = [Fault::PortDown, Fault::Removal].into_iter().flat_map(|it| [(it, 0), (it, 1)]);
    for (round, (fault, device)) in losses.chain([(Fault::QueuePairFatal, 0)]).enumerate() {
        let [(mut client, to_server), (mut server, to_client)] = talkers(&setting.with_failover())?;
        let (ours, theirs) = (client.engine().allocate(LEN)?, server.engine().allocate(2 * LEN)?);
        let grant = theirs.grant(.., crate::rig::READ_WRITE)?;
        theirs.write(LEN, &pattern(9, LEN))?;
        let unpacking = client.peer(to_server)?.start_unpack(&grant.pack())?;
        let key = client.wait(unpacking)?;

        // The first NIC is lost at one end for one fault, and at the other end for the next.
        let victim = [client.engine(), server.engine()][round.div_ceil(2) % 2].clone();
        let (mut peer, mut requests) = (client.peer(to_server)?, Vec::new());
        let message = |number: u64| pattern(number, if number % 8 == 7 { 20_000 } else { 30 });
        for number in 0..24 {
            requests.push(peer.send(&message(number)).queue()?);
            if number == 3 {
                requests.push(peer.put(&key, 0, &pattern(1, LEN)).queue()?);
                requests.push(peer.get(&key, LEN, ours.span(..)?).queue()?);
                inject(&victim, device, fault)?;
            }
        }
        let mut received = 0;
        poll_until(&mut client, |client| {
            if let Some(next) = server.receive(Duration::ZERO).unwrap() {
                assert_same(&next, &message(received), format!("message {received}"));
                received += 1;
            }
            assert!(client.peer(to_server).unwrap().failure().is_none(), "{fault} on {device}");
            received == 24 && requests.iter().all(|it| client.status(it).is_some())
        });
        requests.into_iter().try_for_each(|request| client.wait(request))?;
        assert_same(&contents(&theirs)[..LEN], &pattern(1, LEN), "the put");
        assert_same(&contents(&ours), &pattern(9, LEN), "the get");
        assert_eq!(client.peer(to_server)?.connections().len(), 1, "after {fault} on {device}");
        server.peer(to_client)?.send("and back").wait()?;
        assert_eq!(client.next_event(PATIENCE), Some(Event::Received(to_server)));
        assert_eq!(server.next_event(Duration::ZERO), None);
    }
    Ok(())
}

pub fn a_nic_that_returns_is_taken_back(setting: &Setting) -> Outcome {
    let (target, Origin { mut worker, id, key, .. }) = setting.with_failover().pair(LEN)?;
    for (count, engine) in (0..).zip([worker.engine().clone(), target.engine.clone()]) {
        inject(&engine, 0, Fault::PortDown)?;
        let (mut peer, mut bytes) = (worker.peer(id)?, vec![0u8; LEN - 8]);
        peer.get(&key, 8, &mut bytes).wait()?;
        assert_same(&bytes, &target.bytes()[8..], "a get into a slice");
        peer.put(&key, 8, &pattern(count, LEN - 8)).post()?;
        assert_eq!(peer.get_value::<u64>(&key, 0).wait()?, count);
        peer.flush()?;
        assert_same(&target.bytes()[8..], &pattern(count, LEN - 8), "a put that was only posted");
        refused(peer.fetch_add(&key, 0, 1).wait(), Unreachable);

        inject(&engine, 0, Fault::PortUp)?;
        await_lanes(&mut worker, id, 2);
        assert_eq!(worker.peer(id)?.fetch_add(&key, 0, 1).wait()?, count);
    }
    Ok(worker.close(id)?)
}

pub fn an_atomic_is_never_repeated(setting: &Setting) -> Outcome {
    let [(mut client, to_server), (mut server, _)] = talkers(&setting.with_failover())?;
    let theirs = server.engine().allocate(16)?;
    let grant = theirs.grant(.., ALL)?;
    let key = client.peer(to_server)?.unpack(&grant.pack())?;
    // The server's worker hears of it only when it is driven, so these vanish.
    inject(server.engine(), 0, Fault::PortDown)?;
    let mut peer = client.peer(to_server)?;
    let add = peer.fetch_add(&key, 0, 1).start()?;
    peer.fetch_add(&key, 0, 2).post()?;
    let signal = peer.signal(Signal::set(&key, 0, 9)).queue()?;
    let put = peer.put(&key, 8, 5u64).queue()?;
    poll_until(&mut server, |_| client.test(&put));
    client.wait(put)?;
    uncertain(client.wait(add), Unreachable);
    refused(client.wait(signal), Unreachable);
    refused(client.peer(to_server)?.fence(), Unreachable);

    // The failure is still reported if the flush is the first to meet a removal.
    inject(server.engine(), 0, Fault::PortUp)?;
    poll_until(&mut server, |_| {
        client.progress();
        client.peer(to_server).unwrap().connections().len() == 2
    });
    let get = client.peer(to_server)?.get_value::<u64>(&key, 8).queue()?;
    poll_until(&mut server, |_| client.test(&get));
    inject(client.engine(), 1, Fault::Removal)?;
    let flushes = [(); 2].map(|()| client.peer(to_server).unwrap().start_flush());
    poll_until(&mut server, |_| flushes.iter().all(|flush| client.test(flush)));
    let [first, second] = flushes.map(|flush| client.wait(flush));
    uncertain(first, Unreachable);
    second?;
    assert_eq!([theirs.load(0)?, client.wait(get)?], [0, 5]);
    Ok(())
}

/// Only the first NIC can read it in place.
pub fn a_frozen_buffer_is_put_whichever_nic_is_left(setting: &Setting) -> Outcome {
    for device in 0..2 {
        let (target, Origin { mut worker, id, key, .. }) = setting.with_failover().pair(LEN)?;
        let mut buffer = worker.engine().create_buffers(1, LEN)?.take().expect("it is new");
        buffer.copy_from_slice(&pattern(1, LEN));
        worker.peer(id)?.put(&key, 0, 5u64).wait()?;
        inject(worker.engine(), device, Fault::PortDown)?;
        worker.peer(id)?.put(&key, 0, &buffer.freeze()).wait()?;
        assert_same(&target.bytes(), &pattern(1, LEN), "the target");
    }
    Ok(())
}

/// The first NIC drops all that it sends, and nothing reports that.
pub fn a_silent_path_is_left_after_the_timeout(setting: &Setting) -> Outcome {
    let setting = setting.with_failover();
    let target = setting.target(8)?;
    let deaf = setting.with(|it| {
        it.engine.devices[0].loss = Some(1.0);
        it.peer.path_settings.ack_timeout = Some(Duration::from_millis(20));
    });
    let Origin { mut worker, id, key, .. } = deaf.origin(target.server.local_addr())?;
    worker.peer(id)?.put(&key, 0, 5u64).wait()?;
    assert_eq!((target.word(0), worker.peer(id)?.connections().len()), (5, 1));
    Ok(())
}

pub fn the_last_nic_takes_the_link_with_it(setting: &Setting) -> Outcome {
    let (_target, Origin { mut worker, id, key, .. }) = setting.with_failover().pair(8)?;
    inject(worker.engine(), 1, Fault::Removal)?;
    await_lanes(&mut worker, id, 1);
    worker.peer(id)?.put(&key, 0, 5u64).wait()?;
    inject(worker.engine(), 0, Fault::Removal)?;
    assert_eq!(worker.next_event(PATIENCE), Some(Event::Disconnected(id)));
    assert_eq!(worker.peer(id)?.failure().map(|error| error.kind()), Some(DeviceFailed));
    refused(worker.peer(id)?.put(&key, 0, 6u64).queue(), PeerFailed);
    Ok(())
}

/// The registration races with the removal's event, so there are many rounds.
pub fn memory_can_be_granted_straight_after_a_removal(setting: &Setting) -> Outcome {
    for round in 0..crate::rig::rounds(20) {
        let engine = setting.with_failover().open()?;
        inject(&engine, round % 2, Fault::Removal)?;
        drop(engine.allocate(8)?.grant(.., crate::rig::READ_WRITE)?);
        drop(engine.allocate_with(8, &setting.locked().memory)?.grant(.., ALL)?);
        drop(engine.create_buffers(1, 8)?);
        refused(engine.devices().nth(round % 2).unwrap().port(1), DeviceFailed);
    }
    Ok(())
}

/// Each operation needs an MR that does not exist yet, and its worker has not heard of the removal.
pub fn work_that_registers_memory_outlives_a_removal(setting: &Setting) -> Outcome {
    type Work = fn(&mut Peer<'_>, &RemoteKey, &Engine, &[u8]) -> Outcome<Vec<u8>>;
    let kinds: [(&str, Work); 4] = [
        ("a put of a slice", |peer, key, _, sent| {
            peer.put(key, 0, sent).wait().map(|()| sent.into()).map_err(Into::into)
        }),
        ("a get into a slice", |peer, key, _, sent| {
            let mut bytes = vec![0; sent.len()];
            peer.get(key, 0, &mut bytes).wait()?;
            Ok(bytes)
        }),
        ("a get into new memory", |peer, key, engine, sent| {
            let memory = engine.allocate(sent.len())?;
            peer.get(key, 0, memory.span(..)?).wait()?;
            Ok(contents(&memory))
        }),
        ("a get into a new buffer", |peer, key, engine, sent| {
            let buffer = engine.create_buffers(1, sent.len())?.take().expect("it is new");
            Ok(peer.get(key, 0, buffer).wait()?.to_vec())
        }),
    ];
    for (device, len) in [(0, 1000), (1, LEN)] {
        for (what, work) in kinds {
            let (target, Origin { mut worker, id, key, .. }) = setting.with_failover().pair(len)?;
            target.memory.write(0, &pattern(1, len))?;
            let engine = worker.engine().clone();
            inject(&engine, device, Fault::Removal)?;
            let moved = work(&mut worker.peer(id)?, &key, &engine, &pattern(2, len))?;
            assert_same(&moved, &target.bytes(), what);
        }
    }
    // The receiver of a long message registers memory to fetch it into.
    for (end, device, len) in [(0, 0, 1000), (0, 0, 20_000), (1, 1, LEN)] {
        let [(mut client, to_server), (mut server, _)] = talkers(&setting.with_failover())?;
        let message = pattern(3, len);
        inject([client.engine(), server.engine()][end], device, Fault::Removal)?;
        let send = client.peer(to_server)?.send(&message).queue()?;
        poll_until(&mut server, |_| client.test(&send));
        client.wait(send)?;
        assert_same(&server.receive(PATIENCE)?.expect("it was sent"), &message, "a message");
    }
    Ok(())
}

/// Takes a port of `worker`'s down. Its link then has no lanes until the other end is driven.
fn start_move(worker: &mut Worker, peer: PeerId) -> Outcome {
    inject(worker.engine(), 0, Fault::PortDown)?;
    await_lanes(worker, peer, 0);
    Ok(())
}

pub fn errands_do_not_wait_for_a_move(setting: &Setting) -> Outcome {
    let setting = setting.with_failover();
    let [(mut client, to_server), (mut server, _)] = talkers(&setting)?;
    let theirs = server.engine().allocate(8)?;
    let grant = theirs.grant(.., ALL)?;
    grant.publish("memory")?;
    let early = client.peer(to_server)?.start_look_up("memory")?;
    start_move(&mut client, to_server)?;

    let key = client.peer(to_server)?.look_up("memory")?;
    let unpacking = client.peer(to_server)?.start_unpack(&grant.pack())?;
    assert_eq!([client.wait(early)?.len(), client.wait(unpacking)?.len()], [8; 2]);
    // A new connection needs every port.
    let other = setting.target(8)?;
    refused(client.connect(other.server.local_addr()), Unreachable);
    inject(client.engine(), 0, Fault::PortUp)?;
    let to_other = client.connect(other.server.local_addr())?;
    let mut peer = client.peer(to_other)?;
    let other_key = peer.look_up("memory")?;
    peer.put(&other_key, 0, 4u64).wait()?;
    assert_eq!(other.word(0), 4);

    assert!(client.peer(to_server)?.connections().is_empty(), "the first link is still moving");
    let put = client.peer(to_server)?.put(&key, 0, 5u64).queue()?;
    poll_until(&mut server, |_| client.test(&put));
    client.wait(put)?;
    assert_eq!(theirs.load(0)?, 5);
    Ok(())
}

pub fn a_connect_outlives_a_port_and_ends_with_a_device(setting: &Setting) -> Outcome {
    let setting = setting.with_failover();
    for fault in [Fault::PortDown, Fault::Removal] {
        let (target, options) = (setting.target(8)?, setting.worker_options());
        let (mut client, mut server) =
            (setting.open()?.worker_with(&options)?, target.engine.worker_with(&options)?);
        let listener = target.engine.listen("127.0.0.1:0")?;
        let connect = client.start_connect(listener.local_addr(), &setting.peer)?;
        let offered = incoming(&listener, &mut client);
        inject(client.engine(), 0, fault)?;
        if fault == Fault::Removal {
            refused(client.wait(connect), DeviceFailed);
            assert_eq!(client.peers().count(), 0);
            continue;
        }
        internal::report(client.engine(), 0, DeviceEvent::PortDown(1));
        client.progress();
        server.accept(offered)?;
        let id = client.wait(connect)?;
        let key = client.peer(id)?.look_up("memory")?;
        let put = client.peer(id)?.put(&key, 0, 5u64).queue()?;
        poll_until(&mut server, |_| client.test(&put));
        client.wait(put)?;
        assert_eq!((target.word(0), client.peer(id)?.connections().len()), (5, 1));
    }
    Ok(())
}

pub fn a_close_in_mid_move_loses_nothing(setting: &Setting) -> Outcome {
    for has_work in [false, true] {
        let [(mut client, to_server), (mut server, to_client)] = talkers(&setting.with_failover())?;
        let theirs = server.engine().allocate(8)?;
        let grant = theirs.grant(.., ALL)?;
        let key = client.peer(to_server)?.unpack(&grant.pack())?;
        start_move(&mut client, to_server)?;
        if has_work {
            drop(client.peer(to_server)?.put(&key, 0, 5u64).queue()?);
        }
        let (closed, event) = std::thread::scope(|scope| {
            let serving = scope.spawn(|| server.next_event(PATIENCE));
            (client.close(to_server), serving.join().unwrap())
        });
        closed?;
        assert_eq!(event, Some(Event::Disconnected(to_client)));
        assert_eq!(server.peer(to_client)?.failure().map(|error| error.kind()), Some(Closed));
        assert_eq!(theirs.load(0)?, if has_work { 5 } else { 0 });
    }
    Ok(())
}

pub fn needs_both_ends(setting: &Setting) -> Outcome {
    let with = setting.with_failover();
    let target = with.with(|it| it.failover = false).target(8)?;
    let Origin { mut worker, id, key, .. } = with.origin(target.server.local_addr())?;
    worker.peer(id)?.put(&key, 0, 5u64).wait()?;
    inject(worker.engine(), 1, Fault::Removal)?;
    assert_eq!(worker.next_event(PATIENCE), Some(Event::Disconnected(id)));
    Ok(())
}

pub fn a_flap_of_every_port_loses_nothing(setting: &Setting) -> Outcome {
    let (target, Origin { mut worker, id, key, .. }) = setting.with_failover().pair(8)?;
    let engine = worker.engine().clone();
    for device in 0..2 {
        inject(&engine, device, Fault::PortDown)?;
        internal::report(&engine, device, DeviceEvent::PortDown(1));
    }
    let put = worker.peer(id)?.put(&key, 0, 5u64).queue()?;
    await_lanes(&mut worker, id, 0);
    inject(&engine, 1, Fault::PortUp)?;
    worker.wait(put)?;
    assert_eq!(target.word(0), 5);
    Ok(())
}
