//! Bellpull's side of `cargo xtask bench`. Each mode mirrors a program in `peers/`, loop for loop.
//!
//! A timed mode prints `case nanoseconds` for each case. In a counted mode, each function whose
//! name starts with `count_` runs once, for [`COUNTED`] operations.

mod bare;
mod clock;
mod doorbells;
mod driver;
mod limits;
mod posting;
mod rma;
mod scale;
mod target;

use anyhow::{Result, bail};

/// The same in `peers/bench.h`.
const COUNTED: u64 = 2048;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["posts"] => driver::posts(),
        ["polls"] => driver::polls(),
        ["receives"] => driver::receives(),
        ["bursts"] => driver::bursts(),
        ["check"] => driver::check(),
        ["time"] => driver::time(),
        ["live"] => driver::live(),
        ["put"] => posting::put(),
        ["workers", count] => posting::workers(count.parse()?),
        ["rma", path] => rma::transfers(path.parse()?),
        ["bare"] => bare::run(),
        ["bulk"] => rma::bulk(),
        ["accumulate"] => rma::accumulate(),
        ["scale", peers] => scale::run(peers.parse()?),
        ["limits", live] => limits::run(live.parse()?),
        ["target", path] => target::serve(path.parse()?),
        _ => bail!("run this through `cargo xtask bench`"),
    }
}
