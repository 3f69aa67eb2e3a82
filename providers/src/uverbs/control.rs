//! The commands that are the same for every kernel driver.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bellpull_base::{ErrorExt, clock, log};
use bellpull_hw_specs::uverbs::{
    self as abi, access, attr, cmd, event, method, object, qp_mask, qp_state, srq_mask,
};
use zerocopy::IntoBytes;

use super::shortage::Resources;
use super::{Call, Context};
use crate::provider::cm::CmId;
use crate::provider::{
    AddressVector, Control, DatagramSettings, GlobalRoute, Handle, Memory, MrKeys, Path,
};
use crate::verbs::{Access, CqId, DeviceEvent, Fault, GidEntry, Port, QpId, SrqId, Status};
use crate::{Error, ErrorKind, Result};

/// How long the kernel waits for ARP or neighbour discovery (`rdma_addr_find_l2_eth_by_grh`).
const MAC_LOOKUP: Duration = Duration::from_secs(1);

impl Control for Context {
    fn port(&self, port: u8) -> Result<Port> {
        self.query_port(port).map(|(port, _)| port)
    }

    fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        self.gid_table(port)
    }

    fn partition_keys(&self, port: u8, is_last: &dyn Fn(u16) -> bool) -> Result<Vec<u16>> {
        self.partition_table(port, is_last)
    }

    fn alloc_pd(&self) -> Result<Handle> {
        self.alloc_pd_with(&mut vec![0; self.vendor.pd_response_len])
    }

    fn dealloc_pd(&self, pd_handle: Handle) -> Result<()> {
        let request = abi::DeallocPd { pd_handle };
        self.destroy("free a protection domain", || self.command::<()>(cmd::DEALLOC_PD, &request))
    }

    unsafe fn register(
        &self,
        pd: Handle,
        memory: Memory<'_>,
        iova: u64,
        rights: Access,
    ) -> Result<MrKeys> {
        let access_flags = rights.bits() | access::LOCAL_WRITE;
        match memory {
            Memory::Host { address, len } => {
                let start = address.expose_provenance() as u64;
                let request = abi::RegMr {
                    response: 0,
                    start,
                    length: len as u64,
                    hca_va: iova,
                    pd_handle: pd,
                    access_flags,
                };
                let mut reply = abi::RegMrResp::default();
                let call = Call::command(cmd::REG_MR, request.as_bytes(), reply.as_mut_bytes());
                // SAFETY: the caller keeps the memory mapped until it is deregistered.
                unsafe { self.call(call) }.map_err(|cause| {
                    let action = format_args!("register {len} bytes");
                    self.creation_error(action, Resources::Mrs, len, cause)
                })?;
                Ok(MrKeys { handle: reply.mr_handle, lkey: reply.lkey, rkey: reply.rkey })
            }
            Memory::DmaBuf { fd, offset, len } => {
                let (mut lkey, mut rkey) = (0u32, 0u32);
                let call = Call::new(object::MR, method::REG_DMABUF_MR)
                    .object(attr::REG_DMABUF_MR_HANDLE, 0)
                    .object(attr::REG_DMABUF_MR_PD_HANDLE, pd)
                    .input_value(attr::REG_DMABUF_MR_OFFSET, offset.as_bytes())
                    .input_value(attr::REG_DMABUF_MR_LENGTH, len.as_bytes())
                    .input_value(attr::REG_DMABUF_MR_IOVA, iova.as_bytes())
                    .input_value(attr::REG_DMABUF_MR_FD, fd.as_raw_fd().as_bytes())
                    .input_value(attr::REG_DMABUF_MR_ACCESS_FLAGS, access_flags.as_bytes())
                    .output(attr::REG_DMABUF_MR_RESP_LKEY, lkey.as_mut_bytes())
                    .output(attr::REG_DMABUF_MR_RESP_RKEY, rkey.as_mut_bytes());
                // SAFETY: the command gives the device none of this process's memory.
                let handle = unsafe { self.call(call) }.map_err(|cause| {
                    let action = format_args!("register {len} bytes of a dma-buf");
                    let error = self.creation_error(action, Resources::Mrs, 0, cause);
                    match error.kind() {
                        ErrorKind::Unsupported => error.remedy(
                            "that takes a NIC and Linux 5.12, and for mlx5 on-demand paging",
                        ),
                        _ => error,
                    }
                })?;
                Ok(MrKeys { handle, lkey, rkey })
            }
        }
    }

    fn deregister(&self, mr_handle: Handle) -> Result<()> {
        let request = abi::DeregMr { mr_handle };
        self.destroy("deregister memory", || self.command::<()>(cmd::DEREG_MR, &request))
    }

    fn init_qp(&self, qp: Handle, port: u8, partition_index: u16, rights: Access) -> Result<()> {
        let mut qp_access_flags = rights.bits();
        if self.attributes.atomic_cap == abi::atomic_cap::NONE {
            // mlx5_ib would refuse to connect a queue pair that has a right which the card lacks.
            qp_access_flags &= !access::REMOTE_ATOMIC;
        }
        let request = abi::ModifyQp {
            attr_mask: qp_mask::PORT | qp_mask::PKEY_INDEX | qp_mask::ACCESS_FLAGS,
            port_num: port,
            pkey_index: partition_index,
            qp_access_flags,
            ..Default::default()
        };
        self.modify_qp(qp, qp_state::INIT, request)
            .map_err(|cause| Error::os(format_args!("attach a queue pair to port {port}"), cause))
    }

    fn connect_qp(&self, qp: Handle, path: &Path) -> Result<()> {
        let receiving = abi::ModifyQp {
            attr_mask: qp_mask::AV
                | qp_mask::PATH_MTU
                | qp_mask::DEST_QPN
                | qp_mask::RQ_PSN
                | qp_mask::MAX_DEST_RD_ATOMIC
                | qp_mask::MIN_RNR_TIMER
                | path.partition_index.map_or(0, |_| qp_mask::PKEY_INDEX),
            dest: qp_dest(&path.vector),
            pkey_index: path.partition_index.unwrap_or(0),
            path_mtu: path.mtu.code(),
            dest_qp_num: path.remote_number,
            rq_psn: path.receive_psn,
            max_dest_rd_atomic: path.reads_in,
            min_rnr_timer: path.rnr_timer,
            ..Default::default()
        };
        with_mac_lookup(path.vector.resolve_timeout, || {
            let set = self.modify_qp(qp, qp_state::RTR, receiving);
            set.map_err(|cause| Error::os("set the path", cause))
        })?;
        let sending = abi::ModifyQp {
            attr_mask: qp_mask::SQ_PSN
                | qp_mask::TIMEOUT
                | qp_mask::RETRY_CNT
                | qp_mask::RNR_RETRY
                | qp_mask::MAX_QP_RD_ATOMIC,
            sq_psn: path.send_psn,
            timeout: path.timeout,
            retry_cnt: path.retries.min(self.vendor.max_retries),
            rnr_retry: path.rnr_retries,
            max_rd_atomic: path.reads_out,
            ..Default::default()
        };
        self.modify_qp(qp, qp_state::RTS, sending)
            .map_err(|cause| Error::os("make the queue pair ready to send", cause))
    }

    fn start_datagram_qp(&self, qp: Handle, settings: &DatagramSettings) -> Result<()> {
        let &DatagramSettings { port, partition_index: pkey_index, qkey, psn: sq_psn } = settings;
        let (blank, attr_mask) =
            (abi::ModifyQp::default(), qp_mask::PORT | qp_mask::PKEY_INDEX | qp_mask::QKEY);
        let attached = abi::ModifyQp { attr_mask, port_num: port, pkey_index, qkey, ..blank };
        let sending = abi::ModifyQp { attr_mask: qp_mask::SQ_PSN, sq_psn, ..blank };
        [(qp_state::INIT, attached), (qp_state::RTR, blank), (qp_state::RTS, sending)]
            .into_iter()
            .try_for_each(|(state, request)| self.modify_qp(qp, state, request))
            .map_err(|cause| Error::os(format_args!("start a queue pair on port {port}"), cause))
    }

    fn fail_qp(&self, qp: Handle) -> Result<()> {
        self.modify_qp(qp, qp_state::ERR, abi::ModifyQp::default())
            .map_err(|cause| Error::os("move a queue pair to the error state", cause))?;
        self.watched.aborted(qp);
        Ok(())
    }

    fn reset_qp(&self, qp: Handle) -> Result<()> {
        self.modify_qp(qp, qp_state::RESET, abi::ModifyQp::default())
            .map_err(|cause| Error::os("reset a queue pair", cause))?;
        self.events.restart(qp);
        Ok(())
    }

    fn destroy_ah(&self, ah_handle: Handle) -> Result<()> {
        let request = abi::DestroyAh { ah_handle };
        self.destroy("destroy an address handle", || self.command::<()>(cmd::DESTROY_AH, &request))
    }

    fn destroy_qp(&self, qp_handle: Handle) -> Result<()> {
        // Before the handle can name another queue pair.
        self.watched.remove(qp_handle);
        let request = abi::DestroyQp { qp_handle, ..Default::default() };
        self.events.destroy(qp_handle, || {
            self.destroy("destroy a queue pair", || {
                self.command::<abi::DestroyQpResp>(cmd::DESTROY_QP, &request)
            })
        })
    }

    fn destroy_cq(&self, cq_handle: Handle) -> Result<()> {
        let request = abi::DestroyCq { cq_handle, ..Default::default() };
        self.events.destroy(cq_handle, || {
            self.destroy("destroy a completion queue", || {
                self.command::<abi::DestroyCqResp>(cmd::DESTROY_CQ, &request)
            })
        })
    }

    fn arm_srq(&self, srq_handle: Handle, srq_limit: u32) -> Result<()> {
        let core = abi::ModifySrq { srq_handle, attr_mask: srq_mask::LIMIT, max_wr: 0, srq_limit };
        let request = vec![0; self.vendor.modify_srq_len];
        let call = Call::command(cmd::MODIFY_SRQ, core.as_bytes(), &mut []);
        // SAFETY: the command gives the device no memory.
        unsafe { self.call(call.vendor(&request, &mut [])) }
            .map(drop)
            .map_err(|cause| Error::os("arm a shared receive queue", cause))
    }

    fn await_last_wqe(&self, qp: QpId) {
        if self.vendor.flushes_until_last_wqe && !self.events.await_last_wqe(qp) {
            log!(WARN, "no last-WQE event came: a receive may stay until its SRQ is destroyed");
        }
    }

    fn destroy_srq(&self, srq_handle: Handle) -> Result<()> {
        let request = abi::DestroySrq { srq_handle, ..Default::default() };
        self.events.destroy(srq_handle, || {
            self.destroy("destroy a shared receive queue", || {
                self.command::<abi::DestroySrqResp>(cmd::DESTROY_SRQ, &request)
            })
        })
    }

    fn create_cm_id(self: Arc<Self>) -> Result<Box<dyn CmId>> {
        Ok(Box::new(super::ucma::Id::create(self)?))
    }

    fn inject(&self, fault: Fault) -> io::Result<()> {
        self.kernel.inject(fault)
    }

    fn event_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    fn next_event(&self) -> Result<Option<DeviceEvent>> {
        let failed = |cause| Error::os("read the device's events", cause);
        // The events are the parent's, and one of its threads may have held their lock.
        self.check_process().map_err(failed)?;
        while let Some(record) = self.events.take().map_err(failed)? {
            let port = record.element as u8;
            let qp_failed = |status| {
                let id = QpId::from_bits(record.element);
                let request_status = self.watched.failed(id);
                DeviceEvent::QueuePairFailed(id, request_status.unwrap_or(status))
            };
            return Ok(Some(match record.event_type {
                event::CQ_ERR => DeviceEvent::CompletionQueueFailed(CqId(record.element)),
                event::QP_FATAL => qp_failed(Status::Fatal),
                event::QP_REQ_ERR => qp_failed(Status::RemoteInvalidRequest),
                event::QP_ACCESS_ERR => qp_failed(Status::RemoteAccess),
                event::QP_LAST_WQE_REACHED => {
                    let id = QpId::from_bits(record.element);
                    self.watched.failed(id);
                    DeviceEvent::LastWqeReached(id)
                }
                event::SRQ_LIMIT_REACHED => DeviceEvent::SrqLimitReached(SrqId(record.element)),
                event::SRQ_ERR => DeviceEvent::SrqFailed(SrqId(record.element)),
                event::DEVICE_FATAL => DeviceEvent::DeviceFailed,
                event::PORT_ACTIVE => DeviceEvent::PortUp(port),
                event::PORT_ERR => DeviceEvent::PortDown(port),
                event::LID_CHANGE | event::PKEY_CHANGE | event::GID_CHANGE => {
                    DeviceEvent::AddressChanged(port)
                }
                _ => continue,
            }));
        }
        Ok(None)
    }
}

impl Context {
    /// Allocates a protection domain, and keeps the vendor's response.
    pub fn alloc_pd_with(&self, response: &mut [u8]) -> Result<Handle> {
        let (request, mut reply) = (abi::AllocPd::default(), abi::AllocPdResp::default());
        let call = Call::command(cmd::ALLOC_PD, request.as_bytes(), reply.as_mut_bytes());
        // SAFETY: the command gives the device no memory.
        unsafe { self.call(call.vendor(&[], response)) }.map_err(|cause| {
            self.creation_error("allocate a protection domain", Resources::Pds, 0, cause)
        })?;
        self.has_had_pd.store(true, Relaxed);
        Ok(reply.pd_handle)
    }

    /// Creates an address handle, and keeps the vendor's response.
    pub fn create_ah(&self, pd: Handle, to: &AddressVector, response: &mut [u8]) -> Result<Handle> {
        let dest = qp_dest(to);
        let request = abi::CreateAh {
            pd_handle: pd,
            dgid: dest.dgid,
            flow_label: dest.flow_label,
            sgid_index: dest.sgid_index,
            hop_limit: dest.hop_limit,
            traffic_class: dest.traffic_class,
            dlid: dest.dlid,
            sl: dest.sl,
            src_path_bits: dest.src_path_bits,
            static_rate: dest.static_rate,
            is_global: dest.is_global,
            port_num: dest.port_num,
            ..Default::default()
        };
        with_mac_lookup(to.resolve_timeout, || {
            let mut reply = abi::CreateAhResp::default();
            let call = Call::command(cmd::CREATE_AH, request.as_bytes(), reply.as_mut_bytes());
            // SAFETY: the command gives the device no memory.
            unsafe { self.call(call.vendor(&[], response)) }.map_err(|cause| {
                self.creation_error("create an address handle", Resources::Ahs, 0, cause)
            })?;
            Ok(reply.ah_handle)
        })
    }

    fn modify_qp(&self, qp_handle: Handle, qp_state: u8, rest: abi::ModifyQp) -> io::Result<()> {
        let attr_mask = rest.attr_mask | qp_mask::STATE;
        self.command(cmd::MODIFY_QP, &abi::ModifyQp { qp_handle, qp_state, attr_mask, ..rest })
    }

    /// A command can fail for want of the memory to run it. The object is then intact, and nobody
    /// else will try again.
    ///
    /// EIO can mean that the device was removed, and the kernel has destroyed the object with it.
    /// It can also be a firmware's refusal, which leaves the object alive.
    fn destroy<T>(&self, action: &str, command: impl Fn() -> io::Result<T>) -> Result<()> {
        let result = match command() {
            Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => command(),
            result => result,
        };
        let is_eio = |cause: &io::Error| cause.raw_os_error() == Some(libc::EIO);
        match result {
            Err(cause) if !(is_eio(&cause) && self.is_removed() && self.events.await_end()) => {
                Err(Error::os(action, cause))
            }
            _ => Ok(()),
        }
    }
}

fn qp_dest(vector: &AddressVector) -> abi::QpDest {
    let mut dest = abi::QpDest {
        dlid: vector.remote_lid,
        sl: vector.service_level,
        src_path_bits: vector.source_path_bits,
        static_rate: vector.static_rate,
        port_num: vector.port,
        ..Default::default()
    };
    if let Some(route) = vector.route {
        (dest.is_global, dest.hop_limit) = (1, GlobalRoute::HOP_LIMIT);
        (dest.sgid_index, dest.dgid) = (route.local_index, route.remote.octets());
        (dest.traffic_class, dest.flow_label) = (route.traffic_class, route.flow_label);
    }
    dest
}

/// Runs a command during which the kernel looks up a RoCE peer's MAC address. It gives up after a
/// second, which is just when it would repeat a lost ARP request, and has then changed nothing. So
/// this asks again while another look-up fits `timeout`.
fn with_mac_lookup<T>(timeout: Duration, mut command: impl FnMut() -> Result<T>) -> Result<T> {
    let (start, mut lookups) = (clock::now(), 0);
    loop {
        let error = match command() {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        lookups += 1;
        let spent = clock::since(start).max(MAC_LOOKUP * lookups);
        let remedy = match error.kind() {
            ErrorKind::TimedOut if spent + MAC_LOOKUP <= timeout => {
                log!(DEBUG, lookups, "the peer's MAC address is not known yet");
                continue;
            }
            ErrorKind::TimedOut => format!(
                "the kernel found no MAC address for the peer in {} s: try to ping it",
                spent.as_secs()
            ),
            ErrorKind::Unreachable | ErrorKind::NotFound => {
                "the kernel has no route to the peer from this GID: try to ping it".into()
            }
            _ => return Err(error),
        };
        return Err(error.with_kind(ErrorKind::Unreachable).remedy(remedy));
    }
}
