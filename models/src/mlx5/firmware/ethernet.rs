//! The send queues (SQs) and receive queues (RQs) of the network interface. Their rings are those
//! of a queue pair, but their entries hold frames, and never meet the transport.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use bellpull_hw_specs::mlx5::ifc::{eth_seg, modify_sq_in, op, rqc, sqc, status, wq, wq_state};
use bellpull_hw_specs::mlx5::{SEGMENT, SEND_WQE_BB, opcode};
use bellpull_roce::{Access, DmaTarget, Operation, RecvWqe, SendCompletion, SendWqe, Sge, Status};

use super::Card;
use super::command::{Buffer, Command, Outcome, check, record, require};
use super::objects::{Kind, Name, cost_of};
use crate::mlx5::cq::{Completion, Frame, Work};
use crate::mlx5::qp::{Context, Qp};
use crate::mlx5::wqe::{self, Control, Flaw};
use crate::mlx5::{MAX_QP_SIZE, MAX_RECV_WQE_SIZE};
use crate::nic::{Holder, Rings, WRONG_PAGE};
use crate::pci::offload::{self, Offloads};

/// One entry sends at most 256 KiB.
pub(super) const LOG_MAX_SEND: u32 = 18;
/// Of all SQs together.
pub(super) const ENTRIES_PER_STEP: usize = 64;
/// How long to leave a congested wire alone.
const PAUSE: Duration = Duration::from_millis(1);

#[derive(Debug)]
struct Queue {
    rings: Qp,
    state: u32,
    cqn: u32,
    holder: Holder,
    /// The counter of an SQ's next entry.
    next: u16,
    strips_vlan: bool,
}

#[derive(Debug, Default)]
pub(super) struct Ethernet {
    queues: HashMap<Name, Queue>,
    /// The SQs that may have entries to send.
    rung: BTreeSet<u32>,
    /// They take turns by number, and the next is the first from this one on.
    turn: u32,
}

impl Ethernet {
    /// An SQ's context and an RQ's have their state, their CQ and their ring in the same places.
    pub(super) fn execute(
        &mut self,
        card: &mut Card,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        let kind = if command.opcode < op::CREATE_RQ { Kind::Sq } else { Kind::Rq };
        let name = Name(kind, command.number);
        let queue = self.queues.get_mut(&name).ok_or_else(|| name.missing());
        match command.opcode {
            op::CREATE_SQ | op::CREATE_RQ => {
                let (number, queue) = Queue::create(card, kind, command, output)?;
                self.queues.insert(Name(kind, number), queue);
            }
            op::MODIFY_SQ | op::MODIFY_RQ => {
                queue?.modify(command.body(modify_sq_in::SIZE)?)?;
                self.rung.extend((kind == Kind::Sq).then_some(command.number));
            }
            op::QUERY_SQ | op::QUERY_RQ => {
                sqc::STATE.set(modify_sq_in::CTX.of_mut(output), queue?.state);
            }
            _ => {
                card.objects.destroy(kind, command.number)?;
                self.queues.remove(&name);
            }
        }
        Ok(())
    }

    /// Takes a send doorbell. Returns whether it names an SQ.
    pub(super) fn ring(&mut self, uar: u32, control: Control, bytes: &[u8]) -> bool {
        let sqn = control.qpn();
        let Some(sq) = self.queues.get_mut(&Name(Kind::Sq, sqn)) else { return false };
        if uar != sq.rings.doorbell_page() {
            crate::log!(ERROR, "a doorbell of SQ {sqn:#x} is ignored: {WRONG_PAGE}");
            return true;
        }
        let is_early = sq.state == wq_state::RST;
        let verdict = if is_early { Err("it is not ready") } else { sq.rings.ring(control, bytes) };
        if let Err(flaw) = verdict {
            crate::log!(ERROR, "a doorbell of SQ {sqn:#x} is refused: {flaw}");
            sq.state = wq_state::ERR;
        }
        self.rung.insert(sqn);
        true
    }

    /// See [`Qp::signal_in_copy`]. It comes with the number of its CQ.
    pub(super) fn signal_in_copy(
        &self,
        uar: u32,
        sqn: u32,
        copy: &[u8],
    ) -> Option<(Completion, u32)> {
        let sq = self.queues.get(&Name(Kind::Sq, sqn))?;
        Some((sq.rings.signal_in_copy(uar, copy)?, sq.cqn))
    }

    /// Sends some of what has been announced. Returns when to go on.
    pub(super) fn transmit(&mut self, card: &Card, now: Instant) -> Option<Instant> {
        let is_congested = || card.slot.nic.wire().is_congested();
        for _ in 0..ENTRIES_PER_STEP {
            let next = self.rung.range(self.turn..).next().or(self.rung.first());
            let Some(&sqn) = next.filter(|_| !is_congested()) else { break };
            self.turn = sqn + 1;
            if !self.queues.get_mut(&Name(Kind::Sq, sqn)).is_some_and(|sq| sq.send_next(card)) {
                self.rung.remove(&sqn);
            }
        }
        (!self.rung.is_empty()).then(|| if is_congested() { now + PAUSE } else { now })
    }

    /// Gives a frame to an RQ. Without a receive there, it is dropped.
    pub(super) fn receive(&mut self, card: &Card, rqn: u32, frame: &[u8]) {
        let mut wqe = RecvWqe::default();
        let Some(rq) = self.queues.get_mut(&Name(Kind::Rq, rqn)) else { return };
        if rq.state != wq_state::RDY || !rq.rings.take_recv(&mut wqe) {
            return;
        }
        let mut frame = frame.to_vec();
        let vlan = rq.strips_vlan.then(|| offload::strip_vlan(&mut frame)).flatten();
        let work = match rq.scatter(card, &wqe.sges, &frame) {
            Ok(()) => Work::Frame(Frame {
                len: frame.len() as u32,
                sum: offload::payload_sum(&frame),
                vlan,
            }),
            Err(status) => {
                crate::log!(ERROR, ?status, "RQ {rqn:#x} cannot take a frame");
                rq.state = wq_state::ERR;
                Work::Receive(Err(status))
            }
        };
        let completion = rq.rings.completion(wqe.tag as u16, work);
        card.slot.nic.ring_cq(rq.cqn, |cq| _ = cq.push(completion));
    }
}

impl Queue {
    fn create(
        card: &mut Card,
        kind: Kind,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome<(u32, Self)> {
        const CYCLIC: u32 = 1;
        let context = modify_sq_in::CTX.of(command.body(modify_sq_in::SIZE)?);
        let (layout, cqn) = (sqc::WQ.of(context), sqc::CQN.get(context));
        let (log_entries, stride) = (wq::LOG_WQ_SZ.get(layout), 1 << wq::LOG_WQ_STRIDE.get(layout));
        check(sqc::STATE.get(context) == wq_state::RST, "a queue starts in the state RST")?;
        check(wq::WQ_TYPE.get(layout) == CYCLIC, "only cyclic rings are modelled")?;
        check(log_entries <= MAX_QP_SIZE.ilog2(), "the ring is too large")?;
        let (mut uses, uar) = (vec![Name(Kind::Cq, cqn)], wq::UAR_PAGE.get(layout));
        // Linux names domain 0, which nobody allocates, for queues that touch no memory: the RQ that
        // drops frames, and on InfiniBand the SQ of its test for write combining.
        let pdn = wq::PD.get(layout);
        uses.extend((pdn != 0).then_some(Name(Kind::Pd, pdn)));
        if kind == Kind::Sq {
            check(stride == SEND_WQE_BB, "an SQ's stride is a block")?;
            card.objects.find(Kind::Uar, uar)?;
            let tis = Name(Kind::Tis, sqc::TIS_NUM_0.get(context));
            uses.extend(sqc::TIS_LST_SZ.is_set(context).then_some(tis));
        } else {
            check((SEGMENT..=MAX_RECV_WQE_SIZE).contains(&stride), "no entry has that size")?;
            check(!rqc::MEM_RQ_TYPE.is_set(context), "an RQ that draws on an RMP is not modelled")?;
        }
        let ring = Buffer::of_wq(layout).ring(&card.slot.memory, stride << log_entries)?;
        let record = record(&card.slot.memory, wq::DBR_ADDR.get64(layout))?;

        let number = card.objects.create(kind, &uses, cost_of(&ring), output)?;
        let only_for = |half| if kind == half { ring.clone() } else { ring.part(0, 0) };
        let mut rings = Qp::new(Context {
            uidx: Some(0),
            srqn: 0,
            uar,
            record,
            send_ring: only_for(Kind::Sq),
            receive_ring: only_for(Kind::Rq),
            receive_stride: stride,
            posted_doorbells: true,
            is_kernels: true,
            broken_inline: false,
            wrapped_receive_counter: false,
            router: None,
        });
        rings.assign(number);
        let holder = Holder { pdn, reserved_lkey: None };
        let strips_vlan = !rqc::VSD.is_set(context);
        Ok((number, Self { rings, state: wq_state::RST, cqn, holder, next: 0, strips_vlan }))
    }

    fn modify(&mut self, input: &[u8]) -> Outcome {
        use wq_state::{ERR, RDY, RST};
        const VSD: u64 = 1 << 1;
        let context = modify_sq_in::CTX.of(input);
        let (from, to) = (modify_sq_in::SQ_STATE.get(input), sqc::STATE.get(context));
        let reason = format_args!("the queue is in state {}, and not {from}", self.state);
        require(from == self.state, status::BAD_RES_STATE_ERR, reason)?;
        let is_legal = matches!((from, to), (RST | RDY, RDY) | (RDY, ERR) | (RDY | ERR, RST));
        check(is_legal, format_args!("no queue goes from state {from} to {to}"))?;
        if modify_sq_in::MODIFY_BITMASK.get64(input) & VSD != 0 {
            self.strips_vlan = !rqc::VSD.is_set(context);
        }
        if to == RST {
            self.rings.reset();
            self.next = 0;
        }
        self.state = to;
        Ok(())
    }

    /// Sends or flushes the next entry. Returns whether there was one.
    fn send_next(&mut self, card: &Card) -> bool {
        let (mut wqe, mut offloads) = (SendWqe::default(), Offloads::default());
        let parse = |control, rest: &_, wqe: &mut _| parse(control, rest, wqe, &mut offloads);
        if !self.rings.fetch(self.next, &mut wqe, parse) {
            return false;
        }
        let sent = match wqe.operation {
            _ if self.state != wq_state::RDY => Err(Status::Flushed),
            Operation::Invalid(status) => Err(status),
            Operation::Nop => Ok(()),
            _ => self.gather(card, &wqe).map(|packet| {
                offloads.apply(packet, |frame| card.slot.nic.wire().send_frame(frame));
            }),
        };
        if sent.is_err() {
            self.state = wq_state::ERR;
        }
        let SendWqe { next, tag, signaled, .. } = wqe;
        let position = std::mem::replace(&mut self.next, next as u16).into();
        let status = sent.err().unwrap_or(Status::Success);
        let completion = SendCompletion { position, next, tag, signaled, len: 0, status };
        card.slot.nic.ring_cq(self.cqn, |cq| _ = self.rings.complete_send(cq, completion));
        true
    }

    fn gather(&self, card: &Card, wqe: &SendWqe) -> Result<Vec<u8>, Status> {
        let mut packet = wqe.inline.clone();
        for &Sge { address, len, key } in &wqe.sges {
            let (start, end) = (packet.len(), packet.len() + len as usize);
            if end > 1 << LOG_MAX_SEND {
                return Err(Status::LocalLength);
            }
            packet.resize(end, 0);
            let source = DmaTarget { address, key, access: Access::LocalRead };
            let read = card.slot.nic.keys().read(self.holder, source, &mut packet[start..]);
            read.map_err(|_| Status::LocalProtection)?;
        }
        Ok(packet)
    }

    fn scatter(&self, card: &Card, sges: &[Sge], mut frame: &[u8]) -> Result<(), Status> {
        for &Sge { address, len, key } in sges {
            let (part, rest) = frame.split_at(frame.len().min(len as usize));
            let target = DmaTarget { address, key, access: Access::LocalWrite };
            let written = card.slot.nic.keys().write(self.holder, target, part);
            written.map_err(|_| Status::LocalProtection)?;
            if rest.is_empty() {
                return Ok(());
            }
            frame = rest;
        }
        Err(Status::LocalLength)
    }
}

/// Parses the `rest` of an SQ's entry: an Ethernet segment with the start of the frame, and data.
fn parse(
    control: Control,
    rest: &[u8],
    wqe: &mut SendWqe,
    offloads: &mut Offloads,
) -> Result<(), Flaw> {
    if control.opcode() == opcode::NOP {
        wqe.operation = Operation::Nop;
        return Ok(());
    }
    let is_large = control.opcode() == opcode::TSO;
    wqe::require(is_large || control.opcode() == opcode::SEND, "an SQ can only send frames")?;
    let start = eth_seg::INLINE_HDR_START.bytes().start;
    let end = start + eth_seg::INLINE_HDR_SZ.get(rest) as usize;
    let data = end.next_multiple_of(SEGMENT);
    wqe::require(data <= rest.len(), "its inline header runs past its ds")?;
    let mss = eth_seg::MSS.get(rest) as usize;
    wqe::require(!is_large || mss > 0, "it is to be cut into segments of no size")?;
    *offloads = Offloads {
        ip_checksum: eth_seg::L3_CSUM.is_set(rest),
        l4_checksum: eth_seg::L4_CSUM.is_set(rest),
        segments: is_large.then_some((end - start, mss)),
    };
    wqe.operation = Operation::Send(None);
    wqe.inline.extend(&rest[start..end]);
    wqe::take_data(&mut &rest[data..], false, wqe)
}
