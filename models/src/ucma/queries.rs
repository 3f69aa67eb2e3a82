//! The commands that describe an ID: its addresses, its path, and what its queue pair needs.

use std::mem::offset_of;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bellpull_hw_specs::roce::pkeys_match;
use bellpull_hw_specs::ucma::*;
use bellpull_hw_specs::uverbs::{access, qp_mask, qp_state};
use bellpull_roce::cm::{Agreement, Id, State, Transport};
use nix::errno::Errno::*;
use zerocopy::IntoBytes;

use super::commands::size_of_address;
use super::{Call, Refusal, Result, Route, ensure};
use crate::uverbs::{PORT_NUMBER, Port};

/// A path record's selector for "exactly this value".
const EXACTLY: u8 = 2;
/// `IB_PATH_GMP | IB_PATH_PRIMARY | IB_PATH_BIDIRECTIONAL`.
const PRIMARY_PATH: u32 = 0b10_1011;
/// Linux draws an ID's first PSN from all 32 bits, and leaves the masking to the driver.
const ABOVE_PSN: u32 = 0xa5 << 24;

impl Call<'_, '_> {
    pub(super) fn query_route(&mut self) -> Result<()> {
        self.need_room(offset_of!(QueryRouteResp, ibdev_index))?;
        let Query { response, id, .. } = self.request()?;
        let id = self.id(id)?;
        let [src_addr, dst_addr] =
            self.addresses(id).map(|it| it.map(Into::into).unwrap_or_default());
        let mut route = QueryRouteResp { src_addr, dst_addr, ..Default::default() };
        if self.cm.gid(id).is_some() {
            let (path, is_resolved) = self.path(id)?;
            (route.node_guid, route.port_num) = (self.guid.into(), PORT_NUMBER);
            (route.ib_route[0], route.num_paths) = (path, is_resolved.into());
        }
        self.respond(response, &route)
    }

    pub(super) fn query(&mut self) -> Result<()> {
        let Query { response, id, option } = self.request()?;
        let id = self.id(id)?;
        let (path, is_resolved) = self.path(id)?;
        let addresses = match option {
            query::ADDR => self.addresses(id).map(|address| match address {
                Some(address) => (SockAddr::from(address).to_storage(), size_of_address(address)),
                None => ([0; 128], 0),
            }),
            query::GID => {
                let (space, [source, destination]) =
                    (self.cm.options(id)?.space, self.addresses(id));
                [(path.sgid, source), (path.dgid, destination)].map(|(address, end)| {
                    let port = end.map_or(0, |end| end.port());
                    let service_id = (u64::from(space) << 16 | u64::from(port)).into();
                    let (family, pkey) = (family::IB, path.pkey);
                    let native =
                        SockAddrIb { family, pkey, address, service_id, ..Default::default() };
                    let mut storage = [0; 128];
                    storage[..size_of_val(&native)].copy_from_slice(native.as_bytes());
                    (storage, size_of_val(&native) as u16)
                })
            }
            query::PATH => return self.respond_with_path(response, is_resolved.then_some(path)),
            _ => return Err(Refusal(ENOSYS, format!("there is no query {option}"))),
        };
        self.need_room(offset_of!(QueryAddrResp, ibdev_index))?;
        let [(src_addr, src_size), (dst_addr, dst_size)] = addresses;
        let mut answer =
            QueryAddrResp { src_addr, src_size, dst_addr, dst_size, ..Default::default() };
        if self.cm.gid(id).is_some() {
            (answer.node_guid, answer.port_num, answer.pkey) =
                (self.guid.into(), PORT_NUMBER, path.pkey);
        }
        self.respond(response, &answer)
    }

    fn respond_with_path(&self, response: u64, path: Option<UserPathRec>) -> Result<()> {
        self.need_room(size_of::<QueryPathResp>())?;
        let mut bytes =
            QueryPathResp { num_paths: path.is_some().into(), reserved: 0 }.as_bytes().to_vec();
        if let Some(path) =
            path.filter(|_| self.need_room(bytes.len() + size_of::<PathRecData>()).is_ok())
        {
            let record = PathRecord {
                dgid: path.dgid,
                sgid: path.sgid,
                dlid: path.dlid,
                slid: path.slid,
                flowlabel_hoplimit: (path.flow_label.get() << 8 | u32::from(path.hop_limit)).into(),
                tclass: path.traffic_class,
                reversible_numpath: 1 << 7,
                pkey: path.pkey,
                mtu: EXACTLY << 6 | path.mtu as u8,
                rate: EXACTLY << 6,
                packetlifetime: EXACTLY << 6 | path.packet_life_time,
                ..Default::default()
            };
            let data = PathRecData {
                flags: PRIMARY_PATH,
                reserved: 0,
                path_rec: zerocopy::transmute!(record),
            };
            bytes.extend(data.as_bytes());
        }
        self.respond(response, &bytes[..])
    }

    /// Its own and its peer's. Once it is bound, the peer's is at least the wildcard of its family.
    fn addresses(&self, id: Id) -> [Option<SocketAddr>; 2] {
        let local = self.cm.local_addr(id);
        let nobody = |local: SocketAddr| match local {
            SocketAddr::V4(_) => SocketAddr::from(([0; 4], 0)),
            SocketAddr::V6(_) => SocketAddr::from(([0_u8; 16], 0)),
        };
        [local, self.cm.peer_addr(id).or(local.map(nobody))]
    }

    /// Its path record, and whether it has one yet. Until then, only the GIDs and the P_Key count.
    fn path(&mut self, id: Id) -> Result<(UserPathRec, bool)> {
        let (options, route) = (*self.cm.options(id)?, self.context(id).route);
        let agreement = self.cm.agreement(id);
        let is_met = self.cm.state(id).is_some_and(|state| state != State::ReqSent);
        let named = self.cm.peer_addr(id).map_or(Ipv6Addr::UNSPECIFIED, |peer| match peer.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        });
        let index = self.cm.gid(id).and_then(|local| self.port.index_of(local));
        let vector =
            agreement.filter(|_| is_met).map(|it| self.address_vector(id, &it)).transpose()?;
        let mut record = UserPathRec {
            sgid: index.map_or([0; 16], |index| self.port.gid_at(index)),
            dgid: vector.map_or(named.octets(), |vector| vector.dgid),
            pkey: agreement.map_or(options.pkey, |it| it.path.pkey).into(),
            ..Default::default()
        };
        let (mtu, timeout, traffic_class) = match (agreement, route) {
            (Some(it), _) => (it.path.mtu, it.ack_timeout, it.path.traffic_class),
            (None, Route::Path(mtu)) => (mtu, options.ack_timeout.min(31), options.traffic_class),
            _ => return Ok((record, false)),
        };
        record = UserPathRec {
            dlid: vector.map_or(0, |vector| vector.dlid).into(),
            slid: self.port.lid().into(),
            flow_label: agreement.map_or(0, |it| it.flow_label).into(),
            reversible: 1,
            mtu: mtu.code().into(),
            hop_limit: Port::ROUTE_HOP_LIMIT,
            traffic_class,
            mtu_selector: EXACTLY,
            rate_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            packet_life_time: timeout.saturating_sub(1),
            ..record
        };
        Ok((record, true))
    }

    /// The way to the peer. Its LID is the peer's UDP port, on Ethernet too.
    pub(super) fn address_vector(&self, id: Id, agreement: &Agreement) -> Result<AhAttr> {
        let index = self.cm.gid(id).and_then(|local| self.port.index_of(local));
        let dgid = match self.port.is_roce() {
            true => agreement.path.destination,
            false => crate::nic::infiniband_gid(agreement.peer_guid),
        };
        Ok(AhAttr {
            dgid: dgid.octets(),
            flow_label: agreement.flow_label,
            sgid_index: index
                .ok_or_else(|| Refusal(EINVAL, "the GID table lacks its address".into()))?,
            hop_limit: Port::ROUTE_HOP_LIMIT,
            traffic_class: agreement.path.traffic_class,
            dlid: agreement.path.dlid,
            is_global: self.port.requires_grh.into(),
            port_num: PORT_NUMBER,
            ..Default::default()
        })
    }

    pub(super) fn init_qp_attr(&mut self) -> Result<()> {
        self.need_room(size_of::<QpAttr>())?;
        let InitQpAttr { response, id, qp_state } = self.request()?;
        ensure(qp_state <= qp_state::ERR.into(), EINVAL, "there is no such state")?;
        let id = self.id_on_device(id)?;
        let options = *self.cm.options(id)?;
        let agreement = self.cm.agreement(id).filter(|_| options.transport == Transport::Reliable);
        let pkey = agreement.map_or(options.pkey, |it| it.path.pkey);
        let mut indices = 0..self.port.pkey_table_len();
        let pkey_index =
            indices.find(|&index| pkeys_match(self.port.pkey(index.into()), pkey | 0x8000));
        let initial = QpAttr {
            qp_attr_mask: qp_mask::STATE | qp_mask::PKEY_INDEX | qp_mask::PORT,
            qp_state,
            pkey_index: pkey_index
                .ok_or_else(|| Refusal(ENOENT, format!("the port lacks P_Key {pkey:#x}")))?,
            port_num: PORT_NUMBER,
            ..Default::default()
        };
        let with =
            |bits, attributes| QpAttr { qp_attr_mask: initial.qp_attr_mask | bits, ..attributes };
        let attributes = match (options.transport, agreement) {
            (Transport::Datagram, _) => with(qp_mask::QKEY, QpAttr { qkey: UDP_QKEY, ..initial }),
            (_, None) => with(qp_mask::ACCESS_FLAGS, initial),
            (_, Some(agreement)) if qp_state == qp_state::INIT.into() => {
                self.check_connection(id, State::ReqSent)?;
                let reads = access::REMOTE_READ | access::REMOTE_ATOMIC;
                let reads = if agreement.responder_resources > 0 { reads } else { 0 };
                let qp_access_flags = access::REMOTE_WRITE | reads;
                with(qp_mask::ACCESS_FLAGS, QpAttr { qp_access_flags, ..initial })
            }
            (_, Some(agreement)) => self.connected_attributes(id, &agreement, qp_state)?,
        };
        self.respond(response, &attributes)
    }

    /// Checks that the ID's connection is being made or is there, and has come at least to `least`.
    fn check_connection(&self, id: Id, least: State) -> Result<()> {
        let state = self.cm.state(id).unwrap_or(State::Closed);
        ensure(state >= least, EINVAL, "the peer has not answered yet")?;
        ensure(state <= State::Established, EINVAL, "the connection has ended")
    }

    /// As `cm_init_qp_rtr_attr` and `cm_init_qp_rts_attr`.
    fn connected_attributes(
        &mut self,
        id: Id,
        agreement: &Agreement,
        qp_state: u32,
    ) -> Result<QpAttr> {
        use qp_mask::*;
        self.check_connection(id, State::ReqReceived)?;
        match qp_state as u8 {
            qp_state::RTR => Ok(QpAttr {
                qp_attr_mask: STATE
                    | AV
                    | PATH_MTU
                    | DEST_QPN
                    | RQ_PSN
                    | MAX_DEST_RD_ATOMIC
                    | MIN_RNR_TIMER,
                qp_state,
                ah_attr: self.address_vector(id, agreement)?,
                path_mtu: agreement.path.mtu.code().into(),
                dest_qp_num: agreement.path.dest_qp,
                rq_psn: ABOVE_PSN | agreement.recv_psn.get(),
                max_dest_rd_atomic: agreement.responder_resources,
                ..Default::default()
            }),
            qp_state::RTS => Ok(QpAttr {
                qp_attr_mask: STATE | SQ_PSN | RETRY_CNT | RNR_RETRY | MAX_QP_RD_ATOMIC | TIMEOUT,
                qp_state,
                sq_psn: agreement.send_psn.get(),
                retry_cnt: agreement.retries,
                rnr_retry: agreement.rnr_retries,
                max_rd_atomic: agreement.initiator_depth,
                timeout: self.context(id).ack_timeout.unwrap_or(agreement.ack_timeout),
                ..Default::default()
            }),
            _ => Err(Refusal(EINVAL, "it has attributes for INIT, RTR and RTS only".into())),
        }
    }
}
