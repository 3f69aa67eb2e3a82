//! `bellpull selftest`.

mod attempt;
mod climb;
mod operations;
mod report;

use anyhow::{Context, Result, anyhow, bail};
use bellpull::{Engine, ErrorKind, Path, verbs};
use serde_json::json;

use self::attempt::{Attempt, Subject, Without};
use crate::address::Address;
use crate::flags::DeviceFlags;
use crate::inventory::Inventory;
use crate::output;

const NOTES: &str = "\
On each device it climbs: open, create queues, first doorbell, each verb, ring wrap, and then every
operation by RDMA against a second process. A last row goes through a mapping (p2p).

If work fails or times out, it dumps the queues, tries again without BlueFlame and then without
inline data too, and prints a report to paste into a bug. It fails even if a retry passes.

Examples:
  bellpull selftest
  bellpull selftest --device mlx5_0 --peer node7";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Arguments {
    /// Also cross the wire, to this `bellpull serve`. The first 2 MiB of its region are
    /// overwritten, and put back afterwards
    #[arg(long, value_name = "ADDR")]
    peer: Option<Address>,

    /// Print the results as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    device: DeviceFlags,
}

struct Row<'a> {
    subject: Subject<'a>,
    attempt: Attempt,
    retries: Vec<(Without, Attempt)>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { peer, json, device: flags } = arguments;
    let (devices, untested) = choose_devices(flags, peer.is_some())?;
    devices.iter().try_for_each(|device| rule_out_typos(&flags.only(device)))?;
    let subjects = plan(&devices, peer.as_ref())?;
    let width = devices.iter().map(String::len).fold("device".len(), usize::max);
    let show = |text: String| if *json { Ok(()) } else { output::line(text) };

    show(report::heading(width))?;
    let mut rows = Vec::new();
    for subject in subjects {
        let row = Row::test(flags, subject);
        show(row.line(width))?;
        rows.push(row);
    }
    for (name, why) in &untested {
        show(format!("{name:width$} NOT TESTED: {why}"))?;
    }

    let failed: Vec<_> = rows.iter().filter(|row| row.attempt.failure.is_some()).collect();
    let report = (!failed.is_empty()).then(|| report::bug_report(flags, &failed));
    if let Some(report) = &report {
        show(format!("\nIf `bellpull doctor` finds no cause, paste this into a bug.\n\n{report}"))?;
    }
    if *json {
        let untested = untested.iter().map(|(name, why)| json!({ "device": name, "reason": why }));
        output::line(json!({
            "version": crate::VERSION,
            "ok": failed.is_empty(),
            "results": rows.iter().map(Row::to_json).collect::<Vec<_>>(),
            "untested": untested.collect::<Vec<_>>(),
            "report": report,
        }))?;
    }
    let first = failed.first().and_then(|row| Some((row, row.attempt.failure.as_ref()?)));
    let Some((row, failure)) = first else { return Ok(()) };
    bail!("{} failed at {}: {}", row.subject.device, failure.step, failure.error)
}

/// The names of the devices to test, and of those that cannot be, with the reason.
type Choice = (Vec<String>, Vec<(String, String)>);

/// Those that were named; or else, for a peer, the one that a program would get; or else all.
fn choose_devices(flags: &DeviceFlags, for_peer: bool) -> Result<Choice> {
    let (mut names, mut untested) = Choice::default();
    names.extend(flags.names().into_iter().map(String::from));
    if names.is_empty() && for_peer {
        names.push(verbs::open(&flags.device_options(None))?.name().to_owned());
    } else if names.is_empty() {
        let inventory = Inventory::take(flags)?;
        inventory.chosen.map_err(|why| anyhow!(why))?;
        for device in inventory.devices {
            match device.unusable {
                Some(why) => untested.push((device.name, why)),
                None => names.push(device.name),
            }
        }
    }
    Ok((names, untested))
}

/// A wrong name or setting deserves its own message, and no bug report.
fn rule_out_typos(flags: &DeviceFlags) -> Result<()> {
    match Engine::open(&flags.engine_options(None)) {
        Err(error) if error.kind() == ErrorKind::InvalidInput => Err(error.into()),
        Err(_) => Inventory::take(flags).map(drop),
        Ok(_) => Ok(()),
    }
}

fn plan<'a>(devices: &[String], peer: Option<&'a Address>) -> Result<Vec<Subject<'a>>> {
    let first = devices.first().context("there is no usable device; run `bellpull doctor`")?;
    let subject = |device: &String, path, peer| Subject { device: device.clone(), path, peer };
    let mut subjects = Vec::new();
    for device in devices {
        subjects.push(subject(device, Path::Rdma, None));
        subjects.extend(peer.map(|peer| subject(device, Path::Rdma, Some(peer))));
    }
    subjects.push(subject(first, Path::P2p, None));
    Ok(subjects)
}

impl<'a> Row<'a> {
    fn test(flags: &DeviceFlags, subject: Subject<'a>) -> Self {
        let attempt = Attempt::make(flags, &subject, Without::Nothing);
        let mut retries: Vec<(_, Attempt)> = Vec::new();
        for without in [Without::BlueFlame, Without::BlueFlameOrInline] {
            // What failed before any queue was used is not the short cuts' fault.
            let latest = retries.last().map_or(&attempt, |(_, retry)| retry);
            if latest.failure.as_ref().is_some_and(|failure| failure.dump.is_some()) {
                retries.push((without, Attempt::make(flags, &subject, without)));
            }
        }
        Self { subject, attempt, retries }
    }
}
