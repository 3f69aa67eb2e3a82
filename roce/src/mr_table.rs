//! The memory regions (MRs) of a software device, and its only way to registered memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::BuildHasherDefault;
use std::io;
use std::sync::atomic::{Ordering, fence};

use bellpull_base::{os, racy};

use crate::{Access, Atomic, Denied, DmaTarget, NumberHasher, Rights};

/// A range of memory, and who may do what to it.
#[derive(Clone, Copy, Debug)]
pub struct Mr {
    /// The protection domain of the queue pairs that may use it.
    pub domain: u32,
    /// Where this process has its first byte mapped.
    pub base: *mut u8,
    /// The address of that byte in WQEs and packets.
    pub iova: u64,
    /// The length in bytes.
    pub len: u64,
    /// Whether receives and the results of reads and atomics may land in it.
    pub local_write: bool,
    /// What peers may do.
    pub remote: Rights,
}

// SAFETY: the pointer is only followed through `racy`, which any thread may do at any time.
unsafe impl Send for Mr {}

/// The MRs of one device. Each has one key, which is both its lkey and its rkey.
#[derive(Debug, Default)]
pub struct MrTable {
    table: HashMap<u32, Mr, BuildHasherDefault<NumberHasher>>,
}

impl MrTable {
    /// Adds an MR, and returns its unpredictable key.
    ///
    /// # Safety
    ///
    /// Until the key is removed or the table dropped, the range must stay mapped for reading, and
    /// for writing if any right to write is given. While the device may write a byte, no Rust
    /// reference to it may be alive; while it may read one, no mutable one.
    pub unsafe fn insert(&mut self, mr: Mr) -> io::Result<u32> {
        loop {
            let key = os::random()? as u32;
            // Small keys have special meanings, such as the 0x100 that ends a list on mlx5.
            if (1 << 16..u32::MAX).contains(&key)
                && let Entry::Vacant(entry) = self.table.entry(key)
            {
                entry.insert(mr);
                return Ok(key);
            }
        }
    }

    /// Adds an MR under a key that was [removed](Self::remove), as a NIC does.
    ///
    /// # Safety
    ///
    /// As for [`insert`](Self::insert).
    pub unsafe fn reissue(&mut self, key: u32, mr: Mr) {
        self.table.insert(key, mr);
    }

    /// Removes an MR. Its memory is not touched again.
    pub fn remove(&mut self, key: u32) -> Option<Mr> {
        self.table.remove(&key)
    }

    /// Where `len` bytes at `target` are mapped, if a queue pair of `domain` may access them so.
    #[inline]
    pub fn translate(&self, domain: u32, target: DmaTarget, len: u64) -> Result<*mut u8, Denied> {
        let region = self.table.get(&target.key).ok_or(Denied)?;
        let granted = match target.access {
            Access::LocalRead => true,
            Access::LocalWrite => region.local_write,
            Access::RemoteRead => region.remote.read,
            Access::RemoteWrite => region.remote.write,
            Access::RemoteAtomic => region.remote.atomic,
        };
        let offset = target.address.checked_sub(region.iova).ok_or(Denied)?;
        let within = offset.checked_add(len).is_some_and(|end| end <= region.len);
        if granted && within && region.domain == domain {
            Ok(region.base.wrapping_add(offset as usize))
        } else {
            Err(Denied)
        }
    }

    /// Whether [`translate`](Self::translate) would succeed.
    #[inline]
    pub fn check(&self, domain: u32, target: DmaTarget, len: u32) -> Result<(), Denied> {
        self.translate(domain, target, len.into()).map(drop)
    }

    /// Fills `to` from registered memory.
    #[inline]
    pub fn read(&self, domain: u32, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        let from = self.translate(domain, target, to.len() as u64)?;
        // SAFETY: the range lies within an MR, and so is mapped for reading.
        unsafe { racy::read(from, to) };
        Ok(())
    }

    /// Copies `from` into registered memory, after all earlier writes: it may be their signal.
    #[inline]
    pub fn write(&self, domain: u32, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        if !matches!(target.access, Access::LocalWrite | Access::RemoteWrite) {
            return Err(Denied);
        }
        let to = self.translate(domain, target, from.len() as u64)?;
        fence(Ordering::Release);
        // SAFETY: the range lies within an MR with a right to write, so it is mapped for
        // writing and unreferenced.
        unsafe { racy::write(to, from) };
        Ok(())
    }

    /// Applies `atomic` with the CPU's own instructions, and returns what the word held.
    #[inline]
    pub fn atomic(&self, domain: u32, target: DmaTarget, atomic: Atomic) -> Result<u64, Denied> {
        let word = self.atomic_word(domain, target)?;
        // SAFETY: the word is aligned, and lies within an MR with a right to write.
        Ok(unsafe {
            match atomic {
                Atomic::FetchAdd(addend) => racy::fetch_add(word, addend),
                Atomic::CompareSwap { compare, swap } => racy::compare_swap(word, compare, swap),
            }
        })
    }

    /// Where the word of an atomic is mapped, if it is aligned and the MR grants atomics.
    #[inline]
    pub fn atomic_word(&self, domain: u32, target: DmaTarget) -> Result<*mut u64, Denied> {
        let target = DmaTarget { access: Access::RemoteAtomic, ..target };
        let word = self.translate(domain, target, 8)?.cast::<u64>();
        if word.is_aligned() { Ok(word) } else { Err(Denied) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOMAIN: u32 = 7;

    fn register(memory: *mut [u64; 8], iova: u64, remote: Rights) -> (MrTable, u32) {
        let base = memory.cast();
        let region = Mr { domain: DOMAIN, base, iova, len: 64, local_write: false, remote };
        let mut mrs = MrTable::default();
        // SAFETY: each test keeps `memory` alive, and borrows it only between accesses.
        let key = unsafe { mrs.insert(region) }.unwrap();
        (mrs, key)
    }

    proptest::proptest! {
        #[test]
        fn grants_exactly_the_range(
            iova in proptest::sample::select(&[0, 4096, u64::MAX - 63][..]),
            offset in -80i64..80,
            len in proptest::sample::select(&[1, 8, 63, 64, 65, u64::MAX - 3, u64::MAX][..]),
        ) {
            let mut memory = [0; 8];
            let (mrs, key) = register(&raw mut memory, iova, Rights::default());
            let address = iova.wrapping_add_signed(offset);
            let inside = offset >= 0 && offset as u128 + u128::from(len) <= 64;
            let expected = memory.as_mut_ptr().cast::<u8>().wrapping_offset(offset as isize);
            let found = mrs.translate(DOMAIN, DmaTarget { address, key, access: Access::LocalRead }, len);
            assert_eq!(found.ok(), inside.then_some(expected));
        }
    }

    #[test]
    fn needs_the_key_the_domain_and_the_right() {
        let mut memory = [0; 8];
        let (mut mrs, key) =
            register(&raw mut memory, 0, Rights { read: true, ..Rights::default() });
        let target = |access| DmaTarget { address: 0, key, access };
        assert_eq!(mrs.check(DOMAIN, target(Access::RemoteRead), 8), Ok(()));
        assert_eq!(mrs.check(DOMAIN + 1, target(Access::RemoteRead), 8), Err(Denied));
        for access in [Access::LocalWrite, Access::RemoteWrite, Access::RemoteRead] {
            assert_eq!(mrs.write(DOMAIN, target(access), &[1]), Err(Denied));
            assert_eq!(mrs.atomic(DOMAIN, target(access), Atomic::FetchAdd(1)), Err(Denied));
        }
        assert!(mrs.remove(key).is_some());
        assert_eq!(mrs.check(DOMAIN, target(Access::RemoteRead), 8), Err(Denied));
        assert_eq!(memory, [0; 8]);
    }

    #[test]
    fn an_atomic_needs_an_aligned_word() {
        let mut memory = [0; 8];
        let (mrs, key) = register(&raw mut memory, 0, Rights::ALL);
        let target = DmaTarget { address: 8, key, access: Access::RemoteAtomic };
        assert_eq!(mrs.atomic(DOMAIN, target, Atomic::FetchAdd(1)), Ok(0));
        assert_eq!(mrs.atomic(DOMAIN, target, Atomic::FetchAdd(0)), Ok(1));
        let misaligned = DmaTarget { address: 4, ..target };
        assert_eq!(mrs.atomic(DOMAIN, misaligned, Atomic::FetchAdd(1)), Err(Denied));
    }
}
