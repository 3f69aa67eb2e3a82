//! Ending links, when a peer, a queue or a device fails.
//!
//! A link ends in two steps. First its queue pairs are destroyed. Then, once their last completions
//! have handed back the buffers, its operations are told. Polling for those completions can find
//! more failed links, so links queue for the second step: thousands that fail together must not nest.

use std::time::Instant;

use bellpull_base::{ErrorExt, error};

use super::{Event, Worker};
use crate::transport::{LaneIx, LinkIx, RailIx, Stopped, Verdict};
use crate::verbs::{self, DeviceEvent, PortState, QpId, Status, is_removed};
use crate::{Error, ErrorKind, PeerId};

#[derive(Default)]
pub(super) struct Failures {
    /// The links between the two steps. While it has any, a nested failure only joins it.
    stopped: Vec<FailedLink>,
    /// The first failure that lost work since the worker's last flush.
    unreported: Option<Error>,
}

struct FailedLink {
    id: PeerId,
    lanes: Stopped,
    why: Error,
    /// It has lost work that the worker's next flush must report.
    must_report: bool,
    /// It has not failed for good, and is moving to other NICs.
    is_moving: bool,
}

impl Failures {
    /// Adds a link that has left its lanes, and will have others.
    pub fn add_moving(&mut self, id: PeerId, lanes: Stopped, why: Error) {
        self.stopped.push(FailedLink { id, lanes, why, must_report: false, is_moving: true });
    }

    /// Leaves the failure of a posted operation for the next flush, unless there is one already.
    pub fn leave_unreported(&mut self, error: &Error) {
        self.unreported.get_or_insert_with(|| error.clone());
    }

    #[inline]
    pub fn take_unreported(&mut self) -> Option<Error> {
        self.unreported.take()
    }
}

impl Worker {
    /// Fails a link with work in flight, if its peer has been silent for too long.
    pub(super) fn check_silence(&mut self, index: LinkIx, now: Instant) {
        let link = &mut self.links[index];
        let (acked, slowest) = (link.rdma.acked(), link.rdma.slowest());
        let timeouts = slowest.map(|(_, timeouts)| timeouts);
        match (link.watchdog.check(now, acked, timeouts, self.engine.timeout()), slowest) {
            (Verdict::Dead(limit), Some((lane, _))) => {
                let path = lane.path().map(|path| format!(", from {path}")).unwrap_or_default();
                let advice = match acked {
                    0 => {
                        "the path has never worked: check that the peer has connected its end, that \
                         the GIDs reach each other, and the firewall and MTU between them"
                    }
                    _ => "the path had worked, so the peer or the link has probably gone",
                };
                let why = error!(PeerFailed, "it has not answered for {limit:?}{path}");
                let (rail, qp) = (lane.rail(), lane.qp());
                self.blame(index, rail, Some(qp), why.remedy(advice));
            }
            (Verdict::Unasked, _) => {
                link.rdma.ring(&mut self.rails);
                self.active.request_flush(link);
            }
            _ => {}
        }
    }

    /// Fails the link of a queue pair that has completed a WR with an error.
    #[cold]
    pub(super) fn on_failed_wr(&mut self, index: LinkIx, rail: RailIx, qp: QpId) {
        let failure = self.rails[rail].cq.qp(qp).ok().and_then(|qp| qp.failure());
        let kind = match failure.map(|failure| failure.status) {
            Some(Status::RemoteAccess) => ErrorKind::PermissionDenied,
            _ => ErrorKind::PeerFailed,
        };
        let text =
            failure.map_or_else(|| "its queue pair failed".into(), |failure| failure.to_string());
        let cut_off = self.cut_off(index);
        // Any other status is the fault of a request, and would come again on another NIC.
        let is_path_lost = failure.is_none_or(|failure| {
            matches!(failure.status, Status::RetriesExceeded | Status::Fatal | Status::Flushed)
        });
        let path = Some(qp).filter(|_| is_path_lost && cut_off.is_none());
        self.blame(index, rail, path, cut_off.unwrap_or_else(|| Error::new(kind, text)));
    }

    /// The error of a link that the engine's thread has cut off.
    pub(super) fn cut_off(&self, index: LinkIx) -> Option<Error> {
        let has_aborted = self.links[index].aborter.as_ref()?.has_aborted();
        has_aborted
            .then(|| error!(PeerFailed, "it held an accumulate lock for too long, and was cut off"))
    }

    /// Fails a link for `why`, unless the fault turns out to lie with this end's device. If it lies with
    /// the `path` of one queue pair, the link may move to another.
    fn blame(&mut self, index: LinkIx, rail: RailIx, path: Option<QpId>, mut why: Error) {
        let device = self.rails[rail].cq.device().clone();
        let mut events = self.sleep.inbox.device_events(rail.device());
        events.extend(is_removed(&device).then_some(DeviceEvent::DeviceFailed));
        if let Some(why) = events.into_iter().find_map(|event| self.breakdown(rail, event)) {
            self.fail_device(rail, &why);
        }
        if self.links[index].is_rerouting() && !self.links[index].rdma.uses(rail) {
            return;
        }
        let is_down = |port| device.port(port).is_ok_and(|port| port.state == PortState::Down);
        if (1..=device.capabilities().ports).all(is_down) {
            why = why.remedy(format_args!("the port of {} is down", device.name()));
        }
        self.move_or_fail(index, path.and_then(|qp| self.rails[rail].route(qp)), why);
    }

    /// Moves a link away from the lane that is at fault, if one is and that can be done.
    fn move_or_fail(&mut self, index: LinkIx, at_fault: Option<(LinkIx, LaneIx)>, why: Error) {
        self.end_together(|worker| {
            if !at_fault.is_some_and(|(_, lane)| worker.try_reroute(index, Some(lane), &why)) {
                worker.stop(index, why, true);
            }
        });
    }

    pub(super) fn on_device_event(&mut self, rail: RailIx, event: DeviceEvent) {
        if let Some(why) = self.breakdown(rail, event) {
            self.fail_device(rail, &why);
        } else if let DeviceEvent::QueuePairFailed(qp, status) = event
            && self.rails[rail].cq.qp(qp).is_ok()
            && let Some(route @ (link, _)) = self.rails[rail].route(qp)
        {
            let why = match status {
                Status::Fatal => error!(PeerFailed, "its queue pair here has had a fatal error"),
                _ => error!(PeerFailed, "its request was refused here: {status}"),
            };
            self.poll_all();
            if self.rails[rail].route(qp).is_some() {
                self.move_or_fail(link, Some(route).filter(|_| status == Status::Fatal), why);
            }
        } else if let DeviceEvent::PortDown(_) = event {
            self.on_port_down(rail);
        } else if let DeviceEvent::PortUp(_) = event {
            self.rails[rail].set_port_down(false);
            self.try_for_all_routes();
        } else if let DeviceEvent::AddressChanged(_) = event {
            self.try_for_all_routes();
        }
    }

    /// The error of an event that ends all of this worker's traffic on a device.
    fn breakdown(&self, rail: RailIx, event: DeviceEvent) -> Option<Error> {
        let cq = &self.rails[rail].cq;
        match event {
            DeviceEvent::DeviceFailed => Some(removed(cq.device())),
            DeviceEvent::CompletionQueueFailed(id) if id == cq.id() => {
                Some(error!(DeviceFailed, "{} has lost completions", cq.device().name()))
            }
            DeviceEvent::SrqFailed(id) if Some(id) == self.rails[rail].srq() => Some(error!(
                DeviceFailed,
                "{}'s shared receive queue has failed",
                cq.device().name()
            )),
            _ => None,
        }
    }

    /// Gives up a rail's CQ, and every link that uses it. Tells whether that is news.
    #[cold]
    pub(super) fn fail_device(&mut self, rail: RailIx, why: &Error) -> bool {
        let is_gone = is_removed(self.rails[rail].cq.device());
        if is_gone {
            self.rails[rail].mark_removed();
        }
        if !self.rails[rail].mark_broken() {
            return false;
        }
        // After a removal its descriptor is readable for ever.
        self.sleep.unwatch_cq(&self.rails[rail].cq);
        let device = self.rails[rail].cq.device();
        let why = if is_gone { removed(device) } else { why.clone() };
        self.end_together(|worker| {
            for link in worker.links.indices() {
                if worker.links[link].rdma.uses(rail) && !worker.try_reroute(link, None, &why) {
                    worker.stop(link, why.clone(), true);
                }
            }
        });
        true
    }

    /// What the devices have reported so far still counts, and a failed WR says more than `why`.
    pub(super) fn fail_after_polling(&mut self, link: LinkIx, why: Error) {
        self.poll_all();
        // So may the answer to a long message.
        self.feed_now(link);
        self.fail(link, why);
    }

    /// Ends a link for good, and with it every operation in flight.
    #[cold]
    pub(super) fn fail(&mut self, link: LinkIx, why: Error) {
        self.end(link, why, true);
    }

    /// As [`fail`](Self::fail). Without `report`, the worker's next flush keeps quiet about it.
    pub(super) fn end(&mut self, link: LinkIx, why: Error, report: bool) {
        self.end_together(|worker| worker.stop(link, why, report));
    }

    /// Has `stop` take the first step for any number of links, and then takes the second for them all.
    pub(super) fn end_together(&mut self, stop: impl FnOnce(&mut Self)) {
        let is_outermost = self.failures.stopped.is_empty();
        stop(self);
        if is_outermost {
            self.end_operations();
        }
    }

    /// The first step.
    fn stop(&mut self, index: LinkIx, why: Error, report: bool) {
        let link = &mut self.links[index];
        if link.is_vacant() || link.failure().is_some() {
            return;
        }
        let is_orderly = why.kind() == ErrorKind::Closed;
        match link.channel() {
            Some(channel) if is_orderly => channel.close(why.clone()),
            Some(channel) => channel.refuse(why.clone()),
            None => {}
        }
        let why = why.about(link.name());
        if !is_orderly {
            crate::log!(WARN, error = %why, "a peer has failed");
        }
        let (id, lanes) = (link.id(), link.stop(&mut self.rails, why.clone()));
        let must_report = report && link.loss().is_some();
        let why = why.uncertain();
        self.failures.stopped.push(FailedLink { id, lanes, why, must_report, is_moving: false });
        self.active.deactivate(link);
        self.atomics.on_link_failed(id);
        self.ring_held_atomics();
        self.stir_errands_of(id);
    }

    /// The second step.
    fn end_operations(&mut self) {
        let mut polled_for = 0;
        while polled_for < self.failures.stopped.len() {
            polled_for = self.failures.stopped.len();
            self.poll_all();
        }
        for FailedLink { id, lanes, why, must_report, is_moving } in
            std::mem::take(&mut self.failures.stopped)
        {
            lanes.finish(&mut self.rails).for_each(|slot| self.fail_part(slot, &why));
            let index = LinkIx(id.index() as u32);
            if is_moving {
                self.on_lanes_left(index, &why);
                continue;
            }
            if must_report {
                self.failures.unreported.get_or_insert(why);
            }
            self.retire_jobs(index);
            if !self.stop_messages(index) {
                self.events.push(Event::Disconnected(id), &self.links);
            }
        }
    }
}

fn removed(device: &verbs::Device) -> Error {
    error!(DeviceFailed, "{} has failed or was removed", device.name())
}
