//! A model's one port: its attributes, its GID table and its part of sysfs.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use bellpull_hw_specs::roce::DEFAULT_PKEY;
use bellpull_hw_specs::uverbs::{
    GidEntry, QpDest, QueryPortResp, gid_type, link_layer, mtu, port_flag, port_state,
};
use bellpull_roce::LocalGid;
use nix::errno::Errno::{EINVAL, ENETUNREACH, ENODATA, ENODEV, ENOENT, ETIMEDOUT};

use crate::ModelOptions;
use crate::user::{Result, refuse, require};

pub(crate) const PORT_NUMBER: u8 = 1;

#[derive(Clone, Debug)]
struct Gid {
    gid: Ipv6Addr,
    kind: u32,
    address: Option<LocalGid>,
    /// Whether its interface is in another network namespace.
    is_elsewhere: bool,
}

#[derive(Debug)]
pub(crate) struct Port {
    link_layer: u8,
    lid: u16,
    pub(crate) active_mtu: u8,
    gids: Vec<Option<Gid>>,
    /// The start of the P_Key table. The rest is zeroes.
    pkeys: Vec<u16>,
    pub(crate) requires_grh: bool,
    /// How many more look-ups of a peer's MAC address time out.
    arp_timeouts: AtomicU32,
    pub(super) down: AtomicBool,
}

impl Port {
    /// What the kernel puts in place of the caller's hop limit.
    pub(crate) const ROUTE_HOP_LIMIT: u8 = 64;

    /// An Ethernet port. Its table lists each address as RoCE v1 and then as v2, after a hole such
    /// as a deleted address leaves, so that no index can be taken for granted.
    ///
    /// Emulated programs do take one for granted, and some try every entry. They find each
    /// address four times from index 0, and only as RoCE v2, which is all that the model speaks.
    pub(crate) fn roce(addresses: &[LocalGid], lid: u16, options: &ModelOptions) -> Self {
        let (mut gids, kinds) = match options.emulated {
            true => (Vec::new(), &[gid_type::ROCE_V2; 4][..]),
            false => (vec![None; 2], &[gid_type::ROCE_V1, gid_type::ROCE_V2][..]),
        };
        let mut add = |address: &LocalGid, is_elsewhere| {
            let (gid, address) = (address.gid, Some(address.clone()));
            let entry = |&kind| Some(Gid { gid, kind, address: address.clone(), is_elsewhere });
            gids.extend(kinds.iter().map(entry));
        };
        if let Some(own) = addresses.first().filter(|_| options.other_namespaces) {
            neighbours(own).iter().for_each(|address| add(address, true));
        }
        if options.own_gids {
            addresses.iter().for_each(|address| add(address, false));
        }
        gids.resize(if options.emulated { 16 } else { 255 }, None);
        let most = if options.jumbo_frames { mtu::MTU_4096 } else { mtu::MTU_1024 };
        let least = addresses.iter().map(|it| it.mtu.code()).min();
        Self {
            link_layer: link_layer::ETHERNET,
            lid,
            active_mtu: least.unwrap_or(mtu::MTU_1024).min(most),
            gids,
            pkeys: vec![DEFAULT_PKEY],
            requires_grh: true,
            arp_timeouts: options.arp_timeouts.into(),
            down: false.into(),
        }
    }

    /// An InfiniBand port, whose first GID is the default subnet prefix and its GUID. As on a
    /// ConnectX, the unassigned entries are the prefix alone, which Linux lists like any other.
    pub(crate) fn infiniband(guid: u64, lid: u16, options: &ModelOptions) -> Self {
        let entry = |guid: u64| {
            let gid = crate::nic::infiniband_gid(guid);
            Some(Gid { gid, kind: gid_type::IB, address: None, is_elsewhere: false })
        };
        let mut gids = vec![entry(guid)];
        gids.resize(8, entry(0));
        Self {
            link_layer: link_layer::INFINIBAND,
            lid,
            active_mtu: mtu::MTU_4096,
            gids,
            pkeys: options.partition_keys.clone(),
            requires_grh: options.requires_grh,
            arp_timeouts: 0.into(),
            down: false.into(),
        }
    }

    pub(crate) fn lid(&self) -> u16 {
        self.lid
    }

    /// The entry from which an IP address sends. On InfiniBand that is the port's own GID.
    pub(crate) fn index_of(&self, address: &LocalGid) -> Option<u8> {
        let is_it = |gid: &Gid| {
            gid.kind == gid_type::IB
                || gid.kind == gid_type::ROCE_V2 && !gid.is_elsewhere && gid.gid == address.gid
        };
        self.gids.iter().position(|gid| gid.as_ref().is_some_and(is_it))?.try_into().ok()
    }

    pub(crate) fn gid_at(&self, index: u8) -> [u8; 16] {
        self.gid(index.into()).map_or([0; 16], |gid| gid.gid.octets())
    }

    pub(crate) fn is_roce(&self) -> bool {
        self.link_layer == link_layer::ETHERNET
    }

    pub(crate) fn pkey_table_len(&self) -> u16 {
        if self.is_roce() { 1 } else { 128 }
    }

    pub(crate) fn pkey(&self, index: usize) -> u16 {
        self.pkeys.get(index).copied().unwrap_or(0)
    }

    pub(super) fn attributes(&self, port_num: u8) -> Result<QueryPortResp> {
        require(port_num == PORT_NUMBER, EINVAL, "there is no such port")?;
        const CM_SUP: u32 = 1 << 16;
        const IP_BASED_GIDS: u32 = 1 << 26;
        let (roce, down) = (self.is_roce(), self.down.load(Relaxed));
        Ok(QueryPortResp {
            port_cap_flags: if roce { CM_SUP | IP_BASED_GIDS } else { CM_SUP },
            max_msg_sz: 1 << 30,
            gid_tbl_len: self.gids.len() as u32,
            pkey_tbl_len: self.pkey_table_len(),
            lid: self.lid,
            sm_lid: u16::from(!roce),
            state: if down { port_state::DOWN } else { port_state::ACTIVE },
            max_mtu: mtu::MTU_4096,
            active_mtu: self.active_mtu,
            max_vl_num: u8::from(!roce),
            // Four lanes of 25 Gb/s.
            active_width: 2,
            active_speed: 32,
            phys_state: if down { 3 } else { 5 },
            link_layer: self.link_layer,
            flags: if self.requires_grh { port_flag::GRH_REQUIRED } else { 0 },
            ..QueryPortResp::default()
        })
    }

    fn gid(&self, index: usize) -> Result<&Gid> {
        self.gids.get(index).ok_or(EINVAL)?.as_ref().ok_or(ENODATA)
    }

    pub(super) fn entry(&self, index: u32) -> Result<GidEntry> {
        self.gid(index as usize).map(|gid| GidEntry {
            gid: gid.gid.octets(),
            gid_index: index,
            port_num: PORT_NUMBER.into(),
            gid_type: gid.kind,
            netdev_ifindex: gid.address.as_ref().map_or(0, |address| address.ifindex),
        })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = GidEntry> {
        (0..self.gids.len() as u32).filter_map(|index| self.entry(index).ok())
    }

    /// Checks an address vector as `rdma_fill_sgid_attr` and `ib_resolve_eth_dmac` do.
    pub(super) fn check_path(&self, path: &QpDest) -> Result<()> {
        if path.is_global == 0 {
            return require(
                !self.requires_grh,
                EINVAL,
                "this port needs a GRH, and is_global is 0",
            );
        }
        let empty =
            |errno| refuse(errno, format_args!("the GID table has no entry {}", path.sgid_index));
        let gid = self.gid(path.sgid_index.into()).map_err(empty)?;
        // NVIDIA's kernel modules refuse this. Upstream Linux sends under the other's address.
        let reason = "the source GID is of another network namespace";
        require(!gid.is_elsewhere, ENODEV, reason)?;
        let Some(source) = &gid.address else { return Ok(()) };
        let destination = Ipv6Addr::from(path.dgid).to_canonical();
        require(
            source.gid.to_canonical().is_ipv4() == destination.is_ipv4(),
            EINVAL,
            "one GID is IPv4 and the other IPv6",
        )?;
        require(
            !destination.is_unspecified() && !destination.is_multicast(),
            ENETUNREACH,
            "the destination GID is empty or multicast",
        )?;
        // Linux waits for a second first, which a model spares its tests.
        let timeouts = self.arp_timeouts.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1));
        require(timeouts.is_err(), ETIMEDOUT, "the destination did not answer ARP")
    }

    /// Whether an InfiniBand path's packets have a GRH with an empty GID, which names no port.
    pub(crate) fn names_no_port(&self, path: &QpDest) -> bool {
        let is_empty = |gid: Ipv6Addr| gid.to_bits() as u64 == 0;
        let source = self.gid(path.sgid_index.into());
        path.is_global != 0
            && (is_empty(path.dgid.into()) || source.is_ok_and(|it| is_empty(it.gid)))
    }

    /// The local address that a RoCE path sends from. RoCE v1 is not IP, so it has none.
    pub(crate) fn source(&self, path: &QpDest) -> Option<&LocalGid> {
        let gid = self.gid(path.sgid_index.into()).ok()?;
        gid.address.as_ref().filter(|_| gid.kind == gid_type::ROCE_V2)
    }

    /// Reads a file under `ports/1/`, less its final newline.
    pub(super) fn sysfs(&self, path: &str) -> Result<String> {
        let Some((table, index)) = path.rsplit_once('/') else {
            return Ok(match path {
                "state" if self.down.load(Relaxed) => "1: DOWN".into(),
                "phys_state" if self.down.load(Relaxed) => "3: Disabled".into(),
                "state" => "4: ACTIVE".into(),
                "phys_state" => "5: LinkUp".into(),
                "rate" => "100 Gb/sec (4X EDR)".into(),
                "link_layer" => if self.is_roce() { "Ethernet" } else { "InfiniBand" }.into(),
                "lid" => format!("{:#x}", self.lid),
                "lid_mask_count" => "0".into(),
                _ => return Err(ENOENT),
            });
        };
        let index: usize = index.parse().map_err(|_| ENOENT)?;
        let gid = self.gids.get(index).ok_or(ENOENT).map(Option::as_ref);
        Ok(match table {
            "pkeys" if index < self.pkey_table_len().into() => format!("{:#06x}", self.pkey(index)),
            "gids" => {
                let groups = gid?.map_or([0; 8], |gid| gid.gid.segments());
                groups.map(|group| format!("{group:04x}")).join(":")
            }
            "gid_attrs/types" if gid?.ok_or(EINVAL)?.kind == gid_type::ROCE_V2 => "RoCE v2".into(),
            "gid_attrs/types" => "IB/RoCE v1".into(),
            "gid_attrs/ndevs" => {
                gid?.and_then(|gid| gid.address.as_ref()).ok_or(EINVAL)?.interface.clone()
            }
            _ => return Err(ENOENT),
        })
    }
}

/// The addresses of two other containers on the same NIC. Each namespace numbers its interfaces
/// and assigns its addresses by itself, so one has the interface index of `own`, and the other has
/// its address.
fn neighbours(own: &LocalGid) -> [LocalGid; 2] {
    let (mut same_index, mut same_address) = (own.clone(), own.clone());
    same_index.gid = Ipv4Addr::new(198, 51, 100, 7).to_ipv6_mapped();
    (same_address.ifindex, same_address.interface) = (own.ifindex + 1, "elsewhere0".into());
    [same_index, same_address]
}
