//! The operations that a link has accepted, and posts as room comes free.

use std::collections::VecDeque;

use bellpull_base::{ErrorExt, error};

use super::{Ended, Handle, Posting, Slots};
use crate::transport::SlotId;
use crate::verbs::Buffer;
use crate::{Error, ErrorKind, Result};

/// The most bytes of its caller's data that a backlog keeps copies of, before its latest job.
const MAX_COPIED: usize = 16 << 20;

/// An operation that owns all that it needs, and can be posted a part at a time.
pub trait Job: Send + Sync {
    /// Posts what the lanes take now. Once nothing is left to post, it gives the value that it has
    /// fetched so far. A wait with a deadline gives `QueueFull` here at once, which stands for `None`.
    fn advance(&mut self, op: &mut Posting<'_>) -> Result<Option<u64>>;

    /// Prepares to start again, since what it posted may have been lost with a NIC. Tells whether
    /// doing that is safe.
    fn rewind(&mut self) -> bool;

    /// Whether it can be given up now.
    fn can_stop(&self) -> bool {
        true
    }

    /// Whether an error from [`advance`](Self::advance) may be due to a NIC's removal. After one, such an
    /// error is discarded, so the job must find any other cause again at its next turn.
    fn needs_nic(&self) -> bool {
        true
    }

    /// Whether the peer itself has said that it is complete, so that its WRs need no flush.
    fn is_confirmed(&self) -> bool {
        false
    }

    /// Whether it vouches for all earlier operations, and so must fail if one of them does.
    fn covers_earlier(&self) -> bool {
        false
    }

    /// How much memory it holds for its caller's data and pieces.
    fn copied(&self) -> usize {
        0
    }

    /// Fills the caller's buffer, if that was the destination. It is called once the job is complete.
    fn deliver(&self, _into: &mut [u8]) {}
}

/// The error of an operation that would have vouched for one that has failed for `why`.
pub(super) fn earlier_has_failed(why: &Error) -> Error {
    Error::new(why.kind(), format!("an earlier operation has failed: {why}"))
}

/// A job, and who waits for it.
pub(super) struct Entry {
    /// What is left to do, or why the rest was given up.
    job: Result<Box<dyn Job>>,
    /// The slot that waits for the WRs that it has posted.
    step: Handle,
    /// The caller's slot, which has a part for it. With none, a failure is left for a flush.
    waiter: Option<SlotId>,
    buffer: Option<Buffer>,
    copied: usize,
    /// Some of it may have taken effect.
    has_begun: bool,
}

/// An entry that is over.
pub(super) struct Retired {
    pub waiter: Option<SlotId>,
    pub ended: Ended,
}

impl Entry {
    pub fn new(
        job: Box<dyn Job>,
        buffer: Option<Buffer>,
        waiter: SlotId,
        slots: &mut Slots,
    ) -> Self {
        let (copied, waiter) = (job.copied(), Some(waiter));
        Self { job: Ok(job), step: slots.open(), waiter, buffer, copied, has_begun: false }
    }

    pub fn step(&self) -> SlotId {
        self.step.slot()
    }

    /// As [`Job::advance`]. Tells whether nothing is left to post.
    pub fn advance(&mut self, op: &mut Posting<'_>) -> bool {
        let Ok(job) = &mut self.job else { return true };
        let advanced = job.advance(op).or_else(|error| match error.kind() {
            ErrorKind::QueueFull => Ok(None),
            _ if job.needs_nic() && op.link.discover_removal() => Ok(None),
            _ => Err(error),
        });
        self.has_begun |= op.has_acted();
        match advanced {
            Ok(None) => return false,
            Ok(Some(_)) if job.is_confirmed() => {
                let slots = op.link.slots();
                let step = std::mem::replace(&mut self.step, slots.open());
                slots.abandon(step);
            }
            Ok(Some(value)) => op.link.slots()[self.step.slot()].absorb(value, None),
            Err(error) => self.job = Err(error),
        }
        true
    }

    /// Why it was given up, if it was.
    pub fn failure(&self) -> Option<&Error> {
        self.job.as_ref().err()
    }

    /// `loss` is why it cannot go on, if it has not ended by itself.
    fn retire(self, slots: &mut Slots, loss: Option<&Error>) -> Retired {
        let Self { job, step, waiter, mut buffer, has_begun, .. } = self;
        let posted = slots.close(step).result.and_then(|it| loss.cloned().map_or(Ok(it), Err));
        // A failure of its WRs comes first, since a cancellation promises that they have all landed.
        let result = posted.and_then(|value| {
            let job = job?;
            buffer.iter_mut().for_each(|buffer| job.deliver(buffer));
            Ok(value)
        });
        let result = result.map_err(|error| match (has_begun, error.kind()) {
            (false, _) => error,
            (true, ErrorKind::QueueFull) => error.with_kind(ErrorKind::TimedOut).uncertain(),
            (true, _) => error.uncertain(),
        });
        Retired { waiter, ended: Ended { result, buffer } }
    }
}

/// Jobs are posted in order, and so are retired, unless they are given up before they have begun.
#[derive(Default)]
pub(super) struct Backlog {
    /// Those that have nothing left to post.
    posted: VecDeque<Entry>,
    /// Only the first of these can have posted anything that is still in flight.
    waiting: VecDeque<Entry>,
    copied: usize,
    /// The first failure that had no waiter, until a flush reports it.
    pub unreported: Option<Error>,
}

impl Backlog {
    pub fn is_empty(&self) -> bool {
        self.posted.is_empty() && self.waiting.is_empty()
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn len(&self) -> usize {
        self.posted.len() + self.waiting.len()
    }

    /// Refuses another job if it has `most` of them, or too many bytes.
    pub fn check_room(&self, most: usize) -> Result<()> {
        let (jobs, copied) = (self.len(), self.copied);
        if jobs >= most || copied >= MAX_COPIED {
            return Err(error!(
                QueueFull,
                "its backlog is full: {jobs} operations, {copied} bytes"
            )
            .remedy("wait for some of them to end"));
        }
        Ok(())
    }

    pub fn push(&mut self, entry: Entry) {
        self.copied += entry.copied;
        self.waiting.push_back(entry);
    }

    /// Lends the first job that has more to post. Give it to [`put_back`](Self::put_back).
    pub fn take_next(&mut self) -> Option<Entry> {
        self.waiting.pop_front()
    }

    /// A job that failed before it began is retired at once.
    pub fn put_back(&mut self, entry: Entry, is_posted: bool) {
        if let Some(why) = entry.failure().filter(|why| why.kind() != ErrorKind::Cancelled) {
            for later in &mut self.waiting {
                if later.job.as_ref().is_ok_and(|job| job.covers_earlier()) {
                    later.job = Err(earlier_has_failed(why));
                }
            }
        }
        match is_posted {
            false => self.waiting.push_front(entry),
            true if entry.has_begun || entry.job.is_ok() => self.posted.push_back(entry),
            true => self.posted.push_front(entry),
        }
    }

    /// Takes the oldest job, if it is over.
    pub fn retire(&mut self, slots: &mut Slots) -> Option<Retired> {
        self.posted.front().filter(|entry| slots[entry.step()].has_ended())?;
        let entry = self.posted.pop_front()?;
        self.copied -= entry.copied;
        Some(entry.retire(slots, None))
    }

    /// Takes the oldest job of a link that has failed for `why`, and has told all of its slots.
    pub fn retire_lost(&mut self, slots: &mut Slots, why: &Error) -> Option<Retired> {
        self.retire(slots).or_else(|| {
            let entry = self.waiting.pop_front()?;
            self.copied -= entry.copied;
            Some(entry.retire(slots, Some(why)))
        })
    }

    /// Gives up what `waiter`'s job has not posted, for `why`. Tells whether there was anything.
    pub fn stop(&mut self, waiter: SlotId, why: impl FnOnce() -> Error) -> bool {
        let can_stop = |entry: &Entry| {
            entry.waiter == Some(waiter) && entry.job.as_ref().is_ok_and(|job| job.can_stop())
        };
        let Some(place) = self.waiting.iter().position(can_stop) else { return false };
        self.waiting[place].job = Err(why());
        // One that has begun keeps its place: after the loss of a NIC, its old WRs can land until the
        // link posts again.
        if !self.waiting[place].has_begun {
            let entry = self.waiting.remove(place);
            entry.into_iter().for_each(|entry| self.put_back(entry, true));
        }
        true
    }

    /// Passes the latest job that waits for `from` to another waiter.
    pub fn hand_over(&mut self, from: SlotId, to: Option<SlotId>) {
        let mut latest_first = self.waiting.iter_mut().rev().chain(self.posted.iter_mut().rev());
        if let Some(entry) = latest_first.find(|entry| entry.waiter == Some(from)) {
            entry.waiter = to;
        }
    }

    /// Has the jobs that were in flight start again, since the link's queue pairs are gone for `why`,
    /// and have told all of their slots. Those that may not be repeated fail.
    pub fn rewind(&mut self, slots: &mut Slots, why: &Error) {
        let (posted, waiting) =
            (std::mem::take(&mut self.posted), std::mem::take(&mut self.waiting));
        let posted = posted.into_iter().map(|entry| (entry, true));
        for (mut entry, is_posted) in posted.chain(waiting.into_iter().map(|entry| (entry, false)))
        {
            if is_posted && slots.status(entry.step()).is_some_and(|status| status.is_ok()) {
                self.posted.push_back(entry);
                continue;
            }
            let step = std::mem::replace(&mut entry.step, slots.open());
            slots.abandon(step);
            if entry.has_begun && entry.job.as_mut().is_ok_and(|job| !job.rewind()) {
                entry.job = Err(why.clone());
            }
            self.waiting.push_back(entry);
        }
    }
}
