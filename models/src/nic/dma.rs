//! Rings and doorbell records: memory that the chip reaches without a key.

use std::sync::Arc;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Cause, GuestMemory, PageList, Refused};
use crate::user::Span;

/// Bytes of a process or of a guest. Accesses beyond them are cut short, and what its owner has
/// since unmapped is neither read nor written.
#[derive(Clone, Debug)]
pub(crate) struct Dma(Place);

#[derive(Clone, Debug)]
enum Place {
    Process(Span),
    Guest { memory: GuestMemory, pages: Arc<PageList>, start: u64, len: usize },
}

impl From<Span> for Dma {
    fn from(span: Span) -> Self {
        Self(Place::Process(span))
    }
}

impl Dma {
    /// The `len` bytes that begin `start` bytes into a guest's pages.
    pub(crate) fn paged(
        memory: &GuestMemory,
        pages: PageList,
        start: u64,
        len: usize,
    ) -> Result<Self, Refused> {
        let reason = format_args!("the page list is too short for {len} bytes at offset {start}");
        Cause::BadParameter.unless(pages.holds(start, len as u64), reason)?;
        Ok(Self(Place::Guest { memory: memory.clone(), pages: pages.into(), start, len }))
    }

    /// The `len` bytes at a bus address of a guest.
    pub(crate) fn contiguous(memory: &GuestMemory, address: u64, len: usize) -> Self {
        let pages = PageList::starting_at(address).into();
        Self(Place::Guest { memory: memory.clone(), pages, start: 0, len })
    }
}

impl Dma {
    pub(crate) fn len(&self) -> usize {
        match self.0 {
            Place::Process(span) => span.len(),
            Place::Guest { len, .. } => len,
        }
    }

    /// The part that starts at `offset` and is at most `len` long.
    pub(crate) fn part(&self, offset: usize, len: usize) -> Self {
        let (offset, len) = self.clip(offset, len);
        Self(match self.0.clone() {
            Place::Process(span) => Place::Process(span.part(offset, len)),
            Place::Guest { memory, pages, start, .. } => {
                Place::Guest { memory, pages, start: start + offset as u64, len }
            }
        })
    }

    fn clip(&self, offset: usize, len: usize) -> (usize, usize) {
        let offset = offset.min(self.len());
        (offset, len.min(self.len() - offset))
    }

    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) {
        let (offset, len) = self.clip(offset, to.len());
        match &self.0 {
            Place::Process(span) => span.read(offset, to),
            Place::Guest { memory, pages, start, .. } => {
                _ = pages.read(memory, start + offset as u64, &mut to[..len]);
            }
        }
    }

    pub(crate) fn get<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        self.read(offset, value.as_mut_bytes());
        value
    }

    pub(crate) fn write(&self, offset: usize, from: &(impl IntoBytes + Immutable + ?Sized)) {
        let (offset, len) = self.clip(offset, size_of_val(from));
        match &self.0 {
            Place::Process(span) => span.write(offset, from),
            Place::Guest { memory, pages, start, .. } => {
                _ = pages.write(memory, start + offset as u64, &from.as_bytes()[..len]);
            }
        }
    }

    /// Loads an aligned word whole, and before any later read. One that cannot be had reads 0.
    pub(crate) fn load(&self, offset: usize) -> u32 {
        match (&self.0, self.clip(offset, size_of::<u32>())) {
            (Place::Process(span), _) => span.load(offset),
            (Place::Guest { memory, pages, start, .. }, (offset, len @ 4)) => {
                let address = pages.address(start + offset as u64, len);
                address.and_then(|address| memory.load(address)).unwrap_or(0)
            }
            (Place::Guest { .. }, _) => 0,
        }
    }

    /// Writes an entry of a ring, and last of all its byte `owner`, which hands it over.
    pub(crate) fn publish(
        &self,
        offset: usize,
        entry: &(impl IntoBytes + Immutable),
        owner: usize,
    ) {
        if let Place::Process(span) = self.0 {
            return span.publish(offset, entry, owner);
        }
        // Each write to a guest is ordered behind those before it.
        let entry = entry.as_bytes();
        self.write(offset, &entry[..owner]);
        self.write(offset + owner + 1, &entry[owner + 1..]);
        self.write(offset + owner, &entry[owner]);
    }
}
