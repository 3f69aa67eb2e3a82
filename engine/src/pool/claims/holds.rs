//! An importer's claims: the allocations that are open in this process.

use std::collections::HashMap;

use bellpull_base::error;

use super::{Claims, locks};
use crate::Result;
use crate::pool::handle::Ticket;

/// How many times each allocation is open here: by its slot in the table, or else by its serial.
#[derive(Default)]
pub(super) struct Holds(HashMap<u64, usize>);

impl Holds {
    pub fn add(&mut self, claims: &Claims, ticket: Ticket) -> Result<()> {
        let key = key_of(claims, ticket);
        if !self.0.contains_key(&key) {
            match &claims.table {
                Some(table) => table.set_held(ticket, true),
                None => claims.locks.lock_shared(locks::hold(ticket.serial))?,
            }
        }
        *self.0.entry(key).or_default() += 1;

        // The hold is set first. A creator that frees the allocation after this test will see it.
        let offered = match &claims.table {
            Some(table) => table.is_offered(ticket, &claims.locks),
            None => claims.locks.is_locked(locks::offer(ticket.serial)),
        };
        let held = offered.and_then(|offered| match offered {
            true => Ok(()),
            false => Err(error!(Revoked, "the allocation was freed, or its exporter has gone")),
        });
        held.inspect_err(|_| self.remove(claims, ticket))
    }

    pub fn remove(&mut self, claims: &Claims, ticket: Ticket) {
        let key = key_of(claims, ticket);
        if let Some(count @ 2..) = self.0.get_mut(&key) {
            *count -= 1;
            return;
        }
        self.0.remove(&key);
        if let Some(table) = &claims.table {
            table.set_held(ticket, false);
        } else if let Err(error) = claims.locks.unlock(locks::hold(ticket.serial)) {
            crate::log!(WARN, %error, "an allocation stays held until its pool is dropped");
        }
    }
}

/// A stale ticket shares its slot's bit with the allocation that is there now, so the two must
/// share a count as well.
fn key_of(claims: &Claims, ticket: Ticket) -> u64 {
    claims.table.as_ref().map_or(ticket.serial, |table| table.slot(ticket) as u64)
}
