//! Checking a range of bytes that a caller has given.

use std::ops::{Bound, Range, RangeBounds};

use crate::{Error, Result, error};

/// The offsets that `range` selects in `total` bytes, or an `OutOfBounds` error.
#[inline(always)]
pub fn select(range: impl RangeBounds<usize>, total: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => total,
    };
    if start > end || end > total {
        return Err(bad_range(start, end, total));
    }
    Ok(start..end)
}

#[cold]
fn bad_range(start: usize, end: usize, total: usize) -> Error {
    error!(OutOfBounds, "the range {start}..{end} is not within {total} bytes")
}
