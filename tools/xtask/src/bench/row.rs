//! One comparison, and its verdict.

use std::fmt;

/// The width of the table's first column.
pub const CASE_WIDTH: usize = 52;

pub struct Row {
    pub case: String,
    pub unit: Unit,
    pub ours: f64,
    pub peer: f64,
    /// Whose figure `peer` is.
    pub against: &'static str,
    pub target: Target,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Instructions,
    Nanoseconds,
    Bytes,
}

#[derive(Clone, Copy)]
pub enum Target {
    /// Ours is at most this share of the peer's.
    Share(f64),
    /// Ours is at most this figure, whatever the peer's is.
    AtMost(f64),
    /// Ours exceeds the peer's by at most this much.
    Plus(f64),
    /// The peer's is at least this many times ours.
    Faster(f64),
    /// It is only reported.
    None,
}

impl Target {
    pub fn is_met(self, ours: f64, peer: f64) -> bool {
        match self {
            Self::Share(most) => ours <= most * peer,
            Self::AtMost(most) => ours <= most,
            Self::Plus(most) => ours <= peer + most,
            Self::Faster(least) => peer >= least * ours,
            Self::None => true,
        }
    }
}

impl Row {
    pub fn heading() -> String {
        format!(
            "{:CASE_WIDTH$}{:>10}{:>10}  {:11}{:>8}{:>9}",
            "case", "ours", "peer", "peer is", "ratio", "target"
        )
    }

    pub fn misses(&self) -> bool {
        !self.target.is_met(self.ours, self.peer)
    }

    /// All that the heading names.
    pub fn columns(&self, ratio: &str) -> String {
        let (ours, peer) = (self.show(self.ours), self.show(self.peer));
        let target = match self.target {
            Target::Share(most) | Target::AtMost(most) => format!("≤ {most}"),
            Target::Plus(most) => format!("≤ +{most}"),
            Target::Faster(least) => format!("≥ {least}×"),
            Target::None => String::new(),
        };
        let Self { case, against, .. } = self;
        format!("{case:CASE_WIDTH$}{ours:>10}{peer:>10}  {against:11}{ratio:>8}{target:>9}")
    }

    fn show(&self, figure: f64) -> String {
        match self.unit {
            Unit::Instructions => format!("{figure:.1}"),
            Unit::Bytes => format!("{:.1} KiB", figure / 1024.0),
            Unit::Nanoseconds if figure >= 1e6 => format!("{:.2} ms", figure / 1e6),
            Unit::Nanoseconds if figure >= 1e3 => format!("{:.1} µs", figure / 1e3),
            Unit::Nanoseconds => format!("{figure:.1} ns"),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ratio = match self.target {
            Target::Share(_) | Target::AtMost(_) => format!("{:.2}", self.ours / self.peer),
            Target::Plus(_) => format!("{:+.0}", self.ours - self.peer),
            Target::Faster(_) => format!("{:.2}×", self.peer / self.ours),
            Target::None => String::new(),
        };
        write!(f, "{}{}", self.columns(&ratio), if self.misses() { "  MISSED" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_met_up_to_its_bound_and_never_by_a_non_number() {
        let misses = |ours, target| {
            let (case, unit) = (String::new(), Unit::Instructions);
            Row { case, unit, ours, peer: 100.0, against: "", target }.misses()
        };
        assert!(!misses(33.0, Target::Share(0.33)) && misses(34.0, Target::Share(0.33)));
        assert!(!misses(50.0, Target::Faster(2.0)) && misses(51.0, Target::Faster(2.0)));
        assert!(!misses(300.0, Target::AtMost(300.0)) && misses(301.0, Target::AtMost(300.0)));
        assert!(!misses(160.0, Target::Plus(60.0)) && misses(161.0, Target::Plus(60.0)));
        assert!(misses(f64::NAN, Target::Faster(2.0)));
    }
}
