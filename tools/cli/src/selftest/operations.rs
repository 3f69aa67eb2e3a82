//! Each of the engine's operations, verified against a server and timed.

use std::time::Duration;

use anyhow::{Context, Result};
use bellpull::{Layout, Peer, Reduce, RemoteKey, Signal};

use crate::pattern::{self, compare, expect};
use crate::timing::{Budget, Samples};

const BULK: usize = 1 << 20;
/// The bytes at the start of the region that the checks overwrite.
pub const EXTENT: usize = BULK + 4096;

const BUDGET: Budget = Budget { most: 200, time: Duration::from_millis(30) };

pub struct Check {
    pub name: &'static str,
    pub needs_atomics: bool,
    /// Verifies the operation, and gives the median time of one.
    pub run: fn(&mut Far<'_>) -> Result<Duration>,
}

pub const CHECKS: [Check; 8] = [
    Check { name: "put", needs_atomics: false, run: put },
    Check { name: "get", needs_atomics: false, run: get },
    Check { name: "signal", needs_atomics: false, run: signal },
    Check { name: "fetch-add", needs_atomics: true, run: fetch_add },
    Check { name: "cas", needs_atomics: true, run: compare_swap },
    Check { name: "accumulate", needs_atomics: true, run: accumulate },
    Check { name: "large-put", needs_atomics: false, run: large_put },
    Check { name: "large-get", needs_atomics: false, run: large_get },
];

/// The server's region.
pub struct Far<'a> {
    pub peer: Peer<'a>,
    pub key: &'a RemoteKey,
}

impl Far<'_> {
    fn put(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        Ok(self.peer.put(self.key, offset, data).wait()?)
    }

    /// Puts each byte `stride` beyond the last.
    fn scatter(&mut self, offset: usize, stride: usize, data: &[u8]) -> Result<()> {
        let (there, here) =
            (Layout::strided(data.len(), 1, stride), Layout::contiguous(data.len()));
        Ok(self.peer.put_strided(self.key, offset, there, data, here).wait()?)
    }

    fn get(&mut self, offset: usize, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; len];
        self.peer.get(self.key, offset, &mut bytes[..]).wait()?;
        Ok(bytes)
    }

    fn store(&mut self, offset: usize, word: u64) -> Result<()> {
        self.put(offset, &word.to_le_bytes())
    }

    fn load(&mut self, offset: usize) -> Result<u64> {
        Ok(self.peer.get_value(self.key, offset).wait()?)
    }
}

/// Lengths around the inline limit and the MTUs, unaligned. Each must spare its neighbours.
fn put(far: &mut Far<'_>) -> Result<Duration> {
    let mut image = pattern::bytes(0, 4200);
    far.put(0, &image)?;
    for len in [0, 1, 63, 64, 65, 1023, 1024, 1025, 4095, 4096, 4097] {
        let data = pattern::bytes(len as u64 + 1, len);
        far.put(3, &data)?;
        image[3..][..len].copy_from_slice(&data);
        compare(0, &far.get(0, image.len())?, &image)
            .with_context(|| format!("after a put of {len} bytes"))?;
    }
    let column = [0xA1, 0xB2, 0xC3];
    far.scatter(5, 100, &column)?;
    [image[5], image[105], image[205]] = column;
    compare(0, &far.get(0, image.len())?, &image).context("after a strided put")?;

    let samples = Samples::take(BUDGET, |round| far.store(0, round))?;
    expect(0, far.load(0)?, samples.count() - 1)?;
    Ok(samples.median())
}

fn get(far: &mut Far<'_>) -> Result<Duration> {
    let image = pattern::bytes(2, 4200);
    far.put(0, &image)?;
    for len in [0, 1, 65, 1025, 4097] {
        compare(7, &far.get(7, len)?, &image[7..][..len])?;
    }
    let samples = Samples::take(BUDGET, |round| {
        let offset = round as usize * 8;
        compare(offset, &far.load(offset)?.to_le_bytes(), &image[offset..][..8])
    })?;
    Ok(samples.median())
}

fn signal(far: &mut Far<'_>) -> Result<Duration> {
    let key = far.key;
    let samples = Samples::take(BUDGET, |round| {
        Ok(far.peer.put_with_signal(key, 8, !round, Signal::set(key, 0, round)).wait()?)
    })?;
    let last = samples.count() - 1;
    expect(0, far.load(0)?, last)?;
    expect(8, far.load(8)?, !last)?;
    Ok(samples.median())
}

/// It starts just short of a carry through every byte, which shows a wrong byte order.
fn fetch_add(far: &mut Far<'_>) -> Result<Duration> {
    let after = |rounds: u64| (u64::MAX - 4).wrapping_add(3 * rounds);
    far.store(8, after(0))?;
    let samples = Samples::take(BUDGET, |round| {
        expect(8, far.peer.fetch_add(far.key, 8, 3).wait()?, after(round))
    })?;
    expect(8, far.load(8)?, after(samples.count()))?;
    Ok(samples.median())
}

fn compare_swap(far: &mut Far<'_>) -> Result<Duration> {
    let after = |rounds: u64| 0x0102_0304_0506_0708 + rounds;
    far.store(16, after(0))?;
    let mut swap = |old, new| far.peer.compare_swap(far.key, 16, old, new).wait();
    let samples = Samples::take(BUDGET, |round| {
        expect(16, swap(after(round), after(round + 1))?, after(round))
    })?;
    let last = after(samples.count());
    expect(16, swap(!last, 0)?, last)?;
    expect(16, far.load(16)?, last).context("after a swap that should not happen")?;
    Ok(samples.median())
}

fn accumulate(far: &mut Far<'_>) -> Result<Duration> {
    far.store(0, 9 << 32 | 7)?;
    expect(4, far.peer.atomic(far.key, 4, Reduce::Max, 11u32).wait()?, 9)?;
    expect(0, far.load(0)?, 11 << 32 | 7).context("after a 32-bit atomic")?;

    far.store(0, 0.25f64.to_bits())?;
    let samples = Samples::take(BUDGET, |_| {
        Ok(far.peer.accumulate(far.key, 0, Reduce::Sum, &[1.5f64]).wait()?)
    })?;
    expect(0, f64::from_bits(far.load(0)?), 0.25 + 1.5 * samples.count() as f64)?;
    Ok(samples.median())
}

fn large_put(far: &mut Far<'_>) -> Result<Duration> {
    let data = pattern::bytes(3, BULK);
    let samples = Samples::take(BUDGET, |_| far.put(1, &data))?;
    compare(1, &far.get(1, BULK)?, &data)?;
    Ok(samples.median())
}

fn large_get(far: &mut Far<'_>) -> Result<Duration> {
    let (data, mut found) = (pattern::bytes(4, BULK), vec![0; BULK]);
    far.put(64, &data)?;
    let samples =
        Samples::take(BUDGET, |_| Ok(far.peer.get(far.key, 64, &mut found[..]).wait()?))?;
    compare(64, &found, &data)?;
    Ok(samples.median())
}
