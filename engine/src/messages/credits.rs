//! Flow control: a sender never finds the shared receive queue empty.
//!
//! Each peer has a *window*, which is the most messages that it may have sent and the application
//! not taken. The receiver tells it a *limit*, the total that it may send, with every message that goes
//! the other way.
//!
//! A window is the peer's own reserve, and what it has borrowed from the [`Spare`] receives. It grows
//! by one for each message that is taken, for as long as it has borrowed less than is left. Switches
//! share their buffers by that rule: `n` busy peers each settle at an `n + 1`th, and leave the rest for
//! a newcomer.

use super::{MAX_WINDOW, RESERVE};

/// The most that a peer borrows before it has sent anything.
const ADVANCE: u32 = 14;

/// The receives that no peer has a right to.
#[derive(Debug)]
pub(crate) struct Spare {
    free: u32,
    total: u32,
}

impl Spare {
    pub fn new(total: u32) -> Self {
        Self { free: total, total }
    }
}

/// The receiver's account of one peer. The counts are totals.
#[derive(Debug)]
pub(crate) struct Window {
    borrowed: u32,
    arrived: u64,
    taken: u64,
    /// The greatest limit that the peer has been sent.
    announced: u64,
    /// What that was before the latest send that carried only the limit.
    before_update: u64,
}

impl Window {
    /// Its [`limit`](Self::limit) must reach the peer with the connection's record.
    pub fn new(spare: &mut Spare) -> Self {
        // A peer may never use its advance, and so never return it. Half is kept from that fate.
        let borrowed = ADVANCE.min(spare.free.saturating_sub(spare.total / 2) / 16);
        spare.free -= borrowed;
        let announced = u64::from(RESERVE + borrowed);
        Self { borrowed, arrived: 0, taken: 0, announced, before_update: 0 }
    }

    /// Gives back what it has borrowed, once the peer can send no more.
    pub fn close(&mut self, spare: &mut Spare) {
        spare.free += std::mem::take(&mut self.borrowed);
        self.announced = self.announced.min(self.limit());
    }

    #[inline(always)]
    pub fn limit(&self) -> u64 {
        self.taken + u64::from(RESERVE + self.borrowed)
    }

    /// How many messages have arrived, and the limit, for a peer that will get no earlier limit.
    pub fn restate(&mut self) -> (u64, u64) {
        (self.announced, self.before_update) = (self.limit(), 0);
        (self.arrived, self.announced)
    }

    #[inline(always)]
    pub fn taken(&self) -> u64 {
        self.taken
    }

    /// How many messages have arrived, and are not taken.
    #[inline(always)]
    pub fn untaken(&self) -> u64 {
        self.arrived - self.taken
    }

    /// Whether the peer has a credit for one more message.
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.arrived < self.limit()
    }

    #[inline(always)]
    pub fn on_arrival(&mut self) {
        self.arrived += 1;
    }

    /// Counts a message that the application has taken. Unless the peer `needs_receives`, the window
    /// shrinks to the reserve.
    #[inline(always)]
    pub fn on_take(&mut self, spare: &mut Spare, needs_receives: bool) {
        self.taken += 1;
        let share = if needs_receives { spare.free.min(MAX_WINDOW - RESERVE) } else { 0 };
        if self.borrowed < share {
            (self.borrowed, spare.free) = (self.borrowed + 1, spare.free - 1);
        } else if self.borrowed > share + u32::from(needs_receives) {
            (self.borrowed, spare.free) = (self.borrowed - 1, spare.free + 1);
        }
    }

    /// Whether the limit has risen enough to be worth a send of its own.
    ///
    /// That send uses one of the peer's receives, for which there is no credit. So the next one waits
    /// for a message that the peer could not have sent without having seen the last.
    #[inline(always)]
    pub fn needs_update(&self) -> bool {
        2 * (self.limit() - self.announced) >= u64::from(RESERVE + self.borrowed)
            && self.arrived > self.before_update
    }

    /// Notes that the present limit has been sent.
    #[inline(always)]
    pub fn on_announced(&mut self) {
        self.announced = self.limit();
    }

    /// As [`on_announced`](Self::on_announced), for a send that carried nothing else.
    pub fn on_update_sent(&mut self) {
        if self.limit() > self.announced {
            (self.before_update, self.announced) = (self.announced, self.limit());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::prelude::*;

    use super::*;

    /// A sender, and what is on its way to it: each limit, and whether it came alone.
    struct Sender {
        window: Window,
        limit: u64,
        unread: VecDeque<(u64, bool)>,
    }

    impl Sender {
        fn new(spare: &mut Spare) -> Self {
            let window = Window::new(spare);
            Self { limit: window.limit(), window, unread: VecDeque::new() }
        }

        fn send(&mut self) -> bool {
            let may = self.window.arrived < self.limit;
            if may {
                assert!(self.window.has_room());
                self.window.on_arrival();
            }
            may
        }

        fn take(&mut self, spare: &mut Spare) -> bool {
            let may = self.window.untaken() > 0;
            if may {
                self.window.on_take(spare, true);
                if self.window.needs_update() {
                    self.window.on_update_sent();
                    self.unread.push_back((self.window.limit(), true));
                }
            }
            may
        }

        fn read(&mut self) -> bool {
            self.unread.pop_front().map(|(limit, _)| self.limit = limit).is_some()
        }
    }

    proptest! {
        #[test]
        fn no_receive_is_promised_twice_and_no_sender_is_left_stuck(
            total in prop_oneof![0..6u32, 20..600u32],
            steps in prop::collection::vec((0..4usize, 0..4u8, 1..40usize), 0..120),
        ) {
            let mut spare = Spare::new(total);
            let mut senders = [(); 4].map(|()| Sender::new(&mut spare));
            for (index, action, times) in steps {
                let sender = &mut senders[index];
                for _ in 0..times {
                    let limit = sender.window.limit();
                    match action {
                        0 => _ = sender.send(),
                        1 => _ = sender.take(&mut spare),
                        2 => _ = sender.read(),
                        _ => {
                            sender.window.on_announced();
                            // An update that was due, and that a message has overtaken.
                            sender.window.on_update_sent();
                            sender.unread.push_back((limit, false));
                        }
                    }
                    prop_assert!(sender.window.limit() >= limit, "a credit was taken back");
                    prop_assert!(sender.unread.iter().filter(|it| it.1).count() <= 1);
                }
                let promised: u64 = senders.iter().map(|it| it.window.limit() - it.window.taken()).sum();
                prop_assert_eq!(promised, u64::from(4 * RESERVE + total - spare.free));
            }
            for mut sender in senders {
                while sender.take(&mut spare) || sender.read() {}
                prop_assert!(sender.send());
                sender.window.close(&mut spare);
            }
            prop_assert_eq!(spare.free, total);
        }
    }

    #[test]
    fn busy_peers_settle_at_equal_shares_and_leave_one() {
        let mut spare = Spare::new(100);
        let mut senders = vec![Sender::new(&mut spare)];
        for count in [1, 4] {
            senders.resize_with(count, || Sender::new(&mut spare));
            for _ in 0..200 {
                for sender in &mut senders {
                    assert!(sender.send() && sender.take(&mut spare));
                    sender.read();
                }
            }
            let share = 100 / (count as u32 + 1);
            assert!(senders.iter().all(|it| it.window.borrowed.abs_diff(share) <= 1), "{spare:?}");
        }
    }
}
