//! Turns text, however it was saved or pasted, into plain lines of a bounded length.

use std::collections::VecDeque;
use std::io::{self, BufReader, Read};

use bellpull_base::ErrorExt;

use super::hex::{Rows, Run};
use super::log::Log;
use super::series::Series;
use super::{Entry, Format};
use crate::{Error, Result};

/// A longer line is cut at its next space, or at twice this.
const LONG_LINE: usize = 1 << 16;

/// How JSON, syslog and web pages spell the end of a line and a space.
const SPELLINGS: [(&str, &str); 10] = [
    ("\\n", "\n"),
    ("#012", "\n"),
    ("<br>", "\n"),
    ("<br/>", "\n"),
    ("<br />", "\n"),
    ("\\r", " "),
    ("\\t", " "),
    ("^M", " "),
    ("&nbsp;", " "),
    ("&gt;", ">"),
];

/// An entry, and where [`find`] found it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Found {
    /// The line on which it starts, counting from 1.
    pub line: u64,
    /// What it says.
    pub entry: Entry,
}

pub(super) type Findings = VecDeque<Result<Found>>;

/// Finds entries in text of any length, reading it as they are asked for.
///
/// With no `format` it picks out the mlx5 error CQEs that libmlx5, Linux and DPDK log, and passes
/// over everything else. With one, all hex is taken for such entries, in the order of memory.
///
/// An incomplete entry is an error of the kind [`Malformed`](crate::ErrorKind::Malformed) that
/// says what is missing, and the search goes on. A failure to read ends it.
pub fn find(text: impl Read, format: Option<Format>) -> impl Iterator<Item = Result<Found>> {
    let mut search = match format {
        None | Some(Format::Mlx5Cqe) => Search::Log(Log::new(format.is_some())),
        Some(format) => Search::Series(Series::new(format)),
    };
    let mut lines = Some(Lines { bytes: BufReader::new(text).bytes(), number: 1, after_cr: false });
    let (mut rows, mut found) = (Rows::default(), Findings::new());
    std::iter::from_fn(move || {
        while found.is_empty() {
            match lines.as_mut()?.next() {
                Ok(Some((number, text))) => {
                    for line in plain(&text).lines() {
                        search.line(number, line, rows.read(line), &mut found);
                    }
                }
                end => {
                    search.finish(&mut found);
                    found.extend(end.err().map(|cause| Err(Error::os("read", cause))));
                    lines = None;
                }
            }
        }
        found.pop_front()
    })
}

enum Search {
    Log(Log),
    Series(Series),
}

impl Search {
    fn line(&mut self, number: u64, line: &str, runs: Vec<Run>, found: &mut Findings) {
        match self {
            Self::Log(log) => log.line(number, line, runs, found),
            Self::Series(series) => series.line(number, line, runs, found),
        }
    }

    fn finish(&mut self, found: &mut Findings) {
        match self {
            Self::Log(log) => log.finish(found),
            Self::Series(series) => series.finish(found),
        }
    }
}

struct Lines<R> {
    bytes: io::Bytes<BufReader<R>>,
    number: u64,
    after_cr: bool,
}

impl<R: Read> Lines<R> {
    /// The next line and its number. Without its zeroes, hex in UTF-16 is hex in ASCII.
    fn next(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        let (number, mut line) = (self.number, Vec::new());
        for byte in self.bytes.by_ref().filter(|byte| !matches!(byte, Ok(0))) {
            let byte = byte?;
            let after_cr = std::mem::replace(&mut self.after_cr, byte == b'\r');
            match byte {
                b'\n' if after_cr => {}
                b'\n' | b'\r' => {
                    self.number += 1;
                    return Ok(Some((number, line)));
                }
                b' ' if line.len() >= LONG_LINE => break,
                _ if line.len() >= 2 * LONG_LINE => break,
                _ => line.push(byte),
            }
        }
        Ok((!line.is_empty()).then_some((number, line)))
    }
}

/// Drops colours, and all that is not ASCII: byte-order marks, odd spaces and curly quotes.
fn plain(line: &[u8]) -> String {
    let (mut text, mut bytes) = (String::new(), line.iter());
    while let Some(&byte) = bytes.next() {
        match byte {
            0x1b => _ = bytes.find(|byte| byte.is_ascii_alphabetic()),
            b'!'..=b'~' => text.push(byte.into()),
            _ => text.push(' '),
        }
    }
    for (spelling, meaning) in SPELLINGS {
        if text.contains(spelling) {
            text = text.replace(spelling, meaning);
        }
    }
    text
}
