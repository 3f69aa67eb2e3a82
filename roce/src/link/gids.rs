//! The host's addresses, as a GID table.

use std::io;
use std::net::{IpAddr, Ipv6Addr};

use bellpull_base::simulation::Simulation;
use nix::ifaddrs::getifaddrs;
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use super::kernel_socket;
use crate::Mtu;

/// An address that a device can send from. Its type is always RoCE v2.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LocalGid {
    /// The GID. An IPv4 address has the form `::ffff:a.b.c.d`.
    pub gid: Ipv6Addr,
    /// The index of its interface, or 0 if no interface claims it.
    pub ifindex: u32,
    /// The name of its interface.
    pub interface: String,
    /// The largest path MTU that its interface carries.
    pub mtu: Mtu,
}

pub(crate) fn to_gid(address: IpAddr) -> Ipv6Addr {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped(),
        IpAddr::V6(address) => address,
    }
}

/// The GIDs of a socket bound to `bound`. For `::` they are the addresses of all interfaces that
/// are up, IPv4 first; for `0.0.0.0`, the IPv4 ones; and otherwise just that address.
pub fn local_gids(bound: IpAddr) -> io::Result<Vec<LocalGid>> {
    let mut subnets = if Simulation::current().is_some() { Vec::new() } else { subnets()? };
    if bound.to_canonical().is_unspecified() {
        subnets.retain(|(local, _)| bound.to_canonical().is_ipv6() || is_ipv4(&local.gid));
        subnets.sort_by_key(|(local, _)| !is_ipv4(&local.gid));
        return Ok(subnets.into_iter().map(|(local, _)| local).collect());
    }
    // All of 127.0.0.0/8 can be bound, although the interface lists one address.
    let gid = to_gid(bound);
    let nearest = subnets
        .into_iter()
        .filter(|(local, mask)| local.gid & mask == gid & mask)
        .min_by_key(|(local, _)| local.gid != gid);
    Ok(vec![match nearest {
        Some((local, _)) => LocalGid { gid, ..local },
        None => LocalGid { gid, ifindex: 0, interface: String::new(), mtu: ethernet_mtu() },
    }])
}

pub(crate) fn is_ipv4(gid: &Ipv6Addr) -> bool {
    gid.to_ipv4_mapped().is_some()
}

fn ethernet_mtu() -> Mtu {
    Mtu::fitting(1500).unwrap_or(Mtu::MIN)
}

/// Each address of an interface that is up, with its netmask.
fn subnets() -> io::Result<Vec<(LocalGid, Ipv6Addr)>> {
    let up = getifaddrs()?.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let subnets = up.filter_map(|entry| {
        let [gid, mask] = [entry.address?, entry.netmask?].map(|address| {
            let ipv4 = address.as_sockaddr_in().map(|address| address.ip().to_ipv6_mapped());
            ipv4.or(address.as_sockaddr_in6().map(|address| address.ip()))
        });
        let (gid, mask) = (gid?, mask?);
        // An IPv4 address can carry a label, as in `eth0:1`.
        let interface = entry.interface_name.split(':').next()?.to_owned();
        let ifindex = if_nametoindex(interface.as_str()).ok()?;
        let mtu =
            kernel_socket::interface_mtu(&interface).map_or(Some(ethernet_mtu()), Mtu::fitting)?;
        Some((LocalGid { gid, ifindex, interface, mtu }, mask))
    });
    Ok(subnets.collect())
}
