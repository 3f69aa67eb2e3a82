//! Timing, as `peers/bench.h` does it.

use std::time::Instant;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

/// Pins this thread, and those that it starts, to the `nth` of the CPUs that the parent may use.
pub fn pin(nth: usize) -> Result<()> {
    let allowed = match std::env::var("BENCH_CPUS") {
        Ok(list) => list.split(',').map(str::parse).collect::<Result<Vec<usize>, _>>()?,
        Err(_) => {
            let set = sched_getaffinity(Pid::from_raw(0))?;
            (0..CpuSet::count()).filter(|&cpu| set.is_set(cpu) == Ok(true)).collect()
        }
    };
    let mut set = CpuSet::new();
    set.set(allowed[nth % allowed.len()])?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

/// The nanoseconds that `work` takes.
pub fn time(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed().as_nanos() as f64)
}

pub fn percentile(samples: &mut [f64], fraction: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * fraction) as usize]
}

/// Prints the mean time of `count` operations, after a tenth as many to warm up.
pub fn throughput(case: &str, count: u64, mut run: impl FnMut(u64) -> Result<()>) -> Result<()> {
    run(count / 10)?;
    println!("{case} {}", time(|| run(count))? / count as f64);
    Ok(())
}

/// Prints the median and the 99.9th percentile of `count` operations, each timed alone.
pub fn latency(case: &str, count: u64, mut run: impl FnMut(u64) -> Result<()>) -> Result<()> {
    run(count / 10)?;
    let mut samples = (0..count).map(|_| time(|| run(1))).collect::<Result<Vec<_>>>()?;
    println!("{case} {}", percentile(&mut samples, 0.5));
    println!("{case}_tail {}", percentile(&mut samples, 0.999));
    Ok(())
}
