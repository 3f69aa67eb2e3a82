//! MSI-X vectors. QEMU keeps their table and masks, and gives us an eventfd for each.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use crate::lock;

/// Clones are the same vectors.
#[derive(Clone, Debug, Default)]
pub(crate) struct Interrupts(Arc<Mutex<HashMap<u32, OwnedFd>>>);

impl Interrupts {
    /// Interrupts the guest, if it has enabled this vector.
    pub(crate) fn raise(&self, vector: u32) {
        if let Some(eventfd) = lock(&self.0).get(&vector) {
            // It fails only if the count is full, and then the interrupt is pending anyway.
            let _ = nix::unistd::write(eventfd, &1_u64.to_ne_bytes());
        }
    }

    pub(super) fn set(&self, vector: u32, eventfd: Option<OwnedFd>) {
        match eventfd {
            Some(eventfd) => lock(&self.0).insert(vector, eventfd),
            None => lock(&self.0).remove(&vector),
        };
    }
}
