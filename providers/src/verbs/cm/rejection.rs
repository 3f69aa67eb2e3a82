//! What the reason in a rejection (REJ) means. The numbers are those of IBTA 12.6.7.2.

use std::net::SocketAddr;

use bellpull_base::{ErrorExt, error};

use super::Link;
use crate::{Error, ErrorKind};

pub(super) fn explain(peer: SocketAddr, reason: u16) -> Error {
    let why = match reason {
        1..=3 => "it is out of resources",
        4 => "it has given up waiting",
        6 => "it knows of no such connection",
        Link::REASON_NO_LISTENER => "nobody listens there",
        9 => "it wants another kind of queue pair",
        Link::REASON_STALE => {
            "it still has a stale connection to a queue pair of this number; use a new queue pair, \
             or `disconnect` and `wait_closed` before `reset_qp`"
        }
        12 | 13 => "the path does not lead to its port; check that both ends use RoCE v2",
        26 => "it cannot use the path's MTU",
        27 => "it serves too few reads at once; lower read-depth",
        Link::REASON_REFUSED => "its program refused, or has ended",
        _ => "see IBTA 12.6.7.2",
    };
    let error: Error =
        error!(PeerFailed, "{peer} rejected the connection (reason {reason}): {why}");
    if reason == Link::REASON_NO_LISTENER { error.with_kind(ErrorKind::Unreachable) } else { error }
}
