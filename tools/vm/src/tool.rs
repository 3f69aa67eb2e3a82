//! Programs that are needed from the host.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{env, io};

use anyhow::{Context, Result, ensure};
use nix::sys::{prctl, signal::Signal};

/// A program, and the Debian package that has it.
#[derive(Debug)]
pub struct Tool {
    pub program: &'static str,
    pub package: &'static str,
}

pub const APT_CACHE: Tool = Tool { program: "apt-cache", package: "apt" };
pub const APT_GET: Tool = Tool { program: "apt-get", package: "apt" };
pub const BUSYBOX: Tool = Tool { program: "busybox", package: "busybox-static" };
pub const DEPMOD: Tool = Tool { program: "depmod", package: "kmod" };
pub const DPKG_DEB: Tool = Tool { program: "dpkg-deb", package: "dpkg" };
pub const MODPROBE: Tool = Tool { program: "modprobe", package: "kmod" };
pub const QEMU: Tool = Tool { program: "qemu-system-x86_64", package: "qemu-system-x86" };
pub const RDMA: Tool = Tool { program: "rdma", package: "iproute2" };
pub const ZSTD: Tool = Tool { program: "zstd", package: "zstd" };

impl Tool {
    pub fn path(&self) -> Result<PathBuf> {
        let Self { program, package } = self;
        search_path()
            .into_iter()
            .map(|directory| directory.join(program))
            .find(|path| path.is_file())
            .with_context(|| format!("{program} is missing: install the package {package}"))
    }

    pub fn command(&self) -> Result<Command> {
        self.path().map(Command::new)
    }
}

/// `PATH`, and the directories that Debian leaves out of it for everyone but root.
pub fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin", "/sbin"].map(PathBuf::from)).collect()
}

/// Runs a command to its end and returns what it printed. Its complaints go into the error.
pub fn output(command: &mut Command) -> Result<Vec<u8>> {
    let output = command.output().with_context(|| format!("cannot start {command:?}"))?;
    let complaints = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({})\n{complaints}", output.status);
    Ok(output.stdout)
}

/// [`output`], as text.
pub fn text(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(output(command)?)?)
}

/// Runs a long command to its end, with all that it prints on standard error.
pub(crate) fn show(command: &mut Command) -> Result<()> {
    let program = PathBuf::from(command.get_program());
    let status = tether(command).stdin(Stdio::null()).stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot start {}", program.display()))?;
    ensure!(status.success(), "{} failed ({status})", program.display());
    Ok(())
}

/// Has the command end with the thread that starts it, however that ends.
pub(crate) fn tether(command: &mut Command) -> &mut Command {
    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_program_names_its_package() {
        let error = Tool { program: "no-such-program", package: "its-package" }.path().unwrap_err();
        assert!(error.to_string().contains("install the package its-package"), "{error}");
    }
}
