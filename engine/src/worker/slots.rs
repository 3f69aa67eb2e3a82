//! Where operations report their ends.
//!
//! A slot counts its *parts*: the lanes on which it waits for a WR to be placed. A request is a slot
//! for one operation, and a counter is a slot for many.
//!
//! Each slot has exactly one [`Handle`], which moves from the free list to whoever opens the slot,
//! and back. So starting an operation and waiting for it touch no reference count. Only a handle
//! that is dropped has more to do: it finds its way back through a locked list.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Index, IndexMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use bellpull_base::error;
use bellpull_base::os::Process;

use crate::control::{Inbox, ReplyTo};
use crate::transport::SlotId;
use crate::verbs::Buffer;
use crate::{Error, Result, lock};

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

/// The ownership of one slot. It is one word, so that a request stays in a register.
pub(crate) struct Handle(ManuallyDrop<Box<Ticket>>);

struct Ticket {
    slot: SlotId,
    /// Where it goes if its handle is dropped. This also tells whose slot it is.
    dropped: Weak<Dropped>,
    /// Present while its handle is the request of an errand.
    claim: Option<Arc<Claim>>,
}

/// Ties a request to its errand, which keeps the result, and must hear if nobody wants that.
pub(super) struct Claim {
    /// The errand's number.
    pub errand: u64,
    is_given_up: AtomicBool,
    pub reply_to: ReplyTo,
}

impl Claim {
    pub fn new(errand: u64, inbox: &Arc<Inbox>) -> Arc<Self> {
        Arc::new(Self {
            errand,
            is_given_up: false.into(),
            reply_to: ReplyTo::errand(inbox, errand),
        })
    }

    /// Has the worker call the errand off, when it is next driven.
    pub fn give_up(&self) {
        // The mail publishes this.
        self.is_given_up.store(true, Ordering::Relaxed);
        self.reply_to.wake();
    }

    pub fn is_given_up(&self) -> bool {
        self.is_given_up.load(Ordering::Relaxed)
    }
}

/// The tickets of one worker whose handles were dropped, on any thread.
struct Dropped {
    /// Whether `tickets` has any. It is written under that lock, and read without it.
    any: AtomicBool,
    #[allow(clippy::vec_box, reason = "each box becomes a handle again, with no allocation")]
    tickets: Mutex<Vec<Box<Ticket>>>,
    process: Process,
}

impl Handle {
    fn new(ticket: Box<Ticket>) -> Self {
        Self(ManuallyDrop::new(ticket))
    }

    #[inline(always)]
    pub fn slot(&self) -> SlotId {
        self.0.slot
    }

    pub(super) fn set_claim(&mut self, claim: Arc<Claim>) {
        self.0.claim = Some(claim);
    }

    pub(super) fn claim(&self) -> Option<&Claim> {
        self.0.claim.as_deref()
    }

    pub(super) fn take_claim(&mut self) -> Option<Arc<Claim>> {
        self.0.claim.take()
    }
}

impl Drop for Handle {
    // If the call took the handle's address, a request could not stay in a register.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.give_back();
    }
}

impl Ticket {
    #[cold]
    #[inline(never)]
    fn give_back(mut self: Box<Self>) {
        // A forked child may have copied the lock while another thread held it.
        if let Some(dropped) = self.dropped.upgrade().filter(|it| it.process.is_current()) {
            let (claim, mut tickets) = (self.claim.take(), lock(&dropped.tickets));
            tickets.push(self);
            dropped.any.store(true, Ordering::Relaxed);
            drop(tickets);
            claim.inspect(|claim| claim.give_up());
        }
    }
}

impl Dropped {
    fn pop(&self) -> Option<Handle> {
        let mut tickets = self.process.is_current().then(|| lock(&self.tickets))?;
        let ticket = tickets.pop();
        self.any.store(!tickets.is_empty(), Ordering::Relaxed);
        ticket.map(Handle::new)
    }
}

#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Slot {
    parts: u32,
    /// The counter that its end adds to.
    counter: Option<SlotId>,
    /// Where in the fetched word the value starts, in bits.
    shift: u8,
    /// Its end is an event with `id`.
    has_id: bool,
    /// Its end may call for more than a count: it has had an id or a buffer, or is abandoned.
    has_extras: bool,
    id: u64,
    /// The fetched word, or how many operations a counter has been given, complete or not.
    value: u64,
    buffer: Option<Buffer>,
    error: Option<Error>,
    /// Its handle, while it has parts and nobody wants its result.
    abandoned: Option<Handle>,
}

impl Slot {
    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.parts == 0
    }

    #[inline(always)]
    pub fn add_parts(&mut self, parts: u32) {
        self.parts += parts;
    }

    /// Replaces the one part that it was [opened with](Slots::open_with_part).
    #[inline(always)]
    pub fn set_parts(&mut self, parts: u32) {
        self.parts = parts;
    }

    #[inline(always)]
    pub fn set_shift(&mut self, bits: usize) {
        self.shift = bits as u8;
    }

    /// Makes its end an event.
    #[inline(always)]
    pub fn set_id(&mut self, id: u64) {
        (self.has_id, self.has_extras, self.id) = (true, true, id);
    }

    /// Adds what its operation had at once to what completions bring.
    #[inline(always)]
    pub fn absorb(&mut self, value: u64, buffer: Option<Buffer>) {
        self.value |= value;
        if buffer.is_some() {
            (self.has_extras, self.buffer) = (true, buffer);
        }
    }

    pub fn take_buffer(&mut self) -> Option<Buffer> {
        self.buffer.take()
    }

    #[cold]
    fn take_error(&mut self) -> Result<u64> {
        self.error.take().map_or(Ok(0), Err)
    }

    /// Keeps the first error only.
    #[cold]
    pub fn fail(&mut self, error: &Error) {
        self.error.get_or_insert_with(|| error.clone());
    }

    /// Counts an operation that was complete as soon as it was issued.
    #[inline(always)]
    pub fn count_one(&mut self) {
        self.value += 1;
    }

    /// Gives a counter an operation, which it counts when that one part ends.
    #[inline(always)]
    pub fn count_later(&mut self) {
        self.value += 1;
        self.parts += 1;
    }

    /// A counter's count, or the error of its first operation to fail. Each operation in flight is
    /// one part, so those that are complete are the rest.
    #[inline]
    pub fn count(&self) -> Result<u64> {
        self.error.clone().map_or(Ok(self.value - u64::from(self.parts)), Err)
    }
}

pub(crate) struct Slots {
    all: Vec<Slot>,
    free: Vec<Handle>,
    dropped: Arc<Dropped>,
    /// What its tickets hold, to compare with.
    identity: Weak<Dropped>,
}

impl Default for Slots {
    fn default() -> Self {
        let (any, tickets) = Default::default();
        let dropped = Arc::new(Dropped { any, tickets, process: Process::current() });
        let identity = Arc::downgrade(&dropped);
        let mut slots = Self { all: Vec::new(), free: Vec::new(), identity, dropped };
        slots.grow();
        slots
    }
}

impl Slots {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    /// A blank slot, with no parts.
    #[inline(always)]
    pub fn open(&mut self) -> Handle {
        let handle = self.open_with_part();
        self[handle.slot()].set_parts(0);
        handle
    }

    /// A blank slot with one part. Free slots are kept so, and a routine operation thus starts
    /// without touching its slot.
    #[inline(always)]
    pub fn open_with_part(&mut self) -> Handle {
        match self.free.pop() {
            Some(handle) => handle,
            None => self.replenish(),
        }
    }

    #[cold]
    #[inline(never)]
    fn replenish(&mut self) -> Handle {
        self.reclaim();
        loop {
            match self.free.pop() {
                Some(handle) => return handle,
                None => self.grow(),
            }
        }
    }

    /// Doubles the slots. Both lists get room for every handle, so only this function allocates.
    fn grow(&mut self) {
        let (old, new) = (self.all.len(), 2 * self.all.len() + 16);
        self.all.resize_with(new, || Slot { parts: 1, ..Slot::default() });
        self.free.reserve_exact(new);
        if self.dropped.process.is_current() {
            lock(&self.dropped.tickets).reserve_exact(new);
        }
        let ticket = |slot| Ticket {
            slot: SlotId(slot as u32),
            dropped: self.identity.clone(),
            claim: None,
        };
        self.free.extend((old..new).rev().map(|slot| Handle::new(Box::new(ticket(slot)))));
    }

    /// The slot of a handle that a user brings.
    #[inline(always)]
    pub fn find(&self, handle: &Handle) -> Result<SlotId> {
        #[cold]
        fn foreign() -> Error {
            error!(InvalidInput, "the request or counter belongs to another worker")
        }
        if handle.0.dropped.ptr_eq(&self.identity) { Ok(handle.slot()) } else { Err(foreign()) }
    }

    /// How a slot has ended, or `None` if it has not.
    pub fn status(&self, id: SlotId) -> Option<Result<(), &Error>> {
        self[id].has_ended().then(|| self[id].error.as_ref().map_or(Ok(()), Err))
    }

    /// Ends one part, with `error` if it failed. If that ends a request that has an id, returns it.
    #[inline(always)]
    pub fn end_part(&mut self, id: SlotId, error: Option<&Error>) -> Option<u64> {
        let slot = &mut self[id];
        if let Some(error) = error {
            slot.fail(error);
        }
        slot.parts -= 1;
        if slot.has_extras && slot.has_ended() { self.conclude(id) } else { None }
    }

    #[inline(never)]
    fn conclude(&mut self, id: SlotId) -> Option<u64> {
        if let Some(handle) = self[id].abandoned.take() {
            self.release(handle);
            return None;
        }
        // If the request was dropped, its buffer goes back to its pool now, and there is no event.
        self.reclaim();
        Some(self[id].id).filter(|_| self[id].has_id)
    }

    /// Gives up a slot, whose end then adds to `counter`.
    pub fn count_in(&mut self, handle: Handle, counter: SlotId) {
        self[counter].count_later();
        self[handle.slot()].counter = Some(counter);
        self.abandon(handle);
    }

    /// Keeps the end of a slot from being an event, since its owner is about to wait for it.
    #[inline(always)]
    pub fn silence(&mut self, handle: &Handle) {
        self[handle.slot()].has_id = false;
    }

    /// Takes the result of a slot that has ended, and frees the slot.
    #[inline(always)]
    pub fn close(&mut self, handle: Handle) -> Ended {
        let slot = &mut self[handle.slot()];
        let result = match slot.error.is_none() {
            true => Ok(slot.value >> slot.shift),
            false => slot.take_error(),
        };
        let ended = Ended { result, buffer: slot.buffer.take() };
        (slot.parts, slot.value) = (1, 0);
        (slot.shift, slot.has_id, slot.has_extras) = (0, false, false);
        self.free.push(handle);
        ended
    }

    /// Gives up a slot. It is freed once it has ended.
    pub fn abandon(&mut self, handle: Handle) {
        let slot = &mut self[handle.slot()];
        if slot.has_ended() {
            self.release(handle);
        } else {
            (slot.has_id, slot.has_extras, slot.abandoned) = (false, true, Some(handle));
        }
    }

    fn release(&mut self, handle: Handle) {
        let counter = self[handle.slot()].counter.take();
        let Ended { result, .. } = self.close(handle);
        if let Some(counter) = counter {
            self.end_part(counter, result.err().as_ref());
        }
    }

    /// Abandons the slots whose handles were dropped, and so frees the buffers of those that ended.
    #[inline]
    pub fn reclaim(&mut self) {
        while self.dropped.any.load(Ordering::Relaxed)
            && let Some(handle) = self.dropped.pop()
        {
            self.abandon(handle);
        }
    }

    /// The ids of the requests that their users still hold.
    pub fn request_ids(&mut self) -> impl Iterator<Item = u64> {
        self.reclaim();
        self.all.iter().filter(|slot| slot.has_id).map(|slot| slot.id)
    }
}

impl Index<SlotId> for Slots {
    type Output = Slot;

    #[inline(always)]
    fn index(&self, id: SlotId) -> &Slot {
        self.all.get(id.0 as usize).unwrap_or_else(|| no_such_slot())
    }
}

impl IndexMut<SlotId> for Slots {
    #[inline(always)]
    fn index_mut(&mut self, id: SlotId) -> &mut Slot {
        self.all.get_mut(id.0 as usize).unwrap_or_else(|| no_such_slot())
    }
}

/// Unlike the usual panic for an index, this keeps no values in registers for its message.
#[cold]
fn no_such_slot() -> ! {
    unreachable!("only `Slots` makes a `SlotId`")
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.slot().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn dropped_handles_give_their_slots_back_whenever_they_go() {
        let mut slots = Slots::default();
        let kept = slots.open();
        slots[kept.slot()].add_parts(1);
        for round in 0..10_000 {
            let handle = slots.open();
            let id = handle.slot();
            slots[id].add_parts(1);
            let late = (round % 2 == 0).then_some(handle);
            slots.end_part(id, None);
            drop(late);
        }
        assert_eq!(slots.len(), 16);
        assert!(!slots[slots.find(&kept).unwrap()].has_ended());
        assert!(Slots::default().find(&kept).is_err());
    }

    /// What becomes of an operation's handle before its parts end.
    #[derive(Clone, Copy, Debug, PartialEq)]
    enum Fate {
        Kept,
        Dropped,
        Counted,
    }

    proptest! {
        /// Operations have a part on each of some lanes, and the parts end in any order.
        #[test]
        fn each_operation_ends_once_and_leaves_its_slot_blank(
            (fates, parts) in prop::collection::vec(
                (prop::sample::select(&[Fate::Kept, Fate::Dropped, Fate::Counted][..]), 1..4usize),
                1..30,
            )
            .prop_flat_map(|operations| {
                let parts = operations.iter().enumerate().flat_map(|(id, it)| vec![id; it.1]);
                let fates = Vec::from_iter(operations.iter().map(|it| it.0));
                (Just(fates), Just(Vec::from_iter(parts)).prop_shuffle())
            }),
            failing in 0..100usize,
        ) {
            let (mut slots, error) = (Slots::default(), error!(PeerFailed, "planted"));
            let (counter, mut kept, mut ids) = (slots.open(), Vec::new(), Vec::new());
            for (id, &fate) in fates.iter().enumerate() {
                let handle = slots.open();
                let slot = &mut slots[handle.slot()];
                slot.add_parts(parts.iter().filter(|&&part| part == id).count() as u32);
                slot.absorb(id as u64, None);
                slot.set_id(id as u64);
                ids.push(handle.slot());
                match fate {
                    Fate::Kept => kept.push((id, handle)),
                    Fate::Dropped => drop(handle),
                    Fate::Counted => slots.count_in(handle, counter.slot()),
                }
            }

            let mut events = Vec::new();
            for (place, &id) in parts.iter().enumerate() {
                let event = slots.end_part(ids[id], (place == failing).then_some(&error));
                let is_due = fates[id] == Fate::Kept && !parts[place + 1..].contains(&id);
                prop_assert_eq!(event, is_due.then_some(id as u64));
                events.extend(event);
            }

            let failed = parts.get(failing).copied();
            let counted = fates.iter().filter(|&&fate| fate == Fate::Counted).count() as u64;
            let is_spoilt = failed.is_some_and(|id| fates[id] == Fate::Counted);
            prop_assert_eq!(slots[counter.slot()].count().ok(), (!is_spoilt).then_some(counted));
            for (id, handle) in kept {
                let result = slots.close(handle).result.ok();
                prop_assert_eq!(result, (failed != Some(id)).then_some(id as u64));
            }
            drop(counter);
            slots.reclaim();
            prop_assert_eq!(slots.free.len(), slots.len());
            let is_blank = |it: &Slot| (it.parts, it.value) == (1, 0) && !it.has_extras && !it.has_id;
            prop_assert!(slots.all.iter().all(|it| is_blank(it) && it.error.is_none()));
        }
    }
}
