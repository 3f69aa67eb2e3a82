//! The guest's first file system: BusyBox, the modules, the two boot scripts and the job.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::kernel::Kernel;
use crate::tool::{self, BUSYBOX, ZSTD};

const MODULES: [&str; 14] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
    "veth",
    "macvlan",
    "dummy",
    "sch_netem",
    "sch_tbf",
    "ib_uverbs",
    "rdma_ucm",
    "nvmet_rdma",
    "rdma_rxe",
];

/// Packs the archive in `scratch`, and returns its path.
pub fn build(kernel: &Kernel, job: &str, scratch: &Path) -> Result<PathBuf> {
    let busybox = fs::read(BUSYBOX.path()?)?;
    ensure!(
        !busybox.windows(9).any(|bytes| bytes == b"/ld-linux"),
        "busybox is linked dynamically: install the package busybox-static"
    );

    let tree = scratch.join("tree");
    fs::create_dir(&tree)?;
    let mut names = String::new();
    let mut add = |name: &str, contents: &[u8]| {
        names.extend([name, "\n"]);
        fs::write(tree.join(name), contents)?;
        fs::set_permissions(tree.join(name), Permissions::from_mode(0o755))
    };
    add("busybox", &busybox)?;
    add("init", include_bytes!("init.sh"))?;
    add("session", include_bytes!("session.sh"))?;
    add("job", job.as_bytes())?;
    for (order, file) in module_files(kernel)?.iter().enumerate() {
        add(&format!("{order:03}.ko"), &decompress(file)?)?;
    }

    let (list, archive) = (scratch.join("names"), scratch.join("initramfs"));
    fs::write(&list, names)?;
    let mut cpio = BUSYBOX.command()?;
    cpio.args(["cpio", "-o", "-H", "newc"]).current_dir(&tree);
    tool::output(cpio.stdin(File::open(list)?).stdout(File::create(&archive)?))?;
    Ok(archive)
}

/// Every module's file, once, after those that it depends on.
fn module_files(kernel: &Kernel) -> Result<Vec<PathBuf>> {
    // rxe asks the crypto API for its CRC, which is no dependency that modprobe can see. Later
    // kernels call the CRC directly, and have no such module.
    let mut files = kernel.files_of("crc32_generic").unwrap_or_default();
    for module in MODULES {
        for file in kernel.files_of(module)? {
            if !files.contains(&file) {
                files.push(file);
            }
        }
    }
    Ok(files)
}

/// The host does this many times faster than an emulated CPU would.
fn decompress(module: &Path) -> Result<Vec<u8>> {
    match module.extension().and_then(OsStr::to_str) {
        Some("xz") => tool::output(BUSYBOX.command()?.arg("xzcat").arg(module)),
        Some("gz") => tool::output(BUSYBOX.command()?.arg("zcat").arg(module)),
        Some("zst") => tool::output(ZSTD.command()?.arg("-dc").arg(module)),
        _ => Ok(fs::read(module)?),
    }
}
