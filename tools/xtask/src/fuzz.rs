//! `cargo xtask fuzz`: builds the targets in `fuzz/` as cargo-fuzz would, but on stable Rust too.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, bail, ensure};

use crate::workspace::{Workspace, cargo, show};

#[derive(clap::Args)]
pub struct Options {
    /// The targets to run [default: all]
    targets: Vec<String>,
    /// How long to run each
    #[arg(long, default_value_t = 60, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Start from this seed and no corpus, and keep none
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    seed: Option<u32>,
    /// Run one target on this input, and nothing else
    #[arg(long, value_name = "FILE", requires = "targets")]
    replay: Option<PathBuf>,
    /// Build with AddressSanitizer, on the nightly toolchain
    #[arg(long)]
    asan: bool,
    /// Check the targets' source with rustfmt and clippy
    #[arg(long, conflicts_with = "asan")]
    lint: bool,
}

/// Counts the edges that an input takes, and shows libFuzzer what it is compared with.
const INSTRUMENTATION: [&str; 6] = [
    "--cfg=fuzzing",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

const TUNING: [&str; 4] = [
    // Waits are on a virtual clock, so only a loop takes this long.
    "-timeout=60",
    // Enough for a hundred steps, and allowed from the start.
    "-max_len=2048",
    "-len_control=0",
    // With this many edges, weighing the rare ones takes a third of the time.
    "-entropic=0",
];

pub fn run(options: &Options) -> Result<u8> {
    let workspace = Workspace::find()?;
    let home = &workspace.root.join("fuzz");
    let known = list_targets(home)?;
    if let Some(unknown) = options.targets.iter().find(|name| !known.contains(name)) {
        bail!("there is no fuzz target {unknown:?}; there are {}", known.join(", "));
    }
    let targets = if options.targets.is_empty() { &known } else { &options.targets };
    let programs = &build(home, &workspace.target, options)?;

    if let Some(input) = &options.replay {
        let [target] = &targets[..] else { bail!("--replay takes one target") };
        let status = Command::new(programs.join(target)).args(TUNING).arg(input).status()?;
        return Ok(u8::from(!status.success()));
    }
    let queue = Mutex::new(targets.iter());
    let next = || queue.lock().ok()?.next();
    let work = || {
        let errors =
            std::iter::from_fn(next).filter_map(|it| fuzz(home, programs, it, options).err());
        errors.inspect(|error| eprintln!("{error:#}")).count()
    };
    let cores = thread::available_parallelism()?.get();
    let failures: usize = thread::scope(|scope| {
        let workers = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        workers.into_iter().map(|worker| worker.join().unwrap_or(1)).sum()
    });
    Ok(u8::from(failures > 0))
}

fn list_targets(home: &Path) -> Result<Vec<String>> {
    let files = fs::read_dir(home.join("fuzz_targets"))?.flatten();
    let mut names =
        Vec::from_iter(files.flat_map(|file| Some(file.path().file_stem()?.to_str()?.to_owned())));
    names.sort();
    Ok(names)
}

/// Returns the directory of the programs.
fn build(home: &Path, target: &Path, options: &Options) -> Result<PathBuf> {
    // With a platform named, the flags do not reach build scripts and macros.
    let platform = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let directory = target.join(if options.asan { "fuzz-asan" } else { "fuzz" });
    let (mut command, mut flags) = (cargo(home), INSTRUMENTATION.to_vec());
    if options.asan {
        command = Command::new("rustup");
        command.args(["run", "nightly", "cargo"]).current_dir(home);
        flags.extend(["-Zsanitizer=address", "--cfg=asan"]);
    }
    if options.lint {
        show(cargo(home).args(["fmt", "--check"]))?;
        // As `cargo clippy` does, but within the build, so that nothing is compiled twice.
        command.env("RUSTC_WORKSPACE_WRAPPER", "clippy-driver").env("CLIPPY_ARGS", "-Dwarnings");
    }
    command.args(["build", "--bins", "--profile=quick", "--target", &platform]);
    command.arg("--target-dir").arg(&directory);
    show(command.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))?;
    Ok(directory.join(platform).join("quick"))
}

fn fuzz(home: &Path, programs: &Path, target: &str, options: &Options) -> Result<()> {
    let [corpus, artifacts] = ["corpus", "artifacts"].map(|name| home.join(name).join(target));
    fs::create_dir_all(&artifacts)?;
    let mut command = Command::new(programs.join(target));
    command.args(TUNING).arg(format!("-max_total_time={}", options.seconds));
    command.arg(format!("-artifact_prefix={}/", artifacts.display()));
    match options.seed {
        Some(seed) => command.arg(format!("-seed={seed}")),
        None => fs::create_dir_all(&corpus).map(|()| command.arg(corpus))?,
    };
    let path = programs.join(target).with_extension("log");
    let status = command.stderr(File::create(&path)?).status()?;

    let log = String::from_utf8_lossy(&fs::read(path)?).into_owned();
    // What follows the last line of progress is libFuzzer's report.
    let progress = log.rfind(" cov: ").and_then(|at| log[..at].rfind('#'));
    let last = &log[progress.unwrap_or(0)..];
    ensure!(
        status.success(),
        "{last}\nfuzz: {target} ... FAILED; `cargo xtask fuzz {target} --replay FILE` repeats it"
    );
    let (inputs, edges) =
        summary(last).with_context(|| format!("{target} has no coverage: {last}"))?;
    println!("fuzz: {target} ... ok ({inputs} inputs, {edges} edges)");
    Ok(())
}

/// Reads a line such as `#4096 DONE cov: 812 ft: 2200 …`.
fn summary(line: &str) -> Option<(u64, u64)> {
    match Vec::from_iter(line.split_whitespace().take(4))[..] {
        [inputs, "DONE", "cov:", edges] => Some((inputs[1..].parse().ok()?, edges.parse().ok()?)),
        _ => None,
    }
}
