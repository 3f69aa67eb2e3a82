//! The connection manager's MADs as values.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bellpull_hw_specs::roce::mad::{self, IpHeader, MAD_LEN, MESSAGE_LEN, MadHeader, attribute};
use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::Psn;

/// The most private data in a request for a connection.
pub const MAX_REQUEST_DATA: usize = 92 - size_of::<IpHeader>();
/// The most private data in its acceptance.
pub const MAX_ACCEPT_DATA: usize = 196;
/// The most private data in its rejection.
pub const MAX_REJECT_DATA: usize = 148;
/// The most private data in a look-up of a datagram service.
pub(super) const MAX_LOOKUP_DATA: usize = 216 - size_of::<IpHeader>();
/// The most private data in the answer to one.
pub(super) const MAX_ANSWER_DATA: usize = 136;

/// What one end tells the other of its queue pair. A datagram service uses only `qpn`, `qkey` and
/// `private_data`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// Its number.
    pub qpn: u32,
    /// Its Q_Key.
    pub qkey: u32,
    /// How many of the other end's reads and atomics it can have outstanding.
    pub responder_resources: u8,
    /// How many of its own it will have outstanding.
    pub initiator_depth: u8,
    /// The `retry_cnt` of both ends, up to 7. Only the end that connects has a say.
    pub retries: u8,
    /// The `rnr_retry` of the *other* end, up to 7.
    pub rnr_retries: u8,
    /// Whether its ACKs carry credits.
    pub flow_control: bool,
    /// Whether it receives from a shared queue.
    pub srq: bool,
    /// The application's own bytes. The wire has no length for them, so they arrive padded with
    /// zeroes to the room that their message has.
    pub private_data: Vec<u8>,
}

/// What a request asks for: a port in a port space, and the two ends as the application named them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Service {
    /// An `RDMA_PS_*` number.
    pub space: u16,
    /// The end that asks.
    pub source: SocketAddr,
    /// The end that listens. Its family is that of `source`.
    pub destination: SocketAddr,
}

/// The path that a request proposes for both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Proposal {
    /// The code of the path MTU, which may be invalid.
    pub mtu: u8,
    /// Both queue pairs' `timeout`.
    pub ack_timeout: u8,
    /// DSCP and ECN bits.
    pub traffic_class: u8,
    /// 20 bits.
    pub flow_label: u32,
    /// The partition key.
    pub pkey: u16,
}

/// A REQ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    /// `None` if its service is not named by IP address.
    pub service: Option<Service>,
    /// The sender's GUID.
    pub guid: u64,
    /// The sender's LID, which for a software device is its UDP port.
    pub lid: u16,
    /// The sender's GID and the receiver's.
    pub gids: [Ipv6Addr; 2],
    /// Whether it asks for RC, and not UC, RD or XRC.
    pub is_reliable: bool,
    /// The first PSN that the sender expects.
    pub psn: Psn,
    /// The path.
    pub path: Proposal,
    /// The sender's queue pair.
    pub terms: Terms,
}

/// Which message an MRA or a REJ refers to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Subject {
    Req = 0,
    Rep = 1,
    Other = 2,
}

/// What a MAD says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "named as in `hw_specs::roce::mad`")]
pub enum Body {
    Req(Request),
    Mra { subject: Subject, service_timeout: u8 },
    Rej { subject: Subject, reason: u16, guid: u64, private_data: Vec<u8> },
    Rep { guid: u64, psn: Psn, terms: Terms },
    Rtu,
    Dreq { remote_qpn: u32 },
    Drep,
    SidrReq { service: Option<Service>, pkey: u16, private_data: Vec<u8> },
    SidrRep { service_id: u64, status: u8, terms: Terms },
}

/// A MAD.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// An answer repeats that of its question.
    pub transaction: u64,
    /// The sender's communication ID, or 0.
    pub sender: u32,
    /// The receiver's, or 0 while the sender does not know it.
    pub receiver: u32,
    /// The rest.
    pub body: Body,
}

/// A REQ asks the peer to wait 4.096 µs × 2^17, or 537 ms, for each answer, and to try 16 times.
const RESPONSE_TIMEOUT: u8 = 17;
const CM_RETRIES: u8 = 15;
pub(super) const HOP_LIMIT: u8 = 64;

impl Message {
    /// Returns `None` for a MAD of another class or version, and for one that moves a path.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, rest) = MadHeader::read_from_prefix(bytes).ok()?;
        let rest: [u8; MESSAGE_LEN] = rest.try_into().ok().filter(|_| header.is_cm())?;
        let ids: mad::Confirmation = transmute!(rest);
        let (mut sender, mut receiver) = (ids.local_id.get(), ids.remote_id.get());
        let subject =
            |bits: u8| [Subject::Req, Subject::Rep, Subject::Other].get(usize::from(bits >> 6));
        let body = match header.attribute.get() {
            attribute::REQ => {
                receiver = 0;
                Body::Req(Request::parse(&transmute!(rest)))
            }
            attribute::MRA => {
                let mra: mad::Mra = transmute!(rest);
                let service_timeout = mra.service_timeout >> 3;
                Body::Mra { subject: *subject(mra.message)?, service_timeout }
            }
            attribute::REJ => {
                let rej: mad::Rej = transmute!(rest);
                let is_timeout = rej.reason == mad::reason::TIMEOUT;
                let guid = u64::from_be_bytes(*rej.information.first_chunk()?);
                Body::Rej {
                    subject: *subject(rej.message)?,
                    reason: rej.reason.get(),
                    guid: if is_timeout { guid } else { 0 },
                    private_data: rej.private_data.into(),
                }
            }
            attribute::REP => {
                let rep: mad::Rep = transmute!(rest);
                let terms = Terms {
                    qpn: rep.qpn.get() >> 8,
                    responder_resources: rep.responder_resources,
                    initiator_depth: rep.initiator_depth,
                    rnr_retries: rep.rnr_retries_and_srq >> 5,
                    flow_control: rep.ack_delay_and_failover_and_flow_control & 1 != 0,
                    srq: rep.rnr_retries_and_srq & 0x10 != 0,
                    private_data: rep.private_data.into(),
                    ..Terms::default()
                };
                Body::Rep { guid: rep.guid.get(), psn: Psn::new(rep.psn.get() >> 8), terms }
            }
            attribute::RTU => Body::Rtu,
            attribute::DREQ => {
                let dreq: mad::Dreq = transmute!(rest);
                Body::Dreq { remote_qpn: dreq.remote_qpn.get() >> 8 }
            }
            attribute::DREP => Body::Drep,
            attribute::SIDR_REQ => {
                let req: mad::SidrReq = transmute!(rest);
                let (service, private_data) =
                    Service::parse(req.service_id.get(), &req.private_data);
                receiver = 0;
                Body::SidrReq { service, pkey: req.pkey.get(), private_data }
            }
            attribute::SIDR_REP => {
                let rep: mad::SidrRep = transmute!(rest);
                let terms = Terms {
                    qpn: rep.qpn.get() >> 8,
                    qkey: rep.qkey.get(),
                    private_data: rep.private_data.into(),
                    ..Terms::default()
                };
                (sender, receiver) = (0, rep.request_id.get());
                Body::SidrRep { service_id: rep.service_id.get(), status: rep.status, terms }
            }
            _ => return None,
        };
        Some(Self { transaction: header.transaction.get(), sender, receiver, body })
    }

    /// The MAD. Private data that is too long is cut short.
    pub fn emit(&self) -> [u8; MAD_LEN] {
        let (local_id, remote_id) = (self.sender.into(), self.receiver.into());
        let confirmation = mad::Confirmation { local_id, remote_id, ..Default::default() };
        let (attribute, rest): (u16, [u8; MESSAGE_LEN]) = match &self.body {
            Body::Req(request) => (attribute::REQ, transmute!(request.emit(self.sender))),
            &Body::Mra { subject, service_timeout } => {
                let (message, service_timeout) = ((subject as u8) << 6, service_timeout << 3);
                let mra = mad::Mra {
                    local_id,
                    remote_id,
                    message,
                    service_timeout,
                    ..Default::default()
                };
                (attribute::MRA, transmute!(mra))
            }
            Body::Rej { subject, reason, guid, private_data } => {
                let guid = guid.to_be_bytes();
                let information = if *reason == mad::reason::TIMEOUT { &guid[..] } else { &[] };
                let rej = mad::Rej {
                    local_id,
                    remote_id,
                    message: (*subject as u8) << 6,
                    information_len: (information.len() as u8) << 1,
                    reason: (*reason).into(),
                    information: padded(information),
                    private_data: padded(private_data),
                };
                (attribute::REJ, transmute!(rej))
            }
            Body::Rep { guid, psn, terms } => {
                let rep = mad::Rep {
                    local_id,
                    remote_id,
                    qpn: (terms.qpn << 8).into(),
                    psn: (psn.get() << 8).into(),
                    responder_resources: terms.responder_resources,
                    initiator_depth: terms.initiator_depth,
                    ack_delay_and_failover_and_flow_control: terms.flow_control.into(),
                    rnr_retries_and_srq: terms.rnr_retries.min(7) << 5 | u8::from(terms.srq) << 4,
                    guid: (*guid).into(),
                    private_data: padded(&terms.private_data),
                    ..Default::default()
                };
                (attribute::REP, transmute!(rep))
            }
            Body::Rtu => (attribute::RTU, transmute!(confirmation)),
            Body::Dreq { remote_qpn } => {
                let remote_qpn = (remote_qpn << 8).into();
                let dreq = mad::Dreq { local_id, remote_id, remote_qpn, ..Default::default() };
                (attribute::DREQ, transmute!(dreq))
            }
            Body::Drep => (attribute::DREP, transmute!(confirmation)),
            Body::SidrReq { service, pkey, private_data } => {
                let req = mad::SidrReq {
                    request_id: local_id,
                    pkey: (*pkey).into(),
                    reserved: 0.into(),
                    service_id: service.map_or(0, Service::id).into(),
                    private_data: Service::emit(*service, private_data),
                };
                (attribute::SIDR_REQ, transmute!(req))
            }
            Body::SidrRep { service_id, status, terms } => {
                let rep = mad::SidrRep {
                    request_id: remote_id,
                    status: *status,
                    qpn: (terms.qpn << 8).into(),
                    service_id: (*service_id).into(),
                    qkey: terms.qkey.into(),
                    private_data: padded(&terms.private_data),
                    ..Default::default()
                };
                (attribute::SIDR_REP, transmute!(rep))
            }
        };
        padded(&[MadHeader::new(attribute, self.transaction).as_bytes(), &rest].concat())
    }
}

impl Request {
    fn parse(req: &mad::Req) -> Self {
        let (service, private_data) = Service::parse(req.service_id.get(), &req.private_data);
        Self {
            service,
            guid: req.guid.get(),
            lid: req.primary.local_lid.get(),
            gids: [req.primary.local_gid.into(), req.primary.remote_gid.into()],
            is_reliable: req.timeout_and_transport_and_flow_control & 0b110 == 0,
            psn: Psn::new(req.psn_and_timeout_and_retries.get() >> 8),
            path: Proposal {
                mtu: req.mtu_and_rdc_and_rnr_retries >> 4,
                ack_timeout: req.primary.ack_timeout >> 3,
                traffic_class: req.primary.traffic_class,
                flow_label: req.primary.flow_label_and_rate.get() >> 12,
                pkey: req.pkey.get(),
            },
            terms: Terms {
                qpn: req.qpn_and_responder_resources.get() >> 8,
                qkey: 0,
                responder_resources: req.qpn_and_responder_resources.get() as u8,
                initiator_depth: req.local_eecn_and_initiator_depth.get() as u8,
                retries: req.psn_and_timeout_and_retries.get() as u8 & 7,
                rnr_retries: req.mtu_and_rdc_and_rnr_retries & 7,
                flow_control: req.timeout_and_transport_and_flow_control & 1 != 0,
                srq: req.cm_retries_and_srq_and_extended_transport & 8 != 0,
                private_data,
            },
        }
    }

    fn emit(&self, local_id: u32) -> mad::Req {
        let Self { path, terms, .. } = self;
        let timeout = RESPONSE_TIMEOUT << 3;
        let transport = u8::from(!self.is_reliable) << 1;
        let word = |high: u32, low: u8| (high << 8 | u32::from(low)).into();
        mad::Req {
            local_id: local_id.into(),
            service_id: self.service.map_or(0, Service::id).into(),
            guid: self.guid.into(),
            qpn_and_responder_resources: word(terms.qpn, terms.responder_resources),
            local_eecn_and_initiator_depth: word(0, terms.initiator_depth),
            timeout_and_transport_and_flow_control: timeout
                | transport
                | u8::from(terms.flow_control),
            psn_and_timeout_and_retries: word(self.psn.get(), timeout | terms.retries.min(7)),
            pkey: path.pkey.into(),
            mtu_and_rdc_and_rnr_retries: path.mtu << 4 | terms.rnr_retries.min(7),
            cm_retries_and_srq_and_extended_transport: CM_RETRIES << 4 | u8::from(terms.srq) << 3,
            primary: mad::ReqPath {
                local_lid: self.lid.into(),
                remote_lid: mad::PERMISSIVE_LID.into(),
                local_gid: self.gids[0].octets(),
                remote_gid: self.gids[1].octets(),
                flow_label_and_rate: (path.flow_label << 12).into(),
                traffic_class: path.traffic_class,
                hop_limit: HOP_LIMIT,
                service_level_and_subnet_local: 0,
                ack_timeout: path.ack_timeout << 3,
            },
            private_data: Service::emit(self.service, &terms.private_data),
            ..Default::default()
        }
    }
}

impl Service {
    /// The service ID.
    pub fn id(self) -> u64 {
        u64::from(self.space) << 16 | u64::from(self.destination.port())
    }

    /// Splits a request's private data into the service that it names and the application's part.
    fn parse(id: u64, private_data: &[u8]) -> (Option<Self>, Vec<u8>) {
        let (header, rest) = IpHeader::read_from_prefix(private_data).unwrap_or_default();
        let address = |bytes: [u8; 16], port| {
            let ip: IpAddr = match header.ip_version >> 4 {
                4 => Ipv4Addr::from(*bytes.last_chunk::<4>()?).into(),
                6 => Ipv6Addr::from(bytes).into(),
                _ => return None,
            };
            Some(SocketAddr::new(ip, port))
        };
        let service = || {
            Some(Self {
                space: u16::try_from(id >> 16).ok().filter(|_| header.version == 0)?,
                source: address(header.source, header.source_port.get())?,
                destination: address(header.destination, id as u16)?,
            })
        };
        (service(), rest.into())
    }

    fn emit<const N: usize>(service: Option<Self>, private_data: &[u8]) -> [u8; N] {
        let bytes = |address: SocketAddr| match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_compatible().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let header = service.map_or_else(IpHeader::default, |service| IpHeader {
            version: 0,
            ip_version: if service.destination.is_ipv4() { 4 << 4 } else { 6 << 4 },
            source_port: service.source.port().into(),
            source: bytes(service.source),
            destination: bytes(service.destination),
        });
        padded(&[header.as_bytes(), private_data].concat())
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}
