//! Where operations report their ends.
//!
//! A slot counts the parts that are still in flight. A request is a slot for one operation, and a
//! counter one for many. A slot is free again when its parts have ended and its handle is gone.

use std::collections::HashSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use bellpull_providers::error;

use crate::verbs::Buffer;
use crate::{Error, Outcome, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotId(pub(crate) u32);

/// How an operation ended: the word that it fetched, and the buffer that it held.
#[derive(Debug)]
pub struct Ended {
    pub(crate) result: Result<u64>,
    pub(crate) buffer: Option<Buffer>,
}

impl From<Result<u64>> for Ended {
    #[inline(always)]
    fn from(result: Result<u64>) -> Self {
        Self { result, buffer: None }
    }
}

impl From<Result<()>> for Ended {
    #[inline(always)]
    fn from(result: Result<()>) -> Self {
        result.map(|()| 0).into()
    }
}

/// An operation in flight, from [`Op::start`](crate::Op::start). Give it to
/// [`Worker::wait`](crate::Worker::wait) for its result.
///
/// Dropping it abandons the result and cancels nothing. Its buffer returns to its pool once the
/// device is done with it.
#[must_use = "use `post` for an operation whose end is of no interest"]
pub struct Request<T: Outcome> {
    pub(crate) handle: Handle,
    pub(crate) output: PhantomData<fn() -> T>,
}

/// Counts the [operations that name it](crate::Op::count) as they complete. It belongs to the
/// worker that [made](crate::Worker::counter) it.
///
/// ```
/// # use bellpull::{Access, Engine, EngineOptions};
/// # let engine = Engine::open(&EngineOptions::default())?;
/// # let memory = engine.allocate(4096)?;
/// # let grant = memory.grant(.., Access::READ | Access::WRITE)?;
/// # let mut worker = engine.worker()?;
/// # let id = worker.loopback()?;
/// # let key = worker.peer(id)?.unpack(&grant.pack())?;
/// let counter = worker.counter();
/// for word in 0..3 {
///     worker.peer(id)?.put(&key, 8 * word, 7u64).count(&counter)?;
/// }
/// worker.wait_for_count(&counter, 3)?;
/// assert_eq!(memory.load(16)?, 7);
/// # Ok::<(), bellpull::Error>(())
/// ```
#[derive(Debug)]
pub struct Counter(pub(crate) Handle);

/// A claim on a slot, which the slot can tell is gone.
#[derive(Debug)]
pub(crate) struct Handle {
    slot: SlotId,
    claim: Arc<()>,
}

#[derive(Default)]
pub(crate) struct Slot {
    claim: Arc<()>,
    in_use: bool,
    /// The worker itself has a claim.
    held: bool,
    parts: u32,
    /// A counter that its end adds to.
    pub counter: Option<SlotId>,
    /// The caller's name for it in events.
    pub id: Option<u64>,
    /// Where in the fetched word the value starts.
    pub shift: u8,
    /// The fetched word, or a counter's count.
    pub value: u64,
    pub buffer: Option<Buffer>,
    pub error: Option<Error>,
}

#[derive(Default)]
pub(crate) struct Slots {
    all: Vec<Slot>,
    free: Vec<SlotId>,
}

impl Slot {
    /// Adds what its operation had at once to what completions bring.
    pub fn absorb(&mut self, value: u64, buffer: Option<Buffer>) {
        self.value |= value;
        self.buffer = self.buffer.take().or(buffer);
    }
}

impl Slots {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// A slot that the worker holds, with one part: the issuing of its operation.
    pub fn open(&mut self) -> SlotId {
        if self.free.is_empty() {
            self.replenish();
        }
        let id = self.free.pop().unwrap_or(SlotId(0));
        let slot = &mut self[id];
        (slot.in_use, slot.held, slot.parts) = (true, true, 1);
        id
    }

    /// Growing when a sweep finds little keeps sweeps to a constant cost for each operation.
    #[cold]
    fn replenish(&mut self) {
        self.sweep();
        if self.free.len() <= self.all.len() / 4 {
            let (old, new) = (self.all.len(), 2 * self.all.len() + 16);
            self.all.resize_with(new, Slot::default);
            self.free.extend((old as u32..new as u32).rev().map(SlotId));
        }
    }

    pub fn add_part(&mut self, id: SlotId) {
        self[id].parts += 1;
    }

    /// Ends one part. If that was the last, returns the caller's id for an event.
    pub fn end_part(&mut self, id: SlotId, error: Option<&Error>) -> Option<u64> {
        let slot = &mut self[id];
        if slot.error.is_none() {
            slot.error = error.cloned();
        }
        slot.parts -= 1;
        if slot.parts > 0 {
            return None;
        }
        let event = slot.id.filter(|_| Arc::strong_count(&slot.claim) > 1);
        if let Some(counter) = slot.counter.take() {
            let error = slot.error.take();
            self[counter].value += u64::from(error.is_none());
            self.end_part(counter, error.as_ref());
        }
        self.free_if_unwanted(id);
        event
    }

    pub fn has_ended(&self, id: SlotId) -> bool {
        self[id].parts == 0
    }

    /// Passes the worker's claim to a handle.
    pub fn hand_over(&mut self, slot: SlotId) -> Handle {
        self[slot].held = false;
        Handle { slot, claim: self[slot].claim.clone() }
    }

    pub fn find(&self, handle: &Handle) -> Result<SlotId> {
        match self.all.get(handle.slot.0 as usize) {
            Some(slot) if Arc::ptr_eq(&slot.claim, &handle.claim) => Ok(handle.slot),
            _ => Err(error!(InvalidInput, "the request or counter belongs to another worker")),
        }
    }

    /// Passes a handle's claim back to the worker.
    pub fn take_back(&mut self, handle: Handle) -> Result<SlotId> {
        self.find(&handle).inspect(|&id| self[id].held = true)
    }

    /// Takes the result from a slot that the worker holds and whose parts have ended.
    pub fn close(&mut self, id: SlotId) -> Ended {
        let slot = &mut self[id];
        let result = slot.error.take().map_or(Ok(slot.value >> slot.shift), Err);
        let ended = Ended { result, buffer: slot.buffer.take() };
        self.abandon(id);
        ended
    }

    /// Gives up the worker's claim.
    pub fn abandon(&mut self, id: SlotId) {
        self[id].held = false;
        self.free_if_unwanted(id);
    }

    /// Frees the slots, and so the buffers, of requests that were dropped after they had ended.
    pub fn sweep(&mut self) {
        (0..self.all.len() as u32).for_each(|index| self.free_if_unwanted(SlotId(index)));
    }

    /// The callers' ids of the requests that still have a slot.
    pub fn ids(&self) -> HashSet<u64> {
        self.all.iter().filter_map(|slot| slot.id).collect()
    }

    fn free_if_unwanted(&mut self, id: SlotId) {
        let slot = &mut self[id];
        if slot.in_use && !slot.held && slot.parts == 0 && Arc::strong_count(&slot.claim) == 1 {
            (slot.in_use, slot.id, slot.shift, slot.value) = (false, None, 0, 0);
            (slot.buffer, slot.error) = (None, None);
            self.free.push(id);
        }
    }
}

impl std::ops::Index<SlotId> for Slots {
    type Output = Slot;

    fn index(&self, id: SlotId) -> &Slot {
        &self.all[id.0 as usize]
    }
}

impl std::ops::IndexMut<SlotId> for Slots {
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        &mut self.all[id.0 as usize]
    }
}

impl<T: Outcome> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({})", self.handle.slot.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dropped_handles_give_their_slots_back_whenever_they_go() {
        let mut slots = Slots::default();
        let kept = slots.open();
        let kept = slots.hand_over(kept);
        for round in 0..10_000 {
            let id = slots.open();
            let handle = slots.hand_over(id);
            let late = (round % 2 == 0).then_some(handle);
            slots.end_part(id, None);
            drop(late);
        }
        assert_eq!(slots.len(), 16);
        assert!(!slots.has_ended(slots.find(&kept).unwrap()));
        assert!(Slots::default().find(&kept).is_err());
    }
}
