//! Engines in the simulated world.

use std::time::Duration;

use bellpull::{Engine, EngineOptions, Path, PeerOptions, Worker, WorkerOptions};

use super::world::Nic;

/// A worker, on an engine of its own.
pub fn worker(nic: &Nic, path: Path, max_outstanding: u32) -> Worker {
    let mut engine = EngineOptions::default();
    // The engine's own thread lives by the real clock, and may be starved.
    (engine.timeout, engine.path) = (Some(Duration::from_secs(60)), Some(path));
    let mut options = WorkerOptions::default();
    // A worker that spins yields, and that is when the rest of the world moves.
    options.spin = Duration::MAX;
    (options.max_peers, options.max_outstanding) = (4, max_outstanding);
    Engine::with_devices(vec![nic.device.clone()], &engine).unwrap().worker_with(&options).unwrap()
}

/// A shallow connection, which soon gives up on a silent peer.
pub fn peer_options() -> PeerOptions {
    let mut options = PeerOptions::default();
    options.depth = 4;
    options.path_settings.ack_timeout = Some(Duration::from_millis(8));
    options
}
