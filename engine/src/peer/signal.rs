//! Signals: a word that changes after some data has landed, and wakes whoever waits on it.

use std::sync::atomic::{Ordering, fence};

use bellpull_base::ErrorExt;

use super::atomic::{self, Native};
use super::data::Side;
use super::op::Issue;
use super::put::{self, Put};
use super::transfer::Transfer;
use super::{Data, Op, OpKind, Peer, path};
use crate::import::Import;
use crate::transport::{LaneIx, Sender, Wr};
use crate::verbs::{Access, Buffer, Refused, Request};
use crate::worker::{Ended, Job, LinkMut, Posting};
use crate::{RemoteKey, Result};

/// The WRs after a signal's data: the signal, and the flush read and the wake that it may need.
const FOLLOWERS: u8 = 3;

/// A change to an aligned 64-bit word of a peer's, for
/// [`Worker::wait_until`](crate::Worker::wait_until) there.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    key: &'a RemoteKey,
    offset: usize,
    value: u64,
    adds: bool,
}

impl<'a> Signal<'a> {
    /// Writes `value`. It works on every device, and its key needs [`Access::WRITE`].
    #[inline]
    pub fn set(key: &'a RemoteKey, offset: usize, value: u64) -> Self {
        Self { key, offset, value, adds: false }
    }

    /// Adds `value`, so that many peers can share a word. Its key needs [`Access::ATOMIC`].
    #[inline]
    pub fn add(key: &'a RemoteKey, offset: usize, value: u64) -> Self {
        Self { key, offset, value, adds: true }
    }

    /// Whether the gates of its key and the link let it go by RDMA with no other check.
    #[inline(always)]
    fn is_admitted(&self, link: &LinkMut<'_>) -> bool {
        let key: &Import = &self.key.import;
        let is_allowed = match self.adds {
            true => key.posted_atomics.admits(self.offset, 8) && !key.is_relaxed,
            false => key.posted_writes.admits(self.offset, 8),
        };
        is_allowed
            && key.first.at(self.offset as u64).address.is_multiple_of(8)
            && link.admits_rdma(key, key.is_mapped)
            && !link.is_loopback()
    }

    /// Posts it as a routine write, which may not pass the writes before it.
    #[inline(always)]
    fn write_routine(&self, sender: &mut Sender<'_>, wr: Wr) -> Result<(), Refused> {
        let (value, to) = (self.value.to_le_bytes(), self.key.import.first.at(self.offset as u64));
        sender.post_ordered(Wr { bytes: 8, slot: None, ..wr }, Request::write(&value, to))
    }

    /// A job that sends it once `data`, and all that came before, are complete.
    pub(super) fn after(&self, link: &LinkMut<'_>, data: Option<Transfer>) -> Result<Box<dyn Job>> {
        let Self { key, offset, value, adds } = *self;
        self.check(link)?;
        Ok(Box::new(Signalling { data, key: key.clone(), offset, value, adds, is_sent: false }))
    }

    pub(super) fn check(&self, link: &LinkMut<'_>) -> Result<()> {
        let key = &self.key.import;
        if self.adds {
            return atomic::check(link, key, Access::ATOMIC, self.offset, 8, 8);
        }
        link.check_owner(key.owner)?;
        key.check_aligned(Access::WRITE, self.offset, 8, 8)
    }

    /// Waits for all that could hold the signal up, before any of the operation is posted. Under a
    /// deadline that includes room for the data and their [`FOLLOWERS`].
    fn prepare(&self, op: &mut Posting<'_>) -> Result<()> {
        if op.link.is_loopback() {
            // Its signal is flushed, whatever the deadline.
            op.await_turn(&self.key.import)?;
        } else if self.adds {
            op.await_turn_or_hold(&self.key.import)?;
        }
        if op.has_deadline() { op.await_places(1 + FOLLOWERS) } else { Ok(()) }
    }

    /// Sends it behind the rest of the operation, which is on the primary lane if it is anywhere.
    /// With `is_relaxed`, the target may place that data out of order.
    fn send(&self, op: &mut Posting<'_>, is_relaxed: bool) -> Result<()> {
        match op.has_deadline() {
            // A wait for a credit could end at the deadline, and leave the data without their signal.
            true => op.on_advance(FOLLOWERS, |op| self.post(op, is_relaxed)),
            false => self.post(op, is_relaxed),
        }
    }

    fn post(&self, op: &mut Posting<'_>, is_relaxed: bool) -> Result<()> {
        let key: &Import = &self.key.import;
        let mut is_behind_rdma = op.has_posted();
        if is_behind_rdma && self.adds && atomic::require_device_atomics(&op.link).is_err() {
            // Only the CPU can add, so the data must land first.
            op.without_deadline(Posting::flush)?;
            is_behind_rdma = false;
        }
        fence(Ordering::Release);
        let by_cpu = !is_behind_rdma
            && (!self.adds || key.has_cpu_atomics && !op.has_atomics_in_flight(key));
        if let Some(view) = path::mapping(op, key, by_cpu)? {
            match self.adds {
                true => view.fetch_add(self.offset, self.value).map(drop)?,
                false => view.store(self.offset, self.value)?,
            }
            op.on_copy(8);
        } else {
            if is_behind_rdma && (is_relaxed || key.is_relaxed) {
                // A read forces the data into place, and a fence holds the signal until then.
                op.flush_and_fence(LaneIx::PRIMARY)?;
            } else if !self.adds {
                // An atomic keeps its turn, but a write could pass the data.
                op.fence_writes();
            }
            if self.adds {
                Native::Add(self.value).post(op, key, key.first.at(self.offset as u64), None)?;
            } else {
                let wr = Wr { awaited: op.slot().is_some(), ..op.wr() };
                let value = Side::Bytes(&self.value.to_le_bytes()[..]);
                put::write(op, key, None, self.offset, value, wr, false)?;
            }
        }
        if op.link.is_loopback() {
            // Nobody else would drive this worker to pass a wake on.
            op.without_deadline(Posting::flush)?;
            op.link.wake_sleepers();
            return Ok(());
        }
        op.link.after_signal(op.is_batched())
    }
}

impl Peer<'_> {
    /// A [`put`](Self::put), and then `signal`. Whoever sees the signal sees all of the data.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions};
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let memory = engine.allocate(4096)?;
    /// # let grant = memory.grant(.., Access::READ | Access::WRITE)?;
    /// # let mut worker = engine.worker()?;
    /// # let id = worker.loopback()?;
    /// # let key = worker.peer(id)?.unpack(&grant.pack())?;
    /// let signal = bellpull::Signal::set(&key, 0, 1);
    /// worker.peer(id)?.put_with_signal(&key, 8, 42u64, signal).post()?;
    ///
    /// // At the target.
    /// worker.wait_until(&memory, 0, std::time::Duration::from_secs(5), |word| word == 1)?;
    /// assert_eq!(memory.load(8)?, 42);
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias = "shmem_put_signal")]
    #[inline(always)]
    pub fn put_with_signal<'a, D: Data>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        data: D,
        signal: Signal<'a>,
    ) -> Op<'a, impl OpKind<Output = D::Output> + use<'a, D>> {
        Op::new(self, PutWithSignal { put: Put { key: &key.import, offset, data }, signal })
    }

    /// A [`fence`](Self::fence), and then `signal`. Whoever sees the signal sees the effect of
    /// every earlier operation on this peer.
    pub fn signal<'a>(
        &'a mut self,
        signal: Signal<'a>,
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a>> {
        Op::new(self, signal)
    }
}

impl OpKind for Signal<'_> {
    type Output = ();
}

impl Issue for Signal<'_> {
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        self.check(&op.link)
            .and_then(|()| op.fence())
            .and_then(|()| self.prepare(op))
            .and_then(|()| self.send(op, false))
            .into()
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        self.after(link, None).map(Some)
    }
}

/// A signal in a backlog, with the data that go before it.
struct Signalling {
    data: Option<Transfer>,
    key: RemoteKey,
    offset: usize,
    value: u64,
    adds: bool,
    is_sent: bool,
}

impl Job for Signalling {
    fn advance(&mut self, op: &mut Posting<'_>) -> Result<Option<u64>> {
        if self.is_sent {
            // Only its wake had found no room.
            return op.link.after_signal(false).map(|()| Some(0));
        }
        let is_posted = self.data.as_mut().map_or(Ok(Some(0)), |data| data.advance(op))?.is_some();
        if !is_posted || op.has_acted() || !op.link.have_earlier_jobs_ended() {
            return Ok(None);
        }
        let Self { offset, value, adds, .. } = *self;
        let signal = Signal { key: &self.key, offset, value, adds };
        let sent = match self.data {
            Some(_) => signal
                .check(&op.link)
                .and_then(|()| signal.prepare(op))
                .and_then(|()| signal.send(op, false)),
            None => signal.issue(op).result.map(drop),
        };
        self.is_sent = op.has_acted();
        sent.map(|()| Some(0))
    }

    /// A cancellation promises that the signal is not sent, and a sent one is owed its wake.
    fn can_stop(&self) -> bool {
        !self.is_sent
    }

    fn covers_earlier(&self) -> bool {
        self.data.is_none() && !self.is_sent
    }

    /// The target may have seen the signal, and changed the word or the data since.
    fn rewind(&mut self) -> bool {
        !self.is_sent && self.data.as_mut().is_none_or(Job::rewind)
    }

    fn copied(&self) -> usize {
        self.data.as_ref().map_or(0, Job::copied)
    }
}

struct PutWithSignal<'a, D> {
    put: Put<'a, D>,
    signal: Signal<'a>,
}

impl<D: Data> OpKind for PutWithSignal<'_, D> {
    type Output = D::Output;
}

impl<D: Data> Issue for PutWithSignal<'_, D> {
    const SIGNALS: bool = true;

    #[inline(always)]
    fn post_routine(self, link: &mut LinkMut<'_>, wr: Wr) -> Result<Option<Buffer>, Self> {
        if !(self.put.is_admitted(link) && self.signal.is_admitted(link)) {
            return Err(self);
        }
        let (signal, key) = (self.signal, &*self.signal.key.import);
        // Once the data are posted the signal must follow, so all that could refuse it is checked
        // first. `atomic_sender` gives nothing on a device that has no atomics.
        let (mut sender, latest) = match signal.adds {
            true => match link.atomic_sender(key) {
                Some((sender, latest)) => (sender, Some(latest)),
                None => return Err(self),
            },
            false => match link.sender().filter(|sender| sender.max_inline() >= 8) {
                Some(sender) => (sender, None),
                None => return Err(self),
            },
        };
        if !signal.adds && sender.lane().window().needs_own_cqe(wr) {
            return Err(self);
        }
        let data = Wr { awaited: false, waiter: None, ..wr };
        let copied =
            self.put.post_on(&mut sender, data, FOLLOWERS).map_err(|put| Self { put, signal })?;
        let is_posted = match latest {
            Some(latest) => {
                let word = key.first.at(signal.offset as u64);
                Native::Add(signal.value).post_routine(
                    &mut sender,
                    latest,
                    word,
                    Wr { slot: None, ..wr },
                )
            }
            None => signal.write_routine(&mut sender, wr).is_ok(),
        };
        if !is_posted {
            sender.abort(wr.waiter);
        }
        Ok(copied)
    }

    #[inline(never)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        let Self { put, signal } = self;
        if !path::avoided(put.key, put.data.side().span()).is_none()
            && signal.check(&op.link).is_ok()
        {
            // The data keep to their own NICs, and so the signal has to wait for them.
            let Ended { result, buffer } = put.issue(op);
            return Ended { result: result.and_then(|_| signal.issue(op).result), buffer };
        }
        let prepared = (signal.check(&op.link))
            .and_then(|()| path::mapping(op, &signal.key.import, false))
            .and_then(|_| signal.prepare(op));
        if let Err(error) = prepared {
            return Ended { result: Err(error), buffer: put.into_buffer() };
        }
        let is_relaxed = put.key.is_relaxed;
        let mut ended = put.issue_over(op, false);
        if ended.result.is_ok()
            && let Err(error) = signal.send(op, is_relaxed)
        {
            ended.result = Err(error.uncertain());
        }
        ended
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        self.put.transfer(link)?.map(|data| self.signal.after(link, Some(data))).transpose()
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        self.put.into_buffer()
    }
}
