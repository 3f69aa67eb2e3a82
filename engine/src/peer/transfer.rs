//! Puts, gets and atomics, as jobs for a link's backlog.

use std::sync::Arc;

use bellpull_base::error;

use super::data::Side;
use super::{overlap, path, put};
use crate::import::Import;
use crate::memory::OwnedSpan;
use crate::transport::{Avoided, LaneIx, Wr};
use crate::verbs::{Access, FrozenBuffer, Remote, Request};
use crate::worker::{Job, LinkMut, Posting};
use crate::{Memory, Result, View};

pub(super) const MAX_PIECES: usize = 1 << 20;

/// Pieces that move in one direction, in no order.
pub(super) struct Transfer {
    key: Arc<Import>,
    /// [`Access::WRITE`] for a put, and [`Access::READ`] for a get.
    right: Access,
    /// None is empty.
    pieces: Vec<Piece>,
    /// The bytes of the pieces that were slices.
    copies: Vec<u8>,
    /// Where a get into a `Buffer` lands first, since a buffer belongs to one device.
    landing: Option<Memory>,
    total: usize,
    avoided: Avoided,
    /// How many turns its lanes have had.
    turn: usize,
    /// The first piece that is not posted whole, and how much of it is.
    next: usize,
    done: usize,
}

struct Piece {
    /// Where it lies in the key's range.
    offset: usize,
    len: usize,
    local: Local,
}

enum Local {
    Span(OwnedSpan),
    /// It starts here in [`Transfer::copies`].
    Copy(usize),
    /// All of it. Such a piece is its transfer's only one.
    Frozen(FrozenBuffer),
}

impl Transfer {
    /// Checks each piece, at its offset in the key's range. It gives `None` if one cannot wait in a
    /// backlog: a get's slice, a span that may overlap the other side, or too many of them.
    pub fn new<'d>(
        link: &LinkMut<'_>,
        key: &Import,
        right: Access,
        sides: impl IntoIterator<Item = (usize, Side<'d, &'d [u8]>)>,
    ) -> Result<Option<Self>> {
        link.check_owner(key.owner)?;
        let (mut pieces, mut copies, mut avoided) =
            (Vec::new(), Vec::new(), path::avoided(key, None));
        for (offset, side) in sides {
            let len = side.len();
            key.check(right, offset, len)?;
            let local = match side {
                _ if len == 0 => continue,
                _ if pieces.len() == MAX_PIECES => return Ok(None),
                Side::Span(span) => Local::Span(OwnedSpan::new(span)),
                Side::Bytes(_) if right == Access::READ => return Ok(None),
                Side::Bytes(bytes) => {
                    copies.extend_from_slice(bytes);
                    Local::Copy(copies.len() - len)
                }
            };
            avoided.ours |= path::avoided(key, side.span()).ours;
            pieces.push(Piece { offset, len, local });
        }
        let start = pieces.iter().map(|piece| piece.offset).min().unwrap_or(0);
        let extent = pieces.iter().map(|piece| piece.offset + piece.len - start).max().unwrap_or(0);
        let may_overlap = |piece: &Piece| matches!(&piece.local, Local::Span(it) if overlap::extents_meet(key, start, extent, it.as_span()));
        if pieces.iter().any(may_overlap) {
            return Ok(None);
        }
        let (key, total) = (share(link, key)?, pieces.iter().map(|piece| piece.len).sum());
        Ok(Some(Self {
            key,
            right,
            pieces,
            copies,
            landing: None,
            total,
            avoided,
            turn: 0,
            next: 0,
            done: 0,
        }))
    }

    /// A get of `len` bytes, which are [delivered](Job::deliver) to a buffer.
    pub fn for_buffer(
        link: &LinkMut<'_>,
        key: &Import,
        offset: usize,
        len: usize,
    ) -> Result<Option<Self>> {
        path::check(link, key, Access::READ, offset, len)?;
        let landing = link.engine().allocate(len.max(1))?;
        let get = Self::new(link, key, Access::READ, [(offset, Side::Span(landing.span(..len)?))])?;
        Ok(get.map(|get| Self { landing: Some(landing), ..get }))
    }

    /// A put that keeps `frozen`, and no copy of it.
    pub fn of_frozen(
        link: &LinkMut<'_>,
        key: &Import,
        offset: usize,
        frozen: &FrozenBuffer,
    ) -> Result<Option<Self>> {
        let len = frozen.len();
        path::check(link, key, Access::WRITE, offset, len)?;
        let piece = (len > 0).then(|| Piece { offset, len, local: Local::Frozen(frozen.clone()) });
        let empty = Self::new(link, key, Access::WRITE, [])?;
        Ok(empty.map(|empty| Self { pieces: Vec::from_iter(piece), total: len, ..empty }))
    }

    pub fn boxed(made: Result<Option<Self>>) -> Result<Option<Box<dyn Job>>> {
        Ok(made?.map(|transfer| Box::new(transfer) as _))
    }

    /// The offset and the local side of what comes next, up to `most` bytes.
    fn part(&self, most: usize) -> Option<(usize, Side<'_, &[u8]>)> {
        let piece = self.pieces.get(self.next)?;
        let len = most.min(piece.len - self.done);
        let side = match &piece.local {
            Local::Span(span) => Side::Span(span.as_span().part(self.done, len)),
            Local::Copy(start) => Side::Bytes(&self.copies[start + self.done..][..len]),
            Local::Frozen(frozen) => Side::Bytes(&frozen[self.done..][..len]),
        };
        Some((piece.offset + self.done, side))
    }

    /// The frozen buffer that comes next, if there is a lane that can read it in place, and that lane.
    fn in_place(&self, link: &LinkMut<'_>) -> Option<(&FrozenBuffer, LaneIx)> {
        let Local::Frozen(frozen) = &self.pieces.get(self.next)?.local else { return None };
        let (lane, rdma) = (path::home_lane(link, &self.key)?, link.rdma());
        // Buffers belong to the first device, which a failover may have left behind.
        let is_readable = rdma[lane].rail().device() == 0;
        (is_readable && frozen.len() > rdma.max_inline()).then_some((frozen, lane))
    }

    fn skip(&mut self, len: usize) {
        self.done += len;
        if self.done == self.pieces[self.next].len {
            (self.next, self.done) = (self.next + 1, 0);
        }
    }

    /// Copies a burst through the key's mapping, for as long as the CPU can reach the pieces.
    fn copy(&mut self, op: &mut Posting<'_>) -> Result<()> {
        let mut left = Posting::BURST;
        while let Some((offset, side)) =
            self.part(left).filter(|it| left > 0 && it.1.is_reachable())
        {
            let len = side.len();
            op.on_copy(len);
            match side {
                Side::Bytes(bytes) => View(&self.key).write(offset, bytes),
                Side::Span(span) => View(&self.key).copy(offset, span, self.right),
            }?;
            self.skip(len);
            left -= len;
        }
        Ok(())
    }

    /// Posts about `size` bytes on one lane, with one doorbell. Tells whether there were any.
    fn post_run(&mut self, op: &mut Posting<'_>, lane: LaneIx, size: usize) -> Result<bool> {
        let (mut posted, mut last) = (0, None);
        let ended = loop {
            let Some((offset, side)) = self.part(size).filter(|_| posted < size) else {
                break Ok(());
            };
            if !op.is_hungry(lane, side.len()) {
                break Ok(());
            }
            match self.post(op, lane, offset, side) {
                Ok((len, remote)) => {
                    (posted, last) = (posted + len, Some(remote));
                    self.skip(len);
                }
                Err(error) => break Err(error),
            }
        };
        if let Some(last) = last.filter(|_| self.right == Access::WRITE && self.key.is_relaxed) {
            put::follow_relaxed_write(op, &self.key, lane, last)?;
        }
        op.link.ring();
        ended.map(|()| posted > 0)
    }

    /// Posts one WR for the start of `side`. Returns its length and its remote address.
    fn post(
        &self,
        op: &mut Posting<'_>,
        lane: LaneIx,
        offset: usize,
        side: Side<'_, &[u8]>,
    ) -> Result<(usize, Remote)> {
        let wr = Wr { deferred: true, ..Wr::default() };
        if let Some((frozen, _)) = self.in_place(&op.link).filter(|&(_, home)| home == lane) {
            let ((to, _), len) = (put::target(op, &self.key, lane, offset)?, side.len());
            let write = Request::write(frozen.source(self.done..self.done + len)?, to);
            return op.post(lane, Wr { bytes: len, ..wr }, write).map(|()| (len, to));
        }
        if self.right == Access::WRITE {
            return put::write_once(op, &self.key, lane, offset, side, wr);
        }
        let span = side.span().ok_or_else(|| error!(InvalidInput, "a get needs a span"))?;
        let (from, rail) = path::remote_addr(&op.link, &self.key, lane, offset)?;
        let wr = Wr { fetches: true, bytes: span.len, ..wr };
        op.post(lane, wr, Request::read(span.sink(rail)?, from)).map(|()| (span.len, from))
    }
}

impl Job for Transfer {
    fn advance(&mut self, op: &mut Posting<'_>) -> Result<Option<u64>> {
        self.key.check(self.right, 0, 0)?;
        let is_reachable = self.part(1).is_some_and(|(_, side)| side.is_reachable());
        if path::mapping(op, &self.key, is_reachable)?.is_some() {
            self.copy(op)?;
        } else if let Some((_, lane)) = self.in_place(&op.link) {
            let size = op.piece_size(self.total, 1);
            while self.post_run(op, lane, size)? {}
        } else {
            let stripes = op.stripes(self.total, self.avoided)?;
            let size = op.piece_size(self.total, stripes.count()).max(1);
            // Each lane takes more as soon as it has room, so a faster one carries more.
            let mut idle_turns = 0;
            while idle_turns < stripes.count() && self.next < self.pieces.len() {
                let lane = stripes.lane(self.turn);
                self.turn += 1;
                idle_turns = if self.post_run(op, lane, size)? { 0 } else { idle_turns + 1 };
            }
        }
        Ok((self.next == self.pieces.len()).then_some(0))
    }

    fn rewind(&mut self) -> bool {
        (self.next, self.done) = (0, 0);
        true
    }

    fn copied(&self) -> usize {
        self.copies.len()
            + size_of_val(&self.pieces[..])
            + self.landing.as_ref().map_or(0, Memory::len)
    }

    fn deliver(&self, into: &mut [u8]) {
        if let Some(landing) = &self.landing {
            landing.read(0, into).expect("it was made for this buffer");
        }
    }
}

/// An operation that is one WR, and fetches one word.
pub(super) struct OneWord<F> {
    key: Arc<Import>,
    issue: F,
    is_repeatable: bool,
}

impl<F: Fn(&mut Posting<'_>, &Import) -> Result<u64> + Send + Sync + 'static> OneWord<F> {
    pub fn read(link: &LinkMut<'_>, key: &Import, issue: F) -> Result<Box<dyn Job>> {
        Ok(Box::new(Self { key: share(link, key)?, issue, is_repeatable: true }))
    }

    pub fn atomic(link: &LinkMut<'_>, key: &Import, issue: F) -> Result<Box<dyn Job>> {
        Ok(Box::new(Self { key: share(link, key)?, issue, is_repeatable: false }))
    }
}

impl<F: Fn(&mut Posting<'_>, &Import) -> Result<u64> + Send + Sync> Job for OneWord<F> {
    fn advance(&mut self, op: &mut Posting<'_>) -> Result<Option<u64>> {
        if !op.is_hungry(LaneIx::PRIMARY, 8) {
            return Ok(None);
        }
        (self.issue)(op, &self.key).map(Some)
    }

    fn rewind(&mut self) -> bool {
        self.is_repeatable
    }
}

/// A handle to a key that the caller has only lent.
fn share(link: &LinkMut<'_>, key: &Import) -> Result<Arc<Import>> {
    let shared = link.engine().shared.imports.find(key.owner, key.key.grant);
    shared.ok_or_else(|| error!(ForeignKey, "the key was unpacked by another engine"))
}
