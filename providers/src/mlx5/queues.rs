//! A queue pair's memory: the receive ring, the send ring and their doorbell record, in a row.

use std::sync::Arc;

use bellpull_base::error;
use bellpull_hw_specs::mlx5::{self as abi, InlDataSeg, SEGMENT, SEND_WQE_BB, qp_flag};
use zerocopy::IntoBytes;

use super::context::{Context, largest_wqe};
use super::doorbell::{RECORD, Uar};
use super::receive_queue::{ReceiveQueue, Shape};
use super::send_queue::{DATAGRAM_HEADER, SendQueue, blocks_per_request};
use crate::Result;
use crate::dispatch::AnyWorkQueues;
use crate::dump::Dump;
use crate::pages::Pages;
use crate::provider::{
    Destination, Handle, NewQp, QpInit, Queue, RingCursor, Transport, WorkQueues, Wqe,
};
use crate::verbs::{Data, Operation};

/// With more blocks than this, 16-bit counters could not tell a full ring from an empty one.
const MAX_BLOCKS: u32 = 1 << 15;

pub(crate) struct Queues {
    send: SendQueue,
    receive: ReceiveQueue,
    memory: Pages,
    transport: Transport,
}

// SAFETY: the pointers are into `memory`, which moves with them.
unsafe impl Send for Queues {}

impl Queues {
    #[inline]
    pub fn has_unrung_sends(&self) -> bool {
        self.send.has_unrung()
    }

    pub(super) fn create(
        context: &Context,
        uar: &Arc<Uar>,
        cq: Handle,
        init @ QpInit { id, limits, transport, .. }: &QpInit,
    ) -> Result<NewQp> {
        // Every request may be the longest, so that a post need count only requests.
        let (per_request, largest) =
            (blocks_per_request(*transport, limits), largest_wqe(&context.granted));
        // The device's capabilities leave room for the header of a reliable connection's WQE.
        if *transport == Transport::Ud && per_request * SEND_WQE_BB > largest {
            let room = largest.saturating_sub(DATAGRAM_HEADER);
            let (inline, segments) = (room.saturating_sub(size_of::<InlDataSeg>()), room / SEGMENT);
            return Err(error!(
                InvalidInput,
                "a datagram can have {inline} bytes inline, or {segments} segments; lower the limits"
            ));
        }
        let per_request = per_request as u32;
        let most = context.granted.max_send_wqebb.min(MAX_BLOCKS);
        let blocks = (limits.send_depth * per_request).next_power_of_two();
        if blocks > most {
            return Err(error!(
                InvalidInput,
                "send_depth is {}, and with this inline size and these segments the NIC allows {}",
                limits.send_depth,
                most / per_request
            ));
        }
        let shape = Shape::new(limits);
        let record_at = shape.bytes() + blocks as usize * SEND_WQE_BB;
        let memory = Pages::ring(record_at + RECORD)?;
        let start = memory.as_ptr();
        let record = start.wrapping_add(record_at).cast::<u32>();

        let request = abi::CreateQp {
            buf_addr: start.expose_provenance() as u64,
            db_addr: record.addr() as u64,
            sq_wqe_count: blocks,
            rq_wqe_count: shape.entries,
            rq_wqe_shift: shape.shift,
            // Scatter-to-CQE stays off, so that data always land where they were sent.
            flags: qp_flag::UAR_PAGE_INDEX,
            uidx: if context.granted.cqe_version == 0 { abi::DEFAULT_UIDX } else { id.tag() },
            bfreg_index: uar.page_id,
            ..Default::default()
        };
        let mut response = abi::CreateQpResp::default();
        let (request, response) = (request.as_bytes(), response.as_mut_bytes());
        // SAFETY: `memory` goes into the queues, which are dropped only after the queue pair is
        // destroyed. The rings and the record lie within it.
        unsafe {
            let (handle, number) =
                context.uverbs.create_qp(cq, init, memory.len(), request, response)?;
            let queues = Self {
                send: SendQueue::new(start.add(shape.bytes()), blocks, record, number, uar.clone()),
                receive: ReceiveQueue::new(start, shape, record),
                memory,
                transport: *transport,
            };
            Ok(NewQp {
                handle,
                number,
                queues: AnyWorkQueues::Mlx5(queues),
                send_positions: two_laps(blocks),
                // rdma-core believes only the bits of a receive's `wqe_counter` that index the ring.
                receive_positions: shape.entries,
            })
        }
    }
}

/// The positions of a send ring. It can fill to the last entry, so with only one lap of them a repeated
/// completion could pass for that of the request which has just taken its place.
fn two_laps(blocks: u32) -> u32 {
    (2 * blocks).clamp(2, 2 * MAX_BLOCKS)
}

impl WorkQueues for Queues {
    #[inline(always)]
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: the ring holds `send_depth` of the longest requests.
        let written = unsafe { self.send.write(wqe, data) };
        self.send.defer(written);
        written.position()
    }

    #[inline(always)]
    fn ring_send(&mut self) {
        self.send.ring();
    }

    #[inline(always)]
    unsafe fn post_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        // SAFETY: as in `write_send`.
        let written = unsafe { self.send.write(wqe, data) };
        // An empty send is a control segment alone, which rdma-core never gives to BlueFlame.
        let is_send = matches!(wqe.operation, Operation::Send | Operation::SendWithImmediate);
        self.send.ring_now(written, is_send && wqe.len == 0);
        written.position()
    }

    #[inline(always)]
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the ring holds `send_depth` of the longest datagrams.
        let written = unsafe { self.send.write_datagram(wqe, &to.av, data) };
        self.send.defer(written);
        written.position()
    }

    #[inline(always)]
    unsafe fn post_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: as in `write_datagram`.
        let written = unsafe { self.send.write_datagram(wqe, &to.av, data) };
        self.send.ring_for_datagram(written);
        written.position()
    }

    #[inline(always)]
    unsafe fn post_receive(&mut self, data: Data<'_>, _len: u32) -> u32 {
        // SAFETY: the ring holds `receive_depth` entries of `receive_segments` each.
        unsafe { self.receive.post(data) }
    }

    fn reset(&mut self) {
        self.send.reset();
        self.receive.reset();
    }

    fn cursor(&self, queue: Queue) -> Option<RingCursor> {
        Some(match queue {
            Queue::Send => self.send.cursor(self.transport),
            Queue::Receive => self.receive.cursor(),
        })
    }

    fn dump(&self, to: &mut Dump) {
        self.send.dump(&self.memory, to);
        self.receive.dump(&self.memory, to);
    }
}
