//! A shared receive queue: a receive ring with a doorbell of its own, and a limit.

use std::sync::{Arc, Mutex, Weak};

use bellpull_hw_specs::bnxt::{DB_INDEX_MASK, DB_TOGGLE_MASK};
use bellpull_roce::RecvWqe;

use super::doorbell::{Doorbell, Toggle};
use super::receive_queue::ReceiveQueue;
use super::{KERNEL_DPI, Refusal};
use crate::lock;
use crate::nic::{AsyncEvent, Cause, EventSink, Refused, SharedQueue, SrqAttributes, WRONG_PAGE};

/// Linux takes this from 16 bits of the firmware's.
pub(super) const MAX_SRQS: u32 = 0xffff;

/// Queues by id: one context's, or in a PCI device all of them.
#[derive(Debug, Default)]
pub(super) struct Srqs(Vec<Weak<Srq>>);

impl Srqs {
    pub(super) fn free_id(&self) -> Option<u32> {
        let free = self.0.iter().position(|srq| srq.strong_count() == 0);
        Some(free.unwrap_or(self.0.len()) as u32).filter(|&id| id < MAX_SRQS)
    }

    pub(super) fn add(&mut self, srq: Srq) -> Arc<Srq> {
        let (index, srq) = (srq.context.srqid as usize, Arc::new(srq));
        self.0.resize_with(self.0.len().max(index + 1), Weak::new);
        self.0[index] = Arc::downgrade(&srq);
        srq
    }

    pub(super) fn get(&self, id: u32) -> Option<Arc<Srq>> {
        self.0.get(id as usize)?.upgrade()
    }

    /// Passes a doorbell to the queue that it names.
    pub(super) fn ring(&self, dpi: u32, id: u32, ring: impl FnOnce(&Srq) -> Result<(), Refusal>) {
        let Some(srq) = self.get(id) else {
            return crate::log!(ERROR, "a doorbell names SRQ {id:#x}, which does not exist");
        };
        // The kernel arms a process's queue through its own page.
        if ![srq.context.dpi, KERNEL_DPI].contains(&dpi) {
            return crate::log!(ERROR, "a doorbell of SRQ {id:#x} is ignored: {WRONG_PAGE}");
        }
        if let Err(reason) = ring(&srq) {
            crate::log!(ERROR, "a doorbell of SRQ {id:#x} is refused: {reason}");
            srq.context.events.raise(AsyncEvent::SrqError);
        }
    }
}

/// What the driver tells the NIC of a new queue.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) srqid: u32,
    pub(super) dpi: u32,
    pub(super) pdn: u32,
    pub(super) max_wr: u32,
    pub(super) max_sge: u32,
    pub(super) toggle: Toggle,
    pub(super) events: Arc<dyn EventSink>,
}

#[derive(Debug)]
pub(super) struct Srq {
    context: Context,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    ring: ReceiveQueue,
    /// An event is due once fewer entries than this are left.
    limit: u32,
    /// How many such events there have been, as far as a toggle counts.
    toggle: u32,
}

impl Srq {
    pub(super) fn new(context: Context, ring: ReceiveQueue) -> Self {
        Self { context, state: Mutex::new(State { ring, limit: 0, toggle: 0 }) }
    }

    pub(super) fn toggle_page(&self) -> Option<u32> {
        self.context.toggle.page()
    }

    pub(super) fn ring(&self, doorbell: Doorbell) -> Result<(), Refusal> {
        lock(&self.state).ring.ring(doorbell)
    }

    /// A P7 ignores one that does not echo the latest event's toggle.
    pub(super) fn ring_to_arm(&self, doorbell: Doorbell) -> Result<(), Refusal> {
        let mut state = lock(&self.state);
        if !self.context.toggle.is_echoed() || doorbell.toggle() == state.toggle {
            state.limit = (doorbell.word & DB_INDEX_MASK) as u32;
        }
        Ok(())
    }
}

/// A receive's tag is the driver's id for it.
impl SharedQueue for Srq {
    fn number(&self) -> u32 {
        self.context.srqid
    }

    fn domain(&self) -> u32 {
        self.context.pdn
    }

    fn take(&self, wqe: &mut RecvWqe) -> bool {
        let (Context { srqid, toggle, events, .. }, mut state) = (&self.context, lock(&self.state));
        let Some(taken) = state.ring.take(wqe) else { return false };
        if let Err((_, reason)) = taken {
            crate::log!(ERROR, "receive {:#x} of SRQ {srqid:#x} is refused: {reason}", wqe.tag);
            wqe.malformed = true;
        }
        if state.ring.waiting() < state.limit {
            (state.limit, state.toggle) = (0, (state.toggle + 1) & DB_TOGGLE_MASK);
            toggle.show(state.toggle);
            events.raise(AsyncEvent::SrqLimitReached);
        }
        true
    }

    /// `bnxt_re_modify_srq` rings the arming doorbell itself, with the latest toggle.
    fn arm(&self, limit: u32) -> Result<(), Refused> {
        let mut state = lock(&self.state);
        Cause::BadParameter
            .unless(limit <= state.ring.depth(), "the limit is above max_wr")
            .map(|()| state.limit = limit)
    }

    fn query(&self) -> SrqAttributes {
        let Context { max_wr, max_sge, .. } = self.context;
        SrqAttributes { max_wr, max_sge, limit: lock(&self.state).limit }
    }
}
