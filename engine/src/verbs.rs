//! The verbs layer: devices, registered memory and queue pairs for connections and datagrams.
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
    AbortHandle, AtomicWord, Batch, Buffer, BufferPool, Connection, CqId, DeviceKind,
    DeviceOptions, DmaBuf, Endpoint, EndpointAddress, Failure, Fault, FrozenBuffer, GidChoice,
    IncomingPayload, LinkLayer, Payload, PostError, Progress, QpId, Refused, Region, Remote,
    Sender, SrqId,
};

// These have libibverbs' names as aliases. rustdoc drops the aliases of a type that comes from
// another crate, so they must be written here. Those of its methods and fields survive.
#[doc(alias = "ibv_access_flags")]
pub use bellpull_providers::Access;
#[doc(alias("ibv_ah", "AH", "ibv_destroy_ah"))]
pub use bellpull_providers::AddressHandle;
#[doc(alias = "ibv_atomic_cap")]
pub use bellpull_providers::Atomicity;
#[doc(alias = "ibv_device_attr")]
pub use bellpull_providers::Capabilities;
#[doc(alias("ibv_wc", "CQE"))]
pub use bellpull_providers::Completion;
#[doc(alias("ibv_cq", "CQ", "ibv_comp_channel", "ibv_destroy_cq"))]
pub use bellpull_providers::CompletionQueue;
#[doc(alias = "ibv_cq_init_attr_ex")]
pub use bellpull_providers::CqOptions;
#[doc(alias("UD", "IBV_QPT_UD"))]
pub use bellpull_providers::DatagramQueuePair;
#[doc(alias("ibv_context", "HCA"))]
pub use bellpull_providers::Device;
#[doc(alias("ibv_async_event", "ibv_event_type"))]
pub use bellpull_providers::DeviceEvent;
#[doc(alias = "ibv_device")]
pub use bellpull_providers::DeviceInfo;
#[doc(alias = "ibv_gid")]
pub use bellpull_providers::Gid;
#[doc(alias = "ibv_gid_entry")]
pub use bellpull_providers::GidEntry;
#[doc(alias = "ibv_gid_type")]
pub use bellpull_providers::GidKind;
#[doc(alias = "ibv_mtu")]
pub use bellpull_providers::Mtu;
#[doc(alias("ibv_wc_opcode", "ibv_wr_opcode"))]
pub use bellpull_providers::Operation;
#[doc(alias("IBV_SEND_INLINE", "ibv_wr_set_inline_data", "ibv_wr_set_sge"))]
pub use bellpull_providers::OutgoingPayload;
#[doc(alias("ibv_qp_attr", "ibv_ah_attr"))]
pub use bellpull_providers::PathSettings;
#[doc(alias = "ibv_port_attr")]
pub use bellpull_providers::Port;
#[doc(alias = "ibv_port_state")]
pub use bellpull_providers::PortState;
#[doc(alias("ibv_pd", "PD"))]
pub use bellpull_providers::ProtectionDomain;
#[doc(alias = "ibv_qp_init_attr")]
pub use bellpull_providers::QpOptions;
#[doc(alias = "ibv_qp_cap")]
pub use bellpull_providers::QueueLimits;
#[doc(alias("ibv_qp", "QP"))]
pub use bellpull_providers::QueuePair;
#[doc(alias("ibv_mr", "MR", "MemoryRegion"))]
pub use bellpull_providers::Registration;
#[doc(alias("ibv_send_wr", "WR", "WQE"))]
pub use bellpull_providers::Request;
#[doc(alias("ibv_srq", "SRQ"))]
pub use bellpull_providers::SharedReceiveQueue;
#[doc(alias("ibv_sge", "SGE", "sg_list"))]
pub use bellpull_providers::Sink;
#[doc(alias("ibv_sge", "SGE", "sg_list"))]
pub use bellpull_providers::Source;
#[doc(alias = "ibv_srq_init_attr")]
pub use bellpull_providers::SrqOptions;
#[doc(alias = "ibv_wc_status")]
pub use bellpull_providers::Status;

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

pub mod cm {
    //! rdma_cm: connecting queue pairs by IP address and port, as other RDMA programs do.
    //!
    //! A server takes [`Link`]s from a [`Listener`], and accepts each with a queue pair of its own.
    //! No call blocks but those named `wait`, and both types have a descriptor for event loops.
    //!
    //! ```no_run
    //! use std::time::Duration;
    //! use bellpull::verbs::{CqOptions, DeviceOptions, QpOptions, Request, cm};
    //!
    //! let device = cm::open_for("192.0.2.1:7471", &DeviceOptions::default())?;
    //! let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
    //! let qp = cq.create_qp(&domain, &QpOptions::default())?;
    //!
    //! let mut link = cm::Link::connect(&mut cq, qp, "192.0.2.1:7471", b"private data")?;
    //! link.wait_established(&mut cq, Duration::from_secs(5))?;
    //! cq.qp(qp)?.post(Request::send(b"hello"))?;
    //! # Ok::<(), bellpull::Error>(())
    //! ```

    use std::net::ToSocketAddrs;

    #[doc(alias("rdma_cm_id", "rdma_create_id", "rdma_destroy_id", "rdma_migrate_id"))]
    pub use bellpull_providers::cm::Link;
    #[doc(alias("rdma_cm_id", "rdma_event_channel", "rdma_create_event_channel"))]
    pub use bellpull_providers::cm::Listener;
    #[doc(alias = "rdma_conn_param")]
    pub use bellpull_providers::cm::Terms;

    use super::{Device, DeviceOptions};
    use crate::Result;

    /// Opens the device by which this host reaches `address`, which may be one of its own.
    ///
    /// If the route leaves by no NIC or rxe device that can be opened, that is `soft`, unless
    /// hardware is required or a NIC fails the path settings. The setting `gid` can choose another
    /// NIC than the route's. A device that `options` or the environment name is opened whatever the
    /// route, and for the unspecified address this is [`open`](super::open).
    #[doc(alias("rdma_resolve_addr", "rdma_getaddrinfo"))]
    pub fn open_for(address: impl ToSocketAddrs, options: &DeviceOptions) -> Result<Device> {
        bellpull_providers::open_device_for(address, options, super::models())
    }
}

fn models() -> Vec<Candidate> {
    #[cfg(feature = "models")]
    return bellpull_models::catalogue();
    #[cfg(not(feature = "models"))]
    Vec::new()
}

/// Whether it has failed for good. A removal shows in many ways before its event arrives, and fails every
/// query.
pub(crate) fn is_removed(device: &Device) -> bool {
    device.port(1).is_err_and(|error| error.kind() == crate::ErrorKind::DeviceFailed)
}
