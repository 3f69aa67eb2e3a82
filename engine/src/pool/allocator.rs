//! The allocator of a pool, in the process that created it: what is free, and what is freed but
//! still in others' use.

use std::collections::VecDeque;
use std::sync::Arc;

use bellpull_base::error;
use bellpull_base::os::page_size;

use super::claims::Claims;
use super::handle::Ticket;
use super::heap::{GRAIN, Heap};
use crate::Result;
use crate::share::Stragglers;

pub(super) struct Allocator {
    heap: Heap,
    page: usize,
    next_serial: u64,
    /// No byte from here on was ever handed out.
    untouched: usize,
    /// Freed ranges that were still in use, with the one that was checked longest ago first.
    lingering: VecDeque<Freed>,
    /// The length of `lingering` at which all its ranges are checked again, if room does not run
    /// out first.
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

impl Allocator {
    pub fn new(len: usize) -> Self {
        let page = page_size();
        let heap = Heap::new(len, page);
        Self { heap, page, next_serial: 0, untouched: 0, lingering: VecDeque::new(), sweep_at: 0 }
    }

    pub fn take(&mut self, len: usize, claims: Option<&Claims>) -> Result<Taken> {
        let size = len.checked_next_multiple_of(GRAIN).unwrap_or(usize::MAX);
        let aligned = len >= self.page;
        let found =
            self.heap.take(size, aligned).or_else(|| self.reclaim_and_take(size, aligned, claims));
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
        let was_offered = claims.is_some_and(|claims| claims.withdraw(ticket));
        let freed = Freed { ticket, was_offered, stragglers };
        if !freed.reclaim(&mut self.heap, claims) {
            self.lingering.push_back(freed);
            if self.lingering.len() > self.sweep_at {
                self.sweep(claims);
            }
        }
    }

    /// Reclaims lingering ranges only until there is room, so that an allocation from a full pool
    /// does not check every one of them.
    fn reclaim_and_take(
        &mut self,
        size: usize,
        aligned: bool,
        claims: Option<&Claims>,
    ) -> Option<usize> {
        for _ in 0..self.lingering.len() {
            let freed = self.lingering.pop_front()?;
            if !freed.reclaim(&mut self.heap, claims) {
                self.lingering.push_back(freed);
            } else if let Some(offset) = self.heap.take(size, aligned) {
                return Some(offset);
            }
        }
        None
    }

    fn sweep(&mut self, claims: Option<&Claims>) {
        self.lingering.retain(|freed| !freed.reclaim(&mut self.heap, claims));
        self.sweep_at = 2 * self.lingering.len();
    }
}

impl Freed {
    /// Returns its range to the heap if nobody can reach it, and tells whether it did.
    fn reclaim(&self, heap: &mut Heap, claims: Option<&Claims>) -> bool {
        let Ticket { offset, len, .. } = self.ticket;
        let unused = self.stragglers.are_gone()
            && claims.is_none_or(|claims| !self.was_offered || claims.is_unclaimed(self.ticket));
        if unused {
            heap.give_back(offset, len.next_multiple_of(GRAIN));
        }
        unused
    }
}
