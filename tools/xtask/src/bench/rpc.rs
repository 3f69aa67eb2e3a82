//! RPC of 32 bytes each way: against UCX's active messages, bare verbs, and itself.

use anyhow::Result;

use super::row::Target::{self, Faster, Share};
use super::runner::Bench;
use super::timed::Timed;
use super::times::{SHARED_MEMORY, compare, ucx};

pub fn rows(bench: &Bench) -> Result<Vec<Timed>> {
    let (program, peer, mut rows) = (bench.ours_rpc(), bench.ucx_rpc()?, Vec::new());
    let ours = |arguments: &[&str]| bench.command(&program, arguments);
    let calls =
        |target| [("alone", "round trip", target), ("window", "each of 64 in flight", target)];

    for (group, path, rival, against, target) in [
        ("RPC, same host", "p2p", ucx(bench, &peer, SHARED_MEMORY), "UCX", Faster(1.0)),
        ("RPC, soft", "rdma", ours(&["verbs"]), "bare verbs", Share(1.1)),
    ] {
        let [rival, polling, tasks] =
            bench.interleave([rival, ours(&["poll", path]), ours(&["tasks", path])])?;
        rows.extend(compare(group, (&polling, &rival), against, &calls(target))?);
        let case = ("window", "each of 64 Tokio tasks", Faster(0.5));
        rows.extend(compare(group, (&tasks, &polling), "polling", &[case])?);
    }

    for (connections, name) in [("1", "one connection"), ("2", "two connections")] {
        let mut peer = ucx(bench, &peer, "tcp");
        peer.arg(connections);
        let [ours, peer] = bench.interleave([ours(&["bulk", connections]), peer])?;
        let row = |case, name: &str, target| {
            anyhow::Ok(Timed::new(name, (&ours.get(case)?, &peer.get(case)?), "UCX", target))
        };
        rows.extend([
            row("p99", &format!("RPC beside bulk, {name}: 99th percentile"), Share(1.0))?,
            row("median", "  its median", Target::None)?,
            // Or starving the puts would be a way to meet the first target.
            row("put", "  each put of 1 MiB", Share(1.25))?,
        ]);
    }

    let [many, few] = bench.interleave(["1000", "100"].map(|peers| ours(&["crowd", peers])))?;
    rows.extend(compare("RPC, 1,000 peers", (&many, &few), "100 peers", &calls(Share(1.2)))?);
    Ok(rows)
}
