//! rdma-core's own test suite, as Debian packages it, on rxe and on the models.
//!
//! rxe is the reference. Every test passes everywhere, but for those in [`DIFFERENCES`].

use std::process::Command;

use anyhow::{Result, ensure};

use super::Check;
use super::lab::Lab;
use super::process::Process;

/// Debian's pyverbs loads only Debian's rdma-core, which is older than the P7.
const DEVICES: [&str; 3] = ["rxe", "mlx5", "bnxt-p5"];

/// So many tests must run, or else the suite was not found.
const AT_LEAST: usize = 60;

const PASSED: &str = "passed";
const SKIPPED: &str = "skipped";
const FAILED: &str = "failed";
/// For a test that has a race of its own. Every verdict starts with this.
const NOT_JUDGED: &str = "";

/// Parts of tests' names, and their verdicts on each of [`DEVICES`]. The first match counts.
const DIFFERENCES: &[(&[&str], [&str; 3])] = &[
    // Neither rxe nor the models register memory again.
    (&["test_mr_rereg"], [SKIPPED, SKIPPED, SKIPPED]),
    // The models have no memory windows.
    (&["MWTest", "bind_mw"], [PASSED, SKIPPED, SKIPPED]),
    // It expects a queue to be too full to shrink, and does not wait until rxe has filled it. This
    // version of libbnxt_re cannot resize.
    (&["test_resize_cq"], [NOT_JUDGED, PASSED, SKIPPED]),
    // Neither card has atomic writes.
    (&["rc_atomic_write"], [PASSED, SKIPPED, SKIPPED]),
    // This version of libbnxt_re has no extended queues. The first test happens to ask for none.
    (&["create_ud_qp_ex_with_attr"], [PASSED, PASSED, PASSED]),
    (&["modify_ud_qp", "query_ud_qp", "rq_bad_flow"], [PASSED, PASSED, SKIPPED]),
    (&["qp_state_bad_flow", "larger_sgl_bad_flow"], [PASSED, PASSED, SKIPPED]),
    (&["cq_ex_bad_flow", "traffic_cq_ex", "_qp_ex"], [PASSED, PASSED, SKIPPED]),
    // It also puts the addend where the chip expects the value to compare, and so adds zero.
    // rdma-core fixed that in commit 61773a85f.
    (&["test_atomic_fetch_and_add"], [PASSED, PASSED, FAILED]),
];

pub fn checks() -> Vec<Check> {
    let check = |&model| Check::new(format!("pyverbs {model}"), move |lab| run(lab, model));
    DEVICES[1..].iter().map(check).collect()
}

pub fn run(lab: &Lab, device: &str) -> Result<()> {
    // The interpreter that Debian's packages are for.
    const PYTHON: &str = "/usr/bin/python3";
    let mut command = match device {
        "rxe" => Command::new(PYTHON),
        // The tests look at the target's memory as soon as a write completes.
        model => lab.emulate(&format!("{model} --variant prompt-placement"), PYTHON),
    };
    command.args(["-c", include_str!("pyverbs.py"), "--gid", "1"]);
    let (status, printed) = Process::start(&mut command)?.end()?;
    ensure!(status.success(), "the suite did not end well ({status})\n{printed}");

    let column = DEVICES.iter().position(|&known| known == device).unwrap_or_default();
    let verdicts: Vec<_> =
        printed.lines().filter_map(|line| line.strip_prefix("verdict ")).collect();
    ensure!(verdicts.len() >= AT_LEAST, "only {} tests ran\n{printed}", verdicts.len());
    let surprise = |line: &&str| {
        let (test, verdict) = line.split_once(' ')?;
        let row = DIFFERENCES.iter().find(|(names, _)| names.iter().any(|it| test.contains(it)));
        let expected = row.map_or(PASSED, |(_, verdicts)| verdicts[column]);
        (!verdict.starts_with(expected)).then(|| format!("{line:.200}, not {expected}\n"))
    };
    let surprises: String = verdicts.iter().filter_map(surprise).collect();
    ensure!(surprises.is_empty(), "these are not accounted for:\n{surprises}");
    let passed = verdicts.iter().filter(|line| line.split(' ').nth(1) == Some(PASSED)).count();
    println!("pyverbs {device}: {passed} of {} tests passed, the rest as expected", verdicts.len());
    Ok(())
}
