//! The second process, which offers memory and polls, as the targets in `peers/` do.

use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use bellpull::{
    Access, Accumulation, Engine, EngineOptions, Event, MemoryOptions, Path, WorkerOptions,
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::clock;

pub const SIZE: usize = 1 << 20;

pub fn open(path: Path) -> Result<Engine> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let mut options = EngineOptions::device("soft");
    options.path = Some(path);
    Ok(Engine::open(&options)?)
}

/// Serves until a client leaves.
pub fn serve(path: Path) -> Result<()> {
    clock::pin(1)?;
    let engine = open(path)?;
    let mut options = MemoryOptions::default();
    (options.shared, options.accumulation) = (path == Path::P2p, Accumulation::Locked);
    let grant = engine
        .allocate_with(SIZE, &options)?
        .grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?;
    grant.publish("memory")?;
    let listener = engine.listen("127.0.0.1:0")?;
    println!("{}", listener.local_addr());

    let mut worker = engine.worker_with(&WorkerOptions::default())?;
    // A client says when it has made its last connection.
    loop {
        if let Some(incoming) = listener.next(Duration::from_millis(1))? {
            worker.accept(incoming)?;
        } else if let Some(Event::Message(_)) = worker.next_event(Duration::ZERO) {
            break;
        }
    }
    // One whose memory is mapped has nothing to do, and leaves the CPU's core alone.
    let patience = if path == Path::P2p { Duration::MAX } else { Duration::ZERO };
    while !matches!(worker.next_event(patience), Some(Event::Disconnected(_))) {
        for _ in 0..1000 {
            worker.progress();
        }
    }
    Ok(())
}

/// That process. Dropping this ends it.
pub struct Target {
    child: Child,
    pub address: SocketAddr,
}

impl Target {
    pub fn start(path: Path) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut child =
            command.args(["target", &path.to_string()]).stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line)?;
        clock::pin(0)?;
        Ok(Self { child, address: line.trim().parse()? })
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
