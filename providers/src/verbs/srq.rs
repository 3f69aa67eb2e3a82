//! Shared receive queues (SRQs), from which many queue pairs take their receives.

use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};

use bellpull_base::{ErrorExt, error, log};

use super::post::refuse_if;
use super::queue_pair::Qp;
use super::srq_table::SrqTable;
use super::wr_table::{RetiredWr, WrSummary};
use super::{Buffer, Completion, Operation, PostError, ProtectionDomain, Refused};
use crate::Result;
use crate::dispatch::{AnyCompletionRing, AnySharedQueue};
use crate::dump::Dump;
use crate::provider::{CompletionRing, CqeKind, Handle, NewSrq, Queue, SharedQueue};

/// The most bytes that one SGE can describe: on mlx5, the top bit of its length is a flag.
const LONGEST_RECEIVE: u32 = (1 << 31) - 1;

/// Names a shared receive queue to its [`CompletionQueue`](super::CompletionQueue). One that is
/// stale, or from another completion queue, is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SrqId(pub(crate) u64);

impl SrqId {
    pub(super) fn new(index: u32) -> Self {
        static CREATED: AtomicU32 = AtomicU32::new(1);
        Self(u64::from(CREATED.fetch_add(1, Ordering::Relaxed)) << 32 | u64::from(index))
    }

    #[inline(always)]
    pub(super) fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A shared receive queue, borrowed from the completion queue that owns it.
///
/// A message to any queue pair that [names it](super::QpOptions::srq) takes the oldest receive. A
/// long message can end after a short one that began later, so receives complete in any order, and
/// [`Completion::queue_pair`] tells whose each was.
///
/// When one of the queue pairs fails or is destroyed, the receive that it was filling completes
/// with an error, and the rest stay for the others. rxe does not report a receive that is cut short
/// in this way. That one keeps its place, and comes back from
/// [`destroy_srq`](super::CompletionQueue::destroy_srq).
pub struct SharedReceiveQueue<'a>(pub(super) &'a mut Srq);

/// A shared receive queue, as its completion queue owns it.
pub(super) struct Srq {
    pub id: SrqId,
    queue: AnySharedQueue,
    table: SrqTable,
    pub domain_id: u64,
    pub depth: u32,
    pub handle: Handle,
    domain: ProtectionDomain,
}

impl Srq {
    pub fn create(
        ring: &mut AnyCompletionRing,
        domain: &ProtectionDomain,
        id: SrqId,
        depth: u32,
    ) -> Result<Box<Self>> {
        let NewSrq { handle, queue, positions } = ring.create_srq(domain.0.handle, id, depth)?;
        let (table, domain_id) = (SrqTable::new(positions, depth), domain.0.id);
        Ok(Box::new(Self { id, queue, table, domain_id, depth, handle, domain: domain.clone() }))
    }

    pub fn outstanding(&self) -> u32 {
        self.depth - self.table.room()
    }

    /// Retires the receive that a CQE of `qp` names. Returns `None`, and changes nothing, if the CQE
    /// is not about a receive that is outstanding.
    #[inline]
    pub fn complete(&mut self, qp: &mut Qp, position: u32, kind: CqeKind) -> Option<Completion> {
        match kind {
            CqeKind::Received { len, immediate, written } => {
                let done = self.retire(position)?.into_success(qp.id);
                qp.has_received_shared = true;
                Some(done.of_message(len, immediate, written))
            }
            CqeKind::Failed { queue: Queue::Receive, status, vendor_error } => {
                Some(qp.fail_shared(self.retire(position)?, status, vendor_error))
            }
            _ => None,
        }
    }

    #[inline(always)]
    fn retire(&mut self, position: u32) -> Option<RetiredWr> {
        let (id, buffer) = self.table.retire(position)?;
        self.queue.release(position);
        let summary = WrSummary::new(Operation::Receive, buffer.len() as u32, true);
        Some(RetiredWr { id, summary, buffer: Some(buffer) })
    }

    /// Destroys the device's object, and drops whatever was outstanding.
    pub fn destroy_or_leak(self: Box<Self>) {
        if let Err(error) = self.domain.device().control().destroy_srq(self.handle) {
            log!(WARN, %error, "leaking a shared receive queue and its buffers");
            std::mem::forget(self);
        }
    }

    /// Frees the ring, and returns what was outstanding. The device's object must be gone.
    pub fn release(self) -> Vec<(u64, Buffer)> {
        self.table.into_outstanding()
    }

    pub fn dump(&self, to: &mut Dump) {
        to.line(format_args!("shared receives: {} of {}", self.outstanding(), self.depth));
        self.queue.dump(to);
    }
}

impl SharedReceiveQueue<'_> {
    /// Posts a receive, for a send or a write with immediate to any of its queue pairs.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&mut self, id: u64, into: Buffer) -> Result<(), Refused> {
        let (srq, sge) = (&mut *self.0, into.sge());
        let checked = refuse_if(into.domain() != srq.domain_id, PostError::WrongDomain)
            .and_then(|()| refuse_if(sge.len > LONGEST_RECEIVE, PostError::TooLong))
            .and_then(|()| refuse_if(srq.table.room() == 0, PostError::QueueFull));
        if let Err(error) = checked {
            return Err(Refused { error, buffer: Some(into) });
        }
        let position = srq.table.push(id, into);
        // SAFETY: there was room, and the table hands out positions in the order that providers
        // expect. It holds the buffer until the receive completes or the queue is destroyed.
        unsafe { srq.queue.post(position, sge) };
        Ok(())
    }

    /// How many more receives it takes now. Polling a receive's completion frees its place.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.0.table.room()
    }

    /// Asks for one [`SrqLimitReached`](super::DeviceEvent::SrqLimitReached) event, when a message
    /// leaves fewer than `limit` receives waiting. It replaces any earlier limit.
    ///
    /// Post the receives first. If there are already too few, the event may come at once or with
    /// the next message that finds one.
    #[doc(alias("ibv_modify_srq", "IBV_SRQ_LIMIT", "srq_limit"))]
    pub fn arm(&mut self, limit: u32) -> Result<()> {
        let Srq { depth, handle, domain, .. } = &*self.0;
        if !(1..=*depth).contains(&limit) {
            return Err(error!(InvalidInput, "the limit is {limit}; use 1 to {depth}"));
        }
        let device = domain.device();
        device.control().arm_srq(*handle, limit).map_err(|error| error.about(device.name()))
    }
}

impl fmt::Debug for SharedReceiveQueue<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedReceiveQueue")
            .field("depth", &self.0.depth)
            .field("receives", &self.0.outstanding())
            .finish()
    }
}
