//! What the application learns of a connection.

use std::{fmt, io};

use super::{Id, MAX_SILENCE, Terms};
use crate::{Path, Psn};

/// How far a connection has come. A look-up of a datagram service knows only the first two and the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// We have asked.
    ReqSent,
    /// The peer has asked, and the application must accept or reject.
    ReqReceived,
    /// We have accepted.
    RepSent,
    /// The peer has accepted, and the application must establish or reject.
    RepReceived,
    /// Both queue pairs may send.
    Established,
    /// We have asked to disconnect.
    DreqSent,
    /// The peer has, and the application must disconnect too.
    DreqReceived,
    /// It is over, but its packets may still be in the network.
    Timewait,
    /// It is remembered only so that a repeated MAD gets its answer again, and starts nothing.
    Closed,
}

/// What happens to a connection. After `Rejected`, `Unreachable` or `Resolved`, nothing does.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// A peer asks `listener` for a connection. The event's ID is new, and shares the listener's channel.
    #[allow(missing_docs)]
    Request { listener: Id, terms: Terms },
    /// The peer has accepted, on these terms.
    Reply(Terms),
    /// The end that connected is ready too. Only the end that accepted hears this.
    Established,
    /// The peer has rejected the connection, or has given up on it.
    Rejected {
        /// One of [`reason`](super::reason), or for a datagram service of [`sidr_status`](super::sidr_status).
        reason: u16,
        /// Padded with zeroes, or empty if no manager was there to answer.
        private_data: Vec<u8>,
    },
    /// The connection could not be made.
    Unreachable(Unreachable),
    /// The peer has asked to disconnect, or has answered our asking.
    Disconnected {
        /// Whether it never did answer.
        timed_out: bool,
    },
    /// After `Disconnected`: none of the connection's packets is left, so its queue pair may be used again.
    TimewaitExit,
    /// A datagram service has named its queue pair.
    Resolved(Terms),
    /// What the ID's owner has queued with [`Cm::post`](super::Cm::post).
    #[allow(missing_docs)]
    Posted { kind: u32, status: i32 },
}

/// Why a peer counts as unreachable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreachable {
    /// It answered none of the tries.
    Silent,
    /// It has the message, but its application did not decide in time.
    Undecided,
    /// It had the request, and then its port closed.
    Gone,
    /// The network reported this errno.
    Network(i32),
    /// It can only be rxe or a NIC, which answer to port 4791, and another holds that port here.
    PortHeld,
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Silent => write!(f, "the peer did not answer for {MAX_SILENCE:?}"),
            Self::Undecided => write!(f, "the peer neither accepted nor rejected in time"),
            Self::Gone => write!(f, "the peer went away before it answered"),
            Self::Network(errno) => write!(f, "{}", io::Error::from_raw_os_error(errno)),
            Self::PortHeld => write!(
                f,
                "no software device listens there, and rxe or a NIC would answer to UDP port \
                 4791, which rxe or another process holds on this host"
            ),
        }
    }
}

/// What the two ends have agreed on, as this end's queue pair needs it.
///
/// The end that accepts may lower the two depths, and must then say so in its [`Terms`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Agreement {
    /// The way to the peer's queue pair. Its `dlid` is the peer's UDP port.
    pub path: Path,
    /// The peer's GUID.
    pub peer_guid: u64,
    /// The flow label that the end which connected has chosen, or 0.
    pub flow_label: u32,
    /// `timeout`.
    pub ack_timeout: u8,
    /// `sq_psn`.
    pub send_psn: Psn,
    /// `rq_psn`.
    pub recv_psn: Psn,
    /// `max_dest_rd_atomic`.
    pub responder_resources: u8,
    /// `max_rd_atomic`.
    pub initiator_depth: u8,
    /// `retry_cnt`.
    pub retries: u8,
    /// `rnr_retry`.
    pub rnr_retries: u8,
}
