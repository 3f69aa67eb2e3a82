//! `cargo xtask package`: gets Bellpull in each way that its users do, outside the checkout.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;

use crate::oracle::{packages, process};
use crate::tool;
use crate::workspace::{Workspace, cargo, first_example, show};

#[derive(clap::Args)]
pub struct Options {
    /// The steps to take [default: all]
    steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Step {
    /// Package each published crate, and check its files and metadata; builds nothing
    Contents,
    /// Check the dependencies' licences with cargo-deny; builds nothing
    Licences,
    /// Install the command from those packages, and run it
    Crates,
    /// Install the command from the last commit by git URL, and run it
    Git,
    /// Run the README's example in a new crate that depends on the last commit by git URL
    Example,
    /// Check the workspace with the oldest Rust that it declares
    Oldest,
}

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Trial<'a> {
    workspace: &'a Workspace,
    /// An empty directory outside the checkout.
    outside: &'a Path,
}

pub fn run(options: &Options) -> Result<u8> {
    let workspace = &Workspace::find()?;
    let steps = if options.steps.is_empty() { Step::value_variants() } else { &options.steps };
    for step in steps {
        let outside = tempfile::tempdir()?;
        let trial = Trial { workspace, outside: outside.path() };
        match step {
            Step::Contents => trial.unpack().map(drop),
            Step::Licences => trial.licences(),
            Step::Crates => trial.install_from_crates(),
            Step::Git => trial.install(["--locked", "--git", &trial.url(), "bellpull-cli"]),
            Step::Example => trial.example(),
            Step::Oldest => trial.oldest(),
        }?;
        println!("package: {step:?} ... ok");
    }
    Ok(0)
}

impl Trial<'_> {
    fn url(&self) -> String {
        format!("file://{}", self.workspace.root.display())
    }

    fn cache(&self, name: &str) -> PathBuf {
        self.workspace.target.join("packaging").join(name)
    }

    /// All steps share one target directory and one profile, so dependencies are built once.
    fn cargo(&self, directory: &Path) -> Command {
        let mut cargo = cargo(directory);
        cargo.env("CARGO_TARGET_DIR", self.cache("target")).env("CARGO_INCREMENTAL", "0");
        cargo.envs([("CARGO_PROFILE_DEV_OPT_LEVEL", "0"), ("CARGO_PROFILE_DEV_DEBUG", "false")]);
        cargo
    }

    /// Packages the published crates, and returns the name and the unpacked files of each.
    fn unpack(&self) -> Result<Vec<(&str, PathBuf)>> {
        let mut names = Vec::new();
        for package in self.workspace.packages.iter().filter(|it| it["publish"].is_null()) {
            let name = package["name"].as_str().context("a package has no name")?;
            for field in ["description", "license", "readme", "rust_version"] {
                ensure!(package[field].is_string(), "{name} has no {field}");
            }
            names.push(name);
        }
        let mut package = self.cargo(&self.workspace.root);
        package.args(["package", "--locked", "--no-verify", "--allow-dirty"]);
        tool::output(package.args(names.iter().map(|name| format!("--package={name}"))))?;

        let unpack = |name| {
            let archive = self.cache(&format!("target/package/{name}-{VERSION}.crate"));
            tool::output(Command::new("tar").current_dir(self.outside).arg("-xzf").arg(archive))?;
            let directory = self.outside.join(format!("{name}-{VERSION}"));
            for file in ["LICENSE-APACHE", "LICENSE-MIT", "README.md"] {
                let packaged = fs::read(directory.join(file)).unwrap_or_default();
                ensure!(
                    packaged == fs::read(self.workspace.root.join(file))?,
                    "{name} lacks {file}"
                );
            }
            Ok((name, directory))
        };
        names.into_iter().map(unpack).collect()
    }

    fn licences(&self) -> Result<()> {
        let prefix = packages::install_conda(self.cache("deny"), &["cargo-deny"], true)?;
        let mut deny = Command::new(prefix.join("bin/cargo-deny"));
        show(deny.current_dir(&self.workspace.root).args(["--workspace", "check", "licenses"]))
    }

    /// The packages stand in for the registry, so each is built from its own files alone.
    fn install_from_crates(&self) -> Result<()> {
        let libraries = self.unpack()?.into_iter().filter(|&(name, _)| name != "bellpull-cli");
        let patch = |(name, path)| format!("--config=patch.crates-io.{name}.path={path:?}");
        self.install(libraries.map(patch).chain([format!("--path=bellpull-cli-{VERSION}")]))
    }

    fn install(&self, source: impl IntoIterator<Item: AsRef<std::ffi::OsStr>>) -> Result<()> {
        show(self.cargo(self.outside).args(["install", "--debug", "--root=."]).args(source))?;
        let bellpull = |words: &[&str]| {
            let mut command = Command::new(self.outside.join("bin/bellpull"));
            process::run(command.current_dir(self.outside).args(words))
        };
        print!("{}", bellpull(&["selftest"])?);
        if cfg!(target_arch = "x86_64") {
            packages::install_debian(&["ibverbs-providers", "ibverbs-utils"])?;
            let devices = bellpull(&["emulate", "mlx5", "--", "ibv_devinfo"])?;
            process::expect(&devices, "PORT_ACTIVE")?;
        } else {
            println!("package: NOT RUN: `bellpull emulate` needs x86-64");
        }
        Ok(())
    }

    fn example(&self) -> Result<()> {
        let example = first_example(&self.workspace.root.join("README.md"), "rust")?;
        show(self.cargo(self.outside).args(["init", "--name=newcomer", "--vcs=none"]))?;
        fs::write(self.outside.join("src/main.rs"), example)?;
        show(self.cargo(self.outside).args(["add", "bellpull", "--git", &self.url()]))?;
        show(self.cargo(self.outside).arg("build"))?;
        let printed = process::run(&mut Command::new(self.cache("target/debug/newcomer")))?;
        process::expect(&printed, "ticket 0")
    }

    fn oldest(&self) -> Result<()> {
        let version = env!("CARGO_PKG_RUST_VERSION");
        let library = format!("rust-std-{}-unknown-linux-gnu={version}", std::env::consts::ARCH);
        // Its dependencies are a C toolchain, which the host has.
        let wanted: [&str; 2] = [&format!("rust={version}"), &library];
        let rustc =
            packages::install_conda(self.cache("oldest"), &wanted, false)?.join("bin/rustc");
        process::expect(&tool::text(Command::new(&rustc).arg("--version"))?, version)?;
        let mut cargo = self.cargo(&self.workspace.root);
        show(cargo.env("RUSTC", rustc).args(["check", "--locked", "--workspace", "--all-features"]))
    }
}
