//! No wake-up of a worker is lost, in any order that the memory model allows.
//!
//! The inboxes are the real ones, over loom's primitives. A worker needs a device, so [`Sleeper`]
//! stands for one, and takes the steps of `Worker::block` in their order.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(super) use loom::sync::Mutex;
pub(super) use loom::sync::atomic::AtomicBool;
use loom::sync::atomic::AtomicU32;
use loom::thread;

use super::PeerId;
use super::inbox::{Inbox, Inboxes, Notice};
use crate::Result;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

/// An eventfd. It promises only that silencing acquires what came before each ring that it ends.
pub(super) struct Bell(AtomicU32);

impl Bell {
    pub fn new() -> Result<Self> {
        Ok(Self(AtomicU32::new(0)))
    }

    pub fn ring(&self) {
        self.0.fetch_add(1, Release);
    }

    pub fn silence(&self) {
        self.0.swap(0, Acquire);
    }

    fn is_ringing(&self) -> bool {
        self.0.load(Relaxed) > 0
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        unreachable!("only a real worker sleeps on the descriptor")
    }
}

struct Sleeper {
    inboxes: Arc<Inboxes>,
    inbox: Arc<Inbox>,
    heard: Vec<PeerId>,
}

impl Sleeper {
    fn new(inboxes: &Arc<Inboxes>) -> Self {
        Self { inboxes: inboxes.clone(), inbox: inboxes.create().unwrap(), heard: Vec::new() }
    }

    fn progress(&mut self) -> bool {
        let has_mail = self.inbox.has_mail();
        if has_mail {
            self.heard.extend(self.inbox.collect().peers);
        }
        has_mail
    }

    fn prepare_to_sleep(&mut self) {
        self.inbox.bell.silence();
        if self.progress() {
            self.inbox.bell.ring();
        }
    }

    fn arm(&mut self) {
        self.inboxes.add_sleeper(&self.inbox);
        self.prepare_to_sleep();
    }
}

#[test]
fn a_notice_is_read_or_rings_the_bell() {
    loom::model(|| {
        let mut worker = Sleeper::new(&Arc::default());
        let (inbox, peers) = (worker.inbox.clone(), [PeerId(1), PeerId(2)]);
        let control = thread::spawn(move || peers.map(|peer| inbox.tell(Notice::Channel(peer))));
        worker.progress();
        worker.prepare_to_sleep();
        control.join().unwrap();
        if worker.inbox.bell.is_ringing() {
            worker.progress();
        }
        assert_eq!(worker.heard, peers);
    });
}

/// Nothing but the flag orders what a bare wake announces.
#[test]
fn a_wake_shows_what_came_before_it() {
    loom::model(|| {
        let (mut worker, news) = (Sleeper::new(&Arc::default()), Arc::new(AtomicBool::new(false)));
        let other = thread::spawn({
            let (inbox, news) = (worker.inbox.clone(), news.clone());
            move || {
                news.store(true, Relaxed);
                inbox.wake();
            }
        });
        assert!(!worker.progress() || news.load(Relaxed));
        other.join().unwrap();
    });
}

/// The first signal takes the sleeper off the list, so the second finds it only if it arms again.
#[test]
fn signals_through_another_worker_are_never_slept_through() {
    loom::model(|| {
        let (inboxes, word) = (Arc::default(), Arc::new(AtomicU32::new(0)));
        let mut sleeper = Sleeper::new(&inboxes);
        let driver = thread::spawn({
            let (driver, word) = (Sleeper::new(&inboxes), word.clone());
            move || {
                for value in [1, 2] {
                    word.store(value, Relaxed);
                    driver.inboxes.wake_sleepers(&driver.inbox);
                }
            }
        });
        sleeper.arm();
        let seen = word.load(Relaxed);
        driver.join().unwrap();
        assert!(seen == 2 || sleeper.inbox.bell.is_ringing());
    });
}

#[test]
fn a_worker_that_owes_wakes_learns_of_a_sleeper() {
    loom::model(|| {
        let inboxes = Arc::default();
        let (debtor, mut sleeper) = (Sleeper::new(&inboxes), Sleeper::new(&inboxes));
        let sleeper = thread::spawn(move || sleeper.arm());
        let allows_wakes = inboxes.has_sleepers(&debtor.inbox);
        sleeper.join().unwrap();
        assert!(allows_wakes || debtor.inbox.has_mail() && debtor.inbox.bell.is_ringing());
    });
}
