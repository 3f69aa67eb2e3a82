//! Atomics on one value.
//!
//! Devices add to and compare-and-swap whole 64-bit words. Everything else is a loop of
//! compare-and-swaps on the word that holds the value, which changes none of its other bytes.

use std::time::Instant;

use bellpull_base::{clock, error};

use super::op::Issue;
use super::transfer::OneWord;
use super::{Op, OpKind, Peer, path};
use crate::engine::require_atomics;
use crate::import::Import;
use crate::transport::{Sender, SlotId, Wr};
use crate::verbs::{Access, Buffer, Remote, Request, Sink};
use crate::worker::{Ended, Job, LinkMut, Posting};
use crate::{Path, Reduce, RemoteKey, Result, Scalar, View};

impl Peer<'_> {
    /// Adds to the aligned 64-bit word at `offset`, wrapping, and yields what it held.
    #[doc(alias("ucp_atomic_op_nbx", "UCP_ATOMIC_OP_ADD"))]
    #[inline(always)]
    pub fn fetch_add<'a>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        value: u64,
    ) -> Op<'a, impl OpKind<Output = u64> + use<'a>> {
        self.atomic(key, offset, Reduce::Sum, value)
    }

    /// Stores `new` in the aligned 64-bit word at `offset` if it holds `expected`. Either way it
    /// yields what the word held.
    #[doc(alias = "UCP_ATOMIC_OP_CSWAP")]
    #[inline(always)]
    pub fn compare_swap<'a>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        expected: u64,
        new: u64,
    ) -> Op<'a, impl OpKind<Output = u64> + use<'a>> {
        self.atomic_compare_swap(key, offset, expected, new)
    }

    /// Combines the aligned value at `offset` with `value`, and yields what it was. The type of
    /// `value` gives its width, and a bare `1` is an `i32`.
    ///
    /// A NIC writes back the whole word that holds a narrower value. So a put to the same word at
    /// the same moment can be lost, though another atomic cannot.
    #[inline(always)]
    pub fn atomic<'a, T: Scalar>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        op: Reduce,
        value: T,
    ) -> Op<'a, impl OpKind<Output = T> + use<'a, T>> {
        Op::new(self, Atomic { key: &key.import, offset, change: Change::Reduce(op, value) })
    }

    /// As [`compare_swap`](Self::compare_swap), for any aligned value. It compares bits.
    #[inline(always)]
    pub fn atomic_compare_swap<'a, T: Scalar>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        expected: T,
        new: T,
    ) -> Op<'a, impl OpKind<Output = T> + use<'a, T>> {
        Op::new(self, Atomic { key: &key.import, offset, change: Change::Swap { expected, new } })
    }
}

pub(super) struct Atomic<'a, T> {
    pub key: &'a Import,
    pub offset: usize,
    pub change: Change<T>,
}

#[derive(Clone, Copy)]
pub(super) enum Change<T> {
    Reduce(Reduce, T),
    Swap { expected: T, new: T },
}

/// What a device can do to a word.
#[derive(Clone, Copy)]
pub(super) enum Native {
    Add(u64),
    Swap { expected: u64, new: u64 },
}

impl Native {
    #[inline(always)]
    fn request(self, previous: Sink<'static>, word: Remote) -> Request<Sink<'static>> {
        match self {
            Self::Add(value) => Request::fetch_add(previous, word, value),
            Self::Swap { expected, new } => Request::compare_swap(previous, word, expected, new),
        }
    }

    /// Posts it as a routine WR if it can, and then stores the WR's number in `latest`.
    #[inline(always)]
    pub fn post_routine(
        self,
        sender: &mut Sender<'_>,
        latest: &mut u64,
        word: Remote,
        wr: Wr,
    ) -> bool {
        let wr = Wr { bytes: 8, fetches: true, ..wr };
        let is_posted = sender.takes(wr, 0)
            && sender.fetch_word(wr, 8, |sink| self.request(sink, word)).is_ok();
        if is_posted {
            *latest = sender.lane().window().posted();
        }
        is_posted
    }

    /// Posts it on `word`, which is in the range of `key` or is its lock.
    pub fn post(
        self,
        op: &mut Posting<'_>,
        key: &Import,
        word: Remote,
        slot: Option<SlotId>,
    ) -> Result<()> {
        let wr = Wr { slot, bytes: 8, ..op.wr() };
        op.post_atomic(key, wr, |previous| self.request(previous, word))
    }

    /// As [`post`](Self::post), and waits for what the word held.
    pub fn run(self, op: &mut Posting<'_>, key: &Import, word: Remote) -> Result<u64> {
        let step = op.step(|op, slot| self.post(op, key, word, Some(slot)))?;
        op.finish(step).result
    }
}

impl<T: Scalar> Change<T> {
    /// The one WR that makes it, for a value `shift` bits into its word.
    #[inline(always)]
    fn native(self, shift: usize) -> Option<Native> {
        // A carry out of the word's last value goes nowhere.
        let is_last = shift + 8 * size_of::<T>() == 64;
        match self {
            Self::Reduce(Reduce::Sum, value) if T::IS_INTEGER && is_last => {
                Some(Native::Add(value.to_word() << shift))
            }
            Self::Reduce(Reduce::NoOp, _) => Some(Native::Add(0)),
            Self::Swap { expected, new } if size_of::<T>() == 8 => {
                Some(Native::Swap { expected: expected.to_word(), new: new.to_word() })
            }
            _ => None,
        }
    }

    /// `word`, with the value at `shift` changed.
    #[inline(always)]
    pub fn apply(self, word: u64, shift: usize) -> u64 {
        let old = T::from_word(word >> shift);
        let new = match self {
            Self::Reduce(op, value) => T::reduce(op, old, value),
            Self::Swap { expected, new } if old.to_word() == expected.to_word() => new,
            Self::Swap { .. } => old,
        };
        word ^ (old.to_word() ^ new.to_word()) << shift
    }

    #[inline(always)]
    fn make_directly(self, view: View<'_>, word: usize, shift: usize) -> Result<u64> {
        let previous = match self.native(shift) {
            Some(Native::Add(value)) => view.fetch_add(word, value),
            Some(Native::Swap { expected, new }) => view.compare_swap(word, expected, new),
            None => view.update(word, |seen| self.apply(seen, shift)),
        };
        previous.map(|word| word >> shift)
    }

    #[inline(always)]
    fn check(self) -> Result<()> {
        match self {
            Self::Reduce(op, _) if !T::IS_INTEGER => op.check::<T>(),
            _ => Ok(()),
        }
    }
}

impl<T: Scalar> OpKind for Atomic<'_, T> {
    type Output = T;
}

impl<T: Scalar> Issue for Atomic<'_, T> {
    const FETCHES: bool = true;

    #[inline(always)]
    fn through_mapping(&mut self, link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        let Self { key, offset, change } = *self;
        let is_admitted = offset.is_multiple_of(size_of::<T>())
            && key.direct_atomics.admits(offset & !7, 8)
            && link.admits_cpu_atomics(key);
        if !is_admitted || change.check().is_err() {
            return None;
        }
        link.count_operation();
        link.count_mapped_bytes(size_of::<T>());
        Some(change.make_directly(View(key), offset & !7, 8 * (offset & 7)))
    }

    #[inline(always)]
    fn post_routine(self, link: &mut LinkMut<'_>, wr: Wr) -> Result<Option<Buffer>, Self> {
        let Self { key, offset, change } = self;
        let (word, shift) = (offset & !7, 8 * (offset & 7));
        if offset.is_multiple_of(size_of::<T>())
            && key.posted_atomics.admits(word, 8)
            && link.admits_rdma(key, key.has_cpu_atomics)
            && let Some(native) = change.native(shift)
            && let Some((mut sender, latest)) = link.atomic_sender(key)
            && native.post_routine(&mut sender, latest, key.first.at(word as u64), wr)
        {
            if let (Some(slot), 1..) = (wr.slot, shift) {
                link.slots()[slot].set_shift(shift);
            }
            return Ok(None);
        }
        Err(self)
    }

    fn issue(self, op: &mut Posting<'_>) -> Ended {
        self.make(op).into()
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let Self { key, offset, change } = *self;
        change.check()?;
        check(link, key, Access::ATOMIC, offset, size_of::<T>(), size_of::<T>())?;
        let job =
            || OneWord::atomic(link, key, move |op, key| Atomic { key, offset, change }.make(op));
        change.native(8 * (offset & 7)).map(|_| job()).transpose()
    }
}

impl<T: Scalar> Atomic<'_, T> {
    fn make(self, op: &mut Posting<'_>) -> Result<u64> {
        let Self { key, offset, change } = self;
        change.check()?;
        check(&op.link, key, Access::ATOMIC, offset, size_of::<T>(), size_of::<T>())?;
        let (word, shift) = (offset & !7, 8 * (offset & 7));
        if let Some(view) = mapping(op, key)? {
            op.on_copy(size_of::<T>());
            return change.make_directly(view, word, shift);
        }
        let word = key.first.at(word as u64);
        if let Some(native) = change.native(shift) {
            if let Some(slot) = op.slot() {
                op.link.slots()[slot].set_shift(shift);
            }
            return native.post(op, key, word, op.slot()).map(|()| 0);
        }
        // A wrong guess changes nothing, and fetches a better one.
        let (mut guess, deadline) = (0, op.contention_deadline());
        loop {
            let native = Native::Swap { expected: guess, new: change.apply(guess, shift) };
            match native.run(op, key, word)? {
                found if found == guess || change.apply(found, shift) == found => {
                    return Ok(found >> shift);
                }
                found => guess = found,
            }
            // Every attempt has come back, and lost.
            check_contention(&op.link, deadline).inspect_err(|_| op.forget_posts())?;
        }
    }
}

/// As [`path::check`], for atomics on elements of `width` bytes.
pub(super) fn check(
    link: &LinkMut<'_>,
    key: &Import,
    right: Access,
    offset: usize,
    len: usize,
    width: usize,
) -> Result<()> {
    link.check_owner(key.owner)?;
    key.check_aligned(right, offset, len, width)?;
    let by_cpu = key.has_cpu_atomics && link.path() != Path::Rdma;
    if by_cpu { Ok(()) } else { require_device_atomics(link) }
}

/// As [`path::mapping`]. The CPU first waits for the key's atomics that are in flight.
pub(super) fn mapping<'k>(op: &mut Posting<'_>, key: &'k Import) -> Result<Option<View<'k>>> {
    let Some(view) = path::mapping(op, key, key.key.cpu_atomics)? else { return Ok(None) };
    op.await_no_atomics(key).map(|()| Some(view))
}

/// Checks that the device on which the link's atomics leave has any, and leads to the peer's first.
pub(super) fn require_device_atomics(link: &LinkMut<'_>) -> Result<()> {
    if link.rdma().primary().is_some_and(|lane| lane.remote_device() != 0) {
        return Err(error!(
            Unreachable,
            "{}: the way to the NIC that serves its atomics is down",
            link.name()
        ));
    }
    link.cqs().take(1).try_for_each(|cq| require_atomics(cq.device()))
}

pub(super) fn check_contention(link: &LinkMut<'_>, deadline: Instant) -> Result<()> {
    if clock::now() >= deadline {
        let name = link.name();
        return Err(error!(
            TimedOut,
            "{name}: other peers kept winning the same word until the deadline"
        ));
    }
    Ok(())
}
