//! The check of an InfiniBand port's partition keys.
//!
//! The low 15 bits of a key name the partition, and bit 15 marks a full member. Two ports can talk
//! only if they share a partition, and at least one of them is a full member of it.

use bellpull::verbs::PathSettings;
use bellpull_base::text;

use super::{Finding, Level};
use crate::inventory::Port;

const CHECK: &str = "partition";
const FULL_MEMBER: u16 = 0x8000;

/// There is no finding if sysfs does not show the keys, or lacks the one that `settings` name. The
/// library's error covers the latter.
pub fn examine(port: &Port, settings: &PathSettings) -> Option<Finding> {
    let (number, table) = (port.number, port.sysfs.as_ref()?.join("pkeys"));
    let entries = table.children();
    let keys =
        entries.iter().filter_map(|file| text::integer::<u16>(&table.text(&file.name())?).ok());
    let partition = |key: u16| key & !FULL_MEMBER;
    let named = settings.partition_key;
    let mut keys: Vec<_> = keys
        .filter(|&key| {
            partition(key) != 0 && named.is_none_or(|it| partition(it) == partition(key))
        })
        .collect();
    if let Some(exact) = named.filter(|key| keys.contains(key)) {
        keys = vec![exact];
    }
    let list =
        |keys: &[u16]| Vec::from_iter(keys.iter().map(|key| format!("{key:#06x}"))).join(", ");
    let full: Vec<_> = keys.iter().copied().filter(|key| key & FULL_MEMBER != 0).collect();
    if !full.is_empty() {
        return Some(Finding::ok(
            CHECK,
            format!("port {number} is a full member of {}", list(&full)),
        ));
    }
    if keys.is_empty() {
        return None;
    }
    let text = format!(
        "port {number} is only a limited member of {}, and cannot reach another limited member",
        list(&keys)
    );
    Some(Finding::new(Level::Warning, CHECK, text).remedy(
        "have the subnet manager make it a full member (partitions.conf, for opensm), or choose \
         another partition with --partition-key",
    ))
}
