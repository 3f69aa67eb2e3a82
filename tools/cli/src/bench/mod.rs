//! `bellpull bench`.

mod measure;
mod report;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bellpull::{Path, PeerOptions};
use bellpull_base::text;
use clap::{Arg, ValueEnum};

use self::measure::{Bench, Effort};
use self::report::{Format, Printer, Setup};
use crate::address::Address;
use crate::client::Client;
use crate::flags::{self, DeviceFlags, Misuse};
use crate::output;
use crate::target::Target;

const SIZES: [usize; 6] = [8, 64, 512, 4 << 10, 64 << 10, 1 << 20];
/// An accumulate takes an atomic for each word, so a sweep of them stops here.
const LONGEST_ACCUMULATE: usize = 4 << 10;
/// Transfers take turns within this many bytes, or within the largest of them.
const WINDOW: usize = 1 << 20;

const NOTES: &str = "\
Latency is the time until one operation is complete in the target's memory: a whole round trip,
where ib_write_lat gives half. Bandwidth is that of a full queue, up to the final flush. MB are
10^6 bytes. The data are checked after every measurement, and a wrong byte fails the run.

Examples:
  bellpull bench
  bellpull bench write read --all --peer node7 --device mlx5_0
  bellpull bench put --size 64k --iters 5000 --csv";

#[derive(clap::Args)]
#[command(after_help = NOTES, mut_args = as_in_perftest)]
pub struct Arguments {
    /// What to measure [default: all]
    #[arg(value_name = "OPERATION", ignore_case = true, value_delimiter = ',')]
    operations: Vec<Operation>,

    /// Measure against this `bellpull serve`, and not a second process here. The start of its
    /// region is overwritten, and put back afterwards
    #[arg(long, value_name = "ADDR")]
    peer: Option<Address>,

    /// The size of a put, get or accumulate; repeat it for several [default: 8 64 512 4k 64k 1M]
    #[arg(short, long = "size", value_name = "SIZE", value_parser = size)]
    sizes: Vec<usize>,

    /// Every power of two from 2 bytes to 8 MiB
    #[arg(short, long, conflicts_with = "sizes")]
    all: bool,

    /// Run each measurement this many times, up to 10 million
    #[arg(short = 'n', long, value_name = "N", value_parser = iterations)]
    iters: Option<u64>,

    /// Run each measurement for about this long
    #[arg(short = 'D', long, value_name = "TIME", default_value = "200ms")]
    #[arg(value_parser = flags::time, conflicts_with = "iters")]
    duration: Duration,

    /// The depth of each send queue
    #[arg(short, long, value_name = "N", default_value = "128")]
    #[arg(value_parser = within::<4, 4096>)]
    tx_depth: u32,

    /// Queue pairs on each device, over which large transfers are striped
    #[arg(short, long, visible_alias = "qp", value_name = "N", default_value = "1")]
    #[arg(value_parser = within::<1, 16>)]
    queue_pairs: u32,

    /// Reach the region by RDMA, by mapping it (p2p), or by a mapping if possible
    #[arg(long, default_value = "rdma", ignore_case = true, value_parser = flags::path())]
    path: Path,

    /// Print the results as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
enum Operation {
    /// An RDMA write; also `write`
    #[value(alias = "write")]
    Put,
    /// An RDMA read; also `read`
    #[value(alias = "read")]
    Get,
    /// An atomic addition; also `add`
    #[value(alias = "add")]
    FetchAdd,
    /// An atomic compare-and-swap
    Cas,
    /// A sum of 64-bit integers
    Accumulate,
}

impl Operation {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn is_atomic(self) -> bool {
        !matches!(self, Self::Put | Self::Get)
    }
}

/// Gives a flag perftest's names for it too.
fn as_in_perftest(flag: Arg) -> Arg {
    match flag.get_long() {
        Some("device") => flag.alias("ib-dev"),
        Some("device-port") => flag.short('i').alias("ib-port"),
        Some("gid") => flag.short('x').alias("gid-index"),
        Some("mtu") => flag.short('m'),
        Some("service-level") => flag.short('S').alias("sl"),
        Some("traffic-class") => flag.alias("tclass"),
        _ => flag,
    }
}

fn size(typed: &str) -> Result<usize> {
    let size = flags::positive_size(typed)?;
    ensure!(size <= 1 << 30, "the most is 1 GiB, since the check keeps several copies");
    Ok(size)
}

fn within<const LEAST: u32, const MOST: u32>(typed: &str) -> Result<u32> {
    let number = text::integer(typed)?;
    ensure!((LEAST..=MOST).contains(&number), "it must be from {LEAST} to {MOST}");
    Ok(number)
}

fn iterations(typed: &str) -> Result<u64> {
    let count = flags::count(typed)?;
    ensure!(count <= measure::MOST_SAMPLES, "each is kept in memory; use --duration");
    Ok(count)
}

impl Arguments {
    /// Each operation with each size that it can have, within a region of `room` bytes.
    fn plan(&self, room: usize) -> Result<Vec<(Operation, usize)>> {
        let (named, sweep) = (!self.operations.is_empty(), self.sizes.is_empty());
        let mut sizes = match (sweep, self.all) {
            (false, _) => self.sizes.clone(),
            (true, false) => SIZES.into(),
            (true, true) => (1..=23).map(|power| 1 << power).collect(),
        };
        sizes.retain(|&size| !sweep || size <= room);
        let mut plan = Vec::new();
        for &operation in if named { &self.operations } else { Operation::value_variants() } {
            let suits = |size: &usize| match operation {
                Operation::Accumulate if named && !sweep => size.is_multiple_of(8),
                Operation::Accumulate => size.is_multiple_of(8) && *size <= LONGEST_ACCUMULATE,
                _ => true,
            };
            if let Some(size) = sizes.iter().find(|size| named && !sweep && !suits(size)) {
                bail!(Misuse(format!("accumulate takes whole words, and {size} bytes are not")));
            }
            match operation {
                Operation::FetchAdd | Operation::Cas => plan.push((operation, 8)),
                _ => plan.extend(sizes.iter().copied().filter(suits).map(|size| (operation, size))),
            }
        }
        Ok(plan)
    }

    fn format(&self) -> Format {
        match (self.csv, self.json) {
            (true, _) => Format::Csv,
            (_, true) => Format::Json,
            _ => Format::Table,
        }
    }
}

fn largest(plan: &[(Operation, usize)]) -> usize {
    plan.iter().map(|&(_, size)| size).fold(8, usize::max)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let flags = &arguments.device;
    let wanted = largest(&arguments.plan(usize::MAX)?).max(WINDOW);
    let engine = flags.open(Some(arguments.path))?;
    let mut options = PeerOptions::default();
    (options.depth, options.queue_pairs) = (arguments.tx_depth, arguments.queue_pairs);
    let target;
    let address;
    (address, options.secret) = match &arguments.peer {
        Some(address) => (address, flags.secret()?),
        None => {
            target = Target::start(flags, wanted, engine.timeout())?;
            (&target.address, Some(target.secret.clone()))
        }
    };
    let mut client = Client::connect_with(&engine, address, &options)?;

    let mut plan = arguments.plan(client.bytes.len())?;
    client.check_fit(0, largest(&plan)).context("start the server with a larger --size")?;
    let words = client.words()?;
    if let Some(why) = words.as_ref().err().filter(|_| plan.iter().any(|(op, _)| op.is_atomic())) {
        ensure!(arguments.operations.is_empty(), "{why}");
        output::note(format_args!("bellpull: leaving out the atomics: {why}"));
        plan.retain(|(operation, _)| !operation.is_atomic());
    }

    let window = wanted.min(client.bytes.len());
    let effort = Effort { iterations: arguments.iters, duration: arguments.duration };
    let bench = Bench::new(&engine, client.bytes.clone(), words.ok(), window, effort)?;
    let mut printer =
        Printer::start(arguments.format(), Setup::of(arguments, &engine, &mut client)?)?;
    client.preserving(window, |client| {
        let bar = output::step_bar(plan.len());
        for (index, &(operation, size)) in plan.iter().enumerate() {
            let subject = format!("{} of {}", operation.name(), output::size(size));
            bar.set_message(subject.clone());
            let result = bench.measure(&mut client.peer()?, operation, size).context(subject)?;
            let is_last = plan.get(index + 1).is_none_or(|&(next, _)| next != operation);
            bar.suspend(|| printer.add(result, is_last))?;
            bar.inc(1);
        }
        Ok(())
    })?;
    client.close()?;
    printer.finish()
}
