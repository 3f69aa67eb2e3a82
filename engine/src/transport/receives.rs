//! A rail's shared receive queue (SRQ), and the buffers that go round through it.

use bellpull_base::{ErrorExt, error};

use super::wr_id::WrId;
use crate::verbs::{Buffer, BufferPool, CompletionQueue, ProtectionDomain, SrqId, SrqOptions};
use crate::{ErrorKind, Result};

/// The gap between two buffers. At a stride that is a power of two, all short messages would land in the
/// same few sets of the CPU's caches.
const STAGGER: usize = 64;

/// A receive that a send has filled.
pub(crate) struct Arrival {
    /// Its length is still that of the receive, and it must be [posted again](super::Rail::post_receive).
    pub buffer: Buffer,
    pub len: u32,
    pub immediate: u32,
}

/// A buffer is always posted, or holds a message that has not been taken. One that is dropped instead
/// returns to its pool, where [`refill`](Self::refill) finds it.
pub(super) struct Receives {
    srq: SrqId,
    domain: ProtectionDomain,
    size: usize,
    depth: u32,
    pools: Vec<BufferPool>,
    made: u32,
}

impl Receives {
    /// An SRQ for up to `depth` buffers of `size` bytes. It has none yet.
    pub fn new(
        cq: &mut CompletionQueue,
        domain: &ProtectionDomain,
        depth: u32,
        size: usize,
    ) -> Result<Self> {
        let srq = create_srq(cq, domain, depth)?;
        Ok(Self { srq, domain: domain.clone(), size, depth, pools: Vec::new(), made: 0 })
    }

    pub fn srq(&self) -> SrqId {
        self.srq
    }

    /// Moves to a CQ that replaces a broken one.
    pub fn move_to(&mut self, cq: &mut CompletionQueue) -> Result<()> {
        self.srq = create_srq(cq, &self.domain, self.depth)?;
        Ok(())
    }

    /// Makes sure that there are `count` buffers. It never frees any.
    pub fn reserve(&mut self, cq: &mut CompletionQueue, count: u32) -> Result<()> {
        if count > self.depth {
            let (device, depth) = (self.domain.device().name(), self.depth);
            return Err(error!(
                Exhausted,
                "{device} has only {depth} shared receives for messages"
            )
            .remedy("close some peers, lower the buffers for messages, or use more workers"));
        }
        if count > self.made {
            // Each pool is an MR, so they grow by a part of what there is.
            let more = count.max(self.made + self.made / 4).min(self.depth) - self.made;
            self.pools.push(self.domain.create_buffers(more as usize, self.size + STAGGER)?);
            self.made += more;
        }
        self.refill(cq);
        Ok(())
    }

    pub fn refill(&mut self, cq: &mut CompletionQueue) {
        for pool in &self.pools {
            // A buffer that is refused goes back to its pool, so each is tried only once.
            for mut buffer in std::iter::from_fn(|| pool.take()).take(pool.available()) {
                buffer.set_len(self.size).expect("it was made longer");
                self.post(cq, buffer);
            }
        }
    }

    #[inline(always)]
    pub fn post(&self, cq: &mut CompletionQueue, buffer: Buffer) {
        if let Ok(mut srq) = cq.srq(self.srq) {
            // It is full only if the device has kept a receive that it will never complete.
            srq.post_receive(WrId::RECEIVE.0, buffer).ok();
        }
    }
}

fn create_srq(cq: &mut CompletionQueue, domain: &ProtectionDomain, depth: u32) -> Result<SrqId> {
    cq.create_srq(domain, &SrqOptions::with_depth(depth)).map_err(|error| match error.kind() {
        ErrorKind::InvalidInput => error.remedy("lower the worker's buffers for messages"),
        _ => error,
    })
}
