//! rdma_cm on a kernel device, through the commands of `/dev/infiniband/rdma_cm`.
//!
//! Each id has a channel to itself, so its events need no sorting and it can move to any thread.
//! ECE, by which vendors' libraries agree on options of their own, is left empty: a peer then uses
//! none, and a kernel before 5.8 ignores the field.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::{ErrorExt, log};
use bellpull_hw_specs::ucma::{self as abi, cmd, event, level, option, port_space};
use bellpull_hw_specs::uverbs::{self, qp_state, qp_type};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Context;
use crate::provider::cm::{AgreedPath, CmEvent, CmId, Offer, Place, Route};
use crate::provider::{AddressVector, GlobalRoute};
use crate::seam::Ucma;
use crate::verbs::{Gid, Mtu, PathSettings};
use crate::{Error, ErrorKind, Result};

/// The kernel drops the events of an id whose `uid` is 0. Any other will do.
const UID: u64 = 1;

/// How long the kernel may take to find the peer's MAC address, and then the path.
const RESOLVE_TIMEOUT_MS: u32 = 5000;

/// The connection manager has just looked the peer's MAC address up, so one more look-up is plenty.
const MAC_TIMEOUT: Duration = Duration::from_secs(1);

/// The kernel lowers it to `net.rdma_ucm.max_backlog`, which is 1024 by default.
const BACKLOG: u32 = 1 << 16;

#[derive(Debug)]
pub(super) struct Id {
    channel: Box<dyn Ucma>,
    /// The kernel's number for it, until it is closed.
    handle: Option<u32>,
    context: Arc<Context>,
}

impl Id {
    pub fn create(context: Arc<Context>) -> Result<Self> {
        let mut id = Self::vacant(context).map_err(|cause| {
            let error = Error::os("open /dev/infiniband/rdma_cm", cause);
            match error.kind() {
                ErrorKind::NotFound => {
                    error.remedy("run `modprobe rdma_ucm`; in a container, pass that node in")
                }
                _ => error,
            }
        })?;
        let (uid, ps, qp_type) = (UID, port_space::TCP, qp_type::RC);
        let request = |response| abi::CreateId { uid, response, ps, qp_type, reserved: [0; 5] };
        let created: abi::CreateIdResp = id
            .ask(cmd::CREATE_ID, request)
            .map_err(|cause| Error::os("create an rdma_cm id", cause))?;
        id.handle = Some(created.id);
        Ok(id)
    }

    /// A new channel, with no id on it yet.
    fn vacant(context: Arc<Context>) -> io::Result<Self> {
        context.check_process()?;
        Ok(Self { channel: context.kernel.open_ucma()?, handle: None, context })
    }

    /// Moves the id of a request from this listener's channel to one of its own.
    fn adopt(&self, id: u32) -> io::Result<Box<dyn CmId>> {
        let fd = self.as_fd().as_raw_fd() as u32;
        let adopted = Self::vacant(self.context.clone()).and_then(|mut new| {
            let _: abi::MigrateResp =
                new.ask(cmd::MIGRATE_ID, |response| abi::MigrateId { response, id, fd })?;
            new.handle = Some(id);
            Ok(Box::new(new) as _)
        });
        adopted.inspect_err(|_| self.destroy(id))
    }

    fn destroy(&self, id: u32) {
        let request = |response| abi::DestroyId { response, id, reserved: 0 };
        if let Err(cause) = self.ask::<_, abi::DestroyIdResp>(cmd::DESTROY_ID, request) {
            log!(DEBUG, %cause, "an rdma_cm id stays until its channel is closed");
        }
    }

    fn handle(&self) -> io::Result<u32> {
        self.handle.ok_or(io::ErrorKind::NotConnected.into())
    }

    /// Runs the command that `request` makes from the address of the response.
    fn ask<C, R>(&self, cmd: u32, request: impl FnOnce(u64) -> C) -> io::Result<R>
    where
        C: IntoBytes + Immutable,
        R: FromBytes + IntoBytes,
    {
        self.context.check_process()?;
        let mut response = R::new_zeroed();
        let request = request((&raw mut response).expose_provenance() as u64);
        let header =
            abi::CmdHdr { cmd, in_len: size_of::<C>() as u16, out_len: size_of::<R>() as u16 };
        // SAFETY: the response has the room that the header says, and any bytes are valid there.
        // The only other pointer in a command is `set_option`'s, to a value that it borrows.
        unsafe { self.channel.write(&[header.as_bytes(), request.as_bytes()].concat()) }?;
        Ok(response)
    }

    /// Runs the command that `request` makes from the id's handle, which has no response.
    fn tell<C: IntoBytes + Immutable>(
        &self,
        cmd: u32,
        request: impl FnOnce(u32) -> C,
    ) -> io::Result<()> {
        let id = self.handle()?;
        self.ask(cmd, |_| request(id))
    }

    fn set_option(&self, optname: u32, value: &[u8]) -> io::Result<()> {
        let (optval, optlen) = (value.as_ptr().expose_provenance() as u64, value.len() as u32);
        let request = |id| abi::SetOption { optval, id, level: level::ID, optname, optlen };
        self.tell(cmd::SET_OPTION, request)
    }

    fn query_route(&self) -> io::Result<abi::QueryRouteResp> {
        let id = self.handle()?;
        self.ask(cmd::QUERY_ROUTE, |response| abi::Query { response, id, option: 0 })
    }

    /// What a queue pair needs to enter `state`.
    fn attributes(&self, state: u8) -> io::Result<abi::QpAttr> {
        let (id, qp_state) = (self.handle()?, state.into());
        self.ask(cmd::INIT_QP_ATTR, |response| abi::InitQpAttr { response, id, qp_state })
    }

    /// Virtual functions can all have the node GUID 0, so the source GID must be ours too.
    fn place(&self, route: &abi::QueryRouteResp) -> io::Result<Place> {
        let (number, path) = (route.port_num, &route.ib_route[0]);
        let device = &self.context.attributes;
        if number == 0 {
            return Ok(Place::EveryDevice);
        }
        if route.node_guid != device.node_guid || number > device.phys_port_cnt {
            return Ok(Place::OtherDevice);
        }
        let local = Gid::from(path.sgid);
        if route.node_guid == 0 && !self.context.gid_table(number)?.iter().any(|it| it.gid == local)
        {
            return Ok(Place::OtherDevice);
        }
        let mtu = Mtu::from_code(path.mtu as u8);
        Ok(Place::Port { number, mtu })
    }

    /// `None` for an event that is dealt with here.
    fn translate(&self, record: &abi::EventResp) -> io::Result<Option<CmEvent>> {
        let cause = || io::Error::from_raw_os_error(record.status.saturating_neg());
        Ok(Some(match record.event {
            event::ADDR_RESOLVED => {
                let request = |id| abi::ResolveRoute { id, timeout_ms: RESOLVE_TIMEOUT_MS };
                match self.tell(cmd::RESOLVE_ROUTE, request) {
                    Ok(()) => return Ok(None),
                    refused => CmEvent::Resolved(refused),
                }
            }
            event::ROUTE_RESOLVED => CmEvent::Resolved(Ok(())),
            event::ADDR_ERROR | event::ROUTE_ERROR => CmEvent::Resolved(Err(cause())),
            event::CONNECT_REQUEST => {
                CmEvent::Request(self.adopt(record.id), peers_offer(&record.conn))
            }
            event::CONNECT_RESPONSE => CmEvent::Reply(peers_offer(&record.conn)),
            event::CONNECT_ERROR => return Err(cause()),
            event::ESTABLISHED => CmEvent::Established,
            event::REJECTED => CmEvent::Rejected {
                reason: record.status as u16,
                private_data: record.conn.private_data().into(),
            },
            event::DISCONNECTED if record.status == 0 => CmEvent::Disconnected,
            event::DISCONNECTED | event::UNREACHABLE => CmEvent::Unanswered(cause().to_string()),
            event::DEVICE_REMOVAL => CmEvent::DeviceRemoved,
            event::ADDR_CHANGE => CmEvent::AddressMoved,
            // Such as the end of time-wait, which asks nothing of us.
            _ => return Ok(None),
        }))
    }
}

impl CmId for Id {
    fn bind(&mut self, address: SocketAddr) -> io::Result<()> {
        self.tell(cmd::BIND_IP, |id| abi::BindIp { response: 0, addr: address.into(), id })
    }

    fn listen(&mut self) -> io::Result<()> {
        self.tell(cmd::LISTEN, |id| abi::Listen { id, backlog: BACKLOG })
    }

    fn resolve(
        &mut self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        settings: &PathSettings,
    ) -> io::Result<()> {
        // Both go into the request's path, and so reach the peer's queue pair too.
        if let Some(class) = settings.traffic_class {
            self.set_option(option::TOS, &[class])?;
        }
        if settings.ack_timeout.is_some() {
            self.set_option(option::ACK_TIMEOUT, &[settings.timeout_code()])?;
        }
        self.tell(cmd::RESOLVE_IP, |id| abi::ResolveIp {
            src_addr: source.map(Into::into).unwrap_or_default(),
            dst_addr: peer.into(),
            id,
            timeout_ms: RESOLVE_TIMEOUT_MS,
        })
    }

    fn route(&self) -> io::Result<Route> {
        let route = self.query_route()?;
        let (local, peer) = route.src_addr.get().zip(route.dst_addr.get()).ok_or_else(malformed)?;
        Ok(Route { local, peer, place: self.place(&route)? })
    }

    fn path(&self) -> io::Result<AgreedPath> {
        let initial = self.attributes(qp_state::INIT)?;
        let receiving = self.attributes(qp_state::RTR)?;
        let sending = self.attributes(qp_state::RTS)?;
        let (vector, record) = (receiving.ah_attr, self.query_route()?.ib_route[0]);
        let (local, remote) = (record.sgid.into(), record.dgid.into());
        let vector = AddressVector {
            port: vector.port_num,
            remote_lid: vector.dlid,
            route: (vector.is_global != 0).then_some(GlobalRoute {
                local_index: vector.sgid_index,
                local,
                remote: vector.dgid.into(),
                traffic_class: vector.traffic_class,
                flow_label: vector.flow_label,
            }),
            service_level: vector.sl,
            source_path_bits: vector.src_path_bits,
            static_rate: vector.static_rate,
            resolve_timeout: MAC_TIMEOUT,
        };
        Ok(AgreedPath {
            vector,
            local,
            remote,
            mtu: Mtu::from_code(receiving.path_mtu as u8).ok_or_else(malformed)?,
            remote_number: receiving.dest_qp_num,
            send_psn: sending.sq_psn,
            // The kernel's own is a random 32-bit number, of which the wire carries 24.
            receive_psn: receiving.rq_psn & 0xFF_FFFF,
            timeout: sending.timeout,
            partition_key: record.pkey.get(),
            partition_index: initial.pkey_index,
        })
    }

    fn connect(&mut self, offer: &Offer) -> io::Result<()> {
        let conn_param = own_offer(offer);
        self.tell(cmd::CONNECT, |id| abi::Connect { conn_param, id, ..Default::default() })
    }

    fn accept(&mut self, offer: &Offer) -> io::Result<()> {
        let conn_param = own_offer(offer);
        self.tell(cmd::ACCEPT, |id| abi::Accept { uid: UID, conn_param, id, ..Default::default() })
    }

    fn confirm(&mut self) -> io::Result<()> {
        self.tell(cmd::ACCEPT, |id| abi::Accept { id, ..Default::default() })
    }

    fn notify(&mut self) -> io::Result<()> {
        self.tell(cmd::NOTIFY, |id| abi::Notify { id, event: uverbs::event::COMM_EST })
    }

    fn reject(&mut self, data: &[u8]) -> io::Result<()> {
        let (private_data, private_data_len) = padded(data);
        let request = |id| abi::Reject { id, private_data, private_data_len, ..Default::default() };
        self.tell(cmd::REJECT, request)
    }

    fn disconnect(&mut self) -> io::Result<()> {
        self.tell(cmd::DISCONNECT, |id| abi::Disconnect { id })
    }

    /// Closing the channel would not do: a forked child may hold it open.
    fn close(&mut self) {
        if let Some(id) = self.handle.take().filter(|_| !self.context.is_inherited()) {
            self.destroy(id);
        }
    }

    fn next_event(&mut self) -> io::Result<Option<CmEvent>> {
        loop {
            let record = match self.ask(cmd::GET_EVENT, |response| abi::GetEvent { response }) {
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                record => record?,
            };
            if let Some(event) = self.translate(&record)? {
                return Ok(Some(event));
            }
        }
    }
}

impl AsFd for Id {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        self.close();
    }
}

fn own_offer(offer: &Offer) -> abi::ConnParam {
    let (private_data, private_data_len) = padded(&offer.private_data);
    abi::ConnParam {
        qp_num: offer.qp_number,
        qkey: 0,
        private_data,
        private_data_len,
        srq: offer.has_srq.into(),
        responder_resources: offer.reads_in,
        initiator_depth: offer.reads_out,
        flow_control: 1,
        retry_count: offer.retries,
        rnr_retry_count: offer.rnr_retries,
        valid: 1,
    }
}

/// An event gives the two depths from our point of view, so this swaps them back.
fn peers_offer(param: &abi::ConnParam) -> Offer {
    Offer {
        qp_number: param.qp_num,
        has_srq: param.srq != 0,
        reads_in: param.initiator_depth,
        reads_out: param.responder_resources,
        retries: param.retry_count,
        rnr_retries: param.rnr_retry_count,
        private_data: param.private_data().into(),
    }
}

/// `data` has been checked against the room in its message, which is less than the field's.
fn padded(data: &[u8]) -> ([u8; abi::MAX_PRIVATE_DATA], u8) {
    let mut field = [0; abi::MAX_PRIVATE_DATA];
    field[..data.len()].copy_from_slice(data);
    (field, data.len() as u8)
}

fn malformed() -> io::Error {
    io::Error::other("the connection manager's answer makes no sense")
}
