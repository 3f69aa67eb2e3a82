//! A queue pair's rings, and the doorbell that announces their entries.

use std::sync::Arc;

use bellpull_hw_specs::mlx5::{DS_MASK, RCV_DBR, SEGMENT, SEND_WQE_BB, SND_DBR};
use bellpull_roce::{
    Operation, QpConfig, RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start, Status,
};
use zerocopy::IntoBytes;

use super::cq::{Completion, Cq, Work};
use super::wqe::{self, Control, Router};
use super::{MAX_QPS, MAX_SEND_WQE_SIZE, Record};
use crate::nic::{Dma, Overrun, Rings};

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
}

impl Qp {
    pub(super) fn new(context: Context) -> Self {
        Self { context, qpn: 0, announced: 0, batch: 0, retired: 0, next_receive: 0 }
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
    pub(super) fn ring(
        &mut self,
        uar: u32,
        control: Control,
        stored: &[u8],
    ) -> Result<(), &'static str> {
        let require = |condition, flaw| if condition { Ok(()) } else { Err(flaw) };
        let produced = self.context.record.word(SND_DBR) as u16;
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

        require(uar == self.context.uar, "it came through another UAR than the queue pair's")?;
        let end = control.counter().wrapping_add(control.blocks());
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
        self.read(control.counter(), &mut in_ring[..len]);
        require(in_ring[..len] == stored[..len], "it differs from the entry in the ring")
    }

    fn completion(&self, counter: u16, work: Work) -> Completion {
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

    fn fetch_send(&mut self, start: Start, wqe: &mut SendWqe) -> bool {
        let (qpn, counter) = (self.qpn, start.position as u16);
        let announced = self.announced.wrapping_sub(counter);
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
            wqe::parse(entry, qpn, counter, self.context.router.as_deref(), wqe)
        } else {
            Err((Status::LocalQpOperation, "it runs past what the doorbell record counts"))
        };
        if let Err((status, reason)) = parsed {
            crate::log!(ERROR, "WQE {counter:#x} of QP {qpn:#x} is refused: {reason}");
            wqe.operation = Operation::Invalid(status);
        }
        if self.context.broken_inline {
            wqe.inline.iter_mut().for_each(|byte| *byte = !*byte);
        }
        true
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
