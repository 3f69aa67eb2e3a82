//! Fetch-add and compare-and-swap, or their refusal by a device that has none.

use bellpull::verbs::{Access, Operation, PostError, Request};
use bellpull_tests::Outcome;

use crate::rig::{End, Memory, Rig};

/// No two of its bytes are alike, so a swapped order shows.
const START: u64 = 0x0102_0304_0506_0708;

/// A word at `b` between two guards, and `results` words at `a`. `None` once `a` has shown that it
/// refuses atomics.
fn words(a: &mut End, b: &End, results: usize) -> Outcome<Option<(Memory, Memory)>> {
    let target = b.memory(&[1, START, 2].map(u64::to_ne_bytes).concat(), Access::ATOMIC)?;
    let previous = a.memory(&vec![0; 8 * results], Access::NONE)?;
    if a.has_atomics() {
        return Ok(Some((target, previous)));
    }
    let (sink, word) = (previous.sink(..8)?, target.remote());
    for request in [Request::fetch_add(sink, word, 1), Request::compare_swap(sink, word, 0, 1)] {
        assert_eq!(a.qp().post(request).unwrap_err().error, PostError::NoAtomics);
    }
    Ok(None)
}

pub fn fetch_add(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let Some((target, previous)) = words(&mut a, &b, 1)? else { return Ok(()) };
    let mut expected = START;
    for addend in [0, 1, 0xFF, u32::MAX.into(), u64::MAX, 1 << 63, 1 << 63, START] {
        a.qp().post(Request::fetch_add(previous.sink(..)?, target.remote().at(8), addend))?;
        a.expect(0, Operation::FetchAdd, 8);
        assert_eq!(previous.word(0), expected);
        expected = expected.wrapping_add(addend);
    }
    a.settle(&b)?;
    assert_eq!([0, 1, 2].map(|index| target.word(index)), [1, expected, 2]);
    Ok(())
}

pub fn compare_swap(rig: &Rig) -> Outcome {
    let (mut a, b) = rig.pair()?;
    let Some((target, previous)) = words(&mut a, &b, 1)? else { return Ok(()) };
    let misses = [START.swap_bytes(), START ^ 1, START ^ 1 << 63].map(|wrong| (wrong, 9, START));
    let hits = [(START, !START, START), (!START, 0, !START), (0, 5, 0)];
    for (compare, new, found) in misses.into_iter().chain(hits) {
        let word = target.remote().at(8);
        a.qp().post(Request::compare_swap(previous.sink(..)?, word, compare, new))?;
        a.expect(0, Operation::CompareSwap, 8);
        assert_eq!(previous.word(0), found);
    }
    a.settle(&b)?;
    assert_eq!([0, 1, 2].map(|index| target.word(index)), [1, 5, 2]);
    Ok(())
}

/// Far more than the read depth at once. One that is sent again must be answered, not repeated.
pub fn each_applies_once(rig: &Rig) -> Outcome {
    const COUNT: usize = 128;
    for read_depth in [1, 16] {
        let (mut a, b) = rig.pair_with(|qp| qp.path_settings.read_depth = Some(read_depth))?;
        let Some((target, previous)) = words(&mut a, &b, COUNT)? else { return Ok(()) };
        for index in 0..COUNT {
            let sink = previous.sink(8 * index..8 * index + 8)?;
            a.qp().post(Request::fetch_add(sink, target.remote().at(8), 1).id(index as u64))?;
        }
        for index in 0..COUNT {
            a.expect(index as u64, Operation::FetchAdd, 8);
            assert_eq!(previous.word(index), START + index as u64);
        }
        a.settle(&b)?;
        assert_eq!(target.word(1), START + COUNT as u64);
    }
    Ok(())
}
