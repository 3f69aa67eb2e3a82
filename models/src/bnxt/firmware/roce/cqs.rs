//! The commands for completion queues.

use std::rc::Rc;
use std::sync::Arc;

use bellpull_hw_specs::bnxt::rcfw::{CreateCq, NQ_ID_MASK, ResizeCq};
use bellpull_hw_specs::bnxt::{CqBase, DB_XID_MASK};

use crate::bnxt::cq::{Context, Cq};
use crate::bnxt::firmware::ethernet::Rings;
use crate::bnxt::firmware::nq::Notifier;
use crate::bnxt::firmware::objects::{Budget, Charge, Objects};
use crate::bnxt::firmware::{Card, Result};
use crate::bnxt::pbl::Pbl;
use crate::nic::{Alarm, Cause, Dma};

/// A queue pair's hold on a completion queue, which cannot be destroyed meanwhile.
pub(super) type Hold = Rc<()>;

#[derive(Debug)]
struct Record {
    notifier: Arc<Notifier>,
    holds: Hold,
    _charge: Charge,
}

#[derive(Debug)]
pub(super) struct Cqs {
    card: Card,
    all: Objects<Record>,
}

impl Cqs {
    pub(super) fn new(card: &Card) -> Self {
        Self { card: card.clone(), all: Objects::new("CQ", 1..=DB_XID_MASK, card.limits().cqs) }
    }

    pub(super) fn contains(&self, cqn: u32) -> bool {
        self.all.contains(cqn)
    }

    pub(super) fn hold(&self, cqn: u32) -> Result<Hold> {
        Ok(self.all.get(cqn)?.holds.clone())
    }

    pub(super) fn create(
        &mut self,
        command: CreateCq,
        budget: &Budget,
        rings: &Rings,
    ) -> Result<u32> {
        let (cqn, dpi) = (self.all.free_id()?, command.dpi.get());
        self.card.check_dpi(dpi)?;
        let nq = rings.nq(command.cq_fco_cnq_id.get() & NQ_ID_MASK)?;
        let notifier = Notifier::new(nq, command.cq_handle.get(), self.card.generation.is_p7);
        let pbl = Pbl::of_shared_queue(command.pbl.get(), command.pg_size_lvl.get() as u8)?;
        let (ring, _charge) = self.ring(pbl, command.cq_size.get(), budget)?;

        let context = Context { cqn, ring, dpi, toggle: self.card.toggle() };
        let cq = Cq::new(context, Alarm::new(notifier.clone()), self.card.slot.options.seed);
        self.card.slot.nic.create_cq(cqn, cq);
        self.all.insert(cqn, Record { notifier, holds: Hold::default(), _charge });
        Ok(cqn)
    }

    pub(super) fn resize(&mut self, command: ResizeCq, budget: &Budget) -> Result<()> {
        let (cqn, shape) = (command.cq_cid.get(), command.new_cq_size_pg_size_lvl.get());
        let pbl = Pbl::of_shared_queue(command.new_pbl.get(), shape as u8)?;
        let (ring, charge) = self.ring(pbl, shape >> 5, budget)?;
        let record = self.all.get_mut(cqn)?;
        self.card.slot.nic.change_cq(cqn, |cq| cq.resize(ring)).map(|()| record._charge = charge)
    }

    fn ring(&self, pbl: Pbl, entries: u32, budget: &Budget) -> Result<(Dma, Charge)> {
        let fits = (2..=self.card.generation.max_cqes + 1).contains(&entries);
        Cause::BadParameter.unless(fits, format_args!("no CQ has {entries} entries"))?;
        budget.ring(pbl, entries as usize * size_of::<CqBase>())
    }

    /// Returns how many events it has raised. The kernel frees it once it has seen them all.
    pub(super) fn destroy(&mut self, cqn: u32) -> Result<u16> {
        let record = self.all.remove_unused(cqn, |it| Rc::strong_count(&it.holds) > 1)?;
        self.card.slot.nic.destroy_cq(cqn);
        Ok(record.notifier.posted() as u16)
    }
}
