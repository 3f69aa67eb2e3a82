//! The server's eventfd.

use std::os::fd::{AsFd, BorrowedFd};

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::{Error, Result};

/// A descriptor that one thread makes readable to wake another.
pub(crate) struct Bell(EventFd);

impl Bell {
    pub fn new() -> Result<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)
            .map(Self)
            .map_err(|cause| Error::os("create an eventfd", cause))
    }

    pub fn ring(&self) {
        // This fails only if the count is full, and then it is ringing.
        self.0.write(1).ok();
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
