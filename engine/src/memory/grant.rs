//! The owner's side of a key.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bellpull_base::clock::Stopwatch;
use bellpull_base::{error, record};

use super::Store;
use crate::Result;
use crate::location::Listing;
use crate::share::{Lease, Loan};
use crate::transport::register_strict_or_relaxed;
use crate::verbs::{Access, Atomicity, Registration};
use crate::wire::Key;

/// A range of memory that peers with its key may use. The device itself enforces the range and
/// the rights.
///
/// Dropping it revokes it, without waiting for peers that have mapped it.
#[must_use = "dropping a grant revokes it"]
#[doc(alias("rkey", "ibv_mr"))]
pub struct Grant {
    key: Key,
    registrations: Vec<Registration>,
    store: Arc<Store>,
    _listing: Listing,
}

impl Grant {
    pub(super) fn new(store: &Arc<Store>, range: Range<usize>, access: Access) -> Result<Self> {
        let shared = &store.engine.shared;
        if access.contains(Access::ATOMIC) {
            shared.require_atomics()?;
        }
        let mut registrations = Vec::new();
        for index in 0..shared.domains.len() {
            // Two NICs are not atomic against each other, so only the first gets that right.
            let withheld = if index == 0 { Access::NONE } else { Access::ATOMIC };
            let access = Access::from_bits(access.bits() & !withheld.bits());
            let register = |access| store.register(index, range.clone(), access);
            registrations.push(register_strict_or_relaxed(access, register)?);
        }
        let access = registrations.iter().map(Registration::access).fold(access, Access::union);
        let entries = registrations.iter().map(Registration::remote).collect();
        let may_accumulate = access.contains(Access::READ | Access::WRITE | Access::ATOMIC);
        let granted_lock = store.lock.as_ref().filter(|_| may_accumulate);
        let lock_registration = granted_lock
            .map(|lock| shared.register_on(0, |it| it.register(&lock.region, ..8, Access::ATOMIC)))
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
            avoided: store.avoided,
            lock: lock_registration.as_ref().map(Registration::remote),
            entries,
        };
        registrations.extend(lock_registration);
        let listing = Listing::grant(&key, store.location.at(range.start));

        if let (Some(backing), Some(region)) = (&store.backing, store.region()) {
            let lock = granted_lock.and_then(|lock| lock.backing.clone());
            let loan = Loan::new(region, backing, range, lock);
            shared.lease_server.offer(&shared.reactor, key.grant, loan)?;
        }
        shared.control.directory.insert(key.grant, key.to_bytes());
        Ok(Self { key, registrations, store: store.clone(), _listing: listing })
    }

    /// The key as bytes, to send by any means to [`Peer::unpack`](crate::Peer::unpack).
    #[doc(alias("ucp_rkey_pack", "ucp_memh_pack"))]
    pub fn pack(&self) -> Vec<u8> {
        self.key.to_bytes()
    }

    /// Lets every connected peer [look up](crate::Peer::look_up) the key by a name of 1 to 255
    /// bytes, until it is revoked. It replaces any other key of that name.
    pub fn publish(&self, name: &str) -> Result<()> {
        self.store.engine.shared.control.directory.publish(self.key.grant, name)
    }

    /// Revokes the key. Once this succeeds, no more writes land through it.
    ///
    /// Peers are told, so that they refuse the key, unless they were connected by
    /// [`offer`](crate::Worker::offer). A peer that uses the key before it hears loses its
    /// connection.
    ///
    /// Peers that have mapped the memory must each acknowledge or die. If one does neither within
    /// the engine's timeout, the error is `TimedOut` and that peer may yet write.
    #[doc(alias("ibv_dereg_mr", "ucp_mem_unmap"))]
    pub fn revoke(mut self) -> Result<()> {
        let timeout = self.store.engine.shared.timeout;
        let (stopwatch, leases) = (Stopwatch::start(), self.withdraw());
        self.registrations.drain(..).try_for_each(Registration::revoke)?;
        match leases.iter().find(|lease| !lease.wait_for_end(stopwatch.left_of(timeout))) {
            None => Ok(()),
            Some(lease) => Err(error!(
                TimedOut,
                "process {} has kept its mapping for {timeout:?}; resume it or end it",
                lease.process
            )),
        }
    }

    /// Tells everybody who has the key, and returns the leases that were recalled.
    fn withdraw(&self) -> Vec<Arc<Lease>> {
        let (shared, grant) = (&self.store.engine.shared, self.key.grant);
        shared.control.directory.revoke(grant);
        shared.imports.revoke(shared.incarnation, grant);
        shared.lease_server.recall(&shared.reactor, grant)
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
