//! The `bellpull` command.

mod address;
mod atomic;
mod bench;
mod client;
mod decode;
mod doctor;
mod emulate;
mod flags;
mod get;
mod info;
mod inventory;
mod model_flags;
mod output;
mod pattern;
mod put;
mod secret;
mod selftest;
mod serve;
mod sysfs;
mod target;
mod timing;
mod vm;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::filter::LevelFilter;

use crate::flags::Misuse;
use crate::output::ClosedPipe;

/// It goes in every report that someone may save.
const VERSION: &str = env!("CARGO_PKG_VERSION");

const NOTES: &str = "\
Start with `bellpull selftest`, which needs no NIC and no privilege.

The exit status is 0 on success, 1 if an operation or a check failed, and 2 for a wrong command line.";

/// RDMA in pure Rust: move data, and test, measure and diagnose devices
#[derive(Parser)]
#[command(name = "bellpull", version, after_help = NOTES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Log warnings and the chosen path; twice for debugging
    #[arg(short, long, global = true, action = clap::ArgAction::Count, display_order = 100)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Offer a zeroed region of memory to any number of clients
    Serve(serve::Arguments),
    /// Write a file into a server's region
    Put(put::Arguments),
    /// Read from a server's region to standard output
    Get(get::Arguments),
    /// Update a 64-bit word of a server's region, and print what it held
    Atomic(atomic::Arguments),
    /// List the devices, and say which would be chosen
    Info(info::Arguments),
    /// Find what is wrong with this host, or with the way to a peer
    Doctor(doctor::Arguments),
    /// Run and verify every operation on each device, against a second process
    Selftest(selftest::Arguments),
    /// Measure latency and bandwidth, and check the data
    Bench(bench::Arguments),
    /// Explain the mlx5 error CQEs in a log, or any mlx5 or bnxt WQE or CQE
    Decode(decode::Arguments),
    /// Run an unmodified verbs program on a virtual NIC
    Emulate(emulate::Arguments),
    /// Run a command in a Linux guest that has an RDMA NIC
    Vm(vm::Arguments),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(bellpull completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    let Arguments { command, verbose } = Arguments::parse();
    start_logging(verbose, &command);
    // An ignored signal would stay ignored in the program that `emulate` runs.
    if !matches!(command, Command::Emulate(_)) {
        survive_file_size_limit();
    }
    // A check that was cut short has not passed.
    let gives_verdict =
        matches!(command, Command::Selftest(_) | Command::Bench(_) | Command::Doctor(_));
    let result = match command {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Put(arguments) => put::run(&arguments),
        Command::Get(arguments) => get::run(&arguments),
        Command::Atomic(arguments) => atomic::run(&arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Doctor(arguments) => doctor::run(&arguments),
        Command::Selftest(arguments) => selftest::run(&arguments),
        Command::Bench(arguments) => bench::run(&arguments),
        Command::Decode(arguments) => decode::run(&arguments),
        Command::Emulate(arguments) => return emulate::run(arguments),
        Command::Vm(arguments) => return vm::run(arguments, verbose > 0),
        Command::Completions { shell } => complete(shell),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<ClosedPipe>() => {
            ExitCode::from(if gives_verdict { ClosedPipe::STATUS } else { 0 })
        }
        Err(error) => {
            output::note(format_args!("bellpull: {error:#}"));
            ExitCode::from(if error.is::<Misuse>() { 2 } else { 1 })
        }
    }
}

/// Makes a write beyond `ulimit -f` fail with an error that can be shown, and not end the process.
fn survive_file_size_limit() {
    use nix::sys::signal::{SigHandler, Signal, signal};
    // SAFETY: ignoring a signal runs no handler. It fails only for one that cannot be ignored.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }.ok();
}

/// A client's failure is its one line of error, which the library's warning would only repeat.
fn start_logging(verbose: u8, command: &Command) {
    let level = match (verbose, command) {
        (0, Command::Emulate(_)) => return,
        (0, Command::Serve(_) | Command::Vm(_)) => LevelFilter::WARN,
        (0, _) => LevelFilter::ERROR,
        (1, _) => LevelFilter::INFO,
        _ => LevelFilter::DEBUG,
    };
    let log = tracing_subscriber::fmt().with_writer(io::stderr).with_max_level(level);
    let log = log.with_target(false).log_internal_errors(false);
    if io::stderr().is_terminal() { log.without_time().init() } else { log.init() }
}

fn complete(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "bellpull", &mut script);
    output::write(&script)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        <super::Arguments as clap::CommandFactory>::command().debug_assert();
    }
}
