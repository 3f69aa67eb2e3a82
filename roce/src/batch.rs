//! Packets that can leave in one system call.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddrV6};

use crate::{MacHeader, Path};

/// What the outer headers of an outgoing packet must say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our address, and the port asked for or else 0.
    pub source: SocketAddrV6,
    /// The peer's address and port, with our interface as its scope.
    pub destination: SocketAddrV6,
    /// DSCP and ECN bits.
    pub traffic_class: u8,
    /// As in [`Path`].
    pub mac_header: MacHeader,
}

impl From<&Path> for Route {
    fn from(path: &Path) -> Self {
        let port = path.destination_port();
        Self {
            source: SocketAddrV6::new(path.source, path.source_port.unwrap_or(0), 0, 0),
            destination: SocketAddrV6::new(path.destination, port, 0, path.ifindex),
            traffic_class: path.traffic_class,
            mac_header: path.mac_header,
        }
    }
}

/// Packets for one route, back to back, as UDP generic segmentation offload (GSO) wants them: all
/// of one length, except that the last may be shorter. The link fills in their ICRCs.
pub struct GsoBatch {
    route: Route,
    buffer: Box<[u8]>,
    used: usize,
    stride: usize,
    packets: usize,
}

impl GsoBatch {
    /// The most segments that every kernel takes in one send.
    pub const MAX_PACKETS: usize = 64;
    /// The largest UDP payload over IPv4.
    const MAX_BYTES: usize = 65_507;

    /// An empty batch.
    pub fn new() -> Self {
        let nowhere = SocketAddrV6::new(Ipv6Addr::UNSPECIFIED, 0, 0, 0);
        Self {
            route: Route {
                source: nowhere,
                destination: nowhere,
                traffic_class: 0,
                mac_header: MacHeader::default(),
            },
            buffer: vec![0; Self::MAX_BYTES].into(),
            used: 0,
            stride: 0,
            packets: 0,
        }
    }

    /// Where the packets go.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// How many packets there are.
    pub fn len(&self) -> usize {
        self.packets
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.packets == 0
    }

    /// The packets in order.
    pub fn packets(&self) -> impl Iterator<Item = &[u8]> {
        self.buffer[..self.used].chunks(self.stride.max(1))
    }

    /// Removes every packet.
    pub fn clear(&mut self) {
        (self.used, self.packets) = (0, 0);
    }

    /// All the bytes, and the length of each packet but the last.
    pub(crate) fn bytes_mut(&mut self) -> (&mut [u8], usize) {
        (&mut self.buffer[..self.used], self.stride.max(1))
    }

    /// Whether packets for `route` may join the batch. An empty batch takes `route` as its own.
    pub(crate) fn accepts_route(&mut self, route: &Route) -> bool {
        if self.is_empty() {
            self.route = *route;
        }
        self.route == *route
    }

    /// Room for a packet of `len` bytes, if it can join. It does so on [`commit`](Self::commit).
    #[inline]
    pub(crate) fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        let open = self.used == self.packets * self.stride && self.packets < Self::MAX_PACKETS;
        let fits = self.is_empty() || open && len <= self.stride;
        self.buffer.get_mut(self.used..self.used + len).filter(|_| fits)
    }

    #[inline]
    pub(crate) fn commit(&mut self, len: usize) {
        if self.is_empty() {
            self.stride = len;
        }
        self.used += len;
        self.packets += 1;
    }

    /// Keeps the packets that `keep` approves, and closes the gaps.
    pub(crate) fn retain(&mut self, mut keep: impl FnMut(&[u8]) -> bool) {
        let len = self.used;
        self.clear();
        for start in (0..len).step_by(self.stride.max(1)) {
            let packet = start..len.min(start + self.stride);
            if keep(&self.buffer[packet.clone()]) {
                if start != self.used {
                    self.buffer.copy_within(packet.clone(), self.used);
                }
                self.used += packet.len();
                self.packets += 1;
            }
        }
    }
}

impl Default for GsoBatch {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for GsoBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} packets in {} bytes to {}", self.packets, self.used, self.route.destination)
    }
}
