//! What devices and ports say about themselves.

use std::fmt;

/// The kind of thing that does a device's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceKind {
    /// A NIC.
    Hardware,
    /// The kernel's Soft-RoCE.
    Kernel,
    /// A UDP socket in this process.
    Embedded,
    /// A NIC's driver over a virtual NIC in this process.
    Model,
}

/// What a device can do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Capabilities {
    /// The number of ports, which are numbered from 1.
    pub ports: u8,
    /// The firmware's version, or empty.
    #[doc(alias = "fw_ver")]
    pub firmware: String,
    /// What its atomics are atomic against.
    pub atomics: Atomicity,
    /// Whether [`PathSettings::udp_source_port`](super::PathSettings::udp_source_port) can be set.
    pub udp_source_port: bool,
    /// Whether an incoming write is in memory before the device acknowledges it. On a NIC it may
    /// still be crossing PCIe, and only a later read proves that it has landed.
    pub places_before_ack: bool,
    /// Whether [`Request::strongly_ordered`](super::Request::strongly_ordered) keeps a write behind
    /// earlier writes, even under adaptive routing.
    pub strong_order: bool,
    /// The most queue pairs.
    #[doc(alias = "max_qp")]
    pub max_queue_pairs: u32,
    /// The deepest send or receive queue. Long requests may lower it for send queues.
    #[doc(alias = "max_qp_wr")]
    pub max_queue_depth: u32,
    /// The deepest shared receive queue, or 0 if the device has none.
    #[doc(alias = "max_srq_wr")]
    pub max_srq_depth: u32,
    /// The deepest completion queue.
    #[doc(alias = "max_cqe")]
    pub max_cq_depth: u32,
    /// The most segments (SGEs) in one request.
    #[doc(alias = "max_sge")]
    pub max_segments: u32,
    /// The most bytes that a request can carry inline.
    pub max_inline: u32,
    /// The most reads and atomics in flight on one queue pair, in each direction.
    #[doc(alias = "max_qp_rd_atom")]
    pub max_read_depth: u8,
}

/// What a device's atomic operations are atomic against.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Atomicity {
    /// The device has no atomics.
    #[default]
    #[doc(alias = "IBV_ATOMIC_NONE")]
    Unsupported,
    /// Only other atomics through the same device. A CPU atomic on the same word can be lost.
    #[doc(alias = "IBV_ATOMIC_HCA")]
    Device,
    /// The CPU's atomics too.
    #[doc(alias = "IBV_ATOMIC_GLOB")]
    Global,
}

/// A port, at the time of asking.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it can carry traffic.
    pub state: PortState,
    /// The kind of network.
    pub link_layer: LinkLayer,
    /// The largest MTU that the link allows now.
    #[doc(alias = "active_mtu")]
    pub mtu: Mtu,
    /// The most bytes in one request.
    #[doc(alias = "max_msg_sz")]
    pub max_message: u32,
    /// The InfiniBand LID. On Ethernet it is 0, unless a software device listens on a UDP port
    /// other than 4791: then it is that port.
    pub lid: u16,
    /// An InfiniBand port that needs a global route even within its subnet.
    pub(crate) needs_global_route: bool,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// No link.
    #[doc(alias = "IBV_PORT_DOWN")]
    Down,
    /// The link is up, and waits for a subnet manager.
    #[doc(alias("IBV_PORT_INIT", "IBV_PORT_ARMED"))]
    Initializing,
    /// Ready for traffic.
    #[doc(alias = "IBV_PORT_ACTIVE")]
    Active,
}

/// The kind of network behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LinkLayer {
    /// RoCE: peers are found by IP address.
    #[doc(alias("IBV_LINK_LAYER_ETHERNET", "RoCE"))]
    Ethernet,
    /// InfiniBand: peers are found by LID.
    #[doc(alias = "IBV_LINK_LAYER_INFINIBAND")]
    InfiniBand,
}

/// The most payload in one packet. Both ends of a connection must use the same.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mtu(u8);

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self(1);
    /// 4096 bytes.
    pub const MAX: Self = Self(5);

    /// The MTU of exactly 256, 512, 1024, 2048 or 4096 bytes.
    pub fn new(bytes: u32) -> Option<Self> {
        Self::within(bytes).filter(|mtu| mtu.bytes() == bytes)
    }

    /// Its size.
    pub const fn bytes(self) -> u32 {
        128 << self.0
    }

    /// The largest that is not above `bytes`.
    pub(crate) fn within(bytes: u32) -> Option<Self> {
        (1..=5).map(Self).rfind(|mtu| mtu.bytes() <= bytes)
    }

    /// From `enum ib_mtu`.
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then_some(Self(code))
    }

    pub(crate) fn code(self) -> u8 {
        self.0
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
    }
}

impl fmt::Debug for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mtu({self})")
    }
}
