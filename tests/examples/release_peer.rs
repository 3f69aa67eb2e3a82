//! `release_peer SCENE owner|client` plays one role in a scene between two releases.
//!
//! `cargo xtask releases` builds this file against this checkout and against each release, so it
//! may use only the API of the first release. Standard input is a Unix socket to the other role,
//! and `BELLPULL_DEVICE` names the device.

mod partner;

use std::time::{Duration, Instant};
use std::{env, process, thread};

use bellpull::{
    Access, Accumulation, Allocation, Engine, EngineOptions, ErrorKind, Event, Grant, Memory,
    MemoryOptions, Path, PeerId, PeerOptions, Pool, Reduce, RemoteKey, Server, Signal, Worker,
};
use partner::{Outcome, PATIENCE, Partner};

type Role = fn(&mut Partner) -> Outcome;

/// Each scene's name, its owner and its client.
const SCENES: [(&str, [Role; 2]); 13] = [
    ("records", [records_owner, records_client]),
    ("stripes", [stripes_owner, stripes_client]),
    ("revocation", [revocation_owner, revocation_client]),
    ("stale-key", [stale_key_owner, stale_key_client]),
    ("mapped-key", [mapped_key_owner, mapped_key_client]),
    ("pooled-key", [pooled_key_owner, mapped_key_client]),
    ("two-mapped-keys", [two_keys_owner, two_keys_client]),
    ("pool", [pool_creator, pool_importer]),
    ("importer-dies", [surviving_creator, dying_importer]),
    ("creator-dies", [dying_creator, surviving_importer]),
    // In these the other role is played by `feature_peer`.
    ("listener", [|it| stand_by(it, accept), |it| stand_by(it, connect)]),
    ("record", [|it| stand_by(it, Partner::join); 2]),
    ("hook", [serve_unvetted, be_vetted]),
];

const LEN: usize = 4096;

fn main() -> Outcome {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [scene, role] = &arguments[..] else { return Err("give a scene and a role".into()) };
    let (_, roles) = SCENES.iter().find(|(name, _)| name == scene).ok_or("no such scene")?;
    let role = ["owner", "client"].iter().position(|name| name == role).ok_or("no such role")?;
    roles[role](&mut Partner::on_standard_input()?)
}

impl Partner {
    /// Connects by `offer` and `join`, so with no control connection.
    fn join(&mut self, worker: &mut Worker) -> Outcome<PeerId> {
        let (id, record) = worker.offer(&PeerOptions::default())?;
        self.send(&record)?;
        worker.join(id, &self.receive()?)?;
        self.meet("joined")?;
        Ok(id)
    }

    /// Publishes `grant` to the partner's [`look_up`](Self::look_up).
    fn serve(&mut self, engine: &Engine, grant: &Grant) -> Outcome<Server> {
        grant.publish("memory")?;
        let server = engine.listen("127.0.0.1:0")?.serve()?;
        self.send(server.local_addr().to_string().as_bytes())?;
        Ok(server)
    }

    fn look_up(&mut self, worker: &mut Worker) -> Outcome<(PeerId, RemoteKey)> {
        let id = worker.connect(String::from_utf8(self.receive()?)?)?;
        Ok((id, worker.peer(id)?.look_up("memory")?))
    }
}

fn open() -> bellpull::Result<Engine> {
    Engine::open(&EngineOptions::default())
}

fn grant_all(memory: &Memory) -> bellpull::Result<Grant> {
    memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)
}

fn shared() -> MemoryOptions {
    let mut options = MemoryOptions::default();
    options.shared = true;
    options
}

/// Waits for a change that another process causes and no event announces.
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Connection records and a packed key cross by hand. A signal wakes the owner.
fn records_owner(client: &mut Partner) -> Outcome {
    let engine = open()?;
    let (memory, mut worker) = (engine.allocate(LEN)?, engine.worker()?);
    let grant = grant_all(&memory)?;
    memory.store(16, 40)?;
    client.join(&mut worker)?;
    client.send(&grant.pack())?;
    worker.wait_until(&memory, 0, PATIENCE, |word| word == 1)?;
    assert_eq!([memory.load(8)?, memory.load(16)?], [77, 42]);
    client.meet("done")
}

fn records_client(owner: &mut Partner) -> Outcome {
    let mut worker = open()?.worker()?;
    let id = owner.join(&mut worker)?;
    let mut peer = worker.peer(id)?;
    let key = peer.unpack(&owner.receive()?)?;
    assert_eq!(peer.path(&key).transfers, Path::Rdma);
    assert_eq!(peer.fetch_add(&key, 16, 2).wait()?, 40);
    peer.put_with_signal(&key, 8, 77_u64, Signal::set(&key, 0, 1)).wait()?;
    owner.meet("done")
}

/// Long enough to be striped over every queue pair.
const STRIPED_LEN: usize = 1 << 20;

fn striped_bytes() -> Vec<u8> {
    (0..STRIPED_LEN).map(|index| (index % 251) as u8).collect()
}

/// The two ends pair up three queue pairs, and one put uses them all.
fn stripes_owner(client: &mut Partner) -> Outcome {
    let engine = open()?;
    let memory = engine.allocate(STRIPED_LEN)?;
    let grant = grant_all(&memory)?;
    let _server = client.serve(&engine, &grant)?;
    client.meet("put")?;
    let mut found = vec![0; STRIPED_LEN];
    memory.read(0, &mut found)?;
    assert!(found == striped_bytes(), "the striped put arrived changed");
    Ok(())
}

fn stripes_client(owner: &mut Partner) -> Outcome {
    let (mut worker, mut options) = (open()?.worker()?, PeerOptions::default());
    options.queue_pairs = 3;
    let id = worker.connect_with(String::from_utf8(owner.receive()?)?, &options)?;
    let mut peer = worker.peer(id)?;
    assert_eq!(peer.connections().len(), 3);
    let key = peer.look_up("memory")?;
    peer.put(&key, 0, &striped_bytes()).wait()?;
    owner.meet("put")
}

/// A client hears of a revocation over its control connection, and then refuses the key itself.
fn revocation_owner(client: &mut Partner) -> Outcome {
    let engine = open()?;
    let grant = grant_all(&engine.allocate(LEN)?)?;
    let _server = client.serve(&engine, &grant)?;
    client.meet("looked up")?;
    grant.revoke()?;
    client.meet("done")
}

fn revocation_client(owner: &mut Partner) -> Outcome {
    let mut worker = open()?.worker()?;
    let (id, key) = owner.look_up(&mut worker)?;
    owner.meet("looked up")?;
    wait_until("the key is known to be revoked", || key.is_revoked());
    let refusal = worker.peer(id)?.put(&key, 0, 1_u64).wait().expect_err("the key is revoked");
    assert_eq!(refusal.kind(), ErrorKind::Revoked);
    owner.meet("done")
}

/// The same memory is granted anew, and the device gives it the revoked key's rkey. The client has
/// no control connection, so it never hears, and only the owner's NIC can stop its operations.
fn stale_key_owner(client: &mut Partner) -> Outcome {
    let engine = open()?;
    let (memory, mut worker) = (engine.allocate(LEN)?, engine.worker()?);
    for _ in STALE_OPERATIONS {
        client.join(&mut worker)?;
        let old = grant_all(&memory)?;
        let old_rkey = rkey(&old);
        client.send(&old.pack())?;
        client.meet("the key works")?;
        assert_eq!(memory.load(0)?, 1);
        memory.store(0, 0)?;

        old.revoke()?;
        let new = grant_all(&memory)?;
        assert_eq!(rkey(&new), old_rkey, "the device must reuse the rkey, or this shows nothing");
        client.meet("granted anew")?;
        client.meet("tried the stale key")?;
        assert_eq!(memory.load(0)?, 0, "something landed through a revoked key");
    }
    client.meet("done")
}

const STALE_OPERATIONS: [&str; 3] = ["put", "get", "fetch-add"];

fn stale_key_client(owner: &mut Partner) -> Outcome {
    let mut worker = open()?.worker()?;
    // Each refusal ends its connection.
    for operation in STALE_OPERATIONS {
        let id = owner.join(&mut worker)?;
        let mut peer = worker.peer(id)?;
        let key = peer.unpack(&owner.receive()?)?;
        peer.put(&key, 0, 1_u64).wait()?;
        owner.meet("the key works")?;
        owner.meet("granted anew")?;
        let result = match operation {
            "put" => peer.put(&key, 0, 2_u64).wait(),
            "get" => peer.get(&key, 0, &mut [0_u8; 8][..]).wait(),
            _ => peer.fetch_add(&key, 0, 2).wait().map(drop),
        };
        owner.meet("tried the stale key")?;
        assert!(result.is_err(), "a {operation} through a revoked key succeeded");
    }
    owner.meet("done")
}

/// The rkey on the first device, at its offset in a packed key (docs/formats.md, kind 2).
fn rkey(grant: &Grant) -> Vec<u8> {
    grant.pack()[50..54].to_vec()
}

/// `revoke` returns only when the client has given up its mapping.
fn mapped_key_owner(client: &mut Partner) -> Outcome {
    let engine = open()?;
    lend_and_revoke(client, &engine, &engine.allocate_with(LEN, &shared())?)?;
    client.meet("done")
}

/// The same for an allocation, whose range the pool can then hand out again.
fn pooled_key_owner(client: &mut Partner) -> Outcome {
    let (engine, pool) = (open()?, Pool::new(LEN)?);
    let memory = engine.register_allocation(&pool.allocate(pool.capacity())?, &shared())?;
    lend_and_revoke(client, &engine, &memory)?;
    drop(memory);
    wait_until("the pool has its range back", || pool.allocate(pool.capacity()).is_ok());
    client.meet("done")
}

fn lend_and_revoke(client: &mut Partner, engine: &Engine, memory: &Memory) -> Outcome {
    let grant = grant_all(memory)?;
    let _server = client.serve(engine, &grant)?;
    client.meet("stored")?;
    assert_eq!(memory.load(8)?, 1);
    grant.revoke()?;
    client.meet("revoked")?;
    client.meet("stored again")?;
    assert_eq!(memory.load(8)?, 1, "a store landed through a revoked mapping");
    Ok(())
}

fn mapped_key_client(owner: &mut Partner) -> Outcome {
    let mut worker = open()?.worker()?;
    let (_, key) = owner.look_up(&mut worker)?;
    let view = key.view().ok_or("the memory was not mapped")?;
    view.store(8, 1)?;
    owner.meet("stored")?;
    owner.meet("revoked")?;
    assert_eq!(view.store(8, 2).expect_err("the key is revoked").kind(), ErrorKind::Revoked);
    owner.meet("stored again")?;
    owner.meet("done")
}

/// Revoking one of two mapped keys leaves the other, and the lock that its accumulates take.
fn two_keys_owner(client: &mut Partner) -> Outcome {
    let (engine, mut options) = (open()?, shared());
    options.accumulation = Accumulation::Locked;
    let memory = engine.allocate_with(LEN, &options)?;
    let (revoked, kept) = (grant_all(&memory)?, grant_all(&memory)?);
    memory.store(8, 40)?;
    kept.publish("kept")?;
    let _server = client.serve(&engine, &revoked)?;
    client.meet("mapped")?;
    revoked.revoke()?;
    client.meet("revoked")?;
    client.meet("accumulated")?;
    assert_eq!([memory.load(8)?, memory.load(16)?], [42, 3]);
    Ok(())
}

fn two_keys_client(owner: &mut Partner) -> Outcome {
    let mut worker = open()?.worker()?;
    let (id, revoked) = owner.look_up(&mut worker)?;
    let mut peer = worker.peer(id)?;
    let kept = peer.look_up("kept")?;
    assert_eq!([&revoked, &kept].map(|key| peer.path(key).transfers), [Path::P2p; 2]);
    owner.meet("mapped")?;
    owner.meet("revoked")?;
    assert_eq!(peer.put(&revoked, 8, 9_u64).wait().unwrap_err().kind(), ErrorKind::Revoked);
    peer.accumulate(&kept, 8, Reduce::Sum, &[2_u64, 3]).wait()?;
    owner.meet("accumulated")
}

/// Fills a pool with two allocations. The importer opens the first, and the creator frees both.
fn pool_creator(importer: &mut Partner) -> Outcome {
    let pool = Pool::new(1 << 20)?;
    let half = pool.capacity() / 2;
    let (held, unopened) = (pool.allocate(half)?, pool.allocate(half)?);
    first_word(&held)?.store(11);
    // One is exported before the pool is passed on, and one after.
    let exported_early = held.export()?;
    pool.send(&importer.0)?;
    importer.send(&exported_early)?;
    importer.send(&unopened.export()?)?;
    importer.meet("opened")?;
    assert_eq!(first_word(&held)?.load(), 22);

    drop((held, unopened));
    let reused = pool.allocate(half)?;
    first_word(&reused)?.store(33);
    let refusal = pool.allocate(half).expect_err("the importer holds the other half");
    assert_eq!(refusal.kind(), ErrorKind::Exhausted);
    importer.meet("freed")?;

    importer.meet("dropped")?;
    wait_until("the pool has its range back", || pool.allocate(half).is_ok());
    importer.meet("done")
}

fn pool_importer(creator: &mut Partner) -> Outcome {
    let pool = Pool::receive(&creator.0, PATIENCE)?;
    let (held, unopened) = (pool.open(&creator.receive()?)?, creator.receive()?);
    assert_eq!(first_word(&held)?.load(), 11);
    first_word(&held)?.store(22);
    creator.meet("opened")?;

    creator.meet("freed")?;
    assert_eq!(first_word(&held)?.load(), 22, "the range was reused while it was held");
    assert_eq!(pool.open(&unopened).expect_err("it was freed").kind(), ErrorKind::Revoked);
    drop(held);
    creator.meet("dropped")?;
    creator.meet("done")
}

fn surviving_creator(importer: &mut Partner) -> Outcome {
    let pool = Pool::new(LEN)?;
    let everything = pool.allocate(pool.capacity())?;
    pool.send(&importer.0)?;
    importer.send(&everything.export()?)?;
    importer.meet("opened")?;
    drop(everything);
    assert_eq!(pool.allocate(1).expect_err("the importer holds it").kind(), ErrorKind::Exhausted);
    importer.meet("freed")?;
    wait_until("the pool has its range back", || pool.allocate(pool.capacity()).is_ok());
    Ok(())
}

fn dying_importer(creator: &mut Partner) -> Outcome {
    let pool = Pool::receive(&creator.0, PATIENCE)?;
    let _held = pool.open(&creator.receive()?)?;
    creator.meet("opened")?;
    creator.meet("freed")?;
    // As when it is killed, nothing is dropped.
    process::exit(0)
}

fn dying_creator(importer: &mut Partner) -> Outcome {
    let pool = Pool::new(LEN)?;
    let (held, unopened) = (pool.allocate(8)?, pool.allocate(8)?);
    first_word(&held)?.store(11);
    pool.send(&importer.0)?;
    importer.send(&held.export()?)?;
    importer.send(&unopened.export()?)?;
    importer.meet("opened")?;
    process::exit(0)
}

fn surviving_importer(creator: &mut Partner) -> Outcome {
    let pool = Pool::receive(&creator.0, PATIENCE)?;
    let (held, unopened) = (pool.open(&creator.receive()?)?, creator.receive()?);
    creator.meet("opened")?;
    let is_refused = || pool.open(&unopened).is_err_and(|it| it.kind() == ErrorKind::Revoked);
    wait_until("the dead creator's allocations are refused", is_refused);
    assert_eq!(first_word(&held)?.load(), 11);
    Ok(())
}

fn first_word(allocation: &Allocation) -> bellpull::Result<bellpull::verbs::AtomicWord<'_>> {
    allocation.region().word(0)
}

fn accept(client: &mut Partner, worker: &mut Worker) -> Outcome<PeerId> {
    let listener = worker.engine().listen("127.0.0.1:0")?;
    client.send(listener.local_addr().to_string().as_bytes())?;
    Ok(worker.accept(listener.next(PATIENCE)?.ok_or("no client has come")?)?)
}

fn connect(owner: &mut Partner, worker: &mut Worker) -> Outcome<PeerId> {
    Ok(worker.connect(String::from_utf8(owner.receive()?)?)?)
}

/// Connects over two devices, grants some memory, and then reports what a later release does to it.
fn stand_by(
    partner: &mut Partner,
    connect: fn(&mut Partner, &mut Worker) -> Outcome<PeerId>,
) -> Outcome {
    let mut options = EngineOptions::default();
    options.devices = vec![Default::default(); 2];
    let engine = Engine::open(&options)?;
    let (memory, mut worker) = (engine.allocate(STRIPED_LEN)?, engine.worker()?);
    let (grant, id) = (grant_all(&memory)?, connect(partner, &mut worker)?);
    partner.send(&grant.pack())?;
    loop {
        match &partner.receive()?[..] {
            b"show your memory" => {
                let mut bytes = vec![0; STRIPED_LEN];
                memory.read(0, &mut bytes)?;
                partner.send(&bytes)?;
            }
            b"await a signal" => _ = worker.wait_until(&memory, 0, PATIENCE, |word| word == 1)?,
            b"await the end" => {
                assert_eq!(worker.next_event(PATIENCE), Some(Event::Disconnected(id)));
                return partner.meet("done");
            }
            b"done" => {
                assert_eq!(worker.next_event(Duration::ZERO), None, "it was sent something new");
                return partner.send(b"done");
            }
            _ => return Err("an unknown order".into()),
        }
    }
}

/// A server with no hooks takes a client whatever its greeting.
fn serve_unvetted(client: &mut Partner) -> Outcome {
    let engine = open()?;
    let memory = engine.allocate(LEN)?;
    let grant = grant_all(&memory)?;
    let _server = client.serve(&engine, &grant)?;
    client.meet("put")?;
    assert_eq!(memory.load(0)?, 7);
    Ok(())
}

/// A hook refuses this client once, and then admits it.
fn be_vetted(owner: &mut Partner) -> Outcome {
    let mut worker = open()?.worker()?;
    let refusal = worker.connect(String::from_utf8(owner.receive()?)?).expect_err("it is refused");
    assert!(refusal.to_string().contains("come back later"), "{refusal}");
    assert_eq!(refusal.kind(), ErrorKind::PermissionDenied);
    let (id, key) = owner.look_up(&mut worker)?;
    worker.peer(id)?.put(&key, 0, 7_u64).wait()?;
    worker.close(id)?;
    owner.meet("put")
}
