//! A ring that is shared with the kernel, as two threads would share one.

use std::mem::offset_of;

use bellpull_base::error;
use bellpull_base::racy::Word;
use bellpull_hw_specs::rxe::{Mminfo, QueueBuf};

use crate::dump::Dump;
use crate::pages::Pages;
use crate::seam::Protection;
use crate::{Result, uverbs};

const PRODUCER: usize = offset_of!(QueueBuf, producer_index);
const CONSUMER: usize = offset_of!(QueueBuf, consumer_index);

/// The process is either the producer or the consumer, and keeps its own index here.
pub(super) struct Ring {
    pages: Pages,
    shift: u32,
    mask: u32,
    index: u32,
}

impl Ring {
    /// Maps a ring, and checks that it can hold `depth` entries of `entry_len` bytes.
    pub fn map(
        uverbs: &uverbs::Context,
        place: Mminfo,
        depth: u32,
        entry_len: usize,
    ) -> Result<Self> {
        let len = place.size as usize;
        let room = len.checked_sub(size_of::<QueueBuf>());
        let too_small = || error!(DeviceFailed, "rxe made a ring too small for {depth} entries");
        let room = room.ok_or_else(too_small)? as u64;
        let pages = uverbs.map(place.offset, len, Protection::ReadWrite)?;
        let mut ring = Self { pages, shift: 0, mask: 0, index: 0 };
        ring.shift = ring.load(offset_of!(QueueBuf, log2_elem_size)).min(31);
        ring.mask = ring.load(offset_of!(QueueBuf, index_mask));
        // One entry always stays empty.
        let (entries, stride) = (u64::from(ring.mask) + 1, 1u64 << ring.shift);
        let fits = ring.mask >= depth && stride >= entry_len as u64 && entries * stride <= room;
        if fits && entries.is_power_of_two() { Ok(ring) } else { Err(too_small()) }
    }

    pub fn entries(&self) -> u32 {
        self.mask + 1
    }

    /// Moves past the next entry, and returns its index and address.
    pub fn advance(&mut self) -> (u32, *mut u8) {
        let index = self.index;
        self.index = (index + 1) & self.mask;
        (index, self.entry(index))
    }

    /// The address of an entry, which is within the ring whatever the index.
    pub fn entry(&self, index: u32) -> *mut u8 {
        let offset = size_of::<QueueBuf>() + (((index & self.mask) as usize) << self.shift);
        self.pages.as_ptr().wrapping_add(offset)
    }

    /// As the producer, releases the entries written so far.
    pub fn publish(&mut self) {
        self.store(PRODUCER);
    }

    /// As the producer, whether an entry was written since the last [`publish`](Self::publish).
    pub fn has_unpublished(&self) -> bool {
        self.load(PRODUCER) != self.index
    }

    /// As the consumer, acquires the next entry if there is one.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.load(PRODUCER) & self.mask != self.index
    }

    /// As the consumer, gives back the entries read so far.
    pub fn recycle(&mut self) {
        self.store(CONSUMER);
    }

    #[inline(always)]
    fn load(&self, offset: usize) -> u32 {
        // SAFETY: a word of the header, which `map` found to be within the mapping.
        unsafe { u32::load(self.pages.as_ptr().add(offset).cast()) }
    }

    fn store(&mut self, offset: usize) {
        // SAFETY: as in `load`.
        unsafe { u32::store(self.pages.as_ptr().add(offset).cast(), self.index) }
    }

    pub fn dump(&self, name: &str, to: &mut Dump) {
        let (entries, producer, consumer) =
            (self.entries(), self.load(PRODUCER), self.load(CONSUMER));
        to.line(format_args!(
            "rxe {name} ring: {entries} entries, producer {producer}, consumer {consumer}"
        ));
        let bytes = |entries: u32| (entries as usize) << self.shift;
        to.ring(&self.pages, self.entry(0), bytes(entries), bytes(self.index));
    }
}
