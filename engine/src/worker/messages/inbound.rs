//! The receiving side of one link's messages.

use std::sync::Arc;

use bellpull_base::record;

use super::Arrivals;
use super::fetch::Fetch;
use crate::import::Import;
use crate::messages::{MAX_WINDOW, RingReader, Window, ring_len};
use crate::share::{Loan, Segment};
use crate::wire::MessageOffer;
use crate::{Engine, Result};

pub(super) struct Inbound {
    pub window: Window,
    /// Present unless the peer is known not to use it.
    pub ring: Option<LentRing>,
    /// The worker polls the ring.
    pub is_polled: bool,
    /// The number of the first message that is not believed. It is finite once the link has failed,
    /// since the peer may go on writing to the ring.
    end: u64,
    /// The link has failed, and that has not been announced.
    owes_disconnection: bool,
    pub fetch: Option<Box<Fetch>>,
    /// The key of the latest long message. A sender uses one for all that it has to copy.
    pub latest_key: Option<Arc<Import>>,
}

/// A ring that a process on this host may map, until this is dropped.
pub(super) struct LentRing {
    pub reader: RingReader,
    grant: u64,
    engine: Engine,
}

impl Inbound {
    /// It has a ring if the peer `may_map` one, and one can be made.
    pub fn new(engine: &Engine, arrivals: &mut Arrivals, may_map: bool) -> (Self, MessageOffer) {
        let (short, longest) = (arrivals.options.short, arrivals.options.longest);
        let lend = || {
            let lent = LentRing::new(engine, short as usize);
            lent.inspect_err(|why| crate::log!(INFO, %why, "messages will go by the device")).ok()
        };
        let (ring, window) = (may_map.then(lend).flatten(), Window::new(&mut arrivals.spare));
        let (grant, credits) = (ring.as_ref().map_or(0, |it| it.grant), window.limit() as u32);
        let inbound = Self {
            window,
            ring,
            is_polled: false,
            end: u64::MAX,
            owes_disconnection: false,
            fetch: None,
            latest_key: None,
        };
        (inbound, MessageOffer { short, longest, credits, ring: grant })
    }

    /// The length of the next message, if that is in the ring.
    #[inline(always)]
    pub fn peek_ring(&self) -> Option<usize> {
        let next = self.window.taken();
        self.ring.as_ref().filter(|_| next < self.end)?.reader.peek(next)
    }

    /// Whether the next message is in the ring, and before a long one that is at most `latest_number`.
    #[inline(always)]
    pub fn ring_precedes(&self, latest_number: u64) -> bool {
        self.window.taken() < latest_number && self.peek_ring().is_some()
    }

    /// Stops polling the ring if that is safe, and tells whether it has.
    pub fn try_stop_polling(&mut self) -> bool {
        // Behind a message that came by the device, the ring can have others that do not show yet.
        let has_stopped = self.window.untaken() == 0
            && !self.owes_disconnection
            && match &self.ring {
                Some(_) if self.end != u64::MAX => self.peek_ring().is_none(),
                Some(ring) => ring.reader.stop_polling(self.window.taken()),
                None => true,
            };
        self.is_polled = !has_stopped;
        has_stopped
    }

    /// Notes that the link has failed. Tells whether any messages wait to be taken.
    pub fn stop(&mut self) -> bool {
        self.latest_key = None;
        let (taken, mut by_device) = (self.window.taken(), self.window.untaken());
        let has_come = |&number: &u64| {
            self.ring.as_ref().is_some_and(|ring| ring.reader.peek(number).is_some())
                || by_device.checked_sub(1).inspect(|&left| by_device = left).is_some()
        };
        self.end =
            taken + (taken..).take(2 * MAX_WINDOW as usize).take_while(has_come).count() as u64;
        self.owes_disconnection = self.has_messages();
        self.owes_disconnection
    }

    #[inline(always)]
    pub fn owes_disconnection(&self) -> bool {
        self.owes_disconnection
    }

    /// Whether the link's failure is to be announced now. It says so only once.
    #[inline(always)]
    pub fn take_disconnection(&mut self) -> bool {
        self.owes_disconnection
            && !self.has_messages()
            && std::mem::take(&mut self.owes_disconnection)
    }

    fn has_messages(&self) -> bool {
        self.window.untaken() > 0 || self.peek_ring().is_some()
    }
}

impl LentRing {
    fn new(engine: &Engine, longest: usize) -> Result<Self> {
        let (len, shared) = (ring_len(longest), &engine.shared);
        let ((region, backing), grant) = (Segment::allocate(len, false)?, record::random()? | 1);
        shared.lease_server.offer(
            &shared.reactor,
            grant,
            Loan::new(&region, &backing, 0..len, None),
        )?;
        Ok(Self { reader: RingReader::new(region, longest), grant, engine: engine.clone() })
    }
}

impl Drop for LentRing {
    fn drop(&mut self) {
        let shared = &self.engine.shared;
        shared.lease_server.recall(&shared.reactor, self.grant);
    }
}
