//! Choosing an InfiniBand partition.
//!
//! The low 15 bits of a partition key (P_Key) name the partition, and bit 15 marks a full member.
//! Two ports can talk if they use one partition, and at least one of them is a full member.

use bellpull_base::{ErrorExt, error};
use bellpull_hw_specs::roce::pkeys_match;

use super::{Device, Endpoint, LinkLayer, PathSettings, Port};
use crate::Result;

const FULL_MEMBER: u16 = 0x8000;

/// The entries of a port's P_Key table that a queue pair may use: each key and its index, in the
/// table's order.
#[derive(Debug, Default)]
pub(super) struct Partitions(Vec<(u16, u16)>);

impl Partitions {
    /// The key that `settings` name, or else every key up to the first with full membership.
    pub fn read(device: &Device, port: &Port, settings: &PathSettings) -> Result<Self> {
        let read = |is_last: &dyn Fn(u16) -> bool| -> Result<Vec<(u16, u16)>> {
            let table = device.control().partition_keys(port.number, is_last)?;
            Ok(table.into_iter().zip(0..=u16::MAX).filter(|&(key, _)| is_valid(key)).collect())
        };
        let Some(named) = settings.partition_key else {
            return match port.link_layer {
                LinkLayer::InfiniBand => read(&is_full).map(Self),
                // RoCE has only the default partition.
                LinkLayer::Ethernet => Ok(Self::default()),
            };
        };
        // The same kind of membership wins, and the other kind will do.
        let table = read(&|key| key == named)?;
        let find = |mask: u16| table.iter().find(|(key, _)| (key ^ named) & mask == 0);
        find(u16::MAX).or(find(!FULL_MEMBER)).map(|&entry| Self(vec![entry])).ok_or_else(|| {
            let has = list(table.iter().map(|&(key, _)| key));
            error!(NotFound, "the port has no partition key {named:#06x}; it has {has}")
        })
    }

    /// The index to use until the peer is known: of a full member's key, if there is one.
    pub fn initial_index(&self) -> u16 {
        let full = self.0.iter().find(|&&(key, _)| is_full(key));
        full.or(self.0.first()).map_or(0, |&(_, index)| index)
    }

    /// Drops every key but that at the [initial index](Self::initial_index).
    pub fn keep_initial(&mut self) {
        let initial = self.initial_index();
        self.0.retain(|&(_, index)| index == initial);
    }

    /// The keys that the endpoint lists.
    pub fn keys(&self) -> Vec<u16> {
        self.0.iter().map(|&(key, _)| key).take(u8::MAX.into()).collect()
    }

    /// The index to use with `peer`, which picks the same partition: the one that comes earliest
    /// in both lists, of those in which either end is a full member.
    pub fn index_for(&self, peer: &Endpoint) -> Result<u16> {
        let ours = self.keys();
        let Some(&first) = ours.first() else { return Ok(0) };
        let partition = match peer.extension.as_ref().map(|it| &it.partition_keys[..]) {
            // The first release takes its table's first key, as do most other programs.
            None | Some([]) => first | FULL_MEMBER,
            Some(theirs) => shared_partition(&ours, theirs)?,
        };
        // A port can be both a limited and a full member of one partition.
        let entries = self.0.iter().filter(|&&(key, _)| key | FULL_MEMBER == partition);
        Ok(entries.max_by_key(|&&(key, _)| key).map_or(0, |&(_, index)| index))
    }
}

/// The full member's key of the partition to use. It is the same with the lists swapped.
fn shared_partition(ours: &[u16], theirs: &[u16]) -> Result<u16> {
    let pairs = ours.iter().enumerate().flat_map(|(i, &a)| {
        let partners = theirs.iter().enumerate().filter(move |&(_, &b)| pkeys_match(a, b));
        partners.map(move |(j, _)| (i + j, a | FULL_MEMBER))
    });
    pairs.min().map(|(_, partition)| partition).ok_or_else(|| {
        let (ours, theirs) = (list(ours.iter().copied()), list(theirs.iter().copied()));
        error!(
            Unreachable,
            "the local partition keys ({ours}) and the peer's ({theirs}) share no partition in \
             which either is a full member; each list ends at its first full member's key"
        )
        .remedy("set partition-key at both ends, or have the subnet manager add one")
    })
}

/// Partition 0 marks an unused entry.
fn is_valid(key: u16) -> bool {
    key & !FULL_MEMBER != 0
}

fn is_full(key: u16) -> bool {
    is_valid(key) && key & FULL_MEMBER != 0
}

fn list(keys: impl Iterator<Item = u16>) -> String {
    let keys: Vec<_> = keys.map(|key| format!("{key:#06x}")).collect();
    if keys.is_empty() { "none".to_owned() } else { keys.join(", ") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;

    use super::super::Mtu;
    use super::super::endpoint::Extension;
    use super::*;

    const KEYS: &[u16] = &[0x7FFF, 0xFFFF, 0x0012, 0x8012, 0x0013, 0x8013];

    fn key_for(table: &[u16], peer_keys: Option<&[u16]>) -> Option<u16> {
        let mut peer = Endpoint::new(0, 0, [0; 16].into(), Mtu::MAX);
        peer.extension =
            peer_keys.map(|keys| Extension { partition_keys: keys.into(), ..Default::default() });
        let partitions = Partitions(table.iter().copied().zip(0..).collect());
        partitions.index_for(&peer).ok().map(|index| table[usize::from(index)])
    }

    proptest! {
        #[test]
        fn ends_take_keys_that_match_whenever_they_have_any(
            a in subsequence(KEYS, 1..4).prop_shuffle(),
            b in subsequence(KEYS, 1..4).prop_shuffle(),
        ) {
            let can_talk = a.iter().any(|&a| b.iter().any(|&b| pkeys_match(a, b)));
            match (key_for(&a, Some(&b)), key_for(&b, Some(&a))) {
                (Some(ours), Some(theirs)) => prop_assert!(pkeys_match(ours, theirs)),
                outcome => prop_assert_eq!((outcome, can_talk), ((None, None), false)),
            }
            // The first release lists no keys, and takes its first.
            if pkeys_match(a[0], b[0]) {
                prop_assert!(pkeys_match(key_for(&a, None).unwrap(), b[0]));
            }
        }
    }
}
