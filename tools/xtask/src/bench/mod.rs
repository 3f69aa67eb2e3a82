//! `cargo xtask bench`: Bellpull and its peers, side by side. `docs/performance.md` has the method.

mod counts;
mod limits;
mod plot;
mod row;
mod rpc;
mod runner;
mod snapshot;
mod timed;
mod times;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use clap::ValueEnum;

use crate::workspace::Workspace;
use row::Row;
use runner::Bench;
use timed::{Timed, Verdict};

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
    /// RPC by messages: on one host, on `soft`, through Tokio, beside bulk, and with 1,000 peers
    Rpc,
    /// 100,000 keys, names and pool allocations against 1,000
    Limits,
    /// rxe against libibverbs, in the guest
    Rxe,
}

/// Returns 1 if an instruction count differs from its snapshot, or a time misses its target by its whole
/// spread. The snapshot lists the counts that miss theirs, and no other may join them.
pub fn run(options: &Options) -> Result<u8> {
    let is_wanted = |part: &Part| options.parts.is_empty() || options.parts.contains(part);
    let parts: Vec<_> = Part::value_variants().iter().copied().filter(is_wanted).collect();
    if !options.no_build && parts != [Part::Rpc] {
        Bench::build()?;
    }
    if !options.no_build && parts.contains(&Part::Rpc) {
        Bench::build_rpc()?;
    }
    let bench = Bench::prepare(options.runs)?;
    let (mut counts, mut times) = (Vec::new(), Vec::new());
    let (mut counts_hold, mut known_misses) = (true, 0);
    println!("{}", if parts == [Part::Counts] { Row::heading() } else { Timed::heading() });
    for part in parts {
        let measured = match part {
            Part::Counts => {
                counts = counts::rows(&bench, &options.only, options.profiles.as_deref())?;
                counts.iter().for_each(|row| println!("{row}"));
                if options.only.is_empty() {
                    counts_hold =
                        snapshot::check(&Workspace::find()?.root, &counts, options.record)?;
                    known_misses = counts.iter().filter(|row| row.misses()).count();
                }
                continue;
            }
            Part::Driver => times::driver(&bench),
            Part::Host => times::host(&bench),
            Part::Soft => times::soft(&bench),
            Part::Scale => times::scale(&bench),
            Part::Rpc => rpc::rows(&bench),
            Part::Limits => limits::rows(&bench),
            Part::Rxe => times::rxe(&bench),
        }?;
        measured.iter().for_each(|row| println!("{row}"));
        times.extend(measured);
    }
    if let Some(path) = &options.plot {
        fs::write(path, plot::draw(&counts, &times))?;
    }
    let judged = |verdict| times.iter().filter(|row| row.verdict() == verdict).count();
    let missed = counts.iter().filter(|row| row.misses()).count() + judged(Verdict::Missed);
    println!("bench: {missed} targets missed, {} unclear", judged(Verdict::Unclear));
    Ok((missed > known_misses || !counts_hold).into())
}
