//! Checks of one device.

use std::collections::BTreeSet;
use std::net::IpAddr;

use bellpull::verbs::{GidKind, LinkLayer, PortState};

use super::{Finding, Level, counters};
use crate::inventory::{Device, Gid, Port};
use crate::sysfs::{Directory, Pci};

/// An interface's MTU that leaves room for 4096 bytes and every header.
const JUMBO: u32 = 4200;

pub fn examine(device: &Device) -> Vec<Finding> {
    let mut findings = vec![match &device.capabilities {
        Ok(_) => Finding::ok("open", "it opens"),
        Err(why) => Finding::new(Level::Failure, "open", why),
    }];
    findings.extend(device.pci.as_ref().and_then(pci_link));
    // A spare port need not be cabled.
    let any_active = device.ports.iter().any(|port| port.state == PortState::Active);
    for port in &device.ports {
        findings.push(link(port, if any_active { Level::Warning } else { Level::Failure }));
        if port.state == PortState::Active && port.link_layer == LinkLayer::Ethernet {
            findings.push(gids(port));
            findings.extend(mtus(port));
        }
        if let Some(sysfs) = &port.sysfs {
            findings.extend(counters::examine(port.number, sysfs));
        }
    }
    findings
}

fn pci_link(pci: &Pci) -> Option<Finding> {
    let (link, best) = (pci.link?, pci.best_link?);
    if link.lanes >= best.lanes && link.gigatransfers >= best.gigatransfers {
        return Some(Finding::ok("pcie", link));
    }
    let text = format!("the link runs at {link}, and the card can do {best}");
    let remedy = "reseat the card, or move it to a faster or wider slot";
    Some(Finding::new(Level::Warning, "pcie", text).remedy(remedy))
}

fn link(port: &Port, if_idle: Level) -> Finding {
    let number = port.number;
    let physical = port.sysfs.as_ref().and_then(|port| port.text("phys_state")).unwrap_or_default();
    let (state, remedy) = match (port.state, port.link_layer) {
        (PortState::Active, _) => {
            let rate = port.rate.as_ref().map(|rate| format!(" at {rate}")).unwrap_or_default();
            return Finding::ok("link", format_args!("port {number} is active{rate}"));
        }
        (PortState::Initializing, LinkLayer::InfiniBand) => {
            ("has no subnet manager", "start one, such as opensm, somewhere on the fabric")
        }
        (_, LinkLayer::InfiniBand) if physical.contains("Disabled") => {
            ("is disabled", "enable it with ibportstate")
        }
        (_, LinkLayer::InfiniBand) => ("is down", "check the cable and the switch's port"),
        _ => ("is down", "`ip link set INTERFACE up`, and check the cable and the switch's port"),
    };
    Finding::new(if_idle, "link", format_args!("port {number} {state}")).remedy(remedy)
}

fn gids(port: &Port) -> Finding {
    let number = port.number;
    let v2: Vec<_> = port.gids.iter().filter(|gid| gid.kind == GidKind::RoceV2).collect();
    let is_routable = |gid: &&&Gid| match gid.address {
        IpAddr::V4(address) => !address.is_link_local(),
        IpAddr::V6(address) => !address.is_unicast_link_local(),
    };
    let routable: BTreeSet<_> = v2.iter().filter(is_routable).map(|gid| gid.address).collect();
    let routable: Vec<_> = routable.iter().map(IpAddr::to_string).collect();
    if !routable.is_empty() {
        return Finding::ok("gids", format_args!("port {number} has {}", routable.join(", ")));
    }
    let interface = port.gids.iter().find_map(|gid| gid.interface.as_deref());
    let add = format!("`ip address add ADDRESS/PREFIX dev {}`", interface.unwrap_or("INTERFACE"));
    let (level, lack, remedy) = match (v2.is_empty(), port.gids.is_empty()) {
        (false, _) => (Level::Warning, "only link-local RoCE v2 GIDs", add),
        (true, false) => {
            (Level::Failure, "only RoCE v1 GIDs", "enable RoCE v2 in the card's firmware".into())
        }
        (true, true) => (Level::Failure, "no GID", format!("{add}, in this network namespace")),
    };
    Finding::new(level, "gids", format_args!("port {number} has {lack}")).remedy(remedy)
}

fn mtus(port: &Port) -> Vec<Finding> {
    let gids = port.gids.iter().filter(|_| port.sysfs.is_some());
    let interfaces: BTreeSet<_> = gids.filter_map(|gid| gid.interface.as_ref()).collect();
    let examine = |name: &String| {
        let mtu: u32 = Directory::root().join("class/net").join(name).value("mtu")?;
        let text = format!("{name} has MTU {mtu}");
        if mtu >= JUMBO || port.mtu == Some(4096) {
            return Some(Finding::ok("mtu", text));
        }
        let text = format!("{text}, too small for RoCE's largest packets");
        Some(Finding::new(Level::Warning, "mtu", text).remedy(format_args!(
            "for full speed, `ip link set {name} mtu {JUMBO}`, and the same on every switch and peer"
        )))
    };
    interfaces.into_iter().filter_map(examine).collect()
}
