//! File locks on a pool's memfd. The kernel ends them when their process dies.
//!
//! These are open-file-description (OFD) locks on bytes that stand for claims, and have nothing to
//! do with the memory at those offsets. The kernel keeps all of a file's locks in one list, and
//! each call here walks it.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use bellpull_base::ErrorExt;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};

use crate::share::Segment;
use crate::{Error, Result};

/// Serial numbers are below this. Offers lie from byte 0 and holds from here, so that the kernel
/// merges the locks of neighbouring allocations.
pub(in crate::pool) const HOLDS: u64 = 1 << 62;
/// The bytes of the table's seats lie from here, above the hold of any serial that a pool reaches.
const FIRST_SEAT: u64 = (1 << 63) - (1 << 16);

pub(super) const ALL_OFFERS: Range<u64> = 0..HOLDS;
pub(super) const ALL_HOLDS: Range<u64> = HOLDS..FIRST_SEAT;

pub(super) fn offer(serial: u64) -> Range<u64> {
    serial..serial + 1
}

pub(super) fn hold(serial: u64) -> Range<u64> {
    offer(HOLDS + serial)
}

pub(super) fn seat(seat: usize) -> Range<u64> {
    offer(FIRST_SEAT + seat as u64)
}

/// One process's locks on one pool.
pub(super) struct ByteLocks {
    /// Locks belong to an open file description, and no other process is given this one.
    own: File,
    /// This description has no byte locks, so a test through it sees everybody's, ours too.
    segment: Arc<Segment>,
}

impl ByteLocks {
    pub fn new(segment: Arc<Segment>) -> Result<Self> {
        Ok(Self { own: reopen(&segment)?, segment })
    }

    pub fn lock_shared(&self, bytes: Range<u64>) -> Result<()> {
        self.set(bytes, F_RDLCK).map_err(cannot_lock)
    }

    /// Returns false if another process has a lock on any of the bytes.
    pub fn try_lock_exclusive(&self, bytes: Range<u64>) -> Result<bool> {
        match self.set(bytes, F_WRLCK) {
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            outcome => outcome.map(|()| true).map_err(cannot_lock),
        }
    }

    /// This can fail, since cutting a lock in two takes kernel memory.
    pub fn unlock(&self, bytes: Range<u64>) -> Result<()> {
        self.set(bytes, F_UNLCK).map_err(cannot_lock)
    }

    /// Whether any process has a lock on any of the bytes.
    pub fn is_locked(&self, bytes: Range<u64>) -> Result<bool> {
        let mut probe = describe(bytes, F_WRLCK);
        fcntl(&*self.segment, FcntlArg::F_OFD_GETLK(&mut probe))
            .map_err(|cause| Error::os("test a lock on the pool's memfd", cause))?;
        Ok(probe.l_type != F_UNLCK as libc::c_short)
    }

    /// A new description of the memfd, to pass to importers. It carries a shared `flock`, which
    /// lasts until the last copy of the descriptor is closed, in whichever process.
    pub fn export(&self) -> Result<File> {
        let file = reopen(&self.segment)?;
        file.try_lock_shared().map_err(|cause| Error::os("lock the pool's memfd", cause))?;
        Ok(file)
    }

    /// Whether a descriptor from [`export`](Self::export) may still be open. The kernel lists
    /// `flock`s apart from byte locks, so this is quick however many of those there are.
    pub fn is_exported(&self) -> bool {
        self.own.try_lock().is_err() || self.own.unlock().is_err()
    }

    fn set(&self, bytes: Range<u64>, kind: libc::c_int) -> nix::Result<()> {
        fcntl(&self.own, FcntlArg::F_OFD_SETLK(&describe(bytes, kind))).map(drop)
    }
}

/// Another open file description of the segment's memfd.
pub(super) fn reopen(segment: &Segment) -> Result<File> {
    let path = format!("/proc/thread-self/fd/{}", segment.as_fd().as_raw_fd());
    File::options().read(true).write(true).open(&path).map_err(|cause| {
        let lacks_proc = cause.kind() == std::io::ErrorKind::NotFound;
        let error = Error::os(format_args!("open {path}"), cause);
        if lacks_proc { error.remedy("a shared pool needs /proc") } else { error }
    })
}

fn cannot_lock(cause: Errno) -> Error {
    Error::os("lock a byte of the pool's memfd", cause)
}

/// `bytes` must not be empty, since the kernel takes a length of 0 to mean all the rest.
fn describe(bytes: Range<u64>, kind: libc::c_int) -> libc::flock {
    libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: bytes.start as i64,
        l_len: (bytes.end - bytes.start) as i64,
        l_pid: 0,
    }
}
