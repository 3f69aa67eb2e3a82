//! The control plane: one sleeping thread for each engine, and the TCP connections that it serves.

mod channel;
mod handshake;
mod inbox;
mod listener;
#[cfg(all(test, loom))]
pub(crate) mod loom_sync;
mod pulse;
mod reactor;
mod spare;
mod subscriptions;

pub(crate) use channel::{Channel, MAX_MESSAGE, departed};
pub(crate) use handshake::{Nonces, Role, dial};
pub(crate) use inbox::{Inbox, Inboxes, Notice};
pub use listener::{Incoming, Listener};
pub(crate) use reactor::{Bell, ControlThread, Reactor, Watched};
pub(crate) use spare::SpareDescriptor;
pub(crate) use subscriptions::Subscriptions;
