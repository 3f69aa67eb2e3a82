//! Where events wait for the application.

use std::collections::VecDeque;
use std::fmt::Debug;
use std::sync::Arc;

use bellpull_base::os::Notifier;

use super::{Event, Id};

/// A queue of the events of some IDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel(pub(super) usize);

/// Shows a sleeper whether a channel has events.
pub trait Readiness: Debug + Send + Sync {
    /// Called under the device's lock, with true and false in turn. It must not block.
    fn set(&self, is_ready: bool);
}

impl Readiness for Notifier {
    fn set(&self, is_ready: bool) {
        if is_ready { self.notify() } else { _ = self.clear() }
    }
}

/// A connection has a handful of events at most, so the count of IDs bounds the queue.
#[derive(Debug)]
pub(super) struct Queue {
    events: VecDeque<(Id, Event)>,
    readiness: Arc<dyn Readiness>,
}

impl Queue {
    pub fn new(readiness: Arc<dyn Readiness>) -> Self {
        Self { events: VecDeque::new(), readiness }
    }

    pub fn push(&mut self, id: Id, event: Event) {
        self.change(|events| events.push_back((id, event)));
    }

    pub fn peek(&self) -> Option<&(Id, Event)> {
        self.events.front()
    }

    pub fn pop(&mut self) -> Option<(Id, Event)> {
        self.change(VecDeque::pop_front)
    }

    pub fn signal_anew(&self) {
        if !self.events.is_empty() {
            self.readiness.set(false);
            self.readiness.set(true);
        }
    }

    /// Takes out an ID's events. A listener's are its requests, with all that has followed them.
    pub fn extract(&mut self, id: Id) -> VecDeque<(Id, Event)> {
        let mut family = std::collections::BTreeSet::from([id]);
        self.change(|events| {
            let (taken, kept) = std::mem::take(events).into_iter().partition(|(owner, event)| {
                if matches!(event, Event::Request { listener, .. } if *listener == id) {
                    family.insert(*owner);
                }
                family.contains(owner)
            });
            *events = kept;
            taken
        })
    }

    fn change<T>(&mut self, change: impl FnOnce(&mut VecDeque<(Id, Event)>) -> T) -> T {
        let was_empty = self.events.is_empty();
        let result = change(&mut self.events);
        if self.events.is_empty() != was_empty {
            self.readiness.set(was_empty);
        }
        result
    }
}
