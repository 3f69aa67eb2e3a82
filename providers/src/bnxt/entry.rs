//! Reading the fields of one CQE, which the NIC may be writing at any time.

use std::mem::offset_of;

use bellpull_base::racy::Word;
use bellpull_hw_specs::bnxt::{
    CQE_PHASE, CQE_TYPE_MASK, CqBase, CqReqEntry, CqResRc, CqResUd, CqTerminal, UD_LENGTH_MASK,
    WR_ID_MASK, cqe_type, res_flag,
};

use crate::provider::{Message, Origin};
use crate::verbs::QpId;

const WR_ID: usize = offset_of!(CqResRc, srq_or_rq_wr_id);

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
        Self {
            summary: u16::from_le(entry.field::<_, { offset_of!(CqBase, cqe_type_toggle) }>()),
            ..entry
        }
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
        let reported = u16::from_le(self.field::<_, { offset_of!(CqReqEntry, sq_cons_idx) }>());
        (self.qp::<{ offset_of!(CqReqEntry, qp_handle) }>(), reported)
    }

    /// The queue pair of either kind of receive entry, the receive's position, and whether that is
    /// in a shared queue.
    #[inline(always)]
    pub fn receive(self) -> (QpId, u32, bool) {
        const {
            assert!(offset_of!(CqResRc, qp_handle) == offset_of!(CqResUd, qp_handle));
            assert!(offset_of!(CqResRc, flags) == offset_of!(CqResUd, flags));
            assert!(offset_of!(CqResRc, imm_data_or_inv_r_key) == offset_of!(CqResUd, imm_data));
            assert!(WR_ID == offset_of!(CqResUd, src_qp_high_srq_or_rq_wr_id));
        }
        let is_shared = self.flags() & res_flag::SRQ != 0;
        (
            self.qp::<{ offset_of!(CqResRc, qp_handle) }>(),
            self.le32::<WR_ID>() & WR_ID_MASK,
            is_shared,
        )
    }

    /// What a successful receive entry reports.
    #[inline(always)]
    pub fn message(self) -> Message {
        let (flags, len) = (self.flags(), self.le32::<{ offset_of!(CqResRc, length) }>());
        let immediate = (flags & res_flag::IMM != 0)
            .then(|| self.le32::<{ offset_of!(CqResRc, imm_data_or_inv_r_key) }>());
        if self.kind() != cqe_type::RES_UD {
            let written = flags & res_flag::RDMA != 0;
            return Message { len, immediate, written, origin: Origin::default() };
        }
        // The end of the sender's MAC address, and then the low half of its queue pair's number.
        let source = self.le32::<{ offset_of!(CqResUd, src_qp_low) - 2 }>();
        let number = source >> 16 | self.le32::<WR_ID>() >> 24 << 16;
        // Where Ethernet ports have LIDs, as software devices do, a MAC address ends in the LID.
        let origin = Origin::on_roce(number, (source as u16).swap_bytes());
        Message { len: len & u32::from(UD_LENGTH_MASK), immediate, written: false, origin }
    }

    #[inline(always)]
    fn flags(self) -> u16 {
        u16::from_le(self.field::<_, { offset_of!(CqResRc, flags) }>())
    }

    #[inline(always)]
    fn qp<const OFFSET: usize>(self) -> QpId {
        QpId::from_bits(u64::from_le(self.field::<_, OFFSET>()))
    }

    #[inline(always)]
    fn le32<const OFFSET: usize>(self) -> u32 {
        u32::from_le(self.field::<_, OFFSET>())
    }

    #[inline(always)]
    fn field<T: Word, const OFFSET: usize>(self) -> T {
        // SAFETY: every caller names a field of the entry, which is aligned to its size.
        unsafe { T::load_at::<OFFSET>(self.at) }
    }
}
