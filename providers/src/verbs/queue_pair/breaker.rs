//! Failing a queue pair from another thread, which may not know that it has been destroyed.

use std::sync::{Arc, Mutex};

use bellpull_base::os::lock;

use crate::Result;
use crate::provider::Handle;
use crate::verbs::Device;

/// A queue pair's handle, for as long as it names that queue pair.
///
/// The kernel gives a freed handle to the next object that is created. So the queue pair is
/// destroyed through this, under the same lock that [`trip`](Self::trip) takes.
#[derive(Clone)]
pub(in crate::verbs) struct Breaker(Arc<Mutex<Option<(Device, Handle)>>>);

impl Breaker {
    pub fn new(device: &Device, handle: Handle) -> Self {
        Self(Arc::new(Mutex::new(Some((device.clone(), handle)))))
    }

    /// Moves the queue pair to the error state, unless it has been destroyed.
    pub fn trip(&self) -> Result<()> {
        match &*lock(&self.0) {
            Some((device, handle)) => device.control().fail_qp(*handle),
            None => Ok(()),
        }
    }

    /// Destroys the device's object. If that fails, the breaker still works.
    pub fn destroy_qp(&self) -> Result<()> {
        let mut target = lock(&self.0);
        if let Some((device, handle)) = &*target {
            device.control().destroy_qp(*handle)?;
        }
        *target = None;
        Ok(())
    }
}
