//! The limits that the system sets on a process, and how errors name them.

use std::fmt;
use std::sync::LazyLock;

use nix::sys::resource::{Resource, getrlimit};

use crate::{Error, ErrorExt, Result};

/// Linux's default for `vm.max_map_count`.
const DEFAULT_MAX_MAP_COUNT: usize = 65_530;

/// The most mappings that a process may have, as it was when this was first called.
pub fn max_map_count() -> usize {
    static COUNT: LazyLock<usize> = LazyLock::new(|| {
        let text = std::fs::read_to_string("/proc/sys/vm/max_map_count").ok();
        text.and_then(|text| text.trim().parse().ok()).unwrap_or(DEFAULT_MAX_MAP_COUNT)
    });
    *COUNT
}

/// Refuses to `action` if that takes a file longer than `RLIMIT_FSIZE`. The kernel would refuse by
/// SIGXFSZ, which ends the process. The limit covers memfds too.
pub fn check_file_size(action: impl fmt::Display, len: u64) -> Result<()> {
    if len > soft_limit(Resource::RLIMIT_FSIZE) {
        return Err(Error::os(action, nix::Error::EFBIG));
    }
    Ok(())
}

/// The error of an `mmap` that failed in the attempt to `action`. The kernel gives ENOMEM for
/// each of three limits, and does not say which.
pub fn cannot_map(action: impl fmt::Display, cause: impl Into<std::io::Error>) -> Error {
    let error = Error::os(action, cause);
    if error.raw_os_error() != Some(libc::ENOMEM) {
        return error;
    }
    error.remedy(
        "the process has run out of mappings (sysctl vm.max_map_count), address space (ulimit -v) \
         or memory",
    )
}

/// The limit that a system call has met if it fails with `errno`, and how to raise it.
pub(crate) fn name(errno: i32) -> Option<String> {
    match errno {
        libc::EMFILE => Some(format!(
            "the process may have {} descriptors (RLIMIT_NOFILE); raise `ulimit -n`",
            soft_limit(Resource::RLIMIT_NOFILE)
        )),
        libc::ETOOMANYREFS => Some(format!(
            "the user may have {} descriptors in transit between processes (RLIMIT_NOFILE); raise \
             `ulimit -n`",
            soft_limit(Resource::RLIMIT_NOFILE)
        )),
        libc::ENFILE => Some("the host is out of open files; raise sysctl fs.file-max".into()),
        libc::EFBIG => Some(format!(
            "a file, even one in memory, may have {} bytes (RLIMIT_FSIZE); raise `ulimit -f`",
            soft_limit(Resource::RLIMIT_FSIZE)
        )),
        _ => None,
    }
}

fn soft_limit(resource: Resource) -> u64 {
    // This fails only for a resource that the kernel does not know.
    getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft)
}
