//! Targets, their clients, and waits.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use bellpull::{
    Access, Engine, EngineOptions, Error, ErrorKind, Event, Grant, Memory, MemoryOptions, Path,
    Peer, PeerId, RemoteKey, Server, Worker,
};
use bellpull_base::text;
use bellpull_tests::{Outcome, PATIENCE, Stopwatch, is_emulated};
use nix::poll::{PollFd, PollFlags, poll};

pub const ALL: Access = Access::READ.union(Access::WRITE).union(Access::ATOMIC);
/// The size of a [`Site`]'s memory.
pub const LEN: usize = 256 << 10;
pub const ANY_PORT: &str = "127.0.0.1:0";

#[derive(Clone)]
pub struct Setting {
    pub device: String,
    pub path: Path,
    pub timeout: Duration,
}

/// A server whose memory is published as `memory`.
pub struct Site {
    pub server: Server,
    pub grant: Grant,
    pub memory: Memory,
    pub engine: Engine,
}

/// A connection to a [`Site`], in some worker.
pub struct Visit {
    pub id: PeerId,
    pub key: RemoteKey,
}

impl Setting {
    pub fn new(device: &str, path: Path) -> Self {
        Self { device: device.into(), path, timeout: PATIENCE }
    }

    pub fn parse(device: &str, path: &str, timeout: &str) -> Outcome<Self> {
        Ok(Self { timeout: text::duration(timeout)?, ..Self::new(device, path.parse()?) })
    }

    /// What [`parse`](Self::parse) takes.
    pub fn words(&self) -> [String; 3] {
        [self.device.clone(), self.path.to_string(), format!("{}ms", self.timeout.as_millis())]
    }

    /// With a timeout that a case can wait out.
    pub fn impatient(&self) -> Self {
        Self { timeout: Duration::from_secs(if is_emulated() { 3 } else { 2 }), ..self.clone() }
    }

    /// Checks that a report was on time. What a busy host adds is not counted.
    #[track_caller]
    pub fn assert_punctual(&self, since: Stopwatch) {
        let (took, timeout) = (since.stop(), self.timeout);
        assert!(took < 2 * timeout, "it took {took:?}, with a timeout of {timeout:?}");
    }

    pub fn options(&self) -> EngineOptions {
        let mut options = EngineOptions::device(&self.device);
        (options.path, options.timeout) = (Some(self.path), Some(self.timeout));
        options
    }

    pub fn open(&self) -> bellpull::Result<Engine> {
        Engine::open(&self.options())
    }

    pub fn worker(&self) -> bellpull::Result<Worker> {
        self.open()?.worker()
    }

    pub fn site(&self) -> bellpull::Result<Site> {
        self.site_on(self.open()?)
    }

    pub fn site_on(&self, engine: Engine) -> bellpull::Result<Site> {
        let mut options = MemoryOptions::default();
        options.shared = self.path != Path::Rdma;
        let memory = engine.allocate_with(LEN, &options)?;
        let grant = memory.grant(.., ALL)?;
        grant.publish("memory")?;
        Ok(Site { server: engine.listen(ANY_PORT)?.serve()?, grant, memory, engine })
    }
}

impl Site {
    pub fn address(&self) -> SocketAddr {
        self.server.local_addr()
    }

    pub fn contents(&self) -> Outcome<Vec<u8>> {
        let mut bytes = vec![0; LEN];
        self.memory.read(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Shows that it takes a new client, and serves it.
    pub fn assert_serves(&self, worker: &mut Worker) -> Outcome {
        let visit = Visit::new(worker, self.address())?;
        visit.assert_works(worker)?;
        Ok(worker.close(visit.id)?)
    }
}

impl Visit {
    pub fn new(worker: &mut Worker, address: SocketAddr) -> bellpull::Result<Self> {
        let id = worker.connect(address)?;
        Ok(Self { id, key: worker.peer(id)?.look_up("memory")? })
    }

    /// It uses the memory's last word.
    pub fn assert_works(&self, worker: &mut Worker) -> bellpull::Result<()> {
        let mut peer = worker.peer(self.id)?;
        let next = peer.get_value::<u64>(&self.key, LEN - 8).wait()?.wrapping_add(1);
        peer.put(&self.key, LEN - 8, next).wait()?;
        assert_eq!(peer.get_value::<u64>(&self.key, LEN - 8).wait()?, next);
        Ok(())
    }
}

/// Waits for something that announces itself to nobody.
#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(1));
    }
}

pub fn is_readable(source: &impl AsFd, within: Duration) -> bool {
    let timeout = u16::try_from(within.as_millis()).unwrap();
    poll(&mut [PollFd::new(source.as_fd(), PollFlags::POLLIN)], timeout).unwrap() == 1
}

/// Waits for a worker to announce the end of a peer, and gives the reason.
pub fn disconnection(worker: &mut Worker, id: PeerId) -> Outcome<Error> {
    while worker.next_event(PATIENCE).expect("an event") != Event::Disconnected(id) {}
    Ok(failure(&worker.peer(id)?))
}

pub fn failure(peer: &Peer<'_>) -> Error {
    peer.failure().expect("a peer that has failed").clone()
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}
