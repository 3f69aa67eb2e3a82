//! The programs of one release, or of this checkout.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::tool;
use crate::workspace::{Workspace, cargo, show};

/// A program that uses the library. The same source is built against every release.
const PEER: [&str; 2] = ["release_peer.rs", "partner/mod.rs"];
const TARGETS: [&str; 2] = ["--bin=bellpull", "--example=release_peer"];

pub struct Build {
    pub name: &'static str,
    /// Where cargo put the programs.
    directory: PathBuf,
}

impl Build {
    pub fn current(workspace: &Workspace) -> Result<Self> {
        // With the whole workspace's features, this reuses what the tests have built.
        let build = ["build", "--locked", "--workspace", "--example=feature_peer"];
        show(cargo(&workspace.root).args(build).args(TARGETS))?;
        Ok(Self { name: "current", directory: workspace.target.join("debug") })
    }

    pub fn released(workspace: &Workspace, version: &'static str, commit: &str) -> Result<Self> {
        let archive = tempfile::NamedTempFile::new()?;
        let mut git = Command::new("git");
        git.current_dir(&workspace.root).args(["archive", "--format=tar", commit, "--output"]);
        tool::output(git.arg(archive.path())).with_context(|| {
            format!(
                "NOTHING WAS CHECKED: this checkout lacks commit {commit}, which is release \
                 {version}; in a shallow clone, run `git fetch --unshallow`"
            )
        })?;
        // The files keep the commit's time, so cargo does not build them a second time.
        let root = workspace.target.join("releases").join(commit);
        fs::create_dir_all(&root)?;
        tool::output(Command::new("tar").current_dir(&root).arg("-xf").arg(archive.path()))?;

        // As an example of the command's package, it shares all of the command's dependencies.
        let examples = root.join("tools/cli/examples");
        fs::create_dir_all(examples.join("partner"))?;
        for file in PEER {
            fs::copy(workspace.root.join("tests/examples").join(file), examples.join(file))?;
        }

        // The checks move little data, and take less time than optimising would.
        let mut cargo = cargo(&root);
        cargo.envs([("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "false")]);
        cargo.env("CARGO_INCREMENTAL", "0").env("CARGO_TARGET_DIR", root.join("target"));
        show(cargo.args(["build", "--quiet", "--locked", "--package=bellpull-cli"]).args(TARGETS))?;
        Ok(Self { name: version, directory: root.join("target/debug") })
    }

    /// The `bellpull` command.
    pub fn command(&self, device: &str) -> Command {
        self.program("bellpull", device)
    }

    /// The program in [`PEER`].
    pub fn peer(&self, device: &str) -> Command {
        self.program("examples/release_peer", device)
    }

    /// The program that uses what the releases lack. Only this checkout has it.
    pub fn feature_peer(&self, device: &str) -> Command {
        self.program("examples/feature_peer", device)
    }

    fn program(&self, name: &str, device: &str) -> Command {
        let mut command = Command::new(self.directory.join(name));
        let is_setting = |name: &OsStr| name.to_string_lossy().starts_with("BELLPULL_");
        for (name, _) in env::vars_os().filter(|(name, _)| is_setting(name)) {
            command.env_remove(name);
        }
        let (device, variant) = device.split_once('/').unwrap_or((device, ""));
        command.envs((!variant.is_empty()).then_some(("BELLPULL_MODEL", variant)));
        // No check waits for a timeout, so it is long enough for a busy host.
        command.envs([("BELLPULL_DEVICE", device), ("BELLPULL_TIMEOUT", "60s")]);
        command
    }
}
