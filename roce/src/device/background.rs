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
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SigSet, SigmaskHow};

use super::{Nic, Shared};
use crate::Host;
use crate::link::Socket;

const NAP: Duration = Duration::from_micros(500);
/// The most sockets that a sleeper watches. With more, it naps instead.
const MAX_WATCHED: usize = 15;
/// It keeps any timeout within what a `timespec` holds.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// How other threads reach this one.
///
/// A kicker sets `kicked` and then reads `asleep`; the thread sets `asleep` and then reads
/// `kicked`. All four are sequentially consistent, so at least one sees the other.
#[derive(Debug)]
pub struct Bell {
    kicked: AtomicBool,
    asleep: AtomicBool,
    napping: AtomicBool,
    stopped: AtomicBool,
    event: EventFd,
}

impl Bell {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            kicked: AtomicBool::new(false),
            asleep: AtomicBool::new(false),
            napping: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            event: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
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
            self.ring();
        }
    }

    /// Cuts a nap short. One that is only just beginning runs its course.
    pub fn end_nap(&self) {
        if self.napping.swap(false, SeqCst) {
            self.ring();
        }
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.ring();
    }

    #[cold]
    fn ring(&self) {
        // It fails only if the counter is full, and then it is ringing already.
        let _ = self.event.write(1);
    }

    /// Waits until the bell rings, or something happens that `watch` looks for.
    fn wait(&self, watch: Watch) {
        if watch.wait(self.event.as_fd()) {
            let _ = self.event.read();
        }
    }
}

/// What a sleeper waits for. It keeps its sockets open, as it holds no lock.
pub struct Watch {
    sockets: [Option<Arc<Socket>>; MAX_WATCHED],
    timeout: Option<Duration>,
}

impl Watch {
    pub fn new(timeout: Option<Duration>) -> Self {
        Self { sockets: Default::default(), timeout }
    }

    /// Adds a packet for `nic`, and the time of its `next` step.
    pub fn include<H: Host>(&mut self, nic: &Nic<H>, next: Option<Instant>) {
        let mut listeners = nic.link.inner().listeners();
        self.sockets.fill_with(|| listeners.next().cloned());
        let due = next.map(|next| next.saturating_duration_since(Instant::now()));
        let nap = listeners.next().map(|_| NAP);
        self.timeout = [self.timeout, due, nap].into_iter().flatten().min();
    }

    /// Sleeps, at most until `fd` is readable. Returns whether it is.
    pub fn wait(self, fd: BorrowedFd<'_>) -> bool {
        let mut sockets = self.sockets.iter().flatten().map(AsFd::as_fd);
        let count = sockets.clone().count();
        let mut fds: [_; MAX_WATCHED + 1] =
            std::array::from_fn(|_| PollFd::new(sockets.next().unwrap_or(fd), PollFlags::POLLIN));
        let timeout = self.timeout.map(|timeout| timeout.min(LONGEST_SLEEP).into());
        // After a signal, as after any other reason to wake, the caller looks at everything.
        let _ = ppoll(&mut fds[..=count], timeout, None);
        fds[count].any() == Some(true)
    }
}

impl<H: Host<Qp: Send> + Send + 'static> Shared<H> {
    /// Starts the thread, deaf to the signals that are meant for the application.
    pub(super) fn spawn(self: Arc<Self>) -> io::Result<JoinHandle<()>> {
        let mut blocked = SigSet::all();
        [SIGSEGV, SIGBUS, SIGILL, SIGFPE].into_iter().for_each(|fault| blocked.remove(fault));
        let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let thread =
            thread::Builder::new().name("bellpull-roce".into()).spawn(move || self.serve());
        // Restoring a mask that the kernel gave us cannot fail.
        let _ = before.thread_set_mask();
        thread
    }

    fn serve(&self) {
        let bell = &self.bell;
        let mut last_moved = Instant::now();
        while !bell.stopped.load(SeqCst) {
            if self.polled.swap(false, Relaxed) {
                bell.napping.store(true, SeqCst);
                bell.wait(Watch::new(Some(NAP)));
                bell.napping.store(false, SeqCst);
                // A kick may be the last thing that a poller did.
                if bell.kicked.load(SeqCst)
                    && let Some(mut nic) = self.try_drive()
                {
                    bell.clear();
                    nic.step();
                }
                continue;
            }

            while self.waiting.load(Relaxed) > 0 {
                thread::yield_now();
            }
            let mut nic = self.nic.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            bell.clear();
            let step = nic.step();
            let now = Instant::now();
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
            // Said under the lock, so that whoever steps next knows to wake us.
            bell.asleep.store(true, SeqCst);
            drop(nic);
            if !bell.kicked.load(SeqCst) {
                bell.wait(watch);
            }
            bell.asleep.store(false, SeqCst);
        }
    }
}
