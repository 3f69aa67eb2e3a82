//! `cargo xtask guest`: a real kernel's Soft-RoCE, on a host that has no RDMA.
//!
//! The guest is a stock kernel under QEMU. It has no disk and no NIC. It sees the host's files
//! through 9p under an overlay in its own memory, so it may write anywhere and changes nothing.

mod initramfs;
mod job;
mod kernel;
mod machine;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::tool;
use kernel::Kernel;

#[derive(clap::Args)]
pub struct Options {
    /// Boot this ROOT/boot/vmlinuz-VERSION, with the modules in ROOT/lib/modules/VERSION
    /// [default: Debian's, downloaded once]
    #[arg(long, env = "BELLPULL_GUEST_KERNEL", value_name = "IMAGE")]
    kernel: Option<PathBuf>,

    /// Stop the guest after this long, with status 124
    #[arg(long, default_value_t = 900, value_name = "SECONDS")]
    timeout: u32,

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
    ensure!(cfg!(target_arch = "x86_64"), "the guest runs the host's programs, and is x86-64");
    for needed in [tool::QEMU, tool::BUSYBOX, tool::MODPROBE, tool::IP, tool::TC, tool::RDMA] {
        needed.path()?;
    }
    let kernel = match &options.kernel {
        Some(image) => Kernel::at(image)?,
        None => Kernel::debian()?,
    };
    let job = match &options.command[..] {
        [] => job::suites(&options.test, options.filter.as_deref(), &options.skip)?,
        command => job::command(command)?,
    };

    let scratch = tempfile::tempdir().context("cannot make a temporary directory")?;
    let initramfs = initramfs::build(&kernel, &job, scratch.path())?;
    let limit = Duration::from_secs(options.timeout.into());
    machine::run(&kernel, &initramfs, scratch.path(), limit)
}
