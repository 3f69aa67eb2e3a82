//! Broadcom Thor and Thor2: the kernel driver's ABI, the firmware's commands, and what the NIC reads
//! and writes.
//!
//! Only layouts are here. The formulas for ring depths are written twice on purpose, in the
//! provider and in the model, so that each checks the other.

pub(crate) mod abi;
pub(crate) mod cqe;
pub(crate) mod doorbell;
pub mod hwrm;
pub mod l2;
pub mod rcfw;
pub(crate) mod wqe;

pub use abi::*;
pub use cqe::*;
pub use doorbell::*;
pub use wqe::*;
