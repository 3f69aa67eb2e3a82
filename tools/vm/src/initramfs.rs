//! The guest's first file system: BusyBox, the modules, the two boot scripts and the job.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::cache::Cache;
use crate::debian::Apt;
use crate::kernel::Kernel;
use crate::tool::{self, BUSYBOX, ZSTD};

/// What every guest loads. `rdma_ucm` and `ib_uverbs` make the nodes in /dev/infiniband.
const MODULES: [&str; 7] =
    ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "overlay", "ib_uverbs", "rdma_ucm"];

/// An archive in memory, which QEMU reads through its descriptor.
pub(crate) struct Initramfs<'a> {
    archive: File,
    busybox: PathBuf,
    cache: &'a Cache,
}

impl<'a> Initramfs<'a> {
    pub fn new(cache: &'a Cache) -> Result<Self> {
        let archive = memfd_create("initramfs", MFdFlags::MFD_CLOEXEC)?.into();
        let this = Self { archive, busybox: busybox(cache)?, cache };
        this.add("busybox", &fs::read(&this.busybox)?)?;
        this.add("init", include_bytes!("init.sh"))?;
        this.add("session", include_bytes!("session.sh"))?;
        Ok(this)
    }

    pub fn add(&self, name: &str, contents: &[u8]) -> Result<()> {
        let header = cpio::NewcBuilder::new(name).mode(0o100_755);
        let mut entry = header.write(&self.archive, contents.len().try_into()?);
        entry.write_all(contents)?;
        Ok(entry.finish().map(drop)?)
    }

    /// Adds modules for init.sh to load, and the RDMA driver, which session.sh loads.
    pub fn add_modules(&self, kernel: &Kernel, modules: &[&str], driver: &str) -> Result<()> {
        // rxe asks the crypto API for its CRC, which is no dependency that modprobe can see. Later
        // kernels call the CRC directly, and have no such module.
        let crc = (driver == "rdma_rxe").then(|| kernel.files_of("crc32_generic").ok());
        let mut files = crc.flatten().unwrap_or_default();
        for module in MODULES.iter().chain(modules).chain([&driver]) {
            for file in kernel.files_of(module)? {
                if !files.contains(&file) {
                    files.push(file);
                }
            }
        }
        for (order, file) in files.iter().enumerate() {
            let name = match file.file_name().and_then(|name| name.to_str()?.split('.').next()) {
                Some(name) if name == driver => "driver".into(),
                name => format!("{order:03}-{}.ko", name.unwrap_or_default()),
            };
            self.add(&name, &fs::read(self.decompressed(file)?)?)?;
        }
        Ok(())
    }

    /// The host does this many times faster than an emulated CPU would, and only once.
    fn decompressed(&self, module: &Path) -> Result<PathBuf> {
        let (mut decompressor, flag) = match module.extension().and_then(OsStr::to_str) {
            Some("xz") => (Command::new(&self.busybox), "xzcat"),
            Some("gz") => (Command::new(&self.busybox), "zcat"),
            Some("zst") => (ZSTD.command()?, "-dc"),
            _ => return Ok(module.into()),
        };
        let mut identity = DefaultHasher::new();
        fs::read(module).with_context(|| module.display().to_string())?.hash(&mut identity);
        self.cache.entry(&format!("modules/{:016x}", identity.finish()), |staging| {
            let plain = staging.join("module");
            tool::output(decompressor.arg(flag).arg(module).stdout(File::create(&plain)?))?;
            Ok(plain)
        })
    }

    pub fn finish(self) -> Result<File> {
        Ok(cpio::newc::trailer(self.archive)?)
    }
}

/// One that needs no library: the host's, or else Debian's.
fn busybox(cache: &Cache) -> Result<PathBuf> {
    let installed = BUSYBOX.path().and_then(|path| {
        // The name of the dynamic loader comes just after the ELF headers.
        let is_dynamic = fs::read(&path)?.windows(4).take(4096).any(|bytes| bytes == b"/ld-");
        ensure!(!is_dynamic, "busybox is linked dynamically: install the package busybox-static");
        Ok(path)
    });
    installed.or_else(|why| {
        let fetch = |staging: &Path| {
            let root = Apt::of_host(staging).fetch(&[BUSYBOX.package])?;
            let places = ["usr/bin/busybox", "bin/busybox"].map(|place| root.join(place));
            places.into_iter().find(|path| path.is_file()).context("its package lacks it")
        };
        cache.entry("busybox", fetch).with_context(|| format!("{why}. Fetching it failed"))
    })
}
