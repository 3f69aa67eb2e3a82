//! Choosing the pair of addresses for a connection.
//!
//! Each end runs this alone, with the roles swapped, and they must agree. So the choice depends
//! only on the two endpoints, and is symmetric in them. They may be of different releases, so
//! the ranking is part of the endpoint's format: a new rule can apply only where both endpoints
//! have the extension that announces it.

#[cfg(test)]
mod compatibility;
#[cfg(test)]
mod first_release;

use std::cmp::Reverse;

use bellpull_base::{ErrorExt, error};

use super::endpoint::Extension;
use super::{Endpoint, EndpointAddress, Gid, LinkLayer, Mtu};
use crate::{Error, Result};

/// How well two addresses suit each other, worst first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fit {
    Unproven,
    LinkLocal,
    Routed,
    SameSubnet,
    SameAddress,
    Loopback,
    /// rdma_cm chose them, so they are never ranked.
    Managed,
}

impl Fit {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Unproven => "nothing better matches",
            Self::LinkLocal => "the ends share only link-local addresses",
            Self::Routed => "they are the closest routable addresses",
            Self::SameSubnet => "they are in one subnet",
            Self::SameAddress | Self::Loopback => "the ends are on one host",
            Self::Managed => "rdma_cm chose them",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub local: EndpointAddress,
    pub remote: EndpointAddress,
    pub fit: Fit,
}

pub(super) fn choose(local: &Endpoint, remote: &Endpoint) -> Result<Route> {
    if local.link_layer != remote.link_layer {
        let (ours, theirs) = (local.link_layer, remote.link_layer);
        return Err(error!(Unreachable, "this port is on {ours:?} and the peer's on {theirs:?}")
            .remedy("name a device of the same kind at both ends"));
    }
    let is_known = local == remote || local.host != 0 && remote.host != 0;
    let one_host = is_known.then_some(local.host == remote.host);
    let are_extended = local.extension.is_some() && remote.extension.is_some();
    let listed = |end: &Endpoint| -> Vec<_> {
        match local.is_of_first_release() || remote.is_of_first_release() {
            true => end.packed_addresses().copied().collect(),
            false => end.addresses.clone(),
        }
    };
    let (mut ours, mut theirs) = (listed(local), listed(remote));
    // An IP address that two hosts both have, such as a container bridge's, leads to neither. An
    // InfiniBand GID is the port's, so two containers that have the same one share that port.
    if one_host == Some(false) && !(are_extended && local.link_layer == LinkLayer::InfiniBand) {
        let shared: Vec<_> = ours.extract_if(.., |address| lists(&theirs, address)).collect();
        theirs.retain(|address| !lists(&shared, address));
    }
    let routes = ours.iter().flat_map(|&ours| {
        theirs.iter().filter_map(move |&theirs| {
            let fit = match local.link_layer {
                LinkLayer::Ethernet => ethernet_fit(&ours, &theirs, one_host)?,
                LinkLayer::InfiniBand if ours.gid.common_bits(theirs.gid) >= 64 => Fit::SameSubnet,
                LinkLayer::InfiniBand => Fit::Routed,
            };
            Some(Route { local: ours, remote: theirs, fit })
        })
    });
    // Two ends that both have the same two addresses could use them either way round. So the ends
    // are put in an order that both can work out, and the first one's preference decides.
    let identity = |end: &Endpoint| (end.incarnation, end.host, end.number, end.psn);
    let leads = identity(local) < identity(remote);
    let best = routes.max_by_key(|route| {
        let (a, b) = (route.local.gid, route.remote.gid);
        let mtu = route.local.mtu.min(route.remote.mtu);
        let pair = Reverse(((a.min(b), a.max(b)), if leads { a } else { b }));
        (route.fit, a.ip().is_ipv4(), a.common_bits(b), pair, mtu)
    });
    let mut route = best.ok_or_else(|| unreachable(local, remote))?;
    if are_extended {
        route.local.mtu = mtu_towards(local, &route.local, route.remote.gid);
        route.remote.mtu = mtu_towards(remote, &route.remote, route.local.gid);
    }
    Ok(route)
}

/// The host that an endpoint names. On InfiniBand it serves only to make the first release discard
/// empty GIDs. With none to list it is left unknown, so that the release connects to this end from
/// another container on the same port.
pub(super) fn host_to_offer(host: u64, link_layer: LinkLayer, extension: &Extension) -> u64 {
    let is_needless = link_layer == LinkLayer::InfiniBand && extension.empty_addresses.is_empty();
    if is_needless { 0 } else { host }
}

/// The final form of `local`, for a connection to `remote`. Unless it has been packed already, it
/// hides its host from a peer of the first release on the same NIC.
///
/// That release lists the NIC's whole GID table. It takes another container for another host, and
/// then discards the GIDs that both ends list. It discards none if our host is unknown. But an
/// endpoint cannot always hide its host, as the same release relies on it to avoid empty GIDs
/// between hosts, and other containers' GIDs within one.
pub(super) fn answer(local: &Endpoint, remote: &Endpoint) -> Endpoint {
    local.finalized(remote.is_of_first_release() && shares_nic(local, remote))
}

/// Whether `remote`, which is of the first release, lists the GID table of `local`'s NIC.
fn shares_nic(local: &Endpoint, remote: &Endpoint) -> bool {
    let lists_ours = local.addresses.iter().all(|ours| lists(&remote.addresses, ours));
    // The release gives a prefix of 128 bits to an address that its own namespace lacks.
    let is_foreign_there = |ours: &EndpointAddress| {
        let as_foreign = |it: &EndpointAddress| (it.gid, it.prefix_len) == (ours.gid, 128);
        ours.prefix_len < 128 && remote.addresses.iter().any(as_foreign)
    };
    lists_ours
        && match local.link_layer {
            LinkLayer::InfiniBand => true,
            LinkLayer::Ethernet => {
                local.host != remote.host && local.addresses.iter().any(is_foreign_there)
            }
        }
}

fn lists(addresses: &[EndpointAddress], address: &EndpointAddress) -> bool {
    addresses.iter().any(|listed| listed.gid == address.gid)
}

/// The MTU of the most specific route that `end` lists from `address` to `peer`, or else the
/// address's own.
fn mtu_towards(end: &Endpoint, address: &EndpointAddress, peer: Gid) -> Mtu {
    let routes = end.extension.iter().flat_map(|extension| &extension.route_mtus);
    let matching = routes.filter(|route| {
        route.source == address.gid && route.prefix.common_bits(peer) >= route.prefix_len.into()
    });
    matching.max_by_key(|route| route.prefix_len).map_or(address.mtu, |route| route.mtu)
}

fn unreachable(local: &Endpoint, remote: &Endpoint) -> Error {
    let (ours, theirs) = (list(local), list(remote));
    let error = error!(
        Unreachable,
        "none of the local addresses ({ours}) can reach any of the peer's ({theirs})"
    );
    let lists_ours = local.addresses.iter().all(|ours| lists(&remote.addresses, ours));
    error.remedy(match local.link_layer {
        LinkLayer::InfiniBand if lists_ours && remote.is_of_first_release() => {
            "if the peer is in another container on this port, upgrade it or set gid to 0 here"
        }
        LinkLayer::Ethernet if lists_ours && remote.is_of_first_release() => {
            "if the peer is in another container on this NIC, upgrade it or set its gid to its own \
             address; otherwise give each host an address of its own"
        }
        LinkLayer::InfiniBand => "give each port a GID",
        LinkLayer::Ethernet => "give both interfaces an address of the same IP version",
    })
}

fn ethernet_fit(a: &EndpointAddress, b: &EndpointAddress, one_host: Option<bool>) -> Option<Fit> {
    let (x, y) = (a.gid.ip(), b.gid.ip());
    if x.is_ipv4() != y.is_ipv4() || x.is_loopback() != y.is_loopback() {
        return None;
    }
    if x.is_loopback() || x == y {
        return match one_host {
            Some(false) => None,
            None => Some(Fit::Unproven),
            Some(true) if x.is_loopback() => Some(Fit::Loopback),
            Some(true) if a.gid.is_link_local() => Some(Fit::LinkLocal),
            Some(true) => Some(Fit::SameAddress),
        };
    }
    let shared = a.gid.common_bits(b.gid);
    Some(match (a.gid.is_link_local(), b.gid.is_link_local()) {
        (true, true) => Fit::LinkLocal,
        (true, false) | (false, true) => Fit::Unproven,
        _ if shared >= a.prefix_len.max(b.prefix_len).into() => Fit::SameSubnet,
        _ => Fit::Routed,
    })
}

fn list(end: &Endpoint) -> String {
    let gids: Vec<_> = end.addresses.iter().map(|address| address.gid.to_string()).collect();
    if gids.is_empty() { "none".to_owned() } else { gids.join(", ") }
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;
    use proptest::sample::subsequence;

    use super::*;

    pub(super) fn end(host: u64, addresses: &[&str]) -> Endpoint {
        let addresses = addresses.iter().map(|text| {
            let (ip, prefix) = text.split_once('/').unwrap();
            let ip: IpAddr = ip.parse().unwrap();
            let prefix_len = prefix.parse::<u8>().unwrap() + if ip.is_ipv4() { 96 } else { 0 };
            EndpointAddress { gid: ip.into(), prefix_len, mtu: Mtu::MAX }
        });
        let blank = Endpoint::new(0, 0, [0; 16].into(), Mtu::MAX);
        Endpoint { host, addresses: addresses.collect(), ..blank }
    }

    fn chosen(local: &Endpoint, remote: &Endpoint) -> String {
        let route = choose(local, remote).unwrap();
        format!("{} {}", route.local.gid, route.remote.gid)
    }

    #[test]
    fn passes_over_link_local_loopback_and_bridges() {
        let a = end(1, &["fe80::1/64", "127.0.0.1/8", "172.17.0.1/16", "10.1.0.5/24"]);
        let b = end(2, &["fe80::2/64", "127.0.0.1/8", "172.17.0.1/16", "10.2.0.7/24"]);
        assert_eq!(chosen(&a, &b), "10.1.0.5 10.2.0.7");
        assert_eq!(chosen(&a, &a), "127.0.0.1 127.0.0.1");
        let why = [&b, &a].map(|other| choose(&a, other).unwrap().fit.reason());
        assert_eq!(why, ["they are the closest routable addresses", "the ends are on one host"]);
    }

    #[test]
    fn prefers_a_shared_subnet_to_a_route() {
        let a = end(1, &["10.1.0.5/24", "fd00::1/64"]);
        let b = end(2, &["10.2.0.7/24", "fd00::2/64"]);
        assert_eq!(chosen(&a, &b), "fd00::1 fd00::2");
    }

    #[test]
    fn names_both_lists_when_nothing_fits() {
        let error = choose(&end(1, &["10.1.0.5/24"]), &end(2, &["fd00::2/64"])).unwrap_err();
        assert!(error.to_string().contains("(10.1.0.5) can reach any of the peer's (fd00::2)"));
    }

    #[test]
    fn ends_with_the_same_two_addresses_take_one_each() {
        let (a, b) =
            (end(1, &["10.0.0.1/24", "10.0.0.3/16"]), end(0, &["10.0.0.1/24", "10.0.0.3/16"]));
        assert_eq!([chosen(&a, &b), chosen(&b, &a)], ["10.0.0.3 10.0.0.1", "10.0.0.1 10.0.0.3"]);
        assert_eq!(chosen(&b, &b), "10.0.0.1 10.0.0.1");
    }

    pub(super) const POOL: &[&str] = &[
        "127.0.0.1/8",
        "127.0.0.2/8",
        "::1/128",
        "fe80::1/64",
        "fe80::2/64",
        "10.0.0.1/24",
        "10.0.0.2/24",
        "10.0.0.3/16",
        "10.0.1.1/24",
        "fd00::1/64",
        "fd00::2/64",
        "fd01::1/64",
    ];

    proptest! {
        #[test]
        fn both_ends_agree(
            a in subsequence(POOL, 0..6).prop_shuffle(),
            b in subsequence(POOL, 0..6).prop_shuffle(),
            host in 0..3u64,
        ) {
            let (a, b) = (end(1, &a), end(host, &b));
            let there = choose(&a, &b).ok().map(|route| (route.local, route.remote));
            let back = choose(&b, &a).ok().map(|route| (route.remote, route.local));
            prop_assert_eq!(there, back);
        }
    }
}
