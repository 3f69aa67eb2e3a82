//! Keeps memory alive for outstanding work requests (WRs), with no reference count per WR.
//!
//! A post only borrows a registration or a frozen buffer, so the owner may drop it while the device
//! still uses it. Posting therefore leaves two cheap records: the memory's [`UsedBy`] gains the
//! queue's bit, and the queue's [`QueueProgress`] gets the number of the WR. The drop, which is
//! rare, does the rest. It looks at each queue in `UsedBy`. If one has not yet retired its latest
//! borrowing WR, the memory is parked in the protection domain's [`DeferredFree`] until a later
//! *sweep* finds that WR retired.
//!
//! A post or a poll never sweeps, as that would cost every one of them. A completion queue sweeps
//! in `wait` and `arm`, and so does each registration, each drop and an empty buffer pool.
//!
//! Every post happens before the drop, because the post borrowed the owner. So relaxed stores
//! suffice for both records. Only `retired` is read while it changes.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use bellpull_base::os::Process;

use crate::provider::Queue;
use crate::sync::{AtomicBool, AtomicU64, Mutex, fence, lock};

/// Which queues have ever borrowed a piece of registered memory.
#[derive(Debug)]
pub(super) struct UsedBy {
    /// The protection domain that registered it.
    pub domain: u64,
    /// The [`QueueProgress::bit`] of each such queue. Queues can share a bit, which at worst delays
    /// a release.
    queues: AtomicU64,
}

impl UsedBy {
    pub fn new(domain: u64) -> Self {
        Self { domain, queues: AtomicU64::new(0) }
    }

    #[inline(always)]
    pub fn note(&self, bit: u64) {
        if self.queues.load(Relaxed) & bit == 0 {
            self.queues.fetch_or(bit, Relaxed);
        }
    }
}

/// How far one work queue has come, counted in WRs since its creation.
#[derive(Debug)]
#[repr(align(64))]
pub(super) struct QueueProgress {
    /// The bit that stands for this queue in a [`UsedBy`].
    pub bit: u64,
    /// One past the number of the latest WR that borrows memory.
    borrowed: AtomicU64,
    /// One past the number of the latest WR that has retired.
    retired: AtomicU64,
}

impl QueueProgress {
    #[inline(always)]
    pub fn borrow_until(&self, request: u64) {
        self.borrowed.store(request, Relaxed);
    }

    #[inline(always)]
    pub fn retire_until(&self, request: u64) {
        self.retired.store(request, Release);
    }

    fn has_retired(&self, request: u64) -> bool {
        self.retired.load(Acquire) >= request
    }
}

/// A protection domain's work queues, and the dropped memory that their WRs may still be using.
#[derive(Debug)]
pub(super) struct DeferredFree {
    process: Process,
    queues: Mutex<HashMap<usize, Arc<QueueProgress>>>,
    created: AtomicU64,
    parked: Mutex<Backlogs>,
    /// Whether `parked` holds anything. It is written under that lock, and read without it.
    has_parked: AtomicBool,
}

/// Dropped memory that cannot be freed yet.
#[derive(Debug)]
struct Parked {
    /// Each queue that may still use the memory, and how many WRs that queue must have retired.
    waits: Vec<(Arc<QueueProgress>, u64)>,
    _memory: Box<dyn Any + Send>,
}

/// Parked memory, filed under one of the queues that it waits for and, within that, by WR number.
/// So a sweep looks at each such queue once, however much memory waits behind a stalled one.
#[derive(Debug, Default)]
struct Backlogs(HashMap<usize, Backlog>);

#[derive(Debug)]
struct Backlog {
    progress: Arc<QueueProgress>,
    by_request: BTreeMap<u64, Vec<Parked>>,
}

impl Backlogs {
    /// Files `parked` under the next WR that it waits for. Returns it if all its WRs have retired.
    fn file(&mut self, mut parked: Parked) -> Option<Parked> {
        while let Some((progress, last)) = parked.waits.pop() {
            if !progress.has_retired(last) {
                let backlog = self.0.entry(Arc::as_ptr(&progress).addr());
                let backlog = backlog.or_insert(Backlog { progress, by_request: BTreeMap::new() });
                backlog.by_request.entry(last).or_default().push(parked);
                return None;
            }
        }
        Some(parked)
    }

    /// Removes and returns the memory whose WRs have all retired.
    fn take_unused(&mut self) -> Vec<Parked> {
        let mut due = Vec::new();
        self.0.retain(|_, Backlog { progress, by_request }| {
            while let Some(first) =
                by_request.first_entry().filter(|it| progress.has_retired(*it.key()))
            {
                due.extend(first.remove());
            }
            !by_request.is_empty()
        });
        due.into_iter().filter_map(|parked| self.file(parked)).collect()
    }
}

impl Default for DeferredFree {
    fn default() -> Self {
        let (queues, created, parked, has_parked) = Default::default();
        Self { process: Process::current(), queues, created, parked, has_parked }
    }
}

impl DeferredFree {
    /// Whether this is a forked child's copy. The child may have copied a lock that one of the
    /// parent's threads held, and the device's objects are still the parent's.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub fn add_queue(&self, queue: Queue) -> Arc<QueueProgress> {
        // A receive can stay posted for ever, so it never shares a bit with a send queue.
        let half = if queue == Queue::Send { 0 } else { 32 };
        let bit = 1 << (half + self.created.fetch_add(1, Relaxed) / 2 % 32);
        let progress = Arc::new(QueueProgress { bit, borrowed: 0.into(), retired: 0.into() });
        lock(&self.queues).insert(Arc::as_ptr(&progress).addr(), progress.clone());
        progress
    }

    /// Forgets a queue that has been destroyed, and frees the memory that waited only for that
    /// queue.
    pub fn remove_queue(&self, progress: &Arc<QueueProgress>) {
        progress.retire_until(u64::MAX);
        lock(&self.queues).remove(&Arc::as_ptr(progress).addr());
        // No later sweep may come, so this takes the lock and cannot miss a racing `release`.
        self.drop_unused();
    }

    /// Drops `memory` as soon as no outstanding WR can be using it, which is usually at once.
    pub fn release(&self, used_by: &UsedBy, memory: Box<dyn Any + Send>) {
        if self.is_inherited() {
            return std::mem::forget(memory);
        }
        let users = used_by.queues.load(Relaxed);
        let waits: Vec<_> = lock(&self.queues)
            .values()
            .filter(|progress| progress.bit & users != 0)
            .filter_map(|progress| {
                let last = progress.borrowed.load(Relaxed);
                (!progress.has_retired(last)).then(|| (progress.clone(), last))
            })
            .collect();
        if !waits.is_empty() {
            let mut parked = lock(&self.parked);
            let unused = parked.file(Parked { waits, _memory: memory });
            self.has_parked.store(true, Relaxed);
            drop((parked, unused));
            // Pairs with the fence in `sweep_after_polling`: either the polling thread sees
            // `has_parked`, or the sweep below sees that the WR has retired.
            fence(SeqCst);
        }
        self.sweep();
    }

    /// As [`sweep`](Self::sweep), for a thread that has just retired WRs. The fence keeps it from
    /// missing memory that another thread is parking at this moment.
    #[inline]
    pub fn sweep_after_polling(&self) {
        fence(SeqCst);
        self.sweep();
    }

    /// Drops the parked memory whose WRs have all retired.
    #[inline]
    pub fn sweep(&self) {
        if self.has_parked.load(Relaxed) && !self.is_inherited() {
            self.drop_unused();
        }
    }

    #[cold]
    fn drop_unused(&self) {
        let mut parked = lock(&self.parked);
        let freed = parked.take_unused();
        self.has_parked.store(!parked.0.is_empty(), Relaxed);
        drop(parked);
        // Deregistering is a system call, so it happens here, outside the lock.
        drop(freed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_waits_for_the_queues_that_borrowed_it_and_no_others() {
        let deferred_free = DeferredFree::default();
        let (send, receive) =
            (deferred_free.add_queue(Queue::Send), deferred_free.add_queue(Queue::Receive));
        let (used_by, memory) = (UsedBy::new(1), Arc::new(()));
        used_by.note(send.bit);
        send.borrow_until(3);
        receive.borrow_until(1);

        send.retire_until(2);
        deferred_free.release(&used_by, Box::new(memory.clone()));
        assert_eq!(Arc::strong_count(&memory), 2);

        send.borrow_until(9);
        send.retire_until(3);
        deferred_free.sweep();
        assert_eq!(Arc::strong_count(&memory), 1);

        deferred_free.release(&used_by, Box::new(memory.clone()));
        assert_eq!(Arc::strong_count(&memory), 2);
        deferred_free.remove_queue(&send);
        assert_eq!(Arc::strong_count(&memory), 1);
    }

    #[test]
    fn memory_that_two_queues_borrowed_waits_for_both_in_either_order() {
        for order in [[0, 1], [1, 0]] {
            let (deferred_free, used_by, memory) =
                (DeferredFree::default(), UsedBy::new(1), Arc::new(()));
            let queues = [Queue::Send, Queue::Receive].map(|queue| deferred_free.add_queue(queue));
            for progress in &queues {
                used_by.note(progress.bit);
                progress.borrow_until(1);
            }
            deferred_free.release(&used_by, Box::new(memory.clone()));
            for (index, references) in order.into_iter().zip([2, 1]) {
                queues[index].retire_until(1);
                deferred_free.sweep_after_polling();
                assert_eq!(Arc::strong_count(&memory), references);
            }
        }
    }
}

#[cfg(all(test, loom))]
mod interleavings {
    use loom::cell::UnsafeCell;
    use loom::thread;

    use super::*;

    /// Its drop writes the cell, so loom reports a race unless every use happens before the drop.
    struct Memory(Arc<UnsafeCell<bool>>);

    // SAFETY: loom runs one thread at a time, and reports accesses that would race.
    unsafe impl Send for Memory {}

    impl Drop for Memory {
        fn drop(&mut self) {
            // SAFETY: as above.
            self.0.with_mut(|freed| unsafe { *freed = true });
        }
    }

    /// A queue uses the memory and then does `end`, while the memory's owner drops it.
    fn race(end: fn(&DeferredFree, &Arc<QueueProgress>), then: fn(&DeferredFree)) {
        loom::model(move || {
            let (deferred_free, freed) =
                (Arc::new(DeferredFree::default()), Arc::new(UnsafeCell::new(false)));
            let (progress, used_by) = (deferred_free.add_queue(Queue::Send), UsedBy::new(1));
            used_by.note(progress.bit);
            progress.borrow_until(1);
            let owner = thread::spawn({
                let (deferred_free, memory) = (deferred_free.clone(), Memory(freed.clone()));
                move || deferred_free.release(&used_by, Box::new(memory))
            });
            // SAFETY: as for `Memory`.
            let is_freed = || freed.with(|freed| unsafe { *freed });
            assert!(!is_freed());
            end(&deferred_free, &progress);
            owner.join().unwrap();
            then(&deferred_free);
            assert!(is_freed());
        });
    }

    #[test]
    fn memory_outlives_its_request_and_goes_at_the_next_sweep() {
        race(|_, progress| progress.retire_until(1), DeferredFree::sweep);
    }

    #[test]
    fn memory_goes_with_its_last_queue_and_needs_no_sweep() {
        race(DeferredFree::remove_queue, |_| ());
    }
}
