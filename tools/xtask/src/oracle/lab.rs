//! What every check has at hand: our programs, and the judges.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::{kernel, packages};
use crate::tool::{self, CC};
use crate::workspace::{cargo_here, show};

/// A build of rdma-core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// conda-forge's, version 65.
    CondaForge,
    /// The distribution's own.
    Debian,
}

pub struct Lab {
    /// Where cargo has put our programs.
    pub built: PathBuf,
    /// The prefix of conda-forge's packages.
    pub conda: PathBuf,
}

impl Lab {
    pub fn prepare(built: Option<&Path>) -> Result<Self> {
        let built = match built {
            Some(directory) => directory.canonicalize().context("--built names no directory")?,
            None => build()?,
        };
        if !kernel::is_guest() {
            packages::debian()?;
        }
        let conda = packages::conda_forge(&built.with_file_name("oracle"))?;
        Ok(Self { built, conda })
    }

    /// A program that comes with this build of rdma-core.
    pub fn program(&self, library: Library, name: &str) -> PathBuf {
        match library {
            Library::CondaForge => self.conda.join("bin").join(name),
            Library::Debian => Path::new("/usr/bin").join(name),
        }
    }

    /// One of the C programs in `c/`, built against conda-forge's rdma-core.
    pub fn compile(&self, name: &str) -> Result<PathBuf> {
        self.compile_with(name, None)
    }

    /// The same with one more flag, such as a sanitizer's.
    pub fn compile_with(&self, name: &str, flag: Option<&str>) -> Result<PathBuf> {
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/oracle/c");
        let (source, program) = (
            sources.join(format!("{name}.c")),
            self.conda.with_file_name([name, flag.unwrap_or("")].concat()),
        );
        let changed = |path: &Path| fs::metadata(path).and_then(|file| file.modified()).ok();
        if changed(&program) <= changed(&source).max(changed(&sources.join("rig.h"))) {
            let prefix = self.conda.display();
            let mut cc = CC.command()?;
            cc.args(["-O1", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"])
                .args([&program, &source]);
            cc.args([format!("-I{prefix}/include"), format!("-L{prefix}/lib")]);
            tool::output(
                cc.args([&format!("-Wl,-rpath,{prefix}/lib"), "-libverbs", "-lrdmacm"]).args(flag),
            )?;
        }
        Ok(program)
    }

    /// `bellpull emulate NIC -- PROGRAM`, where `nic` is a model and any options.
    pub fn emulate(&self, nic: &str, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(self.built.join("bellpull"));
        command.arg("emulate").args(nic.split_whitespace()).arg("--").arg(program);
        command
    }
}

/// Builds with the features that `cargo test --workspace` has, so that each finds the other's work
/// done. Returns the directory, which is also this program's.
fn build() -> Result<PathBuf> {
    let targets = ["--workspace", "--exclude=xtask", "--bins", "--examples"];
    show(cargo_here().args(["build", "--quiet"]).args(targets))?;
    Ok(env::current_exe()?.parent().context("this program is in no directory")?.into())
}
