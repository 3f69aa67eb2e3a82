//! Which new requests a listener hears of, and why the others are turned away.

use std::fmt;
use std::net::Ipv6Addr;

use bellpull_hw_specs::roce::mad::reason;

use super::{Arrival, Body, Message, Service, Transport};
use crate::Mtu;
use crate::link::to_gid;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Refusal {
    NobodyListens,
    FalseAddress,
    NoLid,
    Transport,
    Mtu,
    Backlog,
    NoIds,
    Stale,
}

impl Refusal {
    /// What the client is told. With none it hears nothing and tries again, as on Linux.
    pub fn reason(self) -> Option<u16> {
        match self {
            Self::NobodyListens => Some(reason::INVALID_SERVICE_ID),
            Self::FalseAddress => Some(reason::INVALID_GID),
            Self::Transport => Some(reason::INVALID_TRANSPORT_TYPE),
            Self::Mtu => Some(reason::INVALID_MTU),
            Self::Stale => Some(reason::STALE_CONNECTION),
            Self::NoLid | Self::Backlog | Self::NoIds => None,
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NobodyListens => "nobody listens on its port",
            Self::FalseAddress => "the addresses that it names are not those of its packet",
            Self::NoLid => "its LID is 0, and so names no UDP port to reply to",
            Self::Transport => "it is for another kind of queue pair than the listener",
            Self::Mtu => "its MTU is invalid, or more than the interface carries",
            Self::Backlog => "the backlog is full; the client tries again for a few seconds",
            Self::NoIds => "the device has no room for more IDs",
            Self::Stale => "its queue pair is in an earlier connection, which is ended as stale",
        })
    }
}

/// What a request asks for.
pub(super) fn service_of(request: &Message) -> Option<Service> {
    match &request.body {
        Body::Req(request) => request.service,
        Body::SidrReq { service, .. } => *service,
        _ => None,
    }
}

/// Without this, anybody could reach a listener on loopback, or pass for a client there.
pub(super) fn check_addresses(service: Service, packet: [&Ipv6Addr; 2]) -> Result<(), Refusal> {
    let claimed = [service.source, service.destination].map(|end| to_gid(end.ip()));
    let is_true = packet[0].to_canonical().is_loopback() || claimed.each_ref() == packet;
    if is_true { Ok(()) } else { Err(Refusal::FalseAddress) }
}

/// Whether a listener of this `transport`, on an interface of this `mtu`, can serve a request.
pub(super) fn check_terms(
    request: &Message,
    arrival: Arrival,
    transport: Transport,
    mtu: Mtu,
) -> Result<(), Refusal> {
    match (&request.body, transport) {
        (Body::SidrReq { .. }, Transport::Datagram) => Ok(()),
        (Body::Req(request), Transport::Reliable) if request.is_reliable => {
            Mtu::from_code(request.path.mtu).filter(|&it| it <= mtu).ok_or(Refusal::Mtu)?;
            if arrival.slid != 0 && request.lid == 0 { Err(Refusal::NoLid) } else { Ok(()) }
        }
        _ => Err(Refusal::Transport),
    }
}
