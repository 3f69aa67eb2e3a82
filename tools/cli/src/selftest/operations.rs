//! Each of the engine's operations, verified against a server and timed.

use std::time::Duration;

use anyhow::{Context, Result};
use bellpull::{Layout, Peer, Reduce, RemoteKey, Signal};

use crate::pattern::{self, compare, expect};
use crate::timing::{Budget, Samples};

pub const BULK: usize = 1 << 20;
/// The bytes at the start of the region that the checks overwrite.
pub const EXTENT: usize = BULK + 64;

const BUDGET: Budget = Budget { most: 200, time: Duration::from_millis(30) };

/// It verifies an operation, and gives the median time of one.
type Run = fn(&mut Peer<'_>, &RemoteKey) -> Result<Duration>;

pub struct Check {
    pub name: &'static str,
    pub needs_atomics: bool,
    pub run: Run,
}

pub const CHECKS: [Check; 8] = [
    Check { name: "put", needs_atomics: false, run: put },
    Check { name: "get", needs_atomics: false, run: get },
    Check { name: "signal", needs_atomics: false, run: signal },
    Check { name: "fetch-add", needs_atomics: true, run: fetch_add },
    Check { name: "cas", needs_atomics: true, run: compare_swap },
    Check { name: "accumulate", needs_atomics: true, run: accumulate },
    Check { name: "put 1MiB", needs_atomics: false, run: put_bulk },
    Check { name: "get 1MiB", needs_atomics: false, run: get_bulk },
];

fn read(peer: &mut Peer<'_>, key: &RemoteKey, offset: usize, len: usize) -> Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    peer.get(key, offset, &mut bytes[..]).wait()?;
    Ok(bytes)
}

fn word(peer: &mut Peer<'_>, key: &RemoteKey, offset: usize) -> Result<u64> {
    Ok(peer.get_value(key, offset).wait()?)
}

/// Lengths around the inline limit and the MTUs, unaligned, each of which must spare its neighbours.
fn put(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let mut image = pattern::bytes(0, 4200);
    peer.put(key, 0, &image[..]).wait()?;
    for len in [0, 1, 63, 64, 65, 1023, 1024, 1025, 4095, 4096, 4097] {
        let data = pattern::bytes(len as u64 + 1, len);
        peer.put(key, 3, &data[..]).wait()?;
        image[3..][..len].copy_from_slice(&data);
        compare(0, &read(peer, key, 0, image.len())?, &image)
            .with_context(|| format!("after a put of {len} bytes"))?;
    }
    let column = [0xA1u8, 0xB2, 0xC3];
    peer.put_strided(key, 5, Layout::strided(3, 1, 100), &column[..], Layout::contiguous(3))
        .wait()?;
    [image[5], image[105], image[205]] = column;
    compare(0, &read(peer, key, 0, image.len())?, &image).context("after a strided put")?;

    let samples = Samples::take(BUDGET, |round| Ok(peer.put(key, 0, round).wait()?))?;
    expect(0, word(peer, key, 0)?, samples.count() - 1)?;
    Ok(samples.median())
}

fn get(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let image = pattern::bytes(2, 4200);
    peer.put(key, 0, &image[..]).wait()?;
    for len in [0, 1, 65, 1025, 4097] {
        compare(7, &read(peer, key, 7, len)?, &image[7..][..len])?;
    }
    let samples = Samples::take(BUDGET, |round| {
        let offset = round as usize * 8;
        compare(offset, &word(peer, key, offset)?.to_le_bytes(), &image[offset..][..8])
    })?;
    Ok(samples.median())
}

fn signal(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let samples = Samples::take(BUDGET, |round| {
        Ok(peer.put_with_signal(key, 8, !round, Signal::set(key, 0, round)).wait()?)
    })?;
    let last = samples.count() - 1;
    expect(0, word(peer, key, 0)?, last)?;
    expect(8, word(peer, key, 8)?, !last)?;
    Ok(samples.median())
}

/// It starts just short of a carry through every byte, which shows a wrong byte order.
fn fetch_add(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let after = |rounds: u64| (u64::MAX - 4).wrapping_add(3 * rounds);
    peer.put(key, 8, after(0)).wait()?;
    let samples =
        Samples::take(BUDGET, |round| expect(8, peer.fetch_add(key, 8, 3).wait()?, after(round)))?;
    expect(8, word(peer, key, 8)?, after(samples.count()))?;
    Ok(samples.median())
}

fn compare_swap(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let after = |rounds: u64| 0x0102_0304_0506_0708 + rounds;
    peer.put(key, 16, after(0)).wait()?;
    let samples = Samples::take(BUDGET, |round| {
        expect(16, peer.compare_swap(key, 16, after(round), after(round + 1)).wait()?, after(round))
    })?;
    let last = after(samples.count());
    expect(16, peer.compare_swap(key, 16, !last, 0).wait()?, last)?;
    expect(16, word(peer, key, 16)?, last).context("after a swap that should not happen")?;
    Ok(samples.median())
}

fn accumulate(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    peer.put(key, 0, &[7u32, 9][..]).wait()?;
    expect(4, peer.atomic(key, 4, Reduce::Max, 11u32).wait()?, 9)?;
    expect(0, word(peer, key, 0)?, 11 << 32 | 7).context("after a 32-bit atomic")?;

    peer.put(key, 0, 0.25f64).wait()?;
    let samples =
        Samples::take(BUDGET, |_| Ok(peer.accumulate(key, 0, Reduce::Sum, &[1.5f64]).wait()?))?;
    expect(0, f64::from_bits(word(peer, key, 0)?), 0.25 + 1.5 * samples.count() as f64)?;
    Ok(samples.median())
}

fn put_bulk(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let data = pattern::bytes(3, BULK);
    let samples = Samples::take(BUDGET, |_| Ok(peer.put(key, 1, &data[..]).wait()?))?;
    compare(1, &read(peer, key, 1, BULK)?, &data)?;
    Ok(samples.median())
}

fn get_bulk(peer: &mut Peer<'_>, key: &RemoteKey) -> Result<Duration> {
    let (data, mut found) = (pattern::bytes(4, BULK), vec![0; BULK]);
    peer.put(key, 64, &data[..]).wait()?;
    let samples = Samples::take(BUDGET, |_| Ok(peer.get(key, 64, &mut found[..]).wait()?))?;
    compare(64, &found, &data)?;
    Ok(samples.median())
}
