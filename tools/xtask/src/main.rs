//! Development tasks, run as `cargo xtask TASK`.

mod aarch64;
mod api;
mod barriers;
mod bench;
mod bindings;
mod fuzz;
mod guest;
mod halo;
mod loom;
mod oracle;
mod package;
mod releases;
mod sanitize;
mod soak;
mod suite;
mod tool;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// Development tasks for the Bellpull workspace.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build for aarch64, check its barriers, and run the tests under qemu-user
    Aarch64(aarch64::Options),
    /// Check the public Rust, C and Go interfaces against their snapshots
    Api(api::Options),
    /// Check the drivers' barriers and store widths in a disassembled release build
    Barriers(barriers::Options),
    /// Measure Bellpull beside rdma-core, UCX and Open MPI
    Bench(bench::Options),
    /// Lint the C and Go bindings, and run them against a Rust peer
    Bindings,
    /// Run the suites and unmodified programs under Linux's own drivers, on virtual cards
    Cards(oracle::Options),
    /// Build the fuzz targets, and run each for a while
    Fuzz(fuzz::Options),
    /// Generate the C header
    Header,
    /// Build and install the C library, its header and its pkg-config file
    Install(bindings::install::Options),
    /// Package the crates, and install and use them outside the checkout
    Package(package::Options),
    /// Boot a Linux guest with a NIC up, and run the device suites or a command in it
    Guest(guest::Options),
    /// Run the halo example under mpirun in two network namespaces, and then kill a rank
    Halo(halo::Options),
    /// Try what threads share in every order that the memory model allows
    Loom,
    /// Check the drivers and the models against the vendors' own code
    Oracle(oracle::Options),
    /// Check that this checkout and each earlier release work with each other
    Releases(releases::Options),
    /// Run the tests under AddressSanitizer, with nightly Rust
    Sanitize(sanitize::Options),
    /// Mix operations, connections and kills, and fail unless memory and descriptors stay flat
    Soak(soak::Options),
}

/// The status when the task itself fails, as with `env` and `timeout`.
const TASK_FAILED: u8 = 125;

fn main() -> ExitCode {
    let status = match Task::parse() {
        Task::Aarch64(options) => aarch64::run(&options),
        Task::Api(options) => api::run(&options),
        Task::Barriers(options) => barriers::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Bindings => bindings::run(),
        Task::Cards(options) => oracle::run_on_cards(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Header => bindings::header::run(),
        Task::Install(options) => bindings::install::run(&options),
        Task::Package(options) => package::run(&options),
        Task::Guest(options) => guest::run(&options),
        Task::Halo(options) => halo::run(&options),
        Task::Loom => loom::run(),
        Task::Oracle(options) => oracle::run(&options),
        Task::Releases(options) => releases::run(&options),
        Task::Sanitize(options) => sanitize::run(&options),
        Task::Soak(options) => soak::run(&options),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        TASK_FAILED
    }))
}
