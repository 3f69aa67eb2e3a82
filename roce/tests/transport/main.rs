//! The transport, on a virtual clock and on loopback sockets.

mod allocation;
mod cm_protocol;
mod cm_simulation;
mod cm_sockets;
mod datagrams;
mod goodput;
mod host;
mod lossy;
mod requester;
mod responder;
mod rig;
mod sockets;
mod wire;
