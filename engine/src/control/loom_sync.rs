//! What an inbox is built from in the loom tests: loom's primitives, and a model of an eventfd.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) use loom::sync::Mutex;
use loom::sync::atomic::AtomicU32;
pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU8};

use crate::Result;

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// An eventfd. It promises only that a clear acquires what came before each notification that it
/// takes.
pub(crate) struct Notifier(AtomicU32);

impl Notifier {
    pub fn new() -> Result<Self> {
        Ok(Self(AtomicU32::new(0)))
    }

    pub fn notify(&self) {
        self.0.fetch_add(1, Release);
    }

    pub fn clear(&self) -> bool {
        self.0.swap(0, Acquire) > 0
    }

    pub fn is_readable(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl AsFd for Notifier {
    fn as_fd(&self) -> BorrowedFd<'_> {
        unreachable!("only a real worker sleeps on the descriptor")
    }
}
