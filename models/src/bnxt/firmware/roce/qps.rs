//! The commands for queue pairs.

use std::sync::Arc;

use bellpull_hw_specs::bnxt::rcfw::{CreateQp, ModifyQp, QueryQpResp, qp_flag, qp_type, state};
use bellpull_hw_specs::bnxt::{RESERVED_QP_WRS, SLOT, STATIC_WQE_SLOTS, VAR_SLOT_ALIGN};
use bellpull_roce::QpState;

use super::addresses::Addresses;
use super::cqs::{Cqs, Hold};
use super::srqs::SharedQueues;
use super::transition::Settings;
use crate::bnxt::firmware::nq::{Nq, QpErrors};
use crate::bnxt::firmware::objects::{Budget, Charge, Objects};
use crate::bnxt::firmware::{Card, Result};
use crate::bnxt::pbl::Pbl;
use crate::bnxt::qp::{Context, Qp};
use crate::bnxt::receive_queue::ReceiveQueue;
use crate::bnxt::send_queue::SendQueue;
use crate::bnxt::sizes::{MAX_SQ_SLOTS, Ring, Terms, entry_size};
use crate::bnxt::table::Table;
use crate::bnxt::{KERNEL_DPI, MAX_READS};
use crate::nic::{Cause, Dma, Parts, footprint};

const GSI_QPN: u32 = 1;
/// The kernel finds a queue pair by its number modulo 65,535, so no two may share that.
const LAST_QPN: u32 = 0xfffe;

/// What a new queue pair refers to.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    pub(super) budget: &'a Budget,
    pub(super) addresses: &'a Addresses,
    pub(super) cqs: &'a Cqs,
    pub(super) srqs: &'a SharedQueues,
    pub(super) creq: &'a Nq,
}

#[derive(Debug)]
struct Record {
    settings: Settings,
    _cqs: [Hold; 2],
    _charges: [Charge; 3],
}

#[derive(Debug)]
pub(super) struct Qps {
    card: Card,
    all: Objects<Record>,
}

impl Qps {
    pub(super) fn new(card: &Card) -> Self {
        // The limit that the card reports leaves out QP1, which the kernel makes first.
        let all = Objects::new("QP", GSI_QPN + 1..=LAST_QPN, card.limits().qps + 1);
        Self { card: card.clone(), all }
    }

    pub(super) fn contains(&self, qpn: u32) -> bool {
        self.all.contains(qpn)
    }

    pub(super) fn create(&mut self, command: CreateQp, with: Surroundings<'_>) -> Result<u32> {
        let (dpi, pdn) = (command.dpi.get(), command.pd_id.get());
        self.card.check_dpi(dpi)?;
        let qpn = match command.kind {
            qp_type::RC | qp_type::UD => self.all.free_id()?,
            qp_type::GSI if dpi == KERNEL_DPI => GSI_QPN,
            kind => {
                return Err(
                    Cause::Unsupported.because(format_args!("type {kind} is not to be had"))
                );
            }
        };
        let (is_connected, has) = (command.kind == qp_type::RC, |flag| has_flag(command, flag));
        let (send_cqn, recv_cqn) = (command.scq_cid.get(), command.rcq_cid.get());
        let _cqs = [with.cqs.hold(send_cqn)?, with.cqs.hold(recv_cqn)?];
        let shared =
            has(qp_flag::SRQ_USED).then(|| with.srqs.hold(command.srq_cid.get())).transpose()?;
        let (sends, send_pages) = self.send_queue(command, with.budget)?;
        let (receives, receive_pages) = self.receive_queue(command, with.budget)?;

        let context = Context {
            handle: command.qp_handle.get(),
            dpi,
            pdn,
            ahs: (!is_connected).then(|| with.addresses.table.clone()),
            signals_all: has(qp_flag::FORCE_COMPLETION),
            fast_keys: has(qp_flag::FR_PMR_ENABLED),
            reserved_lkey: has(qp_flag::RESERVED_LKEY_ENABLE),
            ..Context::default()
        };
        let (rings, events) = (
            Qp::new(context, sends, receives),
            Arc::new(QpErrors { creq: with.creq.clone(), qpn }),
        );
        let own = with.budget.charge(footprint(&rings, MAX_READS) as u64)?;
        self.card
            .slot
            .nic
            .create_qp(qpn, Parts { rings, shared, pdn, send_cqn, recv_cqn, events })?;
        let (settings, _charges) = (Settings::new(is_connected), [own, send_pages, receive_pages]);
        self.all.insert(qpn, Record { settings, _cqs, _charges });
        Ok(qpn)
    }

    /// The driver does not say where the retransmission table is. It lies right behind the ring.
    fn send_queue(&self, command: CreateQp, budget: &Budget) -> Result<(SendQueue, Charge)> {
        let (generation, depth) = (self.card.generation, command.sq_size.get());
        let terms = Terms {
            generation,
            exact_depths: true,
            variable: has_flag(command, qp_flag::VARIABLE_SIZED_WQE_ENABLED),
            msn_table: self.card.has_msn_table(),
            in_kernel: command.dpi == KERNEL_DPI,
        };
        let (fits, stride) = if terms.variable {
            Cause::Unsupported.unless(generation.is_p7, "a Thor has no variable entries")?;
            ((1..=MAX_SQ_SLOTS).contains(&depth) && depth.is_multiple_of(VAR_SLOT_ALIGN), SLOT)
        } else {
            let usable = depth.checked_sub(RESERVED_QP_WRS + 1);
            (usable.is_some_and(|it| it <= generation.max_wqes), STATIC_WQE_SLOTS * SLOT)
        };
        Cause::BadParameter.unless(fits, format_args!("no send ring has a size of {depth}"))?;
        let ring = Ring::exact(depth, stride);
        let table = if command.kind == qp_type::RC { Table::len(terms, ring) } else { 0 };
        let pbl = Pbl::of_queue_pair(command.sq_pbl.get(), command.sq_pg_size_sq_lvl)?;
        let (memory, charge) = budget.ring(pbl, ring.len() + table)?;
        Ok((SendQueue::new(terms, ring, memory), charge))
    }

    fn receive_queue(&self, command: CreateQp, budget: &Budget) -> Result<(ReceiveQueue, Charge)> {
        if has_flag(command, qp_flag::SRQ_USED) {
            // A ring of one entry can hold none.
            let nothing = Dma::contiguous(&self.card.slot.memory, 0, 0);
            return Ok((
                ReceiveQueue::new(Ring::exact(1, entry_size(0)), nothing),
                budget.charge(0)?,
            ));
        }
        let (generation, depth) = (self.card.generation, command.rq_size.get());
        let sges = u32::from(command.rq_fwo_rq_sge.get() & 0xf);
        let fits = (1..=generation.max_wqes + 1).contains(&depth) && sges <= generation.max_sges;
        let reason = format_args!("no receive ring has {depth} entries of {sges} SGEs");
        Cause::BadParameter.unless(fits, reason)?;
        let ring = Ring::exact(depth, entry_size(sges));
        let pbl = Pbl::of_queue_pair(command.rq_pbl.get(), command.rq_pg_size_rq_lvl)?;
        budget
            .ring(pbl, ring.len())
            .map(|(memory, charge)| (ReceiveQueue::new(ring, memory), charge))
    }

    /// Its settings, with the state that it has now, and the PSNs that it has reached.
    fn settings(&self, qpn: u32) -> Result<Settings> {
        let mut settings = self.all.get(qpn)?.settings;
        let status = self.card.slot.nic.qp_status(qpn).expect("the chip has each recorded QP");
        match status.state {
            QpState::Error => settings.state = state::ERR,
            QpState::Sending => settings.advance(status),
            QpState::Idle | QpState::Receiving => {}
        }
        Ok(settings)
    }

    pub(super) fn modify(&mut self, command: ModifyQp, addresses: &Addresses) -> Result<()> {
        let (nic, qpn) = (&self.card.slot.nic, command.qp_cid.get());
        let next = self.settings(qpn)?.after(command)?;
        nic.modify_qp(qpn, &next.attributes(), || next.path(addresses))?;
        if next.is_connected && next.state == state::RTR {
            nic.change_qp(qpn, |qp| qp.check_rows(next.mtu));
        }
        self.all.get_mut(qpn).map(|record| record.settings = next)
    }

    pub(super) fn query(&self, qpn: u32) -> Result<QueryQpResp> {
        self.settings(qpn).map(|settings| QueryQpResp { xid: qpn.into(), ..settings.describe() })
    }

    pub(super) fn destroy(&mut self, qpn: u32) -> Result<()> {
        self.all.remove(qpn).map(|_| self.card.slot.nic.destroy_qp(qpn))
    }
}

fn has_flag(command: CreateQp, flag: u32) -> bool {
    command.qp_flags.get() & flag != 0
}
