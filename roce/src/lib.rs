//! The RoCE v2 transports, RC and UD, and a driver that runs them over UDP.
//!
//! This crate is internal to Bellpull, and its items may change in any release.
//!
//! ```text
//!   Device      one lock, and the thread that drives when nobody polls
//!     Nic       one step: doorbells, packets out, packets in, timers
//!       Transport ── Host     the protocol, over the device's own rings and memory
//!       cm                    rdma_cm, on QP1
//!       link                  injected faults, then UDP sockets
//! ```
//!
//! A [`WiredNic`] runs the same transport on a [`Wire`] of Ethernet frames, for a virtual machine.
//!
//! A software device implements [`Host`] and hands it to [`Device::open`]. The [`Transport`] has
//! no socket and no clock, so a test can also run it alone, on virtual time.

#![deny(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod batch;
pub mod cm;
mod config;
mod context;
mod counters;
mod datagram;
mod device;
mod host;
pub mod icrc;
pub mod link;
#[allow(unsafe_code)]
mod mr_table;
pub mod packet;
mod qp;
mod requester;
mod responder;
mod sequence;
mod timers;
mod transport;

pub use bellpull_hw_specs::roce::{Psn, RnrTimer};

pub use batch::{GsoBatch, Route};
pub use config::{
    DatagramSettings, Mtu, Path, QpConfig, QpError, QpState, QpStatus, Receiving, Rights, Sending,
};
pub use counters::Counters;
pub use device::{Control, Device, Nic, Options, Progress, WiredNic};
pub use host::{
    Access, Atomic, Denied, Destination, DmaTarget, Event, Host, MAX_INLINE, MAX_SGE, Notice,
    Operation, Origin, Received, RecvCompletion, RecvWqe, Remote, SendCompletion, SendWqe, Sge,
    Start, Status,
};
pub use link::{Faults, LocalGid, Mac, MacHeader, Wire};
pub use mr_table::{Mr, MrTable};
pub use transport::{NumberHasher, Transport};
