//! The engine's instruction counts, for `cargo xtask bench counts`. `peers/count/` has the same
//! loops on UCP, and `docs/performance.md` has the method.
//!
//! The origin runs under Callgrind, which turns its counting on or off for the length of each
//! function whose name starts with `count_` or `skip_`. So only a `count_` function may call a
//! `skip_` one. Each case checks the data that its counted operations moved.

mod completion;
mod harness;
mod messages;
mod mix;
mod origin;
mod posting;
mod target;

use std::path::Path;

use anyhow::{Result, bail};
use bellpull::verbs::DeviceOptions;
use bellpull::{EngineOptions, RemoteKey};

use origin::Origin;

/// The engines in the target's process.
const TARGETS: usize = 4;
/// The size of each of a target's keys. The mix draws from all but the last, which the other
/// cases use.
const KEY_SIZES: [usize; 4] = [mix::KEY_SIZE, mix::KEY_SIZE, mix::KEY_SIZE, posting::KEY_SIZE];

type Keys = [RemoteKey; KEY_SIZES.len()];

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [role, directory, nics, cases @ ..] = &arguments[..] else {
        bail!("run this through `cargo xtask bench`");
    };
    let directory = Path::new(directory);
    let mut options = EngineOptions::default();
    // `bellpull emulate` has one NIC. To an engine, each opening of it is a device of its own.
    options.devices = vec![DeviceOptions::default(); nics.parse()?];
    if role == "target" {
        harness::seed_this_thread(1);
        return target::serve(options, directory);
    }

    harness::seed_this_thread(2);
    harness::stop_the_clock();
    let mut origin = Origin::open(&options, directory)?;
    cases.iter().try_for_each(|case| match case.split_once('_') {
        None if case == "mix" => mix::run(&origin, directory),
        Some(("message", side)) => messages::run(&options, side),
        Some(("life", operation)) => completion::life(&mut origin, operation),
        Some(("flush", puts)) => completion::flush(&mut origin, puts.parse()?),
        Some((link, name)) => posting::run(&mut origin, link, name),
        None => bail!("there is no case {case}"),
    })
}

/// Memory in which the first word is 1, the second 2, and so on.
fn pattern(words: usize) -> Vec<u8> {
    (1..=words as u64).flat_map(u64::to_ne_bytes).collect()
}
