//! Making a connection's queue pairs, connecting them to a peer's, and destroying them.

use std::time::Duration;

use bellpull_base::{clock, error};

use super::Connection;
use crate::transport::mailbox::Mailbox;
use crate::transport::stripes::{SPREAD, STRIPED};
use crate::transport::window::BYTES_PER_CQE;
use crate::transport::{
    Lane, LaneIx, LinkIx, RailIx, Rails, SlotId, Statistics, pairing, retries, wake,
};
use crate::verbs::{ProtectionDomain, QpOptions};
use crate::wire::{LaneOffer, MAX_LANES, Offer, Protocol};
use crate::{PeerOptions, Result};

/// Checks `options`, and gives the number of lanes that they ask for on so many `devices`.
pub(crate) fn count_lanes(options: &PeerOptions, devices: usize) -> Result<usize> {
    let lanes = (options.queue_pairs as usize * devices).max(options.udp_source_ports.len());
    if options.queue_pairs == 0 || lanes > MAX_LANES {
        return Err(error!(InvalidInput, "{lanes} queue pairs to one peer; use 1 to {MAX_LANES}"));
    }
    if !(4..=4096).contains(&options.depth) {
        return Err(error!(InvalidInput, "a depth of {}; use 4 to 4096", options.depth));
    }
    if let Some(most @ ..8) = options.max_request {
        return Err(error!(InvalidInput, "a max_request of {most} bytes; use at least 8"));
    }
    Ok(lanes)
}

impl Connection {
    /// Creates a queue pair for each of `numbers`, which count round the devices. Their retries outlast
    /// `timeout`. Returns what the peer must know of them. If it fails, [stop](Self::stop) the connection.
    pub fn create_lanes(
        &mut self,
        link: LinkIx,
        (rails, domains): (&mut Rails, &[ProtectionDomain]),
        numbers: impl ExactSizeIterator<Item = usize> + Clone,
        options: &PeerOptions,
        timeout: Duration,
    ) -> Result<Vec<LaneOffer>> {
        let is_used = |device| numbers.clone().any(|number| number % domains.len() == device);
        let used = domains.iter().enumerate().filter(|&(device, _)| is_used(device));
        let mailbox = self.mailbox.insert(Mailbox::new(used, options.depth)?);
        let limits = domains.iter().map(|domain| domain.device().capabilities().max_inline);
        self.inline = limits.fold(options.inline, u32::min) as usize;
        self.max_request = options.max_request.map_or(usize::MAX, |most| most as usize);
        self.lanes.reserve_exact(numbers.len());

        let mut offers = Vec::new();
        for number in numbers.clone() {
            let index = RailIx((number % domains.len()) as u8);
            let (rail, domain) = (&mut rails[index], &domains[index.device()]);
            let device = domain.device();
            let mut qp = QpOptions::default();
            qp.limits.send_depth = options.depth;
            let receives = number == 0 || rail.has_failover;
            qp.limits.receive_depth = if receives { wake::CREDITS } else { 0 };
            qp.srq = rail.srq().filter(|_| receives);
            qp.limits.inline = self.inline as u32;
            qp.path_settings = device.fill_path_settings(&options.path_settings);
            retries::outlast(&mut qp.path_settings, timeout, device.kind());
            if let Some(&port) = options.udp_source_ports.iter().cycle().nth(number) {
                qp.path_settings.udp_source_port = Some(port);
            }
            let id = rail.cq.create_qp(domain, &qp)?;
            self.lanes.push(Lane::new(id, index, options.depth, mailbox.key(index.device())));
            rail.set_route(id, Some((link, LaneIx(offers.len() as u8))));

            let qp = rail.cq.qp(id)?;
            self.max_request = self.max_request.min(qp.max_message() as usize);
            offers.push(LaneOffer {
                device: index.0,
                places_before_ack: device.capabilities().places_before_ack,
                mailbox: mailbox.remote(index.device()),
                endpoint: qp.endpoint().clone(),
            });
        }
        Ok(offers)
    }

    /// A function that any thread may call, to put all of the queue pairs in the error state.
    pub fn aborter(
        &self,
        rails: &mut Rails,
    ) -> Result<impl Fn() -> Result<()> + Send + Sync + use<>> {
        let of_lane = |lane: &Lane| rails[lane.rail].cq.qp(lane.qp).map(|qp| qp.abort_handle());
        let aborters = self.lanes.iter().map(of_lane).collect::<Result<Box<[_]>>>()?;
        Ok(move || aborters.iter().try_for_each(|qp| qp.abort()))
    }

    /// Connects each lane to its partner in `theirs`, and destroys those that have none. The search
    /// for the peer's MAC addresses goes on for up to `timeout`. Returns the places in the two records
    /// of each lane that is left.
    pub fn join(
        &mut self,
        link: LinkIx,
        rails: &mut Rails,
        (ours, theirs): (&Offer, &Offer),
        protocol: Protocol,
        timeout: Duration,
    ) -> Result<Vec<(usize, usize)>> {
        let pairs = pairing::pair(ours, theirs, protocol);
        self.connect(link, rails, &pairs, &theirs.lanes, timeout).map(|()| pairs)
    }

    /// As [`join`](Self::join), for `pairs` that are settled. The first is the primary lane.
    pub fn connect(
        &mut self,
        link: LinkIx,
        rails: &mut Rails,
        pairs: &[(usize, usize)],
        theirs: &[LaneOffer],
        timeout: Duration,
    ) -> Result<()> {
        let kept = Vec::from_iter(pairs.iter().map(|&(ours, _)| ours));
        self.keep_lanes(link, rails, &kept)?;
        self.home = LaneIx((0..kept.len()).min_by_key(|&lane| kept[lane]).unwrap_or(0) as u8);

        let deadline = clock::now() + timeout;
        for (lane, &(_, partner)) in self.lanes.iter_mut().zip(pairs) {
            let (offer, cq) = (&theirs[partner], &mut rails[lane.rail].cq);
            let time_left = deadline.saturating_duration_since(clock::now());
            lane.path = Some(cq.qp(lane.qp)?.connect_within(&offer.endpoint, time_left)?);
            (lane.remote_device, lane.remote_mailbox) = (offer.device, offer.mailbox);
            lane.window.open(offer.places_before_ack, cq.device().capabilities().strong_order);
        }
        let unstriped = if self.lanes.len() > 1 { STRIPED - 1 } else { BYTES_PER_CQE };
        self.longest_piece = unstriped.min(self.max_request) as u32;
        let unspread = if self.has_several_nics() { SPREAD as u32 - 1 } else { u32::MAX };
        self.lanes.iter_mut().for_each(|it| it.longest_routine = self.longest_piece.min(unspread));
        Ok(())
    }

    /// Leaves it with the lanes that have the indices `kept`, in that order.
    fn keep_lanes(&mut self, link: LinkIx, rails: &mut Rails, kept: &[usize]) -> Result<()> {
        let order = Vec::from_iter(kept.iter().map(|&number| self.lanes[number].qp));
        for number in (0..self.lanes.len()).rev().filter(|number| !kept.contains(number)) {
            let Lane { rail, qp, .. } = self.lanes[number];
            rails[rail].cq.destroy_qp(qp)?;
            rails[rail].set_route(qp, None);
            self.lanes.remove(number);
        }
        self.lanes.sort_by_key(|lane| order.iter().position(|&qp| qp == lane.qp));
        for (number, lane) in (0..).zip(&self.lanes) {
            rails[lane.rail].set_route(lane.qp, Some((link, LaneIx(number))));
        }
        Ok(())
    }

    /// Destroys the queue pairs. Their last completions are then in the CQs, and once those are
    /// polled, [`Stopped::finish`] names the slots that will never hear from them.
    pub fn stop(&mut self, rails: &mut Rails, has_failed: bool) -> Stopped {
        let lanes = std::mem::take(&mut self.lanes);
        for lane in &lanes {
            let counts = lane.statistics(rails);
            self.past.add(counts);
            let rail = &mut rails[lane.rail];
            rail.past.add(Statistics { errors: has_failed.into(), ..counts });
            match rail.cq.destroy_qp(lane.qp) {
                Ok(()) => rail.credits.give_back(lane.window.outstanding() as i32),
                Err(error) => {
                    crate::log!(ERROR, %error, "leaking a queue pair and its mailbox");
                    rail.cq.qp(lane.qp).and_then(|mut qp| qp.abort()).ok();
                    std::mem::forget(self.mailbox.take());
                }
            }
        }
        (self.mailbox, self.fence, self.last_relaxed) = (None, 0, 0);
        self.wakes = wake::WakeCredits::default();
        Stopped(lanes)
    }
}

/// The lanes of a connection whose queue pairs are destroyed.
#[must_use = "its waiters must be told"]
pub(crate) struct Stopped(Vec<Lane>);

impl Stopped {
    /// Stops routing the lanes' completions, and gives the slots that still wait for them.
    pub fn finish(self, rails: &mut Rails) -> impl Iterator<Item = SlotId> + use<> {
        // A later completion must not reach a slot that has another use by then.
        self.0.iter().for_each(|lane| rails[lane.rail].set_route(lane.qp, None));
        self.0.into_iter().flat_map(|lane| lane.waiters.into_slots())
    }
}
