//! A queue pair's settings, in the three steps by which verbs supplies them.

use std::net::Ipv6Addr;
use std::{error, fmt, io};

use bellpull_hw_specs::roce::{DEFAULT_PKEY, UDP_PORT};

use crate::{MacHeader, Psn, RnrTimer};

/// What is fixed when a queue pair is created.
#[derive(Clone, Copy, Debug)]
pub struct QpConfig {
    /// The most WQEs that the send queue can hold.
    pub send_depth: u32,
    /// The most WQEs that the receive queue can hold, or `None` if it is shared. A shared queue
    /// is not flushed.
    pub recv_depth: Option<u32>,
}

/// The way to the peer. An IPv4 address is given as its GID, `::ffff:a.b.c.d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Our GID.
    pub source: Ipv6Addr,
    /// The peer's GID. Packets from any other address are dropped.
    pub destination: Ipv6Addr,
    /// The interface of our GID, which a link-local address needs.
    pub ifindex: u32,
    /// The peer's UDP port. 0 is a peer that listens on 4791 and also replies to it.
    pub dlid: u16,
    /// The UDP source port to use if it can be had. By default, the port that we listen on.
    pub source_port: Option<u16>,
    /// DSCP and ECN bits.
    pub traffic_class: u8,
    /// The peer's queue pair number.
    pub dest_qp: u32,
    /// The partition key.
    pub pkey: u16,
    /// The payload of a full packet, on which both ends must agree.
    pub mtu: Mtu,
    /// The header of its frames. A UDP socket leaves that to the kernel.
    pub mac_header: MacHeader,
}

impl Path {
    /// A path in the default partition and traffic class.
    pub fn new(source: Ipv6Addr, destination: Ipv6Addr, dlid: u16, dest_qp: u32, mtu: Mtu) -> Self {
        Self {
            source,
            destination,
            ifindex: 0,
            dlid,
            source_port: None,
            traffic_class: 0,
            dest_qp,
            pkey: DEFAULT_PKEY,
            mtu,
            mac_header: MacHeader::default(),
        }
    }

    /// The same path, for datagrams. A peer that has a LID takes their UDP source port for ours,
    /// so towards such a peer they leave from the port on which we listen.
    pub fn for_datagrams(self) -> Self {
        Self { source_port: self.source_port.filter(|_| self.dlid == 0), ..self }
    }

    pub(crate) fn destination_port(&self) -> u16 {
        if self.dlid == 0 { UDP_PORT } else { self.dlid }
    }
}

/// A path MTU: a power of two from 256 to 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mtu {
    log2: u8,
}

impl Mtu {
    /// 256 bytes.
    pub const MIN: Self = Self { log2: 8 };
    /// 4,096 bytes.
    pub const MAX: Self = Self { log2: 12 };

    /// The MTU of exactly `bytes`.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=5).filter_map(Self::from_code).find(|mtu| mtu.bytes() == bytes)
    }

    /// The MTU that verbs writes as `code`, from 1 to 5.
    pub fn from_code(code: u8) -> Option<Self> {
        (1..=5).contains(&code).then(|| Self { log2: code + 7 })
    }

    /// The largest MTU that a link carries. Like Linux, this leaves 96 bytes for headers.
    pub fn fitting(link_mtu: u32) -> Option<Self> {
        (1..=5).rev().filter_map(Self::from_code).find(|mtu| mtu.bytes() + 96 <= link_mtu)
    }

    /// The code that verbs uses.
    pub fn code(self) -> u8 {
        self.log2 - 7
    }

    /// The size in bytes.
    pub fn bytes(self) -> u32 {
        1 << self.log2
    }

    /// How many PSNs a message of `len` bytes takes. An empty one takes one.
    pub fn packets(self, len: u32) -> u32 {
        (len.saturating_sub(1) >> self.log2) + 1
    }
}

/// What a peer may ask of a queue pair. It needs a key that allows the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rights {
    /// Reads.
    pub read: bool,
    /// Writes.
    pub write: bool,
    /// Atomics.
    pub atomic: bool,
}

impl Rights {
    /// Leaves it to the keys.
    pub const ALL: Self = Self { read: true, write: true, atomic: true };
}

/// The responder's settings, given on the way to RTR.
#[derive(Clone, Copy, Debug, Default)]
pub struct Receiving {
    /// The first PSN that the peer will send (`rq_psn`).
    pub psn: Psn,
    /// How many reads and atomics the peer may have outstanding (`max_dest_rd_atomic`).
    pub read_depth: u8,
    /// How long the peer must wait when no receive is posted (`min_rnr_timer`).
    pub rnr_timer: RnrTimer,
    /// What the peer may do (`qp_access_flags`).
    pub rights: Rights,
}

/// The requester's settings, given on the way to RTS.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sending {
    /// The first PSN to send (`sq_psn`).
    pub psn: Psn,
    /// How many reads and atomics may be outstanding (`max_rd_atomic`). With 0, they fail.
    pub read_depth: u8,
    /// A retry is spent after 4.096 µs × 2^`timeout` without progress; with 0, never.
    pub timeout: u8,
    /// How many retries there are (`retry_cnt`).
    pub retries: u8,
    /// How many RNR NAKs in a row are survived (`rnr_retry`). 7 means any number.
    pub rnr_retries: u8,
}

/// The settings of a datagram queue pair, given on the way to RTR.
#[derive(Clone, Copy, Debug)]
pub struct DatagramSettings {
    /// The key that a datagram must carry in order to be received.
    pub qkey: u32,
    /// The partition key.
    pub pkey: u16,
    /// The longest datagram, in either direction.
    pub mtu: Mtu,
}

/// How far a queue pair has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// RESET or INIT, which the transport need not tell apart.
    Idle,
    /// RTR: it answers requests.
    Receiving,
    /// RTS: it also makes them.
    Sending,
    /// It flushes whatever is posted.
    Error,
}

/// A snapshot of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// The first PSN that it has not yet sent.
    pub send_psn: Psn,
    /// The PSN that it expects next.
    pub recv_psn: Psn,
    /// Whether any packet of the peer has arrived.
    pub heard_from_peer: bool,
    /// How many request packets it has sent again.
    pub retransmitted: u64,
}

/// Why a control operation was refused. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpError {
    /// No queue pair has this number.
    Unknown(u32),
    /// This number is taken, or is not one that an ordinary queue pair can have.
    Unavailable(u32),
    /// The operation does not apply in this state.
    WrongState(QpState),
}

impl fmt::Display for QpError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unknown(number) => write!(f, "there is no queue pair {number:#x}"),
            Self::Unavailable(number) => write!(f, "queue pair number {number:#x} is not free"),
            Self::WrongState(state) => write!(f, "not possible in queue pair state {state:?}"),
        }
    }
}

impl error::Error for QpError {}

impl From<QpError> for io::Error {
    fn from(error: QpError) -> Self {
        Self::new(io::ErrorKind::InvalidInput, error)
    }
}
