//! Notification queues (NQs), through which everything reaches the guest that interrupts it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use bellpull_hw_specs::bnxt::l2::{NqCn, TOGGLE_SHIFT, nq_type, srq_event};
use bellpull_hw_specs::bnxt::rcfw::{QP_ERROR_NOTIFICATION, QP_EVENT, QpErrorNotification, reason};
use bellpull_hw_specs::bnxt::{DB_TOGGLE_MASK, db_type};
use zerocopy::{Immutable, IntoBytes};

use super::ring::Reports;
use crate::bnxt::Refusal;
use crate::bnxt::doorbell::Doorbell;
use crate::lock;
use crate::nic::{AsyncEvent, Dma, EventSink};
use crate::pci::Interrupts;

/// Clones are the same queue.
#[derive(Clone, Debug)]
pub(super) struct Nq(Arc<Mutex<State>>);

#[derive(Debug)]
struct State {
    entries: Reports,
    interrupts: Interrupts,
    vector: u16,
    /// Whether its last doorbell armed it. Until the next, each entry then interrupts.
    is_armed: bool,
}

impl Nq {
    pub(super) fn new(ring: Dma, interrupts: Interrupts, vector: u16) -> Self {
        let state = State { entries: Reports::new(ring), interrupts, vector, is_armed: false };
        Self(Arc::new(state.into()))
    }

    /// Whether any queue reports to it.
    pub(super) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    /// Returns whether there was room for the entry.
    pub(super) fn post(&self, entry: &(impl IntoBytes + Immutable)) -> bool {
        let mut state = lock(&self.0);
        let fitted = state.entries.push(entry);
        state.interrupt();
        fitted
    }

    pub(super) fn ring(&self, doorbell: Doorbell) -> Result<(), Refusal> {
        let mut state = lock(&self.0);
        state.is_armed = doorbell.kind() == db_type::NQ_ARM;
        let verdict = state.entries.ring(doorbell);
        state.interrupt();
        verdict
    }
}

impl State {
    fn interrupt(&self) {
        if self.is_armed && self.entries.unread() > 0 {
            self.interrupts.raise(self.vector.into());
        }
    }
}

/// Takes the events of a completion queue, or of a shared receive queue.
#[derive(Debug)]
pub(super) struct Notifier {
    nq: Nq,
    /// The driver's name for the queue.
    handle: u64,
    has_toggle: bool,
    raised: AtomicU32,
    posted: AtomicU32,
}

impl Notifier {
    pub(super) fn new(nq: Nq, handle: u64, has_toggle: bool) -> Arc<Self> {
        Arc::new(Self { nq, handle, has_toggle, raised: 0.into(), posted: 0.into() })
    }

    /// How many entries of the NQ have named the queue.
    pub(super) fn posted(&self) -> u32 {
        self.posted.load(Relaxed)
    }

    fn post(&self, kind: u16) {
        let raised = self.raised.fetch_add(1, Relaxed).wrapping_add(1);
        let toggle = if self.has_toggle { raised & DB_TOGGLE_MASK } else { 0 };
        let fitted = self.nq.post(&NqCn {
            kind: (kind | (toggle << TOGGLE_SHIFT) as u16).into(),
            cq_handle_low: (self.handle as u32).into(),
            cq_handle_high: ((self.handle >> 32) as u32).into(),
            ..NqCn::default()
        });
        self.posted.fetch_add(fitted.into(), Relaxed);
    }
}

impl EventSink for Notifier {
    fn notify(&self) {
        self.post(nq_type::CQ_NOTIFICATION);
    }

    /// An NQ has no entry for a queue's errors.
    fn raise(&self, event: AsyncEvent) {
        if event == AsyncEvent::SrqLimitReached {
            self.post(nq_type::SRQ_EVENT | u16::from(srq_event::SRQ_THRESHOLD_EVENT) << 8);
        }
    }
}

/// Takes the events of a queue pair, to the NQ that also has the answers to RoCE's commands.
#[derive(Debug)]
pub(super) struct QpErrors {
    pub(super) creq: Nq,
    pub(super) qpn: u32,
}

impl EventSink for QpErrors {
    fn notify(&self) {}

    /// Of a card's many reasons, it gives one that `bnxt_re` turns back into this event.
    fn raise(&self, event: AsyncEvent) {
        let reason = match event {
            AsyncEvent::QpFatal => reason::RES_MEMORY_ERROR,
            AsyncEvent::QpInvalidRequest => reason::RES_OPCODE_ERROR,
            AsyncEvent::QpAccessError => reason::RES_RX_NO_PERMISSION,
            AsyncEvent::LastWqeReached => reason::NO_ERROR,
            _ => return,
        };
        self.creq.post(&QpErrorNotification {
            kind: QP_EVENT,
            xid: self.qpn.into(),
            event: QP_ERROR_NOTIFICATION,
            res_err_state_reason: reason,
            ..QpErrorNotification::default()
        });
    }
}
