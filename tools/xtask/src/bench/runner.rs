//! Building both sides' programs, and running them in turn.

use std::collections::HashMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::timed::{Runs, median};
use crate::oracle::{packages, process};
use crate::tool::{self, CC, MPICC};
use crate::workspace::{cargo_here, show};

/// A number for each case that a program reports.
#[derive(Default)]
pub struct Figures(HashMap<String, f64>);

pub struct Bench {
    release: PathBuf,
    conda: PathBuf,
    /// The two CPUs to which programs pin themselves.
    cpus: String,
    runs: u8,
}

impl Bench {
    pub fn build() -> Result<()> {
        let packages = ["--package=bellpull-cli", "--package=bellpull-bench"];
        show(cargo_here().args(["build", "--quiet", "--release"]).args(packages))
    }

    /// Apart from the others, since its features would change the engine whose instructions are counted.
    pub fn build_rpc() -> Result<()> {
        let program = ["--package=bellpull-bench", "--features=rpc", "--bin=bellpull-rpc"];
        show(cargo_here().args(["build", "--quiet", "--release"]).args(program))
    }

    pub fn prepare(runs: u8) -> Result<Self> {
        let program = env::current_exe()?;
        let target =
            program.ancestors().nth(2).context("this program is not in a target directory")?;

        let allowed = sched_getaffinity(Pid::from_raw(0))?;
        let cpus: Vec<_> =
            (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).collect();
        let cpus = format!("{},{}", cpus[0], cpus[1 % cpus.len()]);
        let conda = packages::conda_forge(&target.join("oracle"))?;
        Ok(Self { release: target.join("release"), conda, cpus, runs })
    }

    pub fn ours(&self) -> PathBuf {
        self.release.join("bellpull-bench")
    }

    /// The program whose instructions are counted for the engine's rows.
    pub fn ours_counted(&self) -> PathBuf {
        self.release.join("bellpull-count")
    }

    /// The same loops on UCP.
    pub fn ucp_counted(&self) -> Result<PathBuf> {
        self.compile(CC.command()?, "count/main", "count", &["-lucp", "-luct", "-lucs"])
    }

    pub fn ours_rpc(&self) -> PathBuf {
        self.release.join("bellpull-rpc")
    }

    pub fn ucx_rpc(&self) -> Result<PathBuf> {
        self.compile(CC.command()?, "rpc", "rpc", &["-lucp", "-lucs"])
    }

    /// The two builds of the libibverbs program.
    pub fn verbs(&self) -> Result<[PathBuf; 2]> {
        let build = |name, api| self.compile(CC.command()?, "verbs", name, &[api, "-libverbs"]);
        Ok([build("verbs-wr", "-DEXTENDED=1")?, build("verbs-post", "-DEXTENDED=0")?])
    }

    /// `level` is `uct` or `ucp`.
    pub fn ucx(&self, level: &str) -> Result<PathBuf> {
        self.compile(CC.command()?, level, level, &[&format!("-l{level}"), "-lucs"])
    }

    pub fn mpi(&self) -> Result<PathBuf> {
        self.compile(MPICC.command()?, "mpi", "mpi", &[])
    }

    /// A program that names libraries gets conda-forge's.
    fn compile(
        &self,
        mut compiler: Command,
        source: &str,
        name: &str,
        flags: &[&str],
    ) -> Result<PathBuf> {
        let source =
            Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../../bench/peers/{source}.c"));
        let program = self.release.join(format!("peer-{name}"));
        compiler
            .args(["-O3", "-Wall", "-Wextra", "-Werror", "-fno-plt", "-o"])
            .args([&program, &source]);
        if !flags.is_empty() {
            let conda = self.conda.display();
            compiler.arg(format!("-isystem{conda}/include")).arg(format!("-L{conda}/lib"));
            compiler.arg(format!("-Wl,-rpath,{conda}/lib")).args(flags);
        }
        tool::output(&mut compiler).map(|_| program)
    }

    pub fn command(&self, program: &Path, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).env("BENCH_CPUS", &self.cpus);
        command
    }

    /// `program` on an emulated NIC, which is a model and any options.
    pub fn emulate(&self, nic: &str, program: &Path, arguments: &[&str]) -> Command {
        let mut command = self.command(&self.release.join("bellpull"), &["emulate"]);
        command.args(nic.split(' ')).arg("--").arg(program).args(arguments);
        command
    }

    /// Runs the commands in turn, again and again. Every other round goes backwards, so that a drift
    /// in the host's speed favours none of them.
    pub fn interleave<const N: usize>(&self, mut commands: [Command; N]) -> Result<[Runs; N]> {
        let mut runs = std::array::from_fn(|_| Runs::default());
        let mut turns: Vec<_> = commands.iter_mut().zip(&mut runs).collect();
        for _ in 0..self.runs {
            for (command, runs) in &mut turns {
                runs.0.push(Figures::medians(&process::run(command)?));
            }
            turns.reverse();
        }
        Ok(runs)
    }

    pub fn runs(&self) -> u8 {
        self.runs
    }
}

impl Figures {
    /// From lines of a case and a number. Other lines are a library's chatter.
    pub fn medians(printed: &str) -> Self {
        let mut samples = HashMap::<_, Vec<f64>>::new();
        for (case, number) in printed.lines().filter_map(|line| line.split_once(' ')) {
            samples.entry(case.to_owned()).or_default().extend(number.trim().parse::<f64>());
        }
        samples.retain(|_, samples| !samples.is_empty());
        Self(samples.into_iter().map(|(case, samples)| (case, median(&samples))).collect())
    }

    pub fn insert(&mut self, case: &str, figure: f64) {
        self.0.insert(case.to_owned(), figure);
    }

    pub fn get(&self, case: &str) -> Result<f64> {
        self.0.get(case).copied().with_context(|| format!("no figure was reported for {case}"))
    }

    /// The lesser of the two for each case that either has.
    pub fn best(mut self, other: Self) -> Self {
        for (case, figure) in other.0 {
            self.0.entry(case).and_modify(|known| *known = known.min(figure)).or_insert(figure);
        }
        self
    }
}
