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
#[cfg(test)]
pub(crate) mod heap;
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
/// Faults are timed from when a driver first makes the device a bus master. A device cannot take
/// itself off the bus, so removal is left to the caller.
pub fn serve(
    model: Model,
    options: &ModelOptions,
    port: Port,
    listener: UnixListener,
) -> io::Result<()> {
    match model {
        Model::Mlx5 => serve_as::<crate::mlx5::Firmware>(model, options, port, listener),
        Model::BnxtP5 | Model::BnxtP7 => {
            serve_as::<crate::bnxt::Firmware>(model, options, port, listener)
        }
    }
}

fn serve_as<F: Function>(
    model: Model,
    options: &ModelOptions,
    port: Port,
    listener: UnixListener,
) -> io::Result<()> {
    let slot = Slot::new(model, options, port)?;
    let (client, _) = listener.accept()?;
    Server::<F>::new(slot).run(vfio_user::Client::new(client)?)
}
