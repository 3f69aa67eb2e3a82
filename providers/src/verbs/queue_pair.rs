//! Reliable-connection queue pairs: their state, and connecting them.

mod abort;
mod lease;

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use bellpull_base::{ErrorExt, error, log, record};

pub use self::abort::AbortHandle;
pub(super) use self::lease::Lease;
use super::endpoint::{Extension, HidesHost};
use super::partition::Partitions;
use super::port_choice;
use super::route::{self, Fit};
use super::sources::Sources;
use super::wr_table::WrTable;
use super::{
    Access, Atomicity, Endpoint, Failure, Gid, LinkLayer, Mtu, PathSettings, Port,
    ProtectionDomain, QpOptions, QueueLimits, SrqId,
};
use crate::Result;
use crate::dispatch::{AnyCompletionRing, AnyWorkQueues};
use crate::provider::{CompletionRing, GlobalRoute, Handle, Path, Queue, WorkQueues};

const MAX_24_BITS: u32 = 0xFF_FFFF;

/// How long [`QueuePair::connect`] lets the kernel look for the peer's MAC address.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Names a queue pair to its [`CompletionQueue`](super::CompletionQueue). One that is stale, or
/// from another completion queue, is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(u64);

impl QpId {
    pub(super) fn new(index: u32) -> Self {
        static CREATED: AtomicU32 = AtomicU32::new(1);
        Self(u64::from(CREATED.fetch_add(1, Ordering::Relaxed)) << 32 | u64::from(index))
    }

    /// A small number that no other live queue pair of its completion queue has. It suits a table.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.tag() as usize
    }

    /// The index, as a device carries it in completions.
    #[inline(always)]
    pub(crate) fn tag(self) -> u32 {
        self.0 as u32
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// The path that a queue pair and its peer agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// This end's address.
    pub local: Gid,
    /// The peer's address.
    pub remote: Gid,
    /// The number of the peer's queue pair.
    pub remote_number: u32,
    /// The MTU.
    pub mtu: Mtu,
    pub(super) fit: route::Fit,
}

impl Connection {
    /// Why these addresses were chosen.
    pub fn reason(&self) -> impl fmt::Display + use<> {
        self.fit.reason()
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { local, remote, remote_number, mtu, .. } = self;
        write!(f, "{local} to queue pair {remote_number:#x} at {remote}, MTU {mtu}")
    }
}

/// A queue pair, borrowed from the completion queue that owns it.
pub struct QueuePair<'a>(pub(super) &'a mut Qp);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Created,
    Connected,
    Failed,
}

/// A queue pair, as its completion queue owns it. The fields that a post touches come first.
#[repr(C)]
pub(super) struct Qp {
    pub queues: AnyWorkQueues,
    pub id: QpId,
    pub send: WrTable,
    pub limits: QueueLimits,
    pub max_message: u32,
    pub domain_id: u64,
    pub atomics: bool,
    pub strong_order: bool,
    pub state: State,
    pub receive: WrTable,
    pub handle: Handle,
    /// Whether the device is known to have stopped the queue pair: it was moved to the error state,
    /// or destroyed.
    pub stopped: bool,
    /// The send queue's head when it last refused a post for being full.
    pub head_when_full: u64,
    pub domain: ProtectionDomain,
    pub connection: Option<Connection>,
    pub failure: Option<Failure>,
    pub abort_handle: AbortHandle,
    pub settings: PathSettings,
    pub port: Port,
    sources: Sources,
    pub partitions: Partitions,
    pub endpoint: Endpoint,
    /// The shared queue that it receives from. `receive` then stays empty.
    pub srq: Option<SrqId>,
    /// Whether a receive from that queue has succeeded.
    pub has_received_shared: bool,
    /// The remote operations that it serves.
    access: Access,
    /// It is valid while an rdma_cm link has the queue pair.
    lease: Lease,
}

impl Qp {
    /// Creates a queue pair in the INIT state. `srq` is the handle of the queue that `options` name.
    pub fn create(
        ring: &mut AnyCompletionRing,
        domain: &ProtectionDomain,
        id: QpId,
        options: &QpOptions,
        srq: Option<Handle>,
    ) -> Result<Box<Self>> {
        let device = domain.device();
        let capabilities = device.capabilities();
        let settings = device.fill_path_settings(&options.path_settings);
        let limits = options.own_limits();
        limits.check(capabilities)?;
        settings.check()?;
        if settings.udp_source_port.is_some() && !capabilities.udp_source_port {
            return Err(error!(Unsupported, "its kernel driver cannot set the UDP source port")
                .remedy("leave udp-source-port unset, and spread traffic over more queue pairs"));
        }
        let psn = match options.first_psn {
            Some(psn) => fits_24_bits("first_psn", psn)?,
            None => record::random()? as u32 & MAX_24_BITS,
        };
        let port = port_choice::for_queue_pair(device, &settings)?;
        let sources = Sources::read(device, &port, &settings)?;
        let partitions = Partitions::read(device, &port, &settings)?;
        let partition_index = partitions.initial_index();
        let extension = Extension {
            empty_addresses: sources.empty_addresses(),
            partition_keys: partitions.keys(),
            route_mtus: sources.route_mtus(),
            hides_host: HidesHost::undecided(),
        };
        let host = route::host_to_offer(device.host(), port.link_layer, &extension);
        let addresses = sources.addresses();
        let read_depth = settings.read_depth.unwrap_or(16).min(capabilities.max_read_depth).max(1);

        let new = ring.create_qp(domain.0.handle, id, &limits, srq)?;
        let deferred_free = &domain.0.deferred_free;
        let mut qp = Box::new(Self {
            id,
            send: WrTable::new(new.send_positions, deferred_free.add_queue(Queue::Send)),
            receive: WrTable::new(new.receive_positions, deferred_free.add_queue(Queue::Receive)),
            limits,
            max_message: port.max_message.min(1 << 31),
            domain_id: domain.0.id,
            atomics: capabilities.atomics != Atomicity::Unsupported,
            strong_order: capabilities.strong_order,
            state: State::Created,
            queues: new.queues,
            handle: new.handle,
            stopped: false,
            head_when_full: 0,
            domain: domain.clone(),
            connection: None,
            failure: None,
            abort_handle: AbortHandle::new(device, new.handle),
            settings,
            port,
            sources,
            partitions,
            endpoint: Endpoint {
                number: new.number,
                psn,
                link_layer: port.link_layer,
                lid: port.lid,
                read_depth: 1 << read_depth.ilog2(),
                addresses,
                host,
                incarnation: device.incarnation(),
                needs_global_route: port.needs_global_route,
                extension: Some(extension),
            },
            srq: options.srq,
            has_received_shared: false,
            access: options.access.rights(),
            lease: Lease::default(),
        });
        if let Err(error) =
            device.control().init_qp(qp.handle, port.number, partition_index, qp.access)
        {
            qp.destroy_or_leak();
            ring.forget_qp(id);
            return Err(error);
        }
        qp.receive.open(limits.receive_depth);
        Ok(qp)
    }

    /// Refuses a queue pair that is connected, is being connected, or has failed.
    pub fn check_unused(&self) -> Result<()> {
        if self.state != State::Created || self.lease.is_valid() {
            let number = self.endpoint.number;
            return Err(error!(InvalidInput, "queue pair {number:#x} is used; create another"));
        }
        Ok(())
    }

    /// Takes it from INIT to RTS. If the device refuses, the queue pair has failed.
    pub fn connect_by(&mut self, path: &Path, connection: Connection) -> Result<()> {
        let device = self.domain.device().clone();
        if let Err(error) = device.control().connect_qp(self.handle, path) {
            // The queue pair may have reached RTR, from which there is no way back. If the abort
            // fails too, the first error is still the one to report.
            self.stop().ok();
            return Err(error.about(format_args!("{}, {connection}", device.name())));
        }
        log!(DEBUG, device = device.name(), %connection, reason = %connection.reason(), "connected");
        self.queues.connected(path);
        self.send.open(self.limits.send_depth);
        (self.state, self.connection) = (State::Connected, Some(connection));
        Ok(())
    }

    /// Marks the queue pair as failed, so that every later post is refused.
    pub fn close(&mut self) {
        self.state = State::Failed;
        self.send.close();
        self.receive.close();
    }

    /// Destroys the device's object, and drops whatever was outstanding.
    pub fn destroy_or_leak(self: Box<Self>) {
        match self.abort_handle.destroy_qp() {
            Ok(()) => self.release(),
            Err(error) => {
                log!(WARN, %error, "leaking a queue pair and the memory of its requests");
                std::mem::forget(self);
            }
        }
    }

    /// Frees the rings and all that they held. The device's object must be gone.
    pub fn release(mut self: Box<Self>) {
        for table in [&mut self.send, &mut self.receive] {
            table.retire_all();
            self.domain.0.deferred_free.remove_queue(&table.progress);
        }
    }
}

impl QueuePair<'_> {
    /// The id by which its completion queue knows it.
    pub fn id(&self) -> QpId {
        self.0.id
    }

    /// What the peer needs in order to connect to it.
    pub fn endpoint(&self) -> &Endpoint {
        &self.0.endpoint
    }

    /// Connects it to the peer's endpoint and makes it ready to send. The peer must do the same
    /// before the first request runs out of retries. On RoCE this can block for up to five
    /// seconds, while the kernel looks for the peer's MAC address.
    ///
    /// If the device refuses the path, the queue pair has failed.
    #[doc(alias("ibv_modify_qp", "IBV_QPS_RTR", "IBV_QPS_RTS"))]
    pub fn connect(&mut self, remote: &Endpoint) -> Result<Connection> {
        self.connect_within(remote, RESOLVE_TIMEOUT)
    }

    /// As [`connect`](Self::connect), with `timeout` as the limit on the search for the peer's MAC
    /// address. The kernel's first look-up takes up to a second, however short `timeout` is.
    pub fn connect_within(&mut self, remote: &Endpoint, timeout: Duration) -> Result<Connection> {
        let qp = &mut *self.0;
        qp.check_unused()?;
        qp.endpoint = route::answer(&qp.endpoint, remote);
        let (local, settings) = (&qp.endpoint, &qp.settings);
        let route = route::choose(local, remote)?;
        let connection = Connection {
            local: route.local.gid,
            remote: route.remote.gid,
            remote_number: fits_24_bits("the peer's queue pair number", remote.number)?,
            mtu: route.local.mtu.min(route.remote.mtu),
            fit: route.fit,
        };
        let global = local.link_layer == LinkLayer::Ethernet
            || route.fit != Fit::SameSubnet
            || local.needs_global_route
            || remote.needs_global_route;
        if global && local.link_layer == LinkLayer::InfiniBand {
            warn_of_doubtful_grh(&connection);
        }
        let local_index = qp.sources.index(connection.local, connection.remote, connection.mtu);
        let partition_index = qp.partitions.index_for(remote)?;
        let path = Path {
            port: qp.port.number,
            mtu: connection.mtu,
            remote_number: remote.number,
            send_psn: local.psn,
            receive_psn: fits_24_bits("the peer's PSN", remote.psn)?,
            remote_lid: remote.lid,
            route: local_index.filter(|_| global).map(|local_index| GlobalRoute {
                local_index,
                local: connection.local,
                remote: connection.remote,
                traffic_class: settings.traffic_class.unwrap_or(0),
                flow_label: settings.flow_label(),
            }),
            service_level: settings.service_level.unwrap_or(0),
            source_path_bits: 0,
            static_rate: 0,
            timeout: settings.timeout_code(),
            retries: settings.retries.unwrap_or(6),
            rnr_retries: settings.rnr_retries.unwrap_or(7),
            rnr_timer: settings.rnr_timer_code(),
            // NICs round a depth up to a power of two, which would overrun the peer.
            reads_out: 1 << local.read_depth.min(remote.read_depth).max(1).ilog2(),
            reads_in: local.read_depth,
            partition_index: Some(partition_index)
                .filter(|&it| it != qp.partitions.initial_index()),
            resolve_timeout: timeout,
        };
        qp.connect_by(&path, connection)?;
        Ok(connection)
    }

    /// Its path, once it is connected.
    pub fn connection(&self) -> Option<Connection> {
        self.0.connection
    }

    /// The sizes that it was created with.
    pub fn limits(&self) -> QueueLimits {
        self.0.limits
    }

    /// The most bytes in one request.
    pub fn max_message(&self) -> u32 {
        self.0.max_message
    }

    /// How many more requests its send queue takes now.
    #[inline(always)]
    pub fn send_room(&self) -> u32 {
        self.0.send.free()
    }

    /// Moves the queue pair to the error state. It stops serving the peer, and its outstanding
    /// requests complete as [`Flushed`](super::Status::Flushed).
    #[doc(alias = "IBV_QPS_ERR")]
    pub fn abort(&mut self) -> Result<()> {
        self.0.stop()
    }

    /// A handle with which another thread can [`abort`](Self::abort) the queue pair.
    pub fn abort_handle(&self) -> AbortHandle {
        self.0.abort_handle.clone()
    }

    /// The first failed request that was polled, if any.
    pub fn failure(&self) -> Option<Failure> {
        self.0.failure
    }
}

impl fmt::Debug for QueuePair<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("QueuePair")
            .field("number", &self.0.endpoint.number)
            .field("state", &self.0.state)
            .field("sends", &self.0.send.outstanding())
            .field("receives", &self.0.receive.outstanding())
            .field("connection", &self.0.connection)
            .finish()
    }
}

/// Logs why an InfiniBand connection with a global route header is likely to carry nothing.
fn warn_of_doubtful_grh(connection: &Connection) {
    if connection.local.lacks_guid() || connection.remote.lacks_guid() {
        log!(WARN, %connection, "an empty GID: upgrade the peer, or set gid at both ends");
    } else if connection.fit == Fit::Routed {
        log!(WARN, %connection, "the InfiniBand subnets differ, and no router is used");
    }
}

fn fits_24_bits(name: &str, value: u32) -> Result<u32> {
    if value > MAX_24_BITS {
        return Err(error!(InvalidInput, "{name} is {value:#x}, which does not fit 24 bits"));
    }
    Ok(value)
}
