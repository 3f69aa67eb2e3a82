//! Test programs that a task builds in its own way, and then runs by itself.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::oracle::process::Process;
use crate::tool;

/// A suite that takes this long has hung.
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Suite {
    /// Its package's folder and, unless it is the library's own, its target: `tests/engine`.
    pub name: String,
    directory: PathBuf,
    executable: PathBuf,
}

/// One start of a suite.
pub struct Run {
    pub title: String,
    pub command: Command,
    /// Otherwise it may have no tests, or be an example that checks its own result.
    must_count: bool,
}

/// Narrows a task to the part that is being worked on.
#[derive(clap::Args)]
pub struct Selection {
    /// Run only the suites whose titles contain this; may be repeated
    #[arg(long, value_name = "TEXT")]
    suite: Vec<String>,
}

/// Builds what a `cargo test` command would run, but for its doctests.
pub fn build(cargo_test: &mut Command, root: &Path) -> Result<Vec<Suite>> {
    cargo_test.args([
        "--locked",
        "--no-run",
        "--quiet",
        "--message-format=json-render-diagnostics",
    ]);
    let messages = tool::text(cargo_test.stderr(Stdio::inherit()))?;
    let mut suites: Vec<_> = messages.lines().filter_map(|line| Suite::parse(line, root)).collect();
    suites.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(suites)
}

impl Suite {
    /// The suite that one of cargo's messages announces, if it does.
    fn parse(message: &str, root: &Path) -> Option<Self> {
        let message: Value = serde_json::from_str(message).ok()?;
        let executable =
            message["executable"].as_str().filter(|_| message["profile"]["test"] == true)?;
        let directory = Path::new(message["manifest_path"].as_str()?).parent()?;
        let (target, folder) = (&message["target"], directory.strip_prefix(root).ok()?.display());
        let name = match target["kind"][0].as_str()? {
            "bin" | "example" | "test" => format!("{folder}/{}", target["name"].as_str()?),
            _ => folder.to_string(),
        };
        Some(Self { name, directory: directory.into(), executable: executable.into() })
    }

    /// In its package's folder, as cargo would start it.
    pub fn run(&self, runner: Option<&Path>) -> Run {
        let mut command = Command::new(runner.unwrap_or(&self.executable));
        command.args(runner.map(|_| &self.executable)).current_dir(&self.directory);
        Run { title: self.name.clone(), command, must_count: false }
    }
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.suite.is_empty()
    }

    pub fn apply(&self, mut runs: Vec<Run>) -> Result<Vec<Run>> {
        let titles: Vec<_> = runs.iter().map(|run| &run.title).collect();
        for text in &self.suite {
            ensure!(titles.iter().any(|it| it.contains(text)), "{text} is in none of {titles:?}");
        }
        runs.retain(|run| {
            self.is_everything() || self.suite.iter().any(|it| run.title.contains(it))
        });
        Ok(runs)
    }
}

impl Run {
    /// Narrows it by a filter, which must leave a test.
    pub fn only(mut self, filter: &[&str]) -> Self {
        if !filter.is_empty() {
            self.title += &format!(" ({})", filter.join(" "));
        }
        self.command.args(filter);
        Self { must_count: true, ..self }
    }

    /// Returns how many tests passed, and what it printed.
    fn finish(mut self) -> Result<(u32, String)> {
        let (status, printed) = Process::start(&mut self.command)?.allow(PATIENCE).end()?;
        ensure!(status.success(), "{:?} failed ({status})\n{printed}", self.command);
        let count = passed(&printed).unwrap_or(0);
        ensure!(count > 0 || !self.must_count, "{:?} ran no test\n{printed}", self.command);
        Ok((count, printed))
    }
}

/// Runs them in order, some at once. Returns 1 if any failed, or there is none.
pub fn run_all(runs: Vec<Run>, at_once: usize) -> Result<u8> {
    let (start, pending) = (Instant::now(), Mutex::new(runs.into_iter()));
    let next = || pending.lock().ok()?.next();
    let work = || Vec::from_iter(std::iter::from_fn(next).map(report));
    let counts = thread::scope(|scope| {
        let workers: Vec<_> = (0..at_once).map(|_| scope.spawn(work)).collect();
        workers.into_iter().map(|worker| worker.join().ok()).collect::<Option<Vec<_>>>()
    });
    let counts = counts.context("a thread has panicked")?.concat();
    let (tests, failed): (u32, _) =
        (counts.iter().flatten().sum(), counts.iter().filter(|count| count.is_none()).count());
    let (all, seconds) = (counts.len(), start.elapsed().as_secs());
    println!("{} of {all} suites passed, with {tests} tests, in {seconds} s", all - failed);
    Ok(u8::from(failed > 0 || all == 0))
}

/// Prints a run's verdict and the tests that it ignored. Returns its count, if it passed.
fn report(run: Run) -> Option<u32> {
    let (start, title) = (Instant::now(), run.title.clone());
    let outcome = run.finish();
    let seconds = start.elapsed().as_secs_f64();
    match &outcome {
        Ok((count, printed)) => {
            let ignored = printed.lines().filter(|line| line.contains("... ignored"));
            let ignored: String = ignored.map(|line| format!("\n    {line}")).collect();
            println!("ok     {seconds:5.1} s {count:5} tests  {title}{ignored}");
        }
        Err(error) => println!("FAILED {seconds:5.1} s              {title}\n{error:#}\n"),
    }
    outcome.ok().map(|(count, _)| count)
}

fn passed(printed: &str) -> Option<u32> {
    let summary = printed.lines().rev().find_map(|line| line.strip_prefix("test result: ok. "))?;
    summary.split_once(" passed")?.0.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suite_passes_only_by_its_status_and_a_test() {
        let verdict = |count: u32, status: u8| {
            let mut command = Command::new("sh");
            command
                .arg("-c")
                .arg(format!("echo 'test result: ok. {count} passed;'; exit {status}"));
            run_all(vec![Run { title: "sh".into(), command, must_count: true }], 2).unwrap()
        };
        assert_eq!([verdict(3, 0), verdict(0, 0), verdict(3, 1)], [0, 1, 1]);
    }
}
