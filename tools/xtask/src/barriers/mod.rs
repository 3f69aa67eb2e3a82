//! `cargo xtask barriers`: finds the barriers and store widths in a disassembled release build.
//!
//! No model can miss a barrier, so this is their only test. The line tables say which instructions
//! are a driver's doorbells, records and CQE loads, and `rules` follows every path around each.

mod listing;
mod rules;

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::tool;
use listing::{Cpu, Function};
use rules::Access;

/// What the program must hold, lest the rules pass for want of anything to judge.
const EXPECTED: [(&str, Access); 8] = [
    ("mlx5", Access::Doorbell),
    ("mlx5", Access::BlueFlame),
    ("mlx5", Access::Record),
    ("mlx5", Access::Ownership),
    ("mlx5", Access::CqeField),
    ("bnxt", Access::Doorbell),
    ("bnxt", Access::Ownership),
    ("bnxt", Access::CqeField),
];

#[derive(clap::Args)]
pub struct Options {
    /// Build for this target, such as aarch64-unknown-linux-gnu
    #[arg(long, value_name = "TRIPLE")]
    target: Option<String>,

    /// Build nothing, and read this release build of hot-paths
    #[arg(conflicts_with = "target")]
    program: Option<PathBuf>,
}

pub fn run(Options { target, program }: &Options) -> Result<u8> {
    let program = program.clone().map_or_else(|| build(target.as_deref()), Ok)?;
    let verdict = check(&program);
    println!(
        "{}",
        verdict.as_ref().map_or_else(|error| format!("FAILED: {error:#}"), String::clone)
    );
    Ok(verdict.is_err().into())
}

/// Builds with the command's features, so that its release build is found done.
pub fn build(target: Option<&str>) -> Result<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args([
        "build",
        "--release",
        "--message-format=json-render-diagnostics",
        "--bin=hot-paths",
    ]);
    cargo.args(["--package=bellpull-cli", "--package=bellpull-oracle"]);
    cargo.args(target.map(|target| format!("--target={target}")));
    let messages = tool::text(cargo.current_dir(env!("CARGO_MANIFEST_DIR")))?;
    let executable = |line: &str| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        message["executable"].as_str().map(PathBuf::from)
    };
    messages.lines().find_map(executable).context("cargo built no program")
}

/// Returns a line that says what was found.
pub fn check(program: &Path) -> Result<String> {
    let (cpu, functions) = listing::read(program)?;
    let (mut found, mut barriers) = (BTreeMap::<_, u32>::new(), 0);
    for function in &functions {
        rules::check(cpu, function)?;
        barriers += miss_each_barrier(cpu, function)?;
        for it in &function.code {
            if let Some(access) = rules::vendor(it).zip(rules::access(cpu, it)) {
                *found.entry(access).or_default() += 1;
            }
        }
    }
    for (vendor, access) in EXPECTED {
        ensure!(found.contains_key(&(vendor, access)), "{vendor} has no {access:?} in {found:?}");
    }
    let counts: Vec<_> =
        found.iter().map(|((vendor, it), count)| format!("{vendor} {it:?} {count}")).collect();
    Ok(format!("{cpu:?}: {barriers} barriers, each needed, around {}", counts.join(", ")))
}

/// Strikes out each barrier in turn, which the rules must notice. Returns how many there are.
fn miss_each_barrier(cpu: Cpu, function: &Function) -> Result<u32> {
    let mut count = 0;
    for (index, barrier) in function.code.iter().enumerate() {
        if cpu.is_barrier(barrier) && rules::vendor(barrier).is_some() {
            let mut without = function.clone();
            without.code[index].text = "nop".into();
            let (text, address, name) = (&barrier.text, barrier.address, &function.name);
            ensure!(
                rules::check(cpu, &without).is_err(),
                "no rule misses `{text}` at {address:#x} in {name}"
            );
            count += 1;
        }
    }
    Ok(count)
}
