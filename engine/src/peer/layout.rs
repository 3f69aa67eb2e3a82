//! Strided layouts, and walking two of them in step.

use bellpull_base::error;

use crate::Result;

/// Which elements of some memory take part: equal blocks at equal distances, as in an MPI vector.
///
/// It counts in the elements of the local slice, or in bytes for a span or a buffer.
///
/// ```
/// # use bellpull::{Access, Engine, EngineOptions};
/// # let engine = Engine::open(&EngineOptions::default())?;
/// # let memory = engine.allocate(4096)?;
/// # let grant = memory.grant(.., Access::READ | Access::WRITE)?;
/// # let mut worker = engine.worker()?;
/// # let id = worker.loopback()?;
/// # let key = worker.peer(id)?.unpack(&grant.pack())?;
/// use bellpull::Layout;
///
/// // The third column of a row-major matrix of 4 rows and 8 columns starts at element 2.
/// let (column, values) = (Layout::strided(4, 1, 8), [10u64, 11, 12, 13]);
/// worker.peer(id)?.put_strided(&key, 2 * 8, column, &values, Layout::contiguous(4)).wait()?;
/// assert_eq!(memory.load((3 * 8 + 2) * 8)?, 13);
/// # Ok::<(), bellpull::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    blocks: usize,
    block: usize,
    stride: usize,
}

impl Layout {
    /// The first `count` elements.
    #[inline(always)]
    pub const fn contiguous(count: usize) -> Self {
        Self { blocks: 1, block: count, stride: count }
    }

    /// `blocks` runs of `block` elements each, whose starts are `stride` elements apart. They may
    /// not overlap.
    pub const fn strided(blocks: usize, block: usize, stride: usize) -> Self {
        Self { blocks, block, stride }
    }

    /// How many elements it has, and how many bytes lie from the first to the end of the last.
    #[inline]
    fn measure(self, unit: usize) -> Result<(usize, usize)> {
        let Self { blocks, block, stride } = self;
        if blocks == 0 || block == 0 {
            return Ok((0, 0));
        }
        if blocks > 1 && stride < block {
            return Err(error!(
                InvalidInput,
                "blocks of {block} elements overlap at a stride of {stride}"
            ));
        }
        let extent = (blocks - 1)
            .checked_mul(stride)
            .and_then(|last| last.checked_add(block)?.checked_mul(unit));
        let extent =
            extent.ok_or_else(|| error!(OutOfBounds, "{self:?} is larger than any memory"))?;
        Ok((blocks * block, extent))
    }
}

/// The stretches that are contiguous on both sides of a transfer, in rising order.
#[derive(Clone, Copy, Debug)]
pub(super) struct Runs {
    remote: Cursor,
    local: Cursor,
    /// The elements that remain.
    pub left: usize,
    /// The most elements in one run.
    pub longest: usize,
    /// The remote bytes from the first element to the end of the last.
    pub extent: usize,
}

/// In elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub remote: usize,
    pub local: usize,
    pub len: usize,
}

#[derive(Clone, Copy, Debug)]
struct Cursor {
    layout: Layout,
    at: usize,
    left_in_block: usize,
}

impl Runs {
    /// Checks that the layouts match, and that the local one fits in `local_bytes`.
    #[inline]
    pub fn new(remote: Layout, local: Layout, unit: usize, local_bytes: usize) -> Result<Self> {
        let ((count, extent), (local_count, local_extent)) =
            (remote.measure(unit)?, local.measure(unit)?);
        if count != local_count {
            return Err(error!(
                InvalidInput,
                "the remote layout has {count} elements, and the local one {local_count}"
            ));
        }
        if local_extent > local_bytes {
            return Err(error!(
                OutOfBounds,
                "the local layout covers {local_extent} bytes, and there are {local_bytes}"
            ));
        }
        let cursor = |layout: Layout| {
            let layout =
                if layout.stride == layout.block { Layout::contiguous(count) } else { layout };
            Cursor { layout, at: 0, left_in_block: layout.block }
        };
        Ok(Self {
            remote: cursor(remote),
            local: cursor(local),
            left: count,
            longest: usize::MAX,
            extent,
        })
    }

    /// Splits off the next `count` elements, or all that remain.
    #[inline]
    pub fn split_off(&mut self, count: usize) -> Self {
        let first = Self { left: self.left.min(count), ..*self };
        let mut rest = first;
        while rest.next().is_some() {}
        (self.remote, self.local, self.left) = (rest.remote, rest.local, self.left - first.left);
        first
    }
}

impl Iterator for Runs {
    type Item = Run;

    #[inline]
    fn next(&mut self) -> Option<Run> {
        let len = self
            .left
            .min(self.longest)
            .min(self.remote.left_in_block)
            .min(self.local.left_in_block);
        self.left -= len;
        (len > 0).then(|| Run {
            remote: self.remote.advance(len),
            local: self.local.advance(len),
            len,
        })
    }
}

impl Cursor {
    /// Returns where it was.
    #[inline]
    fn advance(&mut self, count: usize) -> usize {
        let (at, Layout { block, stride, .. }) = (self.at, self.layout);
        (self.at, self.left_in_block) = match self.left_in_block - count {
            // Past the last block this may wrap, and is never used.
            0 => ((at + count - block).wrapping_add(stride), block),
            left => (at + count, left),
        };
        at
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn elements(Layout { blocks, block, stride }: Layout) -> impl Iterator<Item = usize> {
        (0..blocks).flat_map(move |index| index * stride..index * stride + block)
    }

    proptest! {
        #[test]
        fn runs_pair_the_elements_in_order(
            (a, b, c) in (0..5usize, 0..5usize, 0..5usize),
            gaps in (0..3usize, 0..3usize),
            (longest, round) in (1..9usize, 1..20usize),
        ) {
            let remote = Layout::strided(a * b, c, c + gaps.0);
            let local = Layout::strided(c * a, b, b + gaps.1);
            let mut runs = Runs { longest, ..Runs::new(remote, local, 4, 1 << 20).unwrap() };
            prop_assert_eq!(runs.extent, elements(remote).last().map_or(0, |last| 4 * last + 4));
            let mut pairs = Vec::new();
            while runs.left > 0 {
                for run in runs.split_off(round) {
                    prop_assert!(run.len <= longest);
                    pairs.extend((run.remote..).zip(run.local..).take(run.len));
                }
            }
            prop_assert_eq!(pairs, elements(remote).zip(elements(local)).collect::<Vec<_>>());
        }

        #[test]
        fn no_layout_overflows(numbers in prop::array::uniform3(prop_oneof![0..3usize, usize::MAX - 2.., any::<usize>()])) {
            let layout = Layout::strided(numbers[0], numbers[1], numbers[2]);
            for run in Runs::new(layout, layout, 8, usize::MAX).into_iter().flatten().take(10) {
                prop_assert!((run.remote + run.len).checked_mul(8).is_some());
            }
        }
    }
}
