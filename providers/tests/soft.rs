//! What sets `soft` apart from other devices: who drives it, and how it shares the process.

use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bellpull_base::simulation::Simulation;
use bellpull_providers::{
    Access, CompletionQueue, CqOptions, Device, DeviceEvent, DeviceOptions, Progress,
    ProtectionDomain, QpId, QpOptions, Region, Registration, Remote, Request, Status, open_device,
};
use nix::poll::{PollFd, PollFlags, ppoll};

const PATIENCE: Duration = Duration::from_secs(60);
const LEN: usize = 1 << 20;

struct Node {
    device: Device,
    domain: ProtectionDomain,
    cq: CompletionQueue,
    region: Region,
    memory: Registration,
}

impl Node {
    fn open(progress: Progress, loss: f64) -> Self {
        Self::open_at(0, progress, loss)
    }

    fn open_at(port: u16, progress: Progress, loss: f64) -> Self {
        let mut options = DeviceOptions::named("soft");
        options.address = Some(([127, 0, 0, 1], port).into());
        (options.progress, options.loss, options.seed) = (progress, Some(loss), Some(4791));
        let device = open_device(&options, Vec::new()).unwrap();
        let domain = device.create_pd().unwrap();
        let cq = device.create_cq(&CqOptions::default()).unwrap();
        let region = Region::new(LEN).unwrap();
        let rights = Access::READ | Access::WRITE | Access::ATOMIC;
        let memory = domain.register(&region, .., rights).unwrap();
        Self { device, domain, cq, region, memory }
    }

    fn automatic() -> Self {
        Self::open(Progress::Automatic, 0.0)
    }

    /// Returns this end's queue pair, and the other's.
    fn join(&mut self, other: &mut Self) -> (QpId, QpId) {
        let [mut ours, mut theirs] = [&mut *self, other].map(|node| {
            let id = node.cq.create_qp(&node.domain, &QpOptions::default()).unwrap();
            node.cq.qp(id).unwrap()
        });
        ours.connect(theirs.endpoint()).unwrap();
        theirs.connect(ours.endpoint()).unwrap();
        (ours.id(), theirs.id())
    }

    fn post_add(&mut self, qp: QpId, word: Remote) {
        let request = Request::fetch_add(self.memory.sink(..8).unwrap(), word, 1);
        self.cq.qp(qp).unwrap().post(request).unwrap();
    }

    fn add(&mut self, qp: QpId, word: Remote) {
        self.post_add(qp, word);
        assert_eq!(self.next_status(), Status::Success);
    }

    fn next_status(&mut self) -> Status {
        self.cq.wait(PATIENCE).unwrap().expect("a completion").status
    }

    fn counter(&self) -> u64 {
        self.region.word(0).unwrap().load()
    }
}

/// Some tests look at all the threads of the process.
fn alone() -> MutexGuard<'static, ()> {
    static FLOOR: Mutex<()> = Mutex::new(());
    let guard = FLOOR.lock().unwrap_or_else(PoisonError::into_inner);
    until(|| device_threads("Name").is_empty());
    guard
}

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < PATIENCE);
        thread::yield_now();
    }
}

fn is_readable(fd: impl AsFd, within: Duration) -> bool {
    ppoll(&mut [PollFd::new(fd.as_fd(), PollFlags::POLLIN)], Some(within.into()), None) == Ok(1)
}

/// A field of the status of each device's thread.
fn device_threads(field: &str) -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    let value = |status: String| {
        status.lines().find_map(|line| Some(line.strip_prefix(field)?[1..].trim().to_owned()))
    };
    statuses.filter(|status| status.starts_with("Name:\tbellpull-roce")).filter_map(value).collect()
}

#[test]
fn a_target_that_never_polls_serves_many_clients_under_loss() {
    let _alone = alone();
    let mut target = Node::open(Progress::Automatic, 0.05);
    let word = target.memory.remote();
    thread::scope(|scope| {
        for progress in [Progress::Automatic, Progress::Manual].repeat(2) {
            let mut client = Node::open(progress, 0.05);
            let (qp, _) = client.join(&mut target);
            scope.spawn(move || (0..200).for_each(|_| client.add(qp, word)));
        }
    });
    assert_eq!(target.counter(), 800);
}

#[test]
fn in_a_simulation_a_wait_sleeps_in_simulated_time() {
    const TIMEOUT: Duration = Duration::from_secs(20);
    Simulation::run(1, |world| {
        let [mut near, mut far] = [1, 2].map(|port| Node::open_at(port, Progress::Manual, 0.2));
        let (qp, _) = near.join(&mut far);
        let target = far.device.clone();
        world.meanwhile(move || target.progress());
        // The losses make the sleeper wait for its retransmission timer.
        (0..20).for_each(|_| near.add(qp, far.memory.remote()));
        assert_eq!(far.counter(), 20);
        assert!(near.cq.retransmissions(qp) > Some(0));

        let before = world.age();
        assert!(near.cq.wait(TIMEOUT).unwrap().is_none());
        assert!((TIMEOUT..TIMEOUT + TIMEOUT / 100).contains(&(world.age() - before)));
    });
}

#[test]
fn a_queue_tells_once_that_packets_have_moved() {
    let [mut near, mut far] = [(); 2].map(|()| Node::open(Progress::Manual, 0.0));
    let (qp, _) = near.join(&mut far);
    near.device.progress();
    assert!(!near.cq.moved_packets());
    near.post_add(qp, far.memory.remote());
    near.device.progress();
    assert!(near.cq.moved_packets() && !near.cq.moved_packets());
}

#[test]
fn a_post_leaves_although_no_call_follows() {
    let _alone = alone();
    let (mut near, mut far) = (Node::automatic(), Node::automatic());
    let (qp, _) = near.join(&mut far);
    // With and without a poll before it, which makes the thread nap.
    for count in 1..=20 {
        if count % 2 == 0 {
            while near.cq.poll().unwrap().is_some() {}
        }
        near.post_add(qp, far.memory.remote());
        until(|| far.counter() == count);
    }
}

#[test]
fn manual_progress_has_no_thread_and_waits_for_calls() {
    let _alone = alone();
    let [mut near, mut far] = [(); 2].map(|()| Node::open(Progress::Manual, 0.0));
    let (qp, _) = near.join(&mut far);
    near.post_add(qp, far.memory.remote());
    assert!(near.cq.wait(Duration::from_millis(10)).unwrap().is_none());
    assert_eq!((far.counter(), device_threads("Name").len()), (0, 0));
    until(|| {
        far.device.progress();
        far.counter() == 1
    });
    assert_eq!(near.next_status(), Status::Success);
}

#[test]
fn a_full_batch_leaves_by_itself() {
    let _alone = alone();
    let (mut near, mut far) = (Node::open(Progress::Manual, 0.0), Node::automatic());
    let (qp, _) = near.join(&mut far);
    for value in 1..=64u64 {
        let bytes = value.to_ne_bytes();
        near.cq.qp(qp).unwrap().post(Request::write(&bytes, far.memory.remote())).unwrap();
    }
    until(|| far.counter() == 64);
}

#[test]
fn an_idle_device_sleeps_and_is_deaf_to_signals() {
    let _alone = alone();
    let (mut near, mut far) = (Node::automatic(), Node::automatic());
    let (qp, _) = near.join(&mut far);
    near.add(qp, far.memory.remote());
    // A thread that napped or spun could not go so long without a switch, and end up asleep.
    until(|| {
        let before = device_threads("voluntary_ctxt_switches");
        assert!(!is_readable(&near.device, Duration::from_millis(20)));
        device_threads("voluntary_ctxt_switches") == before
            && device_threads("State") == ["S (sleeping)"; 2]
    });
    for blocked in device_threads("SigBlk") {
        let blocked = u64::from_str_radix(&blocked, 16).unwrap();
        let is_blocked = |signal: i32| blocked >> (signal - 1) & 1 == 1;
        assert!(is_blocked(libc::SIGINT) && !is_blocked(libc::SIGSEGV));
    }
}

#[test]
fn a_receive_posted_after_an_unseen_failure_is_flushed() {
    let _alone = alone();
    let (mut near, mut far) = (Node::automatic(), Node::automatic());
    let (qp, victim) = near.join(&mut far);
    near.post_add(qp, far.memory.remote().at(LEN as u64));
    assert_eq!(near.next_status(), Status::RemoteAccess);
    let event = far.device.next_event().unwrap();
    assert_eq!(event, Some(DeviceEvent::QueuePairFailed(victim, Status::RemoteAccess)));

    let (_, broken) = near.join(&mut far);
    far.cq.qp(broken).unwrap().abort_handle().abort().unwrap();
    for qp in [victim, broken] {
        far.cq.qp(qp).unwrap().post_receive(0, ()).unwrap();
        assert_eq!(far.next_status(), Status::Flushed);
    }
}

#[test]
fn a_forked_child_is_refused_and_disturbs_nothing() {
    let _alone = alone();
    for progress in [Progress::Automatic, Progress::Manual] {
        let (mut near, mut far) = (Node::open(progress, 0.0), Node::automatic());
        let ((qp, _), word) = (near.join(&mut far), far.memory.remote());
        let buffer = near.domain.create_buffers(1, 8).unwrap().take().unwrap();
        // At the fork a buffer is posted, and a wake-up waits to be seen.
        near.cq.arm().unwrap();
        near.cq.qp(qp).unwrap().post(Request::fetch_add(buffer, word, 1)).unwrap();
        until(|| {
            near.device.progress();
            is_readable(&near.cq, Duration::ZERO)
        });

        // SAFETY: the child takes no lock but the allocator's, which the C library resets.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = catch_unwind(AssertUnwindSafe(move || {
                near.post_add(qp, word);
                assert!(near.cq.poll().unwrap().is_none());
                assert!(near.cq.arm().is_err() && near.cq.wait(PATIENCE).is_err());
                assert!(near.device.create_pd().unwrap_err().to_string().contains("fork"));
                drop((near, far));

                let (mut near, mut far) = (Node::automatic(), Node::automatic());
                let (qp, _) = near.join(&mut far);
                near.add(qp, far.memory.remote());
            }));
            // SAFETY: it has no preconditions, and keeps the child out of the test harness.
            unsafe { libc::_exit(outcome.is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is a valid place for the result.
        let ended = unsafe { libc::waitpid(child, &raw mut status, 0) };
        assert_eq!((ended, status), (child, 0));

        assert!(is_readable(&near.cq, Duration::ZERO));
        assert_eq!(near.next_status(), Status::Success);
        near.add(qp, word);
        assert_eq!(far.counter(), 2);
    }
}
