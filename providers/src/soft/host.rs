//! The device's side of its queues and its memory: what the transport works on.

use std::sync::Arc;

use bellpull_roce::{
    self as roce, Atomic, Denied, DmaTarget, MrTable, Notice, Received, RecvCompletion, RecvWqe,
    Rights, SendCompletion, SendWqe, Start,
};
use slab::Slab;

use super::completion_queue::Completions;
use super::doorbell::Doorbells;
use super::events::Events;
use super::queues::Rings;
use super::srq::SharedReceives;
use crate::provider::{Cqe, CqeKind, Handle, Message, Origin, Queue};
use crate::verbs::{CqId, DeviceEvent, QpId, Status};

/// All that lies behind the device's lock, apart from the transport. The slabs are by handle.
#[derive(Debug)]
pub(super) struct Host {
    pub qps: Slab<Qp>,
    pub cqs: Slab<CqId>,
    pub srqs: Slab<SharedReceives>,
    pub ahs: Slab<roce::Path>,
    pub domains: Slab<()>,
    pub mrs: MrTable,
    /// The numbers of the queue pairs whose completion queue has overrun, to be failed.
    doomed: Vec<u32>,
    doorbells: Arc<Doorbells>,
    events: Arc<Events>,
}

#[derive(Debug)]
pub(super) struct Qp {
    pub id: QpId,
    pub number: u32,
    pub domain: Handle,
    /// Given at INIT, and kept for RTR.
    pub rights: Rights,
    pub rings: Arc<Rings>,
    /// The position of the next receive to take.
    pub receive_tail: u32,
    /// The shared queue that it takes its receives from instead.
    pub srq: Option<Handle>,
    pub completions: Arc<Completions>,
}

impl Host {
    pub fn new(doorbells: Arc<Doorbells>, events: Arc<Events>) -> Self {
        let (qps, cqs, srqs, ahs, domains, mrs, doomed) = Default::default();
        Self { qps, cqs, srqs, ahs, domains, mrs, doomed, doorbells, events }
    }

    /// The transport names only queue pairs that exist: both forget one under the same lock.
    #[inline]
    fn qp(&self, handle: Handle) -> &Qp {
        &self.qps[handle as usize]
    }

    #[inline]
    fn complete(&mut self, handle: Handle, position: u32, kind: CqeKind, solicited: bool) {
        let Qp { id, completions, .. } = self.qp(handle);
        let was_healthy = !completions.has_overrun();
        if !completions.push(Cqe { qp: id.tag(), position, kind }, solicited) && was_healthy {
            self.overrun(completions.id);
        }
    }

    #[cold]
    fn overrun(&mut self, cq: CqId) {
        self.events.push(DeviceEvent::CompletionQueueFailed(cq));
        let users = self.qps.iter().filter(|(_, qp)| qp.completions.id == cq);
        self.doomed.extend(users.map(|(_, qp)| qp.number));
    }
}

impl roce::Host for Host {
    type Qp = Handle;

    #[inline]
    fn fetch_send(&mut self, qp: Handle, start: Start, wqe: &mut SendWqe) -> bool {
        self.qp(qp).rings.send.read(start.position, &self.ahs, wqe)
    }

    #[inline]
    fn complete_send(&mut self, qp: Handle, completion: SendCompletion) {
        let SendCompletion { position, signaled, status, .. } = completion;
        if status != roce::Status::Success {
            self.complete(qp, position, failed(Queue::Send, status), true);
        } else if signaled {
            self.complete(qp, position, CqeKind::Sent, false);
        }
    }

    #[inline]
    fn take_recv(&mut self, qp: Handle, wqe: &mut RecvWqe) -> bool {
        let qp = &mut self.qps[qp as usize];
        let posted = qp.rings.receive.read(qp.receive_tail, wqe);
        qp.receive_tail = qp.receive_tail.wrapping_add(posted.into());
        posted || qp.srq.is_some_and(|srq| self.srqs[srq as usize].take(wqe, &self.events))
    }

    #[inline]
    fn complete_recv(&mut self, qp: Handle, RecvCompletion { tag, outcome }: RecvCompletion) {
        let (kind, solicited) = match outcome {
            Ok(Received { write: written, len, immediate, solicited, origin, .. }) => {
                let origin =
                    origin.map_or_else(Origin::default, |it| Origin::on_roce(it.qp, it.slid));
                (CqeKind::Received(Message { len, immediate, written, origin }), solicited)
            }
            Err(status) => (failed(Queue::Receive, status), true),
        };
        self.complete(qp, tag as u32, kind, solicited);
    }

    #[inline]
    fn check(&mut self, qp: Handle, target: DmaTarget, len: u32) -> Result<(), Denied> {
        self.mrs.check(self.qp(qp).domain, target, len)
    }

    #[inline]
    fn read(&mut self, qp: Handle, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        self.mrs.read(self.qp(qp).domain, target, to)
    }

    #[inline]
    fn write(&mut self, qp: Handle, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        self.mrs.write(self.qp(qp).domain, target, from)
    }

    #[inline]
    fn atomic(&mut self, qp: Handle, target: DmaTarget, atomic: Atomic) -> Result<u64, Denied> {
        self.mrs.atomic(self.qp(qp).domain, target, atomic)
    }

    fn event(&mut self, qp: Handle, event: roce::Event) {
        let status = match event {
            roce::Event::AccessViolation => Status::RemoteAccess,
            roce::Event::InvalidRequest => Status::RemoteInvalidRequest,
            roce::Event::Established => return,
            roce::Event::LastWqeReached => {
                return self.events.push(DeviceEvent::LastWqeReached(self.qp(qp).id));
            }
        };
        let qp = self.qp(qp);
        qp.rings.receive.start_flushing();
        self.events.push(DeviceEvent::QueuePairFailed(qp.id, status));
    }

    #[inline]
    fn poll_notice(&mut self) -> Option<Notice> {
        if let Some(number) = self.doomed.pop() {
            return Some(Notice::Fail(number));
        }
        std::iter::from_fn(|| self.doorbells.next())
            .find_map(|handle| self.qps.get(handle as usize))
            .map(|qp| Notice::Doorbell(qp.number))
    }
}

#[cold]
fn failed(queue: Queue, status: roce::Status) -> CqeKind {
    let status = match status {
        roce::Status::LocalLength => Status::LocalLength,
        roce::Status::LocalQpOperation => Status::LocalOperation,
        roce::Status::LocalProtection => Status::LocalProtection,
        roce::Status::Flushed => Status::Flushed,
        roce::Status::BadResponse => Status::BadResponse,
        roce::Status::RemoteInvalidRequest => Status::RemoteInvalidRequest,
        roce::Status::RemoteAccess => Status::RemoteAccess,
        roce::Status::RemoteOperation => Status::RemoteOperation,
        roce::Status::RetryExceeded => Status::RetriesExceeded,
        roce::Status::RnrRetryExceeded => Status::RnrRetriesExceeded,
        roce::Status::Success => Status::Fatal,
    };
    CqeKind::Failed { queue, status, vendor_error: 0 }
}
