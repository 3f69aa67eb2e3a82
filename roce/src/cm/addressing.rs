//! How an IP address and a port lead to a software device.
//!
//! A host has one port 4791, and any number of devices, each on a UDP port of its own. So an ID
//! that binds port P also binds *UDP* port P, and a request is sent there. That gives rdma_cm's
//! ports the kernel's own bookkeeping: it picks a free one, refuses one that is taken, frees one
//! whose process dies, and tells a client at once when nobody listens. The request's LID and the
//! reply's source then tell each end the other's own port.
//!
//! rxe and NICs know only port 4791. A request for another host is therefore sent there if port P
//! refuses or stays silent, and a listener takes that port too where it is free.
//!
//! An emulated NIC lives on a loopback address of its own, yet stands in for the whole host. Its
//! listeners also bind whichever of its [aliases](crate::Options::aliases) are free, and a request
//! for any address of the host tries those in their order. If 127.0.0.1 is among them, it is open to
//! the host's other software devices, and so tries the very address that was named too.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6, UdpSocket};

use bellpull_base::log;
use bellpull_base::simulation::Simulation;
use bellpull_hw_specs::roce::UDP_PORT;

use super::{Error, Search};
use crate::link::{Lease, Udp, is_ipv4, local_gids, to_gid};
use crate::{LocalGid, Mtu};

/// The addresses of a device.
#[derive(Debug)]
pub(super) struct Addressing {
    /// What its socket is bound to, which may be a wildcard.
    bound: IpAddr,
    pub gids: Vec<LocalGid>,
    aliases: Vec<Ipv4Addr>,
    /// All of the host's. They are read once, since no queue pair moves during a call.
    host: Vec<LocalGid>,
    has_warned_of_stranger: bool,
}

/// How a destination is reached.
#[derive(Clone, Debug)]
pub struct Resolution {
    /// The address that the application knows itself by.
    pub source: IpAddr,
    /// The GID to send from. It is `source`, unless the device stands in for its host.
    pub gid: LocalGid,
    /// The path MTU.
    pub mtu: Mtu,
    places: Vec<SocketAddrV6>,
    is_within_host: bool,
}

impl Resolution {
    /// Opens the socket that requests leave from, and starts their search.
    pub(super) fn search(&self, udp: &mut Udp) -> Result<(Search, Lease), Error> {
        let failed = |cause| Error::Socket((self.gid.gid.to_canonical(), 0).into(), cause);
        let lease = udp.lease_prober(self.gid.gid, self.gid.ifindex).map_err(failed)?;
        let source = SocketAddrV6::new(self.gid.gid, lease.port(), 0, 0);
        let search = Search::new(source, &self.places, self.is_within_host);
        Ok((
            search.ok_or(Error::BadAddress("nobody can listen on port 0, or on RoCE's own"))?,
            lease,
        ))
    }
}

impl Addressing {
    pub fn new(bound: IpAddr, gids: Vec<LocalGid>, aliases: Vec<Ipv4Addr>) -> io::Result<Self> {
        let host = local_gids(Ipv6Addr::UNSPECIFIED.into())?;
        Ok(Self { bound, gids, aliases, host, has_warned_of_stranger: false })
    }

    /// Whether an address is one of this host's. In a simulation, each device is a host of its own.
    fn is_own(&self, ip: IpAddr) -> bool {
        !is_simulated() && (ip.is_loopback() || self.own_mtu(ip).is_some())
    }

    /// The MTU of this host's interface that has the address, if one does.
    fn own_mtu(&self, ip: IpAddr) -> Option<Mtu> {
        self.host.iter().find(|local| local.gid == to_gid(ip)).map(|local| local.mtu)
    }

    /// Whether an address is the GID of an emulated NIC, which means that one and not the host.
    fn names_a_nic(&self, ip: Ipv4Addr) -> bool {
        let own = self.gids.first().and_then(|local| local.gid.to_ipv4_mapped());
        own.is_some_and(|own| own.octets()[..2] == ip.octets()[..2])
    }

    /// Says so, once, if a search has gone past the nearest alias before `server` answered at `place`.
    pub fn warn_of_stranger(&mut self, place: SocketAddrV6, server: Ipv6Addr) {
        let Some((ip, &nearest)) = place.ip().to_ipv4_mapped().zip(self.aliases.first()) else {
            return;
        };
        if ip != nearest && !self.names_a_nic(ip) && !self.has_warned_of_stranger {
            self.has_warned_of_stranger = true;
            log!(
                WARN,
                "rdma_cm connects to port {} of the device at {}, which this emulation's parent did \
                 not start and which may be another job's; to be sure, give both ends one --job",
                place.port(),
                server.to_canonical()
            );
        }
    }

    fn stands_in_for_host(&self) -> bool {
        !self.aliases.is_empty()
    }

    fn gid(&self, ip: IpAddr) -> Option<&LocalGid> {
        self.gids.iter().find(|local| local.gid == to_gid(ip))
    }

    /// The GID that an address of ours stands for.
    pub fn translate(&self, ip: IpAddr) -> Result<&LocalGid, Error> {
        let standing_in =
            || self.gids.first().filter(|_| self.stands_in_for_host() && self.is_own(ip));
        self.gid(ip).or_else(standing_in).ok_or(Error::NotLocal(ip))
    }

    /// The GID that answers a MAD which came to `destination`. That need not be one itself, as all
    /// of 127.0.0.0/8 reaches a wildcard socket.
    pub fn answering(&self, destination: &Ipv6Addr) -> Option<&LocalGid> {
        let is_near = |local: &&LocalGid| {
            is_ipv4(&local.gid) == is_ipv4(destination) && local.gid.to_canonical().is_loopback()
        };
        let near =
            || self.gids.iter().find(is_near).filter(|_| destination.to_canonical().is_loopback());
        self.gid((*destination).into()).or_else(near)
    }

    /// Binds the UDP port that stands for `address`. Its port may be 0.
    pub fn claim(
        &self,
        udp: &mut Udp,
        mut address: SocketAddr,
        only_ipv6: bool,
    ) -> Result<Lease, Error> {
        let asked = address;
        if !self.bound.is_unspecified() || self.bound.is_ipv4() && address.ip().is_unspecified() {
            address = SocketAddr::new(self.bound, address.port());
            if let (SocketAddr::V6(address), Some(local)) = (&mut address, self.gids.first()) {
                address.set_scope_id(local.ifindex);
            }
        }
        let by_wildcard = asked.ip().is_unspecified();
        let in_use = Error::InUse { address: asked, by_wildcard, by_udp: true };
        if address.port() == UDP_PORT {
            return Err(in_use);
        }
        udp.lease(address, only_ipv6).map_err(|cause| match cause.kind() {
            io::ErrorKind::AddrInUse => in_use,
            _ => Error::Socket(address, cause),
        })
    }

    /// Binds the further sockets on which a listener can be asked, as far as they are free.
    pub fn advertise(&self, udp: &mut Udp, address: SocketAddr) -> Vec<Lease> {
        let mut leases = Vec::new();
        for &alias in &self.aliases {
            match udp.lease((alias, address.port()).into(), false) {
                Ok(lease) => leases.push(lease),
                Err(error) if Some(&alias) == self.aliases.first() => log!(
                    WARN, %error,
                    "a sibling of this job has port {} too, and will get the clients that are not \
                     under this emulation", address.port()
                ),
                Err(_) => {}
            }
        }
        // No packet of rxe or a NIC comes to a loopback address.
        let is_wanted = |local: &&LocalGid| {
            let ip = local.gid.to_canonical();
            let is_covered = address.ip().is_unspecified() && (address.is_ipv6() || ip.is_ipv4());
            !ip.is_loopback() && (is_covered || ip == address.ip())
        };
        for local in self.gids.iter().filter(is_wanted) {
            match udp.lease_well_known(local.gid, local.ifindex) {
                Ok(lease) => leases.extend(lease),
                Err(error) => log!(
                    INFO, %error,
                    "only software devices can reach the listener at {}, since port 4791 is not free",
                    local.gid.to_canonical()
                ),
            }
        }
        leases
    }

    /// Finds the way to `destination`, from `source` if that is not a wildcard.
    pub fn resolve(&self, source: IpAddr, destination: SocketAddr) -> Result<Resolution, Error> {
        let (ip, port) = (destination.ip(), destination.port());
        let is_within_host = self.is_own(ip) || self.gid(ip).is_some();
        if self.stands_in_for_host() {
            return self
                .resolve_as_host(source, destination)
                .filter(|_| is_within_host)
                .ok_or(Error::NoRoute(ip));
        }
        let gid = match source.is_unspecified() {
            true if self.bound.is_unspecified() => {
                route_to(destination).and_then(|it| self.gid(it))
            }
            true => self.gids.first(),
            false => Some(self.translate(source)?),
        };
        let leads_there = |local: &&LocalGid| {
            is_ipv4(&local.gid) == ip.is_ipv4()
                && (is_within_host || !local.gid.to_canonical().is_loopback() || is_simulated())
        };
        let gid = gid.filter(leads_there).ok_or(Error::NoRoute(ip))?;
        // On this host, every software device has bound the port itself, and rxe cannot be reached:
        // it holds port 4791 of every address, and so would get its own answers.
        let mut ports = vec![port];
        ports.extend((!is_within_host).then_some(UDP_PORT));
        ports.dedup();
        ports.retain(|&port| port != 0 && !(is_within_host && port == UDP_PORT));
        let places =
            ports.into_iter().map(|port| SocketAddrV6::new(to_gid(ip), port, 0, gid.ifindex));
        Ok(Resolution {
            source: gid.gid.to_canonical(),
            gid: gid.clone(),
            mtu: self.own_mtu(ip).map_or(gid.mtu, |mtu| mtu.min(gid.mtu)),
            places: places.collect(),
            is_within_host,
        })
    }

    fn resolve_as_host(&self, source: IpAddr, destination: SocketAddr) -> Option<Resolution> {
        let (gid, ip) = (self.gids.first()?, destination.ip());
        let own = gid.gid.to_ipv4_mapped()?;
        let mut ips = vec![own];
        ips.extend(&self.aliases);
        match ip {
            IpAddr::V4(ip) if self.names_a_nic(ip) => ips = vec![ip],
            IpAddr::V4(ip) if ips.contains(&Ipv4Addr::LOCALHOST) && !ips.contains(&ip) => {
                ips.push(ip)
            }
            _ => {}
        }
        let place = |ip: Ipv4Addr| SocketAddrV6::new(ip.to_ipv6_mapped(), destination.port(), 0, 0);
        let is_usable = ![0, UDP_PORT].contains(&destination.port());
        Some(Resolution {
            source: if source.is_unspecified() { ip } else { source },
            gid: gid.clone(),
            mtu: self.own_mtu(ip).map_or(gid.mtu, |mtu| mtu.min(gid.mtu)),
            places: ips.into_iter().filter(|_| is_usable).map(place).collect(),
            is_within_host: true,
        })
    }
}

fn is_simulated() -> bool {
    Simulation::current().is_some()
}

/// The source address that the kernel's routes choose. Connecting a UDP socket sends nothing.
fn route_to(destination: SocketAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(wildcard_like(destination)).ok()?;
    let mut destination = destination;
    destination.set_port(UDP_PORT);
    socket.connect(destination).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

/// Every address and any port, in the family of `address`.
pub(super) fn wildcard_like(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(_) => (Ipv4Addr::UNSPECIFIED, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::UNSPECIFIED, 0).into(),
    }
}
