//! The judges, as Debian and conda-forge package them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::tool::{self, APT_GET, DPKG_QUERY};

/// Debian's rdma-core is an older one than conda-forge's, and so a judge of its own.
const DEBIAN: &[&str] = &[
    "ibverbs-providers",
    "ibverbs-utils",
    "libopenmpi-dev",
    "openmpi-bin",
    "perftest",
    "python3-pyverbs",
    "rdmacm-utils",
    "tshark",
];

const CONDA_FORGE: &[&str] = &["kernel-headers_linux-64=6.12", "rdma-core=65", "ucx=1.22"];

pub fn debian() -> Result<()> {
    install_debian(DEBIAN)
}

pub fn conda_forge(directory: &Path) -> Result<PathBuf> {
    install_conda(directory.join("conda-forge"), CONDA_FORGE, true)
}

/// Installs what is missing of Debian's packages, which takes root.
pub fn install_debian(packages: &[&str]) -> Result<()> {
    let mut missing = Vec::new();
    for package in packages {
        let status =
            DPKG_QUERY.command()?.args(["-Wf", "${db:Status-Status}", package]).output()?;
        missing.extend((status.stdout != b"installed").then_some(*package));
    }
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("xtask: installing {}", missing.join(" "));
    let apt = |words: &[&str]| {
        tool::output(APT_GET.command()?.env("DEBIAN_FRONTEND", "noninteractive").args(words))
    };
    apt(&["update", "-qq"])
        .and_then(|_| apt(&[&["install", "-qq", "--no-install-recommends"], &missing[..]].concat()))
        .map(drop)
        .with_context(|| format!("as root, run `apt-get install {}`", missing.join(" ")))
}

/// Installs conda-forge's packages in `prefix`, once, and returns it.
pub fn install_conda(prefix: PathBuf, packages: &[&str], dependencies: bool) -> Result<PathBuf> {
    let (stamp, wanted) = (prefix.join("requested"), packages.join(" "));
    if fs::read_to_string(&stamp).is_ok_and(|installed| installed == wanted) {
        return Ok(prefix);
    }
    eprintln!("xtask: installing {wanted}");
    if prefix.exists() {
        fs::remove_dir_all(&prefix)?;
    }
    let mut micromamba = Command::new("micromamba");
    micromamba.args(["create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]);
    micromamba.args((!dependencies).then_some("--no-deps"));
    tool::output(micromamba.arg("--prefix").arg(&prefix).args(packages))
        .context("this task needs micromamba on PATH, to install packages from conda-forge")?;
    fs::write(stamp, wanted)?;
    Ok(prefix)
}
