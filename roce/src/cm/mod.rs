//! rdma_cm for software devices.
//!
//! ```text
//!   Cm             the calls of rdma_cm: IDs, their ports, and channels of events
//!     Addressing   which UDP sockets stand for a port, and where a request is sent
//!     Manager      the protocol, with no socket and no clock
//!       Connection one connection's state machine
//!       Message    MADs as values
//! ```
//!
//! Linux makes the same cut between `cma.c` and `cm.c`. As there, nothing here touches a queue
//! pair: its owner reads the [`Agreement`], and moves the queue pair through its states.
//!
//! ```text
//!   client                                     server
//!   create_id, resolve                         create_id, bind, listen
//!   connect ──────────────── REQ ────────────► Event::Request, for a new ID
//!                                              agreement: RTR, RTS
//!   Event::Reply ◄────────── REP ───────────── accept
//!   agreement: RTR, RTS
//!   establish ────────────── RTU ────────────► Event::Established
//!   disconnect ───────────── DREQ ───────────► Event::Disconnected
//!   Event::Disconnected ◄─── DREP ──────────── disconnect, or destroy_id
//! ```

mod addressing;
mod agent;
mod calls;
mod channel;
mod connection;
mod error;
mod event;
mod manager;
mod message;
mod retry;
mod screening;
mod search;

pub use bellpull_hw_specs::roce::mad::{reason, sidr_status};

pub use self::addressing::Resolution;
pub(crate) use self::agent::Agent;
pub use self::agent::{Id, IdOptions, Transport};
pub use self::calls::Cm;
pub use self::channel::{Channel, Readiness};
pub use self::error::Error;
pub use self::event::{Agreement, Event, State, Unreachable};
pub use self::manager::{Arrival, Handle, Incoming, Manager, Output, Transmit};
pub use self::message::{
    Body, MAX_ACCEPT_DATA, MAX_REJECT_DATA, MAX_REQUEST_DATA, Message, Proposal, Request, Service,
    Subject, Terms,
};
pub use self::retry::{MAX_SERVICE_TIME, MAX_SILENCE};
pub use self::search::Search;
