//! What the host's network stack knows about the addresses behind GIDs.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use nix::ifaddrs::getifaddrs;
use nix::sys::socket::SockaddrStorage;

use super::{EndpointAddress, Gid, Mtu};

/// What the kernel sets aside for headers when it derives an RDMA MTU (`iboe_get_mtu`).
const HEADERS: u32 = 96;

/// Finds the subnet and MTU of each GID. One that no interface has is a subnet of its own.
pub(super) fn describe(gids: &[Gid], port_mtu: Mtu) -> Vec<EndpointAddress> {
    let mut addresses: Vec<_> =
        gids.iter().map(|&gid| EndpointAddress { gid, prefix_len: 128, mtu: port_mtu }).collect();
    for interface in getifaddrs().into_iter().flatten() {
        let (Some(own), Some(mask)) = (ip(interface.address), ip(interface.netmask)) else {
            continue;
        };
        for address in addresses.iter_mut().filter(|address| address.gid.ip() == own) {
            address.prefix_len = match mask {
                IpAddr::V4(mask) => 96 + mask.to_bits().leading_ones() as u8,
                IpAddr::V6(mask) => mask.to_bits().leading_ones() as u8,
            };
            if let Some(link) = link_mtu(&interface.interface_name) {
                let fits = Mtu::within(link.saturating_sub(HEADERS)).unwrap_or(Mtu::MIN);
                address.mtu = fits.min(port_mtu);
            }
        }
    }
    addresses
}

fn ip(address: Option<SockaddrStorage>) -> Option<IpAddr> {
    let address = address?;
    let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
}

/// Asks by ioctl, because sysfs shows the namespace that mounted it and not the caller's.
fn link_mtu(name: &str) -> Option<u32> {
    let socket = UnixDatagram::unbound().ok()?;
    // SAFETY: `ifreq` is plain data, for which zero is valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.bytes().take(libc::IFNAMSIZ - 1)) {
        *to = from as libc::c_char;
    }
    // SAFETY: the request holds a terminated name, and on success the kernel fills `ifru_mtu`.
    unsafe {
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request);
        (status == 0).then(|| request.ifr_ifru.ifru_mtu.try_into().ok())?
    }
}

/// Identifies this thread's network stack: one boot of one machine, and one namespace. It is 0 if
/// /proc cannot tell.
pub(super) fn host_id() -> u64 {
    let id = || {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let boot = u128::from_str_radix(&boot.trim().replace('-', ""), 16).ok()?;
        let namespace = std::fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
        Some((boot >> 64) as u64 ^ boot as u64 ^ namespace)
    };
    id().unwrap_or(0)
}
