//! Telling a forked child from its parent, cheaply enough for every poll.

use std::sync::Once;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

/// How many forks lie between this process and the first that called [`Process::current`].
static FORKS: AtomicU32 = AtomicU32::new(0);

/// A process, as distinct from its descendants. Unlike a process ID, it takes no system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// The process that is running now.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Relaxed);
        }
        static HANDLER: Once = Once::new();
        HANDLER.call_once(|| {
            // SAFETY: the handler only touches an atomic, which is safe in the child of any process.
            let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
            // Its only failure is a failed allocation, which is fatal elsewhere in Rust too.
            assert_eq!(status, 0, "no memory for a fork handler");
        });
        Self(FORKS.load(Relaxed))
    }

    /// A number that differs from that of each of the process's ancestors, for state that must fit
    /// an atomic word.
    pub fn generation(self) -> u32 {
        self.0
    }

    /// Whether this is still that process, and not a forked child of it.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Relaxed)
    }
}
