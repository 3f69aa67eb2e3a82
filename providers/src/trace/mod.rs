//! Logs each WQE, doorbell and CQE, if `BELLPULL_TRACE` asks for it.
//!
//! A traced queue is one more provider, wrapped around the real one when it is created. Doorbells
//! are heard by the observer that models use. So the providers' data paths know nothing of it.

mod capture;
mod output;
mod queues;

use std::cell::RefCell;
use std::sync::Arc;

pub(crate) use capture::claim_capture;
pub(crate) use output::Output;
pub(crate) use queues::{Cq, Queues};

use crate::decode::{self, Format};
use crate::racy;
use crate::seam::Observer;

/// A NIC's ring, and how far the driver has come in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub format: Format,
    pub ring: *const u8,
    /// The ring's size in bytes.
    pub len: usize,
    /// Where the next entry starts, in bytes.
    pub next: usize,
    /// The most bytes that an entry takes.
    pub longest: usize,
}

impl Place {
    /// Describes the entry at `next`, following the wrap.
    ///
    /// # Safety
    ///
    /// The queue that gave this place must be alive.
    unsafe fn describe(&self) -> String {
        let mut bytes = vec![0; self.longest.min(self.len)];
        let (before, after) = bytes.split_at_mut(self.longest.min(self.len - self.next));
        // SAFETY: both parts are within the ring.
        unsafe {
            racy::read(self.ring.add(self.next), before);
            racy::read(self.ring, after);
        }
        self.format.decode(&bytes).map_or_else(|error| error.to_string(), |it| it.to_string())
    }
}

/// A store to a doorbell register, as [`Observer::stored`] is told of it.
struct Store(u64, [u8; 8], usize);

thread_local! {
    /// What the present call has rung. It is logged afterwards: behind its WQE, and not between a
    /// store and its barrier.
    static RUNG: RefCell<Vec<Store>> = const { RefCell::new(Vec::new()) };
}

#[derive(Debug)]
struct Listener(Option<Arc<dyn Observer>>);

impl Observer for Listener {
    fn stored(&self, offset: u64, first: [u8; 8], len: usize) {
        RUNG.try_with(|rung| rung.borrow_mut().push(Store(offset, first, len))).ok();
        if let Some(model) = &self.0 {
            model.stored(offset, first, len);
        }
    }
}

/// A device's own observer, with the trace's before it if there is a trace.
pub(crate) fn observer(model: Option<Arc<dyn Observer>>) -> Option<Arc<dyn Observer>> {
    match Output::get() {
        Ok(Some(_)) => Some(Arc::new(Listener(model))),
        _ => model,
    }
}

/// Describes the doorbells since the last call, for the NIC whose ring has entries of `format`.
fn doorbells(format: Option<Format>) -> impl Iterator<Item = String> {
    let stores = RUNG.try_with(RefCell::take).unwrap_or_default();
    stores.into_iter().map(move |Store(offset, first, len)| match format {
        Some(Format::BnxtCqe | Format::BnxtWqe) => decode::bnxt::doorbell(first),
        _ => decode::mlx5::doorbell(offset, first, len),
    })
}
