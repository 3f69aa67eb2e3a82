//! What a vendor adds to the silicon: the format of its rings.

use std::fmt::Debug;

use bellpull_roce::{
    Psn, QpConfig, RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start, Status,
};

use super::{AsyncEvent, GuestKeys, Holder, Refused, Sabotage};

/// A completion was lost, because its queue was full.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Overrun;

/// One half of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Send,
    Receive,
}

/// A shared receive queue's capacities, and the limit to which it is armed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SrqAttributes {
    pub(crate) max_wr: u32,
    pub(crate) max_sge: u32,
    pub(crate) limit: u32,
}

/// A receive queue that serves several queue pairs.
pub(crate) trait SharedQueue: Debug + Send + Sync {
    fn number(&self) -> u32;

    /// The protection domain of its receives' lkeys, which need not be that of a queue pair.
    fn domain(&self) -> u32;

    /// As [`Rings::take_recv`].
    fn take(&self, wqe: &mut RecvWqe) -> bool;

    /// Asks for one event, when fewer than `limit` receives are left.
    fn arm(&self, limit: u32) -> Result<(), Refused>;

    fn query(&self) -> SrqAttributes;
}

/// A queue pair's rings. The methods that share a name with [`bellpull_roce::Host`]'s do the same.
pub(crate) trait Rings: Debug + Send + 'static {
    /// How wide a queue pair number is.
    const QPN_BITS: u32;
    /// How wide a completion queue's number is.
    const CQN_BITS: u32 = 24;
    /// Whether the chip's atomics are atomic against the CPU's too.
    const COHERENT_ATOMICS: bool = false;
    /// Whether a packet that arrives before RTS raises an event.
    const REPORTS_FIRST_PACKET: bool = true;

    /// Whether a queue pair that fails for a cause of its own reports its last WQE, as one
    /// that is moved to the error state does.
    const REPORTS_LAST_WQE_AFTER_FAULT: bool = true;

    /// The vendor's completion queue.
    type Cq: Sabotage + Debug + Send;

    fn depths(&self) -> QpConfig;

    /// Tells the rings their queue pair's number, before anything else.
    fn assign(&mut self, qpn: u32);

    /// Tells them that their receives come from the shared queue with this number.
    fn share(&mut self, _srqn: u32) {}

    /// The page through which it is rung: a UAR, or a DPI. That is all that keeps one process from
    /// ringing another's queues.
    fn doorbell_page(&self) -> u32;

    fn fetch_send(&mut self, start: Start, wqe: &mut SendWqe) -> bool;

    /// Carries out an entry that was fetched as [`Local`](bellpull_roce::Operation::Local). The
    /// transport does not look at such an entry's `inline` bytes, so they can say what to do.
    fn execute(
        &mut self,
        _wqe: &SendWqe,
        _keys: &mut GuestKeys,
        _by: Holder,
    ) -> Result<(), Status> {
        Err(Status::LocalQpOperation)
    }

    /// The lkey with which this queue pair may name bus addresses, if it is so privileged.
    fn reserved_lkey(&self) -> Option<u32> {
        None
    }

    /// Whether injected faults pass it by, as one that the kernel's driver cannot do without.
    fn is_spared(&self) -> bool {
        false
    }

    fn locate(&self, _psn: Psn, recorded: Start) -> Option<Start> {
        Some(recorded)
    }

    fn complete_send(
        &mut self,
        cq: &mut Self::Cq,
        completion: SendCompletion,
    ) -> Result<(), Overrun>;

    /// Writes the send completions that have been held back, at the end of a step.
    fn publish(&mut self, _cq: &mut Self::Cq) -> Result<(), Overrun> {
        Ok(())
    }

    /// The asynchronous event that follows a send entry's completion with this status.
    fn event_for(_failure: Status) -> Option<AsyncEvent> {
        None
    }

    /// Whether a receive is posted and not yet taken.
    fn has_recv(&self) -> bool;

    fn take_recv(&mut self, wqe: &mut RecvWqe) -> bool;

    fn complete_recv(
        &mut self,
        cq: &mut Self::Cq,
        completion: RecvCompletion,
    ) -> Result<(), Overrun>;

    /// Whether destroying the queue pair now would [`halt`](Self::halt) it first.
    fn is_busy(&self) -> bool {
        false
    }

    /// Tells each of its completion queues, once, that the queue pair has stopped. One that serves
    /// both halves is told as the send queue's.
    fn halt(&mut self, _cq: &mut Self::Cq, _queue: Queue) -> Result<(), Overrun> {
        Ok(())
    }

    /// Forgets all work, and starts again from the first entry of each ring.
    fn reset(&mut self);
}
