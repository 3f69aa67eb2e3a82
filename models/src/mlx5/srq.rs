//! A shared receive queue: a list of entries that software links, and counts in a record.

use std::sync::{Arc, Mutex};

use bellpull_hw_specs::mlx5::{RCV_DBR, SEGMENT, SrqNextSeg};
use bellpull_roce::RecvWqe;

use super::{Record, wqe};
use crate::lock;
use crate::nic::{AsyncEvent, Cause, Dma, EventSink, Refused, SharedQueue, SrqAttributes};

/// What the driver tells the NIC of a new queue.
#[derive(Debug)]
pub(super) struct Context {
    pub(super) srqn: u32,
    pub(super) pdn: u32,
    pub(super) list: Dma,
    pub(super) stride: usize,
    pub(super) max_sge: u32,
    pub(super) record: Record,
    pub(super) events: Arc<dyn EventSink>,
}

#[derive(Debug)]
pub(super) struct Srq {
    context: Context,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    /// The index of the entry that is next.
    head: u16,
    /// How many entries have been taken, modulo 2¹⁶ as the record counts.
    taken: u16,
    /// An event is due once fewer entries than this are left.
    limit: u32,
}

impl Srq {
    pub(super) fn new(context: Context) -> Self {
        Self { context, state: Mutex::default() }
    }

    fn entries(&self) -> usize {
        self.context.list.len() / self.context.stride
    }
}

/// A receive's tag is its entry's index.
impl SharedQueue for Srq {
    fn number(&self) -> u32 {
        self.context.srqn
    }

    fn domain(&self) -> u32 {
        self.context.pdn
    }

    fn take(&self, wqe: &mut RecvWqe) -> bool {
        let (Context { list, stride, record, events, .. }, mut state) =
            (&self.context, lock(&self.state));
        let posted = (record.word(RCV_DBR) as u16).wrapping_sub(state.taken);
        let Some(left) = posted.checked_sub(1) else { return false };
        let index = usize::from(state.head) % self.entries();
        let entry = list.part(index * stride, *stride);
        wqe::scatter_list(&entry.part(SEGMENT, *stride), wqe);
        wqe.tag = index as u64;
        state.head = entry.get::<SrqNextSeg>(0).next_wqe_index.get();
        state.taken = state.taken.wrapping_add(1);
        if u32::from(left) < state.limit {
            state.limit = 0;
            events.raise(AsyncEvent::SrqLimitReached);
        }
        true
    }

    fn arm(&self, limit: u32) -> Result<(), Refused> {
        Cause::BadParameter
            .unless((limit as usize) < self.entries(), "the limit is above max_wr")
            .map(|()| lock(&self.state).limit = limit)
    }

    fn query(&self) -> SrqAttributes {
        let (max_wr, max_sge) = (self.entries() as u32 - 1, self.context.max_sge);
        SrqAttributes { max_wr, max_sge, limit: lock(&self.state).limit }
    }
}
