//! `cargo xtask oracle`: our code before judges that we did not write.
//!
//! Each module below [`GROUPS`] names lists its checks. A check gets a [`Lab`], and fails with an
//! error that holds what its programs printed.

mod accumulate;
mod cards;
mod dissector;
mod drivers;
mod emulated_cm;
mod emulation;
mod headers;
mod kernel;
mod lab;
mod nvmet;
pub mod packages;
pub mod process;
mod programs;
mod pyverbs;
mod rdma_cm;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};

use lab::Lab;

const GROUPS: &[fn() -> Vec<Check>] = &[
    emulation::checks,
    programs::checks,
    emulated_cm::checks,
    pyverbs::checks,
    headers::checks,
    dissector::checks,
    drivers::checks,
    accumulate::checks,
    kernel::checks,
];

/// The models, as `bellpull emulate` calls them.
const MODELS: [&str; 3] = ["mlx5", "bnxt-p5", "bnxt-p7"];

#[derive(clap::Args)]
pub struct Options {
    /// Print the names of the checks, and run none
    #[arg(long)]
    list: bool,

    /// Also run the slow checks, which CI leaves out
    #[arg(long)]
    all: bool,

    /// Build nothing, and take the programs from this directory, such as target/debug
    #[arg(long, value_name = "DIR")]
    built: Option<PathBuf>,

    /// Run only the checks whose names contain one of these, slow or not
    #[arg(value_name = "TEXT")]
    filters: Vec<String>,
}

struct Check {
    name: String,
    run: Box<Run>,
    is_slow: bool,
}

type Run = dyn Fn(&Lab) -> Result<()>;

impl Check {
    fn new(name: impl Into<String>, run: impl Fn(&Lab) -> Result<()> + 'static) -> Self {
        Self { name: name.into(), run: Box::new(run), is_slow: false }
    }

    /// Leaves it to `--all`, if it `is_slow`.
    fn slow_if(self, is_slow: bool) -> Self {
        Self { is_slow, ..self }
    }
}

pub fn run(options: &Options) -> Result<u8> {
    judge("oracle", GROUPS.iter().flat_map(|group| group()).collect(), options)
}

pub fn run_on_cards(options: &Options) -> Result<u8> {
    judge("cards", cards::checks(), options)
}

/// Returns 1 if any of the selected checks failed.
fn judge(task: &str, mut checks: Vec<Check>, options: &Options) -> Result<u8> {
    let Options { list, all, built, filters } = options;
    checks.retain(|check| match filters.is_empty() {
        true => *all || *list || !check.is_slow,
        false => filters.iter().any(|it| check.name.contains(it)),
    });
    ensure!(!checks.is_empty(), "no check has such a name; --list shows them");
    if *list {
        checks.iter().for_each(|check| println!("{}", check.name));
        return Ok(0);
    }

    ensure!(cfg!(target_arch = "x86_64"), "`bellpull emulate` and `bellpull vm` need x86-64");
    let lab = Lab::prepare(built.as_deref())?;
    let (start, mut failed) = (Instant::now(), Vec::new());
    for Check { name, run, .. } in &checks {
        let start = Instant::now();
        let outcome = run(&lab);
        let verdict = if outcome.is_ok() { "ok" } else { "FAILED" };
        println!("{verdict:6} {:5.1} s  {name}", start.elapsed().as_secs_f64());
        if let Err(error) = outcome {
            println!("{error:#}\n");
            failed.push(name);
        }
    }
    let (passed, seconds) = (checks.len() - failed.len(), start.elapsed().as_secs());
    println!("{task}: {passed} of {} checks passed in {seconds} s", checks.len());
    failed.iter().for_each(|name| println!("failed: {name}"));
    Ok(u8::from(!failed.is_empty()))
}
