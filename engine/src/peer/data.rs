//! The local side of a put or a get.

use zerocopy::IntoBytes;

use super::layout::Runs;
use crate::verbs::{Buffer, FrozenBuffer};
use crate::{Outcome, Result, Scalar, Span};

/// What a put sends.
///
/// | Type | What the put does with it |
/// |---|---|
/// | a [`Scalar`], or a slice, array or vector of them by reference, or a `&str` | copies it |
/// | [`Span`] | leaves it for the device to read in place |
/// | [`Buffer`] | keeps it while the device reads it, and yields it |
/// | a [`FrozenBuffer`], by reference | has the device read it in place, as many puts may at once |
///
/// A strided or vectored put copies either kind of buffer.
///
/// A bare literal such as `1` is an `i32`, and puts 4 bytes: write `1u64` for a word.
///
/// This trait is sealed.
pub trait Data: Local {
    /// [`Buffer`] for a buffer, and otherwise `()`.
    type Output: Outcome;
}

/// What a get fills.
///
/// | Type | What the get does with it |
/// |---|---|
/// | a slice, array or vector of [`Scalar`]s, by `&mut` | copies into it before it returns |
/// | [`Span`] | has the device write it in place |
/// | [`Buffer`] | keeps it while the device writes it, and yields it |
///
/// A bare `[0; 8]` holds `i32`s, and gets 32 bytes: write `[0u8; 8]` for 8.
///
/// This trait is sealed.
pub trait Destination: LocalMut {
    /// [`Buffer`] for a buffer, and otherwise `()`.
    type Output: Outcome;
}

/// Bytes that the CPU may use as they are, or a span.
// With a tag of its own, the compiler knows which it is wherever the type of the data says.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub enum Side<'a, B> {
    Bytes(B),
    Span(Span<'a>),
}

impl<'a, B: AsRef<[u8]>> Side<'a, B> {
    #[inline(always)]
    pub(super) fn span(&self) -> Option<Span<'a>> {
        match self {
            Self::Bytes(_) => None,
            Self::Span(span) => Some(*span),
        }
    }

    #[inline(always)]
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.as_ref().len(),
            Self::Span(span) => span.len,
        }
    }

    /// Whether a copy through a mapping is possible at this end.
    #[inline(always)]
    pub(super) fn is_reachable(&self) -> bool {
        !matches!(self, Self::Span(Span { region: None, .. }))
    }
}

impl<'a> Side<'a, &'a [u8]> {
    /// `len` of its bytes from `at`, which the caller has checked.
    #[inline(always)]
    pub(super) fn part(self, at: usize, len: usize) -> Self {
        match self {
            Self::Bytes(bytes) => Self::Bytes(&bytes[at..at + len]),
            Self::Span(span) => Self::Span(span.part(at, len)),
        }
    }

    /// Its part for each run of elements of `unit` bytes, with the run's place from `offset` on.
    #[inline(always)]
    pub(super) fn cut(
        self,
        runs: Runs,
        unit: usize,
        offset: usize,
    ) -> impl Iterator<Item = (usize, Self)> {
        runs.map(move |run| {
            (offset + run.remote * unit, self.part(run.local * unit, run.len * unit))
        })
    }
}

pub trait Local: Sized {
    /// Whether it is a [`Buffer`].
    const IS_BUFFER: bool = false;
    /// The bytes in each element of a [`Layout`](crate::Layout).
    const UNIT: usize = 1;
    /// Whether it is one number, held by value.
    const IS_VALUE: bool = false;
    /// Whether it is borrowed bytes, which the device cannot read in place.
    const IS_SLICE: bool = false;

    fn side(&self) -> Side<'_, &[u8]>;

    #[inline(always)]
    fn into_buffer(self) -> Result<Buffer, Self> {
        Err(self)
    }

    #[inline(always)]
    fn frozen(&self) -> Option<&FrozenBuffer> {
        None
    }

    /// If it is a buffer, gives it to `post`, which returns it unless a WR has taken it.
    #[inline(always)]
    fn lend(self, _post: impl FnOnce(Buffer) -> Option<Buffer>) -> Result<(), Self> {
        Err(self)
    }
}

pub trait LocalMut: Local {
    fn side_mut(&mut self) -> Side<'_, &mut [u8]>;
}

macro_rules! copied {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<T: Scalar, $($generics)*> Local for &$type {
            const UNIT: usize = size_of::<T>();
            const IS_SLICE: bool = true;

            #[inline(always)]
            fn side(&self) -> Side<'_, &[u8]> {
                Side::Bytes(self[..].as_bytes())
            }
        }

        impl<T: Scalar, $($generics)*> Local for &mut $type {
            const UNIT: usize = size_of::<T>();

            #[inline(always)]
            fn side(&self) -> Side<'_, &[u8]> {
                Side::Bytes(self[..].as_bytes())
            }
        }

        impl<T: Scalar, $($generics)*> LocalMut for &mut $type {
            #[inline(always)]
            fn side_mut(&mut self) -> Side<'_, &mut [u8]> {
                Side::Bytes(self[..].as_mut_bytes())
            }
        }

        impl<T: Scalar, $($generics)*> Data for &$type {
            type Output = ();
        }

        impl<T: Scalar, $($generics)*> Destination for &mut $type {
            type Output = ();
        }
    )*};
}

copied! {
    [] [T];
    [const N: usize] [T; N];
    [] Vec<T>;
}

impl<T: Scalar> Local for T {
    const UNIT: usize = size_of::<T>();
    const IS_VALUE: bool = true;

    #[inline(always)]
    fn side(&self) -> Side<'_, &[u8]> {
        Side::Bytes(self.as_bytes())
    }
}

impl<T: Scalar> Data for T {
    type Output = ();
}

impl Local for &str {
    const IS_SLICE: bool = true;

    #[inline(always)]
    fn side(&self) -> Side<'_, &[u8]> {
        Side::Bytes(str::as_bytes(self))
    }
}

impl Data for &str {
    type Output = ();
}

impl Local for Span<'_> {
    #[inline(always)]
    fn side(&self) -> Side<'_, &[u8]> {
        Side::Span(*self)
    }
}

impl LocalMut for Span<'_> {
    #[inline(always)]
    fn side_mut(&mut self) -> Side<'_, &mut [u8]> {
        Side::Span(*self)
    }
}

impl Data for Span<'_> {
    type Output = ();
}

impl Destination for Span<'_> {
    type Output = ();
}

impl Local for Buffer {
    const IS_BUFFER: bool = true;

    #[inline(always)]
    fn side(&self) -> Side<'_, &[u8]> {
        Side::Bytes(self)
    }

    #[inline(always)]
    fn into_buffer(self) -> Result<Buffer, Self> {
        Ok(self)
    }

    #[inline(always)]
    fn lend(self, post: impl FnOnce(Buffer) -> Option<Buffer>) -> Result<(), Self> {
        post(self).map_or(Ok(()), Err)
    }
}

impl LocalMut for Buffer {
    #[inline(always)]
    fn side_mut(&mut self) -> Side<'_, &mut [u8]> {
        Side::Bytes(self)
    }
}

impl Data for Buffer {
    type Output = Buffer;
}

impl Destination for Buffer {
    type Output = Buffer;
}

impl Local for &FrozenBuffer {
    #[inline(always)]
    fn side(&self) -> Side<'_, &[u8]> {
        Side::Bytes(self)
    }

    #[inline(always)]
    fn frozen(&self) -> Option<&FrozenBuffer> {
        Some(self)
    }
}

impl Data for &FrozenBuffer {
    type Output = ();
}
