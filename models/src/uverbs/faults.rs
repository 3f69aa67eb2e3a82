//! Injected faults, as the kernel shows them.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use bellpull_base::clock::Stopwatch;
use bellpull_hw_specs::uverbs::event;
use bellpull_providers::Fault;
use nix::errno::Errno::{EIO, ENOMEM};

use super::{Card, Driver, File, PORT_NUMBER};
use crate::lock;
use crate::nic::Sabotage;
use crate::user::{Result, decline, require};

/// What a card keeps for the sake of faults.
#[derive(Debug)]
pub(crate) struct Health<D: Driver> {
    files: Mutex<Vec<Weak<Mutex<File<D>>>>>,
    removed: AtomicBool,
    /// For each command that is to fail, how many are left up to and including it.
    countdowns: Mutex<Vec<u32>>,
    /// Dropping this ends the thread that waits for later faults.
    schedule: OnceLock<mpsc::Sender<()>>,
}

impl<D: Driver> Default for Health<D> {
    fn default() -> Self {
        let (files, removed, countdowns, schedule) = Default::default();
        Self { files, removed, countdowns, schedule }
    }
}

impl<D: Driver> Health<D> {
    pub(super) fn enrol(&self, file: &Arc<Mutex<File<D>>>) {
        let mut files = lock(&self.files);
        files.retain(|file| file.strong_count() > 0);
        files.push(Arc::downgrade(file));
    }

    /// Decides the fate of a command. Its file must be locked, so that a removal cannot pass it.
    pub(super) fn admit(&self) -> Result<()> {
        // The fault was logged, and each object that is then destroyed would only repeat it.
        if self.is_removed() {
            return Err(decline(EIO, "the device has been removed"));
        }
        require(self.spares_command(), ENOMEM, "a fault was injected")
    }

    pub(crate) fn is_removed(&self) -> bool {
        self.removed.load(Relaxed)
    }

    /// Counts a command, and returns whether it is not one that is to fail.
    pub(crate) fn spares_command(&self) -> bool {
        let mut countdowns = lock(&self.countdowns);
        countdowns.iter_mut().for_each(|left| *left -= 1);
        countdowns.extract_if(.., |left| *left == 0).count() == 0
    }

    fn each_file(&self, mut act: impl FnMut(&mut File<D>)) {
        let files: Vec<_> = lock(&self.files).iter().filter_map(Weak::upgrade).collect();
        files.iter().for_each(|file| act(&mut lock(file)));
    }
}

impl<D: Driver> Card<D> {
    pub(super) fn inject(&self, fault: Fault) -> Result<()> {
        if self.nic.is_inherited() || self.health.is_removed() {
            return Err(EIO);
        }
        crate::log!(WARN, %fault, "injecting a fault");
        match fault {
            Fault::PortDown => self.set_port_down(true),
            Fault::PortUp => self.set_port_down(false),
            Fault::CompletionQueueOverrun => self.nic.sabotage_cqs(Sabotage::overrun),
            Fault::MalformedCompletion => self.nic.sabotage_cqs(Sabotage::garble),
            Fault::QueuePairFatal => self.nic.fail_qps(),
            Fault::FailCommand(number) => lock(&self.health.countdowns).push(number.get()),
            Fault::Removal => self.remove(),
            _ => return Err(nix::errno::Errno::EOPNOTSUPP),
        }
        Ok(())
    }

    /// Injects each fault when its time has passed. Those with none come before this returns.
    pub(crate) fn schedule(self: &Arc<Self>, faults: &[(Duration, Fault)]) -> io::Result<()> {
        let (mut later, now): (Vec<_>, Vec<_>) = faults.iter().partition(|(at, _)| !at.is_zero());
        now.iter().try_for_each(|&(_, fault)| self.inject(fault))?;
        if later.is_empty() {
            return Ok(());
        }
        later.sort_by_key(|&(at, _): &(Duration, Fault)| at);
        let (sender, closed) = mpsc::channel();
        // The faults come from a thread of their own, which no simulation includes.
        let (card, start) = (Arc::downgrade(self), Stopwatch::start());
        self.health.schedule.get_or_init(|| sender);
        let wait = move || {
            for (at, fault) in later {
                let waited = closed.recv_timeout(start.left_of(at));
                let card = card.upgrade().filter(|_| waited == Err(RecvTimeoutError::Timeout));
                if card.is_none_or(|card| card.inject(fault).is_err()) {
                    break;
                }
            }
        };
        bellpull_base::os::spawn("bellpull-faults", wait).map(drop)
    }

    fn set_port_down(&self, down: bool) {
        self.nic.set_unplugged(down);
        if self.port.down.swap(down, Relaxed) != down {
            let event = if down { event::PORT_ERR } else { event::PORT_ACTIVE };
            self.health.each_file(|file| file.raise(event, PORT_NUMBER.into()));
        }
    }

    /// As `ib_uverbs_free_hw_resources`. The process keeps its mappings, and nothing hears them.
    fn remove(&self) {
        self.health.removed.store(true, Relaxed);
        self.nic.set_unplugged(true);
        self.remove_from_cm();
        self.health.each_file(File::disassociate);
    }
}
