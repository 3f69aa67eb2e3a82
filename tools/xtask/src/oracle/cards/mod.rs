//! `cargo xtask cards`: Linux's own `mlx5_ib` and `bnxt_re` as judges, on the virtual cards.
//!
//! On the host, a check is one boot. Some of its jobs run this task again, in the guest.

mod pair;
mod removal;

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use shlex::try_join;

use super::Check;
use super::kernel::is_guest;
use super::lab::Lab;
use super::process::{Process, expect};
use crate::guest::{self, suites};
use Job::{Differential, Pair, Quick, QuickWithout, Removal, Suites};

/// A boot that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(1800);

/// The words after `bellpull vm --nic`, and what runs there.
type Boot = (&'static str, &'static [Job]);

/// The differential test has boots of its own, since the refusals that it provokes would hide others.
const IN_CI: &[Boot] = &[
    ("mlx5", &[Quick, Removal]),
    ("mlx5", &[Differential]),
    ("bnxt-p7", &[Quick, Removal]),
    ("bnxt-p7", &[Differential]),
];

const SLOW: &[Boot] = &[
    ("bnxt-p5", &[Quick, Removal]),
    ("bnxt-p5", &[Differential]),
    ("mlx5", &[Suites]),
    ("bnxt-p5", &[Suites]),
    ("bnxt-p7", &[Suites]),
    ("mlx5 --iommu", &[Quick, Removal]),
    ("bnxt-p7 --iommu", &[Quick, Removal]),
    ("mlx5 --variant vf", &[Quick]),
    ("mlx5 --variant infiniband", &[QuickWithout("::cm::", "it has no IP address")]),
    ("mlx5 --peer mlx5", &[Pair]),
    ("bnxt-p7 --peer bnxt-p7", &[Pair]),
    ("mlx5 --peer bnxt-p5", &[Pair]),
    ("mlx5 --peer bnxt-p7", &[Pair]),
    ("bnxt-p5 --peer rxe", &[Pair]),
];

#[derive(Clone, Copy)]
enum Job {
    /// `selftest`, a file there and back, a shared counter, and the conformance suite.
    Quick,
    /// The same, but for the cases whose names hold this, and the reason.
    QuickWithout(&'static str, &'static str),
    /// Every suite that uses a device, and the services among the examples.
    Suites,
    /// The same commands, to the driver and to our model of it.
    Differential,
    Removal,
    Pair,
}

pub fn checks() -> Vec<Check> {
    if is_guest() {
        return vec![
            Check::new("guest: pair", pair::run),
            Check::new("guest: removal", removal::run),
        ];
    }
    let check = |machine: &'static str, jobs: &'static [Job]| {
        let names = Vec::from_iter(jobs.iter().map(|job| job.name()));
        Check::new(format!("{machine}: {}", names.join(", ")), move |lab| boot(lab, machine, jobs))
    };
    let quick = IN_CI.iter().map(|(machine, jobs)| check(machine, jobs));
    let slow = SLOW.iter().map(|(machine, jobs)| check(machine, jobs).slow_if(true));
    let kernels = Check::new("every kernel", every_kernel).slow_if(true);
    quick.chain(slow).chain([kernels]).collect()
}

/// Each series that Debian offers today, with a card of each vendor. The newest gets every NIC.
fn every_kernel(lab: &Lab) -> Result<()> {
    let kernels = bellpull_vm::offered_kernels()?;
    let [_, .., newest] = &kernels[..] else { bail!("apt offers only {kernels:?}") };
    let mut failed = Vec::new();
    for kernel in kernels.iter().rev() {
        let nics = ["mlx5", "bnxt-p7", "bnxt-p5", "rxe"];
        for &nic in &nics[..if kernel == newest { 4 } else { 2 }] {
            let machine = format!("{nic} --kernel {kernel}");
            println!("       {machine}");
            let outcome = match (nic, kernel.as_str()) {
                ("bnxt-p7", "6.1") => {
                    println!("       NOT RUN: Debian builds this kernel without bnxt_re");
                    continue;
                }
                (_, "6.1") => boot(lab, &machine, &[QuickWithout("dma_buf", "it has no udmabuf")]),
                ("rxe", _) => on_rxe(kernel),
                _ => boot(lab, &machine, &[Quick]),
            };
            if let Err(error) = outcome {
                println!("{error:#}\n");
                failed.push(machine);
            }
        }
    }
    ensure!(failed.is_empty(), "these failed: {failed:?}");
    Ok(())
}

/// The suites of the quick job, in the guest that has a wire for rxe's cases.
fn on_rxe(kernel: &str) -> Result<()> {
    let mut xtask = Command::new(env::current_exe()?);
    xtask.args(["guest", "--kernel", kernel, "--test=command", "--test=conformance"]);
    let (status, printed) = Process::start(&mut xtask)?.allow(PATIENCE).end()?;
    ensure!(status.success(), "the guest failed ({status})\n{printed}");
    Ok(())
}

fn boot(lab: &Lab, machine: &str, jobs: &[Job]) -> Result<()> {
    let nic = machine.split(' ').next().unwrap_or(machine);
    let mut script = String::from("export BELLPULL_TEST_DEVICES=$BELLPULL_VM_DEVICE\n");
    for job in jobs {
        script += &format!("({}\n) || exit\n", job.script(lab, nic)?);
    }
    let flags = ["--nic"].into_iter().chain(machine.split(' '));
    let mut vm = guest::with_a_card(&lab.built, flags, &script)?;
    let (status, printed) = Process::start(&mut vm)?.allow(PATIENCE).end()?;
    ensure!(status.success(), "the guest failed ({status})\n{printed}");
    jobs.iter().flat_map(|job| job.proofs()).try_for_each(|text| expect(&printed, text))?;
    let is_provoked = |line: &str| jobs.iter().any(|job| job.provokes(line));
    let logged =
        printed.lines().filter(|line| line.contains("Z ERROR ") || line.contains("Z  WARN "));
    let complaints = Vec::from_iter(logged.filter(|line| !is_provoked(line)));
    ensure!(complaints.is_empty(), "the card has found fault:\n{}", complaints.join("\n"));

    let is_summary = |line: &&str| line.contains("test result") || line.contains("compared");
    printed.lines().filter(is_summary).for_each(|line| println!("       {line}"));
    Ok(())
}

impl Job {
    fn name(self) -> &'static str {
        match self {
            Quick | QuickWithout(..) => "quick",
            Suites => "suites",
            Differential => "differential",
            Removal => "removal",
            Pair => "pair",
        }
    }

    fn script(self, lab: &Lab, nic: &str) -> Result<String> {
        let (built, device) = (lab.built.to_string_lossy(), guest::vendor(nic).device());
        let this_task = |check| -> Result<String> {
            let xtask = env::current_exe()?;
            Ok(try_join([&*xtask.to_string_lossy(), "cards", check, "--built", &built])?)
        };
        let quick = |without: Option<&str>| {
            let skip = Vec::from_iter(["_by_p2p", "bench::"].into_iter().chain(without));
            suites::script(&["command", "conformance"].map(String::from), Some(device), &skip)
        };
        match self {
            Quick => quick(None),
            QuickWithout(cases, why) => {
                println!("       NOT RUN: {cases}, since {why}");
                quick(Some(cases))
            }
            Suites => suites::script(&[], None, guest::NOT_ON_A_CARD),
            Differential => {
                let program = format!("{built}/kernel-differential");
                Ok(try_join([&*program, device, &format!("{nic}-model")])?)
            }
            Removal => this_task("guest: removal"),
            Pair => this_task("guest: pair"),
        }
    }

    /// Whether it is meant to make the card log this line.
    fn provokes(self, line: &str) -> bool {
        match self {
            Quick | QuickWithout(..) | Suites => line.contains("is overrun"),
            Differential => line.contains(" WARN ") && line.contains("is refused"),
            Removal | Pair => false,
        }
    }

    /// What it must have printed. A filter that selects nothing would otherwise pass.
    fn proofs(self) -> &'static [&'static str] {
        match self {
            Quick | QuickWithout(..) => {
                &["selftest::passes", "a_large_file", "four_adders", "transfers::write"]
            }
            Suites => &["selftest::passes", "transfers::write", "/rdma::messages::", "keys::"],
            Differential => &["commands compared"],
            Removal | Pair => &["1 of 1 checks passed"],
        }
    }
}

/// One of the variables that `bellpull vm` sets in its guest.
fn vm_variable(name: &str) -> Result<String> {
    Ok(env::var(format!("BELLPULL_VM_{name}"))?)
}

/// The index of the RoCE v2 GID that holds this guest's IPv4 address.
fn gid_index() -> Result<String> {
    let port = Path::new("/sys/class/infiniband").join(vm_variable("DEVICE")?).join("ports/1");
    let has = |folder: &str, index: &str, text| {
        fs::read_to_string(port.join(folder).join(index)).is_ok_and(|it| it.contains(text))
    };
    let is_it = |index: &String| {
        has("gids", index, ":0000:ffff:") && has("gid_attrs/types", index, "RoCE v2")
    };
    (0..8).map(|index| index.to_string()).find(is_it).context("no GID has the IPv4 address")
}
