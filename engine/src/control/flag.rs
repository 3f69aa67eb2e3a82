//! Flags that any thread may raise, to give a worker an event.

#[cfg(not(all(test, loom)))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::Inbox;
#[cfg(all(test, loom))]
use super::loom_sync::AtomicBool;

/// One bit of news for a worker. Its owner is that worker, and other threads hold it weakly.
///
/// It is not mail, so only a wait for events pays for it, and it outlasts the worker's other waits.
pub(crate) struct Flag {
    is_raised: AtomicBool,
    inbox: Arc<Inbox>,
}

impl Flag {
    /// A lowered flag for the worker that has `inbox`.
    pub fn new(inbox: &Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self { is_raised: false.into(), inbox: inbox.clone() })
    }

    /// Raises it, and ends the worker's sleep.
    pub fn raise(&self) {
        // If it was up, whoever raised it wakes the worker. A swap, unlike a load, still shows this
        // thread's earlier writes to the worker that lowers it.
        if !self.is_raised.swap(true, Ordering::Release) {
            self.inbox.notifier.notify();
        }
    }

    /// Lowers it, and tells whether it was up. Finding it down costs one plain load.
    pub fn lower(&self) -> bool {
        self.is_raised.load(Ordering::Relaxed) && self.is_raised.swap(false, Ordering::Acquire)
    }
}

/// The flags of all who watch one thing. A watcher leaves by dropping its flag.
#[derive(Default)]
pub(super) struct Watchers(Vec<Weak<Flag>>);

impl Watchers {
    pub fn add(&mut self, flag: &Arc<Flag>) {
        self.0.retain(|other| other.strong_count() > 0);
        self.0.push(Arc::downgrade(flag));
    }

    /// Raises or lowers every flag.
    pub fn set(&self, is_raised: bool) {
        for flag in self.0.iter().filter_map(Weak::upgrade) {
            match is_raised {
                true => flag.raise(),
                false => _ = flag.lower(),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::Inboxes;

    #[test]
    fn only_the_first_raise_makes_a_system_call() {
        let inbox = Inboxes::default().create().unwrap();
        let flag = Flag::new(&inbox);
        for _ in 0..2 {
            flag.raise();
            assert!(inbox.notifier.clear());
            flag.raise();
            assert!(!inbox.notifier.clear());
            assert_eq!([flag.lower(), flag.lower()], [true, false]);
        }
    }

    #[test]
    fn watchers_that_have_left_take_no_room() {
        let inbox = Inboxes::default().create().unwrap();
        let (mut watchers, stays) = (Watchers::default(), Flag::new(&inbox));
        watchers.add(&stays);
        (0..1000).for_each(|_| watchers.add(&Flag::new(&inbox)));
        assert_eq!(watchers.0.len(), 2);
        watchers.set(true);
        assert!(stays.lower());
    }
}
