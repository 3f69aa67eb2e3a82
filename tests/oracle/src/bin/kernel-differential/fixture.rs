//! What each side has before a command is tried: a context, and an object of each kind.

use anyhow::{Context, Result};
use bellpull_hw_specs::uverbs::qp_type;

use crate::commands::*;
use crate::fields::Name::*;
use crate::message::Message;
use crate::side::Side;
use crate::vendor::{self, Vendor};

/// `context` is the command that opens the context.
pub fn build(side: &mut Side, vendor: Vendor, context: &Message) -> Result<()> {
    let limits = query_device("query_device")
        .set("max_cqe", MaxCqe)
        .set("max_qp_wr", MaxQpWr)
        .set("max_sge", MaxSge)
        .set("max_qp_rd_atom", MaxReads)
        .set("max_srq_wr", MaxSrqWr)
        .set("max_srq_sge", MaxSrqSge);
    let mut steps = vec![
        context.clone().defining(NewFile, Events).set("num_comp_vectors", Vectors),
        limits,
        query_port().set("gid_tbl_len", Gids),
        create_comp_channel().defining(NewFile, Channel),
        alloc_pd(vendor).defining(New, Pd).defining(Offset, Doorbells),
    ];
    if vendor.is_mlx5() {
        steps.push(vendor::alloc_uar().defining(Number, Uar).defining(Offset, Doorbells));
    }
    steps.extend([
        reg_mr().defining(New, Mr),
        // It has room for the entries with which a bnxt reports queue pairs in error.
        create_cq(vendor, "create_cq").set("cqe", 1023).defining(New, Cq).defining(Number, Cqn),
        create_srq(vendor).defining(New, Srq).defining(Number, Srqn),
        create_qp(vendor, "create_qp", qp_type::RC, true).defining(New, Qp),
        create_ah(vendor).defining(New, Ah),
    ]);
    // Freed handles are used again. So two are freed after the one that is to stay stale.
    steps.extend([Subject, New, Stale].map(|name| alloc_pd(vendor).defining(New, name)));
    steps.extend([Stale, New, Subject].map(|name| destroy(Pd, name)));
    for (index, step) in steps.iter().enumerate() {
        side.send(step).with_context(|| format!("step {index} of the fixture"))?;
    }
    Ok(())
}

/// Finds the port's IPv4 address in sysfs, and defines its names.
pub fn find_address(side: &mut Side) -> Result<std::net::Ipv4Addr> {
    let mut found = None;
    for index in 0.. {
        let read = |table| side.kernel.attribute(&format!("ports/1/{table}/{index}"));
        let Ok(gid) = read("gids") else { break };
        let gid: std::net::Ipv6Addr = gid.trim().parse()?;
        if let Some(address) = gid.to_ipv4_mapped() {
            let name = if read("gid_attrs/types")?.trim() == "RoCE v2" { Gid } else { GidV1 };
            side.names.extend([(name, index), (Address, u128::from_le_bytes(gid.octets()))]);
            found = Some(address);
        }
    }
    found.context("the port has no IPv4 address")
}
