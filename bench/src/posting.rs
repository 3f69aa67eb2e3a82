//! The engine's put on a NIC, as `peers/uct.c` drives UCX.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use anyhow::{Result, anyhow, ensure};
use bellpull::{
    Access, Engine, EngineOptions, Grant, Peer, PeerId, PeerOptions, RemoteKey, Worker,
    WorkerOptions,
};

use crate::doorbells::Doorbells;
use crate::driver::counted;
use crate::{COUNTED, clock};

const DEPTH: u32 = 4096;
/// For each worker. Between them their queues take a few milliseconds to fill.
const PEERS: u32 = 24;

counted! {
    fn count_put(peer: &mut Peer<'_>, key: &RemoteKey, count: u64) -> bellpull::Result<()> {
        put_words(peer, key, count)
    }
}

#[inline(always)]
fn put_words(peer: &mut Peer<'_>, key: &RemoteKey, count: u64) -> bellpull::Result<()> {
    for i in 0..count {
        peer.put(key, 8 * i as usize, i).post()?;
    }
    Ok(())
}

/// A worker whose peers are its own other ends.
fn connect(engine: &Engine, grant: &Grant, peers: u32) -> Result<(Worker, Vec<PeerId>, RemoteKey)> {
    let (mut options, mut deep) = (WorkerOptions::default(), PeerOptions::default());
    (options.max_outstanding, deep.depth) = (peers * DEPTH, DEPTH);
    let mut worker = engine.worker_with(&options)?;
    let mut ids = Vec::new();
    for _ in 0..peers {
        let ((near, ours), (far, theirs)) =
            (worker.offer(&deep)?, worker.offer(&PeerOptions::default())?);
        worker.join(near, &theirs)?;
        worker.join(far, &ours)?;
        ids.push(near);
    }
    let key = worker.peer(ids[0])?.unpack(&grant.pack())?;
    Ok((worker, ids, key))
}

pub fn put() -> Result<()> {
    let engine = Engine::open(&EngineOptions::default())?;
    let memory = engine.allocate(8 * DEPTH as usize)?;
    let grant = memory.grant(.., Access::WRITE)?;
    let (mut worker, ids, key) = connect(&engine, &grant, 1)?;
    let mut peer = worker.peer(ids[0])?;
    let checking = std::env::var_os("BENCH_CHECK").is_some();
    if !checking {
        Doorbells::find()?.mute()?;
    }
    count_put(&mut peer, &key, black_box(COUNTED))?;
    if checking {
        peer.flush()?;
        ensure!((0..COUNTED).all(|i| memory.load(8 * i as usize).is_ok_and(|found| found == i)));
    }
    Ok(())
}

/// The time for each put, while `count` workers post at once.
pub fn workers(count: usize) -> Result<()> {
    let engine = Engine::open(&EngineOptions::default())?;
    let grant = engine.allocate(8 * DEPTH as usize)?.grant(.., Access::WRITE)?;
    let workers =
        (0..count).map(|_| connect(&engine, &grant, PEERS)).collect::<Result<Vec<_>>>()?;
    Doorbells::find()?.mute()?;
    let (each, ready) = (u64::from(DEPTH) - 8, &AtomicUsize::new(0));
    let run = |cpu, (mut worker, ids, key): (Worker, Vec<PeerId>, RemoteKey)| {
        clock::pin(cpu)?;
        ready.fetch_add(1, Ordering::SeqCst);
        while ready.load(Ordering::SeqCst) < count {}
        let start = Instant::now();
        ids.iter().try_for_each(|&id| put_words(&mut worker.peer(id)?, &key, each))?;
        anyhow::Ok((start, Instant::now(), worker))
    };
    let spans = thread::scope(|scope| {
        let threads: Vec<_> =
            (0..).zip(workers).map(|(cpu, worker)| scope.spawn(move || run(cpu, worker))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().map_err(|_| anyhow!("a worker panicked"))?)
            .collect::<Result<Vec<_>>>()
    })?;
    let (start, end) =
        (spans.iter().map(|span| span.0).min(), spans.iter().map(|span| span.1).max());
    let elapsed = end.zip(start).map_or(0, |(end, start)| (end - start).as_nanos());
    println!("put {}", elapsed as f64 / (count as u64 * u64::from(PEERS) * each) as f64);
    Ok(())
}
