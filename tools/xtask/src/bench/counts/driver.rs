//! The drivers' rows, against rdma-core, and a long stream of the engine's puts, against UCT.

use std::path::Path;

use anyhow::Result;

use super::callgrind;
use crate::bench::row::{Row, Target, Unit};
use crate::bench::runner::{Bench, Figures};
use crate::oracle::process;

/// The operations in each counted function.
const COUNTED: f64 = 2048.0;

/// Each case's function, its name, and its target on mlx5 and on bnxt.
const CASES: [(&str, &str, [f64; 2]); 14] = [
    ("inline", "8-byte inline write, with doorbell", [0.33, 0.28]),
    ("variable", "the same, length known at run time", [0.55, 0.45]),
    ("batch", "write in a batch of 16", [0.25, 0.2]),
    ("write", "registered write", [0.45, 0.45]),
    ("read", "read", [0.45, 0.45]),
    ("add", "fetch-add", [0.45, 0.45]),
    ("shared", "receive on a shared queue", [0.5, 0.5]),
    ("datagram", "registered UD send", [0.5, 0.5]),
    ("poll", "poll one completion", [0.7, 0.45]),
    ("received", "poll a shared queue's receive", [0.7, 0.5]),
    ("burst", "poll_receive, shared queue", [0.7, 0.5]),
    ("heard", "poll a UD receive", [0.7, 0.5]),
    ("heard_burst", "poll_receive, UD", [0.7, 0.5]),
    ("empty", "empty poll", [0.75, 0.2]),
];

pub fn rows(bench: &Bench) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    let mut row =
        |nic: &str, case: &str, name: &str, (ours, peer): (&Figures, &Figures), against, share| {
            rows.push(Row {
                case: format!("{nic}: {name}"),
                unit: Unit::Instructions,
                ours: ours.get(case)?,
                peer: peer.get(case)?,
                against,
                target: Target::Share(share),
            });
            anyhow::Ok(())
        };
    let [wr, post] = bench.verbs()?;
    for (column, nic) in ["mlx5", "bnxt-p7"].into_iter().enumerate() {
        let ours = driver(bench, nic, &bench.ours())?;
        let ours = ours.best(polls(bench, nic, &bench.ours(), "bursts")?);
        let mut peer = driver(bench, nic, &wr)?.best(driver(bench, nic, &post)?);
        // libibverbs has one way to poll a receive, which stands against both of ours.
        for (case, same) in [("burst", "received"), ("heard_burst", "heard")] {
            peer.insert(case, peer.get(same)?);
        }
        for (case, name, shares) in CASES {
            row(nic, case, name, (&ours, &peer), "rdma-core", shares[column])?;
        }
    }
    let put = |program: &Path, arguments| {
        process::run(bench.emulate("mlx5", program, arguments).env("BENCH_CHECK", "1"))?;
        count(bench, "mlx5", program, arguments)
    };
    let (ours, peer) = (put(&bench.ours(), &["put"])?, put(&bench.ucx("uct")?, &[])?);
    row("mlx5", "put", "the engine's 8-byte put", (&ours, &peer), "UCX", 0.75)?;
    Ok(rows)
}

fn driver(bench: &Bench, nic: &str, program: &Path) -> Result<Figures> {
    process::run(&mut bench.emulate(nic, program, &["check"]))?;
    let polls = |mode| polls(bench, nic, program, mode);
    Ok(count(bench, nic, program, &["posts"])?.best(polls("polls")?).best(polls("receives")?))
}

/// Each store of a BlueFlame copy is a trap, and polling does not depend on how the requests were
/// posted.
fn polls(bench: &Bench, nic: &str, program: &Path, mode: &str) -> Result<Figures> {
    count(bench, &format!("{nic} --variant no-blueflame"), program, &[mode])
}

fn count(bench: &Bench, nic: &str, program: &Path, arguments: &[&str]) -> Result<Figures> {
    let dumps = tempfile::tempdir()?;
    let mut command = callgrind::command(bench, nic, dumps.path())?;
    let cases = CASES.iter().map(|case| case.0).chain(["put"]);
    command.args(cases.map(|case| format!("--dump-after=count_{case}")));
    process::run(command.arg(program).args(arguments))?;

    let mut figures = Figures::default();
    for dump in callgrind::dumps(dumps.path())? {
        if let Some(case) = dump.trigger.strip_prefix("--dump-after=count_") {
            figures.insert(case, dump.each(COUNTED)?);
        }
    }
    Ok(figures)
}
