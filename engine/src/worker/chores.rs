//! Work that a worker owes its links, and does whenever it is driven: feeding backlogs to the lanes,
//! fetching long messages, and answering for them.
//!
//! A link is listed only while it has such work. The list hides behind the inbox's flag, which a poll
//! tests anyway, so a worker that has no chores pays nothing for them.

use std::time::Instant;

use bellpull_base::{ErrorExt, error};

use super::backlog::{Backlog, Entry, Job, Retired};
use super::wait::timed_out;
use super::{Ended, LinkMut, Outcome, Posting, Request, Worker};
use crate::transport::{LinkIx, SlotId};
use crate::verbs::Buffer;
use crate::{Error, ErrorKind, Result};

pub(super) struct Chores {
    links: Vec<LinkIx>,
    /// A job is being posted. Whatever it calls must not start another, and waits for nothing that has
    /// a deadline.
    is_running: bool,
    /// The most jobs in one link's backlog.
    max_jobs: usize,
}

impl Chores {
    pub fn new(max_jobs: u32) -> Self {
        Self { links: Vec::new(), is_running: false, max_jobs: max_jobs as usize }
    }

    pub fn links(&self) -> &[LinkIx] {
        &self.links
    }

    #[inline(always)]
    pub fn is_running(&self) -> bool {
        self.is_running
    }
}

impl Worker {
    /// Has each progress look after a link, until it needs nothing more.
    pub(super) fn add_chore(&mut self, index: LinkIx) {
        if !std::mem::replace(&mut self.links[index].has_chores, true) {
            self.chores.links.push(index);
            self.sleep.inbox.set_chores(true);
        }
    }

    /// Forgets a link that is about to be removed.
    pub(super) fn forget_chores(&mut self, index: LinkIx) {
        self.chores.links.retain(|&other| other != index);
    }

    /// Makes progress, unless a job has asked. That one is in the middle of a progress, or about to have
    /// one, and must not find its lanes gone.
    #[inline(never)]
    pub(super) fn progress_outside_jobs(&mut self) {
        if !self.chores.is_running {
            self.progress();
        }
    }

    /// Tells whether anything moved.
    pub(super) fn do_chores(&mut self) -> bool {
        if self.chores.is_running {
            return false;
        }
        let (mut has_moved, mut place) = (false, 0);
        while let Some(&index) = self.chores.links.get(place) {
            has_moved |= self.do_chores_of(index);
            if self.links[index].needs_chores() {
                place += 1;
            } else {
                self.links[index].has_chores = false;
                self.chores.links.swap_remove(place);
            }
        }
        if self.chores.links.is_empty() {
            self.sleep.inbox.set_chores(false);
        }
        has_moved
    }

    fn do_chores_of(&mut self, index: LinkIx) -> bool {
        self.chores.is_running = true;
        let has_moved = self.steer(index) | self.serve_messages(index) | self.feed(index);
        self.chores.is_running = false;
        has_moved
    }

    /// Feeds a link outside a progress. Its other chores wait for one, since a failover can take long.
    pub(super) fn feed_now(&mut self, index: LinkIx) {
        if !std::mem::replace(&mut self.chores.is_running, true) {
            self.feed(index);
            self.chores.is_running = false;
        }
    }

    /// Posts as much of a link's backlog as its lanes take, and retires the jobs that are over.
    fn feed(&mut self, index: LinkIx) -> bool {
        let mut has_moved = self.retire_jobs(index);
        while self.links[index].may_feed()
            && let Some(mut entry) = self.backlog(index).and_then(Backlog::take_next)
        {
            let link = LinkMut::new(self, index);
            let (is_posted, has_acted) =
                Posting::turn(link, entry.step(), |op| (entry.advance(op), op.has_acted()));
            has_moved |= is_posted | has_acted;
            let fatal = entry.failure().filter(|it| it.kind() == ErrorKind::PeerFailed).cloned();
            self.links[index].backlog.get_or_insert_default().put_back(entry, is_posted);
            if let Some(why) = fatal {
                self.fail(index, why);
            }
            if !is_posted {
                break;
            }
        }
        has_moved |= self.retire_jobs(index);
        self.links[index].on_backlog_changed();
        has_moved
    }

    fn backlog(&mut self, index: LinkIx) -> Option<&mut Backlog> {
        self.links[index].backlog.as_deref_mut()
    }

    /// Ends the jobs that are over, which is all of them once the link has failed.
    pub(super) fn retire_jobs(&mut self, index: LinkIx) -> bool {
        let mut has_retired = false;
        loop {
            let link = &mut self.links[index];
            let why = link.failure().cloned();
            let retired = link.backlog.as_mut().and_then(|backlog| match &why {
                Some(why) => backlog.retire_lost(&mut self.slots, why),
                None => backlog.retire(&mut self.slots),
            });
            let Some(retired) = retired else { return has_retired };
            self.report(index, retired);
            has_retired = true;
        }
    }

    fn report(&mut self, index: LinkIx, Retired { waiter, ended }: Retired) {
        let (link, Ended { result, buffer }) = (&mut self.links[index], ended);
        match (waiter, result) {
            (Some(slot), result) => {
                self.slots[slot].absorb(*result.as_ref().unwrap_or(&0), buffer);
                if let Some(id) = self.slots.end_part(slot, result.as_ref().err()) {
                    self.events.push_ended(id, &mut self.slots);
                }
            }
            (None, Err(error)) if link.failure().is_none() => {
                self.failures.leave_unreported(&error);
                link.backlog.get_or_insert_default().unreported.get_or_insert(error);
            }
            // A link's own failure reports the work that it has lost.
            (None, _) => {}
        }
    }

    /// As [`wait`](Self::wait), after giving up whatever the request has not posted yet.
    ///
    /// When this returns `Ok` or [`Cancelled`](ErrorKind::Cancelled), nothing more of the operation
    /// lands, and the memory at both ends can be used again. `Ok` means that it was too late, and the
    /// operation is complete. Otherwise [`may_have_applied`](Error::may_have_applied) tells whether any
    /// of it has landed. The peer's other operations go on.
    ///
    /// A request from [`Op::queue`](crate::Op::queue) has only a few MiB in flight at a time, and
    /// this waits for those. Any other was posted whole, and so runs to its end. So does a message that
    /// has left. A connect, a look-up or an unpack is called off at once.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions, ErrorKind};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let (ours, theirs) = (engine.allocate(64 << 20)?, engine.allocate(64 << 20)?);
    /// # let grant = theirs.grant(.., Access::WRITE)?;
    /// # let mut worker = engine.worker()?;
    /// # let id = worker.loopback()?;
    /// # let key = worker.peer(id)?.unpack(&grant.pack())?;
    /// let request = worker.peer(id)?.put(&key, 0, ours.span(..)?).queue()?;
    /// let error = worker.cancel(request).unwrap_err();
    /// assert_eq!(error.kind(), ErrorKind::Cancelled);
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias = "ucp_request_cancel")]
    pub fn cancel<T: Outcome>(&mut self, request: Request<T>) -> Result<T, T::Error> {
        self.start_cancel(&request);
        self.wait(request)
    }

    /// As [`cancel`](Self::cancel), without the wait. The request then ends as any other does.
    pub fn start_cancel<T: Outcome>(&mut self, request: &Request<T>) {
        if let Ok(slot) = self.slots.find(&request.handle) {
            self.stop_job(slot, || error!(Cancelled, "the operation was cancelled"));
            self.cancel_errand(&request.handle);
        }
    }

    fn stop_job(&mut self, waiter: SlotId, why: impl Fn() -> Error) {
        let has_stopped = |&&index: &&LinkIx| {
            self.links[index].backlog.as_mut().is_some_and(|it| it.stop(waiter, &why))
        };
        if let Some(&index) = self.chores.links.iter().find(has_stopped) {
            self.feed_now(index);
        }
    }
}

impl LinkMut<'_> {
    /// Adds a job to the backlog, and posts what can be posted now. `waiter` must have a part for it.
    /// If the backlog is full, the buffer is handed back.
    pub(crate) fn queue(
        &mut self,
        job: Box<dyn Job>,
        buffer: Option<Buffer>,
        waiter: SlotId,
    ) -> Ended {
        if let Err(error) = self.is_ready().and_then(|_| self.check_backlog_room()) {
            return Ended { result: Err(error), buffer };
        }
        self.push_job(job, buffer, waiter);
        Result::Ok(()).into()
    }

    /// As [`queue`](Self::queue), for a flush. Those are wanted most when the backlog is full, so they
    /// have as much room again.
    pub(super) fn queue_flush_job(&mut self, waiter: SlotId) -> Result<()> {
        let most = 2 * self.worker.chores.max_jobs;
        if self.backlog.as_ref().is_some_and(|backlog| backlog.len() >= most) {
            return self.check_backlog_room();
        }
        self.push_job(Box::new(Flush), None, waiter);
        Ok(())
    }

    fn push_job(&mut self, job: Box<dyn Job>, buffer: Option<Buffer>, waiter: SlotId) {
        let (index, entry) = (self.ix(), Entry::new(job, buffer, waiter, self.slots()));
        self.backlog.get_or_insert_default().push(entry);
        self.on_backlog_changed();
        self.worker.add_chore(index);
        self.worker.feed_now(index);
    }

    /// For a job: whether all that came before it is complete, and has been reported. If not, it soon
    /// will be.
    pub(crate) fn have_earlier_jobs_ended(&mut self) -> bool {
        let index = self.ix();
        self.request_flush();
        self.worker.retire_jobs(index);
        self.rdma.is_settled()
    }

    pub(crate) fn check_backlog_room(&self) -> Result<()> {
        let check = |backlog: &Backlog| backlog.check_room(self.worker.chores.max_jobs);
        self.backlog.as_deref().map_or(Ok(()), check).map_err(|error| error.about(self.name()))
    }

    /// Waits until the backlog has posted all that it has, and has room for more.
    pub(crate) fn await_backlog(&mut self, deadline: Option<Instant>) -> Result<()> {
        if !self.has_jobs() {
            return Ok(());
        }
        self.wait_for_room(deadline, |link| {
            let is_clear = !link.has_waiting_jobs() && link.check_backlog_room().is_ok();
            link.is_ready().map(|_| is_clear.then_some(()))
        })
    }

    /// Runs a job as an ordinary call runs its operation: it returns once all of it is on its way, or
    /// gives up the rest at the deadline. `slot`, if there is one, then waits for its end.
    pub(super) fn run_job(
        &mut self,
        (job, buffer): (Box<dyn Job>, Option<Buffer>),
        slot: Option<SlotId>,
        deadline: Option<Instant>,
    ) -> Ended {
        if let Err(error) = self.await_backlog(deadline) {
            return Ended { result: Err(error), buffer };
        }
        let own = self.slots().open_with_part();
        let queued = self.queue(job, buffer, own.slot());
        if queued.result.is_err() {
            self.slots()[own.slot()].set_parts(0);
            self.slots().abandon(own);
            return queued;
        }
        let is_posted = self.drive(deadline, |link| (!link.has_waiting_jobs()).then_some(()));
        if is_posted.is_none() {
            let full = || error!(QueueFull, "the queue was still full at the deadline");
            self.worker.stop_job(own.slot(), full);
        }
        if self.slots()[own.slot()].has_ended() {
            return self.slots().close(own);
        }
        if is_posted.is_none() {
            self.slots().abandon(own);
            return Result::<()>::Err(timed_out()).into();
        }
        self.backlog.get_or_insert_default().hand_over(own.slot(), slot);
        slot.into_iter().for_each(|slot| self.slots()[slot].add_parts(1));
        self.slots()[own.slot()].set_parts(0);
        self.slots().close(own)
    }
}

/// Waits until all that came before it is complete.
struct Flush;

impl Job for Flush {
    fn advance(&mut self, op: &mut Posting<'_>) -> Result<Option<u64>> {
        if !op.link.have_earlier_jobs_ended() {
            return Ok(None);
        }
        op.link.take_unreported().map_or(Ok(Some(0)), Err)
    }

    fn rewind(&mut self) -> bool {
        true
    }

    /// Its error is an earlier operation's, which is reported only this once.
    fn needs_nic(&self) -> bool {
        false
    }
}
