//! The GID entries from which a queue pair may send, and what its endpoint says about them.
//!
//! One IP address can be on several interfaces, such as a bond and an overlay above it. The table
//! then has an entry for each, and the right one is on the interface of the kernel's route to the
//! peer. The interfaces' MTUs may differ, and the peer must work out the same MTU as this end. So
//! the endpoint lists the address once, with the least MTU, and adds the routes that allow more.

use bellpull_base::log;

use super::endpoint::{MAX_ROUTE_MTUS, RouteMtu};
use super::gid_table::{GidTable, LocalGid};
use super::ip_routes::{self, IpRoute};
use super::{Device, EndpointAddress, Gid, GidEntry, Mtu, PathSettings, Port, interfaces};
use crate::Result;

#[derive(Clone, Copy, Debug)]
struct Source {
    entry: GidEntry,
    address: EndpointAddress,
}

#[derive(Debug)]
pub(super) struct Sources {
    usable: Vec<Source>,
    /// The port's empty GIDs, which a peer of the first release may choose.
    empty: Vec<Source>,
}

impl Sources {
    pub fn read(device: &Device, port: &Port, settings: &PathSettings) -> Result<Self> {
        let table = GidTable::read(device, port.number)?;
        let most = settings.mtu.map_or(port.mtu, |cap| cap.min(port.mtu));
        let source = |LocalGid { entry, prefix_len }| {
            let mtu = entry.interface.and_then(interfaces::mtu).map_or(most, |link| link.min(most));
            Source { entry, address: EndpointAddress { gid: entry.gid, prefix_len, mtu } }
        };
        let usable = table.usable(port, settings.gid.as_ref())?;
        let empty = table.empty.iter().filter(|entry| settings.gid.is_none() && entry.index < 255);
        Ok(Self {
            usable: usable.into_iter().map(source).collect(),
            empty: empty.map(|&entry| source(LocalGid { entry, prefix_len: 128 })).collect(),
        })
    }

    pub fn addresses(&self) -> Vec<EndpointAddress> {
        distinct(&self.usable)
    }

    pub fn empty_addresses(&self) -> Vec<EndpointAddress> {
        distinct(&self.empty)
    }

    /// The MTU of each route from each address whose interfaces differ in MTU.
    pub fn route_mtus(&self) -> Vec<RouteMtu> {
        let mut listed = Vec::new();
        for address in self.addresses() {
            let sources = self.with(address.gid);
            let is_uniform = sources.iter().all(|source| source.address.mtu == address.mtu);
            if is_uniform || address.gid.is_link_local() {
                continue;
            }
            match ip_routes::all(address.gid) {
                Ok(routes) => {
                    // Part of a routing table would mislead, and the least MTU is always safe.
                    let mtus = route_mtus(&address, &sources, &routes);
                    if listed.len() + mtus.len() <= MAX_ROUTE_MTUS {
                        listed.extend(mtus);
                    }
                }
                Err(cause) => log!(WARN, %cause, "cannot list the IP routes"),
            }
        }
        listed
    }

    /// The index of the entry that sends packets of `mtu` from `local` to `remote`.
    pub fn index(&self, local: Gid, remote: Gid, mtu: Mtu) -> Option<u8> {
        let mut sources = self.with(local);
        sources.retain(|source| source.address.mtu >= mtu);
        let first = sources.first()?;
        let has_choice = sources.iter().any(|it| it.entry.interface != first.entry.interface);
        // Every interface has a route to link-local addresses, so that route tells nothing.
        let interface = match has_choice && !remote.is_link_local() {
            true => ip_routes::interface_towards(local, remote).ok().flatten(),
            false => None,
        };
        let routed = sources.iter().find(|source| source.entry.interface == interface);
        routed.unwrap_or(first).entry.index.try_into().ok()
    }

    fn with(&self, gid: Gid) -> Vec<Source> {
        self.usable.iter().chain(&self.empty).filter(|it| it.entry.gid == gid).copied().collect()
    }
}

/// Each address once, with its widest subnet and its least MTU.
fn distinct(sources: &[Source]) -> Vec<EndpointAddress> {
    let mut addresses: Vec<EndpointAddress> = Vec::new();
    for &Source { address, .. } in sources {
        match addresses.iter_mut().find(|known| known.gid == address.gid) {
            Some(known) => {
                known.prefix_len = known.prefix_len.min(address.prefix_len);
                known.mtu = known.mtu.min(address.mtu);
            }
            None => addresses.push(address),
        }
    }
    addresses
}

/// The routes by the interfaces of `sources`, which all have `address`. With policy routing the
/// peer could not tell which route applies, so there are none.
fn route_mtus(address: &EndpointAddress, sources: &[Source], routes: &[IpRoute]) -> Vec<RouteMtu> {
    let mut listed: Vec<RouteMtu> = Vec::new();
    for &IpRoute { prefix, prefix_len, interface, is_policy } in routes {
        let mtu = match sources.iter().find(|source| source.entry.interface == interface) {
            Some(source) => source.address.mtu,
            None if interface.is_none() => address.mtu,
            None => continue,
        };
        if is_policy {
            return Vec::new();
        }
        if !listed.iter().any(|known| (known.prefix, known.prefix_len) == (prefix, prefix_len)) {
            listed.push(RouteMtu { source: address.gid, prefix, prefix_len, mtu });
        }
    }
    listed
}
