//! What many connected peers cost one worker.

use anyhow::{Context, Result, ensure};
use bellpull::Path;

use crate::clock::{latency, throughput, time};
use crate::target::{self, Target};

fn resident_bytes() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("no VmRSS")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

pub fn run(peers: usize) -> Result<()> {
    let target = Target::start(Path::Rdma)?;
    let mut worker = target::open(Path::Rdma)?.worker()?;
    let mut ids = vec![worker.connect(target.address)?];
    let before = resident_bytes()?;
    let set_up = time(|| {
        (1..peers)
            .try_for_each(|_| worker.connect(target.address).map(|id| ids.push(id)))
            .map_err(Into::into)
    })?;
    let key = worker.peer(ids[0])?.look_up("memory")?;
    worker.peer(ids[0])?.send_message(b"go")?;

    let (mut turns, mut total) = (ids.iter().cycle(), 0);
    latency("add", 20_000, |count| {
        for &id in turns.by_ref().take(count as usize) {
            ensure!(worker.peer(id)?.fetch_add(&key, 0, 1).wait()? == total);
            total += 1;
        }
        Ok(())
    })?;
    throughput("empty", 200_000, |count| {
        for _ in 0..count {
            worker.progress();
        }
        Ok(())
    })?;
    println!("set_up {}", set_up / (peers - 1) as f64);
    println!("memory {}", (resident_bytes()? - before) / (peers - 1) as f64);
    Ok(())
}
