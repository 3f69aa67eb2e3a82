//! The chip as the transport sees it: rings, completion queues and memory.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::time::{Duration, Instant};

use bellpull_hw_specs::roce::Grh;
use bellpull_roce::{
    Access, Atomic, Denied, DmaTarget, Event, Host, Notice, Operation, Psn, Received,
    RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start, Status,
};
use slab::Slab;

use super::keys::Keys;
use super::{
    AsyncEvent, Cause, Holder, Overrun, Parts, Permissions, Queue, Refused, Rings, guid,
    infiniband_gid, mac_address,
};
use crate::ModelOptions;

/// How long written data may stay on their way to memory, if nothing pushes them.
const PLACEMENT_DELAY: Duration = Duration::from_micros(200);
/// How many packets' worth may be on their way, for each queue pair.
const MOST_UNPLACED: usize = 64;
/// How often to look for receives that were posted after a failure. They ring no doorbell.
const FLUSH_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Debug)]
pub(super) struct Pair<R> {
    qpn: u32,
    pub(super) parts: Parts<R>,
    /// Writes that have been acknowledged and have not reached memory, oldest first.
    unplaced: Vec<(DmaTarget, Vec<u8>)>,
    /// A request with strong ordering has come behind some of those.
    ordered: bool,
    overran: bool,
    halted: bool,
    /// It has failed for a cause of its own, and not by a command.
    faulted: bool,
}

impl<R> Pair<R> {
    fn new(qpn: u32, parts: Parts<R>) -> Self {
        Self {
            qpn,
            parts,
            unplaced: Vec::new(),
            ordered: false,
            overran: false,
            halted: false,
            faulted: false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Chip<R: Rings> {
    pub(super) pairs: Slab<Pair<R>>,
    /// Each queue pair's place in `pairs`, by its number.
    pub(super) slots: HashMap<u32, usize>,
    pub(super) cqs: HashMap<u32, R::Cq>,
    pub(super) keys: Keys,
    notices: VecDeque<Notice>,
    /// The slots of the queue pairs in error.
    failed: BTreeSet<usize>,
    /// The slots that have completed a send entry in this step.
    progressed: BTreeSet<usize>,
    pub(super) atomics: bool,
    /// On InfiniBand, whether packets have a GRH. The wire between models does not show that.
    infiniband_grh: Option<bool>,
    /// Where a chip on UDP sockets listens. There, ports stand for MAC addresses and GUIDs.
    pub(super) udp_port: Option<u16>,
    late_placement: bool,
    adaptive_routing: bool,
    relaxed_only: bool,
    random: fastrand::Rng,
    /// The slots that may have unplaced data, and when those must land.
    unplaced: BTreeSet<usize>,
    placement_due: Option<Instant>,
}

impl<R: Rings> Chip<R> {
    pub(super) fn new(options: &ModelOptions) -> Self {
        Self {
            pairs: Slab::new(),
            slots: HashMap::new(),
            cqs: HashMap::new(),
            keys: Keys::default(),
            notices: VecDeque::new(),
            failed: BTreeSet::new(),
            progressed: BTreeSet::new(),
            atomics: options.atomics,
            infiniband_grh: options.infiniband.then_some(options.requires_grh),
            udp_port: None,
            late_placement: options.late_placement,
            adaptive_routing: options.adaptive_routing,
            relaxed_only: options.relaxed_only,
            random: fastrand::Rng::with_seed(options.seed),
            unplaced: BTreeSet::new(),
            placement_due: None,
        }
    }

    /// Checks what a new key is to allow.
    pub(super) fn approve(&self, permissions: Permissions) -> Result<(), Refused> {
        let reason = "this card registers memory only with relaxed ordering";
        Cause::Unsupported.unless(permissions.relaxed || !self.relaxed_only, reason)
    }

    /// The keys, to take something from them. No key changes while data wait for it.
    pub(super) fn settled_keys(&mut self) -> &mut Keys {
        self.place_all();
        &mut self.keys
    }

    /// Takes in a queue pair that the transport knows by the vacant slot.
    pub(super) fn add(&mut self, qpn: u32, mut parts: Parts<R>) {
        if let Some(shared) = &parts.shared {
            parts.rings.share(shared.number());
        }
        parts.rings.assign(qpn);
        self.slots.insert(qpn, self.pairs.insert(Pair::new(qpn, parts)));
    }

    /// Notes that a queue pair is in error.
    pub(super) fn failed(&mut self, qpn: u32) {
        self.failed.extend(self.slots.get(&qpn));
    }

    pub(super) fn reset(&mut self, qpn: u32) {
        let Some(&slot) = self.slots.get(&qpn) else { return };
        self.place(slot);
        self.unplaced.remove(&slot);
        self.failed.remove(&slot);
        self.progressed.remove(&slot);
        self.notices.retain(|&notice| notice != Notice::Fail(qpn));
        (self.pairs[slot].overran, self.pairs[slot].halted) = (false, false);
        self.pairs[slot].faulted = false;
        self.pairs[slot].parts.rings.reset();
    }

    pub(super) fn remove(&mut self, qpn: u32) {
        let Some(&slot) = self.slots.get(&qpn) else { return };
        if self.pairs[slot].parts.rings.is_busy() {
            self.halt(slot);
        }
        self.reset(qpn);
        self.slots.remove(&qpn);
        self.pairs.remove(slot);
    }

    /// Has a queue pair say its last word, unless it has.
    fn halt(&mut self, slot: usize) {
        if std::mem::replace(&mut self.pairs[slot].halted, true) {
            return;
        }
        let Parts { send_cqn, recv_cqn, .. } = self.pairs[slot].parts;
        self.complete(slot, send_cqn, false, |rings, cq| rings.halt(cq, Queue::Send));
        if recv_cqn != send_cqn {
            self.complete(slot, recv_cqn, false, |rings, cq| rings.halt(cq, Queue::Receive));
        }
    }

    /// Lets a queue pair's written data land, in order, as PCIe does before it serves a read.
    fn place(&mut self, slot: usize) {
        let Pair { unplaced, ordered, parts, .. } = &mut self.pairs[slot];
        *ordered = false;
        for (target, bytes) in unplaced.drain(..) {
            // It was checked on arrival, and no key goes while data wait for it.
            let _ = self.keys.write(parts.holder(), target, &bytes);
        }
    }

    fn place_all(&mut self) {
        while let Some(slot) = self.unplaced.pop_first() {
            self.place(slot);
        }
        self.placement_due = None;
    }

    fn holder(&self, slot: usize) -> Holder {
        self.pairs[slot].parts.holder()
    }

    /// Writes a completion. Losing one is fatal to its queue pair.
    fn complete(
        &mut self,
        slot: usize,
        cqn: u32,
        succeeded: bool,
        write: impl FnOnce(&mut R, &mut R::Cq) -> Result<(), Overrun>,
    ) {
        let pair = &mut self.pairs[slot];
        let written = self.cqs.get_mut(&cqn).map(|cq| write(&mut pair.parts.rings, cq));
        if written != Some(Ok(())) && !std::mem::replace(&mut pair.overran, true) {
            pair.parts.events.raise(AsyncEvent::QpFatal);
            self.notices.push_back(Notice::Fail(pair.qpn));
        }
        if !succeeded || pair.overran {
            self.failed.insert(slot);
        }
    }
}

impl<R: Rings> Host for Chip<R> {
    type Qp = usize;

    fn fetch_send(&mut self, slot: usize, start: Start, wqe: &mut SendWqe) -> bool {
        let fetched = self.pairs[slot].parts.rings.fetch_send(start, wqe);
        if !self.atomics && matches!(wqe.operation, Operation::Atomic(..)) {
            crate::log!(
                ERROR,
                "QP {:#x} posts an atomic, and the chip has none",
                self.pairs[slot].qpn
            );
            wqe.operation = Operation::Invalid(Status::LocalQpOperation);
        }
        fetched
    }

    fn execute(&mut self, slot: usize, wqe: &SendWqe) -> Result<(), Status> {
        self.place_all();
        let (keys, by) = (self.keys.guest.as_mut(), self.pairs[slot].parts.holder());
        self.pairs[slot].parts.rings.execute(wqe, keys.ok_or(Status::LocalQpOperation)?, by)
    }

    fn locate(&mut self, slot: usize, psn: Psn, recorded: Start) -> Option<Start> {
        self.pairs[slot].parts.rings.locate(psn, recorded)
    }

    fn complete_send(&mut self, slot: usize, completion: SendCompletion) {
        let (cqn, succeeded) =
            (self.pairs[slot].parts.send_cqn, completion.status == Status::Success);
        self.complete(slot, cqn, succeeded, |rings, cq| rings.complete_send(cq, completion));
        self.progressed.insert(slot);
        self.pairs[slot].faulted |= !succeeded && completion.status != Status::Flushed;
        if let Some(event) = R::event_for(completion.status) {
            self.pairs[slot].parts.events.raise(event);
        }
    }

    fn take_recv(&mut self, slot: usize, wqe: &mut RecvWqe) -> bool {
        match &mut self.pairs[slot].parts {
            Parts { shared: Some(shared), .. } => shared.take(wqe),
            Parts { rings, .. } => rings.take_recv(wqe),
        }
    }

    fn complete_recv(&mut self, slot: usize, mut completion: RecvCompletion) {
        self.place(slot);
        if let Ok(Received { origin: Some(origin), .. }) = &mut completion.outcome
            && self.udp_port.is_some()
        {
            origin.mac_header.source = mac_address(origin.slid);
        }
        let (cqn, succeeded) = (self.pairs[slot].parts.recv_cqn, completion.outcome.is_ok());
        self.complete(slot, cqn, succeeded, |rings, cq| rings.complete_recv(cq, completion));
        self.pairs[slot].faulted |= completion.outcome.is_err_and(|it| it != Status::Flushed);
    }

    fn check(&mut self, slot: usize, target: DmaTarget, len: u32) -> Result<(), Denied> {
        self.keys.check(self.holder(slot), target, len)
    }

    fn read(&mut self, slot: usize, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        self.place(slot);
        self.keys.read(self.holder(slot), target, to)
    }

    fn write(&mut self, slot: usize, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        let late = self.late_placement && target.access == Access::RemoteWrite;
        if !late || self.pairs[slot].unplaced.len() == MOST_UNPLACED {
            self.place(slot);
        }
        // With relaxed ordering a write may pass, on PCIe, any that are still on their way. Under
        // adaptive routing it may have passed them in the fabric, unless its sender forbade that.
        let may_pass =
            self.keys.is_relaxed(target.key) || self.adaptive_routing && !self.pairs[slot].ordered;
        if !late || may_pass && self.random.bool() {
            return self.keys.write(self.holder(slot), target, from);
        }
        self.keys.check(self.holder(slot), target, from.len() as u32)?;
        self.pairs[slot].unplaced.push((target, from.to_vec()));
        self.unplaced.insert(slot);
        Ok(())
    }

    fn write_received(
        &mut self,
        slot: usize,
        target: DmaTarget,
        from: &[u8],
    ) -> Result<(), Denied> {
        let Some(shared) = &self.pairs[slot].parts.shared else {
            return self.write(slot, target, from);
        };
        let holder = Holder { pdn: shared.domain(), ..self.holder(slot) };
        self.place(slot);
        self.keys.write(holder, target, from)
    }

    fn route_header(&mut self, slid: u16, len: u16, mut ip_header: Grh) -> Option<Grh> {
        let [source, destination] = ip_header.addresses()?;
        if let Some(has_grh) = self.infiniband_grh {
            let gids = |port| [guid(source, slid), guid(destination, port)].map(infiniband_gid);
            let [from, to] = self.udp_port.map_or([source, destination], gids);
            return has_grh.then(|| Grh::infiniband(from, to, len));
        }
        if source.to_ipv4_mapped().is_some() {
            self.random.fill(&mut ip_header.0[..Grh::IPV4_START]);
        }
        Some(ip_header)
    }

    fn keep_order(&mut self, slot: usize) {
        self.pairs[slot].ordered = !self.pairs[slot].unplaced.is_empty();
    }

    fn atomic(&mut self, slot: usize, target: DmaTarget, atomic: Atomic) -> Result<u64, Denied> {
        self.place(slot);
        self.keys.atomic(self.holder(slot), target, atomic, R::COHERENT_ATOMICS)
    }

    fn can_invalidate(&self) -> bool {
        self.keys.guest.is_some()
    }

    fn invalidate(&mut self, slot: usize, key: u32) -> Result<(), Denied> {
        let holder = self.holder(slot);
        self.settled_keys().guest.as_mut().ok_or(Denied)?.invalidate_for_peer(holder, key)
    }

    fn event(&mut self, slot: usize, what: Event) {
        if what != Event::Established {
            self.failed.insert(slot);
        }
        let pair = &mut self.pairs[slot];
        pair.faulted |= matches!(what, Event::InvalidRequest | Event::AccessViolation);
        pair.parts.events.raise(match what {
            Event::LastWqeReached if pair.faulted && !R::REPORTS_LAST_WQE_AFTER_FAULT => return,
            Event::Established if !R::REPORTS_FIRST_PACKET => return,
            Event::Established => AsyncEvent::Established,
            Event::InvalidRequest => AsyncEvent::QpInvalidRequest,
            Event::AccessViolation => AsyncEvent::QpAccessError,
            Event::LastWqeReached => AsyncEvent::LastWqeReached,
        });
    }

    fn poll_notice(&mut self) -> Option<Notice> {
        self.notices.pop_front()
    }

    fn end_step(&mut self, now: Instant) -> Option<Instant> {
        if !self.unplaced.is_empty()
            && *self.placement_due.get_or_insert(now + PLACEMENT_DELAY) <= now
        {
            self.place_all();
        }
        let running = |&slot: &usize| !self.pairs[slot].halted;
        for slot in self.failed.iter().copied().filter(running).collect::<Vec<_>>() {
            self.halt(slot);
        }
        while let Some(slot) = self.progressed.pop_first() {
            self.complete(slot, self.pairs[slot].parts.send_cqn, true, R::publish);
        }
        // A step takes only so many notices, so more must wait until the last have all been taken.
        if self.notices.is_empty() {
            let failed = self.failed.iter().map(|&slot| &self.pairs[slot]);
            let unflushed = failed.filter(|pair| pair.parts.rings.has_recv());
            self.notices.extend(unflushed.map(|pair| Notice::Doorbell(pair.qpn)));
        }

        let placement = self.placement_due.filter(|_| !self.unplaced.is_empty());
        placement.or((!self.failed.is_empty()).then(|| now + FLUSH_INTERVAL))
    }
}
