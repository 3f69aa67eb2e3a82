//! Operations drawn at random, from post to completion, as `peers/count/mix.h` has them.
//!
//! `cargo xtask` draws the steps, and works out the checksum that they must lead to.

use std::hint::black_box;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellpull::{Counter, Memory, PeerId, Request, Signal, Worker};

use crate::harness::{self, named};
use crate::origin::{self, Origin};
use crate::{Keys, TARGETS, pattern};

pub const KEY_SIZE: usize = 256 << 10;
/// The steps between one flush of every peer and the next.
const ROUND: usize = 64;

#[derive(Clone, Copy)]
enum Operation {
    PutValue,
    PutSlice,
    PutSpan,
    PutWithSignal,
    PutVectored,
    GetValue,
    GetSpan,
    FetchAdd,
    CompareSwap,
}

#[derive(Clone, Copy)]
enum Way {
    Post,
    Start,
    Count,
}

#[derive(Clone, Copy)]
struct Step {
    operation: Operation,
    way: Way,
    peer: usize,
    key: usize,
    /// The offsets in the key, and in the local source or sink.
    remote: usize,
    local: usize,
    len: usize,
    value: u64,
}

struct Mix<'a> {
    worker: Worker,
    peers: [(PeerId, Keys); TARGETS],
    bytes: &'a [u8],
    source: &'a Memory,
    sink: &'a Memory,
    counter: Counter,
    /// These have room for a round.
    transfers: Vec<Request<()>>,
    fetches: Vec<Request<u64>>,
    /// The sum of the values that started operations have fetched.
    fetched: u64,
}

named! {
    fn count_mix(mix: &mut Mix<'_>, round: &[Step]) -> bellpull::Result<()> {
        let Mix { worker, peers, bytes, source, sink, counter, transfers, fetches, fetched } = mix;
        for &Step { operation, way, peer, key, remote, local, len, value } in round {
            let (id, keys) = &peers[peer];
            let (mut peer, key) = (worker.peer(*id)?, &keys[key]);
            macro_rules! run {
                ($operation:expr, $started:ident) => {
                    match way {
                        Way::Post => $operation.post()?,
                        Way::Start => $started.push($operation.start()?),
                        Way::Count => $operation.count(counter)?,
                    }
                };
            }
            match operation {
                Operation::PutValue => run!(peer.put(key, remote, value), transfers),
                Operation::PutSlice => {
                    run!(peer.put(key, remote, &bytes[local..local + len]), transfers);
                }
                Operation::PutSpan => {
                    run!(peer.put(key, remote, source.span(local..local + len)?), transfers);
                }
                Operation::PutWithSignal => {
                    let signal = Signal::set(key, remote + 8, value);
                    run!(peer.put_with_signal(key, remote, value, signal), transfers);
                }
                Operation::PutVectored => {
                    let size = len / 4;
                    let piece = |nth: usize| {
                        let span = source.span(local + nth * size..local + (nth + 1) * size);
                        span.map(|span| (remote + (3 - nth) * size, span))
                    };
                    let pieces = [piece(0)?, piece(1)?, piece(2)?, piece(3)?];
                    run!(peer.put_vectored(key, &pieces), transfers);
                }
                Operation::GetValue => run!(peer.get_value::<u64>(key, remote), fetches),
                Operation::GetSpan => {
                    run!(peer.get(key, remote, sink.span(local..local + len)?), transfers);
                }
                Operation::FetchAdd => run!(peer.fetch_add(key, remote, value), fetches),
                Operation::CompareSwap => {
                    // The word's value in the pattern, which it has unless a step has changed it.
                    let expected = remote as u64 / 8 + 1;
                    run!(peer.compare_swap(key, remote, expected, value), fetches);
                }
            }
            // Otherwise timing would decide in which order the peers' CQEs come.
            harness::skip_settle();
        }

        let first_flush = transfers.len();
        for (id, _) in peers {
            transfers.push(worker.peer(*id)?.start_flush());
            harness::skip_settle();
        }
        for flush in &transfers[first_flush..] {
            while !worker.test(flush) {
                harness::skip_settle();
            }
        }
        for request in transfers.drain(..) {
            worker.wait(request)?;
        }
        for request in fetches.drain(..) {
            *fetched = fetched.wrapping_add(worker.wait(request)?);
        }
        Ok(())
    }
}

/// Takes the steps twice, and counts the second time.
pub fn run(origin: &Origin, directory: &Path) -> Result<()> {
    let steps = std::fs::read_to_string(directory.join("mix"))?;
    let steps = steps.lines().map(parse).collect::<Option<Vec<_>>>().context("a damaged step")?;
    let mut worker = origin.engine.worker()?;
    let peers = origin.addresses().iter().map(|address| origin::connect(&mut worker, address));
    let peers = peers.collect::<Result<Vec<_>>>()?.try_into().ok().context("too few targets")?;
    let sink = origin.engine.allocate(KEY_SIZE)?;
    // From here on allocations are page-aligned, so `memcpy` takes the same path on each run.
    harness::settle();
    let mut mix = Mix {
        counter: worker.counter(),
        worker,
        peers,
        bytes: &pattern(KEY_SIZE / 8),
        source: &origin.source,
        sink: &sink,
        transfers: Vec::with_capacity(ROUND + TARGETS),
        fetches: Vec::with_capacity(ROUND),
        fetched: 0,
    };

    for _ in 0..2 {
        harness::case_begins();
        steps.chunks(ROUND).try_for_each(|round| count_mix(&mut mix, black_box(round)))?;
    }
    harness::release();
    harness::case_ends(steps.len());

    let counted = steps.iter().filter(|step| matches!(step.way, Way::Count)).count() as u64;
    ensure!(mix.worker.count(&mix.counter)? == 2 * counted, "the counter is wrong");
    println!("checksum {}", checksum(&mut mix)?);
    Ok(())
}

/// Over the fetched values, the sink, and the memory of each key that steps can use.
fn checksum(mix: &mut Mix<'_>) -> Result<u64> {
    let (mut sum, mut bytes) = (mix.fetched, vec![0; KEY_SIZE]);
    let mut add = |bytes: &[u8]| {
        for &word in bytes.as_chunks().0 {
            sum = sum.wrapping_mul(31).wrapping_add(u64::from_ne_bytes(word));
        }
    };
    mix.sink.read(0, &mut bytes)?;
    add(&bytes);
    for (id, [keys @ .., _]) in &mix.peers {
        for key in keys {
            mix.worker.peer(*id)?.get(key, 0, &mut bytes[..]).wait()?;
            add(&bytes);
        }
    }
    Ok(sum)
}

/// From a line with a number for each field.
fn parse(line: &str) -> Option<Step> {
    use Operation::*;
    let numbers: Vec<usize> =
        line.split(' ').map(|word| word.parse().ok()).collect::<Option<_>>()?;
    let [operation, way, peer, key, remote, local, len, value] = numbers[..] else { return None };
    let operations = [
        PutValue,
        PutSlice,
        PutSpan,
        PutWithSignal,
        PutVectored,
        GetValue,
        GetSpan,
        FetchAdd,
        CompareSwap,
    ];
    let operation = *operations.get(operation)?;
    let way = *[Way::Post, Way::Start, Way::Count].get(way)?;
    Some(Step { operation, way, peer, key, remote, local, len, value: value as u64 })
}
