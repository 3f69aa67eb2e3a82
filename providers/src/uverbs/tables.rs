//! A port's attributes, and its tables of GIDs and partition keys.

use std::net::Ipv6Addr;

use bellpull_base::{ErrorExt, error, log, text};
use bellpull_hw_specs::uverbs::{
    self as abi, attr, cmd, gid_type, link_layer, method, object, port_flag, port_state,
};
use zerocopy::IntoBytes;

use super::{Call, Context};
use crate::verbs::{GidEntry, GidKind, LinkLayer, Mtu, Port, PortState};
use crate::{Error, Result};

/// As many entries as one attribute's 16-bit length can cover.
const MAX_GIDS: usize = u16::MAX as usize / size_of::<abi::GidEntry>();

impl Context {
    pub(super) fn query_port(&self, number: u8) -> Result<(Port, abi::QueryPortResp)> {
        let request = abi::QueryPort { port_num: number, ..Default::default() };
        let raw: abi::QueryPortResp = self
            .command(cmd::QUERY_PORT, &request)
            .map_err(|cause| Error::os(format_args!("query port {number}"), cause))?;
        let port = Port {
            number,
            state: match raw.state {
                port_state::ACTIVE | port_state::ACTIVE_DEFER => PortState::Active,
                port_state::INIT | port_state::ARMED => PortState::Initializing,
                _ => PortState::Down,
            },
            link_layer: match raw.link_layer {
                link_layer::ETHERNET => LinkLayer::Ethernet,
                _ => LinkLayer::InfiniBand,
            },
            // The kernel gives 0 for a link too narrow for any.
            mtu: Mtu::from_code(raw.active_mtu).unwrap_or(Mtu::MIN),
            max_message: raw.max_msg_sz,
            lid: raw.lid,
            needs_global_route: raw.flags & port_flag::GRH_REQUIRED != 0,
        };
        Ok((port, raw))
    }

    pub(super) fn gid_table(&self, port: u8) -> Result<Vec<GidEntry>> {
        let mut entries = vec![abi::GidEntry::default(); MAX_GIDS];
        let mut count = 0u64;
        let entry_size = size_of::<abi::GidEntry>() as u64;
        let call = Call::new(object::DEVICE, method::QUERY_GID_TABLE)
            .input_value(attr::QUERY_GID_TABLE_ENTRY_SIZE, entry_size.as_bytes())
            .output(attr::QUERY_GID_TABLE_RESP_ENTRIES, entries.as_mut_bytes())
            .output(attr::QUERY_GID_TABLE_RESP_NUM_ENTRIES, count.as_mut_bytes());
        // SAFETY: the command gives the device no memory.
        if let Err(cause) = unsafe { self.call(call) } {
            log!(DEBUG, %cause, "no GID table by ioctl, as before Linux 5.10; reading sysfs");
            return self.gid_table_in_sysfs(port);
        }
        let filled = entries.iter().take(count as usize);
        let of_port = filled.filter(|entry| entry.port_num == port.into()).filter_map(|entry| {
            Some(GidEntry {
                index: entry.gid_index.try_into().ok()?,
                gid: entry.gid.into(),
                kind: match entry.gid_type {
                    gid_type::IB => GidKind::InfiniBand,
                    gid_type::ROCE_V1 => GidKind::RoceV1,
                    gid_type::ROCE_V2 => GidKind::RoceV2,
                    _ => return None,
                },
                interface: Some(entry.netdev_ifindex).filter(|&index| index != 0),
            })
        });
        Ok(of_port.collect())
    }

    fn gid_table_in_sysfs(&self, number: u8) -> Result<Vec<GidEntry>> {
        let (port, raw) = self.query_port(number)?;
        let read = |path: &str| self.kernel.attribute(&format!("ports/{number}/{path}")).ok();
        let entry = |index| {
            let (entry, interface) = gid_in_sysfs(read, port.link_layer, index)?;
            // An interface whose name is unknown here is in another network namespace.
            (entry.interface.is_some() || interface.is_none()).then_some(entry)
        };
        Ok((0..raw.gid_tbl_len.min(MAX_GIDS as u32) as u16).filter_map(entry).collect())
    }

    pub(super) fn partition_table(
        &self,
        port: u8,
        is_last: &dyn Fn(u16) -> bool,
    ) -> Result<Vec<u16>> {
        let key = |index| {
            let path = format!("ports/{port}/pkeys/{index}");
            let value =
                self.kernel.attribute(&path).map_err(|e| Error::os(format!("read {path}"), e));
            text::integer(&value?)
                .map_err(|_| error!(DeviceFailed, "{path} holds no partition key"))
        };
        let mut keys = Vec::new();
        for index in 0..self.query_port(port)?.1.pkey_tbl_len {
            let key = key(index)?;
            keys.push(key);
            if is_last(key) {
                break;
            }
        }
        Ok(keys)
    }
}

/// A filled entry of a port's GID table, and the name of its interface. `read` gives the
/// text of a file in the port's directory of sysfs.
pub fn gid_in_sysfs(
    read: impl Fn(&str) -> Option<String>,
    link_layer: LinkLayer,
    index: u16,
) -> Option<(GidEntry, Option<String>)> {
    let read = |table| read(&format!("{table}/{index}")).map(|text| text.trim().to_owned());
    let gid = read("gids")?.parse::<Ipv6Addr>().ok()?.octets().into();
    let kind = match link_layer {
        LinkLayer::InfiniBand => GidKind::InfiniBand,
        LinkLayer::Ethernet if read("gid_attrs/types")? == "RoCE v2" => GidKind::RoceV2,
        LinkLayer::Ethernet => GidKind::RoceV1,
    };
    let name = read("gid_attrs/ndevs").filter(|name| !name.is_empty());
    let interface = name.as_deref().and_then(|name| nix::net::if_::if_nametoindex(name).ok());
    let entry = GidEntry { index, gid, kind, interface };
    (!entry.is_empty()).then_some((entry, name))
}
