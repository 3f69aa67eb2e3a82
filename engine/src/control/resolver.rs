//! Resolving host names on other threads, since `getaddrinfo` can only block.

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Instant;

use bellpull_base::{ErrorExt, clock, error, os};

use super::ReplyTo;
use crate::{Error, Result, lock};

/// The most names that one worker resolves at once. The others wait their turn.
const MAX_THREADS: usize = 8;

/// One worker's threads. Each ends when no name is left.
#[derive(Default)]
pub(crate) struct Resolver(Mutex<State>);

#[derive(Default)]
struct State {
    waiting: VecDeque<Job>,
    threads: usize,
}

struct Job {
    name: String,
    /// It is gone if nobody wants the addresses any more.
    resolution: Weak<Resolution>,
    reply_to: ReplyTo,
}

/// The addresses of a name, once they are known.
#[derive(Default)]
pub(crate) struct Resolution(OnceLock<Result<Vec<SocketAddr>>>);

impl Resolver {
    /// Starts to resolve `HOST:PORT`, and has `reply_to` woken at the end. A numeric address needs no
    /// thread.
    pub fn start(self: &Arc<Self>, name: String, reply_to: ReplyTo) -> Result<Arc<Resolution>> {
        if let Ok(address) = name.parse::<SocketAddr>() {
            return Ok(Resolution::now(address));
        }
        let mut state = lock(&self.0);
        if state.threads < MAX_THREADS {
            let resolver = self.clone();
            os::spawn("bellpull-names", move || resolver.run())
                .map_err(|cause| Error::os("start a thread to resolve a name", cause))?;
            state.threads += 1;
        }
        let resolution = Arc::default();
        state.waiting.retain(|job| job.resolution.strong_count() > 0);
        state.waiting.push_back(Job { name, resolution: Arc::downgrade(&resolution), reply_to });
        Ok(resolution)
    }

    fn run(&self) {
        while let Some(Job { name, resolution, reply_to }) = self.next_job() {
            if let Some(resolution) = resolution.upgrade() {
                resolution.0.get_or_init(|| resolve(name));
                reply_to.wake();
            }
        }
    }

    /// With none, the calling thread must end.
    fn next_job(&self) -> Option<Job> {
        let mut state = lock(&self.0);
        let job = state.waiting.pop_front();
        state.threads -= usize::from(job.is_none());
        job
    }
}

impl Resolution {
    /// Resolves `address` on the calling thread.
    pub fn now(address: impl ToSocketAddrs) -> Arc<Self> {
        Arc::new(Self(resolve(address).into()))
    }

    /// The addresses, or `None` while they may yet be found by `deadline`.
    pub(super) fn addresses(&self, deadline: Instant) -> Result<Option<&[SocketAddr]>> {
        match self.0.get() {
            Some(found) => found.as_deref().map(Some).map_err(Error::clone),
            None if clock::now() < deadline => Ok(None),
            None => Err(error!(TimedOut, "the host's name was not resolved in time")),
        }
    }
}

fn resolve(address: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    address.to_socket_addrs().map(Vec::from_iter).map_err(|cause| {
        error!(InvalidInput, "cannot resolve the address: {cause}").remedy("write it as HOST:PORT")
    })
}
