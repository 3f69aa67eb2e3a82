//! Instructions for each operation, as callgrind counts them on an emulated NIC.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use super::row::{Row, Target, Unit};
use super::runner::{Bench, Figures};
use crate::oracle::process;
use crate::tool::VALGRIND;

/// The operations in each counted function.
const COUNTED: f64 = 2048.0;

/// Each case's function, its name, and its target on mlx5 and on bnxt.
const CASES: [(&str, &str, [f64; 2]); 8] = [
    ("inline", "8-byte inline write, with doorbell", [0.33, 0.28]),
    ("variable", "the same, length known at run time", [0.55, 0.45]),
    ("batch", "write in a batch of 16", [0.25, 0.2]),
    ("write", "registered write", [0.45, 0.45]),
    ("read", "read", [0.45, 0.45]),
    ("add", "fetch-add", [0.45, 0.45]),
    ("poll", "poll one completion", [0.7, 0.45]),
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
        let peer = driver(bench, nic, &wr)?.best(driver(bench, nic, &post)?);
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
    // Valgrind shows a signal handler no vector registers, so the model cannot see a BlueFlame
    // store. Polling does not depend on how the requests were posted.
    let polls = count(bench, &format!("{nic} --variant no-blueflame"), program, &["polls"])?;
    Ok(count(bench, nic, program, &["posts"])?.best(polls))
}

fn count(bench: &Bench, nic: &str, program: &Path, arguments: &[&str]) -> Result<Figures> {
    let dumps = tempfile::tempdir()?;
    let mut command =
        bench.emulate(nic, &VALGRIND.path()?, &["--tool=callgrind", "--toggle-collect=count_*"]);
    command.args(["--px-default=allregs-at-mem-access", "--px-file-backed=allregs-at-mem-access"]);
    command.args(
        CASES
            .iter()
            .map(|case| case.0)
            .chain(["put"])
            .map(|case| format!("--dump-after=count_{case}")),
    );
    command.arg(format!("--callgrind-out-file={}/dump", dumps.path().display()));
    process::run(command.arg(program).args(arguments))?;

    let mut lines = String::new();
    for entry in fs::read_dir(dumps.path())? {
        let dump = fs::read_to_string(entry?.path())?;
        let field = |label| dump.lines().find_map(|line| line.strip_prefix(label));
        if let (Some(case), Some(total)) =
            (field("desc: Trigger: --dump-after=count_"), field("totals: "))
        {
            let each = total.trim().parse::<f64>()? / COUNTED;
            ensure!(each >= 1.0, "callgrind counted nothing in count_{case}");
            lines += &format!("{case} {each}\n");
        }
    }
    Ok(Figures::medians(&lines))
}
