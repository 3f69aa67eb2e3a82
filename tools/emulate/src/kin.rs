//! Which other emulations a client of rdma_cm means, when it names its own host.
//!
//! Parallel jobs often use one default port. What tells their servers apart is who started them: a
//! job's client and server have a nearer common ancestor than two jobs have. So each of this
//! process's ancestors stands for a loopback address. A server listens at all of those that are
//! free, and a client asks them from the nearest on.
//!
//! That is a guess, which goes wrong when a job's own server is not there. A job that has a name
//! has one address, and meets nobody else.

use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::{fs, iter};

/// Each costs a listener one socket.
const MOST_ANCESTORS: usize = 6;
/// The addresses of each kind. Process IDs have at most 22 bits, so no two ancestors share one.
const RANGE: u32 = 1 << 22;
const FIRST_ANCESTOR: Ipv4Addr = Ipv4Addr::new(127, 128, 0, 0);
const FIRST_JOB: Ipv4Addr = Ipv4Addr::new(127, 192, 0, 0);

/// The address of a named job. Or else those of the ancestors, nearest first, and last the one that
/// all programs know.
pub(crate) fn aliases(job: Option<&str>) -> Vec<Ipv4Addr> {
    // SAFETY: the call takes no argument, and cannot fail.
    let user = unsafe { libc::getuid() };
    let hash = |bytes: &[u8]| crc32fast::hash(&[&user.to_be_bytes(), bytes].concat());
    if let Some(job) = job {
        // The range's last address is loopback's broadcast.
        return vec![Ipv4Addr::from_bits(FIRST_JOB.to_bits() + hash(job.as_bytes()) % (RANGE - 1))];
    }
    // Containers that share a network have the same process IDs, and users share ancestors.
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino());
    let salt = hash(&namespace.to_be_bytes());
    let ancestors =
        iter::successors(Some(std::os::unix::process::parent_id()), |&id| parent_of(id));
    let ancestors = ancestors.take_while(|&id| id != 0).take(MOST_ANCESTORS);
    let address = |id: u32| Ipv4Addr::from_bits(FIRST_ANCESTOR.to_bits() + (id ^ salt) % RANGE);
    ancestors.map(address).chain([Ipv4Addr::LOCALHOST]).collect()
}

fn parent_of(id: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{id}/status")).ok()?;
    status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
}
