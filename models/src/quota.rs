//! Resources that all users of a card share, and that can run out.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use nix::errno::Errno;

use crate::user::{Result, refuse};

/// A number of like resources, such as doorbell pages.
#[derive(Debug)]
pub(crate) struct Quota {
    pub(crate) total: u32,
    free: Arc<AtomicU32>,
}

/// One resource of a [`Quota`]. Dropping it gives the resource back.
#[derive(Debug)]
pub(crate) struct Allocation(Arc<AtomicU32>);

impl Quota {
    pub(crate) fn new(total: u32) -> Self {
        Self { total, free: Arc::new(total.into()) }
    }

    /// `None` if all are in use.
    pub(crate) fn allocate(&self) -> Option<Allocation> {
        let taken = self.free.fetch_update(Relaxed, Relaxed, |free| free.checked_sub(1));
        taken.ok().map(|_| Allocation(self.free.clone()))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// The kinds of object that a card's firmware counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counted {
    Qp,
    Cq,
    Mr,
}

/// A quota for each kind of [`Counted`] object.
#[derive(Debug)]
pub(crate) struct ObjectQuotas {
    pub(crate) qps: Quota,
    pub(crate) cqs: Quota,
    pub(crate) mrs: Quota,
}

impl ObjectQuotas {
    /// The card's own limits for QPs, CQs and MRs, each lowered to `cap` if there is one.
    pub(crate) fn new(limits: [u32; 3], cap: Option<u32>) -> Self {
        let [qps, cqs, mrs] = limits.map(|limit| Quota::new(limit.min(cap.unwrap_or(u32::MAX))));
        Self { qps, cqs, mrs }
    }

    /// Fails with `errno` if all of that kind are in use.
    pub(crate) fn allocate(&self, kind: Counted, errno: Errno) -> Result<Allocation> {
        let (quota, name) = match kind {
            Counted::Qp => (&self.qps, "QPs"),
            Counted::Cq => (&self.cqs, "CQs"),
            Counted::Mr => (&self.mrs, "MRs"),
        };
        let total = quota.total;
        let none_left = || refuse(errno, format_args!("all {total} {name} of the card are in use"));
        quota.allocate().ok_or_else(none_left)
    }
}
