//! A log on three replicas, which commits on any two.
//!
//! The replicas run no code for an entry: the leader puts it into their memory. Each lets one leader
//! write at a time. When a leader with a later term connects, the replica revokes the old key and
//! greets it with a new one, so its own NIC fences the old leader off.

mod processes;

use bellpull::{
    Access, BufferPool, Engine, EngineOptions, Grant, Incoming, PeerId, PeerOptions, RemoteKey,
    Request, Worker, WorkerOptions,
};
use processes::{Child, Outcome};

const REPLICAS: usize = 3;
const QUORUM: usize = REPLICAS / 2 + 1;
/// A slot holds the term in which it was written, or 0, and then text that is padded with zeroes. It
/// fits in one packet, so a revocation does not tear it.
const SLOT: usize = 64;
const SLOTS: usize = 32;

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

    let mut new = Leader::elect(2, &addresses)?;
    assert_eq!(new.log, ["one", "two"]);
    assert!(old.append("stale").is_err(), "the old leader's keys are revoked");
    assert!(Leader::elect(1, &addresses).is_err(), "and it gets no new ones");
    assert_eq!(new.read()?, ["one", "two"]);
    new.append("three")?;

    drop(replicas.pop());
    new.append("four")?;
    let mut last = Leader::elect(3, &addresses)?;
    assert_eq!(last.log, ["one", "two", "three", "four"]);

    drop(replicas.pop());
    assert!(last.append("five").is_err(), "one replica is no quorum");
    println!("three leaders have committed {:?}", last.log);
    Ok(())
}

fn replicate(_: &str) -> Outcome {
    let engine = Engine::open(&EngineOptions::default())?;
    let (log, mut term, mut key) = (engine.allocate(SLOTS * SLOT)?, 0, None);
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

struct Leader {
    term: u64,
    worker: Worker,
    buffers: BufferPool,
    /// The replicas that have accepted its term.
    followers: Vec<(PeerId, RemoteKey)>,
    /// What is committed.
    log: Vec<String>,
}

impl Leader {
    fn elect(term: u64, replicas: &[String]) -> Outcome<Self> {
        let engine = Engine::open(&EngineOptions::default())?;
        let (mut worker, mut options) = (engine.worker()?, PeerOptions::default());
        options.greeting = term.to_le_bytes().into();

        let connects = replicas.iter().map(|address| worker.start_connect(address, &options));
        let connects = connects.collect::<Result<Vec<_>, _>>()?;
        worker.wait_for_quorum(&connects, QUORUM)?;
        // Unlike a commit, an election waits for each replica: a stalled one costs it the timeout.
        let follower = |connect: Request<PeerId>| {
            let id = worker.wait(connect)?;
            let mut replica = worker.peer(id)?;
            let packed = replica.greeting().to_vec();
            replica.unpack(&packed).map(|key| (id, key))
        };
        let followers = connects.into_iter().map(follower).filter_map(Result::ok).collect();

        // A slow replica keeps the buffer of each entry until it has that entry.
        let buffers = engine.create_buffers(SLOTS, SLOT)?;
        let mut leader = Self { term, worker, buffers, followers, log: Vec::new() };
        // Any entry that it finds may have been committed, so it commits them all again.
        leader.read()?.iter().try_for_each(|entry| leader.append(entry))?;
        Ok(leader)
    }

    /// For each slot, the entry with the latest term on a quorum of the replicas.
    fn read(&mut self) -> Outcome<Vec<String>> {
        let mut copies = Vec::new();
        for (id, key) in &self.followers {
            let mut copy = vec![0; SLOTS * SLOT];
            if self.worker.peer(*id)?.get(key, 0, &mut copy[..]).wait().is_ok() {
                copies.push(copy);
            }
        }
        if copies.len() < QUORUM {
            return Err("too few replicas can be read".into());
        }
        let latest = |slot: usize| {
            let entries =
                copies.iter().flat_map(|it| it[slot * SLOT..][..SLOT].split_first_chunk());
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
        let (entry, offset, mut puts) = (entry.freeze(), self.log.len() * SLOT, Vec::new());
        for (id, key) in &self.followers {
            // The put is refused if the replica is known to have failed, or to follow another leader.
            puts.extend(self.worker.peer(*id)?.put(key, offset, &entry).queue().ok());
        }
        self.worker.wait_for_quorum(&puts, QUORUM)?;
        self.log.push(text.into());
        Ok(())
    }
}
