//! Shared receive queues.
//!
//! The kernel copies a WQE when it takes it. So the ring is used in order, although the receives
//! complete in any.

use bellpull_hw_specs::rxe as abi;
use zerocopy::IntoBytes;

use super::queues::{Tag, write_receive};
use super::ring::Ring;
use crate::dispatch::AnySharedQueue;
use crate::dump::Dump;
use crate::provider::{Control, Handle, NewSrq, SharedQueue};
use crate::verbs::{Data, Sge, SrqId};
use crate::{Result, uverbs};

pub(crate) struct Srq(Ring);

impl Srq {
    pub(super) fn create(
        uverbs: &uverbs::Context,
        owners: (Handle, SrqId),
        depth: u32,
    ) -> Result<NewSrq> {
        let mut place = abi::CreateSrqResp::default();
        // SAFETY: the command gives the device no memory.
        let handle = unsafe { uverbs.create_srq(owners, depth, 0, &[], place.as_mut_bytes()) }?;
        let entry_len = size_of::<abi::RecvWqe>() + size_of::<abi::Sge>();
        let ring = Ring::map(uverbs, place.mi, depth, entry_len)
            .inspect_err(|_| drop(uverbs.destroy_srq(handle)))?;
        Ok(NewSrq { handle, queue: AnySharedQueue::Rxe(Self(ring)), positions: depth + 1 })
    }
}

impl SharedQueue for Srq {
    #[inline(never)]
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>) {
        // SAFETY: the entry is free, aligned, and wide enough for one SGE.
        unsafe {
            write_receive(self.0.advance().1, Tag::SHARED, position, Data::One(sge), sge.len)
        };
        self.0.publish();
    }

    fn dump(&self, to: &mut Dump) {
        self.0.dump("shared receive", to);
    }
}
