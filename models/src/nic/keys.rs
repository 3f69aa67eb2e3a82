//! A chip's memory keys, whoever's memory they open.

use bellpull_roce::{Atomic, Denied, DmaTarget, Rights};

use super::GuestKeys;
use super::memory::Regions;

/// What a key allows, beyond local reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Permissions {
    pub(crate) local_write: bool,
    pub(crate) remote: Rights,
    /// Whether a write may pass earlier ones on PCIe.
    pub(crate) relaxed: bool,
}

/// Who presents a key.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Holder {
    pub(crate) pdn: u32,
    /// See [`Rings::reserved_lkey`](super::Rings::reserved_lkey).
    pub(crate) reserved_lkey: Option<u32>,
}

/// A chip in a guest has the guest's keys, and no regions.
#[derive(Debug, Default)]
pub(super) struct Keys {
    pub(super) regions: Regions,
    pub(super) guest: Option<GuestKeys>,
}

impl Keys {
    pub(super) fn is_relaxed(&self, key: u32) -> bool {
        match &self.guest {
            Some(guest) => guest.get(key).is_some_and(|key| key.permissions.relaxed),
            None => self.regions.relaxed.contains(&key),
        }
    }

    pub(super) fn check(&self, by: Holder, target: DmaTarget, len: u32) -> Result<(), Denied> {
        match &self.guest {
            Some(guest) => guest.check(by, target, len),
            None => self.regions.check(by.pdn, target, len),
        }
    }

    pub(super) fn read(&self, by: Holder, target: DmaTarget, to: &mut [u8]) -> Result<(), Denied> {
        match &self.guest {
            Some(guest) => guest.read(by, target, to),
            None => self.regions.read(by.pdn, target, to),
        }
    }

    pub(super) fn write(&self, by: Holder, target: DmaTarget, from: &[u8]) -> Result<(), Denied> {
        match &self.guest {
            Some(guest) => guest.write(by, target, from),
            None => self.regions.write(by.pdn, target, from),
        }
    }

    pub(super) fn atomic(
        &self,
        by: Holder,
        target: DmaTarget,
        atomic: Atomic,
        coherent: bool,
    ) -> Result<u64, Denied> {
        match &self.guest {
            Some(guest) => guest.atomic(by, target, atomic, coherent),
            None => self.regions.atomic(by.pdn, target, atomic, coherent),
        }
    }
}
