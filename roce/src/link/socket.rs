//! A UDP socket: the kernel's, or one on a simulation's network.
//!
//! The choice is made once, when the socket is bound. All that lies above it, the ICRC and the
//! packet capture included, is the same code in a simulation as on a real network.

use std::net::{SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, BorrowedFd};
use std::{io, iter};

use bellpull_base::simulation::Simulation;

use super::gids::to_gid;
use super::kernel_socket::{Arrival, DATAGRAM, KernelSocket, MAX_DATAGRAMS, Role};
use crate::Route;

/// The receive buffer that a simulated socket reports, from which the transport sizes its window.
const SIMULATED_BUFFER: usize = 1 << 16;

#[derive(Debug)]
pub enum Socket {
    Kernel(KernelSocket),
    /// An address in the simulation of the thread that bound it. Outside a simulation, it loses
    /// all that it sends and receives nothing.
    Simulated(SocketAddr),
}

impl Socket {
    /// Binds `address`, and asks for buffers of `buffer` bytes.
    pub fn bind(address: SocketAddr, role: Role, buffer: usize) -> io::Result<Self> {
        match Simulation::current() {
            None => KernelSocket::bind(address, role, buffer).map(Self::Kernel),
            Some(_) if address.port() == 0 && role != Role::Listen => {
                let port = 0x8000 | bellpull_base::os::random()? as u16;
                Ok(Self::Simulated(SocketAddr::new(address.ip(), port)))
            }
            Some(_) => Ok(Self::Simulated(address)),
        }
    }

    /// The address as bound. An IPv6 socket on `::` also carries IPv4.
    pub fn local(&self) -> SocketAddr {
        match self {
            Self::Kernel(socket) => socket.local,
            Self::Simulated(local) => *local,
        }
    }

    /// Whether one call can send several packets.
    pub fn can_segment(&self) -> bool {
        match self {
            Self::Kernel(socket) => socket.can_segment(),
            Self::Simulated(_) => true,
        }
    }

    /// The size of the receive buffer that was granted.
    pub fn buffer(&self) -> io::Result<usize> {
        match self {
            Self::Kernel(socket) => socket.buffer(),
            Self::Simulated(_) => Ok(SIMULATED_BUFFER),
        }
    }

    /// The descriptor that is readable while a datagram waits. A simulated socket needs none, since
    /// a sleep in a simulation ends when any packet arrives.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.kernel().map(AsFd::as_fd)
    }

    /// The kernel's socket, unless it is simulated. A simulated network refuses nothing.
    pub fn kernel(&self) -> Option<&KernelSocket> {
        match self {
            Self::Kernel(socket) => Some(socket),
            Self::Simulated(_) => None,
        }
    }

    /// Sends `bytes` as packets of `stride` bytes.
    #[inline]
    pub fn send(&self, route: &Route, bytes: &[u8], stride: usize) -> io::Result<()> {
        let port = match self {
            Self::Kernel(socket) => return socket.send(route, bytes, stride),
            Self::Simulated(local) => local.port(),
        };
        let source = SocketAddrV6::new(*route.source.ip(), port, 0, 0);
        if let Some(network) = Simulation::current() {
            bytes.chunks(stride).for_each(|packet| network.send(source, route.destination, packet));
        }
        Ok(())
    }

    /// Receives up to `most` datagrams, and hands each to `deliver`. Returns how many there were.
    #[inline]
    pub fn receive(
        &self,
        buffers: &mut [[u8; DATAGRAM]; MAX_DATAGRAMS],
        most: usize,
        mut deliver: impl FnMut(Arrival, &mut [u8]),
    ) -> usize {
        let destination = match self {
            Self::Kernel(socket) => return socket.receive(buffers, most, deliver),
            Self::Simulated(local) => SocketAddrV6::new(to_gid(local.ip()), local.port(), 0, 0),
        };
        let packets = iter::from_fn(|| Simulation::current()?.receive(destination)).take(most);
        packets.fold(0, |count, (source, mut packet)| {
            let len = packet.len();
            deliver(Arrival { source, destination, len, stride: len }, &mut packet);
            count + 1
        })
    }
}
