//! Debian's packages, unpacked and never installed. They come from the archive that apt is set to
//! use, and apt checks their signatures. None of this needs root.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::note;
use crate::tool::{self, APT_CACHE, APT_GET, DPKG_DEB};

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
APT::Get::AllowUnauthenticated "false";
APT::Update::Error-Mode "any";
"#;

/// The packages that these depend on. Those that apt does not know are passed over.
pub(crate) fn dependencies(packages: &[&str]) -> Result<Vec<String>> {
    let mut apt_cache = APT_CACHE.command()?;
    let listing = tool::text(apt_cache.env("LC_ALL", "C").arg("depends").args(packages))?;
    let names = listing.lines().filter_map(|line| line.trim().strip_prefix("Depends: "));
    Ok(names.map(String::from).collect())
}

/// Fetches one package of the host's own release into `staging`, and returns the root of its files.
pub(crate) fn fetch(package: &str, staging: &Path) -> Result<PathBuf> {
    let mut apt_get = APT_GET.command()?;
    note(format_args!("bellpull vm: fetching {package} into the cache"));
    apt_get.args(["--option", "APT::Get::AllowUnauthenticated=false"]);
    tool::show(apt_get.args(["--quiet", "download", package]).current_dir(staging))
        .with_context(|| format!("cannot download {package}; `apt-get update` may help"))?;
    unpack(staging)
}

/// As [`fetch`], from the backports of `release`, and with all that the package needs to run.
pub(crate) fn fetch_backport(package: &str, release: &str, staging: &Path) -> Result<PathBuf> {
    let (archive, backports) = (archive()?, format!("{release}-backports"));
    ensure!(Path::new(KEYRING).exists(), "install the package debian-archive-keyring");
    let source = |suite| format!("deb [arch=amd64 signed-by={KEYRING}] {archive} {suite} main\n");
    fs::write(staging.join("sources.list"), source(release) + &source(&backports))?;
    fs::write(staging.join("apt.conf"), PRIVATE_APT)?;
    fs::write(staging.join("status"), "")?;
    for directory in ["none", "lists/partial", "archives/partial"] {
        fs::create_dir_all(staging.join(directory))?;
    }

    note(format_args!("bellpull vm: fetching {package} from {backports} into the cache"));
    let apt_get = |words: &[&str]| {
        let mut apt_get = APT_GET.command()?;
        tool::show(apt_get.current_dir(staging).args(["-q", "-c", "apt.conf"]).args(words))
            .with_context(|| format!("cannot get {package} from {backports}"))
    };
    apt_get(&["update"])?;
    let only_this = ["--download-only", "--no-install-recommends", "--target-release", &backports];
    apt_get(&[&["install", "--yes", package], &only_this[..]].concat())?;
    unpack(&staging.join("archives"))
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
