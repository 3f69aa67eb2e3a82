//! What both roles of a scene between two releases need. It may use only the API of the first release.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Only for a scene that hangs.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// The other role.
pub struct Partner(pub UnixStream);

impl Partner {
    pub fn on_standard_input() -> Outcome<Self> {
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn send(&mut self, message: &[u8]) -> Outcome {
        Ok(self.0.write_all(&[&message.len().to_le_bytes(), message].concat())?)
    }

    pub fn receive(&mut self) -> Outcome<Vec<u8>> {
        let mut len = [0; size_of::<usize>()];
        self.0.read_exact(&mut len)?;
        let mut message = vec![0; usize::from_le_bytes(len)];
        self.0.read_exact(&mut message)?;
        Ok(message)
    }

    /// Returns when both roles have come to the point with this name.
    pub fn meet(&mut self, point: &str) -> Outcome {
        self.send(point.as_bytes())?;
        assert_eq!(String::from_utf8(self.receive()?)?, point);
        Ok(())
    }
}
