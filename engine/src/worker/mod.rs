//! Workers: one thread's loop over its CQs, and its links to peers.
//!
//! [`Worker`] is the loop. Its state lies in parts that each guard their own:
//!
//! | Part | What it holds |
//! |---|---|
//! | [`Links`] | a [`Link`] for each peer: its transport connection and its control channel |
//! | [`ActiveLinks`] | which links have work in flight, and which of those need a flush |
//! | [`Slots`] | the results of operations, for requests and counters |
//! | [`AtomicOrder`] | which link last posted an atomic through each key |
//! | [`Errands`] | the connects, look-ups and unpacks in flight |
//! | [`Events`] | what [`Worker::next_event`] will report |
//! | [`Sources`] | the words, listeners and interrupters that it reports too |
//! | [`Arrivals`] | the messages that wait to be taken |
//! | [`Chores`] | which links have a backlog to post, or a long message to fetch |
//!
//! The operations in `peer` reach it through a [`LinkMut`], and through a [`Posting`] if they may
//! have to wait. Event loops reach it through the calls in `poll`.

mod aborter;
mod active;
mod atomic_order;
mod backlog;
mod chores;
mod close;
mod connect;
mod errand;
mod establish;
mod events;
mod failover;
mod failure;
#[cfg(all(test, loom))]
mod interleavings;
mod link;
mod link_mut;
mod links;
mod lull;
mod messages;
mod outcome;
mod poll;
mod posting;
mod progress;
mod quorum;
mod request;
mod sleep;
mod slots;
mod sources;
mod wait;
mod wake;
mod watch;

use std::fmt;
use std::time::{Duration, Instant};

use bellpull_base::error;

pub use backlog::Job;
#[cfg(feature = "tokio")]
pub(crate) use errand::Limit;
pub(crate) use errand::Unpacking;
pub use events::Event;
pub(crate) use failover::Pinned;
pub(crate) use link::Link;
pub use link_mut::LinkMut;
pub(crate) use messages::{Body, Long};
pub use outcome::{BufferError, Outcome};
pub use posting::Posting;
pub use request::{Counter, Request};
pub(crate) use slots::{Ended, Handle};
pub use watch::Interrupter;

use self::active::ActiveLinks;
use self::atomic_order::AtomicOrder;
use self::chores::Chores;
use self::errand::Errands;
use self::events::Events;
use self::failure::Failures;
use self::links::Links;
use self::lull::Lull;
use self::messages::Arrivals;
use self::progress::Ticker;
use self::slots::Slots;
use self::sources::Sources;
use self::wait::Sleep;
use self::wake::Wakes;
use crate::transport::{Rails, Statistics};
use crate::{Engine, MessageOptions, PeerId, Result, WorkerOptions};

/// One thread's means of reaching peers.
///
/// It is used through `&mut`, and may move between threads. Nothing completes unless it is driven:
/// by a call that waits, by [`progress`](Self::progress), or by reading a request or a counter.
///
/// Dropping it cuts its peers off, with whatever is in flight. To end in good order,
/// [`close`](Self::close) each one first.
#[doc(alias = "ucp_worker_h")]
pub struct Worker {
    links: Links,
    rails: Rails,
    active: ActiveLinks,
    slots: Slots,
    atomics: AtomicOrder,
    events: Events,
    /// `None` while the user watches nothing.
    sources: Option<Box<Sources>>,
    /// `None` if it takes no messages.
    arrivals: Option<Box<Arrivals>>,
    chores: Chores,
    failures: Failures,
    wakes: Wakes,
    sleep: Sleep,
    ticker: Ticker,
    lull: Lull,
    /// The caller's deadline, inside [`within`](Self::within).
    deadline: Option<Instant>,
    /// Where accumulates combine elements.
    scratch: Vec<u64>,
    loopback: Option<PeerId>,
    offers_failover: bool,
    errands: Box<Errands>,
    engine: Engine,
}

impl Engine {
    /// Creates a worker.
    #[doc(alias = "ucp_worker_create")]
    pub fn worker(&self) -> Result<Worker> {
        self.worker_with(&WorkerOptions::default())
    }

    /// As [`worker`](Self::worker), with options.
    pub fn worker_with(&self, options: &WorkerOptions) -> Result<Worker> {
        if options.max_peers == 0 || options.max_outstanding < 2 {
            return Err(error!(InvalidInput, "a worker needs room for 1 peer and 2 requests"));
        }
        if options.backlog == 0 {
            return Err(error!(InvalidInput, "a worker needs a backlog of at least 1 operation"));
        }
        options.messages.iter().try_for_each(MessageOptions::check)?;
        let rails = Rails::new(&self.shared.domains, options)?;
        Ok(Worker {
            links: Links::new(options.max_peers as usize),
            sleep: Sleep::new(&self.shared.inboxes, &rails, options.spin)?,
            wakes: Wakes::new(&rails),
            lull: Lull::new(&rails),
            rails,
            active: ActiveLinks::default(),
            slots: Slots::default(),
            atomics: AtomicOrder::default(),
            events: Events::default(),
            sources: None,
            arrivals: options.messages.as_ref().map(|options| Box::new(Arrivals::new(options))),
            chores: Chores::new(options.backlog),
            failures: Failures::default(),
            ticker: Ticker::new(),
            deadline: None,
            scratch: Vec::new(),
            loopback: None,
            offers_failover: options.failover,
            errands: Box::default(),
            engine: self.clone(),
        })
    }
}

impl Worker {
    /// Its engine.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Its peers, including those that are still connecting, or have failed and are not yet closed.
    pub fn peers(&self) -> impl Iterator<Item = PeerId> {
        self.links.iter().map(Link::id).filter(|peer| !self.errands.discarded.contains(peer))
    }

    /// Its counts for each of the engine's devices, in order.
    pub fn statistics(&self) -> Vec<Statistics> {
        let mut devices: Vec<_> = self.rails.iter().map(|rail| rail.past()).collect();
        for lane in self.links.iter().flat_map(|link| link.rdma.lanes()) {
            devices[lane.rail().device()].add(lane.statistics(&self.rails));
        }
        devices
    }

    /// Runs `calls` with a deadline, after which each one that would wait fails instead.
    ///
    /// Without one, a call waits for as long as its peer keeps answering, and for a contended word,
    /// a lock or room for a message until the engine's timeout. A call that gives up with
    /// [`TimedOut`](crate::ErrorKind::TimedOut) may leave its operation in flight, and one that
    /// gives up with [`QueueFull`](crate::ErrorKind::QueueFull) has posted nothing.
    pub fn within<T>(&mut self, timeout: Duration, calls: impl FnOnce(&mut Self) -> T) -> T {
        /// Puts the outer deadline back, even if `calls` panics.
        struct Scope<'a>(&'a mut Worker, Option<Instant>);
        impl Drop for Scope<'_> {
            fn drop(&mut self) {
                self.0.deadline = self.1;
            }
        }
        // Any time that has passed will do for no time at all, and spares a reading of the clock.
        let deadline = match timeout.is_zero() {
            true => self.ticker.last_reading(),
            false => self.deadline_in(timeout),
        };
        let outer = self.deadline.replace(deadline);
        calls(Scope(self, outer).0)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.engine.shared.is_inherited() {
            let links = std::mem::replace(&mut self.links, Links::new(0));
            return std::mem::forget((links, std::mem::take(&mut self.rails)));
        }
        for link in self.links.indices() {
            self.fail(link, error!(Closed, "its worker was dropped"));
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("peers", &self.links.len()).finish_non_exhaustive()
    }
}
