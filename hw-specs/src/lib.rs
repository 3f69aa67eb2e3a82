//! Byte layouts that Bellpull shares with kernels, NICs and the wire.
//!
//! This crate is internal to Bellpull, and its items may change in any release.

#![no_std]
#![forbid(unsafe_code)]
