//! Reading rxe's completions.

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use bellpull_base::{ErrorExt, racy};
use bellpull_hw_specs::rxe as abi;
use bellpull_hw_specs::uverbs::{ReqNotifyCq, Wc, cmd, wc_flag, wc_opcode, wc_status};
use zerocopy::IntoBytes;

use super::queues::Tag;
use super::ring::Ring;
use super::{Queues, Srq};
use crate::dump::Dump;
use crate::provider::{
    CompletionRing, Control, Cqe, CqeKind, Handle, Message, NewQp, NewSrq, Origin, QpInit, Queue,
};
use crate::uverbs::{self, Channel};
use crate::verbs::{CqId, QpId, SrqId, Status};
use crate::{Error, Result};

pub(crate) struct Cq {
    ring: Ring,
    /// From number to index, for the queue pairs that have a shared receive queue.
    sharing: HashMap<u32, u32>,
    pub(super) handle: Handle,
    channel: Channel,
    uverbs: Arc<uverbs::Context>,
}

impl Cq {
    pub(super) fn create(uverbs: &Arc<uverbs::Context>, id: CqId, depth: u32) -> Result<Self> {
        let mut place = abi::CreateCqResp::default();
        // SAFETY: the command gives the device no memory.
        let (handle, channel) =
            unsafe { uverbs.create_cq(id, depth, 0, None, &[], place.as_mut_bytes()) }?;
        let ring = Ring::map(uverbs, place.mi, depth, size_of::<Wc>())
            .inspect_err(|_| drop(uverbs.destroy_cq(handle)))?;
        Ok(Self { ring, sharing: HashMap::new(), handle, channel, uverbs: uverbs.clone() })
    }
}

impl CompletionRing for Cq {
    fn create_srq(&mut self, pd: Handle, id: SrqId, depth: u32) -> Result<NewSrq> {
        Srq::create(&self.uverbs, (pd, id), depth)
    }

    fn create_qp(&mut self, init: &QpInit) -> Result<NewQp> {
        let qp = Queues::create(&self.uverbs, self.handle, init)?;
        self.sharing.extend(init.srq.map(|_| (qp.number, init.id.tag())));
        Ok(qp)
    }

    fn forget_qp(&mut self, id: QpId) {
        self.sharing.retain(|_, index| *index != id.tag());
    }

    #[inline(never)]
    fn next(&mut self) -> Option<Cqe> {
        if !self.ring.is_ready() {
            return None;
        }
        let mut wc = Wc::default();
        // SAFETY: the ring's entries were checked to hold a `Wc`.
        unsafe { racy::read(self.ring.advance().1, wc.as_mut_bytes()) };
        self.ring.recycle();

        let Tag { qp, queue, position } = Tag::unpack(wc.wr_id);
        let qp = match qp {
            Tag::SHARED => self.sharing.get(&wc.qp_num).copied().unwrap_or(u32::MAX),
            index => index,
        };
        let kind = match (wc.status, queue) {
            (wc_status::SUCCESS, Queue::Send) => CqeKind::Sent,
            (wc_status::SUCCESS, Queue::Receive) => CqeKind::Received(Message {
                len: wc.byte_len,
                immediate: (wc.wc_flags & wc_flag::WITH_IMM != 0).then(|| wc.imm_data.get()),
                written: wc.opcode == wc_opcode::RECV_RDMA_WITH_IMM,
                origin: Origin::on_roce(wc.src_qp, 0),
            }),
            (code, queue) => CqeKind::Failed {
                queue,
                status: Status::from_code(code),
                vendor_error: wc.vendor_err,
            },
        };
        Some(Cqe { qp, position, kind })
    }

    /// Always for every completion. Armed for solicited ones, rxe sleeps through failures.
    fn arm(&mut self, _solicited_only: bool) -> Result<()> {
        self.channel.drain()?;
        let request = ReqNotifyCq { cq_handle: self.handle, solicited_only: 0 };
        self.uverbs
            .command(cmd::REQ_NOTIFY_CQ, &request)
            .map_err(|cause| Error::os("arm a completion queue", cause))
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn dump(&self, to: &mut Dump) {
        self.ring.dump("completion", to);
    }
}
