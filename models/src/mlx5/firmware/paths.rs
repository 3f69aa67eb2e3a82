//! The port's GIDs and partition keys, by which an address becomes a path.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::sync::Mutex;

use bellpull_hw_specs::mlx5::ifc::{ads, roce_addr_layout};
use bellpull_hw_specs::mlx5::{AV_GID_INDEX_SHIFT, AV_GRH, Av};
use bellpull_hw_specs::roce::DEFAULT_PKEY;
use bellpull_roce::{Mac, MacHeader, Mtu, Path};

use crate::mlx5::wqe::Router;
use crate::nic::infiniband_gid;
use crate::{ModelOptions, lock};

pub(super) const ROCE_V2: u32 = 2;
pub(super) const ROCE_GIDS: u32 = 255;
/// An InfiniBand port's LID. It is alone in its subnet.
pub(super) const LID: u16 = 1;
const PKEYS: u32 = 128;

/// An entry of the RoCE GID table.
#[derive(Clone, Copy, Debug)]
struct Source {
    gid: Ipv6Addr,
    mac: Mac,
    vlan: Option<u16>,
    is_v2: bool,
}

/// What a queue pair's path and a datagram's address vector both say.
struct Address {
    gid_index: u32,
    gid: Ipv6Addr,
    has_grh: bool,
    lid: u16,
    mac: Mac,
    udp_port: u16,
    priority: u16,
    traffic_class: u8,
}

#[derive(Debug)]
pub(super) struct Paths {
    /// The one GID of an InfiniBand port.
    infiniband_gid: Option<Ipv6Addr>,
    requires_grh: bool,
    pkeys: Vec<u16>,
    roce: Mutex<BTreeMap<u32, Source>>,
}

impl Paths {
    pub(super) fn new(options: &ModelOptions, guid: u64) -> Self {
        let ModelOptions { infiniband, requires_grh, ref partition_keys, .. } = *options;
        Self {
            infiniband_gid: infiniband.then(|| infiniband_gid(guid)),
            requires_grh,
            pkeys: if infiniband { partition_keys.clone() } else { vec![DEFAULT_PKEY] },
            roce: Mutex::default(),
        }
    }

    pub(super) fn pkey(&self, index: u32) -> Result<u16, &'static str> {
        let pkey = self.pkeys.get(index as usize).copied().unwrap_or(0);
        if index < PKEYS { Ok(pkey) } else { Err("the P_Key index is beyond the table") }
    }

    /// Takes a [`roce_addr_layout`]. One with no GID clears the entry.
    pub(super) fn set_source(&self, index: u32, entry: &[u8]) {
        let vlan_id = roce_addr_layout::VLAN_ID.get(entry) as u16;
        let source = Source {
            gid: roce_addr_layout::SOURCE_L3_ADDRESS.array::<16>(entry).into(),
            mac: roce_addr_layout::SOURCE_MAC_47_32.array(entry),
            vlan: roce_addr_layout::VLAN_VALID.is_set(entry).then_some(vlan_id),
            is_v2: roce_addr_layout::ROCE_VERSION.get(entry) == ROCE_V2,
        };
        match source.gid.is_unspecified() {
            true => lock(&self.roce).remove(&index),
            false => lock(&self.roce).insert(index, source),
        };
    }

    /// The MAC addresses that have a GID.
    pub(super) fn macs(&self) -> Vec<Mac> {
        lock(&self.roce).values().map(|source| source.mac).collect()
    }

    /// The path that an [`ads`] describes, but for its queue pair and MTU.
    pub(super) fn of_connection(&self, path: &[u8]) -> Result<Path, &'static str> {
        let address = Address {
            gid_index: ads::SRC_ADDR_INDEX.get(path),
            gid: ads::RGID_RIP.array::<16>(path).into(),
            has_grh: ads::GRH.is_set(path),
            lid: ads::RLID.get(path) as u16,
            mac: ads::RMAC_47_32.array(path),
            udp_port: ads::UDP_SPORT.get(path) as u16,
            priority: ads::ETH_PRIO.get(path) as u16,
            traffic_class: (ads::DSCP.get(path) << 2) as u8,
        };
        Ok(Path { pkey: self.pkey(ads::PKEY_INDEX.get(path))?, ..self.resolve(address)? })
    }

    fn resolve(&self, to: Address) -> Result<Path, &'static str> {
        if let Some(ours) = self.infiniband_gid {
            return match (to.has_grh, to.gid_index) {
                (false, _) if self.requires_grh => Err("the port requires a global route header"),
                (false, _) => Ok(Path::new(ours, ours, to.lid, 0, Mtu::MAX)),
                (true, 0) => Ok(Path::new(ours, to.gid, to.lid, 0, Mtu::MAX)),
                (true, _) => Err("its source GID is not assigned"),
            };
        }
        let from = *lock(&self.roce).get(&to.gid_index).ok_or("its source GID is not set")?;
        if !from.is_v2 {
            return Err("its source GID is of RoCE v1, which is not modelled");
        }
        if from.gid.to_ipv4_mapped().is_some() != to.gid.to_ipv4_mapped().is_some() {
            return Err("one of its GIDs is IPv4, and the other IPv6");
        }
        let vlan = from.vlan.map_or(0, |id| to.priority << 13 | id);
        Ok(Path {
            source_port: Some(to.udp_port),
            traffic_class: to.traffic_class,
            mac_header: MacHeader { destination: to.mac, source: from.mac, vlan },
            ..Path::new(from.gid, to.gid, 0, 0, Mtu::MAX)
        })
    }
}

impl Router for Paths {
    fn path(&self, av: &Av) -> Result<Path, &'static str> {
        let route = av.grh_gid_fl.get();
        let address = Address {
            gid_index: route >> AV_GID_INDEX_SHIFT & 0xff,
            gid: av.rgid.into(),
            has_grh: route & AV_GRH != 0,
            lid: av.rlid.get(),
            mac: av.rmac,
            udp_port: av.rlid.get(),
            priority: u16::from(av.stat_rate_sl >> 1 & 7),
            traffic_class: av.tclass,
        };
        Ok(Path { dest_qp: av.dqp_dct.get() & 0xff_ffff, ..self.resolve(address)? })
    }
}
