//! The room in a rail's CQ, as a count of the WRs that may still be posted.

/// Each WR takes a credit, signaled or not, because every WR gets a CQE if its queue pair fails.
///
/// A few unsignaled WRs on each of many lanes can hold them all, and it would take a flush of each lane
/// to get them back. So the last quarter is a reserve, and a WR that takes from it is signaled.
pub(super) struct Credits {
    /// How many more WRs may be posted before the reserve is touched. It is negative within that.
    ample: i32,
    reserve: i32,
    /// How far beyond the reserve a flush, or the one WR of an idle lane, may go. So peers that sit on
    /// all of them slow the others down, but cannot stop them.
    overdraft: i32,
    /// The value of `ample` when nothing is outstanding.
    full: i32,
    /// At this value the CQ needs no poll. For a CQ that always does, no count is equal.
    quiet_at: i32,
}

impl Credits {
    pub fn new(budget: i32, overdraft: i32, is_always_polled: bool) -> Self {
        let (reserve, full) = (budget / 4, budget - budget / 4);
        let quiet_at = if is_always_polled { i32::MIN } else { full };
        Self { ample: full, reserve, overdraft, full, quiet_at }
    }

    /// How many more WRs may be posted with no regard for the reserve.
    #[inline(always)]
    pub fn ample(&self) -> i32 {
        self.ample
    }

    /// How many more WRs may be posted.
    #[inline(always)]
    pub fn left(&self) -> i32 {
        self.ample + self.reserve
    }

    #[inline(always)]
    pub fn take(&mut self, count: i32) {
        self.ample -= count;
    }

    #[inline(always)]
    pub fn give_back(&mut self, count: i32) {
        self.ample += count;
    }

    /// Whether a WR may be posted on a lane that has `outstanding` ones. It leaves a credit for the
    /// flush that the WR may need.
    #[inline(always)]
    pub fn allow_wr(&self, outstanding: u64) -> bool {
        // The first test follows from the second, and spares the usual case an addition.
        self.ample > 0 || self.left() > 0 || outstanding == 0 && self.left() > 1 - self.overdraft
    }

    /// As [`allow_wr`](Self::allow_wr), for `count` WRs that must go together. All but the first may need an
    /// [`advance`](Self::advance).
    pub fn allow_wrs(&self, count: i32, outstanding: u64) -> bool {
        self.left() >= count || outstanding == 0 && self.left() > count - self.overdraft
    }

    /// Moves credits from the overdraft to the budget, so that a busy lane can post `count` more WRs if
    /// there is room for those at all. Returns how many, which must be [repaid](Self::repay).
    pub fn advance(&mut self, count: i32) -> i32 {
        let advance = (count - self.left()).clamp(0, self.overdraft - 1);
        self.repay(-advance);
        advance
    }

    pub fn repay(&mut self, advance: i32) {
        self.ample -= advance;
        self.full -= advance;
        self.quiet_at -= advance;
        self.overdraft += advance;
    }

    #[inline(always)]
    pub fn allow_flush(&self) -> bool {
        self.left() > -self.overdraft
    }

    #[inline(always)]
    pub fn need_poll(&self) -> bool {
        self.ample != self.quiet_at
    }

    /// Takes all of them back, for a new CQ.
    pub fn refill(&mut self) {
        self.ample = self.full;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Takes credits for as long as `allows`, and counts them.
    fn take_while(credits: &mut Credits, allows: impl Fn(&Credits) -> bool) -> i32 {
        let before = credits.left();
        while allows(credits) {
            credits.take(1);
        }
        before - credits.left()
    }

    proptest! {
        #[test]
        fn busy_lanes_get_the_budget_idle_ones_the_overdraft_and_a_flush_the_last(
            budget in 2..100, overdraft in 1..100, outstanding in 1..4096u64,
        ) {
            let mut credits = Credits::new(budget, overdraft, false);
            prop_assert_eq!(take_while(&mut credits, |it| it.allow_wr(outstanding)), budget);
            prop_assert_eq!(take_while(&mut credits, |it| it.allow_wr(0)), overdraft - 1);
            prop_assert_eq!(take_while(&mut credits, Credits::allow_flush), 1);
            credits.refill();
            prop_assert_eq!(take_while(&mut credits, Credits::allow_flush), budget + overdraft);
        }

        #[test]
        fn wrs_that_are_allowed_together_all_fit_and_leave_room_for_a_flush(
            (budget, overdraft, count) in (2..20, 1..20, 1..6),
            (taken, outstanding) in (0..40i32, 0..2u64),
        ) {
            let mut credits = Credits::new(budget, overdraft, false);
            credits.take(taken.min(budget + overdraft));
            let (before, is_allowed) = (credits.left(), credits.allow_wrs(count, outstanding));
            prop_assert!(!is_allowed || credits.allow_wr(outstanding));
            credits.take(is_allowed.into());
            let advance = credits.advance(count - 1);
            let followers = take_while(&mut credits, |it| it.allow_wr(1));
            credits.repay(advance);
            prop_assert!(!is_allowed || followers >= count - 1);
            prop_assert!(credits.left() == before || credits.allow_flush());
            prop_assert_eq!((credits.full + credits.reserve, credits.quiet_at), (budget, credits.full));
        }

        #[test]
        fn a_poll_is_skipped_only_with_nothing_outstanding(
            budget in 2..100, overdraft in 1..100, is_always_polled: bool,
        ) {
            let mut credits = Credits::new(budget, overdraft, is_always_polled);
            prop_assert_eq!(credits.need_poll(), is_always_polled);
            while credits.allow_flush() {
                credits.take(1);
                prop_assert!(credits.need_poll());
            }
            credits.refill();
            prop_assert_eq!(credits.need_poll(), is_always_polled);
        }
    }
}
