//! Shared receive queues. A WQE is the receive's position, and then its one segment.
//!
//! The device copies a WQE when it takes it. So the ring is used in order, although the receives
//! complete in any.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bellpull_roce::RecvWqe;

use super::context::Context;
use super::events::Events;
use super::ring::{self, Ring, SEGMENT_WORDS};
use crate::Result;
use crate::dispatch::AnySharedQueue;
use crate::dump::Dump;
use crate::provider::{Handle, NewSrq, SharedQueue};
use crate::verbs::{DeviceEvent, Sge, SrqId};

/// The owner's end.
pub(crate) struct Srq {
    ring: Arc<Ring>,
    /// How many WQEs have been written, wrapping.
    head: u32,
}

/// The device's end.
#[derive(Debug)]
pub(super) struct SharedReceives {
    pub id: SrqId,
    ring: Arc<Ring>,
    /// How many WQEs have been taken, wrapping.
    tail: u32,
    /// An event is due once fewer receives than this are left.
    pub limit: u32,
}

impl Srq {
    pub(super) fn create(context: &Context, id: SrqId, depth: u32) -> Result<NewSrq> {
        let ring = Arc::new(Ring::new(depth, 1 + SEGMENT_WORDS)?);
        let receives = SharedReceives { id, ring: ring.clone(), tail: 0, limit: 0 };
        let handle = context.lock()?.host_mut().srqs.insert(receives) as Handle;
        let queue = AnySharedQueue::Soft(Self { ring, head: 0 });
        Ok(NewSrq { handle, queue, positions: depth + 1 })
    }
}

impl SharedQueue for Srq {
    #[inline(never)]
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>) {
        let entry = self.ring.entry(self.head);
        entry[0].store(position.into(), Relaxed);
        ring::write_segments(&entry[1..], &[sge]);
        self.head = self.head.wrapping_add(1);
        self.ring.publish(self.head);
    }

    fn dump(&self, to: &mut Dump) {
        self.ring.dump("shared receive", self.head, to);
    }
}

impl SharedReceives {
    /// Takes the oldest receive, and describes it in `wqe`. Returns false if there is none.
    pub fn take(&mut self, wqe: &mut RecvWqe, events: &Events) -> bool {
        let Some([position, list @ ..]) = self.ring.published(self.tail) else { return false };
        ring::read_segments(list, 1, &mut wqe.sges);
        wqe.tag = position.load(Relaxed);
        self.tail = self.tail.wrapping_add(1);
        if self.ring.available(self.tail) < self.limit {
            self.limit = 0;
            let event = DeviceEvent::SrqLimitReached(self.id);
            // An owner that arms again without reading the events must not make them pile up.
            events.discard(|unread| *unread == event);
            events.push(event);
        }
        true
    }
}
