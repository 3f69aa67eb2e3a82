//! Starting the library's own threads.

use std::io;
use std::thread::{self, JoinHandle};

use nix::sys::signal::Signal::{self, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
use nix::sys::signal::{SigSet, SigmaskHow};

/// The signals that a thread's own instructions raise. If one of these is blocked, Linux kills the
/// process without running its handler, so a stack overflow or a seccomp trap would go unreported.
const SYNCHRONOUS: [Signal; 6] = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS];

/// Starts a thread that takes none of the signals that are sent to the process.
///
/// A thread inherits its creator's signal mask. So the caller blocks the signals around the spawn,
/// and there is no moment at which the new thread could take one.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let mut blocked = SigSet::all();
    SYNCHRONOUS.into_iter().for_each(|signal| blocked.remove(signal));
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    // `pthread_sigmask` fails only for an unknown `how`, so the two results below are ignored.
    let thread = thread::Builder::new().name(name.into()).spawn(move || {
        // The creator may have had the synchronous signals blocked too.
        blocked.thread_set_mask().ok();
        work()
    });
    before.thread_set_mask().ok();
    thread
}

#[cfg(test)]
mod tests {
    use nix::sys::signal::Signal::{SIGINT, SIGTERM, SIGUSR1};

    use super::*;

    #[test]
    fn the_new_thread_hears_only_its_own_faults_and_the_creator_keeps_its_mask() {
        (SIGUSR1 | SIGSEGV).thread_set_mask().unwrap();
        let theirs = spawn("test", SigSet::thread_get_mask).unwrap().join().unwrap().unwrap();
        assert!([SIGINT, SIGTERM, SIGUSR1].into_iter().all(|signal| theirs.contains(signal)));
        assert!(!SYNCHRONOUS.into_iter().any(|signal| theirs.contains(signal)));
        assert_eq!(Vec::from_iter(&SigSet::thread_get_mask().unwrap()), [SIGUSR1, SIGSEGV]);
    }
}
