//! Adding a link to a worker, and joining its lanes to a peer's.

use std::sync::{Arc, Weak};
use std::time::Duration;

use super::Worker;
use super::aborter::QpAborter;
use super::atomic_order::Mark;
use super::failover::Failover;
use crate::engine::require_atomics;
use crate::holders::Holder;
use crate::transport::{self, Lane, LinkIx, RailIx};
use crate::wire::{FAILOVER, LaneOffer, Offer};
use crate::{PeerId, PeerOptions, Result};

impl Worker {
    pub(super) fn count_lanes(&self, options: &PeerOptions) -> Result<usize> {
        self.engine.shared.require_own()?;
        transport::count_lanes(options, self.rails.len())
    }

    /// Makes a link and gives its record to `connect`. If either fails, nothing is left.
    pub(super) fn establish(
        &mut self,
        lanes: usize,
        options: &PeerOptions,
        connect: impl FnOnce(&mut Self, LinkIx, &Offer) -> Result<()>,
    ) -> Result<PeerId> {
        let link = self.links.insert(self.engine.shared.path, self.errands.discarded.len())?;
        let id = self.links[link].id();
        self.active.reserve(self.links.len());
        match self.create_lanes(link, lanes, options).and_then(|ours| connect(self, link, &ours)) {
            Ok(()) => {
                self.wakes.add_peer(id);
                Ok(id)
            }
            Err(error) => self.abort(id).and(Err(error)),
        }
    }

    fn create_lanes(
        &mut self,
        index: LinkIx,
        count: usize,
        options: &PeerOptions,
    ) -> Result<Offer> {
        let (token, lanes) = self.make_lanes(index, 0..count, options)?;
        let mut offer = Offer::new(self.engine.shared.incarnation, token, lanes);
        if self.offers_failover && count > 1 {
            offer.protocols.features |= FAILOVER;
            self.links[index].failover = Some(Box::new(Failover::new(options)));
        }
        offer.messages = self.offer_messages(index)?;
        Ok(offer)
    }

    /// Gives a link that has no queue pairs one for each of `numbers`. Returns what its peer must know:
    /// the token for this end's locks, and the lanes.
    pub(super) fn make_lanes(
        &mut self,
        index: LinkIx,
        numbers: impl ExactSizeIterator<Item = usize> + Clone,
        options: &PeerOptions,
    ) -> Result<(u32, Vec<LaneOffer>)> {
        for number in numbers.clone() {
            let rail = RailIx((number % self.rails.len()) as u8);
            self.rails[rail].recreate_cq(|cq| self.sleep.watch_cq(cq))?;
        }
        let (shared, link) = (&self.engine.shared, &mut self.links[index]);
        let devices = (&mut self.rails, &shared.domains[..]);
        let lanes = link.rdma.create_lanes(index, devices, numbers, options, shared.timeout)?;
        let aborter =
            QpAborter::new(link.rdma.aborter(&mut self.rails)?, &self.sleep.inbox, link.id());
        let aborter = link.aborter.insert(Arc::new(aborter));
        Ok((shared.locks.enrol(Arc::downgrade(aborter) as Weak<dyn Holder>), lanes))
    }

    /// Connects the link's lanes to those in `theirs`, and opens it. The search for the peer's MAC
    /// addresses goes on for up to `timeout`.
    pub(super) fn join_lanes(
        &mut self,
        index: LinkIx,
        ours: &Offer,
        theirs: &Offer,
        timeout: Duration,
    ) -> Result<()> {
        let link = &mut self.links[index];
        if let Some(error) = link.failure() {
            return Err(error.clone());
        }
        let protocol = ours.protocols.meet(theirs.protocols)?;
        let pairs = link.rdma.join(index, &mut self.rails, (ours, theirs), protocol, timeout)?;
        link.failover.take_if(|_| !protocol.has(FAILOVER) || pairs.len() < 2);
        link.failover.iter_mut().for_each(|failover| failover.on_joined(&pairs));
        link.open(theirs, protocol);
        self.order_atomics(index);
        self.accept_messages(index, theirs.messages);
        self.sleep.inbox.remind();
        Ok(())
    }

    /// Decides whether a link that has just opened must record the keys of its atomics. If it must,
    /// so must the link that was the only one to the same engine until now.
    fn order_atomics(&mut self, index: LinkIx) {
        let owner = self.links[index].incarnation();
        let mut is_sole = true;
        for other in self.links.indices().filter(|&other| other != index) {
            let other = &mut self.links[other];
            if other.incarnation() == owner && other.failure().is_none() {
                is_sole = false;
                if let Some(number) = other.sole_atomic.take() {
                    let latest = Mark { link: other.id(), number };
                    self.atomics.record_for_all_keys(owner, latest, &self.links);
                }
            }
        }
        let link = &mut self.links[index];
        let has_atomics =
            |lane: &Lane| require_atomics(self.rails[lane.rail()].cq.device()).is_ok();
        link.sole_atomic = (is_sole && link.rdma.primary().is_some_and(has_atomics)).then_some(0);
    }
}
