//! Debian's packages, unpacked and never installed. They come from the archive that apt is set to
//! use, and apt checks their signatures. None of this needs root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::note;
use crate::tool::{self, APT_CACHE, APT_GET, DPKG_DEB, Tool};

const RELEASE: &str = "trixie";
/// It has a QEMU with `vfio-user-pci`, and the newest kernels.
pub(crate) const BACKPORTS: &str = "trixie-backports";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// For an apt that keeps its state in the current directory. The host's proxy and credentials still
/// apply, but not its sources, pins or hooks. With no package installed, it fetches every library.
const PRIVATE_APT: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear APT::Default-Release;
Dir::Etc { sourcelist "./sources.list"; sourceparts "./none"; };
Dir::Etc { preferences "./status"; preferencesparts "./none"; };
Dir::State "./";
Dir::State { lists "./lists"; status "./status"; };
Dir::Cache "./";
Dir::Cache::archives "./archives";
Acquire { Languages "none"; AllowInsecureRepositories "false"; };
APT::Update::Error-Mode "any";
"#;

/// An apt that downloads into an empty directory.
pub(crate) struct Apt<'a> {
    staging: &'a Path,
    is_private: bool,
}

impl<'a> Apt<'a> {
    /// For the packages of the host's own release.
    pub fn of_host(staging: &'a Path) -> Self {
        Self { staging, is_private: false }
    }

    /// For those of [`BACKPORTS`], and of the release beneath it.
    pub fn of_backports(staging: &'a Path) -> Result<Self> {
        let archive = archive()?;
        ensure!(Path::new(KEYRING).exists(), "install the package debian-archive-keyring");
        let source =
            |suite| format!("deb [arch=amd64 signed-by={KEYRING}] {archive} {suite} main\n");
        fs::write(staging.join("sources.list"), source(RELEASE) + &source(BACKPORTS))?;
        fs::write(staging.join("apt.conf"), PRIVATE_APT)?;
        fs::write(staging.join("status"), "")?;
        for directory in ["none", "lists/partial", "archives/partial"] {
            fs::create_dir_all(staging.join(directory))?;
        }
        let apt = Self { staging, is_private: true };
        note(format_args!("bellpull vm: reading the list of {BACKPORTS}"));
        tool::show(apt.command(APT_GET)?.arg("update"))
            .with_context(|| format!("cannot read the list of {BACKPORTS}"))?;
        Ok(apt)
    }

    /// The packages that these depend on. Those that apt does not know are passed over.
    pub fn dependencies(&self, packages: &[&str]) -> Result<Vec<String>> {
        let mut apt_cache = self.command(APT_CACHE)?;
        let listing = tool::text(apt_cache.env("LC_ALL", "C").arg("depends").args(packages))?;
        let names = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.map(String::from).collect())
    }

    /// The packages whose names start with `prefix`.
    pub fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let listing = tool::text(self.command(APT_CACHE)?.args(["pkgnames", prefix]))?;
        Ok(listing.lines().map(String::from).collect())
    }

    /// Fetches just these packages, and returns the root of their files.
    pub fn fetch(&self, packages: &[&str]) -> Result<PathBuf> {
        let names = packages.join(" ");
        note(format_args!("bellpull vm: fetching {names} into the cache"));
        tool::show(self.command(APT_GET)?.arg("download").args(packages))
            .with_context(|| format!("cannot download {names}; `apt-get update` may help"))?;
        unpack(self.staging)
    }

    /// As [`Self::fetch`], for a program of [`BACKPORTS`] and all that it needs to run.
    pub fn fetch_with_libraries(&self, package: &str) -> Result<PathBuf> {
        note(format_args!("bellpull vm: fetching {package} from {BACKPORTS} into the cache"));
        let mut apt_get = self.command(APT_GET)?;
        apt_get.args(["install", "--yes", "--download-only", "--no-install-recommends"]);
        tool::show(apt_get.args(["--target-release", BACKPORTS, package]))
            .with_context(|| format!("cannot get {package} from {BACKPORTS}"))?;
        unpack(&self.staging.join("archives"))
    }

    fn command(&self, program: Tool) -> Result<Command> {
        let mut command = program.command()?;
        command.current_dir(self.staging).args(self.is_private.then_some("--config-file=apt.conf"));
        command.args(["--quiet", "--option", "APT::Get::AllowUnauthenticated=false"]);
        Ok(command)
    }
}

/// The address of Debian's main archive, as apt has it.
fn archive() -> Result<String> {
    let mut apt_get = APT_GET.command()?;
    apt_get.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]);
    let archive = tool::text(&mut apt_get)?.lines().next().map(String::from);
    archive.context("apt has no lists from Debian's archive; on Debian, run `apt-get update`")
}

/// Unpacks every package in `directory` into one tree there.
fn unpack(directory: &Path) -> Result<PathBuf> {
    let root = directory.join("root");
    for entry in fs::read_dir(directory)?.collect::<Result<Vec<_>, _>>()? {
        if entry.path().extension().is_some_and(|extension| extension == "deb") {
            let mut dpkg_deb = DPKG_DEB.command()?;
            tool::show(dpkg_deb.arg("--extract").arg(entry.path()).arg(&root))?;
        }
    }
    Ok(root)
}
