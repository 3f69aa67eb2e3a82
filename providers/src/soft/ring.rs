//! A ring of WQEs, which the owner of a queue pair writes and the device reads.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use bellpull_base::error;
use bellpull_roce::Sge;

use crate::Result;
use crate::dump::Dump;
use crate::sync::{AtomicU32, AtomicU64, zeroed_words};
use crate::verbs;

/// The words that one entry of a scatter or gather list takes.
pub(super) const SEGMENT_WORDS: usize = 2;

/// Positions count up from 0 and wrap at 2³². There is no consumer index: the verbs layer reuses an
/// entry only after it has seen the completion that frees it.
///
/// Relaxed atomic words compile to plain moves, and leave no use of the ring undefined.
#[derive(Debug)]
pub(super) struct Ring {
    words: Box<[AtomicU64]>,
    stride: usize,
    mask: u32,
    /// The position after the last entry that the device may read.
    published: AtomicU32,
}

impl Ring {
    /// A ring of at least `depth` entries, each of `stride` words.
    pub fn new(depth: u32, stride: usize) -> Result<Self> {
        let entries = depth.next_power_of_two();
        let words = zeroed_words(entries as usize * stride)
            .ok_or_else(|| error!(Exhausted, "there is no memory for a queue {depth} deep"))?;
        Ok(Self { words, stride, mask: entries - 1, published: AtomicU32::new(0) })
    }

    pub fn entries(&self) -> u32 {
        self.mask + 1
    }

    /// As the owner, the entry to write.
    #[inline]
    pub fn entry(&self, position: u32) -> &[AtomicU64] {
        &self.words[(position & self.mask) as usize * self.stride..][..self.stride]
    }

    /// As the owner, releases the entries before `end`.
    #[inline]
    pub fn publish(&self, end: u32) {
        self.published.store(end, Release);
    }

    /// As the device, acquires an entry, unless `position` is the end.
    #[inline]
    pub fn published(&self, position: u32) -> Option<&[AtomicU64]> {
        (position != self.published.load(Acquire)).then(|| self.entry(position))
    }

    /// As the device, how many entries are published from `position` on.
    pub fn available(&self, position: u32) -> u32 {
        self.published.load(Relaxed).wrapping_sub(position)
    }

    /// `head` is the position that the owner writes next.
    pub fn dump(&self, name: &str, head: u32, to: &mut Dump) {
        let (entries, published) = (self.entries(), self.published.load(Relaxed));
        to.line(format_args!(
            "soft {name} ring: {entries} entries, {head} written, {published} published"
        ));
        let next = (head & self.mask) as usize * self.stride * 8;
        to.rows(self.words.len() * 8, next, |offset, row| {
            for (bytes, word) in row.as_chunks_mut().0.iter_mut().zip(&self.words[offset / 8..]) {
                *bytes = word.load(Relaxed).to_le_bytes();
            }
        });
    }
}

#[inline]
pub(super) fn write_segments(words: &[AtomicU64], segments: &[verbs::Sge<'_>]) {
    for (segment, [address, extent]) in segments.iter().zip(words.as_chunks().0) {
        address.store(segment.address, Relaxed);
        extent.store(join(segment.lkey, segment.len), Relaxed);
    }
}

#[inline]
pub(super) fn read_segments(words: &[AtomicU64], count: usize, to: &mut Vec<Sge>) {
    to.extend(words.as_chunks().0.iter().take(count).map(|[address, extent]| {
        let (key, len) = split(extent.load(Relaxed));
        Sge { address: address.load(Relaxed), len, key }
    }));
}

#[inline]
pub(super) fn write_bytes(words: &[AtomicU64], bytes: &[u8]) {
    let (whole, rest) = bytes.as_chunks();
    for (word, &chunk) in words.iter().zip(whole) {
        word.store(u64::from_le_bytes(chunk), Relaxed);
    }
    if !rest.is_empty() {
        let last = rest.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        words[whole.len()].store(last, Relaxed);
    }
}

/// Fills `to`, which is empty.
#[inline]
pub(super) fn read_bytes(words: &[AtomicU64], len: usize, to: &mut Vec<u8>) {
    for word in words.iter().take(len.div_ceil(8)) {
        to.extend_from_slice(&word.load(Relaxed).to_le_bytes());
    }
    to.truncate(len);
}

#[inline]
pub(super) fn join(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
pub(super) fn split(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// `Some` is a write and `None` a read. The positions pass 2³² on the way.
        #[test]
        fn agrees_with_a_plain_queue(
            depth in 1..9u32,
            steps in vec(prop::option::of(vec(any::<u8>(), 0..=24)), 0..200),
        ) {
            let ring = Ring::new(depth, 3).unwrap();
            let (mut head, mut tail) = (u32::MAX - 20, u32::MAX - 20);
            ring.publish(head);
            let mut model = VecDeque::new();
            for step in steps {
                match step {
                    Some(bytes) if model.len() < depth as usize => {
                        write_bytes(ring.entry(head), &bytes);
                        head = head.wrapping_add(1);
                        ring.publish(head);
                        model.push_back(bytes);
                    }
                    _ => {
                        let expected = model.pop_front();
                        let found = ring.published(tail).map(|entry| {
                            let mut bytes = Vec::new();
                            read_bytes(entry, expected.as_ref().map_or(0, Vec::len), &mut bytes);
                            tail = tail.wrapping_add(1);
                            bytes
                        });
                        prop_assert_eq!(found, expected);
                    }
                }
            }
        }
    }
}
