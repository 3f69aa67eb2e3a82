//! Compares how much memory is pinned for a ring, which no reply says.
//!
//! A ring of a random shape is put as close to the end of its memory as the model allows. The kernel
//! must accept it there, and must refuse it a page further on.

use anyhow::{Result, ensure};
use bellpull_hw_specs::uverbs::qp_type::{RC, UD};
use fastrand::Rng;

use crate::cases::Case;
use crate::changes::Change;
use crate::commands::{create_cq, create_qp, create_srq, destroy, get_context};
use crate::fields::Name::{self, Cq, End, New, Qp, Srq};
use crate::memory::{PAGE, RING_PAGES};
use crate::message::Message;
use crate::pair::Pair;

pub fn compare(pair: &mut Pair, random: &mut Rng) -> Result<()> {
    let vendor = pair.vendor;
    if vendor.is_mlx5() {
        return (0..8).try_for_each(|_| of_mlx5(pair, random));
    }
    // A library may ask for exact depths, and for variable entries.
    for asked in 0..4 {
        pair.reopen(get_context(vendor).set("udata.comp_mask", asked))?;
        (0..4).try_for_each(|_| of_bnxt(pair, random, asked))?;
    }
    Ok(())
}

fn of_mlx5(pair: &mut Pair, random: &mut Rng) -> Result<()> {
    let cq = create_cq(pair.vendor, "create_cq").set("cqe", random.u32(1..2000));
    let cq = cq.set("udata.cqe_size", 64 << random.u32(0..2));
    let srq = create_srq(pair.vendor).set("max_wr", random.u32(1..1000));
    let srq = srq.set("max_sge", random.u32(1..32));
    let qp = create_qp(pair.vendor, "create_qp", RC, false)
        .set("udata.sq_wqe_count", 1 << random.u32(0..12))
        .set("udata.rq_wqe_count", 1 << random.u32(2..10))
        .set("udata.rq_wqe_shift", random.u32(4..10));
    [(Cq, cq), (Srq, srq), (Qp, qp)].into_iter().try_for_each(|(kind, command)| {
        fit(pair, &format!("pinning {kind:?}"), kind, command, "udata.buf_addr")
    })
}

fn of_bnxt(pair: &mut Pair, random: &mut Rng, asked: u32) -> Result<()> {
    let cq = create_cq(pair.vendor, "create_cq").set("cqe", random.u32(1..4000));
    let srq = create_srq(pair.vendor).set("max_wr", random.u32(1..1000));
    let [rc, ud] = [RC, UD].map(|kind| {
        create_qp(pair.vendor, "create_qp", kind, false)
            .set("max_send_wr", random.u32(1..1000))
            .set("max_recv_wr", random.u32(1..1000))
            .set("max_recv_sge", random.u32(1..=6))
            .set("udata.sq_slots", 256 * random.u32(1..20))
    });
    let rings = [
        (Cq, cq, "udata.cq_va"),
        (Srq, srq, "udata.srqva"),
        (Qp, rc.clone(), "udata.qprva"),
        (Qp, rc, "udata.qpsva"),
        (Qp, ud, "udata.qpsva"),
    ];
    rings.into_iter().try_for_each(|(kind, command, address)| {
        fit(pair, &format!("pinning {kind:?} in mode {asked}"), kind, command, address)
    })
}

fn fit(pair: &mut Pair, name: &str, kind: Name, command: Message, address: &str) -> Result<()> {
    let within = |pages: i64| command.clone().set(address, End.plus(-pages * PAGE));
    let (rooms, model) = (Vec::from_iter(0..=RING_PAGES), &mut pair.sides[1]);
    let least = rooms.partition_point(|&pages| {
        model.send(&within(pages)).and_then(|_| model.send(&destroy(kind, New))).is_err()
    });
    ensure!((1..rooms.len()).contains(&least), "{name}: the model pins nothing, or too much");
    let case = Case::new(name, command.clone()).creates(kind);
    let change = |pages| Change::new(format!("{address} has {pages} pages"), within(pages as i64));
    pair.try_out(&case, vec![change(least), change(least - 1)])
}
