//! How much a requester may have in flight.
//!
//! The unit is cost: the bytes of socket buffer that a packet takes while it waits to be read.
//! Going back N resends all that followed a lost packet, so a lossy path wants a small window even
//! if it is not congested.

use std::ops::Range;

use crate::{GsoBatch, Mtu};

/// What the kernel's bookkeeping adds to a packet, beyond the doubling of the buffer's size.
const OVERHEAD: u32 = 512;

// In full packets.
const INITIAL: u64 = 64;
/// Stray losses shrink the window no further, since less would not keep both ends busy.
const FLOOR: u64 = 32;
/// Where it starts again after a loss that only a timer noticed.
const RESTART: u64 = 4;
/// The growth in each round trip, once there has been a loss.
const GROWTH: u64 = 2;
const CEILING: u64 = 512;

#[inline]
pub fn packet_cost(message_len: u32, mtu: Mtu) -> u32 {
    message_len.min(mtu.bytes()) + OVERHEAD
}

#[derive(Debug)]
pub struct Window {
    size: u64,
    /// Below this the window doubles in each round trip.
    threshold: u64,
    full_packet: u64,
    /// Losses before this packet belong to a flight that has been paid for.
    recovered_at: u64,
    /// Whether only one request may be out, because the peer is silent or has no receive.
    pub cautious: bool,
}

impl Window {
    pub fn new(mtu: Mtu) -> Self {
        let full_packet = packet_cost(u32::MAX, mtu).into();
        Self {
            size: INITIAL * full_packet,
            threshold: u64::MAX,
            full_packet,
            recovered_at: 0,
            cautious: false,
        }
    }

    /// The cost that may be in flight, given this queue pair's share of the socket buffer.
    #[inline]
    pub fn limit(&self, share: u64) -> u64 {
        if self.cautious { 0 } else { self.size.min(share) }
    }

    #[inline]
    pub fn on_acked(&mut self, cost: u64) {
        let growth = match self.size < self.threshold {
            true => cost,
            false => GROWTH * self.full_packet * cost / self.size,
        };
        self.size = (self.size + growth).min(CEILING * self.full_packet);
        self.cautious = false;
    }

    /// The first of the packets in `flight`, which cost `cost`, went missing. None from `frontier`
    /// on has been sent.
    pub fn on_loss(&mut self, flight: Range<u64>, cost: u64, frontier: u64) {
        if flight.start >= self.recovered_at {
            self.recovered_at = frontier;
            // Loss comes by the packet, so small ones may not fill the floor beyond one batch.
            let mean = cost.checked_div(flight.end - flight.start).unwrap_or(self.full_packet);
            let floor = (FLOOR * self.full_packet).min(GsoBatch::MAX_PACKETS as u64 * mean);
            self.threshold = (self.size.min(cost) / 2).max(floor);
            self.size = self.size.min(self.threshold);
        }
    }

    /// A whole flight went missing.
    pub fn on_outage(&mut self) {
        self.threshold = (self.size / 2).max(FLOOR * self.full_packet);
        self.size = RESTART * self.full_packet;
    }
}
