//! Ending connections at this end.

use std::sync::Arc;
use std::time::Duration;

use bellpull_providers::{error, world};

use super::{Link, Worker};
use crate::{PeerId, Result};

/// The longest that a close waits for the peer's own operations to end.
const LINGER: Duration = Duration::from_millis(500);

impl Worker {
    /// Flushes a peer, and then frees it, whether or not the flush succeeded. The peer is given a
    /// moment to finish its own operations.
    pub fn close(&mut self, peer: PeerId) -> Result<()> {
        let index = self.find(peer)?;
        let flushed = self.peer(peer)?.flush();
        if let Some(parted) = flushed.is_ok().then(|| self.say_goodbye(index)).flatten() {
            self.block(Some(self.limit(LINGER)), |_| parted().then_some(()));
        }
        self.abort(peer).and(flushed)
    }

    /// Gives the test of whether to wait no longer. The worker is woken when that comes true.
    pub(crate) fn say_goodbye(&mut self, index: usize) -> Option<impl Fn() -> bool + use<>> {
        let (channel, shared) = (self.links[index].channel.clone()?, &self.engine.shared);
        channel.say_goodbye(shared);
        let (end, inbox) = (world::now() + LINGER, Arc::downgrade(&self.sleep.inbox));
        shared
            .reactor
            .after(LINGER, move |_| inbox.upgrade().iter().for_each(|inbox| inbox.wake()));
        // If both close at once, neither has anything in flight.
        Some(move || channel.closed().is_some() || channel.is_departing() || world::now() >= end)
    }

    /// Frees a peer at once. Its operations in flight fail, and hand back their buffers.
    pub fn abort(&mut self, peer: PeerId) -> Result<()> {
        let index = self.find(peer)?;
        // The caller knows of this loss, so the next flush need not report it.
        self.end(index, error!(Closed, "the connection was closed at this end"), false);
        self.events.retain(|&event| event != super::Event::Disconnected(peer));
        self.wakes.owed.retain(|&other| other != peer);
        self.unproven.retain(|&other| other != index);
        self.links[index] = Link::vacant();
        self.vacant.push(index);
        Ok(())
    }
}
