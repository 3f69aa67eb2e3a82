//! A running device: who drives it, and how the others get a word in.

mod background;
mod nic;
mod pollers;
mod spin;
mod wired;

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::{Deref, DerefMut};
use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, io};

use bellpull_base::os::Process;
use bellpull_base::{clock, log};
use bellpull_hw_specs::roce::UDP_PORT;

use self::background::{Waker, Watch};
pub use self::nic::Nic;
use self::nic::Step;
use self::pollers::Pollers;
use self::spin::Spin;
pub use self::wired::WiredNic;
use crate::{Faults, Host, LocalGid};

/// How to open a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The one address to bind. By default: every address, on a port that the kernel picks.
    pub address: Option<SocketAddr>,
    /// Who drives the device.
    pub progress: Progress,
    /// What to do to outgoing packets.
    pub faults: Faults,
    /// The socket buffer to ask for, in bytes. `net.core.rmem_max` caps what is granted.
    pub socket_buffer: usize,
    /// Whether to send many packets in one call, where the kernel can.
    pub offload: bool,
    /// A file to which the packets that leave and arrive are written, in the pcap format.
    pub capture: Option<PathBuf>,
    /// With any of these, a device on a loopback address stands in for its whole host in rdma_cm.
    /// They are further loopback addresses at which such devices look for each other, nearest first.
    /// Only with 127.0.0.1 among them does it meet the host's other software devices.
    pub aliases: Vec<Ipv4Addr>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: None,
            progress: Progress::Shared,
            faults: Faults::default(),
            socket_buffer: 4 << 20,
            offload: true,
            capture: None,
            aliases: Vec::new(),
        }
    }
}

/// Who drives a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// Whoever calls [`Device::poll`], and a thread of its own while nobody does.
    Shared,
    /// Only its own thread, as if it were silicon.
    Thread,
    /// Only [`Device::poll`]. There is no thread.
    Manual,
}

/// A [`Host`] on the network. Dropping it stops its thread, and then drops the host.
pub struct Device<H: Host> {
    shared: Arc<Shared<H>>,
    thread: Option<JoinHandle<()>>,
    /// The process that has the thread.
    owner: Process,
    local: SocketAddr,
    gids: Vec<LocalGid>,
}

struct Shared<H: Host> {
    nic: Mutex<Nic<H>>,
    /// How many control operations want the lock. Drivers stand back for them: a mutex alone
    /// would let a spinning poller take it again and again.
    waiting: AtomicU32,
    pollers: Pollers,
    /// How many steps have moved a packet, wrapping. It is written under the lock.
    busy_steps: AtomicU32,
    progress: Progress,
    waker: Waker,
    spin: Spin,
}

impl<H: Host> Shared<H> {
    /// The lock, if nobody else has it or waits for it.
    #[inline]
    fn try_drive(&self) -> Option<MutexGuard<'_, Nic<H>>> {
        if self.waiting.load(Relaxed) > 0 {
            return None;
        }
        match self.nic.try_lock() {
            Ok(nic) => Some(nic),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline]
    fn step(&self, nic: &mut Nic<H>) -> Step {
        self.waker.clear();
        let step = nic.step();
        if step.moved {
            self.busy_steps.store(self.busy_steps.load(Relaxed).wrapping_add(1), Relaxed);
        }
        step
    }

    fn lock(&self) -> MutexGuard<'_, Nic<H>> {
        self.waiting.fetch_add(1, Relaxed);
        let nic = self.nic.lock().unwrap_or_else(PoisonError::into_inner);
        self.waiting.fetch_sub(1, Relaxed);
        nic
    }
}

impl<H: Host<Qp: Send> + Send + 'static> Device<H> {
    /// Binds the socket and, unless progress is manual, starts the thread.
    pub fn open(host: H, options: &Options) -> io::Result<Self> {
        let owner = Process::current();
        let nic = Nic::open(host, options)?;
        let local = nic.local();
        let gids = nic.gids().to_vec();
        let shared = Arc::new(Shared {
            nic: Mutex::new(nic),
            waiting: AtomicU32::new(0),
            pollers: Pollers::default(),
            busy_steps: AtomicU32::new(0),
            progress: options.progress,
            waker: Waker::new()?,
            spin: Spin::new(),
        });
        let thread = (options.progress != Progress::Manual).then(|| Arc::clone(&shared).spawn());
        Ok(Self { shared, thread: thread.transpose()?, owner, local, gids })
    }
}

impl<H: Host> Device<H> {
    /// The address and port that the device listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local
    }

    /// The LID to report: the UDP port, or 0 for the well-known one.
    pub fn lid(&self) -> u16 {
        if self.local.port() == UDP_PORT { 0 } else { self.local.port() }
    }

    /// The GID table, as it was when the device was opened.
    pub fn gids(&self) -> &[LocalGid] {
        &self.gids
    }

    /// Who drives the device.
    pub fn progress(&self) -> Progress {
        self.shared.progress
    }

    /// Whether this process is a forked child of the one that opened the device. It shares the
    /// parent's sockets and may have copied a held lock, so it must leave the device alone.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        !self.owner.is_current()
    }

    /// Takes the lock for control operations. It waits for at most one step.
    pub fn lock(&self) -> Control<'_, H> {
        Control { nic: self.shared.lock(), waker: &self.shared.waker }
    }

    /// Says that [`Host::poll_notice`] has news. It is heard at the next poll, and within a
    /// millisecond if none comes. This makes a system call only if the device is asleep.
    #[inline]
    pub fn kick(&self) {
        self.shared.waker.kick();
    }

    /// Drives the device for one step, unless somebody else is doing so or it has only its own
    /// thread. Returns whether this call sent or received a packet.
    #[inline]
    pub fn poll(&self) -> bool {
        let shared = &*self.shared;
        if shared.progress == Progress::Thread || self.is_inherited() {
            return false;
        }
        let Some(mut nic) = shared.try_drive() else {
            shared.pollers.were_here();
            // The holder may be waiting for this very CPU.
            thread::yield_now();
            return false;
        };
        shared.pollers.are_here();
        let moved = shared.step(&mut nic).moved;
        shared.pollers.were_here();
        // A sleeping thread knows nothing of the timers that this step has set.
        shared.waker.wake_if_asleep();
        drop(nic);
        if !moved {
            shared.spin.rest();
        }
        moved
    }

    /// A number that changes whenever packets have moved, whoever drove the device.
    pub fn busy_steps(&self) -> u32 {
        self.shared.busy_steps.load(Relaxed)
    }

    /// Polls until `done`, while packets move and for a moment after. Returns what is left of `timeout`.
    pub fn linger(&self, timeout: Duration, done: impl Fn() -> bool) -> Duration {
        let start = clock::now();
        let (mut now, mut last_moved) = (start, start);
        while !done() && now - start < timeout && self.shared.spin.pays(last_moved, now) {
            let moved = self.poll();
            now = clock::now();
            last_moved = if moved { now } else { last_moved };
        }
        timeout.saturating_sub(now - start)
    }

    /// Sleeps until `fd` is readable, for at most `timeout`. A device that has no thread takes one
    /// step first, and wakes the caller when it needs the next.
    pub fn sleep(&self, fd: BorrowedFd<'_>, timeout: Duration) {
        let mut watch = Watch::new(Some(timeout));
        if self.shared.progress == Progress::Manual && !self.is_inherited() {
            let mut nic = self.shared.lock();
            let next = self.shared.step(&mut nic).next;
            watch.include(&nic, next);
        }
        self.hand_over();
        watch.wait(fd);
    }

    /// Says that the caller is about to stop polling, so that the thread takes over at once.
    pub fn hand_over(&self) {
        if self.shared.progress == Progress::Shared {
            self.shared.pollers.have_left();
            self.shared.waker.end_nap();
        }
    }
}

impl<H: Host> Drop for Device<H> {
    fn drop(&mut self) {
        if self.is_inherited() {
            // The host's queues may share pages and files with the parent's, so they are leaked.
            return std::mem::forget((self.thread.take(), self.shared.clone()));
        }
        let Some(thread) = self.thread.take() else { return };
        self.shared.waker.stop();
        if thread.join().is_err() {
            log!(ERROR, "the device's thread had panicked");
        }
    }
}

impl<H: Host> fmt::Debug for Device<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Device")
            .field("local", &self.local)
            .field("progress", &self.shared.progress)
            .finish_non_exhaustive()
    }
}

/// The device's lock. While it is held, the device touches no memory.
pub struct Control<'a, H: Host> {
    nic: MutexGuard<'a, Nic<H>>,
    waker: &'a Waker,
}

impl<H: Host> Deref for Control<'_, H> {
    type Target = Nic<H>;

    fn deref(&self) -> &Nic<H> {
        &self.nic
    }
}

impl<H: Host> DerefMut for Control<'_, H> {
    fn deref_mut(&mut self) -> &mut Nic<H> {
        // Whatever changes may make work. The step that does it has to wait for the lock.
        self.waker.kick();
        &mut self.nic
    }
}

impl<H: Host> fmt::Debug for Control<'_, H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.nic.fmt(f)
    }
}
