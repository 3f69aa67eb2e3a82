//! The keys to a guest's memory. A key is a 24-bit index, and below it a variant of 8 bits that
//! software changes so that a stale key opens nothing.

use std::collections::HashMap;

use bellpull_roce::{Access, Atomic, Denied, DmaTarget};

use super::{GuestMemory, PageList};
use crate::nic::{Holder, Permissions};

/// How a key's addresses become bus addresses.
#[derive(Clone, Debug, Default)]
pub(crate) enum Translation {
    /// They are bus addresses already.
    #[default]
    Physical,
    /// The key's start lies in the first page, as far in as it does in a page of that size.
    Pages(PageList),
}

/// What the chip holds at an index. Its fields are checked against each other at each access, so a
/// command may change them one by one.
#[derive(Clone, Debug, Default)]
pub(crate) struct Key {
    pub(crate) variant: u8,
    /// A key that is free, or has been invalidated, opens nothing.
    pub(crate) is_valid: bool,
    /// Whether it was made to be registered and invalidated by WQEs, and by a peer's send.
    pub(crate) is_fast: bool,
    pub(crate) pdn: u32,
    pub(crate) permissions: Permissions,
    pub(crate) start: u64,
    /// For the whole address space, a start of 0 and `u64::MAX`.
    pub(crate) len: u64,
    pub(crate) translation: Translation,
}

#[derive(Debug)]
pub(crate) struct GuestKeys {
    memory: GuestMemory,
    by_index: HashMap<u32, Key>,
    /// The page list of physical keys.
    identity: PageList,
}

impl GuestKeys {
    pub(crate) fn new(memory: GuestMemory) -> Self {
        let identity = PageList::new(63, vec![0, 1 << 63]).expect("2^63 bytes are a page size");
        Self { memory, by_index: HashMap::new(), identity }
    }

    pub(crate) fn memory(&self) -> &GuestMemory {
        &self.memory
    }

    pub(crate) fn insert(&mut self, index: u32, key: Key) {
        self.by_index.insert(index, key);
    }

    pub(crate) fn remove(&mut self, index: u32) -> Option<Key> {
        self.by_index.remove(&index)
    }

    /// What is at the index of `key`, whatever its variant and state.
    pub(crate) fn get(&self, key: u32) -> Option<&Key> {
        self.by_index.get(&(key >> 8))
    }

    pub(crate) fn get_mut(&mut self, key: u32) -> Option<&mut Key> {
        self.by_index.get_mut(&(key >> 8))
    }

    /// Whether any key, valid or not, is of this protection domain.
    pub(crate) fn has_any_of(&self, pdn: u32) -> bool {
        self.by_index.values().any(|key| key.pdn == pdn)
    }

    /// Invalidates a fast key of the holder's domain. It may be invalid already.
    pub(crate) fn invalidate(&mut self, by: Holder, key: u32) -> Result<(), Denied> {
        let is_it = |it: &&mut Key| it.is_fast && it.pdn == by.pdn && it.variant == key as u8;
        self.get_mut(key).filter(is_it).ok_or(Denied)?.is_valid = false;
        Ok(())
    }

    /// The same for a peer, which can name only a key that is open to peers.
    pub(crate) fn invalidate_for_peer(&mut self, by: Holder, key: u32) -> Result<(), Denied> {
        self.get(key).filter(|it| it.permissions.remote != Default::default()).ok_or(Denied)?;
        self.invalidate(by, key)
    }

    /// The pages that hold `len` bytes at `target` and the offset in them, if `by` may access them so.
    fn translate(
        &self,
        by: Holder,
        target: DmaTarget,
        len: usize,
    ) -> Result<(&PageList, u64), Denied> {
        let DmaTarget { address, key, access } = target;
        if by.reserved_lkey == Some(key) && matches!(access, Access::LocalRead | Access::LocalWrite)
        {
            return Ok((&self.identity, address));
        }
        let is_it = |it: &&Key| it.is_valid && it.pdn == by.pdn && it.variant == key as u8;
        let key = self.get(key).filter(is_it).ok_or(Denied)?;
        let Permissions { local_write, remote, .. } = key.permissions;
        let is_granted = match access {
            Access::LocalRead => true,
            Access::LocalWrite => local_write,
            Access::RemoteRead => remote.read,
            Access::RemoteWrite => remote.write,
            Access::RemoteAtomic => remote.atomic,
        };
        let offset = address.checked_sub(key.start).ok_or(Denied)?;
        let is_within = offset.checked_add(len as u64).is_some_and(|end| end <= key.len);
        let (pages, offset) = match &key.translation {
            Translation::Physical => (&self.identity, address),
            Translation::Pages(pages) => (pages, key.start % pages.page_size() + offset),
        };
        (is_granted && is_within && pages.holds(offset, len as u64))
            .then_some((pages, offset))
            .ok_or(Denied)
    }

    /// Like a NIC, this cannot tell whether the IOMMU will let the access through.
    pub(crate) fn check(&self, by: Holder, target: DmaTarget, len: u32) -> Result<(), Denied> {
        self.translate(by, target, len as usize).map(drop)
    }

    pub(crate) fn read(&self, by: Holder, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        let (pages, offset) = self.translate(by, target, to.len())?;
        Ok(pages.read(&self.memory, offset, to)?)
    }

    pub(crate) fn write(&self, by: Holder, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        if !matches!(target.access, Access::LocalWrite | Access::RemoteWrite) {
            return Err(Denied);
        }
        let (pages, offset) = self.translate(by, target, from.len())?;
        Ok(pages.write(&self.memory, offset, from)?)
    }

    pub(crate) fn atomic(
        &self,
        by: Holder,
        target: DmaTarget,
        atomic: Atomic,
        coherent: bool,
    ) -> Result<u64, Denied> {
        let target = DmaTarget { access: Access::RemoteAtomic, ..target };
        let (pages, offset) = self.translate(by, target, size_of::<u64>())?;
        Ok(self.memory.atomic(pages.address(offset, size_of::<u64>())?, atomic, coherent)?)
    }
}

#[cfg(test)]
mod tests {
    use bellpull_roce::Rights;

    use super::*;

    const BY: Holder = Holder { pdn: 7, reserved_lkey: None };
    const KEY: u32 = 0x1234;
    const START: u64 = 0xabc_0ff8;

    /// Sixteen bytes that peers may write: the last eight of page 2, and the first of page 0.
    fn keys() -> GuestKeys {
        let mut keys = GuestKeys::new(GuestMemory::flat(0x3000).0);
        let remote = Rights { write: true, ..Rights::default() };
        let key = Key {
            variant: KEY as u8,
            is_valid: true,
            is_fast: true,
            pdn: BY.pdn,
            permissions: Permissions { remote, ..Permissions::default() },
            start: START,
            len: 16,
            translation: Translation::Pages(PageList::new(12, vec![0x2000, 0]).unwrap()),
        };
        keys.insert(KEY >> 8, key);
        keys
    }

    #[test]
    fn a_key_needs_its_variant_domain_right_and_range() {
        let (mut keys, good) =
            (keys(), DmaTarget { address: START, key: KEY, access: Access::RemoteWrite });
        assert_eq!(keys.write(BY, good, &[[1; 8], [2; 8]].concat()), Ok(()));
        assert_eq!([0x2ff8, 0].map(|at| keys.memory().get(at)), [Ok([1u8; 8]), Ok([2; 8])]);
        for bad in [
            DmaTarget { key: KEY + 1, ..good },
            DmaTarget { address: START - 1, ..good },
            DmaTarget { address: START + 1, ..good },
            DmaTarget { address: u64::MAX, ..good },
            DmaTarget { access: Access::RemoteRead, ..good },
            DmaTarget { access: Access::LocalWrite, ..good },
        ] {
            assert_eq!(keys.check(BY, bad, 16), Err(Denied), "{bad:?}");
        }
        let stranger = Holder { pdn: 8, ..BY };
        assert_eq!(keys.check(stranger, good, 16), Err(Denied));
        assert_eq!(
            [keys.invalidate(stranger, KEY), keys.invalidate(BY, KEY + 1)],
            [Err(Denied); 2]
        );
        assert_eq!(keys.invalidate_for_peer(BY, KEY), Ok(()));
        assert_eq!(keys.check(BY, good, 16), Err(Denied));
    }

    #[test]
    fn the_reserved_lkey_is_for_the_privileged_and_is_no_rkey() {
        let (keys, kernel) = (keys(), Holder { reserved_lkey: Some(u32::MAX), ..BY });
        let local = DmaTarget { address: 0x1000, key: u32::MAX, access: Access::LocalWrite };
        assert_eq!(keys.write(kernel, local, &[9]), Ok(()));
        assert_eq!(keys.memory().get(0x1000), Ok(9u8));
        assert_eq!(keys.write(BY, local, &[9]), Err(Denied));
        let remote = DmaTarget { access: Access::RemoteWrite, ..local };
        assert_eq!(keys.write(kernel, remote, &[9]), Err(Denied));
    }
}
