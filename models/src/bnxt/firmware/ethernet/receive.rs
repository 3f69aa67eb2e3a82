//! A receive ring: from a frame to buffers, and their completions.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use bellpull_hw_specs::bnxt::l2::{AGG_BUFS_SHIFT, Bd, Cmp, MAX_AGG_BUFS, entry_type};

use super::completions::Completions;
use crate::bnxt::Refusal;
use crate::bnxt::firmware::ring::Descriptors;
use crate::nic::GuestMemory;

/// A receive ring, and the aggregation ring that takes what does not fit its buffers.
#[derive(Debug)]
pub(super) struct Buffers {
    pub(super) first: Descriptors,
    pub(super) further: Option<Descriptors>,
}

/// Where a VNIC puts its frames.
#[derive(Debug)]
pub(super) struct Target {
    pub(super) buffers: Weak<RefCell<Buffers>>,
    pub(super) completions: Rc<RefCell<Completions>>,
    /// The longest frame that it takes.
    pub(super) mru: usize,
}

impl Target {
    /// Takes buffers only if the whole frame fits. It checks no checksum, and strips no tag.
    pub(super) fn place(&self, frame: &[u8], memory: &GuestMemory) -> Result<(), Refusal> {
        if frame.len() > self.mru {
            return Err("it is too long");
        }
        let buffers = self.buffers.upgrade().ok_or("the receive ring is gone")?;
        let Buffers { first, further } = &mut *buffers.borrow_mut();
        let head = first.peek::<Bd>(0).ok_or("the receive ring is empty")?;
        let tail = (0..MAX_AGG_BUFS as u32).map_while(|at| further.as_ref()?.peek::<Bd>(at));

        let (mut pieces, mut rest) = (Vec::new(), frame);
        for bd in [head].into_iter().chain(tail) {
            let piece;
            (piece, rest) = rest.split_at(rest.len().min(bd.len.get().into()));
            pieces.push((bd, piece));
            if rest.is_empty() {
                break;
            }
        }
        let (mut completions, aggregated) =
            (self.completions.borrow_mut(), pieces.len() as u32 - 1);
        if !rest.is_empty() || completions.room() <= pieces.len() {
            return Err("there are too few buffers, or no room for their completions");
        }

        let mut entries = Vec::new();
        for (Bd { opaque, address, .. }, piece) in pieces {
            memory.write(address.get(), piece).map_err(|_| "a buffer cannot be written")?;
            let (flags_type, len) = (entry_type::RX_AGG_CMP.into(), (piece.len() as u16).into());
            entries.push(Cmp { flags_type, len, opaque, ..Cmp::default() });
        }
        entries[0].flags_type.set(entry_type::RX_L2_CMP);
        entries[0].misc_v1.set(aggregated << AGG_BUFS_SHIFT);
        entries.insert(1, Cmp::default());
        first.take(1);
        further.iter_mut().for_each(|ring| ring.take(aggregated));
        completions.push(&entries);
        Ok(())
    }
}
