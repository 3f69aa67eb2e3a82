//! The engine's thread: a loop over descriptors and timers.
//!
//! The reactor knows nothing of the engine. Each source and each timer holds what it needs.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use bellpull_base::ErrorExt;
use bellpull_base::clock::Stopwatch;
use bellpull_base::os::{self, Notifier, Process};
use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};

use crate::{Error, Result, lock};

/// A descriptor that the engine's thread serves.
pub(crate) trait Watched: AsFd + Send + Sync {
    /// Does a bounded amount of work without blocking. Returns whether to go on watching.
    fn ready(self: Arc<Self>, reactor: &Reactor) -> bool;

    /// Called at each [tick](Reactor::keep_ticking). Returns whether it needs more of them.
    fn tick(&self) -> bool {
        false
    }

    /// Called if the thread stops while this source is still watched.
    fn abandon(self: Arc<Self>) {}
}

type Timer = Box<dyn FnOnce(&Reactor) + Send>;

/// What the thread waits for. Any thread may add to it.
pub(crate) struct Reactor {
    epoll: Epoll,
    notifier: Notifier,
    /// By descriptor, which each entry keeps open.
    watched: Mutex<HashMap<u64, Arc<dyn Watched>>>,
    /// Real time, since no simulation includes the reactor's thread.
    uptime: Stopwatch,
    /// By the uptime at which each is due, and then by the order in which they were set.
    timers: Mutex<BTreeMap<(Duration, u64), Timer>>,
    timers_set: AtomicU64,
    ticking: AtomicBool,
    closing: AtomicBool,
}

impl Reactor {
    pub fn new() -> Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)
            .map_err(|cause| Error::os("create an epoll instance", cause))?;
        let notifier = Notifier::new()?;
        epoll
            .add(&notifier, interest(notifier.as_fd(), EpollFlags::EPOLLIN))
            .map_err(|cause| Error::os("watch an eventfd", cause))?;
        Ok(Self {
            epoll,
            notifier,
            watched: Mutex::default(),
            uptime: Stopwatch::start(),
            timers: Mutex::default(),
            timers_set: AtomicU64::new(0),
            ticking: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        })
    }

    /// Serves `source` whenever its descriptor is readable, and keeps it alive meanwhile.
    pub fn watch(&self, source: Arc<dyn Watched>) -> Result<()> {
        let mut watched = lock(&self.watched);
        let event = interest(source.as_fd(), EpollFlags::EPOLLIN);
        self.epoll
            .add(source.as_fd(), event)
            .map_err(|cause| Error::os("watch a socket", cause))?;
        watched.insert(event.data(), source);
        Ok(())
    }

    /// Sets whether a watched descriptor is also served when it can be written.
    pub fn watch_writes(&self, fd: BorrowedFd<'_>, wanted: bool) {
        let writes = if wanted { EpollFlags::EPOLLOUT } else { EpollFlags::empty() };
        // This fails only for a descriptor that is no longer watched.
        self.epoll.modify(fd, &mut interest(fd, EpollFlags::EPOLLIN | writes)).ok();
    }

    /// Stops watching a descriptor, and drops its source.
    pub fn forget(&self, fd: BorrowedFd<'_>) {
        self.epoll.delete(fd).ok();
        let source = lock(&self.watched).remove(&(fd.as_raw_fd() as u64));
        // Dropping the source may call the reactor again, so the lock is released first.
        drop(source);
    }

    /// Runs `action` on the thread, once `delay` has passed.
    pub fn after(&self, delay: Duration, action: impl FnOnce(&Reactor) + Send + 'static) {
        let key = (self.uptime.elapsed() + delay, self.timers_set.fetch_add(1, Ordering::Relaxed));
        let mut timers = lock(&self.timers);
        timers.insert(key, Box::new(action));
        if timers.keys().next() == Some(&key) {
            self.notifier.notify();
        }
    }

    /// Gives every watched source a tick in each `period`, until none of them needs one. One timer
    /// serves any number of connections, however fast they come and go.
    pub fn keep_ticking(&self, period: Duration) {
        if self.ticking.swap(true, Ordering::SeqCst) {
            return;
        }
        self.after(period, move |reactor| {
            reactor.ticking.store(false, Ordering::SeqCst);
            let sources: Vec<_> = lock(&reactor.watched).values().cloned().collect();
            if sources.iter().filter(|source| source.tick()).count() > 0 {
                reactor.keep_ticking(period);
            }
        });
    }

    /// Watches a listening socket again after a pause. While the process has no descriptor with
    /// which to accept, the socket stays readable, and watching it would spin.
    pub fn pause(&self, source: Arc<dyn Watched>) {
        self.after(Duration::from_millis(100), move |reactor| {
            if let Err(error) = reactor.watch(source) {
                crate::log!(ERROR, %error, "no longer accepting connections");
            }
        });
    }

    fn run(&self) {
        let mut events = [EpollEvent::empty(); 64];
        while !self.closing.load(Ordering::Acquire) {
            let count = match self.epoll.wait(&mut events, self.run_timers()) {
                Ok(count) => count,
                Err(Errno::EINTR) => 0,
                Err(cause) => {
                    crate::log!(ERROR, %cause, "the control thread cannot wait, and has stopped");
                    break;
                }
            };
            for event in &events[..count] {
                let source = lock(&self.watched).get(&event.data()).cloned();
                match source {
                    Some(source) if !source.clone().ready(self) => self.forget(source.as_fd()),
                    Some(_) => {}
                    None => _ = self.notifier.clear(),
                }
            }
        }
        let watched = std::mem::take(&mut *lock(&self.watched));
        watched.into_values().for_each(Watched::abandon);
        let timers = std::mem::take(&mut *lock(&self.timers));
        drop(timers);
    }

    /// Runs the timers that are due, and returns the time to the next.
    fn run_timers(&self) -> EpollTimeout {
        // The time is read once, or a timer that sets itself again could keep the descriptors
        // waiting for ever.
        let now = self.uptime.elapsed();
        loop {
            let mut timers = lock(&self.timers);
            let Some(first) = timers.first_entry() else { return EpollTimeout::NONE };
            if let Some(left) = first.key().0.checked_sub(now) {
                return (left + Duration::from_millis(1)).try_into().unwrap_or(EpollTimeout::MAX);
            }
            let action = first.remove();
            drop(timers);
            action(self);
        }
    }
}

fn interest(fd: BorrowedFd<'_>, flags: EpollFlags) -> EpollEvent {
    EpollEvent::new(flags, fd.as_raw_fd() as u64)
}

/// Runs the reactor of a context `C` on a thread, and stops the thread when it is dropped. Nothing
/// that the thread holds may hold this.
///
/// The context outlives the thread. A forked child never drops it, since another thread may have
/// been changing it at the fork.
pub(crate) struct ControlThread<C: AsRef<Reactor>> {
    context: Arc<C>,
    process: Process,
    thread: Option<JoinHandle<()>>,
}

impl<C: AsRef<Reactor> + Send + Sync + 'static> ControlThread<C> {
    pub fn spawn(context: Arc<C>) -> Result<Self> {
        let served = context.clone();
        let thread = os::spawn("bellpull-control", move || C::as_ref(&served).run())
            .map_err(|cause| Error::os("start the control thread", cause))?;
        Ok(Self { context, process: Process::current(), thread: Some(thread) })
    }
}

impl<C: AsRef<Reactor>> Drop for ControlThread<C> {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.process.is_current() {
            return std::mem::forget(thread);
        }
        let reactor = C::as_ref(&self.context);
        reactor.closing.store(true, Ordering::Release);
        reactor.notifier.notify();
        if thread.is_some_and(|thread| thread.join().is_err()) {
            crate::log!(ERROR, "the control thread had panicked");
        }
    }
}
