//! A ring of messages in memory that two processes share. `docs/formats.md` defines the bytes.
//!
//! Message `n` goes in cell `n` mod 64, which is one cache line: a header that holds its number and
//! length, and then the message if that fits. A longer one lies in the cell's own part of an overflow
//! area. So short messages touch one page, and each costs one cache miss.
//!
//! A reader with many rings cannot poll them all, and one that sleeps polls none. So it says in the
//! ring whether it is polling. If not, the writer rings a *bell*, by sending through the device.
//!
//! The other process may write anything here at any time. No value that is read is trusted, and a
//! message is copied out before the application sees it.

use std::sync::atomic::{Ordering, fence};

use bellpull_base::racy::{self, Word};

use super::MAX_WINDOW;
use crate::verbs::{AtomicWord, Region};

const LINE: usize = 64;
const CELLS: u64 = MAX_WINDOW as u64;
/// The bytes of a message that fit in its cell.
const IN_CELL: usize = LINE - 8;

/// The fence after a message waits until the writer's core owns the cell, which the reader's had last.
/// So the writer asks for a cell this many messages early.
const PREFETCH_AHEAD: u64 = 4;
/// A writer that keeps the ring nearly full finds room after this many messages.
const TAKES_PER_REPORT: u64 = 8;

/// How many messages the reader has taken, rounded down to [`TAKES_PER_REPORT`].
const TAKEN: usize = 0;
/// 1 while the reader polls, or a bell is on its way to it.
const IS_POLLED: usize = LINE;
/// 1 while the writer sleeps until [`TAKEN`] rises.
const WANTS_CREDIT: usize = 2 * LINE;
const FIRST_CELL: usize = 3 * LINE;
const OVERFLOW: usize = FIRST_CELL + CELLS as usize * LINE;

/// The size of a ring for messages of up to `longest` bytes.
pub(crate) fn ring_len(longest: usize) -> usize {
    OVERFLOW + CELLS as usize * longest
}

/// The region is aligned, and has room for every header and every place of a message.
struct Ring {
    region: Region,
    longest: usize,
}

impl Ring {
    fn new(region: Region, longest: usize) -> Self {
        assert!(region.len() >= ring_len(longest) && longest >= IN_CELL && region.word(0).is_ok());
        Self { region, longest }
    }

    /// One of the words at the ring's start.
    #[inline(always)]
    fn word(&self, offset: usize) -> AtomicWord<'_> {
        self.region.word(offset).expect("a ring holds all of its words")
    }

    /// The header of the cell for message `number`.
    #[inline(always)]
    fn header(&self, number: u64) -> *mut u64 {
        self.region.as_ptr().wrapping_add(Self::cell(number)).cast()
    }

    #[inline(always)]
    fn cell(number: u64) -> usize {
        FIRST_CELL + (number % CELLS) as usize * LINE
    }

    /// Where message `number` lies, if it has `len` bytes.
    #[inline(always)]
    fn place(&self, number: u64, len: usize) -> *mut u8 {
        assert!(len <= self.longest);
        self.region.as_ptr().wrapping_add(match len <= IN_CELL {
            true => Self::cell(number) + 8,
            false => OVERFLOW + (number % CELLS) as usize * self.longest,
        })
    }
}

/// What tells message `number` from the one a lap before it, and from a cell that was never written.
#[inline(always)]
fn stamp(number: u64) -> u64 {
    (number + 1) << 24
}

pub(crate) struct RingWriter {
    ring: Ring,
    /// It may write the messages before this one.
    limit: u64,
}

impl RingWriter {
    pub fn new(region: Region, longest: usize) -> Self {
        Self { ring: Ring::new(region, longest), limit: 0 }
    }

    /// Whether there is room for message `number`.
    #[inline(always)]
    pub fn has_room(&mut self, number: u64) -> bool {
        if number >= self.limit {
            self.limit = self.ring.word(TAKEN).load().saturating_add(CELLS);
        }
        number < self.limit
    }

    /// Writes message `number`, for which there must be room. Tells whether to ring the bell.
    #[inline(always)]
    #[must_use]
    pub fn write(&mut self, number: u64, message: &[u8]) -> bool {
        let ring = &self.ring;
        // SAFETY: both lie in the region, which lends no references, and the header is aligned.
        unsafe {
            racy::write(ring.place(number, message.len()), message);
            u64::store(ring.header(number), stamp(number) | message.len() as u64);
        }
        if number + PREFETCH_AHEAD < self.limit {
            racy::prefetch_for_write(ring.header(number + PREFETCH_AHEAD).cast());
        }
        // Either this sees that the reader has stopped polling, or the reader sees the message.
        fence(Ordering::SeqCst);
        let is_polled = ring.word(IS_POLLED);
        is_polled.load() == 0 && is_polled.compare_swap(0, 1) == 0
    }

    /// Asks for a credit through the device when there is more room. Look again before sleeping.
    pub fn ask_for_credit(&self) {
        self.ring.word(WANTS_CREDIT).store(1);
        fence(Ordering::SeqCst);
    }
}

pub(crate) struct RingReader(Ring);

impl RingReader {
    pub fn new(region: Region, longest: usize) -> Self {
        Self(Ring::new(region, longest))
    }

    /// The length of message `number`, if it is there.
    #[inline(always)]
    pub fn peek(&self, number: u64) -> Option<usize> {
        // SAFETY: the header is an aligned word of the region.
        let len = unsafe { u64::load(self.0.header(number)) } ^ stamp(number);
        (len <= self.0.longest as u64).then_some(len as usize)
    }

    /// Copies out message `number`. `into` must have the length that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub fn read(&self, number: u64, into: &mut [u8]) {
        // SAFETY: a place of that length lies in the region.
        unsafe { racy::read(self.0.place(number, into.len()), into) };
    }

    /// Notes that `taken` messages have been taken, by whichever way they came. Tells whether the
    /// writer must be sent a credit.
    #[inline(always)]
    #[must_use]
    pub fn on_take(&self, taken: u64) -> bool {
        if !taken.is_multiple_of(TAKES_PER_REPORT) {
            return false;
        }
        self.0.word(TAKEN).store(taken);
        // A writer that sleeps is woken only for half a ring.
        if !taken.is_multiple_of(CELLS / 2) {
            return false;
        }
        // Either this sees that the writer sleeps, or the writer sees the room.
        fence(Ordering::SeqCst);
        let wants_credit = self.0.word(WANTS_CREDIT);
        wants_credit.load() != 0 && wants_credit.compare_swap(1, 0) == 1
    }

    /// Stops polling for message `number`, unless it has just come and no bell will say so. Tells
    /// whether it has stopped.
    pub fn stop_polling(&self, number: u64) -> bool {
        let is_polled = self.0.word(IS_POLLED);
        is_polled.store(0);
        fence(Ordering::SeqCst);
        self.peek(number).is_none() || is_polled.compare_swap(0, 1) != 0
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use proptest::prelude::*;

    use super::*;

    const LONGEST: usize = 100;

    fn ring() -> (RingWriter, RingReader, Region) {
        let region = Region::new(ring_len(LONGEST)).unwrap();
        (RingWriter::new(region.clone(), LONGEST), RingReader::new(region.clone(), LONGEST), region)
    }

    fn message(number: u64) -> Vec<u8> {
        vec![number as u8; (number * 7) as usize % (LONGEST + 1)]
    }

    fn take(reader: &RingReader, number: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; reader.peek(number)?];
        reader.read(number, &mut bytes);
        Some(bytes)
    }

    proptest! {
        #[test]
        fn messages_come_whole_and_in_order_with_one_bell_for_each_pause(
            steps in prop::collection::vec((0..3u8, 1..80usize), 0..40),
        ) {
            let (mut writer, reader, _) = ring();
            let (mut sent, mut taken, mut is_polled) = (0, 0, false);
            for (action, times) in steps {
                for _ in 0..times {
                    match action {
                        0 if writer.has_room(sent) => {
                            prop_assert_eq!(writer.write(sent, &message(sent)), !is_polled);
                            (sent, is_polled) = (sent + 1, true);
                        }
                        0 => prop_assert!(sent - taken > CELLS - TAKES_PER_REPORT),
                        1 if is_polled => {
                            prop_assert_eq!(take(&reader, taken), (taken < sent).then(|| message(taken)));
                            taken += u64::from(taken < sent);
                            prop_assert!(!reader.on_take(taken));
                        }
                        2 if is_polled => {
                            is_polled = !reader.stop_polling(taken);
                            prop_assert_eq!(is_polled, taken < sent);
                        }
                        _ => {}
                    }
                }
            }
        }

        #[test]
        fn rubbish_in_the_ring_harms_neither_end(
            words in prop::collection::vec((0..OVERFLOW / 8, prop_oneof![any::<u64>(), 1u64 << 24..(1 << 24) + 200]), 0..300),
            number in 0..3u64,
        ) {
            let (mut writer, reader, region) = ring();
            words.into_iter().for_each(|(at, word)| region.word(8 * at).unwrap().store(word));
            prop_assert!(take(&reader, number).is_none_or(|bytes| bytes.len() <= LONGEST));
            if writer.has_room(number) {
                _ = writer.write(number, b"whole");
                prop_assert_eq!(take(&reader, number), Some(b"whole".to_vec()));
            }
        }
    }

    /// Each end sleeps at once whenever it cannot go on, so a lost bell or credit stops the test.
    #[test]
    fn neither_end_sleeps_through_its_wake() {
        const COUNT: u64 = 20_000;
        let patience = std::time::Duration::from_secs(30);
        let (mut writer, reader, _) = ring();
        let ((ring_bell, bells), (send_credit, credits)) = (mpsc::channel(), mpsc::channel());
        let writing = std::thread::spawn(move || {
            for number in 0..COUNT {
                while !writer.has_room(number) {
                    writer.ask_for_credit();
                    if !writer.has_room(number) {
                        credits.recv_timeout(patience).expect("a credit");
                    }
                }
                if writer.write(number, &message(number)) {
                    ring_bell.send(()).unwrap();
                }
            }
        });
        bells.recv_timeout(patience).expect("the first bell");
        for number in 0..COUNT {
            while reader.peek(number).is_none() {
                if reader.stop_polling(number) {
                    bells.recv_timeout(patience).expect("a bell");
                }
            }
            assert_eq!(take(&reader, number), Some(message(number)));
            if reader.on_take(number + 1) {
                send_credit.send(()).ok();
            }
        }
        writing.join().unwrap();
    }
}
