//! Virtual RDMA NICs that stand beneath Bellpull's drivers.
//!
//! A model plays a vendor's kernel driver and its silicon, so that the real provider runs with no
//! hardware, module or privilege. It is as strict as the kernel and as unhelpful as the
//! specification allows. Its packets are RoCE v2, over a UDP socket.
//!
//! Use it through the `models` feature of the `bellpull` crate. Everything here is internal, and may
//! change in any release.

#![cfg_attr(not(test), warn(clippy::disallowed_methods))]
// The silicon is one, and part of it serves only the firmware of a PCI device.
#![cfg_attr(not(feature = "pci"), allow(dead_code, unused_imports))]

mod bnxt;
mod catalogue;
mod machine;
mod made_up;
mod mlx5;
mod nic;
mod options;
#[cfg(feature = "pci")]
#[doc(hidden)]
pub mod pci;
mod quota;
mod ucma;
mod user;
mod uverbs;

use bellpull_base::os::lock;
#[doc(hidden)]
pub use bellpull_roce::cm::Readiness;
#[doc(hidden)]
pub use catalogue::catalogue;
#[doc(hidden)]
pub use machine::{Machine, boot};
#[doc(hidden)]
pub use options::{Model, ModelOptions};
#[doc(hidden)]
pub use ucma::CmSession;
#[doc(hidden)]
pub use user::Process;
#[doc(hidden)]
pub use uverbs::Session;

/// As [`bellpull_base::log`], but a model finds no fault with a program that has ended.
macro_rules! log {
    ($($event:tt)+) => {
        if !$crate::user::has_just_exited() {
            bellpull_base::log!($($event)+)
        }
    };
}
use log;
