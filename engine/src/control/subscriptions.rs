//! Keeps unpacked keys subscribed to their owner's revocations, as connections come and go.
//!
//! An owner announces a revocation only on the channels over which it was asked about that key. A
//! key can outlive those. It is then asked about again, on another channel to its owner or on the
//! next one to open, and the answer also tells whether it was revoked in between.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::{Arc, Mutex, Weak};

use super::Channel;
use crate::engine::Shared;
use crate::lock;
use crate::memory::{Import, WeakMap};
use crate::wire::Frame;

/// The number of every question that is asked here. A worker numbers its own from 1.
pub(super) const QUESTION: u64 = 0;
/// The most questions in flight on one channel, so that many keys cannot flood it.
const WINDOW: usize = 256;

/// The subscriptions of an engine's keys to one owner. Those keys, and the channels to that
/// owner, keep it alive. Its lock is taken before a channel's.
#[derive(Default)]
pub(crate) struct Subscriptions(Mutex<State>);

#[derive(Default)]
struct State {
    /// The open channels, by their addresses.
    carriers: HashMap<usize, Carrier>,
    /// Those of them that wait for answers.
    asking: HashSet<usize>,
    /// The keys that no open channel carries, by grant.
    orphans: WeakMap<u64, Import>,
}

/// A channel, and the keys whose revocation it will announce.
struct Carrier {
    channel: Weak<Channel>,
    keys: WeakMap<u64, Import>,
    /// Those of the keys that the owner has yet to be asked about on this channel.
    unasked: Vec<Weak<Import>>,
    /// Those whose answer has yet to come. The owner answers in order.
    asked: VecDeque<Weak<Import>>,
}

impl Subscriptions {
    /// Notes a key that was unpacked. If there is a `channel`, the owner was asked on it.
    pub fn add(&self, shared: &Shared, key: &Arc<Import>, channel: Option<&Channel>) {
        let mut state = lock(&self.0);
        let State { carriers, orphans, .. } = &mut *state;
        let carrier = channel.and_then(|channel| carriers.get_mut(&address(channel)));
        let keys = carrier.map_or(orphans, |carrier| &mut carrier.keys);
        keys.insert(key.key.grant, Arc::downgrade(key));
        state.adopt_orphans(shared);
    }

    pub fn opened(&self, shared: &Shared, channel: &Arc<Channel>) {
        let mut state = lock(&self.0);
        // Otherwise `closed` may have been called already.
        if channel.closed().is_none() {
            let (keys, unasked, asked) = Default::default();
            let carrier = Carrier { channel: Arc::downgrade(channel), keys, unasked, asked };
            state.carriers.insert(address(channel), carrier);
            state.adopt_orphans(shared);
        }
    }

    pub fn closed(&self, shared: &Shared, channel: &Channel) {
        let mut state = lock(&self.0);
        if let Some(mut carrier) = state.carriers.remove(&address(channel)) {
            carrier.keys.drain().for_each(|(grant, key)| state.orphans.insert(grant, key));
            state.adopt_orphans(shared);
            state.set_asking(address(channel), false);
        }
    }

    /// Takes the owner's answer to the oldest question on `channel`.
    pub fn answered(&self, shared: &Shared, channel: &Channel, stands: bool) {
        let mut state = lock(&self.0);
        let Some(carrier) = state.carriers.get_mut(&address(channel)) else { return };
        let Some(key) = carrier.asked.pop_front() else { return };
        if !stands && let Some(key) = key.upgrade() {
            key.revoke();
        }
        carrier.ask(shared);
        if carrier.asked.is_empty() {
            state.set_asking(address(channel), false);
        }
    }

    /// Whether every key that has lost its channel is known to stand, or to be revoked. The owner
    /// of each channel is woken when this comes true.
    pub fn is_current(&self) -> bool {
        lock(&self.0).asking.is_empty()
    }
}

impl State {
    fn adopt_orphans(&mut self, shared: &Shared) {
        if !self.orphans.is_empty()
            && let Some((&channel, carrier)) = self.carriers.iter_mut().next()
        {
            for (grant, key) in self.orphans.drain() {
                carrier.unasked.push(key.clone());
                carrier.keys.insert(grant, key);
            }
            carrier.ask(shared);
            let is_asking = !carrier.asked.is_empty();
            self.set_asking(channel, is_asking);
        }
    }

    fn set_asking(&mut self, channel: usize, is_asking: bool) {
        if is_asking {
            self.asking.insert(channel);
        } else if self.asking.remove(&channel) && self.asking.is_empty() {
            let channels = self.carriers.values().filter_map(|it| it.channel.upgrade());
            channels.for_each(|channel| channel.wake_owner());
        }
    }
}

impl Carrier {
    fn ask(&mut self, shared: &Shared) {
        let Some(channel) = self.channel.upgrade() else { return };
        while self.asked.len() < WINDOW
            && let Some(key) = self.unasked.pop()
        {
            if let Some(standing) = key.upgrade().filter(|key| !key.is_revoked()) {
                channel
                    .send(shared, &Frame::Check { question: QUESTION, grant: standing.key.grant });
                self.asked.push_back(key);
            }
        }
    }
}

fn address(channel: &Channel) -> usize {
    std::ptr::from_ref(channel).addr()
}
