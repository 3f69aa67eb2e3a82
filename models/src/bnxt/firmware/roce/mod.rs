//! RCFW: the commands by which `bnxt_re` makes RoCE's objects in the silicon.
//!
//! The kernel numbers protection domains and doorbell pages itself, so they are no objects here.

mod addresses;
mod cqs;
mod keys;
mod qps;
mod srqs;
mod transition;

use bellpull_hw_specs::bnxt::rcfw::{
    CmdqBase, Named, QP_EVENT, QueryFuncResp, Response, dev_cap, dev_cap_2, opcode, status,
};
use bellpull_hw_specs::bnxt::{SLOT, db_type};
use zerocopy::{Immutable, IntoBytes};

use self::addresses::Addresses;
use self::cqs::Cqs;
use self::keys::Keys;
use self::qps::Qps;
use self::srqs::SharedQueues;
use super::cmdq::Command;
use super::ethernet::Rings;
use super::nq::Nq;
use super::objects::Budget;
use super::{Card, DOORBELL_BAR_SIZE, FIRST_DOORBELL, PAGE, Result, parse};
use crate::bnxt::doorbell::{Doorbell, Toggle};
use crate::bnxt::{FIRMWARE_VERSION, MAX_MR_SIZE, MAX_READS, STATIC_SGES};
use crate::nic::{Cause, Refused};

/// How many of each object the card holds.
#[derive(Clone, Copy, Debug)]
struct Limits {
    qps: u32,
    cqs: u32,
    keys: u32,
    ahs: u32,
    srqs: u32,
    gids: u32,
    /// The kernel's is among them.
    doorbell_pages: u32,
}

impl Card {
    fn limits(&self) -> Limits {
        let options = &self.slot.options;
        let [qps, cqs, keys, ahs] = [1 << 14, 1 << 16, 1 << 18, 1 << 16]
            .map(|most| options.objects.unwrap_or(most).min(most));
        let pages = ((DOORBELL_BAR_SIZE - FIRST_DOORBELL) / PAGE) as u32;
        let doorbell_pages = options.doorbell_pages.map_or(pages, |count| count.min(pages - 1) + 1);
        Limits { qps, cqs, keys, ahs, srqs: 1 << 12, gids: 32, doorbell_pages }
    }

    fn check_dpi(&self, dpi: u32) -> Result<()> {
        // A Thor2's driver does not count the page that it shares with Ethernet.
        let pages = self.limits().doorbell_pages + u32::from(self.generation.is_p7);
        Cause::BadParameter.unless(dpi < pages, format_args!("there is no doorbell page {dpi}"))
    }

    fn toggle(&self) -> Toggle {
        if self.generation.is_p7 { Toggle::InEvents } else { Toggle::Absent }
    }
}

/// All that exists while the firmware is initialised.
#[derive(Debug)]
struct Resources {
    budget: Budget,
    addresses: Addresses,
    keys: Keys,
    cqs: Cqs,
    srqs: SharedQueues,
    qps: Qps,
}

#[derive(Debug)]
pub(super) struct Roce {
    card: Card,
    resources: Option<Resources>,
}

fn done((): ()) -> Response {
    Response::default()
}

fn created(id: u32) -> Response {
    Response { xid: id.into(), ..Response::default() }
}

impl Roce {
    pub(super) fn new(card: &Card) -> Self {
        Self { card: card.clone(), resources: None }
    }

    /// Carries out a command, and answers it.
    pub(super) fn serve(&mut self, command: &Command, rings: &Rings) {
        let CmdqBase { opcode, cookie, .. } = command.base;
        let Ok(creq) = rings.nq(command.creq.into()) else {
            return crate::log!(ERROR, "RoCE command {opcode:#x} is dropped: its CREQ is no NQ");
        };
        let response =
            self.obey(command, &creq, rings).unwrap_or_else(|Refused { cause, reason }| {
                crate::log!(WARN, "RoCE command {opcode:#x} is refused: {reason}");
                let status = match cause {
                    Cause::BadParameter | Cause::NoSuchObject | Cause::Unreachable => {
                        status::INVALID_PARAMETER
                    }
                    Cause::Exhausted => status::RESOURCES,
                    Cause::Unsupported => status::NOT_IMPLEMENTED,
                    Cause::WrongState | Cause::Busy | Cause::QueueFull => status::FAIL,
                };
                Response { status, ..Response::default() }
            });
        creq.post(&Response { kind: QP_EVENT, cookie, event: opcode, ..response });
    }

    fn obey(&mut self, command: &Command, creq: &Nq, rings: &Rings) -> Result<Response> {
        use opcode::*;
        let (card, base) = (&self.card, command.base);
        Cause::Exhausted.unless(card.slot.spares_command(), "a fault was injected")?;
        let impossible =
            || Cause::BadParameter.because("its size is 0, or more than was announced");
        let bytes = command.bytes.as_deref().ok_or_else(impossible)?;
        let id = parse::<Named>(bytes).id.get();

        let Resources { budget, addresses, keys, cqs, srqs, qps } =
            match (base.opcode, &mut self.resources) {
                (QUERY_VERSION, _) => return Ok(created(u32::from_le_bytes(FIRMWARE_VERSION))),
                (QUERY_FUNC, _) => return side_buffer(card, base, describe(card)),
                (INITIALIZE_FW, absent @ None) => {
                    *absent = Some(Resources::new(card));
                    return Ok(done(()));
                }
                (INITIALIZE_FW, _) => return Err(Cause::WrongState.because("it comes twice")),
                (_, None) => return Err(Cause::WrongState.because("INITIALIZE_FW must come first")),
                (DEINITIALIZE_FW, present) => {
                    card.clear_chip();
                    *present = None;
                    return Ok(done(()));
                }
                (_, Some(resources)) => resources,
            };
        match base.opcode {
            ADD_GID => addresses.add_gid(parse(bytes)).map(created),
            MODIFY_GID => addresses.modify_gid(parse(bytes)).map(done),
            DELETE_GID => addresses.delete_gid(id).map(done),
            CREATE_AH => addresses.create_ah(parse(bytes)).map(created),
            DESTROY_AH => addresses.destroy_ah(id).map(done),

            ALLOCATE_MRW => keys.allocate(parse(bytes), budget).map(created),
            REGISTER_MR => keys.register(parse(bytes), budget).map(created),
            DEALLOCATE_KEY => keys.deallocate(parse(bytes)).map(done),

            CREATE_CQ => cqs.create(parse(bytes), budget, rings).map(created),
            RESIZE_CQ => cqs.resize(parse(bytes), budget).map(done),
            DESTROY_CQ => cqs
                .destroy(id)
                .map(|events| Response { total_cnq_events: events.into(), ..created(id) }),

            CREATE_SRQ => srqs.create(parse(bytes), budget, rings).map(created),
            QUERY_SRQ => side_buffer(card, base, srqs.query(id)?),
            DESTROY_SRQ => srqs.destroy(id).map(done),

            CREATE_QP => {
                let with = qps::Surroundings { budget, addresses, cqs, srqs, creq };
                qps.create(parse(bytes), with).map(created)
            }
            MODIFY_QP => qps.modify(parse(bytes), addresses).map(done),
            QUERY_QP => side_buffer(card, base, qps.query(id)?),
            DESTROY_QP => qps.destroy(id).map(done),

            // The driver needs these to succeed. There is no congestion, and nothing is counted.
            MODIFY_ROCE_CC | QUERY_ROCE_CC | QUERY_ROCE_STATS => Ok(done(())),
            _ => Err(Cause::Unsupported.because("it is not modelled")),
        }
    }

    pub(super) fn ring(&self, doorbell: Doorbell) {
        use db_type::{CQ, CQ_ARMALL, CQ_ARMSE, CQ_CUT_ACK, RQ, SQ, SRQ, SRQ_ARM};
        let holds_its_queue = |Resources { qps, cqs, srqs, .. }: &&Resources| match doorbell.kind()
        {
            SQ | RQ => qps.contains(doorbell.xid()),
            SRQ | SRQ_ARM => srqs.contains(doorbell.xid()),
            CQ | CQ_ARMSE | CQ_ARMALL | CQ_CUT_ACK => cqs.contains(doorbell.xid()),
            _ => true,
        };
        match self.resources.as_ref().filter(holds_its_queue) {
            Some(Resources { srqs, .. }) => {
                doorbell.deliver(&self.card.slot.nic, &srqs.doorbells, self.card.generation.is_p7);
            }
            // When the device is removed, the kernel destroys queues under running processes.
            None => crate::log!(DEBUG, "doorbell {:#x} names no queue", doorbell.word),
        }
    }
}

impl Resources {
    fn new(card: &Card) -> Self {
        Self {
            budget: Budget::new(&card.slot.memory),
            addresses: Addresses::new(card.limits()),
            keys: Keys::new(card),
            cqs: Cqs::new(card),
            srqs: SharedQueues::new(card),
            qps: Qps::new(card),
        }
    }
}

/// Answers a query in its side buffer. An older driver's is shorter, and gets what fits.
fn side_buffer(
    card: &Card,
    base: CmdqBase,
    answer: impl IntoBytes + Immutable,
) -> Result<Response> {
    Cause::BadParameter.unless(base.resp_size > 0, "it has no side buffer")?;
    let len = size_of_val(&answer).min(usize::from(base.resp_size) * SLOT);
    card.slot.memory.write(base.resp_addr.get(), &answer.as_bytes()[..len])?;
    Ok(done(()))
}

fn describe(card: &Card) -> QueryFuncResp {
    let (limits, generation) = (card.limits(), card.generation);
    let retransmission = match card.has_msn_table() {
        true => dev_cap_2::REQ_RETRANSMISSION_SUPPORT_HOST_MSN_TABLE,
        false => 0,
    };
    QueryFuncResp {
        max_qp: limits.qps.into(),
        max_cq: limits.cqs.into(),
        max_mr: limits.keys.into(),
        max_ah: limits.ahs.into(),
        max_srq: (limits.srqs as u16).into(),
        max_gid: limits.gids.into(),
        max_dpi: limits.doorbell_pages.into(),
        max_pd: (1 << 16).into(),
        max_pkeys: 1.into(),
        max_mr_size: MAX_MR_SIZE.into(),
        max_qp_wr: (generation.max_wqes as u16 + 1).into(),
        max_srq_wr: (generation.max_wqes + 1).into(),
        max_cqe: generation.max_cqes.into(),
        max_sge: STATIC_SGES as u8,
        max_srq_sge: STATIC_SGES as u8,
        max_sge_var_wqe: generation.max_sges as u8,
        max_inline_data: (STATIC_SGES * SLOT as u32).into(),
        max_qp_rd_atom: MAX_READS,
        max_qp_init_rd_atom: MAX_READS,
        l2_db_space_size: (FIRST_DOORBELL / PAGE - 1) as u8,
        // So that each way of registering is met on one of the two chips.
        dev_cap_flags: if generation.is_p7 { dev_cap::MR_REGISTER_ALLOC } else { 0 }.into(),
        dev_cap_ext_flags_2: (retransmission | dev_cap_2::MEMORY_REGION_RO_SUPPORTED).into(),
        ..QueryFuncResp::default()
    }
}
