//! The transport: queue pairs to a peer, and the rules for posting on them.
//!
//! It stands to the worker as UCT stands to UCP. It never waits, and knows nothing of workers, keys
//! or TCP. It uses only the public verbs API.
//!
//! | Type | What it is |
//! |---|---|
//! | [`Rail`] | a worker's share of one device: a CQ, and credits for its entries |
//! | [`Connection`] | the lanes to one peer, and the order of work among them |
//! | [`Lane`] | one queue pair, with those who wait for its work requests (WRs) |
//! | [`SendWindow`](window::SendWindow) | a lane's counters, which decide each WR's flags |
//! | [`Sender`] | a lane with its queue pair at hand. Every WR is posted through one |

mod bounce;
mod connection;
mod credits;
mod lane;
mod mailbox;
pub(crate) mod pairing;
mod rail;
mod receives;
mod retries;
#[cfg(test)]
pub(crate) mod rig;
mod statistics;
mod stripes;
mod waiters;
mod wake;
mod watchdog;
mod window;
mod wr_id;

pub(crate) use connection::{Completed, Connection, Results, Room, Stopped, count_lanes};
pub(crate) use lane::{Lane, Sender};
pub(crate) use mailbox::register_strict_or_relaxed;
pub(crate) use rail::{Rail, Rails};
pub(crate) use receives::Arrival;
pub use statistics::Statistics;
pub(crate) use stripes::{Avoided, Stripes};
pub(crate) use watchdog::{Verdict, Watchdog};
pub(crate) use window::Guard;
pub use window::Wr;

use crate::wire::MAX_LANES;

/// The number by which the transport's owner knows a [`Connection`]. Completions are routed by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinkIx(pub u32);

/// The index of a [`Lane`] in its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaneIx(u8);

impl LaneIx {
    /// The lane to the peer's first device. It carries atomics, signals and all that is not striped.
    pub const PRIMARY: Self = Self(0);

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Some of a connection's lanes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct LaneSet(u16);

const _: () = assert!(MAX_LANES <= u16::BITS as usize);

impl LaneSet {
    pub const ALL: Self = Self(u16::MAX);

    #[inline(always)]
    pub fn insert(&mut self, lane: LaneIx) {
        self.0 |= 1 << lane.0;
    }

    #[inline(always)]
    pub fn contains(self, lane: LaneIx) -> bool {
        self.0 & 1 << lane.0 != 0
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The index of a [`Rail`], which is also that of its device in the engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RailIx(pub u8);

impl RailIx {
    /// The device to which the engine's `Buffer`s belong, and on which wakes arrive.
    pub const FIRST: Self = Self(0);

    #[inline(always)]
    pub fn device(self) -> usize {
        self.0.into()
    }
}

/// Names the place where an operation's result goes. The transport only carries it from the post
/// to the completion, in the WR's `wr_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(pub(crate) u32);
