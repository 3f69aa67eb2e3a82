//! A device's asynchronous events.

use std::collections::VecDeque;
use std::sync::Mutex;

use bellpull_base::os::{Notifier, lock};

use crate::Result;
use crate::verbs::DeviceEvent;

/// The unread events. An object has at most one of each kind, and they are discarded when it is
/// destroyed, so the queue is bounded even if nobody reads it.
#[derive(Debug)]
pub(super) struct Events {
    queue: Mutex<VecDeque<DeviceEvent>>,
    pub notifier: Notifier,
}

impl Events {
    pub fn new() -> Result<Self> {
        Ok(Self { queue: Mutex::default(), notifier: Notifier::new()? })
    }

    #[cold]
    pub fn push(&self, event: DeviceEvent) {
        let mut queue = lock(&self.queue);
        queue.push_back(event);
        self.notifier.notify();
    }

    pub fn pop(&self) -> Option<DeviceEvent> {
        self.remove(VecDeque::pop_front)
    }

    pub fn discard(&self, unwanted: impl Fn(&DeviceEvent) -> bool) {
        self.remove(|queue| queue.retain(|event| !unwanted(event)));
    }

    fn remove<T>(&self, remove: impl FnOnce(&mut VecDeque<DeviceEvent>) -> T) -> T {
        let mut queue = lock(&self.queue);
        let was_raised = !queue.is_empty();
        let removed = remove(&mut queue);
        if was_raised && queue.is_empty() {
            self.notifier.clear();
        }
        removed
    }
}
