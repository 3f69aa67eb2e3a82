//! Running a program under Callgrind, and reading what it counted.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::bench::runner::Bench;
use crate::tool::VALGRIND;

/// What Callgrind wrote out at one moment.
pub struct Dump {
    text: String,
    /// The option that asked for it.
    pub trigger: String,
    instructions: f64,
}

impl Dump {
    fn parse(text: String) -> Result<Self> {
        let field = |label| {
            let value = text.lines().find_map(|line| line.strip_prefix(label));
            value.with_context(|| format!("a dump of Callgrind's has no {label:?}"))
        };
        let trigger = field("desc: Trigger: ")?.to_owned();
        Ok(Self { instructions: field("totals: ")?.trim().parse()?, trigger, text })
    }

    /// The instructions for each of the operations that it stands for.
    pub fn each(&self, operations: f64) -> Result<f64> {
        let each = self.instructions / operations;
        ensure!(each >= 1.0, "Callgrind counted nothing for {}", self.trigger);
        Ok(each)
    }

    /// The dump, for `callgrind_annotate`. That would take the cost of a call which began before
    /// the counting for the caller's own, so such calls are left out.
    pub fn profile(&self) -> String {
        let (mut lines, mut profile) = (self.text.lines(), String::new());
        while let Some(line) = lines.next() {
            if line.starts_with("calls=0 ") {
                lines.next();
            } else {
                profile.extend([line, "\n"]);
            }
        }
        profile
    }

    /// The functions in which any instruction was counted.
    pub fn functions(&self) -> BTreeSet<&str> {
        let (mut functions, mut function) = (BTreeSet::new(), "");
        let mut lines = self.text.lines();
        while let Some(line) = lines.next() {
            if let Some(name) = line.strip_prefix("fn=") {
                function = name;
            } else if line.starts_with("calls=") {
                // The next line has the callee's cost.
                lines.next();
            } else if line.starts_with(|first: char| first.is_ascii_digit()) {
                functions.insert(function);
            }
        }
        functions
    }
}

/// Callgrind on an emulated NIC, counting inside the functions whose names start with `count_`.
/// Add any further options, and then the program.
pub fn command(bench: &Bench, nic: &str, directory: &Path) -> Result<Command> {
    let mut command = bench.emulate(nic, &VALGRIND.path()?, &["--tool=callgrind"]);
    command.args(["--toggle-collect=count_*", "--compress-strings=no", "--compress-pos=no"]);
    // The handler of a doorbell's trap reads the registers, so they must be up to date.
    command.args(["--px-default=allregs-at-mem-access", "--px-file-backed=allregs-at-mem-access"]);
    command.arg(format!("--callgrind-out-file={}/dump", directory.display()));
    Ok(command)
}

/// The dumps that were asked for, in order.
pub fn dumps(directory: &Path) -> Result<Vec<Dump>> {
    let paths = (1..).map(|number| directory.join(format!("dump.{number}")));
    let read = |path: PathBuf| Dump::parse(fs::read_to_string(path)?);
    paths.take_while(|path| path.exists()).map(read).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_that_only_calls_counted_code_is_not_counted_itself() {
        let text = "desc: Trigger: x\nfn=main\ncfn=count_put\ncalls=0 0x20 0\n0x10 0 96\n\
                    fn=count_put\n0x20 0 96\ntotals: 96\n";
        let dump = Dump::parse(text.into()).unwrap();
        assert_eq!(dump.functions(), ["count_put"].into());
        assert_eq!(dump.each(32.0).unwrap(), 3.0);
        assert!(!dump.profile().contains("0x10") && dump.profile().contains("0x20 0 96"));
    }
}
