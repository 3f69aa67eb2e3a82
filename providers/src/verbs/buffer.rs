//! Private registered memory, which moves into a queue when it is posted.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::sync::Arc;

use bellpull_base::range::select;
use bellpull_base::{ErrorExt, error};
use bellpull_hw_specs::roce::Grh;
use crossbeam_queue::ArrayQueue;

use super::keepalive::UsedBy;
use super::registration::Mr;
use super::{Access, PostError, ProtectionDomain, Region, Sge, Source};
use crate::Result;
use crate::hint::cold;
use crate::provider::{Memory, Origin, Transport};

/// Buffers start on cache lines of their own.
const ALIGNMENT: usize = 64;

/// Equal buffers carved from one MR. Clones share them.
#[derive(Clone, Debug)]
pub struct BufferPool(Arc<Pool>);

#[derive(Debug)]
struct Pool {
    free: ArrayQueue<Box<Chunk>>,
    mr: Mr,
}

/// All that a post needs to know, behind one pointer, so that a buffer moves as one word.
#[derive(Debug)]
struct Chunk {
    start: *mut u8,
    len: u32,
    capacity: u32,
    lkey: u32,
    domain: u64,
    /// The bytes before `start` that are kept for a datagram's route header: 40, or else 0.
    headroom: u32,
    /// The buffer together with its headroom, worked out ahead of the post.
    receive_start: u64,
    receive_len: u32,
    receive_key: ReceiveKey,
    /// The sender of the last datagram that it received.
    origin: Origin,
    /// Set while the buffer is out of the pool.
    pool: Option<Arc<Pool>>,
}

/// A protection domain and a transport, in one word. A receive queue takes only the buffers that
/// have its own, and so checks both with one comparison.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ReceiveKey(u64);

impl ReceiveKey {
    #[inline(always)]
    pub fn new(domain: u64, transport: Transport) -> Self {
        Self(domain << 1 | u64::from(transport == Transport::Ud))
    }

    #[inline(always)]
    pub fn admit(self, buffer: &Buffer) -> Result<(), PostError> {
        if self == buffer.0.receive_key {
            return Ok(());
        }
        cold();
        Err(if self.0 >> 1 == buffer.0.domain {
            PostError::WrongPool
        } else {
            PostError::WrongDomain
        })
    }
}

// SAFETY: a chunk is the only way to its bytes, as a `Box<[u8]>` would be.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

impl BufferPool {
    pub(super) fn new(
        domain: &ProtectionDomain,
        count: usize,
        size: usize,
        transport: Transport,
    ) -> Result<Self> {
        let invalid = || {
            error!(InvalidInput, "cannot make {count} buffers of {size} bytes")
                .remedy("ask for at least one, of at least 1 byte and less than 4 GiB")
        };
        let headroom = if transport == Transport::Ud { Grh::LEN as u32 } else { 0 };
        let fits = |&capacity: &u32| (1..=u32::MAX - headroom).contains(&capacity);
        let capacity = u32::try_from(size).ok().filter(fits).ok_or_else(invalid)?;
        let gap = (headroom as usize).next_multiple_of(ALIGNMENT);
        let stride = gap + size.next_multiple_of(ALIGNMENT);
        let len = stride.checked_mul(count).filter(|&len| len > 0).ok_or_else(invalid)?;
        let region = Region::new(len)?;
        let address = region.as_ptr();
        // SAFETY: the memory is the whole region, of which no other handle remains.
        let mr =
            unsafe { Mr::new(domain, Memory::Host { address, len }, Some(region), Access::NONE) }?;
        let free = ArrayQueue::new(count);
        for index in 0..count {
            let start = address.wrapping_add(index * stride + gap);
            free.force_push(Box::new(Chunk {
                start,
                len: 0,
                capacity,
                lkey: mr.keys.lkey,
                domain: domain.0.id,
                headroom,
                receive_start: start.addr() as u64 - u64::from(headroom),
                receive_len: 0,
                receive_key: ReceiveKey::new(domain.0.id, transport),
                origin: Origin::default(),
                pool: None,
            }));
        }
        Ok(Self(Arc::new(Pool { free, mr })))
    }

    /// Takes a free buffer, if there is one. It has its full length, and whatever bytes it last
    /// held: zeroes at first.
    pub fn take(&self) -> Option<Buffer> {
        let mut chunk = self.0.free.pop().or_else(|| {
            self.0.mr.domain.0.deferred_free.sweep();
            self.0.free.pop()
        })?;
        chunk.set_len(chunk.capacity);
        chunk.pool = Some(self.0.clone());
        Some(Buffer(ManuallyDrop::new(chunk)))
    }

    /// How many buffers are free.
    pub fn available(&self) -> usize {
        self.0.mr.domain.0.deferred_free.sweep();
        self.0.free.len()
    }
}

/// Registered memory that is an ordinary slice, because nothing else can touch it.
///
/// Posting it gives it to the queue. Its completion hands it back, whatever the status, and so
/// does a refused post. Dropping it returns it to its pool.
pub struct Buffer(ManuallyDrop<Box<Chunk>>);

impl Buffer {
    /// The greatest length that it can have.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Sets how many bytes the slice has, and so how many a request uses. No byte changes.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<()> {
        select(..len, self.capacity()).map(|range| self.0.set_len(range.end as u32))
    }

    /// Makes it read-only, so that many requests can send it at once.
    pub fn freeze(self) -> FrozenBuffer {
        let used_by = UsedBy::new(self.0.domain);
        FrozenBuffer(Arc::new(Frozen { buffer: Some(self), used_by }))
    }

    #[inline(always)]
    pub(super) fn sge(&self) -> Sge<'static> {
        Sge::owned(self.0.start.addr() as u64, self.0.len, self.0.lkey)
    }

    #[inline(always)]
    pub(super) fn domain(&self) -> u64 {
        self.0.domain
    }

    /// As [`sge`](Self::sge), with the room for a route header if it has any.
    #[inline(always)]
    pub(super) fn receive_sge(&self) -> Sge<'static> {
        Sge::owned(self.0.receive_start, self.0.receive_len, self.0.lkey)
    }

    #[inline(always)]
    pub(super) fn set_origin(&mut self, origin: Origin) {
        self.0.origin = origin;
    }

    /// What came with the last datagram that it received, if it is made for datagrams.
    #[inline(always)]
    pub(super) fn envelope(&self) -> Option<(Origin, Grh)> {
        let Chunk { start, headroom, origin, .. } = **self.0;
        // SAFETY: the headroom is the buffer's own, and is as private as the bytes of its slice.
        let read = || unsafe { start.sub(Grh::LEN).cast::<[u8; Grh::LEN]>().read() };
        (headroom > 0).then(|| (origin, Grh(read())))
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the pool keeps these initialised bytes mapped. The device writes them only for a
        // request that owns the buffer, and their MR gives peers no rights.
        unsafe { std::slice::from_raw_parts(self.0.start, self.0.len as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and no other buffer overlaps this one.
        unsafe { std::slice::from_raw_parts_mut(self.0.start, self.0.len as usize) }
    }
}

impl Drop for Buffer {
    // The chunk is passed by value. If the call took the buffer's address, a completion that holds
    // a buffer could not stay in registers.
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        unsafe { ManuallyDrop::take(&mut self.0) }.give_back();
    }
}

impl Chunk {
    #[inline]
    fn set_len(&mut self, len: u32) {
        (self.len, self.receive_len) = (len, len + self.headroom);
    }

    #[inline(never)]
    fn give_back(mut self: Box<Self>) {
        // In a forked child the push could spin for ever, on a pop that another thread had begun.
        if let Some(pool) = self.pool.take()
            && !pool.mr.domain.0.deferred_free.is_inherited()
        {
            pool.free.force_push(self);
        }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} of {} bytes)", self.0.len, self.0.capacity)
    }
}

/// A [`Buffer`] that nobody can change, so that any number of requests may borrow it. It returns
/// to its pool when its clones are dropped and those requests have ended.
#[derive(Clone, Debug)]
pub struct FrozenBuffer(Arc<Frozen>);

#[derive(Debug)]
struct Frozen {
    /// Present until the drop.
    buffer: Option<Buffer>,
    used_by: UsedBy,
}

impl FrozenBuffer {
    /// A range of it, as data to write or send.
    #[inline(always)]
    pub fn source(&self, range: impl RangeBounds<usize>) -> Result<Source<'_>> {
        let range = select(range, self.len())?;
        let lkey = self.0.buffer.as_ref().map_or(0, |buffer| buffer.0.lkey);
        let address = (self.as_ptr().addr() + range.start) as u64;
        Ok(Source(Sge::borrowed(address, range.len(), lkey, &self.0.used_by)))
    }
}

impl Deref for FrozenBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.0.buffer.as_deref().unwrap_or_default()
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take()
            && let Some(pool) = buffer.0.pool.clone()
        {
            pool.mr.domain.0.deferred_free.release(&self.used_by, Box::new(buffer));
        }
    }
}
