//! Linux's NVMe-oF target, in a guest.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};

pub const SUBSYSTEM: &str = "nqn.2014-08.org.example:disk";
pub const SERIAL: &str = "be11be11";
pub const PORT: &str = "4420";

/// Has the kernel serve a file of `len` zeros as namespace 1, and returns its path. A later call
/// only clears the file.
pub fn export(address: &str, len: usize) -> Result<&'static Path> {
    let disk = Path::new("/run/nvme-disk");
    fs::write(disk, vec![0; len])?;
    let root = Path::new("/sys/kernel/config/nvmet");
    let (subsystem, port) = (root.join("subsystems").join(SUBSYSTEM), root.join("ports/1"));
    if subsystem.exists() {
        return Ok(disk);
    }
    let namespace = subsystem.join("namespaces/1");
    [&subsystem, &namespace, &port].into_iter().try_for_each(fs::create_dir)?;
    let settings = [
        (&subsystem, "attr_allow_any_host", "1"),
        (&subsystem, "attr_serial", SERIAL),
        (&namespace, "device_path", &disk.to_string_lossy()),
        (&namespace, "buffered_io", "1"),
        (&namespace, "enable", "1"),
        (&port, "addr_trtype", "rdma"),
        (&port, "addr_adrfam", "ipv4"),
        (&port, "addr_traddr", address),
        (&port, "addr_trsvcid", PORT),
    ];
    for (directory, name, value) in settings {
        fs::write(directory.join(name), value).with_context(|| format!("cannot set {name}"))?;
    }
    symlink(&subsystem, port.join("subsystems").join(SUBSYSTEM))?;
    Ok(disk)
}
