//! How other threads get a worker's attention.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};
#[cfg(not(all(test, loom)))]
use std::sync::{Mutex, atomic::AtomicBool};

#[cfg(all(test, loom))]
use super::loom_sync::{AtomicBool, Bell, Mutex, lock};
use crate::{PeerId, Result, verbs};
#[cfg(not(all(test, loom)))]
use crate::{control::Bell, lock};

/// The most failures of queue pairs that wait for a worker. Later ones are dropped: what they
/// report shows as a timeout too.
const MAX_EVENTS: usize = 4096;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Notice {
    /// The peer's control connection has news, or it was cut off.
    Channel(PeerId),
    /// From the device with this index.
    Device(usize, verbs::DeviceEvent),
}

#[derive(Default)]
pub struct Mail {
    pub peers: BTreeSet<PeerId>,
    pub devices: Vec<(usize, verbs::DeviceEvent)>,
}

pub(crate) struct Inbox {
    waiting: AtomicBool,
    mail: Mutex<Mail>,
    pub bell: Bell,
}

impl Inbox {
    pub fn tell(&self, notice: Notice) {
        let mut mail = lock(&self.mail);
        match notice {
            Notice::Channel(peer) => drop(mail.peers.insert(peer)),
            Notice::Device(index, event) => {
                let is_minor = matches!(event, verbs::DeviceEvent::QueuePairFailed(..));
                let has_room = !is_minor || mail.devices.len() < MAX_EVENTS;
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
        self.waiting.store(true, Ordering::Release);
        self.bell.ring();
    }

    /// From the worker itself: has its next progress see to the wakes that it owes, in case it
    /// never sleeps.
    pub fn remind(&self) {
        self.waiting.store(true, Ordering::Relaxed);
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.waiting.load(Ordering::Relaxed)
    }

    /// The events of one device that have yet to be collected.
    pub fn device_events(&self, device: usize) -> Vec<verbs::DeviceEvent> {
        let mail = lock(&self.mail);
        mail.devices.iter().filter(|(index, _)| *index == device).map(|&(_, event)| event).collect()
    }

    pub fn collect(&self) -> Mail {
        self.waiting.swap(false, Ordering::Acquire);
        std::mem::take(&mut lock(&self.mail))
    }
}

/// Those of all an engine's workers.
#[derive(Default)]
pub(crate) struct Inboxes(Mutex<Lists>);

#[derive(Default)]
struct Lists {
    all: List,
    /// Workers that sleep until a word changes, whichever worker its signal comes through.
    sleepers: List,
    /// Workers whose peers would signal in silence, and who must know when anyone sleeps.
    muted: List,
}

#[derive(Default)]
struct List(Vec<Weak<Inbox>>);

impl List {
    fn add(&mut self, inbox: &Arc<Inbox>) {
        self.0.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(inbox));
        self.0.push(Arc::downgrade(inbox));
    }

    /// Empties it, and wakes all who were in it but `awake`.
    fn wake(&mut self, awake: &Arc<Inbox>) {
        let inboxes = self.0.drain(..).filter_map(|inbox| inbox.upgrade());
        inboxes.filter(|inbox| !Arc::ptr_eq(inbox, awake)).for_each(|inbox| inbox.wake());
    }
}

impl Inboxes {
    pub fn create(&self) -> Result<Arc<Inbox>> {
        let inbox =
            Arc::new(Inbox { waiting: false.into(), mail: Mutex::default(), bell: Bell::new()? });
        lock(&self.0).all.add(&inbox);
        Ok(inbox)
    }

    pub fn tell_all(&self, notice: Notice) {
        lock(&self.0).all.0.iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.tell(notice));
    }

    pub fn add_sleeper(&self, inbox: &Arc<Inbox>) {
        let mut lists = lock(&self.0);
        lists.sleepers.add(inbox);
        lists.muted.wake(inbox);
    }

    /// Whether anyone sleeps on a word. If not, `inbox` is woken when someone does.
    pub fn has_sleepers(&self, inbox: &Arc<Inbox>) -> bool {
        let mut lists = lock(&self.0);
        if lists.sleepers.0.is_empty() {
            lists.muted.add(inbox);
        }
        !lists.sleepers.0.is_empty()
    }

    pub fn wake_sleepers(&self, awake: &Arc<Inbox>) {
        lock(&self.0).sleepers.wake(awake);
    }
}
