//! Errands: the requests that the control plane serves, and not a queue pair.
//!
//! An errand is a state machine that never waits. Whatever it awaits leaves mail for its worker, which
//! then [advances](Worker::advance_errands) the errands that the mail concerns. So no operation and no
//! poll looks at them. A blocking call [runs](Worker::run_errand) the same machine to its end.

mod agenda;
mod connecting;
#[cfg(test)]
mod tests;
mod unpacking;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, clock, error};

use self::agenda::Agenda;
pub(super) use self::connecting::Connecting;
#[cfg(feature = "tokio")]
pub(crate) use self::unpacking::Limit;
use self::unpacking::MappingTurns;
pub(crate) use self::unpacking::Unpacking;
use super::slots::Claim;
use super::{Handle, Outcome, Request, Worker};
use crate::control::{ReplyTo, Resolver};
use crate::transport::SlotId;
use crate::{Error, PeerId, RemoteKey, Result};

/// The most errands that a worker has in flight.
const MAX_ERRANDS: usize = 4096;

pub(crate) trait Errand: Send + Sync + 'static {
    /// Goes as far as it can without waiting. It gives `None` until it has ended. Whatever it asks
    /// for, other than over its peer's control connection, must wake `reply_to`.
    fn advance(&mut self, worker: &mut Worker, reply_to: &ReplyTo) -> Result<Option<Found>>;

    /// When it must be advanced, even if nothing has happened.
    fn due(&self) -> Instant;

    /// The link whose news it must hear, once it has one.
    fn peer(&self) -> Option<PeerId>;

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
    agenda: Agenda,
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
        let (running, agenda, found, discarded, alarms, mapping_turns, resolver) =
            Default::default();
        let (started, process) = (0, Process::current());
        Self {
            running,
            agenda,
            found,
            started,
            discarded,
            alarms,
            mapping_turns,
            resolver,
            process,
        }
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
        make: impl FnOnce(&mut Self, Instant, &ReplyTo) -> Result<E>,
    ) -> Result<Request<T>> {
        self.engine.shared.require_own()?;
        if self.errands.running.len() >= MAX_ERRANDS {
            self.clear_up_errands();
        }
        if self.errands.running.len() >= MAX_ERRANDS {
            return Err(error!(
                QueueFull,
                "the worker has {MAX_ERRANDS} connects, look-ups and unpacks in flight"
            )
            .remedy("wait for some of them"));
        }
        self.errands.started += 1;
        let claim = Claim::new(self.errands.started, &self.sleep.inbox);
        let errand = Box::new(make(self, clock::now() + self.engine.timeout(), &claim.reply_to)?);
        let mut handle = self.slots.open_with_part();
        handle.set_claim(claim.clone());
        self.advance_one(Running { errand, slot: handle.slot(), claim });
        self.set_alarm();
        Ok(Request::new(handle))
    }

    /// Drives the worker until `errand` has ended.
    pub(super) fn run_errand(&mut self, mut errand: impl Errand) -> Result<Found> {
        let reply_to = ReplyTo::from(&self.sleep.inbox);
        loop {
            let due = errand.due();
            let look = |worker: &mut Self| match errand.advance(worker, &reply_to).transpose() {
                None if errand.due() == due => None,
                end => Some(end),
            };
            if let Some(end) = self.block(Some(due), look).flatten() {
                self.on_errand_ended(&errand);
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
            self.clear_up_errands();
        }
    }

    /// Advances the errands that have had `replies`, those of the `peers` that have news, and those that
    /// are due. One whose request was dropped has had a reply, and is cleared up after.
    pub(super) fn advance_errands(&mut self, replies: BTreeSet<u64>, peers: BTreeSet<PeerId>) {
        let mut numbers = replies;
        numbers.extend(self.errands.agenda.take_concerned(peers));
        for number in numbers {
            match self.errands.running.remove(&number) {
                Some(running) => {
                    self.errands.agenda.remove(number, &*running.errand);
                    self.advance_one(running);
                }
                None => self.discard_if_unwanted(number),
            }
        }
        self.set_alarm();
    }

    /// Frees what the errands that were given up hold, without waiting for the next progress.
    pub(super) fn clear_up_errands(&mut self) {
        self.advance_errands(self.sleep.inbox.collect_errands(), BTreeSet::new());
    }

    /// Has the next progress advance a peer's errands, for a change that leaves no mail.
    pub(super) fn stir_errands_of(&mut self, peer: PeerId) {
        if self.errands.agenda.stir(peer) {
            self.sleep.inbox.remind();
        }
    }

    /// Frees an errand's result if its request was dropped.
    fn discard_if_unwanted(&mut self, number: u64) {
        if let Entry::Occupied(entry) = self.errands.found.entry(number)
            && entry.get().0.is_given_up()
            && let (_, Found::Peer(peer)) = entry.remove()
        {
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

    /// Takes an errand as far as it goes, and lists it as running unless that is its end.
    fn advance_one(&mut self, mut running: Running) {
        let Running { errand, slot, claim } = &mut running;
        let end = match claim.is_given_up() {
            true => Err(error!(Cancelled, "it was called off")),
            false => errand.advance(self, &claim.reply_to),
        };
        let error = match end {
            Ok(None) => {
                self.errands.agenda.insert(claim.errand, &**errand);
                self.errands.running.insert(claim.errand, running);
                return;
            }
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
        self.on_errand_ended(&**errand);
    }

    /// Has its peer's other errands advanced again, in case one waits for the turn that this one had.
    fn on_errand_ended(&mut self, errand: &dyn Errand) {
        self.errands.mapping_turns.prune();
        errand.peer().into_iter().for_each(|peer| self.stir_errands_of(peer));
    }

    /// Makes sure that the worker gets mail when its next errand is due. Later errands have later
    /// deadlines, so one timer serves many.
    fn set_alarm(&mut self) {
        let Some(due) = self.errands.agenda.next_due() else { return };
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
