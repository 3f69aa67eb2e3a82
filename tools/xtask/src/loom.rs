//! `cargo xtask loom`: tries what threads share in every order that the memory model allows.
//!
//! Under `cfg(loom)` a crate's own tests get loom's atomics and locks. Those work only inside a
//! model, so only the tests in modules called `interleavings` are run.

use anyhow::{Result, ensure};

use crate::suite;
use crate::workspace::{Workspace, cargo};

const PACKAGES: [&str; 3] = ["bellpull-roce", "bellpull-providers", "bellpull"];

pub fn run() -> Result<u8> {
    let Workspace { root, target, .. } = Workspace::find()?;
    let mut cargo = cargo(&root);
    cargo.env("CARGO_ENCODED_RUSTFLAGS", "--cfg=loom").env("CARGO_TARGET_DIR", target.join("loom"));
    // The models are small, and take longer to optimise than to run.
    cargo.env("CARGO_PROFILE_DEV_OPT_LEVEL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false");
    cargo.env("CARGO_INCREMENTAL", "0");
    cargo.args(["test", "--lib"]).args(PACKAGES.map(|package| format!("--package={package}")));

    let suites = suite::build(&mut cargo, &root)?;
    ensure!(suites.len() == PACKAGES.len(), "cargo built {} suites", suites.len());
    let runs = suites.iter().map(|suite| suite.run(None).only(&["interleavings::"]));
    suite::run_all(runs.collect(), 1)
}
