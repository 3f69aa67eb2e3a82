//! A worker that one task owns, and drives while it waits.

use std::net::ToSocketAddrs;

use bellpull_base::error;

use super::readiness::Readiness;
use crate::worker::{Limit, Link, Unpacking};
use crate::{
    Counter, Engine, Event, Memory, Message, Outcome, Peer, PeerId, PeerOptions, RemoteKey,
    Request, Result, Worker,
};

/// A [`Worker`] whose waits are futures.
///
/// A task that awaits one of these uses no CPU until there is something to do.
#[derive(Debug)]
pub struct AsyncWorker {
    readiness: Readiness,
    worker: Worker,
}

impl AsyncWorker {
    /// Registers a worker with the present runtime.
    pub fn new(worker: Worker) -> Result<Self> {
        Ok(Self { readiness: Readiness::new(&worker)?, worker })
    }

    /// Makes a worker, and connects it to `address` on the runtime's blocking pool. To give
    /// a worker more peers, [`wait`](Self::wait) for its [`start_connect`](Worker::start_connect).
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
        if self.worker.has_watches() || self.worker.takes_messages() {
            // A source that always has an event must not keep the thread from its other tasks.
            ::tokio::task::coop::consume_budget().await;
        }
        let arm = if self.worker.watches_words() { Worker::arm } else { Worker::prepare_to_sleep };
        self.until(arm, |worker| worker.poll_event().map(Ok)).await
    }

    /// As [`Peer::send`]. It ends at once if a short message can leave, as with
    /// [`post`](crate::Op::post), and otherwise when the message is complete. If it is cancelled, the
    /// message may still be sent.
    pub async fn send(&mut self, peer: PeerId, message: &[u8]) -> Result<()> {
        ::tokio::task::coop::consume_budget().await;
        match self.until_peer(peer, |peer| peer.begin_send(message)).await? {
            Some(request) => self.wait(request).await,
            None => Ok(()),
        }
    }

    /// As [`Worker::receive`].
    pub async fn receive(&mut self) -> Result<Message<'_>> {
        self.worker.require_messages()?;
        ::tokio::task::coop::consume_budget().await;
        let take = |worker: &mut Worker| loop {
            worker.peek_message()?;
            // A faulty peer can take back what it has put in its ring.
            if let Some(found) = worker.take_message() {
                return Some(Ok(found));
            }
        };
        let (sender, body) = self.until(Worker::prepare_to_sleep, take).await?;
        Ok(Message::new(&mut self.worker, sender, body))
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
        self.find_key(peer, |link, limit| Unpacking::from_bytes(link, packed, limit)).await
    }

    /// As [`Peer::look_up`].
    pub async fn look_up(&mut self, peer: PeerId, name: &str) -> Result<RemoteKey> {
        self.find_key(peer, |link, limit| Unpacking::by_name(link, name, limit)).await
    }

    /// As [`Worker::close`]. If it is cancelled, the peer has yet to be freed.
    pub async fn close(&mut self, peer: PeerId) -> Result<()> {
        let flushed = self.until_peer(peer, |peer| peer.poll_flush()).await;
        if let Some(parted) = flushed.is_ok().then(|| self.worker.say_goodbye(peer)).flatten() {
            self.until(Worker::prepare_to_sleep, |_| parted().then_some(Ok(()))).await?;
        }
        self.worker.abort(peer).and(flushed)
    }

    async fn find_key(
        &mut self,
        peer: PeerId,
        make: impl FnOnce(&Link, Limit) -> Result<Unpacking>,
    ) -> Result<RemoteKey> {
        let limit = Limit::Mapping(self.worker.engine().timeout());
        let request = self.worker.peer(peer)?.start_unpacking(|link| make(link, limit))?;
        self.wait(request).await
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
