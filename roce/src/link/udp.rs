//! A device's sockets, and the ICRC of what passes through them.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{fmt, io};

use bellpull_base::log;
use bellpull_hw_specs::roce::UDP_PORT;

use super::Link;
use super::capture::Capture;
use super::gids::{is_ipv4, to_gid};
use super::kernel_socket::{Arrival, DATAGRAM, MAX_DATAGRAMS, Role, Undelivered};
use super::leases::{Lease, Leases};
use super::socket::Socket;
use crate::icrc::Envelope;
use crate::{GsoBatch, Path, Route};

/// Sockets that were empty this recently seldom hold two datagrams.
const JUST_NOW: Duration = Duration::from_micros(5);

/// How many refusals one look takes from a socket.
const MAX_REFUSALS: usize = 64;

pub struct Udp {
    main: Arc<Socket>,
    /// Port 4791 of the addresses from which we talk to peers that reply there.
    well_known: HashMap<Ipv6Addr, Shared<Arc<Socket>>>,
    /// Every such socket that is still open, be it for a path, a lease or a sleeping thread.
    open_well_known: HashMap<Ipv6Addr, Weak<Socket>>,
    pub leases: Leases,
    /// The source ports that paths have asked for, and the socket for each that could be had.
    source_ports: HashMap<SocketAddrV6, Shared<Option<Socket>>>,
    buffer: usize,
    inbox: Box<[[u8; DATAGRAM]; MAX_DATAGRAMS]>,
    /// When the sockets were last read, if that found them empty.
    empty_at: Option<Instant>,
    offload: bool,
    capture: Option<Capture>,
    pub bad_icrc: u64,
    pub send_errors: u64,
}

struct Shared<T> {
    socket: T,
    paths: usize,
}

impl Udp {
    /// Binds `address`, or else every address on a port of the kernel's choice.
    pub fn open(address: Option<SocketAddr>, buffer: usize, offload: bool) -> io::Result<Self> {
        let bind = |address| Socket::bind(address, Role::Listen, buffer);
        let main = match address {
            Some(mut address) => {
                address.set_ip(address.ip().to_canonical());
                bind(address).map_err(|error| explain(&error, format!("cannot bind {address}")))?
            }
            None => bind((Ipv6Addr::UNSPECIFIED, 0).into())
                .or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into()))
                .map_err(|error| explain(&error, "cannot open a UDP socket".into()))?,
        };
        let inbox = vec![[0; DATAGRAM]; MAX_DATAGRAMS].try_into();
        Ok(Self {
            offload: offload && main.can_segment(),
            buffer: main.buffer()?,
            main: Arc::new(main),
            well_known: HashMap::new(),
            open_well_known: HashMap::new(),
            leases: Leases::default(),
            source_ports: HashMap::new(),
            inbox: inbox.map_err(|_| io::ErrorKind::OutOfMemory)?,
            empty_at: None,
            capture: None,
            bad_icrc: 0,
            send_errors: 0,
        })
    }

    pub fn capture_to(&mut self, path: &std::path::Path) -> io::Result<()> {
        let failed = |error| explain(&error, format!("cannot write {}", path.display()));
        self.capture = Some(Capture::create(path).map_err(failed)?);
        Ok(())
    }

    pub fn local(&self) -> SocketAddr {
        self.main.local()
    }

    /// The size of the receive buffer that the kernel granted.
    pub fn buffer(&self) -> usize {
        self.buffer
    }

    /// The sockets on which packets can arrive.
    pub fn listeners(&self) -> impl Iterator<Item = &Arc<Socket>> {
        std::iter::once(&self.main).chain(self.well_known.values().map(|shared| &shared.socket))
    }

    /// Opens the sockets that `path` needs, until [`close_path`](Self::close_path).
    pub fn open_path(&mut self, path: &Path) -> io::Result<()> {
        let (source, destination) = (path.source.to_canonical(), path.destination.to_canonical());
        let unicast = |ip: IpAddr| !ip.is_unspecified() && !ip.is_multicast();
        if is_ipv4(&path.source) != is_ipv4(&path.destination)
            || !unicast(source)
            || !unicast(destination)
        {
            let problem = format!(
                "no path leads from GID {source} to GID {destination}: \
                 both must be unicast, and both IPv4 or both IPv6"
            );
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }

        if self.needs_well_known(path) {
            if let Some(shared) = self.well_known.get_mut(&path.source) {
                shared.paths += 1;
            } else {
                let address = local_address(path.source, path.ifindex, UDP_PORT);
                let socket = self.bind_well_known(address).map_err(|error| {
                    let problem = format!(
                        "cannot bind {address}, where a peer with LID 0 sends its packets; if the \
                         peer is a software device give its LID, and otherwise use an address or \
                         network namespace in which neither rxe nor another process has that port"
                    );
                    explain(&error, problem)
                })?;
                self.well_known.insert(path.source, Shared { socket, paths: 1 });
            }
        }

        if let Some(source) = self.chosen_source(&Route::from(path)) {
            let bind = || {
                let address = local_address(path.source, path.ifindex, source.port());
                let socket =
                    Socket::bind(address, Role::SendOnly, self.buffer).inspect_err(|error| {
                        log!(
                            WARN, %address, %error, "sending from the device's own port instead"
                        );
                    });
                Shared { socket: socket.ok(), paths: 0 }
            };
            self.source_ports.entry(source).or_insert_with(bind).paths += 1;
        }
        Ok(())
    }

    pub fn close_path(&mut self, path: &Path) {
        if self.needs_well_known(path) {
            release(&mut self.well_known, path.source);
        }
        if let Some(source) = self.chosen_source(&Route::from(path)) {
            release(&mut self.source_ports, source);
        }
    }

    fn bind_well_known(&mut self, address: SocketAddr) -> io::Result<Arc<Socket>> {
        let gid = to_gid(address.ip());
        if let Some(socket) = self.open_well_known.get(&gid).and_then(Weak::upgrade) {
            return Ok(socket);
        }
        let socket = Arc::new(Socket::bind(address, Role::Listen, self.buffer)?);
        self.open_well_known.insert(gid, Arc::downgrade(&socket));
        Ok(socket)
    }

    /// Binds the address of an rdma_cm port, or shares the socket that has it.
    pub fn lease(&mut self, address: SocketAddr, only_ipv6: bool) -> io::Result<Lease> {
        if let Some(lease) = self.leases.find(|lease, local| local == address && !lease.is_prober())
        {
            return Ok(lease);
        }
        let socket = Socket::bind(address, Role::Service { only_ipv6 }, self.buffer)?;
        self.leases.add(Arc::new(socket), false)
    }

    /// The socket from which a GID's requests leave.
    pub fn lease_prober(&mut self, gid: Ipv6Addr, ifindex: u32) -> io::Result<Lease> {
        if let Some(lease) = self.prober(gid) {
            return Ok(lease);
        }
        let socket = Socket::bind(local_address(gid, ifindex, 0), Role::Probe, self.buffer)?;
        self.leases.add(Arc::new(socket), true)
    }

    fn prober(&self, gid: Ipv6Addr) -> Option<Lease> {
        self.leases.find(|lease, local| lease.is_prober() && to_gid(local.ip()) == gid)
    }

    /// Port 4791 of a GID. A device that listens there anyway needs no lease.
    pub fn lease_well_known(&mut self, gid: Ipv6Addr, ifindex: u32) -> io::Result<Option<Lease>> {
        if self.main.local().port() == UDP_PORT {
            return Ok(None);
        }
        let socket = self.bind_well_known(local_address(gid, ifindex, UDP_PORT))?;
        let held = self.leases.find(|lease, _| Arc::ptr_eq(lease.socket(), &socket));
        held.map_or_else(|| self.leases.add(socket, false), Ok).map(Some)
    }

    /// As [`Link::receive`], from the leased sockets. Returns the requests that the network could
    /// not deliver.
    pub fn receive_leased(
        &mut self,
        mut deliver: impl FnMut(&Ipv6Addr, &Ipv6Addr, u16, &[u8]),
    ) -> Vec<Undelivered> {
        let mut refusals = Vec::new();
        for lease in self.leases.ready() {
            if let Some(socket) = lease.socket().kernel().filter(|_| lease.is_prober()) {
                refusals.extend(std::iter::from_fn(|| socket.next_refusal()).take(MAX_REFUSALS));
            }
            lease.socket().receive(&mut self.inbox, MAX_DATAGRAMS, |arrival, bytes| {
                self.bad_icrc +=
                    unpack(&self.main, &mut self.capture, arrival, bytes, &mut deliver);
            });
        }
        refusals
    }

    fn needs_well_known(&self, path: &Path) -> bool {
        path.dlid == 0 && self.main.local().port() != UDP_PORT
    }

    fn chosen_source(&self, route: &Route) -> Option<SocketAddrV6> {
        Some(route.source).filter(|source| ![0, self.main.local().port()].contains(&source.port()))
    }

    /// Seals the packets in `bytes` and sends them in one call.
    fn transmit(&mut self, route: &Route, bytes: &mut [u8], stride: usize) -> io::Result<()> {
        let prober;
        let socket = match self.chosen_source(route).map(|source| self.source_ports.get(&source)) {
            None => &self.main,
            Some(Some(shared)) => shared.socket.as_ref().unwrap_or(&self.main),
            Some(None) => {
                prober = self.prober(*route.source.ip());
                let socket = prober.as_ref().map(Lease::socket);
                socket.and_then(|it| it.kernel()).inspect(|it| it.clear_error());
                socket.unwrap_or(&self.main)
            }
        };
        let source = SocketAddrV6::new(*route.source.ip(), socket.local().port(), 0, 0);
        let arrival = Arrival { source, destination: route.destination, len: bytes.len(), stride };
        each_packet(arrival, bytes, |envelope, index, packet| envelope.seal(index, packet));
        socket.send(route, bytes, stride)?;
        if let Some(capture) = &mut self.capture {
            capture.record(arrival, route.traffic_class, bytes);
        }
        Ok(())
    }

    /// To the transport, a packet that cannot be sent is one more lost packet.
    #[cold]
    fn lose(&mut self, route: &Route, packets: usize, error: &io::Error) {
        if self.send_errors == 0 {
            let (source, destination) = (route.source.ip(), route.destination);
            log!(
                WARN, %source, %destination, %error, "cannot send; check the route and the MTU"
            );
        }
        self.send_errors += packets as u64;
    }
}

impl Link for Udp {
    fn send(&mut self, _: Instant, batch: &mut GsoBatch) -> bool {
        let (route, packets) = (*batch.route(), batch.len());
        let (bytes, stride) = batch.bytes_mut();
        if self.offload || packets == 1 {
            let Err(error) = self.transmit(&route, bytes, stride) else { return true };
            match error.raw_os_error() {
                Some(libc::EAGAIN) => return false,
                // This may be how the route's device refuses to segment.
                Some(libc::EIO | libc::EINVAL) if packets > 1 => {}
                _ => {
                    self.lose(&route, packets, &error);
                    return true;
                }
            }
        }
        for (index, packet) in bytes.chunks_mut(stride).enumerate() {
            match self.transmit(&route, packet, stride) {
                // It was the offload that failed, and not the packet.
                Ok(()) if index == 0 => self.offload = false,
                Ok(()) => {}
                Err(error) if index == 0 && error.kind() == io::ErrorKind::WouldBlock => {
                    return false;
                }
                Err(error) => self.lose(&route, 1, &error),
            }
        }
        true
    }

    #[inline]
    fn receive(
        &mut self,
        now: Instant,
        mut deliver: impl FnMut(&Ipv6Addr, &Ipv6Addr, u16, &[u8]),
    ) -> bool {
        // `recvmmsg` returns only after it has failed to receive one more datagram. A spinning
        // poller therefore asks for one, so that its answer need not wait for that attempt.
        let spinning = self.empty_at.replace(now).is_some_and(|then| now < then + JUST_NOW);
        let most = if spinning { 1 } else { MAX_DATAGRAMS };
        let mut more = false;
        let others = self.well_known.values().map(|shared| &shared.socket);
        for socket in std::iter::once(&self.main).chain(others) {
            let count = socket.receive(&mut self.inbox, most, |arrival, bytes| {
                self.bad_icrc +=
                    unpack(&self.main, &mut self.capture, arrival, bytes, &mut deliver);
            });
            self.empty_at.take_if(|_| count > 0);
            more |= count == MAX_DATAGRAMS;
        }
        more
    }
}

impl fmt::Debug for Udp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Udp").field("local", &self.main.local()).finish_non_exhaustive()
    }
}

/// Delivers the packets of a datagram that are intact, and returns how many are not.
#[inline(always)]
fn unpack(
    main: &Socket,
    capture: &mut Option<Capture>,
    arrival: Arrival,
    bytes: &mut [u8],
    deliver: &mut impl FnMut(&Ipv6Addr, &Ipv6Addr, u16, &[u8]),
) -> u64 {
    // What a device sends to itself was recorded as it left.
    if let Some(capture) = capture
        && (arrival.source.ip() != arrival.destination.ip()
            || main.local().ip().is_unspecified() && arrival.source.port() != main.local().port())
    {
        capture.record(arrival, 0, bytes);
    }
    let (slid, mut damaged) = (sender_lid(arrival), 0);
    each_packet(arrival, bytes, |envelope, index, packet| {
        if envelope.verify(index, packet) {
            deliver(arrival.source.ip(), arrival.destination.ip(), slid, packet);
        } else {
            damaged += 1;
        }
    });
    damaged
}

/// Visits the packets of a datagram, each with its envelope and its index.
#[inline]
fn each_packet(
    Arrival { source, destination, len, stride }: Arrival,
    bytes: &mut [u8],
    mut visit: impl FnMut(&Envelope, usize, &mut [u8]),
) {
    let stride = stride.min(len).max(1);
    let mut envelope = Envelope::new(source, destination, stride);
    for (index, packet) in bytes.chunks_mut(stride).enumerate() {
        if packet.len() < stride {
            envelope = Envelope::new(source, destination, packet.len());
        }
        visit(&envelope, index, packet);
    }
}

/// The UDP port on which a datagram's sender listens, or 0 for 4791. Whoever sends to port 4791
/// listens there too, and may send from any port. Only a software device sends to another port,
/// and its datagrams then leave from the port on which it listens.
#[inline]
fn sender_lid(Arrival { source, destination, .. }: Arrival) -> u16 {
    if [source.port(), destination.port()].contains(&UDP_PORT) { 0 } else { source.port() }
}

fn local_address(gid: Ipv6Addr, ifindex: u32, port: u16) -> SocketAddr {
    match gid.to_ipv4_mapped() {
        Some(ip) => (ip, port).into(),
        None => SocketAddrV6::new(gid, port, 0, ifindex).into(),
    }
}

fn release<K: Eq + std::hash::Hash, T>(sockets: &mut HashMap<K, Shared<T>>, key: K) {
    if let Some(shared) = sockets.get_mut(&key) {
        shared.paths -= 1;
        if shared.paths == 0 {
            sockets.remove(&key);
        }
    }
}

fn explain(error: &io::Error, problem: String) -> io::Error {
    io::Error::new(error.kind(), format!("{problem}: {error}"))
}
