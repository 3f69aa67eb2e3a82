//! RPC of 32 bytes each way between two processes, as `peers/rpc.c` has it on UCX.
//!
//! A client starts its own server, and prints `case figure` for each case.

mod bulk;
mod call;
#[expect(dead_code, reason = "the cases here run for a time, and not for a count")]
#[path = "../clock.rs"]
mod clock;
mod engine;
mod load;
mod server;
mod tasks;
mod verbs;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["poll", path] => engine::poll(path.parse()?),
        ["crowd", peers] => engine::crowd(peers.parse()?),
        ["tasks", path] => tasks::run(path.parse()?),
        ["bulk", connections] => bulk::run(connections.parse()?),
        ["verbs"] => verbs::run(),
        ["serve", "verbs"] => verbs::serve(),
        ["serve", path, peers] => engine::serve(path.parse()?, peers.parse()?),
        _ => bail!("run this through `cargo xtask bench rpc`"),
    }
}
