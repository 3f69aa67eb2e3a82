//! `cargo xtask bench`: Bellpull and its peers, side by side. `docs/performance.md` has the method.

mod counts;
mod limits;
mod plot;
mod row;
mod runner;
mod snapshot;
mod times;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use crate::workspace::Workspace;
use row::Row;
use runner::Bench;

#[derive(clap::Args)]
pub struct Options {
    /// Run only these parts [default: all]
    parts: Vec<Part>,

    /// How many times to run each timed program
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u8).range(1..))]
    runs: u8,

    /// Draw the comparisons with peers in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    /// Write instruction counts that have fallen to bench/counts.txt
    #[arg(long)]
    record: bool,

    /// Of the counts, take only the engine's rows whose names contain one of these texts, or with
    /// `drivers` those of the drivers
    #[arg(long, value_name = "TEXT", conflicts_with = "record")]
    only: Vec<String>,

    /// Keep Callgrind's profile of each of the engine's rows in this directory
    #[arg(long, value_name = "DIRECTORY")]
    profiles: Option<PathBuf>,

    /// Measure the programs that are in target/release, without building them first
    #[arg(long)]
    no_build: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Instructions against rdma-core and UCX, which repeat exactly
    Counts,
    /// The drivers' time, and two workers against one
    Driver,
    /// The same-host path against UCX and Open MPI
    Host,
    /// `soft` against UCX over TCP, and under loss
    Soft,
    /// 1,000 peers against 100
    Scale,
    /// 100,000 keys, names and pool allocations against 1,000
    Limits,
    /// rxe against libibverbs, in the guest
    Rxe,
}

/// Returns 1 if an instruction count differs from its snapshot, or any other target is missed. The
/// snapshot lists the counts that miss theirs, and no other may join them.
pub fn run(options: &Options) -> Result<u8> {
    if !options.no_build {
        Bench::build()?;
    }
    let bench = Bench::prepare(options.runs)?;
    let mut rows: Vec<Row> = Vec::new();
    let (mut counts_hold, mut known_misses) = (true, 0);
    println!("{}", Row::heading());
    for &part in Part::value_variants() {
        if options.parts.is_empty() || options.parts.contains(&part) {
            let measured = match part {
                Part::Counts => counts::rows(&bench, &options.only, options.profiles.as_deref()),
                Part::Driver => times::driver(&bench),
                Part::Host => times::host(&bench),
                Part::Soft => times::soft(&bench),
                Part::Scale => times::scale(&bench),
                Part::Limits => limits::rows(&bench),
                Part::Rxe => times::rxe(&bench),
            }?;
            measured.iter().for_each(|row| println!("{row}"));
            if part == Part::Counts && options.only.is_empty() {
                counts_hold = snapshot::check(&Workspace::find()?.root, &measured, options.record)?;
                known_misses = measured.iter().filter(|row| row.misses()).count();
            }
            rows.extend(measured);
        }
    }
    if let Some(path) = &options.plot {
        fs::write(path, plot::draw(&rows))?;
    }
    let missed = rows.iter().filter(|row| row.misses()).count();
    println!("bench: {missed} targets missed");
    Ok((missed > known_misses || !counts_hold).into())
}
