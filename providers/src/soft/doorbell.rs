//! The queue pairs that have news for the device, so that idle ones cost it nothing.

use std::sync::atomic::Ordering::AcqRel;

use crate::provider::Handle;
use crate::sync::{ArrayQueue, AtomicBool};

/// Each handle is queued at most once, so the queue cannot overflow. A doorbell that outlives its
/// queue pair rings for the handle's next owner, which does no harm.
#[derive(Debug)]
pub(super) struct Doorbells {
    rung: Box<[AtomicBool]>,
    queue: ArrayQueue<Handle>,
}

impl Doorbells {
    pub fn new(handles: u32) -> Self {
        let rung = (0..handles).map(|_| AtomicBool::new(false)).collect();
        Self { rung, queue: ArrayQueue::new(handles as usize) }
    }

    /// Announces what was published before. Returns false if an earlier ring is still waiting to be
    /// heard, and so speaks for this one.
    #[inline]
    pub fn ring(&self, qp: Handle) -> bool {
        !self.rung[qp as usize].swap(true, AcqRel) && self.queue.push(qp).is_ok()
    }

    /// As the device, takes the next queue pair that has rung.
    #[inline]
    pub fn next(&self) -> Option<Handle> {
        // Finding it empty by `pop` would cost a fence.
        if self.queue.is_empty() {
            return None;
        }
        let qp = self.queue.pop()?;
        // A swap, to acquire what was published before each ring that found the flag set.
        self.rung[qp as usize].swap(false, AcqRel);
        Some(qp)
    }
}
