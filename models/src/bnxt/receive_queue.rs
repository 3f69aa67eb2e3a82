//! A receive ring, whose entries are all equally far apart.

use bellpull_hw_specs::bnxt::{RecvHdr, WR_ID_MASK};
use bellpull_roce::RecvWqe;

use super::Refusal;
use super::doorbell::{Doorbell, Laps};
use super::sizes::Ring;
use super::wqe::{self, Flaw};
use crate::nic::Dma;

#[derive(Debug)]
pub(super) struct ReceiveQueue {
    ring: Dma,
    stride: usize,
    laps: Laps,
    announced: u32,
    untaken: u32,
}

impl ReceiveQueue {
    pub(super) fn new(size: Ring, ring: Dma) -> Self {
        let laps = Laps { depth: size.depth };
        Self { ring, stride: size.stride, laps, announced: 0, untaken: 0 }
    }

    pub(super) fn reset(&mut self) {
        (self.announced, self.untaken) = (0, 0);
    }

    pub(super) fn depth(&self) -> u32 {
        self.laps.depth
    }

    pub(super) fn is_busy(&self) -> bool {
        self.untaken != self.announced
    }

    /// How many entries have been announced and not taken.
    pub(super) fn waiting(&self) -> u32 {
        self.laps.distance(self.untaken, self.announced)
    }

    /// The index of the next entry to be taken.
    pub(super) fn consumer_index(&self) -> u16 {
        self.laps.index(self.untaken) as u16
    }

    pub(super) fn ring(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        let room = self.depth() - 1 - self.waiting();
        self.announced = self.laps.accept(doorbell, self.announced, room)?;
        Ok(())
    }

    /// Takes the next entry, if one has been announced. Its tag is the driver's id for it.
    pub(super) fn take(&mut self, wqe: &mut RecvWqe) -> Option<Result<(), Flaw>> {
        if !self.is_busy() {
            return None;
        }
        let start = usize::from(self.consumer_index()) * self.stride;
        self.untaken = self.laps.after(self.untaken, 1);
        wqe.tag = (self.ring.get::<RecvHdr>(start).wr_id[0].get() & WR_ID_MASK).into();
        let entry = &mut [0; wqe::MAX_SIZE][..self.stride];
        self.ring.read(start, entry);
        Some(wqe::parse_receive(entry, &mut wqe.sges))
    }
}
