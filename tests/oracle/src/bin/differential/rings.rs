//! Finds a driver's rings and doorbell records, from what it told the kernel.

use std::mem::offset_of;

use anyhow::{Result, ensure};
use bellpull_hw_specs::{bnxt, mlx5};
use bellpull_providers::QueueLimits;

use crate::commands::{Kind, request, response};
use crate::recorder::Command;
use crate::script::Setup;

const TABLE: &str = "retransmission table";

/// Memory that a driver writes for its NIC.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub name: &'static str,
    pub address: u64,
    pub len: usize,
    /// Whether it is a bnxt send ring of variable WQEs.
    pub variable: bool,
    /// Whether it is filled with a marker before each round. A shared queue is not, since its WQEs
    /// outlast a round. It starts as zeroes, and is compared whole.
    pub marked: bool,
}

#[derive(Debug, Default)]
pub struct Places {
    pub rings: Vec<Ring>,
    /// The address and length of each of an mlx5's doorbell records.
    pub records: Vec<(u64, usize)>,
    /// A bnxt's completion ring.
    pub completions: Option<Ring>,
}

pub fn find(is_mlx5: bool, setup: &Setup, commands: &[Command]) -> Result<Places> {
    let of =
        |kind| commands.iter().filter(move |it| Kind::of(it) == Some(kind)).collect::<Vec<_>>();
    let (contexts, cqs, qps) = (of(Kind::GetContext), of(Kind::CreateCq), of(Kind::CreateQp));
    ensure!([contexts.len(), cqs.len(), qps.len()] == [1, 1, 2], "unexpected: {commands:x?}");
    let srq = setup.srq_depth.map(|depth| depth as usize + 1).zip(of(Kind::CreateSrq).pop());
    ensure!(srq.is_some() == setup.srq_depth.is_some(), "no shared queue: {commands:x?}");
    let shared =
        |address, len| Ring { marked: false, ..ring("shared receive queue", address, len) };
    if is_mlx5 {
        let qps: Vec<mlx5::CreateQp> = qps.into_iter().map(request).collect();
        let records = qps.iter().map(|qp| qp.db_addr);
        let records = records.chain([request::<mlx5::CreateCq>(cqs[0]).db_addr]).map(|at| (at, 8));
        let (mut rings, mut records) =
            (Vec::from_iter(qps.iter().flat_map(of_mlx5)), Vec::from_iter(records));
        if let Some((entries, command)) = srq {
            // rdma-core's list goes on with as many spare WQEs, for on-demand paging.
            let srq: mlx5::CreateSrq = request(command);
            rings.push(shared(srq.buf_addr, entries.next_power_of_two() * 2 * mlx5::SEGMENT));
            // Its record is one word, and rdma-core does not clear the next.
            records.push((srq.db_addr, 4));
        }
        return Ok(Places { rings, records, completions: None });
    }
    let granted = response(contexts[0]);
    let rings =
        qps.into_iter().zip(&setup.limits).flat_map(|(qp, it)| of_bnxt(&granted, &request(qp), it));
    // A queue pair that has a shared queue gives no address for a receive ring.
    let is_read =
        |ring: &Ring| ring.address != 0 && (ring.name != TABLE || setup.datagrams.is_none());
    let rings = rings.filter(is_read).chain(srq.map(|(entries, command)| {
        shared(
            request::<bnxt::SrqReq>(command).srqva,
            entries * bnxt::STATIC_WQE_SLOTS * bnxt::SLOT,
        )
    }));
    let len = (2 * setup.cq_depth as usize + 1) * size_of::<bnxt::CqBase>();
    let completions = Some(ring("completion ring", request::<bnxt::CqReq>(cqs[0]).cq_va, len));
    Ok(Places { rings: rings.collect(), records: Vec::new(), completions })
}

/// Where a bnxt will write its next CQE, with the epoch, as a doorbell would say it.
pub fn next_cqe(ring: &[u8]) -> u64 {
    let at = offset_of!(bnxt::CqBase, cqe_type_toggle);
    let entries = ring.chunks(size_of::<bnxt::CqBase>());
    let phases: Vec<_> = entries.map(|entry| entry[at] & bnxt::CQE_PHASE != 0).collect();
    let index = phases.iter().position(|&phase| phase != phases[0]);
    // The first lap sets the phase bits, and has no epoch.
    let odd_lap = phases[0] == index.is_none();
    index.unwrap_or(0) as u64 | if odd_lap { bnxt::DB_EPOCH } else { 0 }
}

fn ring(name: &'static str, address: u64, len: usize) -> Ring {
    Ring { name, address, len, variable: false, marked: true }
}

fn of_mlx5(qp: &mlx5::CreateQp) -> [Ring; 2] {
    let receive = ring("receive ring", qp.buf_addr, (qp.rq_wqe_count << qp.rq_wqe_shift) as usize);
    let len = qp.sq_wqe_count as usize * mlx5::SEND_WQE_BB;
    [ring("send ring", qp.buf_addr + receive.len as u64, len), receive]
}

/// Both drivers ask for exact depths, so nothing is rounded.
fn of_bnxt(granted: &bnxt::UctxResp, qp: &bnxt::QpReq, limits: &QueueLimits) -> [Ring; 3] {
    let variable = granted.mode == bnxt::wqe_mode::VARIABLE;
    let wqes = (limits.send_depth + bnxt::RESERVED_QP_WRS + 1) as usize;
    let (slots, receive_slots) = match variable {
        true => (qp.sq_slots as usize, bnxt::HEADER_SLOTS + limits.receive_segments as usize),
        false => (wqes * bnxt::STATIC_WQE_SLOTS, bnxt::STATIC_WQE_SLOTS),
    };
    let table = match (granted.comp_mask & bnxt::uctx_mask::MSN_TABLE_ENABLED != 0, variable) {
        (false, _) => wqes * size_of::<bnxt::PsnSearchExt>(),
        (true, false) => wqes.next_power_of_two() * size_of::<bnxt::MsnSearch>(),
        (true, true) => slots.next_power_of_two() / 2 * size_of::<bnxt::MsnSearch>(),
    };
    let receives = (limits.receive_depth + 1) as usize * receive_slots * bnxt::SLOT;
    [
        Ring { variable, ..ring("send ring", qp.qpsva, slots * bnxt::SLOT) },
        ring(TABLE, qp.qpsva + (slots * bnxt::SLOT) as u64, table),
        ring("receive ring", qp.qprva, receives),
    ]
}
