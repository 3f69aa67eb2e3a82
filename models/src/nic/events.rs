//! How the silicon reports events to the driver above it.

use std::fmt::Debug;

/// Where one object's events go: on a real NIC, an event queue that the kernel driver reads.
pub(crate) trait EventSink: Debug + Send + Sync {
    /// Reports that an armed completion queue has a new entry.
    fn notify(&self);

    /// Reports an asynchronous event, one of `enum ib_event_type`.
    fn raise(&self, event_type: u32);
}
