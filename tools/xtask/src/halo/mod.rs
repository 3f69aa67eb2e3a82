//! `cargo xtask halo`: the halo example under Open MPI's `mpirun`, on two make-believe hosts.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::tool;
use crate::workspace::cargo_here;

const CLUSTER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/halo/cluster.sh");
/// Far less than a team's own timeout, so that only a noticed death ends a run within it.
const SECONDS: &str = "60";
const STEPS: u64 = 200;
/// The size of the row that a rank sends to each neighbour at each step.
const ROW: u64 = 2048;

#[derive(clap::Args)]
pub struct Options {
    /// Run this build of the example, and build none
    #[arg(long, value_name = "PROGRAM")]
    built: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<u8> {
    for needed in [tool::MPIRUN, tool::IP] {
        needed.path()?;
    }
    let example = options.built.clone().map_or_else(build, Ok)?;
    check_result(&launch(&example, "none", STEPS)?)?;
    check_death(&launch(&example, "2", u64::MAX)?)?;
    println!("halo: passed");
    Ok(0)
}

/// Builds with the features that `cargo test --workspace` has, so that its work is found done.
fn build() -> Result<PathBuf> {
    tool::output(cargo_here().args(["build", "--quiet", "--workspace", "--example=halo"]))?;
    Ok(env::current_exe()?.with_file_name("examples/halo"))
}

/// Returns all that the job printed. Its namespaces, and every process in them, end with it.
fn launch(example: &Path, victim: &str, steps: u64) -> Result<String> {
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", SECONDS, "unshare", "--map-root-user", "--net", "--pid"]);
    command.args(["--mount-proc", "--kill-child", "sh", CLUSTER, victim]);
    command.arg(example).arg(steps.to_string()).stdin(Stdio::null());
    command.env("PATH", env::join_paths(tool::search_path())?);
    let output = command.output().context("cannot start timeout")?;
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    print!("{printed}");
    ensure!(output.status.success(), "the job failed or hung ({})", output.status);
    Ok(printed)
}

/// The rest of the line that starts with `start`.
fn line<'a>(printed: &'a str, start: &str) -> Result<&'a str> {
    let found = printed.lines().find_map(|line| line.strip_prefix(start));
    found.with_context(|| format!("no line starts with {start:?}"))
}

fn check_result(printed: &str) -> Result<()> {
    for rank in 0..4 {
        line(printed, &format!("rank {rank} reaches rank {} by p2p", rank ^ 1))?;
        let why = line(printed, &format!("rank {rank} reaches rank {} by rdma", 3 - rank))?;
        ensure!(why.contains("network namespace"), "rank {rank} gives a wrong reason: {why}");
        let traffic = line(printed, &format!("rank {rank} matches the serial result:"))?;
        let bytes: Vec<u64> = traffic.split(' ').flat_map(str::parse).collect();
        ensure!(
            matches!(bytes[..], [p2p, rdma] if p2p.min(rdma) >= STEPS * ROW),
            "rank {rank} did not send its rows on both paths:{traffic}"
        );
        line(printed, &format!("rank {rank} ended with status 0"))?;
    }
    Ok(())
}

fn check_death(printed: &str) -> Result<()> {
    line(printed, "rank 2 was killed")?;
    for rank in [0, 1, 3] {
        let status = line(printed, &format!("rank {rank} ended with status "))?;
        ensure!(status == "1", "rank {rank} ended with status {status}, and not with an error");
    }
    let errors: Vec<_> = printed.lines().filter(|line| line.starts_with("halo: ")).collect();
    ensure!(errors.len() == 3, "{} of the 3 survivors reported an error", errors.len());
    ensure!(errors.iter().any(|error| error.contains("rank 2")), "no error names rank 2");
    Ok(())
}
