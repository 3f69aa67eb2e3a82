//! ConnectX-4 and later: the kernel driver's ABI, and what the NIC reads and writes.

pub(crate) mod abi;
pub(crate) mod cqe;
mod doorbell;
pub mod ifc;
pub(crate) mod wqe;

pub use abi::*;
pub use cqe::*;
pub use doorbell::*;
pub use wqe::*;
