//! Accumulates under the target's lock: get, combine and put.

use std::time::Duration;

use bellpull_base::racy::{self, Word};
use bellpull_base::{ErrorExt, error};
use zerocopy::{FromBytes, IntoBytes};

use super::accumulate::Accumulate;
use super::atomic::{self, Native};
use super::data::Side;
use super::layout::{Run, Runs};
use super::path::Route;
use super::{get, put};
use crate::import::Import;
use crate::share::Mapping;
use crate::verbs::{Access, Remote};
use crate::worker::{LinkMut, Posting};
use crate::{Error, Reduce, Result, Scalar, View};

/// The most bytes, and the most separate runs of them, that one hold of the lock covers.
const HOLD: usize = 64 << 10;
const RUNS_PER_HOLD: usize = 256;

impl<T: Scalar> Accumulate<'_, T> {
    pub(super) fn under_lock(&mut self, posting: &mut Posting<'_>, runs: Runs) -> Result<()> {
        if let Some(view) = atomic::mapping(posting, self.key)? {
            return self.by_cpu(posting, view, runs);
        }
        posting.with_scratch(HOLD / 8, |posting, scratch| {
            let elements = <[T]>::mut_from_bytes(scratch.as_mut_bytes()).unwrap_or_default();
            self.by_device(posting, runs, elements)
        })
    }

    /// Does a short, contiguous accumulate if the lock is free, and otherwise nothing.
    ///
    /// # Safety
    ///
    /// The key's gate for atomics must have admitted the range.
    #[inline(always)]
    pub(super) unsafe fn if_lock_is_free(&self, link: &mut LinkMut<'_>) -> Option<Result<()>> {
        let (view, bytes) = (View(self.key), size_of_val(self.data));
        let hold = MappedLock::of(view).filter(|_| bytes <= HOLD)?.try_hold(link)?;
        // SAFETY: that gate is open only for ranges that are mapped.
        unsafe { self.op.apply_in_place(view.at(self.offset), self.data) };
        drop(hold);
        link.count_operation();
        link.count_mapped_bytes(bytes);
        Some(view.confirm())
    }

    fn by_cpu(&mut self, posting: &mut Posting<'_>, view: View<'_>, mut runs: Runs) -> Result<()> {
        let lock = MappedLock::of(view).ok_or_else(no_lock)?;
        self.key.check(Access::WRITE, self.offset, runs.extent)?;
        let mut done = 0;
        while runs.left > 0 {
            let _hold = acquire(posting, |posting| Ok(lock.try_hold(&mut posting.link)))?;
            let round = runs.split_off(HOLD / size_of::<T>());
            posting.on_copy(round.left * size_of::<T>());
            for run in round {
                let at = self.remote_offset(run);
                if let Some(previous) = &mut self.previous {
                    view.read(at, previous[done..][..run.len].as_mut_bytes())?;
                }
                // SAFETY: every run lies within the extent, and the view maps all of the key.
                unsafe { self.op.apply_in_place(view.at(at), &self.data[run.local..][..run.len]) };
                done += run.len;
            }
            view.confirm()?;
        }
        Ok(())
    }

    /// The target takes this lock away by breaking queue pairs, which would not stop a holder's
    /// stores to a mapping. So the data go by [`Route::Device`] too.
    fn by_device(
        &mut self,
        posting: &mut Posting<'_>,
        mut runs: Runs,
        scratch: &mut [T],
    ) -> Result<()> {
        let lock = self.key.key.lock.ok_or_else(no_lock)?;
        // The steps below have no deadline, so they must not wait on another connection.
        posting.await_turn(self.key)?;
        let mut done = 0;
        while runs.left > 0 {
            let count: usize = runs.take(RUNS_PER_HOLD).map(|run| run.len).sum();
            let round = runs.split_off(count.min(scratch.len()));
            let held = posting.link.next_lock_word();
            // Whoever gave up half-way would leave the lock held, so the caller's deadline counts
            // only between attempts.
            acquire(posting, |posting| {
                let take = Native::Swap { expected: 0, new: held };
                let found = posting.without_deadline(|it| take.run(it, self.key, lock))?;
                Ok((found == 0).then_some(()))
            })
            .inspect_err(|_| {
                if done == 0 {
                    posting.forget_posts();
                }
            })?;
            posting.without_deadline(|posting| {
                let updated = self.update(posting, round, &mut scratch[..round.left], &mut done);
                let released = release(posting, self.key, lock, held);
                updated.and(released)
            })?;
        }
        Ok(())
    }

    fn update(
        &mut self,
        posting: &mut Posting<'_>,
        round: Runs,
        scratch: &mut [T],
        done: &mut usize,
    ) -> Result<()> {
        let reads = cut(round, scratch)
            .map(|(run, values)| (self.remote_offset(run), Side::Bytes(values.as_mut_bytes())));
        posting.batch(|posting| get::read_each(posting, self.key, reads, Route::Device))?;
        cut(round, scratch).for_each(|(run, values)| self.combine(run, values, done));
        if self.op == Reduce::NoOp {
            return Ok(());
        }
        let writes = cut(round, scratch)
            .map(|(run, values)| (self.remote_offset(run), Side::Bytes(<[T]>::as_bytes(values))));
        put::write_each(posting, self.key, writes, Route::Device)
    }

    fn combine(&mut self, run: Run, values: &mut [T], done: &mut usize) {
        if let Some(previous) = &mut self.previous {
            previous[*done..][..run.len].copy_from_slice(values);
        }
        self.op.apply(values, &self.data[run.local..][..run.len]);
        *done += run.len;
    }

    fn remote_offset(&self, run: Run) -> usize {
        self.offset + run.remote * size_of::<T>()
    }
}

/// The lock of memory that is mapped, and the token with which this process holds it.
#[derive(Clone, Copy)]
struct MappedLock<'a> {
    word: &'a Mapping,
    token: u32,
}

/// Releases the lock when it is dropped.
struct Hold<'a>(MappedLock<'a>);

impl<'a> MappedLock<'a> {
    /// Only a key with all three rights comes with the lock.
    #[inline(always)]
    fn of(view: View<'a>) -> Option<Self> {
        let (word, token) = view.0.attachment.as_ref().ok()?.lock.as_ref()?;
        Some(Self { word, token: *token })
    }

    #[inline(always)]
    fn try_hold(self, link: &mut LinkMut<'_>) -> Option<Hold<'a>> {
        let held = u64::from(self.token) << 32 | link.next_lock_word() & u64::from(u32::MAX);
        // SAFETY: the word starts a page that is mapped for as long as it is borrowed.
        let found = unsafe { racy::compare_swap(self.word.start().cast(), 0, held) };
        (found == 0).then(|| Hold(self))
    }
}

impl Drop for Hold<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: as in `try_hold`.
        unsafe { u64::store(self.0.word.start().cast(), 0) };
    }
}

/// Gives each run its share of `scratch`.
fn cut<T>(runs: Runs, mut scratch: &mut [T]) -> impl Iterator<Item = (Run, &mut [T])> {
    runs.map_while(move |run| Some((run, scratch.split_off_mut(..run.len)?)))
}

fn no_lock() -> Error {
    error!(Malformed, "the key's memory is accumulated under a lock, and the key has none")
}

/// Repeats `attempt` until it has the lock.
#[inline]
fn acquire<H>(
    posting: &mut Posting<'_>,
    mut attempt: impl FnMut(&mut Posting<'_>) -> Result<Option<H>>,
) -> Result<H> {
    let (mut deadline, mut failures) = (None, 0u32);
    loop {
        if let Some(hold) = attempt(posting)? {
            return Ok(hold);
        }
        let deadline = *deadline.get_or_insert_with(|| posting.contention_deadline());
        atomic::check_contention(&posting.link, deadline)
            .map_err(|error| error.remedy("it is the accumulate lock"))?;
        posting.link.is_ready()?;
        failures += 1;
        match failures {
            ..8 => std::hint::spin_loop(),
            8..200 => std::thread::yield_now(),
            // The holder is not running, and pestering the target will not help.
            _ => {
                let pause = posting.deadline_in(Duration::from_millis(1));
                posting.link.drive(Some(pause), |_| None::<()>);
            }
        }
    }
}

fn release(posting: &mut Posting<'_>, key: &Import, lock: Remote, held: u64) -> Result<()> {
    posting.fence()?;
    if (Native::Swap { expected: held, new: 0 }).run(posting, key, lock)? != held {
        return Err(error!(PeerFailed, "{} took its accumulate lock away", posting.link.name()));
    }
    Ok(())
}
