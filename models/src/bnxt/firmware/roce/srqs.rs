//! The commands for shared receive queues. The kernel arms one by doorbell.

use std::sync::Arc;

use bellpull_hw_specs::bnxt::rcfw::{CreateSrq, NQ_ID_MASK, QuerySrqResp};

use crate::bnxt::STATIC_SGES;
use crate::bnxt::firmware::ethernet::Rings;
use crate::bnxt::firmware::nq::Notifier;
use crate::bnxt::firmware::objects::{Budget, Charge, Objects};
use crate::bnxt::firmware::{Card, Result};
use crate::bnxt::pbl::Pbl;
use crate::bnxt::receive_queue::ReceiveQueue;
use crate::bnxt::sizes::{Ring, entry_size};
use crate::bnxt::srq::{Context, Srq, Srqs};
use crate::nic::{Cause, SharedQueue};

#[derive(Debug)]
pub(super) struct SharedQueues {
    card: Card,
    all: Objects<(Arc<Srq>, Charge)>,
    pub(super) doorbells: Srqs,
}

impl SharedQueues {
    pub(super) fn new(card: &Card) -> Self {
        let most = card.limits().srqs;
        Self {
            card: card.clone(),
            all: Objects::new("SRQ", 1..=most, most),
            doorbells: Srqs::default(),
        }
    }

    pub(super) fn contains(&self, srqid: u32) -> bool {
        self.all.contains(srqid)
    }

    /// The queue, which cannot be destroyed while this lasts.
    pub(super) fn hold(&self, srqid: u32) -> Result<Arc<dyn SharedQueue>> {
        Ok(self.all.get(srqid)?.0.clone())
    }

    pub(super) fn create(
        &mut self,
        command: CreateSrq,
        budget: &Budget,
        rings: &Rings,
    ) -> Result<u32> {
        let (srqid, dpi, depth) =
            (self.all.free_id()?, command.dpi.get(), command.srq_size.get().into());
        self.card.check_dpi(dpi)?;
        let fits = (1..=self.card.generation.max_wqes + 1).contains(&depth);
        Cause::BadParameter.unless(fits, format_args!("no SRQ has {depth} entries"))?;
        let nq = rings.nq(u32::from(command.eventq_id.get()) & NQ_ID_MASK)?;
        let size = Ring::exact(depth, entry_size(STATIC_SGES));
        let pbl = Pbl::of_shared_queue(command.pbl.get(), command.pg_size_lvl.get() as u8)?;
        let (ring, charge) = budget.ring(pbl, size.len())?;

        let context = Context {
            srqid,
            dpi,
            pdn: command.pd_id.get(),
            max_wr: depth,
            max_sge: STATIC_SGES,
            toggle: self.card.toggle(),
            events: Notifier::new(nq, command.srq_handle.get(), self.card.generation.is_p7),
        };
        let srq = self.doorbells.add(Srq::new(context, ReceiveQueue::new(size, ring)));
        self.all.insert(srqid, (srq, charge));
        Ok(srqid)
    }

    pub(super) fn query(&self, srqid: u32) -> Result<QuerySrqResp> {
        let srq_limit = (self.hold(srqid)?.query().limit as u16).into();
        Ok(QuerySrqResp { xid: srqid.into(), srq_limit, ..QuerySrqResp::default() })
    }

    pub(super) fn destroy(&mut self, srqid: u32) -> Result<()> {
        self.all.remove_unused(srqid, |(srq, _)| Arc::strong_count(srq) > 1).map(drop)
    }
}
