//! The engine's own keys, as peers can ask about them: by name, and by grant.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, Weak};

use bellpull_base::error;

use super::Channel;
use crate::{Result, lock};

/// The longest name of a key, in bytes.
const MAX_NAME: usize = 255;

#[derive(Default)]
pub(crate) struct Directory(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// By grant.
    entries: HashMap<u64, Entry>,
    /// The grant that each name stands for.
    names: HashMap<Arc<str>, u64>,
}

struct Entry {
    packed: Vec<u8>,
    names: HashSet<Arc<str>>,
    /// The channels on which a peer has checked the key, and which must announce its revocation.
    subscribers: Vec<Weak<Channel>>,
}

impl Directory {
    pub fn check_name(name: &str) -> Result<()> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            let len = name.len();
            return Err(error!(InvalidInput, "a name of {len} bytes; use 1 to {MAX_NAME}"));
        }
        Ok(())
    }

    /// Enters a packed key, with no name.
    pub fn insert(&self, grant: u64, packed: Vec<u8>) {
        let entry = Entry { packed, names: HashSet::new(), subscribers: Vec::new() };
        lock(&self.0).entries.insert(grant, entry);
    }

    /// Gives a key a name, which any other key with that name loses.
    pub fn publish(&self, grant: u64, name: &str) -> Result<()> {
        Self::check_name(name)?;
        let Tables { entries, names } = &mut *lock(&self.0);
        let name = Arc::<str>::from(name);
        let displaced = names.insert(name.clone(), grant);
        if let Some(entry) = displaced.and_then(|grant| entries.get_mut(&grant)) {
            entry.names.remove(&name);
        }
        if let Some(entry) = entries.get_mut(&grant) {
            entry.names.insert(name);
        }
        Ok(())
    }

    /// Removes a key and its names, and tells each peer that has checked it.
    pub fn revoke(&self, grant: u64) {
        let mut tables = lock(&self.0);
        let Some(entry) = tables.entries.remove(&grant) else { return };
        for name in &entry.names {
            tables.names.remove(name);
        }
        drop(tables);
        for channel in entry.subscribers.iter().filter_map(Weak::upgrade) {
            channel.with_session(|session| session.announce_revocation(grant));
        }
    }

    /// Whether the key has not been revoked.
    pub fn stands(&self, grant: u64) -> bool {
        lock(&self.0).entries.contains_key(&grant)
    }

    pub(super) fn look_up(&self, name: &str) -> Option<Vec<u8>> {
        let tables = lock(&self.0);
        Some(tables.entries.get(tables.names.get(name)?)?.packed.clone())
    }

    /// Tells whether the key stands. If so, its revocation will be announced on `channel`.
    pub(super) fn subscribe(&self, grant: u64, channel: &Arc<Channel>) -> bool {
        let mut tables = lock(&self.0);
        let Some(entry) = tables.entries.get_mut(&grant) else { return false };
        let channel = Arc::downgrade(channel);
        entry.subscribers.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&channel));
        entry.subscribers.push(channel);
        true
    }
}
