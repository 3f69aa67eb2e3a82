//! A worker's share of one device: a completion queue (CQ), and the room in it.

use std::ops::{Index, IndexMut};

use bellpull_base::ErrorExt;

use super::bounce::Bounce;
use super::credits::Credits;
use super::receives::{Arrival, Receives};
use super::{LaneIx, LinkIx, RailIx, Statistics, wake};
use crate::messages::RECEIVES_PER_PEER;
use crate::verbs::{
    Buffer, CompletionQueue, CqOptions, Device, DeviceKind, ProtectionDomain, QpId, SrqId,
};
use crate::{ErrorKind, MessageOptions, Result, WorkerOptions};

/// The least overdraft, for a worker with few peers and many lanes to each.
const OVERDRAFT: u32 = 64;

const NO_ROUTE: (LinkIx, LaneIx) = (LinkIx(u32::MAX), LaneIx::PRIMARY);

pub(crate) struct Rail {
    pub cq: CompletionQueue,
    pub(super) credits: Credits,
    depth: u32,
    /// The CQ cannot be trusted, and has no lanes.
    is_broken: bool,
    /// Its device has reported that it has lost its link, or has gone for good.
    is_port_down: bool,
    is_removed: bool,
    /// Any of its lanes may have to take a peer's wakes and messages.
    pub(super) has_failover: bool,
    /// The lane of each queue pair, by [`QpId::index`], or else [`NO_ROUTE`].
    routes: Vec<(LinkIx, LaneIx)>,
    pub(super) bounce: Bounce,
    /// Present if messages arrive on this rail. Wakes then use them too.
    receives: Option<Receives>,
    /// What the latest completion has brought, if it was [`Received`](super::Completed::Received).
    pub arrival: Option<Arrival>,
    /// The traffic of lanes that are gone.
    pub(super) past: Statistics,
}

impl Rail {
    fn new(domain: &ProtectionDomain, options: &WorkerOptions, index: RailIx) -> Result<Self> {
        let overdraft = options.max_peers.saturating_add(OVERDRAFT);
        let wakes = if index == RailIx::FIRST || options.failover { wake::CREDITS } else { 0 };
        let messages = options.messages.as_ref().filter(|_| wakes > 0);
        let receives = match messages {
            // A shallow SRQ lowers the number of peers, down to one.
            Some(messages) => Self::receives_for(options.max_peers, messages)
                .min(domain.device().capabilities().max_srq_depth)
                .max(Self::receives_for(1, messages)),
            None => options.max_peers.saturating_mul(wakes),
        };
        let depth = options.max_outstanding.saturating_add(overdraft).saturating_add(receives);
        // No device has a CQ so deep that the counts would not fit an `i32`.
        let (mut cq, budget) = (create_cq(domain.device(), depth)?, options.max_outstanding as i32);
        // A poll also takes wakes, and drives a device that is embedded in this process.
        let is_always_polled = wakes > 0 || domain.device().kind() == DeviceKind::Embedded;
        let share =
            |it: &MessageOptions| Receives::new(&mut cq, domain, receives, it.short as usize);
        let receives = messages.map(share).transpose()?;
        Ok(Self {
            receives,
            arrival: None,
            cq,
            credits: Credits::new(budget, overdraft as i32, is_always_polled),
            depth,
            is_broken: false,
            is_port_down: false,
            is_removed: false,
            has_failover: options.failover,
            routes: Vec::new(),
            bounce: Bounce::new(domain),
            past: Statistics::default(),
        })
    }

    /// How many receives it needs for so many `peers`. A message's credit goes back before its buffer
    /// does, which takes one more.
    fn receives_for(peers: u32, messages: &MessageOptions) -> u32 {
        peers.saturating_mul(RECEIVES_PER_PEER).saturating_add(messages.buffers).saturating_add(1)
    }

    /// The queue from which its lanes take their receives, if they share one.
    pub fn srq(&self) -> Option<SrqId> {
        self.receives.as_ref().map(Receives::srq)
    }

    /// Makes sure that it has the receives for so many `peers`, if messages arrive here.
    pub fn reserve_receives(&mut self, peers: u32, messages: &MessageOptions) -> Result<()> {
        let receives = self.receives.as_mut().filter(|_| !self.is_broken);
        receives.map_or(Ok(()), |it| it.reserve(&mut self.cq, Self::receives_for(peers, messages)))
    }

    /// Posts the receives whose buffers were dropped.
    pub fn refill_receives(&mut self) {
        self.receives.iter_mut().for_each(|receives| receives.refill(&mut self.cq));
    }

    #[inline(always)]
    pub fn post_receive(&mut self, buffer: Buffer) {
        if let Some(receives) = &self.receives {
            receives.post(&mut self.cq, buffer);
        }
    }

    /// Whether a poll can find anything, or do any work.
    #[inline(always)]
    pub fn needs_poll(&self) -> bool {
        self.credits.need_poll()
    }

    /// As [`Credits::advance`].
    pub fn advance_credits(&mut self, count: u8) -> i32 {
        self.credits.advance(count.into())
    }

    pub fn repay_credits(&mut self, advance: i32) {
        self.credits.repay(advance);
    }

    /// The entries of its CQ.
    pub fn depth(&self) -> usize {
        self.depth as usize
    }

    pub fn is_broken(&self) -> bool {
        self.is_broken
    }

    /// Whether new lanes on it could carry anything.
    pub fn is_up(&self) -> bool {
        !self.is_port_down && !self.is_removed
    }

    pub fn set_port_down(&mut self, is_down: bool) {
        self.is_port_down = is_down;
    }

    pub fn mark_removed(&mut self) {
        self.is_removed = true;
    }

    /// Gives up its CQ. Tells whether that is news.
    pub fn mark_broken(&mut self) -> bool {
        !std::mem::replace(&mut self.is_broken, true)
    }

    /// Replaces a broken CQ with a new one, if `watch` accepts that.
    pub fn recreate_cq(
        &mut self,
        watch: impl FnOnce(&CompletionQueue) -> Result<()>,
    ) -> Result<()> {
        if self.is_broken {
            assert!(self.routes.iter().all(|&route| route == NO_ROUTE), "a lane would lose its CQ");
            let mut cq = create_cq(self.cq.device(), self.depth)?;
            self.receives.iter_mut().try_for_each(|receives| receives.move_to(&mut cq))?;
            watch(&cq)?;
            (self.cq, self.is_broken) = (cq, false);
            self.credits.refill();
            self.refill_receives();
        }
        Ok(())
    }

    /// The lane to which a queue pair's completions go.
    #[inline(always)]
    pub fn route(&self, qp: QpId) -> Option<(LinkIx, LaneIx)> {
        self.routes.get(qp.index()).copied().filter(|route| route.0 != NO_ROUTE.0)
    }

    pub(super) fn set_route(&mut self, qp: QpId, route: Option<(LinkIx, LaneIx)>) {
        self.routes.resize(self.routes.len().max(qp.index() + 1), NO_ROUTE);
        self.routes[qp.index()] = route.unwrap_or(NO_ROUTE);
    }

    /// The counts of its lanes that are gone.
    pub fn past(&self) -> Statistics {
        self.past
    }
}

fn create_cq(device: &Device, depth: u32) -> Result<CompletionQueue> {
    let mut options = CqOptions::with_depth(depth);
    options.oversubscribe = true;
    device.create_cq(&options).map_err(|error| match error.kind() {
        // The device allows no CQ so deep. Any other error names its own remedy.
        ErrorKind::InvalidInput => {
            error.remedy("its depth follows the worker's max_outstanding and max_peers")
        }
        _ => error,
    })
}

/// A worker's rails: one for each of the engine's devices.
#[derive(Default)]
pub(crate) struct Rails(Box<[Rail]>);

impl Rails {
    pub fn new(domains: &[ProtectionDomain], options: &WorkerOptions) -> Result<Self> {
        let rail = |(index, domain)| Rail::new(domain, options, RailIx(index));
        (0..).zip(domains).map(rail).collect::<Result<_>>().map(Self)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn indices(&self) -> impl Iterator<Item = RailIx> + use<> {
        (0..self.0.len() as u8).map(RailIx)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Rail> {
        self.0.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Rail> {
        self.0.iter_mut()
    }

    /// # Safety
    ///
    /// There must be such a rail.
    #[inline(always)]
    pub(super) unsafe fn get_unchecked_mut(&mut self, index: RailIx) -> &mut Rail {
        // SAFETY: the caller's promise.
        unsafe { self.0.get_unchecked_mut(index.device()) }
    }
}

impl Index<RailIx> for Rails {
    type Output = Rail;

    #[inline(always)]
    fn index(&self, index: RailIx) -> &Rail {
        &self.0[index.device()]
    }
}

impl IndexMut<RailIx> for Rails {
    #[inline(always)]
    fn index_mut(&mut self, index: RailIx) -> &mut Rail {
        &mut self.0[index.device()]
    }
}
