//! A target that serves some memory, and an origin that is connected to it.

use std::fmt::Debug;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use bellpull::verbs::DeviceKind;
use bellpull::{
    Access, Accumulation, Engine, EngineOptions, Error, ErrorKind, Grant, Memory, MemoryOptions,
    Path, Peer, PeerId, PeerOptions, RemoteKey, Server, Worker, WorkerOptions,
};
use bellpull_tests::{Outcome, PATIENCE, Stop, is_emulated};
use fastrand::Rng;

pub const READ_WRITE: Access = Access::READ.union(Access::WRITE);
pub const ALL: Access = READ_WRITE.union(Access::ATOMIC);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Rdma,
    P2p,
    /// The path is drawn again each time that the peer is borrowed.
    Mixed,
}

/// The device and the path that a case runs on.
#[derive(Clone)]
pub struct Setting {
    pub label: String,
    pub way: Way,
    pub engine: EngineOptions,
    pub memory: MemoryOptions,
    pub peer: PeerOptions,
    /// For both ends.
    pub failover: bool,
    pub max_outstanding: u32,
    /// Beyond all the rights that the device has.
    pub flags: Access,
    is_crossed: bool,
}

/// An engine that publishes some memory as `memory`.
pub struct Target {
    pub memory: Memory,
    pub grant: Grant,
    pub server: Server,
    pub engine: Engine,
}

/// A worker with that key.
pub struct Origin {
    pub worker: Worker,
    pub id: PeerId,
    pub key: RemoteKey,
    dice: Option<Rng>,
}

impl Setting {
    pub fn new(device: &str, way: Way) -> Self {
        let path = match way {
            Way::Rdma => Path::Rdma,
            Way::P2p => Path::P2p,
            Way::Mixed => Path::Auto,
        };
        let mut engine = EngineOptions::device(device);
        (engine.path, engine.timeout) = (Some(path), Some(PATIENCE));
        let mut memory = MemoryOptions::default();
        memory.shared = way != Way::Rdma;
        let label = format!("{device}/{}", format!("{way:?}").to_lowercase());
        Self {
            label,
            way,
            engine,
            memory,
            peer: PeerOptions::default(),
            failover: false,
            max_outstanding: WorkerOptions::default().max_outstanding,
            flags: Access::NONE,
            is_crossed: false,
        }
    }

    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut setting = self.clone();
        change(&mut setting);
        setting
    }

    /// On a variant of its model.
    pub fn variant(&self, name: &str) -> Self {
        self.with(|setting| {
            setting.label = setting.label.replace('/', &format!("/{name}/"));
            setting.engine.devices[0].model = Some(name.into());
        })
    }

    /// With two devices that cannot reach each other, which a target lists in the opposite order.
    pub fn crossed_planes(&self) -> Self {
        self.with(|setting| {
            setting.label = setting.label.replace('/', "/crossed-planes/");
            let planes = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()];
            let device = &setting.engine.devices[0];
            setting.engine.devices = Vec::from(planes.map(|ip| {
                let mut device = device.clone();
                device.address = Some((ip, 0).into());
                device
            }));
            setting.is_crossed = true;
        })
    }

    /// With two devices, and workers that would outlive either.
    pub fn with_failover(&self) -> Self {
        self.with(|setting| {
            setting.label = setting.label.replace('/', "/failover/");
            setting.engine.devices.resize(2, setting.engine.devices[0].clone());
            setting.failover = true;
        })
    }

    pub fn worker_options(&self) -> WorkerOptions {
        let mut options = WorkerOptions::default();
        (options.failover, options.max_outstanding) = (self.failover, self.max_outstanding);
        options
    }

    pub fn locked(&self) -> Self {
        self.with(|setting| setting.memory.accumulation = Accumulation::Locked)
    }

    pub fn open(&self) -> Outcome<Engine> {
        Ok(Engine::open(&self.engine)?)
    }

    /// As [`open`](Self::open), for the other end.
    pub fn open_target(&self) -> Outcome<Engine> {
        let mut options = self.engine.clone();
        if self.is_crossed {
            UdpSocket::bind((Ipv6Addr::LOCALHOST, 0))
                .map_err(|_| Stop::HostLacks("IPv6".into()))?;
            options.devices.reverse();
        }
        Ok(Engine::open(&options)?)
    }

    pub fn target(&self, len: usize) -> Outcome<Target> {
        let engine = self.open_target()?;
        let memory = engine.allocate_with(len, &self.memory)?;
        let rights = if engine.has_atomics() { ALL } else { READ_WRITE };
        let grant = memory.grant(.., rights | self.flags)?;
        grant.publish("memory")?;
        let listener = engine.listen("127.0.0.1:0")?;
        let server = match self.failover {
            true => listener.serve_with(&self.worker_options(), &self.peer)?,
            false => listener.serve()?,
        };
        Ok(Target { memory, grant, server, engine })
    }

    pub fn origin(&self, address: SocketAddr) -> Outcome<Origin> {
        let mut worker = self.open()?.worker_with(&self.worker_options())?;
        let id = worker.connect_with(address, &self.peer)?;
        let key = worker.peer(id)?.look_up("memory")?;
        assert_eq!(key.view().is_some(), self.way != Way::Rdma, "whether the memory is mapped");
        Ok(Origin { worker, id, key, dice: (self.way == Way::Mixed).then(|| Rng::with_seed(7)) })
    }

    pub fn pair(&self, len: usize) -> Outcome<(Target, Origin)> {
        let target = self.target(len)?;
        let origin = self.origin(target.server.local_addr())?;
        Ok((target, origin))
    }
}

impl Target {
    pub fn bytes(&self) -> Vec<u8> {
        contents(&self.memory)
    }

    pub fn word(&self, index: usize) -> u64 {
        self.memory.load(8 * index).expect("a word of the memory")
    }

    /// A worker that sleeps as soon as it has to wait.
    pub fn sleeper(&self) -> Outcome<Worker> {
        let mut options = WorkerOptions::default();
        options.spin = Duration::ZERO;
        Ok(self.engine.worker_with(&options)?)
    }
}

impl Origin {
    pub fn peer(&mut self) -> Outcome<(Peer<'_>, &RemoteKey)> {
        let mut peer = self.worker.peer(self.id)?;
        // Changing the path fences, so most operations are left without.
        if let Some(dice) = &mut self.dice
            && dice.u8(..3) == 0
        {
            peer.set_path(if dice.bool() { Path::Rdma } else { Path::Auto })?;
        }
        Ok((peer, &self.key))
    }
}

/// A connection whose target answers nothing until it is [resumed](Self::resume).
pub struct Stalled {
    pub target: Target,
    passive: Worker,
    id: PeerId,
    record: Vec<u8>,
}

impl Stalled {
    pub fn new(setting: &Setting, len: usize) -> Outcome<(Self, Origin)> {
        let (options, target) = (Self::options(setting), setting.target(len)?);
        let mut passive = target.engine.worker()?;
        let mut worker = setting.open()?.worker_with(&setting.worker_options())?;
        let ((passive_id, theirs), (id, record)) =
            (passive.offer(&options)?, worker.offer(&options)?);
        worker.join(id, &theirs)?;
        let key = worker.peer(id)?.unpack(&target.grant.pack())?;
        let stalled = Self { target, passive, id: passive_id, record };
        Ok((stalled, Origin { worker, id, key, dice: None }))
    }

    pub fn options(setting: &Setting) -> PeerOptions {
        let mut options = setting.peer.clone();
        // This rounds up to 4.3 s, so the seven tries last as long as `PATIENCE`. After `resume`,
        // `soft` and the models resend at their next probe, and other devices after this timeout.
        options.path_settings.ack_timeout = Some(Duration::from_secs(4));
        options
    }

    pub fn resume(&mut self) -> Outcome {
        Ok(self.passive.join(self.id, &self.record)?)
    }
}

/// Connects two workers by their records. Gives each one's name for the other.
pub fn join(setting: &Setting, here: &mut Worker, there: &mut Worker) -> Outcome<[PeerId; 2]> {
    let ((ours, to_them), (theirs, to_us)) =
        (here.offer(&setting.peer)?, there.offer(&setting.peer)?);
    here.join(ours, &to_us)?;
    there.join(theirs, &to_them)?;
    Ok([ours, theirs])
}

pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes).expect("the whole memory");
    bytes
}

pub fn kind_of(engine: &Engine) -> DeviceKind {
    engine.devices().next().expect("a device").kind()
}

/// How many WRs a worker has posted, its own flushes and wakes among them.
pub fn wrs_posted(worker: &Worker) -> u64 {
    worker.statistics().iter().map(|device| device.operations).sum()
}

/// A count of repetitions, cut down for the guest's emulated CPU.
pub fn rounds(count: usize) -> usize {
    if is_emulated() { count.div_ceil(10) } else { count }
}

/// Drives a worker until `condition` holds.
#[track_caller]
pub fn poll_until(worker: &mut Worker, mut condition: impl FnMut(&mut Worker) -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !condition(worker) {
        assert!(Instant::now() < deadline, "it never happened");
        if !worker.progress() {
            std::thread::yield_now();
        }
    }
}

/// Asserts that a call failed in this way, and says that it changed nothing.
#[track_caller]
pub fn refused<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind) -> Error {
    failed(result.map_err(Into::into), kind, false)
}

/// Asserts that a call failed in this way, and says that its outcome is unknown.
#[track_caller]
pub fn uncertain<T: Debug>(result: Result<T, impl Into<Error>>, kind: ErrorKind) -> Error {
    failed(result.map_err(Into::into), kind, true)
}

#[track_caller]
fn failed<T: Debug>(result: Result<T, Error>, kind: ErrorKind, may_have_applied: bool) -> Error {
    let error = result.expect_err("it should have failed");
    assert_eq!((error.kind(), error.may_have_applied()), (kind, may_have_applied), "{error}");
    error
}
