//! Comparing times on a host whose speed drifts.
//!
//! Two programs run in turn, so that each *pair* of runs meets much the same speed. Each pair gives a
//! ratio. A row has the median of those, and their quartiles as its *spread*. Of 15 pairs, the spread
//! holds the true median 96 times in 100.

use std::fmt;

use anyhow::Result;

use super::row::{Row, Target, Unit};
use super::runner::Figures;

/// What one program reported in each of its runs.
#[derive(Default)]
pub struct Runs(pub Vec<Figures>);

impl Runs {
    /// A case's figure in each run.
    pub fn get(&self, case: &str) -> Result<Vec<f64>> {
        self.0.iter().map(|run| run.get(case)).collect()
    }

    /// Those of whichever of two programs has the lesser median.
    pub fn best(&self, other: &Self, case: &str) -> Result<Vec<f64>> {
        let (ours, theirs) = (self.get(case)?, other.get(case)?);
        Ok(if median(&ours) <= median(&theirs) { ours } else { theirs })
    }
}

/// The lower quartile, the median and the upper quartile.
fn quartiles(figures: &[f64]) -> [f64; 3] {
    let (mut sorted, len) = (figures.to_vec(), figures.len());
    sorted.sort_by(f64::total_cmp);
    [len / 4, len / 2, len - 1 - len / 4].map(|place| sorted[place])
}

pub fn median(figures: &[f64]) -> f64 {
    quartiles(figures)[1]
}

/// A comparison of paired runs.
pub struct Timed {
    /// It has each side's median.
    pub row: Row,
    /// The quartiles of ours as a share of the peer's.
    shares: [f64; 3],
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Met,
    /// The target lies within the spread.
    Unclear,
    Missed,
}

impl Timed {
    /// From the two sides' nanoseconds in each pair of runs.
    pub fn new(
        case: impl Into<String>,
        (ours, peer): (&[f64], &[f64]),
        against: &'static str,
        target: Target,
    ) -> Self {
        let shares: Vec<_> = ours.iter().zip(peer).map(|(ours, peer)| ours / peer).collect();
        let (case, unit) = (case.into(), Unit::Nanoseconds);
        let row = Row { case, unit, ours: median(ours), peer: median(peer), against, target };
        Self { row, shares: quartiles(&shares) }
    }

    /// The same, if the figures were not times.
    pub fn of(self, unit: Unit) -> Self {
        Self { row: Row { unit, ..self.row }, ..self }
    }

    pub fn heading() -> String {
        format!("{}  spread", Row::heading())
    }

    /// Ours as a share of the peer's.
    pub fn share(&self) -> f64 {
        self.shares[1]
    }

    pub fn verdict(&self) -> Verdict {
        let Row { peer, target, .. } = self.row;
        match self.shares.map(|share| target.is_met(share * peer, peer)) {
            [true, true, true] => Verdict::Met,
            [false, false, false] => Verdict::Missed,
            _ => Verdict::Unclear,
        }
    }
}

impl fmt::Display for Timed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (mut ratios, times) = match self.row.target {
            Target::Faster(_) => (self.shares.map(f64::recip), "×"),
            _ => (self.shares, ""),
        };
        ratios.sort_by(f64::total_cmp);
        let [low, ratio, high] = ratios;
        let verdict = match self.verdict() {
            Verdict::Met => "",
            Verdict::Unclear => "  unclear",
            Verdict::Missed => "  MISSED",
        };
        let columns = self.row.columns(&format!("{ratio:.2}{times}"));
        write!(f, "{columns}  {low:.2}–{high:.2}{verdict}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host's speed changes eightfold from pair to pair, and one pair is far off each way.
    fn drifting(target: Target) -> Timed {
        let peer = [800.0, 100.0, 400.0, 200.0, 100.0];
        Timed::new("", (&[200.0, 50.0, 25.0, 25.0, 900.0], &peer), "", target)
    }

    #[test]
    fn a_target_is_met_or_missed_only_outside_the_spread() {
        assert_eq!(drifting(Target::None).shares, [0.125, 0.25, 0.5]);
        let verdicts = [Verdict::Met, Verdict::Unclear, Verdict::Unclear, Verdict::Missed];
        assert_eq!(
            [0.5, 0.49, 0.125, 0.12].map(|it| drifting(Target::Share(it)).verdict()),
            verdicts
        );
        assert_eq!([2.0, 2.1, 8.0, 8.1].map(|it| drifting(Target::Faster(it)).verdict()), verdicts);
    }

    #[test]
    fn the_spread_is_shown_the_same_way_up_as_the_target() {
        let end =
            |target| drifting(target).to_string().split_whitespace().skip(4).collect::<String>();
        assert_eq!(end(Target::Share(0.1)), "0.25≤0.10.12–0.50MISSED");
        assert_eq!(end(Target::Faster(3.0)), "4.00×≥3×2.00–8.00unclear");
    }

    #[test]
    fn a_case_that_any_run_lacks_is_an_error() {
        let runs = Runs(["put 1\nget 2", "put 3"].map(Figures::medians).into());
        assert_eq!(runs.get("put").unwrap(), [1.0, 3.0]);
        assert!(runs.get("get").is_err());
    }
}
