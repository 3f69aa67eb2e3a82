//! The part of the silicon that is the same for every vendor: queue pairs on the transport,
//! memory keys, and the commands by which a front end manages them.
//!
//! There are two front ends. The model of a kernel driver has a chip on [`sockets`], which reaches
//! the memory of processes. The firmware of a PCI device has a [`wired`] one, which reaches a
//! [`guest`]'s.

mod address;
mod alarm;
mod carrier;
mod chip;
mod dma;
mod events;
mod faults;
mod guest;
mod keys;
mod memory;
mod qp;
mod refusal;
mod rings;
mod sockets;
mod wired;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellpull_roce::{Device, Notice, QpState};

pub(crate) use self::address::{guid, infiniband_gid, mac_address, port_of_mac, spelling};
pub(crate) use self::alarm::{Alarm, Armed};
pub(crate) use self::carrier::{Carrier, Locked};
use self::chip::Chip;
pub(crate) use self::dma::Dma;
pub(crate) use self::events::{AsyncEvent, EventSink};
pub(crate) use self::faults::Sabotage;
pub(crate) use self::guest::{
    DmaFault, GuestKeys, GuestMemory, Key, PageList, Translation, Window,
};
pub(crate) use self::keys::{Holder, Permissions};
pub(crate) use self::memory::Memory;
pub(crate) use self::qp::{Parts, QpAttributes, State, footprint};
pub(crate) use self::refusal::{Cause, Refused};
pub(crate) use self::rings::{Overrun, Queue, Rings, SharedQueue, SrqAttributes};
pub(crate) use self::wired::Wired;
#[cfg(test)]
pub(crate) use self::wired::tests::Lists;

/// Whether a doorbell is in order, or else why not.
type Verdict = Result<(), &'static str>;

/// Why a doorbell is ignored. Its sender may be any process, so the queue that it names is not harmed.
pub(crate) const WRONG_PAGE: &str = "it came through another doorbell page than the queue's";

/// A running chip. Each command holds its lock, so what one removes is never touched again.
#[derive(Debug)]
pub(crate) struct Nic<R: Rings, C = Device<Chip<R>>> {
    carrier: C,
    domains: AtomicU32,
    queues: AtomicU32,
    /// Whether a LID on Ethernet means nothing, as to a NIC.
    ignores_lids: bool,
    rings: std::marker::PhantomData<fn() -> R>,
}

impl<R: Rings, C: Carrier<R>> Nic<R, C> {
    fn new(carrier: C, ignores_lids: bool) -> Self {
        let (domains, queues) = (AtomicU32::new(0x10), AtomicU32::new(0x400));
        Self { carrier, domains, queues, ignores_lids, rings: std::marker::PhantomData }
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.carrier.enter().host().atomics
    }

    pub(crate) fn new_pdn(&self) -> u32 {
        self.domains.fetch_add(1, Relaxed)
    }

    pub(crate) fn new_cqn(&self) -> u32 {
        let nic = self.carrier.enter();
        loop {
            let cqn = self.queues.fetch_add(1, Relaxed) % (1 << R::CQN_BITS);
            if !nic.host().cqs.contains_key(&cqn) {
                return cqn;
            }
        }
    }

    pub(crate) fn create_cq(&self, cqn: u32, cq: R::Cq) {
        self.carrier.enter().host_mut().cqs.insert(cqn, cq);
    }

    pub(crate) fn query_cq<T>(&self, cqn: u32, look: impl FnOnce(&R::Cq) -> T) -> Option<T> {
        self.carrier.enter().host().cqs.get(&cqn).map(look)
    }

    pub(crate) fn change_cq<T, E: From<Refused>>(
        &self,
        cqn: u32,
        change: impl FnOnce(&mut R::Cq) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut nic = self.carrier.enter();
        let gone = || Cause::NoSuchObject.because("the CQ is gone");
        change(nic.host_mut().cqs.get_mut(&cqn).ok_or_else(gone)?)
    }

    pub(crate) fn destroy_cq(&self, cqn: u32) {
        self.carrier.enter().host_mut().cqs.remove(&cqn);
    }

    /// Passes a doorbell to a completion queue.
    pub(crate) fn ring_cq(&self, cqn: u32, ring: impl FnOnce(&mut R::Cq)) {
        match self.carrier.enter().host_mut().cqs.get_mut(&cqn) {
            Some(cq) => ring(cq),
            None => crate::log!(ERROR, "a doorbell names CQ {cqn:#x}, which does not exist"),
        }
    }

    /// Passes a doorbell to a send queue, if its sender `owns` the queue pair's doorbell page. If
    /// `ring` finds fault with it, the queue pair fails.
    pub(crate) fn ring_sq(
        &self,
        qpn: u32,
        owns: impl FnOnce(u32) -> bool,
        ring: impl FnOnce(&mut R) -> Verdict,
    ) {
        self.ring(qpn, Queue::Send, owns, ring);
    }

    /// Likewise to a receive queue.
    pub(crate) fn ring_rq(
        &self,
        qpn: u32,
        owns: impl FnOnce(u32) -> bool,
        ring: impl FnOnce(&mut R) -> Verdict,
    ) {
        self.ring(qpn, Queue::Receive, owns, ring);
    }

    fn ring(
        &self,
        qpn: u32,
        queue: Queue,
        owns: impl FnOnce(u32) -> bool,
        ring: impl FnOnce(&mut R) -> Verdict,
    ) {
        let mut nic = self.carrier.enter();
        let (Some(&slot), Ok(status)) = (nic.host().slots.get(&qpn), nic.status(qpn)) else {
            return crate::log!(ERROR, "a doorbell names QP {qpn:#x}, which does not exist");
        };
        let Parts { rings, events, .. } = &mut nic.host_mut().pairs[slot].parts;
        if !owns(rings.doorbell_page()) {
            return crate::log!(ERROR, "a doorbell of QP {qpn:#x} is ignored: {WRONG_PAGE}");
        }
        let early =
            queue == Queue::Send && matches!(status.state, QpState::Idle | QpState::Receiving);
        let flaw = ring(rings).err().or(early.then_some("the queue pair is not ready to send"));
        if let Some(flaw) = flaw {
            crate::log!(ERROR, "a doorbell of QP {qpn:#x} is refused: {flaw}");
            if status.state != QpState::Error {
                events.raise(AsyncEvent::QpFatal);
            }
            let _ = nic.fail(qpn);
            nic.host_mut().failed(qpn);
        }
        nic.handle_notice(Notice::Doorbell(qpn));
    }
}
