//! A queue pair: which completions it writes, and which it leaves to software.

use bellpull_hw_specs::bnxt::{NO_CONS_IDX, RESERVED_LKEY};
use bellpull_roce::{
    Mtu, Operation, Psn, QpConfig, RecvCompletion, RecvWqe, SendCompletion, SendWqe, Start, Status,
};

use super::ah::Ahs;
use super::cq::{Completion, Cq};
use super::doorbell::Doorbell;
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use super::{KERNEL_DPI, MAX_QPS, Refusal, fast_keys, wqe};
use crate::nic::{AsyncEvent, GuestKeys, Holder, Overrun, Queue, Refused, Rings};

/// The sizes that a query reports. The NIC only remembers them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Capacities {
    pub(super) max_send_wr: u32,
    pub(super) max_recv_wr: u32,
    pub(super) max_send_sge: u32,
    pub(super) max_recv_sge: u32,
    pub(super) max_inline_data: u32,
}

/// What the driver tells the NIC of a new queue pair.
#[derive(Clone, Debug, Default)]
pub(super) struct Context {
    /// The library's name for it, which completions carry.
    pub(super) handle: u64,
    pub(super) dpi: u32,
    pub(super) cap: Capacities,
    pub(super) pdn: u32,
    /// Present in a UD queue pair.
    pub(super) ahs: Option<Ahs>,
    /// Whether each send entry counts as signaled.
    pub(super) signals_all: bool,
    /// Whether its entries may change keys.
    pub(super) fast_keys: bool,
    /// Whether it may use the reserved lkey. Linux asks that for all, and only its own get it.
    pub(super) reserved_lkey: bool,
}

/// Send entries that have succeeded, and that no completion has covered yet.
#[derive(Clone, Copy, Debug, Default)]
struct Unreported {
    /// The `sq_cons_idx` after the last of them.
    any: Option<u16>,
    /// The same for the last that asked for a completion.
    signaled: Option<u16>,
}

#[derive(Debug)]
pub(crate) struct Qp {
    pub(super) context: Context,
    qpn: u32,
    send: SendQueue,
    receive: ReceiveQueue,
    /// Whether its receives come from a shared queue, so that `receive` stays empty.
    shared: bool,
    unreported: Unreported,
    /// Whether it has failed. From then on the NIC looks at neither rings nor doorbells.
    stopped: bool,
}

impl Qp {
    pub(super) fn new(context: Context, send: SendQueue, receive: ReceiveQueue) -> Self {
        Self {
            context,
            qpn: 0,
            send,
            receive,
            shared: false,
            unreported: Unreported::default(),
            stopped: false,
        }
    }

    /// From now on, refuses an entry at once if its row of the retransmission table is wrong.
    pub(super) fn check_rows(&mut self, mtu: Mtu) {
        self.send.checks_rows = Some(mtu);
    }

    pub(super) fn ring_send(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        if self.stopped { Ok(()) } else { self.send.ring(doorbell) }
    }

    pub(super) fn ring_receive(&mut self, doorbell: Doorbell) -> Result<(), Refusal> {
        if self.stopped { Ok(()) } else { self.receive.ring(doorbell) }
    }

    /// Notes how an entry ended, and returns whether the NIC has anything to say of it.
    fn reports(&mut self, status: Status) -> bool {
        self.stopped |= status != Status::Success;
        status != Status::Flushed
    }
}

impl Rings for Qp {
    const QPN_BITS: u32 = MAX_QPS.ilog2();
    const CQN_BITS: u32 = 20;
    const COHERENT_ATOMICS: bool = true;
    const REPORTS_FIRST_PACKET: bool = false;
    /// `bnxt_re_handle_qp_async_event` raises it only where the firmware gives no reason.
    const REPORTS_LAST_WQE_AFTER_FAULT: bool = false;

    type Cq = Cq;

    fn depths(&self) -> QpConfig {
        QpConfig { send_depth: self.send.depth(), recv_depth: Some(self.receive.depth()) }
    }

    fn assign(&mut self, qpn: u32) {
        self.qpn = qpn;
    }

    fn share(&mut self, _srqn: u32) {
        self.shared = true;
    }

    fn doorbell_page(&self) -> u32 {
        self.context.dpi
    }

    fn fetch_send(&mut self, start: Start, wqe: &mut SendWqe) -> bool {
        let Context { pdn, ahs, .. } = &self.context;
        let parse = |entry: &[u8], wqe: &mut SendWqe| match ahs {
            Some(ahs) => wqe::parse_datagram(entry, |id| ahs.route(*pdn, id), wqe),
            None => wqe::parse_send(entry, wqe),
        };
        let fetched = if self.stopped { None } else { self.send.fetch(start, wqe, parse) };
        wqe.signaled |= self.context.signals_all;
        if let Some(Err((status, reason))) = fetched {
            let index = start.position % self.send.depth();
            crate::log!(ERROR, "WQE {index:#x} of QP {:#x} is refused: {reason}", self.qpn);
            wqe.operation = Operation::Invalid(status);
        }
        fetched.is_some()
    }

    fn execute(&mut self, wqe: &SendWqe, keys: &mut GuestKeys, by: Holder) -> Result<(), Status> {
        let changed = fast_keys::change(&self.context, &wqe.inline, keys, by);
        changed.map_err(|Refused { reason, .. }| {
            crate::log!(ERROR, "a WQE of QP {:#x} cannot change its key: {reason}", self.qpn);
            Status::LocalQpOperation
        })
    }

    fn reserved_lkey(&self) -> Option<u32> {
        (self.context.reserved_lkey && self.context.dpi == KERNEL_DPI).then_some(RESERVED_LKEY)
    }

    fn is_spared(&self) -> bool {
        self.context.dpi == KERNEL_DPI
    }

    fn locate(&self, psn: Psn, recorded: Start) -> Option<Start> {
        self.send.locate(psn, recorded)
    }

    /// Successes wait for the end of the step. A failure is written at once, and stands for them.
    fn complete_send(&mut self, cq: &mut Cq, completion: SendCompletion) -> Result<(), Overrun> {
        let SendCompletion { signaled, status, .. } = completion;
        if !self.reports(status) {
            return Ok(());
        }
        let index = self.send.retire(completion);
        if status != Status::Success {
            self.unreported = Unreported::default();
            return cq.push(self.context.handle, Completion::Send { index, status });
        }
        self.unreported.any = Some(index);
        self.unreported.signaled = signaled.then_some(index).or(self.unreported.signaled);
        Ok(())
    }

    fn publish(&mut self, cq: &mut Cq) -> Result<(), Overrun> {
        let Some(index) = self.unreported.signaled.take() else { return Ok(()) };
        self.unreported.any.take_if(|last| *last == index);
        cq.push(self.context.handle, Completion::Send { index, status: Status::Success })
    }

    /// As `bnxt_re_handle_qp_async_event` sorts the firmware's reasons.
    fn event_for(failure: Status) -> Option<AsyncEvent> {
        match failure {
            Status::Success | Status::Flushed => None,
            Status::LocalProtection => Some(AsyncEvent::QpFatal),
            Status::LocalLength | Status::LocalQpOperation | Status::RemoteInvalidRequest => {
                Some(AsyncEvent::QpInvalidRequest)
            }
            Status::BadResponse
            | Status::RemoteAccess
            | Status::RemoteOperation
            | Status::RetryExceeded
            | Status::RnrRetryExceeded => Some(AsyncEvent::QpAccessError),
        }
    }

    fn has_recv(&self) -> bool {
        !self.stopped && self.receive.is_busy()
    }

    fn take_recv(&mut self, wqe: &mut RecvWqe) -> bool {
        let taken = if self.stopped { None } else { self.receive.take(wqe) };
        if let Some(Err((_, reason))) = taken {
            crate::log!(ERROR, "receive {:#x} of QP {:#x} is refused: {reason}", wqe.tag, self.qpn);
            wqe.malformed = true;
        }
        taken.is_some()
    }

    fn complete_recv(&mut self, cq: &mut Cq, completion: RecvCompletion) -> Result<(), Overrun> {
        let RecvCompletion { tag, outcome } = completion;
        // No driver can flush the shared receive that was in hand, so the NIC is taken to.
        if !self.reports(outcome.err().unwrap_or(Status::Success)) && !self.shared {
            return Ok(());
        }
        let (id, shared, is_datagram) = (tag as u32, self.shared, self.context.ahs.is_some());
        cq.push(self.context.handle, Completion::Receive { id, shared, is_datagram, outcome })
    }

    fn is_busy(&self) -> bool {
        self.send.is_busy() || self.receive.is_busy()
    }

    /// Writes a terminal entry. The send queue's also stands for the unreported successes.
    fn halt(&mut self, cq: &mut Cq, queue: Queue) -> Result<(), Overrun> {
        self.stopped = true;
        let mut send_index = NO_CONS_IDX;
        if queue == Queue::Send {
            if self.unreported.any == Some(NO_CONS_IDX) {
                // The last index of the deepest ring would be taken for none.
                self.unreported.signaled = self.unreported.any;
                self.publish(cq)?;
            }
            send_index = std::mem::take(&mut self.unreported).any.unwrap_or(NO_CONS_IDX);
        }
        let receive_index = self.receive.consumer_index();
        cq.push(self.context.handle, Completion::Terminal { send_index, receive_index })
    }

    fn reset(&mut self) {
        self.send.reset();
        self.receive.reset();
        (self.unreported, self.stopped) = Default::default();
    }
}
