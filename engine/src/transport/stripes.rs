//! Which of a connection's lanes a transfer takes.

use super::LaneIx;

/// Transfers of this many bytes are cut into a stripe for each lane.
pub(super) const STRIPED: usize = 256 << 10;
/// With several NICs, shorter ones of this many bytes take the lanes in turn.
pub(super) const SPREAD: usize = 32 << 10;

/// The devices that a transfer's memory should not be reached by, as a bit for each index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Avoided {
    pub ours: u8,
    pub theirs: u8,
}

impl Avoided {
    #[inline(always)]
    pub fn is_none(self) -> bool {
        self.ours | self.theirs == 0
    }
}

/// A list of lanes. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stripes {
    count: usize,
    /// Four bits for each.
    lanes: u64,
}

impl Stripes {
    pub const PRIMARY: Self = Self { count: 1, lanes: 0 };

    /// Those of `lanes`, which are pairs of this end's device and the peer's, that are not `avoided`. If
    /// all are, that is ignored.
    pub(super) fn among(lanes: impl Iterator<Item = (u8, u8)> + Clone, avoided: Avoided) -> Self {
        let mut all = Self { count: 0, lanes: 0 };
        for (lane, (ours, theirs)) in (0..).zip(lanes.clone()) {
            if (avoided.ours >> ours | avoided.theirs >> theirs) & 1 == 0 {
                all = Self { count: all.count + 1, lanes: all.lanes | lane << (4 * all.count) };
            }
        }
        match all.count {
            0 if avoided.is_none() => Self::PRIMARY,
            0 => Self::among(lanes, Avoided::default()),
            _ => all,
        }
    }

    #[inline(always)]
    pub fn count(self) -> usize {
        self.count
    }

    /// The lane for the `nth` piece of a transfer.
    #[inline(always)]
    pub fn lane(self, nth: usize) -> LaneIx {
        let place = if self.count > 1 { nth % self.count } else { 0 };
        LaneIx((self.lanes >> (4 * place)) as u8 & 0xF)
    }

    /// Only the lane for the `nth` piece.
    pub(super) fn only(self, nth: usize) -> Self {
        Self { count: 1, lanes: self.lane(nth).0.into() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn lists_the_lanes_that_are_not_avoided_or_else_all(
            lanes in prop::collection::vec((0..8u8, 0..8u8), 1..=16),
            (ours, theirs) in (any::<u8>(), prop_oneof![Just(0), any::<u8>()]),
        ) {
            let stripes = Stripes::among(lanes.iter().copied(), Avoided { ours, theirs });
            let is_allowed = |&lane: &usize| ours & 1 << lanes[lane].0 == 0 && theirs & 1 << lanes[lane].1 == 0;
            let mut due = Vec::from_iter((0..lanes.len()).filter(is_allowed));
            if due.is_empty() {
                due.extend(0..lanes.len());
            }
            let twice = (0..2 * stripes.count()).map(|nth| stripes.lane(nth).index());
            prop_assert_eq!(Vec::from_iter(twice), due.repeat(2));
            prop_assert_eq!(stripes.only(5).lane(3), stripes.lane(5));
        }
    }
}
