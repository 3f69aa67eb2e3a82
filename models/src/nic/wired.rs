//! A chip in a virtual machine. It is on a wire of Ethernet frames, reaches the guest's memory, and
//! leaves it to its firmware to choose keys and queue pair numbers.

use std::cell::{Ref, RefCell, RefMut};
use std::ops::{Deref, DerefMut};
use std::time::Instant;

use bellpull_roce::{QpStatus, Transport, Wire, WiredNic};

use super::{
    Carrier, Cause, Chip, GuestKeys, GuestMemory, Locked, Nic, Parts, Permissions, Refused, Rings,
};
use crate::ModelOptions;

/// The carrier of a chip that its one thread steps. A call from within a call is a bug, and panics.
#[derive(Debug)]
pub(crate) struct Wired<R: Rings>(RefCell<WiredNic<Chip<R>>>);

fn chip<R: Rings>(memory: &GuestMemory, options: &ModelOptions) -> Chip<R> {
    let mut chip = Chip::new(options);
    chip.keys.guest = Some(GuestKeys::new(memory.clone()));
    chip
}

impl<R: Rings> Nic<R, Wired<R>> {
    pub(crate) fn on_wire(wire: Wire, memory: &GuestMemory, options: &ModelOptions) -> Self {
        Self::new(Wired(WiredNic::new(chip(memory, options), wire).into()), false)
    }

    /// Forgets every queue and key, and writes nothing more for them.
    pub(crate) fn reset(&self, memory: &GuestMemory, options: &ModelOptions) {
        self.carrier.0.borrow_mut().reset(chip(memory, options));
    }

    /// See [`WiredNic::step`].
    pub(crate) fn step(&self) -> Option<Instant> {
        self.carrier.0.borrow_mut().step()
    }

    /// The port. Nothing else of the chip may be called while it is borrowed.
    pub(crate) fn wire(&self) -> RefMut<'_, Wire> {
        RefMut::map(self.carrier.0.borrow_mut(), |nic| &mut nic.wire)
    }

    /// Checks what a key is about to allow, against the model's variant.
    pub(crate) fn approve(&self, permissions: Permissions) -> Result<(), Refused> {
        self.carrier.enter().host().approve(permissions)
    }

    /// The keys, to read through them. Likewise borrowed.
    pub(crate) fn keys(&self) -> Ref<'_, GuestKeys> {
        Ref::map(self.carrier.0.borrow(), |nic| {
            nic.transport.host().keys.guest.as_ref().expect(HAS_KEYS)
        })
    }

    /// The keys, to change them. What has been written through them lands first.
    pub(crate) fn keys_mut(&self) -> RefMut<'_, GuestKeys> {
        RefMut::map(self.carrier.0.borrow_mut(), |nic| {
            nic.transport.host_mut().settled_keys().guest.as_mut().expect(HAS_KEYS)
        })
    }

    /// Adds a queue pair in the state RESET. Number 1 gets the management datagrams.
    pub(crate) fn create_qp(&self, qpn: u32, parts: Parts<R>) -> Result<(), Refused> {
        let mut nic = self.carrier.enter();
        let has_cqs =
            [parts.send_cqn, parts.recv_cqn].iter().all(|it| nic.host().cqs.contains_key(it));
        Cause::NoSuchObject.unless(has_cqs, "the queue pair names a CQ that does not exist")?;
        let slot = nic.host().pairs.vacant_key();
        match qpn {
            1 => nic.create_gsi_qp(slot, parts.depths()),
            _ => nic.create_qp(qpn, slot, parts.depths()),
        }?;
        nic.host_mut().add(qpn, parts);
        Ok(())
    }

    /// A queue pair's state and PSNs, if it exists.
    pub(crate) fn qp_status(&self, qpn: u32) -> Option<QpStatus> {
        self.carrier.enter().status(qpn).ok()
    }

    /// Moves a queue pair that has yet to work to another protection domain.
    pub(crate) fn set_pdn(&self, qpn: u32, pdn: u32) {
        let mut nic = self.carrier.enter();
        if let Some(&slot) = nic.host().slots.get(&qpn) {
            nic.host_mut().pairs[slot].parts.pdn = pdn;
        }
    }

    /// Changes a queue pair's rings, if it exists. This is no doorbell.
    pub(crate) fn change_qp<T>(&self, qpn: u32, change: impl FnOnce(&mut R) -> T) -> Option<T> {
        let mut nic = self.carrier.enter();
        let slot = *nic.host().slots.get(&qpn)?;
        Some(change(&mut nic.host_mut().pairs[slot].parts.rings))
    }
}

const HAS_KEYS: &str = "a wired chip is made with a guest's keys";

impl<R: Rings> Carrier<R> for Wired<R> {
    fn enter(&self) -> impl Locked<R> {
        Guard(self.0.borrow_mut())
    }
}

struct Guard<'a, R: Rings>(RefMut<'a, WiredNic<Chip<R>>>);

impl<R: Rings> Locked<R> for Guard<'_, R> {
    fn set_unplugged(&mut self, unplugged: bool) {
        self.0.wire.unplugged = unplugged;
    }
}

impl<R: Rings> Deref for Guard<'_, R> {
    type Target = Transport<Chip<R>>;

    fn deref(&self) -> &Self::Target {
        &self.0.transport
    }
}

impl<R: Rings> DerefMut for Guard<'_, R> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0.transport
    }
}

#[cfg(test)]
pub(crate) mod tests;
