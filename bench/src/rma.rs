//! The engine between two processes, as `peers/ucp.c` drives UCX and `peers/mpi.c` Open MPI.

use std::hint::black_box;

use anyhow::{Result, ensure};
use bellpull::{Memory, Path, Peer, PeerOptions, Reduce, RemoteKey};

use crate::clock::{latency, throughput};
use crate::target::{self, SIZE, Target};

/// Short operations go round this many words.
const WORDS: u64 = 512;

fn with_peer(
    path: Path,
    run: impl FnOnce(&mut Peer<'_>, &RemoteKey, &Memory) -> Result<()>,
) -> Result<()> {
    let target = Target::start(path)?;
    let engine = target::open(path)?;
    let mut worker = engine.worker()?;
    // As many in flight as UCX is given.
    let mut options = PeerOptions::default();
    options.depth = WORDS as u32;
    let id = worker.connect_with(target.address, &options)?;
    let mut peer = worker.peer(id)?;
    peer.send_message(b"go")?;
    let key = peer.look_up("memory")?;
    run(&mut peer, &key, &engine.allocate(2 * SIZE)?)
}

#[inline(never)]
fn put(peer: &mut Peer<'_>, key: &RemoteKey, count: u64) -> Result<()> {
    for i in 0..count {
        peer.put(key, (8 * (i % WORDS)) as usize, i % WORDS).post()?;
    }
    Ok(peer.flush()?)
}

#[inline(never)]
fn get(peer: &mut Peer<'_>, key: &RemoteKey, count: u64) -> Result<()> {
    for i in 0..count {
        ensure!(peer.get_value::<u64>(key, (8 * (i % WORDS)) as usize).wait()? == i % WORDS);
    }
    Ok(())
}

#[inline(never)]
fn put_and_flush(peer: &mut Peer<'_>, key: &RemoteKey, count: u64) -> Result<()> {
    for i in 0..count {
        peer.put(key, (8 * (i % WORDS)) as usize, i % WORDS).wait()?;
    }
    Ok(())
}

#[inline(never)]
fn add(peer: &mut Peer<'_>, key: &RemoteKey, count: u64, total: &mut u64) -> Result<()> {
    let (offset, mut expected) = (black_box(8 * WORDS as usize), *total);
    for _ in 0..count {
        ensure!(peer.fetch_add(key, offset, 1).wait()? == expected);
        expected += 1;
    }
    *total = expected;
    Ok(())
}

pub fn transfers(path: Path) -> Result<()> {
    with_peer(path, |peer, key, local| {
        let mut total = 0;
        if path == Path::P2p {
            throughput("put", 20_000_000, |count| put(peer, key, count))?;
            throughput("get", 20_000_000, |count| get(peer, key, count))?;
            throughput("put_flush", 5_000_000, |count| put_and_flush(peer, key, count))?;
            throughput("add", 5_000_000, |count| add(peer, key, count, &mut total))?;
            // In rounds, so that a change in the machine's speed falls on `memcpy` too.
            return (0..9).try_for_each(|_| long_transfers(peer, key, local, 200, true));
        }
        throughput("put", 1_000_000, |count| put(peer, key, count))?;
        latency("get", 10_000, |count| get(peer, key, count))?;
        latency("put_flush", 10_000, |count| put_and_flush(peer, key, count))?;
        latency("add", 10_000, |count| add(peer, key, count, &mut total))?;
        long_transfers(peer, key, local, 400, false)
    })
}

/// The long transfers alone, to compare runs with and without loss.
pub fn bulk() -> Result<()> {
    with_peer(Path::Rdma, |peer, key, local| long_transfers(peer, key, local, 400, false))
}

fn long_transfers(
    peer: &mut Peer<'_>,
    key: &RemoteKey,
    local: &Memory,
    count: u64,
    with_memcpy: bool,
) -> Result<()> {
    let pattern: Vec<u8> = (0..SIZE).map(|at| (at % 251) as u8).collect();
    local.write(0, &pattern)?;
    let (source, sink) = (local.span(..SIZE)?, local.span(SIZE..)?);
    throughput("put_long", count, |count| {
        (0..count).try_for_each(|_| peer.put(key, 0, source).post())?;
        Ok(peer.flush()?)
    })?;
    throughput("get_long", count, |count| {
        (0..count).try_for_each(|_| peer.get(key, 0, sink).post())?;
        Ok(peer.flush()?)
    })?;
    let mut found = vec![0; SIZE];
    local.read(SIZE, &mut found)?;
    ensure!(found == pattern, "the data came back changed");

    if let Some(view) = key.view().filter(|_| with_memcpy) {
        // Between the same pages, since their places in the cache matter more than the method.
        let (ours, theirs) = (local.region().as_ptr(), view.as_ptr());
        for (case, from, to) in
            [("memcpy_out", ours, theirs), ("memcpy_in", theirs, ours.wrapping_add(SIZE))]
        {
            throughput(case, count, |count| {
                // SAFETY: both are mapped for this length, and nothing else uses them meanwhile.
                (0..count).for_each(|_| unsafe {
                    black_box(from).copy_to_nonoverlapping(to, black_box(SIZE))
                });
                Ok(())
            })?;
        }
    }
    Ok(())
}

pub fn accumulate() -> Result<()> {
    with_peer(Path::P2p, |peer, key, _| {
        for (case, offset, len, count) in
            [("short", 0, 1, 2_000_000), ("long", 1 << 16, 8192, 20_000)]
        {
            let ones = vec![1.0f64; len];
            throughput(case, count, |count| {
                (0..count).try_for_each(|_| {
                    Ok(peer.accumulate(key, offset, Reduce::Sum, &ones).wait()?)
                })
            })?;
            let mut sums = vec![0.0f64; len];
            peer.get(key, offset, &mut sums).wait()?;
            ensure!(
                sums.iter().all(|&sum| sum == (count + count / 10) as f64),
                "the sums are wrong"
            );
        }
        Ok(())
    })
}
