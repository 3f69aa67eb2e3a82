//! No wake-up of a worker is lost, in any order that the memory model allows.
//!
//! The wait loop and the inboxes are the real ones, over loom's primitives. Only the eventfd and the
//! worker's devices are stand-ins.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use loom::sync::atomic::AtomicU32;
use loom::thread;

use super::sleep::{self, Sleeper};
use crate::PeerId;
use crate::control::loom_sync::{AtomicBool, Mutex, lock};
use crate::control::{Flag, Inbox, Inboxes, Notice};

/// A worker that sleeps as soon as it has nothing to do, with a completion queue for its device.
struct TestWorker {
    inboxes: Arc<Inboxes>,
    inbox: Arc<Inbox>,
    cq: Arc<Mutex<Cq>>,
    waits_for_word: bool,
    /// The peers that its mail has named.
    heard: Vec<PeerId>,
    /// The completions that it has polled.
    completed: u32,
    /// The one thread that can wake it.
    waker: Option<thread::JoinHandle<()>>,
}

/// As with a NIC, a completion raises an event only if the queue was armed before it came.
#[derive(Default)]
struct Cq {
    completions: u32,
    armed: bool,
    has_event: bool,
}

impl TestWorker {
    fn new(inboxes: &Arc<Inboxes>) -> Self {
        Self {
            inboxes: inboxes.clone(),
            inbox: inboxes.create().unwrap(),
            cq: Arc::default(),
            waits_for_word: false,
            heard: Vec::new(),
            completed: 0,
            waker: None,
        }
    }

    /// Waits with the real loop until `condition` holds, while `waker` runs on another thread.
    fn wait_beside(&mut self, waker: impl FnOnce() + 'static, condition: impl Fn(&Self) -> bool) {
        self.waker = Some(thread::spawn(waker));
        sleep::block(self, None, |worker| condition(worker).then_some(()));
        self.join_waker();
    }

    fn join_waker(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.join().unwrap();
        }
    }

    fn is_readable(&self) -> bool {
        self.inbox.notifier.is_readable() || lock(&self.cq).has_event
    }
}

impl Sleeper for TestWorker {
    fn inbox(&self) -> &Arc<Inbox> {
        &self.inbox
    }

    fn inboxes(&self) -> &Inboxes {
        &self.inboxes
    }

    fn spin(&self) -> Duration {
        Duration::ZERO
    }

    fn waits_for_word(&self) -> bool {
        self.waits_for_word
    }

    fn moved_packets(&mut self) -> bool {
        false
    }

    fn poll_once(&mut self) -> bool {
        let completions = std::mem::take(&mut lock(&self.cq).completions);
        self.completed += completions;
        let has_mail = self.inbox.has_mail();
        if has_mail {
            self.heard.extend(self.inbox.collect().peers);
        }
        has_mail || completions > 0
    }

    fn arm_devices(&mut self) {
        let mut cq = lock(&self.cq);
        (cq.armed, cq.has_event) = (true, false);
    }

    fn arm_timer(&mut self) {}

    /// A real worker would sleep for ever if the waker ended and left its descriptor unreadable.
    fn sleep(&mut self, _timeout: Option<Duration>) {
        if !self.is_readable() {
            self.join_waker();
            assert!(self.is_readable(), "the worker has slept through its wake-up");
        }
    }
}

#[test]
fn notices_are_never_slept_through() {
    loom::model(|| {
        let mut worker = TestWorker::new(&Arc::default());
        let (inbox, peers) = (worker.inbox.clone(), [PeerId::new(0, 1), PeerId::new(0, 2)]);
        let tell = move || peers.into_iter().for_each(|peer| inbox.tell(Notice::Channel(peer)));
        worker.wait_beside(tell, |worker| worker.heard == peers);
    });
}

#[test]
fn completions_are_never_slept_through() {
    loom::model(|| {
        let mut worker = TestWorker::new(&Arc::default());
        let cq = worker.cq.clone();
        let complete = move || {
            for _ in 0..2 {
                let mut cq = lock(&cq);
                cq.completions += 1;
                cq.has_event |= std::mem::take(&mut cq.armed);
            }
        };
        worker.wait_beside(complete, |worker| worker.completed == 2);
    });
}

/// Nothing but the flag orders what a bare wake announces.
#[test]
fn a_wake_shows_what_came_before_it() {
    loom::model(|| {
        let mut worker = TestWorker::new(&Arc::default());
        let news = Arc::new(AtomicBool::new(false));
        let other = thread::spawn({
            let (inbox, news) = (worker.inbox.clone(), news.clone());
            move || {
                news.store(true, Relaxed);
                inbox.wake();
            }
        });
        assert!(!worker.poll_once() || news.load(Relaxed));
        other.join().unwrap();
    });
}

/// The second interrupt may merge into the first, and must still show what came before it.
#[test]
fn interrupts_are_never_slept_through() {
    loom::model(|| {
        let mut worker = TestWorker::new(&Arc::default());
        let (flag, jobs) = (Flag::new(&worker.inbox), Arc::new(AtomicU32::new(0)));
        let (raised, sent) = (flag.clone(), jobs.clone());
        let interrupt = move || {
            for count in [1, 2] {
                sent.store(count, Relaxed);
                raised.raise();
            }
        };
        worker.wait_beside(interrupt, |_| flag.lower() && jobs.load(Relaxed) == 2);
    });
}

/// One thread may find the flag up before the other, which raised it, has woken the worker.
#[test]
fn interrupts_from_two_threads_are_never_slept_through() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let mut worker = TestWorker::new(&Arc::default());
        let (flag, jobs) = (Flag::new(&worker.inbox), Arc::new(AtomicU32::new(0)));
        let (raised, sent) = (flag.clone(), jobs.clone());
        let interrupt = move || {
            sent.fetch_add(1, Relaxed);
            raised.raise();
        };
        let both = move || {
            let other = thread::spawn(interrupt.clone());
            interrupt();
            other.join().unwrap();
        };
        worker.wait_beside(both, |_| flag.lower() && jobs.load(Relaxed) == 2);
    });
}

/// The first signal takes the sleeper off the list, so the second finds it only if it arms again.
#[test]
fn signals_through_another_worker_are_never_slept_through() {
    // With no bound, the orders of the loop's several rounds take many minutes to try.
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let (inboxes, word) = (Arc::default(), Arc::new(AtomicU32::new(0)));
        let mut sleeper = TestWorker { waits_for_word: true, ..TestWorker::new(&inboxes) };
        let (driver, written) = (TestWorker::new(&inboxes), word.clone());
        let signal = move || {
            for value in [1, 2] {
                written.store(value, Relaxed);
                driver.inboxes.wake_sleepers(&driver.inbox);
            }
        };
        sleeper.wait_beside(signal, |_| word.load(Relaxed) == 2);
    });
}

#[test]
fn a_worker_that_owes_wakes_learns_of_a_sleeper() {
    loom::model(|| {
        let inboxes = Arc::default();
        let (debtor, mut sleeper) = (TestWorker::new(&inboxes), TestWorker::new(&inboxes));
        let sleeper = thread::spawn(move || sleep::prepare_to_sleep_on_word(&mut sleeper));
        let allows_wakes = inboxes.has_sleepers(&debtor.inbox);
        sleeper.join().unwrap();
        assert!(allows_wakes || debtor.inbox.has_mail() && debtor.inbox.notifier.is_readable());
    });
}
