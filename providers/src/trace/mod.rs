//! Logs each WQE, doorbell and CQE, if `BELLPULL_TRACE` asks for it.
//!
//! A traced queue is one more provider, wrapped around the real one when it is created. Doorbells
//! are heard by the observer that models use. So the providers' data paths know nothing of it.

mod capture;
mod output;
mod queues;

use std::cell::RefCell;
use std::sync::Arc;

use bellpull_base::racy;

pub(crate) use capture::claim_capture;
pub(crate) use output::Output;
pub(crate) use queues::{Cq, Queues, Srq};

use crate::decode::{self, Format};
use crate::provider::RingCursor;
use crate::seam::Observer;

/// Describes the entry at the cursor, following the wrap.
///
/// # Safety
///
/// The queue that gave the cursor must be alive.
unsafe fn describe(cursor: &RingCursor) -> String {
    let mut bytes = vec![0; cursor.longest.min(cursor.len)];
    let (before, after) = bytes.split_at_mut(cursor.longest.min(cursor.len - cursor.next));
    // SAFETY: both parts are within the ring.
    unsafe {
        racy::read(cursor.ring.add(cursor.next), before);
        racy::read(cursor.ring, after);
    }
    cursor.format.decode(&bytes).map_or_else(|error| error.to_string(), |it| it.to_string())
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
        Some(Format::Mlx5Cqe | Format::Mlx5Wqe | Format::Mlx5Datagram | Format::Mlx5Receive) => {
            decode::mlx5::doorbell(offset, first, len)
        }
        None => format!("doorbell: {len} bytes at {offset:#x}, starting {first:02x?}"),
    })
}
