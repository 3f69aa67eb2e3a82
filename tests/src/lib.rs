//! What the suites share: the choice of devices, and a harness that runs each case on each.
//!
//! A suite is a test target with `harness = false`:
//!
//! ```no_run
//! use bellpull::verbs::{self, DeviceOptions};
//! use bellpull_tests::{Outcome, cases};
//!
//! fn has_a_port(device: &str) -> Outcome {
//!     assert!(verbs::open(&DeviceOptions::named(device))?.capabilities().ports > 0);
//!     Ok(())
//! }
//!
//! fn main() -> std::process::ExitCode {
//!     bellpull_tests::run_on_devices(cases![has_a_port])
//! }
//! ```

mod allocator;
mod devices;
mod dma_buf;
mod harness;
#[cfg(doctest)]
mod memory_rules;
mod scheduling;

use std::time::Duration;

pub use allocator::{Counting, allocations_in};
pub use devices::{devices, in_guest, is_emulated};
pub use dma_buf::dma_buf;
pub use harness::{Case, Outcome, Stop, run, run_on_devices, trial};
pub use scheduling::{Stopwatch, Task};

/// The deadline of a wait that should succeed. It is reached only by a test that fails.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Bytes that depend only on `seed`, and in which a shifted or repeated piece shows.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// As `assert_eq!`, but it prints the first difference and not a megabyte of numbers.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8], what: impl std::fmt::Display) {
    assert_eq!(found.len(), expected.len(), "{what}: the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).take_while(|(a, b)| a == b).count();
        let (len, found, expected) = (found.len(), found[at], expected[at]);
        panic!("{what}: byte {at} of {len} is {found:#04x}, not {expected:#04x}");
    }
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
mod readme {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/shared-receives.md")]
mod shared_receives {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/rdma-cm.md")]
mod rdma_cm {}

#[cfg(doctest)]
#[doc = include_str!("../../docs/datagrams.md")]
mod datagrams {}
