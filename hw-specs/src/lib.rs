//! Byte layouts that Bellpull shares with kernels, NICs and the wire.
//!
//! This crate is internal to Bellpull, and its items may change in any release.

#![no_std]
#![forbid(unsafe_code)]
#![allow(missing_debug_implementations, reason = "zerocopy derives marker types for each field")]

pub mod bnxt;
mod layout;
pub mod mlx5;
pub mod roce;
pub mod rxe;
pub mod ucma;
pub mod uverbs;

pub use layout::{Constant, Layout};

/// Every mirror of a C struct in this crate.
pub fn layouts() -> impl Iterator<Item = &'static Layout> {
    [
        uverbs::ioctl::LAYOUTS,
        uverbs::commands::LAYOUTS,
        uverbs::extended::LAYOUTS,
        uverbs::records::LAYOUTS,
        mlx5::abi::LAYOUTS,
        mlx5::wqe::LAYOUTS,
        mlx5::cqe::LAYOUTS,
        bnxt::abi::LAYOUTS,
        bnxt::wqe::LAYOUTS,
        bnxt::cqe::LAYOUTS,
        bnxt::doorbell::LAYOUTS,
        bnxt::hwrm::LAYOUTS,
        bnxt::l2::LAYOUTS,
        bnxt::rcfw::LAYOUTS,
        rxe::LAYOUTS,
        ucma::LAYOUTS,
    ]
    .into_iter()
    .flatten()
}

/// Every constant in this crate that belongs to a family in C.
pub fn constants() -> impl Iterator<Item = &'static Constant> {
    [
        uverbs::ioctl::CONSTANTS,
        uverbs::values::CONSTANTS,
        mlx5::abi::CONSTANTS,
        mlx5::wqe::CONSTANTS,
        mlx5::cqe::CONSTANTS,
        bnxt::abi::CONSTANTS,
        bnxt::wqe::CONSTANTS,
        bnxt::cqe::CONSTANTS,
        bnxt::doorbell::CONSTANTS,
        bnxt::hwrm::CONSTANTS,
        bnxt::l2::CONSTANTS,
        bnxt::rcfw::CONSTANTS,
        ucma::CONSTANTS,
    ]
    .into_iter()
    .flatten()
}
