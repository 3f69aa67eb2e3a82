//! Carries the command's output out of the guest.
//!
//! A virtio port has no end of file, so the guest ends each stream with a mark. Until that has come
//! the guest stays up, and a slow reader holds the command back and loses nothing.

use std::io::{self, Read, Write};

/// Bytes that no output has by chance. The first is unlike the rest, and never part of UTF-8.
#[derive(Clone)]
pub(crate) struct EndMark(String);

impl EndMark {
    const LEAD: u8 = 0xff;

    pub fn random() -> Self {
        Self(format!("x{:032x}", fastrand::u128(..)))
    }

    pub fn for_printf(&self) -> String {
        format!("\\{:o}{}", Self::LEAD, self.0)
    }

    fn bytes(&self) -> Vec<u8> {
        [&[Self::LEAD], self.0.as_bytes()].concat()
    }
}

/// Copies all that comes before the mark, or before the guest's death.
pub(crate) fn relay(mut from: impl Read, mut to: impl Write, end: &EndMark) -> io::Result<()> {
    let (mark, mut pending, mut chunk) = (end.bytes(), Vec::new(), vec![0; 1 << 16]);
    loop {
        let len = from.read(&mut chunk)?;
        pending.extend_from_slice(&chunk[..len]);
        // Only what is the mark, or may yet turn out to be, is held back.
        let may_be_mark = |at: &usize| pending[*at..].iter().zip(&mark).all(|(a, b)| a == b);
        let output = (0..pending.len()).find(may_be_mark).filter(|_| len > 0);
        let output = output.unwrap_or(pending.len());
        to.write_all(&pending[..output])?;
        to.flush()?;
        pending.drain(..output);
        if len == 0 || pending.starts_with(&mark) {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::sample::Index;

    use super::*;

    proptest::proptest! {
        #[test]
        fn output_ends_at_the_mark_however_it_is_split(
            false_starts in vec(0..33_usize, 0..4),
            is_marked: bool,
            cuts: [Index; 2],
        ) {
            let end = EndMark("x".to_owned() + &"5a".repeat(16));
            let piece = |len| [b"text\n", &end.bytes()[..len]].concat();
            let output: Vec<_> = false_starts.into_iter().flat_map(piece).collect();
            let after = if is_marked { [&end.bytes()[..], b"late"].concat() } else { Vec::new() };
            let sent = [&output[..], &after].concat();

            let (first, rest) = sent.split_at(cuts[0].index(sent.len() + 1));
            let (second, third) = rest.split_at(cuts[1].index(rest.len() + 1));
            let mut relayed = Vec::new();
            relay(first.chain(second).chain(third), &mut relayed, &end).unwrap();
            assert_eq!(relayed, output);
        }
    }
}
