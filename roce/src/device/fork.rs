//! Telling a forked child from its parent, cheaply enough for every poll.

use std::io;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// How many forks lie between this process and the first that opened a device.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// A process, as distinct from its descendants. Unlike a process ID, it takes no system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    pub fn current() -> io::Result<Self> {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static STATUS: OnceLock<i32> = OnceLock::new();
        // SAFETY: the handler only touches an atomic, which is safe in the child of any process.
        match *STATUS.get_or_init(|| unsafe { libc::pthread_atfork(None, None, Some(in_child)) }) {
            0 => Ok(Self(FORKS.load(Relaxed))),
            errno => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}
