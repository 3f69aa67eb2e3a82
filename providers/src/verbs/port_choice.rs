//! Choosing one of a device's ports. Devices are compared by their chosen ports too.

use std::cmp::Reverse;

use bellpull_base::{ErrorExt, error};

use super::gid_table::{GidTable, LocalGid};
use super::partition::Partitions;
use super::{Device, LinkLayer, PathSettings, Port, PortState};
use crate::{Error, Result};

/// The most ports whose faults one error lists. A NIC in switchdev mode can have hundreds.
const MAX_REASONS: usize = 4;

/// How good a usable port is. Greater is better, and the first field counts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Merit {
    /// Whether it can reach beyond its own link. Every InfiniBand port can. A RoCE port has a
    /// link-local GID as soon as it is up, and needs a configured address for more.
    pub routable: bool,
    /// In Mb/s, or 0 if it is not known.
    pub rate: u32,
}

/// The port for a new queue pair. One that `settings` name need not be active yet.
pub(super) fn for_queue_pair(device: &Device, settings: &PathSettings) -> Result<Port> {
    match settings.device_port {
        Some(number) => device.port(number),
        None if device.capabilities().ports == 1 => active(device, 1),
        None => best(device, settings).map(|(port, _)| port),
    }
}

/// The best port that meets `settings` and can carry traffic now. Of equals, the first wins.
pub(crate) fn best(device: &Device, settings: &PathSettings) -> Result<(Port, Merit)> {
    let all = 1..=device.capabilities().ports;
    let (mut usable, mut faults) = (Vec::new(), Vec::new());
    for number in settings.device_port.map_or(all, |number| number..=number) {
        match assess(device, number, settings) {
            Ok(found) => usable.push(found),
            Err(fault) => faults.push(fault),
        }
    }
    usable.into_iter().min_by_key(|&(_, merit)| Reverse(merit)).ok_or_else(|| combine(&faults))
}

fn assess(device: &Device, number: u8, settings: &PathSettings) -> Result<(Port, Merit)> {
    let port = active(device, number)?;
    let is_infiniband = port.link_layer == LinkLayer::InfiniBand;
    if !is_infiniband && device.listing().is_some_and(|sysfs| !sysfs.has_gid_table(number)) {
        return Err(error!(Unreachable, "port {number} has RoCE turned off"));
    }
    let gids = GidTable::read(device, number)?.usable(&port, settings.gid.as_ref())?;
    Partitions::read(device, &port, settings)?;
    let is_routable =
        |own: &LocalGid| !own.entry.gid.is_link_local() && !own.entry.gid.ip().is_loopback();
    let routable = is_infiniband || gids.iter().any(is_routable);
    Ok((port, Merit { routable, rate: device.listing().map_or(0, |sysfs| sysfs.rate(number)) }))
}

fn active(device: &Device, number: u8) -> Result<Port> {
    let port = device.port(number)?;
    match (port.state, port.link_layer) {
        (PortState::Active, _) => Ok(port),
        (PortState::Initializing, LinkLayer::InfiniBand) => {
            Err(error!(Unreachable, "port {number} has no subnet manager"))
        }
        _ => Err(error!(Unreachable, "port {number} is down")),
    }
}

/// One error for the faults of all ports. It is `Unreachable` only if each of them is, so that a
/// wrong setting or a failed device is not hidden by a spare port that is down.
fn combine(faults: &[Error]) -> Error {
    if let [only] = faults {
        return only.clone();
    }
    let mut reasons: Vec<_> = faults.iter().take(MAX_REASONS).map(Error::to_string).collect();
    if faults.len() > MAX_REASONS {
        reasons.push(format!("and {} more ports", faults.len() - MAX_REASONS));
    }
    let error = error!(Unreachable, "no port is usable ({})", reasons.join("; "));
    let kind = faults.iter().map(Error::kind).find(|&kind| kind != error.kind());
    kind.into_iter().fold(error, Error::with_kind)
}
