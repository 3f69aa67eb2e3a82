//! How other threads get a worker's attention.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
#[cfg(not(all(test, loom)))]
use std::sync::{Mutex, atomic::AtomicU8};

#[cfg(not(all(test, loom)))]
use bellpull_base::os::{Notifier, lock};

#[cfg(all(test, loom))]
use super::loom_sync::{AtomicU8, Mutex, Notifier, lock};
use crate::{PeerId, Result, verbs};

/// The most failures of queue pairs that wait for a worker. Later ones are dropped, and the worker
/// finds those failures by its timeouts.
const MAX_EVENTS: usize = 4096;

/// Something that a worker should look at.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Notice {
    /// The peer's control connection has an event, or the peer was cut off from a lock.
    Channel(PeerId),
    /// An asynchronous event from the device with this index.
    Device(usize, verbs::DeviceEvent),
}

/// The notices that wait for a worker, without repeats.
#[derive(Default)]
pub(crate) struct Mail {
    pub peers: BTreeSet<PeerId>,
    pub devices: Vec<(usize, verbs::DeviceEvent)>,
    /// The numbers of the errands that have had a [reply](ReplyTo).
    pub errands: BTreeSet<u64>,
}

/// The worker should collect its mail.
const WOKEN: u8 = 1 << 0;
/// The worker has left itself work to do at each poll.
const CHORES: u8 = 1 << 1;

/// One worker's notices. Any thread may add to them.
pub(crate) struct Inbox {
    /// A polling worker checks these flags, which takes no lock and no system call.
    waiting: AtomicU8,
    mail: Mutex<Mail>,
    /// A sleeping worker waits on this descriptor.
    pub notifier: Notifier,
}

impl Inbox {
    pub fn tell(&self, notice: Notice) {
        let mut mail = lock(&self.mail);
        match notice {
            Notice::Channel(peer) => drop(mail.peers.insert(peer)),
            Notice::Device(index, event) => {
                let is_minor = matches!(event, verbs::DeviceEvent::QueuePairFailed(..));
                let has_room = !is_minor || mail.devices.len() < MAX_EVENTS;
                // Of a port's changes, only the last counts.
                if let verbs::DeviceEvent::PortUp(port) | verbs::DeviceEvent::PortDown(port) = event
                {
                    let changes =
                        [verbs::DeviceEvent::PortUp(port), verbs::DeviceEvent::PortDown(port)];
                    mail.devices.retain(|it| it.0 != index || !changes.contains(&it.1));
                }
                if has_room && !mail.devices.contains(&(index, event)) {
                    mail.devices.push((index, event));
                }
            }
        }
        drop(mail);
        self.wake();
    }

    /// Ends the worker's sleep, or else its next one.
    pub fn wake(&self) {
        self.waiting.fetch_or(WOKEN, Ordering::Release);
        self.notifier.notify();
    }

    /// Makes the worker's next poll collect its mail, with no system call. The worker calls this on
    /// itself when it has wake credits to grant, in case it never goes to sleep.
    pub fn remind(&self) {
        self.waiting.fetch_or(WOKEN, Ordering::Relaxed);
    }

    pub fn set_chores(&self, has_chores: bool) {
        if has_chores != (self.waiting.load(Ordering::Relaxed) & CHORES != 0) {
            self.waiting.fetch_xor(CHORES, Ordering::Relaxed);
        }
    }

    /// Whether the worker has mail or chores.
    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) != 0
    }

    pub fn has_mail(&self) -> bool {
        self.waiting.load(Ordering::Relaxed) & WOKEN != 0
    }

    /// The events of one device that have yet to be collected.
    pub fn device_events(&self, device: usize) -> Vec<verbs::DeviceEvent> {
        let mail = lock(&self.mail);
        mail.devices.iter().filter(|(index, _)| *index == device).map(|&(_, event)| event).collect()
    }

    pub fn collect(&self) -> Mail {
        self.waiting.fetch_and(!WOKEN, Ordering::Acquire);
        std::mem::take(&mut lock(&self.mail))
    }

    /// Takes only the part of the mail that is for errands.
    pub fn collect_errands(&self) -> BTreeSet<u64> {
        std::mem::take(&mut lock(&self.mail).errands)
    }
}

/// Whom to tell once something that was asked for has happened: a worker, and perhaps one of its errands.
/// The default tells nobody.
#[derive(Clone, Default)]
pub(crate) struct ReplyTo {
    inbox: Weak<Inbox>,
    errand: Option<NonZeroU64>,
}

impl ReplyTo {
    /// Errands are numbered from 1.
    pub fn errand(inbox: &Arc<Inbox>, number: u64) -> Self {
        Self { inbox: Arc::downgrade(inbox), errand: NonZeroU64::new(number) }
    }

    pub fn wake(&self) {
        if let Some(inbox) = self.inbox.upgrade() {
            lock(&inbox.mail).errands.extend(self.errand.map(u64::from));
            inbox.wake();
        }
    }
}

impl From<&Arc<Inbox>> for ReplyTo {
    fn from(inbox: &Arc<Inbox>) -> Self {
        Self { inbox: Arc::downgrade(inbox), errand: None }
    }
}

/// The inboxes of all an engine's workers.
///
/// A signal's wake-up arrives at the worker that has the connection, and another worker may be the
/// one that waits for the word. These lists pass the wake-up on.
#[derive(Default)]
pub(crate) struct Inboxes(Mutex<Lists>);

#[derive(Default)]
struct Lists {
    all: List,
    /// Workers that sleep until a word changes, whichever worker its signal comes through.
    sleepers: List,
    /// Workers that have withheld wake credits from their peers, since nobody was sleeping. They
    /// are woken to grant those credits when a worker starts to sleep on a word.
    withholding: List,
}

#[derive(Default)]
struct List(Vec<Weak<Inbox>>);

impl List {
    fn add(&mut self, inbox: &Arc<Inbox>) {
        self.0.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(inbox));
        self.0.push(Arc::downgrade(inbox));
    }

    /// Empties the list, and wakes each worker in it except `awake`.
    fn wake(&mut self, awake: &Arc<Inbox>) {
        let inboxes = self.0.drain(..).filter_map(|inbox| inbox.upgrade());
        inboxes.filter(|inbox| !Arc::ptr_eq(inbox, awake)).for_each(|inbox| inbox.wake());
    }
}

impl Inboxes {
    pub fn create(&self) -> Result<Arc<Inbox>> {
        let inbox = Arc::new(Inbox {
            waiting: AtomicU8::new(0),
            mail: Mutex::default(),
            notifier: Notifier::new()?,
        });
        lock(&self.0).all.add(&inbox);
        Ok(inbox)
    }

    pub fn tell_all(&self, notice: Notice) {
        lock(&self.0).all.0.iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.tell(notice));
    }

    /// Notes that a worker is about to sleep on a word.
    pub fn add_sleeper(&self, inbox: &Arc<Inbox>) {
        let mut lists = lock(&self.0);
        lists.sleepers.add(inbox);
        lists.withholding.wake(inbox);
    }

    /// Whether any worker sleeps on a word. If none does, `inbox` is woken when one starts to.
    pub fn has_sleepers(&self, inbox: &Arc<Inbox>) -> bool {
        let mut lists = lock(&self.0);
        if lists.sleepers.0.is_empty() {
            lists.withholding.add(inbox);
        }
        !lists.sleepers.0.is_empty()
    }

    /// Wakes the workers that sleep on a word. `awake` is the caller's own inbox.
    pub fn wake_sleepers(&self, awake: &Arc<Inbox>) {
        lock(&self.0).sleepers.wake(awake);
    }
}
