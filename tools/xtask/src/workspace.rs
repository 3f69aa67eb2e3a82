//! The checkout that this program was built in.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::tool;

pub struct Workspace {
    pub root: PathBuf,
    pub target: PathBuf,
    /// As `cargo metadata` describes them.
    pub packages: Vec<Value>,
}

impl Workspace {
    pub fn find() -> Result<Self> {
        let json =
            tool::output(cargo_here().args(["metadata", "--format-version=1", "--no-deps"]))?;
        let metadata: Value = serde_json::from_slice(&json)?;
        let path = |name: &str| metadata[name].as_str().map(PathBuf::from).context("no metadata");
        let packages = metadata["packages"].as_array().cloned().unwrap_or_default();
        Ok(Self { root: path("workspace_root")?, target: path("target_directory")?, packages })
    }
}

/// The cargo that started this program, to be run in `directory`.
pub fn cargo(directory: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(directory);
    cargo
}

/// The first block of code in `language` on a page of the manual.
pub fn first_example(page: &Path, language: &str) -> Result<String> {
    let (text, fence) = (fs::read_to_string(page)?, format!("```{language}\n"));
    let block = text.split_once(&fence).and_then(|(_, rest)| rest.split_once("```"));
    Ok(block.with_context(|| format!("{} has no {language} example", page.display()))?.0.into())
}

/// [`cargo`], to be run in this workspace.
pub fn cargo_here() -> Command {
    cargo(Path::new(env!("CARGO_MANIFEST_DIR")))
}

/// Runs a command that must succeed, and lets it print as it goes.
pub fn show(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(status.success(), "{command:?} failed ({status})");
    Ok(())
}
