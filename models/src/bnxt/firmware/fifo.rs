//! The register by which software paces its doorbells.
//!
//! The device takes each doorbell at once, so its FIFO is staged: doorbells fill it far past the
//! kernel's alarm, and it drains only while software watches it. None is ever lost, since here it is
//! Linux that decides how seldom a process looks.

use crate::bnxt::pacing::{REGISTER, ROOM_MASK, ROOM_SHIFT};

const FILLS_BY: u32 = 16;
const DRAINS_BY: u32 = 512;
const FULLEST: u32 = 4096;

#[derive(Debug)]
pub(super) struct Fifo {
    depth: u32,
    held: u32,
}

impl Fifo {
    /// The page of the chip's own registers that holds this one.
    pub(super) const PAGE: u32 = 0x5000;
    pub(super) const ADDRESS: u32 = Self::PAGE | REGISTER & 0xfff;

    pub(super) fn new(depth: u32) -> Self {
        Self { depth, held: 0 }
    }

    pub(super) fn add(&mut self) {
        self.held = FULLEST.min(self.held + FILLS_BY);
    }

    pub(super) fn read(&mut self) -> u32 {
        let room = self.depth - self.held;
        self.held = self.held.saturating_sub(DRAINS_BY);
        room << ROOM_SHIFT | !ROOM_MASK
    }
}
