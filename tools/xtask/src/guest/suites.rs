//! The suites that run in the guest.

use std::fmt::Write;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, ensure};
use serde_json::Value;
use shlex::{try_join, try_quote};

use crate::tool;
use crate::workspace::cargo_here;

/// The directories whose integration tests take their devices from the environment.
const SUITE_PACKAGES: [&str; 3] = ["tests", "engine", "tools/cli"];
/// The examples that do too. They have no cases to filter, and ignore their arguments.
const SERVICES: &[&str] = &["kv_transfer", "replicated_log", "rpc", "rpc_tokio"];

/// Builds the suites, and returns a script that runs them all and fails if any did.
pub fn script(only: &[String], filter: Option<&str>, skip: &[&str]) -> Result<String> {
    let mut suites = build()?;
    for name in only {
        let names: Vec<_> = suites.iter().map(|suite| &suite.name).collect();
        ensure!(names.contains(&name), "no suite is called {name}; there are {names:?}");
    }
    suites.retain(|suite| only.is_empty() || only.contains(&suite.name));
    ensure!(!suites.is_empty(), "the workspace has no suite for the guest");

    let mut script = String::from("failed=\n");
    for Suite { name, directory, executable } in &suites {
        let skips = skip.iter().flat_map(|&text| ["--skip", text]);
        let command = try_join([executable.as_str()].into_iter().chain(filter).chain(skips))?;
        let directory = try_quote(directory)?;
        writeln!(script, "echo 'guest: running {name}'")?;
        writeln!(script, "cd {directory} && {command} || failed=\"$failed {name}\"")?;
    }
    Ok(script + "[ -z \"$failed\" ] || { echo \"guest: failed:$failed\" >&2; exit 1; }\n")
}

struct Suite {
    name: String,
    directory: String,
    executable: String,
}

/// Builds as `cargo test --workspace` does, so that each finds the other's work done.
fn build() -> Result<Vec<Suite>> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize()?;
    let mut cargo = cargo_here();
    cargo.args(["test", "--workspace", "--no-run", "--quiet"]);
    cargo.arg("--message-format=json-render-diagnostics");
    let messages = tool::text(cargo.stderr(Stdio::inherit()))?;
    let mut suites: Vec<_> = messages.lines().filter_map(|line| suite(line, &workspace)).collect();
    suites.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(suites)
}

/// The suite that one of cargo's messages announces, if it does.
fn suite(message: &str, workspace: &Path) -> Option<Suite> {
    let message: Value = serde_json::from_str(message).ok()?;
    let name = message["target"]["name"].as_str()?;
    let directory = Path::new(message["manifest_path"].as_str()?).parent()?;
    let wanted = match message["target"]["kind"][0].as_str()? {
        // The simulation brings its own world.
        "test" if name == "simulation" => false,
        "test" => SUITE_PACKAGES.iter().any(|package| directory == workspace.join(package)),
        "example" => SERVICES.contains(&name) && message["profile"]["test"] == true,
        _ => false,
    };
    let executable = message["executable"].as_str().filter(|_| wanted)?;
    Some(Suite {
        name: name.into(),
        directory: directory.to_str()?.into(),
        executable: executable.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_tests_that_take_their_devices_from_the_environment_are_suites() {
        let picked = |package: &str, kind: &str, name: &str| {
            let message = serde_json::json!({
                "manifest_path": format!("/w/{package}/Cargo.toml"),
                "target": { "kind": [kind], "name": name },
                "profile": { "test": true },
                "executable": "/w/target/t",
            });
            suite(&message.to_string(), Path::new("/w")).is_some()
        };
        assert!(picked("tests", "test", "conformance"));
        assert!(picked("tools/cli", "test", "transfer"));
        assert!(!picked("tools/cli", "bin", "bellpull"));
        assert!(picked("examples", "example", "rpc"));
        assert!(!picked("examples", "example", "sequencer"));
        assert!(!picked("roce", "test", "loss"));
    }
}
