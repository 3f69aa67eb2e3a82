//! The engine: devices, and what all of a process's workers share.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bellpull_providers::{error, record, text};

use crate::control::{ControlThread, Inboxes, Notice, Reactor, Watched};
use crate::memory::{Grants, Imports, Locks};
use crate::share::{Lender, Owners};
use crate::verbs::{self, Atomicity, BufferPool, Device, DeviceOptions, ProtectionDomain};
use crate::wire::MAX_DEVICES;
use crate::{EngineOptions, Path, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer timeouts are cut to this, so that adding one to the time cannot overflow.
pub(crate) const FOR_EVER: Duration = Duration::from_secs(1 << 32);

/// One or more open devices, from which memory, listeners and workers are made.
///
/// Clones share it. It has one thread, which serves handshakes, names and revocation, and is never
/// on the data path. It closes when it and everything made from it are gone.
#[derive(Clone)]
pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    _thread: Arc<ControlThread>,
}

/// All of an engine but its thread, which may therefore hold this.
pub(crate) struct Shared {
    /// Tells this run from all others. Never 0.
    pub incarnation: u64,
    process: u32,
    /// One for each device.
    pub domains: Vec<ProtectionDomain>,
    pub timeout: Duration,
    pub path: Path,
    pub reactor: Reactor,
    pub grants: Grants,
    pub imports: Imports,
    pub locks: Locks,
    pub lender: Lender,
    pub owners: Owners,
    pub inboxes: Inboxes,
}

impl Engine {
    /// Opens the devices that `options` name, or the best one there is.
    pub fn open(options: &EngineOptions) -> Result<Self> {
        let default = [DeviceOptions::default()];
        let wanted = if options.devices.is_empty() { &default[..] } else { &options.devices };
        Self::with_devices(wanted.iter().map(verbs::open).collect::<Result<_>>()?, options)
    }

    /// As [`open`](Self::open), on devices that are open already. Those in `options` are ignored.
    ///
    /// The engine takes their events from then on, so a device can serve only one engine.
    pub fn with_devices(devices: Vec<Device>, options: &EngineOptions) -> Result<Self> {
        if !(1..=MAX_DEVICES).contains(&devices.len()) {
            let count = devices.len();
            return Err(error!(InvalidInput, "{count} devices; an engine has 1 to {MAX_DEVICES}"));
        }
        let timeout = match options.timeout {
            Some(timeout) => timeout,
            None => text::variable("BELLPULL_TIMEOUT", text::duration)?.unwrap_or(DEFAULT_TIMEOUT),
        };
        if timeout.is_zero() {
            return Err(error!(InvalidInput, "the timeout is 0, which no peer can meet"));
        }
        let path = match options.path {
            Some(path) => path,
            None => text::variable("BELLPULL_PATH", str::parse)?.unwrap_or_default(),
        };
        let shared = Arc::new(Shared {
            incarnation: record::random()? | 1,
            process: std::process::id(),
            domains: devices.iter().map(Device::create_pd).collect::<Result<_>>()?,
            timeout: timeout.min(FOR_EVER),
            path,
            reactor: Reactor::new()?,
            grants: Grants::default(),
            imports: Imports::default(),
            locks: Locks::default(),
            lender: Lender::new(&options.share_with_users),
            owners: Owners::default(),
            inboxes: Inboxes::default(),
        });
        let thread = Arc::new(ControlThread::spawn(shared.clone())?);
        for (index, device) in devices.into_iter().enumerate() {
            shared.reactor.watch(Arc::new(EventRelay { index, device }))?;
        }
        Ok(Self { shared, _thread: thread })
    }

    /// Its devices. The first carries atomics, signals and short transfers.
    pub fn devices(&self) -> impl ExactSizeIterator<Item = &Device> {
        self.shared.domains.iter().map(ProtectionDomain::device)
    }

    /// Whether atomics and accumulate can be granted and used here.
    pub fn has_atomics(&self) -> bool {
        self.shared.atomicity() != Atomicity::Unsupported
    }

    /// How long a peer may leave work unanswered.
    pub fn timeout(&self) -> Duration {
        self.shared.timeout
    }

    /// Allocates `count` buffers of `size` bytes, which puts and gets use without a copy. They
    /// belong to the first device, and are never striped.
    pub fn create_buffers(&self, count: usize, size: usize) -> Result<BufferPool> {
        self.shared.domains[0].create_buffers(count, size)
    }
}

impl Shared {
    /// Whether this is a forked child's copy. Its sockets and queues are still the parent's, and
    /// its locks may be held by threads that the child lacks, so drops must leave them alone.
    pub fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// Refuses a forked child whatever would reach the parent's thread.
    pub fn require_own(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(error!(InvalidInput, "the engine was opened before a fork; open another"));
        }
        Ok(())
    }

    /// That of the first device, which serves all atomics on this engine's memory.
    pub fn atomicity(&self) -> Atomicity {
        self.domains[0].device().capabilities().atomics
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.devices().collect::<Vec<_>>()).finish()
    }
}

/// Passes a device's events to the workers.
struct EventRelay {
    index: usize,
    device: Device,
}

impl AsFd for EventRelay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

impl Watched for EventRelay {
    fn ready(self: Arc<Self>, shared: &Shared) -> bool {
        let event = match self.device.next_event() {
            Ok(Some(event)) => event,
            Ok(None) => return true,
            Err(error) => {
                crate::log!(ERROR, device = self.device.name(), %error, "cannot read events");
                verbs::DeviceEvent::DeviceFailed
            }
        };
        crate::log!(INFO, device = self.device.name(), ?event, "device event");
        shared.inboxes.tell_all(Notice::Device(self.index, event));
        event != verbs::DeviceEvent::DeviceFailed
    }
}
