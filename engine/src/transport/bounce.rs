//! Registered buffers through which slices are copied.

use crate::Result;
use crate::verbs::{Buffer, BufferPool, ProtectionDomain};

const SMALL: usize = 2 << 10;
const LARGE: usize = 128 << 10;

/// Two sizes of buffer, made as they are needed. A peer that stalls keeps its own, and the others
/// get new ones.
pub(super) struct Bounce {
    domain: ProtectionDomain,
    small: Class,
    large: Class,
}

struct Class {
    size: usize,
    /// The buffers that have come back from writes. They skip their pools, where each take and each
    /// return costs several atomic instructions.
    spare: Vec<Buffer>,
    pools: Vec<BufferPool>,
    /// The pool that last had one.
    current: usize,
    /// How many buffers it has made, how many its first pool has, and how many it may make.
    total: usize,
    first: usize,
    most: usize,
}

impl Bounce {
    pub fn new(domain: &ProtectionDomain) -> Self {
        let class = |size, first, most| Class {
            size,
            spare: Vec::new(),
            pools: Vec::new(),
            current: 0,
            total: 0,
            first,
            most,
        };
        Self { domain: domain.clone(), small: class(SMALL, 4, 8192), large: class(LARGE, 2, 512) }
    }

    /// A buffer for as many of `len` bytes as fit in one, or `None` until one comes back. A peer that
    /// is `empty_handed` holds none that could come back, so it takes a small one rather than wait
    /// for other peers' large ones.
    #[inline]
    pub fn take(&mut self, len: usize, empty_handed: bool) -> Result<Option<Buffer>> {
        let spare = if len > SMALL { &mut self.large.spare } else { &mut self.small.spare };
        let buffer = match spare.pop() {
            Some(buffer) => Some(buffer),
            None => self.take_from_pools(len, empty_handed)?,
        };
        let Some(mut buffer) = buffer else { return Ok(None) };
        buffer.set_len(len.min(buffer.capacity()))?;
        Ok(Some(buffer))
    }

    /// Keeps one of its buffers for the next [`take`](Self::take). Dropping one gives it back too.
    #[inline]
    pub fn keep(&mut self, buffer: Buffer) {
        let class = if buffer.capacity() > SMALL { &mut self.large } else { &mut self.small };
        class.spare.push(buffer);
    }

    #[inline(never)]
    fn take_from_pools(&mut self, len: usize, empty_handed: bool) -> Result<Option<Buffer>> {
        // Under a tight limit on locked memory there may be no large ones at all.
        let large = (len > SMALL).then(|| self.large.take(&self.domain).ok()).flatten();
        let large = large.filter(|large| large.is_some() || !empty_handed);
        large.map_or_else(|| self.small.take(&self.domain), Ok)
    }
}

impl Class {
    /// Fails only if it has never had a buffer.
    fn take(&mut self, domain: &ProtectionDomain) -> Result<Option<Buffer>> {
        if let Some(buffer) = self.spare.pop() {
            return Ok(Some(buffer));
        }
        for _ in 0..self.pools.len() {
            if let Some(buffer) = self.pools[self.current].take() {
                return Ok(Some(buffer));
            }
            self.current = (self.current + 1) % self.pools.len();
        }
        if self.total >= self.most {
            return Ok(None);
        }
        let count = self.total.max(self.first);
        match domain.create_buffers(count, self.size) {
            Ok(pool) => {
                (self.current, self.total) = (self.pools.len(), self.total + count);
                self.pools.push(pool);
                self.spare.reserve_exact(self.total);
                Ok(self.pools[self.current].take())
            }
            Err(error) if self.total == 0 => Err(error),
            Err(error) => {
                let buffers = self.total;
                crate::log!(WARN, %error, buffers, "making do with few bounce buffers");
                self.most = self.total;
                Ok(None)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verbs::{self, DeviceOptions};

    #[test]
    fn a_peer_that_holds_none_does_not_wait_for_those_that_hold_all() {
        let domain = verbs::open(&DeviceOptions::named("soft")).unwrap().create_pd().unwrap();
        let mut bounce = Bounce::new(&domain);
        let held = Vec::from_iter(std::iter::from_fn(|| bounce.take(LARGE, false).unwrap()));
        assert_eq!(held.len(), bounce.large.most);
        assert_eq!(bounce.take(LARGE, true).unwrap().map(|buffer| buffer.len()), Some(SMALL));
    }

    #[test]
    fn a_buffer_that_is_kept_is_the_next_of_its_size() {
        let domain = verbs::open(&DeviceOptions::named("soft")).unwrap().create_pd().unwrap();
        let mut bounce = Bounce::new(&domain);
        let taken = [100, LARGE].map(|len| bounce.take(len, true).unwrap().unwrap());
        let addresses = taken.each_ref().map(|buffer| buffer.as_ptr());
        taken.into_iter().for_each(|buffer| bounce.keep(buffer));
        for (len, address) in [SMALL, SMALL + 1].into_iter().zip(addresses) {
            let buffer = bounce.take(len, true).unwrap().unwrap();
            assert_eq!((buffer.as_ptr(), buffer.len()), (address, len));
        }
    }
}
