//! Failover: a link outlives the loss of a NIC, by moving to new queue pairs on those that are left.
//!
//! ```text
//! A has lost a NIC                              B
//! destroys all its queue pairs
//! makes new ones        Offer: epoch 1    ->    destroys all its queue pairs, and makes new ones
//!                                         <-    Offer: epoch 1, and how many messages it has
//! connects them         Ready            <->    connects them
//! posts its backlog again                       posts its backlog again
//! ```
//!
//! Neither end posts until the other has destroyed its old queue pairs, so nothing from the old path
//! can land on newer data. Every operation of such a link stays in its backlog until it is complete,
//! and so can be repeated. If both ends start at once, their offers simply cross.
//!
//! A NIC that returns is taken back in the same way. Both ends first let their work drain, so that no
//! atomic is caught in flight.

mod routes;

use std::time::Instant;

use bellpull_base::{ErrorExt, clock, error};

use self::routes::{Route, Routes};
use super::{Link, LinkMut, Posting, Worker};
use crate::control::Notice;
use crate::session::Session;
use crate::transport::{Lane, LaneIx, LinkIx, RailIx, Rails, Watchdog};
use crate::verbs::{DeviceEvent, is_removed};
use crate::wire::{Reoffer, Reroute, RerouteStep};
use crate::{Error, PeerOptions, Result};

pub(super) struct Failover {
    /// What its queue pairs are made with.
    options: PeerOptions,
    routes: Routes,
    epoch: u32,
    phase: Phase,
    /// A NIC has returned, and the link has yet to try for it.
    wants_all_routes: bool,
    /// When the peer must have answered, unless the phase is `Steady`.
    deadline: Instant,
    /// An operation that is not in the backlog is running. No new lanes are made until it returns.
    is_pinned: bool,
    /// Why the lanes of that operation are gone, if they are.
    interruption: Option<Error>,
    /// An offer that came meanwhile.
    postponed: Option<Reroute>,
    /// The steps on their way out and in, if a test carries them in place of a control channel.
    carried: Option<[Vec<Vec<u8>>; 2]>,
}

enum Phase {
    Steady,
    /// The backlog pauses until all that it has posted is complete.
    Draining {
        is_peer_quiet: bool,
    },
    /// It has drained, and has told the peer.
    Quiet,
    /// Its queue pairs are destroyed.
    Stopped,
    /// It has made new ones for these routes.
    Offered(Vec<Route>),
    /// They are connected, and the peer's may not be.
    Joined,
    /// No route works at both ends. It waits for a port to come up at either.
    Stranded,
}

impl Failover {
    pub fn new(options: &PeerOptions) -> Self {
        Self {
            options: options.clone(),
            routes: Routes::new(&[]),
            epoch: 0,
            phase: Phase::Steady,
            wants_all_routes: false,
            deadline: clock::now(),
            is_pinned: false,
            interruption: None,
            postponed: None,
            carried: None,
        }
    }

    /// Takes the `pairs` of lanes that the link starts with.
    pub fn on_joined(&mut self, pairs: &[(usize, usize)]) {
        self.routes = Routes::new(pairs);
    }

    /// Whether the link may post.
    pub fn is_steady(&self) -> bool {
        matches!(self.phase, Phase::Steady)
    }

    pub fn needs_chores(&self) -> bool {
        !self.is_steady() || self.wants_all_routes
    }

    pub fn interruption(&self) -> Option<&Error> {
        self.interruption.as_ref()
    }
}

/// Tells whether this end's NIC of a route works, as far as it has reported.
fn is_up(rails: &Rails) -> impl Fn(Route) -> bool {
    |route| rails[RailIx(route.ours % rails.len() as u8)].is_up()
}

impl Link {
    /// Its failover, if it has a way to talk to its peer and is connected.
    fn live_failover(&mut self) -> Option<&mut Failover> {
        let (has_channel, is_live) =
            (self.channel().is_some(), self.is_open() || self.is_rerouting());
        self.failover.as_deref_mut().filter(|it| is_live && (has_channel || it.carried.is_some()))
    }

    fn tell(&mut self, step: RerouteStep) {
        let Some(failover) = &mut self.failover else { return };
        let bytes = Reroute { epoch: failover.epoch, step }.to_bytes();
        match &mut failover.carried {
            Some([out, _]) => out.push(bytes),
            None => {
                let send = |session: &mut Session| session.send_reroute(bytes);
                if let Some(channel) = self.channel() {
                    channel.with_session(send);
                }
            }
        }
    }

    fn next_step(&mut self) -> Option<Result<Reroute>> {
        let failover = self.failover.as_mut()?;
        if let Some(step) = failover.postponed.take() {
            return Some(Ok(step));
        }
        let bytes = match &mut failover.carried {
            Some([_, steps]) => (!steps.is_empty()).then(|| steps.remove(0)),
            None => self.channel()?.with_session(Session::take_reroute),
        };
        Some(Reroute::from_bytes(&bytes?))
    }
}

impl Worker {
    /// Starts to move a link away from a failure, and tells whether it can be. The failure is that of a
    /// rail which is no longer up, or else of the `blamed` lane.
    ///
    /// The link is then between the two steps of a failure, and the caller must see to the second.
    pub(super) fn try_reroute(
        &mut self,
        index: LinkIx,
        blamed: Option<LaneIx>,
        why: &Error,
    ) -> bool {
        let link = &mut self.links[index];
        link.open_if_confirmed();
        let Some(failover) = link.live_failover() else { return false };
        let blamed = blamed.and_then(|lane| failover.routes.in_use().get(lane.index()).copied());
        if !failover.routes.has_other_than(blamed, is_up(&self.rails)) {
            return false;
        }
        crate::log!(WARN, peer = link.name(), %why, "moving to other NICs");
        self.leave_lanes(index, blamed, why);
        true
    }

    /// The first step: it destroys the link's queue pairs.
    fn leave_lanes(&mut self, index: LinkIx, blamed: Option<Route>, why: &Error) {
        let link = &mut self.links[index];
        let why = error!(Unreachable, "{} has moved to other NICs: {why}", link.name());
        let has_worked = link.rdma.acked() > 0 || link.rdma.is_settled() && link.is_open();
        let Some(failover) = &mut link.failover else { return };
        failover.routes.on_move(blamed, has_worked);
        failover.phase = Phase::Stopped;
        if failover.is_pinned {
            failover.interruption.get_or_insert(why.clone());
        }
        let (id, lanes) = (link.id(), link.suspend(&mut self.rails));
        self.failures.add_moving(id, lanes, why);
        self.active.deactivate(link);
        self.atomics.on_lanes_replaced(id);
        self.ring_held_atomics();
        self.add_chore(index);
    }

    /// The second step, once the old queue pairs have told all of their slots.
    pub(super) fn on_lanes_left(&mut self, index: LinkIx, why: &Error) {
        let backlog = self.links[index].backlog.iter_mut();
        backlog.for_each(|backlog| backlog.rewind(&mut self.slots, why));
        self.abandon_fetch(index);
    }

    /// Moves the links that can be moved off a NIC whose port is down. Others wait for it to return.
    pub(super) fn on_port_down(&mut self, rail: RailIx) {
        let why =
            error!(Unreachable, "the port of {} is down", self.rails[rail].cq.device().name());
        self.rails[rail].set_port_down(true);
        self.end_together(|worker| {
            for index in worker.links.indices() {
                if worker.links[index].rdma.uses(rail) {
                    worker.try_reroute(index, None, &why);
                }
            }
        });
    }

    /// Has each link that lacks a route try for all of them again.
    pub(super) fn try_for_all_routes(&mut self) {
        for index in self.links.indices() {
            if let Some(failover) = self.links[index].live_failover() {
                failover.routes.clear_suspects();
                failover.wants_all_routes = true;
                self.add_chore(index);
            }
        }
    }

    /// Takes a link's move as far as it can go now. Tells whether anything happened.
    pub(super) fn steer(&mut self, index: LinkIx) -> bool {
        let mut has_moved = false;
        while let Some(failover) = self.links[index].live_failover() {
            let step = if failover.is_pinned { Self::listen_while_pinned } else { Self::take_step };
            match step(self, index) {
                Ok(false) => break,
                Ok(true) => {}
                Err(why) => self.fail(index, why),
            }
            has_moved = true;
        }
        has_moved
    }

    fn failover(&mut self, index: LinkIx) -> &mut Failover {
        self.links[index].failover.as_mut().expect("only a link with failover is steered")
    }

    fn enter(&mut self, index: LinkIx, phase: Phase) {
        let deadline = clock::now() + self.engine.timeout();
        let failover = self.failover(index);
        (failover.phase, failover.deadline) = (phase, deadline);
    }

    /// Interrupts the pinned operation if the peer has left the queue pairs that it is using. Tells
    /// whether the peer had said anything.
    fn listen_while_pinned(&mut self, index: LinkIx) -> Result<bool> {
        let link = &mut self.links[index];
        let Some(step) = link.is_open().then(|| link.next_step()).flatten().transpose()? else {
            return Ok(false);
        };
        if matches!(step.step, RerouteStep::Offer(_)) && step.epoch > self.failover(index).epoch {
            self.failover(index).postponed = Some(step);
            self.leave_lanes_now(index, "the peer has asked for that");
            return Ok(true);
        }
        self.answer(index, step).map(|()| true)
    }

    /// Tells whether there was a step to take.
    fn take_step(&mut self, index: LinkIx) -> Result<bool> {
        if matches!(self.failover(index).phase, Phase::Stopped) {
            let next = self.failover(index).epoch.wrapping_add(1);
            return self.offer_lanes(index, next, false).map(|()| true);
        }
        if let Some(step) = self.links[index].next_step() {
            return self.answer(index, step?).map(|()| true);
        }
        let link = &mut self.links[index];
        let (is_drained, has_lost_messages) = (link.rdma.is_settled(), link.has_lost_messages());
        let has_dead_lane = link.rdma.lanes().iter().any(|lane| !self.rails[lane.rail()].is_up());
        let Some(failover) = &mut link.failover else { return Ok(false) };
        match failover.phase {
            // The port went down while the link was being made, or had no other.
            _ if has_dead_lane && failover.routes.has_other_than(None, is_up(&self.rails)) => {
                self.leave_lanes_now(index, "a port is down");
            }
            Phase::Stranded if std::mem::take(&mut failover.wants_all_routes) => {
                self.leave_lanes_now(index, "a NIC has returned");
            }
            Phase::Steady if has_lost_messages => {
                return Err(error!(PeerFailed, "its NIC has lost messages that it had received"));
            }
            Phase::Steady => {
                let wants_all = std::mem::take(&mut failover.wants_all_routes);
                if !wants_all || !failover.routes.has_unused(is_up(&self.rails)) {
                    return Ok(false);
                }
                self.enter(index, Phase::Draining { is_peer_quiet: false });
            }
            Phase::Draining { is_peer_quiet: false } if is_drained => {
                link.tell(RerouteStep::Quiet);
                self.enter(index, Phase::Quiet);
            }
            Phase::Draining { .. } if is_drained => {
                self.leave_lanes_now(index, "a NIC has returned")
            }
            Phase::Draining { .. } => {
                self.active.request_flush(link);
                return Ok(false);
            }
            _ if clock::now() < failover.deadline => return Ok(false),
            // The peer's worker is not being driven. The NICs that it has will do.
            Phase::Quiet => {
                failover.phase = Phase::Steady;
                link.tell(RerouteStep::Resumed);
            }
            Phase::Stranded => {
                return Err(error!(PeerFailed, "no pair of NICs is left between the two ends"));
            }
            _ => {
                return Err(error!(PeerFailed, "it did not move to other NICs in time")
                    .remedy("its worker must be driven"));
            }
        }
        Ok(true)
    }

    /// Takes both steps of giving up lanes that are not at fault.
    fn leave_lanes_now(&mut self, index: LinkIx, why: &str) {
        self.end_together(|worker| worker.leave_lanes(index, None, &error!(Unreachable, "{why}")));
    }

    /// Acts on a step of the peer's. One that a later epoch has overtaken is ignored.
    fn answer(&mut self, index: LinkIx, Reroute { epoch, step }: Reroute) -> Result<()> {
        let failover = self.failover(index);
        let is_current = epoch == failover.epoch;
        match (step, &failover.phase) {
            (RerouteStep::Quiet, Phase::Steady | Phase::Draining { .. } | Phase::Quiet)
                if is_current =>
            {
                failover.routes.clear_suspects();
                self.enter(index, Phase::Draining { is_peer_quiet: true });
            }
            (RerouteStep::Resumed, Phase::Draining { is_peer_quiet: true }) if is_current => {
                failover.phase = Phase::Steady;
                failover.wants_all_routes = true;
            }
            (RerouteStep::Offer(theirs), _) if epoch > failover.epoch => {
                self.leave_lanes_now(index, "the peer has asked for that");
                if self.links[index].is_rerouting() {
                    self.offer_lanes(index, epoch, true)?;
                    self.join_offered(index, &theirs)?;
                }
            }
            (RerouteStep::Offer(theirs), _) if is_current => self.join_offered(index, &theirs)?,
            (RerouteStep::Ready, Phase::Joined) if is_current => {
                failover.phase = Phase::Steady;
                let link = &mut self.links[index];
                link.resume();
                link.watchdog = Watchdog::default();
                crate::log!(INFO, peer = link.name(), lanes = link.rdma.lanes().len(), "moved");
                self.wakes.remove_peer(link.id());
                self.wakes.add_peer(link.id());
                self.sleep.inbox.remind();
            }
            _ => {}
        }
        Ok(())
    }

    /// Makes the queue pairs of `epoch`, and tells the peer of them.
    fn offer_lanes(&mut self, index: LinkIx, epoch: u32, is_answer: bool) -> Result<()> {
        let failover = self.links[index].failover.as_mut().expect("it is being steered");
        let routes = failover.routes.to_offer(is_answer, is_up(&self.rails));
        let options = failover.options.clone();
        failover.epoch = epoch;
        if routes.is_empty() {
            self.enter(index, Phase::Stranded);
            return Ok(());
        }
        let numbers = routes.iter().map(|route| usize::from(route.ours));
        let (token, lanes) = match self.make_lanes(index, numbers, &options) {
            Ok(made) => made,
            Err(why) => {
                let made = self.links[index].rdma.lanes().len();
                return self.try_without(index, routes[made.min(routes.len() - 1)], why);
            }
        };
        let (link, lanes) = (&mut self.links[index], routes.iter().map(|it| it.ours).zip(lanes));
        let (received, limit) = link.restate_window();
        link.tell(RerouteStep::Offer(Reoffer { token, received, limit, lanes: lanes.collect() }));
        self.enter(index, Phase::Offered(routes));
        Ok(())
    }

    /// Connects the queue pairs that this end has offered to `theirs`.
    fn join_offered(&mut self, index: LinkIx, theirs: &Reoffer) -> Result<()> {
        let link = &mut self.links[index];
        let Some(Failover { phase: Phase::Offered(ours), routes, .. }) =
            link.failover.as_deref_mut()
        else {
            return Ok(());
        };
        let (numbers, lanes): (Vec<_>, Vec<_>) = theirs.lanes.iter().cloned().unzip();
        let pairs = Routes::agree(ours, &numbers);
        if pairs.is_empty() {
            match routes.clear_suspects() {
                true => self.leave_lanes_now(index, "only routes that have failed before are left"),
                false => self.enter(index, Phase::Stranded),
            }
            return Ok(());
        }
        // Other peers wait during the search for a MAC address, and the peer has its deadline.
        let search = self.engine.timeout() / 4;
        if let Err(why) = link.rdma.connect(index, &mut self.rails, &pairs, &lanes, search) {
            let failed = link.rdma.lanes().iter().position(|lane| lane.path().is_none());
            let blamed = ours[pairs[failed.unwrap_or(0).min(pairs.len() - 1)].0];
            return self.try_without(index, blamed, why);
        }
        routes.on_connected(pairs.iter().map(|&(place, _)| ours[place]));
        link.set_lock_token(theirs.token);
        link.resume_sending(theirs.received, theirs.limit)?;
        link.tell(RerouteStep::Ready);
        self.enter(index, Phase::Joined);
        Ok(())
    }

    /// Starts again without a route whose queue pair could not be made or connected, for `why`. A port
    /// that has just come up may have no address yet, and a silent path answers no search for a MAC.
    fn try_without(&mut self, index: LinkIx, blamed: Route, why: Error) -> Result<()> {
        let failover = self.links[index].failover.as_ref().expect("it is being steered");
        if !failover.routes.has_other_than(Some(blamed), is_up(&self.rails)) {
            return Err(why);
        }
        crate::log!(WARN, peer = self.links[index].name(), %why, "leaving a NIC out");
        self.end_together(|worker| worker.leave_lanes(index, Some(blamed), &why));
        Ok(())
    }
}

impl LinkMut<'_> {
    /// Has a test carry the link's steps: it gives the peer's, and takes this end's.
    #[cfg(feature = "_internal")]
    pub(crate) fn carry_steps(&mut self, theirs: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
        let index = self.ix();
        let Some(failover) = &mut self.failover else { return Vec::new() };
        let [out, steps] = failover.carried.get_or_insert_default();
        steps.extend(theirs);
        let out = std::mem::take(out);
        self.worker.add_chore(index);
        out
    }

    /// For work that has just failed: whether the link has failover, and is on a NIC whose removal the
    /// worker has yet to hear of. No MR can be made there, and the work should wait for the move, which the
    /// next progress starts.
    #[cold]
    pub(super) fn discover_removal(&self) -> bool {
        let mut rails = self.rdma.lanes().iter().map(Lane::rail).filter(|_| self.has_failover());
        let removed = rails.find(|&rail| is_removed(self.worker.rails[rail].cq.device()));
        let notice = removed.map(|rail| Notice::Device(rail.device(), DeviceEvent::DeviceFailed));
        notice.inspect(|&notice| self.worker.sleep.inbox.tell(notice)).is_some()
    }

    fn set_pinned(&mut self, is_pinned: bool) -> Option<Error> {
        let (index, failover) = (self.ix(), self.failover.as_mut()?);
        failover.is_pinned = is_pinned;
        let interruption = failover.interruption.take();
        // The peer's steps may have waited meanwhile.
        self.worker.add_chore(index);
        interruption
    }
}

impl Posting<'_> {
    /// Waits until a link with failover has nothing in its backlog, and keeps it on its present lanes.
    /// That is for an operation which cannot wait in the backlog. Follow it with [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self) -> Result<()> {
        self.wait_while(|link| !link.may_feed() || link.has_jobs())?;
        self.link.set_pinned(true);
        Ok(())
    }

    /// Waits until an operation that has given `result` is complete, unless that is an error.
    pub(crate) fn unpin(&mut self, result: Result<u64>) -> Pinned {
        let result = result.and_then(|value| self.flush().map(|()| value));
        if result.is_err() && self.link.discover_removal() {
            self.link.worker.progress();
        }
        self.link.set_pinned(false).map_or(Pinned::Ended(result), Pinned::Interrupted)
    }
}

/// What has become of a pinned operation.
pub(crate) enum Pinned {
    Ended(Result<u64>),
    /// A NIC was lost under it.
    Interrupted(Error),
}
