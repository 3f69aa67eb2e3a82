//! `cargo xtask aarch64`: builds the workspace for aarch64, reads its barriers, and runs its tests
//! under qemu-user, with pages of 4 and of 64 KiB.
//!
//! An emulated core keeps the host's order of memory accesses, so the tests cannot miss a barrier.
//! That is left to the disassembly, and to loom.

mod plan;
mod toolchain;

use anyhow::{Context, Result, ensure};

use crate::suite::{self, Run, Selection, Suite};
use crate::{barriers, tool};
use plan::{LARGE_PAGES, Part, QUICK, QUICK_COUNTS, SKIPS, SMALL_PAGES, Skip};
use toolchain::Toolchain;

#[derive(clap::Args)]
pub struct Options {
    /// Run the whole of each suite, on every device and with both sizes of page
    #[arg(long)]
    full: bool,

    #[command(flatten)]
    selection: Selection,
}

/// The workspace's suites, built for aarch64.
struct Emulated {
    toolchain: Toolchain,
    suites: Vec<Suite>,
}

/// Returns 1 if any test failed.
pub fn run(Options { full, selection }: &Options) -> Result<u8> {
    let toolchain = Toolchain::install()?;
    if selection.is_everything() {
        println!("{}", barriers::check(&toolchain.hot_paths()?)?);
    }
    let build = ["test", "--workspace", "--profile=emulated"];
    let targets = if *full { &[] } else { plan::QUICK_TARGETS };
    let suites = suite::build(toolchain.cargo().args(build).args(targets), &toolchain.root)?;
    let emulated = Emulated { toolchain, suites };

    let is_built = |skip: &&Skip| *full || emulated.find(skip.suite).is_ok();
    SKIPS.iter().filter(is_built).try_for_each(|skip| emulated.announce(skip))?;
    let runs = if *full { emulated.full()? } else { emulated.quick()? };
    suite::run_all(selection.apply(runs)?, 2)
}

impl Emulated {
    fn full(&self) -> Result<Vec<Run>> {
        let both = |suite| [SMALL_PAGES, LARGE_PAGES].map(|size| self.whole(suite, size));
        self.suites.iter().flat_map(both).collect()
    }

    fn quick(&self) -> Result<Vec<Run>> {
        let short = self.suites.iter().filter(|it| QUICK.iter().all(|part| part.suite != it.name));
        let short = short.map(|suite| self.whole(suite, SMALL_PAGES));
        let parts = QUICK.iter().map(|part| self.part(part));
        let mut runs = parts.chain(short).collect::<Result<Vec<_>>>()?;
        for run in &mut runs {
            run.command.envs(QUICK_COUNTS);
        }
        Ok(runs)
    }

    fn whole(&self, suite: &Suite, page_size: u32) -> Result<Run> {
        let mut run = suite.run(Some(&self.toolchain.runner(page_size)?));
        run.title += &format!(", {} KiB pages", page_size >> 10);
        let skips = SKIPS.iter().filter(|skip| skip.suite == suite.name);
        run.command.args(skips.flat_map(|skip| ["--skip", skip.test]));
        Ok(run)
    }

    fn part(&self, &Part { suite, page_size, devices, filter }: &Part) -> Result<Run> {
        let mut run = self.whole(self.find(suite)?, page_size)?.only(filter);
        if let Some(devices) = devices {
            run.title += &format!(", on {devices}");
            run.command.env("BELLPULL_TEST_DEVICES", devices);
        }
        Ok(run)
    }

    /// Says what is left out and why. An entry must not outlive its test.
    fn announce(&self, Skip { suite, test, reason }: &Skip) -> Result<()> {
        let mut list = self.find(suite)?.run(Some(&self.toolchain.runner(SMALL_PAGES)?));
        let names = tool::text(list.command.arg("--list"))?;
        ensure!(names.contains(test), "{suite} has no test {test} to skip");
        println!("SKIPPED {suite} {test}: {reason}");
        Ok(())
    }

    fn find(&self, name: &str) -> Result<&Suite> {
        let suite = self.suites.iter().find(|suite| suite.name == name);
        suite.with_context(|| format!("there is no suite {name}"))
    }
}
