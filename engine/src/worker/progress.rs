//! Driving a worker: completions, news from other threads, and failures.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bellpull_providers::error;

use super::lane::Tag;
use super::link::State;
use super::{Event, SlotId, Worker};
use crate::control::departed;
use crate::verbs::{self, Completion, Operation, QpId, Status};
use crate::{Error, ErrorKind, lock};

/// The most completions that one call takes from each device.
const BUDGET: usize = 256;
/// How often peers with work in flight are checked for silence.
const TICK: Duration = Duration::from_millis(50);

impl Worker {
    /// Does what can be done without waiting, and tells whether there was anything.
    #[inline]
    pub fn progress(&mut self) -> bool {
        if !self.unproven.is_empty() {
            self.prove_all();
        }
        let mut busy = false;
        for rail in 0..self.rails.len() {
            busy |= self.poll(rail, BUDGET);
        }
        if self.sleep.inbox.has_mail() {
            self.read_mail();
            busy = true;
        }
        if let Some(due) = self.next_tick {
            busy |= self.tick_if_due(due);
        }
        busy
    }

    #[inline]
    fn poll(&mut self, rail: usize, budget: usize) -> bool {
        for taken in 0..budget {
            match self.rails[rail].cq.poll() {
                Ok(Some(completion)) => self.complete(rail, completion),
                Ok(None) => return taken > 0,
                Err(error) => self.fail_device(rail, &error),
            }
            // Another look costs a software device a system call, and there is nothing to find.
            if self.active.is_empty() && budget == BUDGET {
                break;
            }
        }
        true
    }

    fn complete(&mut self, rail: usize, completion: Completion) {
        let Some(&(index, number)) =
            self.rails[rail].routes.get(completion.queue_pair.index() as usize)
        else {
            return;
        };
        let is_receive =
            matches!(completion.operation, Operation::Receive | Operation::ReceiveWrite);
        let tag = Tag::unpack(completion.id);
        let Some(link) = self.links.get_mut(index) else { return };
        if let Some(buffer) = completion.buffer {
            link.bounced -= if tag.bounced { buffer.capacity() } else { 0 };
            if let Some(slot) = tag.slot {
                self.slots[slot].buffer = Some(buffer);
            }
        } else if let (Some(slot), Some(lane)) = (tag.slot, link.lanes.get(number)) {
            self.slots[slot].value = link.mail(Self::fetched(lane.widen(tag.number), lane.depth));
        }
        let Some(lane) = link.lanes.get_mut(number).filter(|lane| lane.qp == completion.queue_pair)
        else {
            return;
        };
        if !completion.status.is_success() {
            return self.note_failure(index, rail, completion.queue_pair);
        }
        if is_receive {
            return self.note_wake(index);
        }

        let acked = lane.widen(tag.number);
        self.rails[rail].credits += (acked - lane.acked) as u32;
        lane.acked = acked;
        let fetched = matches!(
            completion.operation,
            Operation::Read | Operation::FetchAdd | Operation::CompareSwap
        );
        if fetched || lane.acks_prove {
            lane.visible = acked;
            self.note_visible(index, number);
        }
    }

    fn note_visible(&mut self, index: usize, number: usize) {
        loop {
            let lane = &mut self.links[index].lanes[number];
            let Some(&(_, slot)) = lane.waiters.front().filter(|(at, _)| *at <= lane.visible)
            else {
                break;
            };
            lane.waiters.pop_front();
            self.end_part(slot, None);
        }
        let link = &mut self.links[index];
        if link.fence != 0 && !link.is_fenced() {
            link.fence = 0;
            link.set_gates();
        }
        if link.lanes.iter().all(|lane| lane.is_idle()) {
            self.deactivate(index);
            if self.links[index].departing {
                self.links[index].channel.iter().for_each(|channel| channel.close(departed()));
            }
        }
    }

    pub(crate) fn end_part(&mut self, slot: SlotId, error: Option<&Error>) {
        if let Some(id) = self.slots.end_part(slot, error) {
            self.announce(Event::Ended(id));
        }
    }

    fn deactivate(&mut self, index: usize) {
        let link = &mut self.links[index];
        let Some(place) = link.active else { return };
        link.set_active(None);
        link.lanes.iter_mut().for_each(|lane| lane.limit = 0);
        self.active.swap_remove(place);
        if let Some(&moved) = self.active.get(place) {
            self.links[moved].active = Some(place);
        }
    }

    #[cold]
    fn read_mail(&mut self) {
        let mail = self.sleep.inbox.collect();
        for (rail, event) in mail.devices {
            let device = self.rails[rail].cq.device().name();
            match event {
                verbs::Event::DeviceFailed => {
                    self.fail_device(
                        rail,
                        &error!(DeviceFailed, "{device} has failed or was removed"),
                    );
                }
                verbs::Event::CompletionQueueFailed(id) if id == self.rails[rail].cq.id() => {
                    self.fail_device(rail, &error!(DeviceFailed, "{device} has lost completions"));
                }
                verbs::Event::QueuePairFailed(qp, status) if self.rails[rail].cq.qp(qp).is_ok() => {
                    let (index, _) = self.rails[rail].routes[qp.index() as usize];
                    self.fail_after_polling(
                        index,
                        error!(PeerFailed, "its request was refused here: {status}"),
                    );
                }
                _ => {}
            }
        }
        for peer in mail.peers {
            if let Ok(index) = self.find(peer) {
                self.read_channel(index);
            }
        }
        self.allow_wakes();
    }

    fn read_channel(&mut self, index: usize) {
        let link = &mut self.links[index];
        if link.switch.as_ref().is_some_and(|switch| switch.thrown.load(Ordering::Acquire)) {
            return self.fail(
                index,
                error!(PeerFailed, "it held an accumulate lock for too long, and was cut off"),
            );
        }
        let Some(channel) = link.channel.clone() else { return };
        // Read first, since all that the peer said came before its end.
        let closed = channel.closed();
        if matches!(link.state, State::Answered) && channel.is_open() {
            link.state = State::Open;
            link.set_gates();
        }
        link.departing = channel.is_departing();
        if channel.has_message() && !std::mem::replace(&mut link.announced, true) {
            let id = link.id;
            self.announce(Event::Message(id));
        }
        if let Some(why) = closed {
            self.fail_after_polling(index, why);
        } else if self.links[index].departing {
            match self.links[index].active {
                Some(_) => self.want(index),
                None => self.fail(index, departed()),
            }
        }
    }

    /// What the device has reported so far still counts, and a failed request says more.
    fn fail_after_polling(&mut self, index: usize, why: Error) {
        self.poll_all();
        self.fail(index, why);
    }

    pub(super) fn poll_all(&mut self) {
        for rail in 0..self.rails.len() {
            self.poll(rail, self.rails[rail].depth);
        }
    }

    pub(super) fn start_ticking(&mut self) {
        if self.next_tick.is_none() {
            self.next_tick = Some(Instant::now() + TICK);
        }
    }

    #[inline(never)]
    fn tick_if_due(&mut self, due: Instant) -> bool {
        if self.active.is_empty() && self.wakes.recheck_at().is_none() {
            // Leaving it set spares the next operation a look at the clock.
            return false;
        }
        let now = Instant::now();
        if now < due {
            return false;
        }
        let timeout = self.engine.shared.timeout;
        for place in (0..self.active.len()).rev() {
            let Some(&index) = self.active.get(place) else { continue };
            let link = &mut self.links[index];
            let acked = link.lanes.iter().map(|lane| lane.acked).sum();
            match link.watch {
                Some((seen, since)) if seen == acked && now - since >= timeout => {
                    self.fail_after_polling_in_vain(index, timeout);
                }
                // Unsignaled writes are not silence until something has asked for an answer.
                Some((seen, _)) if seen == acked => self.want(index),
                _ => link.watch = Some((acked, now)),
            }
        }
        let rechecked = self.recheck_words(now);
        let next = now + TICK.min(timeout / 4);
        self.next_tick = Some(self.wakes.recheck_at().map_or(next, |recheck| recheck.min(next)));
        rechecked
    }

    /// Fails a peer that has been silent, unless it was this worker that had not asked or looked.
    #[cold]
    fn fail_after_polling_in_vain(&mut self, index: usize, timeout: Duration) {
        self.poll_all();
        let link = &mut self.links[index];
        let acked: u64 = link.lanes.iter().map(|lane| lane.acked).sum();
        let asked = link.lanes.iter().find(|lane| lane.signaled > lane.acked && !lane.unrung);
        match asked.filter(|_| link.watch.is_some_and(|(seen, _)| seen == acked)) {
            Some(lane) => {
                let path = lane.connection.map(|path| format!(", from {path}")).unwrap_or_default();
                self.fail(index, error!(PeerFailed, "it has not answered for {timeout:?}{path}"));
            }
            None => {
                link.watch = None;
                self.want(index);
            }
        }
    }

    #[cold]
    fn note_failure(&mut self, index: usize, rail: usize, qp: QpId) {
        let failure = self.rails[rail].cq.qp(qp).ok().and_then(|qp| qp.failure());
        let kind = match failure.map(|failure| failure.status) {
            Some(Status::RemoteAccess) => ErrorKind::PermissionDenied,
            _ => ErrorKind::PeerFailed,
        };
        let text =
            failure.map_or_else(|| "its queue pair failed".into(), |failure| failure.to_string());
        self.fail(index, Error::new(kind, text));
    }

    #[cold]
    pub(super) fn fail_device(&mut self, rail: usize, why: &Error) {
        for index in 0..self.links.len() {
            if self.links[index].lanes.iter().any(|lane| lane.rail == rail) {
                self.fail(index, why.clone());
            }
        }
    }

    /// Ends a link for good, and with it every operation in flight.
    #[cold]
    pub(crate) fn fail(&mut self, index: usize, why: Error) {
        let link = &mut self.links[index];
        if matches!(link.state, State::Failed(_) | State::Vacant) {
            return;
        }
        link.channel.iter().for_each(|channel| channel.close(why.clone()));
        let why = why.about(&link.name);
        let orderly = why.kind() == ErrorKind::Closed;
        if !orderly {
            tracing::warn!(error = %why, "a peer has failed");
        }
        link.lost = !link.is_settled();
        link.errors += u64::from(!orderly);
        link.state = State::Failed(why.clone());
        link.set_gates();
        let (id, lost) = (link.id, link.lost);
        self.deactivate(index);
        self.retire_statistics(index, !orderly);

        let link = &mut self.links[index];
        let lanes = std::mem::take(&mut link.lanes);
        let switch = link.switch.take();
        let mut breakers = switch.as_ref().map(|switch| lock(&switch.breakers));
        for lane in &lanes {
            let rail = &mut self.rails[lane.rail];
            match rail.cq.destroy_qp(lane.qp) {
                Ok(()) => rail.credits += (lane.posted - lane.acked) as u32,
                Err(error) => {
                    tracing::error!(%error, "leaking a queue pair and its mailbox");
                    rail.cq.qp(lane.qp).and_then(|mut qp| qp.abort()).ok();
                    rail.routes[lane.qp.index() as usize].0 = usize::MAX;
                    std::mem::forget(link.mailbox.take());
                }
            }
        }
        breakers.iter_mut().for_each(|breakers| breakers.clear());
        drop(breakers);
        link.mailbox = None;
        // This hands their buffers to the slots, before those are told.
        self.poll_all();

        let unknown = why.uncertain();
        for (_, slot) in lanes.into_iter().flat_map(|lane| lane.waiters) {
            self.end_part(slot, Some(&unknown));
        }
        if lost {
            self.lost.get_or_insert(unknown);
        }
        self.announce(Event::Disconnected(id));
    }
}
