//! Shared receive queues (SRQs), from which many queue pairs take their receives.

use std::fmt;

use bellpull_base::{ErrorExt, error, log};

use super::buffer::ReceiveKey;
use super::post::refuse_if;
use super::queue_table::index_of;
use super::srq_table::SrqTable;
use super::wr_table::{RetiredWr, WrSummary};
use super::{Buffer, Operation, PostError, ProtectionDomain, Refused};
use crate::Result;
use crate::dispatch::{AnyCompletionRing, AnySharedQueue};
use crate::dump::Dump;
use crate::provider::{CompletionRing, Handle, NewSrq, SharedQueue, Transport};

/// The most bytes that one SGE can describe: on mlx5, the top bit of its length is a flag.
const LONGEST_RECEIVE: u32 = (1 << 31) - 1;

/// Names a shared receive queue to its [`CompletionQueue`](super::CompletionQueue). One that is
/// stale, or from another completion queue, is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SrqId(pub(crate) u64);

impl SrqId {
    #[inline(always)]
    pub(super) fn index(self) -> usize {
        index_of(self.0) as usize
    }
}

/// A shared receive queue, borrowed from the completion queue that owns it.
///
/// A message to any queue pair that [names it](super::QpOptions::srq) takes the oldest receive. A
/// long message can end after a short one that began later, so receives complete in any order, and
/// each completion's `queue_pair` tells whose it was.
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
    /// The buffers that it takes, and so the queue pairs that it can serve.
    pub key: ReceiveKey,
    pub transport: Transport,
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
        transport: Transport,
    ) -> Result<Box<Self>> {
        let NewSrq { handle, queue, positions } = ring.create_srq(domain.0.handle, id, depth)?;
        let (table, key) =
            (SrqTable::new(positions, depth), ReceiveKey::new(domain.0.id, transport));
        Ok(Box::new(Self {
            id,
            queue,
            table,
            key,
            transport,
            depth,
            handle,
            domain: domain.clone(),
        }))
    }

    pub fn outstanding(&self) -> u32 {
        self.depth - self.table.room()
    }

    /// Retires the receive at `position`. Returns `None`, and changes nothing, if none is
    /// outstanding there.
    #[inline(always)]
    pub fn retire(&mut self, position: u32) -> Option<RetiredWr> {
        let (id, buffer) = self.table.retire(position)?;
        self.queue.release(position);
        let operation = match self.transport {
            Transport::Rc => Operation::Receive,
            Transport::Ud => Operation::ReceiveDatagram,
        };
        let summary = WrSummary::new(operation, buffer.len() as u32, true);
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
    /// Posts a receive, for a message to any of its queue pairs.
    #[inline(always)]
    #[doc(alias = "ibv_post_srq_recv")]
    pub fn post_receive(&mut self, id: u64, into: Buffer) -> Result<(), Refused> {
        let (srq, sge) = (&mut *self.0, into.receive_sge());
        let checked = (srq.key.admit(&into))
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
