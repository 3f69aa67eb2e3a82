//! Reading the fields of one CQE, which the NIC may be writing at any time.

use std::mem::offset_of;

use bellpull_base::racy::Word;
use bellpull_hw_specs::bnxt::{CQE_PHASE, CQE_TYPE_MASK, CqBase, CqReqEntry, CqTerminal};

use crate::verbs::QpId;

/// An entry of a live ring.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    at: *const u8,
    /// Its type in the low byte, and its status in the high one.
    summary: u16,
}

impl Entry {
    /// Whatever entry was written at `at` last, in this lap or an earlier one.
    ///
    /// # Safety
    ///
    /// `at` must be an entry of a ring that outlives the result.
    #[inline(always)]
    pub unsafe fn latest(at: *const CqBase) -> Self {
        let entry = Self { at: at.cast(), summary: 0 };
        Self { summary: u16::from_le(entry.field(offset_of!(CqBase, cqe_type_toggle))), ..entry }
    }

    /// The same entry, if the NIC wrote it in the lap that has this `phase`.
    #[inline(always)]
    pub fn of_lap(mut self, phase: u16) -> Option<Self> {
        self.summary ^= phase;
        (self.summary & u16::from(CQE_PHASE) == 0).then_some(self)
    }

    #[inline(always)]
    pub fn kind(self) -> u8 {
        self.summary as u8 & CQE_TYPE_MASK
    }

    #[inline(always)]
    pub fn status(self) -> u8 {
        (self.summary >> 8) as u8
    }

    /// The queue pair of a send or terminal entry, and how far its send queue has come.
    #[inline(always)]
    pub fn progress(self) -> (QpId, u16) {
        const {
            assert!(offset_of!(CqReqEntry, qp_handle) == offset_of!(CqTerminal, qp_handle));
            assert!(offset_of!(CqReqEntry, sq_cons_idx) == offset_of!(CqTerminal, sq_cons_idx));
        }
        let reported = u16::from_le(self.field(offset_of!(CqReqEntry, sq_cons_idx)));
        (self.qp(offset_of!(CqReqEntry, qp_handle)), reported)
    }

    #[inline(always)]
    pub fn qp(self, offset: usize) -> QpId {
        QpId::from_bits(u64::from_le(self.field(offset)))
    }

    #[inline(always)]
    pub fn le32(self, offset: usize) -> u32 {
        u32::from_le(self.field(offset))
    }

    #[inline(always)]
    pub fn field<T: Word>(self, offset: usize) -> T {
        // SAFETY: every caller names a field of the entry, which is aligned to its size.
        unsafe { T::load(self.at.add(offset).cast()) }
    }
}
