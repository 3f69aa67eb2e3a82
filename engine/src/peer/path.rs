//! Choosing between a mapping and RDMA, and among queue pairs.

use std::fmt;

use super::Peer;
use super::data::Local;
use crate::import::Import;
use crate::transport::{Avoided, LaneIx, RailIx};
use crate::verbs::{Access, Remote};
use crate::worker::{Link, Posting};
use crate::{Path, RemoteKey, Result, Span, View};

/// The ways that a transfer may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// A mapping, if there is one and the peer's path allows it.
    Best,
    Device,
}

/// How a key's memory is reached, and why.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PathReport {
    /// The path of puts and gets: never `Auto`.
    pub transfers: Path,
    /// The path of atomics and accumulates: never `Auto`.
    pub atomics: Path,
    /// Why, in words.
    pub reason: String,
}

impl Peer<'_> {
    /// Sets how this peer's memory is reached from now on, after a [`fence`](Self::fence). An
    /// engine whose own path is `Rdma` maps nothing, so it has no other.
    pub fn set_path(&mut self, path: Path) -> Result<()> {
        self.fence()?;
        self.link.set_path(path);
        Ok(())
    }

    /// Which path operations with `key` take now.
    pub fn path(&self, key: &RemoteKey) -> PathReport {
        let key = &key.import;
        let (transfers, atomics, reason): (_, _, &dyn fmt::Display) =
            match (&key.attachment, self.link.path()) {
                (_, Path::Rdma) => (Path::Rdma, Path::Rdma, &"it was asked for"),
                (Err(why), Path::P2p) => (Path::P2p, Path::P2p, why),
                (Err(why), _) => (Path::Rdma, Path::Rdma, why),
                (Ok(_), _) if key.key.cpu_atomics => {
                    (Path::P2p, Path::P2p, &"the memory is mapped")
                }
                (Ok(_), _) => (
                    Path::P2p,
                    Path::Rdma,
                    &"the memory is mapped, but its owner's device is not atomic against CPUs",
                ),
            };
        PathReport { transfers, atomics, reason: reason.to_string() }
    }
}

/// Checks that the peer is there and owns the key, and that the key allows this.
#[inline]
pub(super) fn check(
    link: &Link,
    key: &Import,
    right: Access,
    offset: usize,
    len: usize,
) -> Result<()> {
    link.check_owner(key.owner)?;
    key.check(right, offset, len)
}

/// As [`check`], for each piece at its offset.
#[inline(always)]
pub(super) fn check_pieces(
    link: &Link,
    key: &Import,
    right: Access,
    pieces: &[(usize, impl Local)],
) -> Result<()> {
    // The whole check gives the same for all pieces, unless one is out of bounds.
    let outside = pieces.iter().find(|(offset, data)| !key.covers(*offset, data.side().len()));
    let Some((offset, data)) = outside.or(pieces.first()) else { return Ok(()) };
    check(link, key, right, *offset, data.side().len())
}

/// The mapping to use, if any, once a fence has been passed. `possible` is whether the operation
/// could use one.
#[inline(always)]
pub(super) fn mapping<'k>(
    op: &mut Posting<'_>,
    key: &'k Import,
    possible: bool,
) -> Result<Option<View<'k>>> {
    match (&key.attachment, op.link.path()) {
        (Err(why), Path::P2p) => Err(Import::unmapped(why)),
        (Ok(_), Path::P2p | Path::Auto) if possible => op.pass_fence().map(|()| Some(View(key))),
        _ => Ok(None),
    }
}

/// The NICs that a transfer between a key and perhaps a span should not take.
#[inline(always)]
pub(super) fn avoided(key: &Import, span: Option<Span<'_>>) -> Avoided {
    Avoided { ours: span.map_or(0, Span::avoided), theirs: key.key.avoided }
}

/// The lane that can post one of the engine's `Buffer`s in place, unless that would pass a fence, or
/// the key's memory keeps to other NICs.
pub(super) fn home_lane(link: &Link, key: &Import) -> Option<LaneIx> {
    let (rdma, lane) = (link.rdma(), link.rdma().home());
    let device = rdma.lanes().get(lane.index())?.remote_device();
    let is_allowed = key.key.avoided >> device & 1 == 0;
    (is_allowed && (lane == LaneIx::PRIMARY || !rdma.is_fenced())).then_some(lane)
}

/// The address and rkey of the key's byte at `offset` on a lane, and that lane's rail.
#[inline(always)]
pub(super) fn remote_addr(
    link: &Link,
    key: &Import,
    lane: LaneIx,
    offset: usize,
) -> Result<(Remote, RailIx)> {
    link.is_ready()?;
    let lane = &link.rdma()[lane];
    let entry = key.key.entries.get(lane.remote_device()).ok_or_else(|| link.foreign_key())?;
    Ok((entry.at(offset as u64), lane.rail()))
}

impl fmt::Display for PathReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { transfers, atomics, reason } = self;
        match transfers == atomics {
            true => write!(f, "{transfers} ({reason})"),
            false => write!(f, "{transfers}, atomics by {atomics} ({reason})"),
        }
    }
}
