//! The thread that drives a device when nobody else does.
//!
//! It is in one of three states:
//!
//! - **Napping** while others poll. It watches no socket, so a packet wakes nobody, and it looks
//!   up twice in a millisecond to see whether they have stopped.
//! - **Driving**, while packets move and for a moment after.
//! - **Asleep** until a packet, a timer or a kick. An idle device uses no CPU.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::Shared;
use crate::Host;

const NAP: Duration = Duration::from_micros(500);
/// How long to keep driving after a packet. The next often comes sooner than a sleeper can wake.
const LINGER: Duration = Duration::from_micros(50);
/// The most sockets that a sleeper watches. With more, it naps instead.
const MAX_WATCHED: usize = 15;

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

    /// Waits until the bell rings, one of `sockets` is readable or `timeout` has passed.
    fn wait(&self, sockets: &[Arc<impl AsFd>], timeout: Option<Duration>) {
        let fd = |index: usize| sockets.get(index).map_or(self.event.as_fd(), AsFd::as_fd);
        let mut fds: [_; MAX_WATCHED + 1] =
            std::array::from_fn(|index| PollFd::new(fd(index), PollFlags::POLLIN));
        // After a signal, as after any other reason to wake, the caller looks at everything.
        let _ = ppoll(&mut fds[..=sockets.len()], timeout.map(Into::into), None);
        if fds[sockets.len()].any() == Some(true) {
            let _ = self.event.read();
        }
    }
}

impl<H: Host> Shared<H> {
    pub(super) fn serve(&self) {
        let bell = &self.bell;
        let mut sockets = Vec::with_capacity(MAX_WATCHED + 1);
        let mut last_moved = Instant::now();
        while !bell.stopped.load(SeqCst) {
            if self.polled.swap(false, Relaxed) {
                bell.napping.store(true, SeqCst);
                bell.wait(&sockets, Some(NAP));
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
            let mut timeout = step.next.map(|next| next.saturating_duration_since(now));
            if now < last_moved + LINGER || timeout == Some(Duration::ZERO) {
                drop(nic);
                thread::yield_now();
                continue;
            }

            sockets.extend(nic.link.inner().listeners().take(MAX_WATCHED + 1).cloned());
            if sockets.len() > MAX_WATCHED {
                sockets.truncate(MAX_WATCHED);
                timeout = Some(timeout.map_or(NAP, |timeout| timeout.min(NAP)));
            }
            // Said under the lock, so that whoever steps next knows to wake us.
            bell.asleep.store(true, SeqCst);
            drop(nic);
            if !bell.kicked.load(SeqCst) {
                bell.wait(&sockets, timeout);
            }
            bell.asleep.store(false, SeqCst);
            sockets.clear();
        }
    }
}
