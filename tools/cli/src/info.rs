//! `bellpull info`.

use std::fmt::{self, Display};

use anyhow::{Result, anyhow};
use bellpull::verbs::{Atomicity, Capabilities, DeviceKind, GidKind, LinkLayer, PortState};
use bellpull_providers::internal;
use clap::Arg;
use serde_json::{Value, json};

use crate::flags::DeviceFlags;
use crate::inventory::{Device, Gid, Inventory, Port};
use crate::output;
use crate::sysfs::{Pci, PciLink};

const NOTES: &str = "\
It fails only if no device would be chosen. SYSFS_PATH names another root for sysfs.

Examples:
  bellpull info
  bellpull info --device mlx5_0 --json";

#[derive(clap::Args)]
#[command(after_help = NOTES, mut_args = hide_if_unused)]
pub struct Arguments {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    device: DeviceFlags,
}

/// It takes all the flags of the others, so that a script can give each the same. Only those that
/// bear on the choice of a device have any effect.
fn hide_if_unused(flag: Arg) -> Arg {
    const USED: [&str; 6] =
        ["device", "json", "gid", "device-port", "partition-key", "udp-source-port"];
    let is_used = flag.get_long().is_some_and(|name| USED.contains(&name));
    flag.hide(!is_used)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let inventory = Inventory::take(&arguments.device)?;
    let reason = reason(&inventory);
    if arguments.json {
        let devices: Vec<_> = inventory.devices.iter().map(Device::to_json).collect();
        let chosen = inventory.chosen.as_ref().ok();
        output::line(json!({
            "version": crate::VERSION,
            "devices": devices,
            "chosen": chosen,
            "reason": reason,
        }))?;
    } else {
        inventory.devices.iter().try_for_each(output::line)?;
        if let Ok(name) = &inventory.chosen {
            output::line(format_args!("{name} would be chosen: {reason}"))?;
        }
    }
    inventory.chosen.map(drop).map_err(|why| anyhow!(why))
}

fn reason(inventory: &Inventory) -> String {
    let chosen = match &inventory.chosen {
        Ok(_) if inventory.named => return "it was named".into(),
        Ok(chosen) => chosen,
        Err(why) => return why.clone(),
    };
    let earlier = inventory.devices.iter().take_while(|device| device.name != *chosen);
    let earlier: Vec<_> = earlier.map(|device| device.name.as_str()).collect();
    let mut reason = String::from("it is the best usable device by kind, routable GID and rate");
    if !earlier.is_empty() {
        reason += &format!(", and comes after {}", earlier.join(", "));
    }
    let kind = inventory.chosen_device().map(|device| device.kind);
    let rivals = inventory.devices.iter().filter(|device| Some(device.kind) == kind);
    let rivals: Vec<_> = rivals
        .filter_map(|device| Some((device.name.as_str(), device.outranked.as_ref()?)))
        .collect();
    for alike in rivals.chunk_by(|a, b| a.1 == b.1) {
        let names: Vec<_> = alike.iter().map(|&(name, _)| name).collect();
        reason += &format!("; {}: {}", names.join(", "), alike[0].1);
    }
    reason
}

impl Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.name, kind(self.kind).1)?;
        let mut row = |label: &str, value: Option<&dyn Display>| {
            value.map_or(Ok(()), |value| writeln!(f, "  {label:10}{value}"))
        };
        let texts = [
            ("UNUSABLE", &self.unusable),
            ("driver", &self.driver),
            ("board", &self.board),
            ("firmware", &self.firmware),
            ("PCIe", &self.pci.as_ref().map(describe_pci)),
        ];
        for (label, text) in texts {
            row(label, text.as_ref().map(|text| text as _))?;
        }
        if let Ok(can) = &self.capabilities {
            row("atomics", Some(&atomics(can.atomics).1))?;
            row("limits", Some(&describe_limits(can)))?;
            let source_port =
                if can.udp_source_port { "can be chosen" } else { "cannot be chosen" };
            row("UDP", Some(&format_args!("the source port {source_port}")))?;
        }
        for port in &self.ports {
            row(&format!("port {}", port.number), Some(&describe_port(port)))?;
            for Gid { index, address, kind, interface } in &port.gids {
                let on = interface.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
                let gid = format!("{address} ({}{on})", protocol(*kind).1);
                row(&format!("  GID {index}"), Some(&gid))?;
            }
        }
        Ok(())
    }
}

fn describe_pci(pci: &Pci) -> String {
    let link = pci.link.map(|link| match pci.best_link {
        Some(best) => format!("{link} of {best}"),
        None => link.to_string(),
    });
    listed([Some(pci.address.clone()), link, pci.numa_node.map(|node| format!("NUMA node {node}"))])
}

fn describe_limits(can: &Capabilities) -> String {
    format!(
        "{} queue pairs {} deep, {} segments, {} bytes inline, {} reads in flight",
        can.max_queue_pairs,
        can.max_queue_depth,
        can.max_segments,
        can.max_inline,
        can.max_read_depth
    )
}

fn describe_port(port: &Port) -> String {
    listed([
        Some(state(port.state).into()),
        Some(link_layer(port.link_layer).into()),
        port.rate.clone(),
        port.mtu.map(|mtu| format!("MTU {mtu}")),
        port.lid.map(|lid| format!("LID {lid:#x}")),
    ])
}

fn listed<const N: usize>(parts: [Option<String>; N]) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

impl Device {
    fn to_json(&self) -> Value {
        let link = |link: PciLink| json!({ "gt_per_s": link.gigatransfers, "lanes": link.lanes });
        json!({
            "name": self.name,
            "kind": kind(self.kind).0,
            "unusable": self.unusable,
            "driver": self.driver,
            "board": self.board,
            "firmware": self.firmware,
            "pci": self.pci.as_ref().map(|pci| json!({
                "address": pci.address,
                "link": pci.link.map(link),
                "best_link": pci.best_link.map(link),
                "numa_node": pci.numa_node,
            })),
            "capabilities": self.capabilities.as_ref().ok().map(|can| json!({
                "atomics": atomics(can.atomics).0,
                "udp_source_port": can.udp_source_port,
                "places_before_ack": can.places_before_ack,
                "max_queue_pairs": can.max_queue_pairs,
                "max_queue_depth": can.max_queue_depth,
                "max_cq_depth": can.max_cq_depth,
                "max_segments": can.max_segments,
                "max_inline": can.max_inline,
                "max_read_depth": can.max_read_depth,
            })),
            "ports": self.ports.iter().map(Port::to_json).collect::<Vec<_>>(),
        })
    }
}

impl Port {
    fn to_json(&self) -> Value {
        let gid = |gid: &Gid| {
            json!({
                "index": gid.index,
                "address": gid.address.to_string(),
                "kind": protocol(gid.kind).0,
                "interface": gid.interface,
            })
        };
        json!({
            "number": self.number,
            "state": state(self.state),
            "link_layer": link_layer(self.link_layer).to_lowercase(),
            "gbit_per_s": self.rate.as_deref().and_then(internal::gigabits),
            "mtu": self.mtu,
            "lid": self.lid,
            "gids": self.gids.iter().map(gid).collect::<Vec<_>>(),
        })
    }
}

/// Its name for programs, and its words for people.
fn kind(kind: DeviceKind) -> (&'static str, &'static str) {
    match kind {
        DeviceKind::Hardware => ("hardware", "a NIC"),
        DeviceKind::Kernel => ("kernel", "a software device in the kernel"),
        DeviceKind::Model => ("model", "a NIC's driver over a virtual NIC, used only by name"),
        _ => ("embedded", "RoCE v2 over a UDP socket, inside the process"),
    }
}

fn atomics(atomicity: Atomicity) -> (&'static str, &'static str) {
    match atomicity {
        Atomicity::Global => ("global", "atomic against CPUs too"),
        Atomicity::Device => ("device", "atomic only against this device's own"),
        _ => ("none", "none"),
    }
}

fn state(state: PortState) -> &'static str {
    match state {
        PortState::Active => "active",
        PortState::Initializing => "initializing",
        _ => "down",
    }
}

fn link_layer(layer: LinkLayer) -> &'static str {
    if layer == LinkLayer::InfiniBand { "InfiniBand" } else { "Ethernet" }
}

fn protocol(kind: GidKind) -> (&'static str, &'static str) {
    match kind {
        GidKind::RoceV2 => ("roce-v2", "RoCE v2"),
        GidKind::RoceV1 => ("roce-v1", "RoCE v1"),
        _ => ("infiniband", "InfiniBand"),
    }
}
