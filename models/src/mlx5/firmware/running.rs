//! All that exists between `INIT_HCA` and `TEARDOWN_HCA`, and which part takes which command.

use std::time::Instant;

use bellpull_hw_specs::mlx5::INVALID_LKEY;
use bellpull_hw_specs::mlx5::ifc::{
    create_tis_in, op, query_q_counter_in, query_special_contexts_out, tisc,
};

use super::command::{Command, Outcome};
use super::cq::CompletionQueues;
use super::ethernet::Ethernet;
use super::events::{self, Events};
use super::objects::{Kind, Name, Objects};
use super::port::Port;
use super::qp::QueuePairs;
use super::rmp::SharedQueues;
use super::steering::Steering;
use super::{Card, keys};
use crate::mlx5::combiner::Combiner;
use crate::mlx5::qp::Qp;
use crate::pci::Slot;

/// The objects that are no more than a number, and the commands that make and destroy each. An XRC
/// SRQ is one of them: the driver makes one for itself, and no queue pair can receive from it.
const NUMBERS: &[(Kind, u32, u32)] = &[
    (Kind::Uar, op::ALLOC_UAR, op::DEALLOC_UAR),
    (Kind::Xrcd, op::ALLOC_XRCD, op::DEALLOC_XRCD),
    (Kind::XrcSrq, op::CREATE_XRC_SRQ, op::DESTROY_XRC_SRQ),
    (Kind::CounterSet, op::ALLOC_Q_COUNTER, op::DEALLOC_Q_COUNTER),
    (Kind::TransportDomain, op::ALLOC_TRANSPORT_DOMAIN, op::DEALLOC_TRANSPORT_DOMAIN),
];

#[derive(Debug)]
pub(super) struct Running {
    pub(super) card: Card,
    pub(super) port: Port,
    pub(super) qps: QueuePairs,
    pub(super) ethernet: Ethernet,
    pub(super) steering: Steering,
    pub(super) combiner: Combiner,
    cqs: CompletionQueues,
    rmps: SharedQueues,
}

impl Running {
    pub(super) fn new(slot: &Slot<Qp>, powered_on: Instant) -> Self {
        let (objects, events) = (Objects::new(&slot.options), Events::new(&slot.interrupts));
        Self {
            card: Card { slot: slot.clone(), objects, events, powered_on },
            port: Port::new(slot),
            qps: QueuePairs::default(),
            ethernet: Ethernet::default(),
            steering: Steering::default(),
            combiner: Combiner::default(),
            cqs: CompletionQueues::default(),
            rmps: SharedQueues::default(),
        }
    }

    pub(super) fn execute(&mut self, command: Command<'_>, output: &mut [u8]) -> Outcome {
        let Self { card, port, qps, ethernet, steering, cqs, rmps, .. } = self;
        let Command { opcode, number, input, .. } = command;
        match opcode {
            op::CREATE_EQ => events::create(card, command, output),
            op::DESTROY_EQ => events::destroy(card, number),
            op::ALLOC_PD => card.objects.create(Kind::Pd, &[], 0, output).map(drop),
            op::DEALLOC_PD => keys::destroy_domain(card, number),
            op::CREATE_MKEY => keys::create(card, command, output),
            op::DESTROY_MKEY => keys::destroy(card, number),
            op::QUERY_SPECIAL_CONTEXTS => {
                query_special_contexts_out::TERMINATE_SCATTER_LIST_MKEY.set(output, INVALID_LKEY);
                Ok(())
            }
            op::CREATE_CQ => cqs.create(card, command, output),
            op::MODIFY_CQ => cqs.modify(card, command),
            op::DESTROY_CQ => cqs.destroy(card, number),
            op::CREATE_RMP => rmps.create(card, command, output),
            op::MODIFY_RMP => rmps.modify(command),
            op::QUERY_RMP => rmps.query(number, output),
            op::DESTROY_RMP => rmps.destroy(card, number),
            op::CREATE_QP => qps.create(card, &port.paths, rmps, command, output),
            op::RST2INIT_QP..=op::RTS2RTS_QP | op::INIT2INIT_QP | op::TO_ERR_QP | op::TO_RST_QP => {
                qps.modify(card, &port.paths, command)
            }
            op::QUERY_QP => qps.query(card, number, output),
            op::DESTROY_QP => qps.destroy(card, number),
            op::CREATE_SQ..=op::QUERY_RQ => ethernet.execute(card, command, output),
            op::CREATE_TIS => {
                let context = create_tis_in::CTX.of(command.body(create_tis_in::SIZE)?);
                let domain = Name(Kind::TransportDomain, tisc::TRANSPORT_DOMAIN.get(context));
                card.objects.create(Kind::Tis, &[domain], 0, output).map(drop)
            }
            op::DESTROY_TIS => card.objects.destroy(Kind::Tis, number),
            op::CREATE_TIR..=op::DESTROY_TIR | op::CREATE_RQT..=op::MODIFY_FLOW_TABLE => {
                steering.execute(&mut card.objects, command, output)
            }
            op::ACCESS_REG => port.access_register(command, output),
            op::QUERY_VPORT_STATE..=op::QUERY_HCA_VPORT_PKEY => port.execute(command, output),
            // Nothing is counted.
            op::QUERY_VPORT_COUNTER => Ok(()),
            op::QUERY_Q_COUNTER => {
                let set = query_q_counter_in::COUNTER_SET_ID.get(input);
                card.objects.find(Kind::CounterSet, set).map(drop)
            }
            _ => match NUMBERS.iter().find(|it| it.1 == opcode || it.2 == opcode) {
                Some(&(kind, create, _)) if opcode == create => {
                    card.objects.create(kind, &[], 0, output).map(drop)
                }
                Some(&(kind, ..)) => card.objects.destroy(kind, number),
                None => Err(command.unknown()),
            },
        }
    }
}
