//! Credits for waking a target that sleeps until a word changes.
//!
//! A *wake* is a write with immediate that follows a signal. It uses up a receive, and a target that
//! is not polling posts none. So the origin sends a wake only against a credit, which the target
//! grants by writing its total of credits into the origin's mailbox.

/// The most credits that a peer has at once. With two, it has one while the other is renewed.
pub(super) const CREDITS: u32 = 2;

/// Both directions of one connection. The counts are totals, and never fall.
#[derive(Debug, Default)]
pub(super) struct WakeCredits {
    sent: u64,
    granted: u64,
    received: u64,
    /// The WR of the primary lane that last told the peer its total.
    pub last_grant: u64,
}

impl WakeCredits {
    /// Whether a wake may be sent, given the total that the peer has `granted`.
    #[inline(always)]
    pub fn may_send(&self, granted: u64) -> bool {
        granted > self.sent
    }

    pub fn on_send(&mut self) {
        self.sent += 1;
    }

    /// Counts a wake from the peer. Tells whether the peer had all its credits until now, so that a
    /// grant has just become due.
    pub fn on_receive(&mut self) -> bool {
        let was_full = self.due() == 0;
        self.received += 1;
        was_full
    }

    /// How many credits the peer lacks.
    pub fn due(&self) -> u64 {
        (self.received + u64::from(CREDITS)).saturating_sub(self.granted)
    }

    /// Counts a receive that was posted for one more wake.
    pub fn on_receive_posted(&mut self) {
        self.granted += 1;
    }

    pub fn granted(&self) -> u64 {
        self.granted
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// The origin may read a total that is out of date.
        #[test]
        fn every_wake_finds_a_receive_and_every_used_credit_is_due_again(
            steps in prop::collection::vec(0..4u8, 0..80),
        ) {
            let (mut origin, mut target) = (WakeCredits::default(), WakeCredits::default());
            let (mut mailbox, mut in_flight, mut receives, mut is_listed) = (0, 0, 0, true);
            for step in steps {
                match step {
                    0 if is_listed => {
                        receives += target.due();
                        (0..target.due()).for_each(|_| target.on_receive_posted());
                        is_listed = false;
                    }
                    1 => mailbox = target.granted(),
                    2 if origin.may_send(mailbox) => {
                        origin.on_send();
                        in_flight += 1;
                    }
                    3 if in_flight > 0 => {
                        (in_flight, receives) = (in_flight - 1, receives - 1);
                        let became_due = target.on_receive();
                        prop_assert_eq!(became_due, !is_listed);
                        is_listed = true;
                    }
                    _ => {}
                }
                prop_assert!(in_flight <= receives && receives <= CREDITS.into());
                prop_assert_eq!(is_listed, target.due() > 0);
            }
        }
    }
}
