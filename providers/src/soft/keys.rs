//! Internal: the memory keys of a software device, and its only way to registered memory.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::BuildHasherDefault;
use std::io;
use std::sync::atomic::{Ordering, fence};

use bellpull_base::racy::{self, Word};
use bellpull_roce::{Access, Atomic, Denied, NumberHasher, Place, Rights};

/// A range of memory, and who may do what to it.
#[derive(Clone, Copy, Debug)]
pub struct Registration {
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
unsafe impl Send for Registration {}

/// The registrations of one device. One key serves as both local and remote key.
#[derive(Debug, Default)]
pub struct Keys {
    table: HashMap<u32, Registration, BuildHasherDefault<NumberHasher>>,
}

impl Keys {
    /// Adds a registration, and returns its unpredictable key.
    ///
    /// # Safety
    ///
    /// Until the key is removed or the table dropped, the range must stay mapped for reading, and
    /// for writing if any right to write is given. While the device may write a byte, no Rust
    /// reference to it may be alive; while it may read one, no mutable one.
    pub unsafe fn insert(&mut self, registration: Registration) -> io::Result<u32> {
        loop {
            let key = bellpull_base::os::random()? as u32;
            // Small keys have special meanings, such as the 0x100 that ends a list on mlx5.
            if (1 << 16..u32::MAX).contains(&key)
                && let Entry::Vacant(entry) = self.table.entry(key)
            {
                entry.insert(registration);
                return Ok(key);
            }
        }
    }

    /// Adds a registration under a key that was [removed](Self::remove), as a NIC does.
    ///
    /// # Safety
    ///
    /// As for [`insert`](Self::insert).
    pub unsafe fn reissue(&mut self, key: u32, registration: Registration) {
        self.table.insert(key, registration);
    }

    /// Removes a registration. Its memory is not touched again.
    pub fn remove(&mut self, key: u32) -> Option<Registration> {
        self.table.remove(&key)
    }

    /// Where `len` bytes at `place` are mapped, if a queue pair of `domain` may access them so.
    #[inline]
    pub fn translate(&self, domain: u32, place: Place, len: u64) -> Result<*mut u8, Denied> {
        let region = self.table.get(&place.key).ok_or(Denied)?;
        let granted = match place.access {
            Access::LocalRead => true,
            Access::LocalWrite => region.local_write,
            Access::RemoteRead => region.remote.read,
            Access::RemoteWrite => region.remote.write,
            Access::RemoteAtomic => region.remote.atomic,
        };
        let offset = place.address.checked_sub(region.iova).ok_or(Denied)?;
        let within = offset.checked_add(len).is_some_and(|end| end <= region.len);
        if granted && within && region.domain == domain {
            Ok(region.base.wrapping_add(offset as usize))
        } else {
            Err(Denied)
        }
    }

    /// Whether [`translate`](Self::translate) would succeed.
    #[inline]
    pub fn check(&self, domain: u32, place: Place, len: u32) -> Result<(), Denied> {
        self.translate(domain, place, len.into()).map(drop)
    }

    /// Fills `to` from registered memory.
    #[inline]
    pub fn read(&self, domain: u32, place: Place, to: &mut [u8]) -> Result<(), Denied> {
        let from = self.translate(domain, place, to.len() as u64)?;
        // SAFETY: the range lies within a registration, and so is mapped for reading.
        unsafe { racy::read(from, to) };
        Ok(())
    }

    /// Copies `from` into registered memory, after all earlier writes: it may be their signal.
    #[inline]
    pub fn write(&self, domain: u32, place: Place, from: &[u8]) -> Result<(), Denied> {
        if !matches!(place.access, Access::LocalWrite | Access::RemoteWrite) {
            return Err(Denied);
        }
        let to = self.translate(domain, place, from.len() as u64)?;
        fence(Ordering::Release);
        // SAFETY: the range lies within a registration with a right to write, so it is mapped for
        // writing and unreferenced.
        unsafe { racy::write(to, from) };
        Ok(())
    }

    /// Applies `atomic` with the CPU's own instructions, and returns what the word held.
    #[inline]
    pub fn atomic(&self, domain: u32, place: Place, atomic: Atomic) -> Result<u64, Denied> {
        let word = self.word(domain, place)?;
        // SAFETY: the word is aligned, and lies within a registration with a right to write.
        Ok(unsafe {
            match atomic {
                Atomic::FetchAdd(addend) => racy::fetch_add(word, addend),
                Atomic::CompareSwap { compare, swap } => racy::compare_swap(word, compare, swap),
            }
        })
    }

    /// Applies `atomic` as most NICs do, with a load and a store, and calls `between` in between.
    /// What the CPU does to the word meanwhile is lost.
    pub fn split_atomic(
        &self,
        domain: u32,
        place: Place,
        atomic: Atomic,
        between: impl FnOnce(),
    ) -> Result<u64, Denied> {
        let word = self.word(domain, place)?;
        // SAFETY: the word is aligned, and lies within a registration with a right to write.
        let original = unsafe { u64::load(word) };
        between();
        // SAFETY: as for the load; the registration cannot go while `self` is borrowed.
        unsafe { u64::store(word, atomic.apply(original)) };
        Ok(original)
    }

    #[inline]
    fn word(&self, domain: u32, place: Place) -> Result<*mut u64, Denied> {
        let place = Place { access: Access::RemoteAtomic, ..place };
        let word = self.translate(domain, place, 8)?.cast::<u64>();
        if word.is_aligned() { Ok(word) } else { Err(Denied) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DOMAIN: u32 = 7;

    fn register(memory: *mut [u64; 8], iova: u64, remote: Rights) -> (Keys, u32) {
        let base = memory.cast();
        let region =
            Registration { domain: DOMAIN, base, iova, len: 64, local_write: false, remote };
        let mut keys = Keys::default();
        // SAFETY: each test keeps `memory` alive, and borrows it only between accesses.
        let key = unsafe { keys.insert(region) }.unwrap();
        (keys, key)
    }

    proptest::proptest! {
        #[test]
        fn grants_exactly_the_range(
            iova in proptest::sample::select(&[0, 4096, u64::MAX - 63][..]),
            offset in -80i64..80,
            len in proptest::sample::select(&[1, 8, 63, 64, 65, u64::MAX - 3, u64::MAX][..]),
        ) {
            let mut memory = [0; 8];
            let (keys, key) = register(&raw mut memory, iova, Rights::default());
            let address = iova.wrapping_add_signed(offset);
            let inside = offset >= 0 && offset as u128 + u128::from(len) <= 64;
            let expected = memory.as_mut_ptr().cast::<u8>().wrapping_offset(offset as isize);
            let found = keys.translate(DOMAIN, Place { address, key, access: Access::LocalRead }, len);
            assert_eq!(found.ok(), inside.then_some(expected));
        }
    }

    #[test]
    fn needs_the_key_the_domain_and_the_right() {
        let mut memory = [0; 8];
        let (mut keys, key) =
            register(&raw mut memory, 0, Rights { read: true, ..Rights::default() });
        let place = |access| Place { address: 0, key, access };
        assert_eq!(keys.check(DOMAIN, place(Access::RemoteRead), 8), Ok(()));
        assert_eq!(keys.check(DOMAIN + 1, place(Access::RemoteRead), 8), Err(Denied));
        for access in [Access::LocalWrite, Access::RemoteWrite, Access::RemoteRead] {
            assert_eq!(keys.write(DOMAIN, place(access), &[1]), Err(Denied));
            assert_eq!(keys.atomic(DOMAIN, place(access), Atomic::FetchAdd(1)), Err(Denied));
        }
        assert!(keys.remove(key).is_some());
        assert_eq!(keys.check(DOMAIN, place(Access::RemoteRead), 8), Err(Denied));
        assert_eq!(memory, [0; 8]);
    }

    #[test]
    fn a_split_atomic_loses_the_cpus_update() {
        let mut memory = [0; 8];
        let (keys, key) = register(&raw mut memory, 0, Rights::ALL);
        let place = Place { address: 8, key, access: Access::RemoteAtomic };
        let cpu = || assert_eq!(keys.atomic(DOMAIN, place, Atomic::FetchAdd(100)), Ok(0));
        assert_eq!(keys.split_atomic(DOMAIN, place, Atomic::FetchAdd(1), cpu), Ok(0));
        assert_eq!(keys.atomic(DOMAIN, place, Atomic::FetchAdd(0)), Ok(1));
        let misaligned = Place { address: 4, ..place };
        assert_eq!(keys.atomic(DOMAIN, misaligned, Atomic::FetchAdd(1)), Err(Denied));
    }
}
