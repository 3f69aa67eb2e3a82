//! A target that serves some memory, and an origin that is connected to it.

use bellpull::{
    Access, Engine, EngineOptions, Grant, Memory, MemoryOptions, Path, Peer, PeerId, PeerOptions,
    RemoteKey, Server, Worker,
};
use bellpull_tests::{Outcome, PATIENCE};

pub const ALL: Access = Access::READ.union(Access::WRITE).union(Access::ATOMIC);

/// The device and the path that a case runs on.
#[derive(Clone)]
pub struct Setting {
    pub engine: EngineOptions,
    pub memory: MemoryOptions,
    pub peer: PeerOptions,
}

pub struct Rig {
    pub worker: Worker,
    pub id: PeerId,
    pub key: RemoteKey,
    pub memory: Memory,
    pub grant: Grant,
    pub server: Server,
    pub target: Engine,
}

impl Setting {
    pub fn new(device: &str, path: Path) -> Self {
        let mut engine = EngineOptions::device(device);
        (engine.path, engine.timeout) = (Some(path), Some(PATIENCE));
        let mut memory = MemoryOptions::default();
        memory.shared = path != Path::Rdma;
        Self { engine, memory, peer: PeerOptions::default() }
    }

    pub fn open(&self) -> Outcome<Engine> {
        Ok(Engine::open(&self.engine)?)
    }

    /// A rig with all rights to `len` bytes, which are published as `memory`.
    pub fn rig(&self, len: usize) -> Outcome<Rig> {
        let target = self.open()?;
        let memory = target.allocate_with(len, &self.memory)?;
        let grant = memory.grant(.., ALL)?;
        grant.publish("memory")?;
        let server = target.listen("127.0.0.1:0")?.serve()?;
        let mut worker = self.open()?.worker()?;
        let id = worker.connect_with(server.local_addr(), &self.peer)?;
        let key = worker.peer(id)?.look_up("memory")?;
        Ok(Rig { worker, id, key, memory, grant, server, target })
    }
}

impl Rig {
    pub fn parts(&mut self) -> Outcome<(Peer<'_>, &RemoteKey, &Memory)> {
        Ok((self.worker.peer(self.id)?, &self.key, &self.memory))
    }
}

pub fn contents(memory: &Memory) -> Outcome<Vec<u8>> {
    let mut bytes = vec![0; memory.len()];
    memory.read(0, &mut bytes)?;
    Ok(bytes)
}
