//! The public API of the crate `bellpull`, from rustdoc's JSON.

use anyhow::{Result, ensure};

use crate::tool;
use crate::workspace::{Workspace, cargo, show};

/// The crate that users depend on, and then those from which it re-exports.
const PACKAGES: [&str; 3] = ["bellpull", "bellpull-providers", "bellpull-base"];

pub fn list(workspace: &Workspace) -> Result<Vec<String>> {
    let (all, default) = (list_with(workspace, &["--all-features"])?, list_with(workspace, &[])?);
    // Putting an item behind a feature would change no line, and break everyone without it.
    let is_hidden = |line: &&String| !default.contains(line) && !line.contains("bellpull::tokio");
    let hidden: Vec<_> = all.iter().filter(is_hidden).collect();
    ensure!(hidden.is_empty(), "only `bellpull::tokio` may need a feature, and not {hidden:#?}");
    Ok(all)
}

fn list_with(workspace: &Workspace, features: &[&str]) -> Result<Vec<String>> {
    // rustdoc's JSON is unstable, and RUSTC_BOOTSTRAP unlocks it. Some build scripts run again when
    // that variable changes, so this build keeps out of the usual target directory.
    let target = workspace.target.join("api/rustdoc");
    let mut rustdoc = cargo(&workspace.root);
    rustdoc.env("RUSTC_BOOTSTRAP", PACKAGES.join(",").replace('-', "_"));
    rustdoc.env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json");
    rustdoc.args(["doc", "--quiet", "--locked", "--no-deps"]).args(features).arg("--target-dir");
    show(rustdoc.arg(&target).args(PACKAGES.map(|package| format!("--package={package}"))))?;

    let mut lister = cargo(&workspace.root.join("tools/rust-api"));
    lister.args(["run", "--quiet", "--locked", "--target-dir"]);
    lister.arg(workspace.target.join("api/lister")).arg("--");
    lister.args(PACKAGES.map(|name| target.join(format!("doc/{}.json", name.replace('-', "_")))));
    let lines: Vec<String> = tool::text(&mut lister)?.lines().map(Into::into).collect();

    // A re-export is listed as a bare `pub use` only if its own crate's JSON was not merged in.
    let opaque: Vec<_> = lines.iter().filter(|line| line.starts_with("pub use ")).collect();
    ensure!(opaque.is_empty(), "{} must name the crates that define {opaque:#?}", file!());
    Ok(lines)
}
