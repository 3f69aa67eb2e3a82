//! All the connections of a device: which one a MAD is for, and whose timer is next.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{Ipv6Addr, SocketAddrV6};
use std::time::Instant;

use bellpull_hw_specs::roce::DEFAULT_PKEY;
use bellpull_hw_specs::roce::mad::reason;

use super::connection::{Connection, Context, fits, lookup_status};
use super::message::{MAX_LOOKUP_DATA, MAX_REQUEST_DATA};
use super::{
    Agreement, Body, Error, Event, Message, Proposal, Request, Search, Service, State, Subject,
    Terms, Unreachable,
};
use crate::{Mtu, Path, Psn, Route};

/// How many connections are remembered after their release. The oldest makes room for the next.
const MAX_RELEASED: usize = 4096;

/// A connection's name, which is also its communication ID on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Handle(pub(super) u32);

/// How a MAD came.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The sender's GID.
    pub source: Ipv6Addr,
    /// Its UDP source port, or 0 if the MAD came to or from port 4791.
    pub slid: u16,
    /// The GID to answer from.
    pub destination: Ipv6Addr,
    /// The interface of that GID.
    pub ifindex: u32,
}

impl Arrival {
    fn path_back(&self) -> Path {
        Path {
            ifindex: self.ifindex,
            ..Path::new(self.destination, self.source, self.slid, 0, Mtu::MIN)
        }
    }
}

/// A new request, whose connection the caller keeps until it [releases](Manager::release) it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Incoming {
    pub handle: Handle,
    pub service: Service,
    pub terms: Terms,
}

/// A MAD to send.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// Its IP and UDP headers.
    pub route: Route,
    /// Its partition key.
    pub pkey: u16,
    /// The MAD.
    pub message: Message,
    /// The connection that needs port 4791 of the source address from now on, to hear its peer.
    pub awaits_4791: Option<Handle>,
}

/// What a manager asks of its owner.
#[derive(Clone, Debug)]
pub enum Output {
    /// To send this.
    Transmit(Box<Transmit>),
    /// To tell the application this.
    Event(Handle, Event),
    /// To free what it has kept for this connection, which will send no more by itself.
    Closed(Handle),
}

#[derive(Debug, Default)]
pub(super) struct Outbox(VecDeque<Output>);

impl Outbox {
    pub fn transmit(&mut self, transmit: Transmit) {
        self.0.push_back(Output::Transmit(Box::new(transmit)));
    }

    pub fn event(&mut self, handle: Handle, event: Event) {
        self.0.push_back(Output::Event(handle, event));
    }

    pub fn closed(&mut self, handle: Handle) {
        self.0.push_back(Output::Closed(handle));
    }
}

/// A queue pair of a peer: its address, its device's GUID and its number.
type PeerQp = (Ipv6Addr, u64, u32);

/// The communication management protocol, with no socket and no clock.
///
/// After any call, take [`poll_output`](Self::poll_output) until it is empty, and arrange to call
/// [`handle_timeout`](Self::handle_timeout) at [`poll_timeout`](Self::poll_timeout).
///
/// A peer can make it hold only the connections that the caller keeps, and a fixed number more.
#[derive(Debug)]
pub struct Manager {
    guid: u64,
    udp_port: u16,
    /// Hashes a secret and a count into IDs and PSNs, which a peer then cannot predict.
    random: DefaultHasher,
    connections: BTreeMap<Handle, Connection>,
    /// Those that a peer asked for, by its address and its ID. A repeated request is found here.
    requests: BTreeMap<(Ipv6Addr, u32), Handle>,
    peer_qps: BTreeMap<PeerQp, Handle>,
    timers: BTreeSet<(Instant, Handle)>,
    released: VecDeque<Handle>,
    outbox: Outbox,
}

impl Manager {
    /// The manager of a device with this GUID, which listens on `udp_port`.
    pub fn new(guid: u64, udp_port: u16, secret: u64) -> Self {
        let mut random = DefaultHasher::new();
        secret.hash(&mut random);
        Self {
            guid,
            udp_port,
            random,
            connections: BTreeMap::new(),
            requests: BTreeMap::new(),
            peer_qps: BTreeMap::new(),
            timers: BTreeSet::new(),
            released: VecDeque::new(),
            outbox: Outbox::default(),
        }
    }

    pub(super) fn set_guid(&mut self, guid: u64) {
        self.guid = guid;
    }

    /// Whether it remembers nothing.
    pub fn is_empty(&self) -> bool {
        self.connections.is_empty()
            && self.requests.is_empty()
            && self.peer_qps.is_empty()
            && self.timers.is_empty()
    }

    /// How far a connection has come.
    pub fn state(&self, handle: Handle) -> Option<State> {
        self.connections.get(&handle).map(|connection| connection.state)
    }

    /// What its ends have agreed on. In `ReqSent`, only what we have proposed is there.
    pub fn agreement(&self, handle: Handle) -> Option<Agreement> {
        self.connections.get(&handle).map(|connection| connection.agreement)
    }

    /// The place at which a request of ours found its listener.
    pub(super) fn found_at(&self, handle: Handle) -> Option<SocketAddrV6> {
        self.connections.get(&handle)?.found_at
    }

    /// The UDP port of the device that has this queue pair, if a connection to it has told us.
    pub fn peer_udp_port(&self, address: Ipv6Addr, qpn: u32) -> Option<u16> {
        let mut theirs = self.peer_qps.range((address, 0, 0)..=(address, u64::MAX, u32::MAX));
        let (_, handle) = theirs.find(|((.., number), _)| *number == qpn)?;
        Some(self.agreement(*handle)?.path.dlid)
    }

    /// Asks for a connection.
    pub fn connect(
        &mut self,
        now: Instant,
        search: Search,
        service: Service,
        path: Proposal,
        terms: &Terms,
    ) -> Result<Handle, Error> {
        fits(&terms.private_data, MAX_REQUEST_DATA)?;
        let agreement = Agreement {
            responder_resources: terms.responder_resources,
            initiator_depth: terms.initiator_depth,
            retries: terms.retries.min(7),
            ..self.draft(path_of(&search), path)
        };
        let request = Request {
            service: Some(service),
            guid: self.guid,
            lid: self.udp_port,
            gids: [agreement.path.source, agreement.path.destination],
            is_reliable: true,
            psn: agreement.recv_psn,
            path,
            terms: terms.clone(),
        };
        Ok(self.ask(now, agreement, search, Body::Req(request)))
    }

    /// Asks which queue pair serves a datagram service.
    pub fn look_up(
        &mut self,
        now: Instant,
        search: Search,
        service: Service,
        path: Proposal,
        private_data: &[u8],
    ) -> Result<Handle, Error> {
        fits(private_data, MAX_LOOKUP_DATA)?;
        let (service, private_data) = (Some(service), private_data.into());
        let agreement = self.draft(path_of(&search), path);
        Ok(self.ask(
            now,
            agreement,
            search,
            Body::SidrReq { service, pkey: path.pkey, private_data },
        ))
    }

    /// Accepts a request.
    pub fn accept(&mut self, now: Instant, handle: Handle, terms: &Terms) -> Result<(), Error> {
        self.update(now, handle, |it, cx| it.accept(cx, terms)).ok_or(Error::Unknown)?
    }

    /// Confirms a reply, once the queue pair is ready. At the end that accepted, it says that the
    /// peer's first packet has come, which is as good as the RTU.
    pub fn establish(&mut self, now: Instant, handle: Handle) -> Result<(), Error> {
        self.update(now, handle, Connection::establish).ok_or(Error::Unknown)?
    }

    /// Rejects a request or a reply, or withdraws our own.
    pub fn reject(
        &mut self,
        now: Instant,
        handle: Handle,
        reason: u16,
        private_data: &[u8],
    ) -> Result<(), Error> {
        self.update(now, handle, |it, cx| it.reject(cx, reason, private_data))
            .ok_or(Error::Unknown)?
    }

    /// Asks to disconnect, or answers the peer's asking. In any other state it does nothing.
    pub fn disconnect(&mut self, now: Instant, handle: Handle) {
        self.update(now, handle, Connection::disconnect);
    }

    /// Lets go of a connection. Its peer is told in the way that fits, and no event follows.
    pub fn release(&mut self, now: Instant, handle: Handle) {
        self.update(now, handle, Connection::release);
        self.released.push_back(handle);
        if self.released.len() > MAX_RELEASED
            && let Some(oldest) = self.released.pop_front()
            && self.connections.get(&oldest).is_some_and(|it| it.is_released)
        {
            self.forget(oldest);
        }
    }

    /// Whether a MAD is a request, and repeats none that we know.
    pub fn is_new_request(&self, arrival: Arrival, message: &Message) -> bool {
        matches!(message.body, Body::Req(_) | Body::SidrReq { .. })
            && self.addressee(arrival, message).is_none()
    }

    /// Rejects a new request, which changes nothing here. The answer goes to the port that the
    /// request came from, and not to one that it names.
    pub fn refuse(&mut self, arrival: Arrival, request: &Message, reason: u16) {
        let body = match request.body {
            Body::SidrReq { service, .. } => Body::SidrRep {
                service_id: service.map_or(0, Service::id),
                status: lookup_status(reason),
                terms: Terms::default(),
            },
            _ => self.rejection(Subject::Req, reason),
        };
        self.answer(arrival.path_back(), request, body);
    }

    /// The connection that a MAD belongs to.
    fn addressee(&self, arrival: Arrival, message: &Message) -> Option<Handle> {
        let handle = match message.receiver {
            0 => *self.requests.get(&(arrival.source, message.sender))?,
            id => Handle(id),
        };
        self.connections.get(&handle)?.admits(arrival, message).then_some(handle)
    }

    /// Takes in a MAD, and returns the request that it makes, if that is new and not stale.
    ///
    /// A [new request](Self::is_new_request) can end a stale connection. So pass on only those that
    /// a listener would take, and [`refuse`](Self::refuse) the others.
    pub fn handle_message(
        &mut self,
        now: Instant,
        arrival: Arrival,
        message: Message,
    ) -> Option<Incoming> {
        let Some(handle) = self.addressee(arrival, &message) else {
            return self.handle_stranger(now, arrival, message);
        };
        if let Body::Rep { guid, terms, .. } = &message.body
            && self.state(handle) == Some(State::ReqSent)
            && self.end_stale(now, (arrival.source, *guid, terms.qpn))
        {
            // Both ends get the same rejection.
            let body = self.rejection(Subject::Rep, reason::STALE_CONNECTION);
            self.answer(arrival.path_back(), &message, body.clone());
            self.update(now, handle, |it, cx| {
                it.handle_message(cx, arrival, Message { body, ..message })
            });
            return None;
        }
        self.update(now, handle, |it, cx| it.handle_message(cx, arrival, message));
        None
    }

    /// Takes a MAD that belongs to no connection.
    fn handle_stranger(
        &mut self,
        now: Instant,
        arrival: Arrival,
        message: Message,
    ) -> Option<Incoming> {
        let path = arrival.path_back();
        let answer = match &message.body {
            Body::Req(request) => return self.admit(now, arrival, &message, request),
            &Body::SidrReq { service, pkey, ref private_data } => {
                let service = service?;
                let proposal =
                    Proposal { mtu: 1, ack_timeout: 0, traffic_class: 0, flow_label: 0, pkey };
                let agreement = self.draft(path, proposal);
                let handle = self.add_passive(agreement, &message, Some(service));
                let terms = Terms { private_data: private_data.clone(), ..Terms::default() };
                return Some(Incoming { handle, service, terms });
            }
            // Without an answer, either would be repeated until its sender gave up.
            Body::Rep { .. } => self.rejection(Subject::Rep, reason::INVALID_COMM_ID),
            Body::Dreq { .. } => Body::Drep,
            _ => return None,
        };
        self.answer(path, &message, answer);
        None
    }

    /// Makes a connection for a new REQ, unless its queue pair is in one already.
    fn admit(
        &mut self,
        now: Instant,
        arrival: Arrival,
        message: &Message,
        request: &Request,
    ) -> Option<Incoming> {
        let (Request { terms, guid, .. }, service) = (request, request.service?);
        if self.end_stale(now, (arrival.source, *guid, terms.qpn)) {
            self.refuse(arrival, message, reason::STALE_CONNECTION);
            return None;
        }
        // A request leaves from a socket of its own, so its source port is not its device's.
        let dlid = if arrival.slid == 0 { 0 } else { request.lid };
        let path = Path { dlid, ..arrival.path_back() };
        let agreement = Agreement {
            peer_guid: *guid,
            send_psn: request.psn,
            responder_resources: terms.initiator_depth,
            initiator_depth: terms.responder_resources,
            retries: terms.retries,
            rnr_retries: terms.rnr_retries,
            ..self.draft(Path { dest_qp: terms.qpn, ..path }, request.path)
        };
        let handle = self.add_passive(agreement, message, None);
        Some(Incoming { handle, service, terms: terms.clone() })
    }

    /// A peer that offers a queue pair again has forgotten its earlier connection. This ends that
    /// one if it is established, and returns whether there was one (12.9.8.3).
    fn end_stale(&mut self, now: Instant, qp: PeerQp) -> bool {
        let Some(&handle) = self.peer_qps.get(&qp) else { return false };
        if self.state(handle) == Some(State::Established) {
            self.disconnect(now, handle);
        }
        true
    }

    /// The request of `asker` could not be delivered to `destination`. With no `cause`, that port
    /// is closed.
    ///
    /// A router need not return enough of a packet to name its `asker`. Its word then stands for
    /// all who ask there.
    pub fn handle_refusal(
        &mut self,
        now: Instant,
        asker: Option<Handle>,
        destination: SocketAddrV6,
        cause: Option<Unreachable>,
    ) {
        let everybody = || self.timers.iter().map(|&(_, handle)| handle).collect();
        for handle in asker.map_or_else(everybody, |handle| vec![handle]) {
            self.update(now, handle, |it, cx| it.handle_refusal(cx, destination, cause));
        }
    }

    /// Serves the timers that have expired.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(&(_, handle)) = self.timers.first().filter(|&&(deadline, _)| deadline <= now)
        {
            let is_done = self.update(now, handle, |it, cx| {
                it.handle_timeout(cx);
                it.is_released && it.deadline.is_none()
            });
            if is_done == Some(true) {
                self.forget(handle);
            }
        }
    }

    /// When the next timer expires.
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timers.first().map(|&(deadline, _)| deadline)
    }

    /// The next thing that it asks of its owner.
    pub fn poll_output(&mut self) -> Option<Output> {
        self.outbox.0.pop_front()
    }

    /// Whether any peer has yet to answer our asking to disconnect.
    pub fn is_disconnecting(&self) -> bool {
        self.timers.iter().any(|&(_, handle)| self.state(handle) == Some(State::DreqSent))
    }

    pub(super) fn random(&mut self) -> u32 {
        self.random.write_u8(0);
        self.random.finish() as u32
    }

    fn new_handle(&mut self) -> Handle {
        loop {
            let handle = Handle(self.random());
            if handle.0 != 0 && !self.connections.contains_key(&handle) {
                return handle;
            }
        }
    }

    /// An agreement on the path alone.
    fn draft(&mut self, path: Path, proposal: Proposal) -> Agreement {
        let Proposal { mtu, ack_timeout, traffic_class, flow_label, pkey } = proposal;
        Agreement {
            path: Path {
                mtu: Mtu::from_code(mtu).unwrap_or(Mtu::MIN),
                traffic_class,
                pkey,
                ..path
            },
            peer_guid: 0,
            flow_label,
            ack_timeout,
            send_psn: Psn::default(),
            recv_psn: Psn::new(self.random()),
            responder_resources: 0,
            initiator_depth: 0,
            retries: 0,
            rnr_retries: 0,
        }
    }

    fn ask(&mut self, now: Instant, agreement: Agreement, search: Search, request: Body) -> Handle {
        let handle = self.new_handle();
        let cx = &mut Context {
            now,
            guid: self.guid,
            udp_port: self.udp_port,
            outbox: &mut self.outbox,
        };
        let connection = Connection::active(cx, handle, agreement, search, request);
        self.add(connection)
    }

    fn add_passive(
        &mut self,
        agreement: Agreement,
        message: &Message,
        lookup: Option<Service>,
    ) -> Handle {
        let handle = self.new_handle();
        let mut connection =
            Connection::passive(handle, agreement, message.sender, message.transaction);
        connection.lookup = lookup;
        self.requests.insert((agreement.path.destination, message.sender), handle);
        self.add(connection)
    }

    fn add(&mut self, connection: Connection) -> Handle {
        let handle = connection.handle;
        self.reindex(handle, Keys::default(), Keys::of(&connection));
        self.connections.insert(handle, connection);
        handle
    }

    fn forget(&mut self, handle: Handle) {
        let Some(connection) = self.connections.remove(&handle) else { return };
        self.reindex(handle, Keys::of(&connection), Keys::default());
        let request = (connection.agreement.path.destination, connection.remote_id);
        if self.requests.get(&request) == Some(&handle) {
            self.requests.remove(&request);
        }
        if connection.state != State::Closed {
            self.outbox.closed(handle);
        }
    }

    /// The one way to change a connection. It keeps the indices in step.
    fn update<T>(
        &mut self,
        now: Instant,
        handle: Handle,
        change: impl FnOnce(&mut Connection, &mut Context<'_>) -> T,
    ) -> Option<T> {
        let connection = self.connections.get_mut(&handle)?;
        let before = Keys::of(connection);
        let cx = &mut Context {
            now,
            guid: self.guid,
            udp_port: self.udp_port,
            outbox: &mut self.outbox,
        };
        let result = change(connection, cx);
        let after = Keys::of(connection);
        self.reindex(handle, before, after);
        Some(result)
    }

    fn reindex(&mut self, handle: Handle, before: Keys, after: Keys) {
        if let Some(deadline) = before.deadline {
            self.timers.remove(&(deadline, handle));
        }
        if let Some(qp) = before.peer_qp {
            self.peer_qps.remove(&qp);
        }
        self.timers.extend(after.deadline.map(|deadline| (deadline, handle)));
        self.peer_qps.extend(after.peer_qp.map(|qp| (qp, handle)));
    }

    fn rejection(&self, subject: Subject, reason: u16) -> Body {
        Body::Rej { subject, reason, guid: self.guid, private_data: Vec::new() }
    }

    /// Answers a MAD on behalf of no connection.
    fn answer(&mut self, path: Path, question: &Message, body: Body) {
        let &Message { transaction, sender: receiver, receiver: sender, .. } = question;
        let message = Message { transaction, sender, receiver, body };
        let route = Route::from(&path);
        self.outbox.transmit(Transmit { route, pkey: DEFAULT_PKEY, message, awaits_4791: None });
    }
}

/// What a connection is indexed by, as far as that changes.
#[derive(Clone, Copy, Default)]
struct Keys {
    deadline: Option<Instant>,
    peer_qp: Option<PeerQp>,
}

impl Keys {
    fn of(connection: &Connection) -> Self {
        let Agreement { path, peer_guid, .. } = connection.agreement;
        let peer_qp = (path.destination, peer_guid, path.dest_qp);
        Self {
            deadline: connection.deadline,
            peer_qp: connection.holds_peer_qp().then_some(peer_qp),
        }
    }
}

/// The path to the first place of a search.
fn path_of(search: &Search) -> Path {
    let (source, (_, place)) = (search.source(), search.current());
    Path { ifindex: place.scope_id(), ..Path::new(*source.ip(), *place.ip(), 0, 0, Mtu::MIN) }
}
