//! `verbs::cm` in the guest, against peers that know nothing of Bellpull: librdmacm's `rping`, and
//! the kernel's NVMe-oF target. Both are on rxe. Our end is on rxe too, or on `soft` across the wire.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::Check;
use super::kernel::{FAR, NEAR, in_the_peer};
use super::lab::{Lab, Library};
use super::nvmet::{self, SERIAL, SUBSYSTEM};
use super::process::{self, Process, expect};
use crate::tool::{self, RDMA};

const ROUNDS: usize = 4;
const BLOCK: usize = 4096;

pub fn guest_checks() -> Vec<Check> {
    let mut checks = Vec::new();
    for (device, ipv4, ipv6) in [("rxe0", NEAR, "2001:db8::1"), ("soft", FAR, "2001:db8::2")] {
        checks.push(Check::new(format!("guest: rping {device}"), move |lab| {
            rping(lab, device, [ipv4, NEAR])
                .and_then(|()| rping(lab, device, [ipv6, "2001:db8::1"]))
        }));
        checks.push(Check::new(format!("guest: nvme {device}"), move |lab| nvme(lab, device)));
    }
    checks
}

/// One of our examples, where `device` is the one that it must find for itself.
fn example(lab: &Lab, name: &str, device: &str) -> Result<Command> {
    let program = lab.built.join("examples").join(name);
    let mut command = if device == "soft" { in_the_peer(program)? } else { Command::new(program) };
    command.env_remove("BELLPULL_DEVICE");
    Ok(command)
}

/// Each is the other's server in turn, with pings of several packets.
fn rping(lab: &Lab, device: &str, [our_address, their_address]: [&str; 2]) -> Result<()> {
    let rounds = ROUNDS.to_string();
    let shared = ["-V", "-S", "10000", "-C", &rounds];
    let ours = |role, address| -> Result<Command> {
        let mut command = example(lab, "rping", device)?;
        command.args([role, "-a", address]).args(shared);
        Ok(command)
    };
    let theirs = |role, address| {
        // The newer `rping` can hang at its exit, if an event comes as it destroys its ID.
        let mut command = Command::new(lab.program(Library::Debian, "rping"));
        command.args([role, "-v", "-a", address]).args(shared);
        command
    };
    // It can exit with 0 after a failure, but prints each ping only once it has checked it.
    let check = |ours: &str, theirs: &str| {
        let pings = theirs.matches("ping data: ").count();
        ensure!(pings == ROUNDS, "rping printed {pings} pings of {ROUNDS}:\n{theirs:.2000}");
        expect(ours, &format!("{device}: {ROUNDS} pings"))
    };

    let mut server = Process::start(&mut ours("-s", our_address)?)?;
    server.await_text("listening")?;
    let client = process::run(&mut theirs("-c", our_address))?;
    check(&server.succeed()?, &client)?;

    let mut server = Process::start(&mut theirs("-s", their_address))?;
    server.await_listening(|| is_listening().unwrap_or(false))?;
    let client = process::run(&mut ours("-c", their_address)?)?;
    check(&client, &server.succeed()?)
}

/// Whether the kernel has a listener on `rping`'s port.
pub fn is_listening() -> Result<bool> {
    let ids = tool::text(RDMA.command()?.args(["resource", "show", "cm_id"]))?;
    Ok(ids.lines().any(|id| id.contains("LISTEN") && id.contains(":7174")))
}

/// The file behind the target shows that the right block was written, and no other.
fn nvme(lab: &Lab, device: &str) -> Result<()> {
    let disk = nvmet::export(NEAR, 16 * BLOCK).context("cannot set up the NVMe target")?;
    let address = format!("{NEAR}:{}", nvmet::PORT);
    let printed = process::run(example(lab, "nvme", device)?.args([&address, SUBSYSTEM, "7"]))?;
    expect(&printed, &format!("model Linux, serial {SERIAL}"))?;
    expect(&printed, &format!("16 blocks of {BLOCK} bytes"))?;

    let mut expected = vec![0; 7 * BLOCK];
    expected.extend(format!("block 7, by {device}\n").bytes().cycle().take(BLOCK));
    expected.resize(16 * BLOCK, 0);
    ensure!(fs::read(disk)? == expected, "the disk does not hold what was written:\n{printed}");
    Ok(())
}
