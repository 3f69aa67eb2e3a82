//! The guest's kernel: one of Debian's, or the user's own.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::cache::Cache;
use crate::debian::{Apt, BACKPORTS};
use crate::tool::{self, DEPMOD, MODPROBE};

/// Debian 12 and 13 both have it.
const DEFAULT_SERIES: &str = "6.12";

/// It stands for a release's own series. That of a later series has the number in its name.
const PLAIN_METAPACKAGE: &str = "linux-image-amd64";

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

/// Internal: every series that can be fetched, from the oldest.
pub fn offered_kernels() -> Result<Vec<String>> {
    let staging = tempfile::tempdir()?;
    let host = Apt::of_host(staging.path());
    let images = host.names("linux-image-")?;
    let is_metapackage = |name: &&str| {
        let series = name.strip_prefix("linux-image-").and_then(|it| it.strip_suffix("-amd64"));
        series.is_some_and(is_series)
    };
    let named = images.iter().map(String::as_str).filter(is_metapackage);
    let mut packages = host.dependencies(&Vec::from_iter(named.chain([PLAIN_METAPACKAGE])))?;
    packages.extend(whole_images(&Apt::of_backports(staging.path())?.names("linux-")?));
    let series = |package: &String| -> Option<(u32, u32)> {
        let mut numbers = package.strip_prefix("linux-image-")?.split('.');
        Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    };
    let all = BTreeSet::from_iter(packages.iter().filter_map(series));
    let names = all.into_iter().map(|(major, minor)| format!("{major}.{minor}"));
    Ok(names.filter(|series| newest(series, &packages).is_some()).collect())
}

fn is_series(name: &str) -> bool {
    let is_number = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    name.split_once('.').is_some_and(|(major, minor)| is_number(major) && is_number(minor))
}

/// From the host's own release if that has the series, and otherwise from the backports.
fn fetch(series: &str, staging: &Path) -> Result<PathBuf> {
    let metapackages = [&format!("linux-image-{series}-amd64"), PLAIN_METAPACKAGE];
    let mut apt = Apt::of_host(staging);
    let mut offered = apt
        .dependencies(&metapackages)
        .context("apt knows no kernel of Debian's; on Debian, run `apt-get update`")?;
    if newest(series, &offered).is_none() {
        apt = Apt::of_backports(staging)?;
        offered = whole_images(&apt.names("linux-")?);
    }
    let version = newest(series, &offered)
        .with_context(|| format!("neither the host's release nor {BACKPORTS} has it"))?;

    // Later kernels come in several packages.
    let mut packages = Vec::new();
    for part in ["image", "base", "binary", "modules"] {
        let package = format!("linux-{part}-{version}");
        packages.extend(apt.names(&package)?.into_iter().filter(|name| *name == package));
    }
    let root = apt.fetch(&Vec::from_iter(packages.iter().map(String::as_str)))?;
    if !root.join("lib").exists() {
        // Debian 13 ships the modules under /usr, and counts on this link.
        symlink("usr/lib", root.join("lib"))?;
    }
    // Those leave it to their installation to put the image in /boot.
    let image = root.join("lib/modules").join(version).join("vmlinuz");
    if image.is_file() {
        fs::create_dir_all(root.join("boot"))?;
        fs::rename(image, root.join(format!("boot/vmlinuz-{version}")))?;
    }
    tool::show(DEPMOD.command()?.arg("--basedir").arg(&root).arg(version))?;
    Ok(root)
}

/// The kernels' packages among these. An archive can go on listing the signed image of an old kernel
/// whose modules, a package of their own, are gone.
fn whole_images(packages: &[String]) -> Vec<String> {
    let has = |part, version| packages.contains(&format!("linux-{part}-{version}"));
    let is_whole = |version| has("modules", version) || !has("binary", version);
    let images = packages.iter().filter(|it| it.strip_prefix("linux-image-").is_some_and(is_whole));
    images.cloned().collect()
}

/// The latest version of a series among these packages, such as `6.12.9+deb12-amd64`.
fn newest<'a>(series: &str, packages: &'a [String]) -> Option<&'a str> {
    let versions = packages.iter().filter_map(|package| package.strip_prefix("linux-image-"));
    let numbered = versions.filter_map(|version| {
        let rest = version.strip_prefix(series)?.strip_prefix('.')?.strip_suffix("-amd64")?;
        let patch: u32 = rest.split(['+', '-']).next()?.parse().ok()?;
        // Other flavours, such as `cloud` and `rt`, have their name here.
        rest.ends_with(|last: char| last.is_ascii_digit()).then_some((patch, version))
    });
    numbered.max().map(|(_, version)| version)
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
    fn a_kernel_whose_modules_are_gone_is_not_offered() {
        let listed = ["image-1", "image-2", "binary-2", "image-3", "binary-3", "modules-3"];
        let listed = listed.map(|name| format!("linux-{name}"));
        assert_eq!(whole_images(&listed), ["linux-image-1", "linux-image-3"]);
    }

    #[test]
    fn the_latest_plain_kernel_of_just_that_series_is_taken() {
        let offered = [
            "6.12.9+deb12-amd64",
            "6.12.10+deb12-amd64",
            "6.12.11+deb12-cloud-amd64",
            "6.12.11+deb12-amd64-dbg",
            "6.1.0-9-amd64",
        ];
        let offered = offered.map(|version| format!("linux-image-{version}"));
        assert_eq!(newest("6.1", &offered), Some("6.1.0-9-amd64"));
        assert_eq!(newest("6.12", &offered), Some("6.12.10+deb12-amd64"));
        assert_eq!(newest("6.1", &offered[..4]), None);
    }
}
