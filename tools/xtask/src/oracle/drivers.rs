//! Our NIC drivers: their bytes against rdma-core's, and their barriers.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::Check;
use super::lab::Lab;
use super::process::{self, expect};
use crate::barriers;
use crate::tool::{self, CC};

/// A model, its variant, and how many sends it gets. Above 66,000, the 16-bit counters wrap.
const CONTESTS: [(&str, &str, u32); 6] = [
    ("mlx5", "", 80_000),
    ("mlx5", "no-blueflame", 5_000),
    ("mlx5", "cqe-v0", 5_000),
    ("bnxt-p5", "", 80_000),
    ("bnxt-p5", "msn-table", 5_000),
    ("bnxt-p7", "", 80_000),
];

/// The same, with a shared receive queue.
const SHARED_CONTESTS: [(&str, &str, u32); 4] = [
    ("mlx5", "", 70_000),
    ("mlx5", "cqe-v0", 5_000),
    ("bnxt-p5", "", 10_000),
    ("bnxt-p7", "", 10_000),
];

/// The same, with datagrams, and whether those arrive in a shared queue.
const DATAGRAM_CONTESTS: [(&str, &str, u32, bool); 6] = [
    ("mlx5", "", 1_500, false),
    ("mlx5", "cqe-v0,no-blueflame", 1_000, true),
    ("bnxt-p5", "", 1_500, false),
    ("bnxt-p5", "msn-table", 1_000, true),
    ("bnxt-p7", "", 1_500, false),
    ("bnxt-p7", "", 1_000, true),
];

pub fn checks() -> Vec<Check> {
    let own = CONTESTS.map(|(model, variant, sends)| {
        let name = format!("differential {model} {variant}");
        Check::new(name.trim_end(), move |lab| differential(lab, model, variant, sends, &[]))
    });
    let shared = SHARED_CONTESTS.map(|(model, variant, sends)| {
        let name = format!("differential srq {model} {variant}");
        Check::new(name.trim_end(), move |lab| {
            differential(lab, model, variant, sends, &["--shared"])
        })
    });
    let datagrams = DATAGRAM_CONTESTS.map(|(model, variant, sends, is_shared)| {
        let (kind, flags) = match is_shared {
            true => ("ud srq", &["--datagrams", "--shared"][..]),
            false => ("ud", &["--datagrams"][..]),
        };
        let name = format!("differential {kind} {model} {variant}");
        Check::new(name.trim_end(), move |lab| differential(lab, model, variant, sends, flags))
            .slow_if(is_shared)
    });
    let barriers = Check::new("barriers", |_| barriers::check(&barriers::build(None)?).map(drop));
    own.into_iter().chain(shared).chain(datagrams).chain([barriers]).collect()
}

fn differential(lab: &Lab, model: &str, variant: &str, sends: u32, flags: &[&str]) -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let (player, library) = (lab.conda.with_file_name("player"), lab.conda.join("lib"));
    let mut cc = CC.command()?;
    cc.args(["-O2", "-Wall", "-Wextra", "-Werror", "-isystem"]).arg(lab.conda.join("include"));
    cc.arg(root.join("tests/oracle/src/bin/differential/player.c")).arg("-o").arg(&player);
    tool::output(
        cc.arg("-L")
            .arg(&library)
            .args(["-libverbs", "-Xlinker", "-rpath", "-Xlinker"])
            .arg(&library),
    )?;

    let mut command = Command::new(lab.built.join("differential"));
    command.arg(format!("{model}-model")).arg(player).args(["--variant", variant]).args(flags);
    expect(&process::run(command.arg(format!("--sends={sends}")))?, "alike in ")
}
