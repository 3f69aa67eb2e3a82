//! The two directions of the rings that HWRM makes.

use bellpull_hw_specs::bnxt::l2::{ENTRY, VALID_BYTE};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::parse;
use crate::bnxt::Refusal;
use crate::bnxt::doorbell::{Doorbell, Laps};
use crate::nic::Dma;

/// A ring, and the positions of both ends. One entry always stays empty.
#[derive(Debug)]
struct Ends {
    memory: Dma,
    laps: Laps,
    produced: u32,
    consumed: u32,
}

impl Ends {
    fn new(memory: Dma) -> Self {
        let laps = Laps { depth: (memory.len() / ENTRY) as u32 };
        Self { memory, laps, produced: 0, consumed: 0 }
    }

    fn len(&self) -> u32 {
        self.laps.distance(self.consumed, self.produced)
    }

    fn room(&self) -> u32 {
        self.laps.depth - 1 - self.len()
    }

    fn offset(&self, position: u32) -> usize {
        self.laps.index(position) as usize * ENTRY
    }
}

/// A ring of buffer descriptors, which the driver fills.
#[derive(Debug)]
pub(super) struct Descriptors(Ends);

impl Descriptors {
    pub(super) fn new(memory: Dma) -> Self {
        Self(Ends::new(memory))
    }

    pub(super) fn ring(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        self.0.produced = self.0.laps.accept(doorbell, self.0.produced, self.0.room())?;
        Ok(())
    }

    /// How many have been announced, and not taken.
    pub(super) fn waiting(&self) -> u32 {
        self.0.len()
    }

    /// The one that is `ahead` places behind the oldest, if it has been announced.
    pub(super) fn peek<T: FromBytes + IntoBytes>(&self, ahead: u32) -> Option<T> {
        let read = || self.0.memory.get(self.0.offset(self.0.consumed + ahead));
        (ahead < self.waiting()).then(read)
    }

    pub(super) fn take(&mut self, count: u32) {
        self.0.consumed = self.0.laps.after(self.0.consumed, count.min(self.waiting()));
    }
}

/// A ring of completions or events, which the NIC fills.
#[derive(Debug)]
pub(super) struct Reports(Ends);

impl Reports {
    pub(super) fn new(memory: Dma) -> Self {
        Self(Ends::new(memory))
    }

    pub(super) fn ring(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        self.0.consumed = self.0.laps.accept(doorbell, self.0.consumed, self.unread())?;
        Ok(())
    }

    pub(super) fn unread(&self) -> u32 {
        self.0.len()
    }

    pub(super) fn room(&self) -> u32 {
        self.0.room()
    }

    /// Writes an entry with this lap's valid bit, and returns whether there was room for it.
    pub(super) fn push(&mut self, entry: &(impl IntoBytes + Immutable)) -> bool {
        let Ends { laps, produced, .. } = self.0;
        if self.room() == 0 {
            crate::log!(ERROR, "a ring of {} reports is full, and loses one", laps.depth);
            return false;
        }
        let mut entry: [u8; ENTRY] = parse(entry.as_bytes());
        entry[VALID_BYTE] |= u8::from(produced < laps.depth);
        self.0.memory.publish(self.0.offset(produced), &entry, VALID_BYTE);
        self.0.produced = laps.after(produced, 1);
        true
    }
}
