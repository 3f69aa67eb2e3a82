//! Who is using an allocation, as the kernel knows it.
//!
//! Each allocation has a serial number that is never used again, and two bytes of the memfd that
//! stand for it. The creator read-locks one while it *offers* the allocation, and an importer the
//! other while it *holds* it. Each changes its own lock before it looks at the other's, so an
//! allocation is never both opened and reused. The locks end with their process, and nothing in
//! the shared memory itself is believed.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex};

use bellpull_providers::error;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc::{self, F_RDLCK, F_UNLCK, F_WRLCK};

use crate::share::Segment;
use crate::{Error, Result, lock};

/// Serial numbers are below this. Offers lie from 0 and holds from here, so that the kernel merges
/// the locks of neighbouring allocations.
pub(super) const HOLDS: u64 = 1 << 62;

pub(super) struct Claims {
    /// Locks belong to an open file, and all who are passed the pool share one. This is another.
    own: File,
    /// The shared one has no locks, so it sees everybody's.
    segment: Arc<Segment>,
    offered: Mutex<HashSet<u64>>,
    /// How often each allocation is open here.
    held: Mutex<HashMap<u64, usize>>,
}

impl Claims {
    pub fn new(segment: &Arc<Segment>) -> Result<Self> {
        let path = format!("/proc/thread-self/fd/{}", segment.as_fd().as_raw_fd());
        let own = File::open(&path).map_err(|cause| {
            Error::os(format_args!("open {path}"), cause).remedy("a shared pool needs /proc")
        })?;
        Ok(Self { own, segment: segment.clone(), offered: <_>::default(), held: <_>::default() })
    }

    pub fn offer(&self, serial: u64) -> Result<()> {
        let mut offered = lock(&self.offered);
        if !offered.contains(&serial) {
            self.set(serial, F_RDLCK)?;
            offered.insert(serial);
        }
        Ok(())
    }

    /// Ends any offer. Tells whether anybody may have taken it up, or may yet.
    pub fn withdraw(&self, serial: u64) -> bool {
        let mut offered = lock(&self.offered);
        let was_offered = offered.contains(&serial);
        if was_offered && self.set(serial, F_UNLCK).is_ok() {
            offered.remove(&serial);
        }
        was_offered
    }

    /// Whether an allocation that was offered is now out of everybody's reach.
    pub fn is_unclaimed(&self, serial: u64) -> bool {
        !self.withdraw(serial) && self.is_locked(HOLDS + serial).is_ok_and(|held| !held)
    }

    pub fn hold(&self, serial: u64) -> Result<()> {
        let mut held = lock(&self.held);
        self.set(HOLDS + serial, F_RDLCK)?;
        *held.entry(serial).or_default() += 1;
        drop(held);
        let offered = self.is_locked(serial).and_then(|offered| match offered {
            true => Ok(()),
            false => Err(error!(Revoked, "the allocation was freed, or its exporter has gone")),
        });
        offered.inspect_err(|_| self.release(serial))
    }

    pub fn release(&self, serial: u64) {
        let mut held = lock(&self.held);
        match held.get_mut(&serial) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                held.remove(&serial);
                if let Err(error) = self.set(HOLDS + serial, F_UNLCK) {
                    tracing::warn!(%error, "an allocation stays held until its pool is dropped");
                }
            }
        }
    }

    fn set(&self, byte: u64, kind: libc::c_int) -> Result<()> {
        fcntl(&self.own, FcntlArg::F_OFD_SETLK(&one_byte(byte, kind)))
            .map(drop)
            .map_err(|cause| Error::os("lock a byte of the pool's memfd", cause))
    }

    fn is_locked(&self, byte: u64) -> Result<bool> {
        let mut probe = one_byte(byte, F_WRLCK);
        fcntl(&*self.segment, FcntlArg::F_OFD_GETLK(&mut probe))
            .map_err(|cause| Error::os("test a lock on the pool's memfd", cause))?;
        Ok(probe.l_type != F_UNLCK as libc::c_short)
    }
}

fn one_byte(at: u64, kind: libc::c_int) -> libc::flock {
    let (l_type, l_whence) = (kind as libc::c_short, libc::SEEK_SET as libc::c_short);
    libc::flock { l_type, l_whence, l_start: at as i64, l_len: 1, l_pid: 0 }
}
