//! An open device.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{fmt, io};

use bellpull_base::{ErrorExt, error, record};

use super::gid_table::GidTable;
use super::{
    Capabilities, CompletionQueue, CqOptions, DeviceEvent, DeviceKind, DeviceOptions, Fault,
    GidEntry, PathSettings, Port, ProtectionDomain, interfaces,
};
use crate::listing::Listing;
use crate::provider::cm::CmId;
use crate::provider::{Control, Opened, Provider};
use crate::{Error, Result};

/// An open RDMA device. Clones share it, and it closes when they and all its objects are gone.
#[derive(Clone)]
pub struct Device(Arc<Inner>);

struct Inner {
    name: String,
    kind: DeviceKind,
    opened: Opened,
    path: PathSettings,
    host: u64,
    incarnation: u64,
    /// Its entry in sysfs, which only the kernel's devices have.
    listing: Option<Listing>,
    /// Whether its events have told of its failure or removal.
    failed: AtomicBool,
}

impl Device {
    pub(crate) fn new(
        name: &str,
        kind: DeviceKind,
        opened: Opened,
        options: &DeviceOptions,
    ) -> Result<Self> {
        Self::listed(name, kind, opened, options, None)
    }

    pub(crate) fn listed(
        name: &str,
        kind: DeviceKind,
        opened: Opened,
        options: &DeviceOptions,
        listing: Option<Listing>,
    ) -> Result<Self> {
        let (host, incarnation) = (interfaces::host_id(), record::random()?);
        let name = name.to_owned();
        Ok(Self(Arc::new(Inner {
            name,
            kind,
            opened,
            path: options.path_settings.clone(),
            host,
            incarnation,
            listing,
            failed: AtomicBool::new(false),
        })))
    }

    /// Its name, such as `mlx5_0`.
    #[doc(alias = "ibv_get_device_name")]
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Whether it is a NIC, rxe, `soft` or a model.
    pub fn kind(&self) -> DeviceKind {
        self.0.kind
    }

    /// What it can do.
    #[doc(alias = "ibv_query_device")]
    pub fn capabilities(&self) -> &Capabilities {
        &self.0.opened.capabilities
    }

    /// The present state of a port. Ports are numbered from 1.
    #[doc(alias = "ibv_query_port")]
    pub fn port(&self, number: u8) -> Result<Port> {
        let number = self.check_port(number)?;
        self.failure().map_or_else(|| self.control().port(number), Err)
    }

    /// The filled entries of a port's GID table. On RoCE, containers that share a NIC share its
    /// table, and these are the entries of the calling thread's network namespace.
    #[doc(alias("ibv_query_gid", "ibv_query_gid_table"))]
    pub fn gids(&self, port: u8) -> Result<Vec<GidEntry>> {
        let table = GidTable::read(self, self.check_port(port)?)?;
        Ok(table.own.iter().map(|own| own.entry).collect())
    }

    /// Creates a protection domain.
    #[doc(alias = "ibv_alloc_pd")]
    pub fn create_pd(&self) -> Result<ProtectionDomain> {
        ProtectionDomain::new(self).map_err(|error| error.about(self.name()))
    }

    /// Creates a completion queue.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_cq(&self, options: &CqOptions) -> Result<CompletionQueue> {
        CompletionQueue::new(self, options).map_err(|error| error.about(self.name()))
    }

    /// Takes the next event, without waiting. The device's descriptor is readable while there may
    /// be one. Removal and overruns show only here, so a long wait should look now and then.
    #[doc(alias = "ibv_get_async_event")]
    pub fn next_event(&self) -> Result<Option<DeviceEvent>> {
        let event = self.control().next_event();
        if matches!(event, Ok(Some(DeviceEvent::DeviceFailed)) | Err(_)) {
            self.0.failed.store(true, Release);
        }
        event
    }

    /// Makes a model misbehave, to test how a program copes. Every other device refuses.
    pub fn inject(&self, fault: Fault) -> Result<()> {
        self.control().inject(fault).map_err(|cause| match cause.kind() {
            io::ErrorKind::Unsupported => {
                error!(Unsupported, "{} is not a model, so it takes no faults", self.name())
            }
            _ => Error::os(format_args!("inject {fault} into {}", self.name()), cause),
        })
    }

    /// Serves peers for a moment, on a device opened with [`Progress::Manual`](super::Progress).
    /// Other devices need no such call.
    pub fn progress(&self) {
        self.control().progress();
    }

    /// Why the device will never work again, if it was removed or has failed.
    ///
    /// On most devices this is known only once [`next_event`](Self::next_event) has returned
    /// [`DeviceEvent::DeviceFailed`] to some thread. rxe sends no such event, and is asked
    /// directly.
    pub fn failure(&self) -> Option<Error> {
        let failed =
            self.0.failed.load(Acquire) || self.listing().is_some_and(Listing::is_withdrawn);
        failed.then(|| error!(DeviceFailed, "{} has failed or was removed", self.name()))
    }

    /// The settings that a queue pair gets if it asks for `settings`: each that is `None` is taken
    /// from the device's options, or else from the environment. One that is still `None` will have
    /// its default.
    pub fn fill_path_settings(&self, settings: &PathSettings) -> PathSettings {
        settings.or(&self.0.path)
    }

    pub(super) fn listing(&self) -> Option<&Listing> {
        self.0.listing.as_ref()
    }

    fn check_port(&self, number: u8) -> Result<u8> {
        let count = self.capabilities().ports;
        if !(1..=count).contains(&number) {
            return Err(error!(NotFound, "there is no port {number}; use 1 to {count}"));
        }
        Ok(number)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn control(&self) -> &dyn Control {
        &*self.0.opened.control
    }

    pub(super) fn create_cm_id(&self) -> Result<Box<dyn CmId>> {
        self.0.opened.control.clone().create_cm_id().map_err(|error| error.about(self.name()))
    }

    pub(super) fn provider(&self) -> &dyn Provider {
        &*self.0.opened.provider
    }

    pub(super) fn host(&self) -> u64 {
        self.0.host
    }

    pub(super) fn incarnation(&self) -> u64 {
        self.0.incarnation
    }
}

impl AsFd for Device {
    /// The descriptor that is readable when [`next_event`](Self::next_event) is worth calling.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.control().event_fd()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name())
    }
}
