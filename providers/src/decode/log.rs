//! Puts mlx5 error CQEs together from the lines of a log.
//!
//! | Printed by | Heading | Rows |
//! |---|---|---|
//! | libmlx5, `dump_cqe` | `got completion with error:` | four words |
//! | Linux, `dump_cqe` | `dump error cqe` or `WC error:` | four words, or an offset and 16 bytes |
//! | Linux, `mlx5_dump_err_cqe` | `syndrome 0x4, vendor syndrome 0x51` | an offset and 16 bytes |
//! | DPDK, `rte_hexdump` | `MLX5 Error CQE:`, or `MLX5 Error CQ:` for a ring | the same, and text |

use std::collections::BTreeMap;

use bellpull_base::{ErrorExt, error};

use super::hex::Run;
use super::reader::{Findings, Found};
use super::{Format, mlx5, source};

const CQE: usize = 64;
const ROW: usize = 16;
/// How many lines of other output may come between two rows.
const PATIENCE: u64 = 16;
/// How many processes' dumps may be in progress at once.
const SOURCES: usize = 4096;

/// What a line announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Heading {
    Cqe,
    /// A CQE's syndromes, which its bytes may follow.
    Syndromes(u8, Option<u8>),
    /// A whole ring, of which only the errors matter.
    Ring,
    /// Bytes that are not completions.
    Other,
}

impl Heading {
    fn of(line: &str) -> Option<Self> {
        let line = line.split_whitespace().collect::<Vec<_>>().join(" ").to_ascii_lowercase();
        let has = |phrases: &[&str]| phrases.iter().any(|phrase| line.contains(phrase));
        let code = |labels: [&str; 2]| {
            let (_, rest) = labels.iter().find_map(|label| line.split_once(label))?;
            u8::from_str_radix(rest.split(|c: char| !c.is_ascii_hexdigit()).next()?, 16).ok()
        };
        let vendor = code(["vendor syndrome 0x", " vend 0x"]);
        if has(&["got completion with error", "dump error cqe", "mlx5 error cqe"])
            || has(&["dump_cqe"]) && has(&["wc error"])
        {
            Some(Self::Cqe)
        } else if has(&["mlx5 error cq:"]) {
            Some(Self::Ring)
        } else if has(&["mlx5 error sq:", "mlx5 error rq:", "wqe dump", "dump wqe"]) {
            Some(Self::Other)
        } else if vendor.is_some() || has(&["cqe error syndrome"]) {
            // The first syndrome on the line is not the vendor's.
            let own = line.split("vendor syndrome").next().is_some_and(|it| it.contains("synd"));
            Some(Self::Syndromes(code(["syndrome 0x", "(synd 0x"]).filter(|_| own)?, vendor))
        } else {
            None
        }
    }
}

#[derive(Debug)]
pub(super) struct Log {
    /// Whether the user has said that all hex is CQEs, failed or not.
    everything: bool,
    /// By source. Lines that name none have the empty name.
    dumps: BTreeMap<String, Dump>,
    latest_source: String,
}

/// The CQE that one process is in the middle of printing.
#[derive(Debug, Default)]
struct Dump {
    heading: Option<Heading>,
    /// Where it starts, and where its latest row is.
    line: u64,
    latest: u64,
    /// `None` where the offsets show a gap.
    bytes: Vec<Option<u8>>,
    /// The width of its groups, and whether its rows have offsets.
    style: Option<(usize, bool)>,
}

impl Log {
    pub fn new(everything: bool) -> Self {
        Self { everything, dumps: BTreeMap::new(), latest_source: String::new() }
    }

    pub fn line(&mut self, number: u64, line: &str, runs: Vec<Run>, found: &mut Findings) {
        let heading = Heading::of(line);
        // An oops shows the instructions around it as bytes.
        if line.contains("Code: ") || (heading.is_none() && runs.is_empty()) {
            return;
        }
        if self.dumps.len() >= SOURCES {
            self.finish(found);
        }
        // A message of several lines may name its source only on the first.
        let is_open = |source: &str| self.dumps.get(source).is_some_and(Dump::is_open);
        let continues = heading.is_none() && !is_open("") && is_open(&self.latest_source);
        if let Some(source) = source::of(line).or((!continues).then_some("")) {
            self.latest_source = source.into();
        }
        let dump = self.dumps.entry(self.latest_source.clone()).or_default();
        let is_stale = number - dump.latest > PATIENCE && runs.iter().any(|run| run.certain);
        if heading.is_some() || (is_stale && dump.is_open()) {
            // DPDK gives the syndrome, and then the ring that holds the same CQE.
            if !(heading == Some(Heading::Ring) && dump.bytes.is_empty()) {
                dump.abandon(self.everything, found);
            }
            *dump = Dump { heading, line: number, latest: number, ..Dump::default() };
        }
        for run in runs {
            if dump.heading == Some(Heading::Other) {
                dump.latest = number;
            } else if dump.takes(&run, number) {
                dump.add(run, number, self.everything, found);
            }
        }
    }

    pub fn finish(&mut self, found: &mut Findings) {
        let mut dumps: Vec<_> = std::mem::take(&mut self.dumps).into_values().collect();
        dumps.sort_by_key(|dump| dump.line);
        dumps.iter_mut().for_each(|dump| dump.abandon(self.everything, found));
    }
}

impl Dump {
    fn is_open(&self) -> bool {
        !self.bytes.is_empty() || self.heading.is_some()
    }

    fn takes(&self, run: &Run, line: u64) -> bool {
        let is_next = line - self.latest <= 2;
        match self.style {
            _ if run.certain => true,
            Some((width, _)) => width == run.width && is_next,
            None => self.heading == Some(Heading::Cqe) && run.width == 8 && is_next,
        }
    }

    fn add(&mut self, run: Run, line: u64, everything: bool, found: &mut Findings) {
        let place = run.offset.map(|offset| offset % CQE);
        let is_foreign = self.style.is_some_and(|(width, _)| width != run.width);
        if is_foreign || place.is_some_and(|place| place < self.bytes.len()) {
            self.abandon(everything, found);
        }
        if self.bytes.is_empty() && matches!(self.heading, None | Some(Heading::Ring)) {
            self.line = line;
        }
        self.latest = line;
        self.style.get_or_insert((run.width, place.is_some()));
        self.bytes.resize(place.unwrap_or(self.bytes.len()), None);
        for byte in run.bytes {
            self.bytes.push(Some(byte));
            if self.bytes.len() == CQE {
                self.complete(everything, found);
                self.line = line;
            }
        }
        if self.bytes.is_empty() {
            self.style = None;
        }
    }

    fn complete(&mut self, everything: bool, found: &mut Findings) {
        let Some(bytes) = self.bytes.iter().copied().collect::<Option<Vec<u8>>>() else {
            return self.abandon(everything, found);
        };
        let is_announced = matches!(self.heading, Some(Heading::Cqe | Heading::Syndromes(..)));
        let is_named = is_announced || self.heading == Some(Heading::Ring);
        if everything || mlx5::ends_as_error(&bytes) || (is_named && mlx5::is_error(bytes[CQE - 1]))
        {
            let entry = Format::Mlx5Cqe.decode(&bytes);
            found.push_back(entry.map(|entry| Found { line: self.line, entry }));
        } else if let Some(end) =
            (ROW..CQE).step_by(ROW).find(|&end| self.ends_early(&bytes[..end]))
        {
            // A row was lost, and the rest belongs to the next dump.
            let (rest, style) = (self.bytes.split_off(end), self.style);
            self.abandon(everything, found);
            (self.bytes, self.style) = (rest, style);
            return;
        } else if is_announced {
            let (line, last) = (self.line, bytes[CQE - 1]);
            let problem =
                error!(Malformed, "line {line}: the dump ends in {last:02x}, unlike an error CQE");
            found.push_back(Err(problem.remedy("its rows may be mixed with other output")));
        }
        self.reset();
    }

    fn ends_early(&self, bytes: &[u8]) -> bool {
        matches!(self.style, Some((_, false))) && mlx5::ends_as_error(bytes)
    }

    /// Says what there is to say of a CQE that will get no more bytes.
    fn abandon(&mut self, everything: bool, found: &mut Findings) {
        let (line, present) = (self.line, self.bytes.iter().flatten().count());
        let has_offsets = matches!(self.style, Some((_, true)));
        let last_row = (self.bytes.last_chunk::<ROW>())
            .filter(|_| !has_offsets || self.bytes.len() == CQE)
            .and_then(|row| row.iter().copied().collect::<Option<Vec<u8>>>())
            .filter(|row| mlx5::ends_as_error(row));
        match (self.heading, present) {
            (Some(Heading::Syndromes(code, vendor)), 0) => {
                found.push_back(Ok(Found { line, entry: mlx5::from_syndromes(code, vendor) }));
            }
            (Some(Heading::Cqe), 0) => found.push_back(Err(error!(
                Malformed,
                "line {line}: an error CQE is announced, and its four rows of hex are missing"
            ))),
            (Some(Heading::Other), _) | (_, 0) => {}
            (None, _) if !everything && last_row.is_none() => {}
            _ => {
                let missing = self.missing(has_offsets, last_row.is_some());
                let mut problem = error!(
                    Malformed,
                    "line {line}: the CQE has {present} of its 64 bytes; {missing}"
                );
                let padded = last_row.map(|row| [&[0; CQE - ROW][..], &row].concat());
                if let Some(Ok(entry)) = padded.map(|bytes| Format::Mlx5Cqe.decode(&bytes)) {
                    problem = problem.remedy(format_args!("its last row says: {}", entry.summary));
                }
                found.push_back(Err(problem));
            }
        }
        self.reset();
    }

    fn missing(&self, has_offsets: bool, has_last_row: bool) -> String {
        if !has_offsets {
            let which =
                if has_last_row { "before its last row" } else { "and the error is at the end" };
            return format!("{} are missing, {which}", CQE - self.bytes.len());
        }
        let is_whole = |row: usize| {
            self.bytes.get(row..row + ROW).is_some_and(|row| row.iter().all(Option::is_some))
        };
        let rows = (0..CQE).step_by(ROW).filter(|&row| !is_whole(row));
        let rows: Vec<_> = rows.map(|row| format!("{row:08x}")).collect();
        format!("missing or cut short: row {}", rows.join(", "))
    }

    fn reset(&mut self) {
        self.bytes.clear();
        self.heading.take_if(|heading| *heading != Heading::Ring);
    }
}
