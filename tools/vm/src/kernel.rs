//! The guest's kernel: one of Debian's, or the user's own.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use crate::cache::Cache;
use crate::debian;
use crate::tool::{self, DEPMOD, MODPROBE};

/// Debian 12 and 13 both have it.
const DEFAULT_SERIES: &str = "6.12";

pub(crate) struct Kernel {
    pub image: PathBuf,
    pub version: String,
    root: PathBuf,
}

impl Kernel {
    /// The kernel that a series or the path of an image names.
    pub fn find(name: Option<&Path>, cache: &Cache) -> Result<Self> {
        let name = name.unwrap_or(Path::new(DEFAULT_SERIES));
        let Some(series) = name.to_str().filter(|name| is_series(name)) else {
            return Self::at(name);
        };
        let root = cache.entry(&format!("linux-{series}"), |staging| fetch(series, staging));
        Self::under(&root.with_context(|| {
            format!("cannot get Debian's Linux {series} (--kernel takes another, or an image)")
        })?)
    }

    /// The kernel at `ROOT/boot/vmlinuz-VERSION`, whose modules `depmod` has indexed.
    fn at(image: &Path) -> Result<Self> {
        let image = File::open(image)
            .and_then(|_| image.canonicalize())
            .with_context(|| format!("cannot read the kernel {}", image.display()))?;
        let version = image.file_name().and_then(|name| name.to_str()?.strip_prefix("vmlinuz-"));
        let (version, root) = version.zip(image.ancestors().nth(2)).with_context(|| {
            format!("{} is not of the form ROOT/boot/vmlinuz-VERSION", image.display())
        })?;
        Ok(Self { root: root.into(), version: version.into(), image })
    }

    fn under(root: &Path) -> Result<Self> {
        let mut files = fs::read_dir(root.join("boot")).into_iter().flatten().flatten();
        let image = files.find(|file| file.file_name().to_string_lossy().starts_with("vmlinuz-"));
        Self::at(&image.with_context(|| format!("{} has no kernel", root.display()))?.path())
    }

    pub fn module_directory(&self) -> PathBuf {
        self.root.join("lib/modules").join(&self.version)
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

fn is_series(name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    name.split_once('.').is_some_and(|(major, minor)| is_number(major) && is_number(minor))
}

fn fetch(series: &str, staging: &Path) -> Result<PathBuf> {
    // A release's own series has the plain metapackage, and a later one is named.
    let metapackages = [&format!("linux-image-{series}-amd64"), "linux-image-amd64"];
    let offered = debian::dependencies(&metapackages)
        .context("apt knows no kernel of Debian's; on Debian, run `apt-get update`")?;
    let root = debian::fetch(package_of(series, &offered)?, staging)?;
    if !root.join("lib").exists() {
        // Debian 13 ships the modules under /usr, and counts on this link.
        symlink("usr/lib", root.join("lib"))?;
    }
    let version = Kernel::under(&root)?.version;
    tool::show(DEPMOD.command()?.arg("--basedir").arg(&root).arg(version))?;
    Ok(root)
}

fn package_of<'a>(series: &str, offered: &'a [String]) -> Result<&'a str> {
    let prefix = format!("linux-image-{series}.");
    match offered.iter().find(|package| package.starts_with(&prefix)) {
        Some(package) => Ok(package),
        None => bail!("apt has no such series; its usual kernel is {}", offered.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_is_told_from_a_path() {
        assert!(["6.1", "6.12", "5.10"].into_iter().all(is_series));
        assert!(!["6", "6.", "6.1.0", "./6.1", "vmlinuz-6.1", ""].into_iter().any(is_series));
    }

    #[test]
    fn a_series_is_not_taken_for_one_that_starts_like_it() {
        let offered = ["linux-image-6.12.9+deb12-amd64", "linux-image-6.1.0-9-amd64"];
        let offered = offered.map(String::from);
        assert_eq!(package_of("6.1", &offered).unwrap(), offered[1]);
        assert_eq!(package_of("6.12", &offered).unwrap(), offered[0]);
        assert!(package_of("6.1", &offered[..1]).unwrap_err().to_string().contains("6.12.9"));
    }
}
