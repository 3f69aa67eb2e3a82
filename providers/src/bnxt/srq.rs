//! Shared receive queues: a ring like a queue pair's own, whose WQEs carry their positions.
//!
//! The kernel arms the limit when it is asked to, with its own record of the toggle. So the queue's
//! toggle page is not needed here.

use bellpull_hw_specs::bnxt::{self as abi, db_type};
use zerocopy::IntoBytes;

use super::context::Context;
use super::doorbell::Doorbell;
use super::receive_queue::ReceiveQueue;
use crate::Result;
use crate::dispatch::AnySharedQueue;
use crate::dump::Dump;
use crate::pages::Pages;
use crate::provider::{Handle, NewSrq, RingCursor, SharedQueue};
use crate::verbs::{Data, Sge, SrqId};

pub(crate) struct Srq {
    ring: ReceiveQueue,
    doorbell: Doorbell,
    memory: Pages,
}

// SAFETY: the pointers are into `memory` and the doorbell page, which move with them.
unsafe impl Send for Srq {}

impl Srq {
    pub(super) fn create(
        context: &Context,
        owners @ (_, id): (Handle, SrqId),
        depth: u32,
    ) -> Result<NewSrq> {
        let shape = context.rules.shared_receive(depth, context.max_srq_wr);
        let doorbell = context.doorbell_page()?.doorbell(db_type::SRQ)?;
        let memory = Pages::ring(shape.bytes())?;
        let start = memory.as_ptr();
        let request = abi::SrqReq { srqva: start.expose_provenance() as u64, srq_handle: id.0 };
        let mut response = abi::SrqResp::default();
        // SAFETY: `memory` has the ring's size. It goes into the queue, which is dropped only after
        // it is destroyed.
        let (handle, ring) = unsafe {
            let (request, response) = (request.as_bytes(), response.as_mut_bytes());
            let handle =
                context.uverbs.create_srq(owners, depth, memory.len(), request, response)?;
            (handle, ReceiveQueue::new(start, shape))
        };
        let srq = Self { ring, doorbell: doorbell.named(response.srqid), memory };
        Ok(NewSrq { handle, queue: AnySharedQueue::Bnxt(srq), positions: shape.entries })
    }
}

impl SharedQueue for Srq {
    #[inline(always)]
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>) {
        // SAFETY: the ring has more entries than the depth, and the NIC takes them in order.
        unsafe { self.ring.write_as(position, Data::One(sge)) };
        self.doorbell.ring(self.ring.index());
    }

    fn cursor(&self, _position: u32) -> Option<RingCursor> {
        Some(self.ring.cursor())
    }

    fn dump(&self, to: &mut Dump) {
        self.ring.dump(&self.memory, to);
    }
}
