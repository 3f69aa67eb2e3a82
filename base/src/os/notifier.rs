//! Waking a thread that sleeps on a file descriptor.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Error, ErrorExt, Result};

/// An eventfd that is readable from [`notify`](Self::notify) until [`clear`](Self::clear).
/// Neither call blocks.
#[derive(Debug)]
pub struct Notifier(EventFd);

impl Notifier {
    /// One that is not readable.
    pub fn new() -> Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map(Self)
            .map_err(|cause| Error::os("create an eventfd", cause))
    }

    /// Makes the descriptor readable.
    pub fn notify(&self) {
        // The write fails only if the counter is full, and then it is readable already.
        self.0.write(1).ok();
    }

    /// Makes the descriptor unreadable, and returns whether it was readable.
    pub fn clear(&self) -> bool {
        self.0.read().is_ok()
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use nix::poll::{PollFd, PollFlags, poll};

    use super::*;

    #[test]
    fn one_clear_takes_every_notification_before_it() {
        let notifier = Notifier::new().unwrap();
        let is_readable =
            || poll(&mut [PollFd::new(notifier.as_fd(), PollFlags::POLLIN)], 0_u8) == Ok(1);
        assert!(!is_readable() && !notifier.clear());
        notifier.notify();
        notifier.notify();
        assert!(is_readable() && notifier.clear());
        assert!(!is_readable() && !notifier.clear());
    }
}
