//! Bellpull's fuzz targets. Each is a module with a `run`, which panics if a property fails.
//!
//! An input is a list of decisions, and most of them alter something that the real code has just
//! made. So every input gets past the checksums, and the targets need no corpus to start from.
//!
//! Devices run in a [simulation](support::world): their packets never reach a socket.

pub mod calls;
pub mod commands;
pub mod completions;
pub mod connections;
pub mod messages;
pub mod packets;
pub mod records;
pub mod requests;
pub mod session;
mod support;
pub mod text;

// The models' own tests have the least of a driver for each vendor.
#[path = "../../models/tests/raw/bnxt/rig.rs"]
pub mod bnxt_driver;
#[expect(clippy::new_without_default, reason = "it is public only here")]
#[path = "../../models/tests/raw/queues.rs"]
pub mod mlx5_driver;
#[path = "../../models/tests/raw/node.rs"]
pub mod node;

// These parsers belong to programs, which no crate can import.
#[path = "../../tools/cli/src/address.rs"]
pub mod address;
#[cfg(target_arch = "x86_64")]
#[path = "../../tools/emulate/preload/store/mod.rs"]
pub mod store;
#[path = "../../tools/emulate/preload/wire.rs"]
pub mod wire;
