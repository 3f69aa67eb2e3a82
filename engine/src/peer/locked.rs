//! Accumulates under the target's lock: get, combine and put.

use std::time::Duration;

use bellpull_providers::error;
use bellpull_providers::racy::{self, Word};
use zerocopy::{FromBytes, IntoBytes};

use super::Peer;
use super::accumulate::Accumulate;
use super::atomic::Native;
use super::data::Side;
use super::layout::{Run, Runs};
use crate::verbs::Remote;
use crate::{Error, Path, Reduce, Result, Scalar, View};

/// The most bytes, and the most separate runs of them, that one hold of the lock covers.
const HOLD: usize = 64 << 10;
const RUNS_PER_HOLD: usize = 256;
/// How much of a mapping is combined at a time, so that it stays in the nearest cache.
const STRIP: usize = 8 << 10;

impl<T: Scalar> Accumulate<'_, T> {
    pub(super) fn under_lock(&mut self, peer: &mut Peer<'_>, runs: Runs) -> Result<()> {
        let view = peer.route(self.key, self.key.key.cpu_atomics)?;
        let mut scratch = std::mem::take(&mut peer.worker.scratch);
        scratch.resize(HOLD / 8, 0);
        let elements = <[T]>::mut_from_bytes(scratch.as_mut_bytes()).unwrap_or_default();
        let result = match view {
            Some(view) => self.through_mapping(peer, view, runs, elements),
            None => {
                // The target takes this lock away by breaking queue pairs, which would not stop a
                // holder's stores to a mapping.
                let path = std::mem::replace(&mut peer.link_mut().path, Path::Rdma);
                let result = self.through_device(peer, runs, elements);
                peer.link_mut().path = path;
                peer.link_mut().set_gates();
                result
            }
        };
        peer.worker.scratch = scratch;
        result
    }

    /// Does a short, contiguous accumulate into a mapping whose gate for atomics has admitted it.
    #[inline(always)]
    pub(super) fn if_lock_is_free(&self, peer: &mut Peer<'_>) -> Option<Result<()>> {
        // Only a key with all three rights comes with the lock.
        let (lock, token) = self.key.attachment.as_ref().ok()?.lock.as_ref()?;
        let (lock, view, bytes) =
            (lock.start().cast::<u64>(), View(self.key), size_of_val(self.data));
        let held = u64::from(*token) << 32 | peer.next_hold() & u64::from(u32::MAX);
        // SAFETY: the lock is an aligned word that the key keeps mapped, and so is the range.
        unsafe {
            if bytes > HOLD || racy::compare_swap(lock, 0, held) != 0 {
                return None;
            }
            self.op.apply_in_place(view.at(self.offset), self.data);
            u64::store(lock, 0);
        }
        peer.count_direct(bytes);
        Some(view.confirm())
    }

    fn through_mapping(
        &mut self,
        peer: &mut Peer<'_>,
        view: View<'_>,
        mut runs: Runs,
        scratch: &mut [T],
    ) -> Result<()> {
        let attachment = self.key.attachment.as_ref().ok();
        let (lock, token) =
            attachment.and_then(|attachment| attachment.lock.as_ref()).ok_or_else(no_lock)?;
        let lock = lock.start().cast::<u64>();
        runs.longest = STRIP / size_of::<T>();
        let mut done = 0;
        while runs.left > 0 {
            let held = u64::from(*token) << 32 | peer.next_hold() & u64::from(u32::MAX);
            // SAFETY: the lock is an aligned word that the key keeps mapped.
            let attempt = |_: &mut Peer<'_>| Ok(unsafe { racy::compare_swap(lock, 0, held) });
            peer.acquire(attempt)?;
            let mut round = runs.split_off(scratch.len());
            peer.link_mut().direct_bytes += (round.left * size_of::<T>()) as u64;
            let result = round.try_for_each(|run| {
                let (at, values) = (self.remote_offset(run), &mut scratch[..run.len]);
                view.read(at, values.as_mut_bytes())?;
                self.combine(run, values, &mut done);
                if self.op == Reduce::NoOp { Ok(()) } else { view.write(at, values.as_bytes()) }
            });
            // SAFETY: as above.
            unsafe { u64::store(lock, 0) };
            result?;
        }
        Ok(())
    }

    fn through_device(
        &mut self,
        peer: &mut Peer<'_>,
        mut runs: Runs,
        scratch: &mut [T],
    ) -> Result<()> {
        let lock = self.key.key.lock.ok_or_else(no_lock)?;
        let mut done = 0;
        while runs.left > 0 {
            let count: usize = runs.take(RUNS_PER_HOLD).map(|run| run.len).sum();
            let round = runs.split_off(count.min(scratch.len()));
            let held = peer.next_hold();
            // Whoever gave up half-way would leave the lock held, so the caller's deadline counts
            // only between attempts.
            peer.acquire(|peer| {
                peer.patiently(|peer| {
                    peer.await_atomic(lock, Native::Swap { expected: 0, new: held })
                })
            })
            .inspect_err(|_| peer.link_mut().touched = (done > 0).into())?;
            peer.patiently(|peer| {
                let updated = self.update(peer, round, &mut scratch[..round.left], &mut done);
                let released = peer.release(lock, held);
                updated.and(released)
            })?;
        }
        Ok(())
    }

    fn update(
        &mut self,
        peer: &mut Peer<'_>,
        round: Runs,
        scratch: &mut [T],
        done: &mut usize,
    ) -> Result<()> {
        let reads = cut(round, scratch)
            .map(|(run, values)| (self.remote_offset(run), Side::Bytes(values.as_mut_bytes())));
        peer.batch(|peer| peer.read_each(self.key, reads))?;
        cut(round, scratch).for_each(|(run, values)| self.combine(run, values, done));
        if self.op == Reduce::NoOp {
            return Ok(());
        }
        let writes = cut(round, scratch)
            .map(|(run, values)| (self.remote_offset(run), Side::Bytes(<[T]>::as_bytes(values))));
        peer.write_each(self.key, writes, None)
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

/// Gives each run its share of `scratch`.
fn cut<T>(runs: Runs, mut scratch: &mut [T]) -> impl Iterator<Item = (Run, &mut [T])> {
    runs.map_while(move |run| Some((run, scratch.split_off_mut(..run.len)?)))
}

fn no_lock() -> Error {
    error!(Malformed, "the key's memory is accumulated under a lock, and the key has none")
}

impl Peer<'_> {
    /// The lock word for a new hold. Its count lets the target tell many holds from one long one.
    #[inline(always)]
    fn next_hold(&mut self) -> u64 {
        let word = &mut self.link_mut().lock_word;
        *word = *word & !u64::from(u32::MAX) | u64::from((*word as u32).wrapping_add(1));
        *word
    }

    /// Repeats `attempt`, which gives the word that it found, until that is 0.
    #[inline]
    fn acquire(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<u64>) -> Result<()> {
        let (mut deadline, mut failures) = (None, 0u32);
        while attempt(self)? != 0 {
            let deadline = *deadline.get_or_insert_with(|| self.worker.patience());
            self.check_contention(deadline)
                .map_err(|error| error.remedy("it is the accumulate lock"))?;
            self.link().is_open()?;
            failures += 1;
            match failures {
                ..8 => std::hint::spin_loop(),
                8..200 => std::thread::yield_now(),
                // The holder is not running, and pestering the target will not help.
                _ => drop(
                    self.block(Some(self.worker.limit(Duration::from_millis(1))), |_| None::<()>),
                ),
            }
        }
        Ok(())
    }

    fn release(&mut self, lock: Remote, held: u64) -> Result<()> {
        self.fence()?;
        if self.await_atomic(lock, Native::Swap { expected: held, new: 0 })? != held {
            return Err(error!(PeerFailed, "{self} took its accumulate lock away"));
        }
        Ok(())
    }

    /// Runs `call` with no deadline but the peer's silence.
    pub(super) fn patiently<T>(&mut self, call: impl FnOnce(&mut Peer<'_>) -> T) -> T {
        let (link, index, batched) = (self.link, self.index, self.batched);
        self.worker.until(None, |worker| call(&mut Peer { worker, link, index, batched }))
    }
}
