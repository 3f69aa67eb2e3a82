//! A log on three replicas, which commits on any two.
//!
//! The replicas run no code for an entry: the leader puts it into their memory. Each lets one leader
//! write at a time. When a leader with a later term connects, the replica revokes the old key and
//! greets it with a new one, so its own NIC fences the old leader off.

mod processes;

use std::collections::BTreeMap;
use std::time::Duration;

use Replica::{Connecting, Following, Unpacking};
use bellpull::{
    Access, BufferPool, Engine, EngineOptions, Event, Grant, Incoming, Peer, PeerId, PeerOptions,
    RemoteKey, Request, Worker, WorkerOptions,
};
use processes::{Child, Outcome, PATIENCE};

const REPLICAS: usize = 3;
const QUORUM: usize = REPLICAS / 2 + 1;
/// A slot holds the term in which it was written, or 0, and then text that is padded with zeroes. It is
/// too long to go inline, and fits in one packet, so a revocation does not tear it.
const SLOT: usize = 256;
const SLOTS: usize = 32;
const LOG: usize = SLOTS * SLOT;

fn main() -> Outcome {
    processes::play(&[("main", run), ("replica", replicate)])
}

fn run(_: &str) -> Outcome {
    let replicas = (0..REPLICAS).map(|_| Child::start("replica", ""));
    let mut replicas = replicas.collect::<Outcome<Vec<_>>>()?;
    let addresses = replicas.iter_mut().map(Child::line).collect::<Outcome<Vec<_>>>()?;

    let mut old = Leader::elect(1, &addresses)?;
    old.append("one")?;
    old.append("two")?;

    let mut new = replicas[2].stall(|| {
        let mut new = Leader::elect(2, &addresses)?;
        assert!(old.append("stale").is_err(), "the old leader's keys are revoked");
        assert!(Leader::elect(1, &addresses).is_err(), "and it gets no new ones");
        assert_eq!(new.read()?, ["one", "two"]);
        new.append("three").map(|()| new)
    })?;

    // The replica that was stalled joins late, and stands in for one that dies.
    drop(replicas.remove(0));
    new.append("four")?;
    let mut last = Leader::elect(3, &addresses)?;
    assert_eq!(last.committed, ["one", "two", "three", "four"]);

    drop(replicas.pop());
    assert!(last.append("five").is_err(), "one replica is no quorum");
    println!("three leaders have committed {:?}", last.committed);
    Ok(())
}

fn replicate(_: &str) -> Outcome {
    let engine = Engine::open(&EngineOptions::default())?;
    let (log, mut term, mut key) = (engine.allocate(LOG)?, 0, None);
    let mut follow = move |leader: &Incoming| -> Outcome<Vec<u8>> {
        let claimed = u64::from_le_bytes(leader.greeting().try_into()?);
        if claimed <= term {
            return Err(format!("this replica is in term {term}").into());
        }
        term = claimed;
        // Once this has returned, nothing more of the old leader's lands.
        key.take().map(Grant::revoke).transpose()?;
        Ok(key.insert(log.grant(.., Access::READ | Access::WRITE)?).pack())
    };
    let server = engine.listen("127.0.0.1:0")?.serve_with_hooks(
        &WorkerOptions::default(),
        &PeerOptions::default(),
        move |leader| follow(leader).map(|key| (key, ())).map_err(|why| why.to_string()),
        |(), why| println!("a leader has gone: {why}"),
    )?;
    println!("{}", server.local_addr());
    loop {
        std::thread::park();
    }
}

/// How far a replica has come in following a leader.
enum Replica {
    Connecting(Request<PeerId>),
    Unpacking(PeerId, Request<RemoteKey>),
    Following(PeerId, RemoteKey),
}

/// Starts a request on the follower with this number.
type Start<'a> = dyn Fn(usize, Peer<'_>, &RemoteKey) -> bellpull::Result<Request<()>> + 'a;

struct Leader {
    term: u64,
    worker: Worker,
    buffers: BufferPool,
    /// By their numbers, those that have neither refused it nor failed.
    replicas: BTreeMap<usize, Replica>,
    committed: Vec<String>,
}

impl Leader {
    fn elect(term: u64, addresses: &[String]) -> Outcome<Self> {
        let (engine, mut replicas) = (Engine::open(&EngineOptions::default())?, BTreeMap::new());
        let (mut worker, mut options) = (engine.worker()?, PeerOptions::default());
        options.greeting = term.to_le_bytes().into();
        for (number, address) in addresses.iter().enumerate() {
            let connect = worker.start_connect(address, &options)?;
            worker.announce(&connect, number as u64)?;
            replicas.insert(number, Connecting(connect));
        }
        // A slow replica keeps the buffer of each entry until it has that entry.
        let buffers = engine.create_buffers(SLOTS, SLOT)?;
        let mut leader = Self { term, worker, buffers, replicas, committed: Vec::new() };
        // Any entry that it finds may have been committed, so it commits them all again.
        leader.read()?.iter().try_for_each(|entry| leader.append(entry))?;
        Ok(leader)
    }

    /// Takes a replica's next step, now that its request has ended.
    fn advance(&mut self, number: usize) -> Outcome {
        let next = match self.replicas.remove(&number).ok_or("no such replica")? {
            Connecting(connect) => {
                let id = self.worker.wait(connect)?;
                let packed = self.worker.peer(id)?.greeting().to_vec();
                let unpack = self.worker.peer(id)?.start_unpack(&packed)?;
                self.worker.announce(&unpack, number as u64)?;
                Unpacking(id, unpack)
            }
            Unpacking(id, unpack) => Following(id, self.worker.wait(unpack)?),
            following => following,
        };
        self.replicas.insert(number, next);
        Ok(())
    }

    /// Gives a quorum on which the request has succeeded. It awaits more followers only if it must.
    fn on_quorum(&mut self, start: &Start<'_>) -> Outcome<Vec<usize>> {
        while self.replicas.len() >= QUORUM {
            let followers = self.replicas.values().filter(|it| matches!(it, Following(..))).count();
            let time = if followers < QUORUM { PATIENCE } else { Duration::ZERO };
            if let Some(Event::Ended(number)) = self.worker.next_event(time) {
                self.advance(number as usize).ok();
                continue;
            }
            let (mut numbers, mut requests, mut succeeded) = (Vec::new(), Vec::new(), Vec::new());
            self.replicas.retain(|&number, replica| {
                let Following(id, key) = replica else { return true };
                // It is refused if the replica is known to have failed, or to follow another leader.
                let started = self.worker.peer(*id).and_then(|peer| start(number, peer, key));
                started.inspect(|_| numbers.push(number)).map(|it| requests.push(it)).is_ok()
            });
            self.worker.wait_for_quorum(&requests, QUORUM).ok();
            for (number, request) in numbers.into_iter().zip(&requests) {
                match self.worker.status(request) {
                    Some(Ok(())) => succeeded.push(number),
                    Some(Err(_)) => _ = self.replicas.remove(&number),
                    None => {}
                }
            }
            if succeeded.len() >= QUORUM {
                return Ok(succeeded);
            }
        }
        Err("too few replicas follow this leader".into())
    }

    /// For each slot, the entry with the latest term on a quorum of the replicas.
    fn read(&mut self) -> Outcome<Vec<String>> {
        let copies = self.worker.engine().allocate(REPLICAS * LOG)?;
        let quorum = self.on_quorum(&|number, mut replica, key| {
            replica.get(key, 0, copies.span(number * LOG..(number + 1) * LOG)?).queue()
        })?;
        let mut bytes = [0; REPLICAS * LOG];
        copies.read(0, &mut bytes)?;
        let latest = |slot: usize| {
            let entry = |number| bytes[number * LOG + slot * SLOT..][..SLOT].split_first_chunk();
            let entries = quorum.iter().flat_map(entry);
            let (term, text) = entries.max_by_key(|(term, _)| u64::from_le_bytes(**term))?;
            (*term != [0; 8]).then(|| String::from_utf8_lossy(text).trim_end_matches('\0').into())
        };
        Ok((0..SLOTS).map_while(latest).collect())
    }

    /// Returns once a quorum has the entry. After an error, this leader must append nothing more.
    fn append(&mut self, text: &str) -> Outcome {
        let mut entry = self.buffers.take().ok_or("the log is full")?;
        entry.fill(0);
        entry[..8].copy_from_slice(&self.term.to_le_bytes());
        entry[8..].get_mut(..text.len()).ok_or("it is too long")?.copy_from_slice(text.as_bytes());
        // One buffer serves all the puts.
        let (entry, offset) = (entry.freeze(), self.committed.len() * SLOT);
        self.on_quorum(&|_, mut replica, key| replica.put(key, offset, &entry).queue())?;
        self.committed.push(text.into());
        Ok(())
    }
}
