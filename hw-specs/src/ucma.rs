//! The interface of `/dev/infiniband/rdma_cm`, from `rdma/rdma_user_cm.h`, in host byte order.
//!
//! A command is one `write` of a [`CmdHdr`] and a request. The kernel answers, where there is an
//! answer, at the address in the request's `response`.

use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, IntoBytes};

use crate::layout::{constants, layouts};

/// What `class/misc/rdma_cm/abi_version` holds.
pub const ABI_VERSION: u32 = 4;

/// The room for private data in a command or an event. The wire carries less.
pub const MAX_PRIVATE_DATA: usize = 256;

/// The Q_Key of every datagram service that is named by IP address.
pub const UDP_QKEY: u32 = 0x0123_4567;

constants! {
    /// Commands.
    mod cmd: u32 = "RDMA_USER_CM_CMD_" {
        CREATE_ID = 0,
        DESTROY_ID = 1,
        BIND_IP = 2,
        RESOLVE_IP = 3,
        RESOLVE_ROUTE = 4,
        QUERY_ROUTE = 5,
        CONNECT = 6,
        LISTEN = 7,
        ACCEPT = 8,
        REJECT = 9,
        DISCONNECT = 10,
        INIT_QP_ATTR = 11,
        GET_EVENT = 12,
        GET_OPTION = 13,
        SET_OPTION = 14,
        NOTIFY = 15,
        JOIN_IP_MCAST = 16,
        LEAVE_MCAST = 17,
        MIGRATE_ID = 18,
        QUERY = 19,
        BIND = 20,
        RESOLVE_ADDR = 21,
        JOIN_MCAST = 22,
    }

    /// Spaces of port numbers. `TCP` is for reliable connections, and has nothing to do with TCP.
    mod port_space: u16 = "RDMA_PS_" {
        IPOIB = 0x0002,
        TCP = 0x0106,
        UDP = 0x0111,
        IB = 0x013f,
    }

    /// What `QUERY` asks for.
    mod query: u32 = "RDMA_USER_CM_QUERY_" {
        ADDR = 0,
        PATH = 1,
        GID = 2,
    }

    /// Levels of `SET_OPTION`.
    mod level: u32 = "RDMA_OPTION_" {
        ID = 0,
        IB = 1,
    }

    /// Options of the level `ID`. `TOS` and `ACK_TIMEOUT` take a byte, and the others an `int`.
    mod option: u32 = "RDMA_OPTION_ID_" {
        TOS = 0,
        REUSEADDR = 1,
        AFONLY = 2,
        ACK_TIMEOUT = 3,
    }

    /// Events. Their status is a negative errno, or for `REJECTED` the peer's reason.
    mod event: u32 = "RDMA_CM_EVENT_" {
        ADDR_RESOLVED = 0,
        ADDR_ERROR = 1,
        ROUTE_RESOLVED = 2,
        ROUTE_ERROR = 3,
        CONNECT_REQUEST = 4,
        CONNECT_RESPONSE = 5,
        CONNECT_ERROR = 6,
        UNREACHABLE = 7,
        REJECTED = 8,
        ESTABLISHED = 9,
        DISCONNECTED = 10,
        DEVICE_REMOVAL = 11,
        ADDR_CHANGE = 14,
        TIMEWAIT_EXIT = 15,
    }

    /// Address families.
    mod family: u16 = "AF_" {
        UNSPEC = 0,
        INET = 2,
        INET6 = 10,
        IB = 27,
    }
}

layouts! {
    /// Opens every command.
    struct CmdHdr = "rdma_ucm_cmd_hdr", 8 {
        cmd: u32,
        /// The length of the request.
        in_len: u16 => "in",
        /// The room for the response.
        out_len: u16 => "out",
    }

    /// An IPv6 address and port, or an IPv4 one laid over it.
    struct SockAddr = "sockaddr_in6", 28 {
        family: u16 => "sin6_family",
        port: U16 => "sin6_port",
        /// For `AF_INET`, the address.
        flow_info: U32 => "sin6_flowinfo",
        address: [u8; 16] = 8 => "sin6_addr",
        scope_id: u32 => "sin6_scope_id",
    }

    /// A GID and a service ID, of the family `AF_IB`.
    struct SockAddrIb = "sockaddr_ib", 48 {
        family: u16 => "sib_family",
        pkey: U16 => "sib_pkey",
        flow_info: U32 => "sib_flowinfo",
        address: [u8; 16] = 8 => "sib_addr",
        service_id: U64 = 24 => "sib_sid",
        service_id_mask: U64 => "sib_sid_mask",
        scope_id: u64 => "sib_scope_id",
    }

    /// The request of `CREATE_ID`.
    struct CreateId = "rdma_ucm_create_id", 24 {
        /// Comes back in the id's events.
        uid: u64,
        response: u64,
        ps: u16 = 16,
        qp_type: u8,
        reserved: [u8; 5],
    }

    /// The response to `CREATE_ID`.
    struct CreateIdResp = "rdma_ucm_create_id_resp", 4 {
        id: u32,
    }

    /// The request of `DESTROY_ID`.
    struct DestroyId = "rdma_ucm_destroy_id", 16 {
        response: u64,
        id: u32,
        reserved: u32,
    }

    /// The response to `DESTROY_ID`.
    struct DestroyIdResp = "rdma_ucm_destroy_id_resp", 4 {
        events_reported: u32,
    }

    /// The request of `BIND_IP`.
    struct BindIp = "rdma_ucm_bind_ip", 40 {
        response: u64,
        addr: SockAddr,
        id: u32 = 36,
    }

    /// The request of `BIND`.
    struct Bind = "rdma_ucm_bind", 136 {
        id: u32,
        addr_size: u16,
        reserved: u16,
        addr: [u8; 128] = 8,
    }

    /// The request of `RESOLVE_IP`.
    struct ResolveIp = "rdma_ucm_resolve_ip", 64 {
        src_addr: SockAddr,
        dst_addr: SockAddr,
        id: u32 = 56,
        timeout_ms: u32,
    }

    /// The request of `RESOLVE_ADDR`.
    struct ResolveAddr = "rdma_ucm_resolve_addr", 272 {
        id: u32,
        timeout_ms: u32,
        src_size: u16,
        dst_size: u16,
        reserved: u32,
        src_addr: [u8; 128] = 16,
        dst_addr: [u8; 128],
    }

    /// The request of `RESOLVE_ROUTE`.
    struct ResolveRoute = "rdma_ucm_resolve_route", 8 {
        id: u32,
        timeout_ms: u32,
    }

    /// The request of `QUERY`, and of `QUERY_ROUTE`, which ignores `option`.
    struct Query = "rdma_ucm_query", 16 {
        response: u64,
        id: u32,
        option: u32,
    }

    /// A path record, unpacked.
    struct UserPathRec = "ib_user_path_rec", 64 {
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: U16 = 32,
        slid: U16,
        raw_traffic: u32,
        flow_label: U32,
        reversible: u32,
        mtu: u32,
        pkey: U16 = 52,
        hop_limit: u8,
        traffic_class: u8,
        numb_path: u8,
        sl: u8,
        mtu_selector: u8,
        rate_selector: u8,
        rate: u8,
        packet_life_time_selector: u8,
        packet_life_time: u8,
        preference: u8,
    }

    /// The response to `QUERY_ROUTE`.
    struct QueryRouteResp = "rdma_ucm_query_route_resp", 208 {
        /// Zero while the id is bound to no device.
        node_guid: U64,
        ib_route: [UserPathRec; 2],
        src_addr: SockAddr = 136,
        dst_addr: SockAddr,
        num_paths: u32 = 192,
        port_num: u8,
        reserved: [u8; 3],
        /// From Linux 5.8.
        ibdev_index: u32 = 200,
        reserved1: u32,
    }

    /// The response to `QUERY` of `ADDR` or `GID`.
    struct QueryAddrResp = "rdma_ucm_query_addr_resp", 280 {
        node_guid: U64,
        port_num: u8,
        reserved: u8,
        pkey: U16,
        src_size: u16,
        dst_size: u16,
        src_addr: [u8; 128] = 16,
        dst_addr: [u8; 128],
        ibdev_index: u32 = 272,
        reserved1: u32,
    }

    /// Opens the response to `QUERY` of `PATH`. As many [`PathRecData`] follow as there is room for.
    struct QueryPathResp = "rdma_ucm_query_path_resp", 8 {
        num_paths: u32,
        reserved: u32,
    }

    /// A path record, as the subnet administrator sends it.
    struct PathRecData = "ib_path_rec_data", 72 {
        flags: u32,
        reserved: u32,
        path_rec: [u8; 64],
    }

    /// What [`PathRecData`] holds. The top two bits of `mtu`, `rate` and `packetlifetime` are selectors.
    struct PathRecord = "ibv_path_record", 64 {
        service_id: U64,
        dgid: [u8; 16],
        sgid: [u8; 16],
        dlid: U16 = 40,
        slid: U16,
        flowlabel_hoplimit: U32,
        tclass: u8 = 48,
        reversible_numpath: u8,
        pkey: U16,
        qosclass_sl: U16,
        mtu: u8 = 54,
        rate: u8,
        packetlifetime: u8,
        preference: u8,
        reserved: [u8; 6],
    }

    /// What an event of a datagram service has in place of a [`ConnParam`].
    struct UdParam = "rdma_ucm_ud_param", 304 {
        qp_num: u32,
        qkey: u32,
        ah_attr: AhAttr,
        private_data: [u8; MAX_PRIVATE_DATA] = 40,
        private_data_len: u8,
        reserved: [u8; 7],
    }

    /// One end's terms for a connection. In an event they are the peer's, with the two depths
    /// swapped, so that they can be accepted as they are.
    struct ConnParam = "rdma_ucm_conn_param", 272 {
        qp_num: u32,
        qkey: u32,
        private_data: [u8; MAX_PRIVATE_DATA],
        private_data_len: u8 = 264,
        srq: u8,
        responder_resources: u8,
        initiator_depth: u8,
        flow_control: u8,
        retry_count: u8,
        rnr_retry_count: u8,
        valid: u8,
    }

    /// Enhanced connection establishment: a vendor's options. From Linux 5.8.
    struct Ece = "rdma_ucm_ece", 8 {
        vendor_id: u32,
        attr_mod: u32,
    }

    /// The request of `CONNECT`.
    struct Connect = "rdma_ucm_connect", 288 {
        conn_param: ConnParam,
        id: u32 = 272,
        reserved: u32,
        ece: Ece,
    }

    /// The request of `LISTEN`.
    struct Listen = "rdma_ucm_listen", 8 {
        id: u32,
        backlog: u32,
    }

    /// The request of `ACCEPT`. The end that connected sends its RTU by one that is not `valid`.
    struct Accept = "rdma_ucm_accept", 296 {
        uid: u64,
        conn_param: ConnParam,
        id: u32 = 280,
        reserved: u32,
        ece: Ece,
    }

    /// The request of `REJECT`.
    struct Reject = "rdma_ucm_reject", 264 {
        id: u32,
        private_data_len: u8,
        /// Zero stands for "consumer defined".
        reason: u8,
        reserved: [u8; 2],
        private_data: [u8; MAX_PRIVATE_DATA] = 8,
    }

    /// The request of `DISCONNECT`.
    struct Disconnect = "rdma_ucm_disconnect", 4 {
        id: u32,
    }

    /// The request of `INIT_QP_ATTR`, whose response is a [`QpAttr`].
    struct InitQpAttr = "rdma_ucm_init_qp_attr", 16 {
        response: u64,
        id: u32,
        qp_state: u32,
    }

    /// An address vector.
    struct AhAttr = "ib_uverbs_ah_attr", 32 {
        dgid: [u8; 16] => "grh.dgid",
        flow_label: u32 => "grh.flow_label",
        sgid_index: u8 => "grh.sgid_index",
        hop_limit: u8 => "grh.hop_limit",
        traffic_class: u8 => "grh.traffic_class",
        grh_reserved: u8 => "grh.reserved",
        dlid: u16 = 24,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
        reserved: u8,
    }

    /// What a queue pair needs for its next state. `qp_attr_mask` says which fields count.
    struct QpAttr = "ib_uverbs_qp_attr", 144 {
        qp_attr_mask: u32,
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        ah_attr: AhAttr = 40,
        alt_ah_attr: AhAttr,
        max_send_wr: u32 = 104,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        pkey_index: u16 = 124,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 5],
    }

    /// The request of `NOTIFY`, which passes on an asynchronous event of the queue pair.
    struct Notify = "rdma_ucm_notify", 8 {
        id: u32,
        event: u32,
    }

    /// The request of `GET_EVENT`.
    struct GetEvent = "rdma_ucm_get_event", 8 {
        response: u64,
    }

    /// The response to `GET_EVENT`. For `CONNECT_REQUEST`, `id` is new and `uid` is the listener's.
    struct EventResp = "rdma_ucm_event_resp", 336 {
        uid: u64,
        id: u32,
        event: u32,
        status: i32,
        conn: ConnParam = 20 => "param.conn",
        /// The rest of the union, which only datagrams use.
        unused: [u8; 32] => "param.ud.private_data[232]",
        reserved: u32 = 324,
        ece: Ece,
    }

    /// The request of `SET_OPTION`.
    struct SetOption = "rdma_ucm_set_option", 24 {
        optval: u64,
        id: u32,
        level: u32,
        optname: u32,
        optlen: u32,
    }

    /// The request of `MIGRATE_ID`, which goes to the channel that the id moves to.
    struct MigrateId = "rdma_ucm_migrate_id", 16 {
        response: u64,
        id: u32,
        /// The channel that it leaves.
        fd: u32,
    }

    /// The response to `MIGRATE_ID`.
    struct MigrateResp = "rdma_ucm_migrate_resp", 4 {
        events_reported: u32,
    }
}

impl SockAddr {
    /// The address, unless its family is neither IPv4 nor IPv6.
    pub fn get(&self) -> Option<SocketAddr> {
        let (port, flow_info) = (self.port.get(), self.flow_info.get());
        match self.family {
            family::INET => Some((Ipv4Addr::from(flow_info), port).into()),
            family::INET6 => {
                let ip = Ipv6Addr::from(self.address);
                Some(SocketAddrV6::new(ip, port, flow_info, self.scope_id).into())
            }
            _ => None,
        }
    }

    /// The start of a `struct sockaddr_storage`.
    pub fn from_storage(storage: &[u8; 128]) -> Self {
        Self::read_from_prefix(storage).map_or_else(|_| Self::default(), |(address, _)| address)
    }

    /// As a `struct sockaddr_storage`.
    pub fn to_storage(self) -> [u8; 128] {
        let mut storage = [0; 128];
        storage[..size_of::<Self>()].copy_from_slice(self.as_bytes());
        storage
    }
}

impl From<SocketAddr> for SockAddr {
    fn from(address: SocketAddr) -> Self {
        let port = address.port().into();
        match address {
            SocketAddr::V4(v4) => {
                let flow_info = v4.ip().to_bits().into();
                Self { family: family::INET, port, flow_info, ..Self::default() }
            }
            SocketAddr::V6(v6) => Self {
                family: family::INET6,
                port,
                flow_info: v6.flowinfo().into(),
                address: v6.ip().octets(),
                scope_id: v6.scope_id(),
            },
        }
    }
}

impl ConnParam {
    /// The private data. What comes from the wire is padded with zeroes to its message's room.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data[..self.private_data_len.into()]
    }
}
