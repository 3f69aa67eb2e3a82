//! The timed rows of the drivers and of remote memory access.

use std::env;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::row::Target::{self, Faster, Share};
use super::row::Unit;
use super::runner::{Bench, Figures};
use super::timed::{Runs, Timed};
use crate::tool::{self, MPIRUN};

/// UCX's transports for one host.
pub const SHARED_MEMORY: &str = "posix,sysv";

/// A case as the programs report it, its row's name, and its target.
type Case<'a> = (&'a str, &'a str, Target);

/// A row for each case, and one for its 99.9th percentile if both sides have that.
pub fn compare(
    group: &str,
    (ours, peer): (&Runs, &Runs),
    against: &'static str,
    cases: &[Case<'_>],
) -> Result<Vec<Timed>> {
    compare_with(group, ours, |case| peer.get(case), against, cases)
}

fn compare_with(
    group: &str,
    ours: &Runs,
    peer: impl Fn(&str) -> Result<Vec<f64>>,
    against: &'static str,
    cases: &[Case<'_>],
) -> Result<Vec<Timed>> {
    let mut rows = Vec::new();
    for &(case, name, target) in cases {
        let name = format!("{group}: {name}");
        rows.push(Timed::new(name, (&ours.get(case)?, &peer(case)?), against, target));
        let tail = format!("{case}_tail");
        if let (Ok(ours), Ok(peer)) = (ours.get(&tail), peer(&tail)) {
            rows.push(Timed::new("  its 99.9th percentile", (&ours, &peer), against, Target::None));
        }
    }
    Ok(rows)
}

pub fn driver(bench: &Bench) -> Result<Vec<Timed>> {
    let ([wr, post], ours, mut rows) = (bench.verbs()?, bench.ours(), Vec::new());
    for nic in ["mlx5", "bnxt-p7"] {
        let [wr, ours, post] =
            bench.interleave([&wr, &ours, &post].map(|it| bench.emulate(nic, it, &["time"])))?;
        rows.extend(compare_with(
            nic,
            &ours,
            |case| wr.best(&post, case),
            "rdma-core",
            &[("post_poll", "post and poll", Share(0.5))],
        )?);
    }
    let [two, one] = bench
        .interleave(["2", "1"].map(|count| bench.emulate("mlx5", &ours, &["workers", count])))?;
    rows.extend(compare(
        "mlx5",
        (&two, &one),
        "one worker",
        &[("put", "put, from two workers", Faster(1.8))],
    )?);
    Ok(rows)
}

pub fn ucx(bench: &Bench, program: &Path, transports: &str) -> Command {
    let mut ucx = bench.command(program, &[]);
    ucx.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo");
    ucx
}

pub fn host(bench: &Bench) -> Result<Vec<Timed>> {
    let ours = bench.command(&bench.ours(), &["rma", "p2p"]);
    let [ours, ucx] = bench.interleave([ours, ucx(bench, &bench.ucx("ucp")?, SHARED_MEMORY)])?;
    let mut rows = compare(
        "same host",
        (&ours, &ucx),
        "UCX",
        &[
            ("put", "8-byte put", Faster(3.0)),
            ("put_flush", "put and flush", Faster(3.0)),
            ("add", "fetch-add", Faster(2.0)),
            ("put_long", "1 MiB put", Target::None),
        ],
    )?;
    for (name, case, base, against, share) in [
        ("8-byte get", "get", "put", "our put", 1.5),
        ("1 MiB put", "put_long", "memcpy_out", "memcpy", 1.05),
        ("1 MiB get", "get_long", "memcpy_in", "memcpy", 1.05),
    ] {
        let name = format!("same host: {name}");
        rows.push(Timed::new(name, (&ours.get(case)?, &ours.get(base)?), against, Share(share)));
    }

    let mut mpi =
        bench.command(&MPIRUN.path()?, &["--allow-run-as-root", "--oversubscribe", "-n", "2"]);
    mpi.args([
        "--bind-to",
        "none",
        "--mca",
        "btl",
        "self,vader",
        "--mca",
        "oob_tcp_if_include",
        "lo",
    ])
    .arg(bench.mpi()?);
    let [ours, mpi] = bench.interleave([bench.command(&bench.ours(), &["accumulate"]), mpi])?;
    rows.extend(compare(
        "same host",
        (&ours, &mpi),
        "Open MPI",
        &[
            ("short", "accumulate 1 double", Faster(1.0)),
            ("long", "accumulate 8,192 doubles", Faster(1.0)),
        ],
    )?);
    Ok(rows)
}

pub fn soft(bench: &Bench) -> Result<Vec<Timed>> {
    let [ours, bare] = [&["rma", "rdma"][..], &["bare"]].map(|it| bench.command(&bench.ours(), it));
    let [ucx, ours, bare] =
        bench.interleave([ucx(bench, &bench.ucx("ucp")?, "tcp"), ours, bare])?;
    let mut rows = compare(
        "soft",
        (&ours, &ucx),
        "UCX",
        &[
            ("put", "stream of 8-byte puts", Faster(30.0)),
            ("get", "get round trip", Faster(1.15)),
            ("add", "fetch-add round trip", Faster(1.15)),
            ("put_flush", "put and flush", Faster(4.0)),
            ("put_long", "1 MiB put", Faster(1.0)),
            ("get_long", "1 MiB get", Faster(3.0)),
        ],
    )?;
    for (name, case, floor) in
        [("put and flush", "put_flush", "round_trip"), ("1 MiB put", "put_long", "long")]
    {
        let (ours, bare) = (ours.get(case)?, bare.get(floor)?);
        rows.push(Timed::new(format!("soft: {name}"), (&ours, &bare), "bare UDP", Target::None));
    }
    let [lossy, clean] = bench.interleave(["0.01", "0"].map(|loss| {
        let mut command = bench.command(&bench.ours(), &["bulk"]);
        command.env("BELLPULL_LOSS", loss).env("BELLPULL_SEED", "1");
        command
    }))?;
    rows.extend(compare(
        "soft, 1% loss",
        (&lossy, &clean),
        "no loss",
        &[("put_long", "1 MiB put", Share(2.0)), ("get_long", "1 MiB get", Share(2.0))],
    )?);
    Ok(rows)
}

pub fn scale(bench: &Bench) -> Result<Vec<Timed>> {
    let [many, few] = bench
        .interleave(["1000", "100"].map(|peers| bench.command(&bench.ours(), &["scale", peers])))?;
    let mut rows = compare(
        "1,000 peers",
        (&many, &few),
        "100 peers",
        &[
            ("add", "fetch-add, to each in turn", Share(1.2)),
            ("empty", "empty poll", Share(1.2)),
            ("set_up", "connecting one", Target::None),
        ],
    )?;
    let (memory, limit) = (many.get("memory")?, vec![256.0 * 1024.0; bench.runs().into()]);
    for (peer, against, share) in
        [(few.get("memory")?, "100 peers", 1.2), (limit, "the limit", 1.0)]
    {
        let row =
            Timed::new("1,000 peers: memory for each", (&memory, &peer), against, Share(share));
        rows.push(row.of(Unit::Bytes));
    }
    Ok(rows)
}

/// One boot runs them all in turn, and labels each one's lines with its name and the run's number.
pub fn rxe(bench: &Bench) -> Result<Vec<Timed>> {
    const SCRIPT: &str = r#"set -e; runs=$1; shift
        for run in $(seq "$runs"); do
            for program; do
                figures=$("$program" live)
                echo "$figures" | while read -r line; do echo "$program $run $line"; done
            done
        done"#;
    let ([wr, post], runs) = (bench.verbs()?, bench.runs().to_string());
    let programs = [wr, bench.ours(), post];
    let mut guest =
        bench.command(&env::current_exe()?, &["guest", "--", "sh", "-c", SCRIPT, "sh", &runs]);
    let printed = tool::text(guest.args(&programs))?;
    let [wr, ours, post] = programs.map(|program| {
        let figures = |run| {
            let label = format!("{} {run} ", program.display());
            let lines: Vec<_> = printed.lines().filter_map(|it| it.strip_prefix(&label)).collect();
            Figures::medians(&lines.join("\n"))
        };
        Runs((1..=bench.runs()).map(figures).collect())
    });
    compare_with(
        "rxe",
        &ours,
        |case| wr.best(&post, case),
        "libibverbs",
        &[
            ("write", "write round trip", Share(1.0)),
            ("stream", "stream of 8-byte writes", Share(1.0)),
        ],
    )
}
