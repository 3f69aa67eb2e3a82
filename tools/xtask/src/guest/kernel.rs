//! The guest's kernel: Debian's, unpacked into a cache and never installed, or the user's own.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::tool::{self, APT_CACHE, APT_GET, DEPMOD, DPKG_DEB, MODPROBE};

/// The metapackages that lead to Linux 6.12 on Debian 12 and on Debian 13.
const METAPACKAGES: [&str; 2] = ["linux-image-6.12-amd64", "linux-image-amd64"];

pub struct Kernel {
    pub image: PathBuf,
    root: PathBuf,
    version: String,
}

impl Kernel {
    /// The kernel at `ROOT/boot/vmlinuz-VERSION`, whose modules `depmod` has indexed.
    pub fn at(image: &Path) -> Result<Self> {
        let image = image.canonicalize().with_context(|| format!("no {}", image.display()))?;
        let version = image.file_name().and_then(|name| name.to_str()?.strip_prefix("vmlinuz-"));
        let (version, root) = version.zip(image.ancestors().nth(2)).with_context(|| {
            format!("{} is not of the form ROOT/boot/vmlinuz-VERSION", image.display())
        })?;
        Ok(Self { root: root.into(), version: version.into(), image })
    }

    /// The cached kernel, which the first call downloads.
    pub fn debian() -> Result<Self> {
        let cache = cache_directory()?;
        let root = cache.join("guest-kernel");
        if !root.exists() {
            fs::create_dir_all(&cache)
                .with_context(|| format!("cannot create {}", cache.display()))?;
            let staging = tempfile::tempdir_in(&cache)?;
            let unpacked = unpack(&debian_package()?, staging.path())?;
            // The cache appears whole or not at all. Losing a race to fill it is no failure.
            if let Err(error) = fs::rename(unpacked, &root) {
                ensure!(root.exists(), "cannot create {}: {error}", root.display());
            }
        }
        Self::under(&root)
    }

    fn under(root: &Path) -> Result<Self> {
        Self::at(&file_named(&root.join("boot"), "vmlinuz-")?)
    }

    /// The files to insert, in order, to have `module`. A built-in one needs none.
    pub fn files_of(&self, module: &str) -> Result<Vec<PathBuf>> {
        let mut modprobe = MODPROBE.command()?;
        modprobe.args(["--config=/dev/null", "--set-version", &self.version, "--dirname"]);
        let steps = tool::text(modprobe.arg(&self.root).args(["--show-depends", module]))
            .with_context(|| format!("Linux {} has no module {module}", self.version))?;
        let files = steps.lines().filter_map(|step| step.strip_prefix("insmod "));
        Ok(files.map(|file| file.trim_end().into()).collect())
    }
}

fn cache_directory() -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    Ok(cache.context("no place for the kernel: set XDG_CACHE_HOME")?.join("bellpull"))
}

/// The package that holds the image, which a metapackage only depends on.
fn debian_package() -> Result<String> {
    const REMEDY: &str = "run `apt-get update`, or give a kernel with --kernel";
    let mut apt_cache = APT_CACHE.command().context("without apt, give a kernel with --kernel")?;
    apt_cache.env("LC_ALL", "C").arg("depends").args(METAPACKAGES);
    let listing = tool::text(&mut apt_cache).context(REMEDY)?;
    let package = listing
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "))
        .find(|package| package.starts_with("linux-image-"));
    Ok(package.with_context(|| format!("apt knows no {}: {REMEDY}", METAPACKAGES[0]))?.into())
}

/// Downloads `package` into `directory`, and returns the root of its files.
fn unpack(package: &str, directory: &Path) -> Result<PathBuf> {
    eprintln!("guest: downloading {package}");
    tool::output(APT_GET.command()?.args(["download", package]).current_dir(directory))?;
    let archive = file_named(directory, "linux-image-")?;
    let root = directory.join("root");
    tool::output(DPKG_DEB.command()?.arg("--extract").arg(archive).arg(&root))?;
    if !root.join("lib").exists() {
        // Debian 13 ships the modules under /usr, and counts on this link.
        symlink("usr/lib", root.join("lib"))?;
    }
    let version = Kernel::under(&root)?.version;
    tool::output(DEPMOD.command()?.arg("--basedir").arg(&root).arg(version))?;
    Ok(root)
}

fn file_named(directory: &Path, prefix: &str) -> Result<PathBuf> {
    let entry = fs::read_dir(directory).ok().and_then(|entries| {
        entries.flatten().find(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
    });
    Ok(entry.with_context(|| format!("no {prefix}* in {}", directory.display()))?.path())
}
