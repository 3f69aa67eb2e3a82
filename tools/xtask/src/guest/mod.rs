//! `cargo xtask guest`: the suites under a real kernel, on a host that has no RDMA.
//!
//! The guest is that of `bellpull vm`, with what the suites need besides.

pub mod suites;

use std::env;
use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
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

/// Some cases are for rxe0 whichever devices are named.
pub const NOT_ON_A_CARD: &[&str] = &["rxe"];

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
    let is_rxe = options.nic == "rxe";
    let job = match &options.command[..] {
        [] => {
            let mut skip = Vec::from_iter(options.skip.iter().map(String::as_str));
            skip.extend(if is_rxe { &[] } else { NOT_ON_A_CARD });
            suites::script(&options.test, options.filter.as_deref(), &skip)?
        }
        words => format!("exec {}", shlex::try_join(words.iter().map(String::as_str))?),
    };
    if is_rxe { on_rxe(options, &job) } else { on_a_card(options, &job) }
}

fn on_rxe(options: &Options, job: &str) -> Result<u8> {
    let vm = bellpull_vm::Options {
        command: command(job),
        environment: environment()?,
        kernel: options.kernel.clone(),
        iommu: options.iommu,
        time_limit: Some(Duration::from_secs(options.timeout.into())),
        verbose: options.verbose,
        modules: MODULES,
        interface: Some(Interface { name: "near", script: include_str!("wire.sh") }),
        qemu: None,
    };
    bellpull_vm::run(&vm, Nic::Rxe, None)
}

fn on_a_card(options: &Options, job: &str) -> Result<u8> {
    // Building the suites has built it too.
    if !options.command.is_empty() {
        show(cargo_here().args(["build", "--quiet", "--package=bellpull-cli"]))?;
    }
    let timeout = options.timeout.to_string();
    let kernel = options.kernel.as_ref().map(|kernel| format!("--kernel={}", kernel.display()));
    let flags = ["--nic", &options.nic, "--timeout", &timeout].into_iter().chain(kernel.as_deref());
    let flags = flags.chain(options.iommu.then_some("--iommu"));
    let flags = flags.chain(options.verbose.then_some("-v"));
    let mut bellpull = with_a_card(&Workspace::find()?.target.join("debug"), flags, job)?;
    Err(bellpull.exec()).context("cannot start bellpull")
}

/// The `bellpull vm` in the directory `built`, with these flags, around a shell script.
///
/// The cards are in that command. Linking them here would have every task build them.
pub fn with_a_card<'a>(
    built: &Path,
    flags: impl IntoIterator<Item = &'a str>,
    job: &str,
) -> Result<Command> {
    const FORGET_THE_HOSTS_VARIABLES: &str = r#"exec env -i $(env | grep ^BELLPULL_VM_) "$@""#;
    let variables =
        environment()?.into_iter().map(|(name, value)| [name, value].join("=".as_ref()));
    let mut bellpull = Command::new(built.join("bellpull"));
    bellpull.arg("vm").args(flags).args(["--", "sh", "-c", FORGET_THE_HOSTS_VARIABLES, "sh"]);
    bellpull.args(variables).args(command(job));
    Ok(bellpull)
}

/// Whose card a `--nic` is.
pub fn vendor(nic: &str) -> Vendor {
    if nic == "mlx5" { Vendor::Mlx5 } else { Vendor::Bnxt }
}

fn command(job: &str) -> Vec<OsString> {
    const PREAMBLE: &str = r#"
        echo 16 >/proc/sys/vm/nr_hugepages
        export BELLPULL_TEST_DEVICES="${BELLPULL_TEST_DEVICES:-$BELLPULL_VM_DEVICE}""#;
    ["sh", "-c", &format!("{PREAMBLE}\n{job}")].map(Into::into).into()
}

fn environment() -> Result<Vec<(OsString, OsString)>> {
    let ours = [("BELLPULL_TEST_GUEST", "1"), ("HOME", "/root"), ("LANG", "C.UTF-8")];
    let mut variables = Vec::from(ours.map(|(name, value)| (name.into(), value.into())));
    variables.push(("PATH".into(), env::join_paths(tool::search_path())?));
    variables.extend(env::vars_os().filter(|(name, _)| {
        INHERITED.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
    }));
    Ok(variables)
}
