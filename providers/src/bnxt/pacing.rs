//! Doorbell pacing.
//!
//! Doorbells from all processes wait in one FIFO in the NIC, which drops them when it is full.
//! Reading its level is a round trip over PCIe, so only some doorbells look first. The kernel says
//! how many, and raises that share when the FIFO fills.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::os::page_size;
use bellpull_base::racy::Word;
use bellpull_base::{ErrorExt, clock, log};
use bellpull_hw_specs::bnxt::{PacingData, attr, method, object, page_type};
use zerocopy::IntoBytes;

use crate::pages::Pages;
use crate::seam::Protection;
use crate::uverbs::{self, Call};
use crate::{Error, Result};

/// 65536 over the golden ratio, and odd: steps of this visit every value, and spread evenly.
const DICE_STEP: u16 = 40503;
const LONGEST_PAUSE_MICROS: u16 = 128;
/// A FIFO that stays full for this long belongs to a NIC that has stopped.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Pacing {
    /// The kernel's [`PacingData`].
    data: Pages,
    /// The NIC's registers, among which is the FIFO's.
    registers: Pages,
    uverbs: Arc<uverbs::Context>,
}

impl Pacing {
    /// The kernel frees the objects behind the two pages when the device is closed.
    pub fn map(uverbs: &Arc<uverbs::Context>) -> Result<Self> {
        let map = |kind: u64| {
            let (mut offset, mut len, mut dpi) = (0u64, 0u32, 0u32);
            let call = Call::new(object::ALLOC_PAGE, method::ALLOC_PAGE)
                .object(attr::ALLOC_PAGE_HANDLE, 0)
                .input_value(attr::ALLOC_PAGE_TYPE, kind.as_bytes())
                .output(attr::ALLOC_PAGE_MMAP_OFFSET, offset.as_mut_bytes())
                .output(attr::ALLOC_PAGE_MMAP_LENGTH, len.as_mut_bytes())
                .output(attr::ALLOC_PAGE_DPI, dpi.as_mut_bytes());
            // SAFETY: the command gives the device no memory.
            unsafe { uverbs.call(call) }.map_err(|e| Error::os("get a doorbell pacing page", e))?;
            uverbs.map(offset, page_size(), Protection::Read)
        };
        let (data, registers) = (map(page_type::DBR_PAGE)?, map(page_type::DBR_BAR_PAGE)?);
        Ok(Self { data, registers, uverbs: uverbs.clone() })
    }

    /// Now and then, waits until the FIFO has room for a doorbell.
    #[inline(always)]
    pub fn pace(&self, dice: &mut u16) {
        *dice = dice.wrapping_add(DICE_STEP);
        if u32::from(*dice) < self.setting(offset_of!(PacingData, do_pacing)) {
            self.wait_for_room(*dice);
        }
    }

    #[cold]
    #[inline(never)]
    fn wait_for_room(&self, mut dice: u16) {
        let (mut began, mut window) = (None, 1);
        loop {
            let level = self.level();
            if level <= self.setting(offset_of!(PacingData, pacing_th)) {
                return;
            }
            let alarm = self.setting(offset_of!(PacingData, alarm_th));
            let gone = self.setting(offset_of!(PacingData, dev_err_state)) != 0
                || (alarm != 0 && level > alarm && !self.raise_alarm());
            let now = clock::now();
            if gone || now - *began.get_or_insert(now) > PATIENCE {
                log!(WARN, level, "ringing although the NIC's doorbell FIFO is not draining");
                return;
            }
            // A random part of a growing window, so that those who wait do not return together.
            dice = dice.wrapping_add(DICE_STEP);
            let pause = Duration::from_micros((dice % window).into());
            while clock::since(now) < pause {
                std::hint::spin_loop();
            }
            window = (window * 2).min(LONGEST_PAUSE_MICROS);
        }
    }

    /// How many doorbells the FIFO holds.
    fn level(&self) -> u32 {
        let at = self.setting(offset_of!(PacingData, grc_reg_offset)) as usize;
        let at = at % self.registers.len() / 4;
        // SAFETY: an aligned word of the mapping. A wider read of this register gives junk.
        let register = unsafe { u32::load(self.registers.as_ptr().cast::<u32>().add(at)) };
        let room = u32::from_le(register) & self.setting(offset_of!(PacingData, fifo_room_mask));
        let room = room.wrapping_shr(self.setting(offset_of!(PacingData, fifo_room_shift)));
        self.setting(offset_of!(PacingData, fifo_max_depth)).saturating_sub(room)
    }

    /// Asks the kernel to slow everybody down. This fails once the device is removed.
    fn raise_alarm(&self) -> bool {
        // SAFETY: the command gives the device no memory.
        unsafe { self.uverbs.call(Call::new(object::NOTIFY_DRV, method::NOTIFY_DRV)) }.is_ok()
    }

    #[inline(always)]
    fn setting(&self, offset: usize) -> u32 {
        // SAFETY: every caller names a field of the struct at the start of the page.
        unsafe { u32::load(self.data.as_ptr().add(offset).cast()) }
    }
}
