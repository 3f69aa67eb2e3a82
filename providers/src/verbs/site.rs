//! A queue pair's place on the network, and the ways that lead from there to its peers.

use std::fmt;
use std::time::Duration;

use bellpull_base::{ErrorExt, error, log, record};

use super::endpoint::{Extension, HidesHost};
use super::partition::Partitions;
use super::queue_pair::Blueprint;
use super::route::{self, Fit};
use super::sources::Sources;
use super::{Device, Endpoint, Gid, LinkLayer, Mtu, PathSettings, Port, Sender, port_choice};
use crate::Result;
use crate::provider::{AddressVector, GlobalRoute, Transport};

const MAX_24_BITS: u32 = 0xFF_FFFF;

/// How long the kernel may look for a peer's MAC address, unless the caller says otherwise.
pub(super) const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);

/// The path that a queue pair and its peer agreed on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Connection {
    /// This end's address.
    pub local: Gid,
    /// The peer's address.
    pub remote: Gid,
    /// The number of the peer's queue pair.
    pub remote_number: u32,
    /// The MTU.
    pub mtu: Mtu,
    pub(super) fit: Fit,
}

impl Connection {
    /// Why these addresses were chosen.
    pub fn reason(&self) -> impl fmt::Display + use<> {
        self.fit.reason()
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { local, remote, remote_number, mtu, .. } = self;
        write!(f, "{local} to queue pair {remote_number:#x} at {remote}, MTU {mtu}")
    }
}

/// The port and the addresses that a queue pair may use, as they were when it was created or reset.
pub(super) struct Site {
    pub settings: PathSettings,
    pub port: Port,
    pub sources: Sources,
    pub partitions: Partitions,
    /// Its number is 0 until the device has created the queue pair.
    pub endpoint: Endpoint,
}

impl Site {
    /// Chooses a port and reads its tables. This changes nothing on the device.
    pub fn survey(device: &Device, blueprint: &Blueprint) -> Result<Self> {
        let (capabilities, options) = (device.capabilities(), &blueprint.options);
        let settings = device.fill_path_settings(&options.path_settings);
        settings.check()?;
        if settings.udp_source_port.is_some() && !capabilities.udp_source_port {
            return Err(error!(Unsupported, "its kernel driver cannot set the UDP source port")
                .remedy("leave udp-source-port unset, and spread traffic over more queue pairs"));
        }
        let psn = match options.first_psn {
            Some(psn) => fits_24_bits("first_psn", psn)?,
            None => record::random()? as u32 & MAX_24_BITS,
        };
        let port = port_choice::for_queue_pair(device, &settings)?;
        let sources = Sources::read(device, &port, &settings)?;
        let mut partitions = Partitions::read(device, &port, &settings)?;
        if blueprint.init.transport == Transport::Ud {
            // It starts before any peer is known, and cannot change its key to suit one.
            partitions.keep_initial();
        }
        let extension = Extension {
            empty_addresses: sources.empty_addresses(),
            partition_keys: partitions.keys(),
            route_mtus: sources.route_mtus(),
            hides_host: HidesHost::undecided(),
        };
        let read_depth = settings.read_depth.unwrap_or(16).min(capabilities.max_read_depth).max(1);
        let endpoint = Endpoint {
            number: 0,
            psn,
            link_layer: port.link_layer,
            lid: port.lid,
            read_depth: 1 << read_depth.ilog2(),
            addresses: sources.addresses(),
            host: route::host_to_offer(device.host(), port.link_layer, &extension),
            incarnation: device.incarnation(),
            needs_global_route: port.needs_global_route,
            extension: Some(extension),
        };
        Ok(Self { settings, port, sources, partitions, endpoint })
    }

    /// Chooses the addresses and the MTU with which to reach `remote`.
    pub fn way_to(&self, remote: &Endpoint) -> Result<(Connection, AddressVector)> {
        let local = &self.endpoint;
        let route = route::choose(local, remote)?;
        let connection = Connection {
            local: route.local.gid,
            remote: route.remote.gid,
            remote_number: fits_24_bits("the peer's queue pair number", remote.number)?,
            mtu: route.local.mtu.min(route.remote.mtu),
            fit: route.fit,
        };
        let global = local.link_layer == LinkLayer::Ethernet
            || route.fit != Fit::SameSubnet
            || local.needs_global_route
            || remote.needs_global_route;
        if global && local.link_layer == LinkLayer::InfiniBand {
            warn_of_doubtful_grh(&connection);
        }
        let route = self.global_route(connection.local, connection.remote, connection.mtu);
        Ok((connection, self.vector(remote.lid, route.filter(|_| global))))
    }

    /// The way back to the sender of a datagram: from the address to which that was sent, and in
    /// the class in which it came.
    pub fn way_back(&self, sender: &Sender) -> Result<(Mtu, AddressVector)> {
        let (mtu, mut route) = self.route_back(sender)?;
        if let Some(route) = &mut route {
            route.traffic_class = self.settings.traffic_class.unwrap_or(sender.traffic_class);
        }
        let mut vector = self.vector(sender.lid, route);
        if self.port.link_layer == LinkLayer::InfiniBand {
            vector.service_level = self.settings.service_level.unwrap_or(sender.service_level);
        }
        // The address may be forged, so the kernel looks for its MAC address only once.
        vector.resolve_timeout = Duration::ZERO;
        Ok((mtu, vector))
    }

    fn route_back(&self, sender: &Sender) -> Result<(Mtu, Option<GlobalRoute>)> {
        let addresses = &self.endpoint.addresses;
        let Some((remote, local)) = sender.gid.zip(sender.addressed) else {
            if self.port.link_layer == LinkLayer::Ethernet {
                return Err(error!(InvalidInput, "the datagram came with no IP header"));
            }
            let mtu = addresses.first().map_or(self.port.mtu, |address| address.mtu);
            return Ok((mtu, None));
        };
        let own = addresses.iter().find(|address| address.gid == local).ok_or_else(|| {
            error!(
                Unreachable,
                "the datagram was sent to {local}, which the queue pair does not use"
            )
            .remedy("if the address is new, reset the queue pair; or else see its gid setting")
        })?;
        Ok((own.mtu, self.global_route(local, remote, own.mtu)))
    }

    /// `None` if `local` is none of its addresses.
    fn global_route(&self, local: Gid, remote: Gid, mtu: Mtu) -> Option<GlobalRoute> {
        Some(GlobalRoute {
            local_index: self.sources.index(local, remote, mtu)?,
            local,
            remote,
            traffic_class: self.settings.traffic_class.unwrap_or(0),
            flow_label: self.settings.flow_label(),
        })
    }

    fn vector(&self, remote_lid: u16, route: Option<GlobalRoute>) -> AddressVector {
        AddressVector {
            port: self.port.number,
            remote_lid,
            route,
            service_level: self.settings.service_level.unwrap_or(0),
            source_path_bits: 0,
            static_rate: 0,
            resolve_timeout: RESOLVE_TIMEOUT,
        }
    }
}

/// Logs why an InfiniBand connection with a global route header is likely to carry nothing.
fn warn_of_doubtful_grh(connection: &Connection) {
    if connection.local.lacks_guid() || connection.remote.lacks_guid() {
        log!(WARN, %connection, "an empty GID: upgrade the peer, or set gid at both ends");
    } else if connection.fit == Fit::Routed {
        log!(WARN, %connection, "the InfiniBand subnets differ, and no router is used");
    }
}

pub(super) fn fits_24_bits(name: &str, value: u32) -> Result<u32> {
    if value > MAX_24_BITS {
        return Err(error!(InvalidInput, "{name} is {value:#x}, which does not fit 24 bits"));
    }
    Ok(value)
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use bellpull_hw_specs::roce::Grh;

    use super::super::{CqOptions, DeviceOptions, QpOptions};
    use super::*;
    use crate::open_device;
    use crate::provider::Origin;

    #[test]
    fn a_reply_has_the_datagrams_class_unless_the_settings_name_one() -> Result<()> {
        let mut options = DeviceOptions::named("soft");
        options.address = Some((Ipv4Addr::LOCALHOST, 0).into());
        let device = open_device(&options, Vec::new())?;
        let (domain, mut cq) = (device.create_pd()?, device.create_cq(&CqOptions::default())?);
        let id = cq.create_datagram_qp(&domain, &QpOptions::default(), 1)?;
        let site = &mut cq.datagram_qp(id)?.0.site;
        let classes = |site: &Site, grh: Grh| {
            let sender = Sender::new(Origin::on_roce(5 << 24 | 7, 9), &grh);
            let (_, vector) = site.way_back(&sender).unwrap();
            (vector.service_level, vector.route.unwrap().traffic_class)
        };

        // Each header has the class 0x6B, whose low two bits are ECN on RoCE.
        let gid = Ipv4Addr::LOCALHOST.to_ipv6_mapped();
        let (mut ipv4, mut infiniband) = (Grh::roce(gid, gid, 32), Grh::infiniband(gid, gid, 32));
        ipv4.0[Grh::IPV4_START + 1] = 0x6B;
        infiniband.0[..2].copy_from_slice(&[0x66, 0xB0]);
        let mut ipv6 = infiniband;
        ipv6.0[6] = libc::IPPROTO_UDP as u8;
        assert_eq!([classes(site, ipv4), classes(site, ipv6)], [(0, 0x68); 2]);

        site.port.link_layer = LinkLayer::InfiniBand;
        assert_eq!(classes(site, infiniband), (5, 0x6B));
        (site.settings.service_level, site.settings.traffic_class) = (Some(2), Some(0));
        assert_eq!(classes(site, infiniband), (2, 0));
        Ok(())
    }
}
