//! Queue pairs: their state from creation to reset, and connecting the reliable ones.

mod abort;
mod lease;

use std::fmt;
use std::time::Duration;

use bellpull_base::{ErrorExt, error, log};

pub use self::abort::AbortHandle;
pub(super) use self::lease::Lease;
use super::queue_table::index_of;
use super::route;
use super::site::{RESOLVE_TIMEOUT, Site, fits_24_bits};
use super::wr_table::WrTable;
use super::{
    Atomicity, Connection, Endpoint, Failure, ProtectionDomain, QpOptions, QueueLimits, SrqId,
};
use crate::Result;
use crate::dispatch::{AnyCompletionRing, AnyWorkQueues};
use crate::provider::{
    AddressVector, CompletionRing, DatagramSettings, Handle, NewQp, Path, QpInit, Queue, Transport,
    WorkQueues,
};

/// Names a queue pair to its [`CompletionQueue`](super::CompletionQueue). One that is stale, or
/// from another completion queue, is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(u64);

impl QpId {
    /// No queue pair has this id, since no table has this index.
    const NONE: Self = Self(u64::MAX);

    /// A small number that no other live queue pair of its completion queue has. It suits a table.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.tag() as usize
    }

    /// The index, as a device carries it in completions.
    #[inline(always)]
    pub(crate) fn tag(self) -> u32 {
        index_of(self.0)
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// A reliable-connection queue pair, borrowed from the completion queue that owns it.
pub struct QueuePair<'a>(pub(super) &'a mut Qp);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Created,
    /// RTS, which a UD queue pair reaches with no connection.
    Connected,
    Failed,
}

/// A queue pair, as its completion queue owns it. The fields that a post touches come first, and
/// then those that a poll does.
#[repr(C)]
pub(super) struct Qp {
    pub queues: AnyWorkQueues,
    /// `id` on a reliable connection, and otherwise an id that nothing has. So one comparison finds
    /// that it is the right queue pair and of the right kind.
    pub id_if_reliable: QpId,
    pub id: QpId,
    pub send: WrTable,
    pub limits: QueueLimits,
    pub max_message: u32,
    pub domain_id: u64,
    pub atomics: bool,
    pub strong_order: bool,
    pub state: State,
    pub receive: WrTable,
    /// The shared queue that it receives from. `receive` then stays empty.
    pub srq: Option<SrqId>,
    /// Whether a receive from that queue has succeeded.
    pub has_received_shared: bool,
    /// 0 if its port has no LID, since a CQE then holds anything in place of the sender's.
    pub lid_mask: u16,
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
    pub site: Site,
    pub blueprint: Blueprint,
    /// It is valid while an rdma_cm link has the queue pair.
    pub lease: Lease,
}

/// What a queue pair was asked to be. It stays the same through every reset.
pub(super) struct Blueprint {
    pub init: QpInit,
    pub options: QpOptions,
    /// The Q_Key of a UD queue pair.
    pub qkey: Option<u32>,
}

impl Qp {
    /// Creates a queue pair, and [starts](Self::start) it.
    pub fn create(
        ring: &mut AnyCompletionRing,
        domain: &ProtectionDomain,
        blueprint: Blueprint,
    ) -> Result<Box<Self>> {
        let site = Site::survey(domain.device(), &blueprint)?;
        let (id, new) = (blueprint.init.id, ring.create_qp(&blueprint.init)?);
        let abort_handle = AbortHandle::new(domain.device(), new.handle);
        let mut qp = Self::new(domain, blueprint, site, new, abort_handle);
        if let Err(error) = qp.start() {
            qp.destroy_or_leak();
            ring.forget_qp(id);
            return Err(error);
        }
        Ok(qp)
    }

    /// A queue pair in RESET, which takes no posts.
    fn new(
        domain: &ProtectionDomain,
        blueprint: Blueprint,
        mut site: Site,
        new: NewQp,
        abort_handle: AbortHandle,
    ) -> Box<Self> {
        let QpInit { id, limits, transport, .. } = blueprint.init;
        let (capabilities, deferred_free) =
            (domain.device().capabilities(), &domain.0.deferred_free);
        site.endpoint.number = new.number;
        Box::new(Self {
            id,
            id_if_reliable: if transport == Transport::Rc { id } else { QpId::NONE },
            send: WrTable::new(new.send_positions, deferred_free.add_queue(Queue::Send)),
            receive: WrTable::new(new.receive_positions, deferred_free.add_queue(Queue::Receive)),
            limits,
            max_message: site.port.max_message.min(1 << 31),
            domain_id: domain.0.id,
            atomics: capabilities.atomics != Atomicity::Unsupported,
            strong_order: capabilities.strong_order && transport == Transport::Rc,
            state: State::Created,
            queues: new.queues,
            handle: new.handle,
            stopped: false,
            head_when_full: 0,
            domain: domain.clone(),
            connection: None,
            failure: None,
            abort_handle,
            lid_mask: if site.port.lid == 0 { 0 } else { u16::MAX },
            site,
            srq: blueprint.options.srq,
            has_received_shared: false,
            blueprint,
            lease: Lease::default(),
        })
    }

    /// Moves it from RESET to INIT, where a reliable queue pair waits for its peer. A UD queue pair
    /// goes on to RTS.
    pub fn start(&mut self) -> Result<()> {
        let (control, Site { port, partitions, endpoint, .. }) =
            (self.domain.device().control(), &self.site);
        let (port, partition_index) = (port.number, partitions.initial_index());
        if let Some(qkey) = self.blueprint.qkey {
            let settings = DatagramSettings { port, partition_index, qkey, psn: endpoint.psn };
            control.start_datagram_qp(self.handle, &settings)?;
            self.send.open(self.limits.send_depth);
            self.state = State::Connected;
        } else {
            let rights = self.blueprint.options.access.rights();
            control.init_qp(self.handle, port, partition_index, rights)?;
        }
        self.receive.open(self.limits.receive_depth);
        Ok(())
    }

    /// Begins a new life, of which nothing but the blueprint comes from the old. The device's queue
    /// pair must be in RESET, or else have been destroyed and have this `replacement`.
    pub fn reborn(mut self: Box<Self>, site: Site, replacement: Option<NewQp>) -> Box<Self> {
        self.remove_tables();
        let Self {
            mut queues,
            handle,
            send,
            receive,
            domain,
            blueprint,
            abort_handle,
            site: old,
            ..
        } = *self;
        let new = replacement.unwrap_or_else(|| {
            queues.reset();
            let (send_positions, receive_positions) = (send.size(), receive.size());
            NewQp { handle, number: old.endpoint.number, queues, send_positions, receive_positions }
        });
        Self::new(&domain, blueprint, site, new, abort_handle)
    }

    #[inline(always)]
    pub fn takes_datagrams(&self) -> bool {
        self.blueprint.init.transport == Transport::Ud
    }

    /// Refuses a queue pair that is connected, is being connected, or has failed.
    pub fn check_unused(&self) -> Result<()> {
        if self.state != State::Created || self.lease.is_valid() {
            let number = self.site.endpoint.number;
            return Err(error!(
                InvalidInput,
                "queue pair {number:#x} is used; reset it, or create another"
            ));
        }
        Ok(())
    }

    /// Takes it from INIT to RTS. If the device refuses, the queue pair has failed.
    pub fn connect_by(&mut self, path: &Path, connection: Connection) -> Result<()> {
        let device = self.domain.device().clone();
        if let Err(error) = device.control().connect_qp(self.handle, path) {
            // The queue pair may have reached RTR, and only a reset leads back. If the abort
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
        self.remove_tables();
    }

    fn remove_tables(&mut self) {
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
        &self.0.site.endpoint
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
        qp.site.endpoint = route::answer(&qp.site.endpoint, remote);
        let Site { endpoint: local, settings, partitions, .. } = &qp.site;
        let (connection, vector) = qp.site.way_to(remote)?;
        let partition_index = partitions.index_for(remote)?;
        let path = Path {
            vector: AddressVector { resolve_timeout: timeout, ..vector },
            mtu: connection.mtu,
            remote_number: remote.number,
            send_psn: local.psn,
            receive_psn: fits_24_bits("the peer's PSN", remote.psn)?,
            timeout: settings.timeout_code(),
            retries: settings.retries.unwrap_or(6),
            rnr_retries: settings.rnr_retries.unwrap_or(7),
            rnr_timer: settings.rnr_timer_code(),
            // NICs round a depth up to a power of two, which would overrun the peer.
            reads_out: 1 << local.read_depth.min(remote.read_depth).max(1).ilog2(),
            reads_in: local.read_depth,
            partition_index: Some(partition_index).filter(|&it| it != partitions.initial_index()),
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
            .field("number", &self.0.site.endpoint.number)
            .field("state", &self.0.state)
            .field("sends", &self.0.send.outstanding())
            .field("receives", &self.0.receive.outstanding())
            .field("connection", &self.0.connection)
            .finish()
    }
}
