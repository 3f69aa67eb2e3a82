//! The doorbell FIFO, and the two pages by which a process keeps it from overflowing.
//!
//! No process could fill a model's FIFO, so congestion is staged: now and then the FIFO is nearly
//! full, and it stays so until the process notices and alerts the kernel. One that rings on
//! regardless soon loses its doorbells.

use std::cell::Cell;
use std::mem::offset_of;

use bellpull_hw_specs::bnxt::PacingData;

use super::pages::Page;

/// The kernel's figures.
const PACING_THRESHOLD: u32 = 250;
const ALARM_THRESHOLD: u32 = 2 * PACING_THRESHOLD;
const SELDOM: u32 = 0x7f;
const ALWAYS: u32 = 0xffff;

/// Where the firmware says that the register lies, and which of its bits count the room.
pub(super) const REGISTER: u32 = 0x21a8;
pub(super) const ROOM_SHIFT: u32 = 15;
pub(super) const ROOM_MASK: u32 = 0xffff << ROOM_SHIFT;

/// How many doorbells pass between two spells of congestion.
const CALM: u32 = 100;
/// How many more a congested FIFO takes, since other threads may be past their check.
const GRACE: u32 = 32;

#[derive(Debug)]
pub(super) struct Fifo {
    data: Page,
    registers: Page,
    depth: u32,
    /// Doorbells since the FIFO was last empty.
    rung: Cell<u32>,
}

impl Fifo {
    pub(super) fn new(data: Page, registers: Page, depth: u32) -> Self {
        let settings = PacingData {
            pacing_th: PACING_THRESHOLD,
            alarm_th: ALARM_THRESHOLD,
            fifo_max_depth: depth,
            fifo_room_mask: ROOM_MASK,
            fifo_room_shift: ROOM_SHIFT,
            grc_reg_offset: REGISTER,
            ..PacingData::default()
        };
        data.write(0, &settings);
        let fifo = Self { data, registers, depth, rung: Cell::new(0) };
        fifo.drain();
        fifo
    }

    /// Returns whether there is room for one more doorbell.
    pub(super) fn admit(&self) -> bool {
        let rung = self.rung.get() + 1;
        let Some(room) = (CALM + GRACE).checked_sub(rung) else { return false };
        self.rung.set(rung);
        if room <= GRACE {
            self.show(room, ALWAYS);
        }
        true
    }

    /// Ends the congestion.
    pub(super) fn drain(&self) {
        self.rung.set(0);
        self.show(self.depth, SELDOM);
    }

    fn show(&self, room: u32, do_pacing: u32) {
        self.registers.write(REGISTER as usize, &(room << ROOM_SHIFT | !ROOM_MASK));
        self.data.write(offset_of!(PacingData, do_pacing), &do_pacing);
    }
}
