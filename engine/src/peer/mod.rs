//! Operations on one peer.
//!
//! A put is the one to read first: `put.rs` describes it, `op.rs` runs it, and `transport/lane.rs`
//! hands its WR to the queue pair, which writes the WQE and rings the doorbell.

mod accumulate;
mod atomic;
mod data;
mod get;
mod layout;
mod locked;
mod message;
mod op;
mod overlap;
mod paged;
mod path;
mod put;
mod signal;
mod talk;
mod transfer;

use std::fmt;
use std::time::Duration;

pub use data::{Data, Destination};
pub use layout::Layout;
pub use message::Message;
pub use op::{Op, OpKind};
pub use paged::Pages;
pub use path::PathReport;
pub use signal::Signal;

use crate::verbs::Connection;
use crate::worker::LinkMut;
use crate::{Error, Memory, Outcome, PeerId, Request, Result, Statistics, Worker};

/// A peer, borrowed from the [`Worker`] that is connected to it.
///
/// An operation is *complete* when it is visible in the target's memory and its result, if it has
/// one, is here. Operations that are in flight together are in no order, except that atomics and
/// accumulates through one key apply in the order in which they were issued.
/// [`fence`](Self::fence) orders the rest.
#[doc(alias = "ucp_ep_h")]
pub struct Peer<'a> {
    link: LinkMut<'a>,
    /// Doorbells wait for the end of a batch.
    batched: bool,
}

// SAFETY: its pointer to the link is only a shorter way to part of the worker, which is borrowed.
unsafe impl Send for Peer<'_> {}

impl Worker {
    /// Borrows one of its peers, to operate on it.
    #[inline(always)]
    pub fn peer(&mut self, id: PeerId) -> Result<Peer<'_>> {
        self.link_mut(id).map(Peer::new)
    }
}

impl<'a> Peer<'a> {
    #[inline(always)]
    fn new(link: LinkMut<'a>) -> Self {
        Self { link, batched: false }
    }

    /// Its name in its worker.
    pub fn id(&self) -> PeerId {
        self.link.id()
    }

    /// Why the connection has ended, if it has. Close the peer then, and connect again: nothing
    /// is replayed, and its keys hold for as long as the same engine is at the other end.
    pub fn failure(&self) -> Option<&Error> {
        self.link.failure()
    }

    /// The path of each of its queue pairs.
    pub fn connections(&self) -> Vec<Connection> {
        self.link.rdma().lanes().iter().filter_map(|lane| lane.path()).collect()
    }

    /// This end's device for each of the [`connections`](Self::connections).
    #[cfg(feature = "_internal")]
    pub(crate) fn lane_devices(&self) -> impl Iterator<Item = &crate::verbs::Device> {
        self.link.cqs().map(|cq| cq.device())
    }

    #[cfg(feature = "_internal")]
    pub(crate) fn carry_steps(&mut self, theirs: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        self.link.carry_steps(theirs)
    }

    /// The [dump](crate::verbs::CompletionQueue::dump) of each of its queue pairs, for a bug report.
    pub fn dump(&self) -> String {
        let lanes = self.link.cqs().zip(self.link.rdma().lanes());
        lanes.filter_map(|(cq, lane)| cq.dump(lane.qp()).ok()).collect()
    }

    /// Runs `operations` with one doorbell at the end, and wherever one of them has to wait.
    #[inline(always)]
    pub fn batch<T>(&mut self, operations: impl FnOnce(&mut Peer<'_>) -> T) -> T {
        let result = operations(&mut Peer { batched: true, ..self.reborrow() });
        if !self.batched {
            self.link.ring();
        }
        result
    }

    /// Waits until every operation so far is complete. It fails if any never will be.
    #[doc(alias = "ucp_ep_flush_nbx")]
    #[inline(always)]
    pub fn flush(&mut self) -> Result<()> {
        self.link.flush(|link| link.deadline(None))
    }

    /// As [`flush`](Self::flush), without the wait. Its request does not wait for later operations.
    #[inline]
    pub fn start_flush(&mut self) -> Request<()> {
        Request::new(self.link.start_flush(self.batched))
    }

    /// Makes every operation so far take effect before any later one.
    ///
    /// The call does not wait: the device holds the next request back, for up to a round trip.
    /// Work that was spread over NICs, is in the backlog, or was sent to memory with relaxed ordering, is flushed instead. A later
    /// operation of those kinds, or through a mapping, waits for a flush in its own call. If the peer
    /// lists its NICs in another order, a [`Buffer`](crate::Buffer) in flight is flushed too.
    #[doc(alias = "ucp_worker_fence")]
    pub fn fence(&mut self) -> Result<()> {
        self.link.fence(self.link.deadline(None))
    }

    /// As [`Worker::wait`], without giving up the borrow.
    #[inline]
    pub fn wait<T: Outcome>(&mut self, request: Request<T>) -> Result<T, T::Error> {
        self.link.wait(request)
    }

    /// As [`Worker::wait_until`], for a signal from this peer: if the peer fails, so does the wait.
    pub fn wait_until(
        &mut self,
        memory: &Memory,
        offset: usize,
        timeout: Duration,
        condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        self.link.wait_for_word(memory, offset, timeout, condition)
    }

    /// Sets a flush going, and gives its result once that is known.
    #[cfg(feature = "tokio")]
    pub(crate) fn poll_flush(&mut self) -> Option<Result<()>> {
        Some(self.link.poll_flush()?.and_then(|()| self.link.take_unreported().map_or(Ok(()), Err)))
    }

    /// Sets the name by which errors call it.
    pub(crate) fn set_name(&mut self, name: String) {
        self.link.set_name(name);
    }

    #[inline(always)]
    fn reborrow(&mut self) -> Peer<'_> {
        Peer { link: self.link.reborrow(), batched: self.batched }
    }
}

impl Peer<'_> {
    /// The counts for this peer.
    pub fn statistics(&self) -> Statistics {
        self.link.statistics()
    }
}

impl fmt::Display for Peer<'_> {
    /// The name by which errors call it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.link.name())
    }
}

impl fmt::Debug for Peer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peer")
            .field("name", &self.link.name())
            .field("protocol", &self.link.protocol())
            .field("failure", &self.failure())
            .finish()
    }
}
