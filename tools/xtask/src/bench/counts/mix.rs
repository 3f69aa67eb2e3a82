//! The random sequence of operations that both sides run, and the memory that it must leave.
//!
//! `bench/src/count/mix.rs` and `bench/peers/count/mix.h` read the steps, and have the same sizes.

use fastrand::Rng;

const SEED: u64 = 1;
const PEERS: usize = 4;
/// For each peer.
const KEYS: usize = 3;
/// The size of each key, and of the local source and sink.
const SIZE: usize = 256 << 10;
/// The steps between one flush of every peer and the next.
const ROUND: usize = 64;
const ROUNDS: usize = 8;
/// A vectored put has this many equal pieces, which land in reverse order.
const PIECES: usize = 4;

#[derive(Clone, Copy, PartialEq)]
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
use Operation::*;

const OPERATIONS: [Operation; 9] = [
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

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Post,
    Start,
    Count,
}

const WAYS: [Way; 3] = [Way::Post, Way::Start, Way::Count];

pub struct Step {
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

impl Step {
    pub fn line(&self) -> String {
        let &Self { operation, way, peer, key, remote, local, len, value } = self;
        let (operation, way) = (operation as u8, way as u8);
        format!("{operation} {way} {peer} {key} {remote} {local} {len} {value}\n")
    }
}

pub fn draw() -> Vec<Step> {
    let (mut rng, mut steps) = (Rng::with_seed(SEED), Vec::<Step>::new());
    while steps.len() < ROUNDS * ROUND {
        let operation = OPERATIONS[rng.usize(..OPERATIONS.len())];
        // Each doubling of the size is as likely as the next, from 16 bytes on.
        let mut size_up_to = |most: usize| {
            let words = 1 << rng.u32(1..(most / 8).ilog2());
            8 * rng.usize(words..=2 * words)
        };
        let len = match operation {
            PutSlice => size_up_to(1 << 10),
            PutSpan | GetSpan => size_up_to(16 << 10),
            PutVectored => PIECES * size_up_to(4 << 10),
            PutWithSignal => 16,
            PutValue | GetValue | FetchAdd | CompareSwap => 8,
        };
        // The steps of a round are in no order, so each lies beyond the one before it.
        let mut offset = |offset_of: fn(&Step) -> usize| match steps.last() {
            Some(last) if steps.len() % ROUND > 0 => {
                offset_of(last) + last.len + 8 * rng.usize(..64)
            }
            _ => 8 * rng.usize(..SIZE / 4 / 8),
        };
        let (remote, local) = (offset(|step| step.remote), offset(|step| step.local));
        let (way, value) = (WAYS[rng.usize(..WAYS.len())], rng.u64(..));
        let (peer, key) = (rng.usize(..PEERS), rng.usize(..KEYS));
        steps.push(Step { operation, way, peer, key, remote, local, len, value });
    }
    steps
}

/// Takes the steps twice, as the programs do, on plain memory. The checksum covers the values that
/// started operations fetch, then the sink, and then each key's memory.
pub fn checksum(steps: &[Step]) -> u64 {
    let pattern = Vec::from_iter(1..=SIZE as u64 / 8);
    let mut keys = vec![pattern.clone(); PEERS * KEYS];
    let (mut sink, mut fetched) = (vec![0; SIZE / 8], 0u64);
    for step in steps.iter().chain(steps) {
        let words = |offset| offset / 8..(offset + step.len) / 8;
        let remote = &mut keys[step.peer * KEYS + step.key][words(step.remote)];
        if step.way == Way::Start && matches!(step.operation, GetValue | FetchAdd | CompareSwap) {
            fetched = fetched.wrapping_add(remote[0]);
        }
        match step.operation {
            PutValue | PutWithSignal => remote.fill(step.value),
            PutSlice | PutSpan => remote.copy_from_slice(&pattern[words(step.local)]),
            PutVectored => {
                let (source, piece) = (&pattern[words(step.local)], step.len / PIECES / 8);
                for (to, from) in remote.rchunks_mut(piece).zip(source.chunks(piece)) {
                    to.copy_from_slice(from);
                }
            }
            GetSpan => sink[words(step.local)].copy_from_slice(remote),
            FetchAdd => remote[0] = remote[0].wrapping_add(step.value),
            CompareSwap if remote[0] == pattern[step.remote / 8] => remote[0] = step.value,
            CompareSwap | GetValue => {}
        }
    }
    let words = sink.iter().chain(keys.iter().flatten());
    words.fold(fetched, |sum, &word| sum.wrapping_mul(31).wrapping_add(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mix_has_each_operation_in_each_way_and_uses_every_key() {
        let steps = draw();
        for (operation, way) in OPERATIONS.iter().flat_map(|&it| WAYS.map(|way| (it, way))) {
            assert!(steps.iter().any(|step| (step.operation, step.way) == (operation, way)));
        }
        assert!((0..PEERS * KEYS).all(|key| steps.iter().any(|it| it.peer * KEYS + it.key == key)));
    }

    #[test]
    fn the_order_within_a_round_does_not_change_the_checksum_but_a_lost_step_does() {
        let mut steps = draw();
        let expected = checksum(&steps);
        steps.chunks_mut(ROUND).for_each(<[Step]>::reverse);
        assert_eq!(checksum(&steps), expected);
        steps.remove(steps.iter().rposition(|step| step.operation == PutValue).unwrap());
        assert_ne!(checksum(&steps), expected);
    }
}
