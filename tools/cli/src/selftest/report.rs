//! The results: a table, JSON, and a report to paste into a bug.

use std::fmt::Write;

use serde_json::{Map, Value, json};

use super::Row;
use super::attempt::{Attempt, Without};
use super::operations::CHECKS;
use crate::flags::DeviceFlags;
use crate::inventory::Inventory;
use crate::{output, secret};

pub fn heading(width: usize) -> String {
    let names: String = CHECKS.iter().map(|check| format!(" {:>10}", check.name)).collect();
    format!(
        "Median time until complete. The large ones move 1 MiB, and the others 8 bytes.\n\n\
         {:width$} {:8}{names}  result",
        "device", "path"
    )
}

impl Row<'_> {
    pub fn line(&self, width: usize) -> String {
        let Attempt { times, failure, no_atomics, .. } = &self.attempt;
        let time = |name| times.iter().find(|(check, _)| *check == name).map(|(_, time)| *time);
        let cells = CHECKS.iter().map(|check| time(check.name).map_or("-".into(), output::time));
        let cells: String = cells.map(|cell| format!(" {cell:>10}")).collect();
        let mut line = format!("{:width$} {:8}{cells}  ", self.subject.device, self.path());
        line += if failure.is_some() { "FAILED" } else { "ok" };
        let peer = self.subject.peer.map(|peer| format!(" against {peer}"));
        let skipped = no_atomics.as_ref().map(|why| format!(" ({why})"));
        let failed = failure.as_ref().map(|failure| format!(" at {}", failure.step));
        let cure = self.retries.iter().find(|(_, retry)| retry.failure.is_none());
        let cure = cure.map(|(without, _)| format!("; passes {without}"));
        line.extend([failed, peer, skipped, cure].into_iter().flatten());
        line
    }

    /// The path that was taken, which for a mapping of a NIC's memory is not that of its atomics.
    fn path(&self) -> String {
        match &self.attempt.path {
            Some(path) if path.atomics != path.transfers && self.attempt.no_atomics.is_none() => {
                format!("{}+{}", path.transfers, path.atomics)
            }
            Some(path) => path.transfers.to_string(),
            None => self.subject.path.to_string(),
        }
    }

    pub fn to_json(&self) -> Value {
        let failure = |attempt: &Attempt| {
            let failure = attempt.failure.as_ref()?;
            Some(json!({ "step": failure.step, "error": failure.error, "dump": failure.dump }))
        };
        let times = self.attempt.times.iter();
        let times: Map<_, _> =
            times.map(|&(name, time)| (name.into(), (time.as_nanos() as u64).into())).collect();
        let retry = |(without, retry): &(Without, Attempt)| {
            json!({
                "blueflame": *without == Without::Nothing,
                "inline": *without != Without::BlueFlameOrInline,
                "ok": retry.failure.is_none(),
                "failure": failure(retry),
            })
        };
        let Attempt { path, no_atomics, passed, .. } = &self.attempt;
        let atomics = CHECKS.iter().filter(|check| check.needs_atomics);
        let untested = atomics.filter_map(|check| {
            Some(json!({ "step": check.name, "reason": no_atomics.as_ref()? }))
        });
        let atomics_path = path.as_ref().filter(|_| no_atomics.is_none()).map(|path| path.atomics);
        json!({
            "device": self.subject.device,
            "peer": self.subject.peer.map(ToString::to_string),
            "path": path.as_ref().map_or(self.subject.path, |path| path.transfers).to_string(),
            "atomics_path": atomics_path.map(|path| path.to_string()),
            "ok": self.attempt.failure.is_none(),
            "passed": passed,
            "untested": untested.collect::<Vec<_>>(),
            "p50_ns": times,
            "failure": failure(&self.attempt),
            "retries": self.retries.iter().map(retry).collect::<Vec<_>>(),
        })
    }
}

/// All that is known of the rows that failed, as Markdown.
pub fn bug_report(flags: &DeviceFlags, failed: &[&Row<'_>]) -> String {
    let mut report = String::new();
    write_bug_report(&mut report, flags, failed).expect("a string takes any text");
    report
}

fn write_bug_report(to: &mut String, flags: &DeviceFlags, failed: &[&Row<'_>]) -> std::fmt::Result {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    let (version, cpu) = (crate::VERSION, std::env::consts::ARCH);
    writeln!(to, "```text\nbellpull {version}, Linux {} on {cpu}", kernel.trim())?;
    for (name, value) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"BELLPULL_") && name != secret::VARIABLE {
            write!(to, "{}={value:?} ", name.display())?;
        }
    }
    writeln!(to, "bellpull selftest {}", flags.to_words().join(" "))?;

    for row in failed {
        let Some(failure) = &row.attempt.failure else { continue };
        let device = &row.subject.device;
        let peer = row.subject.peer.map(|peer| format!(" against {peer}")).unwrap_or_default();
        writeln!(to, "\n== {device} by {}{peer}", row.path())?;
        if !row.attempt.passed.is_empty() {
            writeln!(to, "passed: {}", row.attempt.passed.join(", "))?;
        }
        writeln!(to, "FAILED at {}: {}", failure.step, failure.error)?;
        for (without, retry) in &row.retries {
            match &retry.failure {
                Some(again) => {
                    writeln!(to, "{without}: FAILED at {}: {}", again.step, again.error)?
                }
                None => writeln!(to, "{without}: passed")?,
            }
        }
        for device in Inventory::take(&flags.only(device)).iter().flat_map(|found| &found.devices) {
            write!(to, "\n{device}")?;
        }
        if let Some(dump) = &failure.dump {
            write!(to, "\n{dump}")?;
        }
    }
    write!(to, "```")
}
