//! Ranges of local memory, which a device reads and writes in place.

use std::sync::Arc;

use bellpull_base::error;

use super::{Grant, Store};
use crate::location::Location;
use crate::transport::RailIx;
use crate::verbs::{Access, Region, Registration, Sink, Source};
use crate::{Engine, Error, Result};

/// A range of [`Memory`](super::Memory) or [`DmaBufMemory`](super::DmaBufMemory), for the local side of a put or get.
///
/// The device works on it in place until the operation is complete. The memory stays allocated
/// until then, whatever is dropped.
///
/// It may overlap the key's memory, as the sides of `memmove` may. The operation then flushes the
/// peer first, and goes through a copy.
#[derive(Clone, Copy, Debug)]
#[doc(alias("ibv_sge", "lkey"))]
pub struct Span<'a> {
    /// The MR that gives the lkey, for each device up to the first that its memory avoids.
    pub(super) registrations: &'a [Registration],
    /// `None` for a dma-buf, which the CPU cannot reach.
    pub(crate) region: Option<&'a Region>,
    pub(super) store: &'a Store,
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl<'a> Span<'a> {
    /// Its first byte.
    #[inline]
    pub(crate) fn location(&self) -> Location {
        self.store.location.at(self.start)
    }

    /// `len` of its bytes from `at`, which the caller has checked.
    #[inline(always)]
    pub(crate) fn part(self, at: usize, len: usize) -> Self {
        assert!(at <= self.len && len <= self.len - at);
        Self { start: self.start + at, len, ..self }
    }

    /// Its SGE for a write from `rail`.
    #[inline(always)]
    pub(crate) fn source(self, rail: RailIx) -> Result<Source<'a>> {
        self.registration(rail)?.source(self.start..self.start + self.len)
    }

    /// Its SGE for a read from `rail`.
    #[inline(always)]
    pub(crate) fn sink(self, rail: RailIx) -> Result<Sink<'a>> {
        self.registration(rail)?.sink(self.start..self.start + self.len)
    }

    #[inline(always)]
    pub(crate) fn registration(self, rail: RailIx) -> Result<&'a Registration> {
        #[cold]
        fn later(store: &Store, index: usize) -> Result<&Registration> {
            store.local[1].get().and_then(|rest| rest.get(index)).ok_or_else(foreign)
        }
        match self.registrations.get(rail.device()) {
            Some(registration) => Ok(registration),
            None => later(self.store, rail.device() - self.registrations.len()),
        }
    }

    /// As [`source`](Self::source), unless its memory may keep to other NICs.
    #[inline(always)]
    pub(crate) fn routine_source(self, rail: RailIx) -> Option<Source<'a>> {
        self.registrations.get(rail.device())?.source(self.start..self.start + self.len).ok()
    }

    /// As [`sink`](Self::sink), unless its memory may keep to other NICs.
    #[inline(always)]
    pub(crate) fn routine_sink(self, rail: RailIx) -> Option<Sink<'a>> {
        self.registrations.get(rail.device())?.sink(self.start..self.start + self.len).ok()
    }

    /// A bit for each device that its memory should not be reached by.
    #[inline(always)]
    pub(crate) fn avoided(self) -> u8 {
        self.store.avoided
    }
}

#[cold]
fn foreign() -> Error {
    error!(InvalidInput, "the memory is another engine's")
}

/// A [`Span`] that keeps its memory alive.
pub(crate) struct OwnedSpan {
    store: Arc<Store>,
    start: usize,
    len: usize,
}

impl OwnedSpan {
    pub fn new(Span { store, start, len, .. }: Span<'_>) -> Self {
        Self { store: store.this.upgrade().expect("a span borrows its memory"), start, len }
    }

    pub fn as_span(&self) -> Span<'_> {
        let Self { store, start, len } = self;
        let registrations = store.local[0].get().map_or(&[][..], Vec::as_slice);
        Span { registrations, region: store.region(), store, start: *start, len: *len }
    }

    /// A key to its bytes, for the peers of `engine`.
    pub fn grant(&self, engine: &Engine, access: Access) -> Result<Grant> {
        if !Arc::ptr_eq(&engine.shared, &self.store.engine.shared) {
            return Err(foreign());
        }
        Grant::new(&self.store, self.start..self.start + self.len, access)
    }
}
