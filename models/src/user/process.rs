//! Another process, for which a model plays the kernel.

use std::cell::Cell;
use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use bellpull_providers::seam::Protection;
use nix::errno::Errno::EFAULT;

use super::{Result, errno_of, probe};
use crate::lock;

type Install = dyn Fn(OwnedFd) -> io::Result<u32> + Send + Sync;

/// Internal: a process that has opened a model's node from outside.
///
/// It hands over its own files in `/proc`, so no right to trace it is needed, and they go on
/// meaning that one address space whatever becomes of its process ID.
pub struct Process {
    directory: OwnedFd,
    memory: File,
    install: Box<Install>,
    /// Its list of mappings, read at most once for each command.
    maps: Mutex<Option<String>>,
}

impl Process {
    /// Takes the process's `/proc/self` and `/proc/self/mem`. `install` gives it a file in the
    /// course of a command, and returns the descriptor by which it knows that file.
    pub fn new(
        directory: OwnedFd,
        memory: OwnedFd,
        install: impl Fn(OwnedFd) -> io::Result<u32> + Send + Sync + 'static,
    ) -> Self {
        let install = Box::new(install);
        Self { directory, memory: memory.into(), install, maps: Mutex::default() }
    }

    /// Forgets what was mapped at the time of the last command.
    pub(crate) fn begin_command(&self) {
        *lock(&self.maps) = None;
    }

    pub(crate) fn read(&self, address: u64, to: &mut [u8]) -> Result<()> {
        accessed(self.memory.read_exact_at(to, address))
    }

    pub(crate) fn write(&self, address: u64, from: &[u8]) -> Result<()> {
        accessed(self.memory.write_all_at(from, address))
    }

    pub(super) fn accessible(&self, pages: Range<u64>, protection: Protection) -> bool {
        let mut maps = lock(&self.maps);
        let maps = maps.get_or_insert_with(|| probe::read_maps(&self.path("maps")));
        probe::listed(maps, pages, protection)
    }

    pub(super) fn install(&self, file: OwnedFd) -> Result<u32> {
        (self.install)(file).map_err(errno_of)
    }

    /// A file in its directory under `/proc`.
    pub(super) fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.directory.as_raw_fd()).into()
    }
}

thread_local! {
    static HAS_JUST_EXITED: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread's last access to a process found that it has exited. A kernel would have
/// kept its pinned pages. We read zeroes instead, and whatever seems wrong with those is not.
pub(crate) fn has_just_exited() -> bool {
    HAS_JUST_EXITED.get()
}

/// A bad address gives an errno, and an address space that is gone gives the end of the file.
fn accessed(result: io::Result<()>) -> Result<()> {
    HAS_JUST_EXITED.set(result.as_ref().is_err_and(|error| error.raw_os_error().is_none()));
    result.map_err(|_| EFAULT)
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Process").field("directory", &self.directory).finish_non_exhaustive()
    }
}
