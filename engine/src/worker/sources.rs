//! The sources of a worker's events, and the turns that they take.
//!
//! What the user watches is never queued. Each source holds its own state, which is read when its
//! turn comes, so unread events take no memory and a source that is removed leaves none behind.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Event, Events};
use crate::control::Flag;
use crate::verbs::Region;

/// Something that the user watches.
pub(super) enum Source {
    /// An aligned word within `region`, and the value that it had at the last look.
    Word { region: Region, offset: usize, seen: u64 },
    /// Raised while a listener has a client for the user.
    Listener(Arc<Flag>),
    /// Raised by an [`Interrupter`](super::Interrupter).
    Interrupts(Arc<Flag>),
}

impl Source {
    /// Takes its event, if it has one.
    fn poll(&mut self, id: u64) -> Option<Event> {
        match self {
            Self::Word { region, offset, seen } => {
                let value = region.word(*offset).ok()?.load();
                (value != *seen).then(|| {
                    *seen = value;
                    Event::WordChanged(id)
                })
            }
            Self::Listener(flag) => flag.lower().then_some(Event::Incoming(id)),
            Self::Interrupts(flag) => flag.lower().then_some(Event::Interrupted(id)),
        }
    }
}

enum Turn {
    /// That of the worker's [`Events`]. It lasts for all that were queued when it began.
    Queue,
    /// That of the source with this id. It lasts for one event.
    Source(u64, Source),
}

/// An event whose turn has come.
pub(super) struct Found {
    pub event: Event,
    /// The search for it came to the queue's turn, which happens once in each round.
    pub begins_round: bool,
}

/// What the user watches, in a ring with the worker's queue of events.
pub(super) struct Sources {
    /// The next turn is at the front.
    turns: VecDeque<Turn>,
    /// How many more events the queue may give in its present turn.
    queue_quota: usize,
    /// How many of the sources are words.
    words: usize,
}

impl Default for Sources {
    fn default() -> Self {
        Self { turns: [Turn::Queue].into(), queue_quota: 0, words: 0 }
    }
}

impl Sources {
    pub fn is_empty(&self) -> bool {
        self.turns.len() == 1
    }

    pub fn has_words(&self) -> bool {
        self.words > 0
    }

    pub fn place_of(&self, id: u64) -> Option<usize> {
        self.turns.iter().position(|turn| matches!(turn, Turn::Source(other, _) if *other == id))
    }

    /// Adds a source, whose turn comes last, unless `id` is in use. Tells whether it did.
    pub fn add(&mut self, id: u64, source: Source) -> bool {
        let is_free = self.place_of(id).is_none();
        if is_free {
            self.words += usize::from(matches!(source, Source::Word { .. }));
            self.turns.push_back(Turn::Source(id, source));
        }
        is_free
    }

    /// Tells whether there was a source with this id.
    pub fn remove(&mut self, id: u64) -> bool {
        let removed = self.place_of(id).and_then(|place| self.turns.remove(place));
        self.words -= usize::from(matches!(removed, Some(Turn::Source(_, Source::Word { .. }))));
        removed.is_some()
    }

    /// Takes the next event. It gives `None` only after a look at the queue and at every source.
    pub fn poll(&mut self, queue: &mut Events) -> Option<Found> {
        if self.queue_quota > 0
            && let Some(event) = queue.pop()
        {
            self.queue_quota -= 1;
            return Some(Found { event, begins_round: false });
        }
        self.queue_quota = 0;
        let mut begins_round = false;
        let (place, event) = self.turns.iter_mut().enumerate().find_map(|(place, turn)| {
            let event = match turn {
                Turn::Source(id, source) => source.poll(*id),
                Turn::Queue => {
                    let first = queue.pop();
                    (begins_round, self.queue_quota) = (true, queue.len());
                    first
                }
            };
            Some((place, event?))
        })?;
        self.turns.rotate_left(place + 1);
        Some(Found { event, begins_round })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::worker::Slots;

    const WORDS: u64 = 5;

    #[derive(Clone, Copy, Debug)]
    enum Step {
        Watch(u64),
        Unwatch(u64),
        Change(u64),
        Queue,
        Poll,
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            2 => (0..WORDS).prop_map(Step::Watch),
            1 => (0..WORDS).prop_map(Step::Unwatch),
            6 => (0..WORDS).prop_map(Step::Change),
            2 => Just(Step::Queue),
            5 => Just(Step::Poll),
        ]
    }

    proptest! {
        /// While an event waits, no word is reported twice, and no two rounds begin.
        #[test]
        fn each_event_comes_once_and_within_a_round(
            steps in prop::collection::vec(step(), 0..150),
        ) {
            let (mut sources, mut queue) = (Sources::default(), Events::default());
            let (region, mut slots) = (Region::new(8 * WORDS as usize).unwrap(), Slots::default());
            let word = |id: u64| region.word(8 * id as usize).unwrap();
            let (mut watched, mut queued) = (Vec::new(), VecDeque::new());
            // For each word that has changed and for the queue, who has gone ahead of it since.
            // `None` stands for the queue's turn.
            let mut waiting = BTreeMap::<Option<u64>, Vec<Option<u64>>>::new();
            for (number, step) in (1..).zip(steps) {
                match step {
                    Step::Watch(id) => {
                        let (offset, seen) = (8 * id as usize, word(id).load());
                        let source = Source::Word { region: region.clone(), offset, seen };
                        let is_new = !watched.contains(&id);
                        prop_assert_eq!(sources.add(id, source), is_new);
                        watched.extend(is_new.then_some(id));
                    }
                    Step::Unwatch(id) => {
                        prop_assert_eq!(sources.remove(id), watched.contains(&id));
                        watched.retain(|&other| other != id);
                        waiting.remove(&Some(id));
                    }
                    Step::Change(id) => {
                        word(id).store(number);
                        if watched.contains(&id) {
                            waiting.entry(Some(id)).or_default();
                        }
                    }
                    Step::Queue => {
                        queue.push_ended(number, &mut slots);
                        queued.push_back(Event::Ended(number));
                        waiting.entry(None).or_default();
                    }
                    Step::Poll => {
                        let is_in_turn = sources.queue_quota > 0;
                        let Some(Found { event, begins_round }) = sources.poll(&mut queue) else {
                            prop_assert!(waiting.is_empty(), "{waiting:?} went unreported");
                            continue;
                        };
                        let served = match event {
                            Event::WordChanged(id) => Some(id),
                            _ => {
                                prop_assert_eq!(Some(event), queued.pop_front());
                                prop_assert_eq!(begins_round, !is_in_turn);
                                None
                            }
                        };
                        prop_assert!(waiting.remove(&served).is_some(), "{event:?} had no cause");
                        let turns = [served.map(Some), begins_round.then_some(None)];
                        for turn in turns.into_iter().flatten() {
                            for ahead in waiting.values_mut() {
                                prop_assert!(!ahead.contains(&turn), "{turn:?} went ahead twice");
                                ahead.push(turn);
                            }
                        }
                        if !queued.is_empty() {
                            waiting.entry(None).or_default();
                        }
                    }
                }
                prop_assert_eq!(sources.has_words(), !watched.is_empty());
                prop_assert_eq!(sources.is_empty(), watched.is_empty());
            }
        }
    }

    #[test]
    fn a_queue_that_keeps_filling_gives_up_its_turn() {
        let (mut sources, mut queue) = (Sources::default(), Events::default());
        let (region, mut slots) = (Region::new(8).unwrap(), Slots::default());
        sources.add(9, Source::Word { region, offset: 0, seen: 1 });
        (0..2).for_each(|id| queue.push_ended(id, &mut slots));
        let events = [2, 3, 4, 5].map(|id| {
            let found = sources.poll(&mut queue);
            queue.push_ended(id, &mut slots);
            found.unwrap().event
        });
        assert_eq!(
            events,
            [Event::Ended(0), Event::Ended(1), Event::WordChanged(9), Event::Ended(2)]
        );
    }
}
