//! `cargo xtask sanitize`: the workspace's tests under AddressSanitizer, which needs nightly Rust.
//!
//! The sanitizer cannot see into assembly, so under `cfg(asan)` the racy accesses announce
//! themselves to it. Their own tests plant faults, and fail unless it reports each.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::suite::{self, Selection};
use crate::workspace::Workspace;

const TARGET: &str = "x86_64-unknown-linux-gnu";
const LEAKS: &str =
    concat!("suppressions='", env!("CARGO_MANIFEST_DIR"), "/src/sanitize/leaks.txt'");

#[derive(clap::Args)]
pub struct Options {
    /// The rustup toolchain to build with
    #[arg(long, default_value = "nightly", value_name = "NAME")]
    toolchain: String,

    #[command(flatten)]
    selection: Selection,
}

pub fn run(Options { toolchain, selection }: &Options) -> Result<u8> {
    ensure!(cfg!(target_arch = "x86_64"), "only x86-64's racy accesses announce themselves");
    let Workspace { root, target, .. } = Workspace::find()?;
    let mut cargo = Command::new("rustup");
    cargo.current_dir(&root).args(["run", toolchain, "cargo"]);
    cargo.env("RUSTFLAGS", "-Zsanitizer=address --cfg=asan").env_remove("CARGO_ENCODED_RUSTFLAGS");
    cargo.env("CARGO_TARGET_DIR", target.join("sanitize"));
    // With a target named, the flags spare build scripts and macros.
    cargo.args(["test", "--workspace", "--profile=sanitized", "--target", TARGET]);

    let suites = suite::build(&mut cargo, &root)?;
    let mut runs: Vec<_> = suites.iter().map(|suite| suite.run(None)).collect();
    for run in &mut runs {
        run.command.env("LSAN_OPTIONS", LEAKS);
    }
    suite::run_all(selection.apply(runs)?, 1)
}
