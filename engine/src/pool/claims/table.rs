//! The table of claims, which follows the allocations in a pool's memfd. `docs/formats.md` defines
//! its layout.
//!
//! Each offset at which an allocation can start has a *slot*. The creator writes the serial number
//! that it offers there, and each process sets a bit for the slot while it holds the allocation.
//! A process's bits are those of its *seat*, which it keeps by a file lock. So the bits of a seat
//! that is not locked are a dead process's, and count for nothing.
//!
//! A process that has the pool can overwrite the table, as it can all the allocations. That can
//! make an allocation fail to open, or be reused early or late. Nothing read from the table is
//! used as an address or a length.

use std::sync::atomic::{Ordering, fence};

use bellpull_base::{ErrorExt, error};
use nix::fcntl::{FallocateFlags, fallocate};

use super::locks::{self, ByteLocks};
use crate::pool::handle::Ticket;
use crate::pool::heap::GRAIN;
use crate::share::Segment;
use crate::verbs::{AtomicWord, Region};
use crate::{Error, Result};

/// How many processes can use the table at once.
pub(super) const SEATS: usize = 128;
const CREATOR_SEAT: usize = 0;

/// The word with one more than the highest seat that was ever taken.
const SEATS_USED: usize = 0;
/// Where the offers start: a word for each slot, with 1 + the serial number, or 0 for no offer.
const OFFERS: usize = 64;
/// The slots of offsets that are multiples of this come first and together, so that a pool of
/// large allocations touches few pages of its table.
const BLOCK: usize = 4096;

/// Where things lie in the table of a pool with `capacity` bytes for allocations.
#[derive(Clone, Copy)]
struct Layout {
    blocks: usize,
    /// Where seat 0's bitmap starts. The other seats' follow it.
    bitmaps: usize,
    bitmap_len: usize,
}

impl Layout {
    fn new(capacity: usize) -> Self {
        let blocks = capacity.div_ceil(BLOCK);
        // Each bitmap is then whole cache lines.
        let slots = (blocks + capacity.div_ceil(GRAIN)).next_multiple_of(512);
        Self { blocks, bitmaps: OFFERS + 8 * slots, bitmap_len: slots / 8 }
    }

    fn slot(self, offset: usize) -> usize {
        if offset.is_multiple_of(BLOCK) { offset / BLOCK } else { self.blocks + offset / GRAIN }
    }

    /// Where a seat's bitmap starts.
    fn bitmap(self, seat: usize) -> usize {
        self.bitmaps + seat * self.bitmap_len
    }
}

/// The size of the table that follows `capacity` bytes of allocations: about 38% of them. It takes
/// memory only where it is touched.
pub(in crate::pool) fn table_len(capacity: usize) -> usize {
    Layout::new(capacity).bitmap(SEATS)
}

/// The table, as a process with a seat sees it. Tickets that it is given must lie within the pool.
pub(super) struct Table {
    region: Region,
    layout: Layout,
    seat: usize,
}

// `Pool` is promised to be unwind safe. The region is only accessed as atomic words, and its owner,
// whose type it hides, is only ever dropped.
impl std::panic::RefUnwindSafe for Table {}

impl Table {
    /// Takes the creator's seat in the new table that follows `capacity` bytes.
    pub fn create(segment: &Segment, capacity: usize, locks: &ByteLocks) -> Result<Self> {
        locks.lock_shared(locks::seat(CREATOR_SEAT))?;
        Self::map(segment, capacity, CREATOR_SEAT)
    }

    /// Takes the first free seat for an importer, if there is one.
    pub fn join(segment: &Segment, capacity: usize, locks: &ByteLocks) -> Result<Option<Self>> {
        for seat in CREATOR_SEAT + 1..SEATS {
            if locks.try_lock_exclusive(locks::seat(seat))? {
                let table = Self::map(segment, capacity, seat)?;
                // The seat's last process may have died with bits set. A hole reads as zeroes.
                let punch =
                    FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                let start = capacity + table.layout.bitmap(seat);
                fallocate(segment, punch, start as i64, table.layout.bitmap_len as i64)
                    .map_err(|cause| Error::os("clear a seat in the pool's table", cause))?;
                return Ok(Some(table));
            }
        }
        Ok(None)
    }

    fn map(segment: &Segment, capacity: usize, seat: usize) -> Result<Self> {
        let len = table_len(capacity);
        let mapping = segment.map(capacity, len)?;
        // SAFETY: the mapping covers these bytes until it is dropped, and lends no references.
        let region = unsafe { Region::from_raw_parts(mapping.start(), len, mapping) };
        let used = region.word(SEATS_USED)?;
        // Others only raise the count, so each failed attempt brings it nearer to enough.
        let counted = (0..=SEATS).any(|_| {
            let seen = used.load();
            seen > seat as u64 || used.compare_swap(seen, seat as u64 + 1) == seen
        });
        if !counted {
            return Err(error!(Malformed, "another process is overwriting the pool's table"));
        }
        Ok(Self { region, layout: Layout::new(capacity), seat })
    }

    /// Two tickets with the same slot are never offered or held at the same time.
    pub fn slot(&self, ticket: Ticket) -> usize {
        self.layout.slot(ticket.offset)
    }

    /// Other processes see the change before this thread's later reads of their holds.
    pub fn set_offered(&self, ticket: Ticket, offered: bool) {
        self.offer_word(ticket).store(if offered { ticket.serial + 1 } else { 0 });
        fence(Ordering::SeqCst);
    }

    /// Whether the creator offers the allocation, and is still there.
    pub fn is_offered(&self, ticket: Ticket, locks: &ByteLocks) -> Result<bool> {
        Ok(self.offer_word(ticket).load() == ticket.serial + 1
            && locks.is_locked(locks::seat(CREATOR_SEAT))?)
    }

    /// The creator sees the change before this thread's later reads of its offers. Only one thread
    /// of a process may call this at a time.
    pub fn set_held(&self, ticket: Ticket, held: bool) {
        let (word, bit) = self.hold_bit(self.seat, ticket);
        word.store(if held { word.load() | bit } else { word.load() & !bit });
        fence(Ordering::SeqCst);
    }

    /// Whether a living process may hold the allocation.
    pub fn is_held(&self, ticket: Ticket, locks: &ByteLocks) -> bool {
        let seats = self.word(SEATS_USED).load().min(SEATS as u64) as usize;
        (0..seats).any(|seat| {
            let (word, bit) = self.hold_bit(seat, ticket);
            word.load() & bit != 0 && locks.is_locked(locks::seat(seat)).unwrap_or(true)
        })
    }

    fn offer_word(&self, ticket: Ticket) -> AtomicWord<'_> {
        self.word(OFFERS + 8 * self.slot(ticket))
    }

    fn hold_bit(&self, seat: usize, ticket: Ticket) -> (AtomicWord<'_>, u64) {
        let slot = self.slot(ticket);
        (self.word(self.layout.bitmap(seat) + slot / 64 * 8), 1 << (slot % 64))
    }

    fn word(&self, offset: usize) -> AtomicWord<'_> {
        self.region.word(offset).expect("every offset in the pool has its slot in the table")
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Processes of different releases share the table.
    #[test]
    fn the_layout_is_frozen() {
        let layout = Layout::new(1 << 20);
        assert_eq!([0, 64, 4096, 4160].map(|offset| layout.slot(offset)), [0, 257, 1, 321]);
        assert_eq!((layout.bitmap(0), layout.bitmap(1)), (135_232, 137_344));
        assert_eq!(table_len(1 << 20), 405_568);
    }

    proptest! {
        #[test]
        fn each_allocation_has_its_own_slot_within_the_table(
            capacity in 1..40_000usize,
            offsets: [prop::sample::Index; 2],
        ) {
            let layout = Layout::new(capacity);
            let [a, b] = offsets.map(|offset| offset.index(capacity));
            prop_assert!(OFFERS + 8 * layout.slot(a) < layout.bitmap(0));
            prop_assert!(layout.slot(a) / 8 < layout.bitmap_len);
            let [a, b] = [a, b].map(|offset| offset / GRAIN * GRAIN);
            prop_assert_eq!(layout.slot(a) == layout.slot(b), a == b);
        }
    }
}
