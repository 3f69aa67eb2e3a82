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
    pools: Vec<BufferPool>,
    /// The pool that last had one.
    current: usize,
    total: usize,
    first: usize,
    most: usize,
}

impl Bounce {
    pub fn new(domain: &ProtectionDomain) -> Self {
        let class = |size, first, most| Class {
            size,
            pools: Vec::new(),
            current: 0,
            total: 0,
            first,
            most,
        };
        Self { domain: domain.clone(), small: class(SMALL, 4, 8192), large: class(LARGE, 2, 512) }
    }

    /// A buffer for the first of `len` bytes, or `None` until one comes back. A peer that is
    /// `empty_handed` takes a small one rather than wait for other peers.
    pub fn take(&mut self, len: usize, empty_handed: bool) -> Result<Option<Buffer>> {
        // Under a tight limit on locked memory there may be no large ones at all.
        let large = (len > SMALL).then(|| self.large.take(&self.domain).ok()).flatten();
        let large = large.filter(|large| large.is_some() || !empty_handed);
        let buffer = large.map_or_else(|| self.small.take(&self.domain), Ok)?;
        buffer
            .map(|mut buffer| buffer.set_len(len.min(buffer.capacity())).map(|()| buffer))
            .transpose()
    }
}

impl Class {
    /// Fails only if it has never had a buffer.
    fn take(&mut self, domain: &ProtectionDomain) -> Result<Option<Buffer>> {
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
}
