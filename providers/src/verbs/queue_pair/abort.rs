//! Failing a queue pair from another thread, which may not know that it has been destroyed.

use std::sync::{Arc, Mutex};

use bellpull_base::os::lock;

use crate::Result;
use crate::provider::Handle;
use crate::verbs::Device;

/// Aborts one queue pair from any thread, while its owner goes on posting and polling. Get it from
/// [`QueuePair::abort_handle`](super::QueuePair::abort_handle).
///
/// It may outlive the queue pair, and then does nothing. Clones abort the same queue pair.
#[derive(Clone, Debug)]
pub struct AbortHandle {
    /// The kernel gives a freed handle to the next object that is created. So the queue pair is
    /// destroyed under this lock, and `abort` can never use a handle that names another object.
    target: Arc<Mutex<Option<(Device, Handle)>>>,
}

impl AbortHandle {
    pub(super) fn new(device: &Device, handle: Handle) -> Self {
        Self { target: Arc::new(Mutex::new(Some((device.clone(), handle)))) }
    }

    /// Moves the queue pair to the error state, unless it has been destroyed. The device stops
    /// serving the peer, and the owner polls the outstanding requests as
    /// [`Flushed`](crate::Status::Flushed).
    ///
    /// The exception is a [deferred](super::QueuePair::post_deferred) request, since only the owner
    /// can ring the doorbell. It may stay outstanding until the owner rings, aborts, or polls
    /// another of the queue pair's requests as failed.
    pub fn abort(&self) -> Result<()> {
        match &*lock(&self.target) {
            Some((device, handle)) => device.control().fail_qp(*handle),
            None => Ok(()),
        }
    }

    /// Has `abort` do nothing during `reset`, as if it had come just before. In RESET it would fail.
    ///
    /// The lock is not held meanwhile, since a reset frees memory whose owner may abort as it drops.
    pub(in crate::verbs) fn suspended<T>(&self, reset: impl FnOnce() -> T) -> T {
        let target = lock(&self.target).take();
        let outcome = reset();
        *lock(&self.target) = target;
        outcome
    }

    /// Points every clone at the queue pair that replaces a destroyed one.
    pub(in crate::verbs) fn retarget(&self, device: &Device, handle: Handle) {
        *lock(&self.target) = Some((device.clone(), handle));
    }

    /// Destroys the device's queue pair. If that fails, [`abort`](Self::abort) still works.
    pub(in crate::verbs) fn destroy_qp(&self) -> Result<()> {
        let mut target = lock(&self.target);
        if let Some((device, handle)) = &*target {
            device.control().destroy_qp(*handle)?;
        }
        *target = None;
        Ok(())
    }
}
