//! `bellpull selftest`.

mod operations;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellpull::{Path, verbs};

use self::operations::{CHECKS, EXTENT};
use crate::client::Client;
use crate::flags::DeviceFlags;
use crate::output;
use crate::target::Target;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    device: DeviceFlags,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let mut names: Vec<_> = arguments.device.names().into_iter().map(String::from).collect();
    if names.is_empty() {
        for device in verbs::devices() {
            match device.unusable {
                Some(why) => output::note(format_args!("not testing {}: {why}", device.name)),
                None => names.push(device.name),
            }
        }
    }
    let first = names.first().context("there is no usable device")?;
    let rows = names.iter().map(|name| (name, Path::Rdma)).chain([(first, Path::P2p)]);
    let heads: String = CHECKS.iter().map(|check| format!(" {:>10}", check.name)).collect();
    output::line(format_args!("{:14} {:4}{heads}  result", "device", "path"))?;
    let mut failures = 0;
    for (name, path) in rows {
        match test(&arguments.device.only(name), path) {
            Ok(times) => {
                let cell =
                    |time: &Option<_>| format!(" {:>10}", time.map_or("-".into(), output::time));
                let cells: String = times.iter().map(cell).collect();
                output::line(format_args!("{name:14} {path:4}{cells}  ok"))?;
            }
            Err(error) => {
                failures += 1;
                output::line(format_args!("{name:14} {path:4} FAILED: {error:#}"))?;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {} rows failed", names.len() + 1);
    Ok(())
}

fn test(flags: &DeviceFlags, path: Path) -> Result<Vec<Option<Duration>>> {
    let engine = flags.open(Some(path))?;
    let target = Target::start(flags, EXTENT, engine.timeout())?;
    let mut client = Client::connect(&engine, &target.address, Some(target.secret.clone()))?;
    let (bytes, words) = (client.bytes.clone(), client.words()?.ok());
    let mut times = Vec::new();
    for check in &CHECKS {
        let key = if check.needs_atomics { words.as_ref() } else { Some(&bytes) };
        let mut peer = client.peer()?;
        times.push(key.map(|key| (check.run)(&mut peer, key)).transpose().context(check.name)?);
    }
    client.close().map(|()| times)
}
