//! `soft`: RoCE v2 over a UDP socket, inside the process.
//!
//! The queues are rings in ordinary memory. Each file that holds one has both of its ends: the
//! owner's, which takes no lock, and the device's, which [`host`] uses on the transport's behalf.

mod cm;
mod completion_queue;
mod context;
mod doorbell;
mod events;
mod host;
#[cfg(all(test, loom))]
mod interleavings;
mod queues;
mod receive_queue;
mod ring;
mod send_queue;
mod srq;

pub(crate) use completion_queue::Cq;
pub(crate) use context::{NAME, open};
pub(crate) use queues::Queues;
pub(crate) use srq::Srq;
