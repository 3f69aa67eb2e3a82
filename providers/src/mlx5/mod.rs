//! NVIDIA ConnectX-4 and later.
//!
//! The process owns the rings, and the kernel only pins them and tells the NIC where they are.

mod address;
mod completion_queue;
mod context;
mod doorbell;
mod queues;
mod receive_queue;
mod send_queue;
mod srq;
mod uar_pool;

pub(crate) use completion_queue::{Cq, status};
pub(crate) use context::{VENDOR, open};
pub(crate) use queues::Queues;
pub(crate) use srq::Srq;
