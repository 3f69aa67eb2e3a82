//! The verbs API and the drivers behind it.
//!
//! This crate is internal to Bellpull, and may change in any release. Use what the `bellpull` crate
//! re-exports of it, as `bellpull::verbs`.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod bnxt;
pub mod decode;
mod discovery;
mod dispatch;
mod dump;
mod format;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod hint;
#[doc(hidden)]
pub mod internal;
mod listing;
mod mlx5;
mod mmio;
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

pub use bellpull_base::{Error, ErrorKind, Result};
pub use discovery::DeviceInfo;
#[doc(hidden)]
pub use discovery::{Candidate, list_devices, open_device, open_device_for, open_model};
pub use verbs::*;
