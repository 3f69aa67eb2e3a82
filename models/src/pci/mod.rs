//! Internal: a model as a PCI device, which QEMU reaches by vfio-user.
//!
//! ```text
//!   QEMU ── vfio_user ── server ──► Function: a vendor's firmware
//!                          │            │ Slot
//!                      ConfigSpace      ├─ Nic ── the silicon, and its wire
//!                                       ├─ GuestMemory
//!                                       └─ Interrupts
//! ```
//!
//! One thread does everything, and takes QEMU's messages in order.

mod config;
mod faults;
mod function;
mod interrupts;
pub(crate) mod offload;
mod server;
#[cfg(test)]
mod tests;
mod vfio_user;

use std::io;
use std::os::unix::net::{UnixDatagram, UnixListener};

pub(crate) use self::config::{Bar, Identity};
pub(crate) use self::function::{Function, Slot};
pub(crate) use self::interrupts::Interrupts;
use self::server::Server;
use crate::{Model, ModelOptions};

/// A NIC's one port.
#[derive(Debug)]
pub struct Port {
    /// Its permanent Ethernet address.
    pub mac: [u8; 6],
    /// A connected socket, which carries one Ethernet frame in each datagram. Without one, only
    /// loopback works.
    pub wire: Option<UnixDatagram>,
}

/// Serves the first client of `listener`, until it hangs up.
///
/// Faults are timed from when a driver first makes the device a bus master. A device cannot remove
/// itself, so `on_removal` is called when that is due. It must not wait for QEMU, which may be
/// waiting for the device.
pub fn serve(
    model: Model,
    options: &ModelOptions,
    port: Port,
    listener: UnixListener,
    mut on_removal: impl FnMut(),
) -> io::Result<()> {
    let setup = Setup { model, options, port, listener, on_removal: &mut on_removal };
    match model {
        Model::Mlx5 => setup.serve::<crate::mlx5::Firmware>(),
        Model::BnxtP5 | Model::BnxtP7 => setup.serve::<crate::bnxt::Firmware>(),
    }
}

/// The arguments of [`serve`].
struct Setup<'a> {
    model: Model,
    options: &'a ModelOptions,
    port: Port,
    listener: UnixListener,
    on_removal: &'a mut dyn FnMut(),
}

impl Setup<'_> {
    fn serve<F: Function>(self) -> io::Result<()> {
        let slot = Slot::new(self.model, self.options, self.port)?;
        let (client, _) = self.listener.accept()?;
        Server::<F>::new(slot, self.on_removal).run(vfio_user::Client::new(client)?)
    }
}
