//! The kernel's interface to RDMA devices, which every vendor shares.

pub(crate) mod bounce;
mod channel;
mod context;
mod control;
mod events;
mod ioctl;
pub(crate) mod node;
mod shortage;
pub(crate) mod tables;
mod ucma;
mod watch;

pub(crate) use channel::Channel;
pub(crate) use context::{Context, Vendor};
pub(crate) use ioctl::Call;
pub(crate) use watch::{FailedRequests, Inbox};
