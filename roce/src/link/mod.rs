//! What carries packets: UDP sockets and wrappers around them, or a wire of Ethernet frames.

mod capture;
mod faults;
mod frame;
mod gids;
#[allow(unsafe_code)]
mod kernel_socket;
mod leases;
mod socket;
mod udp;
mod wire;

use std::net::Ipv6Addr;
use std::time::Instant;

pub use self::faults::{Faults, Faulty};
pub use self::frame::{Mac, MacHeader};
pub use self::gids::{LocalGid, local_gids};
pub(crate) use self::gids::{is_ipv4, to_gid};
pub(crate) use self::kernel_socket::Undelivered;
pub(crate) use self::leases::{Lease, WatchSet};
pub(crate) use self::socket::Socket;
pub(crate) use self::udp::Udp;
pub use self::wire::Wire;
use crate::GsoBatch;

/// A carrier of packets, which may lose, repeat and reorder them. It never blocks.
pub trait Link {
    /// Sends a batch, and leaves in it what was sent, ICRCs included. Returns false, with the
    /// packets untouched, if the link is too busy and they should be offered again.
    fn send(&mut self, now: Instant, batch: &mut GsoBatch) -> bool;

    /// Hands some of the packets that have arrived intact to `deliver`, each with its source, its
    /// destination and its sender's LID. Returns whether more may be waiting.
    fn receive(
        &mut self,
        now: Instant,
        deliver: impl FnMut(&Ipv6Addr, &Ipv6Addr, u16, &[u8]),
    ) -> bool;

    /// When the link needs [`receive`](Self::receive) to be called although nothing has arrived.
    fn deadline(&self) -> Option<Instant> {
        None
    }
}
