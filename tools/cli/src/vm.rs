//! `bellpull vm`.

use std::env;
use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use bellpull::verbs::Fault;
use bellpull_models::{Model, ModelOptions, pci};
use bellpull_vm::{Card, Options, Port, Vendor};

use crate::flags::{self, Misuse};
use crate::model_flags::ModelFlags;
use crate::output;

/// The status when the guest or its kernel fails, as with `env` and `timeout`.
const VM_FAILED: u8 = 125;

const NOTES: &str = "\
The command runs as root, in this directory, with this environment and no input. It sees the host's
files, and what it writes is lost with the guest. With -v, the kernel's whole console is shown.

  BELLPULL_VM_GUEST    0, or 1 in the second guest
  BELLPULL_VM_DEVICE   the RDMA device
  BELLPULL_VM_ADDRESS  this guest's IPv4 address
  BELLPULL_VM_PEER     the other guest's

The first NIC that is a model gets the faults and the capture. `remove` is timed from the command's
start, and the other faults from when Linux's driver starts the NIC.

The exit status is the command's. It is 124 if time ran out, and 125 if the guest failed or its
kernel had an oops or a warning.

Example:
  bellpull vm --nic rxe -- bellpull selftest";

#[derive(clap::Args)]
#[command(after_help = NOTES)]
pub struct Arguments {
    /// The guest's NIC
    #[arg(long)]
    nic: Nic,

    /// Run the command in a second guest too, which has this NIC on the same wire
    #[arg(long, value_name = "NIC")]
    peer: Option<Nic>,

    /// A series of Debian's, such as 6.1, or an image at ROOT/boot/vmlinuz-VERSION [default: 6.12]
    #[arg(long)]
    kernel: Option<PathBuf>,

    /// Pass DMA through an IOMMU
    #[arg(long)]
    iommu: bool,

    /// Stop this long after power-on
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    timeout: Option<Duration>,

    /// The qemu-system-x86_64 to use [default: the host's, or Debian's if that is too old]
    #[arg(long, value_name = "PROGRAM")]
    qemu: Option<PathBuf>,

    /// Boot nothing: serve the NIC on this socket, and print the arguments for your own QEMU
    #[arg(long, value_name = "PATH")]
    #[arg(conflicts_with_all = ["peer", "kernel", "iommu", "timeout", "qemu", "command"])]
    socket: Option<PathBuf>,

    #[command(flatten)]
    model: ModelFlags,

    /// A program of the host's, and its arguments
    #[arg(last = true, required_unless_present = "socket", value_name = "COMMAND")]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Nic {
    /// The kernel's Soft-RoCE
    Rxe,
    /// ConnectX-5
    Mlx5,
    /// Broadcom Thor
    BnxtP5,
    /// Broadcom Thor2
    BnxtP7,
}

pub fn run(arguments: Arguments, verbose: bool) -> ExitCode {
    ExitCode::from(vm(arguments, verbose).unwrap_or_else(|error| {
        output::note(format_args!("bellpull vm: {error:#}"));
        if error.is::<Misuse>() { 2 } else { VM_FAILED }
    }))
}

fn vm(arguments: Arguments, verbose: bool) -> Result<u8> {
    let Arguments { nic, peer, kernel, iommu, timeout, qemu, socket, model, command } = arguments;
    if nic == Nic::Rxe && peer.is_none_or(|peer| peer == Nic::Rxe) && model != Default::default() {
        bail!(Misuse(
            "rxe is no model: it has no --loss, --seed, --pcap, --variant or --faults".into()
        ));
    }
    let mut model = model.options().map_err(|error| Misuse(error.to_string()))?;
    let (nic, peer) = (nic.build(&mut model), peer.map(|peer| peer.build(&mut model)));

    match (socket, nic) {
        (None, nic) => {
            let (environment, time_limit) = (env::vars_os().collect(), timeout);
            let options = Options {
                command,
                environment,
                kernel,
                qemu,
                iommu,
                time_limit,
                verbose,
                ..Options::default()
            };
            bellpull_vm::run(&options, nic, peer)
        }
        (Some(_), bellpull_vm::Nic::Rxe) => {
            bail!(Misuse("rxe is part of the guest's kernel, so --socket cannot serve it".into()))
        }
        (Some(_), bellpull_vm::Nic::Card(Card { removal: Some(_), .. })) => {
            bail!(Misuse("with --socket, only your guest can remove the NIC".into()))
        }
        (Some(path), bellpull_vm::Nic::Card(card)) => bellpull_vm::serve(card, &path).map(|()| 0),
    }
}

impl Nic {
    /// A model takes the faults and the capture, and leaves the other options for the next too.
    fn build(self, remaining: &mut ModelOptions) -> bellpull_vm::Nic {
        let (model, vendor) = match self {
            Self::Rxe => return bellpull_vm::Nic::Rxe,
            Self::Mlx5 => (Model::Mlx5, Vendor::Mlx5),
            Self::BnxtP5 => (Model::BnxtP5, Vendor::Bnxt),
            Self::BnxtP7 => (Model::BnxtP7, Vendor::Bnxt),
        };
        let mut options = remaining.clone();
        (remaining.faults, remaining.capture) = (Vec::new(), None);
        remaining.seed = remaining.seed.wrapping_add(1);

        // A card cannot take itself off the bus, so the run does that, by the command's clock.
        let removals = options.faults.extract_if(.., |(_, fault)| *fault == Fault::Removal);
        let removal = removals.map(|(time, _)| time).min();
        let jumbo_frames = options.jumbo_frames;
        let serve = Box::new(move |Port { mac, wire }, listener| {
            pci::serve(model, &options, pci::Port { mac, wire }, listener)
        });
        bellpull_vm::Nic::Card(Card { vendor, jumbo_frames, removal, serve })
    }
}
