//! Which queue pair of one connection record connects to which of the other.
//!
//! A cluster often has several *planes*: separate subnets, with one NIC of each host in each. Hosts
//! need not list their NICs in the same order, so a queue pair takes a partner in its own subnet.
//! Each end works this out alone, so the rules are part of the record's format.

use std::cmp::Reverse;

use crate::wire::{MAX_LANES, Offer, PAIRING_BY_SUBNET, Protocol};

/// How many queue pairs a server with so many `devices` makes for a client. Each of the client's
/// should find a partner in its plane, and those that are left over are destroyed.
pub(crate) fn lanes_to_offer(client: &Offer, devices: usize) -> usize {
    let asked = client.lanes.len();
    if asked == 1 || client.protocols.features & PAIRING_BY_SUBNET == 0 {
        return asked;
    }
    let on_first_device = client.lanes.iter().filter(|lane| lane.device == 0).count();
    (on_first_device * devices).clamp(asked, MAX_LANES)
}

/// Pairs of indices into `ours.lanes` and `theirs.lanes`. The first pair has their first queue
/// pair, which is on the only device of theirs that serves atomics.
pub(super) fn pair(ours: &Offer, theirs: &Offer, protocol: Protocol) -> Vec<(usize, usize)> {
    if !protocol.has(PAIRING_BY_SUBNET) {
        return (0..ours.lanes.len().min(theirs.lanes.len())).map(|lane| (lane, lane)).collect();
    }
    // Both ends break ties alike, by looking from the same side.
    let is_mirrored = (theirs.incarnation, theirs.token) < (ours.incarnation, ours.token);
    let (a, b) = if is_mirrored { (theirs, ours) } else { (ours, theirs) };
    let affinity = |(i, j): (usize, usize)| a.lanes[i].endpoint.affinity(&b.lanes[j].endpoint);
    let mut pairs = match_up(a.lanes.len(), b.lanes.len(), affinity);
    if is_mirrored {
        pairs.iter_mut().for_each(|pair| *pair = (pair.1, pair.0));
    }
    pairs.sort_by_key(|&(_, theirs)| theirs);
    pairs
}

/// Matches the queue pairs `0..left` with `0..right`. Each end's first always gets a partner. Any
/// other stays single sooner than leave its plane because the partners there are taken.
fn match_up(
    left: usize,
    right: usize,
    affinity: impl Fn((usize, usize)) -> Option<u8>,
) -> Vec<(usize, usize)> {
    let all = (0..left).flat_map(|i| (0..right).map(move |j| (i, j)));
    let mut ranked: Vec<_> = all.filter_map(|pair| Some((affinity(pair)?, pair))).collect();
    ranked.sort_by_key(|&(affinity, (i, j))| (Reverse(affinity), i != j, i, j));

    // Each end's first takes another partner only if one of them gains by it, and neither loses.
    let together = affinity((0, 0));
    let for_left = ranked.iter().find(|&&(_, (i, j))| i == 0 && j != 0);
    let for_right = ranked.iter().find(|&&(_, (i, j))| j == 0 && i != 0);
    let mut pairs = match for_left.zip(for_right) {
        Some((&(x, one), &(y, other)))
            if Some(x.min(y)) >= together && Some(x.max(y)) > together =>
        {
            vec![one, other]
        }
        _ => vec![(0, 0)],
    };
    for &(affinity, (i, j)) in &ranked {
        let shares_an_end = |&(other_i, other_j): &(usize, usize)| other_i == i || other_j == j;
        let is_best = !ranked.iter().any(|(other, pair)| *other > affinity && shares_an_end(pair));
        if is_best && !pairs.iter().any(shares_an_end) {
            pairs.push((i, j));
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use proptest::prelude::*;

    use super::*;
    use crate::verbs::{Endpoint, Mtu, Remote};
    use crate::wire::LaneOffer;

    const BY_SUBNET: Protocol = Protocol { version: 1, features: PAIRING_BY_SUBNET };

    /// A host with one NIC in each of `planes`. Plane 0 has only IPv6, so it reaches no other.
    fn host(number: u8, planes: &[u8]) -> Offer {
        let lane = |(device, &plane): (usize, &u8)| {
            let ip = match plane {
                0 => IpAddr::from([0xfd00, 0, 0, 0, 0, 0, device as u16, number.into()]),
                _ => IpAddr::from([10, plane, device as u8, number]),
            };
            let mut endpoint = Endpoint::new(2, 0, ip.into(), Mtu::MAX);
            endpoint.addresses[0].prefix_len = if plane == 0 { 64 } else { 112 };
            let (device, mailbox) = (device as u8, Remote::default());
            LaneOffer { device, places_before_ack: false, mailbox, endpoint }
        };
        let lanes = planes.iter().enumerate().map(lane).collect();
        Offer::new(number.into(), 1, lanes)
    }

    #[test]
    fn planes_in_another_order_are_followed_unless_the_peer_is_released() {
        let (a, b) = (host(1, &[1, 2, 3]), host(2, &[2, 1, 3]));
        assert_eq!(pair(&a, &b, BY_SUBNET), [(1, 0), (0, 1), (2, 2)]);
        assert_eq!(pair(&a, &b, Protocol::default()), [(0, 0), (1, 1), (2, 2)]);
    }

    #[test]
    fn with_nothing_to_gain_the_order_is_kept() {
        for (ours, theirs) in [([1, 1, 1], [1, 1, 1]), ([1, 2, 3], [4, 5, 6])] {
            let pairs = pair(&host(1, &ours), &host(2, &theirs), BY_SUBNET);
            assert_eq!(pairs, [(0, 0), (1, 1), (2, 2)]);
        }
    }

    #[test]
    fn a_host_with_fewer_nics_finds_its_planes() {
        let client = host(1, &[1, 4]);
        assert_eq!(lanes_to_offer(&client, 4), 4);
        assert_eq!(pair(&client, &host(2, &[1, 2, 3, 4]), BY_SUBNET), [(0, 0), (1, 3)]);
    }

    #[test]
    fn a_nic_whose_plane_the_peer_lacks_is_left_out() {
        let client = host(1, &[1, 2, 3, 4]);
        assert_eq!(lanes_to_offer(&client, 2), 4);
        assert_eq!(pair(&client, &host(2, &[1, 2, 1, 2]), BY_SUBNET), [(0, 0), (1, 1)]);
    }

    proptest! {
        #[test]
        fn both_ends_agree_and_both_firsts_are_connected(
            ours in prop::collection::vec(0..4u8, 1..7),
            theirs in prop::collection::vec(0..4u8, 1..7),
        ) {
            let (a, b) = (host(1, &ours), host(2, &theirs));
            let (mut there, back) = (pair(&a, &b, BY_SUBNET), pair(&b, &a, BY_SUBNET));
            prop_assert_eq!((there[0].1, back[0].1), (0, 0));
            prop_assert!(there.is_sorted_by(|x, y| x.1 < y.1) && back.is_sorted_by(|x, y| x.1 < y.1));
            there.sort();
            prop_assert_eq!(there, Vec::from_iter(back.into_iter().map(|(j, i)| (i, j))));
        }

        #[test]
        fn any_order_of_the_same_planes_is_paired_within_them(
            theirs in Just(vec![0u8, 1, 2, 3, 4]).prop_shuffle(),
        ) {
            let pairs = pair(&host(1, &[0, 1, 2, 3, 4]), &host(2, &theirs), BY_SUBNET);
            prop_assert_eq!(Vec::from_iter(pairs.iter().map(|&(ours, _)| ours as u8)), theirs);
        }
    }
}
