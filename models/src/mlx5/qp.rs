//! A queue pair's rings, and the doorbell that announces their entries.

use std::sync::Arc;

use bellpull_hw_specs::mlx5::{CtrlSeg, DS_MASK, RCV_DBR, SEGMENT, SEND_WQE_BB, SND_DBR};
use bellpull_roce::{
    Operation, QpConfig, RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start, Status,
};
use zerocopy::{FromBytes, IntoBytes};

use super::cq::{Completion, Cq, Work};
use super::wqe::{self, Control, Flaw, Router};
use super::{MAX_QPS, MAX_SEND_WQE_SIZE, Record, umr};
use crate::nic::{Dma, GuestKeys, Holder, Overrun, Rings};

/// What the driver tells the NIC of a new queue pair.
#[derive(Clone, Debug)]
pub(super) struct Context {
    /// The user index, with CQE version 1.
    pub(super) uidx: Option<u32>,
    /// The number of its shared receive queue, or 0. CQE version 0 gives it in place of the index.
    pub(super) srqn: u32,
    pub(super) uar: u32,
    pub(super) record: Record,
    pub(super) send_ring: Dma,
    pub(super) receive_ring: Dma,
    pub(super) receive_stride: usize,
    /// Whether software may have gone on, and changed the record, before a doorbell arrives.
    pub(super) posted_doorbells: bool,
    /// Only the kernel's queue pairs may post UMR entries.
    pub(super) is_kernels: bool,
    pub(super) broken_inline: bool,
    pub(super) wrapped_receive_counter: bool,
    /// Present in a UD queue pair.
    pub(super) router: Option<Arc<dyn Router>>,
}

/// All counters wrap at 16 bits. Those of the send ring count blocks.
#[derive(Debug)]
pub(crate) struct Qp {
    pub(super) context: Context,
    qpn: u32,
    /// What the send record held at the last doorbell.
    announced: u16,
    /// Where the entries begin that the last doorbell with any news announced.
    batch: u16,
    /// Where the oldest send entry that has not completed begins.
    retired: u16,
    next_receive: u16,
    /// The entry of the last posted doorbell. Its place may be used again before its copy is in.
    rung: Vec<u8>,
}

impl Qp {
    pub(super) fn new(context: Context) -> Self {
        Self {
            context,
            qpn: 0,
            announced: 0,
            batch: 0,
            retired: 0,
            next_receive: 0,
            rung: Vec::new(),
        }
    }

    pub(super) fn receive_entries(&self) -> usize {
        self.context.receive_ring.len() / self.context.receive_stride
    }

    fn blocks(&self) -> usize {
        self.context.send_ring.len() / SEND_WQE_BB
    }

    /// Copies from the send ring, starting at a block and following the wrap.
    fn read(&self, counter: u16, to: &mut [u8]) {
        for (block, to) in (usize::from(counter)..).zip(to.chunks_mut(SEND_WQE_BB)) {
            self.context.send_ring.read(block % self.blocks() * SEND_WQE_BB, to);
        }
    }

    /// Takes a doorbell: the first eight bytes of the last entry, or all of it by BlueFlame.
    pub(super) fn ring(&mut self, control: Control, stored: &[u8]) -> Result<(), &'static str> {
        let require = |condition, flaw| if condition { Ok(()) } else { Err(flaw) };
        let is_posted = self.context.posted_doorbells;
        let recorded = self.context.record.word(SND_DBR) as u16;
        let end = control.counter().wrapping_add(control.blocks());
        // What the record counts beyond a late doorbell is left for the doorbells that follow it.
        let is_late = is_posted && usize::from(recorded.wrapping_sub(end)) <= self.blocks();
        let produced = if is_late { end } else { recorded };
        let outstanding = produced.wrapping_sub(self.retired);
        require(self.blocks() > 0, "the queue pair has no send ring")?;
        require(usize::from(outstanding) <= self.blocks(), "the record overflows the ring")?;
        require(
            outstanding >= self.announced.wrapping_sub(self.retired),
            "the record went backwards",
        )?;
        // The record is credible, so its entries are at least flushed if the rest is wrong.
        if produced != self.announced {
            self.batch = std::mem::replace(&mut self.announced, produced);
        }

        require(end == produced, "it is not for the last entry that the record counts")?;
        let mut len = stored.len();
        if len > 8 {
            require(len == control.ring_bytes(), "the BlueFlame copy is not the entry's blocks")?;
            require(
                control.counter() == self.batch,
                "BlueFlame was used for one of several entries",
            )?;
            len = control.size();
        }
        let mut in_ring = [0; MAX_SEND_WQE_SIZE];
        let mut in_ring = &mut in_ring[..control.size().max(len)];
        self.read(control.counter(), in_ring);
        if is_posted {
            if stored.len() == 8 {
                in_ring.clone_into(&mut self.rung);
            }
            in_ring = &mut self.rung;
        }
        require(in_ring.starts_with(&stored[..len]), "it differs from the entry in the ring")
    }

    /// The completion that the BlueFlame copy of the last entry asks for, if the entry does not.
    pub(super) fn signal_in_copy(&self, uar: u32, copy: &[u8]) -> Option<Completion> {
        if uar != self.context.uar {
            return None;
        }
        let control = |entry| CtrlSeg::read_from_prefix(entry).ok().map(|(it, _)| Control(it));
        let (copied, rung) = (control(copy)?, control(&self.rung)?);
        let work = Work::Send { opcode: rung.opcode(), len: 0, status: Status::Success };
        let is_signal = copied.counter() == rung.counter() && copied.signaled() && !rung.signaled();
        is_signal.then(|| self.completion(rung.counter(), work))
    }

    /// Fetches the entry at `counter`, if it has been announced. `parse` is given its control
    /// segment and the rest, as far as its `ds` says.
    pub(super) fn fetch(
        &self,
        counter: u16,
        wqe: &mut SendWqe,
        parse: impl FnOnce(Control, &[u8], &mut SendWqe) -> Result<(), Flaw>,
    ) -> bool {
        let (qpn, announced) = (self.qpn, self.announced.wrapping_sub(counter));
        if announced == 0 {
            return false;
        }
        let mut control = Control(Default::default());
        self.read(counter, control.0.as_mut_bytes());
        wqe.next = counter.wrapping_add(control.blocks().min(announced)).into();
        wqe.tag = control.opcode().into();
        wqe.signaled = control.signaled();

        let parsed = if control.blocks() <= announced {
            let entry = &mut [0; DS_MASK as usize * SEGMENT][..control.size()];
            self.read(counter, entry);
            let rest = &mut &*entry;
            wqe::take_control(rest, qpn, counter).and_then(|control| parse(control, rest, wqe))
        } else {
            Err((Status::LocalQpOperation, "it runs past what the doorbell record counts"))
        };
        if let Err((status, reason)) = parsed {
            crate::log!(ERROR, "WQE {counter:#x} of QP {qpn:#x} is refused: {reason}");
            wqe.operation = Operation::Invalid(status);
        }
        true
    }

    pub(super) fn completion(&self, counter: u16, work: Work) -> Completion {
        Completion {
            qpn: self.qpn,
            uidx: self.context.uidx.unwrap_or(self.context.srqn),
            counter,
            work,
        }
    }
}

/// A send entry's position is its counter, and its tag its opcode. A receive's tag is its counter.
impl Rings for Qp {
    const QPN_BITS: u32 = MAX_QPS.ilog2();

    type Cq = Cq;

    fn depths(&self) -> QpConfig {
        QpConfig {
            send_depth: self.blocks() as u32,
            recv_depth: Some(self.receive_entries() as u32),
        }
    }

    fn assign(&mut self, qpn: u32) {
        self.qpn = qpn;
    }

    fn share(&mut self, srqn: u32) {
        self.context.srqn = srqn;
    }

    fn doorbell_page(&self) -> u32 {
        self.context.uar
    }

    fn fetch_send(&mut self, start: Start, wqe: &mut SendWqe) -> bool {
        let router = self.context.router.as_deref();
        let fetched = self.fetch(start.position as u16, wqe, |control, rest, wqe| {
            wqe::parse(control, rest, router, wqe)
        });
        if self.context.broken_inline && wqe.operation != Operation::Local {
            wqe.inline.iter_mut().for_each(|byte| *byte = !*byte);
        }
        fetched
    }

    fn execute(&mut self, wqe: &SendWqe, keys: &mut GuestKeys, by: Holder) -> Result<(), Status> {
        wqe::require(self.context.is_kernels, "the queue pair may not change keys")
            .and_then(|()| umr::execute(&wqe.inline, keys, by))
            .map_err(|(status, reason)| {
                crate::log!(ERROR, "a UMR entry of QP {:#x} is refused: {reason}", self.qpn);
                status
            })
    }

    /// Linux posts a flushed UMR entry again for ever.
    fn is_spared(&self) -> bool {
        self.context.is_kernels
    }

    fn complete_send(&mut self, cq: &mut Cq, completion: SendCompletion) -> Result<(), Overrun> {
        let SendCompletion { position, next, tag, signaled, len, status } = completion;
        self.retired = next as u16;
        if !signaled && status == Status::Success {
            return Ok(());
        }
        cq.push(self.completion(position as u16, Work::Send { opcode: tag as u8, len, status }))
    }

    fn has_recv(&self) -> bool {
        self.receive_entries() > 0 && self.context.record.word(RCV_DBR) as u16 != self.next_receive
    }

    fn take_recv(&mut self, wqe: &mut RecvWqe) -> bool {
        if !self.has_recv() {
            return false;
        }
        let Context { ref receive_ring, receive_stride: stride, .. } = self.context;
        let index = usize::from(self.next_receive) % self.receive_entries();
        wqe::scatter_list(&receive_ring.part(index * stride, stride), wqe);
        let wrapped = self.context.wrapped_receive_counter;
        wqe.tag = if wrapped { index as u64 } else { self.next_receive.into() };
        self.next_receive = self.next_receive.wrapping_add(1);
        true
    }

    fn complete_recv(&mut self, cq: &mut Cq, completion: RecvCompletion) -> Result<(), Overrun> {
        cq.push(self.completion(completion.tag as u16, Work::Receive(completion.outcome)))
    }

    fn reset(&mut self) {
        *self = Self { qpn: self.qpn, ..Self::new(self.context.clone()) };
    }
}
