//! The list of providers, as the data path sees it: enums, so that calls can be inlined.
//!
//! The providers of NICs are inlined into the caller. The others are reached through a call, which
//! is nothing beside their other costs and keeps each call site small.
//!
//! A new provider falls into no default arm unnoticed: the compiler shows where it must be added.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::dump::Dump;
use crate::hint::{cold, out_of_line};
use crate::provider::{
    CompletionRing, Cqe, Destination, FastPoll, Handle, NewQp, NewSrq, Path, QpInit, Queue,
    RingCursor, SharedQueue, WorkQueues, Wqe,
};
use crate::trace;
use crate::verbs::{Data, QpId, Sge, SrqId, Status};
use crate::{Result, bnxt, mlx5, rxe, soft};

// An explicit tag is one compare. A tag hidden in a niche takes several instructions to decode.
#[repr(u8)]
pub(crate) enum AnyWorkQueues {
    Mlx5(mlx5::Queues),
    Bnxt(bnxt::Queues),
    Rxe(rxe::Queues),
    Soft(soft::Queues),
    Traced(Box<trace::Queues>),
}

#[repr(u8)]
pub(crate) enum AnyCompletionRing {
    Mlx5(mlx5::Cq),
    Bnxt(bnxt::Cq),
    Rxe(rxe::Cq),
    Soft(soft::Cq),
    Traced(Box<trace::Cq>),
}

#[repr(u8)]
pub(crate) enum AnySharedQueue {
    Mlx5(mlx5::Srq),
    Bnxt(bnxt::Srq),
    Rxe(rxe::Srq),
    Soft(soft::Srq),
    Traced(Box<trace::Srq>),
}

macro_rules! dispatch {
    ($self:ident, $provider:ident => $call:expr) => {
        match $self {
            Self::Mlx5($provider) => $call,
            Self::Bnxt($provider) => $call,
            Self::Rxe($provider) => $call,
            Self::Soft($provider) => $call,
            Self::Traced($provider) => $call,
        }
    };
}

/// As `dispatch`, but inlined only for the NICs.
macro_rules! dispatch_inline {
    ($self:ident, $($data:ident,)? |$provider:ident| $call:expr) => {
        match $self {
            Self::Mlx5($provider) => $call,
            Self::Bnxt($provider) => $call,
            Self::Rxe(_) | Self::Soft(_) | Self::Traced(_) => {
                // Without this hint, the compiler would confine the caller's loop to the registers
                // that survive a call.
                cold();
                dispatch_inline!(@out_of_line $($data)?, dispatch!($self, $provider => $call))
            }
        }
    };
    (@out_of_line $data:ident, $call:expr) => {
        $data.out_of_line(move |$data| $call)
    };
    (@out_of_line, $call:expr) => {
        out_of_line(move || $call)
    };
}

/// Evaluates `$call` with the completion ring of a NIC, and gives `None` for any other device.
///
/// Unlike a method of the enum, this gives each NIC its own copy of all that follows the read of a
/// CQE. What the NIC's CQEs never say is then a constant in that copy.
macro_rules! with_nic_ring {
    ($any:expr, |$ring:ident| $call:expr) => {
        match $any {
            AnyCompletionRing::Mlx5($ring) => $call,
            AnyCompletionRing::Bnxt($ring) => $call,
            // As in `poll_fast`, naming the others would have them tested for first.
            _ => None,
        }
    };
}
pub(crate) use with_nic_ring;

impl AnyWorkQueues {
    /// Whether a WQE may have been written since the last doorbell, so that `ring_send` may be
    /// called. bnxt does not keep track: its doorbell only carries the producer index, and
    /// repeating one is harmless.
    #[inline]
    pub fn may_ring_send(&self) -> bool {
        match self {
            Self::Mlx5(queues) => queues.has_unrung_sends(),
            Self::Traced(queues) => queues.inner().may_ring_send(),
            Self::Rxe(queues) => queues.has_unrung_sends(),
            Self::Soft(queues) => queues.has_unrung_sends(),
            Self::Bnxt(_) => true,
        }
    }

    /// Whether a WQE needs a doorbell in order to be flushed. bnxt's are flushed in software.
    pub fn flushes_only_rung_sends(&self) -> bool {
        match self {
            Self::Traced(queues) => queues.inner().flushes_only_rung_sends(),
            Self::Mlx5(_) | Self::Rxe(_) | Self::Soft(_) => true,
            Self::Bnxt(_) => false,
        }
    }
}

impl WorkQueues for AnyWorkQueues {
    fn connected(&mut self, path: &Path) {
        dispatch!(self, queues => queues.connected(path))
    }

    #[inline(always)]
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch_inline!(self, data, |queues| queues.write_send(wqe, data)) }
    }

    #[inline(always)]
    fn ring_send(&mut self) {
        dispatch_inline!(self, |queues| queues.ring_send())
    }

    #[inline(always)]
    unsafe fn post_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch_inline!(self, data, |queues| queues.post_send(wqe, data)) }
    }

    #[inline(always)]
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch_inline!(self, data, |queues| queues.write_datagram(wqe, to, data)) }
    }

    #[inline(always)]
    unsafe fn post_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch_inline!(self, data, |queues| queues.post_datagram(wqe, to, data)) }
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, data: Data<'_>, len: u32) -> u32 {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch_inline!(self, data, |queues| queues.post_receive(data, len)) }
    }

    fn can_reset(&self) -> bool {
        dispatch!(self, queues => queues.can_reset())
    }

    fn reset(&mut self) {
        dispatch!(self, queues => queues.reset())
    }

    #[cold]
    fn status_of_flushed(&self, position: u32) -> Status {
        dispatch!(self, queues => queues.status_of_flushed(position))
    }

    fn stops_dma_in_error_state(&self) -> bool {
        dispatch!(self, queues => queues.stops_dma_in_error_state())
    }

    fn cursor(&self, queue: Queue) -> Option<RingCursor> {
        dispatch!(self, queues => queues.cursor(queue))
    }

    fn dump(&self, to: &mut Dump) {
        dispatch!(self, queues => queues.dump(to))
    }
}

impl SharedQueue for AnySharedQueue {
    #[inline(always)]
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>) {
        // SAFETY: the caller's promise is passed on.
        unsafe { dispatch_inline!(self, |queue| queue.post(position, sge)) }
    }

    #[inline(always)]
    fn release(&mut self, position: u32) {
        dispatch_inline!(self, |queue| queue.release(position))
    }

    fn cursor(&self, position: u32) -> Option<RingCursor> {
        dispatch!(self, queue => queue.cursor(position))
    }

    fn dump(&self, to: &mut Dump) {
        dispatch!(self, queue => queue.dump(to))
    }
}

impl AnyCompletionRing {
    fn is_nic(&self) -> bool {
        match self {
            Self::Mlx5(_) | Self::Bnxt(_) => true,
            Self::Rxe(_) | Self::Soft(_) | Self::Traced(_) => false,
        }
    }
}

impl CompletionRing for AnyCompletionRing {
    fn create_qp(&mut self, init: &QpInit) -> Result<NewQp> {
        dispatch!(self, ring => ring.create_qp(init))
    }

    fn create_srq(&mut self, pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq> {
        dispatch!(self, ring => ring.create_srq(pd, id, depth))
    }

    fn forget_srq(&mut self, id: SrqId) {
        dispatch!(self, ring => ring.forget_srq(id))
    }

    fn forget_qp(&mut self, id: QpId) {
        dispatch!(self, ring => ring.forget_qp(id))
    }

    fn reuse_id(&mut self, id: QpId) {
        dispatch!(self, ring => ring.reuse_id(id))
    }

    #[inline(always)]
    fn poll_fast(&mut self) -> FastPoll {
        match self {
            Self::Mlx5(ring) => ring.poll_fast(),
            Self::Bnxt(ring) => ring.poll_fast(),
            // If this arm named its variants, the compiler would test for them first, at a cost of
            // up to three instructions in each poll of a NIC.
            _ => {
                debug_assert!(!self.is_nic(), "a NIC's poll must be inlined above");
                FastPoll::Other
            }
        }
    }

    #[inline]
    fn next(&mut self) -> Option<Cqe> {
        dispatch!(self, ring => ring.next())
    }

    fn next_waiting(&mut self) -> Option<Cqe> {
        dispatch!(self, ring => ring.next_waiting())
    }

    fn moved_packets(&mut self) -> bool {
        dispatch!(self, ring => ring.moved_packets())
    }

    fn arm(&mut self, solicited_only: bool) -> Result<()> {
        dispatch!(self, ring => ring.arm(solicited_only))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        dispatch!(self, ring => ring.fd())
    }

    fn sleep(&mut self, timeout: Duration) -> Result<Option<Cqe>> {
        dispatch!(self, ring => ring.sleep(timeout))
    }

    fn cursor(&self) -> Option<RingCursor> {
        dispatch!(self, ring => ring.cursor())
    }

    fn dump(&self, to: &mut Dump) {
        dispatch!(self, ring => ring.dump(to))
    }
}
