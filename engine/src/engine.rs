//! The engine: devices, and what all of a process's workers share.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error, record, text};

use crate::control::{ControlPlane, ControlThread, Directory, Inboxes, Notice, Reactor, Watched};
use crate::holders::LockHolders;
use crate::import::Imports;
use crate::share::{LeaseClient, LeaseServer};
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
#[doc(alias("ucp_context", "ucp_context_h"))]
pub struct Engine {
    pub(crate) shared: Arc<Shared>,
    _thread: Arc<ControlThread<Shared>>,
}

/// The parts of an engine, without its thread. Only the public types reach them through this: each
/// part holds the few others that it needs.
pub(crate) struct Shared {
    /// A random number that tells this engine from all others, and from earlier runs. Never 0.
    pub incarnation: u64,
    process: Process,
    /// One for each device.
    pub domains: Vec<ProtectionDomain>,
    pub timeout: Duration,
    pub path: Path,
    pub reactor: Arc<Reactor>,
    pub control: Arc<ControlPlane>,
    pub inboxes: Arc<Inboxes>,
    pub imports: Arc<Imports>,
    pub locks: Arc<LockHolders>,
    pub lease_server: Arc<LeaseServer>,
    pub lease_client: LeaseClient,
}

impl Engine {
    /// Opens the devices that `options` name, or the best one there is.
    #[doc(alias = "ucp_init")]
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
        let timeout = timeout.min(FOR_EVER);
        let shared = Arc::new(Shared::new(&devices, timeout, path, &options.share_with_users)?);
        let thread = Arc::new(ControlThread::spawn(shared.clone())?);
        for (index, device) in devices.into_iter().enumerate() {
            shared.reactor.watch(Arc::new(EventRelay {
                index,
                device,
                inboxes: shared.inboxes.clone(),
            }))?;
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
        self.shared.register_on(0, |domain| domain.create_buffers(count, size))
    }
}

impl Shared {
    fn new(devices: &[Device], timeout: Duration, path: Path, other_users: &[u32]) -> Result<Self> {
        let incarnation = record::random()? | 1;
        let domains = devices.iter().map(Device::create_pd).collect::<Result<_>>()?;
        let reactor = Arc::new(Reactor::new()?);
        let imports = Arc::new(Imports::default());
        let locks = Arc::new(LockHolders::default());
        let control = ControlPlane {
            reactor: reactor.clone(),
            timeout,
            directory: Directory::default(),
            imports: imports.clone(),
        };
        Ok(Self {
            incarnation,
            process: Process::current(),
            domains,
            timeout,
            path,
            control: Arc::new(control),
            inboxes: Arc::default(),
            lease_server: LeaseServer::new(incarnation, timeout, other_users, locks.clone()),
            lease_client: LeaseClient::new(reactor.clone(), other_users),
            reactor,
            imports,
            locks,
        })
    }

    /// Whether this is a forked child's copy. Its sockets and queues are still the parent's, and
    /// its locks may be held by threads that the child lacks, so drops must leave them alone.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    /// Fails in a forked child, for calls that need the engine's thread, which the child lacks.
    pub fn require_own(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(error!(InvalidInput, "the engine was opened before a fork; open another"));
        }
        Ok(())
    }

    /// Has `register` make an MR on the device with this index, or on another if that one was removed.
    /// No WR uses a removed device, so any MR can stand in for one of its.
    pub fn register_on<T>(
        &self,
        device: usize,
        register: impl Fn(&ProtectionDomain) -> Result<T>,
    ) -> Result<T> {
        let domain = &self.domains[device];
        register(domain).or_else(|error| {
            let works = |domain: &&ProtectionDomain| !verbs::is_removed(domain.device());
            let other = self.domains.iter().find(works).filter(|_| !works(&domain));
            other.map_or(Err(error), &register)
        })
    }

    pub fn require_atomics(&self) -> Result<()> {
        require_atomics(self.domains[0].device())
    }

    /// The atomicity of the first device, which serves all atomics on this engine's memory.
    pub fn atomicity(&self) -> Atomicity {
        self.domains[0].device().capabilities().atomics
    }
}

impl AsRef<Reactor> for Shared {
    fn as_ref(&self) -> &Reactor {
        &self.reactor
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Engine").field(&self.devices().collect::<Vec<_>>()).finish()
    }
}

/// Fails if the device cannot do atomics.
pub(crate) fn require_atomics(device: &Device) -> Result<()> {
    if device.capabilities().atomics == Atomicity::Unsupported {
        let device = device.name();
        return Err(error!(Unsupported, "{device} has no atomics, so nothing can accumulate")
            .remedy("the NIC, or a PCIe bridge above it, lacks them; signal with `Signal::set`"));
    }
    Ok(())
}

/// Passes a device's events to the workers.
struct EventRelay {
    index: usize,
    device: Device,
    inboxes: Arc<Inboxes>,
}

impl AsFd for EventRelay {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}

impl Watched for EventRelay {
    fn ready(self: Arc<Self>, _: &Reactor) -> bool {
        let event = match self.device.next_event() {
            Ok(Some(event)) => event,
            Ok(None) => return true,
            Err(error) => {
                crate::log!(ERROR, device = self.device.name(), %error, "cannot read events");
                verbs::DeviceEvent::DeviceFailed
            }
        };
        crate::log!(INFO, device = self.device.name(), ?event, "device event");
        self.inboxes.tell_all(Notice::Device(self.index, event));
        event != verbs::DeviceEvent::DeviceFailed
    }
}
