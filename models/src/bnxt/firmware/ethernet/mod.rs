//! The NIC that `bnxt_en` drives. RoCE needs it for its addresses, for ARP and for its NQs.
//!
//! ```text
//!   transmit ring ─► offload ─► wire ─► filters ─► VNIC ─► receive and aggregation rings
//!         └────────────► completion rings ◄───────────────────┘
//!                               └─► NQ
//! ```

mod completions;
mod receive;
mod rings;
mod transmit;
mod vnics;

pub(super) use self::rings::Rings;
use self::vnics::Vnics;
use super::Card;
use crate::nic::GuestMemory;

pub(super) const LONGEST_MTU: u16 = 9500;

/// How many of each thing the function has.
pub(super) mod limit {
    pub const TX_RINGS: u16 = 16;
    /// Aggregation rings count among these.
    pub const RX_RINGS: u16 = 16;
    pub const CMPL_RINGS: u16 = 64;
    pub const VNICS: u16 = 16;
    pub const FILTERS: u16 = 16;
    pub const STATISTICS: u16 = 32;
    pub const HASHES: u16 = 16;
}

#[derive(Debug)]
pub(super) struct Ethernet {
    memory: GuestMemory,
    pub(super) rings: Rings,
    pub(super) vnics: Vnics,
}

impl Ethernet {
    pub(super) fn new(card: &Card) -> Self {
        Self { memory: card.slot.memory.clone(), rings: Rings::new(card), vnics: Vnics::new() }
    }

    pub(super) fn receive(&self, frame: &[u8]) {
        for target in self.vnics.targets(frame) {
            if let Err(reason) = target.place(frame, &self.memory) {
                crate::log!(DEBUG, "a frame of {} bytes is dropped: {reason}", frame.len());
            }
        }
    }
}
