//! The `wr_id` of a WR, which tells its completion what to do.

use super::{SlotId, Wr};

/// The low 16 bits of the WR's number, then the flags below, and its slot in the high half. An
/// unsignaled WR has 0, which asks for nothing.
///
/// A send queue holds at most 4096 WRs, so 16 bits tell the outstanding ones apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct WrId(pub u64);

const FETCHES: u64 = 1 << 16;
const BOUNCED: u64 = 1 << 17;
const WORD_TO_SLOT: u64 = 1 << 18;
const BUFFER_TO_SLOT: u64 = 1 << 19;

impl WrId {
    /// That of every receive.
    pub const RECEIVE: Self = Self(1 << 20);

    #[inline(always)]
    pub fn new(number: u64, wr: Wr) -> Self {
        let flag = |is_set: bool, flag: u64| if is_set { flag } else { 0 };
        let slot = wr.slot.map_or(0, |slot| {
            let target =
                flag(wr.fetches_word, WORD_TO_SLOT) | flag(wr.holds_buffer, BUFFER_TO_SLOT);
            u64::from(slot.0) << 32 | target
        });
        Self(
            u64::from(number as u16) | flag(wr.fetches, FETCHES) | flag(wr.bounced, BOUNCED) | slot,
        )
    }

    #[inline(always)]
    pub fn number(self) -> u16 {
        self.0 as u16
    }

    #[inline(always)]
    pub fn fetches(self) -> bool {
        self.0 & FETCHES != 0
    }

    #[inline(always)]
    pub fn is_bounced(self) -> bool {
        self.0 & BOUNCED != 0
    }

    #[inline(always)]
    pub fn is_receive(self) -> bool {
        self.0 & Self::RECEIVE.0 != 0
    }

    /// The slot that wants the word which the WR fetched into the mailbox.
    #[inline(always)]
    pub fn slot_for_word(self) -> Option<SlotId> {
        self.slot_if(WORD_TO_SLOT)
    }

    #[inline(always)]
    pub fn slot_for_buffer(self) -> Option<SlotId> {
        self.slot_if(BUFFER_TO_SLOT)
    }

    #[inline(always)]
    fn slot_if(self, flag: u64) -> Option<SlotId> {
        (self.0 & flag != 0).then_some(SlotId((self.0 >> 32) as u32))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_field_disturbs_another(number: u64, slot: Option<u32>, flags: [bool; 4]) {
            let (slot, [fetches, fetches_word, holds_buffer, bounced]) = (slot.map(SlotId), flags);
            let wr = Wr { slot, fetches, fetches_word, holds_buffer, bounced, ..Wr::default() };
            let id = WrId::new(number, wr);
            prop_assert_eq!(id.number(), number as u16);
            prop_assert_eq!([id.fetches(), id.is_bounced(), id.is_receive()], [fetches, bounced, false]);
            prop_assert_eq!(id.slot_for_word(), slot.filter(|_| fetches_word));
            prop_assert_eq!(id.slot_for_buffer(), slot.filter(|_| holds_buffer));
        }
    }
}
