//! `cargo xtask soak`: the fault suite's soak, for as long as is asked.

use anyhow::{Context, Result};

use crate::workspace::cargo_here;

#[derive(clap::Args)]
pub struct Options {
    /// How long to run
    #[arg(long, default_value_t = 10, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..))]
    minutes: u16,
}

pub fn run(options: &Options) -> Result<u8> {
    // For one package alone, cargo would choose other features and build every dependency again.
    let status = cargo_here()
        .args(["test", "--quiet", "--workspace", "--test", "faults", "--"])
        .args(["--role", "soak", &format!("{}min", options.minutes)])
        .status()
        .context("cannot start cargo")?;
    Ok(u8::from(!status.success()))
}
