//! Follows the NIC through a send ring.
//!
//! A CQE does not name a request. It says how far the NIC has come, and that can be past many
//! signaled requests at once. The tracker walks the WQEs that the NIC has passed, which still hold
//! their sizes and flags, so that a post need record nothing for it.

use std::sync::Arc;

use bellpull_hw_specs::bnxt::{RdmaHdr, SLOT, STATIC_WQE_SLOTS, wqe_flag};

use super::shape::SendShape;
use crate::hint::cold;
use crate::pages::Pages;
use crate::verbs::QpId;

/// A `count` that no CQE can follow on from.
const HALTED: u32 = 1 << 31;

pub(super) struct Tracker {
    pub id: QpId,
    /// The requests that have ended, as the NIC counts them: modulo the ring's `size`, even where
    /// that is a number of slots. It is wrapped only when a CQE's count has.
    count: u32,
    /// What wrapping has taken off the count, so that the two make the oldest request's position.
    wrapped: u32,
    /// The slot at which that request starts.
    slot: u32,
    slots: u32,
    /// A WQE takes a multiple of one more than this many slots, whatever its header says.
    rounding: u32,
    abandoned: bool,
    depth: u32,
    shape: SendShape,
    ring: *const u8,
    _memory: Arc<Pages>,
}

impl Tracker {
    /// # Safety
    ///
    /// `memory` must start with the send ring, and only the thread that uses this may write it.
    pub unsafe fn new(id: QpId, memory: Arc<Pages>, shape: SendShape, depth: u32) -> Self {
        Self {
            id,
            count: 0,
            wrapped: 0,
            slot: 0,
            slots: (shape.ring_bytes() / SLOT) as u32,
            rounding: if shape.variable { 0 } else { STATIC_WQE_SLOTS as u32 - 1 },
            abandoned: false,
            depth,
            shape,
            ring: memory.as_ptr(),
            _memory: memory,
        }
    }

    /// As [`pass`](Self::pass) towards `reported`, unless the count must wrap to get there. Returns
    /// the position, and whether the count has arrived.
    #[inline(always)]
    pub fn pass_quickly(&mut self, reported: u16) -> Option<(u32, bool)> {
        // One request alone needs no loop.
        if self.count + 1 == reported.into() {
            let position = self.position();
            (self.slot, self.count) = (self.after(self.slot), reported.into());
            return Some((position, true));
        }
        let distance = u32::from(reported).wrapping_sub(self.count);
        if distance.wrapping_sub(1) >= self.depth {
            return None;
        }
        let (position, passed) = self.pass(distance);
        Some((position, passed == distance))
    }

    /// How many requests it takes to bring the count to `reported`, if so many can be outstanding.
    pub fn distance(&mut self, reported: u16) -> Option<u32> {
        if self.is_halted() {
            return None;
        }
        // Like the kernel, this does not rely on the NIC to wrap its count.
        let size = self.shape.size;
        self.wrapped = self.wrapped.wrapping_add(self.count - self.count % size);
        self.count %= size;
        let distance = (u32::from(reported) + size - self.count) % size;
        (distance <= self.depth).then_some(distance)
    }

    /// How many requests succeeded before the one that a failed CQE reports.
    pub fn before_failure(&mut self, reported: u16) -> Option<u32> {
        if !self.shape.variable {
            return self.distance(reported)?.checked_sub(1);
        }
        // Here the NIC gives no count, but the slot at which the request starts.
        let starts = std::iter::successors(Some(self.slot), |&slot| Some(self.after(slot)));
        (0..self.depth).zip(starts).find(|&(_, slot)| slot == reported.into()).map(|(n, _)| n)
    }

    /// Passes at least one and at most `most` requests, and stops after any that is signaled.
    /// Returns the position of the last, and how many they were.
    #[inline(always)]
    pub fn pass(&mut self, most: u32) -> (u32, u32) {
        let (mut slot, mut passed) = (self.slot, 0);
        loop {
            let flags = self.header(slot).flags;
            (slot, passed) = (self.after(slot), passed + 1);
            if passed >= most || flags & wqe_flag::SIGNAL_COMP != 0 {
                break;
            }
        }
        (self.slot, self.count) = (slot, self.count + passed);
        (self.position().wrapping_sub(1), passed)
    }

    /// Nothing more can succeed. Returns the position of the oldest request.
    pub fn halt(&mut self) -> u32 {
        let position = self.position();
        (self.count, self.wrapped) = (HALTED, position.wrapping_sub(HALTED));
        position
    }

    /// Both queues are left to a flush, so whatever else the NIC says of them comes too late.
    pub fn abandon(&mut self) -> u32 {
        self.abandoned = true;
        self.halt()
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned
    }

    pub fn is_halted(&self) -> bool {
        self.count == HALTED
    }

    #[inline(always)]
    fn position(&self) -> u32 {
        self.count.wrapping_add(self.wrapped)
    }

    /// The first slot of the WQE after the one at `slot`.
    #[inline(always)]
    fn after(&self, slot: u32) -> u32 {
        let last = (slot + u32::from(self.header(slot).wqe_size)).wrapping_sub(1) | self.rounding;
        let next = last.wrapping_add(1);
        if next >= self.slots {
            cold();
            return next - self.slots;
        }
        next
    }

    #[inline(always)]
    fn header(&self, slot: u32) -> Opening {
        // SAFETY: no size is as large as the ring, so `after` keeps every slot within it. The NIC
        // only reads the ring, and this thread is its one writer.
        unsafe { self.ring.add(slot as usize * SLOT).cast::<Opening>().read() }
    }
}

/// How every kind of header begins.
#[derive(Clone, Copy)]
#[repr(C)]
struct Opening {
    _wqe_type: u8,
    flags: u8,
    wqe_size: u8,
}

const _: () = {
    use std::mem::offset_of;
    assert!(offset_of!(Opening, flags) == offset_of!(RdmaHdr, flags));
    assert!(offset_of!(Opening, wqe_size) == offset_of!(RdmaHdr, wqe_size));
};
