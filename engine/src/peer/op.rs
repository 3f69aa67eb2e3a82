//! An operation, and the ways to run one.
//!
//! Each way tries the same four things in turn:
//!
//! 1. A copy through a mapping.
//! 2. *Routine* WRs on the primary lane: those whose flags are constants, since no CQE is due and no
//!    fence is pending.
//! 3. One *planned* WR there, whose flags are worked out at run time.
//! 4. The general case. It checks everything, explains a refusal, and may split a transfer or wait.
//!
//! The first two take a few comparisons to rule out. They are inlined into the caller, though `wait`
//! inlines only the first. All WRs go through a `Sender`.

use std::fmt;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use bellpull_base::{ErrorExt, error};

use super::Peer;
use super::transfer::MAX_PIECES;
use crate::transport::{SlotId, Wr};
use crate::verbs::Buffer;
use crate::worker::{Ended, Handle, Job, LinkMut, Pinned, Posting};
use crate::{Counter, Error, Outcome, Request, Result};

/// An operation that has been described, and not yet run. Run it in one of these ways:
///
/// | Call | It returns when | Its end shows in |
/// |---|---|---|
/// | [`wait`](Self::wait) | it is complete | the result |
/// | [`post`](Self::post) | it is on its way | a flush |
/// | [`count`](Self::count) | it is on its way | a [`Counter`] |
/// | [`start`](Self::start) | it is on its way | a [`Request`] |
/// | [`queue`](Self::queue) | at once | a [`Request`], which can be cancelled |
///
/// Each checks the key, the bounds and the alignment before it posts anything, and all but the last
/// wait for room if the queue is full. Each has finished with any slice when it returns. So a get into a slice is
/// complete by then, and so is whatever takes several round trips: an accumulate, an atomic that
/// the device lacks, or a get into a span that overlaps its source. A put from such a span also
/// waits for the peer's earlier operations.
#[must_use = "an operation does nothing until it is run, as by `wait` or `post`"]
pub struct Op<'a, K> {
    peer: Peer<'a>,
    kind: K,
    timeout: Option<Duration>,
}

/// What an [`Op`] does. This trait is sealed.
pub trait OpKind: Issue {
    /// What it yields: nothing, a fetched value, or the [`Buffer`] that it was given.
    type Output: Outcome;
}

pub trait Issue: Sized {
    /// Whether [`through_mapping`](Self::through_mapping) ends with plain stores, which a CPU may
    /// hold back.
    const STORES: bool = false;
    /// Whether [`post_routine`](Self::post_routine) ends with a read or an atomic, which needs no flush.
    const FETCHES: bool = false;
    /// Whether it ends with a signal.
    const SIGNALS: bool = false;

    /// Does it through a mapping, if the gates of the key and the link allow that.
    #[inline(always)]
    fn through_mapping(&mut self, _link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        None
    }

    /// Posts it on the primary lane with no wait, if the gates and the lane allow that. `wr` says who
    /// waits for it, and whether it must be routine or may be planned. If it had a buffer and copied
    /// that, it returns the buffer. If it posts nothing, it returns the whole operation as the error.
    #[inline(always)]
    fn post_routine(self, _link: &mut LinkMut<'_>, _wr: Wr) -> Result<Option<Buffer>, Self> {
        Err(self)
    }

    /// The general case. What it has by the time it returns is in the result, and what comes later
    /// goes to the slot of `op`.
    fn issue(self, op: &mut Posting<'_>) -> Ended;

    /// Checks it, and makes a copy that can wait in the link's backlog. There is none of an operation
    /// that needs its caller until it is complete.
    fn job(&self, _link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        Ok(None)
    }

    /// If it is a get into slices, does it. That can be repeated.
    fn fill_slices(&mut self, _op: &mut Posting<'_>) -> Option<Result<()>> {
        None
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        None
    }
}

type Failure<K> = <<K as OpKind>::Output as Outcome>::Error;

impl<'a, K: OpKind> Op<'a, K> {
    #[inline(always)]
    pub(super) fn new(peer: &'a mut Peer<'_>, kind: K) -> Self {
        Self { peer: peer.reborrow(), kind, timeout: None }
    }

    /// Gives the call that runs it a deadline, as [`Worker::within`](crate::Worker::within) does.
    /// With a timeout of 0, a full queue is an error and not a wait.
    ///
    /// An operation of several requests that runs out of time half-way posts no more of them.
    #[inline(always)]
    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Starts it, and forgets it. A fetched value is discarded, and a buffer returns to its pool.
    #[inline(always)]
    pub fn post(self) -> Result<(), Failure<K>> {
        let Self { mut peer, mut kind, timeout } = self;
        if let Some(result) = kind.through_mapping(&mut peer.link) {
            return Self::accepted(Ended { result, buffer: kind.into_buffer() });
        }
        if let Err(kind) = post_routine(&mut peer, kind, Waiter::None) {
            out_of_line(peer, move |mut peer| match post_planned(&mut peer, kind, Waiter::None) {
                Ok(_) => Ok(()),
                Err(kind) => Self::accepted(issue(peer, kind, timeout, None)),
            })?;
        }
        Ok(())
    }

    /// Runs it, and waits until it is complete.
    #[inline(always)]
    pub fn wait(self) -> Result<K::Output, Failure<K>> {
        let Self { mut peer, mut kind, timeout } = self;
        K::Output::conclude(match complete_through_mapping(&mut peer, &mut kind) {
            Some(result) => Ended { result, buffer: kind.into_buffer() },
            None => out_of_line(peer, move |peer| post_and_wait(peer, kind, timeout)),
        })
    }

    /// As [`post`](Self::post), and adds one to `counter` when it is complete.
    #[inline(always)]
    pub fn count(self, counter: &Counter) -> Result<(), Failure<K>> {
        let Self { mut peer, mut kind, timeout } = self;
        let counter = match peer.link.find_counter(counter) {
            Ok(counter) => counter,
            Err(error) => return Err(K::Output::refusal(error, kind.into_buffer())),
        };
        if let Some(result) = complete_through_mapping(&mut peer, &mut kind) {
            match result {
                Ok(_) => peer.link.slots()[counter].count_one(),
                Err(_) => peer.link.recount_as_error(),
            }
            return Self::accepted(Ended { result, buffer: kind.into_buffer() });
        }
        if let Err(kind) = post_routine(&mut peer, kind, Waiter::Counter(counter)) {
            out_of_line(peer, move |mut peer| {
                match post_planned(&mut peer, kind, Waiter::Counter(counter)) {
                    Ok(_) => Ok(()),
                    Err(kind) => Self::accepted(issue_and_count(peer, kind, timeout, counter)),
                }
            })?;
        }
        Ok(())
    }

    /// Starts it, and gives a handle to its result.
    #[inline(always)]
    pub fn start(self) -> Result<Request<K::Output>, Failure<K>> {
        let timeout = self.timeout;
        self.start_or(
            #[inline(always)]
            move |peer, kind, slot| issue_to(peer, kind, peer.link.deadline(timeout), slot),
        )
    }

    /// As [`start`](Self::start), but it never waits. What the queues have no room for goes to the
    /// peer's backlog, from which the worker posts it whenever it is driven. If the
    /// [backlog](crate::WorkerOptions::backlog) is full, the error is `QueueFull`.
    ///
    /// A long transfer is posted a few MiB at a time, and so can be
    /// [cancelled](crate::Worker::cancel). To the other ways of running an operation, a backlog is a
    /// full queue. An operation that is complete when any of those returns cannot be queued, nor can one of
    /// over 2²⁰ pieces. They give `InvalidInput` unless they go through a mapping.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions, Event};
    /// # use std::time::Duration;
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let grant = engine.allocate(8000)?.grant(.., Access::WRITE)?;
    /// # let mut worker = engine.worker()?;
    /// # let id = worker.loopback()?;
    /// # let key = worker.peer(id)?.unpack(&grant.pack())?;
    /// let mut puts = Vec::new();
    /// for word in 0..1000 {
    ///     puts.push(worker.peer(id)?.put(&key, 8 * word, 7u64).queue()?); // more than a queue holds
    /// }
    /// worker.wait_for_quorum(&puts, 1000)?;
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias("nonblocking", "try_post"))]
    #[inline(always)]
    pub fn queue(self) -> Result<Request<K::Output>, Failure<K>> {
        self.start_or(queue_to)
    }

    /// `general` runs it if it is not routine, for a slot that has one part.
    #[inline(always)]
    fn start_or(
        self,
        general: impl FnOnce(&mut Peer<'_>, K, SlotId) -> Ended,
    ) -> Result<Request<K::Output>, Failure<K>> {
        let Self { mut peer, mut kind, .. } = self;
        let handle = peer.link.slots().open_with_part();
        if let Some(result) = complete_through_mapping(&mut peer, &mut kind) {
            if result.is_err() {
                peer.link.recount_as_error();
            }
            peer.link.slots()[handle.slot()].set_parts(0);
            return Self::started(&mut peer, handle, Ended { result, buffer: kind.into_buffer() });
        }
        match post_routine(&mut peer, kind, Waiter::Request(handle.slot())) {
            Ok(None) => Ok(Request::new(handle)),
            Ok(buffer) => Self::started(&mut peer, handle, Ended { result: Ok(0), buffer }),
            Err(kind) => out_of_line(peer, move |mut peer| {
                let ended = general(&mut peer, kind, handle.slot());
                Self::started(&mut peer, handle, ended)
            }),
        }
    }

    /// As [`start`](Self::start), and its end is also an [`Event::Ended`](crate::Event::Ended)
    /// with `id`.
    #[inline(always)]
    pub fn start_as(self, id: u64) -> Result<Request<K::Output>, Failure<K>> {
        let Self { mut peer, kind, timeout } = self;
        let request = Op { peer: peer.reborrow(), kind, timeout }.start()?;
        peer.link.announce_end(request.slot(), id);
        Ok(request)
    }

    #[inline(always)]
    fn started(
        peer: &mut Peer<'_>,
        handle: Handle,
        ended: Ended,
    ) -> Result<Request<K::Output>, Failure<K>> {
        let kept = keep(&mut peer.link, handle, ended);
        kept.map(Request::new).map_err(|(error, buffer)| K::Output::refusal(error, buffer))
    }

    #[inline(always)]
    fn accepted(Ended { result, buffer }: Ended) -> Result<(), Failure<K>> {
        result.map(drop).map_err(|error| K::Output::refusal(error, buffer))
    }
}

/// As [`Issue::through_mapping`], and makes sure that the operation is complete.
#[inline(always)]
fn complete_through_mapping<K: Issue>(peer: &mut Peer<'_>, kind: &mut K) -> Option<Result<u64>> {
    let result = kind.through_mapping(&mut peer.link)?;
    if K::STORES {
        fence(Ordering::SeqCst);
    }
    Some(result)
}

/// Who hears of a routine operation's end.
#[derive(Clone, Copy)]
enum Waiter {
    None,
    Counter(SlotId),
    /// Its slot has a part already, and also gets the operation's value or buffer.
    Request(SlotId),
}

/// As [`Issue::post_routine`], with the worker's bookkeeping.
#[inline(always)]
fn post_routine<K: Issue>(
    peer: &mut Peer<'_>,
    kind: K,
    waiter: Waiter,
) -> Result<Option<Buffer>, K> {
    post_at_once(peer, kind, waiter, false)
}

/// As [`post_routine`], for a WR that only needs other flags: because a CQE is due, say, or because it
/// follows a fence. An operation with a signal takes several WRs, and is left to the general case.
#[inline(always)]
fn post_planned<K: Issue>(
    peer: &mut Peer<'_>,
    kind: K,
    waiter: Waiter,
) -> Result<Option<Buffer>, K> {
    if K::SIGNALS { Err(kind) } else { post_at_once(peer, kind, waiter, true) }
}

#[inline(always)]
fn post_at_once<K: Issue>(
    peer: &mut Peer<'_>,
    kind: K,
    waiter: Waiter,
    is_planned: bool,
) -> Result<Option<Buffer>, K> {
    let wr = Wr { is_planned, deferred: peer.batched, ..Wr::default() };
    let wr = match waiter {
        Waiter::None => wr,
        Waiter::Counter(slot) => Wr { awaited: true, waiter: Some(slot), ..wr },
        Waiter::Request(slot) => Wr { awaited: true, waiter: Some(slot), slot: Some(slot), ..wr },
    };
    let copied = kind.post_routine(&mut peer.link, wr)?;
    if wr.awaited && !K::FETCHES {
        peer.link.queue_flush();
    }
    if let Waiter::Counter(counter) = waiter {
        peer.link.slots()[counter].count_later();
    }
    peer.link.count_operation();
    peer.link.on_posted();
    if K::SIGNALS {
        // Room was kept for the wake. Should the queue pair refuse it, the next poll tells why.
        peer.link.after_signal(peer.batched).ok();
    }
    Ok(copied)
}

/// Calls `general` out of line. The closure has its own copy of the operation, so that the inlined
/// paths never need theirs in memory.
#[inline(always)]
fn out_of_line<'a, T>(peer: Peer<'a>, general: impl FnOnce(Peer<'a>) -> T) -> T {
    #[cold]
    #[inline(never)]
    fn call<T>(general: impl FnOnce() -> T) -> T {
        general()
    }
    call(move || general(peer))
}

#[inline(always)]
fn issue(
    peer: Peer<'_>,
    kind: impl Issue,
    timeout: Option<Duration>,
    slot: Option<SlotId>,
) -> Ended {
    let deadline = peer.link.deadline(timeout);
    Posting::run(peer.link, peer.batched, deadline, slot, |op| issue_in_turn(op, kind))
}

/// As [`Issue::issue`], behind whatever is in the link's backlog.
#[inline(always)]
fn issue_in_turn(op: &mut Posting<'_>, kind: impl Issue) -> Ended {
    if !op.link.is_plain() {
        if op.link.has_failover() {
            return issue_with_failover(op, kind);
        }
        if let Err(error) = op.await_backlog() {
            return refusal(kind, error);
        }
    }
    kind.issue(op)
}

/// Runs an operation so that it can be repeated if a NIC is lost: as a job, or else to its end.
#[cold]
#[inline(never)]
fn issue_with_failover(op: &mut Posting<'_>, mut kind: impl Issue) -> Ended {
    match kind.job(&mut op.link) {
        Ok(Some(job)) => return op.run_job(job, kind.into_buffer()),
        Ok(None) => {}
        Err(error) => return refusal(kind, error),
    }
    loop {
        if let Err(error) = op.pin() {
            return refusal(kind, error);
        }
        let Some(filled) = kind.fill_slices(op) else { break };
        if let Pinned::Ended(result) = op.unpin(filled.map(|()| 0)) {
            return Ended { result, buffer: kind.into_buffer() };
        }
    }
    let Ended { result, buffer } = kind.issue(op);
    let result = match op.unpin(result) {
        Pinned::Ended(result) => result,
        Pinned::Interrupted(why) => {
            // Until the link has moved, the peer's old queue pairs may still take its WRs.
            op.without_deadline(|op| op.wait_while(|link| !link.is_open())).ok();
            Err(why.uncertain())
        }
    };
    Ended { result, buffer }
}

#[inline(always)]
fn refusal(kind: impl Issue, error: Error) -> Ended {
    Ended { result: Err(error), buffer: kind.into_buffer() }
}

/// Posts an operation or adds it to the backlog, for a request whose `slot` has one part.
fn queue_to(peer: &mut Peer<'_>, kind: impl Issue, slot: SlotId) -> Ended {
    let kind = match post_planned(peer, kind, Waiter::Request(slot)) {
        Ok(buffer) => return Ended { result: Ok(0), buffer },
        Err(kind) => kind,
    };
    let job = peer.link.check_backlog_room().and_then(|()| kind.job(&mut peer.link));
    let job = job.and_then(|job| {
        job.ok_or_else(|| {
            error!(
                InvalidInput,
                "a backlog takes no get into a slice, no accumulate, no atomic that the device lacks, \
                 and no transfer whose sides overlap or that has over {MAX_PIECES} pieces"
            )
            .remedy("split the transfer, or run the operation with `start` or `wait`")
        })
    });
    let ended = match job {
        Ok(job) => peer.link.queue(job, kind.into_buffer(), slot),
        Err(error) => refusal(kind, error),
    };
    match ended.result {
        Ok(_) => peer.link.count_operation(),
        Err(_) => {
            peer.link.count_error();
            peer.link.slots()[slot].set_parts(0);
        }
    }
    ended
}

/// Posts any operation, for a request whose `slot` has one part.
#[inline(always)]
fn issue_to(
    peer: &mut Peer<'_>,
    kind: impl Issue,
    deadline: Option<Instant>,
    slot: SlotId,
) -> Ended {
    match post_planned(peer, kind, Waiter::Request(slot)) {
        Ok(buffer) => Ended { result: Ok(0), buffer },
        Err(kind) => {
            peer.link.slots()[slot].set_parts(0);
            Posting::run(peer.link.reborrow(), peer.batched, deadline, Some(slot), |op| {
                issue_in_turn(op, kind)
            })
        }
    }
}

fn post_and_wait(mut peer: Peer<'_>, kind: impl Issue, timeout: Option<Duration>) -> Ended {
    let (deadline, handle) = (peer.link.deadline(timeout), peer.link.slots().open_with_part());
    let ended = match post_routine(&mut peer, kind, Waiter::Request(handle.slot())) {
        Ok(buffer) => Ended { result: Ok(0), buffer },
        Err(kind) => issue_to(&mut peer, kind, deadline, handle.slot()),
    };
    match keep(&mut peer.link, handle, ended) {
        Ok(handle) => peer.link.finish(handle, deadline),
        Err((error, buffer)) => Ended { result: Err(error), buffer },
    }
}

/// The operation may use several lanes, so it gets a slot of its own, whose end the counter counts.
#[inline(always)]
fn issue_and_count(
    mut peer: Peer<'_>,
    kind: impl Issue,
    timeout: Option<Duration>,
    counter: SlotId,
) -> Ended {
    let handle = peer.link.slots().open();
    let ended = issue(peer.reborrow(), kind, timeout, Some(handle.slot()));
    match ended.result {
        Ok(_) => peer.link.slots().count_in(handle, counter),
        Err(_) => peer.link.slots().abandon(handle),
    }
    ended
}

/// Adds to an operation's slot what it had when it was issued. If that is an error, it gives the
/// slot up instead, and returns the buffer if the device has let go of it.
#[inline(always)]
fn keep(
    link: &mut LinkMut<'_>,
    handle: Handle,
    Ended { result, buffer }: Ended,
) -> Result<Handle, (Error, Option<Buffer>)> {
    let slot = &mut link.slots()[handle.slot()];
    match result {
        Ok(value) => {
            slot.absorb(value, buffer);
            Ok(handle)
        }
        Err(error) => {
            let buffer = buffer.or_else(|| slot.take_buffer());
            link.slots().abandon(handle);
            Err((error, buffer))
        }
    }
}

impl<K> fmt::Debug for Op<'_, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Op").field("peer", &self.peer).finish_non_exhaustive()
    }
}
