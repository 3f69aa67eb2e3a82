//! A worker that many tasks use at once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::driver::{Shared, State, any};
use crate::{
    Event, Incoming, Message, Outcome, PeerId, PeerOptions, RemoteKey, Request, Result, Worker,
};

/// A handle to a [`Worker`], for any number of tasks on any threads.
///
/// Each task starts its own operations, and is woken when its own wait is over. A task that is
/// spawned with the handle drives the worker: it polls for [a moment](crate::WorkerOptions::spin)
/// between the runtime's other tasks, and then sleeps. Dropping the last clone drops the worker.
///
/// ```
/// # use bellpull::{Access, Engine, EngineOptions, PeerOptions, tokio::SharedWorker};
/// # tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap().block_on(async {
/// # let engine = Engine::open(&EngineOptions::default())?;
/// # let grant = engine.allocate(8)?.grant(.., Access::ATOMIC)?;
/// # grant.publish("tickets")?;
/// # let server = engine.listen("127.0.0.1:0")?.serve()?;
/// let worker = SharedWorker::new(engine.worker()?)?;
/// let id = worker.connect(server.local_addr(), &PeerOptions::default()).await?;
/// let key = worker.look_up(id, "tickets").await?;
/// let mut tasks = tokio::task::JoinSet::new();
/// for _ in 0..10 {
///     let (worker, key) = (worker.clone(), key.clone());
///     tasks.spawn(async move {
///         let ticket = worker.with(|it| it.peer(id)?.fetch_add(&key, 0, 1).queue())?;
///         worker.wait(ticket).await
///     });
/// }
/// assert_eq!(tasks.join_all().await.into_iter().sum::<Result<u64, _>>()?, 45);
/// # Ok::<(), bellpull::Error>(()) }).unwrap();
/// ```
#[derive(Clone)]
pub struct SharedWorker(Arc<Shared>);

impl SharedWorker {
    /// Has the present runtime drive a worker. Once that runtime has shut down, every wait that is not
    /// over fails as [`Closed`](crate::ErrorKind::Closed).
    pub fn new(worker: Worker) -> Result<Self> {
        Shared::spawn(worker).map(Self)
    }

    /// Runs `calls` on the worker, [`within`](Worker::within) a time of 0, so that what would wait
    /// fails. Start operations with [`queue`](crate::Op::queue), and await their requests. One that
    /// `queue` refuses, such as one that takes a lock, may wait for its peer however it is run.
    ///
    /// The other tasks are locked out meanwhile, so be brief, and do not use the handle inside. Leave
    /// [events](Self::next_event) to the handle, which keeps the ids from 2⁶³ on for itself, and
    /// do not [`announce`](Worker::announce) a request that a task awaits.
    pub fn with<T>(&self, calls: impl FnOnce(&mut Worker) -> T) -> T {
        self.0.visit().worker.within(Duration::ZERO, calls)
    }

    /// As [`Worker::wait`]. Cancelling it drops the request. To keep that, await
    /// [`ended`](Self::ended) first.
    pub async fn wait<T: Outcome>(&self, request: Request<T>) -> Result<T, T::Error> {
        let mut request = Some(request);
        let look = |state: &mut State| {
            if let Some(ended) = request.take_if(|it| state.worker.poll_request(it).is_some()) {
                return Ok(Ok(state.worker.wait(ended)));
            }
            state.on_end(request.as_ref().expect("it is taken by the last look")).map(Err)
        };
        self.0.until(look).await.unwrap_or_else(|error| Err(T::refusal(error, None)))
    }

    /// Waits until a request has ended, well or not. Its end is then no [event](Event::Ended).
    pub async fn ended<T: Outcome>(&self, request: &Request<T>) -> Result<()> {
        let look = |state: &mut State| match state.worker.poll_request(request) {
            Some(ended) => ended.map(Ok),
            None => state.on_end(request).map(Err),
        };
        self.0.until(look).await
    }

    /// As [`Worker::wait_for_quorum`]. Cancelling it leaves every request as it is, except that their
    /// ends are then no [events](Event::Ended).
    pub async fn wait_for_quorum<T: Outcome>(
        &self,
        requests: &[Request<T>],
        needed: usize,
    ) -> Result<()> {
        let look = |state: &mut State| {
            if let Some(verdict) = state.worker.poll_quorum(requests, needed) {
                return verdict.map(Ok);
            }
            let mut wakes = Vec::new();
            for request in requests {
                if state.worker.poll_request(request).is_none() {
                    wakes.push(Box::pin(state.on_end(request)?));
                }
            }
            Ok(Err(any(wakes)))
        };
        self.0.until(look).await
    }

    /// As [`Worker::next_event`]. Each event goes to one of the tasks that wait here. There is no
    /// [`Event::Received`]: await [`receive`](Self::receive) beside this.
    pub async fn next_event(&self) -> Result<Event> {
        self.0.until(|state| Ok(state.take_event())).await
    }

    /// As [`Worker::start_connect`] and a wait. Cancelling it frees the peer.
    pub async fn connect(&self, address: impl ToString, options: &PeerOptions) -> Result<PeerId> {
        self.wait(self.with(move |worker| worker.start_connect(address, options))?).await
    }

    /// As [`Worker::accept_with`], which waits for nothing from the client.
    pub fn accept(&self, incoming: Incoming, options: &PeerOptions) -> Result<PeerId> {
        self.with(|worker| worker.accept_with(incoming, options))
    }

    /// As [`Peer::look_up`](crate::Peer::look_up).
    pub async fn look_up(&self, peer: PeerId, name: &str) -> Result<RemoteKey> {
        self.wait(self.with(|worker| worker.peer(peer)?.start_look_up(name))?).await
    }

    /// As [`Peer::unpack`](crate::Peer::unpack).
    pub async fn unpack(&self, peer: PeerId, packed: &[u8]) -> Result<RemoteKey> {
        self.wait(self.with(|worker| worker.peer(peer)?.start_unpack(packed))?).await
    }

    /// As [`AsyncWorker::send`](super::AsyncWorker::send).
    pub async fn send(&self, peer: PeerId, message: &[u8]) -> Result<()> {
        let look = |state: &mut State| match state.worker.peer(peer)?.begin_send(message) {
            Some(begun) => begun.map(Ok),
            None => Ok(Err(state.once(move |it| !it.peer(peer).is_ok_and(|it| it.is_backed_up())))),
        };
        match self.0.until(look).await? {
            Some(request) => self.wait(request).await,
            None => Ok(()),
        }
    }

    /// Waits for a message, as [`Worker::receive`] does, and has `read` read it where it lies. Each
    /// message goes to one of the tasks that wait here.
    ///
    /// The rules of [`with`](Self::with) hold for `read`.
    pub async fn receive<T>(&self, read: impl FnOnce(Message<'_>) -> T) -> Result<T> {
        let mut read = Some(read);
        let look = |state: &mut State| {
            state.worker.require_messages()?;
            loop {
                if let Err(wake) = state.expect_message() {
                    return Ok(Err(wake));
                }
                let take = |worker: &mut Worker| -> Result<_> {
                    let message = worker.receive(Duration::ZERO)?;
                    Ok(message.and_then(|message| Some(read.take()?(message))))
                };
                if let Some(result) = state.worker.within(Duration::ZERO, take)? {
                    return Ok(Ok(result));
                }
            }
        };
        self.0.until(look).await
    }

    /// As [`Worker::close`]. If it is cancelled, the peer has yet to be freed.
    pub async fn close(&self, peer: PeerId) -> Result<()> {
        let flush = self.with(|worker| worker.peer(peer).map(|mut peer| peer.start_flush()))?;
        let flushed = self.wait(flush).await;
        if flushed.is_ok()
            && let Some(has_parted) = self.with(|worker| worker.say_goodbye(peer)).map(Arc::new)
        {
            let look = |state: &mut State| {
                let has_parted = has_parted.clone();
                Ok(if has_parted() { Ok(()) } else { Err(state.once(move |_| has_parted())) })
            };
            self.0.until(look).await?;
        }
        self.with(|worker| worker.abort(peer)).and(flushed)
    }
}

impl fmt::Debug for SharedWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedWorker").finish_non_exhaustive()
    }
}
