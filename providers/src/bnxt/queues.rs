//! A queue pair's memory: the send ring and its table, the receive ring and the stage, in a row.

use std::sync::Arc;

use bellpull_base::os::page_size;
use bellpull_hw_specs::bnxt::{self as abi, db_type};
use zerocopy::IntoBytes;

use super::context::Context;
use super::doorbell::Doorbell;
use super::receive_queue::ReceiveQueue;
use super::send_queue::{STAGE, SendQueue};
use super::tracker::Tracker;
use crate::Result;
use crate::dispatch::AnyWorkQueues;
use crate::dump::Dump;
use crate::pages::Pages;
use crate::provider::{
    Destination, Handle, NewQp, Path, QpInit, Queue, RingCursor, WorkQueues, Wqe,
};
use crate::verbs::Data;

const STATIC_INLINE: u32 = ((abi::STATIC_WQE_SLOTS - abi::HEADER_SLOTS) * abi::SLOT) as u32;

pub(crate) struct Queues {
    send: SendQueue,
    send_doorbell: Doorbell,
    receive: ReceiveQueue,
    receive_doorbell: Doorbell,
    memory: Arc<Pages>,
}

// SAFETY: the pointers are into `memory` and the doorbell page, which move with them.
unsafe impl Send for Queues {}

impl Queues {
    /// Creates a queue pair, and what its completion queue needs in order to follow it.
    pub(super) fn create(
        context: &Context,
        cq: Handle,
        init @ &QpInit { id, ref limits, srq, .. }: &QpInit,
    ) -> Result<(NewQp, Tracker)> {
        let (send, receive) = (context.rules.send(limits)?, context.rules.receive(limits));
        let page = context.doorbell_page()?;
        let doorbells = (page.doorbell(db_type::SQ)?, page.doorbell(db_type::RQ)?);
        // The NIC is given whole pages, so each ring starts on one.
        let receive_at = send.pinned_bytes().next_multiple_of(page_size());
        let stage_at = receive_at + receive.bytes();
        let memory = Arc::new(Pages::ring((stage_at + STAGE).next_multiple_of(page_size()))?);
        let start = memory.as_ptr();

        let request = abi::QpReq {
            qpsva: start.expose_provenance() as u64,
            qprva: if srq.is_some() { 0 } else { (start.addr() + receive_at) as u64 },
            qp_handle: id.to_bits(),
            sq_slots: if send.variable { send.size } else { 0 },
            ..Default::default()
        };
        // Some kernels, such as 6.16, allow only the inline bytes of a static WQE, though variable ones
        // take more. Linux sizes their ring by `sq_slots` alone, and never has the NIC apply this number.
        let mut init = *init;
        init.limits.inline = limits.inline.min(STATIC_INLINE);
        let mut response = abi::QpResp::default();
        // SAFETY: `memory` goes into the queues, which are dropped only after the queue pair is
        // destroyed. The rings, the table and the stage lie within it.
        unsafe {
            let (request, reply) = (request.as_bytes(), response.as_mut_bytes());
            let (handle, number) =
                context.uverbs.create_qp(cq, &init, memory.len(), request, reply)?;
            let tracker = Tracker::new(id, memory.clone(), send, limits.send_depth);
            let queues = Self {
                send: SendQueue::new(start, start.add(stage_at), send),
                send_doorbell: doorbells.0.named(response.qpid),
                receive: ReceiveQueue::new(start.add(receive_at), receive),
                receive_doorbell: doorbells.1.named(response.qpid),
                memory,
            };
            let qp = NewQp {
                handle,
                number,
                queues: AnyWorkQueues::Bnxt(queues),
                send_positions: limits.send_depth.next_power_of_two(),
                receive_positions: receive.entries.next_power_of_two(),
            };
            Ok((qp, tracker))
        }
    }
}

impl WorkQueues for Queues {
    fn connected(&mut self, path: &Path) {
        self.send.connect(path.send_psn, path.mtu);
    }

    #[inline(always)]
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the ring holds `send_depth` of the longest requests.
        unsafe { self.send.write(wqe, data) };
        wqe.number
    }

    #[inline(always)]
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: as in `write_send`.
        unsafe { self.send.write_datagram(wqe, to, data) };
        wqe.number
    }

    #[inline(always)]
    fn ring_send(&mut self) {
        self.send_doorbell.ring(self.send.index());
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, data: Data<'_>, _len: u32) -> u32 {
        // SAFETY: the ring holds `receive_depth` entries of `receive_segments` each.
        let position = unsafe { self.receive.write(data) };
        self.receive_doorbell.ring(self.receive.index());
        position
    }

    /// After RESET, both Linux and rdma-core take the rings' indices back to 0, and leave the
    /// doorbells' epochs and the place in the MSN table as they were. Nothing says what the NIC
    /// expects of those, and a wrong guess would lose doorbells or corrupt a retransmission.
    fn can_reset(&self) -> bool {
        false
    }

    fn cursor(&self, queue: Queue) -> Option<RingCursor> {
        Some(match queue {
            Queue::Send => self.send.cursor(),
            Queue::Receive => self.receive.cursor(),
        })
    }

    fn dump(&self, to: &mut Dump) {
        self.send.dump(&self.memory, to);
        self.receive.dump(&self.memory, to);
    }
}
