//! The local memory of a request. Its type says what the post costs, and who owns it meanwhile.

use std::slice;

use super::Buffer;
use super::keepalive::Usage;
use crate::hint::apart;

/// Registered memory that a request reads. It is borrowed only for the post: the queue keeps the
/// memory alive from then on. Get one from a [`Registration`](super::Registration::source) or a
/// [`FrozenBuffer`](super::FrozenBuffer::source).
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Source<'a>(pub(super) Segment<'a>);

/// Registered memory that a request fills. It is borrowed only for the post: the queue keeps the
/// memory alive from then on. Get one from a [`Registration`](super::Registration::sink).
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Sink<'a>(pub(super) Segment<'a>);

impl Source<'static> {
    /// The raw layer: an address, a length and a local key, which nothing checks or keeps alive.
    ///
    /// # Safety
    ///
    /// Until each request that uses it has ended, the memory must stay mapped and no `&mut` may
    /// cover it. A wrong key or range fails the request and the queue pair.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: u32, local_key: u32) -> Self {
        Self(Segment::owned(address, len, local_key))
    }
}

impl Sink<'static> {
    /// The raw layer: an address, a length and a local key, which nothing checks or keeps alive.
    ///
    /// # Safety
    ///
    /// Until each request that uses it has ended, the memory must stay mapped and no reference may
    /// cover it. A wrong key or range fails the request and the queue pair.
    #[inline(always)]
    pub unsafe fn from_raw(address: u64, len: u32, local_key: u32) -> Self {
        Self(Segment::owned(address, len, local_key))
    }
}

/// One entry of a scatter or gather list.
#[derive(Clone, Copy, Debug)]
pub struct Segment<'a> {
    pub(crate) address: u64,
    pub(crate) len: u32,
    pub(crate) key: u32,
    pub(super) usage: Option<&'a Usage>,
}

impl<'a> Segment<'a> {
    #[inline(always)]
    pub(crate) fn owned(address: u64, len: u32, key: u32) -> Self {
        Self { address, len, key, usage: None }
    }

    /// A length beyond 32 bits saturates, which is above every device's limit for a request.
    #[inline(always)]
    pub(super) fn borrowed(address: u64, len: usize, key: u32, usage: &'a Usage) -> Self {
        Self { address, len: len.try_into().unwrap_or(u32::MAX), key, usage: Some(usage) }
    }
}

/// A request's local memory, as providers see it. Segments may be empty. Reads, receives and
/// atomics are never inline, and an atomic has exactly one segment, of 8 bytes.
#[derive(Clone, Copy, Debug)]
pub enum Data<'a> {
    Inline(&'a [u8]),
    /// The common case, held by value so that it can stay in registers.
    One(Segment<'a>),
    Many(&'a [Segment<'a>]),
}

impl<'a> Data<'a> {
    /// Its segments: none, if it is inline.
    #[inline(always)]
    pub(crate) fn segments(&self) -> &[Segment<'a>] {
        match self {
            Self::Inline(_) => &[],
            Self::One(segment) => slice::from_ref(segment),
            Self::Many(segments) => segments,
        }
    }

    /// Hands it to `work`, out of line. An inline word goes as a copy: if a call could see the
    /// original, the compiler would have to keep that in memory on every path.
    #[inline(always)]
    pub(crate) fn apart<T>(self, work: impl FnOnce(Data<'_>) -> T) -> T {
        if let Self::Inline(bytes) = self
            && let Ok(word) = <[u8; 8]>::try_from(bytes)
        {
            return apart(move || work(Data::Inline(&word)));
        }
        apart(move || work(self))
    }

    /// Visits its segments. Unlike a slice of them, this lets a single one stay in registers.
    #[inline(always)]
    pub(crate) fn for_each_segment(self, mut visit: impl FnMut(Segment<'a>)) {
        match self {
            Self::Inline(_) => {}
            Self::One(segment) => visit(segment),
            Self::Many(segments) => segments.iter().copied().for_each(visit),
        }
    }
}

pub trait Sealed: Sized {
    fn data(&self) -> Data<'_>;

    /// The protection domain of a payload that the queue will own.
    #[inline(always)]
    fn owned_in(&self) -> Option<u64> {
        None
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        None
    }
}

/// The local memory of a request: an [`OutgoingPayload`] or an [`IncomingPayload`]. All three
/// traits are sealed.
pub trait Payload: Sealed {}

/// Data to write or send.
///
/// | Type | What a post does with it |
/// |---|---|
/// | `&[u8]`, `&[u8; N]` | copies it into the request, up to the queue pair's inline limit |
/// | [`Buffer`] | keeps it, and hands it back in the completion |
/// | [`Source`], a slice or array of them | leaves it for the device to read later |
/// | `()` | sends no bytes |
pub trait OutgoingPayload: Payload {}

/// A place for the bytes of a read, a receive or an atomic: a [`Buffer`], a [`Sink`], a slice or
/// array of sinks, or `()` for none.
pub trait IncomingPayload: Payload {}

macro_rules! payloads {
    ($($($direction:ident)&+ for [$($generics:tt)*] $type:ty, |$this:ident| $data:expr;)*) => {$(
        impl<$($generics)*> Sealed for $type {
            #[inline(always)]
            fn data(&self) -> Data<'_> {
                let $this = self;
                $data
            }
        }
        impl<$($generics)*> Payload for $type {}
        payloads!(@directions [$($generics)*] $type: $($direction)+);
    )*};
    (@directions [$($generics:tt)*] $type:ty: $first:ident $($rest:ident)*) => {
        impl<$($generics)*> $first for $type {}
        payloads!(@directions [$($generics)*] $type: $($rest)*);
    };
    (@directions [$($generics:tt)*] $type:ty:) => {};
}

payloads! {
    OutgoingPayload & IncomingPayload for [] (), |_nothing| Data::Many(&[]);
    OutgoingPayload for [] &[u8], |bytes| Data::Inline(bytes);
    OutgoingPayload for [const N: usize] &[u8; N], |bytes| Data::Inline(*bytes);
    OutgoingPayload for [] Source<'_>, |source| Data::One(source.0);
    OutgoingPayload for [] &[Source<'_>], |sources| gather(sources);
    OutgoingPayload for [const N: usize] &[Source<'_>; N], |sources| gather(*sources);
    IncomingPayload for [] Sink<'_>, |sink| Data::One(sink.0);
    IncomingPayload for [] &[Sink<'_>], |sinks| scatter(sinks);
    IncomingPayload for [const N: usize] &[Sink<'_>; N], |sinks| scatter(*sinks);
}

#[inline(always)]
fn gather<'a>(sources: &'a [Source<'a>]) -> Data<'a> {
    // SAFETY: a `Source` is a transparent `Segment`.
    Data::Many(unsafe { slice::from_raw_parts(sources.as_ptr().cast(), sources.len()) })
}

#[inline(always)]
fn scatter<'a>(sinks: &'a [Sink<'a>]) -> Data<'a> {
    // SAFETY: a `Sink` is a transparent `Segment`.
    Data::Many(unsafe { slice::from_raw_parts(sinks.as_ptr().cast(), sinks.len()) })
}

impl Sealed for Buffer {
    #[inline(always)]
    fn data(&self) -> Data<'_> {
        Data::One(self.segment())
    }

    #[inline(always)]
    fn owned_in(&self) -> Option<u64> {
        Some(self.domain())
    }

    #[inline(always)]
    fn into_buffer(self) -> Option<Buffer> {
        Some(self)
    }
}

impl Payload for Buffer {}
impl OutgoingPayload for Buffer {}
impl IncomingPayload for Buffer {}
