//! How the silicon reports events to the driver above it.

use std::fmt::Debug;

/// What happens to a queue, and no completion can report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AsyncEvent {
    CqError,
    /// A queue pair has failed by a fault of this side's.
    QpFatal,
    QpInvalidRequest,
    QpAccessError,
    /// A packet has arrived before RTS.
    Established,
    /// A failed queue pair will take no more receives from its shared queue.
    LastWqeReached,
    SrqError,
    SrqLimitReached,
}

/// Where one object's events go: on a real NIC, an event queue that the kernel driver reads. It is
/// called under the chip's lock.
pub(crate) trait EventSink: Debug + Send + Sync {
    /// Reports that an armed completion queue has a new entry.
    fn notify(&self);

    fn raise(&self, event: AsyncEvent);
}
