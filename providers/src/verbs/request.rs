//! Work requests for the send queue.

use super::{IncomingPayload, Operation, OutgoingPayload};
use crate::provider::Wqe;

/// An address in a peer's MR, with the rkey. The peer gets it from
/// [`Registration::remote`](super::Registration::remote).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Remote {
    /// The address.
    #[doc(alias("raddr", "remote_addr"))]
    pub address: u64,
    /// The rkey.
    #[doc(alias = "rkey")]
    pub key: u32,
}

impl Remote {
    /// The byte `offset` further on. Only the peer's device checks the bounds.
    #[inline(always)]
    #[must_use]
    pub fn at(self, offset: u64) -> Self {
        Self { address: self.address.wrapping_add(offset), key: self.key }
    }
}

/// A work request (WR) for [`QueuePair::post`](super::QueuePair::post). Build it in the call, where
/// the compiler folds it away. By default it has id 0 and is signaled.
#[derive(Debug)]
#[must_use = "a request does nothing until it is posted"]
pub struct Request<P> {
    pub(super) wqe: Wqe,
    pub(super) id: u64,
    pub(super) payload: P,
}

impl<P: OutgoingPayload> Request<P> {
    /// Writes `data` to the peer's memory.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_WRITE", "ibv_wr_rdma_write"))]
    pub fn write(data: P, to: Remote) -> Self {
        Self::new(Operation::Write, data, to)
    }

    /// Writes, then completes one of the peer's receives with `immediate`.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_WRITE_WITH_IMM", "ibv_wr_rdma_write_imm"))]
    pub fn write_with_immediate(data: P, to: Remote, immediate: u32) -> Self {
        let mut request = Self::new(Operation::WriteWithImmediate, data, to);
        request.wqe.immediate = immediate;
        request
    }

    /// Sends `data` into the peer's oldest receive.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND", "ibv_wr_send"))]
    pub fn send(data: P) -> Self {
        Self::new(Operation::Send, data, Remote { address: 0, key: 0 })
    }

    /// Sends, and puts `immediate` in the peer's completion.
    #[inline(always)]
    #[doc(alias("IBV_WR_SEND_WITH_IMM", "ibv_wr_send_imm"))]
    pub fn send_with_immediate(data: P, immediate: u32) -> Self {
        let mut request = Self::send(data);
        (request.wqe.operation, request.wqe.immediate) = (Operation::SendWithImmediate, immediate);
        request
    }
}

impl<P: IncomingPayload> Request<P> {
    /// Fills `into` from the peer's memory.
    #[inline(always)]
    #[doc(alias("IBV_WR_RDMA_READ", "ibv_wr_rdma_read"))]
    pub fn read(into: P, from: Remote) -> Self {
        Self::new(Operation::Read, into, from)
    }

    /// Adds `value` to the peer's aligned 64-bit `word`, wrapping. `previous` must be 8 bytes, and
    /// gets what the word held, in this host's byte order.
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_FETCH_AND_ADD", "ibv_wr_atomic_fetch_add"))]
    pub fn fetch_add(previous: P, word: Remote, value: u64) -> Self {
        let mut request = Self::new(Operation::FetchAdd, previous, word);
        request.wqe.operand = value;
        request
    }

    /// Stores `new` in the peer's aligned 64-bit `word` if it holds `expected`. `previous` is as
    /// for [`fetch_add`](Self::fetch_add).
    #[inline(always)]
    #[doc(alias("IBV_WR_ATOMIC_CMP_AND_SWP", "ibv_wr_atomic_cmp_swp"))]
    pub fn compare_swap(previous: P, word: Remote, expected: u64, new: u64) -> Self {
        let mut request = Self::new(Operation::CompareSwap, previous, word);
        (request.wqe.compare, request.wqe.operand) = (expected, new);
        request
    }
}

impl<P> Request<P> {
    #[inline(always)]
    fn new(operation: Operation, payload: P, remote: Remote) -> Self {
        let wqe = Wqe {
            operation,
            signaled: true,
            fenced: false,
            strongly_ordered: false,
            solicited: false,
            number: 0,
            len: 0,
            remote,
            immediate: 0,
            operand: 0,
            compare: 0,
        };
        Self { wqe, id: 0, payload }
    }

    /// Sets the wr_id, which the request's completion will carry.
    #[inline(always)]
    #[doc(alias = "wr_id")]
    pub fn id(mut self, id: u64) -> Self {
        self.id = id;
        self
    }

    /// With `false`, the request yields a completion only if it fails. A later completion from the
    /// same send queue then implies that it succeeded, and frees its place in the queue.
    ///
    /// A request that holds a [`Buffer`](super::Buffer) is always signaled, to hand the buffer
    /// back. Unsignaled requests cannot jam a queue: when the queue is full, polling makes room.
    #[inline(always)]
    #[doc(alias("IBV_SEND_SIGNALED", "unsignaled"))]
    pub fn signaled(mut self, signaled: bool) -> Self {
        self.wqe.signaled = signaled;
        self
    }

    /// Holds the request back until earlier reads and atomics on the queue pair have completed.
    /// Without a fence, a write can overtake them.
    ///
    /// Under adaptive routing a write can overtake earlier writes too. To keep a flag behind its
    /// data, post a read between them and fence the flag, or use an atomic or an immediate.
    #[inline(always)]
    #[doc(alias = "IBV_SEND_FENCE")]
    pub fn fenced(mut self) -> Self {
        self.wqe.fenced = true;
        self
    }

    /// Holds a write back until the peer has placed the queue pair's earlier writes, with no round
    /// trip. This keeps a flag behind its data under adaptive routing. It does not order the writes
    /// to an MR that has [`RELAXED_ORDERING`](super::Access::RELAXED_ORDERING). To wait for earlier
    /// reads and atomics, use [`fenced`](Self::fenced) alone.
    ///
    /// It needs a device with [`strong_order`](super::Capabilities::strong_order). Any other refuses
    /// the post with [`NoStrongOrder`](super::PostError::NoStrongOrder).
    #[inline(always)]
    pub fn strongly_ordered(mut self) -> Self {
        self.wqe.strongly_ordered = true;
        self.fenced()
    }

    /// Marks the receive that this request completes as solicited. It then wakes a peer that called
    /// [`arm_solicited`](super::CompletionQueue::arm_solicited).
    #[inline(always)]
    #[doc(alias = "IBV_SEND_SOLICITED")]
    pub fn solicited(mut self) -> Self {
        self.wqe.solicited = true;
        self
    }
}
