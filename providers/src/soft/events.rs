//! Asynchronous events, and the descriptors that announce them and completions.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::os::lock;
use crate::verbs::DeviceEvent;
use crate::{Error, Result};

/// A descriptor that is readable from [`raise`](Self::raise) until [`lower`](Self::lower).
#[derive(Debug)]
pub(super) struct Signal(EventFd);

impl Signal {
    pub fn new() -> Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map(Self)
            .map_err(|cause| Error::os("create an eventfd", cause))
    }

    pub fn raise(&self) {
        // It fails only if the counter is full, and then it is raised already.
        let _ = self.0.write(1);
    }

    pub fn lower(&self) {
        // It fails only if it was not raised.
        let _ = self.0.read();
    }
}

impl AsFd for Signal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An object fails once, and its event goes when it does, so these are bounded even if unread.
#[derive(Debug)]
pub(super) struct Events {
    queue: Mutex<VecDeque<DeviceEvent>>,
    pub signal: Signal,
}

impl Events {
    pub fn new() -> Result<Self> {
        Ok(Self { queue: Mutex::default(), signal: Signal::new()? })
    }

    #[cold]
    pub fn push(&self, event: DeviceEvent) {
        let mut queue = lock(&self.queue);
        queue.push_back(event);
        self.signal.raise();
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
            self.signal.lower();
        }
        removed
    }
}
