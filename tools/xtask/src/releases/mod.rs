//! `cargo xtask releases`: this checkout and each earlier release must work with each other.
//!
//! Each release is built from this repository's history. Every check then runs both ways round.

mod build;
mod command;
mod library;

use anyhow::Result;

use crate::workspace::Workspace;
use build::Build;

/// The version and the commit of each release. A new release adds a line.
const RELEASES: &[(&str, &str)] = &[("0.1.0", "4d0d60a58f90f1597a95d8041d1b8e9ba8614121")];

/// A model's variant follows a slash. The first release must know it.
const DEVICES: [&str; 5] =
    ["soft", "mlx5-model", "mlx5-model/infiniband", "bnxt-p5-model", "bnxt-p7-model"];

#[derive(clap::Args)]
pub struct Options {
    /// Run only the checks whose names contain this
    #[arg(default_value = "")]
    filter: String,
}

/// A check's name, and the check.
type Check<'a> = (String, Box<dyn Fn() -> Result<()> + 'a>);

/// Returns 1 if any check fails, or if the filter selects none.
pub fn run(options: &Options) -> Result<u8> {
    let workspace = &Workspace::find()?;
    let released = |&(version, commit)| Build::released(workspace, version, commit);
    let releases: Vec<_> = RELEASES.iter().map(released).collect::<Result<_>>()?;
    let current = &Build::current(workspace)?;

    let mut checks = Vec::new();
    for release in &releases {
        for (owner, client) in [(release, current), (current, release)] {
            checks.extend(command::checks(owner, client));
            checks.extend(library::checks(owner, client));
        }
        checks.push(library::stale_key_check(current, release));
    }
    checks.extend(library::feature_checks(current, &releases[0]));

    let (mut passed, mut failed) = (0, 0);
    for (name, check) in checks.iter().filter(|(name, _)| name.contains(&options.filter)) {
        match check() {
            Ok(()) => {
                println!("releases: {name} ... ok");
                passed += 1;
            }
            Err(error) => {
                println!("releases: {name} ... FAILED\n{error:#}");
                failed += 1;
            }
        }
    }
    println!("releases: {passed} passed, {failed} failed");
    Ok((failed > 0 || passed == 0).into())
}
