//! Opening the device, and its control path.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bellpull_base::{ErrorExt, error};
use bellpull_hw_specs::roce::{DEFAULT_PKEY, MAX_MESSAGE};
use bellpull_roce::{self as roce, Psn, Receiving, Rights, RnrTimer, Sending};

use super::Cq;
use super::doorbell::Doorbells;
use super::events::Events;
use super::host::Host;
use crate::dispatch::AnyCompletionRing;
use crate::internal::DeviceOptionsExt;
use crate::provider::cm::CmId;
use crate::provider::{
    AddressVector, Control, DatagramSettings, Destination, Handle, Memory, MrKeys, Opened, Path,
    Provider,
};
use crate::verbs::{
    Access, Atomicity, Capabilities, CqId, Device, DeviceEvent, DeviceKind, DeviceOptions,
    GidEntry, GidKind, LinkLayer, Mtu, Port, PortState, Progress, QpId,
};
use crate::{Error, Result};

pub(crate) const NAME: &str = "soft";
pub(super) const MAX_QUEUE_PAIRS: u32 = 1 << 14;

#[derive(Debug)]
pub(super) struct Context {
    pub device: roce::Device<Host>,
    pub doorbells: Arc<Doorbells>,
    events: Arc<Events>,
}

pub(crate) fn open(options: &DeviceOptions) -> Result<Device> {
    let mut settings = roce::Options::default();
    settings.address = options.address;
    settings.capture = options.claim_capture()?;
    settings.faults.loss = options.loss.unwrap_or(0.0);
    settings.faults.seed = options.seed.unwrap_or(0);
    settings.progress = match options.progress {
        Progress::Automatic => roce::Progress::Shared,
        Progress::Manual => roce::Progress::Manual,
    };
    let (doorbells, events) = (Arc::new(Doorbells::new(MAX_QUEUE_PAIRS)), Arc::new(Events::new()?));
    let device = roce::Device::open(Host::new(doorbells.clone(), events.clone()), &settings)
        .map_err(|cause| Error::os("start", cause))?;
    let context = Arc::new(Context { device, doorbells, events });

    let capabilities = Capabilities {
        ports: 1,
        firmware: String::new(),
        atomics: Atomicity::Global,
        udp_source_port: true,
        places_before_ack: true,
        strong_order: false,
        max_queue_pairs: MAX_QUEUE_PAIRS,
        max_queue_depth: 1 << 15,
        max_srq_depth: 1 << 15,
        max_cq_depth: 1 << 20,
        max_segments: roce::MAX_SGE as u32,
        max_inline: roce::MAX_INLINE as u32,
        max_read_depth: 128,
    };
    let opened = Opened { provider: Box::new(context.clone()), control: context, capabilities };
    Device::new(NAME, DeviceKind::Embedded, opened, options)
}

impl Context {
    pub fn check_process(&self) -> Result<()> {
        if self.device.is_inherited() {
            return Err(error!(InvalidInput, "the device was opened before a fork; open it again"));
        }
        Ok(())
    }

    pub fn lock(&self) -> Result<roce::Control<'_, Host>> {
        self.check_process().map(|()| self.device.lock())
    }

    /// In a forked child nothing drives the device, so its objects are as good as gone.
    fn destroy(&self, destroy: impl FnOnce(&mut roce::Nic<Host>) -> Result<()>) -> Result<()> {
        if self.device.is_inherited() { Ok(()) } else { destroy(&mut self.device.lock()) }
    }

    fn transport_path(&self, to: &AddressVector, dest_qp: u32, mtu: Mtu) -> Result<roce::Path> {
        let route = to.route.ok_or_else(|| error!(InvalidInput, "RoCE needs a global route"))?;
        let local = self.device.gids().get(usize::from(route.local_index));
        Ok(roce::Path {
            source: route.local.octets().into(),
            destination: route.remote.octets().into(),
            ifindex: local.map_or(0, |local| local.ifindex),
            dlid: to.remote_lid,
            source_port: route.udp_source_port(),
            traffic_class: route.traffic_class,
            dest_qp,
            pkey: DEFAULT_PKEY,
            mtu: roce::Mtu::from_code(mtu.code()).unwrap_or(roce::Mtu::MIN),
            mac_header: roce::MacHeader::default(),
        })
    }

    fn discard_events(&self, qp: QpId) {
        self.events.discard(|event| match *event {
            DeviceEvent::QueuePairFailed(id, _) | DeviceEvent::LastWqeReached(id) => id == qp,
            _ => false,
        });
    }
}

impl Provider for Arc<Context> {
    fn create_cq(&self, id: CqId, depth: u32) -> Result<(Handle, AnyCompletionRing)> {
        Cq::create(self, id, depth).map(|cq| (cq.handle, AnyCompletionRing::Soft(cq)))
    }

    fn create_ah(
        &self,
        _pd: Handle,
        _: LinkLayer,
        to: &AddressVector,
    ) -> Result<(Option<Handle>, Destination)> {
        let (path, mut nic) = (self.transport_path(to, 0, Mtu::MAX)?.for_datagrams(), self.lock()?);
        nic.hold_path(&path).map_err(|cause| Error::os("create an address handle", cause))?;
        let ah_number = nic.host_mut().ahs.insert(path) as Handle;
        Ok((Some(ah_number), Destination { ah_number, ..Destination::default() }))
    }
}

impl Control for Context {
    fn port(&self, number: u8) -> Result<Port> {
        let widest = self.device.gids().iter().map(|local| local.mtu).max();
        Ok(Port {
            number,
            state: PortState::Active,
            link_layer: LinkLayer::Ethernet,
            mtu: widest.and_then(|mtu| Mtu::from_code(mtu.code())).unwrap_or(Mtu::MIN),
            max_message: MAX_MESSAGE,
            lid: self.device.lid(),
            needs_global_route: false,
        })
    }

    fn gids(&self, _port: u8) -> Result<Vec<GidEntry>> {
        let entries = self.device.gids().iter().zip(0..=u16::MAX).map(|(local, index)| GidEntry {
            index,
            gid: IpAddr::V6(local.gid).into(),
            kind: GidKind::RoceV2,
            interface: Some(local.ifindex).filter(|&ifindex| ifindex != 0),
        });
        Ok(entries.collect())
    }

    fn partition_keys(&self, _port: u8, _is_last: &dyn Fn(u16) -> bool) -> Result<Vec<u16>> {
        Ok(vec![DEFAULT_PKEY])
    }

    fn alloc_pd(&self) -> Result<Handle> {
        Ok(self.lock()?.host_mut().domains.insert(()) as Handle)
    }

    fn dealloc_pd(&self, pd: Handle) -> Result<()> {
        self.destroy(|nic| nic.host_mut().domains.try_remove(pd as usize).ok_or_else(gone))
    }

    unsafe fn register(
        &self,
        pd: Handle,
        memory: Memory<'_>,
        iova: u64,
        access: Access,
    ) -> Result<MrKeys> {
        let Memory::Host { address, len } = memory else {
            return Err(error!(Unsupported, "soft cannot reach a dma-buf; that takes a NIC"));
        };
        let registration = roce::Mr {
            domain: pd,
            base: address,
            iova,
            len: len as u64,
            local_write: true,
            remote: rights(access),
        };
        let mut nic = self.lock()?;
        // SAFETY: the caller keeps the memory mapped until it is deregistered. The verbs layer
        // lends no reference to a region, nor to a buffer while a request holds it.
        let key = unsafe { nic.host_mut().mrs.insert(registration) }
            .map_err(|cause| Error::os("choose a key", cause))?;
        Ok(MrKeys { handle: key, lkey: key, rkey: key })
    }

    fn deregister(&self, key: Handle) -> Result<()> {
        self.destroy(|nic| nic.host_mut().mrs.remove(key).map(drop).ok_or_else(gone))
    }

    fn init_qp(&self, qp: Handle, _port: u8, _partition_index: u16, access: Access) -> Result<()> {
        self.lock()?.host_mut().qps.get_mut(qp as usize).ok_or_else(gone)?.rights = rights(access);
        Ok(())
    }

    fn connect_qp(&self, qp: Handle, path: &Path) -> Result<()> {
        let mut nic = self.lock()?;
        let qp = nic.host().qps.get(qp as usize).ok_or_else(gone)?;
        let number = qp.number;
        let receiving = Receiving {
            psn: Psn::new(path.receive_psn),
            read_depth: path.reads_in,
            rnr_timer: RnrTimer::new(path.rnr_timer),
            rights: qp.rights,
        };
        let sending = Sending {
            psn: Psn::new(path.send_psn),
            read_depth: path.reads_out,
            timeout: path.timeout,
            retries: path.retries,
            rnr_retries: path.rnr_retries,
        };
        nic.connect(
            number,
            self.transport_path(&path.vector, path.remote_number, path.mtu)?,
            receiving,
        )
        .and_then(|()| Ok(nic.start(number, sending)?))
        .map_err(|cause| Error::os("connect", cause))
    }

    fn start_datagram_qp(&self, qp: Handle, settings: &DatagramSettings) -> Result<()> {
        let mut nic = self.lock()?;
        let number = nic.host().qps.get(qp as usize).ok_or_else(gone)?.number;
        let (qkey, psn) = (settings.qkey, Psn::new(settings.psn));
        let receiving = roce::DatagramSettings { qkey, pkey: DEFAULT_PKEY, mtu: roce::Mtu::MAX };
        nic.open_datagrams(number, receiving)
            .and_then(|()| nic.start(number, Sending { psn, ..Sending::default() }))
            .map_err(|cause| Error::os("start a queue pair", cause))
    }

    fn fail_qp(&self, qp: Handle) -> Result<()> {
        let mut nic = self.lock()?;
        let qp = nic.host().qps.get(qp as usize).ok_or_else(gone)?;
        qp.rings.receive.start_flushing();
        let number = qp.number;
        nic.fail(number).map_err(|_| gone())
    }

    fn reset_qp(&self, qp: Handle) -> Result<()> {
        let mut nic = self.lock()?;
        let qp = nic.host_mut().qps.get_mut(qp as usize).ok_or_else(gone)?;
        let number = qp.number;
        qp.receive_tail = 0;
        qp.rings.reset();
        self.discard_events(qp.id);
        nic.reset(number).map_err(|_| gone())
    }

    fn destroy_ah(&self, ah: Handle) -> Result<()> {
        self.destroy(|nic| {
            let path = nic.host_mut().ahs.try_remove(ah as usize).ok_or_else(gone)?;
            nic.release_path(&path);
            Ok(())
        })
    }

    fn retransmissions(&self, qp: Handle) -> Option<u64> {
        let nic = self.lock().ok()?;
        nic.status(nic.host().qps.get(qp as usize)?.number).ok().map(|status| status.retransmitted)
    }

    fn destroy_qp(&self, qp: Handle) -> Result<()> {
        self.destroy(|nic| {
            let qp = nic.host_mut().qps.try_remove(qp as usize).ok_or_else(gone)?;
            self.discard_events(qp.id);
            nic.destroy_qp(qp.number).map_err(|_| gone())
        })
    }

    fn destroy_cq(&self, cq: Handle) -> Result<()> {
        self.destroy(|nic| {
            let id = nic.host_mut().cqs.try_remove(cq as usize).ok_or_else(gone)?;
            self.events.discard(|event| *event == DeviceEvent::CompletionQueueFailed(id));
            Ok(())
        })
    }

    fn arm_srq(&self, srq: Handle, limit: u32) -> Result<()> {
        self.lock()?.host_mut().srqs.get_mut(srq as usize).ok_or_else(gone)?.limit = limit;
        Ok(())
    }

    fn destroy_srq(&self, srq: Handle) -> Result<()> {
        self.destroy(|nic| {
            let id = nic.host_mut().srqs.try_remove(srq as usize).ok_or_else(gone)?.id;
            self.events.discard(|event| *event == DeviceEvent::SrqLimitReached(id));
            Ok(())
        })
    }

    fn create_cm_id(self: Arc<Self>) -> Result<Box<dyn CmId>> {
        Ok(Box::new(super::cm::Id::create(self)?))
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.events.notifier.as_fd()
    }

    fn next_event(&self) -> Result<Option<DeviceEvent>> {
        self.check_process().map(|()| self.events.pop())
    }

    fn progress(&self) {
        self.device.poll();
    }
}

fn rights(access: Access) -> Rights {
    let [read, write, atomic] =
        [Access::READ, Access::WRITE, Access::ATOMIC].map(|right| access.contains(right));
    Rights { read, write, atomic }
}

#[cold]
fn gone() -> Error {
    error!(NotFound, "the device has no such object")
}
