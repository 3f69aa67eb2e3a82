//! The consumer's place in a completion ring.
//!
//! Two things happen now and then: the ring wraps, and the NIC must be told how far it has been
//! read. The cursor knows which comes first, so that a step checks for both with one comparison.

use bellpull_hw_specs::bnxt::{CQE_PHASE, CqBase, DB_EPOCH};

use crate::format::Format;
use crate::provider::RingCursor;

pub(super) struct Cursor {
    entry: *const CqBase,
    /// Where [`settle`](Self::settle) is next due.
    stop: *const CqBase,
    /// The phase of this lap's entries.
    phase: u16,
    epoch: u32,
    start: *const CqBase,
    entries: u32,
    /// The index at the last settling, and how many entries the NIC had not been told of by then.
    settled: u32,
    untold: u32,
    /// The index and the phase at the last doorbell of any kind.
    told: (u32, u16),
}

impl Cursor {
    /// It must be settled before its first step.
    pub fn new(start: *const CqBase, entries: u32, phase: u32) -> Self {
        let phase = phase as u16 & u16::from(CQE_PHASE);
        Self {
            entry: start,
            stop: start,
            phase,
            epoch: 0,
            start,
            entries,
            settled: 0,
            untold: 0,
            told: (0, phase),
        }
    }

    #[inline(always)]
    pub fn entry(&self) -> *const CqBase {
        self.entry
    }

    #[inline(always)]
    pub fn phase(&self) -> u16 {
        self.phase
    }

    pub fn entries(&self) -> u32 {
        self.entries
    }

    /// The entry's index and epoch, for a doorbell.
    pub fn index(&self) -> u32 {
        self.index_of(self.entry) | self.epoch
    }

    pub fn for_trace(&self) -> RingCursor {
        let longest = size_of::<CqBase>();
        let (len, next) = (self.entries as usize * longest, self.entry.addr() - self.start.addr());
        RingCursor { format: Format::BnxtCqe, ring: self.start.cast(), len, next, longest }
    }

    /// Moves to the next entry, and tells whether it must now be settled.
    #[inline(always)]
    #[must_use]
    pub fn step(&mut self) -> bool {
        self.entry = self.entry.wrapping_add(1);
        self.entry == self.stop
    }

    /// Wraps if it is at the end. Tells whether to ring, as is due after every `interval` entries.
    #[must_use]
    pub fn settle(&mut self, interval: u32) -> bool {
        let mut index = self.index_of(self.entry);
        self.untold += index - self.settled;
        if index == self.entries {
            (index, self.entry) = (0, self.start);
            self.phase ^= u16::from(CQE_PHASE);
            self.epoch ^= DB_EPOCH as u32;
        }
        let due = self.untold >= interval;
        if due {
            self.untold = 0;
        }
        self.settled = index;
        let steps = (interval - self.untold).clamp(1, self.entries - index);
        self.stop = self.entry.wrapping_add(steps as usize);
        due
    }

    /// Notes that a doorbell has told the NIC of this index. Returns the last entry that the NIC
    /// had room for until then, and the phase that it has if the NIC got so far.
    pub fn note_doorbell(&mut self) -> (*const CqBase, u16) {
        let now = (self.index_of(self.entry), self.phase);
        let (index, phase) = std::mem::replace(&mut self.told, now);
        // One place stays empty, so that entry is two before the old index, a lap later.
        let (last, phase) = match index.checked_sub(2) {
            Some(last) => (last, phase ^ u16::from(CQE_PHASE)),
            None => (index + self.entries - 2, phase),
        };
        (self.start.wrapping_add(last as usize), phase)
    }

    fn index_of(&self, entry: *const CqBase) -> u32 {
        ((entry.addr() - self.start.addr()) / size_of::<CqBase>()) as u32
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// A step is `None`, and a new interval is `Some`.
        #[test]
        fn agrees_with_a_plain_count(
            entries in 2..40u32,
            actions in prop::collection::vec(prop::option::weighted(0.05, 1..30u32), 0..300),
        ) {
            let mut cursor = Cursor::new(std::ptr::without_provenance(0x1000), entries, 1);
            let (mut taken, mut told, mut interval) = (0, 0, 5);
            prop_assert!(!cursor.settle(interval));
            for action in actions {
                interval = action.unwrap_or(interval);
                taken += u32::from(action.is_none());
                let rang = (action.is_some() || cursor.step()) && cursor.settle(interval);
                prop_assert_eq!(rang, taken - told >= interval);
                if rang {
                    let (last, (entry, phase)) = (told + entries - 2, cursor.note_doorbell());
                    prop_assert_eq!(entry.addr(), 0x1000 + (last % entries) as usize * 32);
                    prop_assert_eq!(u32::from(phase), 1 - last / entries % 2);
                    told = taken;
                }

                let lap = taken / entries % 2;
                prop_assert_eq!(cursor.index(), (taken % entries) | (lap << 24));
                prop_assert_eq!(u32::from(cursor.phase()), 1 - lap);
                prop_assert_eq!(cursor.entry().addr(), 0x1000 + (taken % entries) as usize * 32);
            }
        }
    }
}
