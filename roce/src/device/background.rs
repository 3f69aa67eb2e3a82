//! The thread that drives a device when nobody else does.
//!
//! It is in one of three states:
//!
//! - **Napping** while others poll. It watches no socket, so a packet wakes nobody, and it looks
//!   up twice in a millisecond to see whether they have stopped.
//! - **Driving**, while packets move and for a moment after.
//! - **Asleep** until a packet, a timer or a kick. An idle device uses no CPU.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
#[cfg(not(all(test, loom)))]
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bellpull_base::os::Notifier;
use bellpull_base::{clock, os};
#[cfg(all(test, loom))]
use loom::sync::atomic::AtomicBool;
use nix::poll::{PollFd, PollFlags};

use super::{Nic, Shared};
use crate::Host;
use crate::link::{Socket, WatchSet};

const NAP: Duration = Duration::from_micros(500);
/// The most sockets that a sleeper watches. With more, it naps instead.
const MAX_WATCHED: usize = 15;

/// How other threads wake the device's thread.
///
/// A kicker sets `kicked` and then reads `asleep`; the thread sets `asleep` and then reads
/// `kicked`. All four are sequentially consistent, so at least one sees the other.
#[derive(Debug)]
pub struct Waker {
    kicked: AtomicBool,
    asleep: AtomicBool,
    napping: AtomicBool,
    stopped: AtomicBool,
    notifier: Notifier,
}

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            kicked: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            napping: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            notifier: Notifier::new()?,
        })
    }

    #[inline]
    pub fn kick(&self) {
        self.kicked.store(true, SeqCst);
        self.wake_if_asleep();
    }

    /// Forgets the kicks so far, before a step that will see what they announced.
    #[inline]
    pub fn clear(&self) {
        if self.kicked.load(Relaxed) {
            self.kicked.swap(false, SeqCst);
        }
    }

    #[inline]
    pub fn wake_if_asleep(&self) {
        if self.asleep.load(SeqCst) && self.asleep.swap(false, SeqCst) {
            self.notifier.notify();
        }
    }

    /// Cuts a nap short. One that is only just beginning runs its course.
    pub fn end_nap(&self) {
        if self.napping.swap(false, SeqCst) {
            self.notifier.notify();
        }
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.notifier.notify();
    }

    /// Releases the device's `lock`, and returns whether it is safe to [`wait`](Self::wait).
    fn fall_asleep<T>(&self, lock: T) -> bool {
        // Said under the lock, so that whoever steps next knows to wake us.
        self.asleep.store(true, SeqCst);
        drop(lock);
        !self.kicked.load(SeqCst)
    }

    /// Sleeps until another thread wakes this one, or something happens that `watch` looks for.
    fn wait(&self, watch: Watch) {
        if watch.wait(self.notifier.as_fd()) {
            self.notifier.clear();
        }
    }
}

/// What a sleeper waits for. It keeps its sockets open, as it holds no lock.
pub struct Watch {
    sockets: [Option<Arc<Socket>>; MAX_WATCHED],
    leased: Option<Arc<WatchSet>>,
    timeout: Option<Duration>,
}

impl Watch {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { sockets: Default::default(), leased: None, timeout }
    }

    /// Adds a packet for `nic`, and the time of its `next` step.
    pub fn include<H: Host>(&mut self, nic: &Nic<H>, next: Option<Instant>) {
        let mut listeners = nic.link.inner().listeners();
        self.sockets.fill_with(|| listeners.next().cloned());
        self.leased = nic.link.inner().leases.watch_set();
        let due = next.map(clock::until);
        let nap = listeners.next().map(|_| NAP);
        self.timeout = [self.timeout, due, nap].into_iter().flatten().min();
    }

    /// Sleeps, at most until `fd` is readable. Returns whether it is.
    pub fn wait(self, fd: BorrowedFd<'_>) -> bool {
        let sockets = self.sockets.iter().flatten().filter_map(|socket| socket.fd());
        let mut sockets = sockets.chain(self.leased.as_deref().map(AsFd::as_fd));
        let count = sockets.clone().count();
        let mut fds: [_; MAX_WATCHED + 2] =
            std::array::from_fn(|_| PollFd::new(sockets.next().unwrap_or(fd), PollFlags::POLLIN));
        // Whatever ends the sleep, even an error, the caller looks at everything again.
        clock::sleep_on(&mut fds[..=count], self.timeout).ok();
        fds[count].any() == Some(true)
    }
}

impl<H: Host<Qp: Send> + Send + 'static> Shared<H> {
    pub(super) fn spawn(self: Arc<Self>) -> io::Result<JoinHandle<()>> {
        os::spawn("bellpull-roce", move || self.serve())
    }

    fn serve(&self) {
        let waker = &self.waker;
        let mut last_moved = clock::now();
        while !waker.stopped.load(SeqCst) {
            if self.pollers.are_about() {
                waker.napping.store(true, SeqCst);
                waker.wait(Watch::new(Some(NAP)));
                waker.napping.store(false, SeqCst);
                // A kick may be the last thing that a poller did.
                if waker.kicked.load(SeqCst)
                    && let Some(mut nic) = self.try_drive()
                {
                    self.step(&mut nic);
                }
                continue;
            }

            while self.waiting.load(Relaxed) > 0 {
                thread::yield_now();
            }
            let mut nic = self.nic.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            let step = self.step(&mut nic);
            let now = clock::now();
            if step.moved {
                last_moved = now;
                continue;
            }
            if self.spin.pays(last_moved, now) || step.next.is_some_and(|next| next <= now) {
                drop(nic);
                self.spin.rest();
                continue;
            }

            let mut watch = Watch::new(None);
            watch.include(&nic, step.next);
            if waker.fall_asleep(nic) {
                waker.wait(watch);
            }
            waker.asleep.store(false, SeqCst);
        }
    }
}

/// The hand-over, in every order that the memory model allows.
#[cfg(all(test, loom))]
mod interleavings {
    use std::sync::atomic::Ordering::{Acquire, Release};

    use loom::sync::Mutex;
    use loom::thread;

    use super::*;

    #[derive(Default)]
    struct Nic {
        worked: bool,
        timer_set: bool,
    }

    struct Device {
        waker: Waker,
        nic: Mutex<Nic>,
        posted: AtomicBool,
    }

    impl Device {
        fn new() -> Arc<Self> {
            let waker = Waker::new().unwrap();
            // loom orders sequentially consistent loads only against such stores.
            waker.kicked.store(false, SeqCst);
            waker.asleep.store(false, SeqCst);
            Arc::new(Self { waker, nic: Mutex::default(), posted: false.into() })
        }

        fn step(&self, nic: &mut Nic) {
            self.waker.clear();
            nic.worked |= self.posted.load(Acquire);
        }

        fn post(&self) {
            self.posted.store(true, Release);
            self.waker.kick();
        }

        fn poll(&self) {
            if let Ok(mut nic) = self.nic.try_lock() {
                self.step(&mut nic);
                nic.timer_set = true;
                self.waker.wake_if_asleep();
            }
        }

        /// One round of the thread, beside `others`. It must not sleep on through what it missed.
        fn serve_beside(others: &'static [fn(&Self)]) {
            loom::model(move || {
                let device = Self::new();
                let spawn = |&other: &fn(&Self)| {
                    let device = device.clone();
                    thread::spawn(move || other(&device))
                };
                let others: Vec<_> = others.iter().map(spawn).collect();
                let mut nic = device.nic.lock().unwrap();
                device.step(&mut nic);
                let knew_of_timer = nic.timer_set;
                let sleeps = device.waker.fall_asleep(nic);
                others.into_iter().for_each(|other| other.join().unwrap());
                if sleeps && !device.waker.notifier.clear() {
                    let nic = device.nic.lock().unwrap();
                    assert_eq!(nic.worked, device.posted.load(Acquire), "a kick was lost");
                    assert_eq!(nic.timer_set, knew_of_timer, "a timer is unwatched");
                }
            });
        }
    }

    #[test]
    fn a_kick_is_never_slept_through() {
        Device::serve_beside(&[Device::post]);
    }

    #[test]
    fn a_poller_that_swallows_a_kick_does_its_work_and_hands_its_timers_over() {
        Device::serve_beside(&[Device::post, Device::poll]);
    }
}
