//! A completion queue, as the NIC fills it and raises its events.
//!
//! It never raises `CQ_ERR`. bnxt_re has a handler for the firmware's CQ error notification, but
//! `bnxt_qplib_process_qp_event` passes on only the errors of queue pairs.

use bellpull_hw_specs::bnxt::{
    CQE_PHASE, CQE_TYPE_MASK, CqBase, CqReqEntry, CqResRc, CqResUd, CqTerminal, DB_EPOCH,
    DB_TOGGLE_MASK, RESIZE_TOGGLE_SHIFT, UD_LENGTH_MASK, WR_ID_MASK, cqe_type, req_status,
    res_flag, res_status,
};
use bellpull_roce::{Origin, Received, Status};
use zerocopy::transmute;

use super::doorbell::{Doorbell, Laps, Toggle};
use super::{KERNEL_DPI, Refusal};
use crate::nic::{Alarm, Armed, Cause, Dma, Overrun, Refused, Sabotage, WRONG_PAGE};

const UNASSIGNED_TYPE: u8 = 7 << 1;

/// What a CQE has to say.
#[derive(Clone, Copy, Debug)]
pub(super) enum Completion {
    Send {
        index: u16,
        status: Status,
    },
    Receive {
        id: u32,
        /// Whether it came from a shared queue.
        shared: bool,
        is_datagram: bool,
        outcome: Result<Received, Status>,
    },
    Terminal {
        send_index: u16,
        receive_index: u16,
    },
    /// The ring ends here. The toggle is for the doorbell that acknowledges it.
    CutOff {
        toggle: u32,
    },
    /// An entry that completes nothing.
    NoOp,
    Garbled,
}

impl Completion {
    /// Whether it wakes a queue that is armed for solicited completions only.
    fn solicits(self) -> bool {
        match self {
            Self::Send { status, .. } => status != Status::Success,
            Self::Receive { outcome, .. } => outcome.ok().is_none_or(|arrival| arrival.solicited),
            Self::CutOff { .. } => false,
            Self::Terminal { .. } | Self::NoOp | Self::Garbled => true,
        }
    }

    /// Writes what the format defines over `junk`, and nothing more. The phase is left clear.
    fn encode(self, handle: u64, junk: [u8; 32]) -> CqBase {
        let (mut cqe, kind, status): (CqBase, _, _) = match self {
            Self::Send { index, status } => {
                let mut cqe: CqReqEntry = transmute!(junk);
                cqe.qp_handle.set(handle);
                cqe.sq_cons_idx.set(index);
                // rdma-core reads the index as 32 bits.
                cqe.reserved16_1.set(0);
                (transmute!(cqe), cqe_type::REQ, requester_status(status))
            }
            Self::Receive { id, shared, is_datagram, outcome } => {
                let mut cqe: CqResRc = transmute!(junk);
                cqe.qp_handle.set(handle);
                cqe.srq_or_rq_wr_id.set(cqe.srq_or_rq_wr_id.get() & !WR_ID_MASK | id);
                cqe.flags.set(0);
                let status = outcome.map_or_else(responder_status, |it| describe(&mut cqe, it));
                cqe.flags.set(cqe.flags.get() | if shared { res_flag::SRQ } else { 0 });
                let mut cqe: CqResUd = transmute!(cqe);
                if let Ok(Received { origin: Some(origin), .. }) = outcome {
                    describe_origin(&mut cqe, origin, junk);
                }
                (
                    transmute!(cqe),
                    if is_datagram { cqe_type::RES_UD } else { cqe_type::RES_RC },
                    status,
                )
            }
            Self::Terminal { send_index, receive_index } => {
                let mut cqe: CqTerminal = transmute!(junk);
                cqe.qp_handle.set(handle);
                cqe.sq_cons_idx.set(send_index);
                cqe.rq_cons_idx.set(receive_index);
                (transmute!(cqe), cqe_type::TERMINAL, req_status::OK)
            }
            Self::CutOff { toggle } => {
                let mut cqe: CqBase = transmute!(junk);
                cqe.cqe_type_toggle = (toggle << RESIZE_TOGGLE_SHIFT) as u8;
                (cqe, cqe_type::CUT_OFF, req_status::OK)
            }
            Self::NoOp => (transmute!(junk), cqe_type::NO_OP, req_status::OK),
            Self::Garbled => (transmute!(junk), UNASSIGNED_TYPE, req_status::OK),
        };
        cqe.cqe_type_toggle = cqe.cqe_type_toggle & !(CQE_TYPE_MASK | CQE_PHASE) | kind;
        cqe.status = status;
        cqe
    }
}

/// Fills in a successful receive, and returns its status.
fn describe(cqe: &mut CqResRc, arrival: Received) -> u8 {
    cqe.length.set(arrival.len);
    if let Some(immediate) = arrival.immediate {
        cqe.imm_data_or_inv_r_key.set(immediate);
        cqe.flags.set(if arrival.write { res_flag::IMM | res_flag::RDMA } else { res_flag::IMM });
    }
    if let Some(rkey) = arrival.invalidated {
        cqe.imm_data_or_inv_r_key.set(rkey);
        cqe.flags.set(res_flag::INV);
    }
    res_status::OK
}

/// Adds what a datagram's entry has beyond a connection's.
fn describe_origin(
    cqe: &mut CqResUd,
    Origin { qp, mac_header, is_ipv4, .. }: Origin,
    junk: [u8; 32],
) {
    let (junk, word): (CqResUd, _) = (transmute!(junk), &mut cqe.src_qp_high_srq_or_rq_wr_id);
    word.set(qp >> 16 << 24 | word.get() & 0xff_ffff);
    (cqe.src_qp_low, cqe.src_mac) = ((qp as u16).into(), mac_header.source);
    cqe.length.set(cqe.length.get() | junk.length.get() & !UD_LENGTH_MASK);
    cqe.cfa_metadata = junk.cfa_metadata;
    cqe.flags.set(
        cqe.flags.get() | if is_ipv4 { res_flag::ROCE_V2_IPV4 } else { res_flag::ROCE_V2_IPV6 },
    );
    if mac_header.vlan != 0 {
        cqe.cfa_metadata.set(mac_header.vlan);
        cqe.flags.set(cqe.flags.get() | res_flag::VLAN);
    }
}

fn requester_status(status: Status) -> u8 {
    match status {
        Status::Success => req_status::OK,
        Status::LocalLength => req_status::LOCAL_LENGTH_ERR,
        Status::LocalQpOperation => req_status::LOCAL_QP_OPERATION_ERR,
        Status::LocalProtection => req_status::LOCAL_PROTECTION_ERR,
        Status::Flushed => req_status::WORK_REQUEST_FLUSHED_ERR,
        Status::BadResponse => req_status::BAD_RESPONSE_ERR,
        Status::RemoteInvalidRequest => req_status::REMOTE_INVALID_REQUEST_ERR,
        Status::RemoteAccess => req_status::REMOTE_ACCESS_ERR,
        Status::RemoteOperation => req_status::REMOTE_OPERATION_ERR,
        Status::RetryExceeded => req_status::TRANSPORT_RETRY_CNT_ERR,
        Status::RnrRetryExceeded => req_status::RNR_NAK_RETRY_CNT_ERR,
    }
}

fn responder_status(failure: Status) -> u8 {
    match failure {
        Status::LocalLength => res_status::LOCAL_LENGTH_ERR,
        Status::LocalProtection => res_status::LOCAL_PROTECTION_ERR,
        Status::RemoteAccess => res_status::LOCAL_ACCESS_ERROR,
        Status::RemoteInvalidRequest => res_status::REMOTE_INVALID_REQUEST_ERR,
        Status::Flushed => res_status::WORK_REQUEST_FLUSHED_ERR,
        _ => res_status::LOCAL_QP_OPERATION_ERR,
    }
}

/// What the driver tells the NIC of a new queue.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) cqn: u32,
    pub(super) ring: Dma,
    pub(super) dpi: u32,
    pub(super) toggle: Toggle,
}

/// What is left of the rings that a queue had before it was resized.
#[derive(Clone, Copy, Debug, Default)]
struct Lineage {
    resizes: u32,
    /// How many entries they had in all.
    produced: u64,
    /// Whether software has yet to reach the last one's cut-off entry.
    is_cutting: bool,
    /// The epoch of the present ring's first lap. Doorbells stay in order across a resize.
    first_epoch: u64,
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub(super) context: Context,
    laps: Laps,
    /// The position in the last doorbell.
    consumed: u32,
    alarm: Alarm,
    lineage: Lineage,
    overrun: bool,
    junk: fastrand::Rng,
}

impl Cq {
    /// The phase of the first lap's entries.
    pub(super) const FIRST_PHASE: u8 = CQE_PHASE;

    pub(super) fn new(context: Context, alarm: Alarm, seed: u64) -> Self {
        let laps = Laps { depth: (context.ring.len() / size_of::<CqBase>()) as u32 };
        let junk = fastrand::Rng::with_seed(seed ^ u64::from(context.cqn));
        Self {
            context,
            laps,
            consumed: 0,
            alarm,
            lineage: Lineage::default(),
            overrun: false,
            junk,
        }
    }

    /// The position of the next entry.
    fn produced(&self) -> u32 {
        ((self.alarm.produced() - self.lineage.produced) % u64::from(2 * self.laps.depth)) as u32
    }

    fn unconsumed(&self) -> u32 {
        self.laps.distance(self.consumed, self.produced())
    }

    pub(super) fn push(&mut self, handle: u64, completion: Completion) -> Result<(), Overrun> {
        let cqn = self.context.cqn;
        let room = self.laps.depth - 1;
        if self.unconsumed() == room && !self.overrun {
            crate::log!(
                ERROR,
                "CQ {cqn:#x} is overrun: its doorbell shows all {room} entries unread"
            );
            self.overrun = true;
        }
        if self.overrun {
            return Err(Overrun);
        }

        let mut junk = [0; 32];
        self.junk.fill(&mut junk);
        let mut cqe = completion.encode(handle, junk);
        cqe.cqe_type_toggle |= Self::FIRST_PHASE ^ u8::from(self.produced() >= self.laps.depth);
        let start = self.laps.index(self.produced()) as usize * size_of::<CqBase>();
        self.context.ring.publish(start, &cqe, std::mem::offset_of!(CqBase, cqe_type_toggle));

        if self.alarm.count(completion.solicits()) {
            self.raise();
        }
        Ok(())
    }

    /// Ends the old ring with a cut-off entry, and starts at the beginning of the new. The unread
    /// entries stay where they are.
    pub(super) fn resize(&mut self, ring: Dma) -> Result<(), Refused> {
        Cause::Busy.unless(!self.lineage.is_cutting, "the last resize is not finished")?;
        let resizes = self.lineage.resizes.wrapping_add(1);
        let has_room = self.unconsumed() + 1 < self.laps.depth;
        let cut_off = Completion::CutOff { toggle: resizes & DB_TOGGLE_MASK };
        Cause::QueueFull
            .unless(has_room && self.push(0, cut_off).is_ok(), "the completion queue is full")?;
        self.lineage =
            Lineage { resizes, produced: self.alarm.produced(), is_cutting: true, ..self.lineage };
        self.laps = Laps { depth: (ring.len() / size_of::<CqBase>()) as u32 };
        (self.context.ring, self.consumed) = (ring, 0);
        Ok(())
    }

    /// Takes the doorbell that says that software has moved to the new ring.
    pub(super) fn acknowledge_cut_off(&mut self, doorbell: Doorbell) {
        let Self { context: Context { cqn, dpi, toggle, .. }, lineage, .. } = self;
        let echoes = !toggle.is_echoed() || doorbell.toggle() == lineage.resizes & DB_TOGGLE_MASK;
        if !(lineage.is_cutting && echoes && doorbell.dpi == *dpi) {
            return crate::log!(ERROR, "a doorbell of CQ {cqn:#x} acknowledges no cut-off entry");
        }
        (lineage.is_cutting, lineage.first_epoch) = (false, doorbell.word & DB_EPOCH);
    }

    /// Takes a doorbell. Each carries the consumer's position, whether or not it arms the queue.
    pub(super) fn ring(&mut self, doorbell: Doorbell, wanted: Armed) {
        if let Err(reason) = self.obey(doorbell, wanted) {
            crate::log!(ERROR, "a doorbell of CQ {:#x} is ignored: {reason}", self.context.cqn);
        }
    }

    fn obey(&mut self, doorbell: Doorbell, wanted: Armed) -> Result<(), Refusal> {
        if doorbell.dpi != self.context.dpi {
            return Err(WRONG_PAGE);
        }
        if self.lineage.is_cutting {
            // It is about the old ring, which needs no more room.
            return Ok(());
        }
        let doorbell = Doorbell { word: doorbell.word ^ self.lineage.first_epoch, ..doorbell };
        self.consumed = self.laps.accept(doorbell, self.consumed, self.unconsumed())?;
        if wanted == Armed::No {
            return Ok(());
        }
        if self.context.toggle.is_echoed() {
            match self.alarm.raised().wrapping_sub(doorbell.toggle()) & DB_TOGGLE_MASK {
                0 => {}
                // It crossed with the last event, which answers it too.
                1 if self.alarm.raised() > 0 => return Ok(()),
                _ => return Err("it does not echo the toggle page"),
            }
        }
        if self.alarm.arm(wanted, self.unconsumed().into()) {
            self.raise();
        }
        Ok(())
    }

    /// Whoever reads the event finds its toggle on the page.
    fn raise(&mut self) {
        self.context.toggle.show(self.alarm.raised().wrapping_add(1));
        self.alarm.raise();
    }
}

impl Sabotage for Cq {
    /// Only a full ring overruns, so this writes entries that complete nothing until one is lost.
    fn overrun(&mut self) {
        while self.push(0, Completion::NoOp).is_ok() {}
    }

    fn garble(&mut self) {
        // A full queue has then overrun.
        let _ = self.push(0, Completion::Garbled);
    }

    fn is_spared(&self) -> bool {
        self.context.dpi == KERNEL_DPI
    }
}
