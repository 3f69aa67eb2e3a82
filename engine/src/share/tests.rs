//! The lease protocol, between engines and against stand-ins that speak it on bare sockets.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::thread;

use bellpull_base::record::{Format, Writer};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{Backlog, Shutdown, SockFlag, bind, connect, listen, shutdown};
use proptest::prelude::*;
use proptest::sample::Index;

use super::importer_connection::MAX_UNSENT_REPLIES;
use super::socket::{self, Packet};
use super::wire::{MAX_PACKET, Message};
use super::{Mapping, Segment};
use crate::verbs::Region;
use crate::wire::Key;
use crate::{
    Access, Engine, EngineOptions, ErrorKind, Grant, Memory, MemoryOptions, Path, PeerId,
    PeerOptions, RemoteKey, Worker,
};

const PATIENCE_MS: u16 = 30_000;
const READ_WRITE: Access = Access::READ.union(Access::WRITE);

fn open() -> Engine {
    let mut options = EngineOptions::device("soft");
    options.path = Some(Path::Auto);
    options.timeout = Some(std::time::Duration::from_millis(PATIENCE_MS.into()));
    Engine::open(&options).unwrap()
}

fn shared_memory(engine: &Engine) -> Memory {
    engine.allocate_with(4096, &MemoryOptions { shared: true, ..<_>::default() }).unwrap()
}

fn key_of(grant: &Grant) -> Key {
    Key::from_bytes(&grant.pack()).unwrap()
}

/// An engine with no control connection to the owner, so that only leases tell it of revocations.
struct Importer {
    worker: Worker,
    peer: PeerId,
}

impl Importer {
    fn new(owner: &Engine) -> Self {
        let mut worker = open().worker().unwrap();
        let (peer, _) = worker.offer(&PeerOptions::default()).unwrap();
        let (_, record) = owner.worker().unwrap().offer(&PeerOptions::default()).unwrap();
        worker.join(peer, &record).unwrap();
        Self { worker, peer }
    }

    fn unpack(&mut self, key: &Key) -> RemoteKey {
        self.worker.peer(self.peer).unwrap().unpack(&key.to_bytes()).unwrap()
    }
}

/// One end of a connection that no engine serves.
struct Bare(OwnedFd);

impl Bare {
    fn dial(owner: u64) -> Self {
        let socket = socket::create(SockFlag::empty()).unwrap();
        connect(socket.as_raw_fd(), &socket::address(owner).unwrap()).unwrap();
        Self(socket)
    }

    fn is_ready(&self, events: PollFlags, timeout_ms: u16) -> bool {
        poll(&mut [PollFd::new(self.0.as_fd(), events)], timeout_ms).unwrap() > 0
    }

    fn send(&self, bytes: &[u8], files: &[&Segment]) {
        assert!(self.is_ready(PollFlags::POLLOUT, PATIENCE_MS));
        let fds = Vec::from_iter(files.iter().map(|file| file.as_fd()));
        socket::send(self.0.as_fd(), bytes, &fds).unwrap();
    }

    fn receive(&self) -> Packet {
        assert!(self.is_ready(PollFlags::POLLIN, PATIENCE_MS));
        socket::receive(self.0.as_fd(), MAX_PACKET).unwrap()
    }

    fn shut(&self, how: Shutdown) {
        shutdown(self.0.as_raw_fd(), how).unwrap();
    }
}

/// The records of the first release. They share no code with `wire`. Do not change them.
mod released {
    use super::*;

    pub fn request(key: &Key) -> Vec<u8> {
        let mut out = Writer::new(Format { kind: 5, version: 1, name: "" }, key.owner);
        out.put(key.grant.to_le_bytes());
        out.finish()
    }

    pub fn reply(key: &Key, offset: u64, token: u32) -> Vec<u8> {
        let mut out = Writer::new(Format { kind: 6, version: 1, name: "" }, key.owner);
        out.put(offset.to_le_bytes()).put(token.to_le_bytes()).put_bytes(b"");
        out.finish()
    }
}

fn region(mapping: Mapping) -> Region {
    // SAFETY: each mapping here covers at least a word, and lends no references.
    unsafe { Region::from_raw_parts(mapping.start(), 8, mapping) }
}

#[test]
fn a_released_importer_is_recalled_by_the_end_of_its_connection() {
    let memory = shared_memory(&open());
    let [first, second] = [8, 16].map(|at| memory.grant(at..at + 8, READ_WRITE).unwrap());
    let [recalled, kept] = [(&first, 8), (&second, 16)].map(|(grant, offset)| {
        let (key, lease) = (key_of(grant), Bare::dial(key_of(grant).owner));
        lease.send(&released::request(&key), &[]);
        let Packet { bytes, fds } = lease.receive();
        let token = u32::from_le_bytes(bytes[24..28].try_into().unwrap());
        assert!(token != 0 && bytes == released::reply(&key, offset as u64, token));
        let segment = Segment::adopt(fds.unwrap().remove(0)).unwrap();
        region(segment.map(offset, 8).unwrap()).word(0).unwrap().store(7);
        assert_eq!(memory.load(offset).unwrap(), 7);
        lease
    });

    let revoking = thread::spawn(|| first.revoke());
    assert!(recalled.receive().bytes.is_empty() && !revoking.is_finished());
    recalled.shut(Shutdown::Both);
    revoking.join().unwrap().unwrap();
    assert!(!kept.is_ready(PollFlags::POLLIN, 0));
}

#[test]
fn a_released_owner_gets_a_connection_for_each_key() {
    // This engine shares nothing, which leaves its socket's name to the stand-in.
    let (engine, segment) = (open(), Segment::create(4096, false).unwrap());
    let grants = [(); 2].map(|()| engine.allocate(8).unwrap().grant(.., READ_WRITE).unwrap());
    let keys = grants.each_ref().map(|grant| Key { shared: true, ..key_of(grant) });
    let listener = socket::create(SockFlag::empty()).unwrap();
    bind(listener.as_raw_fd(), &socket::address(keys[0].owner).unwrap()).unwrap();
    listen(&listener, Backlog::MAXCONN).unwrap();
    let (listener, mut importer) = (UnixListener::from(listener), Importer::new(&engine));

    let [(recalled, recalled_lease), (kept, kept_lease)] = keys.each_ref().map(|key| {
        thread::scope(|scope| {
            let unpacking = scope.spawn(|| importer.unpack(key));
            let lease = Bare(listener.accept().unwrap().0.into());
            assert_eq!(lease.receive().bytes, released::request(key));
            lease.send(&released::reply(key, 0, 1), &[&segment]);
            (unpacking.join().unwrap(), lease)
        })
    });
    recalled_lease.shut(Shutdown::Write);
    assert!(recalled_lease.receive().bytes.is_empty());
    assert_eq!(recalled.view().unwrap().store(0, 1).unwrap_err().kind(), ErrorKind::Revoked);

    kept.view().unwrap().store(0, 2).unwrap();
    assert_eq!(region(segment.map(0, 8).unwrap()).word(0).unwrap().load(), 2);
    assert!(!kept_lease.is_ready(PollFlags::POLLIN, 0));
    drop(kept);
    assert!(kept_lease.receive().bytes.is_empty());
}

#[test]
fn an_importer_that_asks_and_never_reads_is_recalled_and_still_awaited() {
    let engine = open();
    let grant = shared_memory(&engine).grant(.., READ_WRITE).unwrap();
    let (key, mut honest) = (key_of(&grant), Importer::new(&engine));
    let (glutton, asked) = (Bare::dial(key.owner), 8 * MAX_UNSENT_REPLIES as u64);
    for lease in 1..=asked {
        glutton.send(&Message::Request { grant: key.grant, lease }.pack(key.owner), &[]);
    }
    let replies = std::iter::repeat_with(|| glutton.receive().bytes);
    assert!((replies.take_while(|bytes| !bytes.is_empty()).count() as u64) < asked);
    let mapped = honest.unpack(&key);
    mapped.view().unwrap().store(0, 1).unwrap();

    let revoking = thread::spawn(|| grant.revoke());
    while !mapped.is_revoked() {
        thread::yield_now();
    }
    assert!(!revoking.is_finished());
    drop(glutton);
    revoking.join().unwrap().unwrap();
}

#[derive(Clone, Debug)]
enum Step {
    Grant,
    Revoke(Index),
    Unpack(Index, Index),
    DropKey(Index),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => Just(Step::Grant),
        1 => any::<Index>().prop_map(Step::Revoke),
        3 => any::<(Index, Index)>().prop_map(|(who, what)| Step::Unpack(who, what)),
        1 => any::<Index>().prop_map(Step::DropKey),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    /// Each grant has a word of its own, and a store through a key's address reaches that word
    /// exactly until the grant is revoked.
    #[test]
    fn a_revocation_stops_its_own_key_and_no_other(steps in prop::collection::vec(step(), 0..80)) {
        let engine = open();
        let memory = shared_memory(&engine);
        let mut importers = [(); 3].map(|()| Importer::new(&engine));
        let (mut grants, mut keys) = (Vec::<Option<Grant>>::new(), Vec::new());
        let mut stamp = 0;
        for step in steps {
            match step {
                Step::Grant => {
                    let at = 8 * grants.len();
                    grants.push(Some(memory.grant(at..at + 8, READ_WRITE).unwrap()));
                }
                Step::Revoke(what) if !grants.is_empty() => {
                    what.get_mut(&mut grants).take().map(Grant::revoke).transpose().unwrap();
                }
                Step::Unpack(who, what) if !grants.is_empty() => {
                    let (who, what) = (who.index(importers.len()), what.index(grants.len()));
                    if let Some(grant) = &grants[what] {
                        // Importer 0 takes a connection for each key, as the first release does.
                        let key = Key { multiplexed: who != 0, ..key_of(grant) };
                        keys.push((what, importers[who].unpack(&key)));
                    }
                }
                Step::DropKey(what) if !keys.is_empty() => {
                    keys.swap_remove(what.index(keys.len()));
                }
                _ => {}
            }
            for (word, key) in &keys {
                stamp += 1;
                // SAFETY: the key lives, so its aligned word is mapped, and no reference covers it.
                unsafe { key.view().unwrap().as_ptr().cast::<u64>().write_volatile(stamp) };
                let stands = grants[*word].is_some();
                prop_assert_eq!(memory.load(8 * word).unwrap() == stamp, stands);
                prop_assert_eq!(key.is_revoked(), !stands);
            }
        }
    }

    /// Whatever a process of the same user says, the owner goes on serving the others, and has all
    /// its leases back when it hangs up.
    #[test]
    fn no_sequence_of_messages_harms_the_owner(
        messages in prop::collection::vec((0..4u8, 0..4u64, any::<Vec<u8>>()), 0..24),
    ) {
        let engine = open();
        let grant = shared_memory(&engine).grant(.., READ_WRITE).unwrap();
        let (key, stranger) = (key_of(&grant), Bare::dial(key_of(&grant).owner));
        for (choice, lease, rubbish) in messages {
            let bytes = match choice {
                0 => Message::Request { grant: key.grant, lease }.pack(key.owner),
                1 => Message::Request { grant: !key.grant, lease }.pack(key.owner),
                2 => Message::End { lease }.pack(key.owner),
                _ => rubbish,
            };
            // The owner may have hung up.
            socket::send(stranger.0.as_fd(), &bytes, &[]).ok();
        }
        let mapped = Importer::new(&engine).unpack(&key);
        mapped.view().unwrap().store(0, 1).unwrap();
        drop(stranger);
        grant.revoke().unwrap();
        prop_assert!(mapped.is_revoked());
    }
}
