//! The `bellpull` command.

mod emulate;

use std::process::ExitCode;

use clap::Parser;

/// RDMA in pure Rust.
#[derive(Parser)]
#[command(name = "bellpull", version)]
enum Command {
    /// Run an unmodified verbs program on a virtual NIC
    Emulate(emulate::Arguments),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Emulate(arguments) => emulate::run(arguments),
    }
}
