//! Timing operations one at a time.

use std::time::{Duration, Instant};

use anyhow::Result;

/// When to stop repeating: after `most` rounds, or once `time` has passed and some have run.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub most: u64,
    pub time: Duration,
}

/// The times that some rounds took, in ascending order. There is at least one.
#[derive(Debug)]
pub struct Samples(Vec<Duration>);

impl Samples {
    /// Times `round`, which is given its number from 0.
    pub fn take(budget: Budget, mut round: impl FnMut(u64) -> Result<()>) -> Result<Self> {
        const FEWEST: u64 = 3;
        let mut times = Vec::new();
        let start = Instant::now();
        for number in 0..budget.most.max(1) {
            let before = Instant::now();
            round(number)?;
            times.push(before.elapsed());
            if number + 1 >= FEWEST && before - start >= budget.time {
                break;
            }
        }
        times.sort_unstable();
        Ok(Self(times))
    }

    pub fn count(&self) -> u64 {
        self.0.len() as u64
    }

    /// The least time within which `per_mille` thousandths of the rounds ended.
    pub fn quantile(&self, per_mille: usize) -> Duration {
        self.0[(self.0.len() * per_mille).div_ceil(1000).saturating_sub(1)]
    }

    pub fn median(&self) -> Duration {
        self.quantile(500)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_nearest_rank() {
        let samples = Samples((1..=200).map(Duration::from_nanos).collect());
        let quantiles = [0, 500, 990, 999, 1000].map(|q| samples.quantile(q).as_nanos());
        assert_eq!(quantiles, [1, 100, 198, 200, 200]);
    }
}
