//! The kernel's Soft-RoCE.
//!
//! The kernel owns the rings and the process maps them. The doorbell is a system call.

mod completion_queue;
mod context;
mod queues;
mod ring;
mod srq;

pub(crate) use completion_queue::Cq;
pub(crate) use context::{VENDOR, open};
pub(crate) use queues::Queues;
pub(crate) use srq::Srq;
