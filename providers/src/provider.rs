//! What a provider implements.
//!
//! The control path goes through trait objects. The data path does not: [`crate::dispatch`] puts
//! each provider's [`WorkQueues`] and [`CompletionRing`] in an enum. Validation, counting and the
//! ownership of memory are done once, in [`crate::verbs`], so a provider only moves bytes.

pub(crate) mod cm;

use std::fmt::Debug;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::{ErrorExt, clock};
use bellpull_hw_specs::mlx5::{Av, CQE_GRH_MASK, EXTENDED_UD_AV};
use nix::poll::{PollFd, PollFlags};

use crate::dispatch::{AnyCompletionRing, AnySharedQueue, AnyWorkQueues};
use crate::dump::Dump;
use crate::format::Format;
use crate::verbs::{
    Access, Capabilities, CqId, Data, DeviceEvent, Fault, Gid, GidEntry, LinkLayer, Mtu, Operation,
    Port, QpId, QueueLimits, Remote, Sge, SrqId, Status,
};
use crate::{Error, Result};

/// The kernel's or the device's handle for one of its objects: a PD, MR, AH, CQ, SRQ or QP.
pub(crate) type Handle = u32;

/// What opening a device yields.
pub(crate) struct Opened {
    pub provider: Box<dyn Provider>,
    pub control: Arc<dyn Control>,
    pub capabilities: Capabilities,
}

/// The commands that are the same for every vendor.
///
/// Once a command that destroys or deregisters has succeeded, the device no longer touches the
/// object's memory. If it fails, the caller leaks that memory.
pub(crate) trait Control: Debug + Send + Sync {
    fn port(&self, port: u8) -> Result<Port>;
    /// The port's GID table, which may hold empty entries and those of other namespaces.
    fn gids(&self, port: u8) -> Result<Vec<GidEntry>>;
    /// The port's P_Key table, in order, up to the first key that `is_last` accepts. Reading each
    /// entry can take a firmware command.
    fn partition_keys(&self, port: u8, is_last: &dyn Fn(u16) -> bool) -> Result<Vec<u16>>;

    fn alloc_pd(&self) -> Result<Handle>;
    fn dealloc_pd(&self, pd: Handle) -> Result<()>;

    /// Registers memory for local reads and writes, and for `access`. Work requests will call its
    /// first byte `iova`, which must have the same offset in a page.
    ///
    /// # Safety
    ///
    /// Host memory must stay mapped until it is deregistered.
    unsafe fn register(
        &self,
        pd: Handle,
        memory: Memory<'_>,
        iova: u64,
        access: Access,
    ) -> Result<MrKeys>;
    fn deregister(&self, registration: Handle) -> Result<()>;

    /// RESET to INIT, after which receives may be posted.
    fn init_qp(&self, qp: Handle, port: u8, partition_index: u16, access: Access) -> Result<()>;
    /// INIT to RTR to RTS.
    fn connect_qp(&self, qp: Handle, path: &Path) -> Result<()>;
    /// RESET to INIT to RTR to RTS, for a UD queue pair.
    fn start_datagram_qp(&self, qp: Handle, settings: &DatagramSettings) -> Result<()>;
    /// Any state to ERR. All outstanding work is then flushed.
    fn fail_qp(&self, qp: Handle) -> Result<()>;
    /// Any state to RESET. The device then has written its last CQE for the queue pair's WRs, and
    /// touches their memory no more. The queue pair's unread events are discarded.
    fn reset_qp(&self, qp: Handle) -> Result<()>;
    fn destroy_qp(&self, qp: Handle) -> Result<()>;
    fn destroy_ah(&self, ah: Handle) -> Result<()>;
    fn destroy_cq(&self, cq: Handle) -> Result<()>;

    /// Asks for one event, when a message leaves fewer than `limit` receives in the queue.
    fn arm_srq(&self, srq: Handle, limit: u32) -> Result<()>;
    /// Waits for a bounded time until a queue pair in ERR has written the CQE of the shared receive
    /// that it was filling, on a device that does so only after the change of state.
    fn await_last_wqe(&self, _qp: QpId) {}
    fn destroy_srq(&self, srq: Handle) -> Result<()>;

    /// Creates an id of rdma_cm, for reliable connections.
    fn create_cm_id(self: Arc<Self>) -> Result<Box<dyn cm::CmId>>;

    /// Readable while [`next_event`](Self::next_event) has something to return.
    fn event_fd(&self) -> BorrowedFd<'_>;
    /// Never blocks.
    fn next_event(&self) -> Result<Option<DeviceEvent>>;

    /// How many packets the queue pair has sent again.
    fn retransmissions(&self, _qp: Handle) -> Option<u64> {
        None
    }

    fn inject(&self, _fault: Fault) -> std::io::Result<()> {
        Err(std::io::ErrorKind::Unsupported.into())
    }

    /// Does the work of a device that lives in this process.
    fn progress(&self) {}
}

/// A vendor's context: the source of its completion queues and address handles.
pub(crate) trait Provider: Debug + Send + Sync {
    /// Makes a ring for at least `depth` completions, whose events will carry `id`.
    fn create_cq(&self, id: CqId, depth: u32) -> Result<(Handle, AnyCompletionRing)>;

    /// Makes an address handle, which the device need not always hear of. The result is yet to be
    /// [aimed](Destination::aimed).
    fn create_ah(
        &self,
        pd: Handle,
        link: LinkLayer,
        to: &AddressVector,
    ) -> Result<(Option<Handle>, Destination)>;
}

/// A completion queue, as its device sees it.
pub(crate) trait CompletionRing: Send {
    /// Creates a queue pair in RESET whose WRs complete on this queue.
    fn create_qp(&mut self, init: &QpInit) -> Result<NewQp>;

    /// Creates a shared receive queue for `depth` receives of one SGE each, which will complete on
    /// this queue. Its async events will carry `id`.
    fn create_srq(&mut self, pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq>;

    /// Called once the shared receive queue is destroyed.
    fn forget_srq(&mut self, _id: SrqId) {}

    /// Called once the queue pair is destroyed and its CQEs are drained. Its index may then be
    /// reused.
    fn forget_qp(&mut self, _id: QpId) {}

    /// Called before a queue pair is created with the id of one that it replaces.
    fn reuse_id(&mut self, _id: QpId) {}

    /// Takes the next completion.
    fn next(&mut self) -> Option<Cqe>;

    /// As [`next`](Self::next), but it leaves a device that lives in this process undriven.
    fn next_waiting(&mut self) -> Option<Cqe> {
        self.next()
    }

    /// The common cases of [`next`](Self::next), few enough to be inlined into every poll.
    fn poll_fast(&mut self) -> FastPoll {
        FastPoll::Other
    }

    /// The next common case: takes the next completion only if it is a receive that has succeeded.
    /// Returns the `qp` and `position` of its [`Cqe`], and its message.
    fn next_received(&mut self) -> Option<(u32, u32, Message)> {
        None
    }

    /// Whether the device has sent or received packets since the last call. Only a device whose
    /// work is done by the polling thread ever returns true.
    fn moved_packets(&mut self) -> bool {
        false
    }

    /// Discards the events so far, and asks for one when the next completion is added.
    fn arm(&mut self, solicited_only: bool) -> Result<()>;

    /// Where a NIC's next entry lies, for the trace.
    fn cursor(&self) -> Option<RingCursor> {
        None
    }

    /// Readable once an event has come.
    fn fd(&self) -> BorrowedFd<'_>;

    /// Sleeps until a CQE may have come, or for `timeout`. The caller has just found the ring
    /// empty. If arming the queue uncovers a CQE, that is returned without sleeping.
    fn sleep(&mut self, timeout: Duration) -> Result<Option<Cqe>> {
        self.arm(false)?;
        // A completion that came before the arming need not raise an event.
        if let Some(cqe) = self.next() {
            return Ok(Some(cqe));
        }
        clock::sleep_on(&mut [PollFd::new(self.fd(), PollFlags::POLLIN)], Some(timeout))
            .map_err(|cause| Error::os("wait for a completion", cause))?;
        Ok(None)
    }

    /// Describes the ring, and how far it has been read.
    fn dump(&self, to: &mut Dump);
}

/// The send and receive queues of a queue pair.
///
/// Each write returns the WR's *position*: a number that the provider chooses, usually the WQE
/// index, and that the WR's [`Cqe`] will repeat. Modulo the queue's count of positions in
/// [`NewQp`], the positions of the outstanding WRs must differ from each other and from that of the
/// WR that retired last.
pub(crate) trait WorkQueues: Send {
    /// The queue pair has reached RTS.
    fn connected(&mut self, _path: &Path) {}

    /// Writes a request into the send queue. The device need not see it until the doorbell.
    ///
    /// # Safety
    ///
    /// Counting this one, no more requests may be outstanding than the queue pair's limits allow.
    /// `data` must be within those limits too, and its memory must live until the request ends.
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32;

    /// Rings the doorbell for the WQEs written since the last doorbell. There must be at least one.
    fn ring_send(&mut self);

    /// Writes one request and rings for it.
    ///
    /// # Safety
    ///
    /// As for [`write_send`](Self::write_send).
    #[inline(always)]
    unsafe fn post_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is the same.
        let position = unsafe { self.write_send(wqe, data) };
        self.ring_send();
        position
    }

    /// As [`write_send`](Self::write_send), on a UD queue pair. The operation is a send.
    ///
    /// # Safety
    ///
    /// The same, and the address handle must live until the request ends.
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32;

    /// Writes one datagram and rings for it.
    ///
    /// # Safety
    ///
    /// As for [`write_datagram`](Self::write_datagram).
    #[inline(always)]
    unsafe fn post_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is the same.
        let position = unsafe { self.write_datagram(wqe, to, data) };
        self.ring_send();
        position
    }

    /// Gives the device a receive of `len` bytes in all. `data` is never inline.
    ///
    /// # Safety
    ///
    /// As for [`write_send`](Self::write_send).
    unsafe fn post_receive(&mut self, data: Data<'_>, len: u32) -> u32;

    /// Where a NIC's next entry will lie, for the trace.
    fn cursor(&self, _queue: Queue) -> Option<RingCursor> {
        None
    }

    /// Whether the device has finished with the memory of every WR by the time that the move to the
    /// error state returns. If not, only destroying the queue pair makes that memory safe to reuse.
    fn stops_dma_in_error_state(&self) -> bool {
        true
    }

    /// Whether the rings can start again after RESET. If not, the queue pair is replaced instead.
    fn can_reset(&self) -> bool {
        true
    }

    /// The queue pair is in RESET, and none of its WRs is outstanding.
    fn reset(&mut self) {}

    /// The real status of the send WR at `position`, which the device reported as flushed.
    fn status_of_flushed(&self, _position: u32) -> Status {
        Status::Flushed
    }

    /// Describes both rings, and what the device has been told of them.
    fn dump(&self, to: &mut Dump);
}

/// A shared receive queue, as its device sees it.
///
/// Here the caller chooses each WR's *position*, which the WR's [`Cqe`] will repeat. It uses those
/// of [`NewSrq`] in rising order at first, and then in the order in which they were released. At
/// least one is always unused.
pub(crate) trait SharedQueue: Send {
    /// Gives the device a receive.
    ///
    /// # Safety
    ///
    /// `position` must be the next in the order above. Counting this one, no more receives may be
    /// outstanding than the queue's depth, and the memory must live until the receive ends.
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>);

    /// The receive at `position` has completed.
    fn release(&mut self, _position: u32) {}

    /// Where a NIC's next entry will lie if it is given `position`, for the trace.
    fn cursor(&self, _position: u32) -> Option<RingCursor> {
        None
    }

    /// Describes the ring, and what the device has been told of it.
    fn dump(&self, to: &mut Dump);
}

/// Memory to register.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Memory<'a> {
    Host { address: *mut u8, len: usize },
    DmaBuf { fd: BorrowedFd<'a>, offset: u64, len: usize },
}

/// What registering an MR returns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MrKeys {
    pub handle: Handle,
    pub lkey: u32,
    pub rkey: u32,
}

/// A NIC's ring, and how far the driver has come in it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RingCursor {
    pub format: Format,
    pub ring: *const u8,
    /// The ring's size in bytes.
    pub len: usize,
    /// Where the next entry starts, in bytes.
    pub next: usize,
    /// The most bytes that an entry takes.
    pub longest: usize,
}

/// What a queue pair is created with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpInit {
    pub pd: Handle,
    /// Its async events will carry this, and its CQEs the index.
    pub id: QpId,
    pub transport: Transport,
    /// The device may round them up, which the caller never learns.
    pub limits: QueueLimits,
    /// With one, the receive depth is 0.
    pub srq: Option<Handle>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    /// A reliable connection.
    Rc,
    /// Unreliable datagrams.
    Ud,
}

pub(crate) struct NewQp {
    pub handle: Handle,
    pub number: u32,
    pub queues: AnyWorkQueues,
    /// A power of two.
    pub send_positions: u32,
    /// A power of two.
    pub receive_positions: u32,
}

pub(crate) struct NewSrq {
    pub handle: Handle,
    pub queue: AnySharedQueue,
    /// More than the depth.
    pub positions: u32,
}

/// All that RTR and RTS need, in the units of `struct ib_qp_attr`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Path {
    pub vector: AddressVector,
    pub mtu: Mtu,
    pub remote_number: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    /// 4.096 µs times two to this power.
    pub timeout: u8,
    pub retries: u8,
    /// 7 is for ever.
    pub rnr_retries: u8,
    /// A code from the table of RNR delays.
    pub rnr_timer: u8,
    pub reads_out: u8,
    pub reads_in: u8,
    /// The P_Key index, where it is not the one that INIT was given.
    pub partition_index: Option<u16>,
}

/// All that a UD queue pair needs on its way to RTS.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DatagramSettings {
    pub port: u8,
    pub partition_index: u16,
    pub qkey: u32,
    pub psn: u32,
}

/// The way to a peer's port, as `struct rdma_ah_attr`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AddressVector {
    pub port: u8,
    /// On Ethernet, the peer's UDP port, or 0 for 4791. NICs and rxe ignore it there.
    pub remote_lid: u16,
    /// Absent only within an InfiniBand subnet.
    pub route: Option<GlobalRoute>,
    pub service_level: u8,
    /// On InfiniBand, which of the port's LIDs to send from.
    pub source_path_bits: u8,
    /// A code for the rate of the path's slowest link, or 0 for the port's own.
    pub static_rate: u8,
    /// How long the kernel may look for the peer's MAC address.
    pub resolve_timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GlobalRoute {
    pub local_index: u8,
    pub local: Gid,
    pub remote: Gid,
    pub traffic_class: u8,
    /// Selects the UDP source port. 0 leaves it to the device.
    pub flow_label: u32,
}

impl GlobalRoute {
    /// The kernel replaces it with the route's on RoCE.
    pub const HOP_LIMIT: u8 = 64;

    /// The port that the flow label selects, as `rdma_flow_label_to_udp_sport` has it.
    pub fn udp_source_port(&self) -> Option<u16> {
        let label = self.flow_label;
        (label != 0).then_some(0xC000 | (label ^ label >> 14) as u16)
    }
}

/// Where a datagram goes, ready to be copied into its WQE.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Destination {
    /// The number of the peer's queue pair.
    pub number: u32,
    pub qkey: u32,
    /// The address handle's place in the device's table.
    pub ah_number: u32,
    /// mlx5 has no such table. Each of its WQEs carries the whole vector, with the fields above.
    /// It is kept in the WQE's own layout, so that a post has only to copy it.
    pub av: Av,
}

impl Destination {
    /// The same port, and the queue pair with this number and Q_Key.
    pub fn aimed(self, number: u32, qkey: u32) -> Self {
        let av = Av { dqp_dct: (number | EXTENDED_UD_AV).into(), qkey: qkey.into(), ..self.av };
        Self { number, qkey, av, ..self }
    }
}

/// A checked send request, without its data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wqe {
    /// Never one of the receive operations.
    pub operation: Operation,
    pub signaled: bool,
    pub fenced: bool,
    /// In place of the fence, on a device with [`Capabilities::strong_order`].
    pub strongly_ordered: bool,
    pub solicited: bool,
    /// How many requests the send queue took before it, wrapping.
    pub number: u32,
    /// The bytes of data, in all.
    pub len: u32,
    pub remote: Remote,
    /// In host order.
    pub immediate: u32,
    /// The addend, or the value to swap in.
    pub operand: u64,
    pub compare: u64,
}

impl Wqe {
    /// The rkey that goes into the WQE, which for an empty read is 0.
    ///
    /// No responder checks the key of an empty read. But Linux 6.12's rxe remembers the read under
    /// key 0, and after a lost response it ignores a repeat with any other, until retries run out.
    #[inline(always)]
    pub fn rkey(&self) -> u32 {
        if self.operation == Operation::Read && self.len == 0 { 0 } else { self.remote.key }
    }
}

/// A CQE, in terms common to all vendors. It ends one WR, and with it the unsignaled WRs before
/// that one in the same queue. No field is trusted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Cqe {
    /// The [`QpId::index`] of the queue pair.
    pub qp: u32,
    pub position: u32,
    pub kind: CqeKind,
}

/// What the inlined part of a poll finds in a completion ring.
#[derive(Clone, Copy, Debug)]
pub(crate) enum FastPoll {
    Empty,
    /// A [`Cqe`] of the kind [`CqeKind::Sent`], which has been taken.
    Sent {
        qp: u32,
        position: u32,
    },
    /// Nothing was taken, and [`CompletionRing::next`] must look.
    Other,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum CqeKind {
    Sent,
    Received(Message),
    Failed {
        queue: Queue,
        status: Status,
        vendor_error: u32,
    },
    /// The queue pair has failed, and the device will report no more of its requests. They are
    /// flushed in software, and the position means nothing.
    Abandoned,
    /// The ring has overrun, on a device that has no event for that. No queue pair is named.
    Overrun,
    /// An entry that the provider cannot read, and the opcode that it had.
    Unknown(u32),
}

/// What has taken a receive.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Message {
    /// For a datagram, with the 40 bytes of its route header.
    pub len: u32,
    /// In host order.
    pub immediate: Option<u32>,
    /// Whether it is a write with immediate, and not a send.
    pub written: bool,
    /// It means nothing on a reliable connection.
    pub origin: Origin,
}

/// What a CQE says of a datagram's sender. Its GID is in the route header.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Origin {
    /// Its queue pair's number, the service level, and whether there is a route header. They are
    /// packed as in mlx5's CQE, so that a poll there copies one word.
    pub flags_and_number: u32,
    /// It means nothing to a port that has no LID itself.
    pub lid: u16,
}

impl Origin {
    /// A sender on RoCE, where every packet has a route header.
    #[inline(always)]
    pub fn on_roce(number: u32, lid: u16) -> Self {
        Self { flags_and_number: number | CQE_GRH_MASK, lid }
    }

    #[inline(always)]
    pub fn number(self) -> u32 {
        self.flags_and_number & 0xFF_FFFF
    }

    /// On RoCE, mlx5 has the kind of IP header here instead.
    #[inline(always)]
    pub fn service_level(self) -> u8 {
        (self.flags_and_number >> 24) as u8 & 0xF
    }

    #[inline(always)]
    pub fn has_grh(self) -> bool {
        self.flags_and_number & CQE_GRH_MASK != 0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Send,
    Receive,
}
