//! Which allocations may be opened, and which are open in some process.
//!
//! The creator *offers* an allocation from its export until it is freed, and an importer *holds* it
//! while it is open. Each side changes its own claim before it looks at the other's, so an
//! allocation is never both opened and reused.
//!
//! Claims are kept in a [table] in the pool's memfd, where each costs a few loads and stores.
//! The first release knows no table, and keeps each claim as a [file lock](locks), which costs time
//! in proportion to the number of them. So the creator always respects a hold of either form, and
//! repeats its offers as file locks for as long as somebody may need those.

mod holds;
mod locks;
mod offers;
mod table;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::sync::{Arc, Mutex};

use self::holds::Holds;
use self::locks::ByteLocks;
pub(super) use self::locks::HOLDS;
use self::offers::Offers;
use self::table::Table;
pub(super) use self::table::table_len;
use super::handle::Ticket;
use crate::share::Segment;
use crate::{Result, lock};

/// One process's claims on one pool.
pub(super) struct Claims {
    /// `None` if the creator made no table, or the table had no seat left for this importer.
    table: Option<Table>,
    locks: ByteLocks,
    /// The lock on the creator's seat, which every `open` tests. The kernel lists locks by owner,
    /// oldest first, so a lock with an owner of its own is found before any number of offers.
    _creator_seat: Option<ByteLocks>,
    offers: Mutex<Offers>,
    holds: Mutex<Holds>,
}

impl Claims {
    /// The claims of a new pool's creator. If the pool has a table, that starts at `table_at`.
    pub fn create(segment: &Arc<Segment>, table_at: Option<usize>) -> Result<Self> {
        let locks = ByteLocks::new(segment.clone())?;
        let Some(at) = table_at else { return Ok(Self::new(None, locks)) };
        let seat = ByteLocks::new(segment.clone())?;
        let table = Table::create(segment, at, &seat)?;
        Ok(Self { _creator_seat: Some(seat), ..Self::new(Some(table), locks) })
    }

    /// An importer's claims, and the segment that it must use in place of the `exported` one.
    ///
    /// An importer that gets a seat in the table closes the exported descriptor. That tells the
    /// creator that this importer needs no file locks.
    pub fn import(exported: Segment, table_at: Option<usize>) -> Result<(Self, Arc<Segment>)> {
        if let Some(at) = table_at {
            let segment = Arc::new(Segment::adopt(locks::reopen(&exported)?.into())?);
            let locks = ByteLocks::new(segment.clone())?;
            if let Some(table) = Table::join(&segment, at, &locks)? {
                return Ok((Self::new(Some(table), locks), segment));
            }
        }
        let segment = Arc::new(exported);
        Ok((Self::new(None, ByteLocks::new(segment.clone())?), segment))
    }

    fn new(table: Option<Table>, locks: ByteLocks) -> Self {
        Self {
            table,
            locks,
            _creator_seat: None,
            offers: Mutex::default(),
            holds: Mutex::default(),
        }
    }

    pub fn has_table(&self) -> bool {
        self.table.is_some()
    }

    /// A descriptor of the pool, with which an importer of any release can open what is offered.
    pub fn export(&self) -> Result<File> {
        lock(&self.offers).export(self)
    }

    /// As [`export`](Self::export), but it sets no file locks. The creator sets them when it next
    /// offers or frees an allocation.
    pub fn export_from_child(&self) -> Result<File> {
        self.locks.export()
    }

    pub fn offer(&self, ticket: Ticket) -> Result<()> {
        lock(&self.offers).add(self, ticket)
    }

    /// Ends any offer of the allocation. Tells whether there was one.
    pub fn withdraw(&self, ticket: Ticket) -> bool {
        lock(&self.offers).withdraw(self, ticket)
    }

    /// Whether an allocation that was offered is now out of everybody's reach.
    pub fn is_unclaimed(&self, ticket: Ticket) -> bool {
        // If the first withdrawal could not remove its file lock, this one tries again.
        !self.withdraw(ticket)
            && !self.table.as_ref().is_some_and(|table| table.is_held(ticket, &self.locks))
            && self.locks.is_locked(locks::hold(ticket.serial)).is_ok_and(|held| !held)
    }

    /// Keeps the allocation's range from reuse until [`release`](Self::release), if it is offered.
    pub fn hold(&self, ticket: Ticket) -> Result<()> {
        lock(&self.holds).add(self, ticket)
    }

    pub fn release(&self, ticket: Ticket) {
        lock(&self.holds).remove(self, ticket);
    }
}
