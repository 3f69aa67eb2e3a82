//! Internal: ways in for the targets in `fuzz/`.

use std::path::Path;

use crate::discovery::sysfs;
use crate::{CompletionQueue, DeviceOptions, Error};

/// The name of each device in the sysfs tree at `root`, and why it does not open.
pub fn discover(root: &Path) -> Vec<(String, Option<Error>)> {
    let open = |entry: sysfs::Entry| {
        let error = entry.open(&DeviceOptions::default()).err();
        (entry.name, error)
    };
    sysfs::scan(root).into_iter().map(open).collect()
}

/// A NIC's completion ring: its start, its length, and the offset and length of the next entry.
pub fn completion_ring(cq: &CompletionQueue) -> Option<(*mut u8, usize, usize, usize)> {
    cq.cursor().map(|cursor| (cursor.ring.cast_mut(), cursor.len, cursor.next, cursor.longest))
}
