//! The operating system, as a library that lives in somebody else's process must use it.

mod fork;
mod notifier;
mod thread;

use std::io;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use self::fork::Process;
pub use self::notifier::Notifier;
pub use self::thread::spawn;
use crate::simulation::Simulation;
use crate::{Result, text};

/// The size of an ordinary page.
pub fn page_size() -> usize {
    // SAFETY: `sysconf` has no preconditions.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Locks a mutex whose data is valid after any panic, since no update to it has two steps.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An unpredictable number. In a simulation it follows from the seed.
pub fn random() -> io::Result<u64> {
    match Simulation::current() {
        Some(simulation) => Ok(simulation.random()),
        None => getrandom::u64().map_err(|error| io::Error::other(error.to_string())),
    }
}

/// Where sysfs is mounted: `$SYSFS_PATH`, or else `/sys`.
pub fn sysfs_root() -> PathBuf {
    let chosen = std::env::var_os("SYSFS_PATH").filter(|path| !path.is_empty());
    chosen.filter(|_| !is_privileged()).map_or_else(|| "/sys".into(), PathBuf::from)
}

/// As [`text::variable`], for one that names a file to write or takes a risk with a device.
pub fn sensitive_variable<T>(name: &str, parse: fn(&str) -> Result<T>) -> Result<Option<T>> {
    if is_privileged() { Ok(None) } else { text::variable(name, parse) }
}

/// Whether the program has rights that its caller lacks, as by set-user-ID. As in libibverbs, the
/// caller then has no say in which files it opens.
fn is_privileged() -> bool {
    // SAFETY: `getauxval` has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}
