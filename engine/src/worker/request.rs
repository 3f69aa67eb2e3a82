//! The user's handles to operations in flight.

use std::fmt;
use std::marker::PhantomData;

use super::{Handle, Outcome};
use crate::transport::SlotId;

/// An operation in flight, from [`Op::start`](crate::Op::start). Give it to
/// [`Worker::wait`](crate::Worker::wait) for its result.
///
/// Dropping it abandons the result and cancels nothing. Its buffer returns to its pool once the
/// device is done with it. Only a [connect](crate::Worker::start_connect), a
/// [look-up](crate::Peer::start_look_up) or an [unpack](crate::Peer::start_unpack) is called off.
#[doc(alias = "ucs_status_ptr_t")]
#[must_use = "use `post` for an operation whose end is of no interest"]
pub struct Request<T: Outcome> {
    pub(super) handle: Handle,
    output: PhantomData<fn() -> T>,
}

/// Counts the [operations that name it](crate::Op::count) as they complete. It belongs to the
/// worker that [made](crate::Worker::counter) it.
///
/// ```
/// # use bellpull::{Access, Engine, EngineOptions};
/// # let engine = Engine::open(&EngineOptions::default())?;
/// # let memory = engine.allocate(4096)?;
/// # let grant = memory.grant(.., Access::READ | Access::WRITE)?;
/// # let mut worker = engine.worker()?;
/// # let id = worker.loopback()?;
/// # let key = worker.peer(id)?.unpack(&grant.pack())?;
/// let counter = worker.counter();
/// for word in 0..3 {
///     worker.peer(id)?.put(&key, 8 * word, 7u64).count(&counter)?;
/// }
/// worker.wait_for_count(&counter, 3)?;
/// assert_eq!(memory.load(16)?, 7);
/// # Ok::<(), bellpull::Error>(())
/// ```
#[derive(Debug)]
pub struct Counter(pub(super) Handle);

impl<T: Outcome> Request<T> {
    #[inline(always)]
    pub(crate) fn new(handle: Handle) -> Self {
        Self { handle, output: PhantomData }
    }

    #[inline(always)]
    pub(crate) fn slot(&self) -> SlotId {
        self.handle.slot()
    }
}

impl<T: Outcome> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Request({})", self.handle.slot().0)
    }
}
