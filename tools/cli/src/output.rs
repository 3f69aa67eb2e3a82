//! Standard output and error. Unlike `println!`, nothing here panics when a reader has gone.

use std::fmt::{self, Display};
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Nobody reads standard output any more.
#[derive(Debug)]
pub struct ClosedPipe;

impl ClosedPipe {
    /// What a shell reports of a process that SIGPIPE has killed.
    pub const STATUS: u8 = 141;
}

impl Display for ClosedPipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ClosedPipe {}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => Err(ClosedPipe.into()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn line(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes())
}

/// A line on standard error.
pub fn note(text: impl Display) {
    io::stderr().write_all(format!("{text}\n").as_bytes()).ok();
}

/// A bar for `len` bytes. Like any, it shows only if standard error is a terminal.
pub fn byte_bar(len: usize) -> ProgressBar {
    bar(len, "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")
}

/// A bar for `len` pieces of work, the present one of which is its message.
pub fn step_bar(len: usize) -> ProgressBar {
    bar(len, "{msg:28} {wide_bar} {pos}/{len}")
}

/// `4096` as `4 KiB`. What is no whole multiple of a unit stays in bytes.
pub fn size(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|&(shift, _)| bytes > 0 && bytes.trailing_zeros() >= shift);
    let (shift, name) = unit.unwrap_or((0, "B"));
    format!("{} {name}", bytes >> shift)
}

fn bar(len: usize, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates are well formed");
    ProgressBar::new(len as u64).with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A time to three figures, in the unit that suits it.
pub fn time(time: Duration) -> String {
    let (value, unit) = match time.as_nanos() as f64 {
        ns @ ..999.5 => return format!("{ns} ns"),
        ns @ ..999.5e3 => (ns / 1e3, "µs"),
        ns @ ..999.5e6 => (ns / 1e6, "ms"),
        ns => (ns / 1e9, "s"),
    };
    format!("{} {unit}", figures(value))
}

/// A number with at least three significant figures.
pub fn figures(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 6.0) } else { 0.0 };
    format!("{value:.*}", decimals as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_keep_three_figures() {
        let shown = [0, 35, 1_234, 56_789, 999_600, 12_345_678_901].map(Duration::from_nanos);
        let expected = ["0 ns", "35 ns", "1.23 µs", "56.8 µs", "1.000 ms", "12.3 s"];
        assert_eq!(shown.map(time), expected);
    }
}
