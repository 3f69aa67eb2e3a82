//! Shared receive queues: a linked list of WQEs, each with one data segment.
//!
//! A WQE's index is its position. The NIC follows the links, as far as the doorbell record says
//! that WQEs have been posted. One that has completed is linked behind the last free one.

use std::mem::offset_of;

use bellpull_hw_specs::mlx5::{self as abi, DataSeg, INVALID_LKEY, RCV_DBR, SEGMENT, SrqNextSeg};
use zerocopy::IntoBytes;

use super::context::Context;
use super::doorbell::{RECORD, get_record, set_record};
use super::send_queue::data_segment;
use crate::Result;
use crate::dispatch::AnySharedQueue;
use crate::dump::Dump;
use crate::format::Format;
use crate::hint::cold;
use crate::mmio::barrier;
use crate::pages::Pages;
use crate::provider::{Handle, NewSrq, RingCursor, SharedQueue};
use crate::verbs::{Sge, SrqId};

/// The link, and the data segment.
const STRIDE: usize = 2 * SEGMENT;

pub(crate) struct Srq {
    list: *mut u8,
    record: *mut u32,
    /// How many WQEs have been posted, wrapping.
    counter: u16,
    /// The last free WQE. It is never posted, so the NIC does not read its link.
    tail: u32,
    /// A power of two.
    entries: u32,
    memory: Pages,
}

// SAFETY: the pointers are into `memory`, which moves with them.
unsafe impl Send for Srq {}

impl Srq {
    pub(super) fn create(context: &Context, owners: (Handle, SrqId), depth: u32) -> Result<NewSrq> {
        let entries = (depth + 1).next_power_of_two();
        let memory = Pages::ring(entries as usize * STRIDE + RECORD)?;
        let list = memory.as_ptr();
        let record = list.wrapping_add(entries as usize * STRIDE).cast::<u32>();
        let mut srq = Self { list, record, counter: 0, tail: 0, entries, memory };
        (1..entries).for_each(|position| srq.release(position));

        let (buf_addr, db_addr) = (list.expose_provenance() as u64, record.addr() as u64);
        let request = abi::CreateSrq { buf_addr, db_addr, ..Default::default() };
        let mut response = abi::CreateSrqResp::default();
        // The kernel adds one to the count and rounds it up, so it is given one less.
        // SAFETY: `memory` is in the queue, which is dropped only after it is destroyed.
        let handle = unsafe {
            let (request, response) = (request.as_bytes(), response.as_mut_bytes());
            context.uverbs.create_srq(owners, entries - 1, srq.memory.len(), request, response)
        }?;
        Ok(NewSrq { handle, queue: AnySharedQueue::Mlx5(srq), positions: entries })
    }

    fn bytes(&self) -> usize {
        self.entries as usize * STRIDE
    }
}

impl SharedQueue for Srq {
    /// There is no doorbell: the NIC reads the record when a message comes.
    #[inline(always)]
    unsafe fn post(&mut self, position: u32, sge: Sge<'_>) {
        let (record, counter) = (self.record, self.counter.wrapping_add(1));
        let to = self.list.wrapping_add(position as usize * STRIDE + SEGMENT).cast::<DataSeg>();
        self.counter = counter;
        // SAFETY: the caller names a free WQE of the list.
        unsafe {
            if sge.len != 0 {
                to.write(data_segment(&sge));
            } else {
                // To the NIC, a length of 0 means 2 GiB.
                cold();
                to.write(DataSeg { lkey: INVALID_LKEY.into(), ..Default::default() });
            }
        }
        barrier::to_device();
        // SAFETY: the record is within `memory`.
        unsafe { set_record(record, RCV_DBR, counter.into()) };
    }

    #[inline]
    fn release(&mut self, position: u32) {
        let link = self.tail as usize * STRIDE + offset_of!(SrqNextSeg, next_wqe_index);
        self.tail = position & (self.entries - 1);
        // SAFETY: an aligned field of a WQE of the list, which the NIC has not been given.
        unsafe { self.list.add(link).cast::<u16>().write((self.tail as u16).to_be()) };
    }

    fn cursor(&self, position: u32) -> Option<RingCursor> {
        let (len, next) = (self.bytes(), position as usize * STRIDE + SEGMENT);
        Some(RingCursor {
            format: Format::Mlx5Receive,
            ring: self.list,
            len,
            next,
            longest: SEGMENT,
        })
    }

    fn dump(&self, to: &mut Dump) {
        let Self { entries, counter, tail, .. } = self;
        // SAFETY: the record is within `memory`.
        let record = unsafe { get_record(self.record) }[RCV_DBR];
        to.line(format_args!(
            "mlx5 shared receive list: {entries} entries, {counter} written, last free {tail}, \
             doorbell record {record}"
        ));
        to.ring(&self.memory, self.list, self.bytes(), *tail as usize * STRIDE);
    }
}
