//! Reading CQEs.
//!
//! The NIC writes each entry with the parity of its lap, so nothing needs clearing. Apart from
//! the fields read here, an entry holds leftovers.

use std::collections::HashMap;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bellpull_base::ErrorExt;
use bellpull_base::racy::Word;
use bellpull_hw_specs::mlx5::{
    self as abi, CQ_ARM_DB, CQ_CI_MASK, CQ_SET_CI, CQE_OPCODE_SHIFT, CQE_OWNER_MASK, Cqe64, ErrCqe,
    attr, cq_flag, cqe_opcode, syndrome,
};
use zerocopy::IntoBytes;

use super::context::Context;
use super::doorbell::{RECORD, Uar, get_record, set_record};
use super::{Queues, Srq};
use crate::dump::Dump;
use crate::format::Format;
use crate::mmio::barrier;
use crate::pages::Pages;
use crate::provider::{
    CompletionRing, Cqe, CqeKind, FastPoll, Handle, Message, NewQp, NewSrq, Origin, QpInit, Queue,
    RingCursor,
};
use crate::uverbs::Channel;
use crate::verbs::{CqId, QpId, SrqId, Status};
use crate::{ErrorKind, Result};

const ENTRY: usize = size_of::<Cqe64>();
/// The bits of a field that hold a queue pair's number or user index.
const LOW_24: u32 = 0xFF_FFFF;

pub(crate) struct Cq {
    ring: *mut u8,
    record: *mut u32,
    /// The entries taken so far.
    consumed: u32,
    /// One less than the entries, which are a power of two.
    mask: u32,
    /// The bit of `consumed` that gives the lap's parity.
    lap_shift: u32,
    /// From number to index. Only version 0 of the CQE needs it, having no user index.
    indices: Option<HashMap<u32, u32>>,
    events: u32,
    number: u32,
    pub(super) handle: Handle,
    channel: Channel,
    /// The UAR through which it is armed.
    arming_uar: Arc<Uar>,
    /// The UAR on which its queue pairs ring.
    send_uar: Arc<Uar>,
    context: Arc<Context>,
    memory: Pages,
}

// SAFETY: the pointers are into `memory`, which moves with them.
unsafe impl Send for Cq {}

impl Cq {
    pub(super) fn create(context: &Arc<Context>, id: CqId, depth: u32) -> Result<Self> {
        let entries = (depth + 1).next_power_of_two();
        let memory = Pages::ring(entries as usize * ENTRY + RECORD)?;
        let ring = memory.as_ptr();
        let record = ring.wrapping_add(entries as usize * ENTRY).cast::<u32>();
        // Zeroes would read as successful completions of the first lap. With the other lap's
        // parity, that bit alone tells whether an entry is new.
        for index in 0..entries as usize {
            let op_own = ring.wrapping_add(index * ENTRY + offset_of!(Cqe64, op_own));
            // SAFETY: within the ring, which the device does not have yet.
            unsafe { op_own.write(cqe_opcode::INVALID << CQE_OPCODE_SHIFT | CQE_OWNER_MASK) };
        }

        let arming_uar = context.uars.shared()?;
        // The request has 16 bits for the UAR's index. A greater one goes in an attribute.
        let short_index = u16::try_from(arming_uar.page_id).ok();
        let attribute =
            short_index.is_none().then_some((attr::CREATE_CQ_UAR_INDEX, arming_uar.page_id));
        let request = abi::CreateCq {
            buf_addr: ring.expose_provenance() as u64,
            db_addr: record.addr() as u64,
            cqe_size: ENTRY as u32,
            flags: short_index.map_or(0, |_| cq_flag::UAR_PAGE_INDEX),
            uar_page_index: short_index.unwrap_or(0),
            ..Default::default()
        };
        let mut response = abi::CreateCqResp::default();
        // The kernel adds one to the count and rounds it up, so it is given one less.
        // SAFETY: `memory` goes into the queue, which is dropped only after it is destroyed.
        let (handle, channel) = unsafe {
            let (request, response) = (request.as_bytes(), response.as_mut_bytes());
            context.uverbs.create_cq(id, entries - 1, memory.len(), attribute, request, response)
        }
        .map_err(|error| match attribute {
            Some((_, index)) if error.raw_os_error() == Some(libc::EPROTONOSUPPORT) => {
                error.with_kind(ErrorKind::Exhausted).remedy(format_args!(
                    "it got UAR {index}, and this kernel can name only the first 65536: use Linux \
                     6.11 or later, or end other processes that use the device"
                ))
            }
            _ => error,
        })?;
        let send_uar = context.uars.dedicated().unwrap_or_else(|| arming_uar.clone());
        Ok(Self {
            ring,
            record,
            consumed: 0,
            mask: entries - 1,
            lap_shift: entries.ilog2(),
            indices: (context.granted.cqe_version == 0).then(HashMap::new),
            events: 0,
            number: response.cqn,
            handle,
            channel,
            arming_uar,
            send_uar,
            context: context.clone(),
            memory,
        })
    }

    /// The next entry and its opcode, if the NIC has written it.
    #[inline(always)]
    fn peek(&self) -> Option<(Entry, u8)> {
        let entry = Entry(self.ring.wrapping_add((self.consumed & self.mask) as usize * ENTRY));
        let op_own: u8 = entry.field::<_, { offset_of!(Cqe64, op_own) }>();
        if (op_own ^ (self.consumed >> self.lap_shift) as u8) & CQE_OWNER_MASK != 0 {
            return None;
        }
        barrier::from_device();
        Some((entry, op_own >> CQE_OPCODE_SHIFT))
    }

    /// Hands the entry back to the NIC. It must not be read after this.
    #[inline(always)]
    fn consume(&mut self) {
        self.consumed = self.consumed.wrapping_add(1);
        // SAFETY: the record is within `memory`. The store releases the loads of the entry.
        unsafe { set_record(self.record, CQ_SET_CI, self.consumed & CQ_CI_MASK) };
    }

    /// The index of the entry's queue pair.
    #[inline(always)]
    fn index_of(&self, entry: Entry) -> u32 {
        match self.indices {
            None => entry.user_index(),
            Some(_) => {
                self.index_by_number(entry.be32::<{ offset_of!(Cqe64, sop_drop_qpn) }>() & LOW_24)
            }
        }
    }

    #[cold]
    fn index_by_number(&self, number: u32) -> u32 {
        self.indices.as_ref().and_then(|indices| indices.get(&number).copied()).unwrap_or(u32::MAX)
    }
}

impl CompletionRing for Cq {
    fn create_srq(&mut self, pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq> {
        Srq::create(&self.context, (pd, id), depth)
    }

    fn create_qp(&mut self, init: &QpInit) -> Result<NewQp> {
        let qp = Queues::create(&self.context, &self.send_uar, self.handle, init)?;
        if let Some(indices) = &mut self.indices {
            indices.insert(qp.number, init.id.tag());
        }
        Ok(qp)
    }

    fn forget_qp(&mut self, id: QpId) {
        if let Some(indices) = &mut self.indices {
            indices.retain(|_, index| *index != id.tag());
        }
    }

    #[inline(always)]
    fn poll_fast(&mut self) -> FastPoll {
        let Some((entry, opcode)) = self.peek() else { return FastPoll::Empty };
        if opcode != cqe_opcode::REQ || self.indices.is_some() {
            return FastPoll::Other;
        }
        let (qp, position) = (entry.user_index(), entry.position());
        self.consume();
        FastPoll::Sent { qp, position }
    }

    #[inline(always)]
    fn next_received(&mut self) -> Option<(u32, u32, Message)> {
        let (entry, opcode) = self.peek()?;
        if !matches!(opcode, cqe_opcode::RESP_SEND | cqe_opcode::RESP_SEND_IMM) {
            return None;
        }
        let (qp, position) = (self.index_of(entry), entry.position());
        let message = entry.message(opcode == cqe_opcode::RESP_SEND_IMM, false);
        self.consume();
        Some((qp, position, message))
    }

    #[inline]
    fn next(&mut self) -> Option<Cqe> {
        let (entry, opcode) = self.peek()?;
        let cqe =
            Cqe { qp: self.index_of(entry), position: entry.position(), kind: entry.kind(opcode) };
        self.consume();
        Some(cqe)
    }

    fn arm(&mut self, solicited_only: bool) -> Result<()> {
        // The NIC ignores a request whose sequence number it has already answered.
        self.events = self.events.wrapping_add(self.channel.drain()?);
        let request = abi::cq_arm(self.events, solicited_only, self.consumed);
        // SAFETY: the record is within `memory`.
        unsafe { set_record(self.record, CQ_ARM_DB, request) };
        self.arming_uar.arm(request, self.number);
        Ok(())
    }

    fn cursor(&self) -> Option<RingCursor> {
        let [len, next] = [self.mask + 1, self.consumed & self.mask].map(|n| n as usize * ENTRY);
        Some(RingCursor { format: Format::Mlx5Cqe, ring: self.ring, len, next, longest: ENTRY })
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn dump(&self, to: &mut Dump) {
        let (entries, Self { number, consumed, .. }) = (self.mask as usize + 1, self);
        // SAFETY: the record is within `memory`.
        let record = unsafe { get_record(self.record) };
        to.line(format_args!(
            "mlx5 completion ring {number:#x}: {entries} entries, {consumed} read, doorbell record \
             {}, arming record {:#x}",
            record[CQ_SET_CI], record[CQ_ARM_DB]
        ));
        to.ring(&self.memory, self.ring, entries * ENTRY, *consumed as usize * ENTRY);
        self.send_uar.dump(to);
    }
}

/// An entry of a live ring.
#[derive(Clone, Copy)]
struct Entry(*const u8);

impl Entry {
    #[inline(always)]
    fn field<T: Word, const OFFSET: usize>(self) -> T {
        // SAFETY: every caller names a field of the entry, which is aligned to its size.
        unsafe { T::load_at::<OFFSET>(self.0) }
    }

    #[inline(always)]
    fn be32<const OFFSET: usize>(self) -> u32 {
        u32::from_be(self.field::<_, OFFSET>())
    }

    #[inline(always)]
    fn user_index(self) -> u32 {
        self.be32::<{ offset_of!(Cqe64, srqn_uidx) }>() & LOW_24
    }

    #[inline(always)]
    fn position(self) -> u32 {
        u16::from_be(self.field::<_, { offset_of!(Cqe64, wqe_counter) }>()).into()
    }

    #[inline(always)]
    fn message(self, has_immediate: bool, written: bool) -> Message {
        Message {
            len: self.be32::<{ offset_of!(Cqe64, byte_cnt) }>(),
            immediate: has_immediate.then(|| self.be32::<{ offset_of!(Cqe64, imm_inval_pkey) }>()),
            written,
            origin: Origin {
                flags_and_number: self.be32::<{ offset_of!(Cqe64, flags_rqpn) }>(),
                lid: u16::from_be(self.field::<_, { offset_of!(Cqe64, slid) }>()),
            },
        }
    }

    #[inline(always)]
    fn kind(self, opcode: u8) -> CqeKind {
        let received =
            |has_immediate, written| CqeKind::Received(self.message(has_immediate, written));
        let failed = |queue| CqeKind::Failed {
            queue,
            status: status(self.field::<_, { offset_of!(ErrCqe, syndrome) }>()),
            vendor_error: self.field::<u8, { offset_of!(ErrCqe, vendor_err_synd) }>().into(),
        };
        match opcode {
            cqe_opcode::REQ => CqeKind::Sent,
            cqe_opcode::RESP_SEND | cqe_opcode::RESP_SEND_INV => received(false, false),
            cqe_opcode::RESP_SEND_IMM => received(true, false),
            cqe_opcode::RESP_WR_IMM => received(true, true),
            cqe_opcode::REQ_ERR => failed(Queue::Send),
            cqe_opcode::RESP_ERR => failed(Queue::Receive),
            _ => CqeKind::Unknown(opcode.into()),
        }
    }
}

#[cold]
pub(crate) fn status(code: u8) -> Status {
    match code {
        syndrome::LOCAL_LENGTH_ERR => Status::LocalLength,
        syndrome::LOCAL_QP_OP_ERR => Status::LocalOperation,
        syndrome::LOCAL_PROT_ERR => Status::LocalProtection,
        syndrome::WR_FLUSH_ERR => Status::Flushed,
        syndrome::BAD_RESP_ERR => Status::BadResponse,
        syndrome::LOCAL_ACCESS_ERR => Status::LocalAccess,
        syndrome::REMOTE_INVAL_REQ_ERR => Status::RemoteInvalidRequest,
        syndrome::REMOTE_ACCESS_ERR => Status::RemoteAccess,
        syndrome::REMOTE_OP_ERR => Status::RemoteOperation,
        syndrome::TRANSPORT_RETRY_EXC_ERR => Status::RetriesExceeded,
        syndrome::RNR_RETRY_EXC_ERR => Status::RnrRetriesExceeded,
        _ => Status::Fatal,
    }
}
