//! One-sided remote memory access over pure-Rust RDMA drivers.
//!
//! A target [allocates](Engine::allocate) memory and [grants](Memory::grant) a key to it. Any
//! peer with the key can then put, get and update that memory, and the target does nothing more.
//!
//! ```
//! use bellpull::{Access, Engine, EngineOptions};
//!
//! // The target. With no NIC, the engine runs on the embedded software device.
//! let target = Engine::open(&EngineOptions::default())?;
//! let memory = target.allocate(4096)?;
//! let grant = memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?;
//! grant.publish("board")?;
//! let server = target.listen("127.0.0.1:0")?.serve()?;
//!
//! // The origin, which is usually another process.
//! let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
//! let id = worker.connect(server.local_addr())?;
//! let mut peer = worker.peer(id)?;
//! let key = peer.look_up("board")?;
//! peer.put(&key, 8, "hello").wait()?;
//! assert_eq!(peer.fetch_add(&key, 0, 5).wait()?, 0);
//! assert_eq!(memory.load(0)?, 5);
//! # Ok::<(), bellpull::Error>(())
//! ```
//!
//! | Type | What it is | Threads |
//! |---|---|---|
//! | [`Engine`] | open devices | shared |
//! | [`Memory`], [`Grant`] | local memory, and a key to some of it | shared |
//! | [`Worker`] | queues, and connections to any number of peers | one at a time |
//! | [`Peer`] | one of a worker's connections, with the operations | its worker's |
//! | [`RemoteKey`] | a peer's key, unpacked | shared |
//! | [`Op`] | an operation, to wait for, post, count or start | |
//! | [`Pool`], [`Allocation`] | memory that processes on one host pass to each other | shared |
//! | [`Team`], [`Symmetric`] | the ranks of a job, and memory that each of them has | one at a time |
//!
//! The layer beneath, for programs that post their own requests, is [`verbs`].
//!
//! # Features
//!
//! - `models`: virtual NICs, such as `mlx5-model`, that run the real drivers on any machine.
//! - `tokio`: the module of that name.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod control;
pub mod decode;
mod engine;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod holders;
mod import;
#[cfg(feature = "_internal")]
#[doc(hidden)]
pub mod internal;
mod listener;
mod location;
mod memory;
mod messages;
mod options;
mod peer;
mod peer_id;
mod pool;
mod scalar;
mod server;
#[cfg(not(feature = "_session"))]
mod session;
#[cfg(feature = "_session")]
#[doc(hidden)]
pub mod session;
mod share;
mod team;
#[cfg(feature = "tokio")]
pub mod tokio;
mod transport;
pub mod verbs;
mod weak_map;
mod wire;
mod worker;

use bellpull_base::log;
use bellpull_base::os::lock;
pub use bellpull_base::{Error, ErrorKind, Result};
pub use engine::Engine;
pub use listener::{Incoming, Listener};
pub use memory::{Accumulation, DmaBufMemory, Grant, Memory, MemoryOptions, RemoteKey, Span, View};
pub use options::{
    EngineOptions, ListenOptions, MessageOptions, Path, PeerOptions, Secret, WorkerOptions,
};
pub use peer::{Data, Destination, Layout, Message, Op, OpKind, Pages, PathReport, Peer, Signal};
pub use peer_id::PeerId;
pub use pool::{Allocation, Pool, PoolOptions};
pub use scalar::{Reduce, Scalar};
pub use server::Server;
pub use team::{Symmetric, Team, TeamOptions};
pub use transport::Statistics;
#[doc(no_inline)]
pub use verbs::{Access, Buffer, BufferPool};
pub use worker::{BufferError, Counter, Event, Interrupter, Outcome, Request, Worker};

/// Text from a peer, made safe for a terminal or a log.
fn escaped(text: &str) -> String {
    let escape =
        |c: char| if "\"'\\".contains(c) { c.to_string() } else { c.escape_debug().to_string() };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_peer_cannot_steer_a_terminal() {
        let text = "it's \"né\"\x1b[2J\r\n\u{202e}";
        assert_eq!(super::escaped(text), r#"it's "né"\u{1b}[2J\r\n\u{202e}"#);
    }
}
