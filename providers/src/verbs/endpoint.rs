//! What one end of a connection must tell the other.

use std::sync::{Arc, OnceLock};

use bellpull_base::record::{Format, Reader, Writer};

use super::{Gid, LinkLayer, Mtu, route};
use crate::Result;

const FORMAT: Format = Format { kind: 1, version: 1, name: "queue pair endpoint" };

const NEEDS_GLOBAL_ROUTE: u8 = 1 << 0;
const EXTENDED: u8 = 1 << 1;

/// The most routes that an endpoint lists.
pub(super) const MAX_ROUTE_MTUS: usize = 64;

/// One end of a connection. Send it to the peer by any means, and give the peer's to
/// [`QueuePair::connect`](super::QueuePair::connect). From the two, both sides work out the same
/// GIDs and MTU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The queue pair's 24-bit number.
    #[doc(alias("qp_num", "dest_qp_num", "QPN"))]
    pub number: u32,
    /// The 24-bit sequence number of its first packet.
    #[doc(alias("sq_psn", "rq_psn"))]
    pub psn: u32,
    /// The kind of network.
    pub link_layer: LinkLayer,
    /// As [`Port::lid`](super::Port::lid).
    pub lid: u16,
    /// How many reads and atomics it serves at once.
    #[doc(alias = "max_dest_rd_atomic")]
    pub read_depth: u8,
    /// The addresses at which it can be reached. At most 255 are packed.
    pub addresses: Vec<EndpointAddress>,
    /// Equal for endpoints in one network namespace of one host, and 0 if unknown.
    pub(super) host: u64,
    pub(super) incarnation: u64,
    pub(super) needs_global_route: bool,
    /// `None` from the first release, and for a peer that is not Bellpull.
    pub(super) extension: Option<Extension>,
}

/// What an endpoint says beyond that of the first release.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Extension {
    /// The port's empty InfiniBand GIDs, which are packed among the addresses. The first release
    /// chooses its own empty GID unless the other host lists that too.
    pub empty_addresses: Vec<EndpointAddress>,
    /// The InfiniBand partition keys that the queue pair may use, in the order of the port's table.
    pub partition_keys: Vec<u16>,
    pub route_mtus: Vec<RouteMtu>,
    pub hides_host: HidesHost,
}

/// Whether a new queue pair's endpoint leaves out its host and its empty GIDs, as a peer of the
/// first release on the same NIC needs. See [`route::answer`].
///
/// Both ends must work out the path from the same endpoint. So the endpoint's clones share one
/// decision, which is made by whichever comes first: packing one of them, or connecting the queue
/// pair. `None` means that the endpoint is final as it stands.
#[derive(Clone, Debug, Default)]
pub(super) struct HidesHost(Option<Arc<OnceLock<bool>>>);

impl HidesHost {
    pub fn undecided() -> Self {
        Self(Some(Arc::default()))
    }
}

/// It is no part of an endpoint's value: an unpacked endpoint equals the one that was packed.
impl PartialEq for HidesHost {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for HidesHost {}

/// The MTU from the address `source` to the peers within a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct RouteMtu {
    pub source: Gid,
    pub prefix: Gid,
    pub prefix_len: u8,
    pub mtu: Mtu,
}

/// An address of an [`Endpoint`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EndpointAddress {
    /// The address.
    pub gid: Gid,
    /// How many of the GID's 128 bits name its subnet.
    pub prefix_len: u8,
    /// The largest MTU from this address.
    pub mtu: Mtu,
}

impl Endpoint {
    /// Describes a RoCE v2 peer that is not Bellpull, which serves one read at a time unless
    /// `read_depth` is raised. For InfiniBand, set `link_layer` and `lid` as well.
    ///
    /// Such a peer must be told one GID, so fix it with [`PathSettings::gid`](super::PathSettings).
    pub fn new(number: u32, psn: u32, gid: Gid, mtu: Mtu) -> Self {
        Self {
            number,
            psn,
            link_layer: LinkLayer::Ethernet,
            lid: 0,
            read_depth: 1,
            addresses: vec![EndpointAddress { gid, prefix_len: 0, mtu }],
            host: 0,
            incarnation: 0,
            needs_global_route: false,
            extension: None,
        }
    }

    /// Ranks the path between two endpoints, for choosing which of several NICs to connect to
    /// which. `None` means that they cannot connect.
    ///
    /// Greater is better: a shared subnet comes first, then a route, then link-local addresses.
    /// Both ends get the same rank. Only the order of ranks has a meaning.
    pub fn affinity(&self, other: &Self) -> Option<u8> {
        route::choose(self, other).ok().map(|route| route.fit.min(route::Fit::SameSubnet) as u8)
    }

    /// Packs it into bytes that every later release can read.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.finalized(false).pack()
    }

    /// The endpoint as its peer gets it. `hide_host` counts only if that is
    /// [undecided](HidesHost).
    pub(super) fn finalized(&self, hide_host: bool) -> Self {
        let mut endpoint = self.clone();
        if let Some(extension) = &mut endpoint.extension
            && let Some(decision) = extension.hides_host.0.take()
            && *decision.get_or_init(|| hide_host)
        {
            endpoint.host = 0;
            extension.empty_addresses.clear();
        }
        endpoint
    }

    fn pack(&self) -> Vec<u8> {
        let addresses: Vec<_> = self.packed_addresses().collect();
        let flags = if self.needs_global_route { NEEDS_GLOBAL_ROUTE } else { 0 }
            | if self.extension.is_some() { EXTENDED } else { 0 };
        let link_layer = match self.link_layer {
            LinkLayer::InfiniBand => 1,
            LinkLayer::Ethernet => 2,
        };
        let mut record = Writer::new(FORMAT, self.incarnation);
        record.put(self.host.to_le_bytes());
        record.put(self.number.to_le_bytes()).put(self.psn.to_le_bytes());
        record.put(self.lid.to_le_bytes());
        record.put([link_layer, self.read_depth, flags]);
        put_list(&mut record, &addresses, |record, address| {
            record.put(address.gid.octets()).put([address.prefix_len, address.mtu.code()]);
        });
        if let Some(extension) = &self.extension {
            put_list(&mut record, &extension.partition_keys, |record, key| {
                record.put(key.to_le_bytes());
            });
            put_list(&mut record, &extension.route_mtus, |record, route| {
                record.put(route.source.octets()).put(route.prefix.octets());
                record.put([route.prefix_len, route.mtu.code()]);
            });
        }
        record.finish()
    }

    /// Unpacks what [`to_bytes`](Self::to_bytes) made, and refuses it if truncated or altered.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let mut record = Reader::new(FORMAT, bytes)?;
        let host = u64::from_le_bytes(record.take()?);
        let number = u32::from_le_bytes(record.take()?);
        let psn = u32::from_le_bytes(record.take()?);
        let lid = u16::from_le_bytes(record.take()?);
        let [link_layer, read_depth, flags] = record.take()?;
        let link_layer = match link_layer {
            1 => LinkLayer::InfiniBand,
            2 => LinkLayer::Ethernet,
            _ => return Err(record.bad("link layer")),
        };
        let mut addresses = take_list(&mut record, |record| {
            let (gid, prefix_len, mtu) = take_prefix(record)?;
            Ok(EndpointAddress { gid, prefix_len, mtu })
        })?;
        let mut extension = None;
        if flags & EXTENDED != 0 {
            let is_empty = |address: &mut EndpointAddress| {
                link_layer == LinkLayer::InfiniBand && address.gid.lacks_guid()
            };
            extension = Some(Extension {
                empty_addresses: addresses.extract_if(.., is_empty).collect(),
                partition_keys: take_list(&mut record, |it| it.take().map(u16::from_le_bytes))?,
                route_mtus: take_list(&mut record, |record| {
                    let source = record.take()?.into();
                    let (prefix, prefix_len, mtu) = take_prefix(record)?;
                    Ok(RouteMtu { source, prefix, prefix_len, mtu })
                })?,
                hides_host: HidesHost::default(),
            });
        }
        Ok(Self {
            number,
            psn,
            link_layer,
            lid,
            read_depth,
            addresses,
            host,
            incarnation: record.incarnation,
            needs_global_route: flags & NEEDS_GLOBAL_ROUTE != 0,
            extension,
        })
    }

    /// Whether it is of the first release. One from [`new`](Self::new) has no incarnation.
    pub(super) fn is_of_first_release(&self) -> bool {
        self.extension.is_none() && self.incarnation != 0
    }

    /// The addresses that the first release finds in its record.
    pub(super) fn packed_addresses(&self) -> impl Iterator<Item = &EndpointAddress> {
        self.addresses.iter().chain(self.extension.iter().flat_map(|it| &it.empty_addresses))
    }
}

/// Writes a count and that many items, which are the first 255 at most.
fn put_list<T>(record: &mut Writer, items: &[T], put: impl Fn(&mut Writer, &T)) {
    let count = u8::try_from(items.len()).unwrap_or(u8::MAX);
    record.put([count]);
    items[..count.into()].iter().for_each(|item| put(record, item));
}

fn take_list<T>(record: &mut Reader, take: impl Fn(&mut Reader) -> Result<T>) -> Result<Vec<T>> {
    let [count] = record.take()?;
    (0..count).map(|_| take(record)).collect()
}

/// A GID, a prefix length and an MTU.
fn take_prefix(record: &mut Reader) -> Result<(Gid, u8, Mtu)> {
    let gid = Gid::from(record.take::<16>()?);
    let [prefix_len, mtu] = record.take()?;
    Ok((gid, prefix_len, Mtu::from_code(mtu).ok_or_else(|| record.bad("MTU"))?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users keep these bytes, so they must open in every release.
    #[test]
    fn version_1_is_frozen() {
        let ip = std::net::IpAddr::from([10, 0, 0, 1]);
        let mut endpoint = Endpoint::new(0x11, 0xABCDEF, ip.into(), Mtu::MAX);
        (endpoint.host, endpoint.incarnation, endpoint.lid) = (7, 9, 0x1234);
        let stored = b"BP\x01\x01\x3c\0\0\0\x09\0\0\0\0\0\0\0\x07\0\0\0\0\0\0\0\x11\0\0\0\
            \xef\xcd\xab\0\x34\x12\x02\x01\0\x01\0\0\0\0\0\0\0\0\0\0\xff\xff\x0a\0\0\x01\0\x05\
            \x39\x2e\x8a\xdd";
        assert_eq!(endpoint.to_bytes(), stored);
        assert_eq!(Endpoint::from_bytes(stored).unwrap(), endpoint);
    }

    #[test]
    fn the_extension_is_frozen() {
        let gid = |text: &str| Gid::from(text.parse::<std::net::IpAddr>().unwrap());
        let mut endpoint = Endpoint::new(0x11, 0, gid("fe80::1"), Mtu::MAX);
        endpoint.link_layer = LinkLayer::InfiniBand;
        let (source, prefix) = (gid("::2"), gid("300::"));
        endpoint.extension = Some(Extension {
            hides_host: HidesHost::default(),
            empty_addresses: vec![EndpointAddress { gid: gid("fe80::"), ..endpoint.addresses[0] }],
            partition_keys: vec![0x7FFF, 0x8012],
            route_mtus: vec![RouteMtu { source, prefix, prefix_len: 8, mtu: Mtu::MIN }],
        });
        let from_flags = b"\x02\x02\xfe\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\x05\
            \xfe\x80\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x05\x02\xff\x7f\x12\x80\x01\
            \0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x02\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x08\x01";
        let bytes = endpoint.to_bytes();
        assert_eq!(&bytes[36..bytes.len() - 4], from_flags);
        assert_eq!(Endpoint::from_bytes(&bytes).unwrap(), endpoint);
    }
}
