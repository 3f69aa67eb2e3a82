//! Workers: one thread's queues, and its connections to peers.

mod atomic_order;
mod bounce;
mod close;
mod connect;
mod establish;
mod failure;
#[cfg(all(test, loom))]
mod interleavings;
mod lane;
mod link;
mod pairing;
mod post;
mod progress;
mod rail;
mod sleep;
mod slots;
mod statistics;
mod wait;
mod wake;

use std::collections::VecDeque;
use std::fmt;
use std::time::{Duration, Instant};

use bellpull_providers::error;

pub(crate) use lane::Guard;
pub(crate) use link::Link;
pub(crate) use post::Post;
pub(crate) use rail::Rail;
pub use slots::{Counter, Request};
pub(crate) use slots::{Ended, SlotId};
pub use statistics::Statistics;
pub(crate) use wait::late;

use self::atomic_order::AtomicsInFlight;
use self::failure::Casualty;
use self::slots::Slots;
use self::wait::Sleep;
use self::wake::Wakes;
use crate::{Engine, Error, Peer, PeerId, Result, WorkerOptions};

/// One thread's means of reaching peers.
///
/// It is used through `&mut`, and may move between threads. Nothing completes unless it is driven:
/// by a call that waits, by [`progress`](Self::progress), or by reading a request or a counter.
///
/// Dropping it cuts its peers off, with whatever is in flight. To end in good order,
/// [`close`](Self::close) each one first.
pub struct Worker {
    /// By [`PeerId::index`].
    pub(crate) links: Vec<Link>,
    /// One for each of the engine's devices.
    pub(crate) rails: Vec<Rail>,
    pub(crate) slots: Slots,
    pub(crate) atomics: AtomicsInFlight,
    /// Where accumulates combine elements.
    pub(crate) scratch: Vec<u64>,
    /// The links with work that is not known to be complete.
    active: Vec<usize>,
    /// The links whose work somebody waits for, and for which no proof is on its way.
    unproven: Vec<usize>,
    vacant: Vec<usize>,
    /// Links that have failed, and whose operations have yet to be told.
    casualties: Vec<Casualty>,
    events: VecDeque<Event>,
    /// The first failure that lost work since the last flush.
    lost: Option<Error>,
    wakes: Wakes,
    sleep: Sleep,
    /// When next to look for silent peers and missed signals, if there can be any.
    next_tick: Option<Instant>,
    /// The caller's, within [`within`](Self::within).
    pub(crate) deadline: Option<Instant>,
    loopback: Option<PeerId>,
    max_peers: usize,
    pub(crate) engine: Engine,
}

/// Something that [`Worker::next_event`] reports. Its subject may have been dealt with since.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The request that was [started with this id](crate::Op::start_as) has ended.
    Ended(u64),
    /// The peer has messages to [receive](Peer::receive_message). Take them all: this comes again only for
    /// later ones.
    Message(PeerId),
    /// The peer has failed or left. [`Peer::failure`] says why, and [`Worker::close`] frees it.
    Disconnected(PeerId),
}

impl Engine {
    /// Creates a worker.
    pub fn worker(&self) -> Result<Worker> {
        self.worker_with(&WorkerOptions::default())
    }

    /// As [`worker`](Self::worker), with options.
    pub fn worker_with(&self, options: &WorkerOptions) -> Result<Worker> {
        if options.max_peers == 0 || options.max_outstanding < 2 {
            return Err(error!(InvalidInput, "a worker needs room for 1 peer and 2 requests"));
        }
        let rails = (self.shared.domains.iter().enumerate())
            .map(|(index, domain)| Rail::new(domain, options, index == 0))
            .collect::<Result<Vec<_>>>()?;
        Ok(Worker {
            links: Vec::new(),
            sleep: Sleep::new(&self.shared, &rails, options.spin)?,
            rails,
            slots: Slots::default(),
            atomics: AtomicsInFlight::default(),
            scratch: Vec::new(),
            active: Vec::new(),
            unproven: Vec::new(),
            vacant: Vec::new(),
            casualties: Vec::new(),
            events: VecDeque::new(),
            lost: None,
            wakes: Wakes::default(),
            next_tick: None,
            deadline: None,
            loopback: None,
            max_peers: options.max_peers as usize,
            engine: self.clone(),
        })
    }
}

impl Worker {
    /// Its engine.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Borrows one of its peers, to operate on it.
    #[inline(always)]
    pub fn peer(&mut self, id: PeerId) -> Result<Peer<'_>> {
        self.find(id).map(|index| Peer::new(self, index))
    }

    /// Its peers, including those that have failed and are not yet closed.
    pub fn peers(&self) -> impl Iterator<Item = PeerId> {
        self.links.iter().filter(|link| !link.is_vacant()).map(|link| link.id)
    }

    pub(crate) fn peer_count(&self) -> usize {
        self.links.len() - self.vacant.len()
    }

    /// Runs `calls` with a deadline, after which each one that would wait fails instead.
    ///
    /// Without one, a call waits for as long as its peer keeps answering, and for a contended word,
    /// a lock or room for a message until the engine's timeout. A call that gives up with
    /// [`TimedOut`](crate::ErrorKind::TimedOut) may leave its operation in flight, and one that
    /// gives up with [`QueueFull`](crate::ErrorKind::QueueFull) has posted nothing.
    pub fn within<T>(&mut self, timeout: Duration, calls: impl FnOnce(&mut Self) -> T) -> T {
        let deadline = wait::deadline_after(timeout);
        self.until(Some(self.deadline.map_or(deadline, |outer| outer.min(deadline))), calls)
    }

    pub(crate) fn until<T>(
        &mut self,
        deadline: Option<Instant>,
        calls: impl FnOnce(&mut Self) -> T,
    ) -> T {
        /// Puts the outer deadline back, even if `calls` panics.
        struct Scope<'a>(&'a mut Worker, Option<Instant>);
        impl Drop for Scope<'_> {
            fn drop(&mut self) {
                self.0.deadline = self.1;
            }
        }
        let outer = std::mem::replace(&mut self.deadline, deadline);
        calls(Scope(self, outer).0)
    }

    /// Takes the next event, driving the worker for up to `timeout` until there is one.
    pub fn next_event(&mut self, timeout: Duration) -> Option<Event> {
        self.block(Some(self.limit(timeout)), Self::pop_event)
    }

    pub(crate) fn pop_event(&mut self) -> Option<Event> {
        let event = self.events.pop_front()?;
        if let Event::Message(id) = event
            && let Ok(index) = self.find(id)
        {
            self.links[index].announced = false;
        }
        Some(event)
    }

    /// Queues an event. If nobody takes them, those that have lost their subject are shed.
    fn announce(&mut self, event: Event) {
        if self.events.len() > 4 * (self.links.len() + self.slots.len()) + 64 {
            let mut ids = self.slots.ids();
            let mut events = std::mem::take(&mut self.events);
            events.retain(|&event| match event {
                Event::Ended(id) => ids.remove(&id),
                Event::Message(peer) | Event::Disconnected(peer) => self.find(peer).is_ok(),
            });
            self.events = events;
        }
        self.events.push_back(event);
    }

    #[inline(always)]
    pub(crate) fn find(&self, id: PeerId) -> Result<usize> {
        #[cold]
        fn unknown(id: PeerId) -> Error {
            error!(NotFound, "{id:?} was closed, or belongs to another worker")
        }
        match self.links.get(id.index()) {
            Some(link) if link.id == id => Ok(id.index()),
            _ => Err(unknown(id)),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.engine.shared.is_inherited() {
            return std::mem::forget((
                std::mem::take(&mut self.links),
                std::mem::take(&mut self.rails),
            ));
        }
        for index in 0..self.links.len() {
            self.fail(index, error!(Closed, "its worker was dropped"));
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("peers", &self.peer_count()).finish_non_exhaustive()
    }
}
