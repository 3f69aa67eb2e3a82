//! Telling a forked child from its parent, cheaply enough for every poll.
//!
//! Each process has a *generation*, which it keeps in a word that a fork clears. The kernel clears
//! it, by `MADV_WIPEONFORK`, however the child was made: by `fork`, `_Fork` or a raw `clone`. Linux
//! before 4.14 and qemu-user lack that advice, so a `pthread_atfork` handler clears it too. There,
//! only a child of `fork` is noticed.

use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

/// The word that holds this process's generation, or 0 if it has none yet. It points to
/// [`PLAIN_WORD`] or to a mapping, and once a [`Process`] exists it never changes.
static WORD: AtomicPtr<AtomicU32> = AtomicPtr::new(ptr::null_mut());

/// Serves as the word if the process is out of mappings.
static PLAIN_WORD: AtomicU32 = AtomicU32::new(0);

/// The latest generation of this process or any of its ancestors. A child inherits it.
static LATEST: AtomicU32 = AtomicU32::new(0);

/// A process, as distinct from its descendants. Unlike a process ID, it takes no system call.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// The process that is running now. It takes no lock, so the child of any process may call it.
    pub fn current() -> Self {
        let word = word().unwrap_or_else(create_word);
        if word.load(Acquire) == 0 {
            // If another thread comes first, its generation stands.
            word.compare_exchange(0, LATEST.fetch_add(1, Relaxed) + 1, AcqRel, Acquire).ok();
        }
        Self(word.load(Acquire))
    }

    /// A number that differs from that of each of the process's ancestors, for state that must fit
    /// an atomic word.
    pub fn generation(self) -> u32 {
        self.0
    }

    /// Whether this is still that process, and not a forked child of it.
    #[inline]
    pub fn is_current(self) -> bool {
        // SAFETY: `current` set the pointer before it made `self`, and the word is never freed.
        self.0 == unsafe { &*WORD.load(Relaxed) }.load(Relaxed)
    }
}

fn word() -> Option<&'static AtomicU32> {
    // SAFETY: it is null, or points to a word that is never freed.
    unsafe { WORD.load(Acquire).as_ref() }
}

/// Sets [`WORD`]. Threads that race here each leave a page and a handler behind, which is harmless.
/// A `Once` would hang a child that was forked while another thread was inside it.
#[cold]
fn create_word() -> &'static AtomicU32 {
    extern "C" fn in_child() {
        if let Some(word) = word() {
            word.store(0, Relaxed);
        }
    }
    // SAFETY: the handler only touches atomics, which is safe in the child of any process.
    let status = unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    // Its only failure is a failed allocation, which is fatal elsewhere in Rust too.
    assert_eq!(status, 0, "no memory for a fork handler");

    let ours = ptr::from_ref(map_wiped_word().unwrap_or(&PLAIN_WORD)).cast_mut();
    WORD.compare_exchange(ptr::null_mut(), ours, AcqRel, Acquire).ok();
    word().expect("this thread or another has set it")
}

/// A word on a page of its own, which the kernel gives to a child as zeroes.
fn map_wiped_word() -> Option<&'static AtomicU32> {
    let (len, access) = (super::page_size(), libc::PROT_READ | libc::PROT_WRITE);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: the kernel chooses the address, so no memory in use is replaced.
    let page = unsafe { libc::mmap(ptr::null_mut(), len, access, flags, -1, 0) };
    if page == libc::MAP_FAILED {
        return None;
    }
    // SAFETY: the advice covers only the new page. If it is refused, the handler remains.
    unsafe { libc::madvise(page, len, libc::MADV_WIPEONFORK) };
    // SAFETY: the page is aligned and zeroed, has no other use, and is never unmapped.
    Some(unsafe { AtomicU32::from_ptr(page.cast()) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether `check` holds in a child that `fork` makes. `check` must take no lock.
    fn holds_in_child(fork: fn() -> libc::pid_t, check: impl FnOnce() -> bool) -> bool {
        let (child, mut status) = (fork(), 0);
        if child == 0 {
            // SAFETY: it has no preconditions, and keeps the child out of the harness.
            unsafe { libc::_exit((!check()).into()) }
        }
        // SAFETY: `status` is valid for the write.
        child > 0 && unsafe { libc::waitpid(child, &mut status, 0) } == child && status == 0
    }

    fn tells_three_generations_apart(fork: fn() -> libc::pid_t) {
        let parent = Process::current();
        assert!(holds_in_child(fork, || {
            let noticed_at_once = !parent.is_current();
            let child = Process::current();
            let is_neither = || !child.is_current() && !parent.is_current();
            let is_third = || is_neither() && Process::current().is_current() && is_neither();
            noticed_at_once
                && !parent.is_current()
                && holds_in_child(fork, is_third)
                && child.is_current()
        }));
        assert!(parent.is_current());
        assert_eq!(Process::current().generation(), parent.generation());
    }

    #[test]
    fn a_child_of_fork_is_not_its_parent() {
        // SAFETY: the children only touch atomics, fork, wait and exit.
        tells_three_generations_apart(|| unsafe { libc::fork() });
    }

    /// No `pthread_atfork` handler runs in such a child.
    #[test]
    fn a_child_of_a_raw_clone_is_not_its_parent() {
        const FLAGS: libc::c_long = libc::SIGCHLD as libc::c_long;
        const NULL: usize = 0;
        // SAFETY: with these arguments `clone` is a fork, and the children are as above.
        let clone =
            || unsafe { libc::syscall(libc::SYS_clone, FLAGS, NULL, NULL, NULL, NULL) } as _;
        tells_three_generations_apart(clone);
    }
}
