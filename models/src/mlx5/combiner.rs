//! Puts a BlueFlame copy together from the instructions that store it.
//!
//! Its first eight bytes look like a plain doorbell, and only a fence, which leaves no trace, says
//! that no more will come. So they ring at once. If the rest follows, the whole copy rings again,
//! which announces nothing new and has the copy checked against the ring.

use std::cell::RefCell;
use std::collections::HashMap;

use super::uar::BF_REG_SIZE;
use super::wqe::Control;
use crate::uverbs::Store;

const HALF: u64 = BF_REG_SIZE as u64 / 2;
const DOORBELL: usize = 8;

/// What has been stored in a row from the start of each half register, by its offset in the node.
#[derive(Debug, Default)]
pub(super) struct Combiner(RefCell<HashMap<u64, Vec<u8>>>);

impl Combiner {
    pub(super) fn take(&self, piece: Store<'_>, mut deliver: impl FnMut(Store<'_>)) {
        let (offset, within) = (piece.offset / HALF * HALF, (piece.offset % HALF) as usize);
        if !super::uar::is_send_register(offset) {
            return deliver(piece);
        }
        let mut halves = self.0.borrow_mut();
        let copy = halves.entry(offset).or_default();
        if within == 0 {
            copy.clear();
        }
        // The CPU combines pieces in any order, but only an ascending copy is checked here.
        if within != copy.len() || within + piece.bytes.len() > HALF as usize {
            return copy.clear();
        }
        copy.extend(piece.bytes);
        let Some(doorbell) = copy.first_chunk::<DOORBELL>() else { return };
        if within < DOORBELL {
            deliver(Store { offset, bytes: doorbell });
        }
        if copy.len() >= Control::of_doorbell(doorbell).ring_bytes() {
            deliver(Store { offset, bytes: copy });
            copy.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use bellpull_hw_specs::mlx5::BF_OFFSET;

    use super::*;

    proptest::proptest! {
        #[test]
        fn a_copy_rings_once_at_its_start_and_once_whole(
            blocks in 1..=4_usize,
            width in proptest::sample::select(&[4, 8, 16, 32, 64][..]),
            seed: u64,
        ) {
            let mut entry = vec![0; blocks * 64];
            fastrand::Rng::with_seed(seed).fill(&mut entry);
            entry[7] = blocks as u8 * 4;
            let (combiner, mut rung) = (Combiner::default(), Vec::new());
            // A plain doorbell comes first, and must leave nothing behind.
            let pieces = [(0, &entry[..8])].into_iter().chain(entry.chunks(width).enumerate());
            for (index, bytes) in pieces {
                let offset = (BF_OFFSET + index * width) as u64;
                combiner.take(Store { offset, bytes }, |store| rung.push(store.bytes.to_vec()));
            }
            assert_eq!(rung, [&entry[..8], &entry[..8], &entry[..]]);
        }
    }
}
