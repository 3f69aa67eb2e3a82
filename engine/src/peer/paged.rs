//! Paged transfers: many equal pages, each with an index at either end.
//!
//! The pages are checked once, and go out in *runs*: WRs on one lane that share a doorbell, and of
//! which only the last can have a CQE. The lanes take turns, a run each.

use std::ops::Range;

use bellpull_base::error;

use super::data::Side;
use super::op::Issue;
use super::overlap::{self, Direction};
use super::path::{self, Route};
use super::transfer::Transfer;
use super::{Op, OpKind, Peer, Signal, get, put};
use crate::import::Import;
use crate::transport::Wr;
use crate::verbs::{Access, Payload, Registration, Remote, Request};
use crate::wire::MAX_LANES;
use crate::worker::{Ended, Job, LinkMut, Posting};
use crate::{RemoteKey, Result, Span};

/// Some pages of a key's range or of a [`Span`], in the order in which they are transferred.
///
/// ```
/// # use bellpull::{Access, Engine, EngineOptions};
/// # let engine = Engine::open(&EngineOptions::default())?;
/// # let theirs = engine.allocate(8 * 4096)?;
/// # let grant = theirs.grant(.., Access::READ | Access::WRITE)?;
/// # let mut worker = engine.worker()?;
/// # let id = worker.loopback()?;
/// # let key = worker.peer(id)?.unpack(&grant.pack())?;
/// use bellpull::Pages;
///
/// let ours = engine.allocate(4 * 4096)?;
/// ours.store(3 * 4096, 42)?;
/// // Our pages 3 and 0 become their pages 1 and 6.
/// let (remote, local) = (Pages::new(&[1, 6], 4096, 4096), Pages::new(&[3, 0], 4096, 4096));
/// worker.peer(id)?.put_pages(&key, 0, remote, ours.span(..)?, local).wait()?;
/// assert_eq!(theirs.load(4096)?, 42);
/// # Ok::<(), bellpull::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages<'a> {
    indices: &'a [u32],
    len: usize,
    stride: usize,
}

impl<'a> Pages<'a> {
    /// For each of `indices`, the `len` bytes at `index * stride`. The stride must be at least `len`.
    pub const fn new(indices: &'a [u32], len: usize, stride: usize) -> Self {
        Self { indices, len, stride }
    }

    /// The bytes from the start of page 0 to the end of the furthest page.
    #[inline(always)]
    fn extent(self) -> Result<usize> {
        let Self { indices, len, stride } = self;
        if stride < len {
            return Err(error!(
                InvalidInput,
                "pages of {len} bytes overlap at a stride of {stride}"
            ));
        }
        if indices.is_empty() {
            return Ok(0);
        }
        let last = indices.iter().fold(0, |last, &index| index.max(last));
        (last as usize).checked_mul(stride).and_then(|start| start.checked_add(len)).ok_or_else(
            || error!(OutOfBounds, "page {last} at a stride of {stride} is beyond any memory"),
        )
    }
}

impl Peer<'_> {
    /// Writes each `local` page of `from` to the matching `remote` page, which counts from `offset`
    /// in the key's range. The two must have equally many pages, of one length.
    ///
    /// It is one operation, with one completion. From 256 KiB in all, it is spread over every NIC.
    #[doc(alias = "scatter")]
    pub fn put_pages<'a>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        remote: Pages<'a>,
        from: Span<'a>,
        local: Pages<'a>,
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a>> {
        Op::new(self, Paged::<false> { key: &key.import, offset, remote, span: from, local })
    }

    /// A [`put_pages`](Self::put_pages), and then `signal`. Whoever sees the signal sees all of the
    /// pages, so with [`Signal::add`] the target counts its transfers.
    ///
    /// If the pages are spread, the signal is sent once they have landed. Only [`queue`](Op::queue)
    /// returns before that.
    pub fn put_pages_with_signal<'a>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        remote: Pages<'a>,
        from: Span<'a>,
        local: Pages<'a>,
        signal: Signal<'a>,
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a>> {
        let pages = Paged { key: &key.import, offset, remote, span: from, local };
        Op::new(self, Signalled(pages, signal))
    }

    /// As [`put_pages`](Self::put_pages), in the other direction.
    #[doc(alias = "gather")]
    pub fn get_pages<'a>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        remote: Pages<'a>,
        into: Span<'a>,
        local: Pages<'a>,
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a>> {
        Op::new(self, Paged::<true> { key: &key.import, offset, remote, span: into, local })
    }
}

#[derive(Clone, Copy)]
struct Paged<'a, const GETS: bool> {
    key: &'a Import,
    offset: usize,
    remote: Pages<'a>,
    span: Span<'a>,
    local: Pages<'a>,
}

impl<const GETS: bool> OpKind for Paged<'_, GETS> {
    type Output = ();
}

impl<const GETS: bool> Issue for Paged<'_, GETS> {
    #[inline(never)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        self.transfer(op).into()
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        Transfer::boxed(self.to_transfer(link))
    }
}

/// Pages that are put, and then a signal.
struct Signalled<'a>(Paged<'a, false>, Signal<'a>);

impl OpKind for Signalled<'_> {
    type Output = ();
}

impl Issue for Signalled<'_> {
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        let Self(pages, signal) = self;
        match signal.check(&op.link).and_then(|()| pages.transfer(op)) {
            Ok(()) => signal.issue(op),
            Err(error) => Result::<()>::Err(error).into(),
        }
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        self.0.to_transfer(link)?.map(|pages| self.1.after(link, Some(pages))).transpose()
    }
}

impl<'a, const GETS: bool> Paged<'a, GETS> {
    const DIRECTION: Direction =
        if GETS { Direction::Get } else { Direction::Put { striped: true } };

    const RIGHT: Access = if GETS { Access::READ } else { Access::WRITE };

    fn to_transfer(self, link: &LinkMut<'_>) -> Result<Option<Transfer>> {
        self.check(link)?;
        Transfer::new(link, self.key, Self::RIGHT, self.sides())
    }

    fn transfer(&self, op: &mut Posting<'_>) -> Result<()> {
        let (key, span) = (self.key, self.span);
        let extent = self.check(&op.link)?;
        if overlap::extents_meet(key, self.offset, extent, span) {
            let pieces = Vec::from_iter(self.pieces());
            if let Some(result) = Self::DIRECTION.transfer_if_pieces_overlap(op, key, &pieces) {
                return result;
            }
        }
        let is_mapped = path::mapping(op, key, span.region.is_some())?.is_some();
        if is_mapped || !op.link.rdma().is_one_piece(self.remote.len) {
            return self.piece_by_piece(op);
        }
        match GETS {
            true => self.post_runs(op, |mr, range, from| {
                mr.sink(range).ok().map(|sink| Request::read(sink, from))
            }),
            false => self.post_runs(op, |mr, range, to| {
                mr.source(range).ok().map(|source| Request::write(source, to))
            }),
        }
    }

    /// Gives the extent of the remote pages.
    #[inline(always)]
    fn check(&self, link: &LinkMut<'_>) -> Result<usize> {
        let [theirs, ours] = [self.remote, self.local].map(|it| (it.indices.len(), it.len));
        if theirs != ours {
            let ((count, len), (local_count, local_len)) = (theirs, ours);
            return Err(error!(
                InvalidInput,
                "there are {count} remote pages of {len} bytes, and {local_count} local ones of \
                 {local_len}"
            ));
        }
        let (extent, local_extent, len) =
            (self.remote.extent()?, self.local.extent()?, self.span.len);
        if local_extent > len {
            return Err(error!(
                OutOfBounds,
                "the local pages reach byte {local_extent}, and the span has {len}"
            ));
        }
        path::check(link, self.key, Self::RIGHT, self.offset, extent).map(|()| extent)
    }

    /// Each page, as its offset in the key's range and its part of the span.
    fn pieces(&self) -> impl Iterator<Item = (usize, Span<'a>)> {
        let Self { offset, remote, span, local, .. } = *self;
        remote.indices.iter().zip(local.indices).map(move |(&theirs, &ours)| {
            (
                offset + theirs as usize * remote.stride,
                span.part(ours as usize * local.stride, local.len),
            )
        })
    }

    fn sides<B>(&self) -> impl Iterator<Item = (usize, Side<'a, B>)> {
        self.pieces().map(|(offset, span)| (offset, Side::Span(span)))
    }

    /// For pages that are copied through a mapping, or that do not make one WR each.
    #[inline(never)]
    fn piece_by_piece(&self, op: &mut Posting<'_>) -> Result<()> {
        match GETS {
            true => op.batch(|op| get::read_each(op, self.key, self.sides(), Route::Best)),
            false => put::write_each(op, self.key, self.sides::<&[u8]>(), Route::Best),
        }
    }

    /// `request` makes the WR for a range of an MR, and the remote address of that page.
    #[inline(always)]
    fn post_runs<P: Payload>(
        &self,
        op: &mut Posting<'_>,
        request: impl Fn(&'a Registration, Range<usize>, Remote) -> Option<Request<P>> + Copy,
    ) -> Result<()> {
        let Self { key, offset, remote, span, local } = *self;
        // A page that makes one WR is short, and the cast lets the compiler know it.
        let (count, len) = (remote.indices.len(), remote.len as u32 as usize);
        let stripes = op.stripes(count.saturating_mul(len), path::avoided(key, Some(span)))?;
        let is_relaxed = !GETS && key.is_relaxed;
        if is_relaxed {
            op.pass_fence()?;
        }
        let wr = Wr { bytes: len, fetches: GETS, ..op.wr() };
        let mut shares = Shares::new(count, stripes.count());
        while let Some((stripe, share)) = shares.next_turn() {
            let lane = stripes.lane(stripe);
            let (first, rail) = path::remote_addr(&op.link, key, lane, offset)?;
            let mr = span.registration(rail)?;
            let (remote_stride, local_stride, start) = (remote.stride, local.stride, span.start);
            let remote_page = move |index: u32| first.at((index as usize * remote_stride) as u64);
            let (theirs, ours) = (&remote.indices[share.clone()], &local.indices[share]);
            let posted = op.post_run(lane, wr, theirs, ours, move |theirs, ours| {
                let start = start + ours as usize * local_stride;
                request(mr, start..start + len, remote_page(theirs))
            })?;
            shares.advance(stripe, posted);
            if is_relaxed {
                // Any run may turn out to be the last, should the next one time out.
                put::follow_relaxed_write(op, key, lane, remote_page(theirs[posted - 1]))?;
            }
        }
        Ok(())
    }
}

/// The pages that each lane has yet to post. The lanes start with equal shares, give or take one.
struct Shares {
    count: usize,
    lanes: usize,
    /// The first page of each lane's that is not posted.
    next: [usize; MAX_LANES],
    turn: usize,
}

impl Shares {
    #[inline(always)]
    fn new(count: usize, lanes: usize) -> Self {
        let mut shares = Self { count, lanes, next: [0; MAX_LANES], turn: 0 };
        (1..lanes).for_each(|lane| shares.next[lane] = shares.end(lane - 1));
        shares
    }

    #[inline(always)]
    fn end(&self, lane: usize) -> usize {
        if lane + 1 == self.lanes {
            self.count
        } else {
            (self.count * (lane + 1)).div_ceil(self.lanes)
        }
    }

    /// The next lane in turn that has pages left, and those pages.
    #[inline(always)]
    fn next_turn(&mut self) -> Option<(usize, Range<usize>)> {
        (0..self.lanes).find_map(|_| {
            let lane = self.turn;
            self.turn = if lane + 1 == self.lanes { 0 } else { lane + 1 };
            Some((lane, self.next[lane]..self.end(lane))).filter(|(_, pages)| !pages.is_empty())
        })
    }

    #[inline(always)]
    fn advance(&mut self, lane: usize, pages: usize) {
        self.next[lane] += pages;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn each_page_is_posted_once_and_the_lanes_share_them_evenly(
            (count, lanes, run) in (0..70usize, 1..=MAX_LANES, 1..9usize),
        ) {
            let mut shares = Shares::new(count, lanes);
            let mut posted = vec![Vec::new(); lanes];
            while let Some((lane, pages)) = shares.next_turn() {
                shares.advance(lane, run.min(pages.len()));
                posted[lane].extend(pages.take(run));
                let least = posted.iter().map(Vec::len).min().unwrap();
                prop_assert!(posted[lane].len() <= least + run, "a lane has had two turns");
            }
            prop_assert!(posted.iter().all(|pages| pages.len().abs_diff(count / lanes) <= 1));
            prop_assert_eq!(posted.concat(), Vec::from_iter(0..count));
        }

        #[test]
        fn the_extent_covers_every_page_or_is_an_error(
            indices in prop::collection::vec(prop_oneof![0..9u32, u32::MAX - 1..], 0..5),
            sizes in prop::array::uniform2(prop_oneof![0..9usize, any::<usize>()]),
        ) {
            let [len, stride] = sizes;
            let end = |&index: &u32| u128::from(index) * stride as u128 + len as u128;
            let expected = usize::try_from(indices.iter().map(end).max().unwrap_or(0)).ok();
            let extent = Pages::new(&indices, len, stride).extent().ok();
            prop_assert_eq!(extent, expected.filter(|_| stride >= len));
        }
    }
}
