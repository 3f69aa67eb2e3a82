//! The part of the silicon that is the same for every vendor: queue pairs on the transport,
//! memory keys, and the commands by which a kernel driver manages them.

mod address;
mod alarm;
mod chip;
mod events;
mod faults;
mod memory;
mod rings;

use std::net::Ipv6Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bellpull_hw_specs::uverbs::{QueryQpResp, access, event, qp_state};
use bellpull_roce::cm::Cm;
use bellpull_roce::{
    DatagramSettings, Device, LocalGid, Options, Path, Psn, QpState, Receiving, Rights, RnrTimer,
    Sending,
};
use nix::errno::Errno::{EADDRNOTAVAIL, EINVAL, ENOMEM};

pub(crate) use self::address::{guid, infiniband_gid, mac_address, port_of_mac, spelling};
pub(crate) use self::alarm::{Alarm, Armed};
use self::chip::{Chip, Pair};
pub(crate) use self::events::EventSink;
pub(crate) use self::faults::Sabotage;
pub(crate) use self::memory::Memory;
pub(crate) use self::rings::{Overrun, Queue, Rings, SharedQueue};
use crate::ModelOptions;
use crate::user::{Result, refuse};

/// Whether a doorbell is in order, or else why not.
type Verdict = std::result::Result<(), &'static str>;

/// What a queue pair is made of.
#[derive(Debug)]
pub(crate) struct Parts<R> {
    pub(crate) rings: R,
    /// Where its receives come from, if not from its rings.
    pub(crate) shared: Option<Arc<dyn SharedQueue>>,
    pub(crate) pdn: u32,
    pub(crate) send_cqn: u32,
    pub(crate) recv_cqn: u32,
    pub(crate) events: Arc<dyn EventSink>,
}

/// A running chip. Each command holds its lock, so what one removes is never touched again.
#[derive(Debug)]
pub(crate) struct Nic<R: Rings> {
    device: Device<Chip<R>>,
    domains: AtomicU32,
    queues: AtomicU32,
    /// Whether a LID on Ethernet means nothing, as to a NIC.
    ignores_lids: bool,
}

impl<R: Rings> Nic<R> {
    pub(crate) fn start(link: &Options, options: &ModelOptions) -> std::io::Result<Self> {
        let device = Device::open(Chip::new(options), link)?;
        device.lock().host_mut().udp_port = device.local_addr().port();
        let (domains, queues) = (AtomicU32::new(0x10), AtomicU32::new(0x400));
        let ignores_lids = options.emulated && device.lid() == 0;
        Ok(Self { device, domains, queues, ignores_lids })
    }

    pub(crate) fn udp_port(&self) -> u16 {
        self.device.local_addr().port()
    }

    /// The UDP port, or 0 for the well-known one.
    pub(crate) fn lid(&self) -> u16 {
        self.device.lid()
    }

    /// The UDP port on which the peer with this GID and LID listens, or 0 for the well-known one.
    pub(crate) fn peer_udp_port(&self, gid: Ipv6Addr, lid: u16) -> u16 {
        address::spelt(gid).unwrap_or(if self.ignores_lids { 0 } else { lid })
    }

    pub(crate) fn gids(&self) -> &[LocalGid] {
        self.device.gids()
    }

    /// Whether this is a forked child, which has the chip's state but not its thread.
    pub(crate) fn is_inherited(&self) -> bool {
        self.device.is_inherited()
    }

    /// Runs a chip that has no thread for one step, and returns whether any packet moved.
    pub(crate) fn step(&self) -> bool {
        self.device.poll()
    }

    /// Calls the connection manager, under the chip's lock.
    pub(crate) fn with_cm<T>(&self, call: impl FnOnce(&mut Cm<'_>) -> T) -> T {
        call(&mut self.device.lock().cm())
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.device.lock().host().atomics
    }

    pub(crate) fn new_pdn(&self) -> u32 {
        self.domains.fetch_add(1, Relaxed)
    }

    pub(crate) fn new_cqn(&self) -> u32 {
        let nic = self.device.lock();
        loop {
            let cqn = self.queues.fetch_add(1, Relaxed) % (1 << R::CQN_BITS);
            if !nic.host().cqs.contains_key(&cqn) {
                return cqn;
            }
        }
    }

    pub(crate) fn register(&self, pdn: u32, memory: Memory, iova: u64, access: u32) -> Result<u32> {
        self.device.lock().host_mut().register(pdn, memory, iova, access)
    }

    pub(crate) fn deregister(&self, key: u32) {
        self.device.lock().host_mut().deregister(key);
    }

    pub(crate) fn create_cq(&self, cqn: u32, cq: R::Cq) {
        self.device.lock().host_mut().cqs.insert(cqn, cq);
    }

    pub(crate) fn query_cq<T>(&self, cqn: u32, look: impl FnOnce(&R::Cq) -> T) -> Option<T> {
        self.device.lock().host().cqs.get(&cqn).map(look)
    }

    pub(crate) fn change_cq<T>(
        &self,
        cqn: u32,
        change: impl FnOnce(&mut R::Cq) -> Result<T>,
    ) -> Result<T> {
        change(
            self.device
                .lock()
                .host_mut()
                .cqs
                .get_mut(&cqn)
                .ok_or_else(|| refuse(EINVAL, "the CQ is gone"))?,
        )
    }

    pub(crate) fn destroy_cq(&self, cqn: u32) {
        self.device.lock().host_mut().cqs.remove(&cqn);
    }

    /// Makes ready to send datagrams on an address handle's path, until it is released.
    pub(crate) fn hold_path(&self, path: &Path) -> Result<()> {
        self.device.lock().hold_path(path).map_err(|error| refuse(EADDRNOTAVAIL, error))
    }

    pub(crate) fn release_path(&self, path: &Path) {
        self.device.lock().release_path(path);
    }

    pub(crate) fn create_qp(&self, mut parts: Parts<R>) -> Result<u32> {
        let mut nic = self.device.lock();
        let slot = nic.host().pairs.vacant_key();
        let mut depths = parts.rings.depths();
        if let Some(shared) = &parts.shared {
            depths.recv_depth = None;
            parts.rings.share(shared.number());
        }
        let qpn =
            nic.create_qp(slot, depths, R::QPN_BITS).map_err(|error| refuse(ENOMEM, error))?;
        parts.rings.assign(qpn);
        let chip = nic.host_mut();
        chip.pairs.insert(Pair::new(qpn, parts));
        chip.slots.insert(qpn, slot);
        Ok(qpn)
    }

    pub(crate) fn destroy_qp(&self, qpn: u32) {
        let mut nic = self.device.lock();
        if nic.destroy_qp(qpn).is_ok() {
            nic.host_mut().remove(qpn);
        }
    }

    /// Shows a queue pair's rings, and whether it is in the error state.
    pub(crate) fn query_qp(&self, qpn: u32, look: impl FnOnce(&R, bool)) {
        let nic = self.device.lock();
        if let (Some(&slot), Ok(status)) = (nic.host().slots.get(&qpn), nic.status(qpn)) {
            look(&nic.host().pairs[slot].parts.rings, status.state == QpState::Error);
        }
    }

    /// Gives a queue pair the state and attributes that the kernel has approved. `path` is called
    /// only for the move to RTR, and not for a UD queue pair, which has `datagrams` instead.
    pub(crate) fn modify_qp(
        &self,
        qpn: u32,
        next: &QueryQpResp,
        datagrams: Option<DatagramSettings>,
        path: impl FnOnce() -> Result<Path>,
    ) -> Result<()> {
        let mut nic = self.device.lock();
        let state = nic.status(qpn).map_err(|error| refuse(EINVAL, error))?.state;
        let grants = |right| next.qp_access_flags & right != 0;
        let answers = next.max_dest_rd_atomic > 0;
        let receiving = Receiving {
            psn: Psn::new(next.rq_psn),
            read_depth: next.max_dest_rd_atomic,
            rnr_timer: RnrTimer::new(next.min_rnr_timer),
            rights: Rights {
                write: grants(access::REMOTE_WRITE),
                read: answers && grants(access::REMOTE_READ),
                atomic: answers && nic.host().atomics && grants(access::REMOTE_ATOMIC),
            },
        };
        let sending = Sending {
            psn: Psn::new(next.sq_psn),
            read_depth: next.max_rd_atomic,
            timeout: next.timeout,
            retries: next.retry_cnt,
            rnr_retries: next.rnr_retry,
        };
        if let (Some(settings), qp_state::RTR | qp_state::RTS) = (datagrams, next.qp_state) {
            let starts = (state, next.qp_state) == (QpState::Receiving, qp_state::RTS);
            return (nic.open_datagrams(qpn, settings))
                .and_then(|()| if starts { nic.start(qpn, sending) } else { Ok(()) })
                .map_err(|error| refuse(EINVAL, error));
        }
        let done = match (state, next.qp_state) {
            (_, qp_state::RESET) => nic.reset(qpn).map(|()| nic.host_mut().reset(qpn)),
            (_, qp_state::ERR) => nic.fail(qpn).map(|()| nic.host_mut().failed(qpn)),
            (QpState::Idle, qp_state::INIT) => Ok(()),
            (QpState::Idle, qp_state::RTR) => {
                let mut path = path()?;
                // Where LIDs are ignored, the connection manager may still know the peer's port.
                if path.dlid == 0 {
                    path.dlid = nic.cm().peer_udp_port(path.destination, path.dest_qp).unwrap_or(0);
                }
                return nic.connect(qpn, path, receiving).map_err(|error| {
                    crate::log!(ERROR, "QP {qpn:#x} cannot be connected: {error}");
                    EADDRNOTAVAIL
                });
            }
            (QpState::Receiving | QpState::Sending, qp_state::RTS) => nic
                .set_rights(qpn, receiving.rights)
                .and_then(|()| nic.set_rnr_timer(qpn, receiving.rnr_timer))
                .and_then(
                    |()| if state == QpState::Sending { Ok(()) } else { nic.start(qpn, sending) },
                ),
            // The queue pair has failed since the kernel last looked.
            _ => return Err(refuse(EINVAL, "the queue pair has failed; reset it first")),
        };
        done.map_err(|error| refuse(EINVAL, error))
    }

    /// Passes a doorbell to a completion queue.
    pub(crate) fn ring_cq(&self, cqn: u32, ring: impl FnOnce(&mut R::Cq)) {
        match self.device.lock().host_mut().cqs.get_mut(&cqn) {
            Some(cq) => ring(cq),
            None => crate::log!(ERROR, "a doorbell names CQ {cqn:#x}, which does not exist"),
        }
    }

    /// Passes a doorbell to a send queue. If `ring` finds fault with it, the queue pair fails.
    pub(crate) fn ring_sq(&self, qpn: u32, ring: impl FnOnce(&mut R) -> Verdict) {
        self.ring(qpn, Queue::Send, ring);
    }

    /// Likewise to a receive queue.
    pub(crate) fn ring_rq(&self, qpn: u32, ring: impl FnOnce(&mut R) -> Verdict) {
        self.ring(qpn, Queue::Receive, ring);
    }

    fn ring(&self, qpn: u32, queue: Queue, ring: impl FnOnce(&mut R) -> Verdict) {
        let mut nic = self.device.lock();
        let (Some(&slot), Ok(status)) = (nic.host().slots.get(&qpn), nic.status(qpn)) else {
            return crate::log!(ERROR, "a doorbell names QP {qpn:#x}, which does not exist");
        };
        let Parts { rings, events, .. } = &mut nic.host_mut().pairs[slot].parts;
        let early =
            queue == Queue::Send && matches!(status.state, QpState::Idle | QpState::Receiving);
        let flaw = ring(rings).err().or(early.then_some("the queue pair is not ready to send"));
        if let Some(flaw) = flaw {
            crate::log!(ERROR, "a doorbell of QP {qpn:#x} is refused: {flaw}");
            if status.state != QpState::Error {
                events.raise(event::QP_FATAL);
            }
            let _ = nic.fail(qpn);
            nic.host_mut().failed(qpn);
        }
        nic.doorbell(qpn);
    }
}
