//! A descriptor that the runtime watches.

use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;
use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error};

use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Readiness {
    fd: ManuallyDrop<AsyncFd<OwnedFd>>,
    process: Process,
}

impl Drop for Readiness {
    fn drop(&mut self) {
        // A forked child shares the runtime's epoll instance, and would deregister for its parent.
        if self.process.is_current() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

impl Readiness {
    pub fn new(source: &impl AsFd) -> Result<Self> {
        if ::tokio::runtime::Handle::try_current().is_err() {
            return Err(error!(InvalidInput, "this must be called within a Tokio runtime"));
        }
        let register = || {
            let fd = source.as_fd().try_clone_to_owned()?;
            // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
            std::io::Result::Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
        };
        let fd = register().map_err(|cause| Error::os("register with the runtime", cause))?;
        Ok(Self { fd: ManuallyDrop::new(fd), process: Process::current() })
    }

    pub async fn changed(&self) -> Result<()> {
        let ready = self.fd.readable().await;
        ready
            .map(|mut ready| ready.clear_ready())
            .map_err(|cause| Error::os("wait in the runtime", cause))
    }
}
