//! A non-blocking poll for each of a worker's waits. Each gives `None` until its wait is over.
//!
//! These calls are crate-level, not public. The blocking calls repeat them in a loop, and the
//! `tokio` module builds its futures on them. To sleep without missing a wake-up, such a caller
//! polls, calls [`prepare_to_sleep`](Worker::prepare_to_sleep), polls again, and then waits on the
//! worker's descriptor. The polls of a peer's control channel are methods of [`Peer`](crate::Peer).

use bellpull_base::error;

use super::sources::Found;
use super::{Counter, Event, Worker, sleep};
use crate::verbs::AtomicWord;
use crate::{PeerId, Result};

impl Worker {
    /// As [`arm`](Self::arm), for a caller that waits for no signalled word.
    pub(crate) fn prepare_to_sleep(&mut self) {
        sleep::prepare_to_sleep(self);
    }

    /// How long a wait should poll in vain before it sleeps.
    #[cfg(feature = "tokio")]
    pub(crate) fn patience(&self) -> std::time::Duration {
        sleep::Sleeper::spin(self)
    }

    /// Takes the [`Event::Ended`]s that `take` wants out of turn, and leaves all other events.
    #[cfg(feature = "tokio")]
    pub(crate) fn extract_ended(&mut self, take: impl FnMut(u64) -> bool) {
        self.events.extract_ended(take);
    }

    /// Whether an event that was taken earlier would still be given, if it had not been.
    #[cfg(feature = "tokio")]
    pub(crate) fn still_has(&self, event: Event) -> bool {
        match event {
            Event::Disconnected(peer) => {
                self.links.get(peer).is_some() && !self.errands.discarded.contains(&peer)
            }
            Event::WordChanged(id) | Event::Incoming(id) | Event::Interrupted(id) => {
                self.sources.as_ref().is_some_and(|sources| sources.place_of(id).is_some())
            }
            _ => true,
        }
    }

    pub(crate) fn has_failover(&self) -> bool {
        self.offers_failover
    }

    /// How many peers it has.
    pub(crate) fn peer_count(&self) -> usize {
        self.links.len() - self.errands.discarded.len()
    }

    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        self.poll_messages_and(Self::poll_sources)
    }

    /// As [`poll_event`](Self::poll_event), without [`Event::Received`].
    pub(crate) fn poll_sources(&mut self) -> Option<Event> {
        let Found { event, begins_round } = match &mut self.sources {
            Some(sources) => sources.poll(&mut self.events)?,
            None => Found { event: self.events.pop()?, begins_round: false },
        };
        if let Event::Message(peer) = event
            && let Ok(link) = self.links.find(peer)
        {
            self.links[link].on_message_event_taken();
        }
        if begins_round {
            // A wait that finds an event at once does not drive the worker. So a source that always
            // has one would keep completions and messages from ever reaching the queue.
            self.progress();
        }
        Some(event)
    }

    /// Sets a flush of every peer going. Once it is done, [`flush`](Self::flush) returns at once.
    pub(crate) fn poll_flush(&mut self) -> Option<()> {
        self.active.request_flush_of_all(&mut self.links);
        let is_done = |&link| self.links[link].rdma.is_settled() && !self.links[link].has_jobs();
        self.active.listed().iter().chain(self.chores.links()).all(is_done).then_some(())
    }

    /// Once a request has ended, [`wait`](Self::wait) returns at once.
    #[inline]
    pub(crate) fn poll_request<T: crate::Outcome>(
        &self,
        request: &crate::Request<T>,
    ) -> Option<Result<()>> {
        match self.slots.find(&request.handle) {
            Ok(slot) => self.slots[slot].has_ended().then_some(Ok(())),
            Err(error) => Some(Err(error)),
        }
    }

    #[inline]
    pub(crate) fn poll_count(&self, counter: &Counter, count: u64) -> Option<Result<()>> {
        let look = || {
            let slot = &self.slots[self.slots.find(&counter.0)?];
            match slot.count()? {
                reached if reached >= count => Ok(Some(())),
                reached if slot.has_ended() => Err(error!(
                    InvalidInput,
                    "the counter stands at {reached}, with nothing in flight to bring it to {count}"
                )),
                _ => Ok(None),
            }
        };
        look().transpose()
    }

    /// If the signal is to come `from` one peer, that peer's failure ends the wait too.
    pub(crate) fn poll_word(
        &self,
        word: AtomicWord<'_>,
        from: Option<PeerId>,
        mut condition: impl FnMut(u64) -> bool,
    ) -> Option<Result<u64>> {
        let value = word.load();
        if condition(value) {
            return Some(Ok(value));
        }
        self.links.find(from?).and_then(|link| self.links[link].is_ready()).err().map(Err)
    }
}
