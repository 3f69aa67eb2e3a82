//! Gets.

use std::marker::PhantomData;

use bellpull_base::racy;

use super::data::{LocalMut, Side};
use super::layout::Runs;
use super::op::Issue;
use super::overlap::{self, Direction};
use super::path::{self, Route};
use super::transfer::{OneWord, Transfer};
use super::{Destination, Layout, Op, OpKind, Peer};
use crate::import::Import;
use crate::transport::{LaneIx, Sender, SlotId, Wr};
use crate::verbs::{Access, Buffer, Request};
use crate::worker::{Ended, Handle, Job, LinkMut, Posting};
use crate::{RemoteKey, Result, Scalar, Span, View};

/// The most reads into bounce buffers that one get has in flight.
const WINDOW: usize = 16;

impl Peer<'_> {
    /// Fills `into`, of any size, from `offset` in the key's range.
    #[doc(alias("ucp_get_nbx", "rdma_read"))]
    #[inline(always)]
    pub fn get<'a, D: Destination>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        into: D,
    ) -> Op<'a, impl OpKind<Output = D::Output> + use<'a, D>> {
        Op::new(self, Get { key: &key.import, offset, into })
    }

    /// Reads the value at `offset`. This is not an atomic, and needs no alignment.
    #[inline(always)]
    pub fn get_value<'a, T: Scalar>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
    ) -> Op<'a, impl OpKind<Output = T> + use<'a, T>> {
        Op::new(self, Value::<T> { key: &key.import, offset, value: PhantomData })
    }

    /// Reads the elements that `remote` picks from `offset` on into those that `local` picks from
    /// `into`. The two must have equal counts.
    pub fn get_strided<'a, D: Destination>(
        &'a mut self,
        key: &'a RemoteKey,
        offset: usize,
        remote: Layout,
        into: D,
        local: Layout,
    ) -> Op<'a, impl OpKind<Output = D::Output> + use<'a, D>> {
        Op::new(self, Strided { get: Get { key: &key.import, offset, into }, remote, local })
    }

    /// Fills each piece from its offset, as one operation.
    pub fn get_vectored<'a, D: Destination<Output = ()>>(
        &'a mut self,
        key: &'a RemoteKey,
        pieces: &'a mut [(usize, D)],
    ) -> Op<'a, impl OpKind<Output = ()> + use<'a, D>> {
        Op::new(self, Vectored { key: &key.import, pieces })
    }
}

struct Get<'a, D> {
    key: &'a Import,
    offset: usize,
    into: D,
}

impl<D: Destination> OpKind for Get<'_, D> {
    type Output = D::Output;
}

impl<D: Destination> Issue for Get<'_, D> {
    const FETCHES: bool = true;

    #[inline(always)]
    fn through_mapping(&mut self, link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        let Side::Bytes(bytes) = self.into.side_mut() else { return None };
        Some(read_mapped(link, self.key, self.offset, bytes)?.map(|()| 0))
    }

    /// A get into a slice is never routine, since it must wait for its bytes.
    #[inline(always)]
    fn post_routine(self, link: &mut LinkMut<'_>, wr: Wr) -> Result<Option<Buffer>, Self> {
        let Some(mut sender) = sender(link, self.key, self.offset, self.into.side().len()) else {
            return Err(self);
        };
        let Self { key, offset, into } = self;
        if let Side::Span(span) = into.side()
            && read_routine(&mut sender, key, offset, span, wr)
        {
            return Ok(None);
        }
        // The queue pair refuses a buffer of another device's, which the general case then places.
        let lent = into.lend(
            #[inline(always)]
            |buffer| {
                let wr = Wr { bytes: buffer.len(), fetches: true, holds_buffer: true, ..wr };
                if !sender.takes_whole(wr.bytes) || !sender.takes(wr, 0) {
                    return Some(buffer);
                }
                let request = Request::read(buffer, key.first.at(offset as u64));
                sender.post(wr, request).err()?.buffer
            },
        );
        lent.map(|()| None).map_err(|into| Self { key, offset, into })
    }

    #[inline(always)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        let Self { key, offset, into } = self;
        match into.into_buffer() {
            Ok(buffer) => get_buffer(op, key, offset, buffer),
            Err(mut into) => get(op, key, offset, into.side_mut()).into(),
        }
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let (key, offset, side) = (self.key, self.offset, self.into.side());
        Transfer::boxed(match D::IS_BUFFER {
            true => Transfer::for_buffer(link, key, offset, side.len()),
            false => Transfer::new(link, key, Access::READ, [(offset, side)]),
        })
    }

    fn fill_slices(&mut self, op: &mut Posting<'_>) -> Option<Result<()>> {
        let side = self.into.side_mut();
        side.span().is_none().then(|| get(op, self.key, self.offset, side))
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        self.into.into_buffer().ok()
    }
}

struct Value<'a, T> {
    key: &'a Import,
    offset: usize,
    value: PhantomData<T>,
}

impl<T: Scalar> OpKind for Value<'_, T> {
    type Output = T;
}

impl<T: Scalar> Issue for Value<'_, T> {
    const FETCHES: bool = true;

    #[inline(always)]
    fn through_mapping(&mut self, link: &mut LinkMut<'_>) -> Option<Result<u64>> {
        let mut value = T::default();
        Some(
            read_mapped(link, self.key, self.offset, value.as_mut_bytes())?
                .map(|()| value.to_word()),
        )
    }

    #[inline(always)]
    fn post_routine(self, link: &mut LinkMut<'_>, wr: Wr) -> Result<Option<Buffer>, Self> {
        let (wr, from) = (
            Wr { bytes: size_of::<T>(), fetches: true, ..wr },
            self.key.first.at(self.offset as u64),
        );
        if let Some(mut sender) = sender(link, self.key, self.offset, wr.bytes)
            && sender.takes(wr, 0)
            && sender.fetch_word(wr, wr.bytes, |sink| Request::read(sink, from)).is_ok()
        {
            return Ok(None);
        }
        Err(self)
    }

    #[inline(always)]
    fn issue(self, op: &mut Posting<'_>) -> Ended {
        get_value(op, self.key, self.offset, size_of::<T>()).into()
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let (offset, len) = (self.offset, size_of::<T>());
        path::check(link, self.key, Access::READ, offset, len)?;
        OneWord::read(link, self.key, move |op, key| get_value(op, key, offset, len)).map(Some)
    }
}

struct Strided<'a, D> {
    get: Get<'a, D>,
    remote: Layout,
    local: Layout,
}

impl<D: Destination> OpKind for Strided<'_, D> {
    type Output = D::Output;
}

impl<D: Destination> Strided<'_, D> {
    #[inline(never)]
    fn read(&mut self, op: &mut Posting<'_>) -> Result<()> {
        let (key, offset, mut side) = (self.get.key, self.get.offset, self.get.into.side_mut());
        Runs::new(self.remote, self.local, D::UNIT, side.len()).and_then(|runs| {
            path::check(&op.link, key, Access::READ, offset, runs.extent)?;
            if let Some(result) =
                Direction::Get.transfer_if_runs_overlap(op, key, offset, side.span(), runs)
            {
                return result;
            }
            // Runs rise, so each is cut from what the last one left.
            let mut cut = 0;
            let pieces = runs.map(|run| {
                let (at, len) = (run.local * D::UNIT, run.len * D::UNIT);
                let part = match &mut side {
                    Side::Span(span) => Side::Span(span.part(at, len)),
                    Side::Bytes(rest) => {
                        let part;
                        (part, *rest) = std::mem::take(rest)[at - cut..].split_at_mut(len);
                        cut = at + len;
                        Side::Bytes(part)
                    }
                };
                (offset + run.remote * D::UNIT, part)
            });
            op.batch(|op| read_each(op, key, pieces, Route::Best))
        })
    }
}

impl<D: Destination> Issue for Strided<'_, D> {
    fn issue(mut self, op: &mut Posting<'_>) -> Ended {
        Ended { result: self.read(op).map(|()| 0), buffer: self.into_buffer() }
    }

    fn fill_slices(&mut self, op: &mut Posting<'_>) -> Option<Result<()>> {
        self.get.into.side().span().is_none().then(|| self.read(op))
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let (key, offset, side) = (self.get.key, self.get.offset, self.get.into.side());
        let runs = Runs::new(self.remote, self.local, D::UNIT, side.len())?;
        path::check(link, key, Access::READ, offset, runs.extent)?;
        Transfer::boxed(Transfer::new(link, key, Access::READ, side.cut(runs, D::UNIT, offset)))
    }

    fn into_buffer(self) -> Option<Buffer> {
        self.get.into_buffer()
    }
}

struct Vectored<'a, D> {
    key: &'a Import,
    pieces: &'a mut [(usize, D)],
}

impl<D: Destination> OpKind for Vectored<'_, D> {
    type Output = ();
}

impl<D: Destination> Vectored<'_, D> {
    #[inline(never)]
    fn read(&mut self, op: &mut Posting<'_>) -> Result<()> {
        let (key, pieces) = (self.key, &mut *self.pieces);
        path::check_pieces(&op.link, key, Access::READ, pieces).and_then(|()| {
            Direction::Get.transfer_if_pieces_overlap(op, key, pieces).unwrap_or_else(|| {
                let sides = pieces.iter_mut().map(|(offset, into)| (*offset, into.side_mut()));
                op.batch(|op| read_each(op, key, sides, Route::Best))
            })
        })
    }
}

impl<D: Destination> Issue for Vectored<'_, D> {
    #[inline(always)]
    fn issue(mut self, op: &mut Posting<'_>) -> Ended {
        self.read(op).into()
    }

    fn fill_slices(&mut self, op: &mut Posting<'_>) -> Option<Result<()>> {
        self.pieces.iter().all(|(_, into)| into.side().span().is_none()).then(|| self.read(op))
    }

    fn job(&self, link: &mut LinkMut<'_>) -> Result<Option<Box<dyn Job>>> {
        let sides = self.pieces.iter().map(|(offset, into)| (*offset, into.side()));
        Transfer::boxed(Transfer::new(link, self.key, Access::READ, sides))
    }
}

#[inline(always)]
fn read_mapped(
    link: &mut LinkMut<'_>,
    key: &Import,
    offset: usize,
    to: &mut [u8],
) -> Option<Result<()>> {
    if !(key.direct_reads.admits(offset, to.len()) && link.admits_mapping(key)) {
        return None;
    }
    link.count_operation();
    link.count_mapped_bytes(to.len());
    let view = View(key);
    // SAFETY: the gate is open only for ranges that are mapped.
    unsafe { racy::read(view.at(offset), to) };
    Some(view.confirm())
}

/// The primary lane, if the gates of the key and the link let a read go by RDMA with no other check.
#[inline(always)]
fn sender<'a>(
    link: &'a mut LinkMut<'_>,
    key: &Import,
    offset: usize,
    len: usize,
) -> Option<Sender<'a>> {
    let is_admitted = key.posted_reads.admits(offset, len) && link.admits_rdma(key, key.is_mapped);
    if is_admitted { link.sender() } else { None }
}

/// Posts a routine read into a span, and tells whether it could. The gates must have admitted it.
#[inline(always)]
fn read_routine(
    sender: &mut Sender<'_>,
    key: &Import,
    offset: usize,
    span: Span<'_>,
    wr: Wr,
) -> bool {
    let wr = Wr { bytes: span.len, fetches: true, slot: None, ..wr };
    if !sender.takes(wr, 0)
        || !sender.takes_whole(span.len)
        || overlap::is_possible(key, offset, span)
    {
        return false;
    }
    let Some(sink) = span.routine_sink(sender.lane().rail()) else { return false };
    sender.post(wr, Request::read(sink, key.first.at(offset as u64))).is_ok()
}

fn get(op: &mut Posting<'_>, key: &Import, offset: usize, side: Side<'_, &mut [u8]>) -> Result<()> {
    path::check(&op.link, key, Access::READ, offset, side.len())?;
    Direction::Get
        .transfer_if_overlapping(op, key, offset, side.span())
        .unwrap_or_else(|| read_each(op, key, [(offset, side)].into_iter(), Route::Best))
}

/// Has the device fill a buffer in place if one WR can, and otherwise fills it like a slice.
fn get_buffer(op: &mut Posting<'_>, key: &Import, offset: usize, mut buffer: Buffer) -> Ended {
    let mut find_source = || {
        path::check(&op.link, key, Access::READ, offset, buffer.len())?;
        let is_one_wr = (1..=op.link.rdma().max_request()).contains(&buffer.len());
        if !is_one_wr || path::mapping(op, key, true)?.is_some() {
            return Ok(None);
        }
        let Some(lane) = path::home_lane(&op.link, key) else { return Ok(None) };
        path::remote_addr(&op.link, key, lane, offset).map(|(from, _)| Some((lane, from)))
    };
    let result = match find_source() {
        Ok(Some((lane, from))) => {
            let wr = Wr { fetches: true, slot: op.slot(), ..op.wr() };
            return match op.post_buffer(lane, wr, buffer, |buffer| Request::read(buffer, from)) {
                Ok(()) => Ended { result: Ok(0), buffer: None },
                Err((error, buffer)) => Ended { result: Err(error), buffer },
            };
        }
        Ok(None) => get(op, key, offset, buffer.side_mut()),
        Err(error) => Err(error),
    };
    Ended { result: result.map(|()| 0), buffer: Some(buffer) }
}

fn get_value(op: &mut Posting<'_>, key: &Import, offset: usize, len: usize) -> Result<u64> {
    path::check(&op.link, key, Access::READ, offset, len)?;
    let mut word = [0; 8];
    match path::mapping(op, key, true)? {
        Some(view) => {
            view.read(offset, &mut word[..len])?;
            op.on_copy(len);
        }
        None => read_word(op, key, offset, len, op.slot())?,
    }
    Ok(u64::from_le_bytes(word))
}

/// Reads `len` bytes, at most 8, to `slot`.
fn read_word(
    op: &mut Posting<'_>,
    key: &Import,
    offset: usize,
    len: usize,
    slot: Option<SlotId>,
) -> Result<()> {
    let (from, _) = path::remote_addr(&op.link, key, LaneIx::PRIMARY, offset)?;
    let wr = Wr { slot, bytes: len, ..op.wr() };
    op.fetch_word(LaneIx::PRIMARY, wr, len, |sink| Request::read(sink, from))
}

/// Reads pieces that have been checked and overlap nothing. Slices are filled when it returns.
pub(super) fn read_each<'d>(
    op: &mut Posting<'_>,
    key: &Import,
    mut pieces: impl Iterator<Item = (usize, Side<'d, &'d mut [u8]>)>,
    route: Route,
) -> Result<()> {
    let (mut window, wr) = (None::<Window<'d>>, op.wr());
    let mut read_all = || loop {
        let is_admitted = key.posted_reads.admits(0, 0)
            && op.link.admits_rdma(key, route == Route::Best && key.is_mapped);
        let Some((offset, side)) =
            op.post_while_routine(is_admitted, &mut pieces, #[inline(always)] |sender, (offset, side)| {
                matches!(*side, Side::Span(span) if read_routine(sender, key, *offset, span, wr))
            })
        else {
            return window.as_mut().map_or(Ok(()), |window| window.land_all(op));
        };
        let view = path::mapping(op, key, route == Route::Best && side.is_reachable())?;
        op.on_copy(view.map_or(0, |_| side.len()));
        match (view, side) {
            (Some(view), Side::Bytes(bytes)) => view.read(offset, bytes),
            (Some(view), Side::Span(span)) => view.copy(offset, span, Access::READ),
            (None, Side::Bytes(bytes)) => {
                window.get_or_insert_default().read(op, key, offset, bytes)
            }
            (None, Side::Span(span)) => read_span(op, key, offset, span),
        }?;
    };
    let result = read_all();
    if let (Err(_), Some(window)) = (&result, &mut window) {
        window.abandon(op);
    }
    result
}

#[inline(never)]
fn read_span(op: &mut Posting<'_>, key: &Import, offset: usize, span: Span<'_>) -> Result<()> {
    let stripes = op.stripes(span.len, path::avoided(key, Some(span)))?;
    let size = op.link.rdma().request_size(span.len, stripes.count()).max(1);
    let (mut done, mut count) = (0, 0);
    while done < span.len {
        let (lane, len) = (stripes.lane(count), size.min(span.len - done));
        let (from, rail) = path::remote_addr(&op.link, key, lane, offset + done)?;
        let wr = Wr { fetches: true, bytes: len, ..op.wr() };
        op.post(lane, wr, Request::read(span.part(done, len).sink(rail)?, from))?;
        (done, count) = (done + len, count + 1);
    }
    Ok(())
}

/// The reads that are on their way to a caller's slices, as a ring. Each lands in a bounce buffer or
/// in the mailbox, and is copied from there.
#[derive(Default)]
struct Window<'d> {
    reads: [Option<(Handle, &'d mut [u8])>; WINDOW],
    oldest: usize,
    next: usize,
}

impl<'d> Window<'d> {
    fn read(
        &mut self,
        op: &mut Posting<'_>,
        key: &Import,
        mut offset: usize,
        mut rest: &'d mut [u8],
    ) -> Result<()> {
        let stripes = op.stripes(rest.len(), path::avoided(key, None))?;
        while !rest.is_empty() {
            if self.next - self.oldest == WINDOW {
                self.land_oldest(op)?;
            }
            let (mut len, lane) = (rest.len(), stripes.lane(self.next));
            let step = if len <= 8 {
                op.step(|op, slot| read_word(op, key, offset, len, Some(slot)))?
            } else {
                let buffer = match op.try_bounce(lane, len)? {
                    Some(buffer) => buffer,
                    None if self.oldest < self.next => {
                        self.land_oldest(op)?;
                        continue;
                    }
                    None => op.bounce(lane, len)?,
                };
                let (from, _) = path::remote_addr(&op.link, key, lane, offset)?;
                len = buffer.len();
                op.step(|op, slot| {
                    let wr = Wr { fetches: true, bounced: true, slot: Some(slot), ..op.wr() };
                    op.post_buffer(lane, wr, buffer, |buffer| Request::read(buffer, from))
                        .map_err(|(error, _)| error)
                })?
            };
            let part;
            (part, rest) = rest.split_at_mut(len);
            self.reads[self.next % WINDOW] = Some((step, part));
            self.next += 1;
            offset += len;
        }
        Ok(())
    }

    fn land_oldest(&mut self, op: &mut Posting<'_>) -> Result<()> {
        let read = self.reads[self.oldest % WINDOW].take();
        self.oldest += 1;
        let Some((step, to)) = read else { return Ok(()) };
        let Ended { result, buffer } = op.finish(step);
        let word = result?.to_le_bytes();
        to.copy_from_slice(&buffer.as_deref().unwrap_or(&word)[..to.len()]);
        Ok(())
    }

    fn land_all(&mut self, op: &mut Posting<'_>) -> Result<()> {
        (self.oldest..self.next).try_for_each(|_| self.land_oldest(op))
    }

    fn abandon(&mut self, op: &mut Posting<'_>) {
        for (step, _) in self.reads.iter_mut().filter_map(Option::take) {
            op.link.slots().abandon(step);
        }
    }
}
