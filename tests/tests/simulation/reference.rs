//! What one host's memory must hold, given how each operation on it has ended.
//!
//! The memory is a counter and some cells. A cell has one operation at a time, so its bytes are
//! known. The counter has many at once: each adds 1 to a two-bit digit of its own, so the sum shows
//! which were applied, and how often.

use bellpull::verbs::Region;
use bellpull_tests::assert_same;

pub const CELL: usize = 2560;
const CELLS: usize = 12;
pub const COUNTER: usize = CELLS * CELL;
pub const LEN: usize = COUNTER + 8;

/// How an operation ended.
#[derive(Debug)]
pub enum End {
    /// With the bytes that it fetched, if the caller saw any.
    Complete(Option<Vec<u8>>),
    NotApplied,
    Unknown,
}

/// What an operation does, if it is applied.
#[derive(Debug)]
pub enum Effect {
    /// It takes a cell through these states, and may fetch that many bytes of the present one.
    Cell { cell: usize, states: Vec<Vec<u8>>, fetches: usize },
    /// It adds `unit` to the counter, after the adds in `earlier`.
    Count { unit: u64, earlier: u64 },
}

pub struct Reference {
    region: Region,
    cells: Vec<Cell>,
    /// The units that were given out, are known to be applied, and are known not to be.
    issued: u64,
    applied: u64,
    refused: u64,
}

#[derive(Clone)]
struct Cell {
    /// Each byte is as in one of these. There are several only after an unknown outcome.
    states: Vec<Vec<u8>>,
    free: bool,
}

impl Reference {
    pub fn new(region: Region) -> Self {
        let cells = vec![Cell { states: vec![vec![0; CELL]], free: true }; CELLS];
        Self { region, cells, issued: 0, applied: 0, refused: 0 }
    }

    /// Takes the first free cell, and tells what it holds. Taking the first puts a stale write, if
    /// one were applied, on top of a newer one.
    pub fn take_cell(&mut self) -> Option<(usize, Vec<u8>)> {
        let (index, cell) = self.cells.iter_mut().enumerate().find(|(_, cell)| cell.free)?;
        cell.free = false;
        Some((index, cell.states[0].clone()))
    }

    /// Takes a digit of the counter, and gives its unit.
    pub fn take_digit(&mut self) -> Option<(u64, Effect)> {
        let unit = 1_u64.checked_shl(2 * self.issued.count_ones())?;
        self.issued |= unit;
        Some((unit, Effect::Count { unit, earlier: self.applied }))
    }

    /// Judges an operation at the moment of its end.
    pub fn settle(&mut self, effect: Effect, end: End) {
        match effect {
            Effect::Cell { cell: index, mut states, fetches } => {
                let cell = &mut self.cells[index];
                cell.free = !matches!(end, End::Unknown);
                match end {
                    End::Complete(fetched) => {
                        if let Some(fetched) = fetched.filter(|_| fetches > 0) {
                            assert_same(&fetched, &cell.states[0][..fetches], "a fetch");
                        }
                        states.pop().into_iter().for_each(|last| cell.states[0] = last);
                    }
                    End::NotApplied => {}
                    End::Unknown => cell.states.extend(states),
                }
                self.check_cell(index);
            }
            Effect::Count { unit, earlier } => {
                match end {
                    End::Complete(fetched) => {
                        self.applied |= unit;
                        fetched.inspect(|fetched| self.check_fetched(fetched, unit, earlier));
                    }
                    End::NotApplied => self.refused |= unit,
                    End::Unknown => {}
                }
                self.check_counter();
            }
        }
    }

    /// Judges all of the memory, when nothing is in flight.
    pub fn audit(&self) {
        (0..CELLS).for_each(|index| self.check_cell(index));
        self.check_counter();
    }

    fn check_cell(&self, index: usize) {
        let (states, mut found) = (&self.cells[index].states, vec![0; CELL]);
        self.region.read(index * CELL, &mut found).unwrap();
        if !states.contains(&found) {
            let stray = (0..CELL).find(|&at| states.iter().all(|state| state[at] != found[at]));
            assert_eq!(stray, None, "cell {index} has a byte from none of {} states", states.len());
        }
    }

    fn counter(&self) -> u64 {
        self.region.word(COUNTER).unwrap().load()
    }

    fn check_counter(&self) {
        let sum = self.counter();
        assert_eq!(sum & !self.issued, 0, "an atomic was applied twice: {sum:#x}");
        assert_eq!(!sum & self.applied, 0, "a complete atomic is missing from {sum:#x}");
        assert_eq!(sum & self.refused, 0, "a refused atomic is in {sum:#x}");
    }

    /// An add to the counter's low half fetches only that half.
    fn check_fetched(&self, bytes: &[u8], unit: u64, earlier: u64) {
        let fetched = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        let seen = u64::MAX >> (64 - 8 * bytes.len());
        assert_eq!(fetched & unit, 0, "an atomic fetched its own effect");
        assert_eq!(!fetched & earlier & seen, 0, "an atomic missed an earlier one");
        assert_eq!(fetched & !self.counter(), 0, "an atomic fetched what never was");
    }
}
