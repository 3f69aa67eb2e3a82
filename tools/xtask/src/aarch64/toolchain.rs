//! What builds aarch64 programs on another CPU, and what runs them there.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use shlex::try_join;

use crate::oracle::packages;
use crate::tool::{self, AARCH64_CC, QEMU_AARCH64};
use crate::workspace::Workspace;

const TARGET: &str = "aarch64-unknown-linux-gnu";
/// Where Debian keeps the target's C library.
const SYSROOT: &str = "/usr/aarch64-linux-gnu";

const DEBIAN: &[&str] = &["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross", "qemu-user"];
const CONDA_FORGE: &[&str] = &[
    "rust=1.93.1",
    "rust-std-aarch64-unknown-linux-gnu=1.93.1",
    "rust-std-x86_64-unknown-linux-gnu=1.93.1",
];

pub struct Toolchain {
    pub root: PathBuf,
    /// All that it makes goes here.
    directory: PathBuf,
    programs: PathBuf,
    linker: PathBuf,
    preload: PathBuf,
}

impl Toolchain {
    pub fn install() -> Result<Self> {
        let Workspace { root, target, .. } = Workspace::find()?;
        let directory = target.join("aarch64");
        fs::create_dir_all(&directory)?;
        packages::install_debian(DEBIAN)?;
        // Its dependencies are a C toolchain, and Debian's serves.
        let rust = packages::install_conda(directory.join("toolchain"), CONDA_FORGE, false)?;

        let (linker, preload) = (AARCH64_CC.path()?, directory.join("exec.so"));
        let mut cc = Command::new(&linker);
        cc.args(["-O", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o"]).arg(&preload);
        tool::output(cc.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("src/aarch64/exec.c")))?;
        Ok(Self { root, directory, programs: rust.join("bin"), linker, preload })
    }

    pub fn cargo(&self) -> Command {
        let mut cargo = Command::new(self.programs.join("cargo"));
        cargo.current_dir(&self.root).env("RUSTC", self.programs.join("rustc"));
        cargo.env("CARGO_BUILD_TARGET", TARGET).env("CARGO_TARGET_DIR", &self.directory);
        cargo.env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", &self.linker);
        // They name the libraries of the toolchain that started this program.
        cargo.env_remove("LD_LIBRARY_PATH").env_remove("CARGO");
        cargo
    }

    /// A release build of `hot-paths`. It needs only the providers, and cargo would first optimise
    /// all that the rest of its package needs.
    pub fn hot_paths(&self) -> Result<PathBuf> {
        let words = ["build", "--locked", "--release", "--package=bellpull-providers"];
        tool::output(self.cargo().args(words))?;
        let built = self.directory.join(TARGET).join("release");
        let program = built.join("hot-paths");
        let mut rustc = Command::new(self.programs.join("rustc"));
        rustc.arg(self.root.join("tests/oracle/src/bin/hot-paths.rs")).arg("-o").arg(&program);
        rustc.args(["--edition=2024", "-Copt-level=3", "-Cdebuginfo=line-tables-only"]);
        rustc.args(["--target", TARGET, &format!("-Clinker={}", self.linker.display())]);
        rustc.arg(format!(
            "--extern=bellpull_providers={}/libbellpull_providers.rlib",
            built.display()
        ));
        rustc.arg("-L").arg(built.join("deps")).arg("-L").arg(self.directory.join("release/deps"));
        tool::output(rustc.env_remove("LD_LIBRARY_PATH"))?;
        Ok(program)
    }

    /// Writes a script that runs an aarch64 program, and all that it starts, with such pages.
    pub fn runner(&self, page_size: u32) -> Result<PathBuf> {
        let script = self.directory.join(format!("run-{page_size}"));
        let qemu = try_join([
            &*QEMU_AARCH64.path()?.to_string_lossy(),
            // ARMv8.0, so that nothing comes to depend on a later one.
            "-cpu",
            "cortex-a72",
            "-p",
            &page_size.to_string(),
            "-L",
            SYSROOT,
            "-E",
            &format!("LD_PRELOAD={}", self.preload.display()),
            "-E",
            &format!("AARCH64_RUNNER={}", script.display()),
            "-E",
            "BELLPULL_TEST_EMULATED=1",
        ])?;
        // GLib's own allocator can leave QEMU deadlocked in a forked child.
        fs::write(&script, format!("#!/bin/sh\nG_SLICE=always-malloc exec {qemu} \"$@\"\n"))?;
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
        Ok(script)
    }
}
