//! Receive WQEs: a count, then the scatter list.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use bellpull_roce::RecvWqe;

use super::ring::{self, Ring, SEGMENT_WORDS};
use crate::Result;
use crate::sync::{AtomicBool, fence};
use crate::verbs::{QueueLimits, Sge};

#[derive(Debug)]
pub(super) struct ReceiveQueue {
    pub ring: Ring,
    /// Whether the queue pair has failed in a way that its owner may not have seen.
    flushing: AtomicBool,
}

impl ReceiveQueue {
    pub fn new(limits: &QueueLimits) -> Result<Self> {
        let stride = 1 + limits.receive_segments as usize * SEGMENT_WORDS;
        Ok(Self { ring: Ring::new(limits.receive_depth, stride)?, flushing: false.into() })
    }

    /// As the owner, posts a receive. Returns whether it needs a doorbell, to be flushed: a healthy
    /// queue pair finds it when a message comes.
    #[inline]
    pub fn post(&self, position: u32, segments: &[Sge<'_>]) -> bool {
        let entry = self.ring.entry(position);
        entry[0].store(segments.len() as u64, Relaxed);
        ring::write_segments(&entry[1..], segments);
        self.ring.publish(position.wrapping_add(1));
        // With the fence in `start_flushing`: the flush sees this receive, or we see the flag.
        fence(SeqCst);
        self.flushing.load(Relaxed)
    }

    /// As the device, describes a receive in `wqe`. Returns false if none is posted there.
    #[inline]
    pub fn read(&self, position: u32, wqe: &mut RecvWqe) -> bool {
        let Some([count, list @ ..]) = self.ring.published(position) else { return false };
        ring::read_segments(list, count.load(Relaxed) as usize, &mut wqe.sges);
        wqe.tag = position.into();
        true
    }

    pub fn reset(&self) {
        self.ring.publish(0);
        self.flushing.store(false, Relaxed);
    }

    /// As the device, asks for a doorbell with each receive that the coming flush may miss.
    pub fn start_flushing(&self) {
        self.flushing.store(true, Relaxed);
        fence(SeqCst);
    }
}
