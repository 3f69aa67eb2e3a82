//! The wait for events, and the calls that add words, listeners and other threads to it.

use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error};

use super::sources::Source;
use super::{Event, Worker};
use crate::control::Flag;
use crate::{Listener, Memory, Result};

/// Ends a worker's [`next_event`](Worker::next_event) from any thread. It comes from
/// [`Worker::interrupter`].
///
/// It keeps neither the worker nor its descriptors alive.
#[derive(Clone)]
#[doc(alias = "Waker")]
pub struct Interrupter {
    flag: Weak<Flag>,
    process: Process,
}

impl Interrupter {
    /// Gives the worker an [`Event::Interrupted`], now or when it next looks for events. Whoever
    /// takes that event sees all that this thread wrote before the call.
    ///
    /// Interrupts that come before the event is taken merge into it. The worker's other waits go on.
    /// It never blocks, and does nothing after [`Worker::unwatch`], once the worker has been
    /// dropped, or in a forked child.
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, Event};
    /// # use std::time::Duration;
    /// # let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
    /// let interrupter = worker.interrupter(7)?;
    /// interrupter.interrupt();
    /// interrupter.interrupt();
    /// assert_eq!(worker.next_event(Duration::ZERO), Some(Event::Interrupted(7)));
    /// assert_eq!(worker.next_event(Duration::ZERO), None);
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias("ucp_worker_signal", "wake"))]
    pub fn interrupt(&self) {
        // A forked child shares the descriptor, and would wake its parent.
        if self.process.is_current()
            && let Some(flag) = self.flag.upgrade()
        {
            flag.raise();
        }
    }
}

impl fmt::Debug for Interrupter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interrupter").finish_non_exhaustive()
    }
}

impl Worker {
    /// Takes the next event, driving the worker for up to `timeout` until there is one.
    ///
    /// It reports messages, disconnections and the ends of requests that have ids. It also reports
    /// the [words](Self::watch_word), [listeners](Self::watch_listener) and
    /// [interrupters](Self::interrupter) that it has been given. These take turns, so a busy one
    /// starves no other.
    #[doc(alias = "ucp_worker_wait")]
    pub fn next_event(&mut self, timeout: Duration) -> Option<Event> {
        match self.watches_words() {
            true => self.drive_for_words(timeout, Self::poll_event),
            false => self.drive_for(timeout, Self::poll_event),
        }
    }

    /// Makes each change of the aligned 64-bit word at `offset` an [`Event::WordChanged`] with `id`,
    /// until [`unwatch`](Self::unwatch). It gives the word's present value, from which changes count.
    ///
    /// Changes that come before the event is taken merge into it, and one that is undone by then is
    /// not seen. As with [`wait_until`](Self::wait_until), only a [`Signal`](crate::Signal) ends a
    /// sleep, and if that comes through another of the engine's workers, some thread must be
    /// driving that one.
    ///
    /// Each look for an event loads every watched word at most once. The memory stays allocated
    /// while it is watched.
    ///
    /// ```
    /// # use bellpull::{Access, Engine, EngineOptions, Event, Signal};
    /// # use std::time::Duration;
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let memory = engine.allocate(4096)?;
    /// # let grant = memory.grant(.., Access::READ | Access::WRITE)?;
    /// # let (mut worker, mut origin) = (engine.worker()?, engine.worker()?);
    /// # let id = origin.loopback()?;
    /// # let mut peer = origin.peer(id)?;
    /// # let key = peer.unpack(&grant.pack())?;
    /// // A word for each client tells who has signalled.
    /// for client in 0..4 {
    ///     worker.watch_word(&memory, 8 * client, client as u64)?;
    /// }
    /// peer.signal(Signal::set(&key, 16, 1)).post()?; // at client 2
    /// assert_eq!(worker.next_event(Duration::from_secs(5)), Some(Event::WordChanged(2)));
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias = "shmem_wait_until_any")]
    pub fn watch_word(&mut self, memory: &Memory, offset: usize, id: u64) -> Result<u64> {
        // A forked child does not have the memory.
        self.engine.shared.require_own()?;
        // A signal wakes only the workers of the engine that it comes through.
        if !Arc::ptr_eq(&memory.store.engine.shared, &self.engine.shared) {
            return Err(error!(InvalidInput, "the memory belongs to another engine"));
        }
        let seen = memory.load(offset)?;
        self.watch(id, Source::Word { region: memory.region().clone(), offset, seen })?;
        Ok(seen)
    }

    /// Makes the clients of one of the engine's listeners an [`Event::Incoming`] with `id`, until
    /// [`unwatch`](Self::unwatch). That includes those that wait already.
    ///
    /// Several workers may watch one listener. Each is told, and the first to ask gets the client.
    /// Watching does not keep the listener open.
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, Event};
    /// # use std::time::Duration;
    /// # let engine = Engine::open(&EngineOptions::default())?;
    /// # let (mut worker, mut client) = (engine.worker()?, engine.worker()?);
    /// let listener = engine.listen("127.0.0.1:0")?;
    /// worker.watch_listener(&listener, 0)?;
    /// # let address = listener.local_addr();
    /// # let client = std::thread::spawn(move || client.connect(address).map(|_| client));
    /// if let Some(Event::Incoming(0)) = worker.next_event(Duration::from_secs(5))
    ///     && let Some(incoming) = listener.next(Duration::ZERO)?
    /// {
    ///     worker.accept(incoming)?;
    /// }
    /// # assert_eq!(worker.peers().count(), 1);
    /// # client.join().unwrap()?;
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    #[doc(alias = "ucp_listener_conn_handler_t")]
    pub fn watch_listener(&mut self, listener: &Listener, id: u64) -> Result<()> {
        self.engine.shared.require_own()?;
        if !Arc::ptr_eq(&listener.engine.shared, &self.engine.shared) {
            return Err(error!(InvalidInput, "the listener belongs to another engine"));
        }
        let flag = Flag::new(&self.sleep.inbox);
        self.watch(id, Source::Listener(flag.clone()))?;
        listener.add_watcher(&flag);
        Ok(())
    }

    /// Makes a handle with which any thread can give this worker an [`Event::Interrupted`] with
    /// `id`, until [`unwatch`](Self::unwatch). Clone it for each thread that needs one.
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions, Event};
    /// # use std::time::Duration;
    /// # let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
    /// let (interrupter, (jobs, queue)) = (worker.interrupter(0)?, std::sync::mpsc::channel());
    /// std::thread::spawn(move || {
    ///     jobs.send("a job").unwrap();
    ///     interrupter.interrupt();
    /// });
    /// assert_eq!(worker.next_event(Duration::from_secs(5)), Some(Event::Interrupted(0)));
    /// assert_eq!(queue.try_recv(), Ok("a job"));
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    pub fn interrupter(&mut self, id: u64) -> Result<Interrupter> {
        self.engine.shared.require_own()?;
        let flag = Flag::new(&self.sleep.inbox);
        let interrupter = Interrupter { flag: Arc::downgrade(&flag), process: Process::current() };
        self.watch(id, Source::Interrupts(flag)).map(|()| interrupter)
    }

    /// Removes the word, listener or interrupter with this id, and any event that it had pending.
    ///
    /// The three share one set of ids, apart from those of requests. An id is in use until this
    /// call, even if its listener or interrupter has been dropped. Giving one that is in use to a new
    /// watch is [`InvalidInput`](crate::ErrorKind::InvalidInput), and removing one that is not is
    /// [`NotFound`](crate::ErrorKind::NotFound).
    ///
    /// ```
    /// # use bellpull::{Engine, EngineOptions};
    /// # let mut worker = Engine::open(&EngineOptions::default())?.worker()?;
    /// worker.interrupter(7)?.interrupt();
    /// worker.unwatch(7)?;
    /// assert_eq!(worker.next_event(std::time::Duration::ZERO), None);
    /// # Ok::<(), bellpull::Error>(())
    /// ```
    pub fn unwatch(&mut self, id: u64) -> Result<()> {
        if !self.sources.as_mut().is_some_and(|sources| sources.remove(id)) {
            return Err(error!(NotFound, "the worker watches nothing with id {id}"));
        }
        self.sources.take_if(|sources| sources.is_empty());
        Ok(())
    }

    fn watch(&mut self, id: u64, source: Source) -> Result<()> {
        if !self.sources.get_or_insert_default().add(id, source) {
            return Err(error!(InvalidInput, "the worker already watches something with id {id}")
                .remedy("choose another id, or unwatch that one first"));
        }
        Ok(())
    }

    /// Whether it has been given any word, listener or interrupter.
    #[cfg(feature = "tokio")]
    pub(crate) fn has_watches(&self) -> bool {
        self.sources.is_some()
    }

    /// Whether a signal may bring it an event.
    pub(crate) fn watches_words(&self) -> bool {
        self.sources.as_ref().is_some_and(|sources| sources.has_words())
    }
}
