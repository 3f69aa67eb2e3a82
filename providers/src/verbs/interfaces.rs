//! What the host's network stack knows about the addresses behind GIDs.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;

use bellpull_base::ErrorExt;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::{if_indextoname, if_nametoindex};
use nix::sys::socket::SockaddrStorage;

use super::{Gid, Mtu};
use crate::{Error, Result};

/// What the kernel sets aside for headers when it derives an RDMA MTU (`iboe_get_mtu`).
const HEADERS: u32 = 96;

/// The IP addresses of the calling thread's network namespace.
#[derive(Debug, Default)]
pub(super) struct Interfaces(Vec<Assigned>);

#[derive(Debug)]
struct Assigned {
    gid: Gid,
    prefix_len: u8,
    /// The interface's name, unless the address was given a label of its own.
    label: String,
}

impl Interfaces {
    pub fn read() -> Result<Self> {
        let all = getifaddrs().map_err(|cause| Error::os("list the IP addresses", cause))?;
        let assigned = all.filter_map(|it| {
            let prefix_len = match ip(it.netmask)? {
                IpAddr::V4(mask) => 96 + mask.to_bits().leading_ones() as u8,
                IpAddr::V6(mask) => mask.to_bits().leading_ones() as u8,
            };
            Some(Assigned { gid: ip(it.address)?.into(), prefix_len, label: it.interface_name })
        });
        Ok(Self(assigned.collect()))
    }

    /// The prefix length of `gid`, if the interface at `index` has that address. Each namespace
    /// numbers its interfaces by itself, so the index alone does not show that a GID is ours.
    pub fn prefix_len(&self, index: u32, gid: Gid) -> Option<u8> {
        // The loopback interface lists 127.0.0.1, and has all of 127.0.0.0/8.
        let covers = |it: &&Assigned| {
            it.gid == gid
                || it.gid.ip().is_loopback() && it.gid.common_bits(gid) >= it.prefix_len.into()
        };
        // A label that names no interface leaves the address as the only evidence.
        let is_on_interface = |it: &&Assigned| index_of(&it.label).is_none_or(|own| own == index);
        self.0.iter().filter(covers).find(is_on_interface).map(|it| it.prefix_len)
    }
}

pub(super) fn index_of(name: &str) -> Option<u32> {
    if_nametoindex(name).ok()
}

pub(super) fn name_of(index: u32) -> Option<String> {
    if_indextoname(index).ok()?.into_string().ok().filter(|name| !name.is_empty())
}

/// The largest RDMA MTU whose packets fit the interface at `index`.
pub(super) fn mtu(index: u32) -> Option<Mtu> {
    let link = link_mtu(&name_of(index)?)?;
    Some(Mtu::within(link.saturating_sub(HEADERS)).unwrap_or(Mtu::MIN))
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
