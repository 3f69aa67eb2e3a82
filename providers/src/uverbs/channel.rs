//! The descriptors on which the kernel delivers events.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd};

use bellpull_base::ErrorExt;
use bellpull_hw_specs::uverbs::CompEventDesc;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use zerocopy::{FromBytes, IntoBytes};

use crate::{Error, Result};

/// A completion channel or the async event file. Reading it never blocks.
#[derive(Debug)]
pub(crate) struct Channel(File);

impl Channel {
    /// # Safety
    ///
    /// `fd` must be open, and owned by nothing else.
    pub(super) unsafe fn adopt(fd: u32) -> Result<Self> {
        // SAFETY: the caller's promise.
        let file = unsafe { File::from_raw_fd(fd as i32) };
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))
            .map_err(|cause| Error::os("make an event channel non-blocking", cause))?;
        Ok(Self(file))
    }

    /// Takes one record, if there is one. Once the device is removed, the error is EIO.
    pub(super) fn take<T: FromBytes + IntoBytes>(&self) -> io::Result<Option<T>> {
        let mut record = T::new_zeroed();
        match (&self.0).read(record.as_mut_bytes()) {
            Ok(len) if len == size_of::<T>() => Ok(Some(record)),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EIO)),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    /// Takes all completion events, and counts them. Each needed an arming, so they are few.
    pub fn drain(&self) -> Result<u32> {
        let mut count = 0;
        let failed = |cause| Error::os("read completion events", cause);
        while self.take::<CompEventDesc>().map_err(failed)?.is_some() {
            count += 1;
        }
        Ok(count)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
