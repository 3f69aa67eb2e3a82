//! Transfers whose span overlaps the key's memory.
//!
//! A NIC and a copy through a mapping both read their source while they write, so they would pass
//! on bytes that they had just stored. These transfers give the result of `memmove` instead: the
//! destination gets what the source held at the start. They go through a temporary copy.

use std::ops::Range;

use bellpull_base::{ErrorExt, error};

use super::data::{Local, Side};
use super::layout::Runs;
use super::path::{self, Route};
use super::{get, put};
use crate::import::Import;
use crate::location::Location;
use crate::verbs::Region;
use crate::worker::Posting;
use crate::{Result, Span};

/// The most bytes of a contiguous transfer that are copied at once.
const CHUNK: usize = 1 << 20;
/// The most round trips that a shift within a dma-buf may take.
const MAX_STEPS: usize = 4096;

#[derive(Clone, Copy)]
pub(super) enum Direction {
    /// Unless it is `striped`, it keeps to the primary lane.
    Put {
        striped: bool,
    },
    Get,
}

/// A span, and the offset in the key's range that it goes to or comes from.
type Piece<'a> = (usize, Span<'a>);

/// A transfer whose key's memory is in this process.
#[derive(Clone, Copy)]
struct Overlap<'k> {
    key: &'k Import,
    /// The key's first byte.
    base: Location,
    direction: Direction,
}

/// Whether a span may overlap the bytes at `offset` in the key's range. Nearly every key is another
/// process's, and then it cannot.
#[inline(always)]
pub(super) fn is_possible(key: &Import, offset: usize, span: Span<'_>) -> bool {
    extents_meet(key, offset, span.len, span)
}

/// As [`is_possible`], for `extent` bytes at `offset` and all of a span.
#[inline(always)]
pub(super) fn extents_meet(key: &Import, offset: usize, extent: usize, span: Span<'_>) -> bool {
    key.location.is_some_and(|base| base.at(offset).overlaps(extent, span.location(), span.len))
}

/// Each of these takes a transfer that has been checked against its key. It does all of it if the
/// sides overlap, and otherwise does nothing and gives `None`.
impl Direction {
    #[inline]
    pub fn transfer_if_overlapping(
        self,
        op: &mut Posting<'_>,
        key: &Import,
        offset: usize,
        span: Option<Span<'_>>,
    ) -> Option<Result<()>> {
        let (span, overlap) = (span?, self.with(key)?);
        let remote = overlap.base.at(offset);
        (remote.overlaps(span.len, span.location(), span.len) && remote != span.location())
            .then(|| all_or_nothing(op, |op| overlap.shift(op, offset, span)))
    }

    #[inline]
    pub fn transfer_if_runs_overlap(
        self,
        op: &mut Posting<'_>,
        key: &Import,
        offset: usize,
        span: Option<Span<'_>>,
        runs: Runs,
    ) -> Option<Result<()>> {
        let (span, overlap) = (span?, self.with(key)?);
        if !overlap.base.at(offset).overlaps(runs.extent, span.location(), span.len) {
            return None;
        }
        // Two columns of one matrix interleave, and still have no byte in common.
        let pieces = runs.map(move |run| (offset + run.remote, span.part(run.local, run.len)));
        let ranges = pieces.clone().filter_map(|piece| overlap.ranges(piece));
        intersect(ranges.clone().map(|(remote, _)| remote), ranges.map(|(_, local)| local))
            .then(|| all_or_nothing(op, |op| overlap.through_snapshot(op, pieces)))
    }

    #[inline]
    pub fn transfer_if_pieces_overlap(
        self,
        op: &mut Posting<'_>,
        key: &Import,
        pieces: &[(usize, impl Local)],
    ) -> Option<Result<()>> {
        let overlap = self.with(key)?;
        // The pieces have one type, so either all of them are spans or none is.
        let pieces = pieces.iter().map_while(|(offset, data)| Some((*offset, data.side().span()?)));
        let in_key = pieces.clone().filter(|&(_, span)| overlap.is_in_key(span));
        let mut local = Vec::from_iter(in_key.filter_map(|piece| Some(overlap.ranges(piece)?.1)));
        if local.is_empty() {
            return None;
        }
        let mut remote =
            Vec::from_iter(pieces.clone().filter_map(|piece| Some(overlap.ranges(piece)?.0)));
        local.sort_unstable_by_key(|range| range.start);
        remote.sort_unstable_by_key(|range| range.start);
        intersect(remote.into_iter(), local.into_iter())
            .then(|| all_or_nothing(op, |op| overlap.through_snapshot(op, pieces)))
    }

    #[inline]
    fn with(self, key: &Import) -> Option<Overlap<'_>> {
        Some(Overlap { key, base: key.location?, direction: self })
    }
}

impl Overlap<'_> {
    fn is_in_key(self, span: Span<'_>) -> bool {
        self.base.overlaps(self.key.key.len, span.location(), span.len)
    }

    /// A piece's remote and local bytes. `None` if it is empty or goes onto itself, as it then
    /// changes nothing.
    fn ranges(self, (offset, span): Piece<'_>) -> Option<(Range<u64>, Range<u64>)> {
        let (remote, local) = (self.base.at(offset), span.location());
        (span.len > 0 && remote != local).then(|| (remote.range(span.len), local.range(span.len)))
    }

    /// Moves a chunk at a time, starting at the end towards which the bytes move. No chunk then
    /// lands on one that has yet to be read.
    #[cold]
    fn shift(self, op: &mut Posting<'_>, offset: usize, span: Span<'_>) -> Result<()> {
        let (remote, local) = (self.base.at(offset).range(0).start, span.location().range(0).start);
        let upwards = (remote > local) == matches!(self.direction, Direction::Put { .. });
        // The CPU cannot copy a dma-buf, so its chunks are too short to overlap themselves.
        let size = if span.region.is_some() { CHUNK } else { remote.abs_diff(local) as usize };
        let count = span.len.div_ceil(size);
        if span.region.is_none() && count > MAX_STEPS {
            let len = span.len;
            return Err(error!(
                InvalidInput,
                "{len} bytes of a dma-buf overlap their target, which is only {size} bytes away"
            )
            .remedy("transfer through other memory"));
        }
        for index in 0..count {
            let at = size * if upwards { count - 1 - index } else { index };
            let chunk = span.part(at, size.min(span.len - at));
            if span.region.is_some() {
                self.through_snapshot(op, [(offset + at, chunk)].into_iter())?;
            } else {
                op.flush()?;
                self.in_place(op, [(offset + at, chunk)].into_iter())?;
            }
        }
        Ok(())
    }

    /// Reads every source that lies in the key's memory before it writes any destination there.
    #[cold]
    fn through_snapshot<'s>(
        self,
        op: &mut Posting<'_>,
        pieces: impl Iterator<Item = Piece<'s>> + Clone,
    ) -> Result<()> {
        let inside = pieces.clone().filter(move |&(_, span)| self.is_in_key(span));
        let outside = pieces.filter(move |&(_, span)| !self.is_in_key(span));
        let mut snapshot = room_for(inside.clone())?;
        // The CPU is about to use the spans, so the device must first be done with them.
        op.flush()?;
        match self.direction {
            Direction::Put { striped } => {
                for ((_, span), copy) in share_out(&mut snapshot, inside.clone()) {
                    region(span)?.read(span.start, copy)?;
                }
                for ((offset, _), copy) in share_out(&mut snapshot, inside) {
                    let view = path::mapping(op, self.key, true)?;
                    put::write(op, self.key, view, offset, Side::Bytes(&*copy), op.wr(), striped)?;
                }
                self.in_place(op, outside)
            }
            Direction::Get => {
                let copies = share_out(&mut snapshot, inside.clone());
                let copies = copies.map(|((offset, _), copy)| (offset, Side::Bytes(copy)));
                get::read_each(op, self.key, copies, Route::Best)?;
                self.in_place(op, outside)?;
                op.flush()?;
                share_out(&mut snapshot, inside)
                    .try_for_each(|((_, span), copy)| region(span)?.write(span.start, copy))
            }
        }
    }

    /// The ordinary transfer, for pieces that do not overlap.
    fn in_place<'s>(
        self,
        op: &mut Posting<'_>,
        mut pieces: impl Iterator<Item = Piece<'s>>,
    ) -> Result<()> {
        let Direction::Put { striped } = self.direction else {
            let pieces = pieces.map(|(offset, span)| (offset, Side::Span(span)));
            return get::read_each(op, self.key, pieces, Route::Best);
        };
        pieces.try_for_each(|(offset, span)| {
            let view = path::mapping(op, self.key, span.region.is_some())?;
            put::write(op, self.key, view, offset, Side::Span(span), op.wr(), striped)
        })
    }
}

/// Waits for the peer's earlier operations under the caller's deadline, and then runs `transfer` with
/// none. One that stopped half-way would have overwritten part of its source, and could not be
/// repeated.
#[cold]
fn all_or_nothing(
    op: &mut Posting<'_>,
    transfer: impl FnOnce(&mut Posting<'_>) -> Result<()>,
) -> Result<()> {
    op.link.request_flush();
    op.wait_for_room(|link| link.flush_result().transpose())?;
    op.without_deadline(transfer)
}

fn region(span: Span<'_>) -> Result<&Region> {
    span.region.ok_or_else(|| {
        error!(InvalidInput, "the pieces overlap their targets, and the CPU cannot copy a dma-buf")
            .remedy("transfer through other memory")
    })
}

/// Zeroed bytes for a copy of all the pieces, if the CPU can reach them.
fn room_for<'s>(mut pieces: impl Iterator<Item = Piece<'s>>) -> Result<Vec<u8>> {
    let add = |sum: usize, (_, span): Piece<'_>| region(span).map(|_| sum.saturating_add(span.len));
    let (len, mut bytes) = (pieces.try_fold(0, add)?, Vec::new());
    bytes.try_reserve_exact(len).map_err(|_| {
        error!(Exhausted, "no memory for a copy of {len} bytes that overlap their target")
    })?;
    bytes.resize(len, 0);
    Ok(bytes)
}

/// Gives each piece its part of `bytes`.
fn share_out<'s>(
    mut bytes: &mut [u8],
    pieces: impl Iterator<Item = Piece<'s>>,
) -> impl Iterator<Item = (Piece<'s>, &mut [u8])> {
    pieces.map_while(move |piece| Some((piece, bytes.split_off_mut(..piece.1.len)?)))
}

/// Whether two lists of ranges have a byte in common. Each is sorted by start, with none empty.
fn intersect(a: impl Iterator<Item = Range<u64>>, b: impl Iterator<Item = Range<u64>>) -> bool {
    let (mut a, mut b) = (a.peekable(), b.peekable());
    while let (Some(first), Some(second)) = (a.peek(), b.peek()) {
        if first.end <= second.start {
            a.next();
        } else if second.end <= first.start {
            b.next();
        } else {
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn sorted_ranges() -> impl Strategy<Value = Vec<Range<u64>>> {
        prop::collection::vec((0..60u64, 1..9u64), 0..5).prop_map(|mut ranges| {
            ranges.sort_by_key(|&(start, _)| start);
            ranges.into_iter().map(|(start, len)| start..start + len).collect()
        })
    }

    proptest! {
        #[test]
        fn lists_intersect_if_any_byte_is_in_both(a in sorted_ranges(), b in sorted_ranges()) {
            let expected = a.iter().cloned().flatten().any(|byte| b.iter().any(|it| it.contains(&byte)));
            prop_assert_eq!(intersect(a.into_iter(), b.into_iter()), expected);
        }
    }
}
