//! The verbs API and the drivers behind it.
//!
//! This crate is internal to Bellpull, and may change in any release. Use what the `bellpull` crate
//! re-exports of it, as `bellpull::verbs`.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod bnxt;
pub mod decode;
mod dispatch;
mod dump;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod hint;
mod mlx5;
mod mmio;
#[doc(hidden)]
pub mod os;
mod pages;
mod provider;
mod rxe;
#[doc(hidden)]
pub mod seam;
mod short;
mod soft;
mod sync;
mod trace;
mod uverbs;
mod verbs;

/// For the crates that do not yet import `bellpull_base`.
#[doc(hidden)]
pub mod world {
    pub use bellpull_base::clock::{now, yield_now};
    pub use bellpull_base::os::random;
}

pub use bellpull_base::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use bellpull_base::{error, limits, log, racy, record, text};
#[doc(hidden)]
pub use soft::keys;
pub use verbs::*;
