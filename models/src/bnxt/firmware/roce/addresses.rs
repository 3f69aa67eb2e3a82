//! Source GIDs, and the paths and address handles that start from them.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use bellpull_hw_specs::bnxt::rcfw::{CreateAh, ModifyGid, VLAN_EN, VLAN_ID_MASK, network};
use bellpull_roce::{Mac, MacHeader, Mtu, Path, Route};

use super::Limits;
use crate::bnxt::ah::{Ah, Ahs};
use crate::bnxt::firmware::Result;
use crate::bnxt::firmware::objects::Objects;
use crate::nic::Cause;

#[derive(Clone, Copy, Debug)]
struct Source {
    gid: Ipv6Addr,
    mac: Mac,
    vlan: u16,
}

impl From<ModifyGid> for Source {
    fn from(ModifyGid { gid, src_mac: [a, b, c, d, e, f], vlan, .. }: ModifyGid) -> Self {
        Self {
            gid: Ipv6Addr::from_bits(u128::from_le_bytes(gid)),
            mac: [b, a, d, c, f, e],
            vlan: if vlan.get() & VLAN_EN == 0 { 0 } else { vlan.get() & VLAN_ID_MASK },
        }
    }
}

/// What both a queue pair and an address handle say of the way to a peer. The card keeps no flow
/// label, and the model no hop limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct AddressVector {
    /// A [`network`].
    pub(super) network: u8,
    pub(super) sgid_index: u16,
    pub(super) dgid: [u8; 16],
    pub(super) dest_mac: Mac,
    pub(super) traffic_class: u8,
}

#[derive(Debug)]
pub(super) struct Addresses {
    sources: Objects<Source>,
    /// The silicon's table, and the handles that hold its entries.
    pub(super) table: Ahs,
    handles: HashMap<u32, Ah>,
    max_handles: u32,
}

impl Addresses {
    pub(super) fn new(limits: Limits) -> Self {
        Self {
            sources: Objects::new("GID", 0..=limits.gids - 1, limits.gids),
            table: Ahs::default(),
            handles: HashMap::new(),
            max_handles: limits.ahs,
        }
    }

    pub(super) fn add_gid(&mut self, command: ModifyGid) -> Result<u32> {
        self.sources.add(command.into())
    }

    pub(super) fn modify_gid(&mut self, command: ModifyGid) -> Result<()> {
        self.sources.get_mut(command.gid_index.get().into()).map(|it| *it = command.into())
    }

    /// Linux deletes a GID when its address goes, even if a path still starts from it.
    pub(super) fn delete_gid(&mut self, index: u32) -> Result<()> {
        self.sources.remove(index).map(drop)
    }

    pub(super) fn path(&self, vector: AddressVector, dest_qp: u32, mtu: Mtu) -> Result<Path> {
        let Source { gid, mac, vlan } = *self.sources.get(vector.sgid_index.into())?;
        Cause::Unsupported.unless(vector.network != network::V1, "RoCE v1 is not modelled")?;
        let version =
            |gid: Ipv6Addr| gid.to_ipv4_mapped().map_or(network::V2IPV6, |_| network::V2IPV4);
        let peer = Ipv6Addr::from(vector.dgid);
        let reason = format_args!("{gid} and {peer} are not both of the path's IP version");
        Cause::Unreachable.unless([gid, peer].map(version) == [vector.network; 2], reason)?;
        Ok(Path {
            traffic_class: vector.traffic_class,
            mac_header: MacHeader { destination: vector.dest_mac, source: mac, vlan },
            ..Path::new(gid, peer, 0, dest_qp, mtu)
        })
    }

    pub(super) fn create_ah(&mut self, command: CreateAh) -> Result<u32> {
        let CreateAh { kind: network, dgid, dest_mac, traffic_class, .. } = command;
        let sgid_index = command.sgid_index.get();
        let vector = AddressVector { network, sgid_index, dgid, dest_mac, traffic_class };
        let route = Route::from(&self.path(vector, 0, Mtu::MAX)?);
        let handle = self.table.add(command.pd_id.get(), route, self.max_handles);
        let handle = handle.ok_or_else(|| Cause::Exhausted.because("the card has no AH left"))?;
        let id = handle.id;
        self.handles.insert(id, handle);
        Ok(id)
    }

    pub(super) fn destroy_ah(&mut self, id: u32) -> Result<()> {
        let existed = self.handles.remove(&id).is_some();
        Cause::NoSuchObject.unless(existed, format_args!("there is no AH {id:#x}"))
    }
}
