//! Keeps a worker's atomics through one key in the order of their calls.
//!
//! A queue pair executes its own atomics in order, but the next one may take another way: the CPU,
//! through a mapping, or a second link to the same owner. That one must wait until the key's latest
//! atomic has completed. So the worker remembers, for each key, which WR that is. It never has to
//! forget one when it completes, since the WR's lane can tell whether it is still pending.
//!
//! Most links are their worker's only one to their peer, and need not even do that for keys that the
//! CPU can never use. When a second link opens, it takes the first one's latest atomic to be through any key.
//!
//! One stalled link should not block the caller of another, though. So after a short wait the atomic
//! is written to its queue, and the doorbell is *held* until its turn. That is the last resort, since
//! only a worker that is driven can ring it later.
//!
//! A link has one hold at a time, and rings for all earlier WRs before it starts. So a hold waits
//! only for WRs that are older than it, and no two can wait for each other.

use rustc_hash::FxHashMap;

use crate::PeerId;
use crate::import::KeyId;

/// Keys whose atomics have all completed are forgotten when there are this many.
const REMEMBERED: usize = 1024;

/// An atomic: the WR with this number on the link's primary lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mark {
    pub link: PeerId,
    pub number: u64,
}

/// Tells whether an atomic has yet to complete. An atomic on a failed link counts as completed.
pub(super) trait Pending {
    fn is_pending(&self, atomic: Mark) -> bool;
}

/// A held doorbell: `first` and all WRs behind it wait for `after`, an atomic through `key`.
struct Hold {
    key: KeyId,
    first: Mark,
    after: Mark,
}

#[derive(Default)]
pub(super) struct AtomicOrder {
    /// The latest atomic through each key, by whether the CPU could use that key for atomics too.
    latest: [FxHashMap<KeyId, Mark>; 2],
    /// The size at which to forget keys next.
    sweep_at: usize,
    /// For some owners, an atomic that stands for all whose keys were not recorded.
    unrecorded: Vec<(u64, Mark)>,
    holds: Vec<Hold>,
    /// The atomics that a call has waited for in vain. Later calls through the key need not.
    stalled: Vec<(KeyId, Mark)>,
}

impl AtomicOrder {
    /// Whether an atomic by the CPU, through any key, is sure to overtake none.
    #[inline(always)]
    pub fn leaves_cpu_free(&self) -> bool {
        self.latest[1].is_empty()
    }

    /// The number of the latest atomic through `key`, if that was posted on `link`. The next one on
    /// the same link needs no wait, and only has to update the number.
    #[inline(always)]
    pub fn latest_on(&mut self, key: KeyId, is_mappable: bool, link: PeerId) -> Option<&mut u64> {
        let latest = self.latest[usize::from(is_mappable)].get_mut(&key)?;
        (latest.link == link).then_some(&mut latest.number)
    }

    /// The latest atomic through `key`, unless it has completed.
    pub fn in_flight(&self, key: KeyId, links: &impl Pending) -> Option<Mark> {
        let recorded = self.latest.iter().filter_map(|keys| keys.get(&key).copied());
        let unrecorded = self.unrecorded.iter().filter(|it| it.0 == key.0).map(|it| it.1);
        let pending = recorded.chain(unrecorded).filter(|&atomic| links.is_pending(atomic));
        // On one link the higher number is later. A link that opened since has the later atomics.
        pending.reduce(
            |first, it| if it.link == first.link && it.number > first.number { it } else { first },
        )
    }

    /// The atomic of another link that one through `key` on `link` would have to wait for.
    pub fn blocker(&self, key: KeyId, link: PeerId, links: &impl Pending) -> Option<Mark> {
        self.in_flight(key, links).filter(|atomic| atomic.link != link)
    }

    /// Notes an `atomic` through `key`. With a `blocker`, its link's doorbell is held.
    pub fn record(
        &mut self,
        (key, is_mappable): (KeyId, bool),
        atomic: Mark,
        blocker: Option<Mark>,
        links: &impl Pending,
    ) {
        let count = |order: &Self| order.latest.iter().map(FxHashMap::len).sum::<usize>();
        if count(self) >= self.sweep_at.max(REMEMBERED) {
            self.latest.iter_mut().for_each(|keys| keys.retain(|_, it| links.is_pending(*it)));
            self.sweep_at = 2 * count(self);
        }
        self.latest[usize::from(is_mappable)].insert(key, atomic);
        self.holds.extend(blocker.map(|after| Hold { key, first: atomic, after }));
    }

    /// Notes the `latest` of some atomics through unknown keys of `owner`'s.
    pub fn record_for_all_keys(&mut self, owner: u64, latest: Mark, links: &impl Pending) {
        self.unrecorded.push((owner, latest));
        self.unrecorded.retain(|&(_, atomic)| links.is_pending(atomic));
    }

    /// Forgets the mappable keys whose atomics have completed, which may leave the CPU free again.
    pub fn forget_mapped(&mut self, links: &impl Pending) {
        self.latest[1].retain(|_, atomic| links.is_pending(*atomic));
    }

    pub fn is_stalled(&self, key: KeyId, links: &impl Pending) -> bool {
        self.stalled.iter().any(|&(other, atomic)| other == key && links.is_pending(atomic))
    }

    pub fn note_stalled(&mut self, key: KeyId, atomic: Mark, links: &impl Pending) {
        self.stalled.retain(|&(_, atomic)| links.is_pending(atomic));
        self.stalled.push((key, atomic));
    }

    #[inline(always)]
    pub fn has_holds(&self) -> bool {
        !self.holds.is_empty()
    }

    /// Ends a hold whose turn has come, and gives the link whose doorbell to ring.
    pub fn pop_released(&mut self, links: &impl Pending) -> Option<PeerId> {
        let place = self.holds.iter().position(|hold| !links.is_pending(hold.after))?;
        Some(self.holds.swap_remove(place).first.link)
    }

    /// Forgets the atomics of a link whose WRs will be numbered afresh.
    pub fn on_lanes_replaced(&mut self, link: PeerId) {
        self.on_link_failed(link);
        self.latest.iter_mut().for_each(|keys| keys.retain(|_, atomic| atomic.link != link));
        self.unrecorded.retain(|(_, atomic)| atomic.link != link);
        self.stalled.retain(|(_, atomic)| atomic.link != link);
    }

    /// Takes a failed link out of the line. Whoever waited for its held atomics waits for what they
    /// waited for.
    pub fn on_link_failed(&mut self, link: PeerId) {
        let Some(place) = self.holds.iter().position(|hold| hold.first.link == link) else {
            return;
        };
        let Hold { key, first, after } = self.holds.swap_remove(place);
        let waiting = self.holds.iter_mut().filter(|hold| hold.key == key).map(|it| &mut it.after);
        for atomic in waiting.chain(self.latest.iter_mut().filter_map(|keys| keys.get_mut(&key))) {
            if atomic.link == link && atomic.number >= first.number {
                *atomic = after;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The atomics that have not completed, in the order of their calls.
    #[derive(Default)]
    struct Calls(Vec<Call>);

    struct Call {
        key: KeyId,
        mark: Mark,
        is_rung: bool,
    }

    impl Pending for Calls {
        fn is_pending(&self, atomic: Mark) -> bool {
            self.0.iter().any(|call| call.mark == atomic)
        }
    }

    impl Calls {
        fn of(&mut self, link: PeerId) -> impl Iterator<Item = &mut Call> {
            self.0.iter_mut().filter(move |call| call.mark.link == link)
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000, ..Default::default()
        })]

        #[test]
        fn no_atomic_is_rung_early_and_the_oldest_is_never_held(
            steps in prop::collection::vec((0..8u8, 0..4usize, 0..2u64), 0..60),
        ) {
            let (mut order, mut calls) = (AtomicOrder::default(), Calls::default());
            let mut links = [0, 1, 2, 3].map(|index| PeerId::new(0, index));
            for (number, (step, index, grant)) in (1..).zip(steps) {
                let (link, key, is_mappable) = (links[index], (9, grant), grant == 1);
                let is_held = calls.of(link).any(|call| !call.is_rung);
                match step {
                    0 => {
                        calls.0.retain(|call| call.mark.link != link);
                        order.on_link_failed(link);
                        links[index] = PeerId::new(number as u32, index);
                    }
                    1 | 2 => {
                        let oldest = calls.0.iter().position(|call| call.mark.link == link);
                        if let Some(oldest) = oldest.filter(|&place| calls.0[place].is_rung) {
                            calls.0.remove(oldest);
                        }
                    }
                    _ => {
                        let (mark, blocker) = (Mark { link, number }, order.blocker(key, link, &calls));
                        if is_held && blocker.is_some() {
                            continue;
                        }
                        match order.latest_on(key, is_mappable, link) {
                            Some(latest) => *latest = number,
                            None => order.record((key, is_mappable), mark, blocker, &calls),
                        }
                        calls.0.push(Call { key, mark, is_rung: !is_held && blocker.is_none() });
                    }
                }
                while let Some(link) = order.pop_released(&calls) {
                    calls.of(link).for_each(|call| call.is_rung = true);
                }

                prop_assert!(calls.0.first().is_none_or(|call| call.is_rung));
                for (place, call) in calls.0.iter().enumerate().filter(|(_, call)| call.is_rung) {
                    let is_passed = |it: &Call| it.key == call.key && it.mark.link != call.mark.link;
                    prop_assert!(!calls.0[..place].iter().any(is_passed));
                }
                let uses = |grant| calls.0.iter().any(|call| call.key.1 == grant);
                prop_assert_eq!(order.in_flight(key, &calls).is_some(), uses(grant));
                order.forget_mapped(&calls);
                prop_assert_eq!(order.leaves_cpu_free(), !uses(1));
            }
        }
    }

    #[test]
    fn a_second_link_waits_for_the_atomics_that_the_first_did_not_record() {
        let [first, second, third] = [0, 1, 2].map(|index| PeerId::new(0, index));
        let (key, mark) = ((9, 1), |link, number| Mark { link, number });
        let marks = [mark(first, 5), mark(first, 9), mark(second, 1)];
        let mut calls = Calls(marks.map(|mark| Call { key, mark, is_rung: true }).into());
        let mut order = AtomicOrder::default();
        order.record((key, false), marks[0], None, &calls);
        order.record_for_all_keys(9, marks[1], &calls);

        for (key, blocker) in [(key, Some(marks[1])), ((9, 2), Some(marks[1])), ((8, 1), None)] {
            assert_eq!(order.blocker(key, second, &calls), blocker);
            assert_eq!(order.blocker(key, first, &calls), None);
        }
        order.record((key, false), marks[2], Some(marks[1]), &calls);
        assert_eq!(order.blocker(key, third, &calls), Some(marks[2]));
        calls.0.drain(..2);
        assert_eq!(order.pop_released(&calls), Some(second));
    }

    #[test]
    fn keys_that_come_and_go_take_bounded_memory() {
        let (mut order, mut calls, link) =
            (AtomicOrder::default(), Calls::default(), PeerId::new(0, 0));
        calls.0.push(Call { key: (9, 0), mark: Mark { link, number: 0 }, is_rung: true });
        for number in 0..10 * REMEMBERED as u64 {
            order.record(((9, number), false), Mark { link, number }, None, &calls);
            assert!(order.latest[0].len() <= REMEMBERED);
        }
        assert!(order.in_flight((9, 0), &calls).is_some());
    }
}
