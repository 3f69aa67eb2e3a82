//! The fuzzer's bytes, read as decisions.

use std::ops::Range;

use arbitrary::{Arbitrary, Unstructured};

/// The most steps in one input, which keeps each run short.
const MOST_STEPS: usize = 96;

/// It never runs dry: past its end every choice is the first, which is also the tamest.
pub struct Input<'a> {
    bytes: Unstructured<'a>,
    steps: usize,
}

impl<'a> Input<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes: Unstructured::new(bytes), steps: 0 }
    }

    /// Whether to take another step.
    pub fn more(&mut self) -> bool {
        self.steps += 1;
        self.steps <= MOST_STEPS && !self.bytes.is_empty()
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.bytes.arbitrary().unwrap_or_default()
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.bytes.choose_index(limit).unwrap_or(0)
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn among<'b, T>(&mut self, items: &'b mut [T]) -> Option<&'b mut T> {
        items.get_mut(self.below(items.len()))
    }

    pub fn take_from<T>(&mut self, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.remove(self.below(items.len())))
    }

    /// A number that is usually up to `usual`, and otherwise near a power of two.
    pub fn number(&mut self, usual: usize) -> u64 {
        match self.below(16) {
            0..8 => self.below(usual / 8 + 1) as u64 * 8,
            8..14 => self.below(usual + 1) as u64,
            14 => (1_u64 << self.below(64)).wrapping_add_signed(self.any::<i8>().into()),
            _ => u64::MAX - u64::from(self.any::<u8>()),
        }
    }

    /// Where to put `len` bytes in `room`: anywhere, or at its very end, or just past an end.
    pub fn start(&mut self, room: usize, len: u64) -> u64 {
        let last = (room as u64).wrapping_sub(len);
        match self.below(8) {
            0..5 => self.number(room),
            5 => last,
            6 => last.wrapping_add(self.pick(&[1, 8])),
            _ => self.pick(&[1_u64, 8]).wrapping_neg(),
        }
    }

    /// A part of `0..len`, which is often whole words.
    pub fn range(&mut self, len: usize) -> Range<usize> {
        let start = (self.number(len) as usize).min(len);
        let most = (len - start).min(self.pick(&[8, 64, len]));
        start..start + most - (self.number(most) as usize).min(most)
    }

    pub fn bytes(&mut self, most: usize) -> &'a [u8] {
        let len = self.below(most + 1).min(self.bytes.len());
        self.bytes.bytes(len).unwrap_or_default()
    }

    pub fn rest(&mut self) -> &'a [u8] {
        self.bytes.bytes(self.bytes.len()).unwrap_or_default()
    }

    /// Text up to a byte of 0xff. ASCII stands for itself, and any other byte for one of `words`.
    pub fn text(&mut self, words: &[&str]) -> String {
        let mut text = String::new();
        while let Ok(&[byte @ ..=0xfe]) = self.bytes.bytes(1) {
            match byte.checked_sub(0x80) {
                Some(index) => text.push_str(words[usize::from(index) % words.len()]),
                None => text.push(byte.into()),
            }
        }
        text
    }

    /// Overwrites a few bytes or aligned fields, or none.
    pub fn patch(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.pick(&[0, 0, 1, 1, 1, 2, 3, 6]) {
            let width = self.pick(&[1, 1, 2, 4, 8]);
            let at = self.below(bytes.len() / width) * width;
            let Some(field) = bytes.get_mut(at..at + width) else { continue };
            let value = if width == 1 { self.any::<u8>().into() } else { self.number(255) };
            field.copy_from_slice(&value.to_le_bytes()[..width]);
            if width > 1 && self.any() {
                field.reverse();
            }
        }
    }

    /// As [`patch`](Self::patch), and may also cut bytes out or put some in.
    pub fn edit(&mut self, bytes: &mut Vec<u8>) {
        self.patch(bytes);
        while self.one_in(4) {
            let start = bytes.len() - self.below(bytes.len() + 1);
            let end = start + self.below(bytes.len() - start + 1);
            bytes.splice(start..end, self.bytes(64).iter().copied());
        }
    }
}
