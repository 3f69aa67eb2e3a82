//! A guest's NIC, and its place on the wire.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::time::Duration;
use std::{fmt, io};

/// Internal: the RDMA device of one guest.
#[derive(Debug)]
pub enum Nic {
    /// The kernel's Soft-RoCE.
    Rxe,
    /// A PCI device.
    Card(Card),
}

/// Internal: a PCI device that this process serves by vfio-user.
pub struct Card {
    /// Whose drivers the guest loads.
    pub vendor: Vendor,
    /// Whether its interface has an MTU of 9000, and not 1500.
    pub jumbo_frames: bool,
    /// How long after the command starts it is unplugged.
    pub removal: Option<Duration>,
    /// Is the device, for the QEMU that connects and until that hangs up.
    pub serve: Box<dyn FnOnce(Port, UnixListener) -> io::Result<()> + Send>,
}

/// Internal: a family of cards that share their drivers.
#[derive(Clone, Copy, Debug)]
pub enum Vendor {
    /// NVIDIA ConnectX.
    Mlx5,
    /// Broadcom Thor.
    Bnxt,
}

/// Internal: a card's Ethernet port.
#[derive(Debug)]
pub struct Port {
    /// Its address.
    pub mac: [u8; 6],
    /// Leads to the other guest, if there is one. Each datagram is a whole frame.
    pub wire: Option<UnixDatagram>,
}

impl Nic {
    pub(crate) fn card(&self) -> Option<&Card> {
        match self {
            Self::Rxe => None,
            Self::Card(card) => Some(card),
        }
    }

    /// The module that makes the network interface, and the one that makes the RDMA device.
    pub(crate) fn drivers(&self, has_peer: bool) -> [&'static str; 2] {
        match self.card().map(|card| card.vendor) {
            None => [if has_peer { "virtio_net" } else { "dummy" }, "rdma_rxe"],
            Some(Vendor::Mlx5) => ["mlx5_core", "mlx5_ib"],
            Some(Vendor::Bnxt) => ["bnxt_en", "bnxt_re"],
        }
    }

    /// The name of the RDMA device.
    pub(crate) fn device(&self) -> &'static str {
        self.card().map_or("rxe0", |card| card.vendor.device())
    }
}

impl Vendor {
    /// The name that Linux gives to the first such RDMA device.
    pub fn device(self) -> &'static str {
        match self {
            Self::Mlx5 => "mlx5_0",
            Self::Bnxt => "bnxt_re0",
        }
    }
}

impl fmt::Debug for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Card").field("vendor", &self.vendor).finish_non_exhaustive()
    }
}

/// Which of a run's guests one is. Its addresses follow from that.
#[derive(Clone, Copy)]
pub(crate) struct Station {
    pub index: u8,
    pub has_peer: bool,
}

impl Station {
    pub const ALONE: Self = Self { index: 0, has_peer: false };

    pub fn peer(self) -> Option<Self> {
        self.has_peer.then_some(Self { index: 1 - self.index, ..self })
    }

    pub fn mac(self) -> [u8; 6] {
        [0x02, 0, 0, 0, 0, self.index + 1]
    }

    pub fn ipv4(self) -> Ipv4Addr {
        Ipv4Addr::new(192, 0, 2, self.index + 1)
    }

    pub fn ipv6(self) -> Ipv6Addr {
        Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, u16::from(self.index) + 1)
    }

    /// What starts a line about this guest: nothing, if it is the only one.
    pub fn label(self) -> String {
        if self.has_peer { format!("guest {}: ", self.index) } else { String::new() }
    }
}
