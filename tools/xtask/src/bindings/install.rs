//! Installs the C library, its header and its pkg-config file.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::header;
use crate::workspace::{Workspace, cargo, show};

/// As bindings/c/build.rs sets it.
const SONAME: &str = "libbellpull.so.0";

#[derive(clap::Args)]
pub struct Options {
    /// The directory that gets include/ and lib/
    #[arg(long, default_value = "/usr/local")]
    prefix: PathBuf,
}

pub fn run(options: &Options) -> Result<u8> {
    let workspace = Workspace::find()?;
    show(cargo(&workspace.root).args(["build", "--locked", "--release", "--package=bellpull-c"]))?;
    let prefix = std::path::absolute(&options.prefix)?;
    copy(&workspace.root, &workspace.target.join("release"), &prefix)
        .with_context(|| format!("cannot install in {}", prefix.display()))?;
    println!("installed libbellpull in {}", prefix.display());
    Ok(0)
}

pub fn copy(root: &Path, built: &Path, prefix: &Path) -> Result<()> {
    // A new file, so that programs which have the old one mapped are not disturbed.
    let fresh = |name: &str| -> Result<PathBuf> {
        let path = prefix.join(name);
        fs::create_dir_all(path.parent().unwrap_or(prefix))?;
        if path.symlink_metadata().is_ok() {
            fs::remove_file(&path)?;
        }
        Ok(path)
    };
    fs::copy(root.join(header::PATH), fresh("include/bellpull.h")?)?;
    fs::copy(built.join("libbellpull_c.a"), fresh("lib/libbellpull.a")?)?;
    fs::copy(built.join("libbellpull_c.so"), fresh(&format!("lib/{SONAME}"))?)?;
    symlink(SONAME, fresh("lib/libbellpull.so")?)?;
    let description = fs::read_to_string(root.join("bindings/c/bellpull.pc.in"))?
        .replace("@PREFIX@", &prefix.to_string_lossy().replace(' ', "\\ "))
        .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
    Ok(fs::write(fresh("lib/pkgconfig/bellpull.pc")?, description)?)
}
