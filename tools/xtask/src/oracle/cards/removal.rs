//! The card leaves while Bellpull moves data over it: first unbound from its driver, then taken off
//! the bus. Nothing may hang, nothing may stay pinned, and the card must work when it is back.
//! Linux itself warns of any object that is left when a device goes, and that fails the guest.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::{gid_index, vm_variable};
use crate::oracle::lab::Lab;
use crate::oracle::process::{self, Process, eventually, expect};
use crate::tool::{self, IP, RDMA};

pub fn run(lab: &Lab) -> Result<()> {
    let device = vm_variable("DEVICE")?;
    let card = Path::new("/sys/class/infiniband").join(&device).join("device").canonicalize()?;
    let driver = card.join("driver").canonicalize()?;
    let slot = card.file_name().and_then(|it| it.to_str()).context("the card has no address")?;
    let ways = [
        (driver.join("unbind"), driver.join("bind"), slot),
        (card.join("remove"), PathBuf::from("/sys/bus/pci/rescan"), "1"),
    ];

    let bellpull = |words: &str| {
        let mut command = Command::new(lab.built.join("bellpull"));
        command.args(words.split(' ')).args(["-d", &device]);
        // Longer than a process is waited for, so that no timeout can pass for the news.
        command.env("BELLPULL_TIMEOUT", "10min");
        command.env("BELLPULL_PATH", "rdma");
        command
    };
    let idle = pinned_pages()?;
    for (leave, come_back, word) in ways {
        let mut server = Process::start(&mut bellpull("serve --size 1M"))?;
        server.await_text("listening")?;
        let adder = Process::start(&mut bellpull("atomic localhost add 1 --repeat 1000000000"))?;
        let count = || -> Result<u64> {
            Ok(tool::text(&mut bellpull("atomic localhost add 0"))?.trim().parse()?)
        };
        let earlier = eventually(|| NonZero::new(count()?).context("the adder has not begun"))?;
        ensure!(count()? > earlier.get(), "the adder has stopped");
        ensure!(pinned_pages()? > idle, "the load has pinned nothing");

        fs::write(&leave, word).with_context(|| leave.display().to_string())?;
        // The adder may hear of the server's end before it hears of the device's.
        for (process, reason) in [(server, "has failed or was removed"), (adder, "bellpull: ")] {
            let (status, printed) = process.end()?;
            ensure!(status.code() == Some(1), "it ended with {status}:\n{printed}");
            expect(&printed, reason)?;
        }

        fs::write(&come_back, word).with_context(|| come_back.display().to_string())?;
        let address = format!("{}/24", vm_variable("ADDRESS")?);
        eventually(|| {
            tool::output(IP.command()?.args(["address", "add", &address, "dev", "eth0"]))
        })?;
        tool::output(IP.command()?.args(["link", "set", "eth0", "up"]))?;
        eventually(|| expect(&tool::text(RDMA.command()?.arg("link"))?, "state ACTIVE"))?;
        eventually(gid_index)?;
        let pinned = pinned_pages()?;
        ensure!(pinned <= idle, "{} has left {pinned} pages pinned, not {idle}", leave.display());
    }
    process::run(&mut bellpull("selftest")).map(drop)
}

fn pinned_pages() -> Result<i64> {
    // Each CPU otherwise keeps a part of the counts to itself for a second.
    fs::write("/proc/sys/vm/stat_refresh", "1")?;
    let statistics = fs::read_to_string("/proc/vmstat")?;
    let count = |name: &str| -> Result<i64> {
        let value = statistics.lines().find_map(|line| line.strip_prefix(name));
        Ok(value.context("the kernel does not count pins")?.trim().parse()?)
    };
    Ok(count("nr_foll_pin_acquired")? - count("nr_foll_pin_released")?)
}
