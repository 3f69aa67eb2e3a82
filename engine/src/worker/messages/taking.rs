//! Taking a worker's next message, and giving its credit and its memory back.

use super::arrivals::{AfterTake, Body, Taken, inbound};
use super::fetch::Landing;
use crate::PeerId;
use crate::messages::MAX_WINDOW;
use crate::transport::{LinkIx, RailIx};
use crate::verbs::Buffer;
use crate::wire::Kind;
use crate::worker::{Event, Worker};

/// How often a wait looks at the rings between two polls of the devices, which cost far more.
const SPINS: usize = 32;

impl Worker {
    /// The sender of the next message, if there is one.
    #[inline(always)]
    pub(crate) fn peek_message(&mut self) -> Option<PeerId> {
        let mut drained = Vec::new();
        let next = self.arrivals.as_mut()?.peek(&mut self.links, |peer| drained.push(peer));
        drained.into_iter().for_each(|peer| self.announce_disconnection(peer));
        next
    }

    /// As [`peek_message`](Self::peek_message), for a caller that waits. It lingers over the rings.
    pub(crate) fn await_message(&mut self) -> Option<PeerId> {
        let spins = SPINS.checked_div(self.arrivals.as_ref()?.rings()).unwrap_or(0);
        for _ in 0..spins {
            if let Some(sender) = self.peek_message() {
                return Some(sender);
            }
            // Loads in close succession would keep taking the cell from its writer.
            std::hint::spin_loop();
        }
        self.peek_message()
    }

    /// Takes the next message, if it is a short one that needs no search.
    #[inline(always)]
    pub(crate) fn take_short(&mut self) -> Option<(PeerId, Body)> {
        let taken = self.arrivals.as_mut()?.pop_short(&mut self.links)?;
        Some(self.hand_over(taken))
    }

    /// Takes the message that was just [peeked](Self::peek_message) at. It gives `None` only if a faulty
    /// peer has since erased that from its ring.
    #[inline(never)]
    pub(crate) fn take_message(&mut self) -> Option<(PeerId, Body)> {
        self.take_short().or_else(|| {
            let taken = self.arrivals.as_mut()?.pop_long(&mut self.links)?;
            Some(self.hand_over(taken))
        })
    }

    #[inline(always)]
    fn hand_over(&mut self, Taken { peer, body, after }: Taken) -> (PeerId, Body) {
        if let Some(after) = after {
            self.after_take(peer, after, matches!(body, Body::Short { .. }));
        }
        (peer, body)
    }

    /// If the message came `by_device`, its credit waits until it is dropped, since an answer would carry it.
    #[cold]
    #[inline(never)]
    fn after_take(&mut self, peer: PeerId, AfterTake { owes_credit }: AfterTake, by_device: bool) {
        let index = LinkIx(peer.index() as u32);
        if inbound(&mut self.links, peer).take_disconnection() {
            self.announce_disconnection(peer);
        } else if owes_credit && by_device {
            self.arrivals.iter_mut().for_each(|arrivals| arrivals.creditor = Some(index));
            self.notify_later(index, Kind::Credit);
        } else if owes_credit {
            self.notify(index, Kind::Credit);
        }
        if self.arrivals.as_ref().is_some_and(|arrivals| arrivals.needs_progress()) {
            (0..MAX_WINDOW).all(|_| self.progress_for_messages());
        }
    }

    fn progress_for_messages(&mut self) -> bool {
        self.arrivals.iter_mut().for_each(|arrivals| arrivals.on_progress());
        self.progress()
    }

    /// Drives the worker until there is a message, or nothing more to do at once. For a caller that
    /// `will_wait`, it first lingers over the rings.
    #[inline(always)]
    pub(crate) fn poll_for_message(&mut self, will_wait: bool) -> Option<PeerId> {
        // Only a progress reads the mail, does the chores, and has an embedded device send.
        let is_due = self.sleep.inbox.needs_attention() || self.active.has_flushes_queued();
        let lingers = will_wait && !is_due && self.active.is_empty();
        if let Some(sender) = if lingers { self.await_message() } else { self.peek_message() } {
            return Some(sender);
        }
        if !is_due {
            self.take_waiting(RailIx::FIRST);
        }
        let mut is_busy = true;
        for _ in 0..MAX_WINDOW {
            match self.peek_message() {
                None if is_busy => is_busy = self.progress_for_messages(),
                next => return next,
            }
        }
        self.peek_message()
    }

    /// Makes a message's memory ready for another. Each kind has a call that takes its memory by value,
    /// so that the message itself can stay in registers.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, body: Body) {
        match body {
            Body::Short { buffer, device, .. } => {
                self.recycle_receive(RailIx(device as u8), buffer)
            }
            Body::Copied { copy, .. } => self.recycle_copy(copy),
            Body::Long(landing) => self.recycle_landing(landing),
        }
    }

    #[inline(never)]
    fn recycle_receive(&mut self, rail: RailIx, buffer: Buffer) {
        if self.engine.shared.is_inherited() {
            return;
        }
        self.rails[rail].post_receive(buffer);
        if self.arrivals.as_ref().is_some_and(|arrivals| arrivals.creditor.is_some()) {
            self.pay_creditor();
        }
    }

    #[cold]
    #[inline(never)]
    fn pay_creditor(&mut self) {
        if let Some(index) = self.arrivals.as_mut().and_then(|arrivals| arrivals.creditor.take()) {
            self.post_notices(index);
        }
    }

    #[inline(never)]
    fn recycle_copy(&mut self, copy: Box<[u8]>) {
        if let Some(arrivals) = &mut self.arrivals {
            arrivals.keep_copy(copy);
        }
    }

    #[inline(never)]
    fn recycle_landing(&mut self, landing: Box<Landing>) {
        if self.engine.shared.is_inherited() {
            return std::mem::forget(landing);
        }
        if let Some(arrivals) = &mut self.arrivals {
            arrivals.landings.recycle(*landing);
        }
        // A fetch may have waited for the room, and the caller may be about to sleep.
        if !self.chores.links().is_empty() {
            self.sleep.inbox.wake();
        }
    }

    #[cold]
    fn announce_disconnection(&mut self, peer: PeerId) {
        self.events.push(Event::Disconnected(peer), &self.links);
        self.sleep.inbox.wake();
    }

    /// An event for the next message, or else one from `others`. The two take turns.
    pub(in crate::worker) fn poll_messages_and(
        &mut self,
        others: impl Fn(&mut Self) -> Option<Event>,
    ) -> Option<Event> {
        let Some(arrivals) = &mut self.arrivals else { return others(self) };
        let received = |worker: &mut Self| worker.peek_message().map(Event::Received);
        match arrivals.take_turn() {
            true => received(self).or_else(|| others(self)),
            false => others(self).or_else(|| received(self)),
        }
    }

    pub(in crate::worker) fn polls_rings(&self) -> bool {
        self.arrivals.as_ref().is_some_and(|arrivals| arrivals.rings() > 0)
    }

    #[inline(always)]
    pub(crate) fn takes_messages(&self) -> bool {
        self.arrivals.is_some()
    }
}
