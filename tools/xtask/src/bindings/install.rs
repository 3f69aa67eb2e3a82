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

    /// Put the files under this directory, as if it were the root, to make a package of them
    #[arg(long, env = "DESTDIR")]
    destdir: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<u8> {
    let workspace = Workspace::find()?;
    show(cargo(&workspace.root).args(["build", "--locked", "--release", "--package=bellpull-c"]))?;
    let prefix = std::path::absolute(&options.prefix)?;
    let place = options.destdir.as_deref().unwrap_or("/".as_ref()).join(prefix.strip_prefix("/")?);
    copy(&workspace.root, &workspace.target.join("release"), &place, &prefix)
        .with_context(|| format!("cannot install in {}", place.display()))?;
    println!("installed libbellpull in {}", place.display());
    Ok(0)
}

/// Fills `place`, which programs will know as `prefix`.
pub fn copy(root: &Path, built: &Path, place: &Path, prefix: &Path) -> Result<()> {
    // A new file, so that programs which have the old one mapped are not disturbed.
    let fresh = |name: &str| -> Result<PathBuf> {
        let path = place.join(name);
        fs::create_dir_all(path.parent().unwrap_or(place))?;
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
