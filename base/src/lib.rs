//! What all of Bellpull's crates share. Nothing here knows of queue pairs or devices.
//!
//! This crate is internal to Bellpull, and may change in any release. The `bellpull` crate
//! re-exports [`Error`], [`ErrorKind`] and [`Result`].

pub mod clock;
mod error;
pub mod limits;
pub mod os;
pub mod racy;
pub mod range;
pub mod record;
pub mod simulation;
pub mod text;
mod unwind;

pub use error::{Error, ErrorExt, ErrorKind, Result};
/// For the expansion of [`log!`].
#[doc(hidden)]
pub use tracing;
pub use unwind::contain_panic;
