//! Saying what ran out, when the kernel refuses to create an object.
//!
//! The errno alone does not tell. ENOMEM comes from the locked-memory limit and from a full card
//! alike, and bnxt_re answers EIO both when its card is full and when it has been removed.

use std::fmt::Display;
use std::io;
use std::sync::atomic::Ordering::Relaxed;

use bellpull_base::ErrorExt;
use bellpull_base::os::page_size;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::Context;
use crate::pages::proc_field_bytes;
use crate::{Error, ErrorKind};

/// The kinds of object that a device has a limited number of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resources {
    Pds,
    Mrs,
    Cqs,
    Qps,
    Srqs,
    Ahs,
}

impl Context {
    /// The error of a command that was to create one of `resources`, and to pin `pinned` bytes.
    pub(super) fn creation_error(
        &self,
        action: impl Display,
        resources: Resources,
        pinned: usize,
        cause: io::Error,
    ) -> Error {
        let error = Error::os(action, cause);
        let errno = error.raw_os_error().unwrap_or(0);
        // bnxt_re up to Linux 5.15 and RHEL 9.2 turns any failure to pin into EFAULT.
        let remedy = if matches!(errno, libc::ENOMEM | libc::EPERM | libc::EFAULT)
            && let Some(remedy) = locked_memory_remedy(pinned)
        {
            remedy
        } else if errno == libc::ENOMEM && resources == Resources::Pds && self.needs_doorbell_page()
        {
            "the device has no doorbell page left, and each process that uses it needs one: end \
             some of those processes"
                .into()
        } else {
            let other_cause = match errno {
                libc::ENOMEM => "or else the host is out of memory",
                // This is also how the kernel's RDMA controller refuses.
                libc::EAGAIN => "or else this cgroup is at its rdma.max",
                libc::EIO if self.vendor.is_full_with_eio && !self.is_removed() => {
                    "or else its memory could not be mapped for DMA: the kernel's log says which"
                }
                _ => return error,
            };
            let (limit, name) = match resources {
                Resources::Pds => (self.attributes.max_pd, "protection domains"),
                Resources::Mrs => (self.attributes.max_mr, "memory registrations"),
                Resources::Cqs => (self.attributes.max_cq, "completion queues"),
                Resources::Srqs => (self.attributes.max_srq, "shared receive queues"),
                Resources::Ahs => (self.attributes.max_ah, "address handles"),
                Resources::Qps => (self.attributes.max_qp, "queue pairs"),
            };
            format!(
                "the device is full, {other_cause}. It holds at most {limit} {name} for all \
                 processes together: free some, and see who has them with `rdma resource`"
            )
        };
        error.with_kind(ErrorKind::Exhausted).remedy(remedy)
    }

    /// Whether the next protection domain must also bring this context its doorbell page.
    fn needs_doorbell_page(&self) -> bool {
        self.vendor.doorbell_page_comes_with_pd && !self.has_had_pd.load(Relaxed)
    }
}

/// What to do about the locked-memory limit, if that can be why `bytes` could not be pinned.
fn locked_memory_remedy(bytes: usize) -> Option<String> {
    let (limit, _) = getrlimit(Resource::RLIMIT_MEMLOCK).ok()?;
    let held = proc_field_bytes("/proc/self/status", "VmPin:");
    let is_cause = bytes > 0 && limit != RLIM_INFINITY && exceeds(limit as usize, held, bytes);
    is_cause.then(|| {
        format!(
            "it pins {bytes} bytes, the process has pinned {}, and its locked-memory limit is \
             {limit}: raise that with `ulimit -l`, LimitMEMLOCK= in a systemd unit, or --ulimit \
             memlock for a container",
            held.unwrap_or(0)
        )
    })
}

/// Whether `bytes` more can take a process over its `limit`, given what it has pinned if known.
fn exceeds(limit: usize, held: Option<usize>, bytes: usize) -> bool {
    // The kernel counts whole pages at both ends, and one more for a queue's doorbell record.
    let charged = bytes.saturating_add(3 * page_size());
    // A process that is over its limit already has CAP_IPC_LOCK, and is not held to it.
    held.is_none_or(|held| held <= limit && held.saturating_add(charged) > limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_locked_memory_limit_is_blamed_only_when_it_is_in_reach() {
        const MIB: usize = 1 << 20;
        assert!(exceeds(8 * MIB, Some(7 * MIB), MIB) && exceeds(0, Some(0), 1));
        assert!(exceeds(8 * MIB, None, 1) && exceeds(8 * MIB, Some(0), usize::MAX));
        assert!(!exceeds(8 * MIB, Some(6 * MIB), MIB));
        assert!(!exceeds(8 * MIB, Some(100 * MIB), MIB));
    }
}
