//! Tells a completion queue of queue pairs that have failed, for a NIC that leaves flushing to its
//! driver. The news comes from the control path, and so from any thread.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::os::lock;
use crate::provider::Handle;
use crate::verbs::QpId;

/// The failed queue pairs that one completion queue has yet to deal with.
#[derive(Debug, Default)]
pub(crate) struct Inbox {
    /// Written under the lock, and read without it.
    filled: AtomicBool,
    failed: Mutex<BTreeSet<QpId>>,
}

impl Inbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !self.filled.load(Relaxed)
    }

    pub fn put(&self, id: QpId) {
        let mut failed = lock(&self.failed);
        failed.insert(id);
        self.filled.store(true, Relaxed);
    }

    pub fn take(&self) -> Option<QpId> {
        if self.is_empty() {
            return None;
        }
        let mut failed = lock(&self.failed);
        let id = failed.pop_first();
        self.filled.store(!failed.is_empty(), Relaxed);
        id
    }
}

/// The inbox of each queue pair that has one.
#[derive(Debug, Default)]
pub(super) struct Watched(Mutex<HashMap<Handle, (QpId, Arc<Inbox>)>>);

impl Watched {
    pub fn add(&self, handle: Handle, id: QpId, inbox: Arc<Inbox>) {
        lock(&self.0).insert(handle, (id, inbox));
    }

    pub fn remove(&self, handle: Handle) {
        lock(&self.0).remove(&handle);
    }

    /// A command has failed it.
    pub fn aborted(&self, handle: Handle) {
        if let Some((id, inbox)) = lock(&self.0).get(&handle) {
            inbox.put(*id);
        }
    }

    /// An event says that it has failed.
    pub fn failed(&self, id: QpId) {
        if let Some((_, inbox)) = lock(&self.0).values().find(|(known, _)| *known == id) {
            inbox.put(id);
        }
    }
}
