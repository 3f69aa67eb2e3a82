//! Puts.

use bellpull_base::racy;

use super::data::{Local, Side};
use super::layout::Runs;
use super::op::Issue;
use super::overlap::{self, Direction};
use super::path::{self, Route};
use super::transfer::Transfer;
use super::{Data, Layout, Op, OpKind, Peer};
use crate::import::Import;
use crate::transport::{LaneIx, RailIx, Sender, Stripes, Wr};
use crate::verbs::{Access, Buffer, FrozenBuffer, Remote, Request};
use crate::worker::{Ended, Job, LinkMut, Posting};
use crate::{RemoteKey, Result, View};

/// A slice this short may go inline whatever the connection's `max_request`.
const SHORT: usize = 64;

impl Peer<'_> {
    /// Writes `data`, of any size, at `offset` in the key's range.
    #[doc(alias("ucp_put_nbx", "rdma_write"))]
    #[inline(always)]
    pub fn put<'a, D: Data>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        data: D,
    ) -> Op<'a, impl OpKind<Output = D::Output> + use<'a, D>> {
        Op::new(self, Put { key: &key.import, offset, data })
    }

    /// Writes the elements that `local` picks from `data` to those that `remote` picks from
    /// `offset` on. The two must have equal counts.
    pub fn put_strided<'a, D: Data>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        remote: Layout,
        data: D,
        local: Layout,
    ) -> Op<'a, impl OpKind<Output = D::Output> + use<'a, D>> {
        Op::new(self, Strided { put: Put { key: &key.import, offset, data }, remote, local })
    }

    /// Writes each piece at its offset, as one operation.
    pub fn put_vectored<'a, D: Data<Output = ()>>(
        &'a mut self,
        key: &'a RemoteKey,
        pieces: &'a [(usize, D)],
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a, D>> {
        Op::new(self, Vectored { key: &key.import, pieces })
    }
}

pub(super) struct Put<'a, D> {
    pub key: &'a Import,
    pub offset: usize,
    pub data: D,
}

impl<D: Data> OpKind for Put<'_, D> {
    type Output = D::Output;
}

impl<D: Data> Issue for Put<'_, D> {
    const STORES: bool = true;

    #[inline(always)]
    fn through_mapping(&mut self, link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        let Side::Bytes(bytes) = self.data.side() else { return None };
        if !(self.key.direct_writes.admits(self.offset, bytes.len())
            && link.admits_mapping(self.key))
        {
            return None;
        }
        link.count_operation();
        link.count_mapped_bytes(bytes.len());
        let view = View(self.key);
        // SAFETY: the gate is open only for ranges that are mapped, and that no reference covers.
        unsafe { racy::write(view.at(self.offset), bytes) };
        Some(view.confirm().map(|()| 0))
    }

    #[inline(always)]
    fn post_routine(self, link: &mut LinkMut<'_>, wr: Wr) -> Result<Option<Buffer>, Self> {
        if !self.is_admitted(link) {
            return Err(self);
        }
        // A slice that is too long to go inline is copied to a bounce buffer. That is too much code
        // for every caller, so only the planned attempt has it, which is out of line.
        if let (Side::Bytes(bytes), true) = (self.data.side(), D::IS_SLICE && wr.is_planned)
            && bytes.len() > link.rdma().max_inline()
        {
            let is_posted =
                link.try_bounced_write(wr, bytes, self.key.first.at(self.offset as u64));
            return if is_posted { Ok(None) } else { Err(self) };
        }
        let Some(mut sender) = link.sender() else { return Err(self) };
        self.post_on(&mut sender, wr, 0)
    }

    #[inline(always)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        self.issue_over(op, true)
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        Transfer::boxed(self.transfer(link))
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        self.data.into_buffer().ok()
    }
}

impl<D: Data> Put<'_, D> {
    pub fn transfer(&self, link: &LinkMut<'_>) -> Result<Option<Transfer>> {
        match self.data.frozen() {
            Some(frozen) => Transfer::of_frozen(link, self.key, self.offset, frozen),
            None => Transfer::new(link, self.key, Access::WRITE, [(self.offset, self.data.side())]),
        }
    }

    /// Whether the gates of the key and the link let it go by RDMA with no other check.
    #[inline(always)]
    pub fn is_admitted(&self, link: &LinkMut<'_>) -> bool {
        self.key.posted_writes.admits(self.offset, self.data.side().len())
            && link.admits_rdma(self.key, self.key.is_mapped)
    }

    /// Posts a put that [is admitted](Self::is_admitted) as one routine WR, if `followers` more will
    /// be routine too.
    #[inline(always)]
    pub fn post_on(
        self,
        sender: &mut Sender<'_>,
        wr: Wr,
        followers: u8,
    ) -> Result<Option<Buffer>, Self> {
        let Self { key, offset, data } = self;
        // Some providers take the address of inline data, which would put the whole operation in
        // memory. So a value goes as a copy.
        let mut copy = [0; 8];
        let side = match data.side() {
            Side::Bytes(bytes) if D::IS_VALUE => {
                copy[..D::UNIT].copy_from_slice(bytes);
                Side::Bytes(&copy[..D::UNIT])
            }
            side => side,
        };
        if side.span().is_some_and(|span| overlap::is_possible(key, offset, span)) {
            return Err(Self { key, offset, data });
        }
        if write_routine(sender, key, offset, side, Wr { slot: None, ..wr }, followers) {
            return Ok(data.into_buffer().ok());
        }
        // The queue pair refuses a buffer of another device's, which the general case then places.
        if let Some(Ok(source)) = data.frozen().map(|frozen| frozen.source(..)) {
            let (wr, to) = (
                Wr { bytes: side.len(), holds_buffer: true, slot: None, ..wr },
                key.first.at(offset as u64),
            );
            let fits = sender.takes_whole(wr.bytes) && sender.takes(wr, followers);
            if fits && sender.post(wr, Request::write(source, to)).is_ok() {
                return Ok(None);
            }
        }
        let lent = data.lend(
            #[inline(always)]
            |buffer| {
                let wr = Wr { bytes: buffer.len(), holds_buffer: true, ..wr };
                let is_whole = sender.takes_whole(wr.bytes) && wr.bytes > sender.max_inline();
                if !is_whole || !sender.takes(wr, followers) {
                    return Some(buffer);
                }
                let request = Request::write(buffer, key.first.at(offset as u64));
                sender.post(wr, request).err()?.buffer
            },
        );
        lent.map(|()| None).map_err(|data| Self { key, offset, data })
    }

    /// The general case. Unless it is `striped`, it keeps to the primary lane.
    #[inline(always)]
    pub fn issue_over(self, op: &mut Posting<'_>, striped: bool) -> Ended {
        let Self { key, offset, data } = self;
        match data.into_buffer() {
            Ok(buffer) => put_buffer(op, key, offset, buffer, striped),
            Err(data) => match data.frozen() {
                Some(frozen) => put_frozen(op, key, offset, frozen, striped).into(),
                None => put(op, key, offset, data.side(), striped).into(),
            },
        }
    }
}

/// Posts one piece as a routine write, inline or from a span, and tells whether it could. The gates
/// must have admitted it, and its two sides may not overlap.
#[inline(always)]
fn write_routine(
    sender: &mut Sender<'_>,
    key: &Import,
    offset: usize,
    side: Side<'_, &[u8]>,
    wr: Wr,
    followers: u8,
) -> bool {
    let (wr, to) = (Wr { bytes: side.len(), ..wr }, key.first.at(offset as u64));
    if !sender.takes(wr, followers) {
        return false;
    }
    match side {
        // The queue pair refuses a slice that is too long to go inline.
        Side::Bytes(bytes) => {
            ((1..=SHORT).contains(&bytes.len()) || sender.takes_whole(bytes.len()))
                && sender.post(wr, Request::write(bytes, to)).is_ok()
        }
        Side::Span(span) => {
            if !sender.takes_whole(span.len) {
                return false;
            }
            let Some(source) = span.routine_source(sender.lane().rail()) else { return false };
            sender.post(wr, Request::write(source, to)).is_ok()
        }
    }
}

fn put(
    op: &mut Posting<'_>,
    key: &Import,
    offset: usize,
    side: Side<'_, &[u8]>,
    striped: bool,
) -> Result<()> {
    path::check(&op.link, key, Access::WRITE, offset, side.len())?;
    let view = path::mapping(op, key, side.is_reachable())?;
    let wr = Wr { awaited: op.slot().is_some(), ..op.wr() };
    Direction::Put { striped }
        .transfer_if_overlapping(op, key, offset, side.span())
        .unwrap_or_else(|| write(op, key, view, offset, side, wr, striped))
}

/// Posts a buffer in place if one WR can carry it, and otherwise copies it like a slice.
fn put_buffer(
    op: &mut Posting<'_>,
    key: &Import,
    offset: usize,
    buffer: Buffer,
    striped: bool,
) -> Ended {
    let result = match target_in_place(op, key, offset, buffer.len(), striped) {
        Ok(Some((lane, to))) => {
            let wr = Wr { awaited: op.slot().is_some(), slot: op.slot(), ..op.wr() };
            return match op.post_buffer(lane, wr, buffer, |buffer| Request::write(buffer, to)) {
                Ok(()) => follow_write(op, key, lane, to).into(),
                Err((error, buffer)) => Ended { result: Err(error), buffer },
            };
        }
        Ok(None) => put(op, key, offset, buffer.side(), striped),
        Err(error) => Err(error),
    };
    Ended { result: result.map(|()| 0), buffer: Some(buffer) }
}

/// As [`put_buffer`], for a buffer that the WR only borrows.
fn put_frozen(
    op: &mut Posting<'_>,
    key: &Import,
    offset: usize,
    frozen: &FrozenBuffer,
    striped: bool,
) -> Result<()> {
    let Some((lane, to)) = target_in_place(op, key, offset, frozen.len(), striped)? else {
        return put(op, key, offset, Side::Bytes(frozen), striped);
    };
    let wr = Wr { bytes: frozen.len(), holds_buffer: true, ..op.wr() };
    op.post(lane, wr, Request::write(frozen.source(..)?, to))?;
    follow_write(op, key, lane, to)
}

/// Checks a put from one of the engine's buffers. If one WR can carry the buffer in place, gives the
/// lane and the remote address for that.
fn target_in_place(
    op: &mut Posting<'_>,
    key: &Import,
    offset: usize,
    len: usize,
    striped: bool,
) -> Result<Option<(LaneIx, Remote)>> {
    path::check(&op.link, key, Access::WRITE, offset, len)?;
    let is_mapped = path::mapping(op, key, true)?.is_some();
    let rdma = op.link.rdma();
    let is_one_wr = (rdma.max_inline() + 1..=rdma.max_request()).contains(&len);
    let lane = path::home_lane(&op.link, key).filter(|&lane| striped || lane == LaneIx::PRIMARY);
    let Some(lane) = lane.filter(|_| is_one_wr && !is_mapped) else { return Ok(None) };
    target(op, key, lane, offset).map(|(to, _)| Some((lane, to)))
}

/// Writes one piece that has been checked: through `view` if there is one, and otherwise by as many
/// WRs as it takes.
#[inline(never)]
pub(super) fn write(
    op: &mut Posting<'_>,
    key: &Import,
    view: Option<View<'_>>,
    offset: usize,
    side: Side<'_, &[u8]>,
    wr: Wr,
    striped: bool,
) -> Result<()> {
    if let Some(view) = view {
        op.on_copy(side.len());
        return match side {
            Side::Bytes(bytes) => view.write(offset, bytes),
            Side::Span(span) => view.copy(offset, span, Access::WRITE),
        };
    }
    let stripes = match striped {
        true => op.stripes(side.len(), path::avoided(key, side.span()))?,
        false => Stripes::PRIMARY,
    };
    let size = op.link.rdma().request_size(side.len(), stripes.count());
    let (mut done, mut count) = (0, 0);
    while done < side.len() {
        let (lane, part) = (stripes.lane(count), side.part(done, size.min(side.len() - done)));
        let (len, to) = write_once(op, key, lane, offset + done, part, wr)?;
        follow_write(op, key, lane, to)?;
        (done, count) = (done + len, count + 1);
    }
    Ok(())
}

/// Posts one write for as much of `side` as a WR carries. Returns how much that is, and where it went.
#[inline(always)]
pub(super) fn write_once(
    op: &mut Posting<'_>,
    key: &Import,
    lane: LaneIx,
    offset: usize,
    side: Side<'_, &[u8]>,
    wr: Wr,
) -> Result<(usize, Remote)> {
    let ((to, rail), mut len) = (target(op, key, lane, offset)?, side.len());
    let wr = Wr { bytes: len, awaited: wr.awaited, deferred: wr.deferred, ..Wr::default() };
    match side {
        Side::Span(span) => op.post(lane, wr, Request::write(span.source(rail)?, to))?,
        Side::Bytes(bytes) if len <= op.link.rdma().max_inline() => {
            op.post(lane, wr, Request::write(bytes, to))?;
        }
        Side::Bytes(bytes) => {
            let mut buffer = op.bounce(lane, len)?;
            len = buffer.len();
            buffer.copy_from_slice(&bytes[..len]);
            op.post_buffer(lane, Wr { bounced: true, ..wr }, buffer, |it| Request::write(it, to))
                .map_err(|(error, _)| error)?;
        }
    }
    Ok((len, to))
}

/// As [`path::remote_addr`]. A write with relaxed ordering can overtake those before it, even in the
/// same queue, so it first waits out a fence.
#[inline(always)]
pub(super) fn target(
    op: &mut Posting<'_>,
    key: &Import,
    lane: LaneIx,
    offset: usize,
) -> Result<(Remote, RailIx)> {
    if key.is_relaxed {
        op.pass_fence()?;
    }
    path::remote_addr(&op.link, key, lane, offset)
}

#[inline(always)]
fn follow_write(op: &mut Posting<'_>, key: &Import, lane: LaneIx, to: Remote) -> Result<()> {
    if key.is_relaxed { follow_relaxed_write(op, key, lane, to) } else { Ok(()) }
}

/// Must come straight after the lane's latest write to a relaxed key, which went `to` there.
#[inline(never)]
pub(super) fn follow_relaxed_write(
    op: &mut Posting<'_>,
    key: &Import,
    lane: LaneIx,
    to: Remote,
) -> Result<()> {
    if key.key.device_memory {
        // A read of the host's memory does not flush writes to another PCIe device.
        op.flush_by_reading(lane, to)?;
    }
    op.on_relaxed_write(lane);
    Ok(())
}

/// Writes pieces that have been checked and overlap nothing, with one doorbell.
#[inline(always)]
pub(super) fn write_each<'d>(
    op: &mut Posting<'_>,
    key: &Import,
    mut pieces: impl Iterator<Item = impl Piece<'d>>,
    route: Route,
) -> Result<()> {
    op.batch(
        #[inline(always)]
        |op| {
            let wr = Wr { deferred: true, ..Wr::default() };
            loop {
                let could_map = route == Route::Best && key.is_mapped;
                let is_admitted =
                    key.posted_writes.admits(0, 0) && op.link.admits_rdma(key, could_map);
                let Some(piece) = op.post_while_routine(
                    is_admitted,
                    &mut pieces,
                    #[inline(always)]
                    |sender, piece| {
                        let (offset, side) = piece.open();
                        write_routine(sender, key, offset, side, wr, 0)
                    },
                ) else {
                    return Ok(());
                };
                let (offset, side) = piece.open();
                let view = path::mapping(op, key, route == Route::Best && side.is_reachable())?;
                write(op, key, view, offset, side, wr, true)?;
            }
        },
    )
}

/// Some data, and their offset in a key's range.
pub(super) trait Piece<'d> {
    fn open(&self) -> (usize, Side<'d, &'d [u8]>);
}

impl<'d> Piece<'d> for (usize, Side<'d, &'d [u8]>) {
    #[inline(always)]
    fn open(&self) -> Self {
        *self
    }
}

/// A caller's piece stays where it is, so that the loop loads only the fields that it uses.
impl<'d, D: Data> Piece<'d> for &'d (usize, D) {
    #[inline(always)]
    fn open(&self) -> (usize, Side<'d, &'d [u8]>) {
        (self.0, self.1.side())
    }
}

struct Strided<'a, D> {
    put: Put<'a, D>,
    remote: Layout,
    local: Layout,
}

impl<D: Data> OpKind for Strided<'_, D> {
    type Output = D::Output;
}

impl<D: Data> Issue for Strided<'_, D> {
    #[inline(never)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        let Put { key, offset, data } = self.put;
        let side = data.side();
        let result = Runs::new(self.remote, self.local, D::UNIT, side.len()).and_then(|runs| {
            path::check(&op.link, key, Access::WRITE, offset, runs.extent)?;
            let put = Direction::Put { striped: true };
            if let Some(result) = put.transfer_if_runs_overlap(op, key, offset, side.span(), runs) {
                return result;
            }
            write_each(op, key, side.cut(runs, D::UNIT, offset), Route::Best)
        });
        Ended { result: result.map(|()| 0), buffer: data.into_buffer().ok() }
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let (key, offset, side) = (self.put.key, self.put.offset, self.put.data.side());
        let runs = Runs::new(self.remote, self.local, D::UNIT, side.len())?;
        path::check(link, key, Access::WRITE, offset, runs.extent)?;
        Transfer::boxed(Transfer::new(link, key, Access::WRITE, side.cut(runs, D::UNIT, offset)))
    }

    fn into_buffer(self) -> Option<Buffer> {
        self.put.into_buffer()
    }
}

struct Vectored<'a, D> {
    key: &'a Import,
    pieces: &'a [(usize, D)],
}

impl<D: Data> OpKind for Vectored<'_, D> {
    type Output = ();
}

impl<D: Data> Issue for Vectored<'_, D> {
    #[inline(never)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        let Self { key, pieces } = self;
        path::check_pieces(&op.link, key, Access::WRITE, pieces)
            .and_then(|()| {
                Direction::Put { striped: true }
                    .transfer_if_pieces_overlap(op, key, pieces)
                    .unwrap_or_else(|| write_each(op, key, pieces.iter(), Route::Best))
            })
            .into()
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let sides = self.pieces.iter().map(|piece| piece.open());
        Transfer::boxed(Transfer::new(link, self.key, Access::WRITE, sides))
    }
}
