//! The records that engines exchange, and their encodings. `docs/formats.md` defines the bytes.
//!
//! Nothing here does I/O or keeps state. The records of shared memory and of pools never leave
//! their host, and are defined beside their only users.

mod frame;
mod key;
mod message;
mod note;
mod offer;
mod protocol;
mod reroute;

pub(crate) use frame::Frame;
pub(crate) use key::Key;
pub(crate) use message::{Announcement, Header, Kind};
pub(crate) use note::{Note, Step};
pub(crate) use offer::{LaneOffer, MAX_LANES, MessageOffer, Offer};
pub(crate) use protocol::{FAILOVER, PAIRING_BY_SUBNET, Protocol, Protocols};
pub(crate) use reroute::{Reoffer, Reroute, RerouteStep};

/// The most devices in one engine, and so entries in one key.
pub(crate) const MAX_DEVICES: usize = 8;
