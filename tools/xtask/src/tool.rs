//! Programs that a task needs from the host.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// A program, and the Debian package that has it.
pub struct Tool {
    program: &'static str,
    package: &'static str,
}

pub const AARCH64_ADDR2LINE: Tool =
    Tool { program: "aarch64-linux-gnu-addr2line", package: "binutils-aarch64-linux-gnu" };
pub const AARCH64_CC: Tool =
    Tool { program: "aarch64-linux-gnu-gcc", package: "gcc-aarch64-linux-gnu" };
pub const AARCH64_OBJDUMP: Tool =
    Tool { program: "aarch64-linux-gnu-objdump", package: "binutils-aarch64-linux-gnu" };
pub const ADDR2LINE: Tool = Tool { program: "addr2line", package: "binutils" };
pub const APT_CACHE: Tool = Tool { program: "apt-cache", package: "apt" };
pub const APT_GET: Tool = Tool { program: "apt-get", package: "apt" };
pub const BUSYBOX: Tool = Tool { program: "busybox", package: "busybox-static" };
pub const CC: Tool = Tool { program: "cc", package: "gcc" };
pub const CBINDGEN: Tool = Tool { program: "cbindgen", package: "cbindgen" };
pub const DEPMOD: Tool = Tool { program: "depmod", package: "kmod" };
pub const DPKG_DEB: Tool = Tool { program: "dpkg-deb", package: "dpkg" };
pub const DPKG_QUERY: Tool = Tool { program: "dpkg-query", package: "dpkg" };
pub const IP: Tool = Tool { program: "ip", package: "iproute2" };
pub const MODPROBE: Tool = Tool { program: "modprobe", package: "kmod" };
pub const MPICC: Tool = Tool { program: "mpicc", package: "libopenmpi-dev" };
pub const MPIRUN: Tool = Tool { program: "mpirun", package: "openmpi-bin" };
pub const OBJDUMP: Tool = Tool { program: "objdump", package: "binutils" };
pub const QEMU: Tool = Tool { program: "qemu-system-x86_64", package: "qemu-system-x86" };
pub const QEMU_AARCH64: Tool = Tool { program: "qemu-aarch64", package: "qemu-user" };
pub const RDMA: Tool = Tool { program: "rdma", package: "iproute2" };
pub const TC: Tool = Tool { program: "tc", package: "iproute2" };
pub const TSHARK: Tool = Tool { program: "tshark", package: "tshark" };
pub const UNSHARE: Tool = Tool { program: "unshare", package: "util-linux" };
pub const VALGRIND: Tool = Tool { program: "valgrind", package: "valgrind" };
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_program_names_its_package() {
        let error = Tool { program: "no-such-program", package: "its-package" }.path().unwrap_err();
        assert!(error.to_string().contains("install the package its-package"), "{error}");
    }
}
