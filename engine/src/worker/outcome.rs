//! What an operation yields, and how it fails.

use std::fmt;

use bellpull_base::error;

use super::errand::Found;
use super::{Ended, Request, Worker};
use crate::verbs::Buffer;
use crate::{Error, PeerId, RemoteKey, Result, Scalar};

/// What a request yields: `()`, a [`Scalar`], a [`Buffer`], a [`PeerId`] or a [`RemoteKey`]. This
/// trait is sealed.
pub trait Outcome: Sized + Send + 'static {
    /// [`BufferError`] for a buffer, and otherwise [`Error`].
    type Error: std::error::Error + Into<Error> + Send + Sync + 'static;

    /// How to wait for it, if it comes from an errand and so is not in the request's slot.
    #[doc(hidden)]
    const COLLECT: Option<Collect<Self>> = None;

    #[doc(hidden)]
    fn conclude(ended: Ended) -> Result<Self, Self::Error>;

    #[doc(hidden)]
    fn refusal(error: Error, buffer: Option<Buffer>) -> Self::Error;
}

type Collect<T> = fn(&mut Worker, Request<T>) -> Result<T, <T as Outcome>::Error>;

/// The failure of an operation that was given a [`Buffer`]. `?` turns it into its [`Error`].
///
/// ```
/// # use bellpull::{Access, Engine, EngineOptions};
/// # let engine = Engine::open(&EngineOptions::default())?;
/// # let memory = engine.allocate(4096)?;
/// # let grant = memory.grant(.., Access::READ | Access::WRITE)?;
/// # let mut worker = engine.worker()?;
/// # let id = worker.loopback()?;
/// # let key = worker.peer(id)?.unpack(&grant.pack())?;
/// let buffer = engine.create_buffers(1, 100)?.take().unwrap();
/// let failure = worker.peer(id)?.put(&key, 4000, buffer).wait().unwrap_err();
/// assert_eq!(failure.error.kind(), bellpull::ErrorKind::OutOfBounds);
/// assert!(failure.buffer.is_some());
/// # Ok::<(), bellpull::Error>(())
/// ```
#[derive(Debug)]
#[non_exhaustive]
pub struct BufferError {
    /// What went wrong.
    pub error: Error,
    /// The buffer, unless the device still has it, as after a timeout. It then returns to its pool.
    pub buffer: Option<Buffer>,
}

impl Outcome for () {
    type Error = Error;

    #[inline(always)]
    fn conclude(ended: Ended) -> Result<()> {
        ended.result.map(drop)
    }

    #[inline(always)]
    fn refusal(error: Error, _: Option<Buffer>) -> Error {
        error
    }
}

impl<T: Scalar> Outcome for T {
    type Error = Error;

    #[inline(always)]
    fn conclude(ended: Ended) -> Result<T> {
        ended.result.map(T::from_word)
    }

    #[inline(always)]
    fn refusal(error: Error, _: Option<Buffer>) -> Error {
        error
    }
}

impl Outcome for Buffer {
    type Error = BufferError;

    #[inline]
    fn conclude(Ended { result, buffer }: Ended) -> Result<Self, BufferError> {
        match result {
            Ok(_) => buffer.ok_or_else(|| {
                Self::refusal(error!(DeviceFailed, "the device kept the buffer"), None)
            }),
            Err(error) => Err(BufferError { error, buffer }),
        }
    }

    #[inline]
    fn refusal(error: Error, buffer: Option<Buffer>) -> BufferError {
        BufferError { error, buffer }
    }
}

macro_rules! errand_outcome {
    ($type:ty, $unwrap:path) => {
        impl Outcome for $type {
            type Error = Error;

            const COLLECT: Option<Collect<Self>> =
                Some(|worker, request| worker.collect(request.handle).map($unwrap));

            fn conclude(_: Ended) -> Result<Self> {
                unreachable!("no operation yields this")
            }

            fn refusal(error: Error, _: Option<Buffer>) -> Error {
                error
            }
        }
    };
}

errand_outcome!(PeerId, Found::into_peer);
errand_outcome!(RemoteKey, Found::into_key);

impl From<BufferError> for Error {
    fn from(failure: BufferError) -> Self {
        failure.error
    }
}

impl fmt::Display for BufferError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for BufferError {}
