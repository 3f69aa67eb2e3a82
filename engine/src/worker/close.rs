//! Ending connections at this end.

use std::sync::Arc;
use std::time::Duration;

use bellpull_base::{clock, error};

use super::Worker;
use crate::{PeerId, Result};

/// The longest that a close waits for the peer's own operations to end.
const LINGER: Duration = Duration::from_millis(500);

impl Worker {
    /// Flushes a peer, and then frees it, whether or not the flush succeeded. The peer is given a
    /// moment to finish its own operations.
    #[doc(alias = "ucp_ep_close_nbx")]
    pub fn close(&mut self, peer: PeerId) -> Result<()> {
        let flushed = self.link_mut(peer)?.flush(|link| link.deadline(None));
        if let Some(has_parted) = flushed.is_ok().then(|| self.say_goodbye(peer)).flatten() {
            self.drive_for(LINGER, |_| has_parted().then_some(()));
        }
        self.abort(peer).and(flushed)
    }

    /// Tells the peer that this end is closing. Returns a function that tells whether the wait for
    /// the peer is over: it has closed or said goodbye too, or [`LINGER`] has passed. Each of those
    /// wakes the worker. Returns `None` if the peer has no control channel.
    pub(crate) fn say_goodbye(&mut self, peer: PeerId) -> Option<impl Fn() -> bool + use<>> {
        let (channel, shared) = (self.links.get(peer)?.channel()?.clone(), &self.engine.shared);
        channel.say_goodbye();
        let (end, inbox) = (clock::now() + LINGER, Arc::downgrade(&self.sleep.inbox));
        shared
            .reactor
            .after(LINGER, move |_| inbox.upgrade().iter().for_each(|inbox| inbox.wake()));
        // If both close at once, neither has anything in flight.
        Some(move || channel.closed().is_some() || channel.is_departing() || clock::now() >= end)
    }

    /// Frees a peer at once. Its operations in flight fail, and hand back their buffers.
    pub fn abort(&mut self, peer: PeerId) -> Result<()> {
        let link = self.links.find(peer)?;
        // The caller knows of this loss, so the next flush need not report it.
        self.end(link, error!(Closed, "the connection was closed at this end"), false);
        self.events.retract_disconnected(peer);
        self.wakes.remove_peer(peer);
        self.active.forget(&mut self.links, link);
        self.forget_chores(link);
        self.forget_messages(link);
        self.errands.discarded.retain(|&discarded| discarded != peer);
        self.links.remove(link);
        Ok(())
    }
}
