//! Runs a command in a Linux guest that has an RDMA NIC.
//!
//! ```text
//!   this process                       QEMU, with a stock kernel
//!     the host's files  ── 9p ───────►   under an overlay in the guest's memory
//!     stdout, stderr  ◄── virtio ports   the command
//!     `run`  ◄──────── a virtio port ─►  session.sh: ready, exited, tainted
//!     a `Card`  ◄────── vfio-user ────►  Linux's own driver
//!        └── the wire, one datagram for each frame ── the other guest's NIC
//! ```
//!
//! All of these are descriptors that QEMU inherits, and QEMU dies with this process. So a run has
//! nothing to clean up, and needs no signal handler.
//!
//! Use it through `bellpull vm`. Everything here is internal, and may change in any release.

mod cache;
mod command_line;
mod console;
mod debian;
mod initramfs;
mod kernel;
mod machine;
mod nic;
mod qemu;
mod relay;
mod run;
mod script;
mod socket;
mod sweeper;
#[doc(hidden)]
pub mod tool;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

#[doc(hidden)]
pub use kernel::offered_kernels;
#[doc(hidden)]
pub use nic::{Card, Nic, Port, Vendor};
#[doc(hidden)]
pub use run::run;
#[doc(hidden)]
pub use socket::serve;

/// Internal: what to run, and in what kind of guest.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Options {
    /// The program and its arguments. It runs as root, in the current directory.
    pub command: Vec<OsString>,
    /// Its variables, besides those that describe the guest.
    pub environment: Vec<(OsString, OsString)>,
    /// A series of Debian's, such as `6.1`, or the path of an image.
    pub kernel: Option<PathBuf>,
    /// The QEMU to use. By default the host's, or Debian's if that is too old.
    pub qemu: Option<PathBuf>,
    /// Whether DMA goes through an IOMMU.
    pub iommu: bool,
    /// How long the guests may run, from power-on.
    pub time_limit: Option<Duration>,
    /// Whether to show all of the kernel's console, as it comes.
    pub verbose: bool,
    /// Further modules to load at boot.
    pub modules: &'static [&'static str],
    /// The interface for a lone guest's rxe, in place of a dummy one.
    pub interface: Option<Interface>,
}

/// Internal: a network interface that the caller provides.
#[doc(hidden)]
#[derive(Debug)]
pub struct Interface {
    /// Its name.
    pub name: &'static str,
    /// The shell script that creates it, with the host's programs.
    pub script: &'static str,
}

/// A line on standard error. Unlike `eprintln!`, it does not panic when the reader has gone.
fn note(line: impl std::fmt::Display) {
    use std::io::Write;
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}
