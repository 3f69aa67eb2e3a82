//! `soft`: RoCE v2 over a UDP socket, inside the process.

pub mod keys;
