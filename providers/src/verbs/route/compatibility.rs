//! Today's ends agree on a path with each other, and with ends of the first release.

use proptest::prelude::*;
use proptest::sample::{select, subsequence};

use super::super::endpoint::{HidesHost, RouteMtu};
use super::first_release::{self, Address, ETHERNET, End, INFINIBAND};
use super::tests::{POOL, end};
use super::*;

/// The local GID, the remote GID and the MTU's code.
type Path = ([u8; 16], [u8; 16], u8);

/// An end, in the form that its release keeps.
#[derive(Clone, Debug)]
enum Peer {
    Old(End),
    New(Endpoint),
}

impl Peer {
    /// What the first release offers with the same GID table.
    fn old(endpoint: &Endpoint, host: u64) -> Self {
        let address = |it: &EndpointAddress| Address {
            gid: it.gid.octets(),
            prefix_len: it.prefix_len,
            mtu: it.mtu.code(),
        };
        let is_ethernet = endpoint.link_layer == LinkLayer::Ethernet;
        Self::Old(End {
            incarnation: endpoint.incarnation,
            host,
            number: endpoint.number,
            psn: endpoint.psn,
            lid: endpoint.lid,
            link_layer: if is_ethernet { ETHERNET } else { INFINIBAND },
            read_depth: endpoint.read_depth,
            needs_global_route: endpoint.needs_global_route,
            addresses: endpoint.packed_addresses().map(address).collect(),
        })
    }

    /// The ends of both releases for one GID table.
    fn both(mut endpoint: Endpoint) -> [Self; 2] {
        let (old, extension) = (Self::old(&endpoint, endpoint.host), endpoint.extension.as_ref());
        endpoint.host = host_to_offer(endpoint.host, endpoint.link_layer, extension.unwrap());
        [old, Self::New(endpoint)]
    }

    fn record(&self) -> Vec<u8> {
        match self {
            Self::Old(end) => end.to_bytes(),
            Self::New(endpoint) => endpoint.to_bytes(),
        }
    }

    fn choose(&self, record: &[u8]) -> Option<Path> {
        match self {
            Self::Old(end) => first_release::choose(end, &End::from_bytes(record).unwrap()),
            Self::New(endpoint) => {
                let Route { local, remote, .. } =
                    choose(endpoint, &Endpoint::from_bytes(record).unwrap()).ok()?;
                Some((local.gid.octets(), remote.gid.octets(), local.mtu.min(remote.mtu).code()))
            }
        }
    }

    /// This end as a server, which has seen the client's record before it sends its own.
    fn answering(&self, client: &Self) -> Self {
        let mut server = self.clone();
        if let Self::New(endpoint) = &mut server {
            endpoint.extension.as_mut().unwrap().hides_host = HidesHost::undecided();
            *endpoint = answer(endpoint, &Endpoint::from_bytes(&client.record()).unwrap());
        }
        server
    }

    /// The path, on which both ends must agree.
    #[track_caller]
    fn meet(&self, other: &Self) -> Option<Path> {
        let (there, back) = (self.choose(&other.record()), other.choose(&self.record()));
        assert_eq!(there, back.map(|(local, remote, mtu)| (remote, local, mtu)));
        there
    }
}

fn extended(incarnation: u64, endpoint: Endpoint) -> Endpoint {
    Endpoint { incarnation, extension: Some(Extension::default()), ..endpoint }
}

/// An InfiniBand port, which lists an empty GID unless its `gid` was named.
fn port(incarnation: u64, host: u64, gid: &str, is_named: bool) -> Endpoint {
    let mut endpoint = extended(incarnation, end(host, &[&format!("{gid}/128")]));
    endpoint.link_layer = LinkLayer::InfiniBand;
    if !is_named {
        endpoint.extension.as_mut().unwrap().empty_addresses = end(0, &["fe80::/128"]).addresses;
    }
    endpoint
}

/// GUIDs that differ in their leading zeroes, which decide whether an empty GID ranks first.
const PORTS: &[&str] = &["fe80::2:c903:0:1", "fe80::2:c903:0:2", "fe80::b859:9f03:0:1"];

fn any_mtu() -> impl Strategy<Value = Mtu> {
    (1..=5u8).prop_map(|code| Mtu::from_code(code).unwrap())
}

fn any_port(incarnation: u64) -> impl Strategy<Value = Endpoint> {
    (0..3u64, select(PORTS), any::<bool>())
        .prop_map(move |(host, gid, is_named)| port(incarnation, host, gid, is_named))
}

fn any_nic(incarnation: u64) -> impl Strategy<Value = Endpoint> {
    let addresses = subsequence(POOL, 0..6).prop_shuffle();
    let details = prop::collection::vec((any_mtu(), prop::bool::weighted(0.3)), 6);
    let routes = prop::collection::vec((select(POOL), select(POOL), any_mtu()), 0..24);
    (0..3u64, addresses, details, routes).prop_map(move |(host, addresses, details, routes)| {
        let mut endpoint = extended(incarnation, end(host, &addresses));
        for (address, (mtu, is_alone)) in endpoint.addresses.iter_mut().zip(details) {
            address.mtu = mtu;
            address.prefix_len = if is_alone { 128 } else { address.prefix_len };
        }
        for (source, prefix, mtu) in routes {
            let [source, to] = [source, prefix].map(|text| end(0, &[text]).addresses[0]);
            let route =
                RouteMtu { source: source.gid, prefix: to.gid, prefix_len: to.prefix_len, mtu };
            endpoint.extension.as_mut().unwrap().route_mtus.push(route);
        }
        endpoint
    })
}

fn any_pair() -> impl Strategy<Value = (Endpoint, Endpoint)> {
    prop_oneof![1 => (any_port(2), any_port(1)), 3 => (any_nic(2), any_nic(1))]
}

fn is_empty(gid: [u8; 16]) -> bool {
    Gid::from(gid).lacks_guid()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn ends_of_any_two_releases_agree((a, b) in any_pair()) {
        prop_assert_eq!(a.affinity(&b), b.affinity(&a));
        for client in Peer::both(a) {
            for server in Peer::both(b.clone()) {
                client.meet(&server);
                client.meet(&server.answering(&client));
            }
        }
    }

    #[test]
    fn upgrading_one_end_keeps_a_path_that_worked((a, b) in any_pair()) {
        let is_infiniband = a.link_layer == LinkLayer::InfiniBand;
        let ([old_a, new_a], [old_b, new_b]) = (Peer::both(a), Peer::both(b));
        let works = |&(a, b, _): &Path| !is_infiniband || !is_empty(a) && !is_empty(b);
        if let Some(path) = old_a.meet(&old_b).filter(works) {
            prop_assert_eq!(new_a.meet(&old_b), Some(path));
            prop_assert_eq!(old_a.meet(&new_b), Some(path));
            prop_assert_eq!(old_a.meet(&new_b.answering(&old_a)), Some(path));
        }
    }

    #[test]
    fn new_infiniband_ends_always_use_their_real_gids(a in any_port(1), b in any_port(2)) {
        let real = (a.addresses[0].gid.octets(), b.addresses[0].gid.octets(), Mtu::MAX.code());
        let ([_, a], [_, b]) = (Peer::both(a), Peer::both(b));
        prop_assert_eq!(a.meet(&b), Some(real));
    }
}

fn between(local: &str, remote: &str) -> Option<Path> {
    let octets = |text: &str| Gid::from(text.parse::<std::net::IpAddr>().unwrap()).octets();
    Some((octets(local), octets(remote), Mtu::MAX.code()))
}

#[test]
fn the_release_connects_from_another_container_on_one_infiniband_port() {
    let gid = PORTS[0];
    let [old, _] = Peer::both(port(1, 1, gid, false));
    let [_, new] = Peer::both(port(2, 2, gid, false));
    let [_, named] = Peer::both(port(2, 2, gid, true));
    assert_eq!(old.meet(&new), None);
    assert_eq!(old.meet(&new.answering(&old)), between(gid, gid));
    assert_eq!(old.meet(&named), between(gid, gid));
}

#[test]
fn the_release_connects_from_another_container_on_one_roce_nic() {
    let table = ["10.9.0.1/32", "10.9.0.11/24", "10.9.0.12/32", "10.9.0.13/32"];
    let [old, _] = Peer::both(extended(1, end(1, &table)));
    let [named, _] = Peer::both(extended(1, end(1, &["10.9.0.11/24"])));
    let [_, new] = Peer::both(extended(2, end(2, &["10.9.0.12/24"])));
    assert_eq!(old.meet(&new), None);
    assert_eq!(old.meet(&new.answering(&old)), between("10.9.0.11", "10.9.0.12"));
    assert_eq!(named.meet(&new), between("10.9.0.11", "10.9.0.12"));
}

#[test]
fn the_most_specific_route_gives_the_mtu() {
    let mut ours = extended(1, end(1, &["10.0.0.1/24"]));
    ours.addresses[0].mtu = Mtu::MIN;
    for (prefix, mtu) in [("10.0.0.0/16", Mtu::MAX), ("10.0.7.0/24", Mtu::new(1024).unwrap())] {
        let EndpointAddress { gid: prefix, prefix_len, .. } = end(0, &[prefix]).addresses[0];
        let route = RouteMtu { source: ours.addresses[0].gid, prefix, prefix_len, mtu };
        ours.extension.as_mut().unwrap().route_mtus.push(route);
    }
    let mtu = |peer| choose(&ours, &extended(2, end(2, &[peer]))).unwrap().local.mtu.bytes();
    assert_eq!(["10.0.0.2/24", "10.0.7.2/24", "10.1.0.2/24"].map(mtu), [4096, 1024, 256]);
}
