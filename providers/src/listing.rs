//! What sysfs says of one of the kernel's devices, beyond what its commands report.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// A device's entry in sysfs.
#[derive(Debug)]
pub(crate) struct Listing {
    /// The device's directory under `class/infiniband`.
    directory: PathBuf,
    /// An attribute of its uverbs node. It is kept open because a path would also stop working
    /// when the process changes its root, and might come to name another device.
    node_attribute: Option<File>,
}

impl Listing {
    /// `verbs` is the directory of the device's node, under `class/infiniband_verbs`.
    pub(crate) fn new(directory: &Path, verbs: &Path) -> Self {
        let node_attribute = File::open(verbs.join("ibdev")).ok();
        Self { directory: directory.to_owned(), node_attribute }
    }

    /// A port's rate in Mb/s, or 0 if it is not known.
    pub fn rate(&self, port: u8) -> u32 {
        rate(&self.directory.join(format!("ports/{port}")))
    }

    /// Whether an Ethernet port can do RoCE at all. One that cannot has a GID table of no entries.
    pub fn has_gid_table(&self, port: u8) -> bool {
        let port = self.directory.join(format!("ports/{port}"));
        !port.exists() || port.join("gids/0").exists()
    }

    /// Whether the kernel has begun to remove the device.
    ///
    /// This is the only sign of it under a driver that cannot detach its users: rxe, and older
    /// versions of bnxt_re. Those send no event and go on answering commands, while the removal
    /// waits for every process to close the device.
    pub fn is_withdrawn(&self) -> bool {
        let read = self.node_attribute.as_ref().map(|file| file.read_at(&mut [0], 0));
        matches!(read, Some(Err(cause)) if cause.raw_os_error() == Some(libc::ENODEV))
    }
}

/// The rate in Mb/s of the fastest port of the device at `directory`.
pub(crate) fn top_rate(directory: &Path) -> u32 {
    let ports = fs::read_dir(directory.join("ports")).into_iter().flatten().flatten();
    ports.map(|port| rate(&port.path())).max().unwrap_or(0)
}

fn rate(port: &Path) -> u32 {
    let text = fs::read_to_string(port.join("rate")).unwrap_or_default();
    gigabits(&text).map_or(0, |gigabits| (gigabits * 1000.0) as u32)
}

/// The number in a rate of sysfs, such as `100 Gb/sec (4X EDR)`.
pub fn gigabits(rate: &str) -> Option<f64> {
    rate.split_once(" Gb/sec")?.0.parse().ok()
}
