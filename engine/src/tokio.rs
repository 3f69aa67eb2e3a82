//! Waiting in a [Tokio](https://tokio.rs) task. It needs the `tokio` feature, and a runtime with
//! I/O enabled.
//!
//! Start operations as usual, and await their ends. Every future here is safe to cancel: memory
//! that the device may touch belongs to the worker, and no message or event is taken until it is
//! returned. So `tokio::time::timeout` gives any of them a deadline.
//!
//! Starting an operation blocks the thread when its queue is full, or when it takes several round
//! trips (see [`Op`](crate::Op)). To rule out the first, start it `within` a time of 0, and await
//! a [flush](AsyncWorker::flush) if it is refused.
//!
//! ```
//! # use bellpull::{Access, Engine, EngineOptions};
//! use bellpull::tokio::AsyncWorker;
//!
//! # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
//! # let engine = Engine::open(&EngineOptions::default())?;
//! # let grant = engine.allocate(8)?.grant(.., Access::ATOMIC)?;
//! # let mut worker = engine.worker()?;
//! # let id = worker.loopback()?;
//! # let key = worker.peer(id)?.unpack(&grant.pack())?;
//! let mut worker = AsyncWorker::new(worker)?;
//! let request = worker.peer(id)?.fetch_add(&key, 0, 1).start()?;
//! assert_eq!(worker.wait(request).await?, 0);
//! # Ok::<(), bellpull::Error>(()) }).unwrap();
//! ```

use std::mem::ManuallyDrop;
use std::net::ToSocketAddrs;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error};

use ::tokio::io::Interest;
use ::tokio::io::unix::AsyncFd;

use crate::{
    Counter, Engine, Error, Event, Incoming, Listener, Memory, Outcome, Peer, PeerId, PeerOptions,
    RemoteKey, Request, Result, Worker,
};

/// A [`Worker`] whose waits are futures.
///
/// A task that awaits one of these uses no CPU until there is something to do.
#[derive(Debug)]
pub struct AsyncWorker {
    readiness: Readiness,
    worker: Worker,
}

/// A [`Listener`] whose wait is a future.
#[derive(Debug)]
pub struct AsyncListener {
    readiness: Readiness,
    listener: Listener,
}

#[derive(Debug)]
struct Readiness {
    fd: ManuallyDrop<AsyncFd<OwnedFd>>,
    process: Process,
}

impl Drop for Readiness {
    fn drop(&mut self) {
        // A forked child shares the runtime's epoll instance, and would deregister for its parent.
        if self.process.is_current() {
            // SAFETY: the field is not used again.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

impl Readiness {
    fn new(source: &impl AsFd) -> Result<Self> {
        if ::tokio::runtime::Handle::try_current().is_err() {
            return Err(error!(InvalidInput, "this must be called within a Tokio runtime"));
        }
        let register = || {
            let fd = source.as_fd().try_clone_to_owned()?;
            // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
            std::io::Result::Ok(unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) }?)
        };
        let fd = register().map_err(|cause| Error::os("register with the runtime", cause))?;
        Ok(Self { fd: ManuallyDrop::new(fd), process: Process::current() })
    }

    async fn changed(&self) -> Result<()> {
        let ready = self.fd.readable().await;
        ready
            .map(|mut ready| ready.clear_ready())
            .map_err(|cause| Error::os("wait in the runtime", cause))
    }
}

impl AsyncWorker {
    /// Registers a worker with the present runtime.
    pub fn new(worker: Worker) -> Result<Self> {
        Ok(Self { readiness: Readiness::new(&worker)?, worker })
    }

    /// Makes a worker, and connects it to `address` on the runtime's blocking pool.
    pub async fn connect(
        engine: &Engine,
        address: impl ToSocketAddrs + Send + 'static,
        options: &PeerOptions,
    ) -> Result<(Self, PeerId)> {
        let (mut worker, options) = (engine.worker()?, options.clone());
        let connecting = move || worker.connect_with(address, &options).map(|peer| (worker, peer));
        let connected = ::tokio::task::spawn_blocking(connecting).await;
        let (worker, peer) = connected.map_err(|cause| error!(Io, "cannot connect: {cause}"))??;
        Ok((Self::new(worker)?, peer))
    }

    /// As [`Worker::peer`]. Start operations on it, and await their ends here.
    #[inline]
    pub fn peer(&mut self, id: PeerId) -> Result<Peer<'_>> {
        self.worker.peer(id)
    }

    /// The worker.
    pub fn get_ref(&self) -> &Worker {
        &self.worker
    }

    /// The worker, for calls that do not wait, such as [`accept`](Worker::accept) and
    /// [`counter`](Worker::counter). Its own waits block the thread. If it is replaced, the
    /// futures here are never woken.
    pub fn get_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }

    /// Gives the worker back.
    pub fn into_inner(self) -> Worker {
        self.worker
    }

    /// As [`Worker::wait`]. Cancelling it drops the request. To keep that, await
    /// [`ended`](Self::ended) first.
    pub async fn wait<T: Outcome>(&mut self, request: Request<T>) -> Result<T, T::Error> {
        match self.ended(&request).await {
            Ok(()) => self.worker.wait(request),
            Err(error) => Err(T::refusal(error, None)),
        }
    }

    /// Waits until a request has ended, well or not.
    pub async fn ended<T: Outcome>(&mut self, request: &Request<T>) -> Result<()> {
        self.until(Worker::prepare_to_sleep, |worker| worker.poll_request(request)).await
    }

    /// As [`Worker::wait_for_quorum`]. Cancelling it leaves every request as it is.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions, tokio::AsyncWorker};
    /// # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let grant = engine.allocate(16)?.grant(.., Access::READ)?;
    /// # let mut worker = engine.worker()?;
    /// # let id = worker.loopback()?;
    /// # let key = worker.peer(id)?.unpack(&grant.pack())?;
    /// # let mut worker = AsyncWorker::new(worker)?;
    /// let first = worker.peer(id)?.get_value::<u64>(&key, 0).start()?;
    /// let gets = [first, worker.peer(id)?.get_value(&key, 8).start()?];
    /// worker.wait_for_quorum(&gets, 1).await?;
    /// assert!(gets.iter().any(|get| matches!(worker.get_ref().status(get), Some(Ok(())))));
    /// # Ok::<(), bellpull::Error>(()) }).unwrap();
    /// ```
    pub async fn wait_for_quorum<T: Outcome>(
        &mut self,
        requests: &[Request<T>],
        needed: usize,
    ) -> Result<()> {
        self.until(Worker::prepare_to_sleep, |worker| worker.poll_quorum(requests, needed)).await
    }

    /// As [`Worker::flush`].
    pub async fn flush(&mut self) -> Result<()> {
        self.until(Worker::prepare_to_sleep, |worker| worker.poll_flush().map(|()| worker.flush()))
            .await
    }

    /// As [`Worker::wait_for_count`].
    pub async fn wait_for_count(&mut self, counter: &Counter, count: u64) -> Result<()> {
        self.until(Worker::prepare_to_sleep, |worker| worker.poll_count(counter, count)).await
    }

    /// As [`Worker::wait_until`]. If the signal is to come `from` one peer, the wait fails when
    /// that peer does.
    pub async fn wait_until(
        &mut self,
        from: Option<PeerId>,
        memory: &Memory,
        offset: usize,
        mut condition: impl FnMut(u64) -> bool,
    ) -> Result<u64> {
        let word = memory.region().word(offset)?;
        from.map(|peer| self.worker.peer(peer)).transpose()?;
        self.until(Worker::arm, |worker| worker.poll_word(word, from, &mut condition)).await
    }

    /// As [`Worker::next_event`]. Give it words, listeners and interrupters through
    /// [`get_mut`](Self::get_mut).
    pub async fn next_event(&mut self) -> Result<Event> {
        if self.worker.has_watches() {
            // A source that always has an event must not keep the thread from its other tasks.
            ::tokio::task::coop::consume_budget().await;
        }
        let arm = if self.worker.watches_words() { Worker::arm } else { Worker::prepare_to_sleep };
        self.until(arm, |worker| worker.poll_event().map(Ok)).await
    }

    /// As [`Peer::send_message`].
    pub async fn send_message(&mut self, peer: PeerId, message: &[u8]) -> Result<()> {
        self.until_peer(peer, |peer| peer.try_send(message)).await
    }

    /// As [`Peer::receive_message`].
    pub async fn receive_message(&mut self, peer: PeerId) -> Result<Vec<u8>> {
        self.until_peer(peer, |peer| peer.try_receive()).await
    }

    /// As [`Peer::unpack`].
    pub async fn unpack(&mut self, peer: PeerId, packed: &[u8]) -> Result<RemoteKey> {
        let request = self.worker.peer(peer)?.start_unpack(packed)?;
        self.wait(request).await
    }

    /// As [`Peer::look_up`].
    pub async fn look_up(&mut self, peer: PeerId, name: &str) -> Result<RemoteKey> {
        let request = self.worker.peer(peer)?.start_look_up(name)?;
        self.wait(request).await
    }

    /// As [`Worker::close`]. If it is cancelled, the peer has yet to be freed.
    pub async fn close(&mut self, peer: PeerId) -> Result<()> {
        let flushed = self.until_peer(peer, |peer| peer.poll_flush()).await;
        if let Some(parted) = flushed.is_ok().then(|| self.worker.say_goodbye(peer)).flatten() {
            self.until(Worker::prepare_to_sleep, |_| parted().then_some(Ok(()))).await?;
        }
        self.worker.abort(peer).and(flushed)
    }

    async fn until_peer<T>(
        &mut self,
        peer: PeerId,
        mut look: impl FnMut(&mut Peer<'_>) -> Option<Result<T>>,
    ) -> Result<T> {
        self.until(Worker::prepare_to_sleep, |worker| match worker.peer(peer) {
            Ok(mut peer) => look(&mut peer),
            Err(error) => Some(Err(error)),
        })
        .await
    }

    async fn until<T>(
        &mut self,
        arm: fn(&mut Worker),
        mut look: impl FnMut(&mut Worker) -> Option<Result<T>>,
    ) -> Result<T> {
        loop {
            if let Some(found) = look(&mut self.worker) {
                return found;
            }
            arm(&mut self.worker);
            if let Some(found) = look(&mut self.worker) {
                return found;
            }
            self.readiness.changed().await?;
            self.worker.progress();
        }
    }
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
