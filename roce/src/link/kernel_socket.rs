//! One of the kernel's UDP sockets, and the system calls on it.
//!
//! The data path calls libc directly, because `nix` allocates for the control messages of each
//! send.

use std::ffi::c_int;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::{array, io, mem, ptr};

use bellpull_base::log;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrStorage, sockopt};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::gids::{is_ipv4, to_gid};
use crate::Route;

/// How many datagrams one call can receive. With receive offload, each is a whole batch.
pub const MAX_DATAGRAMS: usize = 4;
/// Room for any datagram.
pub const DATAGRAM: usize = 1 << 16;

/// Room for the packet of a MAD, which is all that a probing socket sends.
const PROBE: usize = 512;

/// `UDP_NO_CHECK6_RX` of `linux/udp.h`.
const ACCEPT_ZERO_CHECKSUM: c_int = 102;

#[derive(Debug)]
pub struct KernelSocket {
    fd: OwnedFd,
    /// The address as bound. An IPv6 socket on `::` also carries IPv4.
    pub local: SocketAddr,
}

/// Whether a socket is read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Listen,
    /// It only lends its port to outgoing packets, and other such sockets may share the port.
    SendOnly,
    /// It stands for a port of rdma_cm, and only requests come to it.
    Service {
        only_ipv6: bool,
    },
    /// Requests leave from it, and it hears when the network cannot deliver one.
    Probe,
}

/// A datagram in the receive buffer: packets of `stride` bytes, the last perhaps shorter.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub source: SocketAddrV6,
    pub destination: SocketAddrV6,
    pub len: usize,
    pub stride: usize,
}

/// A packet that the network could not deliver.
#[derive(Debug)]
pub struct Undelivered {
    pub destination: SocketAddrV6,
    pub errno: i32,
    /// As much of it as came back, which may be nothing.
    pub packet: Vec<u8>,
}

impl KernelSocket {
    /// Binds `address`, and asks for buffers of `buffer` bytes.
    pub fn bind(address: SocketAddr, role: Role, buffer: usize) -> io::Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
        let fd = socket::socket(family, SockType::Datagram, flags, None)?;
        let this = Self { fd, local: address };

        // Unconnected and unfragmented, IPv4 packets get the identification that the ICRC assumes.
        this.set(libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
        if address.is_ipv4() {
            this.set(libc::SOL_IP, libc::IP_PKTINFO, 1)?;
        } else {
            this.set(
                libc::SOL_IPV6,
                libc::IPV6_V6ONLY,
                (role == Role::Service { only_ipv6: true }).into(),
            )?;
            this.set(libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_DO)?;
            this.set(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
            // NICs and rxe leave checking to the ICRC.
            this.prefer(libc::SOL_UDP, ACCEPT_ZERO_CHECKSUM, 1);
        }
        let buffer = c_int::try_from(buffer).unwrap_or(c_int::MAX);
        this.prefer(libc::SOL_SOCKET, libc::SO_SNDBUF, buffer);
        match role {
            Role::Listen | Role::Service { .. } => {
                this.prefer(libc::SOL_SOCKET, libc::SO_RCVBUF, buffer);
                this.prefer(libc::SOL_UDP, libc::UDP_GRO, 1);
            }
            Role::SendOnly => {
                this.prefer(libc::SOL_SOCKET, libc::SO_RCVBUF, 0);
                this.set(libc::SOL_SOCKET, libc::SO_REUSEPORT, 1)?;
            }
            Role::Probe if address.is_ipv4() => this.set(libc::SOL_IP, libc::IP_RECVERR, 1)?,
            Role::Probe => this.set(libc::SOL_IPV6, libc::IPV6_RECVERR, 1)?,
        }

        socket::bind(this.fd.as_raw_fd(), &SockaddrStorage::from(address))?;
        let bound = UdpSocket::from(this.fd);
        Ok(Self { local: bound.local_addr()?, fd: bound.into() })
    }

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (fd, len) = (self.fd.as_raw_fd(), size_of::<c_int>() as libc::socklen_t);
        // SAFETY: the kernel reads `len` bytes, which is all of `value`.
        let result = unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) };
        if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }

    /// Sets an option that we can do without.
    fn prefer(&self, level: c_int, name: c_int, value: c_int) {
        if let Err(error) = self.set(level, name, value) {
            log!(DEBUG, level, name, %error, "a socket option was refused");
        }
    }

    /// Whether the kernel knows segmentation offload. One that does not would ignore the request,
    /// and send a batch as one datagram.
    pub fn can_segment(&self) -> bool {
        self.set(libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok()
    }

    /// The receive buffer that was granted. The kernel reports twice that, for its bookkeeping.
    pub fn buffer(&self) -> io::Result<usize> {
        Ok(socket::getsockopt(&self.fd, sockopt::RcvBuf)? / 2)
    }

    /// Sends `bytes` as packets of `stride` bytes.
    pub fn send(&self, route: &Route, bytes: &[u8], stride: usize) -> io::Result<()> {
        let (source, destination) = (route.source.ip(), route.destination);
        let mut control = Control::new();
        if self.local.ip().is_unspecified() {
            match source.to_ipv4_mapped() {
                Some(source) => {
                    let info = PacketInfo4 { ifindex: 0, local: source.octets(), header: [0; 4] };
                    control.push(libc::SOL_IP, libc::IP_PKTINFO, info);
                }
                None => {
                    let info = PacketInfo6 { address: source.octets(), ifindex: 0 };
                    control.push(libc::SOL_IPV6, libc::IPV6_PKTINFO, info);
                }
            }
        }
        match (c_int::from(route.traffic_class), is_ipv4(source)) {
            (0, _) => {}
            (class, true) => control.push(libc::SOL_IP, libc::IP_TOS, class),
            (class, false) => control.push(libc::SOL_IPV6, libc::IPV6_TCLASS, class),
        }
        if bytes.len() > stride {
            control.push(libc::SOL_UDP, libc::UDP_SEGMENT, stride as u16);
        }

        // An IPv6 socket takes an IPv4 address as it is.
        let mut name = Name::from(destination);
        let mut data =
            libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
        let message = message(&mut name, &mut data, &mut control);
        // SAFETY: the message points to `name`, `bytes` and `control` with their lengths, all of
        // which outlive the call, and the kernel only reads them.
        let sent = unsafe { libc::sendmsg(self.fd.as_raw_fd(), &message, 0) };
        if sent < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    /// Receives up to `most` datagrams, and hands each to `deliver`. Returns how many there were.
    pub fn receive(
        &self,
        buffers: &mut [[u8; DATAGRAM]; MAX_DATAGRAMS],
        most: usize,
        mut deliver: impl FnMut(Arrival, &mut [u8]),
    ) -> usize {
        let mut parts = buffers.each_mut().map(|buffer| {
            let data = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: DATAGRAM };
            (Name::default(), data, Control { len: Control::CAPACITY, ..Control::new() })
        });
        let mut messages = parts.each_mut().map(|(name, data, control)| libc::mmsghdr {
            msg_hdr: message(name, data, control),
            msg_len: 0,
        });
        let (fd, most) = (self.fd.as_raw_fd(), most.min(MAX_DATAGRAMS));
        // SAFETY: each of the `MAX_DATAGRAMS` messages points to a name, a buffer and control space of
        // its own with their lengths, all of which outlive the call and are valid as any bytes.
        let count =
            unsafe { libc::recvmmsg(fd, messages.as_mut_ptr(), most as _, 0, ptr::null_mut()) };
        // An error says that the socket is empty, or repeats what `next_refusal` tells in full.
        let count = usize::try_from(count).unwrap_or(0);

        for index in 0..count {
            let (message, (name, _, control)) = (&messages[index], &mut parts[index]);
            control.len = message.msg_hdr.msg_controllen as _;
            let len = message.msg_len as usize;
            let destination = control.destination().unwrap_or(to_gid(self.local.ip()));
            let stride = control.find::<c_int>(libc::SOL_UDP, libc::UDP_GRO);
            let arrival = Arrival {
                source: name.address(),
                destination: SocketAddrV6::new(destination, self.local.port(), 0, 0),
                len,
                stride: stride.map_or(len, |stride| stride as usize).max(1),
            };
            deliver(arrival, &mut buffers[index][..len]);
        }
        count
    }

    /// The next packet that a probing socket could not deliver.
    pub fn next_refusal(&self) -> Option<Undelivered> {
        let (mut name, mut control) =
            (Name::default(), Control { len: Control::CAPACITY, ..Control::new() });
        let mut packet = [0_u8; PROBE];
        let mut data = libc::iovec { iov_base: packet.as_mut_ptr().cast(), iov_len: PROBE };
        let mut message = message(&mut name, &mut data, &mut control);
        // SAFETY: the message points to `name`, `packet` and `control` with their lengths, which
        // outlive the call and are valid as any bytes.
        let len = unsafe { libc::recvmsg(self.fd.as_raw_fd(), &mut message, libc::MSG_ERRQUEUE) };
        let packet = packet.get(..usize::try_from(len).ok()?)?.to_vec();
        control.len = message.msg_controllen as _;
        // The errno opens `struct sock_extended_err`.
        let errno = control.find(libc::SOL_IP, libc::IP_RECVERR);
        let errno = errno.or_else(|| control.find(libc::SOL_IPV6, libc::IPV6_RECVERR));
        let errno = errno.unwrap_or(libc::EHOSTUNREACH);
        Some(Undelivered { destination: name.address(), errno, packet })
    }

    /// Keeps an earlier refusal from failing the next send. It can still be read.
    pub fn clear_error(&self) {
        socket::getsockopt(&self.fd, sockopt::SocketError).ok();
    }
}

impl AsFd for KernelSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The MTU of the interface with this name, in the caller's network namespace.
pub fn interface_mtu(name: &str) -> Option<u32> {
    let flags = SockFlag::SOCK_CLOEXEC;
    let fd = socket::socket(AddressFamily::Inet, SockType::Datagram, flags, None).ok()?;
    // SAFETY: `ifreq` is integers and raw pointers, for which zero is valid.
    let mut request: libc::ifreq = unsafe { mem::zeroed() };
    request.ifr_name = array::from_fn(|i| name.as_bytes().get(i).map_or(0, |&byte| byte as _));
    // SAFETY: this request reads and writes one `ifreq`.
    let result = unsafe { libc::ioctl(fd.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request) };
    // SAFETY: every byte of the union is initialised, and any bytes are an integer.
    (result == 0).then_some(unsafe { request.ifr_ifru.ifru_mtu } as u32)
}

fn message(name: &mut Name, data: &mut libc::iovec, control: &mut Control) -> libc::msghdr {
    // SAFETY: `msghdr` is integers and raw pointers, for which zero is valid.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_name = ptr::from_mut(name).cast();
    message.msg_namelen = size_of::<Name>() as _;
    message.msg_iov = data;
    message.msg_iovlen = 1;
    message.msg_control = control.words.as_mut_ptr().cast();
    message.msg_controllen = control.len as _;
    message
}

/// A `sockaddr_in6`, or a `sockaddr_in` and padding.
#[derive(Default)]
#[repr(C)]
struct Name {
    family: libc::sa_family_t,
    port: [u8; 2],
    /// For IPv6 this is the flow label.
    ipv4: [u8; 4],
    ipv6: [u8; 16],
    scope: u32,
}

const _: () = assert!(size_of::<Name>() == size_of::<libc::sockaddr_in6>());

impl From<SocketAddrV6> for Name {
    fn from(address: SocketAddrV6) -> Self {
        let name = Self { port: address.port().to_be_bytes(), ..Self::default() };
        match address.ip().to_canonical() {
            IpAddr::V4(ip) => Self { family: libc::AF_INET as _, ipv4: ip.octets(), ..name },
            IpAddr::V6(ip) => {
                let (ipv6, scope) = (ip.octets(), address.scope_id());
                Self { family: libc::AF_INET6 as _, ipv6, scope, ..name }
            }
        }
    }
}

impl Name {
    fn address(&self) -> SocketAddrV6 {
        let ip = match c_int::from(self.family) {
            libc::AF_INET => Ipv4Addr::from(self.ipv4).to_ipv6_mapped(),
            _ => Ipv6Addr::from(self.ipv6),
        };
        SocketAddrV6::new(ip, u16::from_be_bytes(self.port), 0, 0)
    }
}

/// `struct in_pktinfo`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PacketInfo4 {
    ifindex: u32,
    local: [u8; 4],
    header: [u8; 4],
}

/// `struct in6_pktinfo`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PacketInfo6 {
    address: [u8; 16],
    ifindex: u32,
}

/// `struct cmsghdr`. Its value follows, padded to a whole word.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ControlHeader {
    len: usize,
    level: c_int,
    kind: c_int,
}

/// Control messages, going either way.
struct Control {
    words: [usize; Self::CAPACITY / size_of::<usize>()],
    len: usize,
}

impl Control {
    /// Room for packet information and two integers, or for it and an error number.
    const CAPACITY: usize = 88;

    fn new() -> Self {
        Self { words: Default::default(), len: 0 }
    }

    fn push<T: IntoBytes + Immutable>(&mut self, level: c_int, kind: c_int, value: T) {
        let len = size_of::<ControlHeader>() + size_of::<T>();
        let room = &mut self.words.as_mut_bytes()[self.len..][..len];
        let (header, body) = room.split_at_mut(size_of::<ControlHeader>());
        header.copy_from_slice(ControlHeader { len, level, kind }.as_bytes());
        body.copy_from_slice(value.as_bytes());
        self.len += len.next_multiple_of(size_of::<usize>());
    }

    fn find<T: FromBytes>(&self, level: c_int, kind: c_int) -> Option<T> {
        let mut rest = self.words.as_bytes().get(..self.len)?;
        loop {
            let (header, body) = ControlHeader::read_from_prefix(rest).ok()?;
            if (header.level, header.kind) == (level, kind) {
                return Some(T::read_from_prefix(body).ok()?.0);
            }
            rest = rest.get(header.len.max(1).next_multiple_of(size_of::<usize>())..)?;
        }
    }

    /// The address that the packet was sent to.
    fn destination(&self) -> Option<Ipv6Addr> {
        let ipv6 = self.find::<PacketInfo6>(libc::SOL_IPV6, libc::IPV6_PKTINFO);
        ipv6.map(|info| info.address.into()).or_else(|| {
            let info = self.find::<PacketInfo4>(libc::SOL_IP, libc::IP_PKTINFO)?;
            Some(Ipv4Addr::from(info.header).to_ipv6_mapped())
        })
    }
}
