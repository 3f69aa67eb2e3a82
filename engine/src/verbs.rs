//! The verbs layer: devices, registered memory and reliable-connection queue pairs.
//!
//! It is for programs that want to post their own requests. A [`CompletionQueue`] owns its queue
//! pairs, and belongs to one thread at a time. Posting and polling take no lock and allocate
//! nothing, and on a NIC they make no system call.
//!
//! ```
//! use std::time::Duration;
//! use bellpull::verbs::{self, Access, CqOptions, DeviceOptions, QpOptions, Region, Request};
//!
//! let device = verbs::open(&DeviceOptions::default())?;
//! let domain = device.create_pd()?;
//! let mut cq = device.create_cq(&CqOptions::default())?;
//!
//! // Real peers exchange `Endpoint::to_bytes` by any means.
//! let a = cq.create_qp(&domain, &QpOptions::default())?;
//! let b = cq.create_qp(&domain, &QpOptions::default())?;
//! let (end_a, end_b) = (cq.qp(a)?.endpoint().clone(), cq.qp(b)?.endpoint().clone());
//! cq.qp(a)?.connect(&end_b)?;
//! cq.qp(b)?.connect(&end_a)?;
//!
//! let region = Region::new(4096)?;
//! let target = domain.register(&region, .., Access::READ | Access::WRITE)?;
//! let buffer = domain.create_buffers(1, 5)?.take().unwrap();
//!
//! let mut qp = cq.qp(a)?;
//! qp.post(Request::write(b"hello", target.remote()).signaled(false))?;
//! qp.post(Request::read(buffer, target.remote()).id(7))?;
//!
//! let done = cq.wait(Duration::from_secs(5))?.unwrap();
//! assert_eq!((done.id, &done.buffer.unwrap()[..]), (7, &b"hello"[..]));
//! # Ok::<(), bellpull::Error>(())
//! ```

use bellpull_providers::Candidate;
pub use bellpull_providers::{
    AbortHandle, Access, AtomicWord, Atomicity, Batch, Buffer, BufferPool, Capabilities,
    Completion, CompletionQueue, Connection, CqId, CqOptions, Device, DeviceEvent, DeviceInfo,
    DeviceKind, DeviceOptions, DmaBuf, Endpoint, EndpointAddress, Failure, Fault, FrozenBuffer,
    Gid, GidChoice, GidEntry, GidKind, IncomingPayload, LinkLayer, Mtu, Operation, OutgoingPayload,
    PathSettings, Payload, Port, PortState, PostError, Progress, ProtectionDomain, QpId, QpOptions,
    QueueLimits, QueuePair, Refused, Region, Registration, Remote, Request, Sink, Source, Status,
};

use crate::Result;

/// Opens a device: the one that is named, or else the first usable of a NIC, rxe and `soft`.
///
/// Of several of one kind that meet the path settings, one with a routable GID is preferred, then
/// the fastest, and then the first by name. If the settings rule out all of the kernel's usable
/// devices, that is an error, and `soft` is not taken.
#[doc(alias = "ibv_open_device")]
pub fn open(options: &DeviceOptions) -> Result<Device> {
    bellpull_providers::open_device(options, models())
}

/// Every device, in the order in which [`open`] prefers them, with the reason for each that it
/// cannot use. Models come last, and are opened only by name.
///
/// Each is opened for a moment with `options`, whose name and capture are left out.
#[doc(alias = "ibv_get_device_list")]
pub fn devices(options: &DeviceOptions) -> Result<Vec<DeviceInfo>> {
    bellpull_providers::list_devices(options, models())
}

fn models() -> Vec<Candidate> {
    #[cfg(feature = "models")]
    return bellpull_models::catalogue();
    #[cfg(not(feature = "models"))]
    Vec::new()
}
