//! Runs an unmodified verbs program on a virtual NIC.
//!
//! ```text
//!   the program                           this process, its supervisor
//!     libibverbs, libmlx5, …
//!     the preloaded library  ── socket ──   a thread for each open node
//!     its memory  ──────── /proc/self/mem   the model: kernel driver and NIC  ── RoCE v2 over UDP
//! ```
//!
//! The model stays outside the program, as a kernel and a NIC do. So no fork, signal or unmapping
//! in the program can harm it, and all the processes of one run share one device.
//!
//! Use it through `bellpull emulate`. Everything here is internal, and may change in any release.

mod channel;
mod connection;
mod kin;
mod program;
mod root;
mod supervisor;
#[path = "../preload/wire.rs"]
mod wire;

use std::fmt::Display;
use std::io;

#[doc(hidden)]
pub use bellpull_models::{Model, ModelOptions};
#[doc(hidden)]
pub use supervisor::{Failure, run, supervise};

/// Says what was being done when an error came.
fn during(what: impl Display) -> impl FnOnce(io::Error) -> io::Error {
    move |error| io::Error::new(error.kind(), format!("cannot {what}: {error}"))
}
