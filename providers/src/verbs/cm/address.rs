//! Which local IP address, and so which device, leads to a peer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs, UdpSocket};

use bellpull_base::{ErrorExt, error};

use super::refusal;
use crate::provider::cm::Place;
use crate::verbs::gid_table::GidTable;
use crate::verbs::{Device, Gid, GidEntry, LinkLayer, PathSettings, Port};
use crate::{Error, ErrorKind, Result};

/// The addresses that a name has. One of IPv4 that is written as IPv6 counts as IPv4.
pub(crate) fn look_up(name: impl ToSocketAddrs) -> Result<Vec<SocketAddr>> {
    let found = name.to_socket_addrs().map_err(|cause| {
        Error::os("resolve the address", cause).with_kind(ErrorKind::InvalidInput)
    })?;
    let mut addresses = Vec::from_iter(found);
    addresses.iter_mut().for_each(|address| address.set_ip(address.ip().to_canonical()));
    Ok(addresses)
}

/// Tries each address of `name` in turn. If all fail, the error is that of the first.
pub(super) fn first_that_works<T>(
    name: impl ToSocketAddrs,
    mut attempt: impl FnMut(SocketAddr) -> Result<T>,
) -> Result<T> {
    let mut first = None;
    for address in look_up(name)? {
        match attempt(address) {
            Ok(done) => return Ok(done),
            Err(error) => first.get_or_insert(error),
        };
    }
    Err(first.unwrap_or_else(|| error!(InvalidInput, "the name has no address")))
}

/// The address of `port` from which to reach `peer`.
///
/// Left to itself the kernel follows its routes, and with two NICs in one subnet those all lead to
/// the first. On InfiniBand it must be left to itself, as IPoIB's addresses are not GIDs.
pub(super) fn source(
    device: &Device,
    port: &Port,
    settings: &PathSettings,
    peer: SocketAddr,
) -> Result<Option<SocketAddr>> {
    if port.link_layer == LinkLayer::InfiniBand {
        return Ok(None);
    }
    let usable = GidTable::read(device, port.number)?.usable(port, settings.gid.as_ref())?;
    let entries: Vec<_> = usable.iter().map(|local| local.entry).collect();
    let suitable = || entries.iter().filter(|entry| can_reach(entry, peer));
    let routed = suitable().nth(1).and_then(|_| routed_source(peer).ok());
    let best = suitable().max_by_key(|entry| {
        let is_routed = routed.is_some_and(|routed| routed.ip() == entry.gid.ip());
        (is_routed, entry.gid.common_bits(peer.ip().into()))
    });
    let Some(&GidEntry { gid, interface, .. }) = best else {
        let has: Vec<_> = entries.iter().map(|entry| entry.gid.to_string()).collect();
        let (name, has, peer) = (device.name(), has.join(", "), peer.ip());
        return Err(error!(
            Unreachable,
            "none of the addresses of {name} ({has}) can reach {peer}"
        )
        .remedy("use an address on its network, even for a peer on this host"));
    };
    Ok(Some(match gid.ip() {
        IpAddr::V6(ip) if gid.is_link_local() => {
            SocketAddrV6::new(ip, 0, 0, interface.unwrap_or(0)).into()
        }
        ip => (ip, 0).into(),
    }))
}

fn can_reach(entry: &GidEntry, peer: SocketAddr) -> bool {
    let (ours, theirs) = (entry.gid.ip(), peer.ip());
    let is_in_scope = match peer {
        SocketAddr::V6(peer) if peer.ip().is_unicast_link_local() => {
            peer.scope_id() == 0 || entry.interface == Some(peer.scope_id())
        }
        _ => true,
    };
    (ours.is_ipv4(), ours.is_loopback(), entry.gid.is_link_local())
        == (theirs.is_ipv4(), theirs.is_loopback(), Gid::from(theirs).is_link_local())
        && is_in_scope
}

/// The source that the host's routes give for `peer`. Connecting a UDP socket sends nothing.
fn routed_source(peer: SocketAddr) -> std::io::Result<SocketAddr> {
    let any: IpAddr =
        if peer.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(peer)?;
    socket.local_addr()
}

/// Succeeds if the host's route to one of `addresses` leaves by `device`.
pub(crate) fn check_route(device: &Device, addresses: &[SocketAddr]) -> Result<()> {
    first_that_works(addresses, |peer| {
        let ip = peer.ip();
        let mut source = routed_source(peer)
            .map_err(|cause| Error::os(format_args!("find a route to {ip}"), cause))?;
        source.set_port(0);
        // Binding makes the connection manager name the device, on IPoIB as on Ethernet.
        let mut id = device.create_cm_id()?;
        match id.bind(source).and_then(|()| id.route()).map(|route| route.place) {
            Ok(Place::Port { .. }) => Ok(()),
            Err(cause) if !is_not_ours(&cause) => Err(refusal(device, "bind an address", cause)),
            _ => Err(error!(Unreachable, "the route to {ip} leaves from {}", source.ip())),
        }
    })
}

/// Whether a bind failed because no RDMA device has the address.
pub(super) fn is_not_ours(cause: &std::io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::EADDRNOTAVAIL))
}
