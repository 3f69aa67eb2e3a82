//! The commands for queue pairs.
//!
//! The firmware keeps each one's context. Every transition brings a whole context, of which only
//! some fields count.

use std::collections::HashMap;
use std::sync::Arc;

use bellpull_hw_specs::mlx5::ifc::{
    Field, ads, create_qp_in, op, optpar, qpc, rq_type, service, status,
};
use bellpull_hw_specs::mlx5::{SEGMENT, SEND_WQE_BB};
use bellpull_roce::{
    DatagramSettings, Mtu, Path, Psn, QpState, Receiving, Rights, RnrTimer, Sending,
};

use super::Card;
use super::command::{Buffer, Command, Failure, Outcome, check, record, require};
use super::objects::{Kind, Name, cost_of};
use super::paths::Paths;
use super::rmp::SharedQueues;
use crate::mlx5::qp::{self, Qp};
use crate::mlx5::{MAX_READS, MAX_RECV_WQE_SIZE};
use crate::nic::{Parts, QpAttributes, State, footprint};

type Context = [u8; qpc::SIZE];

const PATH: Field = qpc::PRIMARY_ADDRESS_PATH;
const PKEY_INDEX: Field = ads::PKEY_INDEX.within(PATH);
const PORT: Field = ads::VHCA_PORT_NUM.within(PATH);
const ACK_TIMEOUT: Field = ads::ACK_TIMEOUT.within(PATH);

/// The fields that a transition sets only if its mask names them.
const OPTIONAL: &[(u32, Field)] = &[
    (optpar::RRE, qpc::RRE),
    (optpar::RAE, qpc::RAE),
    (optpar::RWE, qpc::RWE),
    (optpar::PKEY_INDEX, PKEY_INDEX),
    (optpar::Q_KEY, qpc::Q_KEY),
    (optpar::RNR_TIMEOUT, qpc::MIN_RNR_NAK),
    (optpar::PM_STATE, qpc::PM_STATE),
    (optpar::PRI_PORT, PORT),
];

/// The state that a command needs, the one that it leads to, and the fields that it always sets.
fn transition(opcode: u32) -> (Option<State>, State, &'static [Field]) {
    use State::{Error, Init, Reset, Rtr, Rts};
    use qpc::{
        LOG_MSG_MAX, LOG_RRA_MAX, LOG_SRA_MAX, MIN_RNR_NAK, MTU, NEXT_RCV_PSN, NEXT_SEND_PSN, PD,
        Q_KEY, RAE, REMOTE_QPN, RETRY_COUNT, RNR_RETRY, RRE, RWE,
    };
    match opcode {
        op::RST2INIT_QP => (Some(Reset), Init, &[PD, PKEY_INDEX, PORT, Q_KEY, RRE, RWE, RAE]),
        op::INIT2INIT_QP => (Some(Init), Init, &[]),
        op::INIT2RTR_QP => (
            Some(Init),
            Rtr,
            &[MTU, LOG_MSG_MAX, REMOTE_QPN, NEXT_RCV_PSN, LOG_RRA_MAX, MIN_RNR_NAK],
        ),
        op::RTR2RTS_QP => {
            (Some(Rtr), Rts, &[NEXT_SEND_PSN, LOG_SRA_MAX, ACK_TIMEOUT, RETRY_COUNT, RNR_RETRY])
        }
        op::RTS2RTS_QP => (Some(Rts), Rts, &[]),
        op::TO_ERR_QP => (None, Error, &[]),
        _ => (None, Reset, &[]),
    }
}

#[derive(Debug)]
struct Pair {
    /// As it was created, which is what a reset goes back to.
    created: Context,
    context: Context,
    /// Where its last command left it. The chip may have failed it since.
    state: State,
}

#[derive(Debug, Default)]
pub(super) struct QueuePairs(HashMap<u32, Pair>);

impl QueuePairs {
    pub(super) fn send_cqn(&self, qpn: u32) -> Option<u32> {
        self.0.get(&qpn).map(|pair| qpc::CQN_SND.get(&pair.context))
    }

    pub(super) fn create(
        &mut self,
        card: &mut Card,
        paths: &Arc<Paths>,
        rmps: &SharedQueues,
        command: Command<'_>,
        output: &mut [u8],
    ) -> Outcome {
        let input = command.body(create_qp_in::SIZE)?;
        let context: Context = create_qp_in::QPC.array(input);
        let [kind, pdn, send_cqn, recv_cqn, rmpn] =
            [qpc::ST, qpc::PD, qpc::CQN_SND, qpc::CQN_RCV, qpc::SRQN_RMPN_XRQN]
                .map(|field| field.get(&context));
        let is_known = service::ALL.iter().any(|it| it.0 == kind);
        check(is_known, format_args!("service {kind:#x} is not modelled"))?;
        let (rings, cost) = rings(card, paths, input)?;
        let is_shared = qpc::RQ_TYPE.get(&context) == rq_type::SRQ_RQ;
        let shared = is_shared.then(|| rmps.get(rmpn).cloned()).transpose()?;
        let mut uses = vec![Name(Kind::Cq, send_cqn), Name(Kind::Cq, recv_cqn)];
        uses.extend(is_shared.then_some(Name(Kind::Rmp, rmpn)));
        // The kernel's queue pair for UMR entries names its domain only on the way to INIT.
        uses.extend((kind != service::REG_UMR).then_some(Name(Kind::Pd, pdn)));

        let qpn = match kind {
            service::QP1 => card.objects.create_at(Name(Kind::Qp, 1), &uses, cost, output),
            _ => card.objects.create(Kind::Qp, &uses, cost, output),
        }?;
        let events = card.events.sink(qpn, None);
        card.slot.nic.create_qp(qpn, Parts { rings, shared, pdn, send_cqn, recv_cqn, events })?;
        self.0.insert(qpn, Pair { created: context, context, state: State::Reset });
        Ok(())
    }

    /// The queue pair, with its state brought up to date.
    fn get(&mut self, card: &Card, qpn: u32) -> Outcome<&mut Pair> {
        let pair = self.0.get_mut(&qpn).ok_or_else(|| Name(Kind::Qp, qpn).missing())?;
        if card.slot.nic.qp_status(qpn).is_some_and(|it| it.state == QpState::Error) {
            pair.state = State::Error;
        }
        Ok(pair)
    }

    pub(super) fn modify(
        &mut self,
        card: &mut Card,
        paths: &Paths,
        command: Command<'_>,
    ) -> Outcome {
        let (qpn, (from, to, required)) = (command.number, transition(command.opcode));
        let pair = self.get(card, qpn)?;
        let reason = format_args!("QP {qpn:#x} is in the state {:?}", pair.state);
        require(from.is_none_or(|it| it == pair.state), status::BAD_QP_STATE_ERR, reason)?;

        let mut next = if to == State::Reset { pair.created } else { pair.context };
        let mut attributes = QpAttributes { state: to, ..QpAttributes::default() };
        if from.is_some() {
            merge(command.body(create_qp_in::SIZE)?, to, required, &mut next)?;
            attributes = self::attributes(card, paths, &next, to)?;
        }
        // RST2INIT may name another domain. The chip never refuses that move, so this is never undone.
        if command.opcode == op::RST2INIT_QP {
            card.objects.switch(Name(Kind::Qp, qpn), Name(Kind::Pd, qpc::PD.get(&next)))?;
        }
        card.slot.nic.modify_qp(qpn, &attributes, || path(paths, &next))?;
        card.slot.nic.set_pdn(qpn, qpc::PD.get(&next));
        (pair.context, pair.state) = (next, to);
        Ok(())
    }

    pub(super) fn query(&mut self, card: &Card, qpn: u32, output: &mut [u8]) -> Outcome {
        let &mut Pair { mut context, state, .. } = self.get(card, qpn)?;
        let code: u8 = match state {
            State::Reset => 0,
            State::Init => 1,
            State::Rtr => 2,
            State::Rts => 3,
            State::Error => 6,
        };
        qpc::STATE.set(&mut context, code);
        if let (State::Rts, Some(now)) = (state, card.slot.nic.qp_status(qpn)) {
            qpc::NEXT_SEND_PSN.set(&mut context, now.send_psn.get());
            qpc::NEXT_RCV_PSN.set(&mut context, now.recv_psn.get());
        }
        create_qp_in::QPC.put(output, &context);
        Ok(())
    }

    pub(super) fn destroy(&mut self, card: &mut Card, qpn: u32) -> Outcome {
        card.objects.destroy(Kind::Qp, qpn)?;
        card.slot.nic.destroy_qp(qpn);
        self.0.remove(&qpn);
        Ok(())
    }
}

/// The rings that `CREATE_QP` describes, and their cost. The receive ring comes first.
fn rings(card: &Card, paths: &Arc<Paths>, input: &[u8]) -> Outcome<(Qp, usize)> {
    let (context, options) = (create_qp_in::QPC.of(input), &card.slot.options);
    check(!qpc::WQ_SIGNATURE.is_set(context), "the card has no WQE signatures")?;
    let receive_stride = SEGMENT << qpc::LOG_RQ_STRIDE.get(context);
    check(receive_stride <= MAX_RECV_WQE_SIZE, "the receive entries are too large")?;
    let receive_len = match qpc::RQ_TYPE.get(context) {
        rq_type::NON_ZERO_RQ => receive_stride << qpc::LOG_RQ_SIZE.get(context),
        rq_type::SRQ_RQ | rq_type::ZERO_LEN_RQ => 0,
        _ => return Err(Failure::bad_parameter("the type of receive queue is unknown")),
    };
    let blocks = usize::from(!qpc::NO_SQ.is_set(context)) << qpc::LOG_SQ_SIZE.get(context);
    let buffer = Buffer {
        list: create_qp_in::PAS.of(input),
        log_page_size: qpc::LOG_PAGE_SIZE.get(context),
        page_offset: qpc::PAGE_OFFSET.get(context),
    };
    let both = buffer.ring(&card.slot.memory, receive_len + blocks * SEND_WQE_BB)?;
    // Linux makes a QP0 on any InfiniBand port, and sends nothing on it unless the port has an SMI.
    let sends_datagrams = matches!(qpc::ST.get(context), service::UD | service::QP1);
    let rings = Qp::new(qp::Context {
        uidx: options.user_index.then(|| qpc::USER_INDEX.get(context)),
        srqn: 0,
        uar: card.objects.find(Kind::Uar, qpc::UAR_PAGE.get(context))?,
        record: record(&card.slot.memory, qpc::DBR_ADDR.get64(context))?,
        send_ring: both.part(receive_len, usize::MAX),
        receive_ring: both.part(0, receive_len),
        receive_stride,
        posted_doorbells: true,
        is_kernels: qpc::FRE.is_set(context),
        broken_inline: options.broken_inline,
        wrapped_receive_counter: options.wrapped_receive_counter,
        router: sends_datagrams.then(|| paths.clone() as _),
    });
    let cost = cost_of(&both) + footprint(&rings, MAX_READS);
    Ok((rings, cost))
}

/// Copies what a transition sets from its `input` to a context.
fn merge(input: &[u8], to: State, required: &[Field], context: &mut Context) -> Outcome {
    let (given, mask) = (create_qp_in::QPC.of(input), create_qp_in::OPT_PARAM_MASK.get(input));
    let known = OPTIONAL.iter().fold(0, |all, it| all | it.0);
    check(mask & !known == 0, format_args!("the options {:#x} are not modelled", mask & !known))?;
    if to == State::Rtr {
        // The path comes whole, but for the two fields that it has had since INIT.
        let kept = [PKEY_INDEX, PORT].map(|field| (field, field.get(context)));
        PATH.put(context, &PATH.array::<{ ads::SIZE }>(given));
        kept.into_iter().for_each(|(field, value)| field.set(context, value));
    }
    let optional = OPTIONAL.iter().filter(|it| mask & it.0 != 0).map(|it| &it.1);
    required.iter().chain(optional).for_each(|field| field.set(context, field.get(given)));
    Ok(())
}

/// Checks a context, and says in the chip's terms what it asks for.
fn attributes(
    card: &Card,
    paths: &Paths,
    context: &Context,
    state: State,
) -> Outcome<QpAttributes> {
    let byte = |field: Field| field.get(context) as u8;
    check(PORT.get(context) == 1, "the card has only port 1")?;
    let pkey = paths.pkey(PKEY_INDEX.get(context)).map_err(Failure::bad_parameter)?;
    let [read, write, atomic] = [qpc::RRE, qpc::RWE, qpc::RAE].map(|it| it.is_set(context));
    check(!atomic || card.slot.options.atomics, "the card serves no atomics")?;
    let [answered, asked] = [qpc::LOG_RRA_MAX, qpc::LOG_SRA_MAX].map(|log| 1 << byte(log));
    check(answered.max(asked) <= MAX_READS, "a read depth is above the card's limit")?;
    let datagrams = match (qpc::ST.get(context), state) {
        (service::RC, _) | (_, State::Init) => None,
        _ => Some(DatagramSettings { qkey: qpc::Q_KEY.get(context), pkey, mtu: mtu(context)? }),
    };
    let receiving = Receiving {
        psn: Psn::new(qpc::NEXT_RCV_PSN.get(context)),
        read_depth: answered,
        rnr_timer: RnrTimer::new(byte(qpc::MIN_RNR_NAK)),
        rights: Rights { read, write, atomic },
    };
    let sending = Sending {
        psn: Psn::new(qpc::NEXT_SEND_PSN.get(context)),
        read_depth: asked,
        timeout: byte(ACK_TIMEOUT),
        retries: byte(qpc::RETRY_COUNT),
        rnr_retries: byte(qpc::RNR_RETRY),
    };
    Ok(QpAttributes { state, receiving, sending, datagrams })
}

fn mtu(context: &Context) -> Outcome<Mtu> {
    Mtu::from_code(qpc::MTU.get(context) as u8).ok_or_else(|| Failure::bad_parameter("no such MTU"))
}

fn path(paths: &Paths, context: &Context) -> Outcome<Path> {
    let path = paths.of_connection(PATH.of(context)).map_err(Failure::bad_parameter)?;
    Ok(Path { dest_qp: qpc::REMOTE_QPN.get(context), mtu: mtu(context)?, ..path })
}
