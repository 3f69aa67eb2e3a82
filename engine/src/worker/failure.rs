//! Ending links, when a peer, a queue or a device fails.
//!
//! A link ends in two steps. Its queue pairs are destroyed, and once their last completions have
//! handed back the buffers, its operations are told. Polling for those can find more failed links,
//! so they queue for the second step: thousands that fail together must not nest.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bellpull_providers::error;

use super::lane::Lane;
use super::link::State;
use super::{Event, Worker};
use crate::verbs::{self, PortState, QpId, Status};
use crate::{Error, ErrorKind, PeerId, lock};

/// A link between the two steps.
pub(super) struct Casualty {
    id: PeerId,
    lanes: Vec<Lane>,
    why: Error,
    /// It has lost work that the next flush must report.
    reported: bool,
}

/// How long a link has gone without an acknowledgement.
#[derive(Clone, Copy)]
pub(crate) struct Silence {
    acked: u64,
    checked: Instant,
    length: Duration,
}

impl Worker {
    /// Fails a link with work in flight, if its peer has been silent for too long.
    pub(super) fn check_silence(&mut self, index: usize, now: Instant) {
        let (link, timeout) = (&mut self.links[index], self.engine.shared.timeout);
        let acked = link.lanes.iter().map(|lane| lane.acked).sum();
        let fresh = Silence { acked, checked: now, length: Duration::ZERO };
        let Some(last) = link.silence.replace(fresh).filter(|last| last.acked == acked) else {
            return;
        };
        // Unsignaled writes are not silence until something has asked for an answer.
        let waiting = link.lanes.iter().filter_map(|lane| Some((lane, lane.allowance()?)));
        let Some((lane, allowance)) = waiting.max_by_key(|&(_, allowance)| allowance) else {
            self.ring(index);
            return self.want(index);
        };
        // A long gap between checks is this side's absence, in which it may not even have asked.
        let length = last.length + (now - last.checked).min(timeout / 4);
        link.silence = Some(Silence { length, ..fresh });
        let limit = timeout.saturating_mul(allowance);
        if length >= limit {
            let path = lane.connection.map(|path| format!(", from {path}")).unwrap_or_default();
            let rail = lane.rail;
            let advice = match acked {
                0 => {
                    "the path has never worked: check that the peer has connected its end, that \
                     the GIDs reach each other, and the firewall and MTU between them"
                }
                _ => "the path had worked, so the peer or the link has probably gone",
            };
            let why = error!(PeerFailed, "it has not answered for {limit:?}{path}").remedy(advice);
            self.blame(index, rail, why);
        }
    }

    /// Fails the link of a queue pair that has reported a failed request.
    #[cold]
    pub(super) fn note_failure(&mut self, index: usize, rail: usize, qp: QpId) {
        let failure = self.rails[rail].cq.qp(qp).ok().and_then(|qp| qp.failure());
        let kind = match failure.map(|failure| failure.status) {
            Some(Status::RemoteAccess) => ErrorKind::PermissionDenied,
            _ => ErrorKind::PeerFailed,
        };
        let text =
            failure.map_or_else(|| "its queue pair failed".into(), |failure| failure.to_string());
        let why = self.cut_off(index).unwrap_or_else(|| Error::new(kind, text));
        self.blame(index, rail, why);
    }

    /// The error of a link that the engine's thread has cut off.
    pub(super) fn cut_off(&self, index: usize) -> Option<Error> {
        let thrown = self.links[index].switch.as_ref()?.thrown.load(Ordering::Acquire);
        thrown
            .then(|| error!(PeerFailed, "it held an accumulate lock for too long, and was cut off"))
    }

    /// Fails a link for `why`, unless the fault turns out to lie with this end's device.
    fn blame(&mut self, index: usize, rail: usize, mut why: Error) {
        let device = self.rails[rail].cq.device().clone();
        let mut events = self.sleep.inbox.device_events(rail);
        events.extend(is_removed(&device).then_some(verbs::DeviceEvent::DeviceFailed));
        if let Some(why) = events.into_iter().find_map(|event| self.breakdown(rail, event)) {
            self.fail_device(rail, &why);
        }
        let is_down = |port| device.port(port).is_ok_and(|port| port.state == PortState::Down);
        if (1..=device.capabilities().ports).all(is_down) {
            why = why.remedy(format_args!("the port of {} is down", device.name()));
        }
        self.fail(index, why);
    }

    pub(super) fn note_event(&mut self, rail: usize, event: verbs::DeviceEvent) {
        if let Some(why) = self.breakdown(rail, event) {
            self.fail_device(rail, &why);
        } else if let verbs::DeviceEvent::QueuePairFailed(qp, status) = event
            && self.rails[rail].cq.qp(qp).is_ok()
            && let Some((index, _)) = self.rails[rail].route(qp)
        {
            let why = match status {
                Status::Fatal => error!(PeerFailed, "its queue pair here has had a fatal error"),
                _ => error!(PeerFailed, "its request was refused here: {status}"),
            };
            self.fail_after_polling(index, why);
        }
    }

    /// The error of an event that ends all of this worker's traffic on a device.
    fn breakdown(&self, rail: usize, event: verbs::DeviceEvent) -> Option<Error> {
        let cq = &self.rails[rail].cq;
        match event {
            verbs::DeviceEvent::DeviceFailed => Some(removed(cq.device())),
            verbs::DeviceEvent::CompletionQueueFailed(id) if id == cq.id() => {
                Some(error!(DeviceFailed, "{} has lost completions", cq.device().name()))
            }
            _ => None,
        }
    }

    /// Gives up a completion queue, and every link that uses it. Tells whether that is news.
    #[cold]
    pub(super) fn fail_device(&mut self, rail: usize, why: &Error) -> bool {
        if std::mem::replace(&mut self.rails[rail].broken, true) {
            return false;
        }
        // After a removal it is readable for ever.
        self.sleep.ignore(&self.rails[rail].cq);
        let device = self.rails[rail].cq.device();
        let why = if is_removed(device) { removed(device) } else { why.clone() };
        let outermost = self.casualties.is_empty();
        for index in 0..self.links.len() {
            if self.links[index].lanes.iter().any(|lane| lane.rail == rail) {
                self.stop(index, why.clone(), true);
            }
        }
        if outermost {
            self.end_operations();
        }
        true
    }

    /// What the device has reported so far still counts, and a failed request says more.
    pub(super) fn fail_after_polling(&mut self, index: usize, why: Error) {
        self.poll_all();
        self.fail(index, why);
    }

    /// Ends a link for good, and with it every operation in flight.
    #[cold]
    pub(crate) fn fail(&mut self, index: usize, why: Error) {
        self.end(index, why, true);
    }

    /// As [`fail`](Self::fail). Unless it is `reported`, the next flush keeps quiet about it.
    pub(super) fn end(&mut self, index: usize, why: Error, reported: bool) {
        let outermost = self.casualties.is_empty();
        self.stop(index, why, reported);
        if outermost {
            self.end_operations();
        }
    }

    /// The first step.
    fn stop(&mut self, index: usize, why: Error, reported: bool) {
        let link = &mut self.links[index];
        if matches!(link.state, State::Failed(_) | State::Vacant) {
            return;
        }
        let orderly = why.kind() == ErrorKind::Closed;
        match &link.channel {
            Some(channel) if orderly => channel.close(why.clone()),
            Some(channel) => channel.refuse(&self.engine.shared, why.clone()),
            None => {}
        }
        let why = why.about(&link.name);
        if !orderly {
            crate::log!(WARN, error = %why, "a peer has failed");
        }
        link.lost = !link.is_settled();
        link.errors += u64::from(!orderly);
        link.state = State::Failed(why.clone());
        link.set_gates();
        let (id, reported) = (link.id, reported && link.lost);
        self.deactivate(index);
        self.retire_statistics(index, !orderly);
        let lanes = self.destroy_lanes(index);
        self.retire_atomics(index, u64::MAX);
        self.casualties.push(Casualty { id, lanes, why: why.uncertain(), reported });
    }

    fn destroy_lanes(&mut self, index: usize) -> Vec<Lane> {
        let link = &mut self.links[index];
        let (lanes, switch) = (std::mem::take(&mut link.lanes), link.switch.take());
        let mut breakers = switch.as_ref().map(|switch| lock(&switch.breakers));
        for lane in &lanes {
            let rail = &mut self.rails[lane.rail];
            match rail.cq.destroy_qp(lane.qp) {
                Ok(()) => rail.credits += (lane.posted - lane.acked) as i32,
                Err(error) => {
                    crate::log!(ERROR, %error, "leaking a queue pair and its mailbox");
                    rail.cq.qp(lane.qp).and_then(|mut qp| qp.abort()).ok();
                    std::mem::forget(link.mailbox.take());
                }
            }
        }
        breakers.iter_mut().for_each(|breakers| breakers.clear());
        link.mailbox = None;
        lanes
    }

    /// The second step. The list stays filled meanwhile, which tells a nested failure to queue.
    fn end_operations(&mut self) {
        let mut polled_for = 0;
        while polled_for < self.casualties.len() {
            polled_for = self.casualties.len();
            self.poll_all();
        }
        for Casualty { id, lanes, why, reported } in std::mem::take(&mut self.casualties) {
            for lane in lanes {
                // Whatever comes later must not reach a slot that has another use by then.
                self.rails[lane.rail].set_route(lane.qp, None);
                lane.waiters.iter().for_each(|&(_, slot)| self.end_part(slot, Some(&why)));
            }
            if reported {
                self.lost.get_or_insert(why);
            }
            self.announce(Event::Disconnected(id));
        }
    }
}

/// A removal shows in many ways before its event arrives, and fails every query.
fn is_removed(device: &verbs::Device) -> bool {
    device.port(1).is_err_and(|error| error.kind() == ErrorKind::DeviceFailed)
}

fn removed(device: &verbs::Device) -> Error {
    error!(DeviceFailed, "{} has failed or was removed", device.name())
}
