//! A forked child drops what it inherited, while the parent's other threads are at work.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use bellpull::tokio::AsyncWorker;
use bellpull::verbs::cm::{Link, Listener};
use bellpull::verbs::{Access, CqOptions, QpOptions, Region, Remote, Request, SrqOptions, Status};
use bellpull::{Event, MemoryOptions, Pool};
use bellpull_tests::{Outcome, PATIENCE, Stop, cases, is_emulated};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, alarm, fork};
use tracing::Level;

use crate::Cases;
use crate::queues::Queues;
use crate::rig::{Setting, Visit};

pub const ALONE: Cases = cases![
    a_child_takes_no_lock_and_logs_nothing,
    a_child_leaves_the_runtime_to_its_parent,
    a_child_leaves_links_to_its_parent,
    a_child_neither_wakes_nor_unwatches_for_its_parent
];

/// Drops the child's copy of `inherited`. A child that hangs dies of `SIGALRM`.
fn drop_in_a_child<T>(inherited: &mut Option<T>) -> Outcome {
    in_a_child(|| *inherited = None)
}

fn in_a_child(work: impl FnOnce()) -> Outcome {
    // SAFETY: the child takes no lock that another thread may hold, but the allocator's, which the
    // C library resets. That is what these cases check.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        alarm::set(PATIENCE.as_secs() as u32);
        work();
        // SAFETY: it has no preconditions, and keeps the child out of the harness.
        unsafe { libc::_exit(0) }
    };
    assert_eq!(waitpid(child, None)?, WaitStatus::Exited(child, 0));
    Ok(())
}

fn a_child_takes_no_lock_and_logs_nothing(setting: &Setting) -> Outcome {
    // Any logger has a lock, which a child may have copied while it was held.
    let parent = std::process::id();
    let writer = move || match std::process::id() == parent {
        true => std::io::sink(),
        false => std::process::abort(),
    };
    let logger = tracing_subscriber::fmt().with_writer(writer).with_max_level(Level::TRACE);
    tracing::subscriber::set_global_default(logger.finish())?;

    // Nothing else refers to this device, so the child drops the last of it.
    let mut unshared = Queues::new(setting)?;
    let word = unshared.domain.register(&Region::new(8)?, .., Access::WRITE)?;
    let mut shared = Queues::new(setting)?;
    let (domain, region) = (shared.domain.clone(), Region::new(4096)?);
    let buffers = domain.create_buffers(4, 64)?;
    let (held, frozen) = (buffers.take().unwrap(), buffers.take().unwrap().freeze());
    let (local, parked) =
        (domain.register(&region, .., Access::NONE)?, domain.register(&region, .., Access::NONE)?);
    shared.near().post_receive(0, buffers.take().unwrap())?;
    shared.near().post_receive(1, parked.sink(..)?)?;
    drop(parked);
    let srq = shared.cq.create_srq(&domain, &SrqOptions::with_depth(1))?;
    shared.cq.srq(srq)?.post_receive(2, domain.create_buffers(1, 64)?.take().unwrap())?;
    unshared.cq.arm()?;

    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let visit = Visit::new(&mut worker, site.address())?;
    let (memory, pool) = (site.memory.clone(), Pool::new(1 << 20)?);
    let pooled = site.engine.register_allocation(&pool.allocate(64)?, &MemoryOptions::default())?;
    let grant = pooled.grant(.., Access::READ)?;

    let chores: [&(dyn Fn() -> bellpull::Result<()> + Sync); 4] = [
        &|| {
            // The first takes the last buffer, and the second sweeps the parked memory.
            drop((buffers.take(), buffers.take()));
            Ok(())
        },
        &|| {
            let mut cq = domain.device().create_cq(&CqOptions::default())?;
            cq.create_qp(&domain, &QpOptions::default())?;
            domain.register(&region, .., Access::READ).map(drop)
        },
        &|| memory.grant(.., Access::READ)?.publish("passing"),
        &|| pool.allocate(64).map(drop),
    ];
    let verbs = (unshared, word, shared, held, frozen, local);
    let mut inherited = Some((verbs, site, worker, visit, pooled, grant));
    for chore in chores {
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    chore().expect("the parent's work");
                }
            });
            let forks = if is_emulated() { 2 } else { 15 };
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                (0..forks).try_for_each(|_| drop_in_a_child(&mut inherited))
            }));
            done.store(true, Relaxed);
            outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;
    }

    let ((mut unshared, word, ..), site, mut worker, visit, ..) = inherited.unwrap();
    unshared.near().post(Request::write(&[1; 8], word.remote()))?;
    assert_eq!(unshared.cq.wait(PATIENCE)?.expect("a completion").status, Status::Success);
    visit.assert_works(&mut worker)?;
    site.assert_serves(&mut worker)
}

/// The child shares the runtime's epoll instance, so what it deregistered would be deaf here too.
fn a_child_leaves_the_runtime_to_its_parent(setting: &Setting) -> Outcome {
    let (site, mut worker) = (setting.site()?, setting.worker()?);
    let visit = Visit::new(&mut worker, site.address())?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let mut inherited = Some(AsyncWorker::new(worker)?);
        drop_in_a_child(&mut inherited)?;
        let mut worker = inherited.unwrap();
        // This runs only once the wait below has gone to sleep.
        tokio::spawn(async move { drop(site) });
        let start = Instant::now();
        let event = tokio::time::timeout(PATIENCE, worker.next_event()).await??;
        assert!(start.elapsed() < PATIENCE, "only the timer woke the worker");
        assert_eq!(event, Event::Disconnected(visit.id));
        Ok(())
    })
}

/// The child shares the descriptor on which the worker sleeps.
fn a_child_neither_wakes_nor_unwatches_for_its_parent(setting: &Setting) -> Outcome {
    let mut worker = setting.worker()?;
    let (listener, memory) = (worker.engine().listen("127.0.0.1:0")?, worker.engine().allocate(8)?);
    worker.watch_listener(&listener, 0)?;
    worker.watch_word(&memory, 0, 1)?;
    let interrupter = worker.interrupter(2)?;
    worker.arm();
    let mut inherited = Some((worker, listener));
    in_a_child(|| {
        interrupter.interrupt();
        inherited = None;
    })?;

    let (mut worker, _listener) = inherited.unwrap();
    assert_eq!(poll(&mut [PollFd::new(worker.as_fd(), PollFlags::POLLIN)], 0_u8)?, 0);
    interrupter.interrupt();
    assert_eq!(worker.next_event(PATIENCE), Some(Event::Interrupted(2)));
    memory.store(0, 1)?;
    assert_eq!(worker.next_event(PATIENCE), Some(Event::WordChanged(1)));
    Ok(())
}

/// The child shares the channels of rdma_cm, and so could take the parent's events or keep its
/// connections alive.
fn a_child_leaves_links_to_its_parent(setting: &Setting) -> Outcome {
    let Queues { domain, mut cq, .. } = Queues::new(setting)?;
    let gids = domain.device().gids(1)?;
    let Some(ip) = gids.iter().map(|entry| entry.gid.ip()).find(|ip| ip.is_ipv4()) else {
        return Err(Stop::HostLacks(format!("{} has no IPv4 address", setting.device)));
    };
    let [near, far] = [(); 2].map(|()| cq.create_qp(&domain, &QpOptions::default()).unwrap());
    let mut listener = Listener::bind(domain.device(), (ip, 0))?;
    let mut ours = Link::connect(&mut cq, near, listener.local_addr(), &[])?;
    while ours.local_addr().port() == 0 {
        assert!(!ours.poll_established(&mut cq)?);
    }
    let mut theirs = listener.wait(PATIENCE)?.expect("a request");
    theirs.accept(&mut cq, far, &[])?;
    ours.wait_established(&mut cq, PATIENCE)?;

    let mut inherited = Some((listener, ours, theirs));
    in_a_child(|| {
        let (mut listener, mut ours, mut theirs) = inherited.take().unwrap();
        if listener.poll().is_ok() || ours.disconnect().is_ok() || theirs.poll_closed().is_ok() {
            std::process::abort();
        }
    })?;
    let (_listener, ours, mut theirs) = inherited.unwrap();
    theirs.wait_established(&mut cq, PATIENCE)?;
    cq.qp(near)?.post(Request::write((), Remote::default()))?;
    assert_eq!(cq.wait(PATIENCE)?.expect("a completion").status, Status::Success);

    // This copy stands for that of a child which lives on.
    let _copy = ours.as_fd().try_clone_to_owned()?;
    drop(ours);
    assert!(theirs.wait_closed(PATIENCE)?);
    Ok(())
}
