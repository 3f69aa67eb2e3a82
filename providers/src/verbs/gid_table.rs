//! Which entries of a port's GID table a connection may use.
//!
//! The kernel lists more than that. On InfiniBand, unassigned entries appear as a subnet prefix
//! with no GUID. On RoCE, containers that share a NIC all see one table, which holds the addresses
//! of every network namespace.

use bellpull_base::{ErrorExt, error, log};

use super::interfaces::{self, Interfaces};
use super::{Device, DeviceKind, GidChoice, GidEntry, GidKind, LinkLayer, Port};
use crate::{Error, Result};

/// An entry that belongs to this network namespace.
#[derive(Clone, Copy, Debug)]
pub(super) struct LocalGid {
    pub entry: GidEntry,
    /// How many of the GID's 128 bits name its subnet.
    pub prefix_len: u8,
}

/// A port's GID table, sorted by whom each entry belongs to.
#[derive(Debug, Default)]
pub(super) struct GidTable {
    pub own: Vec<LocalGid>,
    /// RoCE entries whose address is not on their interface in this network namespace.
    pub foreign: Vec<GidEntry>,
    /// InfiniBand entries that have no GUID.
    pub empty: Vec<GidEntry>,
}

impl GidTable {
    /// Reads the table, as seen from the calling thread's network namespace.
    pub fn read(device: &Device, port: u8) -> Result<Self> {
        let entries = device.control().gids(port)?;
        let has_interfaces = entries.iter().any(|entry| entry.interface.is_some());
        // A sandbox can forbid listing the interfaces. Every entry then counts as this namespace's.
        let unknown = |error: &Error| log!(WARN, %error, "cannot tell whose the GIDs are");
        let interfaces =
            has_interfaces.then(Interfaces::read).and_then(|it| it.inspect_err(unknown).ok());
        // The addresses of `soft` are those of its own socket, whichever thread asks.
        let is_shared = device.kind() != DeviceKind::Embedded && interfaces.is_some();
        let interfaces = interfaces.unwrap_or_default();
        let mut table = Self::default();
        for entry in entries {
            match entry.interface.map(|index| interfaces.prefix_len(index, entry.gid)) {
                _ if entry.is_empty() => table.empty.push(entry),
                Some(None) if is_shared => table.foreign.push(entry),
                found => {
                    table.own.push(LocalGid { entry, prefix_len: found.flatten().unwrap_or(128) })
                }
            }
        }
        Ok(table)
    }

    /// The entries that a connection may use, narrowed to `choice`. There is at least one.
    ///
    /// Another namespace's entry is used only if it is named. An upstream kernel allows that, and
    /// sends under that namespace's address, which is how a bridged container borrows its host's.
    pub fn usable(&self, port: &Port, choice: Option<&GidChoice>) -> Result<Vec<LocalGid>> {
        let usable: Vec<_> = self.own.iter().copied().filter(|it| can_send(&it.entry)).collect();
        let named_interface = match choice {
            Some(GidChoice::Interface(name)) => interfaces::index_of(name),
            _ => None,
        };
        let is_chosen = |entry: &GidEntry| match choice {
            None => true,
            Some(GidChoice::Index(index)) => entry.index == *index,
            Some(GidChoice::Address(gid)) => entry.gid == *gid,
            Some(GidChoice::Interface(_)) => {
                entry.interface.is_some_and(|i| Some(i) == named_interface)
            }
        };
        let chosen: Vec<_> = usable.iter().copied().filter(|it| is_chosen(&it.entry)).collect();
        if !chosen.is_empty() {
            return Ok(chosen);
        }
        if let Some(GidChoice::Index(_) | GidChoice::Address(_)) = choice
            && let Some(&entry) = self.foreign.iter().find(|it| can_send(it) && is_chosen(it))
        {
            log!(WARN, gid = %entry.gid, "using a GID of another network namespace");
            // The index of its interface means nothing here.
            return Ok(vec![LocalGid {
                entry: GidEntry { interface: None, ..entry },
                prefix_len: 128,
            }]);
        }
        let wanted = match choice.filter(|_| !usable.is_empty()) {
            None => return Err(self.why_none(port)),
            Some(GidChoice::Index(index)) => format!("at index {index}"),
            Some(GidChoice::Address(gid)) => gid.to_string(),
            Some(GidChoice::Interface(name)) => format!("on an interface called {name:?}"),
        };
        let list: Vec<_> = usable.iter().map(|it| describe(&it.entry)).collect();
        let (number, list) = (port.number, list.join(", "));
        Err(error!(NotFound, "port {number} has no usable GID {wanted}; it has {list}"))
    }

    fn why_none(&self, port: &Port) -> Error {
        let number = port.number;
        if port.link_layer == LinkLayer::InfiniBand {
            return error!(Unreachable, "port {number} has no GID")
                .remedy("give it a port GUID, and check that a subnet manager runs");
        }
        // Every port has a link-local GID, even while no interface has that address.
        match self.foreign.iter().find(|entry| can_send(entry) && !entry.gid.is_link_local()) {
            None => error!(Unreachable, "port {number} has no RoCE v2 GID")
                .remedy("bring its network interface up and give it an IP address"),
            Some(GidEntry { gid, .. }) => error!(
                Unreachable,
                "port {number} has no RoCE v2 GID in this network namespace, only those of \
                 others, such as {gid}"
            )
            .remedy(
                "give the container an interface on this NIC (a macvlan, ipvlan or VF) with an \
                 IP address, or use the host's network",
            ),
        }
    }
}

/// Bellpull does not speak RoCE v1, and an address vector has 8 bits for the index.
fn can_send(entry: &GidEntry) -> bool {
    entry.kind != GidKind::RoceV1 && entry.index < 255
}

fn describe(entry: &GidEntry) -> String {
    match entry.interface.and_then(interfaces::name_of) {
        Some(name) => format!("{} (index {}, on {name})", entry.gid, entry.index),
        None => format!("{} (index {})", entry.gid, entry.index),
    }
}
