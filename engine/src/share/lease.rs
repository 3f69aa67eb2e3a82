//! The owner's record of one process's mapping of one grant.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::Duration;

use super::importer_connection::ImporterConnection;
use super::wire::LeaseId;
use super::{Backing, Segment};
use crate::control::Reactor;
use crate::holders::Holder;
use crate::lock;
use crate::verbs::Region;

/// What a grant lets a peer map.
pub(crate) struct Loan {
    /// Keeps a pool from handing the range out again.
    _region: Region,
    backing: Backing,
    lock: Option<Backing>,
}

/// One process's mapping of one grant.
pub(crate) struct Lease {
    connection: Weak<ImporterConnection>,
    id: LeaseId,
    pub process: i32,
    /// `None` once the process has given the mapping up, or died.
    loan: Mutex<Option<Arc<Loan>>>,
    ended: Condvar,
}

/// The processes that still had a lease on a pool's allocation when the lending engine closed.
#[derive(Default)]
pub(crate) struct Stragglers(Mutex<Vec<Arc<ImporterConnection>>>);

impl Loan {
    pub fn new(
        region: &Region,
        backing: &Backing,
        range: Range<usize>,
        lock: Option<Backing>,
    ) -> Self {
        let backing = Backing { offset: backing.offset + range.start, ..backing.clone() };
        Self { _region: region.clone(), backing, lock }
    }

    /// Where the range starts in the first of the [files](Self::files).
    pub(super) fn offset(&self) -> usize {
        self.backing.offset
    }

    /// The memfd of the memory and then, if the key has a lock, the lock's memfd.
    pub(super) fn files(&self) -> Vec<Arc<Segment>> {
        let backings = [&self.backing].into_iter().chain(&self.lock);
        backings.map(|backing| backing.segment.clone()).collect()
    }
}

impl Lease {
    /// A lease that has not [begun](Self::begin). Its connection must stay locked until it has.
    pub(super) fn new(connection: &Arc<ImporterConnection>, id: LeaseId) -> Arc<Self> {
        let (process, connection) = (connection.process, Arc::downgrade(connection));
        Arc::new(Self { connection, id, process, loan: Mutex::new(None), ended: Condvar::new() })
    }

    pub(super) fn begin(&self, loan: Arc<Loan>) {
        *lock(&self.loan) = Some(loan);
    }

    /// Asks the process to give its mapping up.
    pub(super) fn recall(&self, reactor: &Reactor) {
        if let Some(connection) = self.connection.upgrade() {
            connection.recall(reactor, self.id);
        }
    }

    /// Tells whether the process has given its mapping up, or died, within `timeout`.
    pub fn wait_for_end(&self, timeout: Duration) -> bool {
        let waited =
            self.ended.wait_timeout_while(lock(&self.loan), timeout, |loan| loan.is_some());
        waited.unwrap_or_else(PoisonError::into_inner).0.is_none()
    }

    /// Ends the lease. The loan is dropped under the lock, so a pool has its range back before
    /// `revoke` returns.
    pub(super) fn end(&self) {
        *lock(&self.loan) = None;
        self.ended.notify_all();
    }

    /// The engine is closing. No thread will hear when the lease ends, so if the memory is a
    /// pool's, the connection is left for the pool to check.
    pub(super) fn abandon(&self, connection: &Arc<ImporterConnection>) {
        let loan = lock(&self.loan).take();
        if let Some(stragglers) = loan.as_ref().and_then(|loan| loan.backing.pooled.as_ref()) {
            lock(&stragglers.0).push(connection.clone());
        }
    }
}

impl Holder for Lease {
    /// Linux cannot take a mapping back, so a stopped process keeps a lock until it ends.
    fn cut_off(&self) -> bool {
        let has_ended = lock(&self.loan).is_none();
        has_ended || self.connection.upgrade().is_none_or(|connection| connection.hang_up_if_dead())
    }
}

impl Stragglers {
    /// Whether each process has given its mappings up, or died.
    pub fn are_gone(&self) -> bool {
        let mut connections = lock(&self.0);
        connections.retain(|connection| !connection.has_hung_up() && !connection.has_died());
        connections.is_empty()
    }
}

impl fmt::Debug for Stragglers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(lock(&self.0).iter().map(|connection| connection.process)).finish()
    }
}
