//! Accumulates, and their method of pipelined atomics.

use bellpull_base::error;

use super::atomic::{self, Change, Native};
use super::layout::Runs;
use super::op::Issue;
use super::{Layout, Op, OpKind, Peer};
use crate::import::Import;
use crate::verbs::Access;
use crate::worker::{Ended, Handle, LinkMut, Posting};
use crate::{Reduce, RemoteKey, Result, Scalar};

/// The most words that one accumulate has in flight.
const WINDOW: usize = 32;

impl Peer<'_> {
    /// Combines each element from the aligned `offset` on with its fellow in `data`.
    ///
    /// Each element is updated atomically against other accumulates, though the whole is not. The
    /// owner chose the [method](crate::Accumulation).
    #[doc(alias = "MPI_Accumulate")]
    #[inline(always)]
    pub fn accumulate<'a, T: Scalar>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        op: Reduce,
        data: &'a [T],
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a, T>> {
        let all = Layout::contiguous(data.len());
        self.accumulate_strided(key, offset, all, op, data, all, None)
    }

    /// As [`accumulate`](Self::accumulate), and fills `previous` with what the elements were.
    #[doc(alias = "MPI_Get_accumulate")]
    #[inline(always)]
    pub fn get_accumulate<'a, T: Scalar>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        op: Reduce,
        data: &'a [T],
        previous: &'a mut [T],
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a, T>> {
        let all = Layout::contiguous(data.len());
        self.accumulate_strided(key, offset, all, op, data, all, Some(previous))
    }

    /// The general accumulate: `remote` picks elements from `offset` on, and `local` picks as many
    /// from `data`. If there is a `previous`, it gets what they were, with no gaps.
    #[inline(always)]
    #[expect(clippy::too_many_arguments, reason = "MPI's has twelve")]
    pub fn accumulate_strided<'a, T: Scalar>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        remote: Layout,
        op: Reduce,
        data: &'a [T],
        local: Layout,
        previous: Option<&'a mut [T]>,
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a, T>> {
        Op::new(
            self,
            Accumulate { key: &key.import, offset, op, data, previous, layouts: (remote, local) },
        )
    }
}

pub(super) struct Accumulate<'a, T> {
    pub key: &'a Import,
    pub offset: usize,
    pub op: Reduce,
    pub data: &'a [T],
    pub previous: Option<&'a mut [T]>,
    layouts: (Layout, Layout),
}

impl<T: Scalar> OpKind for Accumulate<'_, T> {
    type Output = ();
}

impl<T: Scalar> Issue for Accumulate<'_, T> {
    const STORES: bool = true;

    #[inline(always)]
    fn through_mapping(&mut self, link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        let (all, bytes) = (Layout::contiguous(self.data.len()), size_of_val(self.data));
        let is_plain = self.layouts == (all, all)
            && self.previous.is_none()
            && self.offset.is_multiple_of(size_of::<T>())
            && self.op.is_defined_for::<T>();
        if !(is_plain
            && self.key.direct_atomics.admits(self.offset, bytes)
            && link.admits_cpu_atomics(self.key))
        {
            return None;
        }
        // SAFETY: the gate has just admitted the range.
        unsafe { self.if_lock_is_free(link) }.map(|result| result.map(|()| 0))
    }

    fn issue(mut self, posting: &mut Posting<'_>) -> Ended {
        self.check(&posting.link)
            .and_then(|runs| match self.key.key.locked {
                true => self.under_lock(posting, runs),
                false => posting.batch(|posting| self.by_atomics(posting, runs)),
            })
            .into()
    }
}

/// The elements that share one of the target's words.
#[derive(Clone, Copy, Default)]
struct Word {
    offset: usize,
    /// A bit for the first byte of each.
    present: u8,
    /// The origin's values, each in its element's place.
    operands: u64,
    /// How many elements came before them.
    ordinal: usize,
    guess: u64,
}

impl Word {
    fn shifts(self) -> impl Iterator<Item = usize> {
        (0..8).filter(move |byte| self.present & 1 << byte != 0).map(|byte| 8 * byte)
    }

    fn apply<T: Scalar>(self, op: Reduce, word: u64) -> u64 {
        let change = |shift| Change::Reduce(op, T::from_word(self.operands >> shift));
        self.shifts().fold(word, |word, shift| change(shift).apply(word, shift))
    }

    fn request<T: Scalar>(self, op: Reduce) -> Native {
        match op {
            Reduce::Sum if T::IS_INTEGER && size_of::<T>() == 8 => Native::Add(self.operands),
            Reduce::NoOp => Native::Add(0),
            _ => Native::Swap { expected: self.guess, new: self.apply::<T>(op, self.guess) },
        }
    }
}

impl<T: Scalar> Accumulate<'_, T> {
    fn check(&self, link: &LinkMut<'_>) -> Result<Runs> {
        self.op.check::<T>()?;
        let runs =
            Runs::new(self.layouts.0, self.layouts.1, size_of::<T>(), size_of_val(self.data))?;
        if let Some(previous) =
            self.previous.as_ref().filter(|previous| previous.len() != runs.left)
        {
            let (room, count) = (previous.len(), runs.left);
            return Err(error!(
                InvalidInput,
                "there is room for {room} previous values, and there are {count}"
            ));
        }
        let transfers =
            if self.key.key.locked { Access::READ | Access::WRITE } else { Access::NONE };
        atomic::check(
            link,
            self.key,
            Access::ATOMIC | transfers,
            self.offset,
            runs.extent,
            size_of::<T>(),
        )?;
        Ok(runs)
    }

    fn by_atomics(&mut self, posting: &mut Posting<'_>, runs: Runs) -> Result<()> {
        let (op, mut words) = (self.op, words(self.offset, self.data, runs));
        if let Some(view) = atomic::mapping(posting, self.key)? {
            posting.on_copy(runs.left * size_of::<T>());
            return words.try_for_each(|word| {
                view.update(word.offset, |seen| word.apply::<T>(op, seen))
                    .map(|found| self.record(word, found))
            });
        }
        // Each round tries every word in the window. Those that lost stay, with a better guess.
        let (mut window, mut waiting) = ([Word::default(); WINDOW], 0);
        let mut deadline = posting.contention_deadline();
        loop {
            for (place, word) in window[waiting..].iter_mut().zip(&mut words) {
                *place = word;
                waiting += 1;
            }
            if waiting == 0 {
                return Ok(());
            }
            let tried = waiting;
            waiting = self.try_words(posting, &mut window[..tried])?;
            if waiting < tried {
                deadline = posting.contention_deadline();
            } else {
                atomic::check_contention(&posting.link, deadline)?;
            }
        }
    }

    /// Moves the words that must be tried again to the front, and counts them.
    fn try_words(&mut self, posting: &mut Posting<'_>, words: &mut [Word]) -> Result<usize> {
        let mut slots: [Option<Handle>; WINDOW] = Default::default();
        let mut result = words.iter().zip(&mut slots).try_for_each(|(word, slot)| {
            let (at, request) = (self.key.first.at(word.offset as u64), word.request::<T>(self.op));
            *slot = Some(
                posting.step(|posting, slot| request.post(posting, self.key, at, Some(slot)))?,
            );
            Ok(())
        });
        let mut lost = 0;
        for (index, slot) in slots.into_iter().flatten().enumerate() {
            if result.is_err() {
                posting.link.slots().abandon(slot);
                continue;
            }
            result = posting.finish(slot).result.map(|found| {
                let word = words[index];
                let is_swap = matches!(word.request::<T>(self.op), Native::Swap { .. });
                if is_swap && found != word.guess && word.apply::<T>(self.op, found) != found {
                    words[lost] = Word { guess: found, ..word };
                    lost += 1;
                } else {
                    self.record(word, found);
                }
            });
        }
        result.map(|()| lost)
    }

    fn record(&mut self, word: Word, found: u64) {
        if let Some(previous) = &mut self.previous {
            for (previous, shift) in previous[word.ordinal..].iter_mut().zip(word.shifts()) {
                *previous = T::from_word(found >> shift);
            }
        }
    }
}

/// Groups the elements by the word that holds each.
fn words<T: Scalar>(offset: usize, data: &[T], runs: Runs) -> impl Iterator<Item = Word> {
    let elements = runs.flat_map(move |run| {
        (0..run.len).map(move |index| {
            (offset + (run.remote + index) * size_of::<T>(), data[run.local + index])
        })
    });
    let mut elements = elements.enumerate().peekable();
    std::iter::from_fn(move || {
        let &(ordinal, (first, _)) = elements.peek()?;
        let mut word = Word { offset: first & !7, ordinal, ..Word::default() };
        while let Some((_, (at, value))) = elements.next_if(|(_, (at, _))| at & !7 == word.offset) {
            word.present |= 1 << (at & 7);
            word.operands |= value.to_word() << (8 * (at & 7));
        }
        Some(word)
    })
}
