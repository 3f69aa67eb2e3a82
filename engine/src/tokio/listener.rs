//! Waiting for clients.

use std::time::Duration;

use super::readiness::Readiness;
use crate::{Incoming, Listener, Result};

/// A [`Listener`] whose wait is a future.
#[derive(Debug)]
pub struct AsyncListener {
    readiness: Readiness,
    listener: Listener,
}

impl AsyncListener {
    /// Registers a listener with the present runtime.
    pub fn new(listener: Listener) -> Result<Self> {
        Ok(Self { readiness: Readiness::new(&listener)?, listener })
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> std::net::SocketAddr {
        self.listener.local_addr()
    }

    /// Gives the listener back.
    pub fn into_inner(self) -> Listener {
        self.listener
    }

    /// As [`Listener::next`].
    pub async fn next(&mut self) -> Result<Incoming> {
        loop {
            if let Some(incoming) = self.listener.next(Duration::ZERO)? {
                return Ok(incoming);
            }
            self.readiness.changed().await?;
        }
    }
}
