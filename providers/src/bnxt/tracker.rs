//! Follows the NIC through a send ring.
//!
//! A CQE does not name a request. It says how far the NIC has come, and that can be past many
//! signaled requests at once. The tracker walks the WQEs that the NIC has passed, which still hold
//! their sizes and flags, so that a post need record nothing for it.

use std::sync::Arc;

use bellpull_hw_specs::bnxt::{RdmaHdr, SLOT, STATIC_WQE_SLOTS, wqe_flag};

use super::shape::SendShape;
use crate::pages::Pages;
use crate::verbs::QpId;

/// A `count` that no CQE can follow on from.
const HALTED: u32 = 1 << 31;

pub(super) struct Tracker {
    pub id: QpId,
    /// The requests that have ended, as the NIC counts them: modulo the ring's `size`, even where
    /// that is a number of slots.
    count: u32,
    /// The position of the oldest request that has not.
    position: u32,
    /// The slot at which it starts.
    slot: u32,
    slots: u32,
    /// The fewest slots that a WQE takes, whatever its header says.
    stride: u8,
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
            position: 0,
            slot: 0,
            slots: (shape.ring_bytes() / SLOT) as u32,
            stride: if shape.variable { 0 } else { STATIC_WQE_SLOTS as u8 },
            abandoned: false,
            depth,
            shape,
            ring: memory.as_ptr(),
            _memory: memory,
        }
    }

    /// The usual case: passes the oldest request, if that alone brings the count to `reported`.
    #[inline(always)]
    pub fn pass_one(&mut self, reported: u16) -> Option<u32> {
        if self.count + 1 != u32::from(reported) {
            return None;
        }
        let position = self.position;
        (self.count, self.position) = (reported.into(), position.wrapping_add(1));
        self.slot = self.after(self.slot);
        Some(position)
    }

    /// How many requests it takes to bring the count to `reported`, if so many can be outstanding.
    pub fn distance(&self, reported: u16) -> Option<u32> {
        if self.is_halted() {
            return None;
        }
        let distance =
            self.wrap(self.wrap(reported.into()) + self.shape.size - self.wrap(self.count));
        (distance <= self.depth).then_some(distance)
    }

    /// How many requests succeeded before the one that a failed CQE reports.
    pub fn before_failure(&self, reported: u16) -> Option<u32> {
        if !self.shape.variable {
            return self.distance(reported)?.checked_sub(1);
        }
        // Here the NIC gives no count, but the slot at which the request starts.
        let starts = std::iter::successors(Some(self.slot), |&slot| Some(self.after(slot)));
        (0..self.depth).zip(starts).find(|&(_, slot)| slot == reported.into()).map(|(n, _)| n)
    }

    /// Passes at least one and at most `most` requests, and stops after any that is signaled.
    /// Returns the position of the last, and how many they were.
    pub fn pass(&mut self, most: u32) -> (u32, u32) {
        let mut passed = 0;
        loop {
            let signaled = self.header(self.slot).flags & wqe_flag::SIGNAL_COMP != 0;
            (self.slot, passed) = (self.after(self.slot), passed + 1);
            if signaled || passed >= most {
                break;
            }
        }
        self.count = self.wrap(self.count + passed);
        self.position = self.position.wrapping_add(passed);
        (self.position.wrapping_sub(1), passed)
    }

    /// Nothing more can succeed. Returns the position of the oldest request.
    pub fn halt(&mut self) -> u32 {
        self.count = HALTED;
        self.position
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

    /// Like the kernel, this does not rely on the NIC to wrap its count. It seldom has to divide.
    fn wrap(&self, count: u32) -> u32 {
        match count.checked_sub(self.shape.size) {
            None => count,
            Some(over) if over < self.shape.size => over,
            Some(_) => count % self.shape.size,
        }
    }

    /// The first slot of the WQE after the one at `slot`.
    #[inline(always)]
    fn after(&self, slot: u32) -> u32 {
        let next = slot + u32::from(self.header(slot).wqe_size.max(self.stride));
        if next >= self.slots { next - self.slots } else { next }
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
