//! Timing one operation at one size, and checking what it did.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellpull::{Engine, Memory, Peer, Reduce, RemoteKey};

use super::Operation;
use crate::pattern::{self, compare, expect};
use crate::timing::{Budget, Samples};

pub const MOST_SAMPLES: u64 = 10_000_000;
const WARM_UP: Budget = Budget { most: 100, time: Duration::from_millis(5) };
/// Up to this size a put goes from a slice, which the engine carries inline.
const INLINE: usize = 64;

/// How long to measure: for a count if there is one, and otherwise for a time.
#[derive(Clone, Copy)]
pub struct Effort {
    pub iterations: Option<u64>,
    pub duration: Duration,
}

pub struct Measurement {
    pub operation: Operation,
    pub size: usize,
    pub latency: Samples,
    /// How many operations the bandwidth is that of, and how long they took.
    pub streamed: (u64, Duration),
}

impl Measurement {
    pub fn operations_per_second(&self) -> f64 {
        self.streamed.0 as f64 / self.streamed.1.as_secs_f64()
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.operations_per_second() * self.size as f64
    }
}

pub struct Bench {
    bytes: RemoteKey,
    words: Option<RemoteKey>,
    /// As long as the part of the region that is used.
    local: Memory,
    effort: Effort,
}

/// An operation that is run again and again, from round 0 each time that it has been prepared.
trait Workload {
    /// Leaves the destination such that a round that does nothing shows.
    fn prepare(&mut self, peer: &mut Peer<'_>) -> Result<()>;
    fn run<const WAIT: bool>(&mut self, peer: &mut Peer<'_>, round: u64) -> Result<()>;
    fn check(&self, peer: &mut Peer<'_>, rounds: u64) -> Result<()>;
}

/// Runs an `Op` to its end, or only posts it.
macro_rules! go {
    ($op:expr) => {
        Ok(if WAIT { $op.wait().map(drop) } else { $op.post() }?)
    };
}

impl Bench {
    pub fn new(
        engine: &Engine,
        bytes: RemoteKey,
        words: Option<RemoteKey>,
        window: usize,
        effort: Effort,
    ) -> Result<Self> {
        Ok(Self { bytes, words, local: engine.allocate(window)?, effort })
    }

    pub fn measure(
        &self,
        peer: &mut Peer<'_>,
        operation: Operation,
        size: usize,
    ) -> Result<Measurement> {
        let (latency, streamed) = if operation.is_atomic() {
            let key = self.words.as_ref().context("there are no atomics")?;
            let addends = (1..=size as u64 / 8).collect();
            self.time(peer, Update { operation, key, addends })
        } else {
            let data = pattern::bytes(size as u64, self.local.len() / size * size);
            let (key, local, is_put) = (&self.bytes, &self.local, operation == Operation::Put);
            self.time(peer, Transfer { is_put, key, local, data, size, next: 0 })
        }?;
        Ok(Measurement { operation, size, latency, streamed })
    }

    fn time(
        &self,
        peer: &mut Peer<'_>,
        mut work: impl Workload,
    ) -> Result<(Samples, (u64, Duration))> {
        let Effort { iterations, duration } = self.effort;
        let budget = match iterations {
            Some(most) => Budget { most, time: Duration::MAX },
            None => Budget { most: MOST_SAMPLES, time: duration },
        };
        one_by_one(peer, &mut work, WARM_UP)?;
        let latency = one_by_one(peer, &mut work, budget)?;

        // With no clock in the loop, the count grows until a run is long enough.
        let mut count = iterations.unwrap_or(latency.count());
        loop {
            let time = stream(peer, &mut work, count)?;
            if iterations.is_some() || time >= duration / 2 {
                return Ok((latency, (count, time)));
            }
            count = (count as f64 * duration.div_duration_f64(time).min(100.0)) as u64;
        }
    }
}

fn one_by_one(peer: &mut Peer<'_>, work: &mut impl Workload, budget: Budget) -> Result<Samples> {
    work.prepare(peer)?;
    let samples = Samples::take(budget, |round| work.run::<true>(peer, round))?;
    work.check(peer, samples.count()).map(|()| samples)
}

fn stream(peer: &mut Peer<'_>, work: &mut impl Workload, count: u64) -> Result<Duration> {
    work.prepare(peer)?;
    let start = Instant::now();
    (0..count).try_for_each(|round| work.run::<false>(peer, round))?;
    peer.flush()?;
    let time = start.elapsed();
    work.check(peer, count).map(|()| time)
}

/// Puts or gets that take turns over the window, so that all of them can be checked.
struct Transfer<'a> {
    is_put: bool,
    key: &'a RemoteKey,
    local: &'a Memory,
    data: Vec<u8>,
    size: usize,
    next: usize,
}

impl Workload for Transfer<'_> {
    fn prepare(&mut self, peer: &mut Peer<'_>) -> Result<()> {
        let wrong: Vec<u8> = self.data.iter().map(|byte| !byte).collect();
        let (here, there) = if self.is_put { (&self.data, &wrong) } else { (&wrong, &self.data) };
        self.next = 0;
        self.local.write(0, here)?;
        Ok(peer.put(self.key, 0, &there[..]).wait()?)
    }

    #[inline]
    fn run<const WAIT: bool>(&mut self, peer: &mut Peer<'_>, _: u64) -> Result<()> {
        let (start, end) = (self.next, self.next + self.size);
        self.next = if end == self.data.len() { 0 } else { end };
        match self.is_put {
            true if self.size <= INLINE => go!(peer.put(self.key, start, &self.data[start..end])),
            true => go!(peer.put(self.key, start, self.local.span(start..end)?)),
            false => go!(peer.get(self.key, start, self.local.span(start..end)?)),
        }
    }

    fn check(&self, peer: &mut Peer<'_>, rounds: u64) -> Result<()> {
        let len = (rounds as usize).saturating_mul(self.size).min(self.data.len());
        let mut found = vec![0; len];
        match self.is_put {
            true => peer.get(self.key, 0, &mut found[..]).wait()?,
            false => self.local.read(0, &mut found)?,
        }
        compare(0, &found, &self.data[..len])
    }
}

/// Atomics on the first words, each round of which adds 1 to the first, 2 to the second and so on.
struct Update<'a> {
    operation: Operation,
    key: &'a RemoteKey,
    addends: Vec<u64>,
}

impl Workload for Update<'_> {
    fn prepare(&mut self, peer: &mut Peer<'_>) -> Result<()> {
        Ok(peer.put(self.key, 0, &vec![0u64; self.addends.len()][..]).wait()?)
    }

    #[inline]
    fn run<const WAIT: bool>(&mut self, peer: &mut Peer<'_>, round: u64) -> Result<()> {
        let key = self.key;
        match self.operation {
            Operation::FetchAdd if WAIT => expect(0, peer.fetch_add(key, 0, 1).wait()?, round),
            Operation::FetchAdd => Ok(peer.fetch_add(key, 0, 1).post()?),
            Operation::Cas => go!(peer.compare_swap(key, 0, round, round + 1)),
            _ => go!(peer.accumulate(key, 0, Reduce::Sum, &self.addends)),
        }
    }

    fn check(&self, peer: &mut Peer<'_>, rounds: u64) -> Result<()> {
        let mut found = vec![0u64; self.addends.len()];
        peer.get(self.key, 0, &mut found[..]).wait()?;
        let mut words = found.into_iter().zip(&self.addends).enumerate();
        words.try_for_each(|(index, (found, addend))| expect(8 * index, found, addend * rounds))
    }
}
