//! Reads hex as one entry after another, in a format that the user has named.

use bellpull_base::ErrorExt;
use bellpull_hw_specs::mlx5::SEND_WQE_BB;

use super::Format;
use super::hex::Run;
use super::reader::{Findings, Found};

/// More than any entry can claim to take.
const ENOUGH: usize = 4096;
const ROW: usize = 16;

#[derive(Debug)]
pub(super) struct Series {
    format: Format,
    bytes: Vec<u8>,
    /// The line of each byte.
    lines: Vec<u64>,
}

impl Series {
    pub fn new(format: Format) -> Self {
        Self { format, bytes: Vec::new(), lines: Vec::new() }
    }

    pub fn line(&mut self, number: u64, line: &str, runs: Vec<Run>, found: &mut Findings) {
        let is_heading = runs.is_empty() && line.contains(char::is_alphanumeric);
        let is_whole = || self.format.decode(&self.bytes).is_ok();
        if runs.first().is_some_and(|run| run.offset == Some(0)) || (is_heading && is_whole()) {
            self.finish(found);
        }
        for run in runs {
            // "dump wqe at 0x…" and its like end in a number that is not part of the dump.
            if run.certain
                || !self.bytes.is_empty()
                || !line.contains(|c: char| c > 'f' && c != 'x')
            {
                self.bytes.extend(run.bytes);
                self.lines.resize(self.bytes.len(), number);
            }
        }
        while self.bytes.len() >= ENOUGH {
            self.take(found);
        }
    }

    pub fn finish(&mut self, found: &mut Findings) {
        while !self.bytes.is_empty() {
            self.take(found);
        }
    }

    fn take(&mut self, found: &mut Findings) {
        let line = self.lines[0];
        // No WQE starts with zeroes, which are padding or an unused part of the ring.
        let unit = if self.format == Format::BnxtCqe { 2 * ROW } else { ROW };
        let len = if self.bytes.iter().take(unit).all(|&byte| byte == 0) {
            unit
        } else {
            match self.format.decode(&self.bytes) {
                Ok(entry) => {
                    let in_blocks = matches!(self.format, Format::Mlx5Wqe | Format::Mlx5Datagram);
                    let block = if in_blocks { SEND_WQE_BB } else { ROW };
                    let len = entry.len.next_multiple_of(block);
                    found.push_back(Ok(Found { line, entry }));
                    len
                }
                Err(error) => {
                    found.push_back(Err(error.about(format_args!("line {line}"))));
                    self.bytes.len()
                }
            }
        };
        let len = len.min(self.bytes.len());
        self.bytes.drain(..len);
        self.lines.drain(..len);
    }
}
