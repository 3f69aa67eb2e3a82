//! What a vendor's firmware is to the server, and what it is given.

use std::io;
use std::rc::Rc;
use std::time::Instant;

use bellpull_roce::{Mac, Options, Wire};

use super::faults::Countdowns;
use super::{Identity, Interrupts, Port};
use crate::nic::{self, GuestMemory, Rings, Wired};
use crate::{Model, ModelOptions};

/// The silicon of a PCI device.
type Nic<R> = nic::Nic<R, Wired<R>>;

/// A PCI function. All that its methods are given comes from a guest, which is not trusted.
pub(crate) trait Function {
    type Rings: Rings;

    /// Starts it, at first and after each reset. The chip then has no queue and no key.
    fn power_on(slot: Slot<Self::Rings>) -> Self;

    fn identity(&self) -> Identity;

    /// A load from within a BAR, into zeroes. QEMU cuts accesses into pieces of up to 8 bytes.
    fn read(&mut self, bar: u8, offset: u64, to: &mut [u8]);

    /// A store within a BAR. It is posted, so the guest's memory may be further on by now.
    fn write(&mut self, bar: u8, offset: u64, from: &[u8]);

    /// An Ethernet frame that is not RoCE, whoever it is addressed to.
    fn receive(&mut self, frame: &[u8]);

    /// Runs its timers, after each access and each frame. Returns when it wants another step even
    /// if none comes. Events of the chip do not wait for this: their sinks deliver them at once.
    fn step(&mut self, now: Instant) -> Option<Instant>;

    /// The port has gone down, or come up.
    fn link_changed(&mut self, is_up: bool);
}

/// What a function is plugged into. It lasts through resets.
#[derive(Debug)]
pub(crate) struct Slot<R: Rings> {
    pub(crate) model: Model,
    pub(crate) options: Rc<ModelOptions>,
    /// The port's permanent address.
    pub(crate) mac: Mac,
    pub(crate) nic: Rc<Nic<R>>,
    pub(crate) memory: GuestMemory,
    pub(crate) interrupts: Interrupts,
    pub(super) countdowns: Rc<Countdowns>,
}

impl<R: Rings> Slot<R> {
    pub(crate) fn new(model: Model, options: &ModelOptions, port: Port) -> io::Result<Self> {
        let infiniband = options.infiniband && model == Model::Mlx5;
        let options = Rc::new(ModelOptions { infiniband, ..options.clone() });
        let mut link = Options::default();
        link.capture = options.capture.clone();
        (link.faults.seed, link.faults.loss) = (options.seed, options.loss);
        let (memory, interrupts, countdowns) = Default::default();
        let nic = Nic::on_wire(Wire::open(port.wire, port.mac, &link)?, &memory, &options).into();
        Ok(Self { model, options, mac: port.mac, nic, memory, interrupts, countdowns })
    }

    /// Counts a firmware command, and returns whether it is not one that is to fail.
    pub(crate) fn spares_command(&self) -> bool {
        self.countdowns.spares_command()
    }

    pub(super) fn reset(&self) {
        self.nic.reset(&self.memory, &self.options);
        self.nic.wire().macs = vec![self.mac];
    }
}

impl<R: Rings> Clone for Slot<R> {
    fn clone(&self) -> Self {
        Self {
            options: self.options.clone(),
            nic: self.nic.clone(),
            memory: self.memory.clone(),
            interrupts: self.interrupts.clone(),
            countdowns: self.countdowns.clone(),
            ..*self
        }
    }
}
