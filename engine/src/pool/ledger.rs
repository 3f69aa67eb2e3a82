//! The creator's account of a pool: what is free, and what is freed but still in others' use.

use std::sync::Arc;

use bellpull_providers::error;

use super::claims::Claims;
use super::handle::Ticket;
use super::heap::Heap;
use crate::Result;
use crate::os::page_size;
use crate::share::Stragglers;

/// No two allocations share a cache line.
const GRAIN: usize = 64;

pub(super) struct Ledger {
    heap: Heap,
    page: usize,
    next_serial: u64,
    /// No byte from here on was ever handed out.
    untouched: usize,
    lingering: Vec<Freed>,
    /// The length at which those are next looked at, if room does not run out first.
    sweep_at: usize,
}

pub(super) struct Taken {
    pub serial: u64,
    pub offset: usize,
    /// How many of its first bytes have been used before.
    pub dirty: usize,
}

struct Freed {
    ticket: Ticket,
    was_offered: bool,
    stragglers: Arc<Stragglers>,
}

impl Ledger {
    pub fn new(len: usize) -> Self {
        let (heap, page) = (Heap::new(len), page_size());
        Self { heap, page, next_serial: 0, untouched: 0, lingering: Vec::new(), sweep_at: 0 }
    }

    pub fn take(&mut self, len: usize, claims: Option<&Claims>) -> Result<Taken> {
        let size = len.checked_next_multiple_of(GRAIN).unwrap_or(usize::MAX);
        let alignment = if len >= self.page { self.page } else { GRAIN };
        let found = self.heap.take(size, alignment).or_else(|| {
            self.sweep(claims);
            self.heap.take(size, alignment)
        });
        let Some(offset) = found else {
            let lingering: usize = self.lingering.iter().map(|freed| freed.ticket.len).sum();
            return Err(error!(
                Exhausted,
                "the pool has no room for {len} bytes: its longest free range has {}, and other \
                 processes still use {lingering} that were freed",
                self.heap.longest()
            ));
        };
        let (serial, dirty) = (self.next_serial, self.untouched.saturating_sub(offset).min(len));
        self.next_serial += 1;
        self.untouched = self.untouched.max(offset + len);
        Ok(Taken { serial, offset, dirty })
    }

    pub fn give_back(
        &mut self,
        ticket: Ticket,
        stragglers: Arc<Stragglers>,
        claims: Option<&Claims>,
    ) {
        let was_offered = claims.is_some_and(|claims| claims.withdraw(ticket.serial));
        let freed = Freed { ticket, was_offered, stragglers };
        if !freed.reclaim(&mut self.heap, claims) {
            self.lingering.push(freed);
            if self.lingering.len() > self.sweep_at {
                self.sweep(claims);
            }
        }
    }

    fn sweep(&mut self, claims: Option<&Claims>) {
        self.lingering.retain(|freed| !freed.reclaim(&mut self.heap, claims));
        self.sweep_at = 2 * self.lingering.len();
    }
}

impl Freed {
    /// Returns its range to the heap if nobody can reach it, and tells whether it did.
    fn reclaim(&self, heap: &mut Heap, claims: Option<&Claims>) -> bool {
        let Ticket { serial, offset, len, .. } = self.ticket;
        let unused = self.stragglers.are_gone()
            && claims.is_none_or(|claims| !self.was_offered || claims.is_unclaimed(serial));
        if unused {
            heap.give_back(offset, len.next_multiple_of(GRAIN));
        }
        unused
    }
}
