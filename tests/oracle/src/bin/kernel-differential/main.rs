//! The kernel's differential test: the same uverbs commands, good and bad, go to Linux's driver and
//! to our model of it, and the replies and error numbers must be the same.
//!
//! ```text
//!                               ┌─ side ── /dev/infiniband/uverbsN ── mlx5_ib or bnxt_re
//!   cases ── changes ── pair ───┤
//!                        │      └─ side ── the model, in this process
//!                     verdict
//! ```
//!
//! It runs in a guest of `bellpull vm`. `differences` lists what may differ, and why.

mod cases;
mod changes;
mod commands;
mod differences;
mod fields;
mod fixture;
mod mappings;
mod memory;
mod message;
mod node;
mod pair;
mod pinning;
mod side;
mod transitions;
mod vendor;
mod verdict;

use anyhow::{Context, Result};
use bellpull_models::Model;
use clap::Parser;
use nix::unistd::{Uid, geteuid, seteuid};

use pair::Pair;
use vendor::Vendor;

/// Compares a model with the kernel driver that it plays.
#[derive(Parser)]
struct Arguments {
    /// The kernel's device, such as mlx5_0
    device: String,

    /// Its model, such as mlx5-model
    #[arg(value_parser = |name: &str| Model::named(name).ok_or("no such model"))]
    model: Model,

    /// Seeds the values and the sizes that are tried besides the fixed ones
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn main() -> Result<()> {
    let Arguments { device, model, seed } = Arguments::parse();
    // A model treats each caller as Linux treats a process with no privileges.
    if geteuid().is_root() {
        const NOBODY: Uid = Uid::from_raw(65_534);
        seteuid(NOBODY).context("giving up root's privileges")?;
    }
    let (vendor, mut random) = (Vendor(model), fastrand::Rng::with_seed(seed));
    let mut pair = Pair::new(&device, vendor)?;
    for case in cases::all(vendor).iter().chain(&transitions::all(vendor)) {
        pair.try_out(case, changes::of(case, &mut random))?;
    }
    mappings::compare(&mut pair)?;
    pinning::compare(&mut pair, &mut random)?;
    pair.verdict.pronounce()
}
