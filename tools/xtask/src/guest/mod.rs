//! `cargo xtask guest`: the suites under a real kernel, on a host that has no RDMA.
//!
//! The guest is that of `bellpull vm`, with what the suites need besides.

mod suites;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use bellpull_vm::{Interface, Nic, Vendor};

use crate::tool;
use crate::workspace::{Workspace, cargo_here, show};

/// What the suites and the oracle use beside rxe. Loading them later would be slower, and unsafe
/// under QEMU 7.2.
const MODULES: &[&str] = &["veth", "macvlan", "sch_netem", "sch_tbf", "nvmet_rdma"];

/// Variables that start like this follow the job into the guest.
const INHERITED: [&str; 3] = ["BELLPULL_", "RUST_", "PROPTEST_"];

const RESERVE_HUGE_PAGES: &str = "echo 16 >/proc/sys/vm/nr_hugepages";

#[derive(clap::Args)]
pub struct Options {
    /// The guest's NIC
    #[arg(long, default_value = "rxe", value_parser = ["rxe", "mlx5", "bnxt-p5", "bnxt-p7"])]
    nic: String,

    /// Boot this series of Debian's, or this ROOT/boot/vmlinuz-VERSION [default: 6.12]
    #[arg(long, env = "BELLPULL_GUEST_KERNEL", value_name = "KERNEL")]
    kernel: Option<PathBuf>,

    /// Pass DMA through an IOMMU
    #[arg(long)]
    iommu: bool,

    /// Stop the guest after this long, with status 124
    #[arg(long, default_value_t = 900, value_name = "SECONDS")]
    timeout: u32,

    /// Show the kernel's whole console
    #[arg(short, long)]
    verbose: bool,

    /// Run only this test target; may be repeated
    #[arg(long, value_name = "NAME", conflicts_with = "command")]
    test: Vec<String>,

    /// Run only the tests whose names contain this
    #[arg(long, value_name = "TEXT", conflicts_with = "command")]
    filter: Option<String>,

    /// Leave out the tests whose names contain this; may be repeated
    #[arg(long, value_name = "TEXT", conflicts_with = "command")]
    skip: Vec<String>,

    /// Run this, as root in the current directory, in place of the suites
    #[arg(last = true)]
    command: Vec<String>,
}

/// Returns the exit status of the job in the guest.
pub fn run(options: &Options) -> Result<u8> {
    tool::IP.path().and(tool::TC.path())?;
    let vendor = match &*options.nic {
        "rxe" => None,
        "mlx5" => Some(Vendor::Mlx5),
        _ => Some(Vendor::Bnxt),
    };
    let job = match &options.command[..] {
        [] => {
            // Some cases are for rxe0 whichever devices are named.
            let skip = options.skip.iter().map(String::as_str).chain(vendor.map(|_| "rxe0"));
            suites::script(&options.test, options.filter.as_deref(), &Vec::from_iter(skip))?
        }
        words => format!("exec {}", shlex::try_join(words.iter().map(String::as_str))?),
    };
    let vm = bellpull_vm::Options {
        command: ["sh", "-c", &format!("{RESERVE_HUGE_PAGES}\n{job}")].map(Into::into).into(),
        environment: environment(vendor.map_or("rxe0", Vendor::device))?,
        kernel: options.kernel.clone(),
        iommu: options.iommu,
        time_limit: Some(Duration::from_secs(options.timeout.into())),
        verbose: options.verbose,
        modules: MODULES,
        interface: Some(Interface { name: "near", script: include_str!("wire.sh") }),
        qemu: None,
    };
    match vendor {
        None => bellpull_vm::run(&vm, Nic::Rxe, None),
        Some(_) => with_a_card(options, vm),
    }
}

/// The cards are in the `bellpull` command. Linking them here would have every task build them.
fn with_a_card(options: &Options, vm: bellpull_vm::Options) -> Result<u8> {
    // Building the suites has built it too.
    if !options.command.is_empty() {
        show(cargo_here().args(["build", "--quiet", "--package=bellpull-cli"]))?;
    }
    let mut bellpull = Command::new(Workspace::find()?.target.join("debug/bellpull"));
    bellpull.args(["vm", "--nic", &options.nic, "--timeout", &options.timeout.to_string()]);
    if let Some(kernel) = &options.kernel {
        bellpull.arg("--kernel").arg(kernel);
    }
    bellpull.args(options.iommu.then_some("--iommu")).args(options.verbose.then_some("-v"));
    let variables =
        vm.environment.into_iter().map(|(name, value)| [name, value].join("=".as_ref()));
    bellpull.args(["--", "env", "-i"]).args(variables).args(vm.command);
    Err(bellpull.exec()).context("cannot start bellpull")
}

fn environment(device: &str) -> Result<Vec<(OsString, OsString)>> {
    let ours = [
        ("BELLPULL_TEST_DEVICES", device),
        ("BELLPULL_TEST_GUEST", "1"),
        ("HOME", "/root"),
        ("LANG", "C.UTF-8"),
    ];
    let mut variables = Vec::from(ours.map(|(name, value)| (name.into(), value.into())));
    variables.push(("PATH".into(), env::join_paths(tool::search_path())?));
    variables.extend(env::vars_os().filter(|(name, _)| {
        INHERITED.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }));
    Ok(variables)
}
