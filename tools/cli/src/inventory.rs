//! What is known of each device: from the device itself if it opens, and from sysfs in any case.

use std::net::IpAddr;

use anyhow::Result;
use bellpull::verbs::{self, Capabilities, DeviceInfo, DeviceKind, GidKind, LinkLayer, PortState};
use bellpull_providers::internal::{self, DeviceInfoExt};

use crate::flags::DeviceFlags;
use crate::sysfs::{Directory, Pci};

pub struct Inventory {
    /// Those that were named, or else all, in the library's order of preference.
    pub devices: Vec<Device>,
    /// The device that a program would get, or why it would get none.
    pub chosen: Result<String, String>,
    pub named: bool,
}

pub struct Device {
    pub name: String,
    pub kind: DeviceKind,
    /// Why it cannot carry traffic now.
    pub unusable: Option<String>,
    /// Whether only the path settings make it unusable.
    pub by_settings: bool,
    /// Why another of its kind is preferred, though it is usable.
    pub outranked: Option<String>,
    /// What it can do, or why it cannot even be opened.
    pub capabilities: Result<Capabilities, String>,
    pub driver: Option<String>,
    pub firmware: Option<String>,
    pub board: Option<String>,
    pub pci: Option<Pci>,
    pub ports: Vec<Port>,
}

pub struct Port {
    pub number: u8,
    pub state: PortState,
    pub link_layer: LinkLayer,
    pub mtu: Option<u32>,
    pub rate: Option<String>,
    /// On InfiniBand.
    pub lid: Option<u16>,
    pub gids: Vec<Gid>,
    /// Only the kernel's devices have one.
    pub sysfs: Option<Directory>,
}

pub struct Gid {
    pub index: u16,
    pub address: IpAddr,
    pub kind: GidKind,
    pub interface: Option<String>,
}

impl Inventory {
    /// It fails only if a setting is wrong, or the flags name a device that does not exist.
    pub fn take(flags: &DeviceFlags) -> Result<Self> {
        let (names, mut listed) = (flags.names(), verbs::devices(&flags.device_options(None))?);
        for name in &names {
            if !listed.iter().any(|device| device.name == *name) {
                // The library's error lists those that there are.
                verbs::open(&flags.device_options(Some(name)))?;
            }
        }
        listed.retain(|device| names.is_empty() || names.contains(&device.name.as_str()));
        let chosen = verbs::open(&flags.device_options(names.first().copied()));
        Ok(Self {
            devices: listed.into_iter().map(|device| Device::examine(device, flags)).collect(),
            chosen: chosen.map(|device| device.name().into()).map_err(|error| error.to_string()),
            named: !names.is_empty(),
        })
    }

    /// The device that a program would get.
    pub fn chosen_device(&self) -> Option<&Device> {
        self.devices.iter().find(|device| self.chosen.as_ref() == Ok(&device.name))
    }
}

impl Device {
    fn examine(listed: DeviceInfo, flags: &DeviceFlags) -> Self {
        let outranked = listed.outranked().map(str::to_owned);
        let by_settings = listed.is_ruled_out_by_settings();
        let DeviceInfo { name, kind, unusable, .. } = listed;
        let opened = verbs::open(&flags.device_options(Some(&name))).map_err(|error| {
            let text = error.to_string();
            text.strip_prefix(&format!("{name}: ")).unwrap_or(&text).to_owned()
        });
        let in_kernel = matches!(kind, DeviceKind::Hardware | DeviceKind::Kernel);
        let card = in_kernel.then(|| Directory::root().join("class/infiniband").join(&name));
        let card = card.as_ref();
        let ports = match &opened {
            Ok(device) => (1..=device.capabilities().ports)
                .filter_map(|number| Port::ask(device, number, card))
                .collect(),
            Err(_) => card
                .iter()
                .flat_map(|card| card.join("ports").children())
                .filter_map(Port::read)
                .collect(),
        };
        let capabilities = opened.map(|device| device.capabilities().clone());
        let firmware = capabilities.as_ref().ok().map(|can| can.firmware.clone());
        Self {
            unusable: unusable.map(|why| why.to_string()),
            by_settings,
            outranked,
            driver: card.and_then(|card| card.link("device/driver")),
            firmware: card
                .and_then(|card| card.text("fw_ver"))
                .or(firmware)
                .filter(|v| !v.is_empty()),
            board: card.and_then(|card| card.text("board_id")),
            pci: card.and_then(Pci::of),
            name,
            kind,
            capabilities,
            ports,
        }
    }
}

impl Port {
    fn ask(device: &verbs::Device, number: u8, card: Option<&Directory>) -> Option<Self> {
        let port = device.port(number).ok()?;
        let sysfs = card.map(|card| card.join(format!("ports/{number}")));
        let gid = |entry: verbs::GidEntry| Gid {
            index: entry.index,
            address: entry.gid.ip(),
            kind: entry.kind,
            interface: entry.interface.and_then(interface_name),
        };
        Some(Self {
            number,
            state: port.state,
            link_layer: port.link_layer,
            mtu: Some(port.mtu.bytes()),
            rate: sysfs.as_ref().and_then(|port| port.text("rate")),
            lid: (port.link_layer == LinkLayer::InfiniBand).then_some(port.lid),
            gids: device.gids(number).unwrap_or_default().into_iter().map(gid).collect(),
            sysfs,
        })
    }

    fn read(port: Directory) -> Option<Self> {
        // The numbers are those of `enum ib_port_state`.
        let state = match port.text("state")?.split(':').next()? {
            "4" | "5" => PortState::Active,
            "2" | "3" => PortState::Initializing,
            _ => PortState::Down,
        };
        let is_ethernet = port.text("link_layer")? == "Ethernet";
        let link_layer = if is_ethernet { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
        let gid = |file: Directory| {
            let index = file.name().parse().ok()?;
            let (entry, interface) =
                internal::gid_in_sysfs(|path| port.text(path), link_layer, index)?;
            Some(Gid { index, address: entry.gid.ip(), kind: entry.kind, interface })
        };
        Some(Self {
            number: port.name().parse().ok()?,
            state,
            link_layer,
            mtu: None,
            rate: port.text("rate"),
            lid: port
                .text("lid")
                .filter(|_| !is_ethernet)
                .and_then(|lid| bellpull_base::text::integer(&lid).ok()),
            gids: port.join("gids").children().into_iter().filter_map(gid).collect(),
            sysfs: Some(port),
        })
    }
}

fn interface_name(index: u32) -> Option<String> {
    nix::net::if_::if_indextoname(index).ok()?.into_string().ok().filter(|name| !name.is_empty())
}
