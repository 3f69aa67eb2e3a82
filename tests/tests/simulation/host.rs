//! One run of a process: an engine on `soft`, a worker, and memory that its peers may use.

use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use bellpull::verbs::{Device, DeviceOptions, Progress};
use bellpull::{
    Access, BufferPool, Engine, EngineOptions, Grant, Path, PeerId, PeerOptions, RemoteKey, Result,
    Worker, WorkerOptions,
};
use fastrand::Rng;

use crate::reference::{CELL, LEN, Reference};

pub const BUFFERS: usize = 8;

/// What all hosts of a story have in common.
#[derive(Debug)]
pub struct Settings {
    ipv6: bool,
    pub timeout: Duration,
    worker: WorkerOptions,
    pub peer: PeerOptions,
}

impl Settings {
    pub fn invent(random: &mut Rng) -> Self {
        let (mut worker, mut peer) = (WorkerOptions::default(), PeerOptions::default());
        // A worker that spins yields, and that is when the rest of the world moves.
        worker.spin = Duration::MAX;
        worker.max_peers = 4;
        worker.max_outstanding = random.choice([2, 7, 64]).unwrap();
        peer.queue_pairs = random.choice([1, 1, 2]).unwrap();
        peer.depth = random.choice([4, 5, 32]).unwrap();
        peer.max_request = random.choice([None, None, Some(600)]).unwrap();
        peer.path_settings.read_depth = random.choice([1, 2, 16]);
        peer.path_settings.set("mtu", random.choice(["256", "1024"]).unwrap()).unwrap();
        // Either the engine or the transport is the first to give up.
        peer.path_settings.ack_timeout = random.choice([8, 250]).map(Duration::from_millis);
        let timeout = Duration::from_millis(random.choice([400, 5000]).unwrap());
        Self { ipv6: random.bool(), timeout, worker, peer }
    }

    pub fn gid(&self, host: usize) -> Ipv6Addr {
        match self.ipv6 {
            true => Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1 + host as u16),
            false => std::net::Ipv4Addr::new(192, 0, 2, 1 + host as u8).to_ipv6_mapped(),
        }
    }
}

pub struct Host {
    pub worker: Worker,
    pub device: Device,
    pub buffers: BufferPool,
    /// By the other host's index.
    pub links: [Option<Link>; 3],
    /// The index of its memory's reference.
    pub reference: usize,
    pub grant: Grant,
}

pub struct Link {
    pub peer: PeerId,
    pub key: RemoteKey,
    /// The reference of the memory behind the key, which may have died since.
    pub reference: usize,
}

impl Host {
    pub fn boot(index: usize, settings: &Settings, all: &mut Vec<Reference>) -> Result<Self> {
        let mut device = DeviceOptions::named("soft");
        let address: IpAddr = settings.gid(index).to_canonical();
        (device.address, device.progress) = (Some((address, 4791).into()), Progress::Manual);
        device.loss = Some(0.0);
        let mut options = EngineOptions::default();
        options.devices.push(device);
        (options.timeout, options.path) = (Some(settings.timeout), Some(Path::Rdma));
        let engine = Engine::open(&options)?;
        let memory = engine.allocate(LEN)?;
        all.push(Reference::new(memory.region().clone()));
        let device = engine.devices().next().unwrap().clone();
        Ok(Self {
            worker: engine.worker_with(&settings.worker)?,
            device,
            buffers: engine.create_buffers(BUFFERS, CELL)?,
            links: Default::default(),
            reference: all.len() - 1,
            grant: memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?,
        })
    }

    /// Connects two hosts by handing each the other's record and key.
    pub fn connect(hosts: &mut [Self], [a, b]: [usize; 2], settings: &Settings) -> Result<()> {
        let (to_b, from_a) = hosts[a].worker.offer(&settings.peer)?;
        let (to_a, from_b) = hosts[b].worker.offer(&settings.peer)?;
        for (here, there, peer, record) in [(a, b, to_b, from_b), (b, a, to_a, from_a)] {
            hosts[here].worker.join(peer, &record)?;
            let packed = hosts[there].grant.pack();
            Self::add_link(hosts, [here, there], peer, &packed)?;
        }
        Ok(())
    }

    /// Notes that `peer` leads from one host to another, whose key is `packed`.
    pub fn add_link(
        hosts: &mut [Self],
        [from, to]: [usize; 2],
        peer: PeerId,
        packed: &[u8],
    ) -> Result<()> {
        let key = hosts[from].worker.peer(peer)?.unpack(packed)?;
        hosts[from].links[to] = Some(Link { peer, key, reference: hosts[to].reference });
        Ok(())
    }
}
