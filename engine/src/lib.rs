//! One-sided remote memory access over pure-Rust RDMA drivers.

pub mod verbs;

#[doc(hidden)]
pub use bellpull_providers::text;
pub use bellpull_providers::{Error, ErrorKind, Result};
