//! Building rxe's send and receive WQEs.

use std::mem::offset_of;
use std::sync::Arc;

use bellpull_base::log;
use bellpull_base::racy::Word;
use bellpull_hw_specs::rxe::{self as abi, DmaInfo, RecvWqe, SendWqe, SendWr, Sge};
use bellpull_hw_specs::uverbs::{PostSend, send_flag, wc_status, wr_opcode};
use zerocopy::IntoBytes;

use super::ring::Ring;
use crate::dispatch::AnyWorkQueues;
use crate::dump::Dump;
use crate::provider::{Control, Destination, Handle, NewQp, QpInit, Queue, WorkQueues, Wqe};
use crate::verbs::{Data, Operation, Status};
use crate::{Result, uverbs};

/// What a WQE's `wr_id` holds, since an error completion says little else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tag {
    pub qp: u32,
    pub queue: Queue,
    pub position: u32,
}

impl Tag {
    const RECEIVE: u64 = 1 << 63;
    /// In place of the queue pair, which is not known when a shared receive is posted.
    pub const SHARED: u32 = u32::MAX >> 1;

    fn pack(self) -> u64 {
        let queue = if self.queue == Queue::Receive { Self::RECEIVE } else { 0 };
        queue | u64::from(self.qp) << 32 | u64::from(self.position)
    }

    pub fn unpack(id: u64) -> Self {
        let queue = if id & Self::RECEIVE != 0 { Queue::Receive } else { Queue::Send };
        Self { qp: ((id & !Self::RECEIVE) >> 32) as u32, queue, position: id as u32 }
    }
}

pub(crate) struct Queues {
    send: Ring,
    /// Absent with a shared receive queue.
    receive: Option<Ring>,
    index: u32,
    handle: Handle,
    uverbs: Arc<uverbs::Context>,
}

impl Queues {
    pub(super) fn create(
        uverbs: &Arc<uverbs::Context>,
        cq: Handle,
        init @ &QpInit { id, limits, srq, .. }: &QpInit,
    ) -> Result<NewQp> {
        let mut places = abi::CreateQpResp::default();
        // SAFETY: the command gives the device no memory.
        let (handle, number) =
            unsafe { uverbs.create_qp(cq, init, 0, &[], places.as_mut_bytes()) }?;
        let list = |segments: u32| segments as usize * size_of::<Sge>();
        let send_len =
            size_of::<SendWqe>() + list(limits.send_segments).max(limits.inline as usize);
        let receive_len = size_of::<RecvWqe>() + list(limits.receive_segments);
        let rings = Ring::map(uverbs, places.sq_mi, limits.send_depth, send_len).and_then(|send| {
            let map = || Ring::map(uverbs, places.rq_mi, limits.receive_depth, receive_len);
            Ok((send, srq.is_none().then(map).transpose()?))
        });
        let (send, receive) = rings.inspect_err(|_| drop(uverbs.destroy_qp(handle)))?;
        let (send_positions, receive_positions) =
            (send.entries(), receive.as_ref().map_or(1, Ring::entries));
        let queues = Self { send, receive, index: id.tag(), handle, uverbs: uverbs.clone() };
        let queues = AnyWorkQueues::Rxe(queues);
        Ok(NewQp { handle, number, queues, send_positions, receive_positions })
    }

    pub fn has_unrung_sends(&self) -> bool {
        self.send.has_unpublished()
    }

    /// Writes a send WQE, whose target is filled in by `aim`.
    ///
    /// # Safety
    ///
    /// As for [`WorkQueues::write_send`].
    #[inline(always)]
    unsafe fn write(&mut self, wqe: Wqe, data: Data<'_>, aim: impl FnOnce(&mut SendWr)) -> u32 {
        let (position, entry) = self.send.advance();
        let flag = |set: bool, bit: u32| if set { bit } else { 0 };
        let mut wr = SendWr {
            wr_id: Tag { qp: self.index, queue: Queue::Send, position }.pack(),
            opcode: opcode(wqe.operation),
            send_flags: flag(wqe.signaled, send_flag::SIGNALED)
                | flag(wqe.fenced, send_flag::FENCE)
                | flag(wqe.solicited, send_flag::SOLICITED)
                | flag(matches!(data, Data::Inline(_)), send_flag::INLINE),
            imm_data: wqe.immediate.into(),
            remote_addr: wqe.remote.address,
            ..Default::default()
        };
        aim(&mut wr);
        // SAFETY: the entry is free, aligned, and wide enough for the limits. The rest of the
        // header is the kernel's scratch space, which must start as zeroes.
        unsafe {
            let dma = write_data(entry.add(size_of::<SendWqe>()), data, wqe.len);
            let iova = wqe.remote.address;
            entry.cast::<SendWqe>().write(SendWqe { wr, iova, dma, ..Default::default() });
        }
        position
    }
}

impl WorkQueues for Queues {
    #[inline(never)]
    unsafe fn write_send(&mut self, wqe: Wqe, data: Data<'_>) -> u32 {
        let aim = |wr: &mut SendWr| match wqe.operation {
            Operation::FetchAdd => (wr.compare_add, wr.atomic_rkey) = (wqe.operand, wqe.remote.key),
            Operation::CompareSwap => {
                (wr.compare_add, wr.swap) = (wqe.compare, wqe.operand);
                wr.atomic_rkey = wqe.remote.key;
            }
            _ => wr.set_rdma_rkey(wqe.rkey()),
        };
        // SAFETY: the caller's promise is the same.
        unsafe { self.write(wqe, data, aim) }
    }

    #[inline(never)]
    unsafe fn write_datagram(&mut self, wqe: Wqe, to: &Destination, data: Data<'_>) -> u32 {
        // SAFETY: the caller's promise is the same.
        unsafe { self.write(wqe, data, |wr| wr.set_ud(to.number, to.qkey, to.ah_number)) }
    }

    #[inline(never)]
    fn ring_send(&mut self) {
        self.send.publish();
        let (qp_handle, wqe_size) = (self.handle, abi::POST_SEND_WQE_SIZE);
        // The requests cannot be taken back. They leave with the next doorbell, or are flushed.
        if let Err(cause) =
            self.uverbs.post_send(&PostSend { qp_handle, wqe_size, ..Default::default() })
        {
            log!(ERROR, %cause, "rxe refused a doorbell");
        }
    }

    #[inline(never)]
    unsafe fn post_receive(&mut self, data: Data<'_>, len: u32) -> u32 {
        // Without a ring the receive depth is 0, so nothing is posted.
        let Some(ring) = &mut self.receive else { return 0 };
        let (position, entry) = ring.advance();
        // SAFETY: the entry is free, aligned, and wide enough for the limits.
        unsafe { write_receive(entry, self.index, position, data, len) };
        ring.publish();
        position
    }

    /// When rxe cannot send a request, it fails the queue pair first and then flushes that request
    /// with the rest. The cause is left only in the WQE.
    fn status_of_flushed(&self, position: u32) -> Status {
        let status = self.send.entry(position).wrapping_add(offset_of!(SendWqe, status));
        // SAFETY: an aligned word of an entry.
        match unsafe { u32::load(status.cast()) } {
            wc_status::SUCCESS => Status::Flushed,
            code => Status::from_code(code),
        }
    }

    /// `rxe_qp_reset` leaves the completer amid any read that was under way. It would then take the
    /// answer to an atomic for an error, and yet report a success.
    fn can_reset(&self) -> bool {
        false
    }

    /// `rxe_qp_error` does not wait for a copy that has begun. Only `rxe_destroy_qp` does.
    fn stops_dma_in_error_state(&self) -> bool {
        false
    }

    fn dump(&self, to: &mut Dump) {
        self.send.dump("send", to);
        self.receive.iter().for_each(|ring| ring.dump("receive", to));
    }
}

/// Writes a receive WQE, whose completion will carry `qp` and `position`.
///
/// # Safety
///
/// `entry` must be aligned, with room for the header and the data.
pub(super) unsafe fn write_receive(
    entry: *mut u8,
    qp: u32,
    position: u32,
    data: Data<'_>,
    len: u32,
) {
    let wr_id = Tag { qp, queue: Queue::Receive, position }.pack();
    // SAFETY: the caller's promise.
    unsafe {
        let dma = write_data(entry.add(size_of::<RecvWqe>()), data, len);
        entry.cast::<RecvWqe>().write(RecvWqe { wr_id, dma, ..Default::default() });
    }
}

/// Writes what follows a header, and describes it.
///
/// # Safety
///
/// `to` must be aligned, with room for the data.
unsafe fn write_data(to: *mut u8, data: Data<'_>, len: u32) -> DmaInfo {
    let mut count = 0;
    if let Data::Inline(bytes) = data {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
    for segment in data.segments().iter().filter(|segment| segment.len != 0) {
        let sge = Sge { addr: segment.address, length: segment.len, lkey: segment.lkey };
        // SAFETY: the caller's promise.
        unsafe { to.cast::<Sge>().add(count).write(sge) };
        count += 1;
    }
    DmaInfo { length: len, resid: len, num_sge: count as u32, ..Default::default() }
}

fn opcode(operation: Operation) -> u32 {
    match operation {
        Operation::Write => wr_opcode::RDMA_WRITE,
        Operation::WriteWithImmediate => wr_opcode::RDMA_WRITE_WITH_IMM,
        Operation::Read => wr_opcode::RDMA_READ,
        Operation::SendWithImmediate => wr_opcode::SEND_WITH_IMM,
        Operation::FetchAdd => wr_opcode::ATOMIC_FETCH_AND_ADD,
        Operation::CompareSwap => wr_opcode::ATOMIC_CMP_AND_SWP,
        Operation::Send
        | Operation::Receive
        | Operation::ReceiveWrite
        | Operation::ReceiveDatagram => wr_opcode::SEND,
    }
}
