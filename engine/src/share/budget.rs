//! How many of a process's mappings its peers' keys may take.
//!
//! Each mapped key has its own mapping, so that revoking it can blank that one alone. Linux allows
//! a process `vm.max_map_count` mappings, and at that limit it can neither allocate memory, start
//! a thread, nor blank a key. So keys leave a quarter of them to the rest of the program.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bellpull_base::os::Process;
use bellpull_base::{ErrorExt, error, limits};

use super::huge;
use crate::Result;
use crate::wire::Key;

/// The mappings that the keys of all this process's engines may be using, in the low half, and the
/// process's generation in the high half. A forked child inherits none of them, so it counts from
/// 0.
static USED: AtomicU64 = AtomicU64::new(0);

/// The right to make one key's mappings. Dropping it gives them back.
pub(super) struct MappingPermit {
    process: Process,
    count: u32,
}

impl MappingPermit {
    pub fn for_key(key: &Key) -> Result<Self> {
        // A range that may reach a huge page's size is aligned within a larger reservation, which
        // leaves an unused mapping on each side.
        let is_aligned = huge::size().is_some_and(|huge| key.len >= huge / 2);
        let count = if is_aligned { 3 } else { 1 } + u32::from(key.lock.is_some());
        let (process, limit) = (Process::current(), limits::max_map_count());
        let generation = process.generation();
        let budget = limit - limit / 4;
        let take = |word: u64| {
            let used = if (word >> 32) as u32 == generation { word as u32 } else { 0 } + count;
            (used as usize <= budget).then_some(u64::from(generation) << 32 | u64::from(used))
        };
        if USED.fetch_update(Relaxed, Relaxed, take).is_err() {
            return Err(error!(
                Exhausted,
                "keys have taken their {budget} of this process's {limit} mappings"
            )
            .remedy("drop some, or raise sysctl vm.max_map_count and start again"));
        }
        Ok(Self { process, count })
    }
}

impl Drop for MappingPermit {
    fn drop(&mut self) {
        if self.process.is_current() {
            USED.fetch_sub(self.count.into(), Relaxed);
        }
    }
}
