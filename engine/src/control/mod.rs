//! The control plane: one sleeping thread for each engine, and the TCP connections that it serves.

mod channel;
mod frame;
mod handshake;
mod listener;
mod pulse;
mod reactor;

pub(crate) use channel::{Channel, MAX_MESSAGE, departed};
pub(crate) use frame::Frame;
pub(crate) use handshake::{Nonces, Role, VERSIONS, dial};
pub use listener::{Incoming, Listener};
pub(crate) use reactor::{Bell, ControlThread, Reactor, Watched};
