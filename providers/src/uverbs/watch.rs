//! Tells a completion queue of queue pairs that have failed, for a NIC that leaves flushing to its
//! driver. The news comes from the control path, and so from any thread.

use std::collections::{BTreeSet, HashMap};
use std::fmt::Debug;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use bellpull_base::os::lock;

use crate::provider::Handle;
use crate::verbs::{QpId, Status};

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

    /// Makes it look filled until the next `take`, so that the poller leaves its fast path.
    pub fn alert(&self) {
        let _failed = lock(&self.failed);
        self.filled.store(true, Relaxed);
    }

    /// Forgets a queue pair that is gone, since another may get its id.
    pub fn remove(&self, id: QpId) {
        lock(&self.failed).remove(&id);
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

/// Knows which queue pairs have had a send request fail, for a kernel whose events do not say
/// whether it was such a request or a peer's that failed the queue pair.
pub(crate) trait FailedRequests: Debug + Send + Sync {
    /// The status of the queue pair's failed request, if the NIC has reported one.
    fn status(&self, id: QpId) -> Option<Status>;
}

#[derive(Clone, Debug)]
struct Watcher {
    id: QpId,
    inbox: Arc<Inbox>,
    requests: Arc<dyn FailedRequests>,
}

/// The queue pairs that have an inbox.
#[derive(Debug, Default)]
pub(super) struct Watched(Mutex<HashMap<Handle, Watcher>>);

impl Watched {
    pub fn add(
        &self,
        handle: Handle,
        id: QpId,
        inbox: Arc<Inbox>,
        requests: Arc<dyn FailedRequests>,
    ) {
        lock(&self.0).insert(handle, Watcher { id, inbox, requests });
    }

    pub fn remove(&self, handle: Handle) {
        lock(&self.0).remove(&handle);
    }

    /// A command has failed it.
    pub fn aborted(&self, handle: Handle) {
        if let Some(Watcher { id, inbox, .. }) = lock(&self.0).get(&handle) {
            inbox.put(*id);
        }
    }

    /// An event says that it has failed. Returns the status of its own request, if that is why.
    pub fn failed(&self, id: QpId) -> Option<Status> {
        let watcher = lock(&self.0).values().find(|watcher| watcher.id == id)?.clone();
        watcher.inbox.put(id);
        watcher.requests.status(id)
    }
}
