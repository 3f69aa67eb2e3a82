//! One-sided remote memory access over pure-Rust RDMA drivers.
