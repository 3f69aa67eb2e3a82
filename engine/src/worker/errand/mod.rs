//! Errands: the requests that the control plane serves, and not a queue pair.
//!
//! An errand is a state machine that never waits. Whatever it awaits leaves mail for its worker,
//! which then [advances](Worker::advance_errands) all that it has. So no operation and no poll
//! looks at them. A blocking call [runs](Worker::run_errand) the same machine to its end.

mod connecting;
mod unpacking;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, clock, error};

pub(super) use self::connecting::Connecting;
#[cfg(feature = "tokio")]
pub(crate) use self::unpacking::Limit;
use self::unpacking::MappingTurns;
pub(crate) use self::unpacking::Unpacking;
use super::slots::Claim;
use super::{Handle, Outcome, Request, Worker};
use crate::control::Resolver;
use crate::transport::SlotId;
use crate::{Error, PeerId, RemoteKey, Result};

/// The most errands that a worker has in flight.
const MAX_ERRANDS: usize = 4096;

pub(crate) trait Errand: Send + Sync + 'static {
    /// Goes as far as it can without waiting. It gives `None` until it has ended.
    fn advance(&mut self, worker: &mut Worker) -> Result<Option<Found>>;

    /// When it must be advanced, even if nothing has happened.
    fn due(&self) -> Instant;

    /// Frees what it has made in the worker, after it has failed or its request was dropped.
    fn undo(&mut self, _worker: &mut Worker, _why: &Error) {}
}

/// What an errand yields.
pub(crate) enum Found {
    Peer(PeerId),
    Key(RemoteKey),
}

/// A worker's errands, by the numbers in their [`Claim`]s, which is the order of their starts.
pub(super) struct Errands {
    running: BTreeMap<u64, Running>,
    /// The results that have yet to be collected.
    found: BTreeMap<u64, (Arc<Claim>, Found)>,
    started: u64,
    /// The links that were [discarded](Worker::discard), and still have their places.
    pub discarded: Vec<PeerId>,
    /// The times at which the engine's thread will wake the worker.
    alarms: BTreeSet<Instant>,
    mapping_turns: MappingTurns,
    pub resolver: Arc<Resolver>,
    process: Process,
}

struct Running {
    errand: Box<dyn Errand>,
    /// It has one part until the errand ends.
    slot: SlotId,
    claim: Arc<Claim>,
}

impl Default for Errands {
    fn default() -> Self {
        let (running, found, discarded, alarms, mapping_turns, resolver) = Default::default();
        let process = Process::current();
        Self { running, found, started: 0, discarded, alarms, mapping_turns, resolver, process }
    }
}

impl Drop for Errands {
    fn drop(&mut self) {
        // In a forked child, their sockets are still the parent's.
        if !self.process.is_current() {
            std::mem::forget(std::mem::take(&mut self.running));
        }
    }
}

impl Worker {
    /// Starts the errand that `make` gives for the engine's deadline. It must yield a `T`.
    pub(super) fn start_errand<T: Outcome, E: Errand>(
        &mut self,
        make: impl FnOnce(&mut Self, Instant) -> Result<E>,
    ) -> Result<Request<T>> {
        self.engine.shared.require_own()?;
        if self.errands.running.len() >= MAX_ERRANDS {
            self.advance_errands();
        }
        if self.errands.running.len() >= MAX_ERRANDS {
            return Err(error!(
                QueueFull,
                "the worker has {MAX_ERRANDS} connects, look-ups and unpacks in flight"
            )
            .remedy("wait for some of them"));
        }
        let errand = Box::new(make(self, clock::now() + self.engine.timeout())?);
        self.errands.started += 1;
        let claim = Claim::new(self.errands.started, &self.sleep.inbox);
        let mut handle = self.slots.open_with_part();
        handle.set_claim(claim.clone());
        let mut running = Running { errand, slot: handle.slot(), claim };
        if self.advance_one(&mut running) {
            self.set_alarm(running.errand.due());
            self.errands.running.insert(running.claim.errand, running);
        }
        Ok(Request::new(handle))
    }

    /// Drives the worker until `errand` has ended.
    pub(super) fn run_errand(&mut self, mut errand: impl Errand) -> Result<Found> {
        loop {
            let due = errand.due();
            let look = |worker: &mut Self| match errand.advance(worker).transpose() {
                None if errand.due() == due => None,
                end => Some(end),
            };
            if let Some(end) = self.block(Some(due), look).flatten() {
                self.on_errand_ended();
                return end.inspect_err(|why| errand.undo(self, why));
            }
        }
    }

    /// As [`wait`](Self::wait), for the request of an errand.
    pub(super) fn collect(&mut self, mut handle: Handle) -> Result<Found> {
        self.slots.find(&handle)?;
        let claim = handle.take_claim().expect("the request of an errand has a claim");
        if let Err(error) = self.finish(handle, self.deadline).result {
            // After the caller's deadline, the errand is still running.
            if self.errands.running.contains_key(&claim.errand) {
                claim.give_up();
            }
            return Err(error);
        }
        Ok(self.errands.found.remove(&claim.errand).expect("a result for each success").1)
    }

    /// Calls off the errand of a request, if it has one that is still running.
    pub(super) fn cancel_errand(&mut self, handle: &Handle) {
        if let Some(claim) =
            handle.claim().filter(|it| self.errands.running.contains_key(&it.errand))
        {
            claim.give_up();
            self.advance_errands();
        }
    }

    /// Takes every errand as far as it goes, and clears up after those whose requests were dropped.
    pub(super) fn advance_errands(&mut self) {
        self.discard_unwanted();
        let mut running = std::mem::take(&mut self.errands.running);
        let before = running.len();
        running.retain(|_, running| self.advance_one(running));
        if let Some(due) = running.values().map(|running| running.errand.due()).min() {
            self.set_alarm(due);
        }
        self.errands.running = running;
        if self.errands.running.len() < before {
            self.on_errand_ended();
        }
    }

    /// Frees the results whose requests were dropped.
    fn discard_unwanted(&mut self) {
        let mut unwanted = Vec::new();
        self.errands.found.retain(|_, (claim, found)| {
            let is_wanted = !claim.is_given_up();
            if let (false, Found::Peer(peer)) = (is_wanted, found) {
                unwanted.push(*peer);
            }
            is_wanted
        });
        for peer in unwanted {
            // A goodbye says that this end has flushed, and the user may have answered an early event.
            let flushed = self.links.get(peer).filter(|it| it.rdma.is_settled() && !it.has_jobs());
            flushed.and_then(|link| link.channel()).inspect(|it| it.say_goodbye());
            self.discard(peer);
        }
    }

    /// Ends a link that its user was never given. It keeps its place until the next
    /// [sweep](Self::sweep), since errands advance inside calls that may have borrowed any link.
    fn discard(&mut self, peer: PeerId) {
        // The user may have found it among the worker's peers, and freed it.
        if let Ok(link) = self.links.find(peer) {
            self.end(link, error!(Closed, "the connect was given up at this end"), false);
            self.events.retract_disconnected(peer);
            self.forget_messages(link);
            self.errands.discarded.push(peer);
        }
    }

    /// Frees the places of the discarded links. No link may be borrowed.
    pub(super) fn sweep(&mut self) {
        while let Some(peer) = self.errands.discarded.pop() {
            self.abort(peer).ok();
        }
    }

    /// Tells whether it is still running.
    fn advance_one(&mut self, Running { errand, slot, claim }: &mut Running) -> bool {
        let end = match claim.is_given_up() {
            true => Err(error!(Cancelled, "it was called off")),
            false => errand.advance(self),
        };
        let error = match end {
            Ok(None) => return true,
            Ok(Some(found)) => {
                self.errands.found.insert(claim.errand, (claim.clone(), found));
                None
            }
            Err(why) => {
                errand.undo(self, &why);
                Some(why)
            }
        };
        if let Some(id) = self.slots.end_part(*slot, error.as_ref()) {
            self.events.push_ended(id, &mut self.slots);
        }
        false
    }

    /// Has the other errands advanced again, in case one waits for the turn that this one had.
    fn on_errand_ended(&mut self) {
        self.errands.mapping_turns.prune();
        if !self.errands.running.is_empty() {
            self.sleep.inbox.remind();
        }
    }

    /// Makes sure that the worker gets mail by `due`. Later errands have later deadlines, so one
    /// timer serves many.
    fn set_alarm(&mut self, due: Instant) {
        let (now, alarms) = (clock::now(), &mut self.errands.alarms);
        // One whose time has come may have rung already.
        alarms.retain(|&at| at > now);
        if alarms.first().is_none_or(|&first| first > due) {
            alarms.insert(due);
            let inbox = Arc::downgrade(&self.sleep.inbox);
            let ring = move |_: &_| inbox.upgrade().iter().for_each(|inbox| inbox.wake());
            self.engine.shared.reactor.after(due.saturating_duration_since(now), ring);
        }
    }
}

impl Found {
    pub fn into_peer(self) -> PeerId {
        let Self::Peer(peer) = self else { unreachable!("only a connect has this result") };
        peer
    }

    pub fn into_key(self) -> RemoteKey {
        let Self::Key(key) = self else { unreachable!("only an unpack has this result") };
        key
    }
}
