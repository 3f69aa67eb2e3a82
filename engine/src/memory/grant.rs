//! The owner's side of a key.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use bellpull_providers::{error, record};

use super::{Store, register_strict_or_relaxed};
use crate::control::Channel;
use crate::share::{Lease, Loan};
use crate::verbs::{Access, Atomicity, Registration};
use crate::wire::{Frame, Key};
use crate::{Engine, Result, lock};

/// The longest name of a key, in bytes.
const MAX_NAME: usize = 255;

/// A range of memory that peers with its key may use. The device itself enforces the range and
/// the rights.
///
/// Dropping it revokes it, without waiting for peers that have mapped it.
#[must_use = "dropping a grant revokes it"]
pub struct Grant {
    key: Key,
    registrations: Vec<Registration>,
    store: Arc<Store>,
    _listing: super::Listing,
}

/// An engine's grants, as its control thread needs to know them.
#[derive(Default)]
pub(crate) struct Grants(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    entries: HashMap<u64, Entry>,
    names: HashMap<Arc<str>, u64>,
}

struct Entry {
    packed: Vec<u8>,
    names: HashSet<Arc<str>>,
    /// The connections over which it was unpacked.
    subscribers: Vec<Weak<Channel>>,
    loan: Option<Arc<Loan>>,
    leases: Vec<Weak<Lease>>,
}

impl Grant {
    pub(super) fn new(store: &Arc<Store>, range: Range<usize>, access: Access) -> Result<Self> {
        let shared = &store.engine.shared;
        if access.contains(Access::ATOMIC) {
            store.engine.require_atomics()?;
        }
        let mut registrations = Vec::new();
        for (index, domain) in shared.domains.iter().enumerate() {
            // Two NICs are not atomic against each other, so only the first gets that right.
            let withheld = if index == 0 { Access::NONE } else { Access::ATOMIC };
            let access = Access::from_bits(access.bits() & !withheld.bits());
            let register = |access| store.register(domain, range.clone(), access);
            registrations.push(register_strict_or_relaxed(access, register)?);
        }
        let access = registrations.iter().map(Registration::access).fold(access, Access::union);
        let entries = registrations.iter().map(Registration::remote).collect();
        let may_accumulate = access.contains(Access::READ | Access::WRITE | Access::ATOMIC);
        let granted_lock = store.lock.as_ref().filter(|_| may_accumulate);
        let lock_registration = granted_lock
            .map(|lock| shared.domains[0].register(&lock.region, ..8, Access::ATOMIC))
            .transpose()?;
        let key = Key {
            owner: shared.incarnation,
            grant: record::random()?,
            len: range.len(),
            access,
            device_memory: store.region().is_none(),
            shared: store.backing.is_some(),
            multiplexed: store.backing.is_some(),
            cpu_atomics: shared.atomicity() == Atomicity::Global,
            locked: store.lock.is_some(),
            lock: lock_registration.as_ref().map(Registration::remote),
            entries,
        };
        registrations.extend(lock_registration);
        let listing = super::Listing::grant(&key, store.location.at(range.start));

        let mut loan = None;
        if let (Some(backing), Some(region)) = (&store.backing, store.region()) {
            shared.lender.open(shared)?;
            let lock = granted_lock.and_then(|lock| lock.backing.clone());
            loan = Some(Arc::new(Loan::new(region, backing, range, lock)));
        }
        let entry = Entry {
            packed: key.to_bytes(),
            names: HashSet::new(),
            subscribers: Vec::new(),
            loan,
            leases: Vec::new(),
        };
        lock(&shared.grants.0).entries.insert(key.grant, entry);
        Ok(Self { key, registrations, store: store.clone(), _listing: listing })
    }

    /// The key as bytes, to send by any means to [`Peer::unpack`](crate::Peer::unpack).
    pub fn pack(&self) -> Vec<u8> {
        self.key.to_bytes()
    }

    /// Lets every connected peer [look up](crate::Peer::look_up) the key by a name of 1 to 255
    /// bytes, until it is revoked. It replaces any other key of that name.
    pub fn publish(&self, name: &str) -> Result<()> {
        Grants::check_name(name)?;
        let mut tables = lock(&self.store.engine.shared.grants.0);
        let Tables { entries, names } = &mut *tables;
        let name = Arc::<str>::from(name);
        let displaced = names.insert(name.clone(), self.key.grant);
        if let Some(entry) = displaced.and_then(|grant| entries.get_mut(&grant)) {
            entry.names.remove(&name);
        }
        if let Some(entry) = entries.get_mut(&self.key.grant) {
            entry.names.insert(name);
        }
        Ok(())
    }

    /// Ends it. Once this succeeds, nothing more lands through it.
    ///
    /// Peers are told, so that they refuse the key, unless they were connected by
    /// [`offer`](crate::Worker::offer). One that uses it before it hears loses its connection.
    ///
    /// Peers that have mapped the memory must each acknowledge or die. If one does neither within
    /// the engine's timeout, the error is `TimedOut` and that peer may yet write.
    pub fn revoke(mut self) -> Result<()> {
        let timeout = self.store.engine.shared.timeout;
        let (deadline, leases) = (Instant::now() + timeout, self.withdraw());
        self.registrations.drain(..).try_for_each(Registration::revoke)?;
        match leases.iter().find(|lease| !lease.wait_for_end(deadline)) {
            None => Ok(()),
            Some(lease) => Err(error!(
                TimedOut,
                "process {} has kept its mapping for {timeout:?}; resume it or end it",
                lease.process
            )),
        }
    }

    /// Tells everybody who has the key, and returns the mappings that were recalled.
    fn withdraw(&self) -> Vec<Arc<Lease>> {
        let (shared, grant) = (&self.store.engine.shared, self.key.grant);
        let mut tables = lock(&shared.grants.0);
        let Some(entry) = tables.entries.remove(&grant) else { return Vec::new() };
        for name in &entry.names {
            tables.names.remove(name);
        }
        drop(tables);
        for channel in entry.subscribers.iter().filter_map(Weak::upgrade) {
            channel.send(shared, &Frame::Revoked { grant });
        }
        shared.imports.revoke(shared.incarnation, grant);
        let leases = entry.leases.iter().filter_map(Weak::upgrade);
        leases.inspect(|lease| lease.recall(shared)).collect()
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.store.engine.shared.is_inherited() {
            return std::mem::forget(std::mem::take(&mut self.registrations));
        }
        self.withdraw();
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grant({} bytes, {:?})", self.key.len, self.key.access)
    }
}

impl Grants {
    pub fn check_name(name: &str) -> Result<()> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            let len = name.len();
            return Err(error!(InvalidInput, "a name of {len} bytes; use 1 to {MAX_NAME}"));
        }
        Ok(())
    }

    pub fn look_up(&self, name: &str) -> Option<Vec<u8>> {
        let tables = lock(&self.0);
        Some(tables.entries.get(tables.names.get(name)?)?.packed.clone())
    }

    pub fn stands(&self, grant: u64) -> bool {
        lock(&self.0).entries.contains_key(&grant)
    }

    /// Tells whether the grant stands. If so, `channel` will hear when it ends.
    pub fn subscribe(&self, grant: u64, channel: &Arc<Channel>) -> bool {
        let mut tables = lock(&self.0);
        let Some(entry) = tables.entries.get_mut(&grant) else { return false };
        let channel = Arc::downgrade(channel);
        entry.subscribers.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&channel));
        entry.subscribers.push(channel);
        true
    }

    /// What a process may map of the grant. If anything, `lease` will be recalled when it ends.
    pub fn lend(&self, grant: u64, lease: &Arc<Lease>) -> Option<Arc<Loan>> {
        let mut tables = lock(&self.0);
        let entry = tables.entries.get_mut(&grant)?;
        let loan = entry.loan.clone()?;
        // Ended leases are shed only as the list grows, at a constant cost for each.
        if entry.leases.len() == entry.leases.capacity() {
            entry.leases.retain(|other| other.strong_count() > 0);
            entry.leases.reserve(entry.leases.len());
        }
        entry.leases.push(Arc::downgrade(lease));
        Some(loan)
    }
}

impl Engine {
    pub(crate) fn require_atomics(&self) -> Result<()> {
        crate::peer::require_atomics(self.shared.domains[0].device())
    }
}
