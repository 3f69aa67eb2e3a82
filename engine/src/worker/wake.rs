//! When a worker grants its peers credits for wakes, which `transport::wake` describes.
//!
//! It grants them only while a thread of its engine sleeps on a word. Signals to a target that spins
//! therefore cost nothing extra.
//!
//! A signal that left before the credits arrived comes with no wake. So after granting any, the
//! target also looks at its words again at doubling intervals, until the timeout has passed and no
//! such signal can still be on its way.

use std::time::{Duration, Instant};

use bellpull_base::clock;

use super::Worker;
use crate::transport::{LinkIx, Rails};
use crate::verbs::DeviceKind;
use crate::{PeerId, Result};

const FIRST_RECHECK: Duration = Duration::from_micros(100);

pub(super) struct Wakes {
    /// The peers that lack credits.
    credits_due: Vec<PeerId>,
    /// When to look at the words again, and the interval that led there.
    recheck: Option<(Instant, Duration)>,
    devices_batch: bool,
}

impl Wakes {
    pub fn new(rails: &Rails) -> Self {
        let devices_batch =
            rails.iter().any(|rail| rail.cq.device().kind() == DeviceKind::Embedded);
        Self { credits_due: Vec::new(), recheck: None, devices_batch }
    }

    /// Whether a device holds its packets until the next poll, in the hope of a fuller batch. A
    /// signal should not wait for that.
    #[inline(always)]
    pub fn devices_batch(&self) -> bool {
        self.devices_batch
    }

    #[inline(always)]
    pub fn recheck_at(&self) -> Option<Instant> {
        self.recheck.map(|(at, _)| at)
    }

    pub fn add_peer(&mut self, peer: PeerId) {
        self.credits_due.push(peer);
    }

    pub fn remove_peer(&mut self, peer: PeerId) {
        self.credits_due.retain(|&other| other != peer);
    }
}

impl Worker {
    #[cold]
    pub(super) fn on_wake(&mut self, link: LinkIx, grant_due: bool) {
        if grant_due {
            self.wakes.add_peer(self.links[link].id());
            self.sleep.inbox.remind();
        }
        self.wake_sleepers();
    }

    /// Has the engine's other workers look at the words on which they sleep.
    pub(super) fn wake_sleepers(&self) {
        self.engine.shared.inboxes.wake_sleepers(&self.sleep.inbox);
    }

    /// Grants the credits that are due, if anybody sleeps on a word.
    pub(super) fn grant_wake_credits(&mut self) {
        if self.wakes.credits_due.is_empty()
            || !self.engine.shared.inboxes.has_sleepers(&self.sleep.inbox)
        {
            return;
        }
        let mut due = std::mem::take(&mut self.wakes.credits_due);
        due.retain(|&peer| {
            self.links.find(peer).is_ok_and(|link| matches!(self.grant_to(link), Ok(false)))
        });
        self.wakes.credits_due = due;
    }

    /// Tells whether it could be done now.
    fn grant_to(&mut self, index: LinkIx) -> Result<bool> {
        let link = &mut self.links[index];
        if link.is_offered() || !link.is_ready()? {
            return Ok(false);
        }
        if !link.rdma.grant_wakes(&mut self.rails)? {
            self.active.request_flush_of_all(&mut self.links);
            return Ok(false);
        }
        self.active.activate(link);
        self.active.request_flush(link);
        let first = clock::now() + FIRST_RECHECK;
        self.wakes.recheck = Some((first, FIRST_RECHECK));
        self.ticker.set_due(first);
        Ok(true)
    }

    /// Has every sleeper look at its word, if that is due. Tells whether it was.
    pub(super) fn recheck_words(&mut self, now: Instant) -> bool {
        let Some((_, interval)) = self.wakes.recheck.filter(|&(at, _)| at <= now) else {
            return false;
        };
        self.wake_sleepers();
        self.wakes.recheck =
            (interval < self.engine.timeout()).then(|| (now + 2 * interval, 2 * interval));
        true
    }
}
