//! A listener that accepts its clients by itself.

mod hooks;

use std::fmt;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use bellpull_base::os::Notifier;
use bellpull_base::{ErrorExt, error};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::control::Notice;
use crate::verbs::{Device, DeviceEvent, DeviceKind};
use crate::{
    Engine, Error, ErrorKind, Event, Incoming, Listener, PeerId, PeerOptions, Result, Worker,
    WorkerOptions,
};

/// A thread that accepts every client of a [`Listener`], and frees each when it has gone.
///
/// It is for a target that only publishes memory. It discards messages, and passes signals on to
/// the engine's other workers. Dropping it disconnects the clients. To vet and greet them, see
/// [`Listener::serve_with_hooks`].
///
/// Its descriptor becomes readable when it has a [`failure`](Self::failure), and stays so.
#[must_use = "dropping a server stops it"]
pub struct Server {
    address: SocketAddr,
    state: Arc<State>,
    thread: Option<JoinHandle<()>>,
    engine: Engine,
}

struct State {
    stopping: AtomicBool,
    stop_notifier: Notifier,
    clients: AtomicUsize,
    failure: OnceLock<Error>,
    /// Notified once there is a failure.
    alarm: Notifier,
}

/// What a server does with its clients.
pub(crate) trait Service: Send + 'static {
    /// What it keeps for a client.
    type Client;

    /// Admits a client, perhaps with a `greeting` of its own, or gives the reason to refuse it.
    fn vet(&mut self, incoming: &Incoming, greeting: &mut Vec<u8>) -> Result<Self::Client, String>;

    /// A client that it admitted has been accepted, or could not be after all.
    fn on_accepted(&mut self, _client: Self::Client, _accepted: &Result<PeerId>) {}

    fn handle(&mut self, worker: &mut Worker, event: Event) -> Result<()>;

    /// The server has stopped, and has cut off the clients that it still had.
    fn on_stopped(&mut self, _why: &Error) {}
}

/// A handler of events is a service that accepts every client.
impl<F: FnMut(&mut Worker, Event) -> Result<()> + Send + 'static> Service for F {
    type Client = ();

    fn vet(&mut self, _: &Incoming, _: &mut Vec<u8>) -> Result<(), String> {
        Ok(())
    }

    fn handle(&mut self, worker: &mut Worker, event: Event) -> Result<()> {
        self(worker, event)
    }
}

/// A client that never stops sending must not keep others from being accepted.
const EVENTS_PER_TURN: usize = 256;
/// How often an idle server looks for a removal that the kernel does not announce.
const REMOVAL_CHECK: Duration = Duration::from_secs(1);

impl Listener {
    /// Starts a [`Server`], for up to 4096 clients at once.
    pub fn serve(self) -> Result<Server> {
        let options =
            WorkerOptions { max_peers: 4096, max_outstanding: 1024, ..WorkerOptions::default() };
        self.serve_with(&options, &PeerOptions { depth: 8, ..PeerOptions::default() })
    }

    /// As [`serve`](Self::serve), with options for its worker and for each client.
    pub fn serve_with(self, worker: &WorkerOptions, peers: &PeerOptions) -> Result<Server> {
        self.serve_by(worker, peers, tidy)
    }

    /// As [`serve_with`](Self::serve_with), with what it does in the hands of `service`. No client is
    /// accepted while that runs.
    pub(crate) fn serve_by(
        self,
        worker: &WorkerOptions,
        peers: &PeerOptions,
        service: impl Service,
    ) -> Result<Server> {
        peers.check_greeting()?;
        peers.check_secret(self.secret())?;
        let (engine, address) = (self.engine.clone(), self.local_addr());
        let (worker, peers) = (engine.worker_with(worker)?, peers.clone());
        let state = Arc::new(State {
            stopping: false.into(),
            stop_notifier: Notifier::new()?,
            clients: 0.into(),
            failure: OnceLock::new(),
            alarm: Notifier::new()?,
        });
        let shared = state.clone();
        let serve = move || run(self, worker, &peers, &shared, service);
        let thread = bellpull_base::os::spawn("bellpull-server", serve)
            .map_err(|cause| Error::os("start the server's thread", cause))?;
        Ok(Server { address, state, thread: Some(thread), engine })
    }
}

impl Server {
    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// How many clients it has now.
    pub fn clients(&self) -> usize {
        self.state.clients.load(Ordering::Relaxed)
    }

    /// The error of the first of the engine's devices to fail or be removed. It takes a new engine
    /// to recover from that.
    ///
    /// Every client needs the engine's first device, so when that one fails, the server also
    /// disconnects them all and closes its port. With [failover](WorkerOptions::failover) it does so only
    /// when the last one fails.
    pub fn failure(&self) -> Option<Error> {
        self.state.failure.get().cloned()
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.state.alarm.as_fd()
    }
}

fn run(
    listener: Listener,
    mut worker: Worker,
    options: &PeerOptions,
    state: &State,
    mut service: impl Service,
) {
    let engine = listener.engine.clone();
    let in_kernel = |it: &Device| matches!(it.kind(), DeviceKind::Hardware | DeviceKind::Kernel);
    let longest_sleep = engine.devices().any(in_kernel).then_some(REMOVAL_CHECK.into());
    let (mut is_lost, has_failover) = (vec![false; engine.devices().len()], worker.has_failover());
    while !state.stopping.load(Ordering::Acquire) {
        if let Ok(Some(incoming)) = listener.next(Duration::ZERO) {
            let address = incoming.peer_addr();
            match admit(&mut service, &mut worker, incoming, options.clone()) {
                Ok(_) => crate::log!(INFO, %address, "client connected"),
                Err(error) => crate::log!(WARN, %error, "cannot accept a client"),
            }
        }
        worker.prepare_to_sleep();
        // The worker has just taken the wake-up that a device's event caused, so this comes next.
        let failure = find_failure(&engine, &mut is_lost);
        if failure.is_some() {
            // It tells the device's clients the cause, as it disconnects them.
            worker.prepare_to_sleep();
        }
        let mut events = 0;
        while events < EVENTS_PER_TURN
            && let Some(event) = worker.poll_event()
        {
            events += 1;
            let handled = service.handle(&mut worker, event);
            handled.inspect_err(|error| crate::log!(DEBUG, %error, "a client has gone")).ok();
        }
        state.clients.store(worker.peer_count(), Ordering::Relaxed);
        if let Some(failure) = failure {
            if is_lost[0] && !has_failover || !is_lost.contains(&false) {
                drop((listener, worker));
                service.on_stopped(&failure);
                return state.report(failure, "the server has stopped");
            }
            state.report(failure, "the server refuses clients that need this device");
        }
        // Taking a message may have polled the worker, which must then be armed again.
        if events > 0 {
            continue;
        }
        let fds = [listener.as_fd(), worker.as_fd(), state.stop_notifier.as_fd()];
        // Whatever ends the sleep, the loop looks again.
        ppoll(&mut fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)), longest_sleep, None).ok();
    }
    drop((listener, worker));
    service.on_stopped(&error!(Closed, "the server was dropped"));
}

fn admit(
    service: &mut impl Service,
    worker: &mut Worker,
    incoming: Incoming,
    mut options: PeerOptions,
) -> Result<PeerId> {
    match service.vet(&incoming, &mut options.greeting) {
        Ok(client) => {
            let accepted = worker.accept_with(incoming, &options);
            service.on_accepted(client, &accepted);
            accepted
        }
        Err(reason) => {
            let (address, text) = (incoming.peer_addr(), crate::escaped(&reason));
            incoming.refuse(reason);
            Err(error!(PermissionDenied, "{address} was refused: {text}"))
        }
    }
}

/// Marks the devices that have failed since the last call, and returns the error of the first.
fn find_failure(engine: &Engine, is_lost: &mut [bool]) -> Option<Error> {
    let mut first = None;
    for (index, device) in engine.devices().enumerate() {
        if !is_lost[index]
            && let Some(failure) = device.failure()
        {
            is_lost[index] = true;
            // The workers know already, unless the kernel sent no event.
            engine.shared.inboxes.tell_all(Notice::Device(index, DeviceEvent::DeviceFailed));
            first.get_or_insert(failure);
        }
    }
    first
}

impl State {
    fn report(&self, error: Error, consequence: &str) {
        crate::log!(ERROR, %error, "{consequence}");
        self.failure.get_or_init(|| error);
        self.alarm.notify();
    }
}

/// Frees the clients that have gone, and discards what the others send.
fn tidy(worker: &mut Worker, event: Event) -> Result<()> {
    match event {
        Event::Disconnected(peer) => dismiss(worker, peer),
        Event::Message(peer) => discard_messages(worker, peer),
        Event::Received(_) => worker.receive(Duration::ZERO).map(drop),
        _ => Ok(()),
    }
}

fn dismiss(worker: &mut Worker, peer: PeerId) -> Result<()> {
    if let Some(error) =
        worker.peer(peer)?.failure().filter(|error| error.kind() == ErrorKind::Closed)
    {
        crate::log!(INFO, "{error}");
    }
    worker.abort(peer)
}

fn discard_messages(worker: &mut Worker, peer: PeerId) -> Result<()> {
    let peer = worker.peer(peer)?;
    // A client that never stops sending must not keep the others waiting.
    (0..64).map_while(|_| peer.try_receive()).try_for_each(|message| message.map(drop))
}

impl Drop for Server {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.engine.shared.is_inherited() {
            return std::mem::forget(thread);
        }
        self.state.stopping.store(true, Ordering::Release);
        self.state.stop_notifier.notify();
        if thread.is_some_and(|thread| thread.join().is_err()) {
            crate::log!(ERROR, "the server's thread had panicked");
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({})", self.address)
    }
}
