//! `bellpull selftest`.

use bellpull_tests::Outcome;

use crate::rig::{bellpull, run};

pub fn passes(flags: &str) -> Outcome {
    let table = run(&mut bellpull(&format!("selftest {flags}")))?.text();
    assert_eq!(table.lines().filter(|line| line.ends_with(" ok")).count(), 2, "{table}");
    Ok(())
}
