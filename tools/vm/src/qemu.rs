//! Finds a QEMU that is new enough.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::cache::Cache;
use crate::debian::Apt;
use crate::tool::{self, QEMU};

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
struct Version(u32, u32);

/// The first with `multidevs`, without which files of different file systems share inode numbers.
const FOR_9P: Version = Version(4, 2);
const FOR_VFIO_USER: Version = Version(10, 1);

pub(crate) enum Qemu {
    /// A program of the host's.
    Installed(PathBuf),
    /// The root of Debian's packages, which bring their own C library.
    Unpacked(PathBuf),
}

impl Qemu {
    /// The one that is `named`, or else the host's, or else Debian's.
    pub fn find(named: Option<&Path>, has_card: bool, cache: &Cache) -> Result<Self> {
        let least = if has_card { FOR_VFIO_USER } else { FOR_9P };
        if let Some(program) = named {
            return Self::Installed(program.into()).at_least(least);
        }
        QEMU.path().and_then(|program| Self::Installed(program).at_least(least)).or_else(|why| {
            let fetch = |staging: &Path| Apt::of_backports(staging)?.fetch_with_libraries(QEMU.package);
            let root = cache.entry("qemu", fetch).with_context(|| {
                format!("{why}. Install QEMU {least} or later, or name it with --qemu. Fetching it failed")
            })?;
            Self::Unpacked(root).at_least(least)
        })
    }

    fn at_least(self, least: Version) -> Result<Self> {
        let banner = tool::text(self.command().arg("--version"))?;
        let (Self::Installed(path) | Self::Unpacked(path)) = &self;
        let path = path.display();
        let version = Version::in_banner(&banner).with_context(|| format!("{path} is not QEMU"))?;
        ensure!(version >= least, "{path} is QEMU {version}, and this NIC needs {least}");
        Ok(self)
    }

    pub fn command(&self) -> Command {
        let usr = match self {
            Self::Installed(program) => return Command::new(program),
            Self::Unpacked(root) => root.join("usr"),
        };
        let libraries = usr.join("lib/x86_64-linux-gnu");
        let mut qemu = Command::new(libraries.join("ld-linux-x86-64.so.2"));
        qemu.arg("--library-path").arg(&libraries).arg(usr.join("bin").join(QEMU.program));
        qemu.arg("-L").arg(usr.join("share/qemu")).arg("-L").arg(usr.join("share/seabios"));
        // It would otherwise load the modules of the host's QEMU, and abort.
        qemu.env("QEMU_MODULE_DIR", libraries.join("qemu"));
        qemu
    }
}

impl Version {
    fn in_banner(banner: &str) -> Option<Self> {
        let mut numbers = banner.strip_prefix("QEMU emulator version ")?.split('.');
        Some(Self(numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers() {
        let will_do = |version| {
            let banner = format!("QEMU emulator version {version} (Debian 1:7.2+dfsg-7)\n");
            Version::in_banner(&banner).unwrap() >= FOR_VFIO_USER
        };
        assert_eq!(
            ["7.2.22", "10.0.13", "10.1.0", "11.0.1"].map(will_do),
            [false, false, true, true]
        );
        assert_eq!(Version::in_banner("true (GNU coreutils) 9.1"), None);
    }
}
