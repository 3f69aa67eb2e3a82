//! When a completion queue raises its event.

use std::sync::Arc;

use super::EventSink;

/// What a completion queue is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Armed {
    No,
    /// For a solicited or failed completion.
    ForSolicited,
    ForAny,
}

/// Counts a queue's entries, and goes off once for each time that it is armed.
#[derive(Debug)]
pub(crate) struct Alarm {
    channel: Arc<dyn EventSink>,
    armed: Armed,
    produced: u64,
    /// What `produced` was after the last solicited or failed completion.
    solicited: u64,
    raised: u32,
}

impl Alarm {
    pub(crate) fn new(channel: Arc<dyn EventSink>) -> Self {
        Self { channel, armed: Armed::No, produced: 0, solicited: 0, raised: 0 }
    }

    /// How many entries the queue has ever had.
    pub(crate) fn produced(&self) -> u64 {
        self.produced
    }

    /// How many events it has ever raised.
    pub(crate) fn raised(&self) -> u32 {
        self.raised
    }

    /// Counts an entry, and returns whether the event is due.
    #[must_use]
    pub(crate) fn count(&mut self, solicits: bool) -> bool {
        self.produced += 1;
        if solicits {
            self.solicited = self.produced;
        }
        self.is_due(1)
    }

    /// Returns whether the event is due already, for one of the entries that are still `unread`.
    #[must_use]
    pub(crate) fn arm(&mut self, wanted: Armed, unread: u64) -> bool {
        self.armed = self.armed.max(wanted);
        self.is_due(unread)
    }

    fn is_due(&self, latest: u64) -> bool {
        match self.armed {
            Armed::No => false,
            Armed::ForSolicited => self.solicited > self.produced.saturating_sub(latest),
            Armed::ForAny => latest > 0,
        }
    }

    pub(crate) fn raise(&mut self) {
        self.armed = Armed::No;
        self.raised = self.raised.wrapping_add(1);
        self.channel.notify();
    }
}
