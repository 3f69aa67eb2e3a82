//! What the transport needs from a device: its rings, its memory and its completion queues.

use std::time::Instant;

use bellpull_hw_specs::roce::Grh;

use crate::{MacHeader, Psn, Route};

/// The most scatter/gather entries that a WQE can have without an allocation.
pub const MAX_SGE: usize = 64;

/// The most inline bytes that a WQE can have without an allocation.
pub const MAX_INLINE: usize = 1024;

/// A device's side of the transport. Every call is made under the device's lock.
///
/// The transport keeps no copy of a send WQE. It names one by its *position*, a number that means
/// something only to the host: the first is 0, and each WQE gives the position of the next. It
/// fetches a WQE again whenever it resumes it, resends it or scatters a response for it.
pub trait Host {
    /// The host's own name for a queue pair, such as an index into its table.
    type Qp: Copy;

    /// Describes the WQE at `start.position` in `wqe`, which arrives cleared. Returns false if no
    /// doorbell has announced one there yet. A WQE that cannot be executed is still described,
    /// as [`Operation::Invalid`], with a `next` that leads towards the end of the queue.
    fn fetch_send(&mut self, qp: Self::Qp, start: Start, wqe: &mut SendWqe) -> bool;

    /// Says which WQE holds `psn`. Asked for each WQE that is about to be resent, with the
    /// transport's own record in `recorded`.
    ///
    /// A device that replays from a table written by its driver answers from that table. To
    /// replay from anywhere but `recorded` would corrupt the stream, so any other answer fails
    /// the WQE with [`Status::LocalQpOperation`].
    fn locate(&mut self, qp: Self::Qp, psn: Psn, recorded: Start) -> Option<Start> {
        let _ = (qp, psn);
        Some(recorded)
    }

    /// Carries out an [`Operation::Local`], once. Every earlier WQE has completed, and no later
    /// one has begun.
    fn execute(&mut self, qp: Self::Qp, wqe: &SendWqe) -> Result<(), Status> {
        let _ = (qp, wqe);
        Err(Status::LocalQpOperation)
    }

    /// Retires the oldest send WQE. Called for each in order, signalled or not.
    fn complete_send(&mut self, qp: Self::Qp, completion: SendCompletion);

    /// Takes the next receive, from the queue pair's own queue or a shared one, and describes it
    /// in `wqe`, which arrives cleared. Returns false if there is none.
    fn take_recv(&mut self, qp: Self::Qp, wqe: &mut RecvWqe) -> bool;

    /// Retires the receive that `qp` took last. What `qp` wrote before must be visible first.
    fn complete_recv(&mut self, qp: Self::Qp, completion: RecvCompletion);

    /// Whether `len` bytes at `target` are open to `qp`. Never asked about an empty range.
    fn check(&mut self, qp: Self::Qp, target: DmaTarget, len: u32) -> Result<(), Denied>;

    /// Checks the range and copies it to `to`. It must see what `qp` wrote before.
    fn read(&mut self, qp: Self::Qp, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied>;

    /// Checks the range and copies `from` to it. With [`Access::RemoteWrite`] the bytes may land
    /// late, even after the ACK has left.
    fn write(&mut self, qp: Self::Qp, target: DmaTarget, from: &[u8]) -> Result<(), Denied>;

    /// As [`write`](Self::write), into the receive that `qp` took last. The keys of a shared
    /// queue's receives belong to that queue's protection domain.
    #[inline]
    fn write_received(
        &mut self,
        qp: Self::Qp,
        target: DmaTarget,
        from: &[u8],
    ) -> Result<(), Denied> {
        self.write(qp, target, from)
    }

    /// What precedes a datagram in its receive, given the sender's LID, and the packet's length and
    /// IP header. With `None`, those bytes are skipped.
    fn route_header(&mut self, slid: u16, len: u16, ip_header: Grh) -> Option<Grh> {
        let _ = (slid, len);
        Some(ip_header)
    }

    /// What `qp` wrote so far must land before whatever it writes next.
    fn keep_order(&mut self, qp: Self::Qp) {
        let _ = qp;
    }

    /// Checks the aligned word at `target`, applies `atomic` and returns what the word held. It
    /// must see what `qp` wrote before, and need not be atomic against the CPU.
    fn atomic(&mut self, qp: Self::Qp, target: DmaTarget, atomic: Atomic) -> Result<u64, Denied>;

    /// Whether it has keys that a peer may invalidate. If not, a send that asks for that is refused
    /// before it takes a receive.
    fn can_invalidate(&self) -> bool {
        false
    }

    /// Invalidates an rkey for the peer of `qp`. What was written through it must land first.
    fn invalidate(&mut self, qp: Self::Qp, key: u32) -> Result<(), Denied> {
        let _ = (qp, key);
        Err(Denied)
    }

    /// Reports what no completion can.
    fn event(&mut self, qp: Self::Qp, event: Event);

    /// The next thing that the host has to tell the transport. Drained twice in each step.
    fn poll_notice(&mut self) -> Option<Notice> {
        None
    }

    /// Ends a step: the moment to publish coalesced completions or to place late data. Returns
    /// when the host wants another step even if nothing else happens.
    fn end_step(&mut self, now: Instant) -> Option<Instant> {
        let _ = now;
        None
    }
}

/// What a host can tell the transport about the queue pair with this number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// One of its queues has new WQEs. Receives need this only in order to be flushed.
    Doorbell(u32),
    /// It must enter the error state, for instance because its completion queue overran.
    Fail(u32),
}

/// Where a send WQE begins, in the ring and on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Start {
    /// Its position in the host's ring.
    pub position: u32,
    /// The PSN of its first packet. Meaningless while the queue is being flushed.
    pub psn: Psn,
}

/// A send WQE, in no vendor's format.
#[derive(Clone, Debug, Default)]
pub struct SendWqe {
    /// The position of the WQE after this one.
    pub next: u32,
    /// Anything that the host wants back in the completion.
    pub tag: u64,
    /// What to do.
    pub operation: Operation,
    /// Handed back in the completion.
    pub signaled: bool,
    /// Whether to wait until earlier reads and atomics have completed.
    pub fence: bool,
    /// Whether the peer must place all earlier writes before this send or write.
    pub ordered: bool,
    /// Whether the peer's receive completion counts as solicited.
    pub solicited: bool,
    /// Whether a read or an atomic is sent before its `sges` are checked. A bad lkey then fails it
    /// only when the response arrives, after the peer has carried it out.
    pub check_sink_late: bool,
    /// The source of a send or write, or where a read or atomic puts its result.
    pub sges: Vec<Sge>,
    /// Bytes of a send or write that precede those of `sges`.
    pub inline: Vec<u8>,
    /// Where a datagram goes. A reliable connection does not look at it.
    pub destination: Option<Destination>,
}

/// Where a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination {
    /// The way to its device, from a path that is [for datagrams](crate::Path::for_datagrams).
    pub route: Route,
    /// The number of the queue pair there.
    pub qp: u32,
    /// That queue pair's Q_Key. With the top bit set, the sender's own is used.
    pub qkey: u32,
}

/// The work that a send WQE asks for. Immediate data goes on the wire as a big-endian number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Fills the peer's next receive, with optional immediate data.
    Send(Option<u32>),
    /// Fills the peer's next receive, and then invalidates this rkey of the peer's.
    SendInvalidate(u32),
    /// Writes the peer's memory. With immediate data it also consumes a receive.
    Write(Remote, Option<u32>),
    /// Reads the peer's memory.
    Read(Remote),
    /// Updates a word of the peer's memory. The old value is stored in the CPU's byte order.
    Atomic(Remote, Atomic),
    /// Sends nothing, and completes in its turn.
    Nop,
    /// Sends nothing, and has the host [`execute`](Host::execute) it in its turn: a change of a key.
    Local,
    /// Fails with this status in its turn.
    Invalid(Status),
}

impl Default for Operation {
    fn default() -> Self {
        Self::Invalid(Status::LocalQpOperation)
    }
}

/// An address in the peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The first byte.
    pub address: u64,
    /// The peer's key for it.
    pub key: u32,
}

/// An update of one 8-byte word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Adds, wrapping.
    FetchAdd(u64),
    /// Stores `swap` if the word holds `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The value to store.
        swap: u64,
    },
}

impl Atomic {
    /// What a word that held `original` holds afterwards.
    pub fn apply(self, original: u64) -> u64 {
        match self {
            Self::FetchAdd(addend) => original.wrapping_add(addend),
            Self::CompareSwap { compare, swap } if original == compare => swap,
            Self::CompareSwap { .. } => original,
        }
    }
}

/// A range of local memory. An empty one is skipped, whatever its key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sge {
    /// The first byte.
    pub address: u64,
    /// The length in bytes.
    pub len: u32,
    /// The local key.
    pub key: u32,
}

/// A receive WQE, in no vendor's format.
#[derive(Clone, Debug, Default)]
pub struct RecvWqe {
    /// Anything that the host wants back in the completion.
    pub tag: u64,
    /// Whether the WQE is unusable. It then fails with [`Status::LocalQpOperation`].
    pub malformed: bool,
    /// Where the message goes.
    pub sges: Vec<Sge>,
}

/// An address in this device's memory, and the right needed there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaTarget {
    /// The first byte, as an I/O virtual address.
    pub address: u64,
    /// A local or remote key, as `access` implies.
    pub key: u32,
    /// On whose behalf, and to do what.
    pub access: Access,
}

/// A kind of access to registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Gathering a send or write. Every key allows it.
    LocalRead,
    /// Scattering a receive, or the result of a read or atomic.
    LocalWrite,
    /// A peer's read.
    RemoteRead,
    /// A peer's write.
    RemoteWrite,
    /// A peer's atomic.
    RemoteAtomic,
}

/// The key is unknown, is another domain's, lacks the right or does not cover the range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Denied;

/// How a WQE ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It was carried out.
    Success,
    /// A message is too long for its receive or for the protocol, or an atomic's result is not
    /// given eight bytes.
    LocalLength,
    /// The WQE is malformed.
    LocalQpOperation,
    /// A local key does not grant the access.
    LocalProtection,
    /// The queue pair failed before this WQE was done.
    Flushed,
    /// The response does not fit the request.
    BadResponse,
    /// The responder found the request invalid. On a receive: this side found it so.
    RemoteInvalidRequest,
    /// The remote key does not grant the access.
    RemoteAccess,
    /// The responder failed by its own fault.
    RemoteOperation,
    /// The peer did not answer in time.
    RetryExceeded,
    /// The peer posted no receive in time.
    RnrRetryExceeded,
}

/// The end of a send WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SendCompletion {
    /// The WQE's position.
    pub position: u32,
    /// The position after it.
    pub next: u32,
    /// As fetched.
    pub tag: u64,
    /// As fetched. Verbs reports a failure even if this is false.
    pub signaled: bool,
    /// The message's length in bytes.
    pub len: u32,
    /// How it ended.
    pub status: Status,
}

/// The end of a receive WQE.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecvCompletion {
    /// As taken.
    pub tag: u64,
    /// What arrived, or a status other than [`Status::Success`].
    pub outcome: Result<Received, Status>,
}

/// A message that consumed a receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    /// Whether it was a write with immediate data, which leaves the receive's buffers alone.
    pub write: bool,
    /// The bytes sent or written. A datagram's include the 40 of its route header.
    pub len: u32,
    /// Its immediate data.
    pub immediate: Option<u32>,
    /// The rkey that it invalidated.
    pub invalidated: Option<u32>,
    /// Whether the sender asked for an event.
    pub solicited: bool,
    /// Who sent it, if it is a datagram.
    pub origin: Option<Origin>,
}

/// What a completion says of a datagram's sender. The addresses are in the route header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    /// The number of its queue pair.
    pub qp: u32,
    /// The UDP port on which it listens, or 0 for 4791.
    pub slid: u16,
    /// Whether the receive starts with a route header.
    pub has_grh: bool,
    /// Whether the packet came over IPv4.
    pub is_ipv4: bool,
    /// The packet's partition key.
    pub pkey: u16,
    /// The header of its frame. A UDP socket shows none.
    pub mac_header: MacHeader,
}

/// An asynchronous event of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A request arrived before the queue pair was ready to send (`IBV_EVENT_COMM_EST`).
    Established,
    /// A peer's invalid request failed the queue pair (`IBV_EVENT_QP_REQ_ERR`).
    InvalidRequest,
    /// A peer's access violation failed the queue pair (`IBV_EVENT_QP_ACCESS_ERR`).
    AccessViolation,
    /// The queue pair has failed, and will take no more receives from its shared queue
    /// (`IBV_EVENT_QP_LAST_WQE_REACHED`).
    LastWqeReached,
}
