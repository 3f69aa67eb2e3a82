//! Refusing a client at once when the process has no descriptor with which to accept it.

use std::io::{self, ErrorKind};
use std::sync::Mutex;

use bellpull_base::ErrorExt;
use bellpull_base::os::Notifier;
use nix::libc::{EMFILE, ENFILE};

use crate::{Error, Result, lock};

/// A descriptor that a listener keeps only in order to close it.
///
/// With no descriptor free, `accept` fails and leaves the client in the kernel's backlog, where it
/// would wait out its timeout and learn nothing. Closing this one makes room to accept it and say
/// why.
pub(crate) struct SpareDescriptor(Mutex<Option<Notifier>>);

impl SpareDescriptor {
    pub fn new() -> Result<Self> {
        Ok(Self(Mutex::new(Some(Notifier::new()?))))
    }

    /// The next client from the non-blocking `accept`, or `None` if none waits or it was passed to
    /// `refuse`, which must close it. After an error the client still waits, so pause the listener.
    pub fn accept<C>(
        &self,
        accept: impl Fn() -> io::Result<C>,
        refuse: impl FnOnce(C, &Error),
    ) -> Result<Option<C>> {
        let next = || match accept() {
            Err(cause)
                if matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) =>
            {
                Ok(None)
            }
            client => client.map(Some).map_err(|cause| Error::os("accept a connection", cause)),
        };
        let mut spare = lock(&self.0);
        // The spare is missing if another thread took its descriptor while it was last closed.
        if spare.is_none() {
            *spare = Notifier::new().ok();
        }
        match next() {
            Err(why) if matches!(why.raw_os_error(), Some(EMFILE | ENFILE)) => {
                *spare = None;
                let refused = next().map(|client| client.map(|client| refuse(client, &why)));
                *spare = Notifier::new().ok();
                if refused?.is_some() {
                    crate::log!(WARN, %why, "refused a client");
                }
                Ok(None)
            }
            client => client,
        }
    }
}
