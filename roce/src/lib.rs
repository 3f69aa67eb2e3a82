//! The RoCE v2 reliable-connection transport, and a driver that runs it over UDP.
//!
//! This crate is internal to Bellpull, and its items may change in any release.
