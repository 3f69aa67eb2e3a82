//! RPC by the engine's messages: the server, and clients that poll.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellpull::{
    Access, Engine, EngineOptions, MessageOptions, Path, Peer, PeerId, Worker, WorkerOptions,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::load::{BATCH, Client, Load, SPAN};
use crate::server::{Line, PATIENCE, Server};
use crate::{bulk, call};

/// A worker that never sleeps, as UCX's does not.
fn open(path: Path) -> Result<Worker> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (mut engine, mut worker) = (EngineOptions::device("soft"), WorkerOptions::default());
    engine.path = Some(path);
    (worker.messages, worker.spin) = (Some(MessageOptions::default()), PATIENCE);
    Ok(Engine::open(&engine)?.worker_with(&worker)?)
}

/// Whether more bytes have gone to the peer by `path` than by the other. The first few messages on
/// one host go through the device.
fn has_taken(peer: &Peer<'_>, path: Path) -> bool {
    let counts = peer.statistics();
    (counts.p2p_bytes > counts.rdma_bytes) == (path == Path::P2p)
}

/// Answers calls until an empty message comes. That has no answer but the exit status.
pub fn serve(path: Path, peers: usize) -> Result<()> {
    let (line, mut worker) = (Line::to_client()?, open(path)?);
    let memory = worker.engine().allocate(bulk::SIZE)?;
    let grant = memory.grant(.., Access::WRITE)?;
    grant.publish(bulk::NAME)?;
    let listener = worker.engine().listen("127.0.0.1:0")?;
    line.tell(listener.local_addr().to_string().as_bytes())?;
    for _ in 0..peers {
        worker.accept(listener.next(PATIENCE)?.context("no client has come")?)?;
    }
    let client = answer_calls(&mut worker)?;
    ensure!(has_taken(&worker.peer(client)?, path), "the answers have not gone by {path}");
    if line.hear()? == bulk::NAME.as_bytes() { bulk::check(&memory) } else { Ok(()) }
}

/// Returns the sender of the empty message.
#[inline(never)]
fn answer_calls(worker: &mut Worker) -> Result<PeerId> {
    loop {
        let Some(mut message) = worker.receive(PATIENCE)? else {
            bail!("the client has gone quiet")
        };
        if message.is_empty() {
            return Ok(message.sender());
        }
        let (request, mut client) = message.split();
        client.send(&call::answer(call::check_request(request)?)[..]).post()?;
    }
}

/// A server, and the client's connections to it.
pub struct Session {
    server: Server,
    line: Line,
    pub peers: Vec<PeerId>,
}

impl Session {
    /// It comes with the client's worker.
    pub fn start(path: Path, peers: usize) -> Result<(Self, Worker)> {
        let (server, line) = Server::start(&[&path.to_string(), &peers.to_string()])?;
        let (mut worker, address) = (open(path)?, String::from_utf8(line.hear()?)?);
        let peers: Vec<_> =
            (0..peers).map(|_| worker.connect(&*address)).collect::<Result<_, _>>()?;

        // A peer's window of messages starts narrow, and widens as it is used.
        let (mut load, start) = (Load::new(Single::new(&mut worker, peers[0])), Instant::now());
        loop {
            load.run(1, BATCH)?;
            if has_taken(&load.client.worker.peer(peers[0])?, path) {
                return Ok((Self { server, line, peers }, worker));
            }
            ensure!(start.elapsed() < PATIENCE, "the calls do not go by {path}");
        }
    }

    /// Has the server make its last checks, which include the memory of the name `written`.
    pub fn finish(self, worker: &mut Worker, written: Option<&str>) -> Result<()> {
        self.line.tell(written.unwrap_or_default().as_bytes())?;
        let _last = worker.peer(self.peers[0])?.send("").queue()?;
        self.server.join(|| drop(worker.receive(Duration::ZERO)))
    }
}

/// A client with one peer, whose answers come in order.
struct Single<'a> {
    worker: &'a mut Worker,
    server: PeerId,
    awaited: u64,
}

impl<'a> Single<'a> {
    fn new(worker: &'a mut Worker, server: PeerId) -> Self {
        Self { worker, server, awaited: 0 }
    }
}

impl Client for Single<'_> {
    #[inline(always)]
    fn call(&mut self, number: u64) -> Result<()> {
        Ok(self.worker.peer(self.server)?.send(&call::request(number)[..]).post()?)
    }

    #[inline(always)]
    fn take_answer(&mut self) -> Result<()> {
        let Some(answer) = self.worker.receive(PATIENCE)? else { bail!("no answer has come") };
        call::check(&answer, self.awaited)?;
        self.awaited += 1;
        Ok(())
    }
}

pub fn poll(path: Path) -> Result<()> {
    let (session, mut worker) = Session::start(path, 1)?;
    Load::new(Single::new(&mut worker, session.peers[0])).measure(SPAN)?;
    session.finish(&mut worker, None)
}

/// A client that calls each of its peers in turn. Only the answers of any one come in order.
struct Crowd<'a> {
    worker: &'a mut Worker,
    peers: &'a [PeerId],
    /// For each peer, the number of its next answer.
    awaited: Vec<u64>,
}

impl Client for Crowd<'_> {
    fn call(&mut self, number: u64) -> Result<()> {
        let peer = self.peers[number as usize % self.peers.len()];
        Ok(self.worker.peer(peer)?.send(&call::request(number)[..]).post()?)
    }

    fn take_answer(&mut self) -> Result<()> {
        let answer = self.worker.receive(PATIENCE)?.context("no answer has come")?;
        let nth = call::number_of(&answer)? as usize % self.peers.len();
        ensure!(answer.sender() == self.peers[nth], "the wrong peer has answered");
        call::check(&answer, self.awaited[nth])?;
        self.awaited[nth] += self.peers.len() as u64;
        Ok(())
    }
}

pub fn crowd(peers: usize) -> Result<()> {
    let (session, mut worker) = Session::start(Path::Rdma, peers)?;
    let awaited = (0..peers as u64).collect();
    let mut load = Load::new(Crowd { worker: &mut worker, peers: &session.peers, awaited });
    // The first message in each receive buffer takes a page fault. A worker has about 9 for each peer.
    load.run(1, 1000 + 10 * peers as u64)?;
    // Long enough to hold several of the worker's periodic checks of its peers.
    load.measure(5 * SPAN / 2)?;
    session.finish(&mut worker, None)
}
