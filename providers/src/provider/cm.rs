//! What a provider implements for rdma_cm: the kernel's ucma, or `soft`'s own connection manager.

use std::fmt::Debug;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use bellpull_base::clock;
use nix::poll::{PollFd, PollFlags};

use super::AddressVector;
use crate::verbs::{Gid, Mtu, PathSettings};

/// A listener or one end of a connection, as in `struct rdma_cm_id`. It only exchanges messages,
/// and never touches a queue pair. No call but [`sleep`](Self::sleep) blocks.
///
/// Its descriptor is its own, and is readable while it has an event. Errors carry the errno that
/// Linux would give. A forked child may only drop it.
pub(crate) trait CmId: AsFd + Debug + Send + Sync {
    /// Takes a local address. Port 0 stands for any that is free.
    fn bind(&mut self, address: SocketAddr) -> io::Result<()>;
    /// Starts to yield [`CmEvent::Request`]s.
    fn listen(&mut self) -> io::Result<()>;

    /// Starts to look for the path to `peer`, which ends in [`CmEvent::Resolved`].
    fn resolve(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        settings: &PathSettings,
    ) -> io::Result<()>;
    /// What is known so far of the two ends.
    fn route(&self) -> io::Result<Route>;
    /// It is known once the peer's request or reply has come.
    fn path(&self) -> io::Result<AgreedPath>;

    /// Sends a request (REQ).
    fn connect(&mut self, offer: &Offer) -> io::Result<()>;
    /// Sends a reply (REP).
    fn accept(&mut self, offer: &Offer) -> io::Result<()>;
    /// Answers the reply with "ready to use" (RTU).
    fn confirm(&mut self) -> io::Result<()>;
    /// Says that a packet has come, which is as good as the RTU.
    fn notify(&mut self) -> io::Result<()>;
    /// Sends a rejection (REJ).
    fn reject(&mut self, private_data: &[u8]) -> io::Result<()>;
    /// Sends a disconnection request (DREQ), or answers the peer's (DREP).
    fn disconnect(&mut self) -> io::Result<()>;
    /// Rejects or disconnects, as its state requires, and awaits no answer. The descriptor stays
    /// open, and is never readable again. Dropping it does the same.
    fn close(&mut self);

    fn next_event(&mut self) -> io::Result<Option<CmEvent>>;

    /// Sleeps until an event may have come, or for `timeout`.
    fn sleep(&self, timeout: Duration) -> io::Result<()> {
        Ok(clock::sleep_on(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], Some(timeout))?)
    }
}

#[derive(Debug)]
pub(crate) enum CmEvent {
    Resolved(io::Result<()>),
    /// It comes to a listener, with a new id. If that could not be made, it has been rejected.
    Request(io::Result<Box<dyn CmId>>, Offer),
    Reply(Offer),
    /// The end that accepted has got the RTU.
    Established,
    Rejected {
        reason: u16,
        private_data: Vec<u8>,
    },
    /// A message could not be delivered, or was never answered. The text says which.
    Unanswered(String),
    /// The peer has sent a DREQ, or answered ours.
    Disconnected,
    DeviceRemoved,
    /// A bond has failed over, and the id's address is now on another port or device.
    AddressMoved,
}

/// What one end says in a request or a reply, from its own point of view.
#[derive(Clone, Debug, Default)]
pub(crate) struct Offer {
    pub qp_number: u32,
    pub has_srq: bool,
    /// How many reads and atomics it serves at once: the "responder resources".
    pub reads_in: u8,
    /// How many it has in flight: the "initiator depth".
    pub reads_out: u8,
    /// For both ends. A reply has none.
    pub retries: u8,
    /// How often the other end should retry when this one has no receive.
    pub rnr_retries: u8,
    pub private_data: Vec<u8>,
}

/// The part of a [`Path`](super::Path) that the connection manager fixes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AgreedPath {
    pub vector: AddressVector,
    /// The two ends' GIDs, which within an InfiniBand subnet the vector lacks.
    pub local: Gid,
    pub remote: Gid,
    pub mtu: Mtu,
    pub remote_number: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub timeout: u8,
    pub partition_key: u16,
    pub partition_index: u16,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub local: SocketAddr,
    /// It means nothing for a listener.
    pub peer: SocketAddr,
    pub place: Place,
}

/// Which device an id is on. The kernel chooses that among all of the host's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// A listener on the unspecified address.
    EveryDevice,
    OtherDevice,
    /// A port of the device that made the id.
    Port {
        number: u8,
        /// Known once there is a path.
        mtu: Option<Mtu>,
    },
}
