//! The verbs API: everything that is the same for every provider.

mod access;
mod attributes;
mod buffer;
mod completion;
mod completion_queue;
mod device;
mod discovery;
mod domain;
mod endpoint;
mod event;
mod failure;
mod fault;
mod gid;
mod interfaces;
mod keepalive;
mod ledger;
mod options;
mod payload;
mod post;
mod queue_pair;
mod region;
mod registration;
mod request;
mod route;
mod settings;

pub use access::Access;
pub use attributes::{Atomicity, Capabilities, DeviceKind, LinkLayer, Mtu, Port, PortState};
pub use buffer::{Buffer, BufferPool, FrozenBuffer};
pub use completion::{Completion, Failure, Operation, Status};
pub use completion_queue::{CompletionQueue, CqId};
pub use device::Device;
pub use discovery::DeviceInfo;
#[doc(hidden)]
pub use discovery::{Candidate, list_devices, open_device};
pub use domain::ProtectionDomain;
pub use endpoint::{Endpoint, EndpointAddress};
pub use event::Event;
pub use fault::Fault;
pub use gid::{Gid, GidEntry, GidKind};
pub use options::{BringUp, CqOptions, DeviceOptions, Progress, QpOptions, QueueLimits};
pub(crate) use payload::{Data, Segment};
pub use payload::{Incoming, Outgoing, Payload, Sink, Source};
pub use post::{Batch, PostError, Refused};
pub use queue_pair::{Connection, QpId, QueuePair};
#[doc(hidden)]
pub use region::select;
pub use region::{AtomicWord, DmaBuf, Region};
pub use registration::Registration;
pub use request::{Remote, Request};
pub use settings::{GidChoice, PathSettings};

/// Locks a mutex whose data is valid after any panic, since no update to it has two steps.
pub(crate) fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
