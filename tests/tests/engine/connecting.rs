//! Connects, look-ups and unpacks as requests.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use bellpull::ErrorKind::{
    Cancelled, Closed, ForeignKey, InvalidInput, Malformed, NotFound, QueueFull, Revoked, TimedOut,
    Unreachable, Unsupported,
};
use bellpull::{
    Access, Event, Incoming, Listener, MessageOptions, Path, PeerId, Request, Worker, WorkerOptions,
};
use bellpull_tests::{Outcome, PATIENCE};
use nix::sys::socket::{Backlog, listen};

use crate::child::{Child, Part};
use crate::rig::{Setting, Way, poll_until, refused, rounds, uncertain};

/// A timeout that a case waits out.
const BRIEF: Duration = Duration::from_millis(400);

/// Drives a client until it has made its offer.
pub fn incoming(listener: &Listener, client: &mut Worker) -> Incoming {
    let mut incoming = None;
    poll_until(client, |_| {
        incoming = listener.next(Duration::ZERO).unwrap();
        incoming.is_some()
    });
    incoming.unwrap()
}

/// Either end would hang the other if it blocked.
pub fn one_thread_plays_both_ends(setting: &Setting) -> Outcome {
    let target = setting.target(8)?;
    let (listener, mut server) = (target.engine.listen("127.0.0.1:0")?, target.engine.worker()?);
    let mut worker = setting.open()?.worker()?;
    let port = listener.local_addr().port();
    for (number, host) in (1..).zip(["127.0.0.1", "localhost"]) {
        let connect = worker.start_connect(format!("{host}:{port}"), &setting.peer)?;
        worker.announce(&connect, number)?;
        server.accept(incoming(&listener, &mut worker))?;
        assert_eq!(worker.next_event(PATIENCE), Some(Event::Ended(number)));
        let id = worker.wait(connect)?;

        let look_up = worker.peer(id)?.start_look_up("memory")?;
        poll_until(&mut worker, |worker| worker.test(&look_up));
        let key = worker.wait(look_up)?;
        worker.peer(id)?.put(&key, 0, number).wait()?;
        assert_eq!(target.word(0), number);
    }
    Ok(())
}

/// There are more of them than a session has places for questions, or a worker turns for mappings.
pub fn many_look_ups_share_a_peer(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(4096)?;
    let mut peer = origin.worker.peer(origin.id)?;
    let (mut grants, mut requests) = (Vec::new(), Vec::new());
    for len in 1..=rounds(60).max(40) {
        let (grant, name) = (target.memory.grant(..len, Access::READ)?, format!("key {len}"));
        grant.publish(&name)?;
        drop(peer.start_look_up("memory")?);
        requests.push(match len % 2 {
            0 => peer.start_look_up(&name)?,
            _ => peer.start_unpack(&grant.pack())?,
        });
        grants.push(grant);
    }
    let stale = target.memory.grant(.., Access::READ)?.pack();
    let (stale, missing) = (peer.start_unpack(&stale)?, peer.start_look_up("nothing")?);
    assert_eq!(peer.look_up("key 7")?.len(), 7);

    origin.worker.wait_for_quorum(&requests, requests.len())?;
    for (len, request) in (1..).zip(requests) {
        let key = origin.worker.wait(request)?;
        assert_eq!((key.len(), key.view().is_some()), (len, setting.way == Way::P2p));
    }
    refused(origin.worker.wait(stale), Revoked);
    refused(origin.worker.wait(missing), NotFound);
    Ok(())
}

pub fn bad_requests_are_refused(setting: &Setting) -> Outcome {
    let (target, mut origin) = setting.pair(8)?;
    let (worker, address) = (&mut origin.worker, target.server.local_addr());
    let shallow = setting.with(|setting| setting.peer.depth = 0).peer;
    refused(worker.start_connect(address, &shallow), InvalidInput);
    let closed = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    for (address, kind) in [("no port", InvalidInput), (&closed, Unreachable)] {
        let connect = worker.start_connect(address, &setting.peer)?;
        refused(worker.wait(connect), kind);
    }

    let foreign = worker.engine().allocate(8)?.grant(.., Access::READ)?;
    let mut peer = worker.peer(origin.id)?;
    refused(peer.start_look_up(""), InvalidInput);
    refused(peer.start_unpack(b"rubbish"), Malformed);
    refused(peer.start_unpack(&foreign.pack()), ForeignKey);
    let look_up = peer.start_look_up("memory")?;
    let mut other = target.engine.worker()?;
    refused(other.announce(&look_up, 1), InvalidInput);
    refused(other.wait(look_up), InvalidInput);
    let itself = other.loopback()?;
    refused(other.peer(itself)?.start_look_up("memory"), Unsupported);
    assert_eq!(Vec::from_iter(worker.peers()), [origin.id]);
    Ok(())
}

/// A port whose backlog is full, so that the kernel leaves further connections unanswered.
fn deaf_port() -> Outcome<(SocketAddr, TcpListener, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    listen(&listener, Backlog::new(0)?)?;
    let address = listener.local_addr()?;
    Ok((address, listener, TcpStream::connect(address)?))
}

/// One server stalls each step: the TCP connection, the welcome, and the connection record.
pub fn silent_servers_delay_no_other(setting: &Setting) -> Outcome {
    let target = setting.target(8)?;
    let (deaf, mute) = (deaf_port()?, TcpListener::bind("127.0.0.1:0")?);
    let idle = target.engine.listen("127.0.0.1:0")?;
    let start = |worker: &mut Worker| {
        let silent = [deaf.0, mute.local_addr()?, idle.local_addr()];
        Outcome::Ok(silent.map(|address| worker.start_connect(address, &setting.peer).unwrap()))
    };

    let mut patient = setting.open()?.worker()?;
    let mut connects = Vec::from(start(&mut patient)?);
    connects.push(patient.start_connect(target.server.local_addr(), &setting.peer)?);
    patient.wait_for_quorum(&connects, 1)?;
    let ended = connects.iter().map(|connect| patient.status(connect).is_some());
    assert_eq!(Vec::from_iter(ended), [false, false, false, true]);

    let mut hasty = setting.with(|it| it.engine.timeout = Some(BRIEF)).open()?.worker()?;
    for (connect, words) in start(&mut hasty)?.into_iter().zip(["connect to", "hand", "hand"]) {
        let error = refused(hasty.wait(connect), TimedOut);
        assert!(error.to_string().contains(words), "{error}");
    }
    assert_eq!(hasty.peers().count(), 0);

    // The kernel's next try finds the port closed.
    drop(deaf);
    let error = patient.wait(connects.swap_remove(0)).unwrap_err();
    assert_eq!(error.kind(), Unreachable, "{error}");
    Ok(())
}

fn room_for_one() -> WorkerOptions {
    let mut options = WorkerOptions::default();
    options.max_peers = 1;
    options
}

pub fn a_dropped_connect_frees_its_peer(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (listener, mut server) = (engine.listen("127.0.0.1:0")?, engine.worker()?);
    type GiveUp = fn(&mut Worker, Request<PeerId>);
    let ways: [GiveUp; 3] = [
        |_, connect| drop(connect),
        |worker, connect| worker.wait_for_quorum(&[connect], 1).unwrap(),
        |worker, _| *worker = worker.engine().worker_with(&room_for_one()).unwrap(),
    ];
    // A peer that kept its place would shut the next one out.
    let mut worker = engine.worker_with(&room_for_one())?;
    for give_up in ways {
        let connect = worker.start_connect(listener.local_addr(), &setting.peer)?;
        worker.announce(&connect, 1)?;
        let client = server.accept(incoming(&listener, &mut worker))?;
        assert_eq!(worker.peers().count(), 1);
        give_up(&mut worker, connect);
        poll_until(&mut worker, |worker| worker.peers().count() == 0);
        assert_eq!(server.next_event(PATIENCE), Some(Event::Disconnected(client)));
        server.abort(client)?;
    }

    let connect = worker.start_connect(listener.local_addr(), &setting.peer)?;
    poll_until(&mut worker, |worker| worker.peers().count() == 1);
    uncertain(worker.within(Duration::ZERO, |worker| worker.wait(connect)), TimedOut);
    poll_until(&mut worker, |worker| worker.peers().count() == 0);
    assert_eq!(worker.next_event(Duration::ZERO), None);
    Ok(())
}

pub fn a_connect_that_is_given_up_makes_room_at_once(setting: &Setting) -> Outcome {
    let engine = setting.open()?;
    let (silent, target) = (engine.listen("127.0.0.1:0")?, setting.target(8)?);
    let mut worker = engine.worker_with(&room_for_one())?;
    for is_dropped in [true, false] {
        let first = worker.start_connect(silent.local_addr(), &setting.peer)?;
        let _unanswered = incoming(&silent, &mut worker);
        match is_dropped {
            true => drop(first),
            false => _ = refused(worker.cancel(first), Cancelled),
        }
        let second = worker.start_connect(target.server.local_addr(), &setting.peer)?;
        let id = worker.wait(second)?;
        assert_eq!(Vec::from_iter(worker.peers()), [id]);
        worker.close(id)?;
    }
    Ok(())
}

pub fn a_dropped_connect_leaves_no_message(setting: &Setting) -> Outcome {
    let (engine, mut options) = (setting.open()?, WorkerOptions::default());
    (options.messages, options.max_peers) = (Some(MessageOptions::default()), 1);
    let (mut server, mut worker) = (engine.worker_with(&options)?, engine.worker_with(&options)?);
    let listener = engine.listen("127.0.0.1:0")?;
    let connect = worker.start_connect(listener.local_addr(), &setting.peer)?;
    let client = server.accept(incoming(&listener, &mut worker))?;
    poll_until(&mut worker, |worker| worker.test(&connect));
    server.peer(client)?.send("early").wait()?;
    assert!(matches!(worker.next_event(PATIENCE), Some(Event::Received(_))));

    drop(connect);
    poll_until(&mut worker, |worker| worker.peers().count() == 0);
    assert_eq!(worker.next_event(Duration::ZERO), None);
    Ok(())
}

/// Connects to the parent, sends it a key to shared memory, and stays until it is killed.
pub fn owner(Part { setting, target, .. }: &Part) -> Outcome {
    let engine = setting.open()?;
    let grant = engine.allocate_with(8, &setting.memory)?.grant(.., Access::READ)?;
    grant.publish("memory")?;
    let mut worker = engine.worker()?;
    let id = worker.connect(target)?;
    worker.peer(id)?.send_message(&grant.pack())?;
    worker.next_event(PATIENCE);
    Ok(())
}

/// A worker whose peer is a stopped child, and that child's key.
fn stopped_owner(setting: &Setting) -> Outcome<(Worker, PeerId, Child, Vec<u8>)> {
    let mut worker = setting.open()?.worker()?;
    let listener = worker.engine().listen("127.0.0.1:0")?;
    let child = Child::spawn("connecting::owner", setting, listener.local_addr(), 0)?;
    let id = worker.accept(listener.next(PATIENCE)?.expect("the child"))?;
    let packed = worker.peer(id)?.receive_message(PATIENCE)?.expect("its key");
    child.stop()?;
    Ok((worker, id, child, packed))
}

pub fn a_stopped_peer_delays_no_other(setting: &Setting) -> Outcome {
    let setting = setting.with(|it| (it.way, it.engine.path) = (Way::P2p, Some(Path::Auto)));
    let (mut worker, id, child, packed) = stopped_owner(&setting)?;
    let mut peer = worker.peer(id)?;
    let requests = [peer.start_unpack(&packed)?, peer.start_look_up("memory")?];
    refused(worker.within(Duration::from_millis(1), |it| it.peer(id)?.look_up("memory")), TimedOut);

    let target = setting.target(8)?;
    let other = worker.connect(target.server.local_addr())?;
    worker.peer(other)?.look_up("memory")?;
    assert!(requests.iter().all(|request| worker.status(request).is_none()));

    child.resume()?;
    for request in requests {
        assert!(worker.wait(request)?.view().is_some(), "it is mapped");
    }
    Ok(())
}

pub fn a_full_worker_says_so(setting: &Setting) -> Outcome {
    let (mut worker, id, _child, _) = stopped_owner(setting)?;
    let mut peer = worker.peer(id)?;
    let mut requests = Vec::from_iter(std::iter::from_fn(|| peer.start_look_up("memory").ok()));
    assert_eq!(requests.len(), 4096);
    refused(peer.start_look_up("memory"), QueueFull);
    requests.pop();
    requests.push(peer.start_look_up("memory")?);

    worker.abort(id)?;
    requests.into_iter().for_each(|request| _ = refused(worker.wait(request), Closed));
    Ok(())
}

/// This is how a server closes a peer with no call that blocks.
pub fn a_close_after_a_flush_needs_no_time(setting: &Setting) -> Outcome {
    let (target, mut server) = (setting.target(8)?, setting.open()?.worker()?);
    let (mut client, listener) = (target.engine.worker()?, server.engine().listen("127.0.0.1:0")?);
    let connect = client.start_connect(listener.local_addr(), &setting.peer)?;
    let id = server.accept(incoming(&listener, &mut client))?;
    let to_server = client.wait(connect)?;
    let key = server.peer(id)?.unpack(&target.grant.pack())?;
    server.peer(id)?.put(&key, 0, 5u64).post()?;

    let flush = server.peer(id)?.start_flush();
    server.announce(&flush, 7)?;
    assert_eq!(server.next_event(PATIENCE), Some(Event::Ended(7)));
    server.wait(flush)?;
    server.within(Duration::ZERO, |it| it.close(id))?;

    assert_eq!(client.next_event(PATIENCE), Some(Event::Disconnected(to_server)));
    assert_eq!(client.peer(to_server)?.failure().map(|error| error.kind()), Some(Closed));
    assert_eq!(target.word(0), 5);
    Ok(())
}
