//! Times: the medians of pinned runs, ours and the peer's in turn.

use std::env;
use std::process::Command;

use anyhow::Result;

use super::row::Target::{self, Faster, Share};
use super::row::{Row, Unit};
use super::runner::{Bench, Figures};
use crate::tool::{self, MPIRUN};

fn row(
    case: impl Into<String>,
    ours: f64,
    peer: f64,
    against: &'static str,
    target: Target,
) -> Row {
    Row { case: case.into(), unit: Unit::Nanoseconds, ours, peer, against, target }
}

/// A row for each case, and one for its 99.9th percentile if both sides have that.
fn compare(
    group: &str,
    (ours, peer): (&Figures, &Figures),
    against: &'static str,
    cases: &[(&str, &str, Target)],
) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for &(case, name, target) in cases {
        rows.push(row(
            format!("{group}: {name}"),
            ours.get(case)?,
            peer.get(case)?,
            against,
            target,
        ));
        let tail = format!("{case}_tail");
        if let (Ok(ours), Ok(peer)) = (ours.get(&tail), peer.get(&tail)) {
            rows.push(row("  its 99.9th percentile", ours, peer, against, Target::None));
        }
    }
    Ok(rows)
}

pub fn driver(bench: &Bench) -> Result<Vec<Row>> {
    let ([wr, post], ours, mut rows) = (bench.verbs()?, bench.ours(), Vec::new());
    for nic in ["mlx5", "bnxt-p7"] {
        let [ours, wr, post] =
            bench.interleave([&ours, &wr, &post].map(|it| bench.emulate(nic, it, &["time"])))?;
        rows.extend(compare(
            nic,
            (&ours, &wr.best(post)),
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

fn ucx(bench: &Bench, transports: &str) -> Result<Command> {
    let mut ucx = bench.command(&bench.ucx("ucp")?, &[]);
    ucx.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo");
    Ok(ucx)
}

pub fn host(bench: &Bench) -> Result<Vec<Row>> {
    let ours = bench.command(&bench.ours(), &["rma", "p2p"]);
    let [ours, ucx] = bench.interleave([ours, ucx(bench, "posix,sysv")?])?;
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
        rows.push(row(
            format!("same host: {name}"),
            ours.get(case)?,
            ours.get(base)?,
            against,
            Share(share),
        ));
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

pub fn soft(bench: &Bench) -> Result<Vec<Row>> {
    let [ours, bare] = [&["rma", "rdma"][..], &["bare"]].map(|it| bench.command(&bench.ours(), it));
    let [ours, ucx, bare] = bench.interleave([ours, ucx(bench, "tcp")?, bare])?;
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
        rows.push(row(format!("soft: {name}"), ours, bare, "bare UDP", Target::None));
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

pub fn scale(bench: &Bench) -> Result<Vec<Row>> {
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
    for (peer, against, share) in
        [(few.get("memory")?, "100 peers", 1.2), (256.0 * 1024.0, "the limit", 1.0)]
    {
        let memory =
            row("1,000 peers: memory for each", many.get("memory")?, peer, against, Share(share));
        rows.push(Row { unit: Unit::Bytes, ..memory });
    }
    Ok(rows)
}

/// One boot runs them all in turn, and labels each one's lines.
pub fn rxe(bench: &Bench) -> Result<Vec<Row>> {
    const SCRIPT: &str = r#"set -e; runs=$1; shift
        for _ in $(seq "$runs"); do
            for program; do
                figures=$("$program" live)
                echo "$figures" | while read -r line; do echo "$program $line"; done
            done
        done"#;
    let ([wr, post], runs) = (bench.verbs()?, bench.runs().to_string());
    let programs = [bench.ours(), wr, post];
    let mut guest =
        bench.command(&env::current_exe()?, &["guest", "--", "sh", "-c", SCRIPT, "sh", &runs]);
    let printed = tool::text(guest.args(&programs))?;
    let [ours, wr, post] = programs.map(|program| {
        let label = format!("{} ", program.display());
        let lines: Vec<_> = printed.lines().filter_map(|line| line.strip_prefix(&label)).collect();
        Figures::medians(&lines.join("\n"))
    });
    compare(
        "rxe",
        (&ours, &wr.best(post)),
        "libibverbs",
        &[
            ("write", "write round trip", Share(1.0)),
            ("stream", "stream of 8-byte writes", Share(1.0)),
        ],
    )
}
