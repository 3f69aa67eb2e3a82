//! Bellpull's C library.
//!
//! `include/bellpull.h` is generated from these modules, and their doc comments are its manual.
//! What it says of pointers is the safety contract of every function here.

#![allow(non_camel_case_types, reason = "types are named as in C")]

mod arguments;
mod engine;
mod handles;
mod memory;
mod operations;
mod peer;
mod reductions;
mod status;
mod version;
