//! Which other emulations a client of rdma_cm means, when it names its own host.
//!
//! Parallel jobs often use one default port. What tells their servers apart is who started them: a
//! job's client and server have a nearer common ancestor than two jobs have. So each of this
//! process's ancestors stands for a loopback address, which spells its process ID. A server listens
//! at all of those that are free, and a client asks them from the nearest on.

use std::net::Ipv4Addr;
use std::{fs, iter};

/// Each costs a listener one socket.
const MOST_ANCESTORS: usize = 6;
/// Process IDs have at most 22 bits, so these addresses lie in 127.128.0.0/10.
const FIRST: Ipv4Addr = Ipv4Addr::new(127, 128, 0, 0);

/// The addresses of the ancestors, nearest first, and last the one that all programs know.
pub(crate) fn aliases() -> Vec<Ipv4Addr> {
    let ancestors =
        iter::successors(Some(std::os::unix::process::parent_id()), |&id| parent_of(id));
    let ancestors = ancestors.take_while(|&id| id != 0).take(MOST_ANCESTORS);
    let addresses = ancestors.map(|id| Ipv4Addr::from_bits(FIRST.to_bits() | id));
    addresses.chain([Ipv4Addr::LOCALHOST]).collect()
}

fn parent_of(id: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
