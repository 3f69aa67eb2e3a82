//! The server's process, and the socket over which the two ends trade their addresses.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixDatagram;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::clock;

/// How long either end waits for the other.
pub const PATIENCE: Duration = Duration::from_secs(20);

/// Dropping this ends the process.
pub struct Server(Child);

/// One end of that socket.
pub struct Line(UnixDatagram);

impl Server {
    /// Starts the mode `serve` with these arguments, and pins the caller to the other CPU.
    pub fn start(arguments: &[&str]) -> Result<(Self, Line)> {
        let (near, far) = UnixDatagram::pair()?;
        let mut command = Command::new(std::env::current_exe()?);
        let server = Self(command.arg("serve").args(arguments).stdin(OwnedFd::from(far)).spawn()?);
        clock::pin(0)?;
        Ok((server, Line(near)))
    }

    /// Calls `drive` until the server has ended, which it does well only if its own checks held.
    pub fn join(mut self, mut drive: impl FnMut()) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            if let Some(status) = self.0.try_wait()? {
                ensure!(status.success(), "the server has failed ({status})");
                return Ok(());
            }
            drive();
        }
        bail!("the server does not end")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

impl Line {
    /// The server's end. It pins the caller to the server's CPU.
    pub fn to_client() -> Result<Self> {
        clock::pin(1)?;
        Ok(Self(std::io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn tell(&self, bytes: &[u8]) -> Result<()> {
        Ok(self.0.send(bytes).map(drop)?)
    }

    pub fn hear(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; 1 << 16];
        self.0.set_read_timeout(Some(PATIENCE))?;
        let len = self.0.recv(&mut bytes).context("the other end says nothing")?;
        bytes.truncate(len);
        Ok(bytes)
    }
}
