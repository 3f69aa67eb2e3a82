//! Queues as text, for a bug report.

use std::fmt::{Display, Write};

use bellpull_base::racy;

use crate::pages::Pages;

const ROW: usize = 16;
/// How much of a ring is shown before the driver's place in it, and from there on.
const BEHIND: usize = 384;
const AHEAD: usize = 128;

#[derive(Default)]
pub(crate) struct Dump(pub String);

impl Dump {
    pub fn line(&mut self, text: impl Display) {
        writeln!(self.0, "{text}").ok();
    }

    /// Shows the `len` bytes at `ring`, a part of `memory`, around byte `next` of them.
    pub fn ring(&mut self, memory: &Pages, ring: *const u8, len: usize, next: usize) {
        let start = ring.addr().wrapping_sub(memory.as_ptr().addr());
        if start.checked_add(len).is_none_or(|end| end > memory.len()) {
            return self.line("  (not within the queue's memory)");
        }
        self.rows(len, next, |offset, row| {
            // SAFETY: `rows` keeps within `len`, and so within the mapping.
            unsafe { racy::read(memory.as_ptr().add(start + offset), row) }
        });
    }

    /// As [`ring`](Self::ring), for one whose rows `read` fetches. Bytes are in memory's order.
    pub fn rows(&mut self, len: usize, next: usize, read: impl Fn(usize, &mut [u8; ROW])) {
        let count = len / ROW;
        let Some(place) = (next / ROW).checked_rem(count) else { return };
        let (first, shown) = match len <= BEHIND + AHEAD {
            true => (0, count),
            false => (place + count - BEHIND / ROW, (BEHIND + AHEAD) / ROW),
        };
        let mut zeroes = 0;
        for index in (first..first + shown).map(|index| index % count) {
            let mut row = [0; ROW];
            read(index * ROW, &mut row);
            zeroes = if row == [0; ROW] && index != place { zeroes + 1 } else { 0 };
            let word = |at: usize| u32::from_be_bytes(row.as_chunks().0[at]);
            let [a, b, c, d] = [0, 1, 2, 3].map(word);
            let (offset, mark) = (index * ROW, if index == place { " <- next" } else { "" });
            match zeroes {
                0 | 1 => {
                    self.line(format!("  {offset:06x}: {a:08x} {b:08x} {c:08x} {d:08x}{mark}"))
                }
                2 => self.line("  *"),
                _ => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_window_wraps_and_runs_of_zeroes_fold() {
        let mut dump = Dump::default();
        dump.rows(4096, 16, |offset, row| row[3] = u8::from(offset == 4080 || offset == 0));
        let expected = "  000e90: 00000000 00000000 00000000 00000000
  *
  000ff0: 00000001 00000000 00000000 00000000
  000000: 00000001 00000000 00000000 00000000
  000010: 00000000 00000000 00000000 00000000 <- next
  000020: 00000000 00000000 00000000 00000000
  *
";
        assert_eq!(dump.0, expected);
    }
}
