//! Checks of one device.

use std::collections::BTreeSet;
use std::net::IpAddr;

use bellpull::verbs::{self, GidKind, LinkLayer, PathSettings, PortState};
use bellpull_providers::internal::GidExt;

use super::{Finding, Level, counters, partition};
use crate::inventory::{Device, Gid, Port};
use crate::sysfs::{Directory, Pci};

/// An interface's MTU that leaves room for 4096 bytes and every header.
const JUMBO: u32 = 4200;

pub fn examine(device: &Device, settings: &PathSettings) -> Vec<Finding> {
    let mut findings = vec![match &device.capabilities {
        Ok(_) => Finding::ok("open", "it opens"),
        Err(why) => Finding::new(Level::Failure, "open", why),
    }];
    findings.extend(device.pci.as_ref().and_then(pci_link));

    let is_meant = |port: &&Port| settings.device_port.is_none_or(|number| number == port.number);
    let (bare, ports): (Vec<_>, Vec<_>) =
        device.ports.iter().filter(is_meant).partition(|port| lacks_roce(port));
    let mut of_ports = Vec::from_iter(without_roce(&bare));
    // A spare port need not be cabled.
    let any_active = ports.iter().any(|port| port.state == PortState::Active);
    for port in ports {
        of_ports.push(link(port, if any_active { Level::Warning } else { Level::Failure }));
        match (port.state, port.link_layer) {
            (PortState::Active, LinkLayer::Ethernet) => {
                of_ports.push(gids(port));
                of_ports.extend(mtus(port));
            }
            (PortState::Active, _) => of_ports.extend(partition::examine(port, settings)),
            _ => {}
        }
        of_ports.extend(counters::examine(port));
    }
    // One good port is enough, since the library finds it, unless the settings name another.
    let has_good_port =
        device.unusable.is_none() || device.by_settings && settings.device_port.is_none();
    let worst = if has_good_port { Level::Warning } else { Level::Failure };
    findings.extend(of_ports.into_iter().map(|it| Finding { level: it.level.min(worst), ..it }));

    let is_explained = findings.iter().any(|finding| finding.level == Level::Failure);
    if let Some(why) = device.unusable.as_ref().filter(|_| !is_explained) {
        findings.push(Finding::new(Level::Failure, "path", why));
    }
    findings
}

/// Softens the findings of a device that programs do not need, since they get `chosen`.
pub fn as_spare(mut findings: Vec<Finding>, chosen: &str) -> Vec<Finding> {
    // Such a device is for others, such as another container, and so is the state of its ports.
    if findings.first().is_some_and(|open| open.level == Level::Failure) {
        findings.truncate(1);
    }
    for finding in findings.iter_mut().filter(|finding| finding.level == Level::Failure) {
        finding.level = Level::Warning;
        finding.text += &format!(" (a spare: programs get {chosen})");
    }
    findings
}

/// Whether it is an active Ethernet port whose GID table has no room, so that no address helps.
fn lacks_roce(port: &Port) -> bool {
    let has_no_table = port.sysfs.as_ref().is_some_and(|port| !port.join("gids/0").exists());
    port.link_layer == LinkLayer::Ethernet && port.state == PortState::Active && has_no_table
}

/// One finding for all such ports, as a NIC in switchdev mode has one for each of its VFs.
fn without_roce(ports: &[&Port]) -> Option<Finding> {
    let text = match ports {
        [] => return None,
        [port] => format!("port {} has RoCE turned off", port.number),
        _ => format!("{} ports have RoCE turned off", ports.len()),
    };
    Some(Finding::new(Level::Failure, "gids", text).remedy(
        "in switchdev mode, use one of the NIC's VFs or SFs; otherwise see enable_roce in `devlink \
         dev param`",
    ))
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
    let is_routable = |gid: &&&Gid| verbs::Gid::from(gid.address).is_routable();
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
        (true, true) => {
            let remedy = format!("{add}; a container needs an interface of its own on this NIC");
            (Level::Failure, "no GID in this network namespace", remedy)
        }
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
