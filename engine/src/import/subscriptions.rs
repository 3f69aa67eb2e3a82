//! Keeps unpacked keys subscribed to their owner's revocations, as connections come and go.
//!
//! An owner announces a revocation only on the channels over which it was asked about that key. A
//! key can outlive those. It is then asked about again, on another channel to its owner or on the
//! next one to open, and the answer also tells whether it was revoked in between.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use super::{Import, Imports};
use crate::control::{Channel, ImportedKeys, Subscriber};
use crate::lock;
use crate::weak_map::WeakMap;

/// The most rechecks in flight on one channel, so that many keys cannot flood it.
const WINDOW: usize = 256;

/// The subscriptions of an engine's keys to one owner. Those keys, and the channels to that
/// owner, keep it alive. Its lock is taken before a channel's.
#[derive(Default)]
pub(crate) struct Subscriptions(Mutex<State>);

#[derive(Default)]
struct State {
    /// The open channels, by their addresses.
    carriers: HashMap<usize, Carrier>,
    /// The carriers that have rechecks in flight.
    asking: HashSet<usize>,
    /// The keys that no open channel carries, by grant.
    orphans: WeakMap<u64, Import>,
}

/// A channel, and the keys whose revocation it will announce.
struct Carrier {
    channel: Weak<Channel>,
    keys: WeakMap<u64, Import>,
    /// The keys that the owner has yet to be asked about on this channel.
    unasked: Vec<Weak<Import>>,
    /// The keys whose answer has yet to come. The owner answers in order.
    asked: VecDeque<Weak<Import>>,
}

impl Subscriptions {
    /// Notes a key that was unpacked. If there is a `channel`, the owner was asked on it.
    pub fn add(&self, key: &Arc<Import>, channel: Option<&Channel>) {
        let mut state = lock(&self.0);
        let State { carriers, orphans, .. } = &mut *state;
        let carrier = channel.and_then(|channel| carriers.get_mut(&address(channel)));
        let keys = carrier.map_or(orphans, |carrier| &mut carrier.keys);
        keys.insert(key.key.grant, Arc::downgrade(key));
        state.adopt_orphans();
    }
}

impl Subscriber for Subscriptions {
    fn on_opened(&self, channel: &Arc<Channel>) {
        let mut state = lock(&self.0);
        // For a channel that has closed, `on_closed` may have run already and would not run again.
        if channel.closed().is_none() {
            let (keys, unasked, asked) = Default::default();
            let carrier = Carrier { channel: Arc::downgrade(channel), keys, unasked, asked };
            state.carriers.insert(address(channel), carrier);
            state.adopt_orphans();
        }
    }

    fn on_closed(&self, channel: &Channel) {
        let mut state = lock(&self.0);
        if let Some(mut carrier) = state.carriers.remove(&address(channel)) {
            carrier.keys.drain().for_each(|(grant, key)| state.orphans.insert(grant, key));
            state.adopt_orphans();
            state.set_asking(address(channel), false);
        }
    }

    fn on_rechecked(&self, channel: &Channel, stands: bool) {
        let mut state = lock(&self.0);
        let Some(carrier) = state.carriers.get_mut(&address(channel)) else { return };
        let Some(key) = carrier.asked.pop_front() else { return };
        if !stands && let Some(key) = key.upgrade() {
            key.revoke();
        }
        carrier.ask();
        if carrier.asked.is_empty() {
            state.set_asking(address(channel), false);
        }
    }

    fn is_current(&self) -> bool {
        lock(&self.0).asking.is_empty()
    }
}

impl ImportedKeys for Imports {
    fn on_revoked(&self, owner: u64, grant: u64) {
        self.revoke(owner, grant);
    }

    fn subscriber(&self, owner: u64) -> Arc<dyn Subscriber> {
        self.subscriptions(owner)
    }
}

impl State {
    /// Gives the orphans to any open channel, which rechecks them.
    fn adopt_orphans(&mut self) {
        if !self.orphans.is_empty()
            && let Some((&channel, carrier)) = self.carriers.iter_mut().next()
        {
            for (grant, key) in self.orphans.drain() {
                carrier.unasked.push(key.clone());
                carrier.keys.insert(grant, key);
            }
            carrier.ask();
            let is_asking = !carrier.asked.is_empty();
            self.set_asking(channel, is_asking);
        }
    }

    fn set_asking(&mut self, channel: usize, is_asking: bool) {
        if is_asking {
            self.asking.insert(channel);
        } else if self.asking.remove(&channel) && self.asking.is_empty() {
            let channels = self.carriers.values().filter_map(|it| it.channel.upgrade());
            channels.for_each(|channel| channel.wake_worker());
        }
    }
}

impl Carrier {
    /// Sends rechecks until the window is full.
    fn ask(&mut self) {
        let Some(channel) = self.channel.upgrade() else { return };
        while self.asked.len() < WINDOW
            && let Some(key) = self.unasked.pop()
        {
            if let Some(standing) = key.upgrade().filter(|key| !key.is_revoked()) {
                channel.recheck(standing.key.grant);
                self.asked.push_back(key);
            }
        }
    }
}

fn address(channel: &Channel) -> usize {
    std::ptr::from_ref(channel).addr()
}
