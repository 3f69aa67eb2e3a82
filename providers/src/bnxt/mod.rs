//! Broadcom Thor (P5) and Thor2 (P7).
//!
//! The process owns the rings, as with mlx5, but this NIC leaves more to its driver: it is told
//! which packets each request takes ([`table`]), it reports many requests with one entry
//! ([`tracker`]), and it flushes nothing.

mod address;
mod completion_queue;
mod context;
mod cursor;
mod doorbell;
mod entry;
mod pacing;
mod queues;
mod receive_queue;
mod send_errors;
mod send_queue;
mod shape;
mod srq;
mod table;
#[cfg(test)]
mod tests;
mod toggle;
mod tracker;

pub(crate) use completion_queue::{Cq, receive_status, send_status};
pub(crate) use context::{VENDOR, open};
pub(crate) use queues::Queues;
pub(crate) use srq::Srq;
