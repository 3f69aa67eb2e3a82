//! Which local IP address, and so which device, leads to a peer.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, ToSocketAddrs, UdpSocket};

use bellpull_base::{ErrorExt, error};

use super::refusal;
use crate::provider::cm::Place;
use crate::verbs::gid_table::GidTable;
use crate::verbs::{Device, Gid, GidEntry, LinkLayer, PathSettings, Port, PortState, port_choice};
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

/// The device's address from which to reach `peer`. Of equally good ones, that of `port` wins.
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
    let usable =
        |port: &Port| GidTable::read(device, port.number)?.usable(port, settings.gid.as_ref());
    let others = (1..=device.capabilities().ports)
        .filter(|&number| number != port.number && settings.device_port.is_none())
        .filter_map(|number| device.port(number).ok())
        .filter(|other| other.state == PortState::Active && other.link_layer == port.link_layer)
        .flat_map(|other| usable(&other).unwrap_or_default());
    let entries: Vec<_> = others.chain(usable(port)?).map(|local| local.entry).collect();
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

/// Whether a device leads to an address.
pub(crate) enum Way {
    /// The host's route leaves by it.
    Routed,
    /// The route does not, but the setting `gid` names an address of its own that may reach there.
    Named,
    Elsewhere(Error),
}

/// How `device` leads to one of `addresses`. It is an error if the route may leave by the device,
/// and its connection manager cannot be used.
pub(crate) fn way(
    device: &Device,
    settings: &PathSettings,
    addresses: &[SocketAddr],
) -> Result<Way> {
    let mut fault = None;
    let routed = first_that_works(addresses, |peer| {
        let ip = peer.ip();
        let mut source = routed_source(peer)
            .map_err(|cause| Error::os(format_args!("find a route to {ip}"), cause))?;
        source.set_port(0);
        match has(device, source) {
            Ok(true) => return Ok(()),
            Err(error) if may_have(device, source.ip()) => _ = fault.get_or_insert(error),
            _ => {}
        }
        Err(error!(Unreachable, "the route to {ip} leaves from {}", source.ip()))
    });
    let Err(elsewhere) = routed else { return Ok(Way::Routed) };
    fault.map_or(Ok(()), Err)?;
    if settings.gid.is_some() {
        let (port, _) = port_choice::best(device, settings)?;
        let has_source = |&peer| matches!(source(device, &port, settings, peer), Ok(Some(_)));
        if addresses.iter().any(has_source) {
            return Ok(Way::Named);
        }
    }
    Ok(Way::Elsewhere(elsewhere))
}

/// Whether `address` is the device's. Binding it makes the connection manager name its device, on
/// IPoIB as on Ethernet.
fn has(device: &Device, address: SocketAddr) -> Result<bool> {
    let mut id = device.create_cm_id()?;
    match id.bind(address).and_then(|()| id.route()) {
        Ok(route) => Ok(matches!(route.place, Place::Port { .. })),
        Err(cause) if is_not_ours(&cause) => Ok(false),
        Err(cause) => Err(refusal(device, "bind an address", cause)),
    }
}

/// What can be told of that with no connection manager. IPoIB's addresses are in no GID table.
fn may_have(device: &Device, ip: IpAddr) -> bool {
    (1..=device.capabilities().ports).filter_map(|number| device.port(number).ok()).any(|port| {
        match port.link_layer {
            LinkLayer::InfiniBand => !ip.is_loopback(),
            LinkLayer::Ethernet => {
                device.gids(port.number).is_ok_and(|all| all.iter().any(|it| it.gid.ip() == ip))
            }
        }
    })
}

/// Whether a bind failed because no RDMA device has the address.
pub(super) fn is_not_ours(cause: &std::io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::ENODEV | libc::EADDRNOTAVAIL))
}
