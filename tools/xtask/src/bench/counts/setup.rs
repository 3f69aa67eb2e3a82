//! Counts the cases of one program, between an origin and a target on NICs of their own.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::network::Network;
use super::{callgrind, mix, ucp};
use crate::bench::runner::{Bench, Figures};
use crate::oracle::process::{self, Process};

/// Whose instructions are counted, and on what.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setup {
    Mlx5,
    TwoMlx5,
    Bnxt,
    /// On mlx5. UCX has no transport of its own for bnxt.
    Ucp,
}

impl Setup {
    pub fn name(self) -> &'static str {
        match self {
            Self::Mlx5 => "mlx5",
            Self::TwoMlx5 => "2 mlx5",
            Self::Bnxt => "bnxt-p7",
            Self::Ucp => "UCP",
        }
    }

    /// The instructions for each operation of `cases`. Callgrind's dumps go to `profiles`.
    pub fn count(self, bench: &Bench, cases: &[&str], profiles: Option<&Path>) -> Result<Figures> {
        let (directory, steps) = (tempfile::tempdir()?, mix::draw());
        let directory = directory.path();
        fs::write(directory.join("mix"), String::from_iter(steps.iter().map(mix::Step::line)))?;
        let printed = self.run(bench, directory, cases)?;
        if cases.contains(&"mix") {
            process::expect(&printed, &format!("checksum {}\n", mix::checksum(&steps)))?;
        }

        let dumps = callgrind::dumps(directory)?;
        let operations: Vec<_> =
            printed.lines().filter_map(|line| line.strip_prefix("operations ")).collect();
        ensure!([dumps.len(), operations.len()] == [cases.len(); 2], "a case was not counted");
        let mut figures = Figures::default();
        for ((case, dump), operations) in cases.iter().zip(dumps).zip(operations) {
            if let Some(profiles) = profiles {
                let name = format!("{}.{case}.x{operations}", self.name().replace(' ', "-"));
                fs::create_dir_all(profiles)?;
                fs::write(profiles.join(name), dump.profile())?;
            }
            // The origin reads and writes its socket only from code that is not to be counted.
            ensure!(!dump.functions().contains("write"), "{case} counted more than its loop");
            if self == Self::Ucp {
                ucp::check_protocols(case, &dump.functions())?;
            }
            figures.insert(case, dump.each(operations.parse()?)?);
        }
        Ok(figures)
    }

    /// Gives what the origin printed. The two programs meet through files in `directory`.
    fn run(self, bench: &Bench, directory: &Path, cases: &[&str]) -> Result<String> {
        let program = if self == Self::Ucp { bench.ucp_counted()? } else { bench.ours_counted() };
        let nic = if self == Self::Bnxt { "bnxt-p7" } else { "mlx5" };
        let nics = if self == Self::TwoMlx5 { "2" } else { "1" };

        let mut target =
            Process::start(bench.emulate(nic, &program, &["target"]).arg(directory).arg(nics))?;
        target.await_text("ready")?;

        let mut command = counting(bench, nic, directory)?;
        command.arg(&program).arg("origin").arg(directory).arg(nics).args(cases);
        let (ours, theirs) = UnixStream::pair()?;
        let origin = Process::start_with_input(&mut command, OwnedFd::from(theirs))?;
        // It holds a copy of the origin's end of the socket, which would hide the origin's exit.
        drop(command);

        let served = Network { origin: origin.id(), target: target.id() }.serve(ours);
        if served.is_err() {
            origin.terminate()?;
        }
        target.terminate()?;
        let (_, complaints) = target.end()?;
        ensure!(!complaints.contains("ERROR"), "the target complained:\n{complaints}");
        let printed = origin.succeed()?;
        served.map(|()| printed)
    }
}

/// Callgrind, with the options for the functions that `bench/src/count/harness.rs` describes.
fn counting(bench: &Bench, nic: &str, directory: &Path) -> Result<Command> {
    let mut command = callgrind::command(bench, nic, directory)?;
    command.args(["--toggle-collect=skip_*", "--zero-before=case_begins"]);
    command.args(["--dump-before=case_ends", "--dump-instr=yes"]);
    // Callgrind counts whole blocks, and a doorbell's trap leaves its block half-way. A block of
    // one instruction is counted exactly.
    command.arg("--vex-guest-max-insns=1");
    // A thread that polls must not starve the one that it waits for.
    command.arg("--fair-sched=yes");
    Ok(command)
}
