//! `bellpull atomic`.

use anyhow::{Result, anyhow, bail, ensure};
use bellpull_base::text;
use serde_json::json;

use crate::address::Address;
use crate::client::ClientFlags;
use crate::flags::{self, Misuse};
use crate::output;

const USAGE: &str = "\
bellpull atomic [OPTIONS] <ADDR> add <VALUE>
       bellpull atomic [OPTIONS] <ADDR> cas <OLD> <NEW>";

const NOTES: &str = "\
It prints the last previous value, in decimal. So cas has swapped if it prints OLD, and its exit
status is 0 either way. The word is little-endian, and --offset must be a multiple of 8.

Examples:
  bellpull atomic node7 add 1 --repeat 1000
  bellpull atomic node7 cas 0 0xfeed --offset 8";

#[derive(clap::Args)]
#[command(override_usage = USAGE, after_help = NOTES, allow_negative_numbers = true)]
pub struct Arguments {
    /// The server, as HOST or HOST:PORT
    #[arg(value_name = "ADDR")]
    address: Address,

    /// What to do
    #[arg(ignore_case = true)]
    operation: Operation,

    /// VALUE for add, or OLD and NEW for cas: 12, 0xc or -1
    #[arg(value_name = "VALUE", required = true, value_parser = word)]
    values: Vec<u64>,

    /// Add this many times
    #[arg(long, value_name = "N", value_parser = flags::count)]
    repeat: Option<u64>,

    #[command(flatten)]
    client: ClientFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Operation {
    /// Add VALUE, wrapping
    Add,
    /// Store NEW if the word holds OLD
    Cas,
}

enum Update {
    Add { value: u64, times: u64 },
    Swap { old: u64, new: u64 },
}

impl Arguments {
    fn update(&self) -> Result<Update> {
        let problem = match (self.operation, &self.values[..], self.repeat) {
            (Operation::Add, &[value], times) => {
                return Ok(Update::Add { value, times: times.unwrap_or(1) });
            }
            (Operation::Cas, &[old, new], None) => return Ok(Update::Swap { old, new }),
            (Operation::Add, ..) => "add takes one VALUE",
            (Operation::Cas, _, None) => "cas takes two values, OLD and NEW",
            (Operation::Cas, ..) => "--repeat is for add, not cas",
        };
        bail!(Misuse(problem.into()))
    }
}

/// A negative number stands for its two's complement.
fn word(typed: &str) -> Result<u64> {
    let Some(magnitude) = typed.trim().strip_prefix('-') else { return Ok(text::integer(typed)?) };
    let magnitude: u64 = text::integer(magnitude)?;
    ensure!(magnitude <= 1 << 63, "{typed:?} does not fit in 64 bits");
    Ok(magnitude.wrapping_neg())
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (update, flags) = (arguments.update()?, &arguments.client);
    let offset = flags.offset;
    ensure!(offset % 8 == 0, Misuse(format!("--offset {offset} is not a multiple of 8")));
    let mut client = flags.connect(&arguments.address)?;
    let key = client.words()?.map_err(|why| anyhow!(why))?;
    client.check_fit(offset, 8)?;

    let mut peer = client.peer()?;
    let previous = match update {
        Update::Add { value, times } => {
            // Atomics apply in order, so only the last needs waiting for.
            (1..times).try_for_each(|_| peer.fetch_add(&key, offset, value).post())?;
            peer.fetch_add(&key, offset, value).wait()?
        }
        Update::Swap { old, new } => peer.compare_swap(&key, offset, old, new).wait()?,
    };
    let mut result = json!({
        "offset": offset,
        "path": peer.path(&key).atomics.to_string(),
        "previous": previous,
        "previous_hex": format!("{previous:#x}"),
    });
    if let Update::Swap { old, .. } = update {
        result["swapped"] = (previous == old).into();
    }
    client.close()?;
    if flags.json { output::line(result) } else { output::line(previous) }
}
