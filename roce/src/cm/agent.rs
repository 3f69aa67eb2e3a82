//! A device's IDs, and the manager's traffic: what runs with no call from the application.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use bellpull_base::log;
use bellpull_hw_specs::roce::mad::{GSI_QKEY, GSI_QP, MAD_LEN};
use bellpull_hw_specs::ucma::port_space;
use slab::Slab;

use super::addressing::{Addressing, Resolution};
use super::channel::Queue;
use super::screening::{self, Refusal};
use super::{
    Arrival, Channel, Event, Handle, Incoming, Manager, Message, Output, Service, Transmit,
    Unreachable,
};
use crate::link::{Faulty, Lease, Link, Udp, Undelivered, is_ipv4};
use crate::packet::DatagramHeader;
use crate::{GsoBatch, LocalGid, Psn};

pub(super) const MAX_IDS: usize = 1 << 16;

/// How often a busy device looks at the manager's own sockets, at the cost of one system call.
const LOOK_INTERVAL: Duration = Duration::from_micros(250);

/// An end of a connection, or a listener: `struct rdma_cm_id`. Its number is used again after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub u32);

/// The kind of queue pair that an ID is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// RC.
    #[default]
    Reliable,
    /// UD. Connecting only asks the listener for the number and the Q_Key of its queue pair.
    Datagram,
}

/// An ID's settings. The one that a request makes starts with those of its listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdOptions {
    /// An `RDMA_PS_*` number.
    pub space: u16,
    /// The kind of queue pair.
    pub transport: Transport,
    /// Whether it may share its port with others that say so, until one of them listens.
    pub reuse_address: bool,
    /// Whether the address `::` leaves IPv4 out.
    pub only_ipv6: bool,
    /// The DSCP and ECN bits to propose.
    pub traffic_class: u8,
    /// The queue pairs' `timeout` to propose.
    pub ack_timeout: u8,
    /// The most that the path MTU may be.
    pub max_mtu: crate::Mtu,
    /// The partition key to propose.
    pub pkey: u16,
    /// For a listener: whether the IDs of its requests hear nothing until they accept, as in ucma.
    pub mutes_requests: bool,
}

impl Default for IdOptions {
    /// Linux's defaults, for a reliable connection.
    fn default() -> Self {
        Self {
            space: port_space::TCP,
            transport: Transport::Reliable,
            reuse_address: false,
            only_ipv6: false,
            traffic_class: 0,
            ack_timeout: 17,
            max_mtu: crate::Mtu::MAX,
            pkey: bellpull_hw_specs::roce::DEFAULT_PKEY,
            mutes_requests: false,
        }
    }
}

#[derive(Debug)]
pub(super) struct Entry {
    pub channel: Channel,
    pub options: IdOptions,
    pub stage: Stage,
    pub local: Option<SocketAddr>,
    pub remote: Option<SocketAddr>,
    /// The GID that it is tied to. A wildcard has none.
    pub gid: Option<LocalGid>,
    /// The UDP socket that stands for its port.
    pub port: Option<Lease>,
    /// The further sockets on which it is asked, or from which it asks.
    pub sockets: Vec<Lease>,
    pub is_muted: bool,
}

#[derive(Debug)]
pub(super) enum Stage {
    Idle,
    Bound,
    Listening {
        /// How many more requests may wait in the channel.
        room: u32,
        /// Each kind is logged once, so that a flood cannot fill the log.
        logged: BTreeSet<Refusal>,
    },
    Resolved(Resolution),
    Connecting(Handle),
    Abandoned,
}

impl Entry {
    pub fn new(channel: Channel, options: IdOptions) -> Self {
        let (local, remote, gid, port, sockets, is_muted) = Default::default();
        Self { channel, options, stage: Stage::Idle, local, remote, gid, port, sockets, is_muted }
    }

    /// Whether it is bound to every address that `ip` could be.
    pub fn covers(&self, ip: std::net::IpAddr) -> bool {
        self.local.is_some_and(|local| match local.ip().is_unspecified() {
            true => local.is_ipv4() == ip.is_ipv4() || local.is_ipv6() && !self.options.only_ipv6,
            false => local.ip() == ip,
        })
    }
}

/// Joins a [`Manager`] to a device's link, and to the IDs of its application.
#[derive(Debug)]
pub(crate) struct Agent {
    pub(super) manager: Manager,
    pub(super) addressing: Addressing,
    pub(super) ids: Slab<Entry>,
    pub(super) channels: Slab<Queue>,
    /// The IDs that are bound, by port space and port.
    pub(super) ports: BTreeSet<(u16, u16, Id)>,
    pub(super) owners: BTreeMap<Handle, Id>,
    /// Port 4791, for the connections whose peers answer there.
    well_known: BTreeMap<Handle, Option<Lease>>,
    batch: GsoBatch,
    next_look: Option<Instant>,
    /// Whether [`step`](Self::step) has anything to do, now or later.
    is_busy: bool,
    pub(crate) mads_sent: u64,
    pub(crate) mads_received: u64,
}

impl Agent {
    pub(crate) fn new(
        local: SocketAddr,
        gids: Vec<LocalGid>,
        options: &crate::Options,
    ) -> std::io::Result<Self> {
        let random = bellpull_base::os::random;
        Ok(Self {
            manager: Manager::new(random()?, local.port(), random()?),
            addressing: Addressing::new(local.ip(), gids, options.aliases.clone())?,
            ids: Slab::new(),
            channels: Slab::new(),
            ports: BTreeSet::new(),
            owners: BTreeMap::new(),
            well_known: BTreeMap::new(),
            batch: GsoBatch::new(),
            next_look: None,
            is_busy: false,
            mads_sent: 0,
            mads_received: 0,
        })
    }

    pub(crate) fn gids(&self) -> &[LocalGid] {
        &self.addressing.gids
    }

    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Whether it is time to look at the leased sockets. A packet there wakes a sleeping device,
    /// which then steps until this says yes.
    pub(crate) fn wants_look(&mut self, now: Instant) -> bool {
        let is_due = self.next_look.is_none_or(|next| next <= now);
        if is_due {
            self.next_look = Some(now + LOOK_INTERVAL);
        }
        is_due
    }

    /// Serves the timers, sends what is due, and returns when to do so again.
    pub(crate) fn step(&mut self, now: Instant, link: &mut Faulty<Udp>) -> Option<Instant> {
        self.manager.handle_timeout(now);
        self.flush(now, link);
        self.manager.poll_timeout()
    }

    /// The network could not deliver a request.
    pub(crate) fn handle_refusal(&mut self, now: Instant, undelivered: &Undelivered) {
        let &Undelivered { destination, errno, ref packet } = undelivered;
        let cause = (errno != libc::ECONNREFUSED).then_some(Unreachable::Network(errno));
        let asker = parse(packet).map(|request| Handle(request.sender));
        self.manager.handle_refusal(now, asker, destination, cause);
    }

    /// Takes a packet that is for none of the application's queue pairs.
    #[cold]
    pub(crate) fn handle_packet(
        &mut self,
        now: Instant,
        source: &Ipv6Addr,
        destination: &Ipv6Addr,
        slid: u16,
        packet: &[u8],
    ) {
        // A program that does not use rdma_cm answers nobody.
        if self.ids.is_empty() && self.manager.is_empty() {
            return;
        }
        // An IPv6 packet from anywhere can claim to be from ::ffff:127.0.0.1.
        if is_ipv4(source) != is_ipv4(destination) {
            return;
        }
        let Some((message, gid)) =
            parse(packet).zip(self.addressing.answering(destination).cloned())
        else {
            return;
        };
        self.mads_received += 1;
        self.is_busy = true;
        let arrival = Arrival { source: *source, slid, destination: gid.gid, ifindex: gid.ifindex };
        if self.manager.is_new_request(arrival, &message) {
            self.handle_request(now, arrival, destination, gid, message);
        } else {
            self.manager.handle_message(now, arrival, message);
        }
    }

    /// Gives a new request to its listener, or turns it away.
    fn handle_request(
        &mut self,
        now: Instant,
        arrival: Arrival,
        destination: &Ipv6Addr,
        gid: LocalGid,
        request: Message,
    ) {
        let service = screening::service_of(&request);
        let listener = service.and_then(|service| self.find_listener(service));
        let screen = || {
            let service = service.ok_or(Refusal::NobodyListens)?;
            screening::check_addresses(service, [&arrival.source, destination])?;
            let id = listener.ok_or(Refusal::NobodyListens)?;
            let entry = &self.ids[id.0 as usize];
            screening::check_terms(&request, arrival, entry.options.transport, gid.mtu)?;
            match entry.stage {
                Stage::Listening { room: 0, .. } => Err(Refusal::Backlog),
                _ if self.ids.len() >= MAX_IDS => Err(Refusal::NoIds),
                _ => Ok(id),
            }
        };
        let refusal = match screen() {
            Ok(listener) => match self.manager.handle_message(now, arrival, request) {
                Some(incoming) => return self.adopt(listener, incoming, gid),
                None => Refusal::Stale,
            },
            Err(refusal) => {
                if let Some(reason) = refusal.reason() {
                    self.manager.refuse(arrival, &request, reason);
                }
                refusal
            }
        };
        if let Some(Entry { stage: Stage::Listening { logged, .. }, local: Some(local), .. }) =
            listener.map(|id| &mut self.ids[id.0 as usize])
            && logged.insert(refusal)
        {
            let source = arrival.source.to_canonical();
            log!(WARN, "rdma_cm refuses a request from {source} for {local}: {refusal}");
        }
    }

    fn find_listener(&self, service: Service) -> Option<Id> {
        let mut bound = self.on_port(service.space, service.destination.port());
        let found = bound.find(|(_, entry)| {
            matches!(entry.stage, Stage::Listening { .. }) && entry.covers(service.destination.ip())
        });
        found.map(|(id, _)| id)
    }

    /// Gives a request its own ID.
    fn adopt(&mut self, listener: Id, incoming: Incoming, gid: LocalGid) {
        let Incoming { handle, service, terms } = incoming;
        let parent = &mut self.ids[listener.0 as usize];
        if let Stage::Listening { room, .. } = &mut parent.stage {
            *room -= 1;
        }
        let scoped = |mut address: SocketAddr| {
            if let SocketAddr::V6(address) = &mut address
                && address.ip().is_unicast_link_local()
            {
                address.set_scope_id(gid.ifindex);
            }
            Some(address)
        };
        let entry = Entry {
            stage: Stage::Connecting(handle),
            local: scoped(service.destination),
            remote: scoped(service.source),
            // The client asks there until it has our answer, even if the listener goes first.
            sockets: parent.port.iter().chain(&parent.sockets).cloned().collect(),
            gid: Some(gid),
            ..Entry::new(parent.channel, parent.options)
        };
        let id = Id(self.ids.insert(entry) as u32);
        self.owners.insert(handle, id);
        self.post(id, Event::Request { listener, terms });
        let entry = &mut self.ids[id.0 as usize];
        entry.is_muted = entry.options.mutes_requests;
    }

    pub(super) fn on_port(&self, space: u16, port: u16) -> impl Iterator<Item = (Id, &Entry)> {
        let bound = self.ports.range((space, port, Id(0))..=(space, port, Id(u32::MAX)));
        bound.map(|&(.., id)| (id, &self.ids[id.0 as usize]))
    }

    pub(super) fn post(&mut self, id: Id, event: Event) {
        if let Some(entry) = self.ids.get(id.0 as usize).filter(|entry| !entry.is_muted) {
            self.channels[entry.channel.0].push(id, event);
        }
    }

    /// Does all that the manager asks.
    pub(super) fn flush(&mut self, now: Instant, link: &mut Faulty<Udp>) {
        while let Some(output) = self.manager.poll_output() {
            match output {
                Output::Transmit(transmit) => self.transmit(now, link, &transmit),
                Output::Event(handle, event) => {
                    if self.manager.agreement(handle).is_some_and(|it| it.path.dlid != 0) {
                        self.well_known.remove(&handle);
                    }
                    if let Some((place, agreement)) =
                        self.manager.found_at(handle).zip(self.manager.agreement(handle))
                    {
                        self.addressing.warn_of_stranger(place, agreement.path.destination);
                    }
                    if let Some(id) = self.end_search(handle) {
                        self.post(id, event);
                    }
                }
                Output::Closed(handle) => {
                    self.well_known.remove(&handle);
                    self.end_search(handle);
                }
            }
        }
        self.is_busy = self.manager.poll_timeout().is_some() || !link.inner().leases.is_empty();
    }

    /// Closes the sockets that only a connection's request needed, and returns its ID.
    fn end_search(&mut self, handle: Handle) -> Option<Id> {
        let id = *self.owners.get(&handle)?;
        self.ids[id.0 as usize].sockets.clear();
        Some(id)
    }

    fn transmit(&mut self, now: Instant, link: &mut Faulty<Udp>, transmit: &Transmit) {
        let Transmit { route, pkey, message, awaits_4791 } = transmit;
        if let Some(handle) = awaits_4791.filter(|handle| !self.well_known.contains_key(handle)) {
            match link
                .inner_mut()
                .lease_well_known(*route.source.ip(), route.destination.scope_id())
            {
                Ok(lease) => _ = self.well_known.insert(handle, lease),
                Err(error) => {
                    log!(DEBUG, %error, "cannot bind port 4791, where {} answers", route.destination.ip());
                    return self.manager.handle_refusal(
                        now,
                        Some(handle),
                        route.destination,
                        Some(Unreachable::PortHeld),
                    );
                }
            }
        }
        let header = header_of_mad(*pkey, Psn::new(self.mads_sent as u32));
        let len = header.packet_len(MAD_LEN);
        self.batch.clear();
        self.batch.accepts_route(route);
        if let Some(packet) = self.batch.reserve(len) {
            header.emit(packet, MAD_LEN).copy_from_slice(&message.emit());
            self.batch.commit(len);
        }
        // To the protocol, a MAD that a full socket does not take is one more that is lost.
        link.send(now, &mut self.batch);
        self.mads_sent += 1;
        self.next_look = None;
    }
}

fn header_of_mad(pkey: u16, psn: Psn) -> DatagramHeader {
    let (dest_qp, source_qp, qkey) = (GSI_QP, GSI_QP, GSI_QKEY);
    DatagramHeader { pkey, dest_qp, psn, solicited: false, qkey, source_qp, immediate: None }
}

/// The MAD in a packet.
fn parse(packet: &[u8]) -> Option<Message> {
    let (header, payload) = DatagramHeader::parse(packet)?;
    Message::parse(payload).filter(|_| (header.dest_qp, header.qkey) == (GSI_QP, GSI_QKEY))
}

#[cfg(test)]
mod tests;
