//! The bounds on what a guest can make the firmware hold.

use std::cell::Cell;
use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::rc::Rc;

use super::Result;
use crate::bnxt::pbl::Pbl;
use crate::nic::{Cause, Dma, GuestMemory, PageList, Refused};

/// Objects of one kind, by id. Ids go round, so that a stale one seldom names a new object.
#[derive(Debug)]
pub(super) struct Objects<T> {
    /// What the log calls one.
    name: &'static str,
    ids: RangeInclusive<u32>,
    capacity: u32,
    last: u32,
    by_id: HashMap<u32, T>,
}

impl<T> Objects<T> {
    pub(super) fn new(name: &'static str, ids: RangeInclusive<u32>, capacity: u32) -> Self {
        Self { name, last: *ids.end(), ids, capacity, by_id: HashMap::new() }
    }

    /// An id for the next object, if there is room for one.
    pub(super) fn free_id(&mut self) -> Result<u32> {
        let Self { name, capacity, .. } = *self;
        let ids = (self.last + 1..=*self.ids.end()).chain(self.ids.clone());
        let has_room = self.by_id.len() < capacity as usize;
        let free = ids.take_while(|_| has_room).find(|id| !self.by_id.contains_key(id));
        let full = || Cause::Exhausted.because(format_args!("the card has no {name} left"));
        self.last = free.ok_or_else(full)?;
        Ok(self.last)
    }

    pub(super) fn insert(&mut self, id: u32, object: T) {
        self.by_id.insert(id, object);
    }

    pub(super) fn add(&mut self, object: T) -> Result<u32> {
        self.free_id().inspect(|&id| self.insert(id, object))
    }

    pub(super) fn contains(&self, id: u32) -> bool {
        self.by_id.contains_key(&id)
    }

    pub(super) fn get(&self, id: u32) -> Result<&T> {
        self.by_id.get(&id).ok_or_else(|| missing(self.name, id))
    }

    pub(super) fn get_mut(&mut self, id: u32) -> Result<&mut T> {
        self.by_id.get_mut(&id).ok_or_else(|| missing(self.name, id))
    }

    pub(super) fn remove(&mut self, id: u32) -> Result<T> {
        self.by_id.remove(&id).ok_or_else(|| missing(self.name, id))
    }

    /// Removes an object, unless `is_in_use` says that another refers to it.
    pub(super) fn remove_unused(&mut self, id: u32, is_in_use: impl Fn(&T) -> bool) -> Result<T> {
        let reason = format_args!("{} {id:#x} is still in use", self.name);
        Cause::Busy.unless(!is_in_use(self.get(id)?), reason)?;
        self.remove(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &T)> {
        self.by_id.iter().map(|(&id, object)| (id, object))
    }

    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.by_id.values_mut()
    }
}

fn missing(name: &str, id: u32) -> Refused {
    Cause::NoSuchObject.because(format_args!("there is no {name} {id:#x}"))
}

/// How much of the host's memory RoCE's queue pairs, and the page lists of all its queues and keys,
/// may take. A card leaves those in the guest's memory, while the model keeps its own.
#[derive(Debug)]
pub(super) struct Budget {
    memory: GuestMemory,
    free: Rc<Cell<u64>>,
}

/// A share of the budget. Dropping it gives the share back.
#[derive(Debug)]
pub(super) struct Charge {
    bytes: u64,
    free: Rc<Cell<u64>>,
}

impl Budget {
    /// That is the page lists of 128 GiB.
    pub(super) const BYTES: u64 = 256 << 20;

    pub(super) fn new(memory: &GuestMemory) -> Self {
        Self { memory: memory.clone(), free: Rc::new(Self::BYTES.into()) }
    }

    pub(super) fn charge(&self, bytes: u64) -> Result<Charge> {
        let reason =
            format_args!("the card has no room for {bytes} more bytes of contexts and page lists");
        Cause::Exhausted.unless(bytes <= self.free.get(), reason)?;
        self.free.set(self.free.get() - bytes);
        Ok(Charge { bytes, free: self.free.clone() })
    }

    /// Pays for a list of so many pages.
    pub(super) fn charge_pages(&self, count: u64) -> Result<Charge> {
        self.charge(count * size_of::<u64>() as u64)
    }

    /// The pages that hold `len` bytes whose first is at `address`.
    pub(super) fn list(&self, pbl: Pbl, address: u64, len: u64) -> Result<(PageList, Charge)> {
        let count = pbl.pages(address, len)?;
        let charge = self.charge_pages(count)?;
        Ok((pbl.read(&self.memory, count)?, charge))
    }

    pub(super) fn ring(&self, pbl: Pbl, len: usize) -> Result<(Dma, Charge)> {
        let charge = self.charge_pages(pbl.pages(0, len as u64)?)?;
        Ok((pbl.ring(&self.memory, len)?, charge))
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.free.set(self.free.get() + self.bytes);
    }
}
