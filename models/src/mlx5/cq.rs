//! A completion queue, as the NIC fills it and raises its events.

use std::mem::offset_of;
use std::sync::Arc;
use std::time::Instant;

use bellpull_base::clock;
use bellpull_hw_specs::mlx5::{
    CQ_ARM_DB, CQ_ARM_SN_SHIFT, CQ_CI_MASK, CQ_DB_REQ_NOT_SOL, CQ_SET_CI, CQE_GRH_MASK,
    CQE_OPCODE_SHIFT, CQE_SOLICITED, Cqe64, ErrCqe, cqe_opcode, opcode, syndrome,
};
use bellpull_roce::{Origin, Received, Status};
use zerocopy::transmute;

use super::Record;
use crate::nic::{
    Alarm, Armed, AsyncEvent, Cause, Dma, EventSink, Overrun, Refused, Sabotage, WRONG_PAGE,
};

const UNASSIGNED_OPCODE: u8 = 9;

/// What a CQE has to say.
#[derive(Clone, Copy, Debug)]
pub(super) struct Completion {
    pub(super) qpn: u32,
    /// The user index, or with CQE version 0 the shared receive queue's number.
    pub(super) uidx: u32,
    pub(super) counter: u16,
    pub(super) work: Work,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Work {
    Send {
        opcode: u8,
        len: u32,
        status: Status,
    },
    Receive(Result<Received, Status>),
    /// An Ethernet frame has arrived.
    Frame(Frame),
    /// The ring ends here, and the next entry is in the one that replaces it.
    Resized,
    Garbled,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Frame {
    pub(super) len: u32,
    /// The one's complement sum of all that follows its MAC header.
    pub(super) sum: u16,
    /// The VLAN tag that was taken out of it.
    pub(super) vlan: Option<u16>,
}

impl Completion {
    /// Whether it wakes a queue that is armed for solicited completions only.
    fn solicits(&self) -> bool {
        match self.work {
            Work::Send { status, .. } => status != Status::Success,
            Work::Receive(outcome) => outcome.ok().is_none_or(|arrival| arrival.solicited),
            Work::Frame(_) | Work::Resized => false,
            Work::Garbled => true,
        }
    }

    /// Writes what the format defines over `junk`, and nothing more. The owner bit is left clear.
    pub(super) fn encode(&self, junk: [u8; 64], timestamp: u64, is_roce: bool) -> Cqe64 {
        let mut cqe: Cqe64 = transmute!(junk);
        let low_24 = |word: u32, value| word & 0xff00_0000 | value;
        cqe.srqn_uidx.set(low_24(cqe.srqn_uidx.get(), self.uidx));
        cqe.sop_drop_qpn.set(low_24(cqe.sop_drop_qpn.get(), self.qpn));
        cqe.wqe_counter.set(self.counter);
        cqe.op_own &= CQE_SOLICITED;
        let (kind, status) = match self.work {
            Work::Send { opcode, len, status } => {
                let success = status == Status::Success;
                cqe.sop_drop_qpn.set(u32::from(opcode) << 24 | self.qpn);
                if success && opcode == opcode::RDMA_READ {
                    cqe.byte_cnt.set(len);
                }
                (if success { cqe_opcode::REQ } else { cqe_opcode::REQ_ERR }, status)
            }
            Work::Receive(Ok(arrival)) => (describe(&mut cqe, arrival, is_roce), Status::Success),
            Work::Receive(Err(status)) => (cqe_opcode::RESP_ERR, status),
            Work::Frame(frame) => {
                // The other fields report offloads that were not applied.
                cqe = Cqe64 { wqe_counter: cqe.wqe_counter, ..Cqe64::default() };
                cqe.byte_cnt.set(frame.len);
                // The kernel's `check_sum`, which rdma-core does not name.
                cqe.rsvd20[2..].copy_from_slice(&frame.sum.to_be_bytes());
                describe_vlan(&mut cqe, frame.vlan);
                (cqe_opcode::RESP_SEND, Status::Success)
            }
            Work::Resized => (cqe_opcode::RESIZE_CQ, Status::Success),
            Work::Garbled => (UNASSIGNED_OPCODE, Status::Success),
        };
        cqe.op_own |= kind << CQE_OPCODE_SHIFT;
        let Some((syndrome, vendor)) = syndromes(status) else {
            // An error CQE has its syndromes in this place.
            cqe.timestamp.set(timestamp);
            return cqe;
        };
        let mut cqe: ErrCqe = transmute!(cqe);
        cqe.syndrome = syndrome;
        // Where no card's value is known, junk; but never 0x93, which reports a page fault.
        cqe.vendor_err_synd = vendor.unwrap_or(cqe.vendor_err_synd & 0x7f);
        transmute!(cqe)
    }
}

/// Fills in a successful receive, and returns its opcode.
fn describe(cqe: &mut Cqe64, arrival: Received, is_roce: bool) -> u8 {
    cqe.byte_cnt.set(arrival.len);
    let pkey = arrival.origin.map(|origin| origin.pkey.into());
    cqe.imm_inval_pkey.set(arrival.immediate.or(arrival.invalidated).or(pkey).unwrap_or(0));
    cqe.op_own = if arrival.solicited { CQE_SOLICITED } else { 0 };
    // No tag matching.
    cqe.app = 0;
    cqe.flags_rqpn.set(cqe.flags_rqpn.get() & !CQE_GRH_MASK);
    if let Some(Origin { qp, slid, has_grh, is_ipv4, mac_header, .. }) = arrival.origin {
        const GRH_IN_BUFFER: u32 = 1 << 28;
        // On RoCE the place of the SL says which header that is, and UCX goes by it.
        let header = match (is_roce, is_ipv4) {
            (false, _) => 0,
            (true, false) => 1 << 24,
            (true, true) => 2 << 24,
        };
        cqe.flags_rqpn.set(qp | header | if has_grh { GRH_IN_BUFFER } else { 0 });
        (cqe.slid, cqe.ml_path) = (slid.into(), 0);
        describe_vlan(cqe, Some(mac_header.vlan).filter(|&tag| tag != 0));
    }
    match arrival {
        Received { write: true, .. } => cqe_opcode::RESP_WR_IMM,
        Received { immediate: Some(_), .. } => cqe_opcode::RESP_SEND_IMM,
        Received { invalidated: Some(_), .. } => cqe_opcode::RESP_SEND_INV,
        Received { .. } => cqe_opcode::RESP_SEND,
    }
}

fn describe_vlan(cqe: &mut Cqe64, tag: Option<u16>) {
    cqe.l4_hdr_type_etc = cqe.l4_hdr_type_etc & !1 | u8::from(tag.is_some());
    cqe.vlan_info.set(tag.unwrap_or(0));
}

/// A failure's syndrome, and the vendor syndrome that real cards have been seen to give with it.
fn syndromes(status: Status) -> Option<(u8, Option<u8>)> {
    Some(match status {
        Status::Success => return None,
        Status::LocalLength => (syndrome::LOCAL_LENGTH_ERR, None),
        Status::LocalQpOperation => (syndrome::LOCAL_QP_OP_ERR, None),
        Status::LocalProtection => (syndrome::LOCAL_PROT_ERR, Some(0x52)),
        Status::Flushed => (syndrome::WR_FLUSH_ERR, Some(0xf9)),
        Status::BadResponse => (syndrome::BAD_RESP_ERR, None),
        Status::RemoteInvalidRequest => (syndrome::REMOTE_INVAL_REQ_ERR, Some(0x8a)),
        Status::RemoteAccess => (syndrome::REMOTE_ACCESS_ERR, Some(0x88)),
        Status::RemoteOperation => (syndrome::REMOTE_OP_ERR, None),
        Status::RetryExceeded => (syndrome::TRANSPORT_RETRY_EXC_ERR, Some(0x81)),
        Status::RnrRetryExceeded => (syndrome::RNR_RETRY_EXC_ERR, None),
    })
}

/// What the driver tells the NIC of a new queue.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) cqn: u32,
    pub(super) ring: Dma,
    /// 64 or 128. The CQE proper is the last 64 bytes.
    pub(super) stride: usize,
    pub(super) record: Record,
    pub(super) uar: u32,
    pub(super) ignore_overrun: bool,
    /// Whether software may have gone on, and changed the record, before a doorbell arrives.
    pub(super) posted_doorbells: bool,
    pub(super) is_kernels: bool,
    /// Timestamps are the nanoseconds since then.
    pub(super) powered_on: Instant,
    pub(super) is_roce: bool,
    pub(super) events: Arc<dyn EventSink>,
}

#[derive(Debug)]
pub(crate) struct Cq {
    context: Context,
    alarm: Alarm,
    overrun: bool,
    junk: fastrand::Rng,
}

impl Cq {
    pub(super) fn new(context: Context, alarm: Alarm, seed: u64) -> Self {
        let junk = fastrand::Rng::with_seed(seed ^ u64::from(context.cqn));
        Self { context, alarm, overrun: false, junk }
    }

    /// How many entries lie beyond a 24-bit consumer index.
    fn unconsumed(&self, consumer_index: u32) -> u64 {
        ((self.alarm.produced() as u32).wrapping_sub(consumer_index) & CQ_CI_MASK).into()
    }

    pub(super) fn entries(&self) -> u64 {
        (self.context.ring.len() / self.context.stride) as u64
    }

    /// Marks the end of the old ring, and goes on counting in the new. It is left to software to
    /// copy the unread entries across.
    pub(super) fn resize(&mut self, ring: Dma, stride: usize) -> Result<(), Refused> {
        let unread = self.unconsumed(self.context.record.word(CQ_SET_CI));
        let fits = unread < self.entries().min((ring.len() / stride) as u64);
        Cause::BadParameter
            .unless(fits, format_args!("the queue's {unread} unread entries do not fit"))?;
        let marked = self.push(Completion { qpn: 0, uidx: 0, counter: 0, work: Work::Resized });
        Cause::WrongState.unless(marked.is_ok(), "the completion queue has overrun")?;
        (self.context.ring, self.context.stride) = (ring, stride);
        Ok(())
    }

    pub(super) fn push(&mut self, completion: Completion) -> Result<(), Overrun> {
        let Context { cqn, stride, .. } = self.context;
        let entries = self.entries();
        let full = self.unconsumed(self.context.record.word(CQ_SET_CI)) >= entries;
        if full && !self.context.ignore_overrun && !self.overrun {
            crate::log!(
                ERROR,
                "CQ {cqn:#x} is overrun: its record shows all {entries} entries unread"
            );
            self.overrun();
        }
        if self.overrun {
            return Err(Overrun);
        }

        let mut junk = [0; 64];
        self.junk.fill(&mut junk);
        let timestamp = clock::now().saturating_duration_since(self.context.powered_on);
        let mut cqe = completion.encode(junk, timestamp.as_nanos() as u64, self.context.is_roce);
        cqe.op_own |= (self.alarm.produced() / entries % 2) as u8;
        let end = ((self.alarm.produced() % entries) as usize + 1) * stride;
        self.context.ring.publish(end - size_of::<Cqe64>(), &cqe, offset_of!(Cqe64, op_own));

        if self.alarm.count(completion.solicits()) {
            self.alarm.raise();
        }
        Ok(())
    }

    /// Takes an arm request from the doorbell of a UAR.
    pub(super) fn arm(&mut self, uar: u32, request: u32) {
        let Context { cqn, posted_doorbells: is_posted, .. } = self.context;
        if uar != self.context.uar {
            return crate::log!(ERROR, "a request to arm CQ {cqn:#x} is ignored: {WRONG_PAGE}");
        }
        let flaw = if !is_posted && request != self.context.record.word(CQ_ARM_DB) {
            Some("differs from its doorbell record")
        } else {
            match self.alarm.raised().wrapping_sub(request >> CQ_ARM_SN_SHIFT) & 3 {
                0 => None,
                // The last event is still on its way, and answers this request too.
                1 if self.alarm.raised() > 0 => return,
                // A later request, from another CPU, has overtaken this one.
                2 if is_posted && self.alarm.raised() > 1 => return,
                _ => Some("has a sequence number that does not count its events"),
            }
        };
        if let Some(flaw) = flaw {
            crate::log!(ERROR, "a request to arm CQ {cqn:#x} {flaw}");
            return self.context.events.raise(AsyncEvent::CqError);
        }
        let wanted =
            if request & CQ_DB_REQ_NOT_SOL == 0 { Armed::ForAny } else { Armed::ForSolicited };
        if self.alarm.arm(wanted, self.unconsumed(request)) {
            self.alarm.raise();
        }
    }
}

impl Sabotage for Cq {
    fn overrun(&mut self) {
        self.overrun = true;
        self.context.events.raise(AsyncEvent::CqError);
    }

    fn garble(&mut self) {
        // A full queue has then reported an overrun.
        let _ = self.push(Completion { qpn: 0, uidx: 0, counter: 0, work: Work::Garbled });
    }

    fn is_spared(&self) -> bool {
        self.context.is_kernels
    }
}
