//! The process whose memory the origin operates on.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use bellpull::{Access, Engine, EngineOptions};

use crate::{KEY_SIZES, TARGETS, pattern};

/// Writes each engine's address to a file, and serves until the process is ended.
pub fn serve(mut options: EngineOptions, directory: &Path) -> Result<()> {
    // The origin's clock stands still, so it sends no heartbeats.
    options.timeout = Some(Duration::from_secs(3600));
    let (mut servers, mut grants, mut addresses) = (Vec::new(), Vec::new(), String::new());
    for _ in 0..TARGETS {
        let engine = Engine::open(&options)?;
        for (name, size) in KEY_SIZES.into_iter().enumerate() {
            let memory = engine.allocate(size)?;
            memory.write(0, &pattern(size / 8))?;
            let grant = memory.grant(.., Access::READ | Access::WRITE | Access::ATOMIC)?;
            grant.publish(&name.to_string())?;
            grants.push(grant);
        }
        let server = engine.listen("127.0.0.1:0")?.serve()?;
        addresses += &format!("{}\n", server.local_addr());
        servers.push(server);
    }
    std::fs::write(directory.join("targets"), addresses)?;
    println!("ready");
    loop {
        std::thread::park();
    }
}
